//! The codes by which logs blame hardware.

area! {
    log_hardware:

    /// The card has fallen off the bus.
    CardLost = entry("card-lost", Cause::Hardware, Action::Reseat)
        .component(Component::Pcie)
        .properties(&[ReadFromCounter, Lasting])
        .twin_of(Code::DeviceLost)
        .in_logs(
            Weight::Cause,
            "Power the node off, reseat the card and its power cables, and run `fleetctl burn-in \
             --nodes NODE --suite standard`.",
        );

    /// The card reported an uncorrectable memory error.
    EccUncorrected = entry("ecc-uncorrected", Cause::Hardware, Action::ResetGpu)
        .component(Component::Memory)
        .properties(&[ReadFromCounter])
        .twin_of(Code::EccFailed)
        .in_logs(
            Weight::Cause,
            "Drain the node and reset the card, so that it retires the bad cells. Then run \
             `fleetctl burn-in --nodes NODE --suite standard`, and replace the card if this \
             recurs.",
        );

    /// The card could not repair its memory, which meets NVIDIA's criterion for replacement.
    RowRemapFailed = entry("row-remap-failed", Cause::Hardware, Action::Replace)
        .component(Component::Memory)
        .properties(&[ReadFromCounter, Lasting])
        .twin_of(Code::MemoryBeyondRepair)
        .in_logs(
            Weight::Cause,
            "Drain the node, keep the output of nvidia-bug-report.sh, and have the card \
             replaced.",
        );

    /// The card found bad memory, and waits for a reset to retire it.
    MemoryRepairPending = entry("memory-repair-pending", Cause::Hardware, Action::ResetGpu)
        .component(Component::Memory)
        .properties(&[ReadFromCounter])
        .twin_of(Code::MemoryRepairDue)
        .in_logs(
            Weight::Cause,
            "Drain the node and reset the card. It needs replacing only if the repair fails or \
             `fleetctl burn-in --nodes NODE --suite standard` does.",
        );

    /// The card is so hot that its hardware has slowed it.
    CardOverheated = entry("card-overheated", Cause::Hardware, Action::FixCooling)
        .component(Component::Cooling)
        .twin_of(Code::Overheats)
        .in_logs(
            Weight::Cause,
            "Check its fans, airflow and heat sink. A jammed fan still reads normal. Then run \
             `fleetctl burn-in --nodes NODE --suite standard`.",
        );

    /// The chassis or its supply has put the power brake on the card.
    PowerBrake = entry("power-brake", Cause::Hardware, Action::CheckPower)
        .component(Component::Power)
        .twin_of(Code::PowerBraked)
        .in_logs(
            Weight::Cause,
            "Check the power supplies, their cables and the BMC's event log. The card itself is \
             probably sound.",
        );

    /// An NVLink reported an uncorrectable error.
    NvlinkFailed = entry("nvlink-failed", Cause::Hardware, Action::ResetGpu)
        .component(Component::Interconnect)
        .twin_of(Code::NvlinkErrors)
        .in_logs(
            Weight::Cause,
            "Drain the node and reset its cards. If this recurs, have the link or the baseboard \
             serviced.",
        );

    /// An NVSwitch reported a fatal error.
    NvswitchFatal = entry("nvswitch-fatal", Cause::Hardware, Action::Reboot)
        .component(Component::Interconnect)
        .in_logs(
            Weight::Cause,
            "Drain and reboot the node. If this recurs, have the baseboard serviced.",
        );

    /// A PCIe link reported a fatal error.
    PcieFatal = entry("pcie-fatal", Cause::Hardware, Action::Reseat)
        .component(Component::Pcie)
        .in_logs(Weight::Cause, "Find the device with `lspci -t`, and reseat it and its riser.");

    /// The host's processor reported a machine check.
    MachineCheck = entry("machine-check", Cause::Hardware, Action::Diagnose)
        .component(Component::Cpu)
        .in_logs(
            Weight::Cause,
            "Decode it with rasdaemon or the BMC's log, and run `fleetctl burn-in --nodes NODE \
             --suite standard`. No GPU is at fault.",
        );

    /// The host's memory had an uncorrectable error.
    HostMemoryUncorrected = entry("host-memory-uncorrected", Cause::Hardware, Action::Replace)
        .component(Component::HostMemory)
        .in_logs(
            Weight::Cause,
            "Drain the node and replace the module that the line names. No GPU is at fault.",
        );

    /// A stress test got wrong results from the card.
    StressTestFailed = entry("stress-test-failed", Cause::Hardware, Action::Retest)
        .component(Component::Device)
        .properties(&[Yields])
        .twin_of(Code::WrongResults)
        .in_logs(
            Weight::Cause,
            "Confirm it and find the part with `fleetctl burn-in --nodes NODE --suite standard`, \
             before the card is returned.",
        );

    /// DCGM's diagnostic failed a hardware test.
    DcgmTestFailed = entry("dcgm-test-failed", Cause::Hardware, Action::Retest)
        .component(Component::Device)
        .properties(&[Yields])
        .in_logs(
            Weight::Cause,
            "Confirm it with `fleetctl burn-in --nodes NODE --suite standard`, on an idle node \
             with its default power limit.",
        );

    /// The driver reported a fault of the card.
    XidHardware = entry("xid-hardware", Cause::Hardware, Action::Diagnose)
        .component(Component::Device)
        .in_logs(
            Weight::Cause,
            "Drain the node, keep the output of nvidia-bug-report.sh, and run `fleetctl burn-in \
             --nodes NODE --suite standard`.",
        );

    /// Several different programs fault on one card, and on no other.
    XidFollowsCard = entry("xid-follows-card", Cause::Hardware, Action::Retest)
        .component(Component::Device)
        .twin_of(Code::FailuresFollowCard)
        .in_logs(
            Weight::Cause,
            "Drain the node, and confirm it with `fleetctl burn-in --nodes NODE --suite \
             standard`.",
        );

    /// The card's firmware halted, and its sensors no longer answer.
    CardStoppedAnswering = entry("card-stopped-answering", Cause::Hardware, Action::Reboot)
        .component(Component::Device)
        .properties(&[Lasting])
        .in_logs(
            Weight::Cause,
            "Power-cycle the node, undo any overclock, and run `fleetctl burn-in --nodes NODE \
             --suite standard`.",
        );

    /// The card's PCIe link had errors that were corrected. A few are harmless, but a steady stream
    /// means a poor link.
    PcieCorrected = entry("pcie-corrected", Cause::Hardware, Action::Reseat)
        .component(Component::Pcie)
        .twin_of(Code::PcieReplays)
        .in_logs(Weight::Remark, "Reseat the card and its riser, or try pcie_aspm=off.")
        .serious_from(50);

    /// The host's memory had errors that were corrected. A few are harmless, but a steady stream
    /// means a failing module.
    HostMemoryCorrected = entry("host-memory-corrected", Cause::Hardware, Action::Replace)
        .component(Component::HostMemory)
        .twin_of(Code::EccRising)
        .in_logs(Weight::Remark, "Plan to replace the module that the line names.")
        .serious_from(10);

    /// A card is hot, and within its limits.
    CardRunsHot = entry("card-runs-hot", Cause::Hardware, Action::FixCooling)
        .component(Component::Cooling)
        .in_logs(
            Weight::Remark,
            "See whether it stays within them with `fleetctl burn-in --nodes NODE --suite \
             standard`.",
        );

    /// A card has had uncorrectable errors in the past. That alone is no ground for replacement.
    EccHistory = entry("ecc-history", Cause::Hardware, Action::Retest)
        .component(Component::Memory)
        .in_logs(Weight::Remark, "Watch whether the count rises.");

    /// The check before a job found a fault on the card, and saw it confirmed.
    FailedBeforeJob = entry("failed-before-job", Cause::Hardware, Action::Retest)
        .component(Component::Device)
        .in_logs(
            Weight::Cause,
            "Keep the node drained, and run `fleetctl burn-in --nodes NODE --on-drained` for the \
             full evidence.",
        );

    /// The host corrected an error, which harmed nothing.
    OtherCorrected = entry("other-corrected", Cause::Hardware, Action::Retest)
        .in_logs(Weight::Remark, "Watch whether they become frequent.");

    /// The card has retired 60 pages or more, which meets NVIDIA's criterion for replacement.
    TooManyRetiredPages = entry("too-many-retired-pages", Cause::Hardware, Action::Replace)
        .component(Component::Memory)
        .properties(&[ReadFromCounter])
        .twin_of(Code::MemoryBeyondRepair)
        .in_logs(
            Weight::Cause,
            "Drain the node, keep the output of nvidia-bug-report.sh, and have the card \
             replaced.",
        );
}
