//! Runs a launch on a card's SMs, with their faults, and models the time that it takes.

use fleet_proto::ratings;
use ptx_interpreter::{Device, Effort, Fault, Lanes, Launch, Machine, Unit};

use super::memory::DeviceMemory;
use crate::fault::{Chance, FaultyUnit, Kind, Values};
use crate::node::CardSpec;

/// At full size. It shrinks with the memory, or it would be all of a launch's time.
const LAUNCH_OVERHEAD_S: f64 = 2e-6;
/// Four schedulers at 1.5 GHz.
const WARP_INSTRUCTIONS_AN_SM_SECOND: f64 = 6e9;
/// The share of its rating that a card reaches: in memory, with our own kernels, and with cuBLAS.
const MEMORY_SHARE: f64 = 0.9;
const KERNELS_SHARE: f64 = 0.65;
const LIBRARY_SHARE: f64 = 0.8;
/// cuBLAS gives this many outputs at a time to one SM.
const OUTPUTS_A_TILE: usize = 1024;
const TOP_MANTISSA_BIT: u64 = 1 << 22;

/// Since the last launch.
#[derive(Default)]
pub struct Ecc {
    pub corrected: u64,
    pub uncorrected: bool,
}

pub struct Silicon {
    pub ecc: Ecc,
    card: CardSpec,
    machine: Machine,
    random: fastrand::Rng,
    next_sm: u32,
}

/// What one block meets on its SM.
struct Sm<'a> {
    memory: &'a mut DeviceMemory,
    random: &'a mut fastrand::Rng,
    bad_units: Vec<(FaultyUnit, Option<Values>, Chance)>,
    bad_lines: Vec<(u8, Chance)>,
    miscompiled: bool,
    corrections: Option<Chance>,
    ecc: &'a mut Ecc,
}

impl Silicon {
    /// Each process gets its own chances, or a retest would repeat even a rare error exactly.
    pub fn new(card: CardSpec, contexts_before: u64) -> Self {
        let random = fastrand::Rng::with_seed(card.seed().wrapping_add(contexts_before));
        Self {
            ecc: Ecc::default(),
            card,
            machine: Machine::default(),
            random,
            next_sm: 0,
        }
    }

    /// Returns the modelled time in seconds. `temperature` is `None` once the card is lost.
    pub fn run(
        &mut self,
        launch: &Launch<'_>,
        memory: &mut DeviceMemory,
        temperature: impl Fn() -> Option<f64>,
    ) -> Result<f64, Fault> {
        let mut blocks: Vec<u64> =
            (0..launch.grid.iter().map(|&side| u64::from(side)).product()).collect();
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
                match fault {
                    Kind::BadSm {
                        sm: bad,
                        unit,
                        rate,
                        values,
                    } if bad == number => {
                        sm.bad_units
                            .push((unit, values, Chance::new(rate, sm.random)))
                    }
                    Kind::DataLine { bit, rate } => {
                        sm.bad_lines.push((bit, Chance::new(rate, sm.random)))
                    }
                    Kind::EccCorrected { rate } => {
                        sm.corrections = Some(Chance::new(rate, sm.random))
                    }
                    Kind::Miscompile { .. } => sm.miscompiled = true,
                    _ => {}
                }
            }
            self.machine
                .run_block(launch, block, self.card.sm_id(number), &mut sm)?;
        }
        let at_full_speed =
            LAUNCH_OVERHEAD_S / self.card.scale as f64 + self.working_s(self.machine.effort);
        Ok(at_full_speed / self.card.speed(temperature().unwrap_or(0.0)))
    }

    /// A kernel that is there to multiply is timed by that alone. At full size its start and its end would be
    /// nothing beside it, and here they would make its speed depend on its size.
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
        if 4 * fused_instructions > warp_instructions {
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

    pub fn moving_s(&self, bytes: u64) -> f64 {
        bytes as f64 / (1e9 * MEMORY_SHARE * f64::from(self.card.model.peak_gb_s))
    }

    pub fn used_tensor_cores(&self) -> bool {
        self.machine.effort.tensor_flops > 0
    }

    /// Lets bad tensor cores damage their share of a product of cuBLAS. Returns its modelled time.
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
        for (bit, chance) in &mut self.bad_lines {
            // A narrow load may not use the faulty line at all.
            let byte = usize::from(*bit / 8)
                .checked_sub(address as usize % 8)
                .and_then(|byte| into.get_mut(byte));
            if let (true, Some(byte)) = (chance.fires(self.random), byte) {
                *byte ^= 1 << (*bit % 8);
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
    fn damage(&mut self, unit: Unit, results: &mut Lanes, mask: u32) {
        let (kind, bits) = match unit {
            Unit::Int { bits } => (FaultyUnit::Int, bits),
            Unit::Fp32 { .. } => (FaultyUnit::Fp32, 32),
            Unit::Fp64 => (FaultyUnit::Fp64, 64),
            Unit::Special => (FaultyUnit::Special, 32),
            Unit::Tensor { bits } => (FaultyUnit::Tensor, bits),
            Unit::Shared => (FaultyUnit::Shared, 32),
        };
        for (_, result) in results
            .iter_mut()
            .enumerate()
            .filter(|(lane, _)| mask >> lane & 1 == 1)
        {
            if self.miscompiled && unit == (Unit::Fp32 { fused: true }) {
                *result ^= TOP_MANTISSA_BIT;
            }
            for (_, values, chance) in self.bad_units.iter_mut().filter(|(bad, ..)| *bad == kind) {
                if values.is_none_or(|values| values.hold(*result, bits))
                    && chance.fires(self.random)
                {
                    *result ^= 1 << self.random.u32(..bits);
                }
            }
        }
    }
}
