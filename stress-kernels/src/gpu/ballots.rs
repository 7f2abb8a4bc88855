//! Counts what the warps of a vote hand in. Pure.

use std::collections::BTreeMap;

use bytemuck::{Pod, Zeroable};
use fleet_proto::{Miscompare, Test, miscompare};

use crate::round::Round;

/// No card has this many SMs. A greater id comes of a damaged ballot.
const MOST_SM_IDS: usize = 4096;
/// One bad cell spoils one ballot. This many from one SM are that SM's.
const BALLOTS_THAT_NAME_AN_SM: usize = 3;

/// `ballot.cuh` has the same layout.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Ballot {
    digest: u32,
    steps: u32,
    sm_before: u32,
    sm_after: u32,
}

impl Ballot {
    fn answer(self) -> u64 {
        answer(self.digest, self.steps)
    }

    /// A warp that was moved to another SM, or never ran, speaks for none.
    fn sm(self) -> Option<u32> {
        (self.sm_before == self.sm_after && self.steps > 0).then_some(self.sm_before)
    }
}

fn answer(digest: u32, steps: u32) -> u64 {
    u64::from(steps) << 32 | u64::from(digest)
}

/// With its count.
fn commonest(values: impl Iterator<Item = u32>) -> (u32, usize) {
    let mut counts = BTreeMap::<_, usize>::new();
    values.for_each(|value| *counts.entry(value).or_default() += 1);
    counts
        .into_iter()
        .max_by_key(|(_, count)| *count)
        .unwrap_or_default()
}

pub struct Count {
    pub round: Round,
    /// Where the host does not know the answer, the SMs did not agree on one either.
    pub lacks_majority: bool,
    test: Test,
    has_voted: Vec<bool>,
    first_answer: Option<u64>,
    is_unanimous: bool,
}

impl Count {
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

    /// Takes the ballots of launches with the same work, and for each launch its planted warp.
    /// With no `truth`, the majority of the first launch decides, or else that of them all.
    pub fn add(
        &mut self,
        ballots: &[Ballot],
        planted_warps: &[usize],
        truth: Option<u32>,
        steps: u32,
    ) {
        let Some(warps) = ballots.len().checked_div(planted_warps.len()) else {
            return;
        };
        let of_majority = |ballots: &[Ballot]| {
            let (digest, votes) = commonest(ballots.iter().map(|ballot| ballot.digest));
            (2 * votes > ballots.len()).then_some(digest)
        };
        let digest = truth
            .or_else(|| of_majority(&ballots[..warps]))
            .or_else(|| of_majority(ballots));
        self.lacks_majority |= digest.is_none();
        let digest =
            digest.unwrap_or_else(|| commonest(ballots.iter().map(|ballot| ballot.digest)).0);
        let expected = answer(digest, steps);
        for (launch, &planted_warp) in ballots.chunks_exact(warps).zip(planted_warps) {
            for (warp, &ballot) in launch.iter().enumerate() {
                if warp == planted_warp {
                    self.round.planted(ballot.answer() != expected);
                } else {
                    self.judge(ballot, expected);
                }
            }
        }
    }

    fn judge(&mut self, ballot: Ballot, expected: u64) {
        let got = ballot.answer();
        if let Some(has_voted) = ballot
            .sm()
            .and_then(|sm| self.has_voted.get_mut(sm as usize))
        {
            *has_voted = true;
        }
        self.is_unanimous &= *self.first_answer.get_or_insert(got) == got;
        self.round.tally.checked += 1;
        if got != expected {
            self.round.wrong(Miscompare {
                site: miscompare::Site::Compute.into(),
                part: self.test.into(),
                expected,
                got,
                unit: ballot.sm(),
                ..Miscompare::default()
            });
        }
    }

    pub fn voters(&self) -> usize {
        self.has_voted
            .iter()
            .filter(|&&has_voted| has_voted)
            .count()
    }

    pub fn is_wrong_everywhere(&self) -> bool {
        self.is_unanimous && self.round.tally.wrong > 0
    }

    pub fn names_one_sm(&self) -> bool {
        let (_, of_one_sm) = commonest(self.round.samples.iter().filter_map(|sample| sample.unit));
        of_one_sm >= BALLOTS_THAT_NAME_AN_SM && of_one_sm == self.round.samples.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of one launch with four warps an SM, whose first warp is the planted one.
    fn counted(digests: &[u32], truth: Option<u32>) -> Count {
        let ballot = |(warp, &digest): (u32, &u32)| Ballot {
            digest,
            steps: 8,
            sm_before: warp / 4,
            sm_after: warp / 4,
        };
        let mut count = Count::new(Test::Special);
        count.add(
            &(0..).zip(digests).map(ballot).collect::<Vec<_>>(),
            &[0],
            truth,
            8,
        );
        count
    }

    #[test]
    fn the_majority_names_the_odd_sm_and_the_truth_overrules_it() {
        let digests = [9, 5, 5, 5, 5, 5, 5, 5, 1, 2, 3, 4];
        let count = counted(&digests, None);
        assert!(count.names_one_sm() && !count.lacks_majority && count.voters() == 3);
        assert_eq!(
            (
                count.round.samples[0].unit,
                count.round.tally.planted_caught
            ),
            (Some(2), 1)
        );
        assert!(counted(&digests[..8], Some(6)).is_wrong_everywhere());
        assert_eq!(counted(&[5; 8], None).round.tally.planted_caught, 0);
    }

    #[test]
    fn one_launch_that_is_spoilt_all_over_is_outvoted_by_the_others() {
        let ballot = |digest| Ballot {
            digest,
            steps: 8,
            sm_before: 0,
            sm_after: 0,
        };
        let mut count = Count::new(Test::Special);
        count.add(
            &[9, 1, 2, 3, 9, 5, 5, 5, 9, 5, 5, 5, 9, 5, 5, 5].map(ballot),
            &[0; 4],
            None,
            8,
        );
        assert_eq!((count.lacks_majority, count.round.tally.wrong), (false, 3));
    }

    #[test]
    fn sms_that_all_differ_are_no_majority() {
        assert!(counted(&[9, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3], None).lacks_majority);
    }
}
