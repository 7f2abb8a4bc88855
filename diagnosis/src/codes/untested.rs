//! The codes by which a burn-in says why it could not judge a device.

area! {
    untested:

    /// A test hung or crashed only once, or it failed again with no sound device on the same driver
    /// to compare with.
    FailureUnexplained = entry("failure-unexplained", Cause::Undetermined, Action::Retest)
        .properties(&[NeedsControl]);

    /// The driver asks for a reset or a reboot before the card is used. Software can bring that
    /// about too.
    RecoveryNeeded = entry("recovery-needed", Cause::Undetermined, Action::ResetGpu);

    /// The PCI bus shows more NVIDIA cards than the driver lists. Nothing says whether they are
    /// broken or just hidden from the agent.
    CardUnseen = entry("card-unseen", Cause::Undetermined, Action::Retest);

    /// Slurm gave the job more GPUs on a node than the agent there could see, so some were not
    /// tested.
    AllocatedCardUnseen = entry("allocated-card-unseen", Cause::Undetermined, Action::Retest)
        .properties(&[MereAbsence]);

    /// Someone else is using the card or its node, or needed the host's memory.
    Busy = entry("busy", Cause::Undetermined, Action::Retest)
        .properties(&[MereAbsence]);

    /// The node is offline, never joined, restarted, or went silent during its test.
    NodeUnreachable = entry("node-unreachable", Cause::Undetermined, Action::Retest)
        .properties(&[MereAbsence]);

    /// The node fell silent under load, while others stayed in touch. It may have hung, lost power
    /// or lost its network. If it restarts, its next run says under what load it went down.
    NodeWentSilent = entry("node-went-silent", Cause::Undetermined, Action::Diagnose)
        .properties(&[NodeOutage])
        .in_logs(
            Weight::Symptom,
            "See whether the node is up. If it went down, give triage its `journalctl -k -b -1`, \
             and read its BMC's event log.",
        )
        .differs_in_logs(Action::Retest, "The node's agent stopped answering.");

    /// The run was cancelled before the device's tests were done.
    Cancelled = entry("cancelled", Cause::Undetermined, Action::Retest)
        .properties(&[MereAbsence]);

    /// No burn-in has tested the device. This code appears only in the fleet's state.
    NeverTested = entry("never-tested", Cause::Undetermined, Action::Retest);

    /// The device has not passed at least the suite that `report --require` names since its last
    /// fault. The evidence says what its best pass lacked. This code appears only in a sign-off.
    SuiteNotPassed = entry("suite-not-passed", Cause::Undetermined, Action::Retest);

    /// The device's pass is older than `report --max-age` allows. A later pass of a lesser suite
    /// does not renew it. This code appears only in a sign-off.
    PassTooOld = entry("pass-too-old", Cause::Undetermined, Action::Retest);

    /// A port that was tested is no longer among its node's ports. This code appears only in the
    /// fleet's state.
    PortMissing = entry("port-missing", Cause::Undetermined, Action::Diagnose)
        .component(Component::Network);

    /// The run is still going.
    NotFinished = entry("not-finished", Cause::Undetermined, Action::Retest)
        .properties(&[MereAbsence]);

    /// It was not safe to load the card: NVML gave no temperature, or the card reached 89 C and
    /// states no limit.
    NoTemperature = entry("no-temperature", Cause::Undetermined, Action::Retest);

    /// The test could allocate less than 99% of the card's free memory.
    MemoryNotCovered = entry("memory-not-covered", Cause::Undetermined, Action::Retest);

    /// fleetctl's own test failed twice: its worker died, ran past its deadline, or missed the
    /// error that was planted to prove its check.
    ToolFailed = entry("tool-failed", Cause::Undetermined, Action::Retest);
}
