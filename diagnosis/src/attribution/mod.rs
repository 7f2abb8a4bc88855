//! What do failures follow? One engine, for tables of past jobs and for experiments.

mod outcome_table;
mod population;
mod rule;
mod search;
mod separation;
mod stats;
mod table;
mod write_up;

use fleet_proto::outcome::Result as RunResult;

pub use self::outcome_table::OutcomeTable;
pub use self::rule::{Rule, Term, narrows};
pub use self::search::Explanation;
pub use self::stats::{Count, Looks, at_least};
pub use self::table::{HEATED, Kind, Table, VARIED};
pub use self::write_up::{counted, finding, rates};

/// A shortage, a wrong set-up or a plain exception says nothing of a card, so each kind of failure is explained by itself.
pub const FAILURES: [RunResult; 4] = [
    RunResult::Fail,
    RunResult::ProgramError,
    RunResult::OutOfMemory,
    RunResult::Setup,
];
/// With enough runs any difference is certain. One that does not double the failures is not worth acting on.
pub const LEAST_RATIO: f64 = 2.0;

/// `suspects` are the marks of devices and nodes that were named before the runs.
pub fn explain(table: &Table, looks: Looks, suspects: &[u32]) -> Vec<Explanation> {
    let seen = FAILURES
        .into_iter()
        .filter(|failure| table.results.contains(failure));
    let mut found: Vec<_> = seen
        .flat_map(|failure| search::Search::new(table, failure, looks, suspects).run())
        .collect();
    found.retain(|it| it.inside.rate() >= LEAST_RATIO * it.elsewhere.rate());
    found.sort_by_key(|it| (it.failure, std::cmp::Reverse(it.inside.failed)));
    found
}
