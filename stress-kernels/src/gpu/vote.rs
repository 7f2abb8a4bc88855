//! The vote between SMs: all do the same work, and the host's own answer says who is odd.

use std::collections::BTreeSet;
use std::time::Instant;

use bytemuck::{Pod, Zeroable};
use fleet_proto::{Ending, Miscompare, miscompare};

use super::LONGEST_LAUNCH;
use super::card::{Card, Kernel};
use super::memory::CardMemory;
use crate::round::{Round, unproven, wrong_everywhere};
use crate::{chain, host};

const PTX: &str = include_str!("../../ptx/vote.ptx");
/// Four warps a block and four blocks an SM reach each of an SM's four schedulers.
const THREADS: u32 = 128;
const BLOCKS_PER_SM: usize = 4;
/// The host takes a few milliseconds for this many.
const MAX_STEPS: u32 = 1 << 17;
const MAX_LAUNCHES: usize = 32;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Ballot {
    digest: u32,
    steps: u32,
    sm_before: u32,
    sm_after: u32,
}

pub struct Vote {
    kernel: Kernel,
    sm_count: usize,
    steps: u32,
}

impl Vote {
    pub fn load(card: &Card<'_>) -> Result<Self, Ending> {
        let [kernel] = card.load(PTX, [c"vote_fp32"])?;
        Ok(Self { kernel, sm_count: card.sm_count()? as usize, steps: 8 })
    }

    pub fn calibrate(&mut self, memory: &mut CardMemory<'_>, seed: u64) -> Result<Round, Ending> {
        let mut found = Round::default();
        while self.steps < MAX_STEPS {
            self.steps *= 2;
            let began = Instant::now();
            found.merge(self.round(memory, seed)?);
            if 2 * began.elapsed() > LONGEST_LAUNCH {
                break;
            }
        }
        Ok(found)
    }

    /// A tile of a product passes through three SMs: for its inputs, itself and its check.
    /// A ballot passes through one, so after a wrong product the vote says which is at fault, if it can.
    pub fn name_the_sm(
        &mut self,
        mut product: Round,
        memory: &mut CardMemory<'_>,
        seed: u64,
    ) -> Result<Round, Ending> {
        if product.samples.iter().any(|sample| sample.site() == miscompare::Site::Compute) {
            let odd = self.round(memory, seed)?.samples;
            if !odd.is_empty() {
                product.samples.retain(|sample| sample.site() == miscompare::Site::Memory);
                product.merge(Round { samples: odd, ..Round::default() });
            }
        }
        Ok(product)
    }

    /// Launches until every SM has voted.
    pub fn round(&mut self, memory: &mut CardMemory<'_>, seed: u64) -> Result<Round, Ending> {
        let blocks = self.sm_count.max(1) * BLOCKS_PER_SM;
        let warps = blocks * THREADS as usize / 32;
        let slice = memory.arena.borrow((warps * size_of::<Ballot>()) as u64, seed)?;
        let (card, mut random) = (&mut memory.card, fastrand::Rng::with_seed(seed));
        let (mut round, mut voters, mut answers) = (Round::default(), BTreeSet::new(), BTreeSet::new());
        let answer = |digest: u32, steps: u32| u64::from(steps) << 32 | u64::from(digest);

        for _ in 0..MAX_LAUNCHES {
            let planted_warp = random.usize(..warps);
            card.write(slice.address, &vec![Ballot::zeroed(); warps])?;
            card.start_timer()?;
            card.launch(
                self.kernel,
                [blocks, 1],
                THREADS,
                &[slice.address, seed, self.steps.into(), planted_warp as u64],
            )?;
            let expected = answer(host::Code::best().digest(seed, self.steps, false), self.steps);
            round.tally.busy_ns += card.stop_timer()?.as_nanos() as u64;
            round.tally.flops += chain::flops(self.steps) * warps as u64;

            for (warp, ballot) in card.read::<Ballot>(slice.address, warps)?.into_iter().enumerate() {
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
                    let site = miscompare::Site::Compute.into();
                    round.wrong(Miscompare { site, expected, got, unit, ..Miscompare::default() });
                }
            }
            if answers.len() == 1 && round.tally.wrong > 0 {
                return Err(wrong_everywhere("every SM gave the same wrong answer to the fp32 check"));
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
