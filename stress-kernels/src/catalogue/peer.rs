//! The `peer` test: checked copies between two cards, both ways at once.
//!
//! The cards fill and check the data themselves, so the link stays busy. The planted error lies in
//! what is copied. Every copy is checked whole, so each has to show that error once more.

use std::time::Duration;

use fleet_proto::{Coverage, Ending, Gpu, Miscompare, Test, miscompare};

use super::{Descriptor, OnGpu, Turn};
use crate::Supervisor;
use crate::gpu::{Card, CardMemory, FarMemory, LARGEST_CHUNK, Span, too_little_memory};
use crate::pattern::{Pattern, derive};
use crate::round::{Rig, Round, RoundId, beside, clocked, tool_failure};
use crate::sweep::{ALIGNMENT_WORDS, BadWord, Memory, ONES, Sweep, WORD_BYTES, ZEROS};

pub(super) const DESCRIPTOR: Descriptor = Descriptor {
    summary: "Copies up to 1 GiB both ways at once, between each pair of a node's cards that \
              passed. A pair gets a sixtieth of the duration, up to a minute",
    turn: Turn::Share(1),
    on_gpu: OnGpu::Pair,
    on_host: None,
};

const ROUND_TIME: Duration = Duration::from_millis(200);
/// Each copy leaves a record of the planted error, and half of the log must stay free for real
/// ones.
const MOST_COPIES: u64 = 16;
/// Each of a card's two buffers takes at most this part of its free memory, which leaves three
/// quarters for a desktop.
const BUFFER_DIVISOR: u64 = 8;

/// One card, with what it sends and room for what it receives.
struct End<'a> {
    memory: CardMemory<'a>,
    outgoing: Span,
    incoming: Span,
}

/// The data that one card has ready for the other to fetch.
#[derive(Clone, Copy)]
struct Payload {
    from: FarMemory,
    seed: u64,
    /// The word that has the planted error, counted from the start of the data.
    planted_word: u64,
}

/// Two cards that are set up for the test of their link.
pub(crate) struct PeerRig<'a> {
    first: End<'a>,
    second: End<'a>,
    /// Whether the cards reach each other's memory. Otherwise copies go through the host.
    is_direct: bool,
    /// How many copies the next round makes in each direction.
    copies: u64,
}

/// A pass over a span whose data depends on a word's place in the span, so that it is the same on
/// both cards.
fn sweep_over(span: Span, seed: u64) -> Sweep {
    let pattern = Pattern::hashed(seed.wrapping_sub(span.first_word));
    Sweep::over(span.range(), pattern)
}

impl<'a> End<'a> {
    fn new(card: Card<'a>, buffer_bytes: u64) -> Result<Self, Ending> {
        card.make_current()?;
        let mut memory = CardMemory::new(card)?;
        memory.sweep_whole_chunks();
        let mut take_buffer = || {
            let buffer = memory.arena.take_exactly(&memory.card, buffer_bytes)?;
            buffer.ok_or_else(too_little_memory)
        };
        let outgoing = take_buffer()?;
        let incoming = take_buffer()?;
        Ok(Self {
            memory,
            outgoing,
            incoming,
        })
    }

    /// Fills the outgoing buffer, and plants an error in it.
    fn fill(&mut self, seed: u64) -> Result<Payload, Ending> {
        self.memory.card.make_current()?;
        self.memory
            .sweep(&sweep_over(self.outgoing, seed).writing(ZEROS))?;
        let planted_word = derive(seed, 0) % self.outgoing.words;
        let planted_value = Pattern::hashed(seed).word(planted_word) ^ 1;
        self.memory
            .poke(self.outgoing.first_word + planted_word, planted_value)?;
        // The log is emptied, so that it counts only the checks of what arrives.
        self.memory.take_log()?;
        Ok(Payload {
            from: self.memory.card.offer(self.outgoing.address),
            seed,
            planted_word,
        })
    }

