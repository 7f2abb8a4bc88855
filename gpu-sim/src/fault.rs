//! What can be wrong with a card. `docs/simulator.md` says how each behaves.

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::model::{DriverVersion, Model};

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum FaultyUnit {
    Int,
    Fp32,
    Fp64,
    Special,
    Tensor,
    Shared,
}

/// The results that a bad unit gets wrong, where it is not all of them.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Values {
    Subnormal,
    /// In the top eighth of the exponents.
    Huge,
}

impl Values {
    /// Of a floating-point result with that many bits.
    pub fn hold(self, result: u64, bits: u32) -> bool {
        let magnitude = result << (65 - bits);
        match self {
            Self::Subnormal => {
                magnitude != 0 && magnitude.leading_zeros() >= if bits == 64 { 11 } else { 8 }
            }
            Self::Huge => magnitude.leading_ones() >= 3,
        }
    }
}

/// What a node's cuBLAS does that it should not.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Surprise {
    Refusal,
    Rounding,
    Crash,
}

/// A variant with no keys has braces, so that a stray key is refused.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(tag = "kind", rename_all = "kebab-case", deny_unknown_fields)]
pub enum Kind {
    StuckBit {
        at: f64,
        bit: u8,
        value: u8,
    },
    CoupledBits {
        at: f64,
        victim: f64,
        bit: u8,
    },
    AddressAlias {
        at: f64,
        victim: f64,
    },
    DataLine {
        bit: u8,
        rate: f64,
    },
    BadSm {
        sm: u32,
        unit: FaultyUnit,
        rate: f64,
        values: Option<Values>,
    },
    Miscompile {
        unit: FaultyUnit,
    },
    RunsHot {
        load_c: f64,
    },
    FanStopped {},
    FallsOffBus {
        after_s: f64,
    },
    Hang {},
    NvmlHang {},
    Busy {
        share: f64,
        after_s: Option<f64>,
    },
    Desktop {},
    DriverMismatch {},
    WeakCell {
        at: f64,
        bit: u8,
        hold_ms: u64,
    },
    AddressLine {
        bit: u8,
    },
    EccCorrected {
        rate: f64,
    },
    EccUncorrected {
        at: f64,
    },
    RemapFailed {},
    SramThreshold {},
    RetiredPages {
        pages: u64,
    },
    Slow {
        speed: f64,
    },
    Missing {},
    NarrowLink {
        width: u32,
    },
    PcieReplays {
        a_second: f64,
    },
    /// A file names the peer by its id. This is its index.
    CopyCorruption {
        rate: f64,
        peer: Option<u32>,
    },
    NvlinkDown {
        links: Option<u32>,
    },
    NvlinkSlow {
        speed: f64,
    },
    ThermalCap {
        clock: f64,
    },
    RecoveryAction {
        action: u64,
    },
    PartRepairPending {},
    UnrepairableMemory {},
    FabricDegraded {},
    SurgeTripsPsu {},
    CublasSurprise {
        by: Surprise,
    },
    NvlinkErrors {
        a_second: f64,
    },
    WeakPsu {
        cards: usize,
    },
    // Set-ups, on sound cards.
    PowerCap {
        watts: u32,
    },
    TemperatureTarget {
        celsius: f64,
    },
    WiredLanes {
        width: u32,
    },
    FabricManagerDown {},
    DevicesLost {},
    Iommu {},
    Withheld {},
    Mig {},
    ExclusiveMode {},
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Fault {
    pub kind: Kind,
    pub above_c: Option<f64>,
}

impl Kind {
    /// A fault that could never act would make a test pass for the wrong reason.
    pub fn check(&self, model: &Model, driver: &DriverVersion) -> Result<()> {
        let share = |name: &str, value: f64| {
            ensure!(
                (0.0..=1.0).contains(&value),
                "`{name}` is a share, from 0 to 1, not {value}"
            );
            Ok(())
        };
        let in_word = |bit: u8| {
            ensure!(bit < 64, "`bit` goes from 0 to 63, not {bit}");
            Ok(())
        };
        match *self {
            Self::StuckBit { at, bit, value } => {
                ensure!(value < 2, "`value` is 0 or 1, not {value}");
                share("at", at).and(in_word(bit))
            }
            Self::CoupledBits { at, victim, bit } => share("at", at)
                .and(share("victim", victim))
                .and(in_word(bit)),
            Self::AddressAlias { at, victim } => share("at", at).and(share("victim", victim)),
            Self::WeakCell { at, bit, .. } => share("at", at).and(in_word(bit)),
            Self::AddressLine { bit } => {
                ensure!(
                    (3..40).contains(&bit),
                    "`bit` of an address goes from 3 to 39, not {bit}"
                );
                Ok(())
            }
            Self::EccCorrected { rate: value } | Self::EccUncorrected { at: value } => {
                ensure!(!model.is_consumer(), "the {} has no ECC", model.name());
                share("rate or at", value)
            }
            Self::RemapFailed {} if model.is_consumer() || model.target() < 80 => {
                bail!("the {} remaps no rows", model.name())
            }
            Self::SramThreshold {} if model.is_consumer() || model.target() < 80 => {
                bail!("the {} has no threshold of SRAM errors", model.name())
            }
            Self::RetiredPages { .. } if model.is_consumer() || model.target() >= 80 => {
                bail!("the {} retires no pages", model.name())
            }
            Self::NvlinkDown { .. } | Self::NvlinkErrors { .. } | Self::NvlinkSlow { .. }
                if model.nvlinks() == 0 =>
            {
                bail!("the {} has no NVLink", model.name())
            }
            Self::NvlinkDown { links: Some(links) } if !(1..=model.nvlinks()).contains(&links) => {
                bail!(
                    "`links` goes from 1 to the {} of the {}, not {links}",
                    model.nvlinks(),
                    model.name()
                )
            }
            Self::RecoveryAction { .. } if driver.branch < 570 => {
                bail!("a driver before 570 gives no recovery action")
            }
            Self::PartRepairPending {} | Self::UnrepairableMemory {} | Self::FabricDegraded {}
                if model.nvlinks() == 0 || model.target() < 90 || driver.branch < 590 =>
            {
                bail!("only a Hopper or Blackwell module with driver 590 or later reports that")
            }
            Self::BadSm {
                unit: FaultyUnit::Tensor,
                ..
            } if model.target() < 70 => {
                bail!("the {} has no tensor cores", model.name())
            }
            Self::NarrowLink { width } | Self::WiredLanes { width }
                if ![1, 2, 4, 8, 16].contains(&width) =>
            {
                bail!("no link has {width} lanes")
            }
            Self::Slow { speed: 0.0 }
            | Self::NvlinkSlow { speed: 0.0 }
            | Self::ThermalCap { clock: 0.0 }
            | Self::PowerCap { watts: 0 } => {
                bail!("that would stop the card altogether")
            }
            Self::Slow { speed } | Self::NvlinkSlow { speed } => share("speed", speed),
            Self::ThermalCap { clock } => share("clock", clock),
            Self::CopyCorruption { rate, .. } => share("rate", rate),
            Self::DataLine { bit, rate } => share("rate", rate).and(in_word(bit)),
            Self::BadSm { sm, rate, .. } => {
                ensure!(
                    sm < model.sm_count,
                    "the {} has SMs 0 to {}, not {sm}",
                    model.name(),
                    model.sm_count - 1
                );
                share("rate", rate)
            }
            Self::Miscompile { unit } => {
                ensure!(
                    unit == FaultyUnit::Fp32,
                    "`miscompile` acts on the unit \"fp32\" only"
                );
                Ok(())
            }
            Self::Busy { share: held, .. } => share("share", held),
            Self::RunsHot { load_c: value } | Self::FallsOffBus { after_s: value } => {
                ensure!(
                    value.is_finite() && value >= 0.0,
                    "{value} is neither a temperature nor a time"
                );
                Ok(())
            }
            _ => Ok(()),
        }
    }
}

/// Fires on a given share of trials, without drawing a number for each.
pub struct Chance {
    rate: f64,
    trials_left: u64,
}

impl Chance {
    pub fn new(rate: f64, random: &mut fastrand::Rng) -> Self {
        let gap = (1.0 - random.f64()).ln() / (-rate).ln_1p();
        Self {
            rate,
            trials_left: if rate > 0.0 { gap as u64 } else { u64::MAX },
        }
    }

    pub fn fires(&mut self, random: &mut fastrand::Rng) -> bool {
        let fires = self.trials_left == 0;
        if fires {
            *self = Self::new(self.rate, random);
        } else {
            self.trials_left -= 1;
        }
        fires
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chance_fires_at_its_rate() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut fired = |rate| {
            let mut chance = Chance::new(rate, &mut random);
            (0..1_000_000).filter(|_| chance.fires(&mut random)).count()
        };
        assert_eq!((fired(0.0), fired(1.0)), (0, 1_000_000));
        assert!((1850..2150).contains(&fired(0.002)));
    }
}
