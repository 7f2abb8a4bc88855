//! The compute tests of one task: its votes and its products, and which of them this node's software cannot run.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::time::{Duration, Instant};

use fleet_proto::ending::Kind;
use fleet_proto::{Ending, Gpu, Test};

use super::card::Card;
use super::cublas::Cublas;
use super::heater::Work;
use super::matmul::Matmul;
use super::memory::CardMemory;
use super::vote::Vote;
use super::vote_kernels::{self, VoteKernel};
use crate::pattern::derive;
use crate::product::Format;
use crate::round::{Round, unproven};

/// The units that our own product passes through, the one that also makes addresses first.
const UNITS_OF_A_PRODUCT: [Test; 3] = [Test::Int, Test::Vote, Test::Shared];

pub struct Compute {
    /// A test of the tensor cores may have one for each format.
    votes: BTreeMap<Test, Vec<Vote>>,
    /// Under `Matmul`, `Cublas` and `TensorFp8`.
    products: BTreeMap<Test, Matmul>,
    /// The hottest vote, for heat, retention and pulses.
    pub burner: Option<Vote>,
    /// The products that are to be asked of cuBLAS.
    of_cublas: Vec<(Test, Format)>,
    pub skipped: BTreeMap<Test, String>,
}

fn load(card: &Card<'_>, about: VoteKernel) -> Result<Vote, Ending> {
    let name = CString::new(about.name.clone()).unwrap_or_default();
    let [kernel] = card.load(about.module.ptx, [&name])?;
    Vote::new(card, about, kernel)
}

impl Compute {
    /// Loads our own kernels for these tests, and those that would name the SM behind a wrong product.
    pub fn load(card: &Card<'_>, gpu: &Gpu, tests: &[Test]) -> Result<Self, Ending> {
        let has = |wanted: &[Test]| tests.iter().any(|test| wanted.contains(test));
        let cuda_version = super::driver::cuda_version()?;
        let mut compute = Self {
            votes: BTreeMap::new(),
            products: BTreeMap::new(),
            burner: None,
            of_cublas: Vec::new(),
            skipped: BTreeMap::new(),
        };
        if has(&[Test::Heat, Test::Matmul]) {
            compute
                .products
                .insert(Test::Matmul, Matmul::in_fp32(card)?);
        }
        if has(&[Test::Heat, Test::Cublas]) && Test::Cublas.applies_to(gpu) {
            compute.of_cublas.push((Test::Cublas, Format::Bf16));
        }
        if has(&[Test::TensorFp8]) && !vote_kernels::has_fp8_instruction(gpu.target()) {
            compute.of_cublas.push((Test::TensorFp8, Format::Fp8));
        }
        if has(&[Test::Heat, Test::Retention, Test::Pulse]) {
            compute.burner = Some(load(card, vote_kernels::hottest(gpu, cuda_version))?);
        }

        let mut wanted = tests.to_vec();
        if !compute.products.is_empty() || !compute.of_cublas.is_empty() {
            wanted.extend(UNITS_OF_A_PRODUCT);
        }
        if !compute.of_cublas.is_empty() {
            wanted.push(Test::TensorBf16);
        }
        wanted.sort();
        wanted.dedup();
        for test in wanted {
            for about in vote_kernels::of(test, gpu) {
                let least = about.module.least_cuda;
                if least > cuda_version {
                    let reason = format!(
                        "it needs a driver for CUDA {}.{} or later",
                        least / 1000,
                        least % 1000 / 10
                    );
                    compute.skipped.insert(test, reason);
                } else {
                    compute
                        .votes
                        .entry(test)
                        .or_default()
                        .push(load(card, about)?);
                }
            }
        }
        Ok(compute)
    }

    /// Gives each of our own kernels one tiny launch, and adds what those find to `found`.
    pub fn self_check(
        &mut self,
        memory: &mut CardMemory<'_>,
        seed: u64,
        found: &mut Round,
    ) -> Result<(), Ending> {
        let mut order: Vec<_> = self.votes.keys().copied().collect();
        // The integer unit makes every other kernel's addresses.
        order.sort_by_key(|&test| test != Test::Int);
        for test in order {
            found.merge(self.round(test, memory, seed)?);
        }
        if let Some(burner) = &mut self.burner {
            found.merge(burner.round(memory, seed)?);
        }
        if let Some(matmul) = self.products.get_mut(&Test::Matmul) {
            let product = matmul.checked_product(memory, seed)?;
            found.merge(self.name_the_sm(Test::Matmul, product, memory, seed)?);
        }
        Ok(())
    }

