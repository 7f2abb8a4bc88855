//! The few figures of a card that outlast its run.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Device, DeviceKind, Speeds};

/// What a burn-in measured on a card, besides its speeds. What was not measured is absent.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub struct Measurements {
    /// The highest temperature of its chip.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peak_temperature_c: Option<f64>,
    /// The mean power while it was heated.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub heating_power_w: Option<u32>,
    /// That power as a share of its power limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub heating_power_percent: Option<u32>,
    /// How many memory errors ECC corrected during the test.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ecc_corrected: Option<u64>,
    /// How many uncorrectable memory errors it had during the test.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ecc_uncorrected: Option<u64>,
    /// How many rows of memory it has replaced by spares in its life.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remapped_rows: Option<u64>,
    /// How many packets its PCIe link replayed during the test.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pcie_replays: Option<u64>,
    /// How many values were wrong in all of the run's tests of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wrong_values: Option<u64>,
}

impl Measurements {
    /// These figures, and those of `older` for what was not measured again.
    ///
    /// The temperature of a test that did not heat the card does not replace one under load.
    pub(crate) fn or(self, older: &Self) -> Self {
        let only_older_was_heated =
            self.heating_power_w.is_none() && older.heating_power_w.is_some();
        let under_load = if only_older_was_heated { older } else { &self };
        Self {
            peak_temperature_c: under_load.peak_temperature_c.or(older.peak_temperature_c),
            heating_power_w: under_load.heating_power_w,
            heating_power_percent: under_load.heating_power_percent,
            ecc_corrected: self.ecc_corrected.or(older.ecc_corrected),
            ecc_uncorrected: self.ecc_uncorrected.or(older.ecc_uncorrected),
            remapped_rows: self.remapped_rows.or(older.remapped_rows),
            pcie_replays: self.pcie_replays.or(older.pcie_replays),
            wrong_values: self.wrong_values.or(older.wrong_values),
        }
    }
}

impl Speeds {
    /// These speeds, and those of `older` that were not measured again.
    pub(crate) fn or(self, older: &Self) -> Self {
        Self {
            memory_gb_per_s: self.memory_gb_per_s.or(older.memory_gb_per_s),
            fp32_gflop_per_s: self.fp32_gflop_per_s.or(older.fp32_gflop_per_s),
            tensor_gflop_per_s: self.tensor_gflop_per_s.or(older.tensor_gflop_per_s),
            pcie_gb_per_s: self.pcie_gb_per_s.or(older.pcie_gb_per_s),
            peer_gb_per_s: self.peer_gb_per_s.or(older.peer_gb_per_s),
        }
    }
}

impl Device {
    /// A card's figures: those of this run, or in the fleet's state the latest of each.
    pub fn measurements(&self) -> Option<Measurements> {
        if let Some(latest) = &self.measured {
            return Some(Measurements::clone(latest));
        }
        if self.kind != DeviceKind::Gpu {
            return None;
        }
        let health = self.health.as_ref();
        let telemetry = self.telemetry.as_ref();
        let wrong = self.tests.iter().map(|test| test.wrong);
        let measured = Measurements {
            peak_temperature_c: self.peak_c(),
            heating_power_w: telemetry.and_then(|telemetry| telemetry.heating_power_w),
            heating_power_percent: self.heating_power_percent(),
            ecc_corrected: health.and_then(|health| health.ecc_corrected),
            ecc_uncorrected: health.and_then(|health| health.ecc_uncorrected),
            remapped_rows: health.and_then(|health| health.remapped_rows),
            pcie_replays: health.and_then(|health| health.pcie_replays),
            wrong_values: wrong.reduce(u64::saturating_add),
        };
        (measured != Measurements::default()).then_some(measured)
    }
}
