//! The seeded data of a flow, which both ends can work out, and its check.

use fleet_proto::{Transfer, WrongWord};

/// How many wrong words of one transfer are kept as samples.
pub(crate) const MOST_SAMPLES: usize = 8;
pub(crate) const WORD_BYTES: usize = size_of::<u64>();

/// An endless run of 64-bit words, which follows from a seed alone.
#[derive(Clone, Copy)]
pub(crate) struct Pattern {
    key: u64,
}

impl Pattern {
    /// The data of one stream. Streams of one flow differ, so that none can pass for another.
    pub(crate) fn new(seed: u64, stream: u64) -> Self {
        Self {
            key: mix(seed ^ mix(stream.wrapping_add(1))),
        }
    }

    /// The word at that place.
    pub(crate) fn word(self, index: u64) -> u64 {
        mix(self.key.wrapping_add(index))
    }

    /// Writes the words from place `first` on.
    pub(crate) fn fill(self, first: u64, words: &mut [u64]) {
        for (index, word) in (first..).zip(words) {
            *word = self.word(index);
        }
    }
}

/// The finishing step of SplitMix64: every bit of the result depends on every bit of `bits`.
fn mix(bits: u64) -> u64 {
    let bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

/// One bit that the sender flips on purpose, to prove that the receiver's check can fail.
#[derive(Clone, Copy)]
pub(crate) struct PlantedError {
    /// The place of the word.
    pub index: u64,
    /// What the word is XORed with.
    pub flip: u64,
}

impl PlantedError {
    /// An error among the first `words` words of the pattern.
    pub(crate) fn within(pattern: Pattern, words: u64) -> Self {
        let choice = mix(!pattern.key);
        Self {
            index: (choice >> 6) % words.max(1),
            flip: 1 << (choice % 64),
        }
    }

    /// Counts a word that the check found to differ: as this error caught, or as a wrong word.
    pub(crate) fn account_for(self, index: u64, expected: u64, got: u64, transfer: &mut Transfer) {
        if index == self.index && got == expected ^ self.flip {
            transfer.planted_caught += 1;
            return;
        }
        transfer.wrong += 1;
        if transfer.samples.len() < MOST_SAMPLES {
            transfer.samples.push(WrongWord {
                offset: index.saturating_mul(WORD_BYTES as u64),
                expected,
                got,
            });
        }
    }
}
