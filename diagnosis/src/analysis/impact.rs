//! What failures have cost, and the order of findings that follows from it.

use super::runs::{Runs, timestamp};
use crate::{Cause, Finding, Impact};

/// The impact of these failed runs.
pub(super) fn of(runs: &Runs<'_>, failed: &[u32]) -> Impact {
    let failed_runs = || failed.iter().map(|&run| runs.get(run));
    let times = || failed_runs().filter_map(|run| run.time);
    let gpu_hours = failed_runs().filter_map(|run| run.gpu_hours());
    Impact {
        failed_runs: failed.len() as u32,
        gpu_hours_lost: total(gpu_hours),
        began: times().min().map(timestamp),
        last_seen: times().max().map(timestamp),
    }
}

/// The sum of some figures as the report gives it, or `None` if there are none.
pub(super) fn total(figures: impl Iterator<Item = f64>) -> Option<f64> {
    figures.reduce(|sum, figure| sum + figure).map(rounded)
}

/// A figure to three decimals.
pub(super) fn rounded(figure: f64) -> f64 {
    (1e3 * figure).round() / 1e3
}

/// Puts the finding that has lost the most GPU-hours first.
///
/// Hardware goes before all else however little it has cost so far, since the first finding sets
/// the exit status. What is undetermined goes last.
pub(super) fn rank(findings: &mut [Finding]) {
    let tier = |finding: &Finding| match finding.cause {
        Cause::Hardware => 0,
        Cause::Undetermined => 2,
        _ => 1,
    };
    let lost = |finding: &Finding| {
        let gpu_hours = finding
            .impact
            .as_ref()
            .and_then(|impact| impact.gpu_hours_lost);
        gpu_hours.unwrap_or(0.0)
    };
    let failed_runs = |finding: &Finding| finding.impact.as_ref().map(|impact| impact.failed_runs);
    findings.sort_by(|left, right| {
        tier(left)
            .cmp(&tier(right))
            .then(lost(right).total_cmp(&lost(left)))
            .then(left.cause.cmp(&right.cause))
            .then(left.confidence.cmp(&right.confidence))
            .then(failed_runs(right).cmp(&failed_runs(left)))
    });
}
