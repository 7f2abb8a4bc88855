//! The votes and products that one task has loaded, and which of them the node's software cannot
//! run.

use std::collections::{BTreeMap, BTreeSet};

use fleet_proto::ending::Kind;
use fleet_proto::{Ending, Gpu, Test};

use super::card::Card;
use super::cublas::Cublas;
use super::matmul::Matmul;
use super::memory::CardMemory;
use super::needs::{Needs, ProductKind};
use super::vote::Vote;
use super::vote_kernel::{Module, Referee, VoteKernel};
use crate::catalogue;
use crate::digest::LANES;
use crate::product::Format;
use crate::round::{Round, tool_failure, unknown_test};

/// The votes on the units that any product passes through. After a wrong product they are held in
/// this order. The integer unit is first because it also makes the addresses.
const UNITS_OF_A_PRODUCT: [Test; 3] = [Test::Int, Test::Vote, Test::Shared];
/// The vote on the further unit that a product by cuBLAS passes through.
const UNIT_OF_CUBLAS: Test = Test::TensorBf16;

/// The compute kernels of one task.
#[derive(Default)]
pub(crate) struct Compute {
    /// The votes of each test. A test of the tensor cores may have one for each format.
    votes: BTreeMap<Test, Vec<Vote>>,
    /// The tests whose votes must be at full length from their first round.
    timed_votes: BTreeSet<Test>,
    products: BTreeMap<Test, Matmul>,
    /// The vote that draws the most power, if a test needs it.
    burner: Option<Vote>,
    /// The products that cuBLAS has yet to be tried on, with bf16 before fp8.
    untried_cublas: BTreeSet<(Format, Test)>,
    /// The tests that cannot run, each with the reason.
    skipped: BTreeMap<Test, String>,
}

/// The needs of these tests, and of the tests that they borrow.
fn needs_of(tests: &[Test], gpu: &Gpu) -> BTreeMap<Test, Needs> {
    let mut all = BTreeMap::new();
    for &test in tests {
        let needs = catalogue::needs(test, gpu);
        for &borrowed in needs.borrows {
            all.insert(borrowed, catalogue::needs(borrowed, gpu));
        }
        all.insert(test, needs);
    }
    all
}

/// Loads the vote that draws the most power. It needs no answer from the host, and no memory but
/// that for its results.
fn load_burner(card: &Card<'_>, gpu: &Gpu, cuda_version: u32) -> Result<Vote, Ending> {
    let tensor_votes = catalogue::needs(Test::TensorEntropy, gpu).votes;
    if let Some(fp16) = tensor_votes.into_iter().next()
        && fp16.module.oldest_cuda <= cuda_version
    {
        return Vote::load(card, Test::TensorEntropy, fp16);
    }
    /// A step of `vote_fused` is 32 fused multiply-adds, which count as two operations each.
    const FLOPS_PER_LANE: u64 = 2 * 32;
    let fused = VoteKernel {
        module: Module::VOTES,
        name: "vote_fused".into(),
        referee: Referee::Majority,
        first_steps: 1,
        most_steps: 1 << 17,
        flops_per_step: FLOPS_PER_LANE * LANES,
    };
    Vote::load(card, Test::Vote, fused)
}

impl Compute {
    /// Loads our own kernels for these tests, and the votes that would trace a wrong product to
    /// its SM.
    pub fn load(card: &Card<'_>, gpu: &Gpu, tests: &[Test]) -> Result<Self, Ending> {
        let cuda_version = super::driver::cuda_version()?;
        let mut all_needs = needs_of(tests, gpu);
        let mut compute = Self::default();

        for (&test, needs) in &all_needs {
            match needs.product {
                Some(ProductKind::OwnFp32) => {
                    compute.products.insert(test, Matmul::in_fp32(card)?);
                }
                Some(ProductKind::Cublas(format)) => {
                    compute.untried_cublas.insert((format, test));
                }
                None => {}
            }
        }
        if all_needs.values().any(|needs| needs.burner) {
            compute.burner = Some(load_burner(card, gpu, cuda_version)?);
        }

        if !compute.products.is_empty() || compute.wants_cublas() {
            all_needs.extend(needs_of(&UNITS_OF_A_PRODUCT, gpu));
        }
        if compute.wants_cublas() {
            all_needs.extend(needs_of(&[UNIT_OF_CUBLAS], gpu));
        }
        for (test, needs) in all_needs {
            if needs.is_timed {
                compute.timed_votes.insert(test);
            }
            for kernel in needs.votes {
                compute.load_vote(card, test, kernel, cuda_version)?;
            }
        }
        Ok(compute)
    }

