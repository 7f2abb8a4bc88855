//! The `cublas` test: a bf16 matrix product by NVIDIA's library, which our kernels check exactly.
//!
//! `product.rs` says why its planted error cannot be lost, and `gpu/cublas.rs` calls the library.

use fleet_proto::{Gpu, Test};

use super::{Descriptor, OnGpu, Turn};
use crate::gpu::{Needs, ProductKind};
use crate::product::Format;

pub(super) const DESCRIPTOR: Descriptor = Descriptor {
    summary: "A bf16 matrix product by [cuBLAS](#cublas), if the node has that library",
    turn: Turn::Share(1),
    on_gpu: OnGpu::Compute(needs),
    on_host: None,
};

fn needs(gpu: &Gpu) -> Needs {
    // The heater borrows this test on every card, including those that have no bf16.
    if Test::Cublas.applies_to(gpu) {
        Needs::product(ProductKind::Cublas(Format::Bf16))
    } else {
        Needs::default()
    }
}
