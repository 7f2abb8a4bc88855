//! Trials on fewer nodes. They come only once trials of the full width can teach no more, since
//! the job may need all of its nodes.

use std::collections::BTreeSet;

use fleet_proto::outcome::Result as RunResult;

use super::Wide;
use super::samples;
use crate::Property;
use crate::attribution::{Count, LEAST_RATIO, Looks, contrast};
use crate::experiment::placement::Shape;
use crate::experiment::trials::{EndedTrial, Reason};

/// A smaller size is given up after this many trials that did not run, ...
const TRIES_OF_A_SIZE: usize = 6;
/// ... of which one that had to be stopped counts as this many, for the time that it took.
const TRIES_IN_A_TIMEOUT: usize = 3;
/// That the width matters blames no hardware, so odds of 20 to 1 are enough. This is their log.
const WIDTH_PROVEN: f64 = 3.0;
/// It also takes this many trials on fewer nodes, ...
const LEAST_NARROW_TRIALS: u32 = 10;
/// ... and, if any of them failed, this much weight for the account that no node is to blame.
const FOLLOW_NOTHING_ELSE: f64 = 0.8;

/// A job that will not run on fewer nodes or cards says nothing by failing there. So trials of a
/// smaller size count only once one that is no wider has passed, or if they fail as full ones do.
pub(super) fn set_aside_sizes_that_do_not_run(full: Shape, trials: &mut [EndedTrial<'_>]) {
    let of_full_size = || {
        trials
            .iter()
            .filter(|trial| trial.placement.shape() == full)
    };
    // A job that waits for its missing nodes is cut off too.
    let is_cut_off_usual = of_full_size().any(|trial| trial.reason == Reason::CutOff);
    let has_run = |trial: &&EndedTrial<'_>| match trial.reason {
        Reason::CutOff => is_cut_off_usual,
        reason => trial.result == RunResult::Pass || reason == Reason::Slow,
    };
    let mut sizes_that_run = BTreeSet::from([full]);
    sizes_that_run.extend(
        trials
            .iter()
            .filter(has_run)
            .map(|trial| trial.placement.shape()),
    );
    let usual_errors: BTreeSet<_> = of_full_size().filter_map(own_error).collect();

    for trial in trials {
        let shape = trial.placement.shape();
        let shows_that_it_runs =
            |size: &Shape| size.cards == shape.cards && size.nodes <= shape.nodes;
        if sizes_that_run.iter().any(shows_that_it_runs) || trial.result == RunResult::NoEvidence {
            continue;
        }
        if shape.cards < full.cards {
            trial.set_aside(Reason::TooFewCards);
        } else if own_error(trial).is_none_or(|error| !usual_errors.contains(&error)) {
            trial.set_aside(Reason::TooFewNodes);
        }
    }
}

/// The line that shows a trial's error, unless that is one that missing nodes would give too. Its
/// digits are left out, since ranks, times and addresses differ from trial to trial.
///
/// The error's code would not do, because a program refuses a size with an exception of its own.
fn own_error(trial: &EndedTrial<'_>) -> Option<String> {
    if !matches!(trial.reason, Reason::Failed(_)) {
        return None;
    }
    let finding = trial.finding()?;
    let is_vague = finding.has(Property::OnlyWaited) || finding.has(Property::GivesNoReason);
    if is_vague || trial.reason.is_unknown_failure() {
        return None;
    }
    Some(trial.error().replace(|c: char| c.is_ascii_digit(), ""))
}

impl Wide<'_> {
    /// The full size, on that many nodes.
    pub(super) fn on_nodes(&self, nodes: usize) -> Shape {
        Shape { nodes, ..self.full }
    }

    /// The fewest nodes that any trial has had.
    pub(super) fn narrowest_tried(&self) -> usize {
        let widths = self
            .trials
            .iter()
            .map(|trial| trial.placement.shape().nodes);
        widths.min().unwrap_or(self.full.nodes)
    }

    /// The fewest nodes on which the job has failed.
    pub(super) fn narrowest_failed(&self) -> usize {
        let failures = self.samples.iter().filter(|sample| sample.failed);
        let widths = failures.map(|sample| sample.shape.nodes);
        widths.min().unwrap_or(self.full.nodes)
    }

    /// Half as many nodes, or as few as the user allows.
    pub(super) fn narrower_than(&self, width: usize) -> Option<usize> {
        let fewest = self.fewest_nodes();
        (width > fewest).then(|| (width / 2).max(fewest))
    }

    /// What to try after a width at which no trial was evidence. A job that failed there at once may
    /// have failed in earnest, which a pass on the fewest nodes would show.
    pub(super) fn last_width_to_try(&self, width: usize) -> Option<usize> {
        let fewest = self.fewest_nodes();
        let mut own = self
            .trials
            .iter()
            .filter(|trial| trial.placement.shape().nodes == width);
        let has_waited = own.any(|trial| trial.job_end().is_none_or(|end| end.timed_out));
        (width > fewest && !has_waited).then_some(fewest)
    }

    fn fewest_nodes(&self) -> usize {
        self.spec.min_trial_nodes.max(1) as usize
    }

    pub(super) fn count_at(&self, shape: Shape) -> Count {
        samples::count(self.samples.iter().filter(|sample| sample.shape == shape))
    }

    /// Whether a size has had its tries, and none of them was evidence.
    pub(super) fn does_not_run_at(&self, shape: Shape) -> bool {
        let cost = |trial: &EndedTrial<'_>| match trial.job_end() {
            Some(end) if end.timed_out => TRIES_IN_A_TIMEOUT,
            _ => 1,
        };
        let own = self
            .trials
            .iter()
            .filter(|trial| trial.placement.shape() == shape);
        self.count_at(shape).runs == 0 && own.map(cost).sum::<usize>() >= TRIES_OF_A_SIZE
    }

    /// The trials on more nodes than that.
    pub(super) fn count_wider_than(&self, width: usize) -> Count {
        samples::count(
            self.samples
                .iter()
                .filter(|sample| sample.shape.nodes > width),
        )
    }

    /// Whether the job has been shown to fail much less on that many nodes than on more.
    pub(super) fn is_spared_at(&self, width: usize) -> bool {
        let narrow = self.count_at(self.on_nodes(width));
        let wide = self.count_wider_than(width);
        // A bad node is in fewer of the narrow groups, which lowers their rate too.
        let no_node_stands_out =
            narrow.failed == 0 || self.beliefs.weight_of_nothing() >= FOLLOW_NOTHING_ELSE;
        narrow.runs >= LEAST_NARROW_TRIALS
            && contrast(wide, narrow, Looks::Repeated) >= WIDTH_PROVEN
            && wide.rate() >= LEAST_RATIO * narrow.rate()
            && no_node_stands_out
    }
}
