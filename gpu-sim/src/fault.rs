//! What can be wrong with a card. `docs/simulator.md` says how each behaves.

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::model::{DriverVersion, Model};

/// The part of an SM that gives wrong results.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum FaultyUnit {
    /// Integer arithmetic and logic.
    Int,
    /// Single-precision arithmetic.
    Fp32,
    /// Double-precision arithmetic.
    Fp64,
    /// The special functions, such as the sine and the reciprocal.
    Special,
    /// The tensor cores.
    Tensor,
    /// Loads from shared memory.
    Shared,
}

/// The results that a bad unit gets wrong, where it is not all of them.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Values {
    /// Results too small for a normal number.
    Subnormal,
    /// Results in the top eighth of the exponents.
    Huge,
}

impl Values {
    /// Whether a floating-point result with that many bits is such a value.
    pub fn include(self, result: u64, bits: u32) -> bool {
        // With the sign shifted out, the exponent comes first.
        let magnitude = result << (65 - bits);
        let exponent_bits = if bits == 64 { 11 } else { 8 };
        match self {
            Self::Subnormal => magnitude != 0 && magnitude.leading_zeros() >= exponent_bits,
            Self::Huge => magnitude.leading_ones() >= 3,
        }
    }
}

/// What a node's cuBLAS does that it should not.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Surprise {
    /// It refuses to start.
    Refusal,
    /// It rounds its products otherwise than the product expects.
    Rounding,
    /// Its kernel makes an illegal access.
    Crash,
}

/// A fault or a set-up, with its keys as a fleet file gives them. `at` and `victim` are places in
/// memory, as shares of its size, and `bit` counts within the 64-bit word there. A variant with no
/// keys has braces, so that a stray key is refused.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(tag = "kind", rename_all = "kebab-case", deny_unknown_fields)]
pub enum Kind {
    /// The bit always reads `value`.
    StuckBit { at: f64, bit: u8, value: u8 },
    /// When the bit at `at` goes from 0 to 1, the one at `victim` flips.
    CoupledBits { at: f64, victim: f64, bit: u8 },
    /// Both places reach one word.
    AddressAlias { at: f64, victim: f64 },
    /// That share of global loads return the bit flipped.
    DataLine { bit: u8, rate: f64 },
    /// That share of the results of one unit of one SM have a bit flipped.
    BadSm {
        sm: u32,
        unit: FaultyUnit,
        rate: f64,
        values: Option<Values>,
    },
    /// The driver compiles every fused multiply-add wrongly.
    Miscompile { unit: FaultyUnit },
    /// The card settles at that temperature under load.
    RunsHot { load_c: f64 },
    /// The card heats under load until it shuts down.
    FanStopped {},
    /// After that long under load, every call fails.
    FallsOffBus { after_s: f64 },
    /// Kernels never end.
    Hang {},
    /// NVML's calls on the card never return.
    NvmlHang {},
    /// Another process holds that share of the memory, at once or after that long under load.
    Busy { share: f64, after_s: Option<f64> },
    /// The card has a display and two graphics processes.
    Desktop {},
    /// The node's libraries and its kernel module differ in version.
    DriverMismatch {},
    /// A 1 decays to 0 that long after its last write.
    WeakCell { at: f64, bit: u8, hold_ms: u64 },
    /// Addresses that differ only in that bit reach one word.
    AddressLine { bit: u8 },
    /// That share of global loads have an error that ECC corrects.
    EccCorrected { rate: f64 },
    /// A load there has an error that ECC cannot correct.
    EccUncorrected { at: f64 },
    /// NVML reports that a row could not be remapped.
    RemapFailed {},
    /// NVML reports that the SRAM errors have passed their threshold.
    SramThreshold {},
    /// NVML reports that many retired pages.
    RetiredPages { pages: u64 },
    /// The card's timers show that share of its speed, with no flag raised.
    Slow { speed: f64 },
    /// The card is on the PCI bus, and unknown to the driver.
    Missing {},
    /// The card uses only that many PCIe lanes under load.
    NarrowLink { width: u32 },
    /// The count of PCIe replays rises so fast under load.
    PcieReplays { a_second: f64 },
    /// That share of words are damaged in copies with the host, or with another card. A fleet file
    /// names the `peer` by its id, and this is its index.
    CopyCorruption { rate: f64, peer: Option<u32> },
    /// That many of its NVLinks are down, or else one.
    NvlinkDown { links: Option<u32> },
    /// Its copies with other cards have that share of their speed.
    NvlinkSlow { speed: f64 },
    /// Under load the driver holds it to that share of its clock, for heat.
    ThermalCap { clock: f64 },
    /// NVML asks for the recovery action with that number.
    RecoveryAction { action: u64 },
    /// NVML reports that a TPC waits for a reset to be replaced.
    PartRepairPending {},
    /// NVML reports that the memory cannot be repaired.
    UnrepairableMemory {},
    /// NVML reports that the NVSwitch fabric lacks bandwidth.
    FabricDegraded {},
    /// The node's supply fails a card when all loads come on at once.
    SurgeTripsPsu {},
    /// The node's cuBLAS misbehaves on this card.
    CublasSurprise { by: Surprise },
    /// The count of NVLink errors rises so fast under load.
    NvlinkErrors { a_second: f64 },
    /// The node's supply fails a card whenever that many are loaded.
    WeakPsu { cards: usize },
    /// That share of the words that the card adds to an all-reduce have a bit flipped. With
    /// `across`, this and the next three act only in an all-reduce of several nodes.
    NcclWrongSums {
        rate: f64,
        #[serde(default)]
        across: bool,
    },
    /// An all-reduce with this card has that share of its speed.
    NcclSlow {
        speed: f64,
        #[serde(default)]
        across: bool,
    },
    /// NCCL gives that result code, as it starts or else in the first all-reduce.
    NcclError {
        code: u32,
        #[serde(default)]
        at_start: bool,
        #[serde(default)]
        across: bool,
    },
    /// An all-reduce with this card never ends.
    NcclHang {
        #[serde(default)]
        across: bool,
    },
    // The rest are set-ups of sound cards.
    /// The power limit has been lowered to that.
    PowerCap { watts: u32 },
    /// The driver lowers the clocks to hold that temperature.
    TemperatureTarget { celsius: f64 },
    /// The slot has only that many PCIe lanes.
    WiredLanes { width: u32 },
    /// Fabric Manager is not running, so CUDA does not start.
    FabricManagerDown {},
    /// The container has lost its device files.
    DevicesLost {},
    /// The IOMMU spoils every direct copy between cards.
    Iommu {},
    /// The container was not given this card.
    Withheld {},
    /// MIG divides the card.
    Mig {},
    /// Only one process at a time may use the card.
    ExclusiveMode {},
}

