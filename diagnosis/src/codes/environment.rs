//! The codes by which a burn-in blames the set-up or the surroundings.

area! {
    environment:

    /// Most cards of several nodes overheat or are throttled by heat, in the whole run or under one
    /// label, such as a rack. The cause is their air or their coolant, so no card or node is
    /// blamed.
    RoomTooHot = entry("room-too-hot", Cause::Environment, Action::FixCooling)
        .component(Component::Cooling)
        .properties(&[ShowsOnlyUnderLoad]);

    /// Every card of a model is far below its rating in memory speed, PCIe lanes or NVLinks. The
    /// cause is a setting, the way that the nodes are built, or fleetctl's own kernels, so replace
    /// no card.
    BelowRating = entry("below-rating", Cause::Environment, Action::FixSetup)
        .properties(&[ShowsOnlyUnderLoad]);

    /// Several cards are equally slow, or equally short of PCIe lanes or NVLinks, while others of
    /// their model are not. They share a node, a label, a driver or a VBIOS, or they are most of
    /// the run.
    HeldBackTogether = entry("held-back-together", Cause::Environment, Action::FixSetup)
        .properties(&[ComparesCards, ShowsOnlyUnderLoad]);

    /// The cards have not joined their NVSwitch fabric, or it is misconfigured or degraded.
    FabricUnhealthy = entry("fabric-unhealthy", Cause::Environment, Action::FixSetup)
        .component(Component::Interconnect);

    /// A count, a version or a setting is not what the suite states, or what most nodes have.
    DiffersFromSpec = entry("differs-from-spec", Cause::Environment, Action::FixSetup)
        .properties(&[ComparesNodes, DependsOnSuite]);

    /// Copies between cards arrive wholly wrong, as they do when an IOMMU or ACS blocks them.
    PeerCopiesBlocked = entry("peer-copies-blocked", Cause::Environment, Action::FixSetup)
        .component(Component::Pcie);

    /// Every SM or core gives the same wrong answer. The cause is the driver's compiler, or
    /// fleetctl itself.
    WrongOnEveryUnit = entry("wrong-on-every-unit", Cause::Environment, Action::FixSetup)
        .component(Component::Driver);

    /// Every device with one model and driver fails, which points at the software. They fail in the
    /// same way, or in no pattern, or four or more of them fail at places that keep changing.
    SameFailureEverywhere = entry("same-failure-everywhere", Cause::Environment, Action::FixSetup)
        .component(Component::Driver);

    /// Cards are on the PCI bus, but the driver is missing, not loaded, or half upgraded.
    DriverUnusable = entry("driver-unusable", Cause::Environment, Action::FixSetup)
        .component(Component::Driver);

    /// The set-up prevents the test, as MIG, a missing `libcuda` or a stopped Fabric Manager does.
    /// The finding gives the remedy.
    SetupPreventsTest = entry("setup-prevents-test", Cause::Environment, Action::FixSetup);

    /// The selection holds no device, as with `--devices gpu` on nodes that have none.
    NothingToTest = entry("nothing-to-test", Cause::Environment, Action::FixSetup);

    /// Several nodes fell silent at once. That points at their network or their power feed, so none
    /// of them is blamed.
    NodesCutOff = entry("nodes-cut-off", Cause::Environment, Action::FixSetup)
        .component(Component::Network)
        .properties(&[MereAbsence]);
}
