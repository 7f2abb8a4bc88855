//! One rank of a communicator: its sums, their modelled time, and its planted faults.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use super::exchange::Exchange;
use super::{INVALID_USAGE, SYSTEM_ERROR, UniqueId, error};
use crate::driver::context::Context;
use crate::driver::{NODE, SUCCESS, Status, block_for_ever, link, lock};
use crate::fault::{Chance, Kind};

const WORD_BYTES: usize = size_of::<u32>();
/// The network of a node that has no InfiniBand port.
const USUAL_NETWORK_GBIT_PER_S: u32 = 100;

/// A card's part in a communicator.
pub struct Rank {
    /// The context that was current when it joined.
    pub context: Arc<Context>,
    exchange: Mutex<Exchange>,
    ranks: usize,
    /// The rate of its node's network, if the communicator spans several hosts.
    network_gbit_per_s: Option<u32>,
    async_error: AtomicU32,
}

impl Rank {
    /// Waits until all ranks have joined. As in NCCL, two of them may share a card only if
    /// `NCCL_HOSTID` puts them on different hosts.
    pub fn join(context: Arc<Context>, id: UniqueId, number: usize, ranks: usize) -> Status<Self> {
        let node = &NODE.as_ref().ok_or(SYSTEM_ERROR)?.spec;
        let host = std::env::var("NCCL_HOSTID").unwrap_or_else(|_| node.name.clone());
        let mut exchange = Exchange::join(id, number, ranks)?;
        let hosts = count_different(&mut exchange, &host)?;
        let place = format!("{host} {}", context.card.uuid_text());
        if count_different(&mut exchange, &place)? < ranks {
            return Err(error(INVALID_USAGE, "two ranks use the same GPU"));
        }

        let network_gbit_per_s = match node.infiniband.iter().sum() {
            0 => USUAL_NETWORK_GBIT_PER_S,
            of_all_ports => of_all_ports,
        };
        let rank = Self {
            context,
            exchange: exchange.into(),
            ranks,
            network_gbit_per_s: (hosts > 1).then_some(network_gbit_per_s),
            async_error: SUCCESS.into(),
        };
        rank.planted_error(true)?;
        Ok(rank)
    }

    /// The error that has stopped its kernel, if any has.
    pub fn async_error(&self) -> u32 {
        self.async_error.load(SeqCst)
    }

    /// Leaves the communicator.
    pub fn leave(&self) {
        lock(&self.exchange).leave();
    }

    /// The card's faults, without those that need several hosts where there is only one.
    fn faults(&self) -> impl Iterator<Item = Kind> {
        let temperature_c = self.context.temperature_c().unwrap_or(0.0);
        let is_across = self.network_gbit_per_s.is_some();
        let faults = self.context.card.acting(temperature_c);
        faults.filter(move |fault| is_across || !fault.acts_only_across())
    }

    fn planted_error(&self, is_starting: bool) -> Status {
        for fault in self.faults() {
            if let Kind::NcclError { code, at_start, .. } = fault
                && at_start == is_starting
            {
                return Err(error(code, "a planted fault"));
            }
        }
        Ok(())
    }

    /// Does one all-reduce on the context's thread, and returns its modelled time. As in NCCL, a
    /// kernel whose communicator has failed never ends.
    pub fn all_reduce(&self, from: u64, to: u64, words: usize) -> Status<f64> {
        let own_data = link::read(&self.context, from, words.saturating_mul(WORD_BYTES))?;
        match self.sum_with_others(own_data) {
            Ok((sums, seconds)) => {
                link::write(&self.context, to, &sums)?;
                Ok(seconds)
            }
            Err(code) => {
                self.async_error.store(code, SeqCst);
                block_for_ever()
            }
        }
    }

    /// Gives the sums, and the time of the slowest rank.
    fn sum_with_others(&self, mut data: Vec<u8>) -> Status<(Vec<u8>, f64)> {
        self.planted_error(false)?;
        let mut own_seconds = self.ring_seconds(data.len());
        for fault in self.faults() {
            match fault {
                Kind::NcclHang { .. } => block_for_ever(),
                Kind::NcclSlow { speed, .. } => own_seconds /= speed,
                Kind::NcclWrongSums { rate, .. } => self.damage(&mut data, rate),
                _ => {}
            }
        }

        let mut sums = vec![0u32; data.len() / WORD_BYTES];
        let mut seconds = 0f64;
        data.extend(own_seconds.to_le_bytes());
        lock(&self.exchange).share(&data, |theirs| {
            let parts = theirs.split_last_chunk();
            let Some((words, time)) = parts.filter(|_| theirs.len() == data.len()) else {
                return Err(error(INVALID_USAGE, "the ranks' counts differ"));
            };
            seconds = seconds.max(f64::from_le_bytes(*time));
            for (sum, word) in sums.iter_mut().zip(words.as_chunks().0) {
                *sum = sum.wrapping_add(u32::from_le_bytes(*word));
            }
            Ok(())
        })?;
        let bytes = sums.into_iter().flat_map(u32::to_le_bytes).collect();
        Ok((bytes, seconds))
    }

    /// In a ring, each rank sends nearly twice the buffer over its slowest link.
    fn ring_seconds(&self, bytes: usize) -> f64 {
        let sent = (2 * bytes * (self.ranks - 1) / self.ranks).max(bytes);
        let card = &self.context.card;
        let within_s = link::seconds_between(card, card, true, sent);
        let over_network = |gbit_per_s| link::seconds(sent, f64::from(gbit_per_s) / 8.0);
        within_s.max(self.network_gbit_per_s.map_or(0.0, over_network))
    }

    fn damage(&self, data: &mut [u8], rate: f64) {
        let mut random = lock(&self.context.random).fork();
        let mut chance = Chance::new(rate, &mut random);
        for word in data.chunks_mut(WORD_BYTES) {
            if chance.fires(&mut random) {
                word[random.usize(..WORD_BYTES)] ^= 1 << random.u8(..8);
            }
        }
    }
}

/// Has every rank say something, and counts the different answers.
fn count_different(exchange: &mut Exchange, own_answer: &str) -> Status<usize> {
    let mut answers = BTreeSet::new();
    exchange.share(own_answer.as_bytes(), |answer| {
        answers.insert(answer.to_vec());
        Ok(())
    })?;
    Ok(answers.len())
}
