//! The `peer` test: checked copies between two cards, both ways at once.
//!
//! The cards fill and check the data themselves, so the link stays busy. The planted error lies in
//! what is copied. Every copy is checked whole, so each has to show that error once more.
//!
//! A word that is found wrong has also been through both cards' memory. A bad link puts two cards
//! under suspicion, so the link is blamed only after each card has been ruled out.

use std::collections::BTreeMap;
use std::time::Duration;

use fleet_proto::{Coverage, Ending, Gpu, Miscompare, Test, miscompare};

use super::{Descriptor, OnGpu, Turn};
use crate::Supervisor;
use crate::gpu::{Card, CardMemory, FarMemory, LARGEST_CHUNK, Span, too_little_memory};
use crate::pattern::{Pattern, derive};
use crate::round::{MAX_SAMPLES, Rig, Round, RoundId, beside, clocked, tool_failure};
use crate::sweep::{ALIGNMENT_WORDS, BadWord, Memory, ONES, Sweep, SweepLog, WORD_BYTES, ZEROS};

pub(super) const DESCRIPTOR: Descriptor = Descriptor {
    summary: "Copies up to 1 GiB both ways at once, between each pair of a node's cards that \
              passed. A pair gets a sixtieth of the duration, up to a minute",
    turn: Turn::Share(1),
    on_gpu: OnGpu::Pair,
    on_host: None,
};

const ROUND_TIME: Duration = Duration::from_millis(200);
/// After this many copies, a round ends and the next brings other data.
const MOST_COPIES: u64 = 16;
/// One sweep writes the complement before a copy, and one checks it afterwards.
const SWEEPS_A_COPY: u64 = 2;
/// Each of a card's two buffers takes at most this part of its free memory, which leaves three
/// quarters for a desktop.
const BUFFER_DIVISOR: u64 = 8;

/// One card, with what it sends and room for what it receives.
struct End<'a> {
    /// Its place among the two, as [`Miscompare::link_end`] gives it.
    place: u32,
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

impl Payload {
    /// What that word of the data holds, counted from its start.
    fn word(&self, word: u64) -> u64 {
        Pattern::hashed(self.seed).word(word) ^ u64::from(word == self.planted_word)
    }
}

/// Whether the value is not, or not yet, put down to one of the cards.
fn is_of_link(sample: &Miscompare) -> bool {
    sample.link_end.is_none()
}

