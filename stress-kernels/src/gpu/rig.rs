//! One card, set up for a task: its memory taken, its kernels proven, and each test ready to run.

use std::collections::BTreeMap;
use std::time::Duration;

use fleet_proto::miscompare::Site;
use fleet_proto::observation::Fact;
use fleet_proto::worker_answer::Stage;
use fleet_proto::{Coverage, Ending, Gpu, Miscompares, Stress, Test, TestPlan};

use super::arena::LARGEST_CHUNK;
use super::card::{Card, Grid, MemoryInfo};
use super::compute::Compute;
use super::memory::CardMemory;
use super::vote_kernel::Module;
use crate::Supervisor;
use crate::catalogue::{self, OnGpu, copy};
use crate::digest::LANES;
use crate::round::{Rig, Round, RoundId, tool_failure, unknown_test};

/// This much memory holds the smallest launch of every kernel.
const FIRST_CHUNK_BYTES: u64 = 128 << 10;
/// A desktop is left this much memory, or this part of what is free if that is less.
const DESKTOP_HEADROOM_BYTES: u64 = 512 << 20;
const DESKTOP_HEADROOM_DIVISOR: u64 = 8;
/// The driver is left this much for what it allocates late, or this part of what is free if that
/// is less. It allocates in whole pages.
const DRIVER_RESERVE_BYTES: u64 = 32 << 20;
const DRIVER_RESERVE_DIVISOR: u64 = 256;
const PAGE_BYTES: u64 = 2 << 20;
/// The cost of a launch is the mean of this many, in the quickest of a few tries: the first try
/// loads the kernel, and the host may stall in any.
const EMPTY_LAUNCHES: u32 = 16;
const EMPTY_LAUNCH_TRIES: u32 = 4;

/// A test that runs its own rounds on a card.
pub(crate) trait GpuTest {
    /// Launches each of the test's own kernels once, on the 128 KiB that the worker holds so far.
    ///
    /// The driver loads a kernel at its first launch, and cannot once the card's memory is taken.
    /// A test that uses only shared kernels has nothing to do here.
    fn self_check(&mut self, _bench: &mut Bench<'_>, _seed: u64) -> Result<Round, Ending> {
        Ok(Round::default())
    }

    /// Runs one round, which must plant an error and say whether it was caught.
    fn round(&mut self, bench: &mut Bench<'_>, id: RoundId) -> Result<Round, Ending>;
}

/// What a test can use while it is set up, before the card's memory is taken.
pub(crate) struct Setup<'s, 'a> {
    /// The card, on which the test may load kernels and allocate buffers.
    pub card: &'s Card<'a>,
    /// What the inventory says of the card.
    pub gpu: &'s Gpu,
    /// The task's settings.
    pub stress: &'s Stress,
    /// The shared kernels that the task's tests asked for.
    pub compute: &'s Compute,
}

/// What the rounds of all tests on a card share.
pub(crate) struct Bench<'a> {
    /// The source of the card's temperature and power.
    pub supervisor: &'a dyn Supervisor,
    /// The card's first stream, and the memory under test.
    pub memory: CardMemory<'a>,
    /// The card's second stream, for work that runs beside the first's.
    pub second: CardMemory<'a>,
    /// The votes and products that the tests asked for.
    pub compute: Compute,
    /// A buffer in pinned host memory, for copies.
    pub pinned: &'static mut [u64],
    /// The name of the load that the heater ran last.
    pub last_heater: &'static str,
}

/// A card that is set up for the tests of one task.
pub(crate) struct GpuRig<'a> {
    bench: Bench<'a>,
    custom_tests: BTreeMap<Test, Box<dyn GpuTest>>,
    coverage: Coverage,
    /// Errors from the self-checks and from calibration, which the first round reports.
    early: Round,
}

/// The result of setting a card up.
pub(crate) enum Opened<'a> {
    /// The tests can start.
    Ready(Box<GpuRig<'a>>),
    /// Copies to the card arrive damaged, which has been reported. Every result would cross that
    /// link, so no other test would mean anything.
    BadLink,
}

/// Whether copies between the host and the card arrive intact.
#[derive(Clone, Copy, PartialEq)]
enum Link {
    Sound,
    Bad,
}

/// How a card's free memory is divided.
struct Allowance {
    /// The most that the tests may take.
    test_bytes: u64,
    /// What is left for a desktop.
    headroom_bytes: u64,
}

impl Allowance {
    fn new(gpu: &Gpu, stress: &Stress, free_bytes: u64) -> Self {
        let headroom_bytes = if gpu.desktop {
            DESKTOP_HEADROOM_BYTES.min(free_bytes / DESKTOP_HEADROOM_DIVISOR)
        } else {
            0
        };
        let reserve_pages =
            DRIVER_RESERVE_BYTES.min(free_bytes / DRIVER_RESERVE_DIVISOR) / PAGE_BYTES;
        let available_bytes = free_bytes - headroom_bytes.max(reserve_pages * PAGE_BYTES);
        let test_bytes = match stress.memory_bytes {
            0 => available_bytes,
            wanted => wanted.min(available_bytes),
        };
        Self {
            test_bytes,
            headroom_bytes,
        }
    }
}

