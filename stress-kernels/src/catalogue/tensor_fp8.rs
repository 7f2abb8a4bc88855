//! The `tensor-fp8` test: each SM's tensor cores in fp8, by a vote or else through cuBLAS.
//!
//! `cuda/vote.cuh` and `product.rs` say why its planted error cannot be lost.

use fleet_proto::Gpu;

use super::{Descriptor, OnGpu, Turn};
use crate::gpu::{Module, Needs, ProductKind, VoteKernel};
use crate::product::Format;
use crate::tensor::{Layout, TensorFormat, absorb_fp32, with_sign};

pub(super) const DESCRIPTOR: Descriptor = Descriptor {
    summary: "Like `tensor-fp16`, in fp8, on Ada and GeForce Blackwell with driver 550 or later. \
              Hopper and the other Blackwells run an fp8 product by cuBLAS instead",
    turn: Turn::Share(1),
    on_gpu: OnGpu::Compute(needs),
    on_host: None,
};

const MODULE: Module = Module {
    ptx: include_str!("../../ptx/tensor_fp8.ptx"),
    // That is driver 550, the first to compile the fp8 instruction.
    oldest_cuda: 12_040,
};

/// The host's copy of `Fp8` in `cuda/tensor.cuh`.
const FORMAT: TensorFormat = TensorFormat {
    kernel: "tensor_fp8",
    layout: |target| (target >= 89).then_some(Layout::WIDE),
    values_per_register: 4,
    values: |bits| bits.to_le_bytes().map(value),
    absorb_sum: absorb_fp32,
    // Ada keeps only 13 bits of a sum, which one product fills.
    most_repeats: 1,
};

/// An integer from 8 to 15, with either sign.
fn value(byte: u8) -> i32 {
    let bits = u32::from(byte);
    with_sign(8 + bits % 8, bits >> 7)
}

/// On the cards between Ada and sm_120 the instruction is turned into fp16, and only cuBLAS reaches
/// the real unit.
fn has_fp8_instruction(target: u32) -> bool {
    target == 89 || target >= 120
}

fn needs(gpu: &Gpu) -> Needs {
    if !has_fp8_instruction(gpu.target()) {
        return Needs::product(ProductKind::Cublas(Format::Fp8));
    }
    let kernel = VoteKernel::exact_tensor(&FORMAT, gpu).map(|usual| VoteKernel {
        module: MODULE,
        // The host works out every step of fp8, where it works out one in 256 of other formats.
        most_steps: 1 << 9,
        ..usual
    });
    Needs::votes(kernel)
}
