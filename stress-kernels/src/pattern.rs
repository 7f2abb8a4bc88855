//! Makes test data from a seed. `cuda/common.cuh` has the same functions for the kernels.

/// An odd multiplier that spreads neighbouring numbers far apart: 2^64 over the golden ratio.
const SPREAD: u64 = 0x9E37_79B9_7F4A_7C15;
/// The inverse of `SPREAD` modulo 2^64.
const UNSPREAD: u64 = 0xF1DE_83E1_9937_733D;

/// A quick hash. It is one-to-one, so data from a wrong address says where it came from.
pub(crate) fn scramble(value: u64) -> u64 {
    Pattern::hashed(0).word(value)
}

fn unscramble(value: u64) -> u64 {
    (value ^ (value >> 32)).wrapping_mul(UNSPREAD)
}

/// A hash that is slower than [`scramble`], and better mixed.
pub(crate) fn mix(value: u64) -> u64 {
    scramble(scramble(value))
}

/// A seed for one purpose, unrelated to those for others.
pub(crate) fn derive(seed: u64, purpose: u64) -> u64 {
    mix(mix(seed).wrapping_add(purpose))
}

/// What memory should hold, before a background is laid over it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pattern {
    /// What is added to a word's number.
    pub seed: u64,
    /// What a word's number is multiplied by.
    pub spread: u64,
}

impl Pattern {
    /// Each word holds 0, so memory holds the background alone.
    pub const PLAIN: Self = Self { seed: 0, spread: 0 };
    /// Each word holds its own number.
    pub const ADDRESSES: Self = Self { seed: 0, spread: 1 };

    /// Each word holds a hash of its number and the seed.
    pub fn hashed(seed: u64) -> Self {
        Self {
            seed,
            spread: SPREAD,
        }
    }

    /// The value of the word with this number.
    #[inline(always)]
    pub fn word(self, number: u64) -> u64 {
        let spread = number.wrapping_add(self.seed).wrapping_mul(self.spread);
        spread ^ (spread >> 32)
    }

    /// The word, among the first `words`, that `value` or its complement was written to.
    pub fn origin(self, value: u64, words: u64) -> Option<u64> {
        // Only hashed data is unlikely enough to name a word by chance.
        if self.spread != SPREAD {
            return None;
        }
        let numbers = [value, !value].map(|value| unscramble(value).wrapping_sub(self.seed));
        numbers.into_iter().find(|&number| number < words)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: prop::test_runner::RngSeed::Fixed(1),
            ..Default::default()
        })]

        #[test]
        fn data_name_their_address_and_a_flipped_bit_does_not(
            seed: u64,
            word in 0..1u64 << 34,
            bit in 0..64u32,
        ) {
            let pattern = Pattern::hashed(seed);
            prop_assert_eq!(pattern.origin(pattern.word(word), 1 << 34), Some(word));
            prop_assert_eq!(pattern.origin(!pattern.word(word), 1 << 34), Some(word));
            prop_assert_eq!(pattern.origin(pattern.word(word) ^ (1u64 << bit), 1 << 34), None);
        }
    }
}
