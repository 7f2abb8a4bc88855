//! Carries out memory sweeps on a card, with the kernels of `cuda/memory.cu`.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use fleet_proto::Ending;

use super::arena::{Arena, LARGEST_CHUNK};
use super::card::{Card, Grid, Kernel};
use super::{LONGEST_LAUNCH, too_little_memory};
use crate::catalogue::{march, random};
use crate::pattern::{Pattern, derive};
use crate::round::{Round, RoundId, beside, wrong_everywhere};
use crate::sweep::{
    self, ALIGNMENT_WORDS, BadWord, Memory, ONES, Planner, Scope, Sweep, SweepLog, WORD_BYTES,
    ZEROS,
};

const PTX: &str = include_str!("../../ptx/memory.ptx");
// These four must agree with `cuda/memory.cu`.
const THREADS: u32 = 256;
const VECTORS_PER_THREAD: u64 = 16;
const VECTOR_WORDS: u64 = 2;
const RECORDS: usize = 32;

const BLOCK_WORDS: u64 = THREADS as u64 * VECTORS_PER_THREAD * VECTOR_WORDS;
/// A GPU keeps an order only between launches, so a sweep has at least this many.
const FEWEST_SPANS: u64 = 16;
/// No span crosses a chunk, so spans as long as one would have the same boundaries in every round.
const MOST_SPAN_WORDS: u64 = LARGEST_CHUNK / WORD_BYTES / 2;
/// A sweep beside other work covers this much: far more than any cache, and over in milliseconds.
const MOST_WORDS_ALONGSIDE: u64 = (2 << 30) / WORD_BYTES;
/// How often sweeps beside other work ask whether they may go on.
const PAUSE: Duration = Duration::from_millis(1);
const SELF_CHECK_BYTES: u64 = 4096;

/// `Record` in `cuda/memory.cu`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct DeviceRecord {
    word: u64,
    expected: u64,
    got: u64,
    sm: u64,
}

/// `Log` in `cuda/memory.cu`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct DeviceLog {
    vectors_done: u64,
    wrong_words: u64,
    records_claimed: u64,
    padding: u64,
    records: [DeviceRecord; RECORDS],
}

/// Waits between the writing of data and its check.
type Hold<'a> = &'a mut dyn FnMut() -> Result<(), Ending>;

/// A stream on a card, with the memory that it is testing.
pub(crate) struct CardMemory<'a> {
    /// The stream that the sweeps run on.
    pub card: Card<'a>,
    /// The memory under test.
    pub arena: Arena,
    write_kernel: Kernel,
    check_kernel: Kernel,
    check_and_write_kernel: Kernel,
    log_address: u64,
    l2_bytes: u64,
    /// The most words that one launch can sweep in the time that a display's watchdog allows.
    longest_span_words: u64,
    /// The words of one launch in the present round.
    span_words: u64,
}

impl<'a> CardMemory<'a> {
    /// Loads the kernels. The arena starts empty.
    pub fn new(mut card: Card<'a>) -> Result<Self, Ending> {
        let names = [c"memory_write", c"memory_check", c"memory_check_write"];
        let [write_kernel, check_kernel, check_and_write_kernel] = card.load(PTX, names)?;
        let log_address = card
            .allocate(size_of::<DeviceLog>() as u64)?
            .ok_or_else(too_little_memory)?;
        card.write(log_address, &[DeviceLog::zeroed()])?;
        Ok(Self {
            l2_bytes: card.l2_bytes()?,
            card,
            arena: Arena::default(),
            write_kernel,
            check_kernel,
            check_and_write_kernel,
            log_address,
            longest_span_words: BLOCK_WORDS,
            span_words: BLOCK_WORDS,
        })
    }

    /// Another stream on the same card, with a log of its own, for sweeps beside this one's work.
    pub fn second_stream(&self) -> Result<Self, Ending> {
        Self::new(self.card.second_stream()?)
    }

