//! One card's part of a dump, as the answers that NVML gave. Each value is looked for under the names of the text and
//! of the XML, from driver 418 to 610.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use nvml_wrapper_sys::bindings::field_id::*;

use super::RecordedCard;
use super::dump::{self, Entries};
use crate::model::{DriverVersion, Model};
use crate::profile::{self, Fabric, LimitForm, Process, Profile, Thermal};

const CUT_SHORT: &str =
    "so the dump is cut short or filtered: save the whole output of `nvidia-smi -q`";
/// A reading outside these is a placeholder.
const DEGREES: std::ops::RangeInclusive<f64> = -50.0..=200.0;

/// The reasons for throttling that are no mere setting, by the end of their names.
const REASONS: [(u64, &str); 4] = [
    (0x8, "*hw_slowdown"),
    (0x20, "*sw_thermal_slowdown"),
    (0x40, "*hw_thermal_slowdown"),
    (0x80, "*hw_power_brake_slowdown"),
];

/// Each field is the sum of these counts, or a flag.
const COUNTERS: [(u32, &str); 10] = [
    (
        NVML_FI_DEV_ECC_SBE_VOL_TOTAL,
        "ecc_errors/volatile/sram_correctable ecc_errors/volatile/dram_correctable ecc_errors/volatile/single_bit/total",
    ),
    (
        NVML_FI_DEV_ECC_DBE_VOL_TOTAL,
        "ecc_errors/volatile/sram_uncorrectable ecc_errors/volatile/dram_uncorrectable ecc_errors/volatile/double_bit/total",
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
/// In the order of NVML's numbers.
const RECOVERY_ACTIONS: [&str; 5] = ["None", "Reset", "Reboot", "Drain P2P", "Drain and Reset"];

fn counters(entries: &Entries) -> BTreeMap<u32, u64> {
    let count = |&(field, paths): &(u32, &str)| {
        let sum = entries
            .all(paths)
            .filter_map(dump::number)
            .map(|count| count as u64)
            .reduce(u64::saturating_add);
        Some((field, sum.or(entries.flag(paths).map(u64::from))?))
    };
    let action = entries.text("gpu_recovery_action").and_then(|said| {
        let number = RECOVERY_ACTIONS
            .iter()
            .position(|name| said.eq_ignore_ascii_case(name))?;
        Some((NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, number as u64))
    });
    COUNTERS.iter().filter_map(count).chain(action).collect()
}

fn thermal(entries: &Entries) -> Result<Thermal> {
    let degrees = |paths| {
        entries
            .number(paths)
            .filter(|value| DEGREES.contains(value))
            .map(|value| value as i32)
    };
    let idle_c = degrees("temperature/gpu_current_temp temperature/gpu_temp");
    let idle_c = idle_c.with_context(|| format!("it has no temperature, {CUT_SHORT}"))?;
    let margin = degrees("*/gpu_t_limit_temp */gpu_current_t_limit_temp */gpu_temp_tlimit");
    let offsets = degrees("*/gpu_slowdown_t_limit_temp */gpu_slowdown_t_limit_temp_specification */gpu_temp_slow_tlimit_threshold")
        .zip(degrees("*/gpu_shutdown_t_limit_temp */gpu_shutdown_t_limit_temp_specification */gpu_temp_max_tlimit_threshold"));
    let limits = degrees("*/gpu_slowdown_temp */gpu_temp_slow_threshold")
        .zip(degrees("*/gpu_shutdown_temp */gpu_temp_max_threshold"));

    let (form, (slowdown_c, shutdown_c)) = match (margin.zip(offsets), limits) {
        (Some((margin, (slowdown, shutdown))), _) => (
            LimitForm::Margins,
            (idle_c + margin - slowdown, idle_c + margin - shutdown),
        ),
        (_, Some(limits)) => (LimitForm::Temperatures, limits),
        _ => (
            LimitForm::Unstated,
            (profile::USUAL_SLOWDOWN_C, profile::USUAL_SHUTDOWN_C),
        ),
    };
    let maximum_c = margin.map(|margin| idle_c + margin).or(degrees(
        "*/gpu_max_operating_temp */gpu_temp_max_gpu_threshold",
    ));
    Ok(Thermal {
        form,
        idle_c,
        maximum_c: maximum_c.unwrap_or(slowdown_c - profile::MAXIMUM_BELOW_SLOWDOWN_C),
        slowdown_c,
        shutdown_c,
        target_c: degrees(
            "temperature/gpu_target_temperature temperature/gpu_target_temperature_specification",
        ),
        memory_above_core_c: degrees("*/memory_current_temp */memory_temp")
            .map(|celsius| celsius - idle_c),
        memory_max_c: degrees("*/memory_max_operating_temp */gpu_temp_max_mem_threshold"),
    })
}

fn processes(entries: &Entries) -> Vec<Process> {
    let kinds = entries.all("processes/process_id/type processes/process_info/type");
    let mut sizes =
        entries.all("processes/process_id/used_gpu_memory processes/process_info/used_memory");
    let process = |kind: &str| Process {
        computes: kind.contains('C'),
        draws: kind.contains('G'),
        mib: sizes
            .next()
            .and_then(dump::number)
            .map(|mib| u64::from(mib as u32)),
    };
    kinds.map(process).collect()
}

fn fabric(entries: &Entries) -> Option<Fabric> {
    const FAILED: u32 = 999;
    let state = match entries.text("fabric/state")? {
        "Not Started" => 1,
        "In Progress" => 2,
        "Completed" => profile::FABRIC_COMPLETED,
        _ => return None,
    };
    let is_degraded = entries
        .text("fabric/health/bandwidth")
        .map(|bandwidth| bandwidth == "Degraded");
    let others = [
        "*/route_recovery_in_progress",
        "*/route_unhealthy",
        "*/access_timeout_recovery",
    ];
    let flags = std::iter::once(is_degraded).chain(others.map(|path| entries.flag(path)));
    // Two bits a flag: 0 is unknown, 1 true and 2 false.
    let health_mask = flags.rev().fold(0, |mask, flag| {
        mask << 2 | flag.map_or(0, |is_set| 2 - u32::from(is_set))
    });
    let status = if entries.text("fabric/status") == Some("Success") {
        0
    } else {
        FAILED
    };
    Some(Fabric {
        state,
        status,
        health_mask,
    })
}

pub fn card(entries: &Entries, driver: &DriverVersion, index: u32) -> Result<RecordedCard> {
    // Nothing that a card says of itself comes near 2^20, and so no product of two such figures overflows.
    let whole = |paths: &str| {
        entries
            .number(paths)
            .filter(|value| (0.0..1e6).contains(value))
            .map(|it| it.round() as u32)
    };
    let positive = |paths: &str| whole(paths).filter(|&value| value > 0);
    let watts = |names: &[&str]| {
        let sections = [
            "gpu_power_readings",
            "power_readings",
            "gpu_power_readings/gpu_ceiling_power_limit",
        ];
        names.iter().find_map(|name| {
            sections
                .iter()
                .find_map(|section| positive(&format!("{section}/{name}")))
        })
    };

    let name = entries
        .text("product_name")
        .with_context(|| format!("it has no name, {CUT_SHORT}"))?;
    let memory_mib = positive("fb_memory_usage/total")
        .with_context(|| format!("it has no memory, {CUT_SHORT}"))?;
    let thermal = thermal(entries)?;
    let idle_sm_mhz = whole("clocks/sm clocks/sm_clock")
        .with_context(|| format!("it has no clocks, {CUT_SHORT}"))?;
    let default_power_limit_w = watts(&["default_power_limit"]);
    let model = Model::find(name).or_else(|_| {
        Model::nearest(
            entries.text("product_architecture"),
            memory_mib.into(),
            default_power_limit_w,
        )
    })?;
    let usual = Profile::of_model(&model, driver, index, 0);
    let taken_mib: u32 = ["fb_memory_usage/reserved", "fb_memory_usage/used"]
        .into_iter()
        .filter_map(whole)
        .sum();
    let pending =
        ["*/channel_repair_pending", "*/tpc_repair_pending"].map(|path| entries.flag(path));
    let pcie_max_width =
        positive("*/link_width/max */max_link_width").unwrap_or(usual.pcie_max_width);

    let profile = Profile {
        name: name.into(),
        serial: entries.text("serial_number serial").map(Into::into),
        vbios: entries.text("vbios_version").map(Into::into),
        pci: entries
            .text("id")
            .and_then(super::pci_address)
            .unwrap_or(usual.pci),
        pcie_generation: positive("*/pcie_generation/max */max_link_gen")
            .unwrap_or(usual.pcie_generation),
        pcie_max_width,
        // A dump says nothing of the port above the card, so a narrow link is taken to be wired so.
        wired_lanes: positive("*/link_width/current */current_link_width")
            .unwrap_or(pcie_max_width),
        memory_mib: memory_mib.into(),
        taken_mib: taken_mib.into(),
        processes: processes(entries),
        utilization_percent: whole("utilization/gpu utilization/gpu_util").unwrap_or(0),
        display_active: entries.flag("display_active").unwrap_or(false),
        mig: entries.flag("mig_mode/current mig_mode/current_mig"),
        compute_mode: match entries.text("compute_mode") {
            Some("Prohibited") => 2,
            Some("Exclusive_Process") => 3,
            _ => 0,
        },
        ecc: entries.flag("ecc_mode/current ecc_mode/current_ecc"),
        c2c: entries.flag("c2c_mode gpu_c2c_mode"),
        thermal,
        has_fan: entries.number("fan_speed").is_some(),
        power_limit_w: watts(&["current_power_limit", "enforced_power_limit", "power_limit"]),
        default_power_limit_w,
        idle_w: watts(&[
            "power_draw",
            "average_power_draw",
            "instant_power_draw",
            "instantaneous_power_draw",
        ]),
        idle_sm_mhz,
        max_sm_mhz: positive("max_clocks/sm max_clocks/sm_clock").unwrap_or(usual.max_sm_mhz),
        max_memory_mhz: positive("max_clocks/memory max_clocks/mem_clock")
            .unwrap_or(usual.max_memory_mhz),
        standing_reasons: REASONS
            .iter()
            .filter(|(_, path)| entries.flag(path) == Some(true))
            .map(|(bit, _)| bit)
            .sum(),
        counters: counters(entries),
        sram_threshold_exceeded: entries.flag("*/sram_threshold_exceeded"),
        part_repair_pending: pending.into_iter().max().flatten(),
        unrepairable_memory: entries.flag("*/unrepairable_memory"),
        fabric: fabric(entries),
    };
    let uuid = entries
        .text("gpu_uuid uuid")
        .map(|text| text.trim_start_matches("GPU-").replace('-', ""));
    Ok(RecordedCard {
        model,
        profile,
        uuid: uuid.and_then(|hex| u128::from_str_radix(&hex, 16).ok()),
    })
}
