//! The memory tests, as sequences of sweeps that a GPU or the host carries out.
//!
//! The planted error cannot be lost, however long the round: it is written after the sweep that fills its word, and the
//! next sweep to touch that word checks it before it writes. The ledger's count of wrong words only rises from there.

use std::ops::Range;

use fleet_proto::{Ending, Miscompare, Test, miscompare};

use crate::pattern::{Pattern, derive};
use crate::round::{MAX_SAMPLES, Round, unproven};

/// Each pair of bits in a word differs in one of these. A round uses one, and its complement.
const BACKGROUNDS: [u64; 7] = [
    0,
    0x5555_5555_5555_5555,
    0x3333_3333_3333_3333,
    0x0F0F_0F0F_0F0F_0F0F,
    0x00FF_00FF_00FF_00FF,
    0x0000_FFFF_0000_FFFF,
    0x0000_0000_FFFF_FFFF,
];
/// Reading this many times a cache's size is taken to empty it.
const EVICTION_FACTOR: u64 = 4;

/// One pass over some words: check one background, write the next, or both.
#[derive(Clone, Debug)]
pub struct Sweep {
    pub words: Range<u64>,
    pub descending: bool,
    pub pattern: Pattern,
    pub expect: Option<u64>,
    pub write: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BadWord {
    pub word: u64,
    pub expected: u64,
    pub got: u64,
    pub unit: u32,
}

/// What the sweeps since the last reading did, as counted by whoever did them.
#[derive(Debug, Default)]
pub struct Ledger {
    pub words_done: u64,
    pub wrong: u64,
    pub samples: Vec<BadWord>,
}

pub trait Memory {
    /// Starts after every earlier sweep has ended.
    fn sweep(&mut self, sweep: &Sweep) -> Result<(), Ending>;
    /// Writes one word by another way than the sweeps do.
    fn poke(&mut self, word: u64, value: u64) -> Result<(), Ending>;
    fn take_ledger(&mut self) -> Result<Ledger, Ending>;
}

/// The sweeps of one round. The first only writes.
pub fn plan(test: Test, words: Range<u64>, cache_bytes: u64, seed: u64, number: u64) -> Vec<Sweep> {
    let pattern = match test {
        Test::Patterns | Test::Walking => Pattern::PLAIN,
        Test::Address => Pattern::ADDRESSES,
        _ => Pattern::hashed(seed),
    };
    let sweep = |descending, expect, write| Sweep {
        words: words.clone(),
        descending,
        pattern,
        expect,
        write,
    };
    if test != Test::March {
        let regions = match test {
            Test::Patterns => {
                vec![(
                    words.clone(),
                    BACKGROUNDS[(number % BACKGROUNDS.len() as u64) as usize],
                )]
            }
            Test::Walking => walk(&words, number),
            _ => vec![(words.clone(), 0)],
        };
        let pass = |expect: Option<u64>, write: Option<u64>| {
            let over = move |flip: Option<u64>, background: u64| flip.map(|flip| flip ^ background);
            regions.iter().map(move |(words, data)| Sweep {
                words: words.clone(),
                ..sweep(false, over(expect, *data), over(write, *data))
            })
        };
        return pass(None, Some(0))
            .chain(pass(Some(0), Some(!0)))
            .chain(pass(Some(!0), None))
            .collect();
    }
    let zero = Some(0);
    let one = Some(!0);
    let far_words = (cache_bytes * EVICTION_FACTOR / 8).next_multiple_of(64);
    let far_end = words.start..words.end.min(words.start + far_words);
    vec![
        sweep(false, None, zero),
        sweep(false, zero, one),
        sweep(false, one, zero),
        // Not part of March C-: where the direction turns, the words just written are still in the cache.
        Sweep {
            words: far_end,
            ..sweep(false, zero, None)
        },
        sweep(true, zero, one),
        sweep(true, one, zero),
        sweep(true, zero, None),
    ]
}

/// 64 regions with one bit each, so that every round tries every data line, and 64 rounds every cell's.
fn walk(words: &Range<u64>, number: u64) -> Vec<(Range<u64>, u64)> {
    let length = (words.end - words.start).div_ceil(64).next_multiple_of(64);
    let starts = (0..).zip(words.clone().step_by(length as usize));
    starts
        .map(|(region, start)| {
            (
                start..words.end.min(start + length),
                1 << (number.wrapping_add(region) % 64),
            )
        })
        .collect()
}

/// Carries out a plan, with one error planted after its first sweep.
pub fn run(memory: &mut impl Memory, plan: &[Sweep], seed: u64) -> Result<Round, Ending> {
    let Some((fill, rest)) = plan.split_first() else {
        return Ok(Round::default());
    };
    let mut random = fastrand::Rng::with_seed(derive(seed, 0));
    let planted_word = random.u64(fill.words.clone());
    let planted_value =
        fill.pattern.word(planted_word) ^ fill.write.unwrap_or(0) ^ (1 << random.u32(..64));

    memory.sweep(fill)?;
    memory.poke(planted_word, planted_value)?;
    for sweep in rest {
        memory.sweep(sweep)?;
    }
    let mut ledger = memory.take_ledger()?;

    let mut round = Round::default();
    let mut words_asked = 0;
    for sweep in plan {
        let words = sweep.words.end - sweep.words.start;
        words_asked += words;
        round.tally.checked += sweep.expect.map_or(0, |_| words);
        round.tally.bytes_moved +=
            8 * words * [sweep.expect, sweep.write].iter().flatten().count() as u64;
    }
    // The ledger lies in the memory under test. Where that is bad, its records are worth more than its counts.
    ledger.samples.retain(|bad| bad.got != bad.expected);
    ledger.wrong = ledger.wrong.clamp(
        ledger.samples.len() as u64,
        round.tally.checked.max(ledger.samples.len() as u64),
    );

    let planted = ledger
        .samples
        .iter()
        .position(|bad| (bad.word, bad.got) == (planted_word, planted_value));
    // Among more errors than were recorded, the planted one is counted but cannot be told.
    let caught = planted.is_some() || ledger.wrong > ledger.samples.len() as u64;
    planted.map(|position| ledger.samples.remove(position));
    if ledger.words_done != words_asked && ledger.samples.is_empty() {
        return Err(unproven(format!(
            "the memory test did {} of {words_asked} words",
            ledger.words_done
        )));
    }
    round.planted(caught);
    round.tally.wrong = ledger.wrong.saturating_sub(caught.into());
    // A record of a word that was never swept has been overwritten. It shows that memory is bad, but not where.
    let is_intact = |bad: &BadWord| plan.iter().any(|sweep| sweep.words.contains(&bad.word));
    if ledger.samples.iter().any(is_intact) {
        ledger.samples.retain(is_intact);
    }
    let describe = |bad: &BadWord| Miscompare {
        site: miscompare::Site::Memory.into(),
        offset: bad.word.wrapping_mul(8),
        expected: bad.expected,
        got: bad.got,
        unit: Some(bad.unit),
        data_of_offset: fill
            .pattern
            .origin(bad.got, fill.words.end)
            .filter(|&word| word != bad.word && is_intact(bad))
            .map(|word| word * 8),
        is_garbled: !is_intact(bad),
        ..Miscompare::default()
    };
    round.samples = ledger
        .samples
        .iter()
        .take(MAX_SAMPLES)
        .map(describe)
        .collect();
    Ok(round)
}

#[cfg(test)]
mod tests {
    use super::*;

