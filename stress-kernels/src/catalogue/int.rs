//! The `int` test: a vote on each SM's integer unit.
//!
//! `cuda/vote.cuh` says why its planted error cannot be lost.

use fleet_proto::Gpu;

use super::{Descriptor, OnGpu, Turn};
use crate::digest::{absorb, absorb_wide, over_lanes};
use crate::gpu::{Module, Needs, Referee, VoteKernel};

pub(super) const DESCRIPTOR: Descriptor = Descriptor {
    summary: "A vote on integer multiplication, shifts and bit counts",
    turn: Turn::Share(1),
    on_gpu: OnGpu::Compute(needs),
    on_host: None,
};

fn needs(_: &Gpu) -> Needs {
    Needs::votes([VoteKernel {
        module: Module::VOTES,
        name: "vote_int".into(),
        referee: Referee::Host(digest),
        first_steps: 8,
        most_steps: 1 << 17,
        flops_per_step: 0,
    }])
}

/// The host's copy of `integers` in `cuda/vote.cu`.
fn digest(seed: u64, steps: u32) -> u32 {
    over_lanes(seed, |first| {
        let mut x = first as u32;
        let mut y = (first >> 32) as u32;
        let mut noise = 0;
        let mut digest = 0;
        for done in 0..steps {
            let wide = u64::from(x) * u64::from(y);
            let shifted = x << (y & 31) | y >> (x & 31);
            let counted = (x ^ y).count_ones().wrapping_add(x.min(y));
            digest = absorb(absorb(absorb_wide(digest, wide), shifted), counted);
            noise = absorb(noise, (wide as u32).wrapping_add(done));
            x = noise.wrapping_add((wide >> 32) as u32);
            y = y.wrapping_sub(shifted) ^ counted ^ noise;
        }
        digest
    })
}
