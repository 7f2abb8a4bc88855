//! Carries out memory sweeps with the kernels of `memory.cu`.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use fleet_proto::{Ending, Test};

use super::arena::{ALIGNMENT_WORDS, Arena, LARGEST_CHUNK};
use super::card::{Card, Kernel};
use super::{LONGEST_LAUNCH, too_little_memory};
use crate::march::{self, BadWord, Ledger, Memory, Sweep};
use crate::pattern::{Pattern, derive};
use crate::round::{Round, beside, wrong_everywhere};

const PTX: &str = include_str!("../../ptx/memory.ptx");
const THREADS: u32 = 256;
const BLOCK_WORDS: u64 = THREADS as u64 * 16 * 2;
const RECORDS: usize = 32;
/// Only launches keep an order on a GPU, so a sweep has at least this many.
const FEWEST_SPANS: u64 = 16;
/// No span crosses a chunk, so spans as long as one would have the same boundaries in every round.
const MOST_SPAN_WORDS: u64 = LARGEST_CHUNK / 8 / 2;
/// Of a sweep beside other work: far more than any cache, and over in milliseconds.
const MOST_WORDS_ALONGSIDE: u64 = (2 << 30) / 8;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct DeviceLedger {
    vectors_done: u64,
    wrong_words: u64,
    records_claimed: u64,
    padding: u64,
    /// Word, expected, got and SM.
    records: [[u64; 4]; RECORDS],
}

/// A card with the memory that it is testing.
pub struct CardMemory<'a> {
    pub card: Card<'a>,
    pub arena: Arena,
    /// Write, check, and both.
    kernels: [Kernel; 3],
    ledger: u64,
    l2_bytes: u64,
    longest_span_words: u64,
    span_words: u64,
}

impl<'a> CardMemory<'a> {
    pub fn new(mut card: Card<'a>) -> Result<Self, Ending> {
        let kernels = card.load(
            PTX,
            [c"memory_write", c"memory_check", c"memory_check_write"],
        )?;
        let ledger = card
            .allocate(size_of::<DeviceLedger>() as u64)?
            .ok_or_else(too_little_memory)?;
        card.write(ledger, &[DeviceLedger::zeroed()])?;
        let arena = Arena::default();
        let l2_bytes = card.l2_bytes()?;
        Ok(Self {
            card,
            arena,
            kernels,
            ledger,
            l2_bytes,
            longest_span_words: BLOCK_WORDS,
            span_words: BLOCK_WORDS,
        })
    }

    /// For sweeps that run beside this one's work. It has a stream and a ledger of its own.
    pub fn second_stream(&self) -> Result<Self, Ending> {
        Self::new(self.card.second_stream()?)
    }

    /// Runs `work` on one chunk, while `sweeper` tests other memory on its own stream whenever `may_sweep` allows.
    pub fn alongside(
        &mut self,
        sweeper: &mut Self,
        seed: u64,
        may_sweep: impl Fn() -> bool + Sync,
        work: impl FnOnce(&mut Self) -> Result<Round, Ending>,
    ) -> Result<Round, Ending> {
        let (own, words) = self.arena.split(MOST_WORDS_ALONGSIDE, seed)?;
        sweeper.arena = std::mem::replace(&mut self.arena, own);
        sweeper.longest_span_words = self.longest_span_words;
        let is_done = AtomicBool::new(words.is_empty());
        let sweep = || {
            sweeper.card.make_current()?;
            let mut found = Round::default();
            for number in (0..).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                if may_sweep() {
                    found.follow_with(sweeper.round(
                        Test::Random,
                        words.clone(),
                        derive(seed, number),
                        number,
                    ))?;
                } else {
                    std::thread::sleep(Duration::from_millis(1));
                }
            }
            Ok(found)
        };
        let outcome = beside(sweep, || {
            let worked = work(self);
            is_done.store(true, Ordering::Relaxed);
            worked
        });
        self.arena = std::mem::take(&mut sweeper.arena);

