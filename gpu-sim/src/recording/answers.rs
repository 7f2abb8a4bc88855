//! One card's part of a dump, as the answers that NVML gave. Each value is looked for under the
//! names that the text and the XML give it, from driver 418 to 610.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use fleet_proto::{HARDWARE_SLOWDOWN, POWER_BRAKE, THERMAL_CAP, THERMAL_SLOWDOWN};
use nvml_wrapper_sys::bindings::field_id::*;

use super::RecordedCard;
use super::dump::{self, Entries};
use crate::model::{DriverVersion, Model};
use crate::profile::{self, Fabric, LimitForm, Process, Profile, Thermal};

/// The end of the message about a value that every whole dump has.
const CUT_SHORT: &str =
    "so the dump is cut short or filtered: save the whole output of `nvidia-smi -q`";
/// A reading outside these is a placeholder.
const DEGREES: std::ops::RangeInclusive<f64> = -50.0..=200.0;

/// NVML's bit for each reason for throttling that is no mere setting, and the end of its path.
const REASONS: [(u64, &str); 4] = [
    (HARDWARE_SLOWDOWN, "*hw_slowdown"),
    (THERMAL_CAP, "*sw_thermal_slowdown"),
    (THERMAL_SLOWDOWN, "*hw_thermal_slowdown"),
    (POWER_BRAKE, "*hw_power_brake_slowdown"),
];

/// NVML's field ids, each with the paths of the counts that add up to it, or of its flag.
const COUNTERS: [(u32, &str); 10] = [
    (
        NVML_FI_DEV_ECC_SBE_VOL_TOTAL,
        "ecc_errors/volatile/sram_correctable ecc_errors/volatile/dram_correctable \
         ecc_errors/volatile/single_bit/total",
    ),
    (
        NVML_FI_DEV_ECC_DBE_VOL_TOTAL,
        "ecc_errors/volatile/sram_uncorrectable ecc_errors/volatile/dram_uncorrectable \
         ecc_errors/volatile/double_bit/total",
    ),
    (
        NVML_FI_DEV_RETIRED_SBE,
        "retired_pages/single_bit_ecc */multiple_single_bit_retirement/retired_count",
    ),
    (
        NVML_FI_DEV_RETIRED_DBE,
        "retired_pages/double_bit_ecc */double_bit_retirement/retired_count",
    ),
    (
        NVML_FI_DEV_RETIRED_PENDING,
        "retired_pages/pending_page_blacklist retired_pages/pending_retirement",
    ),
    (
        NVML_FI_DEV_REMAPPED_COR,
        "remapped_rows/correctable_error */remapped_row_corr",
    ),
    (
        NVML_FI_DEV_REMAPPED_UNC,
        "remapped_rows/uncorrectable_error */remapped_row_unc",
    ),
    (
        NVML_FI_DEV_REMAPPED_PENDING,
        "remapped_rows/pending */remapped_row_pending",
    ),
    (
        NVML_FI_DEV_REMAPPED_FAILURE,
        "*/remapping_failure_occurred */remapped_row_failure",
    ),
    (
        NVML_FI_DEV_PCIE_REPLAY_COUNTER,
        "pci/replays_since_reset pci/replay_counter",
    ),
];
/// The names of the recovery actions, in the order of NVML's numbers.
const RECOVERY_ACTIONS: [&str; 5] = ["None", "Reset", "Reboot", "Drain P2P", "Drain and Reset"];

impl Entries {
    fn degrees(&self, paths: &str) -> Option<i32> {
        let value = self.number(paths)?;
        DEGREES.contains(&value).then_some(value as i32)
    }

    /// Nothing that a card says of itself comes near a million. With larger figures left out, no
    /// product of two overflows.
    fn whole(&self, paths: &str) -> Option<u32> {
        let value = self.number(paths)?;
        (0.0..1e6).contains(&value).then(|| value.round() as u32)
    }

    fn positive(&self, paths: &str) -> Option<u32> {
        self.whole(paths).filter(|&value| value > 0)
    }

    /// The figure under the first of these names that any section on power has.
    fn watts(&self, names: &[&str]) -> Option<u32> {
        const SECTIONS: [&str; 3] = [
            "gpu_power_readings",
            "power_readings",
            "gpu_power_readings/gpu_ceiling_power_limit",
        ];
        for name in names {
            for section in SECTIONS {
                if let Some(watts) = self.positive(&format!("{section}/{name}")) {
                    return Some(watts);
                }
            }
        }
        None
    }
}

fn counters(entries: &Entries) -> BTreeMap<u32, u64> {
    let mut counters = BTreeMap::new();
    for (field, paths) in COUNTERS {
        let counts = entries.all(paths).filter_map(dump::number);
        let sum = counts.map(|count| count as u64).reduce(u64::saturating_add);
        let flag = entries.flag(paths).map(u64::from);
        if let Some(value) = sum.or(flag) {
            counters.insert(field, value);
        }
    }
    let action = entries.text("gpu_recovery_action").unwrap_or("");
    let is_action = |name: &&str| action.eq_ignore_ascii_case(name);
    if let Some(number) = RECOVERY_ACTIONS.iter().position(is_action) {
        counters.insert(NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, number as u64);
    }
    counters
}

