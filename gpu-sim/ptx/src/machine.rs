//! Runs one block at a time, each warp up to its next barrier.

use crate::arithmetic::write_masked;
use crate::program::{Access, Input, Kernel, Lanes, Operation, Unit};

const GARBAGE: u8 = 0xA5;

/// The card around the SM. An access returns false when it is out of bounds.
pub trait Device {
    fn load(&mut self, address: u64, into: &mut [u8]) -> bool;
    fn store(&mut self, address: u64, bytes: &[u8]) -> bool;
    /// Sees every arithmetic result of the lanes in `mask`, and may damage it.
    fn distort(&mut self, unit: Unit, results: &mut Lanes, mask: u32);
}

pub struct Launch<'a> {
    pub kernel: &'a Kernel,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    /// One for each of the kernel's.
    pub parameters: &'a [u64],
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Problem {
    #[error("address {0:#x} is out of bounds")]
    OutOfBounds(u64),
    #[error("address {0:#x} is misaligned")]
    Misaligned(u64),
    #[error("only part of a warp reached an instruction that needs all of it")]
    Diverged,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("PTX line {line}, block {block}, thread {thread}: {problem}")]
pub struct Fault {
    pub problem: Problem,
    pub line: usize,
    pub block: u64,
    pub thread: usize,
}

/// The work done, from which a card's time is modelled.
#[derive(Clone, Copy, Default)]
pub struct Effort {
    pub warp_instructions: u64,
    pub global_bytes: u64,
    /// Of those instructions, the fused multiply-adds in fp32.
    pub fused_instructions: u64,
    /// Counted as the fp16 operations that take as long.
    pub tensor_flops: u64,
}

#[derive(Default)]
struct Warp {
    slots: Vec<Lanes>,
    flags: Vec<u32>,
    /// The lanes that wait at each address. The lowest address runs first, so that they reconverge.
    groups: Vec<(usize, u32)>,
}

/// Registers and shared memory, kept from launch to launch. Neither starts at zero.
#[derive(Default)]
pub struct Machine {
    warps: Vec<Warp>,
    shared: Vec<u8>,
    pub effort: Effort,
}

fn coordinate(index: u64, size: [u32; 3], axis: usize) -> u64 {
    index
        / size[..axis]
            .iter()
            .map(|&side| u64::from(side))
            .product::<u64>()
        % u64::from(size[axis])
}

fn lanes(mask: u32) -> impl Iterator<Item = usize> {
    (0..32).filter(move |lane| mask >> lane & 1 == 1)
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
        let threads = launch.block.iter().product::<u32>() as usize;
        let warps = threads.div_ceil(32);
        self.warps
            .resize_with(self.warps.len().max(warps), Warp::default);
        self.shared.clear();
        self.shared.resize(kernel.shared_bytes, GARBAGE);
        for (index, warp) in self.warps[..warps].iter_mut().enumerate() {
            warp.slots.resize(
                warp.slots.len().max(kernel.slots),
                [u32::from_le_bytes([GARBAGE; 4]).into(); 32],
            );
            warp.flags.resize(warp.flags.len().max(kernel.flags), 0);
            warp.groups = vec![(0, !0 >> (32 - (threads - 32 * index).min(32)))];
            for &(slot, input) in &kernel.inputs {
                warp.slots[slot] = match input {
                    Input::ThreadId(axis) => std::array::from_fn(|lane| {
                        coordinate((32 * index + lane) as u64, launch.block, axis)
                    }),
                    Input::Constant(value) => [value; 32],
                    Input::Parameter(index) => [launch.parameters[index]; 32],
                    Input::BlockSize(axis) => [launch.block[axis].into(); 32],
                    Input::BlockId(axis) => [coordinate(block, launch.grid, axis); 32],
                    Input::GridSize(axis) => [launch.grid[axis].into(); 32],
                    Input::SmId => [sm.into(); 32],
                };
            }
        }

        let mut memory = Memory {
            device,
            shared: &mut self.shared,
            effort: &mut self.effort,
        };
        while self.warps[..warps]
            .iter()
            .any(|warp| !warp.groups.is_empty())
        {
            // The order changes from block to block, so that a missing barrier shows.
            for index in (0..warps).map(|turn| (turn + block as usize) % warps) {
                let fault = |(address, lane, problem): Stop| Fault {
                    problem,
                    line: kernel.code[address].line,
                    block,
                    thread: 32 * index + lane,
                };
                self.warps[index]
                    .run_to_barrier(kernel, &mut memory)
                    .map_err(fault)?;
            }
        }
        Ok(())
    }
}

