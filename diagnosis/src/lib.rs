//! Turns observations into findings and reports. It is internal to fleetctl.
//!
//! It has no I/O, no clock and no async, so a better rule can judge an old run. [`judge`] gives the
//! report of a run from its [`Evidence`], [`triage()`] that of logs, and [`Code`] lists every
//! finding that they can give.

mod allocation;
mod analysis;
mod attempt;
mod attribution;
mod before_job;
mod burn_in;
mod codes;
pub mod collectives;
mod commands;
mod device;
mod diff;
mod drift;
mod evidence;
mod experiment;
mod explain;
mod finding;
#[cfg(test)]
mod fixture;
mod fleet_state;
mod history;
pub mod network;
mod not_tested;
mod notes;
mod recording;
mod report;
pub mod return_request;
mod rules;
mod speeds;
pub mod times;
mod trace;
mod triage;

pub use analysis::*;
pub use attempt::*;
pub use attribution::OutcomeTable;
pub use burn_in::{judge, judge_and_drop_attempts, timestamp};
pub use codes::{Code, LogMeaning, Property};
pub use commands::{NextStep, standard_burn_in};
pub use diff::*;
pub use drift::{FEWEST_BASELINE_RUNS, WantedBaseline, baselines_wanted};
pub use evidence::*;
pub use experiment::*;
pub use explain::{Explanation, explain, finding_codes};
pub use fleet_state::*;
pub use history::*;
pub use recording::*;
pub use report::*;
pub use rules::expectation_names;
pub use triage::*;
