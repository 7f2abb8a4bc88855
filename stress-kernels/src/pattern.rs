//! Data made from a seed. The kernels compute the same.

const SPREAD: u64 = 0x9E37_79B9_7F4A_7C15;
const UNSPREAD: u64 = 0xF1DE_83E1_9937_733D;

pub fn scramble(value: u64) -> u64 {
    Pattern::hashed(0).word(value)
}

fn unscramble(value: u64) -> u64 {
    (value ^ (value >> 32)).wrapping_mul(UNSPREAD)
}

pub fn mix(value: u64) -> u64 {
    scramble(scramble(value))
}

/// A seed for one purpose, unrelated to those for others.
pub fn derive(seed: u64, purpose: u64) -> u64 {
    mix(mix(seed).wrapping_add(purpose))
}

/// What memory should hold, before a background is laid over it.
#[derive(Clone, Copy, Debug)]
pub struct Pattern {
    pub seed: u64,
    /// What a word's number is multiplied by.
    pub spread: u64,
}

impl Pattern {
    pub const PLAIN: Self = Self { seed: 0, spread: 0 };
    /// Each word holds its own number.
    pub const ADDRESSES: Self = Self { seed: 0, spread: 1 };

    pub fn hashed(seed: u64) -> Self {
        Self {
            seed,
            spread: SPREAD,
        }
    }

    #[inline(always)]
    pub fn word(self, number: u64) -> u64 {
        let spread = number.wrapping_add(self.seed).wrapping_mul(self.spread);
        spread ^ (spread >> 32)
    }

    /// The word, among the first `words`, that `value` or its complement was written to.
    pub fn origin(self, value: u64, words: u64) -> Option<u64> {
        let numbers = [value, !value].map(|value| unscramble(value).wrapping_sub(self.seed));
        numbers
            .into_iter()
            .find(|&number| self.spread == SPREAD && number < words)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn data_name_their_address_and_a_flipped_bit_does_not(seed: u64, word in 0..1u64 << 34, bit in 0..64u32) {
            let pattern = Pattern::hashed(seed);
            prop_assert_eq!(pattern.origin(pattern.word(word), 1 << 34), Some(word));
            prop_assert_eq!(pattern.origin(!pattern.word(word), 1 << 34), Some(word));
            prop_assert_eq!(pattern.origin(pattern.word(word) ^ (1u64 << bit), 1 << 34), None);
        }
    }
}
