//! The codes of `reproduce` and `analyze`, which say what the failures of jobs follow.

area! {
    jobs:

    /// Jobs fail far more often on this card than on others, even others that share its node, model
    /// or driver.
    FailuresFollowCard = entry("failures-follow-card", Cause::Hardware, Action::Diagnose)
        .component(Component::Device)
        .properties(&[InferredFromJobs]);

    /// Jobs fail on this card when it is hot, and not otherwise.
    FailsWhenHot = entry("fails-when-hot", Cause::Hardware, Action::FixCooling)
        .component(Component::Cooling)
        .properties(&[InferredFromJobs]);

    /// Jobs fail on the cards of this node, or on some of its cards that always ran together.
    FailuresFollowNode = entry("failures-follow-node", Cause::Hardware, Action::Diagnose)
        .properties(&[InferredFromJobs]);

    /// Nearly every job that lands on this node fails within a minute, whoever runs it. It is then
    /// free again at once, and so draws in the queue.
    NodeKillsJobs = entry("node-kills-jobs", Cause::Hardware, Action::Diagnose)
        .properties(&[InferredFromJobs]);

    /// This node goes down under its jobs far more often than others do, for the hours that it is
    /// busy.
    CrashesFollowNode = entry("crashes-follow-node", Cause::Hardware, Action::Diagnose)
        .properties(&[InferredFromJobs]);

    /// Jobs reach their time limit far more often on this node or card than on others, as jobs do
    /// that hang or run slowly.
    TimeoutsFollowHardware = entry("timeouts-follow-hardware", Cause::Hardware, Action::Diagnose)
        .properties(&[InferredFromJobs]);

    /// A burn-in, an experiment or an Xid found a fault on this card, and no burn-in has passed
    /// since.
    FaultOnRecord = entry("fault-on-record", Cause::Hardware, Action::Retest)
        .component(Component::Device);

    /// One job fails on any card, on every card of one model or architecture, or with one input.
    FailuresFollowJob = entry("failures-follow-job", Cause::Code, Action::FixCode)
        .properties(&[InferredFromJobs]);

    /// The job fails because memory ran out.
    JobOutOfMemory = entry("job-out-of-memory", Cause::Capacity, Action::UseLessMemory);

    /// Failures follow a driver, a rack or another label, several nodes began to fail together, or
    /// a program's own exceptions follow a node.
    FailuresFollowSetup = entry("failures-follow-setup", Cause::Environment, Action::FixSetup)
        .properties(&[InferredFromJobs]);

    /// For a time, the jobs of many users failed on many nodes at once, as when a file system, the
    /// network or the power is down.
    FleetOutage = entry("fleet-outage", Cause::Environment, Action::FixSetup)
        .properties(&[InferredFromJobs]);

    /// The job fails because of its set-up: a library or a file is missing, or it was built for
    /// other cards.
    JobCannotRun = entry("job-cannot-run", Cause::Environment, Action::FixSetup);

    /// A card or a node would explain the failures, but so would something that is not hardware.
    FactorsConfounded = entry("factors-confounded", Cause::Undetermined, Action::Retest);

    /// The job fails when two nodes are both in it, and not with either alone. That points at the
    /// network between them.
    FailuresFollowPair = entry("failures-follow-pair", Cause::Undetermined, Action::Diagnose)
        .component(Component::Network);

    /// A node went down, or lost touch with the coordinator, during a trial on several nodes.
    NodeLostInTrial = entry("node-lost-in-trial", Cause::Undetermined, Action::Diagnose);

    /// Fewer nodes could run the job than one trial needs.
    TooFewNodes = entry("too-few-nodes", Cause::Undetermined, Action::Retest);

    /// The table lists only failures, so there is nothing to compare them with.
    NoPasses = entry("no-passes", Cause::Undetermined, Action::Retest);

    /// The job fails, and there was no other card or node to compare with.
    NoControl = entry("no-control", Cause::Undetermined, Action::Retest);

    /// No trial failed.
    NotReproduced = entry("not-reproduced", Cause::Undetermined, Action::Retest);

    /// The runs are too few, or too alike, to show what the failures follow.
    TooFewRuns = entry("too-few-runs", Cause::Undetermined, Action::Retest);

    /// The job's output varies, and too few cards agree on any one output to call it the right one.
    OutputsDiffer = entry("outputs-differ", Cause::Undetermined, Action::Retest);
}
