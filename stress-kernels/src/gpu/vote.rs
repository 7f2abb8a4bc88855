//! Runs a vote: every warp on every SM does the same work on one unit, and those whose result
//! differs from the right one name the faulty SM.
//!
//! Each launch has its own planted error. `cuda/vote.cuh` says why that cannot be lost.

use std::ffi::CString;
use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use fleet_proto::{Ending, Miscompare, Test, ending, miscompare};

use super::LONGEST_LAUNCH;
use super::arena::Span;
use super::card::{Card, Grid, Kernel};
use super::memory::CardMemory;
use super::vote_kernel::VoteKernel;
use super::warp_results::{VoteCount, WarpResult};
use crate::digest::LANES;
use crate::pattern::derive;
use crate::round::{Round, beside, clocked, tool_failure, wrong_everywhere};
use crate::tensor::MOST_REPEATS;

/// Four warps in a block and four blocks on an SM reach each of the SM's four schedulers.
const THREADS: u32 = 128;
const BLOCKS_PER_SM: usize = 4;
/// The most launches that are queued with one seed and counted together.
pub(crate) const MOST_IN_A_BATCH: usize = 64;
/// A round gives up if this many batches have not reached every SM.
const MOST_BATCHES: u64 = 32;
/// A launch grows by at most this factor from one round to the next.
const MOST_GROWTH: u32 = 1024;
/// A batch is made this much longer than the host's work on its answer, so the card never waits.
const HOST_TIME_MARGIN: f64 = 1.5;
/// Two rounds take a launch to its full length. The rest allow for stalls of the host.
const MOST_CALIBRATION_ROUNDS: usize = 8;
/// Calibration ends after this many rounds without growth. One alone may be a stall of the host.
const STEADY_ROUNDS: usize = 2;

/// A vote's kernel on a card, with the length that its launches have grown to.
pub(crate) struct Vote {
    /// The test that its wrong results are filed under.
    test: Test,
    about: VoteKernel,
    kernel: Kernel,
    sm_count: usize,
    /// The steps of one launch.
    steps: u32,
    /// The launches of one batch.
    launches: usize,
    /// What a step took in the last batch, by the wall clock.
    seconds_per_step: f64,
    /// Whether every SM has once given the same answer to a launch of full length. From then on a
    /// vote with no majority is the card's fault and not ours.
    has_agreed: bool,
}

/// Launches with the same work, whose results lie one after another on the card.
pub(crate) struct Batch {
    address: u64,
    seed: u64,
    steps: u32,
    /// For each launch so far, the warp that has the planted error.
    planted_warps: Vec<usize>,
}

impl Batch {
    /// How many launches have been queued.
    pub fn launches(&self) -> usize {
        self.planted_warps.len()
    }
}

/// Memory that is borrowed for the results of a batch.
pub(crate) struct Room {
    /// Where it lies.
    pub span: Span,
    /// How many launches' results it holds.
    pub launches: usize,
}

/// An amount of a vote's work.
pub(crate) struct Length {
    /// The steps of each launch.
    pub steps: u32,
    /// The number of launches.
    pub launches: usize,
}

impl Vote {
    /// Loads the kernel. Its wrong results will be filed under `test`.
    pub fn load(card: &Card<'_>, test: Test, about: VoteKernel) -> Result<Self, Ending> {
        let name = CString::new(about.name.as_str()).unwrap_or_default();
        let [kernel] = card.load(about.module.ptx, [&name])?;
        Ok(Self {
            test,
            kernel,
            sm_count: card.sm_count()?.max(1) as usize,
            steps: about.first_steps,
            launches: 1,
            seconds_per_step: 0.0,
            has_agreed: false,
            about,
        })
    }

    /// The test that its wrong results are filed under.
    pub fn test(&self) -> Test {
        self.test
    }

    fn blocks(&self) -> usize {
        self.sm_count * BLOCKS_PER_SM
    }

    fn warps(&self) -> usize {
        self.blocks() * THREADS as usize / LANES as usize
    }

    /// The size of one launch's results.
    pub fn launch_bytes(&self) -> u64 {
        (self.warps() * size_of::<WarpResult>()) as u64
    }

    /// Borrows memory for the results of up to `wanted` launches.
    pub fn borrow(
        &self,
        memory: &CardMemory<'_>,
        wanted: usize,
        seed: u64,
    ) -> Result<Room, Ending> {
        let launches_that_fit = memory.arena.largest_chunk_bytes() / self.launch_bytes();
        let launches = wanted
            .min(launches_that_fit as usize)
            .clamp(1, MOST_IN_A_BATCH);
        let span = memory
            .arena
            .borrow(launches as u64 * self.launch_bytes(), seed)?;
        Ok(Room { span, launches })
    }

