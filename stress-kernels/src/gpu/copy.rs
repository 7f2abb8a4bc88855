//! Checked copies between the host and a card, and between two cards.

use std::time::Instant;

use fleet_proto::{Coverage, Ending, Gpu, Miscompare, Test, miscompare};

use super::card::Card;
use super::memory::CardMemory;
use crate::Supervisor;
use crate::pattern::{Pattern, derive};
use crate::round::{Rig, Round};

/// Enough to reach a link's full speed.
pub const MOST_BYTES: u64 = 64 << 20;

/// Fills the buffer, with one wrong bit, whose word it returns.
fn fill(buffer: &mut [u64], seed: u64) -> usize {
    let (pattern, planted) = (Pattern::hashed(seed), derive(seed, 0) as usize % buffer.len().max(1));
    (0..)
        .zip(&mut *buffer)
        .for_each(|(word, cell)| *cell = pattern.word(word) ^ u64::from(word == planted as u64));
    planted
}

fn check(buffer: &[u64], seed: u64, planted: usize, first_word: u64) -> Round {
    let (pattern, mut round) = (Pattern::hashed(seed), Round::default());
    round.planted(buffer.get(planted) != Some(&pattern.word(planted as u64)));
    for (word, &got) in
        (0..).zip(buffer).filter(|(word, got)| **got != pattern.word(*word) && *word != planted as u64)
    {
        let (site, offset) = (miscompare::Site::Link.into(), 8 * (first_word + word));
        round.wrong(Miscompare { site, offset, expected: pattern.word(word), got, ..Miscompare::default() });
    }
    round.tally.checked = buffer.len() as u64;
    round
}

/// To the card and back. Wrong words are the link's unless the card's own test of that memory finds some too.
pub fn with_host(memory: &mut CardMemory<'_>, buffer: &mut [u64], seed: u64) -> Result<Round, Ending> {
    let words = buffer.len().min(memory.arena.largest_chunk_bytes() as usize / 8);
    let (buffer, slice) = (&mut buffer[..words], memory.arena.borrow(8 * words as u64, seed)?);
    let (planted, card) = (fill(buffer, seed), &mut memory.card);
    card.start_timer()?;
    card.write(slice.address, buffer)?;
    let mut busy = card.stop_timer()?;
    buffer.fill(0);
    card.start_timer()?;
    card.read_into(slice.address, buffer)?;
    busy += card.stop_timer()?;

    let mut round = check(buffer, seed, planted, slice.first_word);
    (round.tally.bytes_moved, round.tally.busy_ns) = (16 * words as u64, busy.as_nanos() as u64);
    if round.tally.wrong > 0 {
        // Its counts come over the same link, and its planted error goes over it, so only its records are believed.
        let own = [1, 2]
            .map(|salt| memory.round(Test::March, slice.range(), derive(seed, salt), 0).unwrap_or_default());
        if own.iter().all(|march| !march.samples.is_empty()) {
            round.samples = own.into_iter().flat_map(|march| march.samples).collect();
        }
    }
    Ok(round)
}

/// Two cards, each with a buffer.
pub struct PeerRig<'a> {
    ends: [(Card<'a>, u64); 2],
    buffer: Vec<u64>,
    direct: bool,
}

impl<'a> PeerRig<'a> {
    pub fn open(gpus: [&Gpu; 2], supervisor: &'a dyn Supervisor) -> Result<Self, Ending> {
        let open = |gpu: &Gpu| {
            Card::open(&gpu.uuid, || supervisor.alive())
                .and_then(|card| Ok((card.free_and_total_bytes()?.0, card)))
        };
        let ((first_free, first), (second_free, second)) = (open(gpus[0])?, open(gpus[1])?);
        let bytes = (first_free.min(second_free) / 2).min(MOST_BYTES) / 512 * 512;
        let direct = first.reach(&second)? & second.reach(&first)?;
        let with_buffer = |card: Card<'a>| {
            card.make_current().and_then(|()| Ok((card.must_allocate(bytes)?, card))).map(|it| (it.1, it.0))
        };
        Ok(Self {
            ends: [with_buffer(first)?, with_buffer(second)?],
            buffer: vec![0; bytes as usize / 8],
            direct,
        })
    }

    fn one_way(&mut self, seed: u64) -> Result<Round, Ending> {
        let ([(from, source), (to, target)], buffer) = (&mut self.ends, &mut self.buffer);
        let planted = fill(buffer, seed);
        from.make_current()?;
        from.write(*source, buffer)?;
        from.start_timer()?;
        let began = Instant::now();
        from.copy_to(to, *target, *source, 8 * buffer.len() as u64)?;
        let busy = Some(from.stop_timer()?).filter(|busy| !busy.is_zero()).unwrap_or(began.elapsed());
        to.make_current()?;
        to.read_into(*target, buffer)?;
        let mut round = check(buffer, seed, planted, 0);
        (round.tally.bytes_moved, round.tally.busy_ns) = (8 * buffer.len() as u64, busy.as_nanos() as u64);
        self.ends.reverse();
        Ok(round)
    }
}

impl Rig for PeerRig<'_> {
    fn coverage(&self) -> Coverage {
        Coverage { code_path: if self.direct { "direct" } else { "staged" }.into(), ..Coverage::default() }
    }

    fn round(&mut self, _: Test, seed: u64, _: u64) -> Result<Round, Ending> {
        let mut round = self.one_way(seed)?;
        round.merge(self.one_way(derive(seed, 1))?);
        Ok(round)
    }
}
