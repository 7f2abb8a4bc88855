//! The `tensor-fp64` test: a vote on each SM's tensor cores in fp64, with sums that are exact.
//!
//! `cuda/vote.cuh` says why its planted error cannot be lost.

use super::{Descriptor, OnGpu, Turn};
use crate::digest::absorb_wide;
use crate::gpu::{Needs, VoteKernel};
use crate::tensor::{Layout, MOST_REPEATS, TensorFormat, with_sign};

pub(super) const DESCRIPTOR: Descriptor = Descriptor {
    summary: "Like `tensor-fp16`, in fp64",
    turn: Turn::Share(1),
    on_gpu: OnGpu::Compute(|gpu| Needs::votes(VoteKernel::exact_tensor(&FORMAT, gpu))),
    on_host: None,
};

/// The host's copy of `Fp64` in `cuda/tensor.cuh`.
pub(super) const FORMAT: TensorFormat = TensorFormat {
    kernel: "tensor_fp64",
    layout: |target| (target >= 80).then_some(Layout::NARROW),
    values_per_register: 1,
    values: |bits| [value(bits), 0, 0, 0],
    absorb_sum: |digest, sum| absorb_wide(digest, (sum as f64).to_bits()),
    most_repeats: MOST_REPEATS,
};

/// An integer from 2^20 up to 2^21, with either sign.
fn value(bits: u32) -> i32 {
    const LEAST: u32 = 1 << 20;
    with_sign(LEAST + bits % LEAST, bits >> 31)
}
