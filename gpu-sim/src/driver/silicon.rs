//! Runs a launch on a card's SMs, with their faults, and models the time that it takes.

use fleet_proto::ratings;
use ptx_interpreter::{Device, Effort, Fault, Lanes, Launch, Machine, Unit};

use super::memory::DeviceMemory;
use crate::card::CardSpec;
use crate::fault::{Chance, FaultyUnit, Kind, Values};

/// The time that a launch takes on a card of full size. It shrinks with the memory, or it would be
/// all of a launch's time.
const LAUNCH_OVERHEAD_S: f64 = 2e-6;
/// This is what four schedulers issue at 1.5 GHz.
const WARP_INSTRUCTIONS_AN_SM_SECOND: f64 = 6e9;
/// The share of its rating that a card reaches: in memory, with our own kernels, and with cuBLAS.
const MEMORY_SHARE: f64 = 0.9;
const KERNELS_SHARE: f64 = 0.65;
const LIBRARY_SHARE: f64 = 0.8;
/// cuBLAS gives this many outputs at a time to one SM.
const OUTPUTS_A_TILE: usize = 1024;
/// The bit of an fp32 result that a miscompiling driver flips.
const TOP_MANTISSA_BIT: u64 = 1 << 22;

/// The errors that ECC has seen since they were last taken.
#[derive(Default)]
pub struct Ecc {
    /// How many it has corrected.
    pub corrected: u64,
    /// Whether there was one that it could not correct.
    pub uncorrected: bool,
}

/// The SMs of one card, as one context uses them.
pub struct Silicon {
    /// What ECC has seen, for the context to take after each launch.
    pub ecc: Ecc,
    card: CardSpec,
    machine: Machine,
    random: fastrand::Rng,
    /// The SM that gets the next block. They take turns.
    next_sm: u32,
}

/// A unit of an SM that gets some of its results wrong.
struct BadUnit {
    unit: FaultyUnit,
    values: Option<Values>,
    chance: Chance,
}

/// A data line that flips its bit in some loads.
struct BadLine {
    bit: u8,
    chance: Chance,
}

/// What one block meets on its SM.
struct Sm<'a> {
    memory: &'a mut DeviceMemory,
    random: &'a mut fastrand::Rng,
    bad_units: Vec<BadUnit>,
    bad_lines: Vec<BadLine>,
    miscompiled: bool,
    /// The chance that a load has an error which ECC corrects.
    corrections: Option<Chance>,
    ecc: &'a mut Ecc,
}

impl Silicon {
    /// Each process must give another `salt`, or a retest would repeat even a rare error exactly.
    pub fn new(card: CardSpec, salt: u64) -> Self {
        let random = fastrand::Rng::with_seed(card.seed().wrapping_add(salt));
        Self {
            ecc: Ecc::default(),
            card,
            machine: Machine::default(),
            random,
            next_sm: 0,
        }
    }

    /// Runs the blocks in a random order, and returns the modelled time in seconds. `temperature`
    /// gives `None` once the context is ruined, which ends the launch.
    pub fn run(
        &mut self,
        launch: &Launch<'_>,
        memory: &mut DeviceMemory,
        temperature: impl Fn() -> Option<f64>,
    ) -> Result<f64, Fault> {
        let block_count = launch.grid.into_iter().map(u64::from).product();
        let mut blocks: Vec<u64> = (0..block_count).collect();
        self.random.shuffle(&mut blocks);
        self.machine.effort = Effort::default();
        for block in blocks {
            let Some(temperature_c) = temperature() else {
                break;
            };
            let number = self.next_sm;
            self.next_sm = (number + 1) % self.card.model.sm_count;
            memory.set_faults(self.card.acting(temperature_c));
            let mut sm = Sm {
                memory,
                random: &mut self.random,
                bad_units: Vec::new(),
                bad_lines: Vec::new(),
                miscompiled: false,
                corrections: None,
                ecc: &mut self.ecc,
            };
            for fault in self.card.acting(temperature_c) {
                sm.take_on(fault, number);
            }
            self.machine
                .run_block(launch, block, self.card.sm_id(number), &mut sm)?;
        }
        let at_full_speed =
            LAUNCH_OVERHEAD_S / self.card.scale as f64 + self.working_s(self.machine.effort);
        Ok(at_full_speed / self.card.speed(temperature().unwrap_or(0.0)))
    }

    /// The modelled time of that work. A kernel that is there to multiply is timed by that alone.
    /// At full size its start and its end would be nothing beside it, and here they would make its
    /// speed depend on its size.
    fn working_s(&self, effort: Effort) -> f64 {
        let Effort {
            warp_instructions,
            global_bytes,
            fused_instructions,
            tensor_flops,
        } = effort;
        if tensor_flops > 0 {
            return self.tensor_s(tensor_flops) / KERNELS_SHARE;
        }
        let mostly_multiplies = 4 * fused_instructions > warp_instructions;
        if mostly_multiplies {
            // Each instruction is a multiplication and an addition in each of 32 lanes.
            let flops_a_clock = ratings::fp32_flops_an_sm_clock(self.card.model.target());
            return self.computing_s(2 * 32 * fused_instructions, flops_a_clock) / KERNELS_SHARE;
        }
        let issuing_s = warp_instructions as f64
            / (WARP_INSTRUCTIONS_AN_SM_SECOND * f64::from(self.card.model.sm_count));
        issuing_s.max(self.moving_s(global_bytes))
    }

