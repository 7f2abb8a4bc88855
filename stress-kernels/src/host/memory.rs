//! The host's memory under test: one region for each thread, so that each lies near its core.

use std::hint::black_box;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use fleet_platform::memory_limits::MemoryLimits;
use fleet_proto::{Coverage, Ending, Stress, ending, text};
use memmap2::{Advice, MmapMut};

use super::code::Code;
use super::cores::{self, Cores};
use crate::Supervisor;
use crate::round::{MAX_SAMPLES, Round, RoundId};
use crate::sweep::{self, BadWord, Memory, Planner, Scope, Sweep, SweepLog, WORD_BYTES};

/// Memory is taken, swept and given up in steps of this size.
const PIECE_BYTES: usize = 2 << 20;
const PIECE_WORDS: usize = PIECE_BYTES / WORD_BYTES as usize;
const PAGE_BYTES: usize = 4096;
/// The rest of the host keeps the available memory divided by this, and never less than the
/// minimum.
const HEADROOM_DIVISOR: u64 = 5;
const MIN_HEADROOM_BYTES: u64 = 64 << 20;
/// This much is taken even past the time allowed, so that the test reaches beyond the caches.
const MIN_WORTHWHILE_BYTES: u64 = 256 << 20;
/// Memory is taken for the budget divided by this. Taking a page costs several sweeps of it, so a
/// round then fits the budget.
const TAKING_TIME_DIVISOR: u32 = 6;
/// How often the memory that is left for other work is read.
const PRESSURE_INTERVAL: Duration = Duration::from_millis(20);
/// A generous guess at one thread's share of the caches.
const CACHE_BYTES: u64 = 16 << 20;

/// Notices when the rest of the host comes to need the memory.
pub(super) struct Pressure {
    limits: MemoryLimits,
    /// With less than this available, the test ends.
    floor_bytes: u64,
    last_read: Mutex<Instant>,
    is_short: AtomicBool,
}

impl Pressure {
    /// Fails once the host has been short of memory. It is cheap enough for every thread to call
    /// after each piece.
    pub fn check(&self) -> Result<(), Ending> {
        if let Ok(mut last_read) = self.last_read.try_lock()
            && last_read.elapsed() >= PRESSURE_INTERVAL
        {
            *last_read = Instant::now();
            if self
                .limits
                .available()
                .is_none_or(|bytes| bytes < self.floor_bytes)
            {
                self.is_short.store(true, Ordering::Relaxed);
            }
        }
        if self.is_short.load(Ordering::Relaxed) {
            return Err(Ending::new(
                ending::Kind::Busy,
                "other work needed the memory, so the test gave it back",
            ));
        }
        Ok(())
    }
}

/// The memory of one thread.
struct Region {
    core: usize,
    map: MmapMut,
    /// The numbers of the words that have been taken, which lie at the start of the map.
    words: Range<u64>,
}

impl Region {
    /// The cells of the words with these numbers.
    fn cells(&mut self, words: Range<u64>) -> &mut [u64] {
        let start = (words.start - self.words.start) as usize;
        let end = (words.end - self.words.start) as usize;
        &mut bytemuck::cast_slice_mut(&mut self.map)[start..end]
    }
}

/// What the threads share while they take their memory.
struct Taking<'a> {
    threads: usize,
    /// So much is taken in all, however long that takes.
    least_bytes: u64,
    /// When to stop, counted from the start of the task.
    until: Duration,
    /// The size of the largest region so far.
    largest_bytes: AtomicU64,
    pressure: &'a Pressure,
    supervisor: &'a dyn Supervisor,
}

impl Taking<'_> {
    /// Touches the pages of a map until it is full or the time is up, and returns the bytes taken.
    fn touch(&self, map: &mut MmapMut) -> Result<u64, Ending> {
        let mut bytes = 0;
        for piece in map.chunks_exact_mut(PIECE_BYTES) {
            let is_enough = bytes * self.threads as u64 >= self.least_bytes
                && self.supervisor.elapsed() >= self.until;
            // A round lasts as long as its largest region, so a thread that is behind catches up.
            if is_enough && bytes >= self.largest_bytes.load(Ordering::Relaxed) {
                break;
            }
            bytes += PIECE_BYTES as u64;
            self.largest_bytes.fetch_max(bytes, Ordering::Relaxed);
            self.pressure.check()?;
            for first_byte in piece.iter_mut().step_by(PAGE_BYTES) {
                *first_byte = 1;
            }
            self.supervisor.alive();
        }
        Ok(bytes)
    }
}

/// The memory that a worker has taken from the host.
pub(super) struct HostMemory<'a> {
    /// Watches what is left for other work.
    pub pressure: Pressure,
    coverage: Coverage,
    regions: Vec<Region>,
    code: Code,
    supervisor: &'a dyn Supervisor,
}

fn too_little_memory(free_bytes: u64) -> Ending {
    let detail = format!(
        "only {} of host memory is available",
        text::bytes(free_bytes)
    );
    Ending::new(ending::Kind::Setup, detail)
        .with_remedy("Give the agent at least 256 MiB, or test GPUs alone with --devices gpu.")
}

