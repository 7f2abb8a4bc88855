//! What a warp hands in for the votes of `ranges.cu`, worked out on the host.

use crate::chain::{absorb, absorb_wide};
use crate::pattern::scramble;
use crate::truth::over_lanes;

/// A fused multiply-add, a product and a sum in each of the five ranges.
pub const FLOPS_A_STEP: u64 = 20;

#[derive(Clone, Copy)]
pub enum Precision {
    Single,
    Double,
}

impl Precision {
    fn fraction_bits(self) -> u32 {
        match self {
            Self::Single => 23,
            Self::Double => 52,
        }
    }

    /// The exponent field of 1.
    fn bias(self) -> u64 {
        match self {
            Self::Single => 127,
            Self::Double => 1023,
        }
    }

    fn sign(self) -> u64 {
        match self {
            Self::Single => 1 << 31,
            Self::Double => 1 << 63,
        }
    }

    /// Either sign, any fraction, and an exponent field of `least` plus the bits of `spread`.
    fn within(self, random: u64, least: u64, spread: u64) -> u64 {
        let shift = self.fraction_bits();
        let kept = self.sign() | spread << shift | ((1 << shift) - 1);
        (random & kept) + (least << shift)
    }

    /// The bits of x * y + z, of x * y and of x + z.
    fn results(self, inputs: [u64; 3]) -> [u64; 3] {
        match self {
            Self::Single => {
                let [x, y, z] = inputs.map(|bits| f32::from_bits(bits as u32));
                [x.mul_add(y, z), x * y, x + z].map(|result| result.to_bits().into())
            }
            Self::Double => {
                let [x, y, z] = inputs.map(f64::from_bits);
                [x.mul_add(y, z), x * y, x + z].map(f64::to_bits)
            }
        }
    }

    /// Of one step: tiny, huge, subnormal, cancelling, and far apart.
    fn inputs(self, counter: u64) -> [[u64; 3]; 5] {
        let one = self.bias();
        let tiny = one / 2 - 15;
        let huge = one + one / 2 - 11;
        let top = 2 * one - 15;
        let a = scramble(counter);
        let b = scramble(a);
        let c = scramble(b);

        let [x, y] = [a, c].map(|random| self.within(random, one - 7, 15));
        let [_, product, _] = self.results([x, y, 0]);
        [
            [
                self.within(a, tiny, 15),
                self.within(b, tiny, 31),
                self.within(c, 1, 7),
            ],
            [
                self.within(b, huge, 15),
                self.within(c, huge, 15),
                self.within(a, top, 15),
            ],
            [self.within(c, 0, 0), x, self.within(b, 0, 0)],
            [x, y, product ^ self.sign()],
            [b, a, c].map(|random| self.within(random, one / 2, one)),
        ]
    }

    pub fn digest(self, seed: u64, steps: u32) -> u32 {
        let take = |digest, bits: u64| match self {
            Self::Single => absorb(digest, bits as u32),
            Self::Double => absorb_wide(digest, bits),
        };
        over_lanes(seed, |first| {
            let inputs = (0..steps).flat_map(|step| self.inputs(first.wrapping_add(step.into())));
            inputs.flat_map(|inputs| self.results(inputs)).fold(0, take)
        })
    }
}

#[cfg(test)]
mod tests {
    use std::num::FpCategory::{Infinite, Nan, Normal, Subnormal, Zero};

    use super::*;

    #[test]
    fn the_results_cross_underflow_and_overflow_and_none_is_a_nan() {
        for precision in [Precision::Single, Precision::Double] {
            let sort = |bits: u64| match precision {
                Precision::Single => f32::from_bits(bits as u32).classify(),
                Precision::Double => f64::from_bits(bits).classify(),
            };
            let products = |range: usize| -> Vec<_> {
                (0..5000)
                    .map(|step| sort(precision.results(precision.inputs(step)[range])[1]))
                    .collect()
            };
            assert!(
                [Subnormal, Normal]
                    .iter()
                    .all(|sort| products(0).contains(sort))
            );
            assert!(
                [Infinite, Normal]
                    .iter()
                    .all(|sort| products(1).contains(sort))
            );
            for inputs in (0..5000).map(|step| precision.inputs(step)) {
                assert!(matches!(sort(inputs[2][0]), Subnormal | Zero));
                assert!(
                    inputs
                        .into_iter()
                        .flat_map(|it| precision.results(it))
                        .all(|bits| sort(bits) != Nan)
                );
            }
        }
    }
}
