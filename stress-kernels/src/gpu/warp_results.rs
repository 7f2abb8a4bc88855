//! Counts the results that the warps of a vote hand in. Nothing here touches a card.

use std::collections::BTreeMap;

use bytemuck::{Pod, Zeroable};
use fleet_proto::{Miscompare, Test, miscompare};

use crate::round::Round;

/// No card has this many SMs, so a greater id comes from a damaged result.
const MOST_SM_IDS: usize = 4096;
/// One bad memory cell spoils one result. This many wrong results from one SM are that SM's fault.
const RESULTS_THAT_NAME_AN_SM: usize = 3;

/// What one warp hands in. `cuda/vote.cuh` has the same layout.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct WarpResult {
    digest: u32,
    /// The steps that the warp counted as done.
    steps: u32,
    /// The SM that it started on.
    sm_before: u32,
    /// The SM that it ended on.
    sm_after: u32,
}

impl WarpResult {
    fn answer(self) -> u64 {
        answer(self.digest, self.steps)
    }

    /// The SM that did the work. There is none for a warp that was moved, or that never ran.
    fn sm(self) -> Option<u32> {
        (self.sm_before == self.sm_after && self.steps > 0).then_some(self.sm_before)
    }
}

/// The digest and the steps in one word, since both have to be right.
fn answer(digest: u32, steps: u32) -> u64 {
    u64::from(steps) << 32 | u64::from(digest)
}

/// The most frequent of some values.
#[derive(Default)]
struct Commonest {
    value: u32,
    count: usize,
}

fn commonest(values: impl Iterator<Item = u32>) -> Commonest {
    let mut counts = BTreeMap::<u32, usize>::new();
    for value in values {
        *counts.entry(value).or_default() += 1;
    }
    counts
        .into_iter()
        .map(|(value, count)| Commonest { value, count })
        .max_by_key(|candidate| candidate.count)
        .unwrap_or_default()
}

fn commonest_digest(results: &[WarpResult]) -> Commonest {
    commonest(results.iter().map(|result| result.digest))
}

/// The digest that more than half of the results have.
fn majority(results: &[WarpResult]) -> Option<u32> {
    let digest = commonest_digest(results);
    (2 * digest.count > results.len()).then_some(digest.value)
}

/// The count of one round of a vote, over all of its launches.
pub(crate) struct VoteCount {
    /// What has been checked, and what was wrong.
    pub round: Round,
    /// Whether there was a batch whose answer the host did not know and the SMs did not agree on.
    pub lacks_majority: bool,
    test: Test,
    /// For each SM's id, whether a warp has run on it.
    has_voted: Vec<bool>,
    first_answer: Option<u64>,
    is_unanimous: bool,
}

impl VoteCount {
    /// An empty count, whose wrong results will be filed under `test`.
    pub fn new(test: Test) -> Self {
        Self {
            round: Round::default(),
            lacks_majority: false,
            test,
            has_voted: vec![false; MOST_SM_IDS],
            first_answer: None,
            is_unanimous: true,
        }
    }

    /// Adds the results of launches with the same work. `planted_warps` has one entry for each.
    ///
    /// With no `truth`, the majority of the first launch decides, or else that of them all.
    pub(super) fn add(
        &mut self,
        results: &[WarpResult],
        planted_warps: &[usize],
        truth: Option<u32>,
        steps: u32,
    ) {
        let Some(warps) = results.len().checked_div(planted_warps.len()) else {
            return;
        };
        let decided = truth
            .or_else(|| majority(&results[..warps]))
            .or_else(|| majority(results));
        self.lacks_majority |= decided.is_none();
        let digest = decided.unwrap_or_else(|| commonest_digest(results).value);
        let expected = answer(digest, steps);

        for (launch, &planted_warp) in results.chunks_exact(warps).zip(planted_warps) {
            for (warp, &result) in launch.iter().enumerate() {
                if warp == planted_warp {
                    self.round.planted(result.answer() != expected);
                } else {
                    self.judge(result, expected);
                }
            }
        }
    }

    fn judge(&mut self, result: WarpResult, expected: u64) {
        if let Some(sm) = result.sm()
            && let Some(has_voted) = self.has_voted.get_mut(sm as usize)
        {
            *has_voted = true;
        }
        let got = result.answer();
        let first_answer = *self.first_answer.get_or_insert(got);
        self.is_unanimous &= got == first_answer;
        self.round.tally.checked += 1;
        if got != expected {
            self.round.wrong(Miscompare {
                site: miscompare::Site::Compute.into(),
                part: self.test.into(),
                expected,
                got,
                unit: result.sm(),
                ..Miscompare::default()
            });
        }
    }

    /// How many SMs have handed in a result.
    pub fn voters(&self) -> usize {
        self.has_voted
            .iter()
            .filter(|&&has_voted| has_voted)
            .count()
    }

    /// Whether every warp gave the same wrong answer, which no fault of one SM explains.
    pub fn is_wrong_everywhere(&self) -> bool {
        self.is_unanimous && self.round.tally.wrong > 0
    }

    /// Whether the wrong results all come from one SM, and are too many for a bad memory cell.
    pub fn names_one_sm(&self) -> bool {
        let samples = &self.round.samples;
        let sm = commonest(samples.iter().filter_map(|sample| sample.unit));
        sm.count >= RESULTS_THAT_NAME_AN_SM && sm.count == samples.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEPS: u32 = 8;

    fn result(digest: u32, sm: u32) -> WarpResult {
        WarpResult {
            digest,
            steps: STEPS,
            sm_before: sm,
            sm_after: sm,
        }
    }

    /// Counts one launch with four warps on each SM, whose first warp is the planted one.
    fn counted(digests: &[u32], truth: Option<u32>) -> VoteCount {
        let results: Vec<_> = (0..)
            .zip(digests)
            .map(|(warp, &digest)| result(digest, warp / 4))
            .collect();
        let mut count = VoteCount::new(Test::Special);
        count.add(&results, &[0], truth, STEPS);
        count
    }

    #[test]
    fn the_majority_names_the_odd_sm_and_the_truth_overrules_it() {
        let digests = [9, 5, 5, 5, 5, 5, 5, 5, 1, 2, 3, 4];
        let count = counted(&digests, None);
        assert!(count.names_one_sm());
        assert!(!count.lacks_majority);
        assert_eq!(count.voters(), 3);
        assert_eq!(count.round.samples[0].unit, Some(2));
        assert_eq!(count.round.tally.planted_caught, 1);
        assert!(counted(&digests[..8], Some(6)).is_wrong_everywhere());
        assert_eq!(counted(&[5; 8], None).round.tally.planted_caught, 0);
    }

    #[test]
    fn one_launch_that_is_spoilt_all_over_is_outvoted_by_the_others() {
        let digests = [9, 1, 2, 3, 9, 5, 5, 5, 9, 5, 5, 5, 9, 5, 5, 5];
        let results = digests.map(|digest| result(digest, 0));
        let mut count = VoteCount::new(Test::Special);
        count.add(&results, &[0; 4], None, STEPS);
        assert!(!count.lacks_majority);
        assert_eq!(count.round.tally.wrong, 3);
    }

    #[test]
    fn sms_that_all_differ_are_no_majority() {
        assert!(counted(&[9, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3], None).lacks_majority);
    }
}