    /// The work that keeps the card busy for about this long.
    pub fn lasting(&self, time: Duration) -> Length {
        let all_steps = (time.as_secs_f64() / self.seconds_per_step).max(1.0);
        let mut steps = (all_steps as u32).min(self.steps);
        // The burner's kernels take their steps in whole groups of repeats.
        if steps > MOST_REPEATS {
            steps -= steps % MOST_REPEATS;
        }
        let launches = (all_steps / f64::from(steps)).round() as usize;
        Length { steps, launches }
    }

    /// Starts a batch of up to `most_launches`. Its memory is cleared, so that a warp that does not
    /// run leaves a wrong result.
    pub fn open(
        &self,
        card: &mut Card<'_>,
        address: u64,
        most_launches: usize,
        seed: u64,
        steps: u32,
    ) -> Result<Batch, Ending> {
        let zeros = vec![WarpResult::zeroed(); most_launches * self.warps()];
        card.write(address, &zeros)?;
        Ok(Batch {
            address,
            seed,
            steps,
            planted_warps: Vec::new(),
        })
    }

    /// Queues more launches, for which the batch must have room.
    pub fn launch(
        &self,
        card: &mut Card<'_>,
        batch: &mut Batch,
        launches: usize,
    ) -> Result<(), Ending> {
        card.timed(|card| {
            for _ in 0..launches {
                let number = batch.launches() as u64;
                let planted_warp = derive(batch.seed, number) % self.warps() as u64;
                let results = batch.address + number * self.launch_bytes();
                let parameters = [results, batch.seed, batch.steps.into(), planted_warp];
                card.launch(self.kernel, Grid::line(self.blocks()), THREADS, &parameters)?;
                batch.planted_warps.push(planted_warp as usize);
            }
            Ok(())
        })
    }

    /// Waits for a batch, and adds its results to `count`. With no `truth`, the majority decides.
    pub fn close(
        &self,
        card: &mut Card<'_>,
        batch: Batch,
        truth: Option<u32>,
        count: &mut VoteCount,
    ) -> Result<(), Ending> {
        let warps = batch.launches() * self.warps();
        let tally = &mut count.round.tally;
        tally.busy_ns += card.take_time()?.as_nanos() as u64;
        tally.launches += batch.launches() as u64;
        tally.flops += self.about.flops_per_step * u64::from(batch.steps) * warps as u64;
        let results = card.read(batch.address, warps)?;
        count.add(&results, &batch.planted_warps, truth, batch.steps);
        Ok(())
    }

    /// Runs one whole batch while the host works out its answer, and returns the host's time.
    fn run_batch(
        &mut self,
        card: &mut Card<'_>,
        mut batch: Batch,
        launches: usize,
        count: &mut VoteCount,
    ) -> Result<Duration, Ending> {
        let referee = self.about.referee;
        let seed = batch.seed;
        let steps = batch.steps;
        let on_host = || referee.digest(seed, steps);
        let on_card = || {
            self.launch(card, &mut batch, launches)?;
            card.finish()
        };
        let (from_host, from_card) = beside(|| clocked(on_host), || clocked(on_card))?;
        let (truth, host_time) = from_host;
        let (launched, card_time) = from_card;
        launched?;
        self.seconds_per_step = card_time.as_secs_f64() / (launches as f64 * f64::from(steps));
        self.close(card, batch, truth, count)?;
        Ok(host_time)
    }

    /// Decides what is to blame for any wrong results: the driver, an SM, or the memory of `span`,
    /// in which they lay.
    pub fn conclude(
        &self,
        count: VoteCount,
        memory: &mut CardMemory<'_>,
        span: Span,
        seed: u64,
    ) -> Result<Round, Ending> {
        if count.is_wrong_everywhere() {
            let unit = self.test.unit();
            return Err(wrong_everywhere(format!(
                "every SM gave the same wrong answer to the {unit} check"
            )));
        }
        if count.names_one_sm() && !count.lacks_majority {
            return Ok(count.round);
        }
        let round = memory.blame_memory_first(count.round, span.range(), seed)?;
        let memory_is_sound = round
            .samples
            .iter()
            .all(|sample| sample.site() == miscompare::Site::Compute);
        if count.lacks_majority && memory_is_sound {
            return self.without_majority(round);
        }
        Ok(round)
    }

    /// With no majority, nothing says which SMs are the wrong ones, so none is named.
    fn without_majority(&self, mut round: Round) -> Result<Round, Ending> {
        if !self.has_agreed {
            let unit = self.test.unit();
            return Err(tool_failure(format!(
                "no answer to the {unit} check has a majority of the SMs"
            )));
        }
        for sample in &mut round.samples {
            sample.unit = None;
        }
        Ok(round)
    }

