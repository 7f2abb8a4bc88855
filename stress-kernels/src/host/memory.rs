//! The host's memory under test: one region for each thread, so that each lies near its core.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use fleet_proto::{Coverage, Ending, Stress, Test, ending, text};
use memmap2::{Advice, MmapMut};

use super::code::Code;
use super::cores::{self, Cores};
use super::limits::MemoryLimits;
use crate::Supervisor;
use crate::march::{self, BadWord, Ledger, Memory, Sweep};
use crate::round::{MAX_SAMPLES, Round};

/// Memory is taken, swept and given up in steps of this size.
const PIECE_BYTES: usize = 2 << 20;
const SMALLEST_HEADROOM: u64 = 64 << 20;
/// Taken even past the time allowed, so that the test is not one of the caches.
const SMALLEST_WORTHWHILE: u64 = 256 << 20;
/// Taking a page costs several sweeps of it, so a round fits the budget if taking fits this share of it.
const BUDGET_SHARE_FOR_TAKING: u32 = 6;
const PRESSURE_INTERVAL: Duration = Duration::from_millis(20);
/// A thread's share of the caches, generously.
const CACHE_BYTES: u64 = 16 << 20;

/// Notices when the rest of the host comes to need the memory.
pub struct Pressure {
    limits: MemoryLimits,
    floor: u64,
    checked: Mutex<Instant>,
    felt: AtomicBool,
}

impl Pressure {
    pub fn check(&self) -> Result<(), Ending> {
        if let Ok(mut checked) = self.checked.try_lock()
            && checked.elapsed() >= PRESSURE_INTERVAL
        {
            *checked = Instant::now();
            self.felt.fetch_or(
                self.limits.available().is_none_or(|left| left < self.floor),
                Ordering::Relaxed,
            );
        }
        if self.felt.load(Ordering::Relaxed) {
            return Err(Ending::new(
                ending::Kind::Busy,
                "other work needed the memory, so the test gave it back",
            ));
        }
        Ok(())
    }
}

struct Region {
    core: usize,
    map: MmapMut,
    words: Range<u64>,
}

impl Region {
    fn cells(&mut self) -> &mut [u64] {
        &mut bytemuck::cast_slice_mut(&mut self.map)[..(self.words.end - self.words.start) as usize]
    }
}

pub struct HostMemory<'a> {
    pub coverage: Coverage,
    pub pressure: Pressure,
    regions: Vec<Region>,
    code: Code,
    supervisor: &'a dyn Supervisor,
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
        let (free_bytes, total_bytes) =
            limits.available().zip(limits.total()).ok_or_else(|| {
                Ending::new(ending::Kind::Setup, "/proc/meminfo cannot be read")
                    .with_remedy("Mount /proc for the agent.")
            })?;
        let headroom_bytes = (free_bytes / 5).max(SMALLEST_HEADROOM);
        let pressure = Pressure {
            limits,
            floor: headroom_bytes / 2,
            checked: Mutex::new(Instant::now()),
            felt: false.into(),
        };

        let allowed = free_bytes.saturating_sub(headroom_bytes);
        let (most, least) = match stress.memory_bytes {
            0 => (allowed, SMALLEST_WORTHWHILE),
            wanted => (allowed.min(wanted), wanted),
        };
        let threads = cores.at_once.min(most as usize / PIECE_BYTES);
        let too_little = || {
            Ending::new(
                ending::Kind::Setup,
                format!(
                    "only {} of host memory is available",
                    text::bytes(free_bytes)
                ),
            )
            .with_remedy("Give the agent at least 256 MiB, or test GPUs alone with --devices gpu.")
        };
        let share = (most as usize)
            .checked_div(threads)
            .ok_or_else(too_little)?
            / PIECE_BYTES
            * PIECE_BYTES;
        let until = supervisor.elapsed()
            + Duration::from_millis(stress.budget_ms) / BUDGET_SHARE_FOR_TAKING;
        let spread = (0..threads).map(|thread| (cores.ids[thread * cores.ids.len() / threads], ()));
        // A round lasts as long as its largest region, so a thread that is behind at the end catches up.
        let largest = AtomicU64::new(0);
        let taken = cores::together(spread, |core, ()| {
            let mut map = reserve(share).ok_or_else(too_little)?;
            let mut bytes = 0;
            for piece in map.chunks_exact_mut(PIECE_BYTES) {
                let is_enough = bytes * threads as u64 >= least && supervisor.elapsed() >= until;
                if is_enough && bytes >= largest.load(Ordering::Relaxed) {
                    break;
                }
                largest.fetch_max(bytes + PIECE_BYTES as u64, Ordering::Relaxed);
                pressure.check()?;
                piece.iter_mut().step_by(4096).for_each(|byte| *byte = 1);
                bytes += PIECE_BYTES as u64;
                supervisor.alive();
            }
            Ok(Region {
                core,
                map,
                words: 0..bytes / 8,
            })
        })?;

        let mut regions = taken.into_iter().collect::<Result<Vec<_>, Ending>>()?;
        let mut words = 0;
        for region in &mut regions {
            region.words = words..words + region.words.end;
            words = region.words.end;
        }
        let units = cores.ids.len() as u32;
        let code_path = code.name().into();
        let coverage = Coverage {
            tested_bytes: 8 * words,
            free_bytes,
            total_bytes,
            headroom_bytes,
            units,
            code_path,
            empty_launch_ns: None,
        };
        Ok(Self {
            coverage,
            pressure,
            regions,
            code,
            supervisor,
        })
    }

    /// Every thread runs the whole test on its own region, with its own planted error.
    pub fn round(&mut self, test: Test, seed: u64, number: u64) -> Result<Vec<Round>, Ending> {
        let code = self.code;
        let pressure = &self.pressure;
        let supervisor = self.supervisor;
        let rounds = cores::together(
            self.regions.iter_mut().map(|region| (region.core, region)),
            |_, region| {
                let plan = march::plan(test, region.words.clone(), CACHE_BYTES, seed, number);
                march::run(
                    &mut Sweeper {
                        region,
                        code,
                        pressure,
                        supervisor,
                        ledger: Ledger::default(),
                    },
                    &plan,
                    seed,
                )
            },
        )?;
        rounds.into_iter().collect()
    }
}

