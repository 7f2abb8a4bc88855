//! The properties by which retests, the fleet's state and triage tell codes apart.

/// Something that holds for every finding with a certain code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Property {
    // What a retest needs.
    /// It comes from a comparison with other cards, so a card tested alone would pass.
    ComparesCards,
    /// It comes from a comparison with what most nodes have.
    ComparesNodes,
    /// A large enough minority of nodes is taken to have been built that way, and passes.
    AcceptsMinorityBuild,
    /// Software can cause it too, so only a sound card beside it shows that the card is at fault.
    NeedsControl,
    /// It is about the link between two cards, so both have to be tested.
    NeedsTwoCards,
    /// It names one card for the tests of its links, so the node's other cards have to be tested too.
    NeedsLinkPartners,
    /// It comes from a comparison with the card's own past, so only a run under the same
    /// conditions can clear it. That has the node's other cards loaded too.
    NeedsBaseline,
    /// It comes from traffic between nodes, so only a test of the network can clear it.
    NeedsTraffic,
    /// It is about the speed of a flow, so a test whose rate is capped lower cannot clear it.
    NeedsFullRate,
    /// It is judged by the suite's own figures, so only the same suite can clear it.
    DependsOnSuite,
    /// The environment causes it, but only under load, so only as hard a test can clear it.
    ShowsOnlyUnderLoad,

    // How the fleet's state and a card's history treat it.
    /// It only says that the device was not tested, so the device keeps its earlier verdict.
    MereAbsence,
    /// It is a suspicion, which is closed when a later test fails the device outright.
    SupersededByFailure,
    /// It is inferred from the outcomes of jobs, so it cannot confirm another such inference.
    InferredFromJobs,

    // How triage ranks it.
    /// It is logged after the failures that it caused, and still explains them.
    Late,
    /// Any other cause in the same logs is the better explanation.
    Yields,
    /// It holds until a reboot, so it can explain a job that failed long after it.
    Lasting,
    /// It is a fault of set-up that no broken card can cause.
    PlainlySetup,
    /// It can be a failure to find or start a card, which any fault since the boot may explain.
    FailsAtStart,
    /// `nvidia-smi` reads it from a counter or a flag, so it may date from any earlier time.
    ReadFromCounter,
    /// It most often follows the job to any node, so its node is not put in `exclude`.
    ExcludesNoNode,
    /// A mismatch between the versions of toolkit, driver and card explains it better.
    ExplainedByVersions,
    /// The node itself went away, which is reported even beside a better explanation.
    NodeOutage,
    /// The job keeps running after it, so it explains a time limit that is reached later.
    RunsUntilTimeLimit,
    /// It does not say why the job ended, so the exit status is the better guide.
    GivesNoReason,
    /// It comes from a GPU's driver or runtime, so it counts in a node's log or as a warning too.
    AboutGpu,
    /// Programs print it and go on, so as a bare line it counts only where the run ends.
    OftenSurvived,
    /// It is what a rank sees when another rank fails, so its own rank and node are no suspects.
    OnlyWaited,
}
