//! The `tensor-bf16` test: a vote on each SM's tensor cores in bf16, with sums that are exact.
//!
//! `cuda/vote.cuh` says why its planted error cannot be lost.

use super::{Descriptor, OnGpu, Turn};
use crate::gpu::{Needs, VoteKernel};
use crate::tensor::{Layout, MOST_REPEATS, TensorFormat, absorb_fp32, small_integer};

pub(super) const DESCRIPTOR: Descriptor = Descriptor {
    summary: "Like `tensor-fp16`, in bf16",
    turn: Turn::Share(1),
    on_gpu: OnGpu::Compute(|gpu| Needs::votes(VoteKernel::exact_tensor(&FORMAT, gpu))),
    on_host: None,
};

/// The host's copy of `Bf16` in `cuda/tensor.cuh`.
pub(super) const FORMAT: TensorFormat = TensorFormat {
    kernel: "tensor_bf16",
    layout: |target| (target >= 80).then_some(Layout::WIDE),
    values_per_register: 2,
    values: |bits| {
        [
            small_integer(bits, 15, 3),
            small_integer(bits, 31, 19),
            0,
            0,
        ]
    },
    absorb_sum: absorb_fp32,
    most_repeats: MOST_REPEATS,
};