impl<'a> End<'a> {
    fn new(place: u32, card: Card<'a>, buffer_bytes: u64) -> Result<Self, Ending> {
        card.make_current()?;
        let mut memory = CardMemory::new(card)?;
        let mut take_buffer = || {
            let buffer = memory.arena.take_exactly(&memory.card, buffer_bytes)?;
            buffer.ok_or_else(too_little_memory)
        };
        let outgoing = take_buffer()?;
        let incoming = take_buffer()?;
        // A march needs this. It writes to the buffers, so it cannot wait until then.
        memory.calibrate()?;
        memory.sweep_whole_chunks();
        Ok(Self {
            place,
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
        let payload = Payload {
            from: self.memory.card.offer(self.outgoing.address),
            seed,
            planted_word: derive(seed, 0) % self.outgoing.words,
        };
        self.memory.poke(
            self.outgoing.first_word + payload.planted_word,
            payload.word(payload.planted_word),
        )?;
        // The log is emptied, so that it counts only the checks of what arrives.
        self.memory.take_log()?;
        Ok(payload)
    }

    /// Fetches the other card's data `copies` times, and checks each copy.
    fn receive(&mut self, payload: Payload, copies: u64) -> Result<Round, Ending> {
        let incoming = self.incoming;
        let sweep = sweep_over(incoming, payload.seed);
        let mut round = Round::default();
        let mut is_planted_error_caught = true;
        self.memory.card.make_current()?;
        for _ in 0..copies {
            // If the copy never takes place, the check must not find the data of the one before.
            self.memory.sweep(&sweep.writing(ONES))?;
            self.memory
                .card
                .timed(|card| card.fetch(incoming.address, payload.from, incoming.bytes()))?;
            // The check writes nothing, so that a wrong word can be read again.
            self.memory.sweep(&sweep.checking(ZEROS))?;
            let log = self.memory.take_log()?;
            is_planted_error_caught &= self.take_in(log, &payload, &mut round)?;
        }
        round.planted(is_planted_error_caught);
        round.tally.busy_ns = self.memory.card.take_time()?.as_nanos() as u64;
        round.tally.checked = copies * incoming.words;
        round.tally.bytes_moved = copies * incoming.bytes();
        Ok(round)
    }

    /// Adds the wrong words of one copy to the round, and says whether the planted error was caught.
    fn take_in(
        &mut self,
        log: SweepLog,
        payload: &Payload,
        round: &mut Round,
    ) -> Result<bool, Ending> {
        let planted_word = self.incoming.first_word + payload.planted_word;
        let (planted, real): (Vec<&BadWord>, Vec<&BadWord>) =
            log.samples.iter().partition(|bad| bad.word == planted_word);
        let wrong = log.wrong.saturating_sub(1).max(real.len() as u64);

        let words_asked = SWEEPS_A_COPY * self.incoming.words;
        if log.words_done != words_asked && wrong == 0 && round.tally.wrong == 0 {
            return Err(tool_failure(format!(
                "the copies' check did {} of {words_asked} words",
                log.words_done
            )));
        }
        round.tally.wrong = round.tally.wrong.saturating_add(wrong);
        let room = MAX_SAMPLES.saturating_sub(round.samples.len());
        if wrong > 0 && real.is_empty() && room > 0 {
            // The first wrong words always leave a record, so it is the count that is damaged.
            round.samples.push(self.damaged_log());
        }
        for bad in real.into_iter().take(room) {
            round.samples.push(self.read_again(bad, payload)?);
        }
        Ok(!planted.is_empty() || log.has_overflowed())
    }

    /// Describes a wrong word of the copy that has just arrived. If the host finds the word right,
    /// it crossed the link intact, and this card misread it.
    fn read_again(&mut self, bad: &BadWord, payload: &Payload) -> Result<Miscompare, Ending> {
        if !self.incoming.range().contains(&bad.word) {
            return Ok(self.damaged_log());
        }
        let word = bad.word - self.incoming.first_word;
        let mut sample = Miscompare {
            site: miscompare::Site::Link.into(),
            offset: word * WORD_BYTES,
            expected: bad.expected,
            got: bad.got,
            ..Miscompare::default()
        };
        // The complement was there before the copy, so that word came late or never.
        let came_late = bad.got == !payload.word(word);
        if !came_late && self.read_word(self.incoming, sample.offset)? == payload.word(word) {
            self.take_blame(&mut sample);
        }
        Ok(sample)
    }

    /// Takes the blame for the words that were wrong before they left this card.
    fn check_what_it_sent(&mut self, payload: &Payload, arrived: &mut Round) -> Result<(), Ending> {
        for sample in arrived
            .samples
            .iter_mut()
            .filter(|sample| is_of_link(sample))
        {
            self.memory.card.make_current()?;
            let sent = self.read_word(self.outgoing, sample.offset)?;
            if sent != payload.word(sample.offset / WORD_BYTES) {
                self.take_blame(sample);
            }
        }
        Ok(())
    }

    /// Marches over one of this card's two buffers. The card takes the blame for the errors of the
    /// march, and for those of the copies that they explain.
    fn check_its_buffer(
        &mut self,
        buffer: Span,
        payload: &Payload,
        arrived: &mut Round,
    ) -> Result<(), Ending> {
        if !arrived.samples.iter().any(is_of_link) {
            return Ok(());
        }
        self.memory.card.make_current()?;
        let march = self.memory.march(buffer.range(), payload.seed)?;
        // With more errors than records, the march may have found any of the copies' words bad.
        let has_unrecorded_errors = march.tally.wrong > march.samples.len() as u64;
        let mut bad_cells = march.samples;
        // A march chooses its own spans.
        self.memory.sweep_whole_chunks();

        let buffer_offset = buffer.first_word * WORD_BYTES;
        let mixes_up_addresses = bad_cells.iter().any(|cell| cell.data_of_offset.is_some());
        let pattern = Pattern::hashed(payload.seed);
        for sample in &mut arrived.samples {
            let is_its_cell = |cell: &Miscompare| cell.offset == buffer_offset + sample.offset;
            let origin = pattern.origin(sample.got, buffer.words);
            let has_other_words_data =
                origin.is_some_and(|word| word * WORD_BYTES != sample.offset);
            let is_explained = has_unrecorded_errors
                || bad_cells.iter().any(is_its_cell)
                || (mixes_up_addresses && has_other_words_data);
            if is_of_link(sample) && is_explained {
                self.take_blame(sample);
            }
        }
        for cell in &mut bad_cells {
            self.take_blame(cell);
        }
        arrived.samples.extend(bad_cells);
        Ok(())
    }

    /// Has the host read one word of a buffer.
    fn read_word(&mut self, buffer: Span, offset: u64) -> Result<u64, Ending> {
        let mut word = 0;
        self.memory
            .card
            .read_into(buffer.address + offset, std::slice::from_mut(&mut word))?;
        Ok(word)
    }

    /// The log lies in this card's memory, and does not cross the link.
    fn damaged_log(&self) -> Miscompare {
        let mut sample = Miscompare {
            is_garbled: true,
            ..Miscompare::default()
        };
        self.take_blame(&mut sample);
        sample
    }

    fn take_blame(&self, sample: &mut Miscompare) {
        sample.set_site(miscompare::Site::Memory);
        sample.link_end = Some(self.place);
    }
}

/// Puts the wrong words of one direction down to the sender's or the receiver's memory, if either is
/// at fault. The rest stay the link's.
fn rule_out_cards(
    sender: &mut End<'_>,
    receiver: &mut End<'_>,
    payload: &Payload,
    arrived: &mut Round,
) -> Result<(), Ending> {
    sender.check_what_it_sent(payload, arrived)?;
    receiver.check_its_buffer(receiver.incoming, payload, arrived)?;
    // One reading misses a cell that comes and goes. This overwrites what was sent, so it is last.
    sender.check_its_buffer(sender.outgoing, payload, arrived)
}

/// Lets the link's samples and each card's take turns, so that a cut to the first few drops no
/// culprit.
fn in_turns(samples: impl Iterator<Item = Miscompare>) -> Vec<Miscompare> {
    let mut turns = BTreeMap::<Option<u32>, usize>::new();
    let mut numbered = Vec::new();
    for sample in samples {
        let turn = turns.entry(sample.link_end).or_default();
        numbered.push((*turn, sample));
        *turn += 1;
    }
    numbered.sort_by_key(|(turn, _)| *turn);
    numbered.into_iter().map(|(_, sample)| sample).collect()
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
            first: End::new(0, first, buffer_bytes)?,
            second: End::new(1, second, buffer_bytes)?,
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
        let mut at_first = at_first?;
        let mut at_second = at_second?;
        let Self { first, second, .. } = self;
        let traced = rule_out_cards(second, first, &for_first, &mut at_first)
            .and_then(|()| rule_out_cards(first, second, &for_second, &mut at_second));

        let mut round = Round {
            tally: at_first.tally,
            samples: in_turns(at_first.samples.into_iter().chain(at_second.samples)),
        };
        round.tally.add(&at_second.tally);
        round.samples.truncate(MAX_SAMPLES);
        round.follow_with(traced.map(|()| Round::default()))?;
        Ok(round)
    }
}
