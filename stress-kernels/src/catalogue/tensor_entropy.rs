//! The `tensor-entropy` test: votes on each SM's tensor cores, with inputs that use every bit.
//!
//! The exact tensor tests leave the multipliers' low bits idle. Here the sums are rounded in a way
//! that is not specified, so the majority of SMs decides. `cuda/vote.cuh` says why the planted
//! error cannot be lost.

use fleet_proto::{Gpu, Test};

use super::{Descriptor, OnGpu, Turn, tensor_bf16, tensor_fp16, tensor_fp64, tensor_tf32};
use crate::gpu::{Needs, Referee, VoteKernel};

pub(super) const DESCRIPTOR: Descriptor = Descriptor {
    summary: "A vote on the tensor cores in each of fp16, bf16, tf32 and fp64 that the card has, \
              with inputs that use every bit",
    turn: Turn::Share(1),
    on_gpu: OnGpu::Compute(|gpu| Needs::votes(inexact_votes("entropy", gpu))),
    on_host: None,
};

/// One vote for each floating-point format of the card's tensor cores.
///
/// A kernel is named after the exact one, followed by `inputs`. The first is fp16, which draws the
/// most power and so serves as the burner.
pub(super) fn inexact_votes(inputs: &str, gpu: &Gpu) -> Vec<VoteKernel> {
    let formats = [
        (Test::TensorFp16, &tensor_fp16::FORMAT),
        (Test::TensorBf16, &tensor_bf16::FORMAT),
        (Test::TensorTf32, &tensor_tf32::FORMAT),
        (Test::TensorFp64, &tensor_fp64::FORMAT),
    ];
    let mut votes = Vec::new();
    for (exact_test, format) in formats {
        if exact_test.applies_to(gpu)
            && let Some(exact) = VoteKernel::exact_tensor(format, gpu)
        {
            votes.push(VoteKernel {
                name: format!("{}_{inputs}", exact.name),
                referee: Referee::Majority,
                ..exact
            });
        }
    }
    votes
}