    /// Brings the work whose speed or power matters to its full size.
    pub fn calibrate(
        &mut self,
        memory: &mut CardMemory<'_>,
        seed: u64,
        found: &mut Round,
    ) -> Result<(), Ending> {
        for vote in self
            .votes
            .get_mut(&Test::TensorFp16)
            .into_iter()
            .flatten()
            .chain(&mut self.burner)
        {
            found.merge(vote.calibrate(memory, seed)?);
        }
        if let Some(matmul) = self.products.get_mut(&Test::Matmul) {
            let products = matmul.calibrate(memory, seed)?;
            found.merge(self.name_the_sm(Test::Matmul, products, memory, seed)?);
        }
        Ok(())
    }

    pub fn wants_cublas(&self) -> bool {
        !self.of_cublas.is_empty()
    }

    pub fn do_without_cublas(&mut self, reason: &str) {
        self.skipped.extend(
            self.of_cublas
                .drain(..)
                .map(|(test, _)| (test, reason.into())),
        );
    }

    /// Has cuBLAS do ever larger products, from a tiny one up. Where that goes wrong, its tests are skipped.
    pub fn try_cublas(
        &mut self,
        memory: &mut CardMemory<'_>,
        seed: u64,
        found: &mut Round,
    ) -> Result<(), Ending> {
        let cublas = match Cublas::open(&memory.card) {
            Ok(cublas) => cublas,
            Err(why) => {
                self.do_without_cublas(&why.detail);
                return memory.card.finish();
            }
        };
        for (test, format) in std::mem::take(&mut self.of_cublas) {
            let products = Matmul::by_cublas(&memory.card, cublas, format).and_then(|matmul| {
                self.products
                    .entry(test)
                    .or_insert(matmul)
                    .calibrate(memory, seed)
            });
            found.merge(self.settle(test, products, memory, seed)?);
        }
        Ok(())
    }

    pub fn round(
        &mut self,
        test: Test,
        memory: &mut CardMemory<'_>,
        seed: u64,
    ) -> Result<Round, Ending> {
        if let Some(matmul) = self.products.get_mut(&test) {
            let product = matmul.round(memory, seed);
            return self.settle(test, product, memory, seed);
        }
        let votes = self.votes.get_mut(&test);
        let mut round = Round::default();
        for vote in votes
            .ok_or_else(|| unproven("this agent does not know one of the tests; upgrade it"))?
        {
            round.follow_with(vote.round(memory, seed))?;
        }
        Ok(round)
    }

    /// After a surprise from cuBLAS, its test is given up and nothing is blamed.
    fn settle(
        &mut self,
        test: Test,
        product: Result<Round, Ending>,
        memory: &mut CardMemory<'_>,
        seed: u64,
    ) -> Result<Round, Ending> {
        match product {
            Err(surprise) if test != Test::Matmul && surprise.kind() != Kind::Crashed => {
                // The library also fails when the card has, and then this call says so.
                memory.card.take_time()?;
                self.products.remove(&test);
                self.skipped.insert(test, surprise.detail);
                Ok(Round::default())
            }
            product => self.name_the_sm(test, product?, memory, seed),
        }
    }

    fn name_the_sm(
        &mut self,
        test: Test,
        mut product: Round,
        memory: &mut CardMemory<'_>,
        seed: u64,
    ) -> Result<Round, Ending> {
        let tensor_cores = (test != Test::Matmul).then_some(Test::TensorBf16);
        for unit in UNITS_OF_A_PRODUCT.into_iter().chain(tensor_cores) {
            for vote in self.votes.get_mut(&unit).into_iter().flatten() {
                vote.name_the_sm(&mut product, memory, seed)?;
            }
        }
        Ok(product)
    }

    pub fn can_run(&self, work: Work) -> bool {
        match work {
            Work::Cublas => self.products.contains_key(&Test::Cublas),
            Work::Tensor => self
                .burner
                .as_ref()
                .is_some_and(|vote| vote.test() == Test::TensorEntropy),
            Work::Fp32 => true,
        }
    }

    /// Keeps the SMs at that work for about `time`, or until cuBLAS drops out.
    pub fn heat(
        &mut self,
        work: Work,
        memory: &mut CardMemory<'_>,
        time: Duration,
        seed: u64,
    ) -> Result<Round, Ending> {
        let began = Instant::now();
        let mut round = Round::default();
        for seed in (0..).map(|number| derive(seed, number)) {
            round.follow_with(match (work, &mut self.burner) {
                (Work::Tensor, Some(burner)) => {
                    burner.burn(memory, time.saturating_sub(began.elapsed()), seed)
                }
                (Work::Cublas, _) => self.round(Test::Cublas, memory, seed),
                _ => self.round(Test::Matmul, memory, seed),
            })?;
            // A batch that is a little short is not worth another.
            if began.elapsed() >= time.mul_f32(0.8) || !self.can_run(work) {
                break;
            }
        }
        Ok(round)
    }
}