/// The temperatures at which the hardware protects itself, and how the dump states them.
struct Limits {
    form: LimitForm,
    slowdown_c: i32,
    shutdown_c: i32,
}

impl Limits {
    const UNSTATED: Self = Self {
        form: LimitForm::Unstated,
        slowdown_c: profile::USUAL_SLOWDOWN_C,
        shutdown_c: profile::USUAL_SHUTDOWN_C,
    };

    /// From offsets on T.Limit, which is 0 at the operating maximum and falls as the card heats.
    fn from_margins(entries: &Entries, maximum_c: i32) -> Option<Self> {
        let at_slowdown = entries.degrees(
            "*/gpu_slowdown_t_limit_temp */gpu_slowdown_t_limit_temp_specification \
             */gpu_temp_slow_tlimit_threshold",
        )?;
        let at_shutdown = entries.degrees(
            "*/gpu_shutdown_t_limit_temp */gpu_shutdown_t_limit_temp_specification \
             */gpu_temp_max_tlimit_threshold",
        )?;
        Some(Self {
            form: LimitForm::Margins,
            slowdown_c: maximum_c - at_slowdown,
            shutdown_c: maximum_c - at_shutdown,
        })
    }

    fn from_temperatures(entries: &Entries) -> Option<Self> {
        Some(Self {
            form: LimitForm::Temperatures,
            slowdown_c: entries.degrees("*/gpu_slowdown_temp */gpu_temp_slow_threshold")?,
            shutdown_c: entries.degrees("*/gpu_shutdown_temp */gpu_temp_max_threshold")?,
        })
    }
}

fn thermal(entries: &Entries) -> Result<Thermal> {
    let idle_c = entries.degrees("temperature/gpu_current_temp temperature/gpu_temp");
    let idle_c = idle_c.with_context(|| format!("it has no temperature, {CUT_SHORT}"))?;
    let margin = entries.degrees("*/gpu_t_limit_temp */gpu_current_t_limit_temp */gpu_temp_tlimit");
    let maximum_by_margin_c = margin.map(|margin| idle_c + margin);
    let limits = maximum_by_margin_c
        .and_then(|maximum_c| Limits::from_margins(entries, maximum_c))
        .or_else(|| Limits::from_temperatures(entries))
        .unwrap_or(Limits::UNSTATED);

    let stated_maximum_c = entries.degrees("*/gpu_max_operating_temp */gpu_temp_max_gpu_threshold");
    let usual_maximum_c = limits.slowdown_c - profile::MAXIMUM_BELOW_SLOWDOWN_C;
    let maximum_c = maximum_by_margin_c.or(stated_maximum_c);
    let memory_c = entries.degrees("*/memory_current_temp */memory_temp");
    Ok(Thermal {
        form: limits.form,
        idle_c,
        maximum_c: maximum_c.unwrap_or(usual_maximum_c),
        slowdown_c: limits.slowdown_c,
        shutdown_c: limits.shutdown_c,
        target_c: entries.degrees(
            "temperature/gpu_target_temperature temperature/gpu_target_temperature_specification",
        ),
        memory_above_core_c: memory_c.map(|memory_c| memory_c - idle_c),
        memory_max_c: entries.degrees("*/memory_max_operating_temp */gpu_temp_max_mem_threshold"),
    })
}

fn processes(entries: &Entries) -> Vec<Process> {
    let mut sizes =
        entries.all("processes/process_id/used_gpu_memory processes/process_info/used_memory");
    let mut processes = Vec::new();
    for kind in entries.all("processes/process_id/type processes/process_info/type") {
        let mib = sizes.next().and_then(dump::number);
        processes.push(Process {
            computes: kind.contains('C'),
            draws: kind.contains('G'),
            mib: mib.map(|mib| u64::from(mib as u32)),
        });
    }
    processes
}

fn fabric(entries: &Entries) -> Option<Fabric> {
    const SUCCEEDED: u32 = 0;
    const FAILED: u32 = 999;
    let state = match entries.text("fabric/state")? {
        "Not Started" => profile::FABRIC_NOT_STARTED,
        "In Progress" => profile::FABRIC_IN_PROGRESS,
        "Completed" => profile::FABRIC_COMPLETED,
        _ => return None,
    };
    let status = match entries.text("fabric/status") {
        Some("Success") => SUCCEEDED,
        _ => FAILED,
    };

    let bandwidth = entries.text("fabric/health/bandwidth");
    let flags = [
        bandwidth.map(|bandwidth| bandwidth == "Degraded"),
        entries.flag("*/route_recovery_in_progress"),
        entries.flag("*/route_unhealthy"),
        entries.flag("*/access_timeout_recovery"),
    ];
    let mut health_mask = 0;
    for (index, flag) in flags.into_iter().enumerate() {
        let two_bits = match flag {
            None => 0,
            Some(true) => 1,
            Some(false) => 2,
        };
        health_mask |= two_bits << (2 * index);
    }
    Some(Fabric {
        state,
        status,
        health_mask,
    })
}

