//! The `random` test: new pseudo-random data in every round.
//!
//! `sweep.rs` says why its planted error cannot be lost.

use super::{Descriptor, OnGpu, OnHost, Turn};
use crate::pattern::Pattern;
use crate::sweep::{Scope, Sweep, fill_invert_check};

pub(super) const DESCRIPTOR: Descriptor = Descriptor {
    summary: "Writes and checks new pseudo-random data, and then its complement",
    turn: Turn::Share(1),
    on_gpu: OnGpu::Sweeps(plan),
    on_host: Some(OnHost::Sweeps(plan)),
};

/// The sweeps of one round. They also serve `retention`, and the memory load beside the heater.
pub(crate) fn plan(scope: &Scope) -> Vec<Sweep> {
    fill_invert_check(Pattern::hashed(scope.round.seed), &[scope.whole()])
}
