//! The codes that an all-reduce through NCCL gives.

area! {
    collectives:

    /// An all-reduce among the GPUs of one node gave wrong sums twice, while a node with the same
    /// cards and software gave none. It does not show which card or link is at fault.
    AllReduceWrongSums = entry("all-reduce-wrong-sums", Cause::Hardware, Action::Diagnose)
        .component(Component::Interconnect)
        .properties(&[NeedsTraffic, ComparesNodes]);

    /// An all-reduce gave wrong sums, and nothing shows whose fault that is. It happened only once,
    /// or across several nodes, or with no like node to compare with.
    AllReduceWrongUnexplained =
        entry("all-reduce-wrong-unexplained", Cause::Undetermined, Action::Diagnose)
            .properties(&[NeedsTraffic]);

    /// An all-reduce ended in an error, or never finished. The finding names all of its nodes, and
    /// blames none of them.
    AllReduceFailed = entry("all-reduce-failed", Cause::Undetermined, Action::Diagnose)
        .properties(&[NeedsTraffic]);

    /// An all-reduce had less than three quarters of the usual bus bandwidth of like ones.
    AllReduceSlow = entry("all-reduce-slow", Cause::Undetermined, Action::Diagnose)
        .properties(&[NeedsTraffic, NeedsFullRate, ComparesNodes]);

    /// The all-reduce goes wrong in the same way on all nodes, or all groups of nodes, that have
    /// the same cards and software. The cause is what they share.
    AllReduceFailsEverywhere =
        entry("all-reduce-fails-everywhere", Cause::Environment, Action::FixSetup)
            .properties(&[NeedsTraffic]);

    /// The set-up keeps NCCL from working, as a firewall, a wrong interface, or too little shared
    /// or lockable memory does.
    AllReduceSetup = entry("all-reduce-setup", Cause::Environment, Action::FixSetup)
        .properties(&[NeedsTraffic]);

    /// An all-reduce was cut short: a card was busy, a node went away, or fleetctl itself failed.
    AllReduceNotRun = entry("all-reduce-not-run", Cause::Undetermined, Action::Retest)
        .properties(&[NeedsTraffic, MereAbsence]);
}