    /// Runs `work` on one chunk, while `sweeper` tests other memory on its own stream whenever
    /// `may_sweep` allows.
    pub fn alongside(
        &mut self,
        sweeper: &mut Self,
        seed: u64,
        may_sweep: impl Fn() -> bool + Sync,
        work: impl FnOnce(&mut Self) -> Result<Round, Ending>,
    ) -> Result<Round, Ending> {
        let (own_chunk, other_words) = self.arena.split(MOST_WORDS_ALONGSIDE, seed)?;
        sweeper.arena = std::mem::replace(&mut self.arena, own_chunk);
        sweeper.longest_span_words = self.longest_span_words;
        let is_done = AtomicBool::new(other_words.is_empty());
        let outcome = beside(
            || sweeper.sweep_until(&is_done, &may_sweep, other_words, seed),
            || {
                let worked = work(self);
                is_done.store(true, Ordering::Relaxed);
                worked
            },
        );
        self.arena = std::mem::take(&mut sweeper.arena);
        let (swept, worked) = outcome?;
        merge_concurrent(worked, swept)
    }

    /// Runs rounds of the `random` test on this thread, until `is_done` is set.
    fn sweep_until(
        &mut self,
        is_done: &AtomicBool,
        may_sweep: impl Fn() -> bool,
        words: Range<u64>,
        seed: u64,
    ) -> Result<Round, Ending> {
        self.card.make_current()?;
        let mut found = Round::default();
        let mut number = 0;
        while !is_done.load(Ordering::Relaxed) {
            if may_sweep() {
                let id = RoundId {
                    seed: derive(seed, number),
                    number,
                };
                found.follow_with(self.round(random::plan, words.clone(), id))?;
            } else {
                std::thread::sleep(PAUSE);
            }
            number += 1;
        }
        Ok(found)
    }

    /// Has the host read back what each writing kernel wrote, and then runs one tiny march.
    pub fn self_check(&mut self, seed: u64) -> Result<Round, Ending> {
        let span = self.arena.borrow(SELF_CHECK_BYTES, seed)?;
        let pattern = Pattern::hashed(seed);
        let plain = Sweep::over(span.range(), pattern);
        for (sweep, background) in [(plain.clone(), ZEROS), (plain.checking(ZEROS), ONES)] {
            self.sweep(&sweep.writing(background))?;
            let written: Vec<u64> = self.card.read(span.address, span.words as usize)?;
            let mut words = span.range().zip(written);
            if words.all(|(word, value)| value != pattern.word(word) ^ background) {
                return Err(wrong_everywhere(
                    "the memory kernel wrote the wrong data to every word",
                ));
            }
        }
        self.take_log()?;
        self.march(span.range(), seed)
    }

    /// Makes each launch cover a whole chunk, for sweeps whose order does not matter.
    pub fn sweep_whole_chunks(&mut self) {
        self.span_words = LARGEST_CHUNK / WORD_BYTES;
    }

    /// Doubles the span of a launch until it is long enough.
    pub fn calibrate(&mut self) -> Result<(), Ending> {
        let most_words = MOST_SPAN_WORDS.min(self.arena.words() / FEWEST_SPANS);
        while 2 * self.longest_span_words <= most_words {
            self.span_words = self.longest_span_words;
            let began = Instant::now();
            self.sweep(&Sweep::over(0..self.span_words, Pattern::hashed(0)).writing(ZEROS))?;
            self.take_log()?;
            // A sweep that also checks takes twice as long, and the span is about to double.
            if 4 * began.elapsed() > LONGEST_LAUNCH {
                break;
            }
            self.longest_span_words *= 2;
        }
        Ok(())
    }

    /// Runs one round of a memory test over these words.
    pub fn round(
        &mut self,
        planner: Planner,
        words: Range<u64>,
        id: RoundId,
    ) -> Result<Round, Ending> {
        self.round_with_holds(planner, words, id, None)
    }

    /// Runs one march, to see whether these words are sound.
    pub fn march(&mut self, words: Range<u64>, seed: u64) -> Result<Round, Ending> {
        self.round(march::plan, words, RoundId::first(seed))
    }

    /// The same as [`Self::round`], but calls `hold` before each sweep that checks.
    pub fn round_with_holds(
        &mut self,
        planner: Planner,
        words: Range<u64>,
        id: RoundId,
        hold: Option<Hold<'_>>,
    ) -> Result<Round, Ending> {
        // Each round has other boundaries, so that two cells do not always share a launch.
        let longest = self.longest_span_words / ALIGNMENT_WORDS;
        let mut random = fastrand::Rng::with_seed(id.seed);
        self.span_words = random.u64(longest / 2..=longest) * ALIGNMENT_WORDS;

        self.card.mark_time()?;
        let plan = planner(&Scope {
            words,
            cache_bytes: self.l2_bytes,
            round: id,
        });
        let mut round = match hold {
            Some(hold) => sweep::run(&mut WithHolds { memory: self, hold }, &plan, id.seed)?,
            None => sweep::run(self, &plan, id.seed)?,
        };
        self.card.mark_time()?;
        round.tally.busy_ns = self.card.take_time()?.as_nanos() as u64;
        Ok(round)
    }

