//! Checked copies between the host and a card.
//!
//! The data go to the card and back many times, each trip starting from what the last one brought. So damage on any
//! trip is still there at the end, as the planted error is, and the host fills and checks its buffer only once.

use std::time::{Duration, Instant};

use fleet_proto::{Ending, Miscompare, Test, miscompare};

use super::arena::ALIGNMENT_WORDS;
use super::memory::CardMemory;
use crate::pattern::{Pattern, derive};
use crate::round::Round;

/// Enough to reach a link's full speed.
pub const MOST_BYTES: u64 = 64 << 20;
/// Ten times what the host takes to fill and check that much.
pub const ROUND_TIME: Duration = Duration::from_millis(250);
const MOST_TRIPS: usize = 64;
/// Each trip lands this much further on, at both ends, so that a copy that never took place leaves wrong data.
const SHIFT_WORDS: usize = ALIGNMENT_WORDS as usize;
const SPARE_WORDS: usize = MOST_TRIPS * SHIFT_WORDS;

/// Fills the buffer, with one wrong bit, whose word it returns.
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
            let site = miscompare::Site::Link.into();
            round.wrong(Miscompare {
                site,
                offset: 8 * (first_word + word),
                expected,
                got,
                ..Miscompare::default()
            });
        }
    }
    round.tally.checked = buffer.len() as u64;
    round
}

/// Makes one trip, and more while `time` lasts.
/// Wrong words are the link's unless the card's own test of that memory finds some too.
pub fn round(
    memory: &mut CardMemory<'_>,
    buffer: &mut [u64],
    time: Duration,
    seed: u64,
) -> Result<Round, Ending> {
    let room = buffer
        .len()
        .min(memory.arena.largest_chunk_bytes() as usize / 8);
    let words = room
        .checked_sub(SPARE_WORDS)
        .ok_or_else(super::too_little_memory)?;
    let slice = memory.arena.borrow(8 * room as u64, seed)?;
    let planted = fill(&mut buffer[..words], seed);

    let began = Instant::now();
    let mut trips = 0;
    while trips == 0 || (trips < MOST_TRIPS && began.elapsed() < time) {
        let start = trips * SHIFT_WORDS;
        let address = slice.address + 8 * start as u64;
        memory.card.timed(|card| {
            card.write(address, &buffer[start..][..words])?;
            card.read_into(address, &mut buffer[start + SHIFT_WORDS..][..words])
        })?;
        trips += 1;
    }

    let mut round = check(
        &buffer[trips * SHIFT_WORDS..][..words],
        seed,
        planted,
        slice.first_word,
    );
    round.tally.bytes_moved = (16 * words * trips) as u64;
    round.tally.busy_ns = memory.card.take_time()?.as_nanos() as u64;
    if round.tally.wrong > 0 {
        // Its counts come over the same link, and its planted error goes over it, so only its records are believed.
        let own = [1, 2].map(|salt| {
            memory
                .round(Test::March, slice.range(), derive(seed, salt), 0)
                .unwrap_or_default()
        });
        if own.iter().all(|march| !march.samples.is_empty()) {
            round.samples = own.into_iter().flat_map(|march| march.samples).collect();
        }
    }
    Ok(round)
}
