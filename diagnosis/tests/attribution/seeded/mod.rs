//! Seeded fleets with a known cause of failure.
//!
//! The tests beside this folder use a few of them. `cargo xtask bench attribution` includes this
//! module too, and measures the engine on thousands.

pub mod bursty;
pub mod tables;
pub mod trials;

use fleet_diagnosis::{Cause, Report};

/// The devices and nodes that a report says are broken.
pub fn blamed(report: &Report) -> Vec<&str> {
    report
        .findings
        .iter()
        .filter(|finding| finding.cause == Cause::Hardware)
        .flat_map(|finding| finding.devices.iter().chain(&finding.nodes))
        .map(String::as_str)
        .collect()
}
