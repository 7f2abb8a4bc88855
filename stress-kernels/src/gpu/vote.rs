//! The votes between SMs: all do the same work on one of their units, and the truth or the majority says who is odd.
//!
//! Each launch has its own planted error, which cannot be lost: `ballot.cuh` says why.

use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use fleet_proto::{Ending, Miscompare, Test, ending, miscompare};

use super::LONGEST_LAUNCH;
use super::arena::Span;
use super::ballots::{Ballot, Count};
use super::card::{Card, Kernel};
use super::memory::CardMemory;
use super::vote_kernels::VoteKernel;
use crate::pattern::derive;
use crate::round::{Round, beside, clocked, unproven, wrong_everywhere};
use crate::tensor::MOST_REPEATS;

/// Four warps a block and four blocks an SM reach each of an SM's four schedulers.
const THREADS: u32 = 128;
const BLOCKS_PER_SM: usize = 4;
/// Launches that are queued with one seed, and counted together.
pub const MOST_IN_A_BATCH: usize = 64;
const MOST_BATCHES: usize = 32;
/// Two rounds of growth take a launch from one step to its full length, if the host does not stall in them.
const CALIBRATION_ROUNDS: usize = 8;

pub struct Vote {
    about: VoteKernel,
    kernel: Kernel,
    sm_count: usize,
    steps: u32,
    /// By the wall clock, in the last batch.
    seconds_a_step: f64,
    /// So many that they outlast the host's own work on the answer, which the card would otherwise wait for.
    launches: usize,
    /// Every SM has given one answer to a launch of full length, so a split vote is the card's doing and not ours.
    has_agreed: bool,
}

/// Launches with the same work, whose ballots lie one after another on the card.
pub struct Batch {
    address: u64,
    seed: u64,
    steps: u32,
    planted_warps: Vec<usize>,
}

impl Batch {
    pub fn launches(&self) -> usize {
        self.planted_warps.len()
    }
}

impl Vote {
    pub fn new(card: &Card<'_>, about: VoteKernel, kernel: Kernel) -> Result<Self, Ending> {
        let sm_count = card.sm_count()?.max(1) as usize;
        Ok(Self {
            steps: about.first_steps,
            about,
            kernel,
            sm_count,
            seconds_a_step: 0.0,
            launches: 1,
            has_agreed: false,
        })
    }

    pub fn test(&self) -> Test {
        self.about.test
    }

    fn blocks(&self) -> usize {
        self.sm_count * BLOCKS_PER_SM
    }

    fn warps(&self) -> usize {
        self.blocks() * THREADS as usize / 32
    }

    /// Of the ballots of one launch.
    pub fn launch_bytes(&self) -> u64 {
        (self.warps() * size_of::<Ballot>()) as u64
    }

    /// Memory for the ballots of up to `wanted` launches, and how many it holds.
    pub fn borrow(
        &self,
        memory: &CardMemory<'_>,
        wanted: usize,
        seed: u64,
    ) -> Result<(Span, usize), Ending> {
        let room = (memory.arena.largest_chunk_bytes() / self.launch_bytes()) as usize;
        let launches = wanted.min(room).clamp(1, MOST_IN_A_BATCH);
        Ok((
            memory
                .arena
                .borrow(launches as u64 * self.launch_bytes(), seed)?,
            launches,
        ))
    }

    /// The steps of each launch, and the number of launches, that keep the card busy for about this long.
    pub fn lasting(&self, time: Duration) -> (u32, usize) {
        let all_steps = (time.as_secs_f64() / self.seconds_a_step).max(1.0);
        let steps = (all_steps as u32).min(self.steps);
        let steps = if steps > MOST_REPEATS {
            steps - steps % MOST_REPEATS
        } else {
            steps
        };
        (steps, (all_steps / f64::from(steps)).round() as usize)
    }

