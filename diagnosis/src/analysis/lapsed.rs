//! Hardware that failed when it was hot, and whose failures have stopped.
//!
//! The search that finds such a fault does not look at time. After its fan is mended a card has no
//! more hot runs, so nothing there would ever clear it.

use super::bursts::commonest;
use super::factors::Explained;
use super::hardware::LONG_QUIET;
use super::runs::{Run, Runs, Seconds, in_words};
use crate::attribution::{self, Kind, Mark};
use crate::{Cause, WatchedNode, standard_burn_in};

/// Failures have stopped if the node has run for [`LONG_QUIET`] since the last, and this many more
/// would have come at their earlier pace. That gives odds of 20 to 1.
const FAILURES_MISSED: f64 = 3.0;

/// The line of the watch list that takes the place of an explanation's finding, if one does.
///
/// `suspects` are the cards with a fault on record. Those stay findings until they pass a burn-in.
pub(super) fn watched_instead(
    runs: &Runs<'_>,
    explained: &Explained,
    suspects: &[Mark],
) -> Option<WatchedNode> {
    let Explained {
        explanation,
        failed,
    } = explained;
    // Only heat is the hardware's own doing. Small runs say nothing of a fault in large ones.
    let is_of_heat = explanation.rule.term(runs.table, Kind::Heat).is_some();
    if !is_of_heat || attribution::code(runs.table, explanation).cause() != Cause::Hardware {
        return None;
    }
    let mut marks = explanation.rule.terms.iter().flat_map(|term| &term.marks);
    if marks.any(|mark| suspects.contains(mark)) {
        return None;
    }
    let home = commonest(failed.iter().map(|&run| runs.get(run).home))?;
    let last_seen = quiet_since(runs, home, failed)?;
    let node = runs.table.label(runs.node_of(home)?);
    Some(WatchedNode {
        node: node.into(),
        devices: Vec::new(),
        reason: format!(
            "With {}, {} of {} runs failed, but none since {}. That suggests that it is over, but \
             is no proof.",
            explanation.rule.describe(runs.table),
            explanation.inside.failed,
            explanation.inside.runs,
            in_words(last_seen)
        ),
        burn_in: standard_burn_in(node),
    })
}

/// The time of the last of these failures, if the place has run well enough since.
fn quiet_since(runs: &Runs<'_>, place: Mark, failed: &[u32]) -> Option<Seconds> {
    let times = || failed.iter().filter_map(|&run| runs.get(run).time);
    let first = times().min()?;
    let last = times().max()?;
    let all = runs.on(place).iter().map(|&run| runs.get(run));
    let since_first = all.filter(|run| run.is_finished() && run.time >= Some(first));
    let (later, during): (Vec<&Run>, Vec<&Run>) =
        since_first.partition(|run| run.time > Some(last));

    let is_long_quiet = later.last()?.time? - last >= LONG_QUIET;
    let missed = failed.len() as f64 * later.len() as f64 / during.len() as f64;
    (is_long_quiet && missed >= FAILURES_MISSED).then_some(last)
}
