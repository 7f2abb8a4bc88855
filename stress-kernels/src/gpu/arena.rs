//! The card's memory, taken once and numbered as one range of words.

use std::ops::Range;

use fleet_proto::Ending;

use super::Card;

pub const LARGEST_CHUNK: u64 = 1 << 30;
const SMALLEST_CHUNK: u64 = 4 << 10;
/// Spans and slices start on a multiple of this, which keeps a warp's loads in whole lines.
pub const ALIGNMENT_WORDS: u64 = 64;

/// Words that lie together on the card.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span {
    pub address: u64,
    pub first_word: u64,
    pub words: u64,
}

impl Span {
    pub fn range(self) -> Range<u64> {
        self.first_word..self.first_word + self.words
    }

    fn part(self, words: Range<u64>) -> Self {
        let address = self.address + 8 * (words.start - self.first_word);
        Self {
            address,
            first_word: words.start,
            words: words.end - words.start,
        }
    }
}

#[derive(Clone, Default)]
pub struct Arena {
    chunks: Vec<Span>,
}

impl Arena {
    pub fn words(&self) -> u64 {
        self.chunks.last().map_or(0, |chunk| chunk.range().end)
    }

    pub fn largest_chunk_bytes(&self) -> u64 {
        self.chunks
            .iter()
            .map(|chunk| 8 * chunk.words)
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
        let sizes = std::iter::successors(Some(most_bytes), |bytes| Some(bytes / 2));
        for bytes in sizes.take_while(|&bytes| bytes >= SMALLEST_CHUNK) {
            if 8 * self.words() + bytes <= limit && self.take_exactly(card, bytes)?.is_some() {
                return Ok(Some(bytes));
            }
        }
        Ok(None)
    }

    /// `None` when it does not fit.
    pub fn take_exactly(&mut self, card: &Card<'_>, bytes: u64) -> Result<Option<Span>, Ending> {
        let first_word = self.words();
        let chunk = card.allocate(bytes)?.map(|address| Span {
            address,
            first_word,
            words: bytes / 8,
        });
        self.chunks.extend(chunk);
        Ok(chunk)
    }

    /// One of the largest chunks as an arena of its own, and up to `most_words` that lie outside it.
    /// The seed picks both.
    pub fn split(&self, most_words: u64, seed: u64) -> Result<(Self, Range<u64>), Ending> {
        let mut random = fastrand::Rng::with_seed(seed);
        let largest_bytes = self.largest_chunk_bytes();
        let largest: Vec<_> = self
            .chunks
            .iter()
            .filter(|chunk| 8 * chunk.words == largest_bytes)
            .collect();
        let chunk = *random
            .choice(largest)
            .ok_or_else(super::too_little_memory)?;

        let words_above = self.words() - chunk.range().end;
        let side = if words_above >= chunk.first_word {
            chunk.range().end..self.words()
        } else {
            0..chunk.first_word
        };
        let words = most_words.min(side.end - side.start);
        let first = side.start + aligned_offset(&mut random, side.end - side.start - words);
        Ok((
            Self {
                chunks: vec![chunk],
            },
            first..first + words,
        ))
    }

    /// Cuts `words` into ascending spans of at most `most_words`.
    pub fn spans(&self, words: &Range<u64>, most_words: u64) -> Vec<Span> {
        let cut = |&chunk: &Span| {
            let start = words.start.max(chunk.first_word);
            let end = words.end.min(chunk.range().end);
            (start..end)
                .step_by(most_words as usize)
                .map(move |first| chunk.part(first..end.min(first + most_words)))
        };
        self.chunks.iter().flat_map(cut).collect()
    }

    /// A slice for a compute test, in a place that the seed picks.
    pub fn borrow(&self, bytes: u64, seed: u64) -> Result<Span, Ending> {
        let words = bytes.div_ceil(8).next_multiple_of(ALIGNMENT_WORDS);
        let mut random = fastrand::Rng::with_seed(seed);
        let roomy: Vec<_> = self
            .chunks
            .iter()
            .filter(|chunk| chunk.words >= words)
            .collect();
        let chunk = random.choice(roomy).ok_or_else(super::too_little_memory)?;
        let first = chunk.first_word + aligned_offset(&mut random, chunk.words - words);
        Ok(chunk.part(first..first + words))
    }
}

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
