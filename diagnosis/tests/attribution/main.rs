//! Tests the engine behind `analyze` and `reproduce`, on fleets whose faults are known.
#![allow(clippy::unwrap_used)]

mod analyze;
mod bursty;
mod bursty_generator;
mod cards;
mod crashes;
mod over_time;
mod reproduce;
mod seeded;
mod slow;
mod steady_fleet;
mod wide;

use fleet_diagnosis::{Finding, Report};

/// The findings in short: each as its code, what it follows, and its culprits.
fn told(report: &Report) -> String {
    let one = |finding: &Finding| {
        let mut words = vec![finding.code.clone(), finding.follows.join("+")];
        words.extend(finding.devices.iter().chain(&finding.nodes).cloned());
        words.join(" ")
    };
    let findings: Vec<_> = report.findings.iter().map(one).collect();
    findings.join("; ").trim().into()
}

/// The nodes of the watch list.
fn watched(report: &Report) -> Vec<&str> {
    let lines = report.analysis.iter().flat_map(|found| &found.watch_list);
    lines.map(|line| line.node.as_str()).collect()
}