/// Address space only. Strict overcommit or `ulimit -v` may allow less than is free.
fn reserve(bytes: usize) -> Option<MmapMut> {
    let sizes = std::iter::successors(Some(bytes), |bytes| Some(bytes / 2))
        .take_while(|&bytes| bytes >= PIECE_BYTES);
    let map = sizes
        .map(|bytes| bytes / PIECE_BYTES * PIECE_BYTES)
        .find_map(|bytes| MmapMut::map_anon(bytes).ok())?;
    // Huge pages only make it faster.
    map.advise(Advice::HugePage).ok();
    Some(map)
}

struct Sweeper<'a> {
    region: &'a mut Region,
    code: Code,
    pressure: &'a Pressure,
    supervisor: &'a dyn Supervisor,
    ledger: Ledger,
}

impl Memory for Sweeper<'_> {
    fn sweep(&mut self, sweep: &Sweep) -> Result<(), Ending> {
        let unit = self.region.core as u32;
        let origin = self.region.words.start;
        let ledger = &mut self.ledger;
        let cells = &mut self.region.cells()
            [(sweep.words.start - origin) as usize..(sweep.words.end - origin) as usize];
        let mut pieces: Vec<_> = (sweep.words.start..)
            .step_by(PIECE_BYTES / 8)
            .zip(cells.chunks_mut(PIECE_BYTES / 8))
            .collect();
        if sweep.descending {
            pieces.reverse();
        }
        for (first_word, piece) in pieces {
            // The compiler must not assume that memory still holds what it wrote.
            ledger.words_done += self.code.sweep(
                sweep,
                first_word,
                std::hint::black_box(piece),
                &mut |word, expected, got| {
                    ledger.wrong += 1;
                    if ledger.samples.len() < MAX_SAMPLES {
                        ledger.samples.push(BadWord {
                            word,
                            expected,
                            got,
                            unit,
                        });
                    }
                },
            );
            self.pressure.check()?;
            self.supervisor.alive();
        }
        Ok(())
    }

    fn poke(&mut self, word: u64, value: u64) -> Result<(), Ending> {
        let index = (word - self.region.words.start) as usize;
        self.region.cells()[index] = value;
        Ok(())
    }

    fn take_ledger(&mut self) -> Result<Ledger, Ending> {
        Ok(std::mem::take(&mut self.ledger))
    }
}
