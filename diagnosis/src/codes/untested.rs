//! The codes by which a burn-in says why it could not judge a device.

area! {
    untested:

    /// A hang or a crash that did not recur, or a failure that had no clean control with the same
    /// driver.
    FailureUnexplained = entry("failure-unexplained", Cause::Undetermined, Action::Retest)
        .properties(&[NeedsControl]);

    /// The driver asks for a reset or a reboot before the card is used. Software can bring that
    /// about too.
    RecoveryNeeded = entry("recovery-needed", Cause::Undetermined, Action::ResetGpu);

    /// The PCI bus shows more NVIDIA cards than the driver lists, and nothing says whether they are
    /// broken or kept from the agent.
    CardUnseen = entry("card-unseen", Cause::Undetermined, Action::Retest);

    /// Someone else is using the card or its node, or needed the host's memory.
    Busy = entry("busy", Cause::Undetermined, Action::Retest)
        .properties(&[MereAbsence]);

    /// The node is offline, never joined, restarted, or went silent during its test.
    NodeUnreachable = entry("node-unreachable", Cause::Undetermined, Action::Retest)
        .properties(&[MereAbsence]);

    /// The node fell silent under load, while others stayed in touch. It may have hung or lost
    /// power, or lost its own link. If it restarts, its next run says under what load it went down.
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

    /// No burn-in has tested the device. Only the fleet's state has this.
    NeverTested = entry("never-tested", Cause::Undetermined, Action::Retest);

    /// The run is still going.
    NotFinished = entry("not-finished", Cause::Undetermined, Action::Retest)
        .properties(&[MereAbsence]);

    /// NVML gave no temperature, or the card reached 89 C and states no limit, so the load was not
    /// safe.
    NoTemperature = entry("no-temperature", Cause::Undetermined, Action::Retest);

    /// Less than 99% of the card's free memory could be taken.
    MemoryNotCovered = entry("memory-not-covered", Cause::Undetermined, Action::Retest);

    /// The worker died, ran past its deadline, or missed the error planted to prove its check,
    /// twice.
    ToolFailed = entry("tool-failed", Cause::Undetermined, Action::Retest);
}
