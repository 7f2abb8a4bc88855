//! The digest in which a warp hands in all of its results, as the host works it out.
//!
//! `cuda/vote.cuh` has the same functions.

use crate::pattern::mix;

/// The threads of one warp.
pub(crate) const LANES: u64 = 32;

/// Takes one result into a digest.
///
/// It is one-to-one in either argument, so a difference that has entered a digest stays there.
#[inline(always)]
pub(crate) fn absorb(digest: u32, bits: u32) -> u32 {
    digest
        .rotate_left(13)
        .wrapping_mul(0x9E37_79B1)
        .wrapping_add(bits)
}

/// Takes a 64-bit result into a digest, low half first.
pub(crate) fn absorb_wide(digest: u32, bits: u64) -> u32 {
    absorb(absorb(digest, bits as u32), (bits >> 32) as u32)
}

/// The random value from which a lane makes all of its inputs.
pub(crate) fn first_value(seed: u64, lane: u64) -> u64 {
    mix(seed.wrapping_add(lane))
}

/// A warp's digest, which is the sum of its lanes'. `lane_digest` is given a lane's first value.
pub(crate) fn over_lanes(seed: u64, lane_digest: impl Fn(u64) -> u32) -> u32 {
    (0..LANES)
        .map(|lane| lane_digest(first_value(seed, lane)))
        .fold(0, u32::wrapping_add)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn absorbing_can_be_undone_so_two_digests_never_meet() {
        const INVERSE: u32 = 0x0E8B_2F51;
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let digest = random.u32(..);
            let bits = random.u32(..);
            let undone = absorb(digest, bits)
                .wrapping_sub(bits)
                .wrapping_mul(INVERSE)
                .rotate_right(13);
            assert_eq!(undone, digest);
        }
    }
}