/// A fault that has been planted in a card.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Fault {
    /// What it does.
    pub kind: Kind,
    /// If this is set, it acts only above this temperature.
    pub above_c: Option<f64>,
}

fn check_share(name: &str, value: f64) -> Result<()> {
    let is_share = (0.0..=1.0).contains(&value);
    ensure!(is_share, "`{name}` is a share, from 0 to 1, not {value}");
    Ok(())
}

fn check_speed(name: &str, value: f64) -> Result<()> {
    ensure!(value != 0.0, "that would stop the card altogether");
    check_share(name, value)
}

fn check_bit(bit: u8) -> Result<()> {
    ensure!(bit < 64, "`bit` goes from 0 to 63, not {bit}");
    Ok(())
}

impl Kind {
    /// Whether it acts only in an all-reduce of several nodes.
    pub fn acts_only_across(&self) -> bool {
        match *self {
            Self::NcclWrongSums { across, .. }
            | Self::NcclSlow { across, .. }
            | Self::NcclError { across, .. }
            | Self::NcclHang { across } => across,
            _ => false,
        }
    }

    /// Refuses a fault that could never act on that card, since it would make a test pass for the
    /// wrong reason.
    pub fn check(&self, model: &Model, driver: &DriverVersion) -> Result<()> {
        self.check_card_can_have_it(model, driver)?;
        self.check_keys(model)
    }

