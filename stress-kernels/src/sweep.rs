//! What the memory tests share: each is a sequence of sweeps, which a GPU or the host carries out.
//!
//! The planted error cannot be lost, however long the round. It is written after the sweep that
//! fills its word, and the next sweep to touch that word checks it before it writes. From there the
//! log's count of wrong words only rises.

use std::ops::Range;

use fleet_proto::{Ending, Miscompare, miscompare};

use crate::pattern::{Pattern, derive};
use crate::round::{MAX_SAMPLES, Round, RoundId, tool_failure};

/// Memory is tested, and numbered, in words of this size.
pub(crate) const WORD_BYTES: u64 = 8;
/// Ranges of words start on a multiple of this, which keeps a warp's loads in whole cache lines.
pub(crate) const ALIGNMENT_WORDS: u64 = 64;
/// The background that leaves a pattern as it is.
pub(crate) const ZEROS: u64 = 0;
/// The background that turns a pattern into its complement.
pub(crate) const ONES: u64 = !0;

/// One pass over some words, which checks each, writes each, or does both.
///
/// A word's value is its value in the pattern, XORed with a background.
#[derive(Clone, Debug)]
pub(crate) struct Sweep {
    /// The numbers of the words.
    pub words: Range<u64>,
    /// Whether it goes from the last word to the first.
    pub descending: bool,
    /// The data that the backgrounds are laid over.
    pub pattern: Pattern,
    /// The background that each word should have, if the sweep checks.
    pub expect: Option<u64>,
    /// The background that each word is given, if the sweep writes.
    pub write: Option<u64>,
}

impl Sweep {
    /// An ascending sweep, which has yet to be told what to check or to write.
    pub fn over(words: Range<u64>, pattern: Pattern) -> Self {
        Self {
            words,
            descending: false,
            pattern,
            expect: None,
            write: None,
        }
    }

    /// The same sweep, from the last word to the first.
    pub fn descending(&self) -> Self {
        Self {
            descending: true,
            ..self.clone()
        }
    }

    /// The same sweep, which checks that each word has this background.
    pub fn checking(&self, background: u64) -> Self {
        Self {
            expect: Some(background),
            ..self.clone()
        }
    }

    /// The same sweep, which leaves each word with this background.
    pub fn writing(&self, background: u64) -> Self {
        Self {
            write: Some(background),
            ..self.clone()
        }
    }

    /// How many words it passes over.
    pub fn word_count(&self) -> u64 {
        self.words.end - self.words.start
    }
}

/// What one round of a memory test is to cover.
pub(crate) struct Scope {
    /// The numbers of the words.
    pub words: Range<u64>,
    /// The size of the cache that lies between the sweeps and the memory.
    pub cache_bytes: u64,
    /// Which round it is.
    pub round: RoundId,
}

impl Scope {
    /// All of the words, with no background.
    pub fn whole(&self) -> Region {
        Region {
            words: self.words.clone(),
            background: ZEROS,
        }
    }
}

/// Gives the sweeps of one round of a memory test.
///
/// The first sweep must only write, and the next that touches its words must check them.
pub(crate) type Planner = fn(&Scope) -> Vec<Sweep>;

/// Words that share a background.
pub(crate) struct Region {
    /// The numbers of the words.
    pub words: Range<u64>,
    /// What the pattern is XORed with there.
    pub background: u64,
}

/// Three passes over all regions: fill them, check them and write the complement, and check that.
pub(crate) fn fill_invert_check(pattern: Pattern, regions: &[Region]) -> Vec<Sweep> {
    let mut fills = Vec::new();
    let mut inversions = Vec::new();
    let mut checks = Vec::new();
    for region in regions {
        let sweep = Sweep::over(region.words.clone(), pattern);
        fills.push(sweep.writing(region.background));
        inversions.push(
            sweep
                .checking(region.background)
                .writing(!region.background),
        );
        checks.push(sweep.checking(!region.background));
    }
    [fills, inversions, checks].concat()
}

/// The record of one wrong word. `Record` in `cuda/memory.cu` holds the same.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct BadWord {
    /// The word's number.
    pub word: u64,
    /// The value that it should have had.
    pub expected: u64,
    /// The value that was read.
    pub got: u64,
    /// The SM or core that read it.
    pub unit: u32,
}

/// What some sweeps did, as counted by the device that did them.
#[derive(Debug, Default)]
pub(crate) struct SweepLog {
    /// The words that were passed over, added up over the sweeps.
    pub words_done: u64,
    /// How many of them were wrong.
    pub wrong: u64,
    /// The records of the first wrong words.
    pub samples: Vec<BadWord>,
}

impl SweepLog {
    /// Whether there were more errors than records. A planted error may then have no record.
    pub fn has_overflowed(&self) -> bool {
        self.wrong > self.samples.len() as u64
    }

    /// Mends what bad memory may have done to the log, which on a card lies in that memory too.
    /// The records are trusted more than the counts.
    fn repair(&mut self, words_checked: u64) {
        self.samples.retain(|bad| bad.got != bad.expected);
        let records = self.samples.len() as u64;
        self.wrong = self.wrong.min(words_checked).max(records);
    }
}

