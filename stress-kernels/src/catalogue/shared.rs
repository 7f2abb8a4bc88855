//! The `shared` test: a vote on each SM's shared memory.
//!
//! `cuda/vote.cuh` says why its planted error cannot be lost.

use fleet_proto::Gpu;

use super::{Descriptor, OnGpu, Turn};
use crate::digest::{absorb_wide, over_lanes};
use crate::gpu::{Module, Needs, Referee, VoteKernel};
use crate::pattern::scramble;

pub(super) const DESCRIPTOR: Descriptor = Descriptor {
    summary: "A vote on 48 KiB of shared memory, in which each thread reads what another wrote",
    turn: Turn::Share(1),
    on_gpu: OnGpu::Compute(needs),
    on_host: None,
};

fn needs(_: &Gpu) -> Needs {
    Needs::votes([VoteKernel {
        module: Module::VOTES,
        name: "vote_shared".into(),
        referee: Referee::Host(digest),
        first_steps: 2,
        most_steps: 1 << 13,
        flops_per_step: 0,
    }])
}

/// The rows of shared memory that a block fills. It is `ROWS` in `cuda/vote.cu`.
const ROWS: u64 = 24;

/// The host's copy of `shared_memory` in `cuda/vote.cu`.
///
/// There each lane digests its neighbour's rows. Here it digests its own, which gives the same sum.
fn digest(seed: u64, steps: u32) -> u32 {
    over_lanes(seed, |first| {
        let mut digest = 0;
        for pass in 0..u64::from(steps) {
            // Every other pass writes the complement of the one before.
            let inversion = (pass & 1).wrapping_neg();
            for row in 0..ROWS {
                let low = scramble(first.wrapping_add(pass / 2 * ROWS + row));
                digest = absorb_wide(digest, low ^ inversion);
                digest = absorb_wide(digest, scramble(low) ^ inversion);
            }
        }
        digest
    })
}
