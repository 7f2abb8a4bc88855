//! How large bursts are, and what their times say of the link.

use std::time::Duration;

use super::message::Burst;
use crate::pattern::WORD_BYTES;

/// The first burst, and the smallest. It is 16 KiB, which fills four packets of the largest MTU.
pub(super) const SMALLEST_BURST_WORDS: usize = 2048;
/// What a burst should take, on a link that is too slow to carry the whole buffer in that time.
const BURST_NS: u64 = 100_000_000;
/// A burst goes at the link's own speed. Under a cap, it holds what the cap allows in this time.
const CAPPED_BURST_US: u64 = 20_000;
/// A burst is at most this many times the last, which a shaper may have let through unslowed.
const MOST_GROWTH: u64 = 4;
/// The bursts that were timed well speak for all, if they hold at least one word in this many.
const FEWEST_TIMED_WELL: u64 = 8;
const WORD_BITS: u64 = u64::BITS as u64;

/// The most that a flow may send on average, in Mbit/s, which are bits in a microsecond.
#[derive(Clone, Copy)]
pub(in crate::verbs) struct Cap(pub Option<std::num::NonZero<u64>>);

impl Cap {
    /// The least time in which so many words may be sent.
    pub(super) fn time_for(self, words: u64) -> Duration {
        let Self(Some(mbit_per_s)) = self else {
            return Duration::ZERO;
        };
        let bits = u128::from(words) * u128::from(WORD_BITS);
        let ns = (bits * 1000).div_ceil(mbit_per_s.get().into());
        Duration::from_nanos(ns.try_into().unwrap_or(u64::MAX))
    }

    fn largest_burst_words(self) -> u64 {
        let Self(Some(mbit_per_s)) = self else {
            return u64::MAX;
        };
        mbit_per_s.get().saturating_mul(CAPPED_BURST_US) / WORD_BITS
    }
}

/// How many words the burst after `last` has.
pub(super) fn next_burst_words(last: Burst, cap: Cap, capacity: usize) -> usize {
    let at_this_speed = last.words.saturating_mul(BURST_NS) / last.ns.max(1);
    let words = at_this_speed
        .min(last.words.saturating_mul(MOST_GROWTH))
        .min(cap.largest_burst_words())
        .min(capacity as u64) as usize;
    (words / SMALLEST_BURST_WORDS).max(1) * SMALLEST_BURST_WORDS
}

/// Adds up the bursts of one direction.
#[derive(Default)]
pub(super) struct Speed {
    all: Sum,
    timed_well: Sum,
}

#[derive(Clone, Copy, Default)]
struct Sum {
    words: u64,
    ns: u64,
}

impl Sum {
    fn add(&mut self, burst: Burst) {
        self.words = self.words.saturating_add(burst.words);
        self.ns = self.ns.saturating_add(burst.ns);
    }
}

impl Speed {
    pub(super) fn add(&mut self, burst: Burst) {
        self.all.add(burst);
        if burst.is_timed_well {
            self.timed_well.add(burst);
        }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.all.words.saturating_mul(WORD_BYTES as u64)
    }

    /// The time that the link took for all the bytes, or the time that the cap asks if that is more.
    ///
    /// A sender that had lost its core saw a burst end late. Such a burst counts at the speed of the
    /// others, so that a busy host does not look like a slow link.
    pub(super) fn ns(&self, cap: Cap) -> u64 {
        let has_enough = self.timed_well.words >= self.all.words.div_ceil(FEWEST_TIMED_WELL);
        let sample = if has_enough {
            self.timed_well
        } else {
            self.all
        };
        let scaled = u128::from(sample.ns) * u128::from(self.all.words);
        let on_wire = scaled / u128::from(sample.words.max(1));
        let ns = on_wire.max(cap.time_for(self.all.words).as_nanos());
        ns.try_into().unwrap_or(u64::MAX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CAPACITY: usize = 4 << 20;

    fn cap(mbit_per_s: u64) -> Cap {
        Cap(mbit_per_s.try_into().ok())
    }

    /// The bursts of a model link with a round trip of 5 µs.
    fn bursts(link_mbit_per_s: u64, cap: Cap) -> Vec<Burst> {
        let burst_of = |words: u64| Burst {
            words,
            ns: 5000 + words * WORD_BITS * 1000 / link_mbit_per_s,
            is_timed_well: true,
        };
        let first = burst_of(SMALLEST_BURST_WORDS as u64);
        let next = |&last: &Burst| Some(burst_of(next_burst_words(last, cap, CAPACITY) as u64));
        std::iter::successors(Some(first), next).take(50).collect()
    }

    fn mbit_per_s(bursts: &[Burst], cap: Cap) -> f64 {
        let mut speed = Speed::default();
        bursts.iter().for_each(|&burst| speed.add(burst));
        speed.bytes() as f64 * 8000.0 / speed.ns(cap) as f64
    }

    #[test]
    fn links_from_5_mbit_to_800_gbit_show_their_speed_in_short_bursts() {
        for link in [5, 1000, 400_000, 800_000] {
            let bursts = bursts(link, cap(0));
            let share = mbit_per_s(&bursts, cap(0)) / link as f64;
            assert!((0.98..=1.0).contains(&share), "{link}: {share}");
            assert!(bursts.iter().all(|burst| burst.ns < 2 * BURST_NS));
            assert!(bursts.iter().all(|burst| burst.words <= CAPACITY as u64));
        }
    }

    #[test]
    fn a_cap_bounds_the_bursts_and_the_speed_but_hides_no_slower_link() {
        let fast = bursts(400_000, cap(100));
        assert!((99.9..=100.0).contains(&mbit_per_s(&fast, cap(100))));
        assert!(fast.iter().all(|burst| burst.words * 8 <= 250_000));
        assert!(mbit_per_s(&bursts(40, cap(100)), cap(100)) <= 40.0);
    }

    #[test]
    fn a_sender_that_lost_its_core_does_not_slow_the_link_but_a_stalled_link_shows() {
        let mut bursts = bursts(400_000, cap(0));
        bursts[20].ns += 100_000_000;
        assert!(mbit_per_s(&bursts, cap(0)) < 100_000.0);
        bursts[20].is_timed_well = false;
        assert!(mbit_per_s(&bursts, cap(0)) > 390_000.0);

        // The first few bursts are too small to speak for the rest.
        for burst in &mut bursts[3..] {
            burst.is_timed_well = false;
        }
        assert!(mbit_per_s(&bursts, cap(0)) < 100_000.0);
    }
}