/// Memory that can be swept.
pub(crate) trait Memory {
    /// Carries out a sweep, which starts after every earlier one has ended.
    fn sweep(&mut self, sweep: &Sweep) -> Result<(), Ending>;

    /// Writes one word, by another way than the sweeps do.
    fn poke(&mut self, word: u64, value: u64) -> Result<(), Ending>;

    /// Returns the log of the sweeps since the last call, and starts a new one.
    fn take_log(&mut self) -> Result<SweepLog, Ending>;
}

/// Carries out a plan, with one error planted after its first sweep.
pub(crate) fn run(memory: &mut impl Memory, plan: &[Sweep], seed: u64) -> Result<Round, Ending> {
    let Some((fill, rest)) = plan.split_first() else {
        return Ok(Round::default());
    };
    let mut random = fastrand::Rng::with_seed(derive(seed, 0));
    let planted_word = random.u64(fill.words.clone());
    let flipped_bit = 1 << random.u32(..u64::BITS);
    let planted_value = fill.pattern.word(planted_word) ^ fill.write.unwrap_or(ZEROS) ^ flipped_bit;

    memory.sweep(fill)?;
    memory.poke(planted_word, planted_value)?;
    for sweep in rest {
        memory.sweep(sweep)?;
    }
    let mut log = memory.take_log()?;

    let mut round = count_work(plan);
    log.repair(round.tally.checked);
    let planted_record = log
        .samples
        .iter()
        .position(|bad| bad.word == planted_word && bad.got == planted_value);
    let caught = planted_record.is_some() || log.has_overflowed();
    if let Some(index) = planted_record {
        log.samples.remove(index);
    }

    let words_asked: u64 = plan.iter().map(Sweep::word_count).sum();
    if log.words_done != words_asked && log.samples.is_empty() {
        return Err(tool_failure(format!(
            "the memory test did {} of {words_asked} words",
            log.words_done
        )));
    }
    round.planted(caught);
    round.tally.wrong = log.wrong.saturating_sub(caught.into());
    round.samples = describe(log.samples, plan, fill);
    Ok(round)
}

/// A round that has done the work of this plan, and found nothing so far.
fn count_work(plan: &[Sweep]) -> Round {
    let mut round = Round::default();
    for sweep in plan {
        let words = sweep.word_count();
        if sweep.expect.is_some() {
            round.tally.checked += words;
            round.tally.bytes_moved += words * WORD_BYTES;
        }
        if sweep.write.is_some() {
            round.tally.bytes_moved += words * WORD_BYTES;
        }
    }
    round
}

/// Turns records into samples for the report, and traces data that came from another address.
fn describe(mut records: Vec<BadWord>, plan: &[Sweep], fill: &Sweep) -> Vec<Miscompare> {
    // A record of a word that was never swept has been overwritten. It shows that memory is bad,
    // but not where, so it is used only if there is no other.
    let is_intact = |bad: &BadWord| plan.iter().any(|sweep| sweep.words.contains(&bad.word));
    if records.iter().any(is_intact) {
        records.retain(is_intact);
    }
    records.truncate(MAX_SAMPLES);

    let mut samples = Vec::new();
    for bad in records {
        let is_garbled = !is_intact(&bad);
        let data_of_offset = match fill.pattern.origin(bad.got, fill.words.end) {
            Some(origin) if origin != bad.word && !is_garbled => Some(origin * WORD_BYTES),
            _ => None,
        };
        samples.push(Miscompare {
            site: miscompare::Site::Memory.into(),
            offset: bad.word.wrapping_mul(WORD_BYTES),
            expected: bad.expected,
            got: bad.got,
            unit: Some(bad.unit),
            data_of_offset,
            is_garbled,
            ..Miscompare::default()
        });
    }
    samples
}

#[cfg(test)]
mod tests {
    use fleet_proto::Test;

    use super::*;
    use crate::catalogue::{OnGpu, OnHost, descriptor};

    const WORDS: u64 = 128;

    fn planner(test: Test) -> Option<Planner> {
        let descriptor = descriptor(test)?;
        match (&descriptor.on_gpu, descriptor.on_host) {
            (&OnGpu::Sweeps(planner), _) | (_, Some(OnHost::Sweeps(planner))) => Some(planner),
            _ => None,
        }
    }

    /// The tests that are nothing but sweeps. `retention` has the sweeps of `random`.
    fn memory_tests() -> impl Iterator<Item = Test> + Clone {
        Test::all().filter(|&test| planner(test).is_some())
    }

    fn plan(test: Test, words: Range<u64>, cache_bytes: u64, seed: u64, number: u64) -> Vec<Sweep> {
        planner(test).unwrap()(&Scope {
            words,
            cache_bytes,
            round: RoundId { seed, number },
        })
    }

