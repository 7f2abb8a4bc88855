//! The `tensor-fp16` test: a vote on each SM's tensor cores in fp16, with sums that are exact.
//!
//! `cuda/vote.cuh` says why its planted error cannot be lost.

use fleet_proto::Gpu;

use super::{Descriptor, OnGpu, Turn};
use crate::gpu::{Needs, VoteKernel};
use crate::tensor::{Layout, MOST_REPEATS, TensorFormat, absorb_fp32, small_integer};

pub(super) const DESCRIPTOR: Descriptor = Descriptor {
    summary: "A vote on the tensor cores' `mma.sync` instruction in fp16",
    turn: Turn::Share(1),
    on_gpu: OnGpu::Compute(needs),
    on_host: None,
};

/// The host's copy of `Fp16` in `cuda/tensor.cuh`.
pub(super) const FORMAT: TensorFormat = TensorFormat {
    kernel: "tensor_fp16",
    layout,
    values_per_register: 2,
    values: |bits| {
        [
            small_integer(bits, 15, 6),
            small_integer(bits, 31, 22),
            0,
            0,
        ]
    },
    absorb_sum: absorb_fp32,
    most_repeats: MOST_REPEATS,
};

fn needs(gpu: &Gpu) -> Needs {
    Needs {
        // Its speed is the one that is compared between cards.
        is_timed: true,
        ..Needs::votes(VoteKernel::exact_tensor(&FORMAT, gpu))
    }
}

fn layout(target: u32) -> Option<Layout> {
    match target {
        80.. => Some(Layout::WIDE),
        75.. => Some(Layout::Groups {
            row_halves: 2,
            depth: 1,
        }),
        70.. => Some(Layout::QuadPairs),
        _ => None,
    }
}
