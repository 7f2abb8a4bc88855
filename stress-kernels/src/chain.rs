//! The work that SMs and cores vote on: a chain of fp32 operations whose inputs use every bit.
//!
//! This is the host's copy of `fp32` in `cuda/vote.cu`. Everything is inlined, so that it is
//! compiled with the vector instructions of its caller.

use crate::digest::absorb;
use crate::pattern::mix;

const LANES: usize = crate::digest::LANES as usize;

/// The state of each lane, laid out so that the compiler can vectorise it.
struct Lanes {
    x: [f32; LANES],
    y: [f32; LANES],
    z: [f32; LANES],
    noise: [u32; LANES],
    digest: [u32; LANES],
}

/// A number between 1 and 2 with the sign and the fraction of `bits`, so that no result overflows.
#[inline(always)]
fn near_one(bits: u32) -> f32 {
    f32::from_bits((bits & 0x807F_FFFF) | 0x3F80_0000)
}

impl Lanes {
    /// Takes every lane one step on. `flip` is XORed into the first lane's first result.
    #[inline(always)]
    fn step(&mut self, flip: u32) {
        for lane in 0..LANES {
            let x = self.x[lane];
            let y = self.y[lane];
            let z = self.z[lane];
            let fused = x.mul_add(y, z).to_bits();
            let product = (y * z).to_bits();
            let sum = (z + x).to_bits();
            let planted = fused ^ if lane == 0 { flip } else { 0 };
            self.digest[lane] = absorb(absorb(absorb(self.digest[lane], planted), product), sum);
            let noise = absorb(self.noise[lane], sum);
            self.x[lane] = near_one(fused);
            self.y[lane] = near_one(product ^ noise);
            self.z[lane] = near_one(noise);
            self.noise[lane] = noise;
        }
    }
}

/// What a warp of `vote_fp32` hands in. With `planted`, one result has its lowest bit flipped.
#[inline(always)]
pub(crate) fn digest(seed: u64, steps: u32, planted: bool) -> u32 {
    let first: [u64; LANES] = std::array::from_fn(|lane| mix(seed.wrapping_add(lane as u64)));
    let second = first.map(mix);
    let mut lanes = Lanes {
        x: first.map(|bits| near_one(bits as u32)),
        y: first.map(|bits| near_one((bits >> 32) as u32)),
        z: second.map(|bits| near_one(bits as u32)),
        noise: second.map(|bits| (bits >> 32) as u32),
        digest: [0; LANES],
    };
    lanes.step(planted.into());
    for _ in 1..steps {
        lanes.step(0);
    }
    lanes.digest.into_iter().fold(0, u32::wrapping_add)
}

/// The operations of one warp in this many steps. A fused multiply-add counts as two.
pub(crate) fn flops(steps: u32) -> u64 {
    4 * LANES as u64 * u64::from(steps)
}

/// A chain and its digest.
pub(crate) struct KnownAnswer {
    /// The seed of its inputs.
    pub seed: u64,
    /// Its length.
    pub steps: u32,
    /// What it must give.
    pub digest: u32,
}

/// This digest was worked out in exact rational arithmetic, with no floating-point unit.
pub(crate) const KNOWN_ANSWER: KnownAnswer = KnownAnswer {
    seed: 1,
    steps: 16,
    digest: 0x5E6B_EC74,
};

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_exact_arithmetic() {
        let known = KNOWN_ANSWER;
        assert_eq!(digest(known.seed, known.steps, false), known.digest);
    }

    #[test]
    fn the_lowest_bit_of_one_result_survives_a_long_chain() {
        for seed in 0..50 {
            assert_ne!(digest(seed, 2000, true), digest(seed, 2000, false));
        }
    }
}
