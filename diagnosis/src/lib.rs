//! Observations in, findings out. Internal to fleetctl.
//! It has no I/O, no clock and no async, so a better rule can judge an old run.

mod attempt;
mod burn_in;
mod codes;
mod device;
mod evidence;
mod explain;
#[cfg(test)]
mod fixture;
mod report;
mod rules;
mod triage;

pub use attempt::{Attempt, Trouble};
pub use burn_in::{judge, timestamp};
pub use evidence::{Evidence, NodeEvidence, Target};
pub use explain::{Explanation, explain, finding_codes};
pub use report::*;
pub use triage::{Meaning, Meanings, Weight, triage};
