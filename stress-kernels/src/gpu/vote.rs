//! The votes between SMs: all do the same work on one of their units, and the truth says who is odd.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CStr;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use fleet_proto::{Ending, Miscompare, Test, miscompare};

use super::LONGEST_LAUNCH;
use super::card::{Card, Kernel};
use super::memory::CardMemory;
use crate::round::{Round, unproven, wrong_everywhere};
use crate::tensor::Tensor;
use crate::{chain, host, truth};

const PTX: &str = include_str!("../../ptx/vote.ptx");
/// Four warps a block and four blocks an SM reach each of an SM's four schedulers.
const THREADS: u32 = 128;
const BLOCKS_PER_SM: usize = 4;
const MAX_LAUNCHES: usize = 32;
/// One bad cell spoils one ballot. This many from one SM are that SM's.
const BALLOTS_THAT_NAME_AN_SM: usize = 3;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Ballot {
    digest: u32,
    steps: u32,
    sm_before: u32,
    sm_after: u32,
}

pub struct Vote {
    test: Test,
    tensor: Option<Tensor>,
    kernel: Kernel,
    sm_count: usize,
    steps: u32,
    /// The host takes some tens of milliseconds for this many.
    most_steps: u32,
}

fn tensor_ptx(target: u32) -> &'static str {
    match target {
        80.. => include_str!("../../ptx/tensor_ampere.ptx"),
        75.. => include_str!("../../ptx/tensor_turing.ptx"),
        _ => include_str!("../../ptx/tensor_volta.ptx"),
    }
}

impl Vote {
    /// `None` if the test is no vote.
    pub fn load(card: &Card<'_>, test: Test) -> Result<Option<Self>, Ending> {
        let (name, steps, most_steps): (&CStr, _, _) = match test {
            Test::Vote => (c"vote_fp32", 8, 1 << 17),
            Test::Int => (c"vote_int", 8, 1 << 17),
            Test::Fp64 => (c"vote_fp64", 8, 1 << 16),
            Test::Special => (c"vote_special", 4, 1 << 17),
            Test::Shared => (c"vote_shared", 2, 1 << 13),
            Test::Atomics => (c"vote_atomics", 2, 1 << 14),
            Test::TensorFp16 => (c"tensor_fp16", 1, 1 << 17),
            Test::TensorBf16 => (c"tensor_bf16", 1, 1 << 17),
            Test::TensorTf32 => (c"tensor_tf32", 1, 1 << 17),
            Test::TensorInt8 => (c"tensor_int8", 1, 1 << 17),
            Test::TensorFp64 => (c"tensor_fp64", 1, 1 << 17),
            _ => return Ok(None),
        };
        let target = card.target()?;
        let tensor = Tensor::of(test, target);
        let [kernel] = card.load(if tensor.is_some() { tensor_ptx(target) } else { PTX }, [name])?;
        Ok(Some(Self { test, tensor, kernel, sm_count: card.sm_count()? as usize, steps, most_steps }))
    }

    /// `None` where the bits are not specified.
    fn truth(&self, seed: u64) -> Option<u32> {
        Some(match (self.test, self.tensor) {
            (_, Some(tensor)) => tensor.digest(seed, self.steps),
            (Test::Int, _) => truth::integers(seed, self.steps),
            (Test::Fp64, _) => truth::fp64(seed, self.steps),
            (Test::Shared, _) => truth::shared_memory(seed, self.steps),
            (Test::Atomics, _) => truth::atomics(seed, self.steps),
            (Test::Special, _) => return None,
            _ => host::Code::best().digest(seed, self.steps, false),
        })
    }

    /// Of one warp.
    fn flops(&self) -> u64 {
        let of_chain = matches!(self.test, Test::Vote | Test::Fp64).then(|| chain::flops(self.steps));
        self.tensor.map(|tensor| tensor.flops(self.steps)).or(of_chain).unwrap_or(0)
    }

    fn blocks(&self) -> usize {
        self.sm_count.max(1) * BLOCKS_PER_SM
    }

    /// Each round that is short makes the next longer, up to what a display's watchdog allows.
    pub fn growing_round(&mut self, memory: &mut CardMemory<'_>, seed: u64) -> Result<Round, Ending> {
        let began = Instant::now();
        let round = self.round(memory, seed)?;
        let room = (LONGEST_LAUNCH.div_duration_f32(began.elapsed()) as u32).clamp(1, 1024);
        self.steps = (self.steps << room.ilog2()).min(self.most_steps);
        Ok(round)
    }