    /// Launches until every SM has voted. A round whose launches were short makes the next longer.
    pub fn round(&mut self, memory: &mut CardMemory<'_>, seed: u64) -> Result<Round, Ending> {
        let room = self.borrow(memory, self.launches, seed)?;
        let mut count = VoteCount::new(self.test);
        for number in 0..MOST_BATCHES {
            let card = &mut memory.card;
            let batch_seed = derive(seed, number);
            let batch = self.open(
                card,
                room.span.address,
                room.launches,
                batch_seed,
                self.steps,
            )?;
            let host_time = self.run_batch(card, batch, room.launches, &mut count)?;
            let found_errors = count.round.tally.wrong > 0;
            if count.voters() >= self.sm_count || found_errors {
                let steps_before = self.steps;
                self.grow(host_time);
                self.has_agreed |= self.steps == steps_before && !found_errors;
                return self.conclude(count, memory, room.span, seed);
            }
        }
        Err(tool_failure(format!(
            "only {} of {} SMs voted in {MOST_BATCHES} launches",
            count.voters(),
            self.sm_count
        )))
    }

    /// Lengthens the launches by a power of two, as far as a display's watchdog allows.
    fn grow(&mut self, host_time: Duration) {
        let launch_seconds = self.seconds_per_step * f64::from(self.steps);
        self.launches =
            (HOST_TIME_MARGIN * host_time.as_secs_f64() / launch_seconds).ceil() as usize;
        let growth = ((LONGEST_LAUNCH.as_secs_f64() / launch_seconds) as u32).clamp(1, MOST_GROWTH);
        self.steps = (self.steps << growth.ilog2()).min(self.about.most_steps);
    }

    /// Brings the launches to their full length, for a test whose speed or power matters from its
    /// first round.
    pub fn calibrate(&mut self, memory: &mut CardMemory<'_>, seed: u64) -> Result<Round, Ending> {
        let mut found = Round::default();
        let mut rounds_without_growth = 0;
        for _ in 0..MOST_CALIBRATION_ROUNDS {
            let steps_before = self.steps;
            found.follow_with(self.round(memory, seed))?;
            if self.steps == steps_before {
                rounds_without_growth += 1;
            } else {
                rounds_without_growth = 0;
            }
            if rounds_without_growth == STEADY_ROUNDS {
                break;
            }
        }
        Ok(found)
    }

    /// Runs one batch that keeps the card busy for about `time`. It need not reach every SM.
    pub fn burn(
        &mut self,
        memory: &mut CardMemory<'_>,
        time: Duration,
        seed: u64,
    ) -> Result<Round, Ending> {
        let length = self.lasting(time);
        let room = self.borrow(memory, length.launches, seed)?;
        let mut count = VoteCount::new(self.test);
        let card = &mut memory.card;
        let batch = self.open(card, room.span.address, room.launches, seed, length.steps)?;
        self.run_batch(card, batch, room.launches, &mut count)?;
        self.conclude(count, memory, room.span, seed)
    }

    /// Keeps the card busy for `time`, and touches no memory but one launch's results at `address`.
    pub fn burn_in_place(
        &mut self,
        card: &mut Card<'_>,
        address: u64,
        time: Duration,
        seed: u64,
    ) -> Result<Round, Ending> {
        let began = Instant::now();
        let mut count = VoteCount::new(self.test);
        let mut number = 0;
        while began.elapsed() < time {
            let batch = self.open(card, address, 1, derive(seed, number), self.steps)?;
            self.run_batch(card, batch, 1, &mut count)?;
            number += 1;
        }
        if count.lacks_majority {
            self.without_majority(count.round)
        } else {
            Ok(count.round)
        }
    }

    /// After a wrong product, holds this vote and puts its errors in place of the product's.
    ///
    /// A tile of a product passes through three SMs: one makes its inputs, one multiplies and one
    /// checks. A warp's result passes through one, so it is the surer guide to the faulty SM.
    pub fn name_the_sm(
        &mut self,
        product: &mut Round,
        memory: &mut CardMemory<'_>,
        seed: u64,
    ) -> Result<(), Ending> {
        if !product.samples.iter().any(is_unnamed) {
            return Ok(());
        }
        let samples = match self.round(memory, seed) {
            Ok(vote) => vote.samples,
            Err(failure) if failure.kind() == ending::Kind::ToolFailed => return Ok(()),
            Err(failure) => return Err(failure),
        };
        if !samples.is_empty() {
            product.samples.retain(|sample| !is_unnamed(sample));
            product.merge(Round {
                samples,
                ..Round::default()
            });
        }
        Ok(())
    }
}

/// Whether this is an error of a product that no vote has traced to a unit.
pub(super) fn is_unnamed(sample: &Miscompare) -> bool {
    sample.site() == miscompare::Site::Compute && sample.part() == Test::Unspecified
}
