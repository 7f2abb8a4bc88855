//! One rank: a thread that fills its card's buffer, takes part in the all-reduce, and checks it.
//!
//! Any of its calls may never return, so it only reports, and [`super::watch`] keeps the time.

use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use fleet_proto::Ending;
use stress_kernels::gpu::Card;

use super::Failure;
use super::library::{Comm, Nccl, NcclError, UniqueId};
use super::sums::{Checked, RoundData};
use super::watch::News;

const WORD_BYTES: u64 = size_of::<u32>() as u64;
/// Data goes to and from the card in pieces of this size, so the host needs little memory.
const PIECE_BYTES: u64 = 16 << 20;
/// Every all-reduce has at least this many rounds, however short its time.
const FEWEST_ROUNDS: u64 = 4;
/// The length of the signal by which the first rank says that a round is the last.
const SIGNAL_WORDS: usize = 64;

/// What all ranks of an all-reduce agree on.
#[derive(Clone, Copy)]
pub(super) struct Agreement {
    pub id: UniqueId,
    pub ranks: u32,
    pub bytes: u64,
    pub seed: u64,
    pub duration: Duration,
}

/// A rank's communicator, for as long as another thread may ask for its error.
#[derive(Clone, Default)]
pub(super) struct SharedComm(Arc<Mutex<Option<Arc<Comm>>>>);

impl SharedComm {
    fn lock(&self) -> MutexGuard<'_, Option<Arc<Comm>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Fails if NCCL's own threads have met an error.
    pub(super) fn check_async_error(&self) -> Result<(), NcclError> {
        match &*self.lock() {
            Some(comm) => comm.check_async_error(),
            None => Ok(()),
        }
    }
}

/// A rank with its buffers. The addresses are on its card.
pub(super) struct Rank {
    card: Card<'static>,
    number: u32,
    agreement: Agreement,
    input: u64,
    output: u64,
    signal: u64,
    piece: &'static mut [u32],
}

impl Rank {
    /// Allocates the buffers. That must be over on every card before any rank starts, since an
    /// allocation may wait for a kernel that in turn waits for this rank.
    pub(super) fn new(
        card: Card<'static>,
        number: u32,
        agreement: Agreement,
    ) -> Result<Self, Ending> {
        card.make_current()?;
        let piece = card.pinned_words(agreement.bytes.min(PIECE_BYTES))?;
        Ok(Self {
            input: card.must_allocate(agreement.bytes)?,
            output: card.must_allocate(agreement.bytes)?,
            signal: card.must_allocate(SIGNAL_WORDS as u64 * WORD_BYTES)?,
            piece: bytemuck::cast_slice_mut(piece),
            card,
            number,
            agreement,
        })
    }

    /// Joins the other ranks and does every round, with news of each step.
    pub(super) fn run(
        mut self,
        nccl: Nccl,
        shared: &SharedComm,
        news: &Sender<News>,
    ) -> Result<(), Failure> {
        self.card.make_current()?;
        let comm = nccl.join(self.agreement.id, self.number, self.agreement.ranks)?;
        let comm = Arc::new(comm);
        *shared.lock() = Some(comm.clone());
        news.send(News::Joined).ok();

        let began = Instant::now();
        for round in 0.. {
            let has_had_its_time = began.elapsed() >= self.agreement.duration;
            let wants_to_stop = has_had_its_time && round + 1 >= FEWEST_ROUNDS;
            if self.round(&comm, round, wants_to_stop, news)? {
                break;
            }
        }
        news.send(News::Finished).ok();

        // Other nodes may still wait for data that this worker's end would cut off.
        *shared.lock() = None;
        if let Some(comm) = Arc::into_inner(comm) {
            comm.destroy();
        }
        Ok(())
    }

    /// Does one checked all-reduce, and returns whether it was the last. The first rank decides
    /// that for all.
    fn round(
        &mut self,
        comm: &Comm,
        round: u64,
        wants_to_stop: bool,
        news: &Sender<News>,
    ) -> Result<bool, Failure> {
        let Agreement { seed, ranks, .. } = self.agreement;
        let words = (self.agreement.bytes / WORD_BYTES) as usize;
        let data = RoundData::new(seed, round, self.number, ranks, words);
        self.fill(&data, words)?;

        let says_stop = wants_to_stop && self.number == 0;
        let signal = [if says_stop { u32::MAX } else { 0 }; SIGNAL_WORDS];
        self.card.write(self.signal, &signal)?;
        // The signal also lines the cards up, so that no wait for a slow host is timed.
        comm.all_reduce(&self.card, self.signal, self.signal, SIGNAL_WORDS)?;
        let queue = |card: &mut Card<'_>| Ok(comm.all_reduce(card, self.input, self.output, words));
        self.card.timed(queue)??;
        let time = self.card.take_time()?;

        let checked = self.check(&data, words)?;
        let result = News::Round {
            round,
            checked,
            time,
        };
        news.send(result).ok();
        let signal = self.card.read(self.signal, SIGNAL_WORDS)?;
        Ok(means_stop(&signal))
    }

    fn fill(&mut self, data: &RoundData, words: usize) -> Result<(), Ending> {
        for first in (0..words as u64).step_by(self.piece.len()) {
            data.fill(first, self.piece);
            let address = self.input + first * WORD_BYTES;
            self.card.write(address, self.piece)?;
        }
        Ok(())
    }

    fn check(&mut self, data: &RoundData, words: usize) -> Result<Checked, Ending> {
        let mut checked = Checked::default();
        for first in (0..words as u64).step_by(self.piece.len()) {
            let address = self.output + first * WORD_BYTES;
            self.card.read_into(address, self.piece)?;
            data.check(first, self.piece, &mut checked);
        }
        Ok(checked)
    }
}

/// Reads the signal by the majority of its bits, so that ranks agree even where data is damaged.
fn means_stop(signal: &[u32]) -> bool {
    let ones: u32 = signal.iter().map(|word| word.count_ones()).sum();
    2 * ones > u32::BITS * signal.len() as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signal_survives_a_flipped_bit_in_every_word() {
        assert!(means_stop(&[!4; SIGNAL_WORDS]));
        assert!(!means_stop(&[4; SIGNAL_WORDS]));
    }
}
