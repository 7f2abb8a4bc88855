//! What the rules give: findings with verdicts, and notes.

use std::collections::{BTreeSet, HashSet};

use fleet_proto::ids::DeviceId;

use crate::{Finding, NodeEvidence, Target, Trend, Verdict};

/// A finding, and the verdict that it gives.
pub(crate) struct Judgement {
    pub(crate) finding: Finding,
    pub(crate) verdict: Verdict,
    /// The devices that get the verdict, which need not be the finding's culprits.
    pub(crate) devices: Vec<DeviceId>,
}

impl Judgement {
    /// Blames one device, and gives it the verdict.
    pub(super) fn of_device(target: &Target<'_>, finding: Finding, verdict: Verdict) -> Self {
        Self {
            finding: finding.on_device(&target.id),
            verdict,
            devices: vec![target.id.clone()],
        }
    }

    /// Blames a node, and gives the verdict to it and to `devices`.
    pub(super) fn of_node(
        node: &NodeEvidence,
        mut finding: Finding,
        verdict: Verdict,
        devices: Vec<DeviceId>,
    ) -> Self {
        finding.nodes = vec![node.name().into()];
        finding.follows = vec!["node".into()];
        Self {
            finding,
            verdict,
            devices,
        }
    }
}

/// What the rules have found so far.
#[derive(Default)]
pub(crate) struct Outcome {
    pub(crate) judgements: Vec<Judgement>,
    /// Remarks that need no action.
    pub(crate) notes: Vec<String>,
    /// How the cards compare with their own pasts.
    pub(crate) trends: Vec<Trend>,
    /// The nodes whose number of InfiniBand ports was compared with others' and not faulted, in
    /// this run or in the one that it retests.
    pub(crate) nodes_with_accepted_ports: BTreeSet<String>,
    /// The same for their RoCE ports.
    pub(crate) nodes_with_accepted_roce: BTreeSet<String>,
    /// The devices whose failures have a shared cause, and so are not held against them.
    pub(super) explained: HashSet<DeviceId>,
    /// For each card that failed its retest, its model and the index of its judgement.
    pub(super) failed_retests: Vec<(String, usize)>,
}

impl Outcome {
    /// The ids of the devices that have a verdict so far.
    pub(super) fn judged_devices(&self) -> HashSet<&DeviceId> {
        self.judgements
            .iter()
            .flat_map(|judgement| &judgement.devices)
            .collect()
    }
}