    fn tensor_s(&self, flops: u64) -> f64 {
        let model = &self.card.model;
        self.computing_s(
            flops,
            ratings::tensor_flops_an_sm_clock(model.target(), model.is_consumer()),
        )
    }

    fn computing_s(&self, flops: u64, flops_an_sm_clock: u32) -> f64 {
        let clocks_a_second = 1e6 * f64::from(self.card.profile.max_sm_mhz);
        flops as f64 / (f64::from(flops_an_sm_clock * self.card.model.sm_count) * clocks_a_second)
    }

    /// The modelled time for that many bytes to pass through the card's memory.
    pub fn moving_s(&self, bytes: u64) -> f64 {
        bytes as f64 / (1e9 * MEMORY_SHARE * f64::from(self.card.model.peak_gb_s))
    }

    /// Whether the latest launch used the tensor cores.
    pub fn used_tensor_cores(&self) -> bool {
        self.machine.effort.tensor_flops > 0
    }

    /// Lets bad tensor cores damage their share of a product of cuBLAS, and returns its modelled
    /// time. Each output is a sum of `depth` terms.
    pub fn library_product(
        &mut self,
        outputs: &mut [f32],
        depth: usize,
        temperature_c: f64,
    ) -> f64 {
        for tile in outputs.chunks_mut(OUTPUTS_A_TILE) {
            let number = self.random.u32(..self.card.model.sm_count);
            for fault in self.card.acting(temperature_c) {
                if let Kind::BadSm {
                    sm,
                    unit: FaultyUnit::Tensor,
                    rate,
                    values: None,
                } = fault
                    && sm == number
                {
                    let mut chance = Chance::new(rate, &mut self.random);
                    for output in &mut *tile {
                        if chance.fires(&mut self.random) {
                            *output = f32::from_bits(output.to_bits() ^ 1 << self.random.u32(..32));
                        }
                    }
                }
            }
        }
        self.tensor_s((2 * outputs.len() * depth) as u64)
            / LIBRARY_SHARE
            / self.card.speed(temperature_c)
    }
}

impl Device for Sm<'_> {
    #[inline(always)]
    fn load(&mut self, address: u64, into: &mut [u8]) -> bool {
        let in_bounds = self.memory.read(address, into);
        for line in &mut self.bad_lines {
            // A narrow load may not use the faulty line at all.
            let index = usize::from(line.bit / 8).checked_sub(address as usize % 8);
            if line.chance.fires(self.random)
                && let Some(byte) = index.and_then(|index| into.get_mut(index))
            {
                *byte ^= 1 << (line.bit % 8);
            }
        }
        if let Some(chance) = &mut self.corrections {
            self.ecc.corrected += u64::from(chance.fires(self.random));
        }
        self.ecc.uncorrected |= self.memory.is_poisoned(address, into.len());
        in_bounds && !self.ecc.uncorrected
    }

    #[inline(always)]
    fn store(&mut self, address: u64, bytes: &[u8]) -> bool {
        self.memory.write(address, bytes)
    }

    #[inline(always)]
    fn distort(&mut self, unit: Unit, results: &mut Lanes, mask: u32) {
        if self.miscompiled || !self.bad_units.is_empty() {
            self.damage(unit, results, mask);
        }
    }
}

impl Sm<'_> {
    /// Makes a fault of the card act on this SM, which has that number, if it is one that does.
    fn take_on(&mut self, fault: Kind, number: u32) {
        match fault {
            Kind::BadSm {
                sm,
                unit,
                rate,
                values,
            } if sm == number => {
                let chance = Chance::new(rate, self.random);
                self.bad_units.push(BadUnit {
                    unit,
                    values,
                    chance,
                });
            }
            Kind::DataLine { bit, rate } => {
                let chance = Chance::new(rate, self.random);
                self.bad_lines.push(BadLine { bit, chance });
            }
            Kind::EccCorrected { rate } => self.corrections = Some(Chance::new(rate, self.random)),
            Kind::Miscompile { .. } => self.miscompiled = true,
            _ => {}
        }
    }

    fn damage(&mut self, unit: Unit, results: &mut Lanes, mask: u32) {
        let (kind, bits) = match unit {
            Unit::Int { bits } => (FaultyUnit::Int, bits),
            Unit::Fp32 { .. } => (FaultyUnit::Fp32, 32),
            Unit::Fp64 => (FaultyUnit::Fp64, 64),
            Unit::Special => (FaultyUnit::Special, 32),
            Unit::Tensor { bits } => (FaultyUnit::Tensor, bits),
            Unit::Shared => (FaultyUnit::Shared, 32),
        };
        for (lane, result) in results.iter_mut().enumerate() {
            if mask & (1 << lane) == 0 {
                continue;
            }
            if self.miscompiled && unit == (Unit::Fp32 { fused: true }) {
                *result ^= TOP_MANTISSA_BIT;
            }
            for bad in self.bad_units.iter_mut().filter(|bad| bad.unit == kind) {
                let is_at_risk = bad
                    .values
                    .is_none_or(|values| values.include(*result, bits));
                if is_at_risk && bad.chance.fires(self.random) {
                    *result ^= 1 << self.random.u32(..bits);
                }
            }
        }
    }
}
