//! One card, set up for a task: its memory taken, its kernels proven, and each test ready to run a round.

use std::time::{Duration, Instant};

use fleet_proto::miscompare::Site;
use fleet_proto::observation::Fact;
use fleet_proto::worker_answer::Stage;
use fleet_proto::{Coverage, Ending, Gpu, Miscompares, Stress, Tally, Test, TestPlan, ending};

use super::arena::LARGEST_CHUNK;
use super::card::Card;
use super::compute::Compute;
use super::heater::Heater;
use super::memory::CardMemory;
use super::{copy, pulse, vote_kernels};
use crate::Supervisor;
use crate::round::{Rig, Round, unproven};

/// Holds the smallest launch of every kernel.
const FIRST_CHUNK_BYTES: u64 = 128 << 10;
const DESKTOP_HEADROOM_BYTES: u64 = 512 << 20;
/// Left for what the driver allocates late, which it does in whole pages.
const DRIVERS_RESERVE_BYTES: u64 = 32 << 20;
const PAGE_BYTES: u64 = 2 << 20;
const EMPTY_LAUNCHES: u32 = 16;
/// A sweep stops this long after the work beside it should have, or its progress would hide that the work hangs.
const SWEEPS_GRACE: Duration = Duration::from_secs(2);

pub(crate) struct GpuRig<'a> {
    supervisor: &'a dyn Supervisor,
    memory: CardMemory<'a>,
    /// The card's second stream.
    second: CardMemory<'a>,
    compute: Compute,
    heater: Heater,
    last_heater: &'static str,
    pinned: &'static mut [u64],
    hold: Duration,
    /// Outside the memory under test, for the vote that keeps the card hot during a hold.
    hold_ballots: Option<u64>,
    coverage: Coverage,
    /// Errors from the self-checks and from calibration, which the first round reports.
    early: Round,
}

/// What may be taken of the free memory, and what is left for a desktop.
fn bytes_to_take(gpu: &Gpu, stress: &Stress, free_bytes: u64) -> (u64, u64) {
    let headroom_bytes = if gpu.desktop {
        DESKTOP_HEADROOM_BYTES.min(free_bytes / 8)
    } else {
        0
    };
    let reserve_bytes = DRIVERS_RESERVE_BYTES.min(free_bytes / 256) / PAGE_BYTES * PAGE_BYTES;
    let wanted = Some(stress.memory_bytes)
        .filter(|&bytes| bytes > 0)
        .unwrap_or(u64::MAX);
    (
        wanted.min(free_bytes - headroom_bytes.max(reserve_bytes)),
        headroom_bytes,
    )
}

impl<'a> GpuRig<'a> {
    pub fn open(
        gpu: &Gpu,
        stress: &Stress,
        seed: u64,
        supervisor: &'a dyn Supervisor,
    ) -> Result<Self, Ending> {
        let card = Card::open(&gpu.uuid, || supervisor.alive())?;
        let tests: Vec<_> = stress.tests.iter().map(TestPlan::test).collect();
        let compute = Compute::load(&card, gpu, &tests)?;
        let holds_hot = compute
            .burner
            .as_ref()
            .filter(|_| tests.contains(&Test::Retention));
        let hold_ballots = holds_hot
            .map(|vote| card.must_allocate(vote.launch_bytes()))
            .transpose()?;
        let (free_bytes, _) = card.free_and_total_bytes()?;
        let pinned = card.pinned_words(copy::MOST_BYTES.min(free_bytes).max(FIRST_CHUNK_BYTES))?;
        let memory = CardMemory::new(card)?;
        let mut rig = Self {
            supervisor,
            second: memory.second_stream()?,
            memory,
            compute,
            heater: Heater::new(gpu.power_limit_w),
            last_heater: "",
            pinned,
            hold: Duration::from_millis(stress.hold_ms),
            hold_ballots,
            coverage: Coverage::default(),
            early: Round::default(),
        };
        let outcome = rig.set_up(gpu, stress, seed);
        if outcome.is_err() || tests.iter().all(|&test| rig.why_skipped(test).is_some()) {
            rig.report_early_errors(tests.first().copied().unwrap_or_default());
        }
        outcome.map(|()| rig)
    }

