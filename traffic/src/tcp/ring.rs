//! The data of one stream: a seeded ring of words, sent round and round, and its check.
//!
//! Working out each word as it goes would cost more than TCP does. The ring stays in the core's
//! cache, so to send is a copy and to check is a comparison.

use fleet_proto::Transfer;

use crate::pattern::{Pattern, PlantedError, WORD_BYTES};

/// A prime, so that data which is displaced by any number of pages, packets or buffers meets other
/// words, unless that number is a multiple of this one.
const RING_WORDS: usize = 32_749;
pub(super) const RING_BYTES: usize = RING_WORDS * WORD_BYTES;
/// The planted error is this early, so that the shortest and slowest flow carries it.
pub(super) const PLANTED_WITHIN_WORDS: u64 = 64;

struct Ring {
    /// In the byte order of the wire.
    words: Vec<u64>,
    planted: PlantedError,
}

impl Ring {
    /// The ring of the stream with that number, from the end whose index is `sender`.
    fn new(seed: u64, sender: usize, stream: usize) -> Self {
        let pattern = Pattern::new(seed, (2 * stream + sender) as u64);
        let mut words = vec![0; RING_WORDS];
        pattern.fill(0, &mut words);
        for word in &mut words {
            *word = word.to_le();
        }
        Self {
            words,
            planted: PlantedError::within(pattern, PLANTED_WITHIN_WORDS),
        }
    }

    fn flip_planted_bit(&mut self) {
        self.words[self.planted.index as usize] ^= self.planted.flip.to_le();
    }
}

/// The sender's side of a stream.
pub(super) struct Source {
    ring: Ring,
    sent_bytes: u64,
}

impl Source {
    pub(super) fn new(seed: u64, sender: usize, stream: usize) -> Self {
        let mut ring = Ring::new(seed, sender, stream);
        ring.flip_planted_bit();
        Self {
            ring,
            sent_bytes: 0,
        }
    }

    /// The bytes to send next: at least one, and at most `most`.
    pub(super) fn next(&self, most: usize) -> &[u8] {
        let start = (self.sent_bytes % RING_BYTES as u64) as usize;
        let rest = &bytemuck::cast_slice(&self.ring.words)[start..];
        &rest[..most.min(rest.len())]
    }

    /// Notes that so many of those were sent.
    pub(super) fn advance(&mut self, bytes: usize) {
        self.sent_bytes += bytes as u64;
        // Only the first lap has the error.
        if bytes > 0 && self.sent_bytes == RING_BYTES as u64 {
            self.ring.flip_planted_bit();
        }
    }
}

/// The receiver's side of a stream.
pub(super) struct Checker {
    ring: Ring,
    buffer: Vec<u64>,
    /// The bytes of an unfinished word, at the start of the buffer.
    held_bytes: usize,
    /// The counts of words so far.
    pub tally: Transfer,
}

impl Checker {
    pub(super) fn new(seed: u64, sender: usize, stream: usize) -> Self {
        Self {
            ring: Ring::new(seed, sender, stream),
            buffer: vec![0; RING_WORDS],
            held_bytes: 0,
            tally: Transfer::default(),
        }
    }

    /// Where to put the bytes that arrive next.
    pub(super) fn room(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.buffer)[self.held_bytes..]
    }

    /// Checks that many bytes, which have been put in [`Self::room`].
    pub(super) fn check(&mut self, bytes: usize) {
        let filled = self.held_bytes + bytes;
        let whole_words = filled / WORD_BYTES;
        let mut arrived = &self.buffer[..whole_words];
        while !arrived.is_empty() {
            let start = (self.tally.checked % RING_WORDS as u64) as usize;
            let length = arrived.len().min(RING_WORDS - start);
            let expected = &self.ring.words[start..start + length];
            let (got, rest) = arrived.split_at(length);
            if got != expected {
                account_for_differences(expected, got, self.ring.planted, &mut self.tally);
            }
            self.tally.checked += length as u64;
            arrived = rest;
        }
        self.tally.planted = (self.tally.checked > self.ring.planted.index).into();
        self.held_bytes = filled % WORD_BYTES;
        if self.held_bytes > 0 {
            self.buffer[0] = self.buffer[whole_words];
        }
    }
}

/// `got` begins at the first word that `tally` has not counted.
fn account_for_differences(
    expected: &[u64],
    got: &[u64],
    planted: PlantedError,
    tally: &mut Transfer,
) {
    for (index, (&expected, &got)) in (tally.checked..).zip(expected.iter().zip(got)) {
        if got == expected {
            continue;
        }
        planted.account_for(index, u64::from_le(expected), u64::from_le(got), tally);
        // The link may have damaged the planted word further. The check has still found it.
        if index == planted.index {
            tally.planted_caught = 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Three laps of a stream, taken in pieces.
    fn sent(seed: u64, sender: usize, stream: usize, piece: usize) -> Vec<u8> {
        let mut source = Source::new(seed, sender, stream);
        let mut bytes = Vec::new();
        while bytes.len() < 3 * RING_BYTES {
            let next = source.next(piece);
            bytes.extend(next);
            source.advance(next.len());
        }
        bytes
    }

    fn checked(seed: u64, mut bytes: &[u8], piece: usize) -> Transfer {
        let mut checker = Checker::new(seed, 0, 0);
        while !bytes.is_empty() {
            let room = checker.room();
            let length = piece.min(room.len()).min(bytes.len());
            room[..length].copy_from_slice(&bytes[..length]);
            checker.check(length);
            bytes = &bytes[length..];
        }
        checker.tally
    }

    proptest! {
        #![proptest_config(crate::tcp::tests::seeded())]

        #[test]
        fn one_changed_byte_is_one_wrong_word_however_the_data_is_cut(
            seed: u64,
            written in 5..2 * RING_BYTES,
            read in prop_oneof![3..20_usize, 20..2 * RING_BYTES],
            place in 512..3 * RING_BYTES,
        ) {
            let mut bytes = sent(seed, 0, 0, written);
            let clean = checked(seed, &bytes, read);
            prop_assert_eq!(clean.checked, 3 * RING_WORDS as u64);
            prop_assert_eq!((clean.wrong, clean.planted, clean.planted_caught), (0, 1, 1));

            bytes[place] ^= 0x10;
            let damaged = checked(seed, &bytes, read);
            prop_assert_eq!((damaged.wrong, damaged.planted_caught), (1, 1));
            prop_assert_eq!(damaged.samples[0].offset, (place - place % WORD_BYTES) as u64);
        }
    }

    #[test]
    fn data_that_is_repeated_or_from_another_stream_is_wrong() {
        for distance in [8, 1448, 4096, 1 << 16, 1 << 18, 1 << 19] {
            let mut bytes = sent(1, 0, 0, RING_BYTES);
            bytes.copy_within(1024..2048, 1024 + distance);
            assert_eq!(checked(1, &bytes, 5000).wrong, 128, "{distance}");
        }
        for (seed, sender, stream) in [(2, 0, 0), (1, 1, 0), (1, 0, 1)] {
            let tally = checked(1, &sent(seed, sender, stream, RING_BYTES), 5000);
            assert_eq!(tally.wrong, tally.checked);
        }
    }

    #[test]
    fn an_error_that_does_not_arrive_is_not_caught() {
        let second_lap = &sent(1, 0, 0, RING_BYTES)[RING_BYTES..];
        let tally = checked(1, second_lap, 5000);
        assert_eq!((tally.planted, tally.planted_caught), (1, 0));
    }
}
