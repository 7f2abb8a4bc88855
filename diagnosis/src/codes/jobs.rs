//! The codes of `reproduce` and `analyze`, which say what the failures of jobs follow.

area! {
    jobs:

    /// Jobs fail on this card far more than on others, whatever else those have in common with it.
    FailuresFollowCard = entry("failures-follow-card", Cause::Hardware, Action::Diagnose)
        .component(Component::Device)
        .properties(&[InferredFromJobs]);

    /// Jobs fail on this card when it is hot, and not otherwise.
    FailsWhenHot = entry("fails-when-hot", Cause::Hardware, Action::FixCooling)
        .component(Component::Cooling)
        .properties(&[InferredFromJobs]);

    /// Jobs fail on the cards of this node, or on cards of it that always ran together.
    FailuresFollowNode = entry("failures-follow-node", Cause::Hardware, Action::Diagnose)
        .properties(&[InferredFromJobs]);

    /// A burn-in, an experiment or an Xid found a fault on this card, and no burn-in has passed
    /// since.
    FaultOnRecord = entry("fault-on-record", Cause::Hardware, Action::Retest)
        .component(Component::Device);

    /// One job fails on any card, or on every card of one sort, or with one input.
    FailuresFollowJob = entry("failures-follow-job", Cause::Code, Action::FixCode)
        .properties(&[InferredFromJobs]);

    /// The failures say that memory ran out.
    JobOutOfMemory = entry("job-out-of-memory", Cause::Capacity, Action::UseLessMemory);

    /// Failures follow a driver, a rack or another label, or a program's own exceptions follow a
    /// node.
    FailuresFollowSetup = entry("failures-follow-setup", Cause::Environment, Action::FixSetup)
        .properties(&[InferredFromJobs]);

    /// The failures are of set-up: a missing library or file, or a build for other cards.
    JobCannotRun = entry("job-cannot-run", Cause::Environment, Action::FixSetup);

    /// A card or node explains the failures, and so does something that is no hardware.
    FactorsConfounded = entry("factors-confounded", Cause::Undetermined, Action::Retest);

    /// The job fails, and there was no other card or node to compare with.
    NoControl = entry("no-control", Cause::Undetermined, Action::Retest);

    /// No trial failed.
    NotReproduced = entry("not-reproduced", Cause::Undetermined, Action::Retest);

    /// There are too few runs, or too alike, to show what the failures follow.
    TooFewRuns = entry("too-few-runs", Cause::Undetermined, Action::Retest);

    /// The job's output varies, and no answer is shared by enough cards to be the right one.
    OutputsDiffer = entry("outputs-differ", Cause::Undetermined, Action::Retest);
}
