//! How a test describes the kernel of a vote: where it is, how long it runs, and who knows its
//! answer.

use fleet_proto::Gpu;

use crate::tensor::{Tensor, TensorFormat};

/// The PTX that `cargo xtask ptx` makes of one `.cu` file.
#[derive(Clone, Copy)]
pub(crate) struct Module {
    /// The text that the driver compiles.
    pub ptx: &'static str,
    /// The oldest driver that can compile it, where 12040 means CUDA 12.4, and 0 means any.
    pub oldest_cuda: u32,
}

impl Module {
    /// The votes on every unit but the tensor cores.
    pub const VOTES: Self = Self {
        ptx: include_str!("../../ptx/vote.ptx"),
        oldest_cuda: 0,
    };

    /// The votes on floating-point values far from 1.
    pub const RANGES: Self = Self {
        ptx: include_str!("../../ptx/ranges.ptx"),
        oldest_cuda: 0,
    };

    /// The votes on the tensor cores of a card with this compute capability.
    fn tensor(target: u32) -> Self {
        match target {
            80.. => Self {
                ptx: include_str!("../../ptx/tensor_ampere.ptx"),
                oldest_cuda: 11_000,
            },
            75.. => Self {
                ptx: include_str!("../../ptx/tensor_turing.ptx"),
                oldest_cuda: 10_020,
            },
            _ => Self {
                ptx: include_str!("../../ptx/tensor_volta.ptx"),
                oldest_cuda: 10_010,
            },
        }
    }
}

/// Who decides which digest is the right one.
#[derive(Clone, Copy)]
pub(crate) enum Referee {
    /// The majority of SMs does, because the bits are not specified or the host could not keep up.
    Majority,
    /// The host does, with this function of the seed and the number of steps.
    Host(fn(u64, u32) -> u32),
    /// The host does, with its model of this tensor instruction.
    Tensor(Tensor),
}

impl Referee {
    /// The right digest, if the host knows it.
    pub fn digest(self, seed: u64, steps: u32) -> Option<u32> {
        match self {
            Self::Majority => None,
            Self::Host(digest) => Some(digest(seed, steps)),
            Self::Tensor(tensor) => Some(tensor.digest(seed, steps)),
        }
    }
}

/// A kernel that the `VOTE` macro of `cuda/vote.cuh` made.
#[derive(Clone)]
pub(crate) struct VoteKernel {
    /// The module that holds it.
    pub module: Module,
    /// Its name in that module.
    pub name: String,
    /// Who knows its right answer.
    pub referee: Referee,
    /// The steps of its first launch, which must be quick on any card. Later launches double it.
    pub first_steps: u32,
    /// The steps of its longest launch. The host should take some tens of milliseconds for this
    /// many, and a fast card about ten.
    pub most_steps: u32,
    /// The floating-point operations of one warp in one step.
    pub flops_per_step: u64,
}

impl VoteKernel {
    /// The vote on exact sums in this format, if the card has an instruction for it.
    pub fn exact_tensor(format: &'static TensorFormat, gpu: &Gpu) -> Option<Self> {
        let tensor = Tensor::new(format, gpu.target())?;
        Some(Self {
            module: Module::tensor(gpu.target()),
            name: format.kernel.into(),
            referee: Referee::Tensor(tensor),
            first_steps: 1,
            most_steps: 1 << 17,
            flops_per_step: tensor.flops_per_step(),
        })
    }
}
