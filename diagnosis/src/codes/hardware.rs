//! The codes by which a burn-in blames hardware.

area! {
    hardware:

    /// One bit at one address reads the same wrong value, in two processes.
    MemoryStuckBit = entry("memory-stuck-bit", Cause::Hardware, Action::Replace)
        .component(Component::Memory);

    /// One address returns what was written to another.
    MemoryAddressAlias = entry("memory-address-alias", Cause::Hardware, Action::Replace)
        .component(Component::Memory);

    /// The same bit is wrong at more than four addresses.
    MemoryDataLine = entry("memory-data-line", Cause::Hardware, Action::Replace)
        .component(Component::Memory);

    /// Memory returns wrong data again and again, in none of those patterns.
    MemoryErrors = entry("memory-errors", Cause::Hardware, Action::Replace)
        .component(Component::Memory);

    /// The same SMs or host cores, at most a quarter of them, compute wrongly while the rest agree.
    ComputeBadUnit = entry("compute-bad-unit", Cause::Hardware, Action::Replace)
        .component(Component::Compute);

    /// Wrong results recur beside a clean control, and keep to no SM or core.
    WrongResults = entry("wrong-results", Cause::Hardware, Action::Replace)
        .component(Component::Device);

    /// A wrong value was seen, and the retest was clean or did not finish. Do not return a card on
    /// this alone.
    ErrorNotConfirmed = entry("error-not-confirmed", Cause::Hardware, Action::Retest)
        .component(Component::Device)
        .properties(&[SupersededByFailure]);

    /// Kernels hang twice, while a control finishes them. Replace the card if it recurs after a
    /// reboot.
    DeviceHangs = entry("device-hangs", Cause::Hardware, Action::Reboot)
        .component(Component::Device)
        .properties(&[NeedsControl]);

    /// Kernels end in a CUDA error twice, while a control runs them. Replace the card if it recurs
    /// after a reboot.
    DeviceCrashes = entry("device-crashes", Cause::Hardware, Action::Reboot)
        .component(Component::Device)
        .properties(&[NeedsControl]);

    /// The driver says that the card has fallen off the bus.
    DeviceLost = entry("device-lost", Cause::Hardware, Action::Reseat)
        .component(Component::Device)
        .properties(&[NeedsControl]);

    /// The card reached its own thermal limit, and the guard stopped the load. A jammed fan still
    /// reads normal.
    Overheats = entry("overheats", Cause::Hardware, Action::FixCooling)
        .component(Component::Cooling);

    /// Heat throttled the card for a lasting part of its test. A card that sits at its own
    /// temperature target, above half its top clock, gets only a note.
    SlowedByHeat = entry("slowed-by-heat", Cause::Hardware, Action::FixCooling)
        .component(Component::Cooling);

    /// Most cards of one node overheat or are throttled by heat. The finding names the node: its
    /// fans, or its air.
    NodeTooHot = entry("node-too-hot", Cause::Hardware, Action::FixCooling)
        .component(Component::Cooling);

    /// The hardware slowed itself for a lasting part of the test, and named neither heat nor the
    /// power brake.
    HardwareSlowdown = entry("hardware-slowdown", Cause::Hardware, Action::CheckPower)
        .component(Component::Power);

    /// Every SM of one card gives the same wrong answer, while its node's other cards and its like
    /// with the same driver are right.
    WrongUnlikePeers = entry("wrong-unlike-peers", Cause::Hardware, Action::Diagnose)
        .component(Component::Compute)
        .properties(&[ComparesCards]);

    /// Every card of one node hangs or crashes, while a card of another node is clean. The finding
    /// names the node.
    NodeFailsEveryCard = entry("node-fails-every-card", Cause::Hardware, Action::Reboot);

    /// One bit is right when it is read at once, and wrong after a wait.
    MemoryWeakCell = entry("memory-weak-cell", Cause::Hardware, Action::Replace)
        .component(Component::Memory);

    /// Many addresses return the data of another, most of them the same power of two away.
    MemoryAddressLine = entry("memory-address-line", Cause::Hardware, Action::Replace)
        .component(Component::Memory);

    /// A row remap has failed, 60 pages are retired, SRAM errors are past their threshold, or the
    /// driver calls the memory unrepairable. Each meets NVIDIA's criterion for replacement.
    MemoryBeyondRepair = entry("memory-beyond-repair", Cause::Hardware, Action::Replace)
        .component(Component::Memory);

    /// The card waits for a reset to retire bad memory or a bad TPC. That alone is no ground for
    /// replacement.
    MemoryRepairDue = entry("memory-repair-due", Cause::Hardware, Action::ResetGpu)
        .component(Component::Memory);

    /// The count of uncorrectable errors rose during the test, on a card or in the host's EDAC.
    EccFailed = entry("ecc-failed", Cause::Hardware, Action::ResetGpu)
        .component(Component::Memory);

    /// The count of corrected errors rose faster than the suite allows. NVIDIA takes no card back
    /// for that alone.
    EccRising = entry("ecc-rising", Cause::Hardware, Action::Diagnose)
        .component(Component::Memory);

    /// Copies with the host arrive damaged, in two processes, while the card's own test of that
    /// memory is clean.
    PcieDamagesCopies = entry("pcie-damages-copies", Cause::Hardware, Action::Reseat)
        .component(Component::Pcie);

    /// Under load the card has fewer lanes than the port above it, and either fewer than others of
    /// its model or a quarter at most.
    PcieNarrow = entry("pcie-narrow", Cause::Hardware, Action::Reseat)
        .component(Component::Pcie)
        .properties(&[ComparesCards]);

    /// The link replayed more often than its generation and lanes allow, or than the suite does.
    PcieReplays = entry("pcie-replays", Cause::Hardware, Action::Reseat)
        .component(Component::Pcie);

    /// Some words are damaged in copies between two cards. Both are named.
    LinkDamagesCopies = entry("link-damages-copies", Cause::Hardware, Action::Reseat)
        .component(Component::Interconnect)
        .properties(&[NeedsTwoCards]);

    /// The NVLinks replayed, recovered or counted other errors more than once an hour, or had over
    /// 100 CRC errors a second.
    NvlinkErrors = entry("nvlink-errors", Cause::Hardware, Action::ResetGpu)
        .component(Component::Interconnect);

    /// The card has fewer NVLinks up than its like. With none at all, a card that takes a bridge is
    /// excused.
    NvlinkDown = entry("nvlink-down", Cause::Hardware, Action::ResetGpu)
        .component(Component::Interconnect)
        .properties(&[ComparesCards]);

    /// A port is missing, down or slower than on most like nodes, or it lost its link or counted
    /// too many errors during the test.
    InfinibandPort = entry("infiniband-port", Cause::Hardware, Action::Reseat)
        .component(Component::Network)
        .properties(&[ComparesCards, ComparesNodes, AcceptsMinorityBuild]);

    /// A card is on the PCI bus, and the driver could not start it or has lost it. It has no index,
    /// so the node is named.
    CardMissing = entry("card-missing", Cause::Hardware, Action::Reseat)
        .component(Component::Device);

    /// Tests fail twice with all of a node's cards loaded, and pass on a card alone. The node is
    /// named, and no card fails.
    CardsFailTogether = entry("cards-fail-together", Cause::Hardware, Action::CheckPower)
        .component(Component::Power);

    /// The chassis or its supply put the power brake on a card under load.
    PowerBraked = entry("power-braked", Cause::Hardware, Action::CheckPower)
        .component(Component::Power);

    /// The node restarted under load. The finding gives the cards and the watts at that moment.
    NodeWentDown = entry("node-went-down", Cause::Hardware, Action::CheckPower)
        .component(Component::Power);

    /// The card's results are right, and it is slower than its fastest group of peers by more than
    /// the suite's threshold, or far below a rating that they reach.
    Straggler = entry("straggler", Cause::Hardware, Action::Diagnose)
        .component(Component::Device)
        .properties(&[ComparesCards]);

    /// The card is within its limits, and hotter than its peers by the suite's threshold.
    HotterThanPeers = entry("hotter-than-peers", Cause::Hardware, Action::FixCooling)
        .component(Component::Cooling)
        .properties(&[ComparesCards, DependsOnSuite]);

    /// A link or a speed is below the figure that the suite states.
    BelowSpec = entry("below-spec", Cause::Hardware, Action::Diagnose)
        .component(Component::Device)
        .properties(&[DependsOnSuite]);
}