impl<'a> HostMemory<'a> {
    /// Takes up to four fifths of what is available, as far as the budget allows.
    pub fn take(
        stress: &Stress,
        cores: &Cores,
        code: Code,
        supervisor: &'a dyn Supervisor,
    ) -> Result<Self, Ending> {
        let limits = MemoryLimits::of_this_process();
        let Some((free_bytes, total_bytes)) = limits.available().zip(limits.total()) else {
            let failure = Ending::new(ending::Kind::Setup, "/proc/meminfo cannot be read");
            return Err(failure.with_remedy("Mount /proc for the agent."));
        };
        let headroom_bytes = (free_bytes / HEADROOM_DIVISOR).max(MIN_HEADROOM_BYTES);
        let pressure = Pressure {
            limits,
            floor_bytes: headroom_bytes / 2,
            last_read: Mutex::new(Instant::now()),
            is_short: AtomicBool::new(false),
        };

        let mut most_bytes = free_bytes.saturating_sub(headroom_bytes);
        let mut least_bytes = MIN_WORTHWHILE_BYTES;
        if stress.memory_bytes > 0 {
            most_bytes = most_bytes.min(stress.memory_bytes);
            least_bytes = stress.memory_bytes;
        }
        let pieces = most_bytes as usize / PIECE_BYTES;
        let threads = cores.at_once.min(pieces);
        if threads == 0 {
            return Err(too_little_memory(free_bytes));
        }
        let time_allowed = Duration::from_millis(stress.budget_ms) / TAKING_TIME_DIVISOR;
        let taking = Taking {
            threads,
            least_bytes,
            until: supervisor.elapsed() + time_allowed,
            largest_bytes: AtomicU64::new(0),
            pressure: &pressure,
            supervisor,
        };
        // The threads are spread evenly over the cores, and so over the sockets.
        let jobs = (0..threads).map(|thread| (cores.ids[thread * cores.ids.len() / threads], ()));
        let taken = cores::together(jobs, |core, ()| -> Result<_, Ending> {
            let mut map = reserve(pieces / threads).ok_or_else(|| too_little_memory(free_bytes))?;
            let bytes = taking.touch(&mut map)?;
            Ok((core, map, bytes))
        })?;

        let mut regions = Vec::new();
        let mut tested_bytes = 0;
        for outcome in taken {
            let (core, map, bytes) = outcome?;
            let first_word = tested_bytes / WORD_BYTES;
            tested_bytes += bytes;
            let words = first_word..tested_bytes / WORD_BYTES;
            regions.push(Region { core, map, words });
        }
        let coverage = Coverage {
            tested_bytes,
            free_bytes,
            total_bytes,
            headroom_bytes,
            ..Coverage::default()
        };
        Ok(Self {
            pressure,
            coverage,
            regions,
            code,
            supervisor,
        })
    }

    /// How much of the host's memory has been taken.
    pub fn coverage(&self) -> Coverage {
        self.coverage.clone()
    }

    /// Runs one round. Every thread runs all of it on its own region, with its own planted error.
    pub fn round(&mut self, planner: Planner, id: RoundId) -> Result<Vec<Round>, Ending> {
        let jobs = self.regions.iter_mut().map(|region| (region.core, region));
        let rounds = cores::together(jobs, |_, region| {
            let plan = planner(&Scope {
                words: region.words.clone(),
                cache_bytes: CACHE_BYTES,
                round: id,
            });
            let mut sweeper = Sweeper {
                region,
                code: self.code,
                pressure: &self.pressure,
                supervisor: self.supervisor,
                log: SweepLog::default(),
            };
            sweep::run(&mut sweeper, &plan, id.seed)
        })?;
        rounds.into_iter().collect()
    }
}

/// Reserves address space for up to this many pieces, and touches none of it.
///
/// Strict overcommit or `ulimit -v` may allow less than is free, so a refusal halves the request.
fn reserve(mut pieces: usize) -> Option<MmapMut> {
    while pieces > 0 {
        if let Ok(map) = MmapMut::map_anon(pieces * PIECE_BYTES) {
            // Huge pages only make the test faster, so a refusal does not matter.
            map.advise(Advice::HugePage).ok();
            return Some(map);
        }
        pieces /= 2;
    }
    None
}

/// Carries out sweeps on one thread's region.
struct Sweeper<'a> {
    region: &'a mut Region,
    code: Code,
    pressure: &'a Pressure,
    supervisor: &'a dyn Supervisor,
    log: SweepLog,
}

impl Memory for Sweeper<'_> {
    fn sweep(&mut self, sweep: &Sweep) -> Result<(), Ending> {
        let unit = self.region.core as u32;
        let cells = self.region.cells(sweep.words.clone());
        let first_words = sweep.words.clone().step_by(PIECE_WORDS);
        let mut pieces: Vec<_> = first_words.zip(cells.chunks_mut(PIECE_WORDS)).collect();
        if sweep.descending {
            pieces.reverse();
        }
        let log = &mut self.log;
        for (first_word, piece) in pieces {
            let mut record = |word, expected, got| {
                log.wrong += 1;
                if log.samples.len() < MAX_SAMPLES {
                    log.samples.push(BadWord {
                        word,
                        expected,
                        got,
                        unit,
                    });
                }
            };
            // The compiler must not assume that memory still holds what it wrote.
            let words_done = self
                .code
                .sweep(sweep, first_word, black_box(piece), &mut record);
            log.words_done += words_done;
            self.pressure.check()?;
            self.supervisor.alive();
        }
        Ok(())
    }

    fn poke(&mut self, word: u64, value: u64) -> Result<(), Ending> {
        self.region.cells(word..word + 1).fill(value);
        Ok(())
    }

    fn take_log(&mut self) -> Result<SweepLog, Ending> {
        Ok(std::mem::take(&mut self.log))
    }
}
