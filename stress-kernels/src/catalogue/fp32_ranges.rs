//! The `fp32-ranges` test: a vote on each SM's fp32 unit, with values far from 1.
//!
//! `cuda/vote.cuh` says why its planted error cannot be lost.

use fleet_proto::Gpu;

use super::{Descriptor, OnGpu, Turn};
use crate::gpu::{Module, Needs, Referee, VoteKernel};
use crate::ranges::{self, Precision};

pub(super) const DESCRIPTOR: Descriptor = Descriptor {
    summary: "A vote on tiny, huge and subnormal fp32 values, on sums that cancel, and on \
              exponents that are far apart",
    turn: Turn::Share(1),
    on_gpu: OnGpu::Compute(needs),
    on_host: None,
};

fn needs(_: &Gpu) -> Needs {
    Needs::votes([VoteKernel {
        module: Module::RANGES,
        name: "ranges_fp32".into(),
        referee: Referee::Host(|seed, steps| Precision::Single.digest(seed, steps)),
        first_steps: 2,
        most_steps: 1 << 12,
        flops_per_step: ranges::FLOPS_PER_STEP,
    }])
}
