//! How each run's owner fared on other nodes at about the same time.
//!
//! A user who is debugging fails everywhere, and an array that passes elsewhere has no bug. This
//! only sorts runs by their context. What each context is worth is learned from the table.

use super::Event;
use crate::analysis::runs::{HOUR, Run, Runs};

/// How many of the owner's runs are looked at before a run, and how many after it.
const NEIGHBOURS_A_SIDE: usize = 3;

/// The owner's nearest runs on other nodes.
#[derive(Clone, Default)]
struct Neighbours {
    runs: u8,
    failed: u8,
    /// Whether any is a task of the same array.
    share_submission: bool,
}

impl Neighbours {
    /// A number for each sort of context. It is 0 if there are no neighbours.
    fn context(&self) -> u8 {
        let how_many = match self.runs {
            0 => return 0,
            1 => 0,
            2 | 3 => 1,
            _ => 2,
        };
        let how_they_fared = match self.failed {
            0 => 0,
            failed if failed == self.runs => 1,
            failed if 2 * failed < self.runs => 2,
            _ => 3,
        };
        1 + how_many + 3 * how_they_fared + 12 * u8::from(self.share_submission)
    }
}

/// The context of every run of the table. Only the `tested` ones have or give one.
pub(super) fn of_runs(runs: &Runs<'_>, tested: &[u32], event: Event) -> Vec<u8> {
    let can_have_neighbours = |&run: &u32| {
        let run = runs.get(run);
        run.time.is_some() || run.submission != 0
    };
    let with_number = |&number: &u32| (*runs.get(number), number);
    let mut listed: Vec<(Run, u32)> = tested
        .iter()
        .filter(|run| can_have_neighbours(run))
        .map(with_number)
        .collect();
    // The sort is stable, so the order of the file's rows has no say among runs that start together.
    listed.sort_by_cached_key(|(run, _)| (run.owner(), run.start()));

    let mut neighbours = vec![Neighbours::default(); listed.len()];
    add_those_before(&listed, event, &mut neighbours);
    listed.reverse();
    neighbours.reverse();
    add_those_before(&listed, event, &mut neighbours);

    let mut contexts = vec![0; runs.len()];
    for ((_, number), neighbours) in listed.iter().zip(neighbours) {
        contexts[*number as usize] = neighbours.context();
    }
    contexts
}

/// Adds to each listed run's neighbours those that come before it in the list.
fn add_those_before(listed: &[(Run, u32)], event: Event, neighbours: &mut [Neighbours]) {
    // For each run, the nearest one before it with another home. That skips a storm in one step.
    let mut last_elsewhere: Vec<Option<usize>> = Vec::with_capacity(listed.len());
    for (index, ((run, _), found)) in listed.iter().zip(neighbours).enumerate() {
        let nearest_elsewhere = |before: usize| {
            let candidate = before.checked_sub(1)?;
            if listed[candidate].0.home == run.home {
                last_elsewhere[candidate]
            } else {
                Some(candidate)
            }
        };
        let nearest = nearest_elsewhere(index);
        let candidates = std::iter::successors(nearest, |&other| nearest_elsewhere(other));
        for other in candidates.take(NEIGHBOURS_A_SIDE) {
            let (other, _) = &listed[other];
            let shares_submission = run.submission != 0 && other.submission == run.submission;
            if !shares_submission && !is_in_same_hour(run, other) {
                break;
            }
            found.runs += 1;
            found.failed += u8::from(event.befell(other));
            found.share_submission |= shares_submission;
        }
        last_elsewhere.push(nearest);
    }
}

fn is_in_same_hour(run: &Run, other: &Run) -> bool {
    let starts = run.start().zip(other.start());
    run.owner() == other.owner() && starts.is_some_and(|(own, other)| own.abs_diff(other) <= HOUR)
}
