//! The `tensor-int8` test: a vote on each SM's tensor cores in int8, with sums that are exact.
//!
//! `cuda/vote.cuh` says why its planted error cannot be lost.

use super::{Descriptor, OnGpu, Turn};
use crate::digest::absorb;
use crate::gpu::{Needs, VoteKernel};
use crate::tensor::{Layout, MOST_REPEATS, TensorFormat};

pub(super) const DESCRIPTOR: Descriptor = Descriptor {
    summary: "Like `tensor-fp16`, in int8",
    turn: Turn::Share(1),
    on_gpu: OnGpu::Compute(|gpu| Needs::votes(VoteKernel::exact_tensor(&FORMAT, gpu))),
    on_host: None,
};

/// The host's copy of `Int8` in `cuda/tensor.cuh`.
const FORMAT: TensorFormat = TensorFormat {
    kernel: "tensor_int8",
    layout,
    values_per_register: 4,
    values: |bits| bits.to_le_bytes().map(|byte| i32::from(byte as i8)),
    absorb_sum: |digest, sum| absorb(digest, sum as u32),
    most_repeats: MOST_REPEATS,
};

fn layout(target: u32) -> Option<Layout> {
    match target {
        80.. => Some(Layout::WIDE),
        75.. => Some(Layout::NARROW),
        _ => None,
    }
}
