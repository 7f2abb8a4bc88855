//! The `fp64` test: a vote on each SM's double-precision unit.
//!
//! `cuda/vote.cuh` says why its planted error cannot be lost.

use fleet_proto::Gpu;

use super::{Descriptor, OnGpu, Turn};
use crate::chain;
use crate::digest::{absorb, absorb_wide, over_lanes};
use crate::gpu::{Module, Needs, Referee, VoteKernel};
use crate::pattern::{mix, scramble};

pub(super) const DESCRIPTOR: Descriptor = Descriptor {
    summary: "A vote on a chain of fp64 operations",
    turn: Turn::Share(1),
    on_gpu: OnGpu::Compute(needs),
    on_host: None,
};

fn needs(_: &Gpu) -> Needs {
    Needs::votes([VoteKernel {
        module: Module::VOTES,
        name: "vote_fp64".into(),
        referee: Referee::Host(digest),
        first_steps: 8,
        most_steps: 1 << 16,
        flops_per_step: chain::flops(1),
    }])
}

/// A number between 1 and 2 with the sign and the fraction of `bits`, so that no result overflows.
fn near_one(bits: u64) -> f64 {
    const SIGN_AND_FRACTION: u64 = 0x800F_FFFF_FFFF_FFFF;
    f64::from_bits((bits & SIGN_AND_FRACTION) | 1f64.to_bits())
}

/// The host's copy of `fp64` in `cuda/vote.cu`.
fn digest(seed: u64, steps: u32) -> u32 {
    over_lanes(seed, |first| {
        let mut x = near_one(first);
        let mut y = near_one(mix(first));
        let mut z = near_one(mix(!first));
        let mut noise = 0;
        let mut digest = 0;
        for _ in 0..steps {
            let fused = x.mul_add(y, z).to_bits();
            let product = (y * z).to_bits();
            let sum = (z + x).to_bits();
            digest = absorb_wide(absorb_wide(absorb_wide(digest, fused), product), sum);
            noise = absorb(noise, sum as u32);
            x = near_one(fused);
            y = near_one(scramble(product));
            z = near_one(scramble(sum.wrapping_add(noise.into())));
        }
        digest
    })
}
