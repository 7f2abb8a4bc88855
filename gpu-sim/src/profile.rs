//! What NVML says of a card at rest. It comes from a recording, or from a model that follows the
//! recordings. `None` is a query that the card or its driver refuses.

use std::collections::BTreeMap;

use nvml_wrapper_sys::bindings::field_id::*;
use serde::{Deserialize, Serialize};

use crate::model::{DriverVersion, Model};

/// The slowdown temperature of a card whose limits are not known.
pub const USUAL_SLOWDOWN_C: i32 = 93;
/// The shutdown temperature of a card whose limits are not known.
pub const USUAL_SHUTDOWN_C: i32 = 96;
/// The limit of the memory, on a card that states none.
pub const USUAL_MEMORY_MAX_C: i32 = 95;
/// The operating maximum lies this far below the slowdown temperature.
pub const MAXIMUM_BELOW_SLOWDOWN_C: i32 = 2;
/// NVML's number for the compute mode in which any number of processes may use a card.
pub const COMPUTE_MODE_DEFAULT: u32 = 0;
/// NVML's number for the compute mode in which none may.
pub const COMPUTE_MODE_PROHIBITED: u32 = 2;
/// NVML's number for the compute mode in which one process at a time may.
pub const COMPUTE_MODE_EXCLUSIVE: u32 = 3;
/// The state of a card that Fabric Manager has not begun to register.
pub const FABRIC_NOT_STARTED: u8 = 1;
/// The state of a card that Fabric Manager is registering.
pub const FABRIC_IN_PROGRESS: u8 = 2;
/// The state of a card that Fabric Manager has registered, or has failed to.
pub const FABRIC_COMPLETED: u8 = 3;
/// The health of a fabric whose four flags of trouble, two bits each, all say "false".
pub const FABRIC_SOUND: u32 = 0b1010_1010;

/// Where a card is on the PCI bus.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct PciAddress {
    /// The first part of the address.
    pub domain: u32,
    /// The second part of the address.
    pub bus: u32,
    /// The third part of the address.
    pub device: u32,
}

impl std::fmt::Display for PciAddress {
    /// Writes it as the kernel does, but without the function.
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self {
            domain,
            bus,
            device,
        } = self;
        write!(out, "{domain:04x}:{bus:02x}:{device:02x}")
    }
}

/// A process that is on a card before any test starts.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct Process {
    /// Whether it has a CUDA context.
    pub computes: bool,
    /// Whether it has a graphics context.
    pub draws: bool,
    /// The memory that it holds, where NVML tells that.
    pub mib: Option<u64>,
}

/// How a card states its thermal limits.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub enum LimitForm {
    /// It states them as temperatures.
    Temperatures,
    /// It states them as offsets on T.Limit, the margin that is left to its operating maximum.
    Margins,
    /// It does not state them.
    Unstated,
}

/// A card's temperatures and their limits.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct Thermal {
    /// How it states the limits.
    pub form: LimitForm,
    /// Its temperature at rest.
    pub idle_c: i32,
    /// Its operating maximum, above which the driver lowers the clocks.
    pub maximum_c: i32,
    /// The temperature at which the hardware slows itself down.
    pub slowdown_c: i32,
    /// The temperature at which it falls off the bus.
    pub shutdown_c: i32,
    /// The temperature that the driver aims for, which only desktop cards have.
    pub target_c: Option<i32>,
    /// How much hotter its memory is than its core, if the memory has a sensor.
    pub memory_above_core_c: Option<i32>,
    /// The operating maximum of its memory.
    pub memory_max_c: Option<i32>,
}

/// A card's place in an NVSwitch fabric, with NVML's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct Fabric {
    /// How far Fabric Manager has got with registering the card.
    pub state: u8,
    /// How the registration ended, where 0 is success.
    pub status: u32,
    /// The flags of trouble, two bits each.
    pub health_mask: u32,
}