fn throttle_reasons(entries: &Entries) -> u64 {
    let mut reasons = 0;
    for (bit, path) in REASONS {
        if entries.flag(path) == Some(true) {
            reasons |= bit;
        }
    }
    reasons
}

fn uuid(entries: &Entries) -> Option<u128> {
    let text = entries.text("gpu_uuid uuid")?;
    let hex = text.trim_start_matches("GPU-").replace('-', "");
    u128::from_str_radix(&hex, 16).ok()
}

/// The card with this index in its node. What the dump lacks is as usual for the card's model.
pub fn card(entries: &Entries, driver: &DriverVersion, index: u32) -> Result<RecordedCard> {
    let name = entries
        .text("product_name")
        .with_context(|| format!("it has no name, {CUT_SHORT}"))?;
    let memory_mib = entries
        .positive("fb_memory_usage/total")
        .with_context(|| format!("it has no memory, {CUT_SHORT}"))?;
    let thermal = thermal(entries)?;
    let idle_sm_mhz = entries
        .whole("clocks/sm clocks/sm_clock")
        .with_context(|| format!("it has no clocks, {CUT_SHORT}"))?;
    let default_power_limit_w = entries.watts(&["default_power_limit"]);
    let model = Model::find(name).or_else(|_| {
        Model::nearest(
            entries.text("product_architecture"),
            memory_mib.into(),
            default_power_limit_w,
        )
    })?;
    let usual = Profile::of_model(&model, driver, index, 0);
    let reserved_mib = entries.whole("fb_memory_usage/reserved").unwrap_or(0);
    let used_mib = entries.whole("fb_memory_usage/used").unwrap_or(0);
    let channel_pending = entries.flag("*/channel_repair_pending");
    let tpc_pending = entries.flag("*/tpc_repair_pending");
    let pcie_max_width = entries
        .positive("*/link_width/max */max_link_width")
        .unwrap_or(usual.pcie_max_width);

    let profile = Profile {
        name: name.into(),
        serial: entries.text("serial_number serial").map(Into::into),
        vbios: entries.text("vbios_version").map(Into::into),
        pci: entries
            .text("id")
            .and_then(super::pci_address)
            .unwrap_or(usual.pci),
        pcie_generation: entries
            .positive("*/pcie_generation/max */max_link_gen")
            .unwrap_or(usual.pcie_generation),
        pcie_max_width,
        // A dump says nothing of the slot, so a narrow link is taken to be wired that way.
        wired_lanes: entries
            .positive("*/link_width/current */current_link_width")
            .unwrap_or(pcie_max_width),
        memory_mib: memory_mib.into(),
        taken_mib: (reserved_mib + used_mib).into(),
        processes: processes(entries),
        utilization_percent: entries
            .whole("utilization/gpu utilization/gpu_util")
            .unwrap_or(0),
        display_active: entries.flag("display_active").unwrap_or(false),
        mig: entries.flag("mig_mode/current mig_mode/current_mig"),
        compute_mode: match entries.text("compute_mode") {
            Some("Prohibited") => profile::COMPUTE_MODE_PROHIBITED,
            Some("Exclusive_Process") => profile::COMPUTE_MODE_EXCLUSIVE,
            _ => profile::COMPUTE_MODE_DEFAULT,
        },
        ecc: entries.flag("ecc_mode/current ecc_mode/current_ecc"),
        c2c: entries.flag("c2c_mode gpu_c2c_mode"),
        thermal,
        has_fan: entries.number("fan_speed").is_some(),
        power_limit_w: entries.watts(&[
            "current_power_limit",
            "enforced_power_limit",
            "power_limit",
        ]),
        default_power_limit_w,
        idle_w: entries.watts(&[
            "power_draw",
            "average_power_draw",
            "instant_power_draw",
            "instantaneous_power_draw",
        ]),
        idle_sm_mhz,
        max_sm_mhz: entries
            .positive("max_clocks/sm max_clocks/sm_clock")
            .unwrap_or(usual.max_sm_mhz),
        max_memory_mhz: entries
            .positive("max_clocks/memory max_clocks/mem_clock")
            .unwrap_or(usual.max_memory_mhz),
        lasting_throttle_reasons: throttle_reasons(entries),
        counters: counters(entries),
        sram_threshold_exceeded: entries.flag("*/sram_threshold_exceeded"),
        part_repair_pending: channel_pending.max(tpc_pending),
        unrepairable_memory: entries.flag("*/unrepairable_memory"),
        fabric: fabric(entries),
    };
    Ok(RecordedCard {
        model,
        profile,
        uuid: uuid(entries),
    })
}