    /// After errors in a compute test, marches over the words that it used. If those are bad, their
    /// errors take the place of the test's.
    pub fn blame_memory_first(
        &mut self,
        mut round: Round,
        words: Range<u64>,
        seed: u64,
    ) -> Result<Round, Ending> {
        if round.tally.wrong > 0 {
            let in_memory = self.march(words, seed)?;
            if in_memory.tally.wrong > 0 {
                round.tally.wrong = in_memory.tally.wrong;
                round.samples = in_memory.samples;
            }
        }
        Ok(round)
    }
}

/// Joins what two streams found at the same time. The card was busy for as long as the slower took.
fn merge_concurrent(
    worked: Result<Round, Ending>,
    swept: Result<Round, Ending>,
) -> Result<Round, Ending> {
    let busy_ns_of =
        |part: &Result<Round, Ending>| part.as_ref().map_or(0, |round| round.tally.busy_ns);
    let busy_ns = busy_ns_of(&worked).max(busy_ns_of(&swept));
    // The part that came through goes first, so that its errors outweigh a failure of the other.
    let mut round;
    match worked {
        Ok(worked) => {
            round = worked;
            round.follow_with(swept)?;
        }
        Err(failure) => {
            round = swept?;
            round.follow_with(Err(failure))?;
        }
    }
    round.tally.busy_ns = busy_ns;
    Ok(round)
}

/// A card's memory, which is left alone for a while before each check.
struct WithHolds<'m, 'c, 'h> {
    memory: &'m mut CardMemory<'c>,
    hold: Hold<'h>,
}

impl Memory for WithHolds<'_, '_, '_> {
    fn sweep(&mut self, sweep: &Sweep) -> Result<(), Ending> {
        if sweep.expect.is_some() {
            // The wait counts from when the last word was written.
            self.memory.card.finish()?;
            (self.hold)()?;
        }
        self.memory.sweep(sweep)
    }

    fn poke(&mut self, word: u64, value: u64) -> Result<(), Ending> {
        self.memory.poke(word, value)
    }

    fn take_log(&mut self) -> Result<SweepLog, Ending> {
        self.memory.take_log()
    }
}

impl Memory for CardMemory<'_> {
    fn sweep(&mut self, sweep: &Sweep) -> Result<(), Ending> {
        let kernel = match (sweep.expect, sweep.write) {
            (None, _) => self.write_kernel,
            (Some(_), None) => self.check_kernel,
            (Some(_), Some(_)) => self.check_and_write_kernel,
        };
        let mut spans = self.arena.spans(&sweep.words, self.span_words);
        if sweep.descending {
            spans.reverse();
        }
        for span in spans {
            let parameters = [
                span.address,
                span.words / VECTOR_WORDS,
                sweep.descending.into(),
                span.first_word,
                sweep.pattern.seed,
                sweep.pattern.spread,
                sweep.expect.unwrap_or(ZEROS),
                sweep.write.unwrap_or(ZEROS),
                self.log_address,
            ];
            let grid = Grid::line(span.words.div_ceil(BLOCK_WORDS) as usize);
            self.card.launch(kernel, grid, THREADS, &parameters)?;
        }
        Ok(())
    }

    fn poke(&mut self, word: u64, value: u64) -> Result<(), Ending> {
        for span in self.arena.spans(&(word..word + 1), 1) {
            self.card.write(span.address, &[value])?;
        }
        Ok(())
    }

    fn take_log(&mut self) -> Result<SweepLog, Ending> {
        let mut log = DeviceLog::zeroed();
        self.card
            .read_into(self.log_address, std::slice::from_mut(&mut log))?;
        self.card.write(self.log_address, &[DeviceLog::zeroed()])?;
        let records = log.records.iter().take(log.records_claimed as usize);
        let samples = records.map(|record| BadWord {
            word: record.word,
            expected: record.expected,
            got: record.got,
            unit: record.sm as u32,
        });
        Ok(SweepLog {
            words_done: log.vectors_done.wrapping_mul(VECTOR_WORDS),
            wrong: log.wrong_words,
            samples: samples.collect(),
        })
    }
}
