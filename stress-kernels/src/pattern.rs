//! Data made from a seed. The kernels compute the same.

pub const SPREAD: u64 = 0x9E37_79B9_7F4A_7C15;
const UNSPREAD: u64 = 0xF1DE_83E1_9937_733D;

pub fn scramble(value: u64) -> u64 {
    let spread = value.wrapping_mul(SPREAD);
    spread ^ (spread >> 32)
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
    /// All ones for data that differ at every address, and zero for a plain background.
    pub noise: u64,
}

impl Pattern {
    #[inline(always)]
    pub fn word(self, number: u64) -> u64 {
        scramble(number.wrapping_add(self.seed)) & self.noise
    }

    /// The word, among the first `words`, that `value` or its complement was written to.
    pub fn origin(self, value: u64, words: u64) -> Option<u64> {
        let numbers = [value, !value].map(|value| unscramble(value).wrapping_sub(self.seed));
        numbers.into_iter().find(|&number| self.noise != 0 && number < words)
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
            let pattern = Pattern { seed, noise: !0 };
            prop_assert_eq!(pattern.origin(pattern.word(word), 1 << 34), Some(word));
            prop_assert_eq!(pattern.origin(!pattern.word(word), 1 << 34), Some(word));
            prop_assert_eq!(pattern.origin(pattern.word(word) ^ (1u64 << bit), 1 << 34), None);
        }
    }
}
