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
use crate::round::{Round, RoundId};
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
    if round.tally.wrong > 0
        && let Some(bad_cells) = bad_cells(memory, span, seed)
    {
        round.samples = bad_cells;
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

/// The errors that the card itself finds in the memory that the copies used, if two marches both
/// find some. Otherwise the link is to blame.
///
/// A march's counts and its planted error cross the same link, so only its records are believed.
fn bad_cells(memory: &mut CardMemory<'_>, span: Span, seed: u64) -> Option<Vec<Miscompare>> {
    let marches = [1, 2].map(|attempt| {
        memory
            .march(span.range(), derive(seed, attempt))
            .unwrap_or_default()
    });
    if marches.iter().any(|march| march.samples.is_empty()) {
        return None;
    }
    Some(
        marches
            .into_iter()
            .flat_map(|march| march.samples)
            .collect(),
    )
}
