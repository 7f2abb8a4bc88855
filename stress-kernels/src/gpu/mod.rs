//! The tests on a GPU.

mod arena;
mod card;
mod copy;
mod driver_error;
mod matmul;
mod memory;
mod vote;

use std::collections::BTreeMap;
use std::time::Duration;

use fleet_proto::miscompare::Site;
use fleet_proto::observation::Fact;
use fleet_proto::{Coverage, Ending, Gpu, Miscompares, Stress, Test, ending};

pub use self::card::{Card, Kernel, driver_is_simulated, visible_uuids};
pub(crate) use self::copy::PeerRig;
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
/// The units that a product passes through, the one that also makes addresses first.
const UNITS_OF_A_PRODUCT: [Test; 3] = [Test::Int, Test::Vote, Test::Shared];

fn too_little_memory() -> Ending {
    Ending::new(ending::Kind::Busy, "too little of the card's memory is free")
}

pub(crate) struct GpuRig<'a> {
    memory: CardMemory<'a>,
    matmul: Option<Matmul>,
    votes: BTreeMap<Test, Vote>,
    pinned: &'static mut [u64],
    hold: Duration,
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
        let card = Card::open(&gpu.uuid, || supervisor.alive())?;
        let has = |wanted: &[Test]| stress.tests.iter().any(|plan| wanted.contains(&plan.test()));
        let matmul = has(&[Test::Heat, Test::Matmul]).then(|| Matmul::load(&card)).transpose()?;
        let helpers =
            UNITS_OF_A_PRODUCT.into_iter().filter(|_| has(&[Test::Heat, Test::Matmul, Test::Retention]));
        let mut votes = BTreeMap::new();
        for test in stress.tests.iter().map(|plan| plan.test()).chain(helpers) {
            if !votes.contains_key(&test) {
                votes.extend(Vote::load(&card, test)?.map(|vote| (test, vote)));
            }
        }
        let pinned =
            card.pinned_words(copy::MOST_BYTES.min(card.free_and_total_bytes()?.0).max(FIRST_CHUNK_BYTES))?;
        let (memory, hold) = (CardMemory::new(card)?, Duration::from_millis(stress.hold_ms));
        let mut rig = Self {
            memory,
            matmul,
            votes,
            pinned,
            hold,
            coverage: Coverage::default(),
            early: Round::default(),
        };
        let outcome = rig.set_up(gpu, stress, seed);
        if outcome.is_err() && rig.early.tally.wrong > 0 {
            let test = if rig.link_is_bad() {
                Test::Copy.into()
            } else {
                stress.tests.first().map_or(0, |plan| plan.test)
            };
            let (total, samples) = (rig.early.tally.wrong, std::mem::take(&mut rig.early.samples));
            let temperature_c = supervisor.temperature(Duration::ZERO);
            supervisor.observe(Fact::Miscompares(Miscompares {
                test,
                round: 0,
                temperature_c,
                total,
                samples,
            }));
        }
        outcome.map(|()| rig)
    }

    fn link_is_bad(&self) -> bool {
        self.early.samples.iter().any(|sample| sample.site() == Site::Link)
    }

    fn set_up(&mut self, gpu: &Gpu, stress: &Stress, seed: u64) -> Result<(), Ending> {
        let memory = &mut self.memory;
        // Modules load lazily and fail on a full card, so every kernel runs once before the rest is taken.
        memory.arena.grow(&memory.card, FIRST_CHUNK_BYTES)?;
        self.check_link(seed)?;
        let mut order: Vec<_> = self.votes.keys().copied().collect();
        // The integer unit makes every other kernel's addresses.
        order.sort_by_key(|&test| test != Test::Int);
        for test in order.into_iter().chain(self.matmul.as_ref().map(|_| Test::Matmul)) {
            let found = self.run(test, seed, 0)?;
            self.early.merge(found);
        }
        self.early.merge(self.memory.self_check(seed)?);

        let memory = &mut self.memory;
        let (still_free, total_bytes) = memory.card.free_and_total_bytes()?;
        let free_bytes = still_free + 8 * memory.arena.words();
        let headroom_bytes = if gpu.desktop { DESKTOP_HEADROOM_BYTES.min(free_bytes / 8) } else { 0 };
        let wanted = Some(stress.memory_bytes).filter(|&bytes| bytes > 0).unwrap_or(u64::MAX);
        memory.arena.grow(&memory.card, wanted.min(free_bytes - headroom_bytes))?;
        let (tested_bytes, units) = (8 * memory.arena.words(), memory.card.sm_count()?);
        self.coverage = Coverage {
            tested_bytes,
            free_bytes,
            total_bytes,
            headroom_bytes,
            units,
            code_path: "ptx".into(),
        };

        self.check_link(!seed)?;
        self.memory.calibrate()?;
        let products =
            self.matmul.as_mut().map(|matmul| matmul.calibrate(&mut self.memory, seed)).transpose()?;
        let products = self.naming_the_sm(products.unwrap_or_default(), seed)?;
        self.early.merge(products);
        Ok(())
    }

    /// Every result comes over the link, so with a bad one no other test means anything.
    fn check_link(&mut self, seed: u64) -> Result<(), Ending> {
        let found = self.run(Test::Copy, seed, 0)?;
        let is_bad = found.samples.iter().any(|sample| sample.site() == Site::Link);
        if is_bad {
            self.early = found;
            return Err(Ending::new(
                ending::Kind::Completed,
                "copies arrive damaged, so nothing else was tested",
            ));
        }
        self.early.merge(found);
        Ok(())
    }

    fn naming_the_sm(&mut self, mut product: Round, seed: u64) -> Result<Round, Ending> {
        for vote in UNITS_OF_A_PRODUCT.iter().filter_map(|test| self.votes.get(test)) {
            vote.name_the_sm(&mut product, &mut self.memory, seed)?;
        }
        Ok(product)
    }

    fn run(&mut self, test: Test, seed: u64, number: u64) -> Result<Round, Ending> {
        let (all, memory) = (0..self.memory.arena.words(), &mut self.memory);
        match (test, &mut self.matmul) {
            (Test::Copy, _) => copy::with_host(memory, self.pinned, seed),
            (Test::Retention, _) => {
                let (heater, hold) = (self.votes.get(&Test::Vote), self.hold);
                memory.round_with_holds(test, all, seed, number, &|card| {
                    heater.map_or(Ok(()), |vote| vote.idle_hot(card, hold))
                })
            }
            _ if test.sweeps_memory() => memory.round(test, all, seed, number),
            (Test::Heat | Test::Matmul, Some(matmul)) => {
                let product = matmul.round(memory, seed)?;
                self.naming_the_sm(product, seed)
            }
            _ => match self.votes.get_mut(&test) {
                Some(vote) => vote.growing_round(memory, seed),
                None => Err(unproven("this agent does not know one of the tests; upgrade it")),
            },
        }
    }
}

impl Rig for GpuRig<'_> {
    fn coverage(&self) -> Coverage {
        self.coverage.clone()
    }

    fn round(&mut self, test: Test, seed: u64, number: u64) -> Result<Round, Ending> {
        let mut round = self.run(test, seed, number)?;
        let Round { tally, samples } = std::mem::take(&mut self.early);
        round
            .merge(Round { tally: fleet_proto::Tally { wrong: tally.wrong, ..Default::default() }, samples });
        Ok(round)
    }
}
