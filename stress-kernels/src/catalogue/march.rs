//! The `march` test: March C-, which finds stuck cells, address faults and coupling between cells.
//!
//! `sweep.rs` says why its planted error cannot be lost.

use super::{Descriptor, OnGpu, OnHost, Turn};
use crate::pattern::Pattern;
use crate::sweep::{ALIGNMENT_WORDS, ONES, Scope, Sweep, WORD_BYTES, ZEROS};

pub(super) const DESCRIPTOR: Descriptor = Descriptor {
    summary: "March C-: six passes and ten operations for each word, on data hashed from the \
              address and the seed",
    // It finds more faults than any other test.
    turn: Turn::Share(3),
    on_gpu: OnGpu::Sweeps(plan),
    on_host: Some(OnHost::Sweeps(plan)),
};

/// Reading this many times a cache's size is taken to empty it.
const EVICTION_FACTOR: u64 = 4;

/// The six elements of March C-, and one short sweep that empties the cache.
pub(crate) fn plan(scope: &Scope) -> Vec<Sweep> {
    let words = &scope.words;
    let up = Sweep::over(words.clone(), Pattern::hashed(scope.round.seed));
    let down = up.descending();

    // Where the direction turns, the words just written are still in the cache. Reading the other
    // end of the memory pushes them out.
    let eviction_words =
        (scope.cache_bytes * EVICTION_FACTOR / WORD_BYTES).next_multiple_of(ALIGNMENT_WORDS);
    let far_end = words.start..words.end.min(words.start + eviction_words);
    let evict = Sweep::over(far_end, up.pattern).checking(ZEROS);

    vec![
        up.writing(ZEROS),
        up.checking(ZEROS).writing(ONES),
        up.checking(ONES).writing(ZEROS),
        evict,
        down.checking(ZEROS).writing(ONES),
        down.checking(ONES).writing(ZEROS),
        down.checking(ZEROS),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::round::RoundId;

    #[test]
    fn the_cache_is_emptied_where_the_direction_turns() {
        let sweeps = plan(&Scope {
            words: 0..1 << 20,
            cache_bytes: 8192,
            round: RoundId::first(1),
        });
        let turn = sweeps.iter().position(|sweep| sweep.descending).unwrap();
        assert_eq!(sweeps[turn - 1].words, 0..4096);
        assert_eq!(sweeps[turn - 1].write, None);
    }
}
