//! The work that SMs and cores vote on: a chain of fp32 operations on full-entropy values.

use crate::pattern::mix;

const LANES: usize = 32;

/// The state of each lane, laid out so that the compiler can vectorise it.
struct Lanes {
    x: [f32; LANES],
    y: [f32; LANES],
    z: [f32; LANES],
    noise: [u32; LANES],
    digest: [u32; LANES],
}

#[inline(always)]
fn near_one(bits: u32) -> f32 {
    f32::from_bits((bits & 0x807F_FFFF) | 0x3F80_0000)
}

/// One-to-one in either argument, so a difference that has entered a digest stays there. See `ballot.cuh`.
#[inline(always)]
pub fn absorb(digest: u32, bits: u32) -> u32 {
    digest
        .rotate_left(13)
        .wrapping_mul(0x9E37_79B1)
        .wrapping_add(bits)
}

pub fn absorb_wide(digest: u32, bits: u64) -> u32 {
    absorb(absorb(digest, bits as u32), (bits >> 32) as u32)
}

impl Lanes {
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
pub fn digest(seed: u64, steps: u32, planted: bool) -> u32 {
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

/// A fused multiply-add counts as two.
pub fn flops(steps: u32) -> u64 {
    4 * LANES as u64 * u64::from(steps)
}

/// Seed, steps and digest, worked out in exact rational arithmetic with no floating-point unit.
pub const KNOWN_ANSWER: (u64, u32, u32) = (1, 16, 0x5E6B_EC74);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_exact_arithmetic() {
        let (seed, steps, answer) = KNOWN_ANSWER;
        assert_eq!(digest(seed, steps, false), answer);
    }

    #[test]
    fn absorbing_can_be_undone_so_two_digests_never_meet() {
        const INVERSE: u32 = 0x0E8B_2F51;
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let digest = random.u32(..);
            let bits = random.u32(..);
            assert_eq!(
                absorb(digest, bits)
                    .wrapping_sub(bits)
                    .wrapping_mul(INVERSE)
                    .rotate_right(13),
                digest
            );
        }
    }

    #[test]
    fn the_lowest_bit_of_one_result_survives_a_long_chain() {
        for seed in 0..50 {
            assert_ne!(digest(seed, 2000, true), digest(seed, 2000, false));
        }
    }
}