    /// For a task that ends before its first round.
    fn report_early_errors(&mut self, first_test: Test) {
        let Round { tally, samples } = std::mem::take(&mut self.early);
        if tally.wrong > 0 {
            let link_is_bad = samples.iter().any(|sample| sample.site() == Site::Link);
            self.supervisor.observe(Fact::Miscompares(Miscompares {
                test: if link_is_bad { Test::Copy } else { first_test }.into(),
                round: 0,
                temperature_c: self.supervisor.temperature(Duration::ZERO),
                total: tally.wrong,
                samples,
            }));
        }
    }

    /// Kernels load lazily and fail on a full card, so all of them run before the rest of the memory is taken.
    fn set_up(&mut self, gpu: &Gpu, stress: &Stress, seed: u64) -> Result<(), Ending> {
        self.memory
            .arena
            .grow(&self.memory.card, FIRST_CHUNK_BYTES)?;
        self.check_link(seed)?;
        self.compute
            .self_check(&mut self.memory, seed, &mut self.early)?;
        self.early.merge(self.memory.self_check(seed)?);
        self.second.arena = self.memory.arena.clone();
        self.early.merge(self.second.self_check(seed)?);
        let empty_launch_ns = self.time_an_empty_launch()?;

        let (limit, _) = bytes_to_take(gpu, stress, self.free_and_total_bytes()?.0);
        self.memory
            .arena
            .take_chunk(&self.memory.card, LARGEST_CHUNK, limit)?;
        self.check_link(!seed)?;
        self.compute
            .calibrate(&mut self.memory, seed, &mut self.early)?;
        self.try_cublas(stress, seed)?;

        let (free_bytes, total_bytes) = self.free_and_total_bytes()?;
        let (limit, headroom_bytes) = bytes_to_take(gpu, stress, free_bytes);
        self.memory.arena.grow(&self.memory.card, limit)?;
        self.coverage = Coverage {
            tested_bytes: 8 * self.memory.arena.words(),
            free_bytes,
            total_bytes,
            headroom_bytes,
            units: self.memory.card.sm_count()?,
            code_path: "ptx".into(),
            empty_launch_ns: Some(empty_launch_ns),
        };
        self.memory.calibrate()
    }

    /// What the arena holds counts as free.
    fn free_and_total_bytes(&self) -> Result<(u64, u64), Ending> {
        let (still_free, total) = self.memory.card.free_and_total_bytes()?;
        Ok((still_free + 8 * self.memory.arena.words(), total))
    }

    fn time_an_empty_launch(&mut self) -> Result<f32, Ending> {
        let card = &mut self.memory.card;
        let [nothing] = card.load(vote_kernels::VOTES.ptx, [c"nothing"])?;
        // The least of a few tries, since the first loads the kernel and the host may stall in any.
        let mut least = Duration::MAX;
        for _ in 0..4 {
            card.timed(|card| {
                (0..EMPTY_LAUNCHES).try_for_each(|_| card.launch(nothing, [1, 1], 32, &[]))
            })?;
            least = least.min(card.take_time()?);
        }
        Ok(least.as_nanos() as f32 / EMPTY_LAUNCHES as f32)
    }

    /// Our own kernels have just run, so a crash or a stall in here is put down to the library.
    fn try_cublas(&mut self, stress: &Stress, seed: u64) -> Result<(), Ending> {
        if stress.second_try {
            self.compute.do_without_cublas(
                "the tool failed in its first try, and the second left cuBLAS out",
            );
        }
        if !self.compute.wants_cublas() {
            return Ok(());
        }
        self.supervisor.enter(Stage::TryingCublas);
        let outcome = self
            .compute
            .try_cublas(&mut self.memory, seed, &mut self.early);
        self.supervisor.enter(Stage::Testing);
        outcome.map_err(|ending| unproven(format!("while cuBLAS was tried, {}", ending.detail)))
    }