    /// Loads one vote, or skips its test if the driver is too old to compile it.
    fn load_vote(
        &mut self,
        card: &Card<'_>,
        test: Test,
        kernel: VoteKernel,
        cuda_version: u32,
    ) -> Result<(), Ending> {
        let oldest_cuda = kernel.module.oldest_cuda;
        if cuda_version < oldest_cuda {
            let major = oldest_cuda / 1000;
            let minor = oldest_cuda % 1000 / 10;
            let reason = format!("it needs a driver for CUDA {major}.{minor} or later");
            self.skipped.insert(test, reason);
        } else {
            let vote = Vote::load(card, test, kernel)?;
            self.votes.entry(test).or_default().push(vote);
        }
        Ok(())
    }

    /// Gives each of our own kernels one tiny launch, and adds what those find to `found`.
    pub fn self_check(
        &mut self,
        memory: &mut CardMemory<'_>,
        seed: u64,
        found: &mut Round,
    ) -> Result<(), Ending> {
        let mut order: Vec<Test> = self.votes.keys().copied().collect();
        // The integer unit goes first, because it makes every other kernel's addresses.
        order.sort_by_key(|&test| test != Test::Int);
        for test in order {
            found.merge(self.round(test, memory, seed)?);
        }
        if let Some(burner) = &mut self.burner {
            found.merge(burner.round(memory, seed)?);
        }
        self.on_each_product(Matmul::checked_product, memory, seed, found)
    }

    /// Brings the work whose speed or power matters to its full size, and adds what that finds to
    /// `found`.
    pub fn calibrate(
        &mut self,
        memory: &mut CardMemory<'_>,
        seed: u64,
        found: &mut Round,
    ) -> Result<(), Ending> {
        for test in &self.timed_votes {
            for vote in self.votes.get_mut(test).into_iter().flatten() {
                found.merge(vote.calibrate(memory, seed)?);
            }
        }
        if let Some(burner) = &mut self.burner {
            found.merge(burner.calibrate(memory, seed)?);
        }
        self.on_each_product(Matmul::calibrate, memory, seed, found)
    }

