//! The `address` test: each word holds its own number, which finds faults of the address lines.
//!
//! `sweep.rs` says why its planted error cannot be lost.

use super::{Descriptor, OnGpu, OnHost, Turn};
use crate::pattern::Pattern;
use crate::sweep::{Scope, Sweep, fill_invert_check};

pub(super) const DESCRIPTOR: Descriptor = Descriptor {
    summary: "Writes and checks each word's own number, and then its complement",
    turn: Turn::Share(1),
    on_gpu: OnGpu::Sweeps(plan),
    on_host: Some(OnHost::Sweeps(plan)),
};

fn plan(scope: &Scope) -> Vec<Sweep> {
    fill_invert_check(Pattern::ADDRESSES, &[scope.whole()])
}