    /// Memory in strict order, with a fault that acts after each write.
    struct Model<F> {
        cells: Vec<u64>,
        log: SweepLog,
        after_write: F,
        checks: bool,
    }

    impl<F: Fn(&mut [u64], usize, u64)> Memory for Model<F> {
        fn sweep(&mut self, sweep: &Sweep) -> Result<(), Ending> {
            for step in 0..sweep.words.end - sweep.words.start {
                let word = if sweep.descending {
                    sweep.words.end - 1 - step
                } else {
                    sweep.words.start + step
                };
                let data = sweep.pattern.word(word);
                let got = self.cells[word as usize];
                if self.checks
                    && let Some(expected) = sweep.expect.map(|background| data ^ background)
                    && expected != got
                {
                    self.log.wrong += 1;
                    self.log.samples.push(BadWord {
                        word,
                        expected,
                        got,
                        unit: 0,
                    });
                }
                if let Some(background) = sweep.write {
                    self.cells[word as usize] = data ^ background;
                    (self.after_write)(&mut self.cells, word as usize, got);
                }
                self.log.words_done += 1;
            }
            Ok(())
        }

        fn poke(&mut self, word: u64, value: u64) -> Result<(), Ending> {
            self.cells[word as usize] = value;
            Ok(())
        }

        fn take_log(&mut self) -> Result<SweepLog, Ending> {
            Ok(std::mem::take(&mut self.log))
        }
    }

    fn round(
        test: Test,
        seed: u64,
        checks: bool,
        after_write: impl Fn(&mut [u64], usize, u64),
    ) -> Round {
        let mut model = Model {
            cells: vec![7; WORDS as usize],
            log: SweepLog::default(),
            after_write,
            checks,
        };
        run(&mut model, &plan(test, 0..WORDS, 0, seed, seed), seed).unwrap()
    }

    #[test]
    fn sound_memory_shows_only_the_planted_error() {
        for test in memory_tests() {
            let tally = round(test, 3, true, |_, _, _| {}).tally;
            assert_eq!(
                (tally.wrong, tally.planted, tally.planted_caught),
                (0, 1, 1)
            );
        }
        assert_eq!(
            round(Test::March, 3, true, |_, _, _| {}).tally.bytes_moved,
            10 * 8 * WORDS
        );
    }

    #[test]
    fn the_first_sweep_to_touch_a_filled_word_checks_it() {
        let mut random = fastrand::Rng::with_seed(1);
        for test in memory_tests().cycle().take(600) {
            let words = 0..64 * random.u64(1..1 << 28);
            let sweeps = plan(
                test,
                words,
                random.u64(..1 << 27),
                random.u64(..),
                random.u64(..),
            );
            let planted_word = random.u64(sweeps[0].words.clone());
            let next = sweeps[1..]
                .iter()
                .find(|sweep| sweep.words.contains(&planted_word))
                .unwrap();
            assert_eq!(next.expect, sweeps[0].write, "{test}");
        }
    }

    #[test]
    fn a_check_that_is_blind_misses_the_planted_error() {
        assert_eq!(
            round(Test::March, 3, false, |_, _, _| {})
                .tally
                .planted_caught,
            0
        );
    }

    #[test]
    fn one_march_round_finds_every_coupling_fault_between_two_cells() {
        for seed in 0..16 {
            for (aggressor, victim) in [(10, 90), (90, 10)] {
                for (rising, forced) in [(1, 0), (1, 1), (0, 0), (0, 1)] {
                    let found = round(Test::March, seed, true, |cells, written, before| {
                        if written == aggressor
                            && before & 1 != rising
                            && cells[aggressor] & 1 == rising
                        {
                            cells[victim] = cells[victim] & !1 | forced;
                        }
                    });
                    assert!(
                        found.tally.wrong > 0,
                        "{seed} {aggressor} {victim} {rising} {forced}"
                    );
                }
            }
        }
    }

    #[test]
    fn an_alias_is_traced_to_the_other_address() {
        let found = round(Test::March, 5, true, |cells, written, _| {
            if written == 20 || written == 70 {
                cells[20] = cells[written];
                cells[70] = cells[written];
            }
        });
        assert_eq!(
            (found.samples[0].offset, found.samples[0].data_of_offset),
            (160, Some(560))
        );
    }

    #[test]
    fn a_record_that_was_overwritten_counts_and_names_no_address() {
        let data = |word| Pattern::hashed(5).word(word);
        let samples = vec![BadWord {
            word: data(1),
            expected: data(2),
            got: data(3),
            unit: 0,
        }];
        let log = SweepLog {
            samples,
            wrong: 1,
            ..SweepLog::default()
        };
        let mut model = Model {
            cells: vec![0; WORDS as usize],
            log,
            after_write: |_: &mut [u64], _, _| {},
            checks: true,
        };
        let found = run(&mut model, &plan(Test::March, 0..WORDS, 0, 5, 0), 5).unwrap();
        assert_eq!(
            (found.tally.wrong, found.samples[0].data_of_offset),
            (1, None)
        );
        assert!(found.samples[0].is_garbled);
    }
}
