//! Runs a launch on a card's SMs, with their faults, and models the time that it takes.

use ptx_interpreter::{Device, Effort, Fault, Lanes, Launch, Machine, Unit};

use super::memory::DeviceMemory;
use crate::fault::{Chance, FaultyUnit, Kind};
use crate::node::CardSpec;

/// At full size. It shrinks with the memory, or it would be all of a launch's time.
const LAUNCH_OVERHEAD_S: f64 = 2e-6;
/// Four schedulers at 1.5 GHz.
const WARP_INSTRUCTIONS_AN_SM_SECOND: f64 = 6e9;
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
    bad_units: Vec<(FaultyUnit, Chance)>,
    bad_lines: Vec<(u8, Chance)>,
    miscompiled: bool,
    corrections: Option<Chance>,
    ecc: &'a mut Ecc,
}

impl Silicon {
    /// Each process gets its own chances, or a retest would repeat even a rare error exactly.
    pub fn new(card: CardSpec, contexts_before: u64) -> Self {
        let random = fastrand::Rng::with_seed(card.seed().wrapping_add(contexts_before));
        Self { ecc: Ecc::default(), card, machine: Machine::default(), random, next_sm: 0 }
    }

    /// Returns the modelled time in seconds. `temperature` is `None` once the card is lost.
    pub fn run(
        &mut self,
        launch: &Launch<'_>,
        memory: &mut DeviceMemory,
        temperature: impl Fn() -> Option<f64>,
    ) -> Result<f64, Fault> {
        let mut blocks: Vec<u64> = (0..launch.grid.iter().map(|&side| u64::from(side)).product()).collect();
        self.random.shuffle(&mut blocks);
        self.machine.effort = Effort::default();
        for block in blocks {
            let Some(temperature_c) = temperature() else { break };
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
                    Kind::BadSm { sm: bad, unit, rate } if bad == number => {
                        sm.bad_units.push((unit, Chance::new(rate, sm.random)))
                    }
                    Kind::DataLine { bit, rate } => sm.bad_lines.push((bit, Chance::new(rate, sm.random))),
                    Kind::EccCorrected { rate } => sm.corrections = Some(Chance::new(rate, sm.random)),
                    Kind::Miscompile { .. } => sm.miscompiled = true,
                    _ => {}
                }
            }
            self.machine.run_block(launch, block, self.card.sm_id(number), &mut sm)?;
        }
        let Effort { warp_instructions, global_bytes } = self.machine.effort;
        let computing =
            warp_instructions as f64 / (WARP_INSTRUCTIONS_AN_SM_SECOND * f64::from(self.card.model.sm_count));
        let at_full_speed =
            LAUNCH_OVERHEAD_S / self.card.scale as f64 + computing.max(self.moving_s(global_bytes));
        Ok(at_full_speed / self.card.speed(temperature().unwrap_or(0.0)))
    }

    pub fn moving_s(&self, bytes: u64) -> f64 {
        bytes as f64 / (1e9 * f64::from(self.card.model.peak_gb_s))
    }
}

impl Device for Sm<'_> {
    #[inline(always)]
    fn load(&mut self, address: u64, into: &mut [u8]) -> bool {
        let in_bounds = self.memory.read(address, into);
        for (bit, chance) in &mut self.bad_lines {
            // A narrow load may not use the faulty line at all.
            let byte =
                usize::from(*bit / 8).checked_sub(address as usize % 8).and_then(|byte| into.get_mut(byte));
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
        for (_, result) in results.iter_mut().enumerate().filter(|(lane, _)| mask >> lane & 1 == 1) {
            if self.miscompiled && unit == (Unit::Fp32 { fused: true }) {
                *result ^= TOP_MANTISSA_BIT;
            }
            for (_, chance) in self.bad_units.iter_mut().filter(|(bad, _)| *bad == kind) {
                if chance.fires(self.random) {
                    *result ^= 1 << self.random.u32(..bits);
                }
            }
        }
    }
}
