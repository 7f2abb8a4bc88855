//! Which kernels a card runs for each vote, and who knows their answers.

use fleet_proto::{Gpu, Test};

use crate::ranges::{self, Precision};
use crate::tensor::Tensor;
use crate::{chain, host, truth};

const WARP: u64 = 32;
/// Driver 550 is the first to compile the instruction for fp8.
const CUDA_FOR_FP8: u32 = 12_040;

#[derive(Clone, Copy)]
pub struct Module {
    pub ptx: &'static str,
    /// The oldest driver that compiles it, where 12040 means CUDA 12.4.
    pub least_cuda: u32,
}

pub const VOTES: Module = Module {
    ptx: include_str!("../../ptx/vote.ptx"),
    least_cuda: 0,
};
const RANGES: Module = Module {
    ptx: include_str!("../../ptx/ranges.ptx"),
    least_cuda: 0,
};
const FP8: Module = Module {
    ptx: include_str!("../../ptx/tensor_fp8.ptx"),
    least_cuda: CUDA_FOR_FP8,
};

fn tensor_module(target: u32) -> Module {
    match target {
        80.. => Module {
            ptx: include_str!("../../ptx/tensor_ampere.ptx"),
            least_cuda: 11_000,
        },
        75.. => Module {
            ptx: include_str!("../../ptx/tensor_turing.ptx"),
            least_cuda: 10_020,
        },
        _ => Module {
            ptx: include_str!("../../ptx/tensor_volta.ptx"),
            least_cuda: 10_010,
        },
    }
}

#[derive(Clone, Copy)]
pub enum Referee {
    /// The bits are not specified, or the host could not keep up.
    Majority,
    /// From the seed and the steps.
    Host(fn(u64, u32) -> u32),
    Tensor(Tensor),
}

impl Referee {
    pub fn digest(self, seed: u64, steps: u32) -> Option<u32> {
        match self {
            Self::Majority => None,
            Self::Host(digest) => Some(digest(seed, steps)),
            Self::Tensor(tensor) => Some(tensor.digest(seed, steps)),
        }
    }
}

#[derive(Clone)]
pub struct VoteKernel {
    /// What its wrong ballots are filed under.
    pub test: Test,
    pub module: Module,
    pub name: String,
    pub referee: Referee,
    pub first_steps: u32,
    /// The host takes some tens of milliseconds for this many, and a fast card about ten.
    pub most_steps: u32,
    /// Of one warp.
    pub flops_a_step: u64,
}

/// On the cards between Ada and sm_120, the fp8 instruction is turned into fp16, and only cuBLAS reaches the real unit.
pub fn has_fp8_instruction(target: u32) -> bool {
    target == 89 || target >= 120
}

/// None if the test is no vote on this card.
pub fn of(test: Test, gpu: &Gpu) -> Vec<VoteKernel> {
    let plain = |name: &str, referee, first_steps, most_steps, flops_a_step| VoteKernel {
        test,
        module: VOTES,
        name: name.into(),
        referee,
        first_steps,
        most_steps,
        flops_a_step,
    };
    let of_ranges = |name, digest| VoteKernel {
        module: RANGES,
        ..plain(
            name,
            Referee::Host(digest),
            2,
            1 << 12,
            WARP * ranges::FLOPS_A_STEP,
        )
    };
    let fp32 = |seed, steps| host::Code::best().digest(seed, steps, false);
    vec![match test {
        Test::Vote => plain(
            "vote_fp32",
            Referee::Host(fp32),
            8,
            1 << 17,
            chain::flops(1),
        ),
        Test::Int => plain("vote_int", Referee::Host(truth::integers), 8, 1 << 17, 0),
        Test::Fp64 => plain(
            "vote_fp64",
            Referee::Host(truth::fp64),
            8,
            1 << 16,
            chain::flops(1),
        ),
        Test::Special => plain("vote_special", Referee::Majority, 4, 1 << 17, 0),
        Test::Shared => plain(
            "vote_shared",
            Referee::Host(truth::shared_memory),
            2,
            1 << 13,
            0,
        ),
        Test::Atomics => plain("vote_atomics", Referee::Host(truth::atomics), 2, 1 << 14, 0),
        Test::Fp32Ranges => of_ranges("ranges_fp32", |seed, steps| {
            Precision::Single.digest(seed, steps)
        }),
        Test::Fp64Ranges => of_ranges("ranges_fp64", |seed, steps| {
            Precision::Double.digest(seed, steps)
        }),
        Test::TensorEntropy => return inexact(test, "entropy", gpu),
        Test::TensorRanges => return inexact(test, "ranges", gpu),
        Test::TensorFp8 if !has_fp8_instruction(gpu.target()) => return Vec::new(),
        _ => return exact(test, gpu).into_iter().collect(),
    }]
}

fn exact(test: Test, gpu: &Gpu) -> Option<VoteKernel> {
    let tensor = Tensor::of(test, gpu.target())?;
    // The host works out every step of fp8, and one in 256 of the others.
    let (module, most_steps) = if test == Test::TensorFp8 {
        (FP8, 1 << 9)
    } else {
        (tensor_module(gpu.target()), 1 << 17)
    };
    Some(VoteKernel {
        test,
        module,
        name: test.name().replace('-', "_"),
        referee: Referee::Tensor(tensor),
        first_steps: 1,
        most_steps,
        flops_a_step: tensor.flops(1),
    })
}

/// One for each floating-point format of the card's tensor cores, with fp16 first.
fn inexact(test: Test, inputs: &str, gpu: &Gpu) -> Vec<VoteKernel> {
    let formats = [
        Test::TensorFp16,
        Test::TensorBf16,
        Test::TensorTf32,
        Test::TensorFp64,
    ];
    let twins = formats
        .into_iter()
        .filter(|format| format.applies_to(gpu))
        .filter_map(|format| exact(format, gpu));
    let vary = |twin: VoteKernel| VoteKernel {
        test,
        name: format!("{}_{inputs}", twin.name),
        referee: Referee::Majority,
        ..twin
    };
    twins.map(vary).collect()
}

/// The vote that draws the most power. It needs no answer from the host, and no memory but its ballots.
pub fn hottest(gpu: &Gpu, cuda_version: u32) -> VoteKernel {
    let on_tensor_cores = of(Test::TensorEntropy, gpu).into_iter().next();
    on_tensor_cores
        .filter(|kernel| kernel.module.least_cuda <= cuda_version)
        .unwrap_or_else(|| VoteKernel {
            test: Test::Vote,
            module: VOTES,
            name: "vote_fused".into(),
            referee: Referee::Majority,
            first_steps: 1,
            most_steps: 1 << 17,
            flops_a_step: 2 * 32 * WARP,
        })
}
