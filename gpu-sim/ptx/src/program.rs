//! A module, decoded. Immediates, parameters and special registers are slots like any register.

use crate::arithmetic::{Comparison, Lanewise};
use crate::tensor::Mma;

/// One register's value in each lane of a warp. A 32-bit value is kept zero-extended.
pub type Lanes = [u64; 32];
/// The index of a register, or of an input that is kept like one.
pub type Slot = usize;
/// The index of a predicate register, which has one bit for each lane.
pub type Flag = usize;

/// The mask that has all 32 lanes.
pub const WHOLE_WARP: u32 = u32::MAX;

/// The lanes that a mask has.
pub fn lanes(mask: u32) -> impl Iterator<Item = usize> {
    (0..32).filter(move |lane| (mask >> lane) & 1 == 1)
}

/// The kernels of one PTX file.
pub struct Module {
    /// The PTX version that it states, where 60 is 6.0.
    pub version: u32,
    /// The architecture that it states, where 50 is sm_50.
    pub target: u32,
    /// Its kernels, in the order of the file.
    pub kernels: Vec<Kernel>,
}

/// One entry point of a module.
#[derive(Default)]
pub struct Kernel {
    /// The name by which it is looked up.
    pub name: String,
    /// The size of each of its parameters.
    pub parameter_bytes: Vec<usize>,
    /// The most threads that a block may have, if it states that.
    pub max_threads: Option<u32>,
    /// How much shared memory a block takes.
    pub shared_bytes: usize,
    pub(crate) code: Vec<Instruction>,
    /// How many slots a warp needs.
    pub(crate) slots: usize,
    /// How many predicate registers a warp needs.
    pub(crate) flags: usize,
    /// The slots that are filled before a block starts, and with what.
    pub(crate) inputs: Vec<(Slot, Input)>,
}

impl Kernel {
    /// Whether it has an instruction for the tensor cores.
    pub fn has_matrix_products(&self) -> bool {
        let mut code = self.code.iter();
        code.any(|instruction| matches!(instruction.operation, Operation::Mma(_)))
    }
}

/// What a slot holds before a block starts. An axis is 0 for x, 1 for y and 2 for z.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Input {
    /// An immediate, or the address of a shared variable.
    Constant(u64),
    /// The kernel's parameter with this index.
    Parameter(usize),
    /// `%tid`, along this axis.
    ThreadId(usize),
    /// `%ntid`, along this axis.
    BlockSize(usize),
    /// `%ctaid`, along this axis.
    BlockId(usize),
    /// `%nctaid`, along this axis.
    GridSize(usize),
    /// `%smid`, the id of the SM.
    SmId,
}

/// The part of an SM that produced a result.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unit {
    /// Integer arithmetic and logic.
    Int {
        /// The width of the result.
        bits: u32,
    },
    /// Single-precision arithmetic.
    Fp32 {
        /// Whether it is a fused multiply-add.
        fused: bool,
    },
    /// Double-precision arithmetic.
    Fp64,
    /// The special functions, such as the sine and the reciprocal.
    Special,
    /// The tensor cores.
    Tensor {
        /// The width of the result.
        bits: u32,
    },
    /// Shared memory, whose result is what a load gives.
    Shared,
}

/// The predicate that a lane must have set, or clear, to run an instruction.
#[derive(Clone, Copy)]
pub struct Guard {
    /// The predicate register.
    pub flag: Flag,
    /// Whether it must be clear.
    pub is_negated: bool,
}

/// One statement of a kernel.
pub struct Instruction {
    /// Its line in the module, counted from 1.
    pub line: usize,
    /// The predicate that it runs under, if any.
    pub guard: Option<Guard>,
    /// What it does.
    pub operation: Operation,
}

/// The memory that a load, a store or an atomic operation reaches.
#[derive(Clone, Copy)]
pub struct Access {
    /// Whether that is shared memory, and not global memory.
    pub shared: bool,
    /// The slot that holds the address.
    pub base: Slot,
    /// The constant that is added to the address.
    pub offset: u64,
    /// The size of one element, which is 4 or 8.
    pub element_bytes: usize,
    /// How many elements a lane moves at once.
    pub elements: usize,
    /// The slot of each of those elements.
    pub values: [Slot; 4],
}

impl Access {
    /// The address that one lane reaches.
    #[inline(always)]
    pub fn address(&self, slots: &[Lanes], lane: usize) -> u64 {
        slots[self.base][lane].wrapping_add(self.offset)
    }
}

/// What an instruction does. It writes the register `to`, and reads those in `from`.
pub enum Operation {
    /// Arithmetic or a move. A move has no unit, so no fault damages it.
    Compute {
        function: Lanewise,
        unit: Option<Unit>,
        to: Slot,
        from: [Slot; 3],
    },
    /// `setp`, which compares two registers into a predicate.
    Compare {
        function: Comparison,
        to: Flag,
        from: [Slot; 2],
    },
    /// `and.pred` or `or.pred`, which combine two predicates.
    Logic {
        function: fn(u32, u32) -> u32,
        to: Flag,
        from: [Flag; 2],
    },
    /// `selp`, which takes the first register where the flag is set, and else the second.
    Select {
        to: Slot,
        from: [Slot; 2],
        flag: Flag,
    },
    /// A load from global or shared memory.
    Load(Access),
    /// A store to global or shared memory.
    Store(Access),
    /// A matrix product on the tensor cores.
    Mma(Box<Mma>),
    /// `atom`, which changes memory by the function, and gives the old value.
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
    /// A jump to the instruction with this index.
    Branch(usize),
    /// `bar.sync 0`, at which the warps of a block wait for each other.
    Barrier,
    /// The end of the thread.
    Return,
}

impl Operation {
    /// Whether all the lanes of a warp must reach it together.
    pub fn needs_whole_warp(&self) -> bool {
        matches!(self, Self::Barrier | Self::Butterfly { .. } | Self::Mma(_))
    }
}
