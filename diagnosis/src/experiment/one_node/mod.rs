//! The experiment for a job that runs on one node.
//!
//! `placements` lists the ways in which a trial could run. The engine in `attribution` explains the
//! trials' failures. `choice` picks the next trials with the help of `beliefs`, and `verdict` words
//! the findings.

mod beliefs;
mod choice;
mod fair_controls;
mod placements;
mod verdict;

use std::collections::BTreeSet;
use std::ops::Range;

use fleet_proto::outcome::Result as RunResult;
use fleet_proto::{ReproduceSpec, ids};

use self::fair_controls::FairControls;
use super::Placement;
use super::controls::{self, Exposure};
use super::trials::{EndedTrial, Reason};
use crate::Evidence;
use crate::attribution::{self, Count, Explanation, Kind, Looks, Mark, OutcomeTable, Rule, Table};

/// The trials so far, and what explains their failures.
pub(super) struct OneNode<'a> {
    spec: &'a ReproduceSpec,
    evidence: &'a Evidence,
    /// The trials that have ended, in the order of their numbers.
    pub(super) trials: Vec<EndedTrial<'a>>,
    /// Where and how a trial could run.
    placements: Vec<Placement<'a>>,
    /// Its runs are the trials, and after them the placements. Those count as no evidence, and
    /// are there so that a rule can be asked whether it would hold in them.
    table: Table,
    /// The devices and nodes that the user named.
    suspects: Vec<Mark>,
    explanations: Vec<Explanation>,
}

impl<'a> OneNode<'a> {
    pub(super) fn new(
        spec: &'a ReproduceSpec,
        evidence: &'a Evidence,
        trials: Vec<EndedTrial<'a>>,
    ) -> Self {
        let experiment = Self::explain(spec, evidence, trials, placements::all(spec, evidence));
        match experiment.rule_of_too_few_cards() {
            Some(too_few) => experiment.without(&too_few),
            None => experiment,
        }
    }

    fn explain(
        spec: &'a ReproduceSpec,
        evidence: &'a Evidence,
        trials: Vec<EndedTrial<'a>>,
        placements: Vec<Placement<'a>>,
    ) -> Self {
        let mut outcomes = OutcomeTable::default();
        for trial in &trials {
            outcomes.add(&trial.outcome(spec));
        }
        for placement in &placements {
            outcomes.add(&placement.outcome(spec));
        }
        let table = Table::new(outcomes);
        let suspects: Vec<_> = table
            .hardware()
            .filter(|&mark| is_named_as_suspect(table.label(mark), spec, evidence))
            .collect();
        let mut explanations = attribution::explain(
            &table,
            Looks::Repeated,
            &suspects,
            &attribution::IndependentRuns,
        );
        explanations.retain(|explanation| {
            !explanation.rule.blames_hardware(&table)
                || has_controls_between(explanation, &table, &trials)
        });
        Self {
            spec,
            evidence,
            trials,
            placements,
            table,
            suspects,
            explanations,
        }
    }

    /// The rule that says that the job fails whenever it has few cards, if that has been shown.
    fn rule_of_too_few_cards(&self) -> Option<Rule> {
        let table = &self.table;
        let smallest = table
            .runs()
            .min_by_key(|&run| self.placement(run).shape().cards)?;
        let is_about_size = |rule: &Rule| {
            rule.only_term()
                .is_some_and(|term| term.kind(table) == Kind::Gpus)
        };
        let mut rules = self
            .explanations
            .iter()
            .map(|explanation| &explanation.rule);
        rules
            .find(|rule| is_about_size(rule) && rule.holds(table, smallest))
            .cloned()
    }

    /// A job that will not run on fewer cards says nothing by failing there. So this sets those
    /// trials aside, drops those placements, and explains the rest again.
    fn without(mut self, too_few: &Rule) -> Self {
        let placements = self
            .placement_runs()
            .filter(|&run| !too_few.holds(&self.table, run))
            .map(|run| self.placement(run).clone())
            .collect();
        for (run, trial) in (0..).zip(&mut self.trials) {
            if too_few.holds(&self.table, run) {
                trial.set_aside(Reason::TooFewCards);
            }
        }
        Self::explain(self.spec, self.evidence, self.trials, placements)
    }

    /// The runs of the table that are trials.
    fn trial_runs(&self) -> Range<u32> {
        0..self.trials.len() as u32
    }

    /// The runs of the table that are placements.
    fn placement_runs(&self) -> Range<u32> {
        self.trials.len() as u32..self.table.runs().end
    }

    /// Where a run of the table ran, or would run.
    fn placement(&self, run: u32) -> &Placement<'a> {
        match self.trials.get(run as usize) {
            Some(trial) => &trial.placement,
            None => &self.placements[run as usize - self.trials.len()],
        }
    }

    /// The trials that passed, or failed in that way.
    fn count_all(&self, failure: RunResult) -> Count {
        self.count(failure, |_| true)
    }

    /// The same, among the runs that `is_wanted` picks.
    fn count(&self, failure: RunResult, is_wanted: impl Fn(u32) -> bool) -> Count {
        let mut count = Count::default();
        for (run, trial) in (0..).zip(&self.trials) {
            if [RunResult::Pass, failure].contains(&trial.result) && is_wanted(run) {
                count += Count::of_one(trial.result == failure);
            }
        }
        count
    }

    /// The cards or the nodes on which the job failed in that way.
    fn failed_on(&self, failure: RunResult, kind: Kind) -> BTreeSet<&str> {
        (0..)
            .zip(&self.trials)
            .filter(|(_, trial)| trial.result == failure)
            .flat_map(|(run, _)| self.table.labels_of(run, kind))
            .collect()
    }

    fn is_on_a_suspect(&self, run: u32) -> bool {
        let marks = self.table.marks_of(run);
        marks.iter().any(|mark| self.suspects.contains(mark))
    }
}

/// Whether the user named this node or device, or gave the UUID of the card that is this device.
fn is_named_as_suspect(label: &str, spec: &ReproduceSpec, evidence: &Evidence) -> bool {
    let has_uuid = |uuid: &str| {
        let Some(node) = evidence.nodes.get(ids::node_of(label)) else {
            return false;
        };
        let inventory = &node.inventory;
        let mut gpus = inventory.gpus.iter();
        gpus.any(|gpu| gpu.uuid.eq_ignore_ascii_case(uuid) && inventory.gpu_id(gpu.index) == label)
    };
    spec.suspects
        .iter()
        .any(|name| name == label || has_uuid(name))
}

fn has_controls_between(
    explanation: &Explanation,
    table: &Table,
    trials: &[EndedTrial<'_>],
) -> bool {
    let failure = explanation.failure;
    let fair_controls = FairControls::of(&explanation.rule, table, trials);
    let mut exposures = Vec::new();
    for (run, trial) in (0..).zip(trials) {
        let has_culprit = explanation.rule.holds(table, run);
        if table.bears_on(run, failure) && (has_culprit || fair_controls.include(&trial.placement))
        {
            let failed = table.result(run) == failure;
            exposures.push(Exposure {
                has_culprit,
                failed,
            });
        }
    }
    controls::pass_between_failures(&exposures, explanation.inside)
}
