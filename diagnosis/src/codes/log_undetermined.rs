//! The codes for what logs show without showing its cause.

area! {
    log_undetermined:

    /// A kernel faulted. A bug and a bad card both do that, and these logs do not say which.
    GpuFault = entry("gpu-fault", Cause::Undetermined, Action::Retest)
        .properties(&[ExcludesNoNode, AboutGpu])
        .in_logs(
            Weight::Symptom,
            "If the job fails within minutes, run `fleetctl reproduce --nodes NODE --sanitize -- \
             COMMAND`, which tries it on each card and under compute-sanitizer. If it takes \
             hours, run it as `fleetctl record -- COMMAND`. For heat and memory errors, run \
             `nvidia-smi -q | fleetctl triage` on the node.",
        );

    /// The driver reported an error that can come from the card, the driver or the program.
    XidUnexplained = entry("xid-unexplained", Cause::Undetermined, Action::Retest)
        .in_logs(
            Weight::Symptom,
            "Reset the card and run `fleetctl burn-in --nodes NODE --suite standard`. If it \
             passes, try another driver release.",
        );

    /// The driver could not start a card. That can be the card, its slot, the firmware or the
    /// driver.
    CardDidNotStart = entry("card-did-not-start", Cause::Undetermined, Action::Reboot)
        .component(Component::Device)
        .twin_of(Code::CardMissing)
        .in_logs(
            Weight::Symptom,
            "Power-cycle the node, read dmesg, and try another driver release. Then run \
             `fleetctl burn-in --nodes NODE --suite standard`.",
        );

    /// The card needs a reset, and these logs do not say why.
    CardNeedsReset = entry("card-needs-reset", Cause::Undetermined, Action::ResetGpu)
        .component(Component::Device)
        .twin_of(Code::RecoveryNeeded)
        .in_logs(
            Weight::Symptom,
            "Give triage the node's kernel log, whose first Xid gives the reason.",
        );

    /// Some of the card's sensors do not answer.
    SensorError = entry("sensor-error", Cause::Undetermined, Action::Reboot)
        .component(Component::Device)
        .in_logs(
            Weight::Symptom,
            "Give triage the node's kernel log, power-cycle the node, and run `fleetctl burn-in \
             --nodes NODE --suite standard`.",
        );

    /// The card's record of its own errors is damaged. It may still compute soundly.
    InforomCorrupt = entry("inforom-corrupt", Cause::Undetermined, Action::Diagnose)
        .component(Component::Device)
        .in_logs(
            Weight::Symptom,
            "Run `fleetctl burn-in --nodes NODE --suite standard`, and tell the vendor.",
        );

    /// An NVSwitch reported an error that is not fatal.
    NvswitchError = entry("nvswitch-error", Cause::Undetermined, Action::Retest)
        .component(Component::Interconnect)
        .in_logs(
            Weight::Symptom,
            "Read Fabric Manager's log, and watch whether it recurs on one link.",
        );

    /// A PCIe transaction failed, and the link survived.
    PcieError = entry("pcie-error", Cause::Undetermined, Action::Retest)
        .component(Component::Pcie)
        .in_logs(
            Weight::Symptom,
            "Find the device with `lspci -t`. Check ACS and the IOMMU, and reseat it if this \
             recurs.",
        );

    /// An InfiniBand transfer gave up. A dead peer, a setting and a bad link all do that.
    NetworkError = entry("network-error", Cause::Undetermined, Action::Retest)
        .component(Component::Network)
        .properties(&[OnlyWaited])
        .in_logs(
            Weight::Symptom,
            "Give triage the peer's logs, and test the ports of the job's nodes with `fleetctl \
             burn-in --nodes NODE --devices network`.",
        );

    /// The scheduler lost a node.
    NodeFailed = entry("node-failed", Cause::Undetermined, Action::Retest)
        .in_logs(
            Weight::Symptom,
            "Give triage that node's `journalctl -k -b -1`, and read its BMC's event log.",
        );

    /// The node restarted.
    NodeRebooted = entry("node-rebooted", Cause::Undetermined, Action::Retest)
        .properties(&[NodeOutage])
        .in_logs(
            Weight::Symptom,
            "If that was not planned, give triage its `journalctl -k -b -1`, and read its BMC's \
             event log.",
        );

    /// The process crashed on the host. That is most often a bug or mismatched libraries.
    ProcessCrashed = entry("process-crashed", Cause::Undetermined, Action::Retest)
        .in_logs(
            Weight::Symptom,
            "Get a backtrace with `python -X faulthandler` or gdb. If it follows one node, run a \
             burn-in there.",
        );

    /// A CUDA library failed without saying why. A full card, an earlier fault and a wrong version
    /// all do that.
    LibraryCallFailed = entry("library-call-failed", Cause::Undetermined, Action::Retest)
        .properties(&[FailsAtStart, ExplainedByVersions, AboutGpu])
        .in_logs(
            Weight::Vague,
            "Run it again with CUDA_LAUNCH_BLOCKING=1, and watch the card's memory with \
             nvidia-smi.",
        );

    /// The kernel or the driver reported trouble of no known kind.
    KernelTrouble = entry("kernel-trouble", Cause::Undetermined, Action::Reboot)
        .in_logs(
            Weight::Vague,
            "Read the lines around it, reboot the node, and run `fleetctl burn-in --nodes NODE \
             --suite standard`.",
        );

    /// The X server stopped. Its settings and the driver do that far more often than a card.
    XServerFailed = entry("x-server-failed", Cause::Undetermined, Action::Retest)
        .in_logs(
            Weight::Vague,
            "Give triage the file that `nvidia-bug-report.sh` writes on that machine.",
        );

    /// The test did not do its work, so its result means nothing, even if it says OK.
    ToolDidNotRun = entry("tool-did-not-run", Cause::Undetermined, Action::Retest)
        .in_logs(
            Weight::Vague,
            "Fix the tool's set-up, or run `fleetctl burn-in --nodes NODE --suite standard`.",
        );

    /// Ranks timed out waiting for another rank. That is a consequence, and its cause is not in
    /// these logs.
    CollectiveTimeout = entry("collective-timeout", Cause::Undetermined, Action::Retest)
        .properties(&[RunsUntilTimeLimit, OnlyWaited])
        .in_logs(
            Weight::Vague,
            "Give triage every rank's log, and add --nodes to bring in the nodes' kernel logs.",
        );

    /// The process was killed from outside, most often for host memory.
    ProcessKilled = entry("process-killed", Cause::Undetermined, Action::Retest)
        .properties(&[GivesNoReason, ExcludesNoNode])
        .in_logs(
            Weight::Vague,
            "Give triage the node's kernel log, or the output of `sacct` or `kubectl describe \
             pod`.",
        );

    /// A process ended because another one did. That other process's error is not in these logs.
    PeerWentAway = entry("peer-went-away", Cause::Undetermined, Action::Retest)
        .properties(&[GivesNoReason, OnlyWaited, OftenSurvived])
        .in_logs(
            Weight::Aftermath,
            "Give triage every rank's log, and add --nodes to bring in the nodes' kernel logs.",
        );

    /// The driver cleaned up after a process that ended or an earlier error.
    ChannelCleanup = entry("channel-cleanup", Cause::Undetermined, Action::Retest)
        .properties(&[ExcludesNoNode])
        .in_logs(
            Weight::Aftermath,
            "Give triage the job's log, and the kernel log from before this line.",
        );

    /// Something failed that no signature knows.
    UnknownFailure = entry("unknown-failure", Cause::Undetermined, Action::Retest)
        .properties(&[FailsAtStart, GivesNoReason, OftenSurvived])
        .in_logs(
            Weight::Aftermath,
            "Read the quoted lines. To rule the hardware out, run `fleetctl burn-in --nodes NODE \
             --suite standard`; to teach triage this message, use --rules.",
        );

    /// The loss stopped being finite. Bad data, a bad setting and a bad card all do that.
    LossNotFinite = entry("loss-not-finite", Cause::Undetermined, Action::Retest)
        .properties(&[RunsUntilTimeLimit])
        .in_logs(
            Weight::Precursor,
            "Run the same seed on another card: the same step again is code or data. Otherwise \
             run `fleetctl burn-in --nodes NODE --suite standard`.",
        );

    /// A program crashed on the node, with no sign that it used a GPU.
    OtherProcessCrashed = entry("other-process-crashed", Cause::Undetermined, Action::Retest)
        .in_logs(Weight::Remark, "If it is the job's program, give triage the job's output.");

    /// A numeric warning was printed.
    NumericWarning = entry("numeric-warning", Cause::Undetermined, Action::Retest)
        .in_logs(Weight::Remark, "Look at it if the loss goes bad.");

    /// A card's NVLinks are inactive, which is normal without a bridge.
    NvlinkInactive = entry("nvlink-inactive", Cause::Undetermined, Action::Retest)
        .component(Component::Interconnect)
        .in_logs(Weight::Remark, "If it has links, read the kernel log.");

    /// The driver logged an Xid that needs no action.
    XidNotice = entry("xid-notice", Cause::Undetermined, Action::Retest)
        .in_logs(Weight::Remark, "`fleetctl explain` describes it.");

    /// The job was stopped by hand.
    Interrupted = entry("interrupted", Cause::Undetermined, Action::Retest)
        .in_logs(Weight::Remark, "Nothing is wrong, unless it was stopped because it hung.");

    /// A log could not be read to its end, so it cannot be called clean.
    LogUnreadable = entry("log-unreadable", Cause::Undetermined, Action::Retest)
        .in_logs(
            Weight::Vague,
            "Fix the problem that is quoted for each file, and run triage again.",
        );

    /// A stress test failed every card that it ran on, so the test, the driver or the node is as
    /// likely to be at fault as the cards.
    StressTestFailedEverywhere =
        entry("stress-test-failed-everywhere", Cause::Undetermined, Action::Retest)
        .in_logs(
            Weight::Symptom,
            "Run `fleetctl burn-in --nodes NODE --suite standard`, which checks against the true \
             answer.",
        );

    /// A card is near its shutdown temperature, or its hardware has slowed it.
    CardNearLimit = entry("card-near-limit", Cause::Undetermined, Action::Retest)
        .component(Component::Cooling)
        .in_logs(
            Weight::Symptom,
            "Check its fans and its power, and run `fleetctl burn-in --nodes NODE --suite \
             standard`, which heats it under a guard.",
        );
}