    /// Clears room for so many launches, so that a warp that does not run leaves a wrong ballot.
    pub fn open(
        &self,
        card: &mut Card<'_>,
        address: u64,
        room: usize,
        seed: u64,
        steps: u32,
    ) -> Result<Batch, Ending> {
        card.write(address, &vec![Ballot::zeroed(); room * self.warps()])?;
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
            for number in (batch.launches() as u64..).take(launches) {
                let planted_warp = derive(batch.seed, number) % self.warps() as u64;
                let ballots = batch.address + number * self.launch_bytes();
                let parameters = [ballots, batch.seed, batch.steps.into(), planted_warp];
                card.launch(self.kernel, [self.blocks(), 1], THREADS, &parameters)?;
                batch.planted_warps.push(planted_warp as usize);
            }
            Ok(())
        })
    }

    pub fn close(
        &self,
        card: &mut Card<'_>,
        batch: Batch,
        truth: Option<u32>,
        count: &mut Count,
    ) -> Result<(), Ending> {
        let warps = batch.launches() * self.warps();
        count.round.tally.busy_ns += card.take_time()?.as_nanos() as u64;
        count.round.tally.launches += batch.launches() as u64;
        count.round.tally.flops += self.about.flops_a_step * u64::from(batch.steps) * warps as u64;
        count.add(
            &card.read(batch.address, warps)?,
            &batch.planted_warps,
            truth,
            batch.steps,
        );
        Ok(())
    }

    /// Runs one whole batch, while the host works its answer out. Returns the host's time.
    fn cast(
        &mut self,
        card: &mut Card<'_>,
        mut batch: Batch,
        launches: usize,
        count: &mut Count,
    ) -> Result<Duration, Ending> {
        let referee = self.about.referee;
        let seed = batch.seed;
        let steps = batch.steps;
        let on_the_card = || {
            self.launch(card, &mut batch, launches)
                .and_then(|()| card.finish())
        };
        let ((truth, host_time), (launched, card_time)) = beside(
            || clocked(|| referee.digest(seed, steps)),
            || clocked(on_the_card),
        )?;
        launched?;
        self.seconds_a_step = card_time.as_secs_f64() / (launches as f64 * f64::from(steps));
        self.close(card, batch, truth, count)?;
        Ok(host_time)
    }

    /// Says whose wrong ballots these are: the driver's, an SM's, or those of the memory that they lay in.
    pub fn conclude(
        &self,
        count: Count,
        memory: &mut CardMemory<'_>,
        slice: Span,
        seed: u64,
    ) -> Result<Round, Ending> {
        let unit = self.test().unit();
        if count.is_wrong_everywhere() {
            return Err(wrong_everywhere(format!(
                "every SM gave the same wrong answer to the {unit} check"
            )));
        }
        if count.names_one_sm() && !count.lacks_majority {
            return Ok(count.round);
        }
        let round = memory.blame_memory_first(count.round, slice.range(), seed)?;
        if count.lacks_majority
            && round
                .samples
                .iter()
                .all(|it| it.site() == miscompare::Site::Compute)
        {
            return self.split_vote(round);
        }
        Ok(round)
    }

    /// With no majority, nothing says which SMs are the wrong ones.
    fn split_vote(&self, mut round: Round) -> Result<Round, Ending> {
        if !self.has_agreed {
            return Err(unproven(format!(
                "no answer to the {} check has a majority of the SMs",
                self.test().unit()
            )));
        }
        round
            .samples
            .iter_mut()
            .for_each(|sample| sample.unit = None);
        Ok(round)
    }

    /// Launches until every SM has voted. Each round that is short makes the next longer.
    pub fn round(&mut self, memory: &mut CardMemory<'_>, seed: u64) -> Result<Round, Ending> {
        let (slice, launches) = self.borrow(memory, self.launches, seed)?;
        let mut count = Count::new(self.test());
        for number in 0..MOST_BATCHES as u64 {
            let batch_seed = derive(seed, number);
            let batch = self.open(
                &mut memory.card,
                slice.address,
                launches,
                batch_seed,
                self.steps,
            )?;
            let host_time = self.cast(&mut memory.card, batch, launches, &mut count)?;
            if count.voters() >= self.sm_count || count.round.tally.wrong > 0 {
                let steps_before = self.steps;
                self.grow(host_time);
                self.has_agreed |= self.steps == steps_before && count.round.tally.wrong == 0;
                return self.conclude(count, memory, slice, seed);
            }
        }
        Err(unproven(format!(
            "only {} of {} SMs voted in {MOST_BATCHES} launches",
            count.voters(),
            self.sm_count
        )))
    }

    /// Up to what a display's watchdog allows.
    fn grow(&mut self, host_time: Duration) {
        let launch_s = self.seconds_a_step * f64::from(self.steps);
        self.launches = (1.5 * host_time.as_secs_f64() / launch_s).ceil() as usize;
        let room = ((LONGEST_LAUNCH.as_secs_f64() / launch_s) as u32).clamp(1, 1024);
        self.steps = (self.steps << room.ilog2()).min(self.about.most_steps);
    }

    /// Brings its launches to their full length, for a test whose speed or power matters from its first round.
    pub fn calibrate(&mut self, memory: &mut CardMemory<'_>, seed: u64) -> Result<Round, Ending> {
        let mut found = Round::default();
        let mut rounds_at_this_length = 0;
        for _ in 0..CALIBRATION_ROUNDS {
            let steps_before = self.steps;
            found.follow_with(self.round(memory, seed))?;
            rounds_at_this_length = if self.steps == steps_before {
                rounds_at_this_length + 1
            } else {
                0
            };
            // One round that seems long enough may have been a stall of the host.
            if rounds_at_this_length == 2 {
                break;
            }
        }
        Ok(found)
    }

    /// One batch that keeps the card busy for about `time`. It need not reach every SM.
    pub fn burn(
        &mut self,
        memory: &mut CardMemory<'_>,
        time: Duration,
        seed: u64,
    ) -> Result<Round, Ending> {
        let (steps, wanted) = self.lasting(time);
        let (slice, launches) = self.borrow(memory, wanted, seed)?;
        let mut count = Count::new(self.test());
        let batch = self.open(&mut memory.card, slice.address, launches, seed, steps)?;
        self.cast(&mut memory.card, batch, launches, &mut count)?;
        self.conclude(count, memory, slice, seed)
    }

    /// Keeps the card busy and touches no memory but `ballots`, which holds one launch's.
    pub fn burn_in_place(
        &mut self,
        card: &mut Card<'_>,
        ballots: u64,
        time: Duration,
        seed: u64,
    ) -> Result<Round, Ending> {
        let began = Instant::now();
        let mut count = Count::new(self.test());
        for number in (0..).take_while(|_| began.elapsed() < time) {
            let batch = self.open(card, ballots, 1, derive(seed, number), self.steps)?;
            self.cast(card, batch, 1, &mut count)?;
        }
        if count.lacks_majority {
            self.split_vote(count.round)
        } else {
            Ok(count.round)
        }
    }

    /// A tile of a product passes through three SMs: for its inputs, itself and its check.
    /// A ballot passes through one, so after a wrong product the vote says which is at fault, if it can.
    pub fn name_the_sm(
        &mut self,
        product: &mut Round,
        memory: &mut CardMemory<'_>,
        seed: u64,
    ) -> Result<(), Ending> {
        if product.samples.iter().any(is_unnamed) {
            let odd = match self.round(memory, seed) {
                Err(ending) if ending.kind() == ending::Kind::ToolFailed => Vec::new(),
                vote => vote?.samples,
            };
            if !odd.is_empty() {
                product.samples.retain(|sample| !is_unnamed(sample));
                product.merge(Round {
                    samples: odd,
                    ..Round::default()
                });
            }
        }
        Ok(())
    }
}

/// A wrong product that no vote has put down to a unit.
pub fn is_unnamed(sample: &Miscompare) -> bool {
    sample.site() == miscompare::Site::Compute && sample.part() == Test::Unspecified
}
