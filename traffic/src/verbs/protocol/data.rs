//! Fills and checks the words of a burst.
//!
//! One core does that far more slowly than a fast link carries them. Several share the work, so
//! that the link is idle for less of the time.

use std::num::NonZero;
use std::sync::{Mutex, PoisonError};
use std::thread;

use fleet_proto::Transfer;

use super::speed::SMALLEST_BURST_WORDS;
use crate::pattern::{MOST_SAMPLES, Pattern, PlantedError};

/// A node tests eight ports at once, or more.
const MOST_THREADS: usize = 4;
/// The work that a thread takes at a time, which is 2 MiB.
const SHARE_WORDS: usize = 1 << 18;
/// The check looks at single words only in a block that differs.
const BLOCK_WORDS: usize = 512;

/// The words of one direction. They never repeat, so what an earlier burst left behind is wrong.
pub(super) struct Data {
    pattern: Pattern,
    /// It lies in the first burst.
    planted: PlantedError,
    threads: usize,
}

impl Data {
    pub(super) fn new(seed: u64, stream: u64) -> Self {
        let pattern = Pattern::new(seed, stream);
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        Self {
            pattern,
            planted: PlantedError::within(pattern, SMALLEST_BURST_WORDS as u64),
            threads: cores.min(MOST_THREADS),
        }
    }

    /// Writes the words from place `first` on, with the planted error if it is among them.
    pub(super) fn fill(&self, first: u64, words: &mut [u64]) {
        self.share_out(words.chunks_mut(SHARE_WORDS), |number, share| {
            self.pattern
                .fill(first + (number * SHARE_WORDS) as u64, share);
        });
        let place = self.planted.index.checked_sub(first);
        if let Some(word) = place.and_then(|place| words.get_mut(place as usize)) {
            *word ^= self.planted.flip;
        }
    }

    /// Compares the words that follow those which `transfer` has counted, and adds them to it.
    pub(super) fn check(&self, words: &[u64], transfer: &mut Transfer) {
        let first = transfer.checked;
        let places = first..first + words.len() as u64;
        transfer.checked = places.end;
        transfer.planted += u64::from(places.contains(&self.planted.index));

        let total = Mutex::new(transfer);
        self.share_out(words.chunks(SHARE_WORDS), |number, share| {
            let found = self.differences(first + (number * SHARE_WORDS) as u64, share);
            let mut total = total.lock().unwrap_or_else(PoisonError::into_inner);
            total.wrong += found.wrong;
            total.planted_caught += found.planted_caught;
            total.samples.extend(found.samples);
            total.samples.sort_by_key(|sample| sample.offset);
            total.samples.truncate(MOST_SAMPLES);
        });
    }

    fn differences(&self, first: u64, words: &[u64]) -> Transfer {
        let mut found = Transfer::default();
        let mut expected = [0; BLOCK_WORDS];
        let starts = (first..).step_by(BLOCK_WORDS);
        for (start, block) in starts.zip(words.chunks(BLOCK_WORDS)) {
            let expected = &mut expected[..block.len()];
            self.pattern.fill(start, expected);
            if block == expected {
                continue;
            }
            for (index, (&expected, &got)) in (start..).zip(expected.iter().zip(block)) {
                if got != expected {
                    self.planted.account_for(index, expected, got, &mut found);
                }
            }
        }
        found
    }

    /// Does `work` on every share, with its number.
    fn share_out<T>(
        &self,
        shares: impl ExactSizeIterator<Item = T> + Send,
        work: impl Fn(usize, T) + Sync,
    ) {
        let threads = self.threads.min(shares.len());
        let queue = Mutex::new(shares.enumerate());
        let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
        let work_through = || {
            while let Some((number, share)) = next() {
                work(number, share);
            }
        };
        thread::scope(|scope| {
            for _ in 1..threads {
                // If no thread can be started, this one does all the work.
                let helper = thread::Builder::new();
                helper.spawn_scoped(scope, work_through).ok();
            }
            work_through();
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_word_is_found_at_every_edge_of_the_threads_shares() {
        let data = Data {
            threads: 3,
            ..Data::new(7, 0)
        };
        let mut words = vec![0; 2 * SHARE_WORDS + 3];
        data.fill(0, &mut words);
        let damaged = [0, SHARE_WORDS - 1, SHARE_WORDS, words.len() - 1];
        for place in damaged {
            words[place] ^= 0x30;
        }

        let mut transfer = Transfer::default();
        data.check(&words, &mut transfer);
        assert_eq!(transfer.checked, words.len() as u64);
        assert_eq!((transfer.planted, transfer.planted_caught), (1, 1));
        assert_eq!(transfer.wrong, 4);
        let offsets: Vec<_> = transfer.samples.iter().map(|word| word.offset).collect();
        assert_eq!(offsets, damaged.map(|place| 8 * place as u64));
    }

    #[test]
    fn a_planted_error_that_does_not_arrive_is_not_caught() {
        let data = Data::new(7, 0);
        let mut words = vec![0; SMALLEST_BURST_WORDS];
        data.pattern.fill(0, &mut words);
        let mut transfer = Transfer::default();
        data.check(&words, &mut transfer);
        assert_eq!((transfer.planted, transfer.planted_caught), (1, 0));
    }
}