    /// Keeps the card busy without touching its memory.
    pub fn idle_hot(&self, card: &mut Card<'_>, wait: Duration) -> Result<(), Ending> {
        let began = Instant::now();
        while began.elapsed() < wait {
            card.launch(self.kernel, [self.blocks(), 1], THREADS, &[0, 0, self.steps.into(), 0])?;
            card.finish()?;
        }
        Ok(())
    }

    /// A tile of a product passes through three SMs: for its inputs, itself and its check.
    /// A ballot passes through one, so after a wrong product the vote says which is at fault, if it can.
    pub fn name_the_sm(
        &self,
        product: &mut Round,
        memory: &mut CardMemory<'_>,
        seed: u64,
    ) -> Result<(), Ending> {
        let unnamed = |sample: &Miscompare| {
            sample.site() == miscompare::Site::Compute && sample.part() == Test::Unspecified
        };
        if product.samples.iter().any(unnamed) {
            let odd = self.round(memory, seed)?.samples;
            if !odd.is_empty() {
                product.samples.retain(|sample| !unnamed(sample));
                product.merge(Round { samples: odd, ..Round::default() });
            }
        }
        Ok(())
    }

    /// Launches until every SM has voted.
    fn round(&self, memory: &mut CardMemory<'_>, seed: u64) -> Result<Round, Ending> {
        let warps = self.blocks() * THREADS as usize / 32;
        let slice = memory.arena.borrow((warps * size_of::<Ballot>()) as u64, seed)?;
        let (card, mut random, mut truth) = (&mut memory.card, fastrand::Rng::with_seed(seed), None);
        let (mut round, mut voters, mut answers) = (Round::default(), BTreeSet::new(), BTreeSet::new());
        let answer = |digest: u32, steps: u32| u64::from(steps) << 32 | u64::from(digest);

        for _ in 0..MAX_LAUNCHES {
            let planted_warp = random.usize(..warps);
            card.write(slice.address, &vec![Ballot::zeroed(); warps])?;
            card.start_timer()?;
            card.launch(
                self.kernel,
                [self.blocks(), 1],
                THREADS,
                &[slice.address, seed, self.steps.into(), planted_warp as u64],
            )?;
            card.mark_time()?;
            let truth = *truth.get_or_insert_with(|| self.truth(seed));
            round.tally.busy_ns += card.marked_time()?.as_nanos() as u64;
            round.tally.flops += self.flops() * warps as u64;

            let ballots = card.read::<Ballot>(slice.address, warps)?;
            let expected =
                answer(truth.unwrap_or_else(|| commonest(ballots.iter().map(|it| it.digest)).0), self.steps);
            for (warp, ballot) in ballots.into_iter().enumerate() {
                let got = answer(ballot.digest, ballot.steps);
                if warp == planted_warp {
                    round.planted(got != expected);
                    continue;
                }
                // A warp that was moved to another SM, or never ran, speaks for none.
                let unit = Some(ballot.sm_before).filter(|&sm| sm == ballot.sm_after && ballot.steps > 0);
                voters.extend(unit);
                answers.insert(got);
                round.tally.checked += 1;
                if got != expected {
                    let (site, part) = (miscompare::Site::Compute.into(), self.test.into());
                    round.wrong(Miscompare { site, part, expected, got, unit, ..Miscompare::default() });
                }
            }
            if answers.len() == 1 && round.tally.wrong > 0 {
                return Err(wrong_everywhere(format!(
                    "every SM gave the same wrong answer to the {} check",
                    self.test.unit()
                )));
            }
            let of_one_sm = commonest(round.samples.iter().filter_map(|sample| sample.unit)).1;
            if of_one_sm >= BALLOTS_THAT_NAME_AN_SM && of_one_sm == round.samples.len() {
                return Ok(round);
            }
            if voters.len() >= self.sm_count || round.tally.wrong > 0 {
                return memory.blame_memory_first(round, slice.range(), seed);
            }
        }
        Err(unproven(format!(
            "only {} of {} SMs voted in {MAX_LAUNCHES} launches",
            voters.len(),
            self.sm_count
        )))
    }
}

/// With its count.
fn commonest(values: impl Iterator<Item = u32>) -> (u32, usize) {
    let mut counts = BTreeMap::<_, usize>::new();
    values.for_each(|value| *counts.entry(value).or_default() += 1);
    counts.into_iter().max_by_key(|it| it.1).unwrap_or_default()
}