    /// Every result comes over the link, so with a bad one no other test means anything.
    fn check_link(&mut self, seed: u64) -> Result<(), Ending> {
        let found = copy::round(&mut self.memory, self.pinned, Duration::ZERO, seed)?;
        if found
            .samples
            .iter()
            .any(|sample| sample.site() == Site::Link)
        {
            self.early = found;
            return Err(Ending::new(
                ending::Kind::Completed,
                "copies arrive damaged, so nothing else was tested",
            ));
        }
        self.early.merge(found);
        Ok(())
    }

    fn heat(&mut self, seed: u64) -> Result<Round, Ending> {
        let (load, time) = self.heater.next(|work| self.compute.can_run(work));
        let deadline = Instant::now() + time + SWEEPS_GRACE;
        let mut work =
            |memory: &mut CardMemory<'a>| self.compute.heat(load.work, memory, time, seed);
        let mut round = match load.sweeps {
            true => {
                self.memory
                    .alongside(&mut self.second, seed, || Instant::now() < deadline, work)?
            }
            false => work(&mut self.memory)?,
        };
        self.heater.ran(load, self.supervisor.power_w());
        self.last_heater = load.name;
        if !self.compute.can_run(load.work) {
            round.follow_with(self.heat(seed))?;
        }
        Ok(round)
    }

    fn retention(&mut self, seed: u64, number: u64) -> Result<Round, Ending> {
        let mut meanwhile = Round::default();
        // On the second stream, so that the timers of the two do not mix.
        let mut hold = || {
            if let Some((burner, ballots)) = self.compute.burner.as_mut().zip(self.hold_ballots) {
                meanwhile.merge(burner.burn_in_place(
                    &mut self.second.card,
                    ballots,
                    self.hold,
                    seed,
                )?);
            }
            Ok(())
        };
        let all = 0..self.memory.arena.words();
        let mut round =
            self.memory
                .round_with_holds(Test::Retention, all, seed, number, Some(&mut hold))?;
        meanwhile.tally = Tally {
            flops: 0,
            busy_ns: 0,
            launches: 0,
            checked: 0,
            ..meanwhile.tally
        };
        round.merge(meanwhile);
        Ok(round)
    }

    fn run(&mut self, test: Test, seed: u64, number: u64) -> Result<Round, Ending> {
        match (test, &self.compute.burner) {
            (Test::Copy, _) => copy::round(&mut self.memory, self.pinned, copy::ROUND_TIME, seed),
            (Test::Heat, _) => self.heat(seed),
            (Test::Retention, _) => self.retention(seed, number),
            (Test::Pulse, Some(burner)) => {
                pulse::round(burner, &mut self.memory, &mut self.second, seed)
            }
            _ if test.sweeps_memory() => {
                self.memory
                    .round(test, 0..self.memory.arena.words(), seed, number)
            }
            _ => self.compute.round(test, &mut self.memory, seed),
        }
    }
}

impl Rig for GpuRig<'_> {
    fn coverage(&self) -> Coverage {
        self.coverage.clone()
    }

    fn round(&mut self, test: Test, seed: u64, number: u64) -> Result<Round, Ending> {
        let Round { tally, samples } = std::mem::take(&mut self.early);
        let mut round = Round {
            tally: Tally {
                wrong: tally.wrong,
                ..Tally::default()
            },
            samples,
        };
        round.follow_with(self.run(test, seed, number))?;
        Ok(round)
    }

    fn why_skipped(&self, test: Test) -> Option<&str> {
        self.compute.skipped.get(&test).map(String::as_str)
    }

    fn heater(&self) -> &str {
        self.last_heater
    }
}
