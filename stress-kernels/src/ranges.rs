//! The host's copy of the votes in `cuda/ranges.cu`, whose values lie far from 1.

use crate::digest::{LANES, absorb, absorb_wide, over_lanes};
use crate::pattern::scramble;

/// The operations of one warp in one step. In each of five ranges, a lane does a fused
/// multiply-add, which counts as two, a product and a sum.
pub(crate) const FLOPS_PER_STEP: u64 = LANES * 5 * 4;

/// The floating-point format of a vote.
#[derive(Clone, Copy)]
pub(crate) enum Precision {
    /// It computes in fp32.
    Single,
    /// It computes in fp64.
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

    /// A number with any sign and any fraction, whose exponent field is `least` plus some of the
    /// bits of `spread`.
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

    /// The x, y and z of each of the five ranges, for one step.
    fn inputs(self, counter: u64) -> [[u64; 3]; 5] {
        // These are exponent fields.
        let one = self.bias();
        let tiny = one / 2 - 15;
        let huge = one + one / 2 - 11;
        let top = 2 * one - 15;

        let a = scramble(counter);
        let b = scramble(a);
        let c = scramble(b);
        let x = self.within(a, one - 7, 15);
        let y = self.within(c, one - 7, 15);
        let [_, product, _] = self.results([x, y, 0]);

        let near_underflow = [
            self.within(a, tiny, 15),
            self.within(b, tiny, 31),
            self.within(c, 1, 7),
        ];
        let near_overflow = [
            self.within(b, huge, 15),
            self.within(c, huge, 15),
            self.within(a, top, 15),
        ];
        let subnormal = [self.within(c, 0, 0), x, self.within(b, 0, 0)];
        let cancelling = [x, y, product ^ self.sign()];
        let far_apart = [b, a, c].map(|random| self.within(random, one / 2, one));
        [
            near_underflow,
            near_overflow,
            subnormal,
            cancelling,
            far_apart,
        ]
    }

    fn absorb(self, digest: u32, bits: u64) -> u32 {
        match self {
            Self::Single => absorb(digest, bits as u32),
            Self::Double => absorb_wide(digest, bits),
        }
    }

    /// What a warp hands in after this many steps.
    pub fn digest(self, seed: u64, steps: u32) -> u32 {
        over_lanes(seed, |first| {
            let mut digest = 0;
            for step in 0..steps {
                for inputs in self.inputs(first.wrapping_add(step.into())) {
                    for result in self.results(inputs) {
                        digest = self.absorb(digest, result);
                    }
                }
            }
            digest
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
            let classify = |bits: u64| match precision {
                Precision::Single => f32::from_bits(bits as u32).classify(),
                Precision::Double => f64::from_bits(bits).classify(),
            };
            let classify_product = |inputs| {
                let [_, product, _] = precision.results(inputs);
                classify(product)
            };
            let mut tiny_products = Vec::new();
            let mut huge_products = Vec::new();
            for step in 0..5000 {
                let ranges = precision.inputs(step);
                let [near_underflow, near_overflow, [subnormal, ..], ..] = ranges;
                tiny_products.push(classify_product(near_underflow));
                huge_products.push(classify_product(near_overflow));
                assert!(matches!(classify(subnormal), Subnormal | Zero));
                for inputs in ranges {
                    assert!(!precision.results(inputs).map(classify).contains(&Nan));
                }
            }
            assert!(tiny_products.contains(&Subnormal) && tiny_products.contains(&Normal));
            assert!(huge_products.contains(&Infinite) && huge_products.contains(&Normal));
        }
    }
}
