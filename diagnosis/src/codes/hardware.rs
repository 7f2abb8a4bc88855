//! The codes by which a burn-in blames hardware.

area! {
    hardware:

    /// One bit at one address always reads the same wrong value, in the first test and in a new
    /// process.
    MemoryStuckBit = entry("memory-stuck-bit", Cause::Hardware, Action::Replace)
        .component(Component::Memory);

    /// One address returns the data that was written to another.
    MemoryAddressAlias = entry("memory-address-alias", Cause::Hardware, Action::Replace)
        .component(Component::Memory);

    /// The same bit is wrong at more than four addresses, which points at a data line.
    MemoryDataLine = entry("memory-data-line", Cause::Hardware, Action::Replace)
        .component(Component::Memory);

    /// Memory returns wrong data again and again, in no pattern that points at one cell or line.
    MemoryErrors = entry("memory-errors", Cause::Hardware, Action::Replace)
        .component(Component::Memory);

    /// The same few SMs or host cores, at most a quarter of them, keep computing wrong results
    /// while the rest agree.
    ComputeBadUnit = entry("compute-bad-unit", Cause::Hardware, Action::Replace)
        .component(Component::Compute);

    /// The device gives wrong results again in a retest, while a sound device passes the same test.
    /// The errors do not keep to one SM or core.
    WrongResults = entry("wrong-results", Cause::Hardware, Action::Replace)
        .component(Component::Device);

    /// The device gave a wrong value, but its retest was clean or did not finish. Do not return a
    /// card on this alone.
    ErrorNotConfirmed = entry("error-not-confirmed", Cause::Hardware, Action::Retest)
        .component(Component::Device)
        .properties(&[SupersededByFailure]);

    /// Kernels hung on the card twice, while a sound card finished them. Replace the card if this
    /// recurs after a reboot.
    DeviceHangs = entry("device-hangs", Cause::Hardware, Action::Reboot)
        .component(Component::Device)
        .properties(&[NeedsControl]);

    /// Kernels ended in a CUDA error on the card twice, while a sound card ran them. Replace the
    /// card if this recurs after a reboot.
    DeviceCrashes = entry("device-crashes", Cause::Hardware, Action::Reboot)
        .component(Component::Device)
        .properties(&[NeedsControl]);

    /// The driver says that the card has fallen off the bus.
    DeviceLost = entry("device-lost", Cause::Hardware, Action::Reseat)
        .component(Component::Device)
        .properties(&[NeedsControl]);

    /// The card reached its own thermal limit, so fleetctl stopped the load. Look at the fan
    /// itself: a jammed one still reports a normal speed.
    Overheats = entry("overheats", Cause::Hardware, Action::FixCooling)
        .component(Component::Cooling);

    /// Heat throttled the card for a lasting part of its test. A card that only holds its own
    /// temperature target, at more than half its top clock, gets a note instead.
    SlowedByHeat = entry("slowed-by-heat", Cause::Hardware, Action::FixCooling)
        .component(Component::Cooling);

    /// Most cards of one node overheat or are throttled by heat. The finding names the node, since
    /// the cause is its fans or its air.
    NodeTooHot = entry("node-too-hot", Cause::Hardware, Action::FixCooling)
        .component(Component::Cooling);

    /// The card's hardware slowed it for a lasting part of the test, and gave neither heat nor the
    /// power brake as the reason.
    HardwareSlowdown = entry("hardware-slowdown", Cause::Hardware, Action::CheckPower)
        .component(Component::Power);

    /// Every SM of one card gives the same wrong answer. Another card of its node gives the right
    /// one, and so does a card of its model with the same driver.
    WrongUnlikePeers = entry("wrong-unlike-peers", Cause::Hardware, Action::Diagnose)
        .component(Component::Compute)
        .properties(&[ComparesCards]);

    /// Every card of one node fails its test and its retest, while a card of another node passes.
    /// The finding names the node.
    NodeFailsEveryCard = entry("node-fails-every-card", Cause::Hardware, Action::Reboot);

    /// One bit is right when it is read at once, but wrong after a wait.
    MemoryWeakCell = entry("memory-weak-cell", Cause::Hardware, Action::Replace)
        .component(Component::Memory);

    /// Many addresses return the data of another, most of them the same power of two away. That
    /// points at an address line.
    MemoryAddressLine = entry("memory-address-line", Cause::Hardware, Action::Replace)
        .component(Component::Memory);

    /// The card meets one of NVIDIA's criteria for replacement: a row remap has failed, 60 pages
    /// are retired, SRAM errors are past their threshold, or the driver calls the memory
    /// unrepairable.
    MemoryBeyondRepair = entry("memory-beyond-repair", Cause::Hardware, Action::Replace)
        .component(Component::Memory);

    /// The card waits for a reset to retire bad memory or a bad TPC. That alone is no ground for
    /// replacement.
    MemoryRepairDue = entry("memory-repair-due", Cause::Hardware, Action::ResetGpu)
        .component(Component::Memory);

    /// The count of uncorrectable memory errors rose during the test, on a card or in the host's
    /// EDAC.
    EccFailed = entry("ecc-failed", Cause::Hardware, Action::ResetGpu)
        .component(Component::Memory);

    /// The count of corrected memory errors rose faster than the suite allows. NVIDIA takes no card
    /// back for that alone.
    EccRising = entry("ecc-rising", Cause::Hardware, Action::Diagnose)
        .component(Component::Memory);

    /// Copies between the host and the card arrive damaged, in a new process too. The card's own
    /// tests of its memory found no fault that explains it.
    PcieDamagesCopies = entry("pcie-damages-copies", Cause::Hardware, Action::Reseat)
        .component(Component::Pcie);

    /// Under load, the card uses fewer PCIe lanes than it and its slot have. It also has fewer than
    /// other cards of its model, or at most a quarter of those lanes.
    PcieNarrow = entry("pcie-narrow", Cause::Hardware, Action::Reseat)
        .component(Component::Pcie)
        .properties(&[ComparesCards]);

    /// The PCIe link replayed more packets than its generation and lanes allow, or than the suite
    /// allows.
    PcieReplays = entry("pcie-replays", Cause::Hardware, Action::Reseat)
        .component(Component::Pcie);

    /// Some words are damaged in copies between two cards. Either card may be at fault, so both are
    /// named.
    LinkDamagesCopies = entry("link-damages-copies", Cause::Hardware, Action::Reseat)
        .component(Component::Interconnect)
        .properties(&[NeedsTwoCards]);

    /// Copies between this card and several others arrive damaged, while each of those has a sound
    /// link to another card.
    CardLinksDamageCopies = entry("card-links-damage-copies", Cause::Hardware, Action::Reseat)
        .component(Component::Interconnect)
        .properties(&[NeedsLinkPartners]);

    /// The card passed its own tests, but wrong data in the test of a link was traced to its memory.
    /// Do not return a card on this alone.
    MemoryWrongInLinkTest = entry("memory-wrong-in-link-test", Cause::Hardware, Action::Retest)
        .component(Component::Memory)
        .properties(&[NeedsLinkPartners, SupersededByFailure]);

    /// The card's NVLinks had more than one replay, recovery or other error an hour, or more than
    /// 100 CRC errors a second.
    NvlinkErrors = entry("nvlink-errors", Cause::Hardware, Action::ResetGpu)
        .component(Component::Interconnect);

    /// The card has fewer NVLinks up than other cards of its model. A card that needs a bridge for
    /// them passes with none up.
    NvlinkDown = entry("nvlink-down", Cause::Hardware, Action::ResetGpu)
        .component(Component::Interconnect)
        .properties(&[ComparesCards]);

    /// An InfiniBand port is missing, down or slower than on most similar nodes, or it lost its
    /// link or counted too many errors during the test.
    InfinibandPort = entry("infiniband-port", Cause::Hardware, Action::Reseat)
        .component(Component::Network)
        .properties(&[ComparesCards, ComparesNodes, AcceptsMinorityBuild]);

    /// A RoCE port that most similar nodes use is missing, down or slower than theirs, or a port
    /// in use lost its link or counted too many errors during the test.
    RocePort = entry("roce-port", Cause::Hardware, Action::Reseat)
        .component(Component::Network)
        .properties(&[ComparesCards, ComparesNodes, AcceptsMinorityBuild]);

    /// A card is on the PCI bus, but the driver could not start it or has lost it. Such a card has
    /// no index, so the finding names the node.
    CardMissing = entry("card-missing", Cause::Hardware, Action::Reseat)
        .component(Component::Device);

    /// Tests failed twice with all of a node's cards loaded, but passed on a card alone. That
    /// points at the power supply, so the node is named and no card fails.
    CardsFailTogether = entry("cards-fail-together", Cause::Hardware, Action::CheckPower)
        .component(Component::Power);

    /// The chassis or its power supply throttled a card under load, with the power brake signal.
    PowerBraked = entry("power-braked", Cause::Hardware, Action::CheckPower)
        .component(Component::Power);

    /// The node restarted under load. The finding says how many cards were loaded, and how many
    /// watts they drew.
    NodeWentDown = entry("node-went-down", Cause::Hardware, Action::CheckPower)
        .component(Component::Power);

    /// The card's results are right, but it is slow. It trails the fastest group of its peers by
    /// more than the suite's threshold, or it is far below a rating that they reach.
    Straggler = entry("straggler", Cause::Hardware, Action::Diagnose)
        .component(Component::Device)
        .properties(&[ComparesCards]);

    /// The card is within its limits, but hotter than its peers by at least the suite's threshold.
    HotterThanPeers = entry("hotter-than-peers", Cause::Hardware, Action::FixCooling)
        .component(Component::Cooling)
        .properties(&[ComparesCards, DependsOnSuite]);

    /// In three like tests in a row, the card was slower than it used to be, by more than its peers
    /// and its own scatter explain. Its results are right. Do not return a card on this alone.
    SlowerThanBefore = entry("slower-than-before", Cause::Hardware, Action::Diagnose)
        .component(Component::Device)
        .properties(&[NeedsBaseline]);

    /// In three like tests in a row, the card ran hotter than it used to, by more than its peers, its
    /// room and its own scatter explain. It is still within its limits.
    HotterThanBefore = entry("hotter-than-before", Cause::Hardware, Action::FixCooling)
        .component(Component::Cooling)
        .properties(&[NeedsBaseline]);

    /// A speed, or the number of PCIe lanes or NVLinks, is below the figure that the suite states.
    BelowSpec = entry("below-spec", Cause::Hardware, Action::Diagnose)
        .component(Component::Device)
        .properties(&[DependsOnSuite]);
}
