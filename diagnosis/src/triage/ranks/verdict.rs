//! What a comparison of ranks concludes, and how that becomes a finding.

use std::collections::BTreeSet;

use fleet_proto::text;

use super::placement::{Placement, is_address};
use crate::attribution::factor;
use crate::triage::meanings::Meanings;
use crate::triage::suggested_experiment::SuggestedExperiment;
use crate::{Cause, Code, Confidence, Exhibit, Finding};

/// How many lines a verdict quotes about its suspects.
pub(super) const MOST_QUOTED: usize = 4;
/// A sentence lists this many runs of ranks, and counts the rest.
const MOST_RUNS_LISTED: usize = 6;

/// Who held the others up, and how that shows.
pub(super) struct Verdict {
    pub(super) code: Code,
    pub(super) confidence: Confidence,
    pub(super) ranks: BTreeSet<u32>,
    /// Nodes that are named apart from any rank.
    pub(super) nodes: BTreeSet<String>,
    /// What was seen. The summary starts with it, and goes on with the code's own meaning.
    pub(super) detail: String,
    pub(super) evidence: Vec<Exhibit>,
}

impl Verdict {
    pub(super) fn new(code: Code, confidence: Confidence, ranks: BTreeSet<u32>) -> Self {
        Self {
            code,
            confidence,
            ranks,
            nodes: BTreeSet::new(),
            detail: String::new(),
            evidence: Vec::new(),
        }
    }

    pub(super) fn into_finding(
        self,
        meanings: &Meanings,
        placement: &Placement,
    ) -> Option<Finding> {
        let nodes_of = |ranks: &mut dyn Iterator<Item = u32>| -> BTreeSet<String> {
            let nodes = ranks.filter_map(|rank| placement.node_of(rank));
            nodes.map(String::from).collect()
        };
        let mut nodes = nodes_of(&mut self.ranks.iter().copied());
        nodes.extend(self.nodes);
        let names_nobody = nodes.is_empty() && self.ranks.is_empty();
        let nodes_to_test = if names_nobody {
            nodes_of(&mut (0..placement.world_size))
        } else {
            nodes.clone()
        };

        let meaning = meanings.of_code(self.code)?;
        let mut finding = meaning.finding_on(self.confidence, &nodes_to_test);
        finding.summary = format!("{} {}", self.detail, finding.summary);
        if nodes.is_empty() && !names_nobody && finding.cause != Cause::Code {
            let ranks = list_ranks(&self.ranks);
            finding.next_step = format!(
                "These logs do not say where {ranks} ran: add the job's output, from a run with \
                 NCCL_DEBUG=INFO, or the launcher's summary. {}",
                meaning.next_step
            );
        } else if nodes.iter().any(|node| is_address(node)) {
            let hint = "These logs give a node only by its address, which `getent hosts` turns \
                        into its name.";
            finding.next_step = format!("{} {hint}", finding.next_step);
        } else if let Some(experiment) = experiment(self.code, &nodes, placement) {
            finding.next_step = format!("{} {experiment}", finding.next_step);
        }
        if finding.cause == Cause::Code {
            finding.follows = vec![factor::JOB.into()];
        }
        finding.ranks = self.ranks.into_iter().collect();
        finding.nodes = nodes.into_iter().collect();
        finding.evidence = self.evidence;
        Some(finding)
    }
}

/// Advice to try the job on the nodes of its suspect ranks, for the codes that trials can settle.
fn experiment(code: Code, nodes: &BTreeSet<String>, placement: &Placement) -> Option<String> {
    let is_hang = match code {
        Code::RankLate | Code::RanksFellSilent => true,
        Code::RankEndedFirst => false,
        _ => return None,
    };
    let experiment = SuggestedExperiment {
        suspects: &Vec::from_iter(nodes.iter().cloned()),
        width: placement.width(),
        launch: None,
        is_hang,
    };
    (!nodes.is_empty()).then(|| experiment.advice())
}

/// As in "rank 3" or "ranks 8-15, 20".
pub(in crate::triage) fn list_ranks(ranks: &BTreeSet<u32>) -> String {
    let ranks: Vec<_> = ranks.iter().copied().collect();
    let runs: Vec<_> = ranks.chunk_by(|left, right| left + 1 == *right).collect();
    let mut words = Vec::new();
    for run in runs.iter().take(MOST_RUNS_LISTED) {
        words.push(match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
    }
    let unlisted: usize = runs
        .iter()
        .skip(MOST_RUNS_LISTED)
        .map(|run| run.len())
        .sum();
    if unlisted > 0 {
        words.push(format!("and {unlisted} more"));
    }
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    format!("{noun} {}", words.join(", "))
}

/// As in "Rank 3, on gpu07,", to start a sentence.
pub(super) fn subject(ranks: &BTreeSet<u32>, placement: &Placement) -> String {
    let listed = list_ranks(ranks).replacen('r', "R", 1);
    let nodes = ranks.iter().filter_map(|&rank| placement.node_of(rank));
    let nodes: BTreeSet<_> = nodes.collect();
    match nodes.len() {
        0 => listed,
        1..=MOST_RUNS_LISTED => format!("{listed}, on {},", fleet_proto::hostlist::fold(nodes)),
        count => format!("{listed}, on {},", text::count(count, "node")),
    }
}
