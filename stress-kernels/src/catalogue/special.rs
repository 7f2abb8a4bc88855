//! The `special` test: a vote on each SM's special-function unit.
//!
//! The bits of these functions' results are not specified, so the majority of SMs decides.
//!
//! `cuda/vote.cuh` says why its planted error cannot be lost.

use fleet_proto::Gpu;

use super::{Descriptor, OnGpu, Turn};

use crate::gpu::{Module, Needs, Referee, VoteKernel};

pub(super) const DESCRIPTOR: Descriptor = Descriptor {
    summary: "A vote on the reciprocal, square root, exponential, logarithm, sine and cosine",
    turn: Turn::Share(1),
    on_gpu: OnGpu::Compute(needs),
    on_host: None,
};

fn needs(_: &Gpu) -> Needs {
    Needs::votes([VoteKernel {
        module: Module::VOTES,
        name: "vote_special".into(),
        referee: Referee::Majority,
        first_steps: 4,
        most_steps: 1 << 17,
        flops_per_step: 0,
    }])
}
