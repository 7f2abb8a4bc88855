//! The tests on a GPU.

mod arena;
mod card;
mod driver_error;
mod matmul;
mod memory;
mod vote;

use std::time::Duration;

use fleet_proto::observation::Fact;
use fleet_proto::{Coverage, Ending, Gpu, Miscompares, Stress, Test, ending};

pub use self::card::{Card, Kernel, driver_is_simulated};
use self::matmul::Matmul;
use self::memory::CardMemory;
use self::vote::Vote;
use crate::Supervisor;
use crate::round::{Rig, Round, unproven};

/// A card that drives a display has a watchdog, which kills long launches.
const LONGEST_LAUNCH: Duration = Duration::from_millis(100);
/// Holds the smallest launch of every kernel.
const FIRST_CHUNK_BYTES: u64 = 128 << 10;
const DESKTOP_HEADROOM_BYTES: u64 = 512 << 20;

fn too_little_memory() -> Ending {
    Ending::new(ending::Kind::Busy, "too little of the card's memory is free")
}

pub(crate) struct GpuRig<'a> {
    memory: CardMemory<'a>,
    /// Absent when only memory is tested.
    compute: Option<(Matmul, Vote)>,
    coverage: Coverage,
    /// Errors from the self-checks and from calibration, which the first round reports.
    early: Round,
}

impl<'a> GpuRig<'a> {
    pub fn open(
        gpu: &Gpu,
        stress: &Stress,
        seed: u64,
        supervisor: &'a dyn Supervisor,
    ) -> Result<Self, Ending> {
        let mut early = Round::default();
        let rig = Self::set_up(gpu, stress, seed, supervisor, &mut early);
        if rig.is_err() && early.tally.wrong > 0 {
            let (test, temperature_c) =
                (stress.tests.first().map_or(0, |plan| plan.test), supervisor.temperature(Duration::ZERO));
            let (total, samples) = (early.tally.wrong, std::mem::take(&mut early.samples));
            supervisor.observe(Fact::Miscompares(Miscompares {
                test,
                round: 0,
                temperature_c,
                total,
                samples,
            }));
        }
        rig.map(|rig| Self { early, ..rig })
    }

    fn set_up(
        gpu: &Gpu,
        stress: &Stress,
        seed: u64,
        supervisor: &'a dyn Supervisor,
        early: &mut Round,
    ) -> Result<Self, Ending> {
        let card = Card::open(&gpu.uuid, || supervisor.alive())?;
        let computes = stress.tests.iter().any(|plan| !plan.test().sweeps_memory());
        let mut compute = if computes { Some((Matmul::load(&card)?, Vote::load(&card)?)) } else { None };
        let mut memory = CardMemory::new(card)?;

        // Modules load lazily and fail on a full card, so every kernel runs once before the rest is taken.
        memory.arena.grow(&memory.card, FIRST_CHUNK_BYTES)?;
        early.merge(memory.self_check(seed)?);
        if let Some((matmul, vote)) = &mut compute {
            early.merge(vote.round(&mut memory, seed)?);
            let product = matmul.round(&mut memory, seed)?;
            early.merge(vote.name_the_sm(product, &mut memory, seed)?);
        }

        let (still_free, total_bytes) = memory.card.free_and_total_bytes()?;
        let free_bytes = still_free + 8 * memory.arena.words();
        let headroom_bytes = if gpu.desktop { DESKTOP_HEADROOM_BYTES.min(free_bytes / 8) } else { 0 };
        let wanted = Some(stress.memory_bytes).filter(|&bytes| bytes > 0).unwrap_or(u64::MAX);
        memory.arena.grow(&memory.card, wanted.min(free_bytes - headroom_bytes))?;

        memory.calibrate()?;
        if let Some((matmul, vote)) = &mut compute {
            early.merge(vote.calibrate(&mut memory, seed)?);
            let products = matmul.calibrate(&mut memory, seed)?;
            early.merge(vote.name_the_sm(products, &mut memory, seed)?);
        }
        let (tested_bytes, units) = (8 * memory.arena.words(), memory.card.sm_count()?);
        let coverage = Coverage {
            tested_bytes,
            free_bytes,
            total_bytes,
            headroom_bytes,
            units,
            code_path: "ptx".into(),
        };
        Ok(Self { memory, compute, coverage, early: Round::default() })
    }
}

impl Rig for GpuRig<'_> {
    fn coverage(&self) -> Coverage {
        self.coverage.clone()
    }

    fn round(&mut self, test: Test, seed: u64, number: u64) -> Result<Round, Ending> {
        let memory = &mut self.memory;
        let mut round = match (test, &mut self.compute) {
            (Test::March | Test::Patterns, _) => memory.round(test, 0..memory.arena.words(), seed, number),
            (Test::Heat | Test::Matmul, Some((matmul, vote))) => {
                vote.name_the_sm(matmul.round(memory, seed)?, memory, seed)
            }
            (Test::Vote, Some((_, vote))) => vote.round(memory, seed),
            _ => Err(unproven("this agent does not know one of the tests; upgrade it")),
        }?;
        let Round { tally, samples } = std::mem::take(&mut self.early);
        round
            .merge(Round { tally: fleet_proto::Tally { wrong: tally.wrong, ..Default::default() }, samples });
        Ok(round)
    }
}