    fn check_card_can_have_it(&self, model: &Model, driver: &DriverVersion) -> Result<()> {
        let name = model.name();
        match *self {
            Self::EccCorrected { .. } | Self::EccUncorrected { .. } => {
                ensure!(!model.is_consumer(), "the {name} has no ECC");
            }
            Self::RemapFailed {} => ensure!(model.remaps_rows(), "the {name} remaps no rows"),
            Self::SramThreshold {} => ensure!(
                model.remaps_rows(),
                "the {name} has no threshold of SRAM errors"
            ),
            Self::RetiredPages { .. } => {
                let retires_pages = !model.is_consumer() && !model.remaps_rows();
                ensure!(retires_pages, "the {name} retires no pages");
            }
            Self::NvlinkDown { .. } | Self::NvlinkErrors { .. } | Self::NvlinkSlow { .. } => {
                ensure!(model.nvlinks() > 0, "the {name} has no NVLink");
            }
            Self::RecoveryAction { .. } => ensure!(
                driver.branch >= 570,
                "a driver before 570 gives no recovery action"
            ),
            Self::PartRepairPending {} | Self::UnrepairableMemory {} | Self::FabricDegraded {} => {
                ensure!(
                    model.has_fabric() && driver.branch >= 590,
                    "only a Hopper or Blackwell module with driver 590 or later reports that"
                );
            }
            Self::BadSm {
                unit: FaultyUnit::Tensor,
                ..
            } => ensure!(model.target() >= 70, "the {name} has no tensor cores"),
            _ => {}
        }
        Ok(())
    }

    fn check_keys(&self, model: &Model) -> Result<()> {
        let name = model.name();
        match *self {
            Self::StuckBit { at, bit, value } => {
                ensure!(value < 2, "`value` is 0 or 1, not {value}");
                check_share("at", at)?;
                check_bit(bit)?;
            }
            Self::CoupledBits { at, victim, bit } => {
                check_share("at", at)?;
                check_share("victim", victim)?;
                check_bit(bit)?;
            }
            Self::AddressAlias { at, victim } => {
                check_share("at", at)?;
                check_share("victim", victim)?;
            }
            Self::WeakCell { at, bit, .. } => {
                check_share("at", at)?;
                check_bit(bit)?;
            }
            Self::DataLine { bit, rate } => {
                check_share("rate", rate)?;
                check_bit(bit)?;
            }
            Self::AddressLine { bit } => ensure!(
                (3..40).contains(&bit),
                "`bit` of an address goes from 3 to 39, not {bit}"
            ),
            Self::EccCorrected { rate } | Self::CopyCorruption { rate, .. } => {
                check_share("rate", rate)?;
            }
            Self::EccUncorrected { at } => check_share("at", at)?,
            Self::NvlinkDown { links: Some(links) } => {
                let all = model.nvlinks();
                ensure!(
                    (1..=all).contains(&links),
                    "`links` goes from 1 to the {all} of the {name}, not {links}"
                );
            }
            Self::NarrowLink { width } | Self::WiredLanes { width } => {
                let is_usual = [1, 2, 4, 8, 16].contains(&width);
                ensure!(is_usual, "no link has {width} lanes");
            }
            Self::Slow { speed } | Self::NvlinkSlow { speed } => check_speed("speed", speed)?,
            Self::NcclWrongSums { rate, .. } => check_share("rate", rate)?,
            Self::NcclSlow { speed, .. } => check_speed("speed", speed)?,
            Self::NcclError { code, .. } => ensure!(
                (1..=6).contains(&code),
                "NCCL's errors have a `code` from 1 to 6, not {code}"
            ),
            Self::ThermalCap { clock } => check_speed("clock", clock)?,
            Self::PowerCap { watts: 0 } => bail!("that would stop the card altogether"),
            Self::BadSm { sm, rate, .. } => {
                let last = model.sm_count - 1;
                ensure!(sm <= last, "the {name} has SMs 0 to {last}, not {sm}");
                check_share("rate", rate)?;
            }
            Self::Miscompile { unit } => ensure!(
                unit == FaultyUnit::Fp32,
                "`miscompile` acts on the unit \"fp32\" only"
            ),
            Self::Busy { share, .. } => check_share("share", share)?,
            Self::RunsHot { load_c: value } | Self::FallsOffBus { after_s: value } => ensure!(
                value.is_finite() && value >= 0.0,
                "{value} is neither a temperature nor a time"
            ),
            _ => {}
        }
        Ok(())
    }
}

/// Fires on a given share of trials, without drawing a number for each.
pub struct Chance {
    rate: f64,
    trials_left: u64,
}

impl Chance {
    /// A chance that fires on the share `rate` of trials.
    pub fn new(rate: f64, random: &mut fastrand::Rng) -> Self {
        // The number of trials between two firings has a geometric distribution.
        let gap = (1.0 - random.f64()).ln() / (-rate).ln_1p();
        let trials_left = if rate > 0.0 { gap as u64 } else { u64::MAX };
        Self { rate, trials_left }
    }

    /// Makes one trial.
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
        assert_eq!(fired(0.0), 0);
        assert_eq!(fired(1.0), 1_000_000);
        assert!((1850..2150).contains(&fired(0.002)));
    }
}
