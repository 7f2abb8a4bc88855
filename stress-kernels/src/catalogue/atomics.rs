//! The `atomics` test: a vote on each SM's atomic operations.
//!
//! `cuda/vote.cuh` says why its planted error cannot be lost.

use fleet_proto::Gpu;

use super::{Descriptor, OnGpu, Turn};
use crate::digest::{LANES, absorb, first_value};
use crate::gpu::{Module, Needs, Referee, VoteKernel};
use crate::pattern::scramble;

pub(super) const DESCRIPTOR: Descriptor = Descriptor {
    summary: "A vote on atomic operations in shared and in global memory",
    turn: Turn::Share(1),
    on_gpu: OnGpu::Compute(needs),
    on_host: None,
};

fn needs(_: &Gpu) -> Needs {
    Needs::votes([VoteKernel {
        module: Module::VOTES,
        name: "vote_atomics".into(),
        referee: Referee::Host(digest),
        first_steps: 2,
        most_steps: 1 << 14,
        flops_per_step: 0,
    }])
}

/// The host's copy of `atomics` in `cuda/vote.cu`.
fn digest(seed: u64, steps: u32) -> u32 {
    let mut count = 0u32;
    let mut sum = 0u32;
    let mut parity = 0u32;
    let mut largest = 0u32;
    for lane in 0..LANES {
        let first = first_value(seed, lane);
        for step in 0..steps {
            let bits = scramble(first.wrapping_add(step.into()));
            count += 1;
            sum = sum.wrapping_add(bits as u32);
            parity ^= (bits >> 32) as u32;
            largest = largest.max(bits as u32);
        }
    }
    // Each increment returns a ticket. They count up from 0, once in each of the two memories.
    let sum_of_tickets = count.wrapping_mul(count.wrapping_sub(1));
    let mut digest = 0;
    for cell in [count, sum, parity, largest] {
        digest = absorb(absorb(digest, cell), cell);
    }
    // Every lane but the last hands the cells in.
    sum_of_tickets.wrapping_add(digest.wrapping_mul(LANES as u32 - 1))
}
