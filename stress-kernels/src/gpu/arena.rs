//! The card's memory, taken once and numbered as one range of words.

use std::ops::Range;

use fleet_proto::Ending;

use super::{Card, too_little_memory};
use crate::sweep::{ALIGNMENT_WORDS, WORD_BYTES};

/// Memory is taken in chunks of this many bytes, which are halved as the card fills.
pub(crate) const LARGEST_CHUNK: u64 = 1 << 30;
const SMALLEST_CHUNK: u64 = 4 << 10;

/// Words that lie together on the card.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Span {
    /// The device address of the first word.
    pub address: u64,
    /// The number of the first word, within the arena.
    pub first_word: u64,
    /// How many words there are.
    pub words: u64,
}

impl Span {
    /// The numbers of its words.
    pub fn range(self) -> Range<u64> {
        self.first_word..self.first_word + self.words
    }

    /// Its size.
    pub fn bytes(self) -> u64 {
        self.words * WORD_BYTES
    }

    fn part(self, words: Range<u64>) -> Self {
        let address = self.address + WORD_BYTES * (words.start - self.first_word);
        Self {
            address,
            first_word: words.start,
            words: words.end - words.start,
        }
    }
}

/// The chunks of memory that a worker has taken, with their words numbered one after another.
#[derive(Clone, Default)]
pub(crate) struct Arena {
    chunks: Vec<Span>,
}

impl Arena {
    /// How many words it holds.
    pub fn words(&self) -> u64 {
        self.chunks.last().map_or(0, |chunk| chunk.range().end)
    }

    /// How many bytes it holds.
    pub fn bytes(&self) -> u64 {
        self.words() * WORD_BYTES
    }

    /// The numbers of all its words.
    pub fn all_words(&self) -> Range<u64> {
        0..self.words()
    }

    /// The size of its largest chunk, which is the most that can be borrowed in one piece.
    pub fn largest_chunk_bytes(&self) -> u64 {
        self.chunks
            .iter()
            .map(|chunk| chunk.bytes())
            .max()
            .unwrap_or(0)
    }

    /// Takes ever smaller chunks until it holds `limit` bytes or nothing more fits.
    pub fn grow(&mut self, card: &Card<'_>, limit: u64) -> Result<(), Ending> {
        let mut most_bytes = LARGEST_CHUNK;
        while let Some(bytes) = self.take_chunk(card, most_bytes, limit)? {
            most_bytes = bytes;
        }
        Ok(())
    }

    /// Takes the largest chunk that fits, and returns its size.
    pub fn take_chunk(
        &mut self,
        card: &Card<'_>,
        most_bytes: u64,
        limit: u64,
    ) -> Result<Option<u64>, Ending> {
        let mut bytes = most_bytes;
        while bytes >= SMALLEST_CHUNK {
            if self.bytes() + bytes <= limit && self.take_exactly(card, bytes)?.is_some() {
                return Ok(Some(bytes));
            }
            bytes /= 2;
        }
        Ok(None)
    }

    /// Takes one chunk of this size, if that fits.
    pub fn take_exactly(&mut self, card: &Card<'_>, bytes: u64) -> Result<Option<Span>, Ending> {
        let first_word = self.words();
        let chunk = card.allocate(bytes)?.map(|address| Span {
            address,
            first_word,
            words: bytes / WORD_BYTES,
        });
        self.chunks.extend(chunk);
        Ok(chunk)
    }

    /// Picks one of the largest chunks as an arena of its own, and up to `most_words` that lie
    /// outside it. The seed decides both.
    pub fn split(&self, most_words: u64, seed: u64) -> Result<(Self, Range<u64>), Ending> {
        let mut random = fastrand::Rng::with_seed(seed);
        let largest_bytes = self.largest_chunk_bytes();
        let largest: Vec<_> = self
            .chunks
            .iter()
            .filter(|chunk| chunk.bytes() == largest_bytes)
            .collect();
        let chunk = *random.choice(largest).ok_or_else(too_little_memory)?;

        let words_above = self.words() - chunk.range().end;
        let larger_side = if words_above >= chunk.first_word {
            chunk.range().end..self.words()
        } else {
            0..chunk.first_word
        };
        let side_words = larger_side.end - larger_side.start;
        let words = most_words.min(side_words);
        let first = larger_side.start + aligned_offset(&mut random, side_words - words);
        let own = Self {
            chunks: vec![chunk],
        };
        Ok((own, first..first + words))
    }

    /// Cuts `words` into ascending spans of at most `most_words`.
    pub fn spans(&self, words: &Range<u64>, most_words: u64) -> Vec<Span> {
        let mut spans = Vec::new();
        for chunk in &self.chunks {
            let start = words.start.max(chunk.first_word);
            let end = words.end.min(chunk.range().end);
            for first in (start..end).step_by(most_words as usize) {
                spans.push(chunk.part(first..end.min(first + most_words)));
            }
        }
        spans
    }

    /// A span for a compute test to work in, in a place that the seed picks.
    pub fn borrow(&self, bytes: u64, seed: u64) -> Result<Span, Ending> {
        let words = bytes.div_ceil(WORD_BYTES).next_multiple_of(ALIGNMENT_WORDS);
        let mut random = fastrand::Rng::with_seed(seed);
        let roomy: Vec<_> = self
            .chunks
            .iter()
            .filter(|chunk| chunk.words >= words)
            .collect();
        let chunk = random.choice(roomy).ok_or_else(too_little_memory)?;
        let first = chunk.first_word + aligned_offset(&mut random, chunk.words - words);
        Ok(chunk.part(first..first + words))
    }
}

/// A random multiple of the alignment, up to `most_words`.
fn aligned_offset(random: &mut fastrand::Rng, most_words: u64) -> u64 {
    random.u64(..=most_words / ALIGNMENT_WORDS) * ALIGNMENT_WORDS
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_cover_eleven_gibibytes_once_and_never_cross_a_chunk() {
        let words = 1 << 27;
        let chunk = |index: u64| Span {
            address: (2 * index + 8) << 30,
            first_word: index * words,
            words,
        };
        let arena = Arena {
            chunks: (0..11).map(chunk).collect(),
        };
        let mut next = 0;
        for span in arena.spans(&(0..arena.words()), 100_000_000) {
            assert_eq!(
                (span.first_word, span.address),
                (next, chunk(next / words).address + next % words * 8)
            );
            assert_eq!(next / words, (next + span.words - 1) / words);
            next += span.words;
        }
        assert_eq!(8 * next, 11 << 30);
        assert!(arena.borrow(2 << 30, 1).is_err());
        assert_ne!(arena.borrow(4096, 1), arena.borrow(4096, 2));

        for seed in 0..200 {
            let (own, swept) = arena.split(3 * words, seed).unwrap();
            let borrowed = own.borrow(8 * words, seed).unwrap().range();
            assert!(
                swept.end <= borrowed.start || borrowed.end <= swept.start,
                "{swept:?} {borrowed:?}"
            );
            assert!(swept.end - swept.start == 3 * words && swept.end <= arena.words());
        }
    }
}
