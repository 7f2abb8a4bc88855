//! A module, decoded. Immediates, parameters and special registers are slots like any register.

use crate::arithmetic::{Comparison, Lanewise};

use crate::tensor::Mma;

pub type Lanes = [u64; 32];
pub type Slot = usize;
/// A predicate register: one bit a lane.
pub type Flag = usize;

pub struct Module {
    /// 6.0 is 60.
    pub version: u32,
    /// sm_50 is 50.
    pub target: u32,
    pub kernels: Vec<Kernel>,
}

#[derive(Default)]
pub struct Kernel {
    pub name: String,
    pub parameter_bytes: Vec<usize>,
    pub max_threads: Option<u32>,
    pub shared_bytes: usize,
    pub(crate) code: Vec<Instruction>,
    pub(crate) slots: usize,
    pub(crate) flags: usize,
    pub(crate) inputs: Vec<(Slot, Input)>,
}

/// What a slot holds before a block starts.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Input {
    Constant(u64),
    Parameter(usize),
    ThreadId(usize),
    BlockSize(usize),
    BlockId(usize),
    GridSize(usize),
    SmId,
}

/// The part of an SM that produced a result.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unit {
    Int {
        bits: u32,
    },
    Fp32 {
        fused: bool,
    },
    Fp64,
    Special,
    Tensor {
        bits: u32,
    },
    /// What a load from shared memory gives.
    Shared,
}

pub struct Instruction {
    pub line: usize,
    /// The predicate, and the value that it must have.
    pub guard: Option<(Flag, bool)>,
    pub operation: Operation,
}

#[derive(Clone, Copy)]
pub struct Access {
    pub shared: bool,
    pub base: Slot,
    pub offset: u64,
    pub element_bytes: usize,
    pub elements: usize,
    pub values: [Slot; 4],
}

pub enum Operation {
    Compute {
        function: Lanewise,
        unit: Option<Unit>,
        to: Slot,
        from: [Slot; 3],
    },
    Compare {
        function: Comparison,
        to: Flag,
        from: [Slot; 2],
    },
    Logic {
        function: fn(u32, u32) -> u32,
        to: Flag,
        from: [Flag; 2],
    },
    Select {
        to: Slot,
        from: [Slot; 2],
        flag: Flag,
    },
    Load(Access),
    Store(Access),
    Mma(Box<Mma>),
    Atomic {
        function: fn(u64, u64) -> u64,
        to: Slot,
        access: Access,
    },
    /// `shfl.sync.bfly` over a whole warp.
    Butterfly {
        to: Slot,
        value: Slot,
        distance: Slot,
    },
    Branch(usize),
    Barrier,
    Return,
}

impl Operation {
    pub fn needs_whole_warp(&self) -> bool {
        matches!(self, Self::Barrier | Self::Butterfly { .. } | Self::Mma(_))
    }
}