    /// Fetches the other card's data `copies` times, and checks each copy.
    fn receive(&mut self, payload: Payload, copies: u64) -> Result<Round, Ending> {
        let memory = &mut self.memory;
        let incoming = self.incoming;
        // The check leaves the complement behind, so a copy that never took place cannot pass on
        // the data of the one before.
        let check = sweep_over(incoming, payload.seed)
            .checking(ZEROS)
            .writing(ONES);
        memory.card.make_current()?;
        for _ in 0..copies {
            memory
                .card
                .timed(|card| card.fetch(incoming.address, payload.from, incoming.bytes()))?;
            memory.sweep(&check)?;
        }
        let mut round = Round::default();
        round.tally.busy_ns = memory.card.take_time()?.as_nanos() as u64;
        round.tally.checked = copies * incoming.words;
        round.tally.bytes_moved = copies * incoming.bytes();

        let log = memory.take_log()?;
        if log.words_done != round.tally.checked {
            return Err(tool_failure(format!(
                "the copies' check did {} of {} words",
                log.words_done, round.tally.checked
            )));
        }
        let planted_word = incoming.first_word + payload.planted_word;
        let (planted, real): (Vec<&BadWord>, Vec<&BadWord>) =
            log.samples.iter().partition(|bad| bad.word == planted_word);
        round.planted(planted.len() as u64 == copies || log.has_overflowed());
        round.tally.wrong = log.wrong.saturating_sub(copies).max(real.len() as u64);
        for bad in real {
            round.samples.push(Miscompare {
                site: miscompare::Site::Link.into(),
                offset: bad
                    .word
                    .wrapping_sub(incoming.first_word)
                    .wrapping_mul(WORD_BYTES),
                expected: bad.expected,
                got: bad.got,
                ..Miscompare::default()
            });
        }
        Ok(round)
    }
}

impl<'a> PeerRig<'a> {
    /// Opens both cards, and takes two buffers on each.
    pub fn open(gpu: &Gpu, peer: &Gpu, supervisor: &'a dyn Supervisor) -> Result<Self, Ending> {
        let first = Card::open(&gpu.uuid, || supervisor.alive())?;
        let first_free = first.memory_info()?.free_bytes;
        let second = Card::open(&peer.uuid, || supervisor.alive())?;
        let second_free = second.memory_info()?.free_bytes;
        let first_reaches = first.reach(&second)?;
        let second_reaches = second.reach(&first)?;

        let most_bytes = (first_free.min(second_free) / BUFFER_DIVISOR).min(LARGEST_CHUNK);
        let buffer_bytes = most_bytes - most_bytes % (ALIGNMENT_WORDS * WORD_BYTES);
        Ok(Self {
            first: End::new(first, buffer_bytes)?,
            second: End::new(second, buffer_bytes)?,
            is_direct: first_reaches && second_reaches,
            copies: 1,
        })
    }
}

impl Rig for PeerRig<'_> {
    fn coverage(&self) -> Coverage {
        let code_path = if self.is_direct { "direct" } else { "staged" };
        Coverage {
            code_path: code_path.into(),
            ..Coverage::default()
        }
    }

    fn round(&mut self, _: Test, id: RoundId) -> Result<Round, Ending> {
        let copies = self.copies;
        let for_second = self.first.fill(derive(id.seed, 1))?;
        let for_first = self.second.fill(derive(id.seed, 2))?;
        let (both, time) = clocked(|| {
            beside(
                || self.second.receive(for_second, copies),
                || self.first.receive(for_first, copies),
            )
        });
        let copies_that_fit = copies as f64 * ROUND_TIME.div_duration_f64(time);
        self.copies = (copies_that_fit as u64).clamp(1, MOST_COPIES);

        let (at_second, at_first) = both?;
        let mut round = at_first?;
        round.merge(at_second?);
        Ok(round)
    }
}
