//! The `tensor-ranges` test: votes on each SM's tensor cores, with values far from 1.
//!
//! The majority of SMs decides. `cuda/vote.cuh` says why the planted error cannot be lost.

use super::tensor_entropy::inexact_votes;
use super::{Descriptor, OnGpu, Turn};
use crate::gpu::Needs;

pub(super) const DESCRIPTOR: Descriptor = Descriptor {
    summary: "Like `tensor-entropy`, with subnormal, tiny and huge inputs",
    turn: Turn::Share(1),
    on_gpu: OnGpu::Compute(|gpu| Needs::votes(inexact_votes("ranges", gpu))),
    on_host: None,
};