/// The address, the lane, and what went wrong.
type Stop = (usize, usize, Problem);

impl Warp {
    fn wait(&mut self, address: usize, mask: u32) {
        match self.groups.iter_mut().find(|group| group.0 == address) {
            Some(group) => group.1 |= mask,
            None if mask != 0 => self.groups.push((address, mask)),
            None => {}
        }
    }

    fn run_to_barrier<D: Device>(
        &mut self,
        kernel: &Kernel,
        memory: &mut Memory<'_, D>,
    ) -> Result<(), Stop> {
        while let Some(&(first, first_mask)) = self.groups.first() {
            let alone = self.groups.len() == 1;
            let ready =
                self.groups.iter().enumerate().filter(|(_, group)| {
                    alone || !kernel.code[group.0].operation.needs_whole_warp()
                });
            let stuck = (
                first,
                first_mask.trailing_zeros() as usize,
                Problem::Diverged,
            );
            let (mut address, active) = self
                .groups
                .swap_remove(ready.min_by_key(|(_, group)| group.0).ok_or(stuck)?.0);
            loop {
                let instruction = &kernel.code[address];
                let mask = active
                    & instruction.guard.map_or(!0, |(flag, wanted)| {
                        if wanted {
                            self.flags[flag]
                        } else {
                            !self.flags[flag]
                        }
                    });
                memory.effort.warp_instructions += 1;
                match instruction.operation {
                    Operation::Branch(_) | Operation::Return if mask == 0 => address += 1,
                    Operation::Branch(target) if mask == active => address = target,
                    Operation::Branch(target) => {
                        self.wait(target, mask);
                        self.wait(address + 1, active & !mask);
                        break;
                    }
                    Operation::Return => {
                        self.wait(address + 1, active & !mask);
                        break;
                    }
                    Operation::Barrier => {
                        self.wait(address + 1, active);
                        return Ok(());
                    }
                    ref operation => {
                        self.execute(operation, mask, memory)
                            .map_err(|(lane, problem)| (address, lane, problem))?;
                        address += 1;
                    }
                }
                if !alone {
                    self.wait(address, active);
                    break;
                }
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn execute<D: Device>(
        &mut self,
        operation: &Operation,
        mask: u32,
        memory: &mut Memory<'_, D>,
    ) -> Result<(), (usize, Problem)> {
        let slots = &mut self.slots[..];
        let flags = &mut self.flags[..];
        macro_rules! sized {
            ($function:ident, $access:expr) => {
                match ($access.element_bytes, $access.elements) {
                    (4, 1) => memory.$function::<4, 4>($access, slots, mask),
                    (4, 2) => memory.$function::<4, 8>($access, slots, mask),
                    (4, _) => memory.$function::<4, 16>($access, slots, mask),
                    (_, 1) => memory.$function::<8, 8>($access, slots, mask),
                    (_, _) => memory.$function::<8, 16>($access, slots, mask),
                }?
            };
        }
        match *operation {
            Operation::Compute {
                function,
                unit,
                to,
                from,
            } => {
                function.apply(slots, to, from, mask);
                memory.effort.fused_instructions +=
                    u64::from(unit == Some(Unit::Fp32 { fused: true }));
                if let Some(unit) = unit {
                    memory.device.distort(unit, &mut slots[to], mask);
                }
            }
            Operation::Compare { function, to, from } => {
                flags[to] =
                    flags[to] & !mask | function.apply(&slots[from[0]], &slots[from[1]]) & mask;
            }
            Operation::Logic { function, to, from } => {
                flags[to] = flags[to] & !mask | function(flags[from[0]], flags[from[1]]) & mask
            }
            Operation::Select { to, from, flag } => {
                let chosen = std::array::from_fn(|lane| {
                    slots[from[(!flags[flag] >> lane & 1) as usize]][lane]
                });
                write_masked(&mut slots[to], &chosen, mask);
            }
            Operation::Load(ref access) => {
                sized!(load, access);
                for &slot in access.values[..access.elements]
                    .iter()
                    .filter(|_| access.shared)
                {
                    memory.device.distort(Unit::Shared, &mut slots[slot], mask);
                }
            }
            Operation::Store(ref access) => sized!(store, access),
            Operation::Atomic {
                function,
                to,
                ref access,
            } => {
                for lane in lanes(mask) {
                    let address = slots[access.base][lane].wrapping_add(access.offset);
                    let mut old = [0; 8];
                    memory
                        .read(access.shared, address, &mut old[..access.element_bytes])
                        .map_err(|problem| (lane, problem))?;
                    let new = function(u64::from_le_bytes(old), slots[access.values[0]][lane])
                        .to_le_bytes();
                    memory
                        .write(access.shared, address, &new[..access.element_bytes])
                        .map_err(|problem| (lane, problem))?;
                    slots[to][lane] = u64::from_le_bytes(old);
                }
            }
            Operation::Butterfly { .. } | Operation::Mma(_) if mask != !0 => {
                return Err((mask.trailing_zeros() as usize, Problem::Diverged));
            }
            Operation::Butterfly {
                to,
                value,
                distance,
            } => {
                slots[to] = std::array::from_fn(|lane| {
                    slots[value][lane ^ (slots[distance][lane] as usize & 31)]
                });
            }
            Operation::Mma(ref mma) => {
                mma.apply(slots);
                memory.effort.tensor_flops += mma.fp16_flops();
                for &slot in &mma.registers[0][..mma.sizes()[0]] {
                    memory.device.distort(
                        Unit::Tensor {
                            bits: mma.register_bits(),
                        },
                        &mut slots[slot],
                        mask,
                    );
                }
            }
            // The caller has dealt with these.
            Operation::Branch(_) | Operation::Barrier | Operation::Return => {}
        }
        Ok(())
    }
}

struct Memory<'a, D> {
    device: &'a mut D,
    shared: &'a mut [u8],
    effort: &'a mut Effort,
}

#[inline(always)]
fn checked(address: u64, bytes: usize, in_bounds: impl FnOnce() -> bool) -> Result<(), Problem> {
    if !address.is_multiple_of(bytes as u64) {
        return Err(Problem::Misaligned(address));
    }
    if in_bounds() {
        Ok(())
    } else {
        Err(Problem::OutOfBounds(address))
    }
}

impl<D: Device> Memory<'_, D> {
    #[inline(always)]
    fn shared_cells(&mut self, address: u64, bytes: usize) -> Option<&mut [u8]> {
        self.shared.get_mut(address as usize..)?.get_mut(..bytes)
    }

    #[inline(always)]
    fn read(&mut self, shared: bool, address: u64, into: &mut [u8]) -> Result<(), Problem> {
        checked(address, into.len(), || match shared {
            true => self
                .shared_cells(address, into.len())
                .map(|cells| into.copy_from_slice(cells))
                .is_some(),
            false => self.device.load(address, into),
        })
    }

    #[inline(always)]
    fn write(&mut self, shared: bool, address: u64, bytes: &[u8]) -> Result<(), Problem> {
        checked(address, bytes.len(), || match shared {
            true => self
                .shared_cells(address, bytes.len())
                .map(|cells| cells.copy_from_slice(bytes))
                .is_some(),
            false => self.device.store(address, bytes),
        })
    }

    fn count(&mut self, access: &Access, mask: u32) {
        let bytes = if access.shared {
            0
        } else {
            access.element_bytes * access.elements
        };
        self.effort.global_bytes += bytes as u64 * u64::from(mask.count_ones());
    }

    fn load<const ELEMENT: usize, const BYTES: usize>(
        &mut self,
        access: &Access,
        slots: &mut [Lanes],
        mask: u32,
    ) -> Result<(), (usize, Problem)> {
        let mut loaded = [[0; BYTES]; 32];
        for lane in lanes(mask) {
            let address = slots[access.base][lane].wrapping_add(access.offset);
            self.read(access.shared, address, &mut loaded[lane])
                .map_err(|problem| (lane, problem))?;
        }
        for element in 0..BYTES / ELEMENT {
            let values = std::array::from_fn(|lane| {
                let mut word = [0; 8];
                word[..ELEMENT].copy_from_slice(&loaded[lane][element * ELEMENT..][..ELEMENT]);
                u64::from_le_bytes(word)
            });
            write_masked(&mut slots[access.values[element]], &values, mask);
        }
        self.count(access, mask);
        Ok(())
    }

    fn store<const ELEMENT: usize, const BYTES: usize>(
        &mut self,
        access: &Access,
        slots: &[Lanes],
        mask: u32,
    ) -> Result<(), (usize, Problem)> {
        for lane in lanes(mask) {
            let mut bytes = [0; BYTES];
            for (part, slot) in bytes.chunks_exact_mut(ELEMENT).zip(access.values) {
                part.copy_from_slice(&slots[slot][lane].to_le_bytes()[..ELEMENT]);
            }
            let address = slots[access.base][lane].wrapping_add(access.offset);
            self.write(access.shared, address, &bytes)
                .map_err(|problem| (lane, problem))?;
        }
        self.count(access, mask);
        Ok(())
    }
}