    /// Runs `step` on each product that is loaded so far, and adds what it finds to `found`.
    fn on_each_product(
        &mut self,
        step: fn(&mut Matmul, &mut CardMemory<'_>, u64) -> Result<Round, Ending>,
        memory: &mut CardMemory<'_>,
        seed: u64,
        found: &mut Round,
    ) -> Result<(), Ending> {
        for matmul in self.products.values_mut() {
            let mut round = step(matmul, memory, seed)?;
            trace_to_sm(&mut self.votes, matmul.is_own(), &mut round, memory, seed)?;
            found.merge(round);
        }
        Ok(())
    }

    /// Whether a test needs cuBLAS, which has not been tried yet.
    pub fn wants_cublas(&self) -> bool {
        !self.untried_cublas.is_empty()
    }

    /// Skips every test that is waiting for cuBLAS.
    pub fn do_without_cublas(&mut self, reason: &str) {
        for (_, test) in std::mem::take(&mut self.untried_cublas) {
            self.skipped.insert(test, reason.into());
        }
    }

    /// Has cuBLAS do ever larger products, from a tiny one up. Where that goes wrong, its tests are
    /// skipped.
    pub fn try_cublas(
        &mut self,
        memory: &mut CardMemory<'_>,
        seed: u64,
        found: &mut Round,
    ) -> Result<(), Ending> {
        let cublas = match Cublas::open(&memory.card) {
            Ok(cublas) => cublas,
            Err(refusal) => {
                self.do_without_cublas(&refusal.detail);
                return memory.card.finish();
            }
        };
        for (format, test) in std::mem::take(&mut self.untried_cublas) {
            let outcome = Matmul::by_cublas(&memory.card, cublas, format).and_then(|matmul| {
                let matmul = self.products.entry(test).or_insert(matmul);
                matmul.calibrate(memory, seed)
            });
            found.merge(self.judge_product(test, outcome, memory, seed)?);
        }
        Ok(())
    }

    /// Runs one round of a test: its product, or else each of its votes.
    pub fn round(
        &mut self,
        test: Test,
        memory: &mut CardMemory<'_>,
        seed: u64,
    ) -> Result<Round, Ending> {
        if let Some(matmul) = self.products.get_mut(&test) {
            let outcome = matmul.round(memory, seed);
            return self.judge_product(test, outcome, memory, seed);
        }
        let votes = self.votes.get_mut(&test).ok_or_else(unknown_test)?;
        let mut round = Round::default();
        for vote in votes {
            round.follow_with(vote.round(memory, seed))?;
        }
        Ok(round)
    }

    /// Traces a product's errors to an SM. If cuBLAS failed in any way but a crash, its test is
    /// given up instead, and nothing is blamed.
    fn judge_product(
        &mut self,
        test: Test,
        outcome: Result<Round, Ending>,
        memory: &mut CardMemory<'_>,
        seed: u64,
    ) -> Result<Round, Ending> {
        let is_own = self.products.get(&test).is_some_and(Matmul::is_own);
        match outcome {
            Ok(mut round) => {
                trace_to_sm(&mut self.votes, is_own, &mut round, memory, seed)?;
                Ok(round)
            }
            Err(failure) if is_own || failure.kind() == Kind::Crashed => Err(failure),
            Err(failure) => {
                // The library also fails when the card has crashed, and then this call says so.
                memory.card.take_time()?;
                self.products.remove(&test);
                self.skipped.insert(test, failure.detail);
                Ok(Round::default())
            }
        }
    }

    /// Whether the test's product is loaded, and has not been given up.
    pub fn has_product(&self, test: Test) -> bool {
        self.products.contains_key(&test)
    }

    /// Why the node's software cannot run the test, if it cannot.
    pub fn why_skipped(&self, test: Test) -> Option<&str> {
        self.skipped.get(&test).map(String::as_str)
    }

    /// The vote that draws the most power. It is there for a test whose needs ask for it.
    pub fn burner(&self) -> Result<&Vote, Ending> {
        self.burner.as_ref().ok_or_else(no_burner)
    }

    /// The same as [`Self::burner`], for work that also times it.
    pub fn burner_mut(&mut self) -> Result<&mut Vote, Ending> {
        self.burner.as_mut().ok_or_else(no_burner)
    }
}

fn no_burner() -> Ending {
    tool_failure("a test used the burner without asking for it")
}

/// After a wrong product, holds a vote on each unit that it passed through, until one names an SM.
fn trace_to_sm(
    votes: &mut BTreeMap<Test, Vec<Vote>>,
    is_own_product: bool,
    product: &mut Round,
    memory: &mut CardMemory<'_>,
    seed: u64,
) -> Result<(), Ending> {
    let mut units = UNITS_OF_A_PRODUCT.to_vec();
    if !is_own_product {
        units.push(UNIT_OF_CUBLAS);
    }
    for unit in units {
        for vote in votes.get_mut(&unit).into_iter().flatten() {
            vote.name_the_sm(product, memory, seed)?;
        }
    }
    Ok(())
}