        let (swept, worked): (Result<Round, Ending>, _) = outcome?;
        let busy_ns = [&worked, &swept]
            .into_iter()
            .flatten()
            .map(|round| round.tally.busy_ns)
            .max()
            .unwrap_or(0);
        let (first, second) = if worked.is_ok() {
            (worked, swept)
        } else {
            (swept, worked)
        };
        let mut round = first?;
        round.follow_with(second)?;
        round.tally.busy_ns = busy_ns;
        Ok(round)
    }

    /// Has the host read back what the writing kernels wrote, then runs one tiny round.
    pub fn self_check(&mut self, seed: u64) -> Result<Round, Ending> {
        let span = self.arena.borrow(4096, seed)?;
        let pattern = Pattern::hashed(seed);
        for (expect, background) in [(None, 0), (Some(0), !0)] {
            self.sweep(&Sweep {
                words: span.range(),
                descending: false,
                pattern,
                expect,
                write: Some(background),
            })?;
            let written: Vec<u64> = self.card.read(span.address, span.words as usize)?;
            if span
                .range()
                .zip(written)
                .all(|(word, value)| value != pattern.word(word) ^ background)
            {
                return Err(wrong_everywhere(
                    "the memory kernel wrote the wrong data to every word",
                ));
            }
        }
        self.take_ledger()?;
        self.round(Test::March, span.range(), seed, 0)
    }

    /// For memory that is swept whole: one launch for each chunk.
    pub fn sweep_whole_chunks(&mut self) {
        self.span_words = LARGEST_CHUNK / 8;
    }

    /// Doubles the span until a launch is long enough. Writing takes half as long as a march element.
    pub fn calibrate(&mut self) -> Result<(), Ending> {
        while 2 * self.longest_span_words <= MOST_SPAN_WORDS.min(self.arena.words() / FEWEST_SPANS)
        {
            self.span_words = self.longest_span_words;
            let began = Instant::now();
            let pattern = Pattern::hashed(0);
            self.sweep(&Sweep {
                words: 0..self.span_words,
                descending: false,
                pattern,
                expect: None,
                write: Some(0),
            })?;
            self.take_ledger()?;
            if 4 * began.elapsed() > LONGEST_LAUNCH {
                break;
            }
            self.longest_span_words *= 2;
        }
        Ok(())
    }

    pub fn round(
        &mut self,
        test: Test,
        words: Range<u64>,
        seed: u64,
        number: u64,
    ) -> Result<Round, Ending> {
        self.round_with_holds(test, words, seed, number, None)
    }

    /// `hold` comes before each sweep that checks.
    pub fn round_with_holds(
        &mut self,
        test: Test,
        words: Range<u64>,
        seed: u64,
        number: u64,
        hold: Hold<'_>,
    ) -> Result<Round, Ending> {
        // Other boundaries each round, so that two cells do not always share a launch.
        let longest = self.longest_span_words / ALIGNMENT_WORDS;
        self.span_words =
            fastrand::Rng::with_seed(seed).u64(longest / 2..=longest) * ALIGNMENT_WORDS;
        self.card.mark_time()?;
        let plan = march::plan(test, words, self.l2_bytes, seed, number);
        let mut round = march::run(&mut Sweeper(self, hold), &plan, seed)?;
        self.card.mark_time()?;
        round.tally.busy_ns = self.card.take_time()?.as_nanos() as u64;
        Ok(round)
    }

    /// A compute test reads and writes memory too. If that memory is bad, its errors are the ones to report.
    pub fn blame_memory_first(
        &mut self,
        mut round: Round,
        slice: Range<u64>,
        seed: u64,
    ) -> Result<Round, Ending> {
        if round.tally.wrong > 0 {
            let memory = self.round(Test::March, slice, seed, 0)?;
            if memory.tally.wrong > 0 {
                round.tally.wrong = memory.tally.wrong;
                round.samples = memory.samples;
            }
        }
        Ok(round)
    }
}

type Hold<'a> = Option<&'a mut dyn FnMut() -> Result<(), Ending>>;

struct Sweeper<'a, 'c, 'h>(&'a mut CardMemory<'c>, Hold<'h>);

impl Memory for Sweeper<'_, '_, '_> {
    fn sweep(&mut self, sweep: &Sweep) -> Result<(), Ending> {
        let Self(memory, hold) = self;
        if let (Some(hold), Some(_)) = (hold, sweep.expect) {
            // The wait counts from when the last word was written.
            memory.card.finish()?;
            hold()?;
        }
        memory.sweep(sweep)
    }

    fn poke(&mut self, word: u64, value: u64) -> Result<(), Ending> {
        self.0.poke(word, value)
    }

    fn take_ledger(&mut self) -> Result<Ledger, Ending> {
        self.0.take_ledger()
    }
}

impl Memory for CardMemory<'_> {
    fn poke(&mut self, word: u64, value: u64) -> Result<(), Ending> {
        let spans = self.arena.spans(&(word..word + 1), 1);
        spans
            .iter()
            .try_for_each(|span| self.card.write(span.address, &[value]))
    }

    fn sweep(&mut self, sweep: &Sweep) -> Result<(), Ending> {
        let [write, check, both] = self.kernels;
        let kernel = match (sweep.expect, sweep.write) {
            (None, _) => write,
            (_, None) => check,
            _ => both,
        };
        let mut spans = self.arena.spans(&sweep.words, self.span_words);
        if sweep.descending {
            spans.reverse();
        }
        for span in spans {
            let parameters = [
                span.address,
                span.words / 2,
                sweep.descending.into(),
                span.first_word,
                sweep.pattern.seed,
                sweep.pattern.spread,
                sweep.expect.unwrap_or(0),
                sweep.write.unwrap_or(0),
                self.ledger,
            ];
            self.card.launch(
                kernel,
                [span.words.div_ceil(BLOCK_WORDS) as usize, 1],
                THREADS,
                &parameters,
            )?;
        }
        Ok(())
    }

    fn take_ledger(&mut self) -> Result<Ledger, Ending> {
        let ledger = self.card.read::<DeviceLedger>(self.ledger, 1)?[0];
        self.card.write(self.ledger, &[DeviceLedger::zeroed()])?;
        let records = ledger
            .records
            .into_iter()
            .take(ledger.records_claimed as usize);
        Ok(Ledger {
            words_done: ledger.vectors_done.wrapping_mul(2),
            wrong: ledger.wrong_words,
            samples: records
                .map(|[word, expected, got, sm]| BadWord {
                    word,
                    expected,
                    got,
                    unit: sm as u32,
                })
                .collect(),
        })
    }
}
