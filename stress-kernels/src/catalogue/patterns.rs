//! The `patterns` test: solid and striped data, which find bits that disturb their neighbours.
//!
//! `sweep.rs` says why its planted error cannot be lost.

use super::{Descriptor, OnGpu, OnHost, Turn};
use crate::pattern::Pattern;
use crate::sweep::{Region, Scope, Sweep, fill_invert_check};

pub(super) const DESCRIPTOR: Descriptor = Descriptor {
    summary: "Writes and checks one of seven patterns, and then its complement: solid, or \
              stripes 1, 2, 4, 8, 16 or 32 bits wide",
    turn: Turn::Share(1),
    on_gpu: OnGpu::Sweeps(plan),
    on_host: Some(OnHost::Sweeps(plan)),
};

/// Each pair of bits in a word differs in one of these. Each round takes the next.
const BACKGROUNDS: [u64; 7] = [
    0,
    0x5555_5555_5555_5555,
    0x3333_3333_3333_3333,
    0x0F0F_0F0F_0F0F_0F0F,
    0x00FF_00FF_00FF_00FF,
    0x0000_FFFF_0000_FFFF,
    0x0000_0000_FFFF_FFFF,
];

fn plan(scope: &Scope) -> Vec<Sweep> {
    let index = scope.round.number % BACKGROUNDS.len() as u64;
    let region = Region {
        words: scope.words.clone(),
        background: BACKGROUNDS[index as usize],
    };
    fill_invert_check(Pattern::PLAIN, &[region])
}
