//! What NVML says of a card at rest. It comes from a recording, or from a model that follows the recordings.
//! `None` is a query that the card or its driver refuses.

use std::collections::BTreeMap;

use fleet_proto::tables::CardModel;
use nvml_wrapper_sys::bindings::field_id::*;
use serde::{Deserialize, Serialize};

use crate::model::{DriverVersion, Model};

/// Of a card whose limits are not known.
pub const USUAL_SLOWDOWN_C: i32 = 93;
pub const USUAL_SHUTDOWN_C: i32 = 96;
/// The operating maximum lies this far below the slowdown temperature.
pub const MAXIMUM_BELOW_SLOWDOWN_C: i32 = 2;
pub const FABRIC_COMPLETED: u8 = 3;
/// Each of the four flags of a fabric's health says "false".
pub const FABRIC_SOUND: u32 = 0b1010_1010;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct PciAddress {
    pub domain: u32,
    pub bus: u32,
    pub device: u32,
}

impl std::fmt::Display for PciAddress {
    /// As the kernel writes it, without the function.
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            out,
            "{:04x}:{:02x}:{:02x}",
            self.domain, self.bus, self.device
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct Process {
    pub computes: bool,
    pub draws: bool,
    pub mib: Option<u64>,
}

/// How a card states its thermal limits.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub enum LimitForm {
    Temperatures,
    /// As offsets on T.Limit, the margin that is left to its operating maximum.
    Margins,
    Unstated,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct Thermal {
    pub form: LimitForm,
    pub idle_c: i32,
    pub maximum_c: i32,
    pub slowdown_c: i32,
    pub shutdown_c: i32,
    pub target_c: Option<i32>,
    pub memory_above_core_c: Option<i32>,
    pub memory_max_c: Option<i32>,
}

/// With NVML's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct Fabric {
    pub state: u8,
    pub status: u32,
    pub health_mask: u32,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Profile {
    pub name: String,
    pub serial: Option<String>,
    pub vbios: Option<String>,
    pub pci: PciAddress,
    pub pcie_generation: u32,
    pub pcie_max_width: u32,
    pub wired_lanes: u32,
    pub memory_mib: u64,
    /// What the driver reserves and what others use. NVML's first call for memory gives the two as one.
    pub taken_mib: u64,
    pub processes: Vec<Process>,
    pub utilization_percent: u32,
    pub display_active: bool,
    pub mig: Option<bool>,
    pub compute_mode: u32,
    pub ecc: Option<bool>,
    pub c2c: Option<bool>,
    pub thermal: Thermal,
    pub has_fan: bool,
    pub power_limit_w: Option<u32>,
    pub default_power_limit_w: Option<u32>,
    pub idle_w: Option<u32>,
    pub idle_sm_mhz: u32,
    pub max_sm_mhz: u32,
    pub max_memory_mhz: u32,
    /// The reasons for throttling that it shows even at rest, and goes on showing.
    pub standing_reasons: u64,
    /// By NVML's field id.
    pub counters: BTreeMap<u32, u64>,
    pub sram_threshold_exceeded: Option<bool>,
    /// Of a memory channel or a TPC.
    pub part_repair_pending: Option<bool>,
    pub unrepairable_memory: Option<bool>,
    pub fabric: Option<Fabric>,
}

fn thermal(model: &Model) -> Thermal {
    let slowdown_c = model
        .slowdown_c
        .map_or(USUAL_SLOWDOWN_C, |celsius| celsius as i32);
    let maximum_c = slowdown_c - MAXIMUM_BELOW_SLOWDOWN_C;
    // An RTX 4090 has T.Limit, and a 4080 SUPER does not.
    let has_margins = model.target() >= 89 && !model.name().contains("4080");
    let has_hbm = [60, 70, 80, 90, 100, 103].contains(&model.target());
    Thermal {
        form: if has_margins {
            LimitForm::Margins
        } else {
            LimitForm::Temperatures
        },
        idle_c: 35,
        maximum_c,
        slowdown_c,
        shutdown_c: model
            .shutdown_c
            .map_or(USUAL_SHUTDOWN_C, |celsius| celsius as i32),
        target_c: model.is_consumer().then_some(maximum_c.min(84)),
        memory_above_core_c: has_hbm.then_some(7),
        memory_max_c: (has_hbm && !has_margins).then_some(95),
    }
}

fn counters(model: &Model, driver: &DriverVersion) -> BTreeMap<u32, u64> {
    let mut fields = Vec::new();
    if !model.is_consumer() {
        fields.extend([NVML_FI_DEV_ECC_SBE_VOL_TOTAL, NVML_FI_DEV_ECC_DBE_VOL_TOTAL]);
        fields.extend(match model.target() {
            80.. => NVML_FI_DEV_REMAPPED_COR..=NVML_FI_DEV_REMAPPED_FAILURE,
            _ => NVML_FI_DEV_RETIRED_SBE..=NVML_FI_DEV_RETIRED_PENDING,
        });
    }
    fields.extend((driver.branch >= 570).then_some(NVML_FI_DEV_GET_GPU_RECOVERY_ACTION));
    // Every link has replayed a few times since the boot.
    fields
        .into_iter()
        .map(|field| (field, 0))
        .chain([(NVML_FI_DEV_PCIE_REPLAY_COUNTER, 700)])
        .collect()
}

fn pcie_generation(model: &CardModel) -> u32 {
    match model.target() {
        ..80 => 3,
        80..90 => 4,
        _ => 5,
    }
}

impl Profile {
    /// Of the card with this index in its node.
    pub fn of_model(model: &Model, driver: &DriverVersion, index: u32, seed: u64) -> Self {
        let is_data_centre = !model.is_consumer();
        let remaps = is_data_centre && model.target() >= 80;
        let has_fabric = model.nvlinks() > 0 && model.target() >= 90;
        // Maxwell laptop parts have no power sensor.
        let has_power_sensor = model.target() > 50;
        Self {
            name: model.name().into(),
            serial: is_data_centre.then(|| format!("132{:010}", seed % 10_000_000_000)),
            vbios: Some(format!("{}.00.00.00.01", model.target())),
            pci: PciAddress {
                domain: 0,
                bus: 0x1a + 0x0e * index,
                device: 0,
            },
            pcie_generation: pcie_generation(model),
            pcie_max_width: 16,
            wired_lanes: 16,
            memory_mib: model.memory_mib,
            // Recorded: 346 MiB of an RTX 4090, 480 to 551 of an H100, and 947 of a GB300.
            taken_mib: 300 + model.memory_mib / 440,
            processes: Vec::new(),
            utilization_percent: 0,
            display_active: false,
            mig: [80, 90, 100, 103]
                .contains(&model.target())
                .then_some(false),
            compute_mode: 0,
            ecc: is_data_centre.then_some(true),
            c2c: model.name().contains(" GB").then_some(true),
            thermal: thermal(model),
            has_fan: !is_data_centre,
            power_limit_w: Some(model.tdp_w),
            default_power_limit_w: Some(model.tdp_w),
            idle_w: has_power_sensor.then_some(model.tdp_w * 6 / 100),
            idle_sm_mhz: 210,
            max_sm_mhz: 1500,
            max_memory_mhz: 5000,
            standing_reasons: 0,
            counters: counters(model, driver),
            sram_threshold_exceeded: (remaps && driver.branch >= 535).then_some(false),
            part_repair_pending: (remaps && driver.branch >= 580).then_some(false),
            unrepairable_memory: (has_fabric && driver.branch >= 590).then_some(false),
            fabric: has_fabric.then_some(Fabric {
                state: FABRIC_COMPLETED,
                status: 0,
                health_mask: FABRIC_SOUND,
            }),
        }
    }
}
