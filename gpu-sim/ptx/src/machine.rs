//! Runs one block at a time, each warp up to its next barrier.

use crate::memory::Memory;
use crate::program::{Input, Kernel, Lanes, Unit};
use crate::warp::{Stop, Warp};

/// New registers and shared memory hold this byte, so that no kernel can count on zeroes.
const GARBAGE: u8 = 0xA5;

/// The card around the SM: its global memory, and its faults.
pub trait Device {
    /// Reads global memory, and says whether the access was in bounds.
    fn load(&mut self, address: u64, into: &mut [u8]) -> bool;
    /// Writes global memory, and says whether the access was in bounds.
    fn store(&mut self, address: u64, bytes: &[u8]) -> bool;
    /// Sees every arithmetic result of the lanes in `mask`, and may damage it.
    fn distort(&mut self, unit: Unit, results: &mut Lanes, mask: u32);
}

/// A kernel, with the shape and the parameters that it is launched with.
pub struct Launch<'a> {
    /// The kernel to run.
    pub kernel: &'a Kernel,
    /// How many blocks there are, in x, y and z.
    pub grid: [u32; 3],
    /// How many threads each block has, in x, y and z.
    pub block: [u32; 3],
    /// A value for each of the kernel's parameters.
    pub parameters: &'a [u64],
}

/// What a thread did that a real card would stop the kernel for.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Problem {
    /// It reached for an address that is not its own.
    #[error("address {0:#x} is out of bounds")]
    OutOfBounds(u64),
    /// It reached for an address that is no multiple of the size of the access.
    #[error("address {0:#x} is misaligned")]
    Misaligned(u64),
    /// Its warp was divided at a barrier, a shuffle or a matrix product.
    #[error("only part of a warp reached an instruction that needs all of it")]
    Diverged,
}

/// A problem, and where in the launch it arose.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("PTX line {line}, block {block}, thread {thread}: {problem}")]
pub struct Fault {
    /// What went wrong.
    pub problem: Problem,
    /// The instruction's line in the module, counted from 1.
    pub line: usize,
    /// The block's number in the grid.
    pub block: u64,
    /// The thread's number in the block.
    pub thread: usize,
}

/// The work done, from which a card's time is modelled.
#[derive(Clone, Copy, Default)]
pub struct Effort {
    /// How many instructions were run, each counted once for its whole warp.
    pub warp_instructions: u64,
    /// How many bytes were loaded from global memory, or stored to it.
    pub global_bytes: u64,
    /// How many of the instructions were fused multiply-adds in fp32.
    pub fused_instructions: u64,
    /// The work of the tensor cores, counted as the fp16 operations that take as long.
    pub tensor_flops: u64,
}

/// The registers and the shared memory of an SM. It is kept from launch to launch, and neither
/// starts at zero.
#[derive(Default)]
pub struct Machine {
    warps: Vec<Warp>,
    shared: Vec<u8>,
    /// The work done since the caller last reset this.
    pub effort: Effort,
}

/// One coordinate of the thread or block with this index, where x runs fastest.
fn coordinate(index: u64, size: [u32; 3], axis: usize) -> u64 {
    let stride: u64 = size[..axis].iter().copied().map(u64::from).product();
    index / stride % u64::from(size[axis])
}

impl Launch<'_> {
    /// What a slot holds when the warp with this index begins, in that block and on that SM.
    fn value_of(&self, input: Input, warp: usize, block: u64, sm: u32) -> Lanes {
        let in_every_lane = match input {
            Input::ThreadId(axis) => {
                let of_lane = |lane| coordinate((32 * warp + lane) as u64, self.block, axis);
                return std::array::from_fn(of_lane);
            }
            Input::Constant(value) => value,
            Input::Parameter(index) => self.parameters[index],
            Input::BlockSize(axis) => self.block[axis].into(),
            Input::BlockId(axis) => coordinate(block, self.grid, axis),
            Input::GridSize(axis) => self.grid[axis].into(),
            Input::SmId => sm.into(),
        };
        [in_every_lane; 32]
    }
}

impl Machine {
    /// Runs the block with this number in the grid, as if on SM `sm`.
    pub fn run_block(
        &mut self,
        launch: &Launch<'_>,
        block: u64,
        sm: u32,
        device: &mut impl Device,
    ) -> Result<(), Fault> {
        let kernel = launch.kernel;
        let warp_count = self.start_block(launch, block, sm);
        let warps = &mut self.warps[..warp_count];
        let mut memory = Memory {
            device,
            shared: &mut self.shared,
            effort: &mut self.effort,
        };
        while warps.iter().any(Warp::is_running) {
            for turn in 0..warp_count {
                // The order changes from block to block, so that a missing barrier shows.
                let index = (turn + block as usize) % warp_count;
                let outcome = warps[index].run_to_barrier(kernel, &mut memory);
                outcome.map_err(|Stop { address, cause }| Fault {
                    problem: cause.problem,
                    line: kernel.code[address].line,
                    block,
                    thread: 32 * index + cause.lane,
                })?;
            }
        }
        Ok(())
    }

    /// Makes the registers and the shared memory ready, and returns how many warps the block has.
    fn start_block(&mut self, launch: &Launch<'_>, block: u64, sm: u32) -> usize {
        let kernel = launch.kernel;
        self.shared.clear();
        self.shared.resize(kernel.shared_bytes, GARBAGE);

        let threads = launch.block.iter().product::<u32>() as usize;
        let warp_count = threads.div_ceil(32);
        if self.warps.len() < warp_count {
            self.warps.resize_with(warp_count, Warp::default);
        }
        for (index, warp) in self.warps[..warp_count].iter_mut().enumerate() {
            if warp.slots.len() < kernel.slots {
                let garbage = u32::from_le_bytes([GARBAGE; 4]).into();
                warp.slots.resize(kernel.slots, [garbage; 32]);
            }
            if warp.flags.len() < kernel.flags {
                warp.flags.resize(kernel.flags, 0);
            }
            for &(slot, input) in &kernel.inputs {
                warp.slots[slot] = launch.value_of(input, index, block, sm);
            }
            warp.start((threads - 32 * index).min(32));
        }
        warp_count
    }
}
