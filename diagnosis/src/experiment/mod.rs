//! `reproduce`: what the trials so far show, and which would show the most next.

mod choice;
mod placement;
mod trials;
mod verdict;

use fleet_proto::outcome::Result as RunResult;
use fleet_proto::{Outcome, ReproduceSpec};

pub use self::placement::Placement;
use self::trials::Done;
use crate::Evidence;
use crate::attribution::{self, Count, Explanation, FAILURES, Kind, Looks, OutcomeTable, Table};

pub struct Experiment<'a> {
    spec: &'a ReproduceSpec,
    evidence: &'a Evidence,
    trials: Vec<Done<'a>>,
    /// Where and how a trial could run.
    placements: Vec<Placement<'a>>,
    /// Its runs are the trials, and then the placements, which count for nothing.
    table: Table,
    suspects: Vec<u32>,
    explanations: Vec<Explanation>,
}

/// A job that spoils its own checkpoint fails everywhere from then on, and so on whatever is tried last.
/// Hardware is blamed only if controls passed between its failures.
fn outlasts_its_controls(
    Explanation {
        rule,
        failure,
        inside,
        ..
    }: &Explanation,
    table: &Table,
) -> bool {
    const CONTROLS_BETWEEN: u32 = 4;
    let result = |run: u32| table.results[run as usize];
    let mut failures = table
        .runs()
        .filter(|&run| result(run) == *failure && rule.holds(table, run));
    let meanwhile = failures.next().unwrap_or(0)..failures.next_back().unwrap_or(0);
    let controls = meanwhile.filter(|&run| {
        !rule.holds(table, run) && [RunResult::Pass, *failure].contains(&result(run))
    });
    let between: Count = controls
        .map(|run| Count::of_one(result(run) == *failure))
        .sum();
    between.runs - between.failed >= CONTROLS_BETWEEN
        && attribution::LEAST_RATIO * between.rate() <= inside.rate()
}

impl<'a> Experiment<'a> {
    pub fn new(spec: &'a ReproduceSpec, evidence: &'a Evidence) -> Self {
        let first = Self::of(
            spec,
            evidence,
            trials::done(spec, evidence),
            placement::all(spec, evidence),
        );
        // A job that will not run on fewer cards says nothing by failing there.
        let needs_more = |it: &&Explanation| {
            let smallest = first
                .table
                .runs()
                .min_by_key(|&run| first.placement(run).gpus.len());
            matches!(&it.rule.0[..], [only] if only.axis(&first.table).kind == Kind::Gpus)
                && smallest.is_some_and(|run| it.rule.holds(&first.table, run))
        };
        let Some(too_few) = first
            .explanations
            .iter()
            .find(needs_more)
            .map(|it| it.rule.clone())
        else {
            return first;
        };
        let Self {
            mut trials,
            placements,
            table,
            ..
        } = first;
        let usable = (trials.len() as u32..)
            .zip(placements)
            .filter(|(run, _)| !too_few.holds(&table, *run));
        let placements = usable.map(|(_, placement)| placement).collect();
        for (_, trial) in (0..)
            .zip(&mut trials)
            .filter(|(run, _)| too_few.holds(&table, *run))
        {
            trial.result = RunResult::NoEvidence;
            trial.reason = "the job does not run on so few cards".into();
        }
        Self::of(spec, evidence, trials, placements)
    }

    fn of(
        spec: &'a ReproduceSpec,
        evidence: &'a Evidence,
        trials: Vec<Done<'a>>,
        placements: Vec<Placement<'a>>,
    ) -> Self {
        let mut sheet = OutcomeTable::default();
        trials
            .iter()
            .for_each(|trial| sheet.add(&trial.outcome(spec)));
        placements
            .iter()
            .for_each(|placement| sheet.add(&placement.outcome(spec)));
        let table = Table::new(sheet);
        let named = |label: &str| {
            let inventory = evidence
                .nodes
                .get(fleet_proto::ids::node_of(label))
                .map(|node| &node.inventory);
            let by_uuid = |name: &String| {
                inventory.is_some_and(|it| {
                    it.gpus.iter().any(|gpu| {
                        gpu.uuid.eq_ignore_ascii_case(name) && it.gpu_id(gpu.index) == label
                    })
                })
            };
            spec.suspects
                .iter()
                .any(|name| name == label || by_uuid(name))
        };
        let hardware = table.axes[OutcomeTable::NODE].marks.start..table.identities().end;
        let suspects: Vec<_> = hardware.filter(|&mark| named(table.label(mark))).collect();
        let mut explanations = attribution::explain(&table, Looks::Repeated, &suspects);
        explanations
            .retain(|it| !it.rule.blames_hardware(&table) || outlasts_its_controls(it, &table));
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

    fn placement(&self, run: u32) -> &Placement<'a> {
        self.trials.get(run as usize).map_or_else(
            || &self.placements[run as usize - self.trials.len()],
            |trial| &trial.placement,
        )
    }

    /// The kind of failure to explain: one that a card could cause, if there is any.
    fn failure(&self) -> Option<RunResult> {
        let seen = |failure: RunResult| {
            self.trials
                .iter()
                .filter(|trial| trial.result == failure)
                .count()
        };
        FAILURES
            .into_iter()
            .filter(|&failure| seen(failure) > 0)
            .max_by_key(|&failure| (failure == RunResult::Fail, seen(failure)))
    }

    /// The trials among `which` that passed, or failed in that way.
    fn count(&self, failure: RunResult, which: impl Fn(u32) -> bool) -> Count {
        let counted = (0..).zip(&self.trials).filter(|(run, trial)| {
            [RunResult::Pass, failure].contains(&trial.result) && which(*run)
        });
        counted
            .map(|(_, trial)| Count::of_one(trial.result == failure))
            .sum()
    }

    fn is_suspect(&self, run: u32) -> bool {
        self.table
            .marks_of(run)
            .iter()
            .any(|mark| self.suspects.contains(mark))
    }

    /// The trials that are evidence, to be stored beside other jobs' outcomes.
    pub fn outcomes(&self) -> Vec<Outcome> {
        let counted = self
            .trials
            .iter()
            .filter(|trial| trial.result != RunResult::NoEvidence);
        counted
            .map(|trial| Outcome {
                id: format!("trial/{}", trial.attempt.task.id),
                ..trial.outcome(self.spec)
            })
            .collect()
    }
}
