//! The data of one all-reduce, and the check of its sums.
//!
//! Each place has two hashed numbers, and each rank two hashed weights. A rank's word is the
//! weighted sum of the place's numbers. So the sum over all ranks has the same form, and costs no
//! more to work out for a thousand ranks than for two. Sums wrap, and so are exact in any order.

use crate::pattern::{Pattern, PlantedError};

/// What one rank, or the sum of several, makes of a place's two numbers.
#[derive(Clone, Copy, Default)]
struct Weights {
    low: u32,
    high: u32,
}

impl Weights {
    /// One weight of each rank is odd, and so is the total of the low ones. An odd weight loses no
    /// bit, so every bit of every word and of every sum varies.
    fn of_rank(source: Pattern, rank: u32) -> Self {
        let bits = source.word(rank.into());
        let is_first = rank == 0;
        Self {
            low: bits as u32 & !1 | u32::from(is_first),
            high: (bits >> 32) as u32 & !1 | u32::from(!is_first),
        }
    }

    fn weigh(self, numbers: u64) -> u32 {
        let low = self.low.wrapping_mul(numbers as u32);
        let high = self.high.wrapping_mul((numbers >> 32) as u32);
        low.wrapping_add(high)
    }
}

/// What a check of some sums found.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Checked {
    pub sums: u64,
    /// The planted error is not among them.
    pub wrong: u64,
    pub planted_caught: u64,
}

/// One round's data, as one rank knows it.
pub(super) struct RoundData {
    places: Pattern,
    own: Weights,
    total: Weights,
    /// The place at which one rank adds too much, so that every rank's check must fail there.
    planted_at: u64,
    planted_excess: u32,
    is_planter: bool,
}

impl RoundData {
    /// The data of a buffer with that many words. It differs from round to round.
    pub(super) fn new(seed: u64, round: u64, rank: u32, ranks: u32, words: usize) -> Self {
        let places = Pattern::new(seed, 2 * round);
        let weights = Pattern::new(seed, 2 * round + 1);
        let mut total = Weights::default();
        for other in 0..ranks {
            let Weights { low, high } = Weights::of_rank(weights, other);
            total.low = total.low.wrapping_add(low);
            total.high = total.high.wrapping_add(high);
        }
        let planted = PlantedError::within(places, words as u64);
        Self {
            places,
            own: Weights::of_rank(weights, rank),
            total,
            planted_at: planted.index,
            planted_excess: 1 << (planted.flip.trailing_zeros() % u32::BITS),
            is_planter: round % u64::from(ranks.max(1)) == u64::from(rank),
        }
    }

    /// Writes this rank's words from place `first` on.
    pub(super) fn fill(&self, first: u64, words: &mut [u32]) {
        for (place, word) in (first..).zip(&mut *words) {
            *word = self.own.weigh(self.places.word(place));
        }
        if self.is_planter
            && let Some(offset) = self.planted_at.checked_sub(first)
            && let Some(word) = words.get_mut(offset as usize)
        {
            *word = word.wrapping_add(self.planted_excess);
        }
    }

    /// Compares the sums from place `first` on, and adds what it finds to `checked`.
    pub(super) fn check(&self, first: u64, sums: &[u32], checked: &mut Checked) {
        for (place, &got) in (first..).zip(sums) {
            let expected = self.total.weigh(self.places.word(place));
            if got == expected {
                continue;
            }
            if place == self.planted_at && got == expected.wrapping_add(self.planted_excess) {
                checked.planted_caught += 1;
            } else {
                checked.wrong += 1;
            }
        }
        checked.sums += sums.len() as u64;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WORDS: usize = 1000;

    /// The sum of these ranks' words, in an all-reduce that should have had `ranks` of them.
    fn summed(round: u64, added: impl IntoIterator<Item = u32>, ranks: u32) -> Vec<u32> {
        let mut sums = vec![0u32; WORDS];
        for rank in added {
            let data = RoundData::new(7, round, rank, ranks, WORDS);
            let mut words = vec![0; WORDS];
            let (front, back) = words.split_at_mut(300);
            data.fill(0, front);
            data.fill(300, back);
            for (sum, word) in sums.iter_mut().zip(words) {
                *sum = sum.wrapping_add(word);
            }
        }
        sums
    }

    fn check(round: u64, ranks: u32, sums: &[u32]) -> Checked {
        let mut checked = Checked::default();
        RoundData::new(7, round, 0, ranks, WORDS).check(0, sums, &mut checked);
        checked
    }

    #[test]
    fn right_sums_differ_only_by_the_planted_error_and_use_every_bit() {
        for ranks in [1, 2, 3, 8, 128] {
            for round in 0..10 {
                let sums = summed(round, (0..ranks).rev(), ranks);
                let clean = Checked {
                    sums: WORDS as u64,
                    wrong: 0,
                    planted_caught: 1,
                };
                assert_eq!(check(round, ranks, &sums), clean);
                for bit in 0..u32::BITS {
                    let ones = sums.iter().filter(|&sum| sum >> bit & 1 == 1).count();
                    assert!((400..600).contains(&ones), "bit {bit} of {ranks} ranks");
                }
            }
        }
    }

    #[test]
    fn a_flipped_bit_is_one_wrong_sum_wherever_it_is() {
        let sums = summed(1, 0..4, 4);
        let data = RoundData::new(7, 1, 0, 4, WORDS);
        for place in 0..WORDS {
            let mut damaged = sums.clone();
            damaged[place] ^= data.planted_excess.rotate_left(1 + place as u32 % 31);
            assert_eq!(check(1, 4, &damaged).wrong, 1);
        }
    }

    #[test]
    fn a_lost_rank_a_repeated_rank_and_an_old_round_are_wrong() {
        for sums in [
            summed(1, [0, 1, 2], 4),
            summed(1, [0, 1, 2, 2], 4),
            summed(0, 0..4, 4),
        ] {
            assert_eq!(check(1, 4, &sums).wrong, WORDS as u64);
        }
    }
}
