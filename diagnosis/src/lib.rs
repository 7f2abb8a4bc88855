//! Observations in, findings out. Internal to fleetctl.
//! It has no I/O, no clock and no async, so a better rule can judge an old run.

mod analysis;
mod attempt;
mod attribution;
mod burn_in;
mod codes;
mod commands;
mod device;
mod diff;
mod evidence;
mod experiment;
mod explain;
mod finding;
#[cfg(test)]
mod fixture;
mod fleet_state;
mod history;
mod not_tested;
mod notes;
mod recording;
mod report;
pub mod return_request;
mod rules;
mod speeds;
mod trace;
mod triage;

pub use analysis::*;
pub use attempt::*;
pub use attribution::OutcomeTable;
pub use burn_in::{judge, timestamp};
pub use codes::{Code, LogMeaning, Property};
pub use commands::NextStep;
pub use diff::*;
pub use evidence::*;
pub use experiment::*;
pub use explain::{Explanation, explain, finding_codes};
pub use fleet_state::*;
pub use history::*;
pub use recording::{Recorded, judge_recording};
pub use report::*;
pub use rules::expectation_names;

/// Whether a finding comes of a comparison with other cards or nodes.
pub fn needs_peers(code: &str) -> bool {
    // TEMPORARY
    Code::from_id(code).is_some_and(|code| code.has(Property::ComparesCards))
}

/// Whether it comes of what most nodes have.
pub fn needs_majority(code: &str) -> bool {
    [codes::DIFFERS_FROM_SPEC.id, codes::INFINIBAND_PORT.id].contains(&code)
}

/// How many sound nodes a retest of such a finding needs beside `odd` ones.
pub fn sound_nodes_needed(code: &str, odd: usize) -> usize {
    if code == codes::INFINIBAND_PORT.id {
        return rules::network::sound_nodes_needed(odd);
    }
    odd + 1
}

pub use triage::*;
