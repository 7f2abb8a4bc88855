//! One warp: its registers, the paths that its lanes have taken, and what each instruction does.

use crate::arithmetic::write_masked;
use crate::machine::{Device, Problem};
use crate::memory::{LaneProblem, Memory};
use crate::program::{Guard, Kernel, Lanes, Operation, Unit, WHOLE_WARP, lanes};

/// The lanes of a warp that wait at one instruction.
#[derive(Clone, Copy)]
struct Group {
    address: usize,
    mask: u32,
}

/// Why a warp cannot go on.
pub(crate) struct Stop {
    /// The index of the instruction.
    pub address: usize,
    pub cause: LaneProblem,
}

/// The state of 32 threads.
#[derive(Default)]
pub(crate) struct Warp {
    pub slots: Vec<Lanes>,
    /// The predicate registers, each with a bit for every lane.
    pub flags: Vec<u32>,
    /// The lanes that have not returned. The lowest address runs first, so that they reconverge.
    groups: Vec<Group>,
}

fn diverged(mask: u32) -> LaneProblem {
    Problem::Diverged.in_lane(mask.trailing_zeros() as usize)
}

impl Warp {
    /// Puts its first `threads` lanes at the kernel's first instruction.
    pub fn start(&mut self, threads: usize) {
        self.groups.clear();
        self.wait(0, WHOLE_WARP >> (32 - threads));
    }

    /// Whether any of its lanes has yet to return.
    pub fn is_running(&self) -> bool {
        !self.groups.is_empty()
    }

    /// Leaves these lanes at an address, with any that are there already.
    fn wait(&mut self, address: usize, mask: u32) {
        match self
            .groups
            .iter_mut()
            .find(|group| group.address == address)
        {
            Some(group) => group.mask |= mask,
            None if mask != 0 => self.groups.push(Group { address, mask }),
            None => {}
        }
    }

    /// Takes out the group that runs next. One that needs the whole warp waits for the others, and
    /// if every group does that, the warp is stuck.
    fn take_next_group(&mut self, kernel: &Kernel) -> Result<Group, Stop> {
        let is_alone = self.groups.len() == 1;
        let can_run =
            |group: &Group| is_alone || !kernel.code[group.address].operation.needs_whole_warp();
        let groups = self.groups.iter().enumerate();
        let ready = groups.filter(|(_, group)| can_run(group));
        match ready.min_by_key(|(_, group)| group.address) {
            Some((index, _)) => Ok(self.groups.swap_remove(index)),
            None => Err(Stop {
                address: self.groups[0].address,
                cause: diverged(self.groups[0].mask),
            }),
        }
    }

    /// The lanes for which an instruction with this guard has effect.
    #[inline(always)]
    fn enabled_by(&self, guard: Option<Guard>) -> u32 {
        match guard {
            None => WHOLE_WARP,
            Some(guard) if guard.is_negated => !self.flags[guard.flag],
            Some(guard) => self.flags[guard.flag],
        }
    }

    /// Runs until the warp has passed a barrier, or all its lanes have returned.
    pub fn run_to_barrier<D: Device>(
        &mut self,
        kernel: &Kernel,
        memory: &mut Memory<'_, D>,
    ) -> Result<(), Stop> {
        while self.is_running() {
            let is_alone = self.groups.len() == 1;
            let group = self.take_next_group(kernel)?;
            let active = group.mask;
            let mut address = group.address;
            loop {
                let instruction = &kernel.code[address];
                let mask = active & self.enabled_by(instruction.guard);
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
                            .map_err(|cause| Stop { address, cause })?;
                        address += 1;
                    }
                }
                // While the warp is divided, each step may bring two groups together.
                if !is_alone {
                    self.wait(address, active);
                    break;
                }
            }
        }
        Ok(())
    }

    /// Does an operation that leaves the flow of control alone, in the lanes of `mask`.
    #[inline(always)]
    fn execute<D: Device>(
        &mut self,
        operation: &Operation,
        mask: u32,
        memory: &mut Memory<'_, D>,
    ) -> Result<(), LaneProblem> {
        let slots = &mut self.slots[..];
        let flags = &mut self.flags[..];
        /// Calls the copy of `load` or `store` that is compiled for the size of the access.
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
                let is_fused = unit == Some(Unit::Fp32 { fused: true });
                memory.effort.fused_instructions += u64::from(is_fused);
                if let Some(unit) = unit {
                    memory.device.distort(unit, &mut slots[to], mask);
                }
            }
            Operation::Compare {
                function,
                to,
                from: [left, right],
            } => {
                let holds = function.apply(&slots[left], &slots[right]);
                flags[to] = (flags[to] & !mask) | (holds & mask);
            }
            Operation::Logic {
                function,
                to,
                from: [left, right],
            } => {
                let holds = function(flags[left], flags[right]);
                flags[to] = (flags[to] & !mask) | (holds & mask);
            }
            Operation::Select { to, from, flag } => {
                let chosen = std::array::from_fn(|lane| {
                    let is_clear = (!flags[flag] >> lane) & 1;
                    slots[from[is_clear as usize]][lane]
                });
                write_masked(&mut slots[to], &chosen, mask);
            }
            Operation::Load(ref access) => {
                sized!(load, access);
                if access.shared {
                    for &slot in &access.values[..access.elements] {
                        memory.device.distort(Unit::Shared, &mut slots[slot], mask);
                    }
                }
            }
            Operation::Store(ref access) => sized!(store, access),
            Operation::Atomic {
                function,
                to,
                ref access,
            } => {
                for lane in lanes(mask) {
                    let old = memory.update(access, function, slots, lane);
                    slots[to][lane] = old.map_err(|problem| problem.in_lane(lane))?;
                }
            }
            Operation::Butterfly { .. } | Operation::Mma(_) if mask != WHOLE_WARP => {
                return Err(diverged(mask));
            }
            Operation::Butterfly {
                to,
                value,
                distance,
            } => {
                slots[to] = std::array::from_fn(|lane| {
                    let partner = lane ^ (slots[distance][lane] as usize % 32);
                    slots[value][partner]
                });
            }
            Operation::Mma(ref mma) => {
                mma.apply(slots);
                memory.effort.tensor_flops += mma.fp16_flops();
                let bits = mma.register_bits();
                let unit = Unit::Tensor { bits };
                for &slot in mma.results() {
                    memory.device.distort(unit, &mut slots[slot], mask);
                }
            }
            // The caller has dealt with these.
            Operation::Branch(_) | Operation::Barrier | Operation::Return => {}
        }
        Ok(())
    }
}
