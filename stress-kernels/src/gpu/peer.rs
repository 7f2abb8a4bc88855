//! Checked copies between two cards, both ways at once. The cards fill and check them, so the link stays busy.
//!
//! The planted error lies in what is copied. Every copy is checked whole, so each has to show it once more.

use std::time::Duration;

use fleet_proto::{Coverage, Ending, Gpu, Miscompare, Test, miscompare};

use super::arena::{LARGEST_CHUNK, Span};
use super::card::{Card, FarMemory};
use super::memory::CardMemory;
use super::too_little_memory;
use crate::Supervisor;
use crate::march::{BadWord, Memory, Sweep};
use crate::pattern::{Pattern, derive};
use crate::round::{Rig, Round, beside, clocked, unproven};

const ROUND_TIME: Duration = Duration::from_millis(200);
/// Each leaves a record of the planted error, and half of the ledger stays free for real ones.
const MOST_COPIES: u64 = 16;

/// One card, with what it sends and room for what it receives.
struct End<'a> {
    memory: CardMemory<'a>,
    outgoing: Span,
    incoming: Span,
}

/// What one end has ready for the other.
#[derive(Clone, Copy)]
struct Parcel {
    from: FarMemory,
    seed: u64,
    /// Counted from the parcel's start.
    planted_word: u64,
}

pub struct PeerRig<'a> {
    ends: [End<'a>; 2],
    direct: bool,
    /// Each way, in a round.
    copies: u64,
}

/// One pass over a span, whose data depend on a word's place in it and not in the arena.
fn sweep(span: Span, seed: u64, expect: Option<u64>, write: Option<u64>) -> Sweep {
    let pattern = Pattern::hashed(seed.wrapping_sub(span.first_word));
    Sweep {
        words: span.range(),
        descending: false,
        pattern,
        expect,
        write,
    }
}

impl<'a> End<'a> {
    fn new(card: Card<'a>, bytes: u64) -> Result<Self, Ending> {
        card.make_current()?;
        let mut memory = CardMemory::new(card)?;
        memory.sweep_whole_chunks();
        let mut take = || {
            memory
                .arena
                .take_exactly(&memory.card, bytes)?
                .ok_or_else(too_little_memory)
        };
        let outgoing = take()?;
        let incoming = take()?;
        Ok(Self {
            memory,
            outgoing,
            incoming,
        })
    }

    fn pack(&mut self, seed: u64) -> Result<Parcel, Ending> {
        self.memory.card.make_current()?;
        self.memory
            .sweep(&sweep(self.outgoing, seed, None, Some(0)))?;
        let planted_word = derive(seed, 0) % self.outgoing.words;
        self.memory.poke(
            self.outgoing.first_word + planted_word,
            Pattern::hashed(seed).word(planted_word) ^ 1,
        )?;
        self.memory.take_ledger()?;
        Ok(Parcel {
            from: self.memory.card.offer(self.outgoing.address),
            seed,
            planted_word,
        })
    }

    fn receive(&mut self, parcel: Parcel, copies: u64) -> Result<Round, Ending> {
        let Self {
            memory, incoming, ..
        } = self;
        memory.card.make_current()?;
        for _ in 0..copies {
            memory
                .card
                .timed(|card| card.fetch(incoming.address, parcel.from, 8 * incoming.words))?;
            // The check leaves the complement behind, so a copy that never took place cannot pass on the last one.
            memory.sweep(&sweep(*incoming, parcel.seed, Some(0), Some(!0)))?;
        }
        let mut round = Round::default();
        round.tally.busy_ns = memory.card.take_time()?.as_nanos() as u64;
        round.tally.checked = copies * incoming.words;
        round.tally.bytes_moved = 8 * round.tally.checked;

        let ledger = memory.take_ledger()?;
        if ledger.words_done != round.tally.checked {
            return Err(unproven(format!(
                "the copies' check did {} of {} words",
                ledger.words_done, round.tally.checked
            )));
        }
        let (planted, others): (Vec<_>, Vec<_>) = ledger
            .samples
            .iter()
            .partition(|bad| bad.word == incoming.first_word + parcel.planted_word);
        // Among more errors than were recorded, the planted ones are counted but cannot be told.
        round.planted(planted.len() as u64 == copies || ledger.wrong > ledger.samples.len() as u64);
        let describe = |bad: &&BadWord| Miscompare {
            site: miscompare::Site::Link.into(),
            offset: bad.word.wrapping_sub(incoming.first_word).wrapping_mul(8),
            expected: bad.expected,
            got: bad.got,
            ..Miscompare::default()
        };
        round.samples = others.iter().map(describe).collect();
        round.tally.wrong = ledger.wrong.saturating_sub(copies).max(others.len() as u64);
        Ok(round)
    }
}

impl<'a> PeerRig<'a> {
    pub fn open(gpus: [&Gpu; 2], supervisor: &'a dyn Supervisor) -> Result<Self, Ending> {
        let first = Card::open(&gpus[0].uuid, || supervisor.alive())?;
        let (first_free, _) = first.free_and_total_bytes()?;
        let second = Card::open(&gpus[1].uuid, || supervisor.alive())?;
        let (second_free, _) = second.free_and_total_bytes()?;
        let direct = first.reach(&second)? & second.reach(&first)?;

        // Both buffers together leave three quarters of a card free, for a desktop.
        let bytes = (first_free.min(second_free) / 8).min(LARGEST_CHUNK) / 512 * 512;
        Ok(Self {
            ends: [End::new(first, bytes)?, End::new(second, bytes)?],
            direct,
            copies: 1,
        })
    }
}

impl Rig for PeerRig<'_> {
    fn coverage(&self) -> Coverage {
        Coverage {
            code_path: if self.direct { "direct" } else { "staged" }.into(),
            ..Coverage::default()
        }
    }

    fn round(&mut self, _: Test, seed: u64, _: u64) -> Result<Round, Ending> {
        let [first, second] = &mut self.ends;
        let copies = self.copies;
        let for_second = first.pack(derive(seed, 1))?;
        let for_first = second.pack(derive(seed, 2))?;
        let (both, time) = clocked(|| {
            beside(
                || second.receive(for_second, copies),
                || first.receive(for_first, copies),
            )
        });
        self.copies =
            ((copies as f64 * ROUND_TIME.div_duration_f64(time)) as u64).clamp(1, MOST_COPIES);

        let (at_second, at_first) = both?;
        let mut round = at_first?;
        round.merge(at_second?);
        Ok(round)
    }
}
