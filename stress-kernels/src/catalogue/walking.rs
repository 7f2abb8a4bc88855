//! The `walking` test: one bit differs from the rest of its word, which finds bad data lines.
//!
//! `sweep.rs` says why its planted error cannot be lost.

use super::{Descriptor, OnGpu, OnHost, Turn};
use crate::pattern::Pattern;
use crate::sweep::{ALIGNMENT_WORDS, Region, Scope, Sweep, fill_invert_check};

pub(super) const DESCRIPTOR: Descriptor = Descriptor {
    summary: "Each of 64 regions has a different single bit set, and then every bit but that \
              one. The bit moves along by one in each round",
    turn: Turn::Share(1),
    on_gpu: OnGpu::Sweeps(plan),
    on_host: Some(OnHost::Sweeps(plan)),
};

/// One region for each bit of a word. So every round tries every data line, and 64 rounds try every
/// bit of every word.
const REGIONS: u64 = u64::BITS as u64;

fn plan(scope: &Scope) -> Vec<Sweep> {
    let words = &scope.words;
    let region_words = (words.end - words.start)
        .div_ceil(REGIONS)
        .next_multiple_of(ALIGNMENT_WORDS);
    let starts = words.clone().step_by(region_words as usize);
    let mut regions = Vec::new();
    for (index, start) in (0..).zip(starts) {
        let bit = scope.round.number.wrapping_add(index) % REGIONS;
        regions.push(Region {
            words: start..words.end.min(start + region_words),
            background: 1 << bit,
        });
    }
    fill_invert_check(Pattern::PLAIN, &regions)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::round::RoundId;

    #[test]
    fn one_round_walks_a_bit_over_every_data_line() {
        let sweeps = plan(&Scope {
            words: 0..1 << 20,
            cache_bytes: 0,
            round: RoundId {
                seed: 1,
                number: 70,
            },
        });
        let mut lines = 0;
        let mut words = 0;
        for fill in sweeps.iter().filter(|sweep| sweep.expect.is_none()) {
            lines |= fill.write.unwrap();
            words += fill.word_count();
        }
        assert_eq!(lines, u64::MAX);
        assert_eq!(words, 1 << 20);
    }
}
