//! The codes for what a comparison of a job's ranks shows.

area! {
    log_ranks:

    /// A rank never entered the collective that the others wait in. A stuck data loader, a branch
    /// that only it takes and a hung card all do that.
    RankLate = entry("rank-late", Cause::Undetermined, Action::Retest)
        .in_logs(
            Weight::Symptom,
            "Read that rank's last lines, or its stack with `py-spy dump` if it still runs. Then \
             run `fleetctl triage --nodes NODE` for its kernel log, and `fleetctl burn-in --nodes \
             NODE --suite standard`.",
        );

    /// Some ranks stopped answering, and the others waited for them. A crash of the node, its
    /// network and a hung process all do that.
    RanksFellSilent = entry("ranks-fell-silent", Cause::Undetermined, Action::Retest)
        .in_logs(
            Weight::Symptom,
            "See whether the node is up, and run `fleetctl triage --nodes NODE` for its kernel \
             log. Then run `fleetctl burn-in --nodes NODE --suite standard`.",
        );

    /// A rank ended before the others, and left no error of its own in these logs.
    RankEndedFirst = entry("rank-ended-first", Cause::Undetermined, Action::Retest)
        .properties(&[GivesNoReason])
        .in_logs(
            Weight::Symptom,
            "Give triage that rank's own output, and run `fleetctl triage --nodes NODE` for its \
             kernel log, which shows a kill for lack of memory.",
        );

    /// One node is at an end of every connection that failed. Its adapter, its cable, its switch
    /// port and a crash of the node all do that.
    ConnectionsFollowNode = entry("connections-follow-node", Cause::Undetermined, Action::Retest)
        .component(Component::Network)
        .in_logs(
            Weight::Symptom,
            "Run `fleetctl triage --nodes NODE` for its kernel log. Then test its ports with \
             `fleetctl burn-in --nodes all --devices network --only NODE`.",
        );

    /// Every rank entered the same collective, and it did not finish. Nobody is late, which points
    /// at the network between them.
    NoRankLate = entry("no-rank-late", Cause::Undetermined, Action::Retest)
        .component(Component::Network)
        .in_logs(
            Weight::Symptom,
            "Run `fleetctl triage --nodes NODE` for ports that went down, and test the network \
             between those nodes with `fleetctl burn-in --nodes NODE --devices network`. With \
             NCCL_DEBUG=WARN, NCCL names a connection that fails.",
        );

    /// Ranks wait for each other in different process groups, so none can go on.
    RanksDeadlocked = entry("ranks-deadlocked", Cause::Code, Action::FixCode)
        .in_logs(
            Weight::Cause,
            "Make every rank call its collectives in the same order. \
             TORCH_DISTRIBUTED_DEBUG=DETAIL names the calls.",
        );
}
