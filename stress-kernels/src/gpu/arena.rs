//! The card's memory, taken once and numbered as one range of words.

use std::ops::Range;

use fleet_proto::Ending;

use super::Card;

const LARGEST_CHUNK: u64 = 1 << 30;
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
        Self { address, first_word: words.start, words: words.end - words.start }
    }
}

#[derive(Default)]
pub struct Arena {
    chunks: Vec<Span>,
}

impl Arena {
    pub fn words(&self) -> u64 {
        self.chunks.last().map_or(0, |chunk| chunk.range().end)
    }

    pub fn largest_chunk_bytes(&self) -> u64 {
        self.chunks.iter().map(|chunk| 8 * chunk.words).max().unwrap_or(0)
    }

    /// Takes ever smaller chunks until it holds `limit` bytes or nothing more fits.
    pub fn grow(&mut self, card: &Card<'_>, limit: u64) -> Result<(), Ending> {
        let mut bytes = LARGEST_CHUNK;
        while bytes >= SMALLEST_CHUNK {
            let first_word = self.words();
            match if 8 * first_word + bytes <= limit { card.allocate(bytes)? } else { None } {
                Some(address) => self.chunks.push(Span { address, first_word, words: bytes / 8 }),
                None => bytes /= 2,
            }
        }
        Ok(())
    }

    /// Cuts `words` into ascending spans of at most `most_words`.
    pub fn spans(&self, words: &Range<u64>, most_words: u64) -> Vec<Span> {
        let cut = |&chunk: &Span| {
            let (start, end) = (words.start.max(chunk.first_word), words.end.min(chunk.range().end));
            (start..end)
                .step_by(most_words as usize)
                .map(move |first| chunk.part(first..end.min(first + most_words)))
        };
        self.chunks.iter().flat_map(cut).collect()
    }

    /// A slice for a compute test, in a place that the seed picks.
    pub fn borrow(&self, bytes: u64, seed: u64) -> Result<Span, Ending> {
        let (words, mut random) =
            (bytes.div_ceil(8).next_multiple_of(ALIGNMENT_WORDS), fastrand::Rng::with_seed(seed));
        let roomy: Vec<_> = self.chunks.iter().filter(|chunk| chunk.words >= words).collect();
        let chunk = random.choice(roomy).ok_or_else(super::too_little_memory)?;
        let first =
            chunk.first_word + random.u64(..=(chunk.words - words) / ALIGNMENT_WORDS) * ALIGNMENT_WORDS;
        Ok(chunk.part(first..first + words))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_cover_eleven_gibibytes_once_and_never_cross_a_chunk() {
        let words = 1 << 27;
        let chunk = |index: u64| Span { address: (2 * index + 8) << 30, first_word: index * words, words };
        let arena = Arena { chunks: (0..11).map(chunk).collect() };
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
    }
}