    const WORDS: u64 = 128;

    /// Memory in strict order, with a fault that acts after each write.
    struct Model<F> {
        cells: Vec<u64>,
        ledger: Ledger,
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
                if let Some(expected) = sweep
                    .expect
                    .map(|b| data ^ b)
                    .filter(|e| *e != got && self.checks)
                {
                    self.ledger.wrong += 1;
                    self.ledger.samples.push(BadWord {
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
                self.ledger.words_done += 1;
            }
            Ok(())
        }

        fn poke(&mut self, word: u64, value: u64) -> Result<(), Ending> {
            self.cells[word as usize] = value;
            Ok(())
        }

        fn take_ledger(&mut self) -> Result<Ledger, Ending> {
            Ok(std::mem::take(&mut self.ledger))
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
            ledger: Ledger::default(),
            after_write,
            checks,
        };
        run(&mut model, &plan(test, 0..WORDS, 0, seed, seed), seed).unwrap()
    }

    #[test]
    fn sound_memory_shows_only_the_planted_error() {
        for test in Test::all().filter(|test| test.sweeps_memory()) {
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
        for test in Test::all()
            .filter(|test| test.sweeps_memory())
            .cycle()
            .take(600)
        {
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
        let ledger = Ledger {
            samples,
            wrong: 1,
            ..Ledger::default()
        };
        let mut model = Model {
            cells: vec![0; WORDS as usize],
            ledger,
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

    #[test]
    fn one_round_walks_a_bit_over_every_data_line() {
        let sweeps = plan(Test::Walking, 0..1 << 20, 0, 1, 70);
        let fills = || sweeps.iter().filter(|sweep| sweep.expect.is_none());
        assert_eq!(
            fills().fold(0, |lines, sweep| lines | sweep.write.unwrap()),
            !0
        );
        assert_eq!(
            fills()
                .map(|sweep| sweep.words.end - sweep.words.start)
                .sum::<u64>(),
            1 << 20
        );
    }

    #[test]
    fn the_cache_is_emptied_where_the_direction_turns() {
        let sweeps = plan(Test::March, 0..1 << 20, 8192, 1, 0);
        let turn = sweeps.iter().position(|sweep| sweep.descending).unwrap();
        assert_eq!(
            (sweeps[turn - 1].words.clone(), sweeps[turn - 1].write),
            (0..4096, None)
        );
    }
}
