//! The `copy` test: checked copies between the host and a card, which find a bad PCIe link.
//!
//! The data goes to the card and back many times, and each trip starts from what the last one
//! brought. So damage on any trip is still there at the end, as the planted error is, and the host
//! fills and checks its buffer only once.

use std::time::{Duration, Instant};

use fleet_proto::{Ending, Miscompare, miscompare};

use super::{Descriptor, OnGpu, Turn};
use crate::gpu::{Bench, CardMemory, GpuTest, Needs, Span, too_little_memory};
use crate::pattern::{Pattern, derive};
use crate::round::{MAX_SAMPLES, Round, RoundId};
use crate::sweep::{ALIGNMENT_WORDS, WORD_BYTES};

pub(super) const DESCRIPTOR: Descriptor = Descriptor {
    summary: "Copies up to 64 MiB from pinned host memory to the card and back, repeatedly for \
              0.25 s",
    turn: Turn::Share(1),
    on_gpu: OnGpu::Custom {
        needs: |_| Needs::default(),
        prepare: |_| Ok(Box::new(Copies)),
    },
    on_host: None,
};

/// A copy of this size reaches a link's full speed.
pub(crate) const MOST_BYTES: u64 = 64 << 20;
/// Ten times as long as the host takes to fill and check the buffer.
const ROUND_TIME: Duration = Duration::from_millis(250);
const MOST_TRIPS: usize = 64;
/// Each trip lands this much further on, at both ends, so that a copy that never took place leaves
/// wrong data.
const SHIFT_WORDS: usize = ALIGNMENT_WORDS as usize;
const SPARE_WORDS: usize = MOST_TRIPS * SHIFT_WORDS;

struct Copies;

impl GpuTest for Copies {
    fn round(&mut self, bench: &mut Bench<'_>, id: RoundId) -> Result<Round, Ending> {
        copy_for(bench, ROUND_TIME, id.seed)
    }
}

/// Makes one trip to the card and back, and more while `time` lasts.
pub(crate) fn copy_for(bench: &mut Bench<'_>, time: Duration, seed: u64) -> Result<Round, Ending> {
    let memory = &mut bench.memory;
    let buffer = &mut *bench.pinned;
    let chunk_words = memory.arena.largest_chunk_bytes() / WORD_BYTES;
    let room_words = buffer.len().min(chunk_words as usize);
    let words = room_words
        .checked_sub(SPARE_WORDS)
        .ok_or_else(too_little_memory)?;
    let span = memory.arena.borrow(WORD_BYTES * room_words as u64, seed)?;
    let planted = fill(&mut buffer[..words], seed);

    let began = Instant::now();
    let mut trips = 0;
    while trips == 0 || (trips < MOST_TRIPS && began.elapsed() < time) {
        let start = trips * SHIFT_WORDS;
        let address = span.address + WORD_BYTES * start as u64;
        memory.card.timed(|card| {
            card.write(address, &buffer[start..][..words])?;
            card.read_into(address, &mut buffer[start + SHIFT_WORDS..][..words])
        })?;
        trips += 1;
    }

    let returned = &buffer[trips * SHIFT_WORDS..][..words];
    let mut round = check(returned, seed, planted, span.first_word);
    round.tally.bytes_moved = 2 * WORD_BYTES * (words * trips) as u64;
    round.tally.busy_ns = memory.card.take_time()?.as_nanos() as u64;
    if round.tally.wrong > 0 {
        let marches = [1, 2].map(|attempt| bad_cells(memory, span, derive(seed, attempt)));
        round.samples = choose_samples(round.samples, marches);
    }
    Ok(round)
}

/// Fills the buffer with one wrong bit in it, and returns the index of that bit's word.
fn fill(buffer: &mut [u64], seed: u64) -> usize {
    let pattern = Pattern::hashed(seed);
    let planted = derive(seed, 0) as usize % buffer.len().max(1);
    for (word, cell) in (0..).zip(buffer) {
        *cell = pattern.word(word) ^ u64::from(word == planted as u64);
    }
    planted
}

fn check(buffer: &[u64], seed: u64, planted: usize, first_word: u64) -> Round {
    let pattern = Pattern::hashed(seed);
    let mut round = Round::default();
    round.planted(buffer.get(planted) != Some(&pattern.word(planted as u64)));
    for (word, &got) in (0..).zip(buffer) {
        let expected = pattern.word(word);
        if got != expected && word != planted as u64 {
            round.wrong(Miscompare {
                site: miscompare::Site::Link.into(),
                offset: WORD_BYTES * (first_word + word),
                expected,
                got,
                ..Miscompare::default()
            });
        }
    }
    round.tally.checked = buffer.len() as u64;
    round
}

/// The errors that the card itself finds in the memory that the copies used.
///
/// A march's counts and its planted error cross the same link, so only its records are believed.
fn bad_cells(memory: &mut CardMemory<'_>, span: Span, seed: u64) -> Vec<Miscompare> {
    let march = memory.march(span.range(), seed).unwrap_or_default();
    march.samples
}

/// The samples that describe a copy's wrong words, given what two marches found in its memory.
///
/// If both found errors, the memory is to blame. The records of only one may be a bad link's work,
/// or show a cell that comes and goes. They are kept beside the copy's, for the diagnosis to weigh.
fn choose_samples(mut of_copy: Vec<Miscompare>, marches: [Vec<Miscompare>; 2]) -> Vec<Miscompare> {
    let both_found_errors = marches.iter().all(|records| !records.is_empty());
    let mut of_marches = marches.concat();
    if both_found_errors {
        return of_marches;
    }
    of_marches.truncate(MAX_SAMPLES / 2);
    of_copy.truncate(MAX_SAMPLES - of_marches.len());
    [of_copy, of_marches].concat()
}

#[cfg(test)]
mod tests {
    use miscompare::Site;

    use super::*;

    fn samples(site: Site, count: usize) -> Vec<Miscompare> {
        let sample = Miscompare {
            site: site.into(),
            ..Miscompare::default()
        };
        vec![sample; count]
    }

    /// How many samples of the link and of the memory are kept, out of so many wrong words.
    fn kept(in_copy: usize, in_marches: [usize; 2]) -> [usize; 2] {
        let marches = in_marches.map(|count| samples(Site::Memory, count));
        let chosen = choose_samples(samples(Site::Link, in_copy), marches);
        let count = |site| chosen.iter().filter(|sample| sample.site() == site).count();
        [count(Site::Link), count(Site::Memory)]
    }

    #[test]
    fn the_link_is_cleared_only_if_both_marches_find_errors() {
        assert_eq!(kept(1, [3, 2]), [0, 5]);
        assert_eq!(kept(32, [0, 0]), [32, 0]);
    }

    #[test]
    fn what_one_march_found_is_kept_and_neither_kind_crowds_out_the_other() {
        assert_eq!(kept(1, [3, 0]), [1, 3]);
        assert_eq!(kept(32, [0, 1]), [31, 1]);
        assert_eq!(kept(32, [32, 0]), [16, 16]);
    }
}
