//! Finds what failures follow. One engine serves tables of past jobs and experiments.
//!
//! A [`Table`] gives each run a list of marks, one for each value of each factor. A [`Rule`] picks
//! the runs that have one or two things in common. `search` finds the rules whose runs fail more
//! often than the rest, `rivals` tests each against whatever else would explain the same failures,
//! and `write_up` turns what is left into findings.

mod cards;
pub(crate) mod next_steps;
mod population;
mod projection;
mod rates;
mod rivals;
mod rule;
mod search;
mod separation;
mod stats;
mod table;
mod write_up;

use std::cmp::Reverse;

use fleet_proto::outcome::Result as RunResult;
pub use fleet_proto::outcome_table::OutcomeTable;

pub(crate) use self::cards::add_slots;
pub(crate) use self::rates::{counted, rates};
pub(crate) use self::rule::{Rule, Term};
pub(crate) use self::search::PROVEN;
pub(crate) use self::stats::{Count, Looks, contrast, log_chance_of_ratio};
pub(crate) use self::table::{Axis, Kind, Mark, Order, Table, factor};
pub(crate) use self::write_up::{code, finding};

/// The kinds of failure. Each is explained by itself, because a shortage, a wrong set-up or a
/// plain exception says nothing of a card.
pub(crate) const FAILURES: [RunResult; 4] = [
    RunResult::Fail,
    RunResult::ProgramError,
    RunResult::OutOfMemory,
    RunResult::Setup,
];
/// With enough runs any difference is certain. One that does not double the rate of failure is
/// not worth acting on.
pub(crate) const LEAST_RATIO: f64 = 2.0;

/// A rule that failures of one kind have been shown to follow.
pub(crate) struct Explanation {
    pub(crate) rule: Rule,
    /// The kind of failure that it explains.
    pub(crate) failure: RunResult,
    /// The runs that the rule holds in.
    pub(crate) inside: Count,
    /// The runs that nothing explains, or if there are none, all the others.
    pub(crate) elsewhere: Count,
    /// Other rules that would explain the same failures as well.
    pub(crate) confounded: Vec<Rule>,
    /// Other rules that would not.
    pub(crate) ruled_out: Vec<RuledOut>,
}

/// A rule that holds in many of an explanation's failures, and is shown not to be their cause.
pub(crate) struct RuledOut {
    pub(crate) rule: Rule,
    /// Its runs that the explanation does not cover.
    pub(crate) other_runs: Count,
}

/// The search takes runs to be independent. A referee knows where they are not.
pub(crate) trait Referee {
    /// Whether a run is to be counted.
    fn is_evidence(&self, _run: u32) -> bool {
        true
    }

    /// Whether a rule that the counts prove may explain that kind of failure.
    fn admits(&self, _rule: &Rule, _failure: RunResult) -> bool {
        true
    }
}

/// The referee of trials, which are independent by design.
pub(crate) struct IndependentRuns;

impl Referee for IndependentRuns {}

/// Explains each kind of failure in turn. Within a kind, the rule with the most failures is first.
///
/// `suspects` are the marks of the devices and nodes that were named before the runs.
pub(crate) fn explain(
    table: &Table,
    looks: Looks,
    suspects: &[Mark],
    referee: &dyn Referee,
) -> Vec<Explanation> {
    let mut explanations = Vec::new();
    for failure in FAILURES {
        if table.results.contains(&failure) {
            explanations
                .extend(search::Search::new(table, failure, looks, suspects, referee).run());
        }
    }
    explanations.retain(|found| found.inside.rate() >= LEAST_RATIO * found.elsewhere.rate());
    explanations.sort_by_key(|found| (found.failure, Reverse(found.inside.failed)));
    explanations
}