fn prepare_custom_tests(
    tests: &[Test],
    setup: &Setup<'_, '_>,
) -> Result<BTreeMap<Test, Box<dyn GpuTest>>, Ending> {
    let mut prepared = BTreeMap::new();
    for &test in tests {
        if let Some(descriptor) = catalogue::descriptor(test)
            && let OnGpu::Custom { prepare, .. } = descriptor.on_gpu
        {
            prepared.insert(test, prepare(setup)?);
        }
    }
    Ok(prepared)
}

fn blames_the_link(round: &Round) -> bool {
    round
        .samples
        .iter()
        .any(|sample| sample.site() == Site::Link)
}

impl<'a> GpuRig<'a> {
    /// Opens the card, loads and checks the kernels of the task's tests, and takes the memory.
    pub fn open(
        gpu: &Gpu,
        stress: &Stress,
        seed: u64,
        supervisor: &'a dyn Supervisor,
    ) -> Result<Opened<'a>, Ending> {
        let tests: Vec<Test> = stress.tests.iter().map(TestPlan::test).collect();
        let mut rig = Self::load(gpu, stress, &tests, supervisor)?;
        let outcome = rig.set_up(gpu, stress, seed);

        let has_a_test = tests.iter().any(|&test| rig.why_skipped(test).is_none());
        let will_run_a_round = has_a_test && matches!(outcome, Ok(Link::Sound));
        if !will_run_a_round {
            rig.report_early_errors(tests.first().copied().unwrap_or_default());
        }
        match outcome? {
            Link::Sound => Ok(Opened::Ready(Box::new(rig))),
            Link::Bad => Ok(Opened::BadLink),
        }
    }

    fn load(
        gpu: &Gpu,
        stress: &Stress,
        tests: &[Test],
        supervisor: &'a dyn Supervisor,
    ) -> Result<Self, Ending> {
        let card = Card::open(&gpu.uuid, || supervisor.alive())?;
        let compute = Compute::load(&card, gpu, tests)?;
        let setup = Setup {
            card: &card,
            gpu,
            stress,
            compute: &compute,
        };
        let custom_tests = prepare_custom_tests(tests, &setup)?;
        let free_bytes = card.memory_info()?.free_bytes;
        let pinned = card.pinned_words(free_bytes.clamp(FIRST_CHUNK_BYTES, copy::MOST_BYTES))?;
        let memory = CardMemory::new(card)?;
        let second = memory.second_stream()?;
        Ok(Self {
            bench: Bench {
                supervisor,
                memory,
                second,
                compute,
                pinned,
                last_heater: "",
            },
            custom_tests,
            coverage: Coverage::default(),
            early: Round::default(),
        })
    }

    /// Reports what the set-up found, for a task that ends before its first round could.
    fn report_early_errors(&mut self, first_test: Test) {
        let early = std::mem::take(&mut self.early);
        if early.tally.wrong == 0 {
            return;
        }
        let test = if blames_the_link(&early) {
            Test::Copy
        } else {
            first_test
        };
        let supervisor = self.bench.supervisor;
        supervisor.observe(Fact::Miscompares(Miscompares {
            test: test.into(),
            round: 0,
            temperature_c: supervisor.temperature(Duration::ZERO),
            total: early.tally.wrong,
            samples: early.samples,
        }));
    }

    /// Takes the memory in three steps, and stops early if the link is bad.
    ///
    /// The driver loads a kernel at its first launch, and cannot on a full card. So every kernel
    /// runs at its full size before the last step.
    fn set_up(&mut self, gpu: &Gpu, stress: &Stress, seed: u64) -> Result<Link, Ending> {
        let memory = &mut self.bench.memory;
        memory.arena.grow(&memory.card, FIRST_CHUNK_BYTES)?;
        if self.check_link(seed)? == Link::Bad {
            return Ok(Link::Bad);
        }
        self.check_kernels(seed)?;
        let empty_launch_ns = self.time_an_empty_launch()?;

        let allowance = Allowance::new(gpu, stress, self.memory_info()?.free_bytes);
        let memory = &mut self.bench.memory;
        memory
            .arena
            .take_chunk(&memory.card, LARGEST_CHUNK, allowance.test_bytes)?;
        // Now the copies are large, and they carry other data.
        if self.check_link(!seed)? == Link::Bad {
            return Ok(Link::Bad);
        }
        let bench = &mut self.bench;
        bench
            .compute
            .calibrate(&mut bench.memory, seed, &mut self.early)?;
        self.try_cublas(stress, seed)?;

        let info = self.memory_info()?;
        let allowance = Allowance::new(gpu, stress, info.free_bytes);
        let memory = &mut self.bench.memory;
        memory.arena.grow(&memory.card, allowance.test_bytes)?;
        self.coverage = Coverage {
            tested_bytes: memory.arena.bytes(),
            free_bytes: info.free_bytes,
            total_bytes: info.total_bytes,
            headroom_bytes: allowance.headroom_bytes,
            units: memory.card.sm_count()?,
            code_path: "ptx".into(),
            empty_launch_ns: Some(empty_launch_ns),
        };
        memory.calibrate()?;
        Ok(Link::Sound)
    }

    /// Gives every kernel of ours one tiny launch.
    fn check_kernels(&mut self, seed: u64) -> Result<(), Ending> {
        let bench = &mut self.bench;
        bench
            .compute
            .self_check(&mut bench.memory, seed, &mut self.early)?;
        self.early.merge(bench.memory.self_check(seed)?);
        bench.second.arena = bench.memory.arena.clone();
        self.early.merge(bench.second.self_check(seed)?);
        for test in self.custom_tests.values_mut() {
            self.early.merge(test.self_check(bench, seed)?);
        }
        Ok(())
    }

    /// The card's memory, where what the tests have taken so far counts as free.
    fn memory_info(&self) -> Result<MemoryInfo, Ending> {
        let mut info = self.bench.memory.card.memory_info()?;
        info.free_bytes += self.bench.memory.arena.bytes();
        Ok(info)
    }

    /// What a launch that does nothing takes, in nanoseconds.
    fn time_an_empty_launch(&mut self) -> Result<f32, Ending> {
        let card = &mut self.bench.memory.card;
        let [nothing] = card.load(Module::VOTES.ptx, [c"nothing"])?;
        let mut quickest = Duration::MAX;
        for _ in 0..EMPTY_LAUNCH_TRIES {
            card.timed(|card| {
                for _ in 0..EMPTY_LAUNCHES {
                    card.launch(nothing, Grid::line(1), LANES as u32, &[])?;
                }
                Ok(())
            })?;
            quickest = quickest.min(card.take_time()?);
        }
        Ok(quickest.as_nanos() as f32 / EMPTY_LAUNCHES as f32)
    }

    /// Tries cuBLAS, if a test needs it. Our own kernels have just run, so a crash or a stall in
    /// here is put down to the library.
    fn try_cublas(&mut self, stress: &Stress, seed: u64) -> Result<(), Ending> {
        let bench = &mut self.bench;
        if stress.second_try {
            let reason = "the tool failed in its first try, and the second left cuBLAS out";
            bench.compute.do_without_cublas(reason);
        }
        if !bench.compute.wants_cublas() {
            return Ok(());
        }
        bench.supervisor.enter(Stage::TryingCublas);
        let outcome = bench
            .compute
            .try_cublas(&mut bench.memory, seed, &mut self.early);
        bench.supervisor.enter(Stage::Testing);
        outcome
            .map_err(|failure| tool_failure(format!("while cuBLAS was tried, {}", failure.detail)))
    }

    /// Copies data to the card and back once.
    fn check_link(&mut self, seed: u64) -> Result<Link, Ending> {
        let found = copy::copy_for(&mut self.bench, Duration::ZERO, seed)?;
        if blames_the_link(&found) {
            // Whatever was found before came over the same link, and cannot be believed.
            self.early = found;
            return Ok(Link::Bad);
        }
        self.early.merge(found);
        Ok(Link::Sound)
    }

    fn run(&mut self, test: Test, id: RoundId) -> Result<Round, Ending> {
        let bench = &mut self.bench;
        let descriptor = catalogue::descriptor(test).ok_or_else(unknown_test)?;
        match descriptor.on_gpu {
            OnGpu::Sweeps(plan) => bench.memory.round(plan, bench.memory.arena.all_words(), id),
            OnGpu::Compute(_) => bench.compute.round(test, &mut bench.memory, id.seed),
            OnGpu::Custom { .. } => {
                let custom = self.custom_tests.get_mut(&test).ok_or_else(unknown_test)?;
                custom.round(bench, id)
            }
            OnGpu::Pair => Err(unknown_test()),
        }
    }
}

impl Rig for GpuRig<'_> {
    fn coverage(&self) -> Coverage {
        self.coverage.clone()
    }

    fn round(&mut self, test: Test, id: RoundId) -> Result<Round, Ending> {
        // The set-up's errors count towards the first round, but its work does not.
        let early = std::mem::take(&mut self.early);
        let mut round = Round::default();
        round.tally.wrong = early.tally.wrong;
        round.samples = early.samples;
        round.follow_with(self.run(test, id))?;
        Ok(round)
    }

    fn why_skipped(&self, test: Test) -> Option<&str> {
        self.bench.compute.why_skipped(test)
    }

    fn heater(&self) -> &str {
        self.bench.last_heater
    }
}
