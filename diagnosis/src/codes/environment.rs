//! The codes by which a burn-in blames the set-up or the surroundings.

area! {
    environment:

    /// Most cards of several nodes overheat or are throttled by heat, in the whole run or under one
    /// label, such as a rack. That is their air or their coolant, and none of them is blamed.
    RoomTooHot = entry("room-too-hot", Cause::Environment, Action::FixCooling)
        .component(Component::Cooling)
        .properties(&[ShowsOnlyUnderLoad]);

    /// Every card of a model is far below its rating, in memory speed, lanes or NVLinks. That is a
    /// setting, the way that they are built in, or fleetctl's own kernels, and no reason to replace
    /// any.
    BelowRating = entry("below-rating", Cause::Environment, Action::FixSetup)
        .properties(&[ShowsOnlyUnderLoad]);

    /// Cards that share a node, a label, a driver or a VBIOS, or most cards of the run, are slow or
    /// short of lanes or NVLinks alike, while their like are not.
    HeldBackTogether = entry("held-back-together", Cause::Environment, Action::FixSetup)
        .properties(&[ComparesCards, ShowsOnlyUnderLoad]);

    /// The cards have not joined their NVSwitch fabric, or it is misconfigured or degraded.
    FabricUnhealthy = entry("fabric-unhealthy", Cause::Environment, Action::FixSetup)
        .component(Component::Interconnect);

    /// A count, a version or a setting is not what the suite states, or what most nodes have.
    DiffersFromSpec = entry("differs-from-spec", Cause::Environment, Action::FixSetup)
        .properties(&[ComparesNodes, DependsOnSuite]);

    /// Copies between cards arrive wholly wrong, as they do through an IOMMU or ACS.
    PeerCopiesBlocked = entry("peer-copies-blocked", Cause::Environment, Action::FixSetup)
        .component(Component::Pcie);

    /// Every SM or core gives the same wrong answer. That is the driver's compiler, or fleetctl.
    WrongOnEveryUnit = entry("wrong-on-every-unit", Cause::Environment, Action::FixSetup)
        .component(Component::Driver);

    /// Every device with one model and driver fails and none passes: in the same way, with no local
    /// pattern, or four or more of them at places that wander.
    SameFailureEverywhere = entry("same-failure-everywhere", Cause::Environment, Action::FixSetup)
        .component(Component::Driver);

    /// Cards are on the PCI bus, and the driver is missing, not loaded, or half upgraded.
    DriverUnusable = entry("driver-unusable", Cause::Environment, Action::FixSetup)
        .component(Component::Driver);

    /// Something else in the set-up, such as MIG, a missing `libcuda`, or Fabric Manager. The
    /// finding gives the remedy.
    SetupPreventsTest = entry("setup-prevents-test", Cause::Environment, Action::FixSetup);

    /// The selection holds no device, as with `--devices gpu` on nodes that have none.
    NothingToTest = entry("nothing-to-test", Cause::Environment, Action::FixSetup);

    /// Several nodes fell silent at once, which points at their network or their power feed, and at
    /// none of them.
    NodesCutOff = entry("nodes-cut-off", Cause::Environment, Action::FixSetup)
        .component(Component::Network)
        .properties(&[MereAbsence]);
}