/// The answers that NVML gives for one card while nothing loads it.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Profile {
    /// The name of its model.
    pub name: String,
    /// Its serial number, which desktop cards lack.
    pub serial: Option<String>,
    /// The version of its VBIOS.
    pub vbios: Option<String>,
    /// Its address on the bus.
    pub pci: PciAddress,
    /// The PCIe generation that it uses under load.
    pub pcie_generation: u32,
    /// How many PCIe lanes the card itself has.
    pub pcie_max_width: u32,
    /// How many PCIe lanes its slot has.
    pub wired_lanes: u32,
    /// The true size of its memory.
    pub memory_mib: u64,
    /// What the driver reserves and what others use. NVML's first call for memory gives the two as
    /// one.
    pub taken_mib: u64,
    /// The processes that are on it.
    pub processes: Vec<Process>,
    /// How busy those keep it.
    pub utilization_percent: u32,
    /// Whether it drives a display.
    pub display_active: bool,
    /// Whether MIG is on.
    pub mig: Option<bool>,
    /// NVML's number for how many processes may use it.
    pub compute_mode: u32,
    /// Whether ECC is on.
    pub ecc: Option<bool>,
    /// Whether a C2C link joins it to the host's memory.
    pub c2c: Option<bool>,
    /// Its temperatures and their limits.
    pub thermal: Thermal,
    /// Whether it has a fan of its own.
    pub has_fan: bool,
    /// The power limit in force.
    pub power_limit_w: Option<u32>,
    /// The power limit that it ships with.
    pub default_power_limit_w: Option<u32>,
    /// The power that it draws at rest, if it has a sensor for that.
    pub idle_w: Option<u32>,
    /// The clock of its SMs at rest.
    pub idle_sm_mhz: u32,
    /// The top clock of its SMs.
    pub max_sm_mhz: u32,
    /// The top clock of its memory.
    pub max_memory_mhz: u32,
    /// The reasons for throttling that it shows even at rest, as NVML's bits.
    pub lasting_throttle_reasons: u64,
    /// The counters that it has, by NVML's field id.
    pub counters: BTreeMap<u32, u64>,
    /// Whether its SRAM errors have passed their threshold.
    pub sram_threshold_exceeded: Option<bool>,
    /// Whether a memory channel or a TPC waits for a reset to be replaced.
    pub part_repair_pending: Option<bool>,
    /// Whether its memory cannot be repaired.
    pub unrepairable_memory: Option<bool>,
    /// Its place in an NVSwitch fabric.
    pub fabric: Option<Fabric>,
}

/// The limits of the model, and otherwise figures that are usual in the recordings.
fn thermal(model: &Model) -> Thermal {
    const IDLE_C: i32 = 35;
    const GEFORCE_TARGET_C: i32 = 84;
    const HBM_ABOVE_CORE_C: i32 = 7;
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
        idle_c: IDLE_C,
        maximum_c,
        slowdown_c,
        shutdown_c: model
            .shutdown_c
            .map_or(USUAL_SHUTDOWN_C, |celsius| celsius as i32),
        target_c: model
            .is_consumer()
            .then_some(maximum_c.min(GEFORCE_TARGET_C)),
        memory_above_core_c: has_hbm.then_some(HBM_ABOVE_CORE_C),
        memory_max_c: (has_hbm && !has_margins).then_some(USUAL_MEMORY_MAX_C),
    }
}

/// The counters that the model has under that driver, as they stand on a sound card.
fn counters(model: &Model, driver: &DriverVersion) -> BTreeMap<u32, u64> {
    // Every link has replayed a few times since the boot.
    const USUAL_REPLAYS: u64 = 700;
    let mut at_zero = Vec::new();
    if !model.is_consumer() {
        at_zero.extend([NVML_FI_DEV_ECC_SBE_VOL_TOTAL, NVML_FI_DEV_ECC_DBE_VOL_TOTAL]);
        if model.remaps_rows() {
            at_zero.extend(NVML_FI_DEV_REMAPPED_COR..=NVML_FI_DEV_REMAPPED_FAILURE);
        } else {
            at_zero.extend(NVML_FI_DEV_RETIRED_SBE..=NVML_FI_DEV_RETIRED_PENDING);
        }
    }
    if driver.branch >= 570 {
        at_zero.push(NVML_FI_DEV_GET_GPU_RECOVERY_ACTION);
    }
    let mut counters: BTreeMap<_, _> = at_zero.into_iter().map(|field| (field, 0)).collect();
    counters.insert(NVML_FI_DEV_PCIE_REPLAY_COUNTER, USUAL_REPLAYS);
    counters
}

fn pcie_generation(model: &Model) -> u32 {
    match model.target() {
        ..80 => 3,
        80..90 => 4,
        _ => 5,
    }
}

impl Profile {
    /// The profile of a sound card of that model, with this index in its node. The seed gives its
    /// serial number.
    pub fn of_model(model: &Model, driver: &DriverVersion, index: u32, seed: u64) -> Self {
        let is_data_centre = !model.is_consumer();
        let remaps = model.remaps_rows();
        let has_fabric = model.has_fabric();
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
            mig: model.has_mig().then_some(false),
            compute_mode: COMPUTE_MODE_DEFAULT,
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
            lasting_throttle_reasons: 0,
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
