//! A device's entry in the report.

use fleet_proto::miscompare::Site;
use fleet_proto::stress::Purpose;
use fleet_proto::{Fabric, Gpu, Tally};

use crate::{
    Attempt, Coverage, Device, DeviceKind, FabricState, Health, LinkResult, Role, Spread, Target,
    Telemetry, TestResult, Verdict, WrongValue,
};

/// The rest are in the store.
const ERRORS_SHOWN_AN_ATTEMPT: usize = 16;
const THROTTLE_REASONS: [(u64, &str); 9] = [
    (0x1, "idle"),
    (0x2, "application-clocks"),
    (0x4, "power-cap"),
    (0x8, "hardware-slowdown"),
    (0x10, "sync-boost"),
    (0x20, "software-thermal"),
    (0x40, "hardware-thermal"),
    (0x80, "power-brake"),
    (0x100, "display-clock"),
];

pub fn known(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| text.into())
}

fn rounded(value: f64, places: i32) -> f64 {
    (value * 10f64.powi(places)).round() / 10f64.powi(places)
}

pub fn role(attempt: &Attempt) -> Role {
    match attempt.purpose() {
        Some(Purpose::Retest) => Role::Retest,
        Some(Purpose::Control) => Role::Control,
        Some(Purpose::Together) => Role::Together,
        _ => Role::First,
    }
}

pub fn describe(target: &Target<'_>, verdict: Verdict, reason: Option<String>) -> Device {
    let gpu = target.gpu.as_ref();
    let first = target.attempt(Purpose::First);
    let field = |field: fn(&Gpu) -> &String| gpu.map(field).and_then(|text| known(text));
    let host_mib = || {
        target
            .node
            .inventory
            .host
            .as_ref()
            .map_or(0, |host| host.memory_bytes >> 20)
    };
    let results = |attempt: &Attempt| {
        attempt
            .tallies
            .iter()
            .map(|tally| result(tally, role(attempt)))
            .collect::<Vec<_>>()
    };
    Device {
        id: target.id.clone(),
        node: target.node.name().into(),
        kind: if gpu.is_some() {
            DeviceKind::Gpu
        } else {
            DeviceKind::Host
        },
        verdict,
        reason,
        model: known(target.model()),
        uuid: field(|gpu| &gpu.uuid),
        pci_address: field(|gpu| &gpu.pci_address),
        serial: field(|gpu| &gpu.serial),
        slot: target.slot().map(Into::into),
        arch: field(|gpu| &gpu.arch),
        memory_mib: Some(gpu.map_or_else(host_mib, |gpu| gpu.memory_mib)).filter(|&mib| mib > 0),
        vbios: gpu.and_then(|gpu| known(&gpu.vbios)),
        power_limit_w: gpu.and_then(|gpu| gpu.power_limit_w),
        coverage: first
            .and_then(|attempt| attempt.coverage.clone())
            .map(coverage),
        tests: target.attempts().map(results).collect::<Vec<_>>().concat(),
        telemetry: first
            .filter(|attempt| attempt.telemetry.readings > 0)
            .map(telemetry),
        health: first.map(health),
        speeds: None,
        errors: target
            .attempts()
            .flat_map(|attempt| wrong_values(attempt).take(ERRORS_SHOWN_AN_ATTEMPT))
            .collect(),
        control_for: target
            .attempts()
            .filter_map(|attempt| known(&attempt.task.stress()?.control_for))
            .collect(),
        tested: None,
    }
}

fn health(attempt: &Attempt) -> Health {
    let fleet_proto::Health {
        retired_pages,
        remapped_rows,
        remap_failed,
        sram_threshold_exceeded,
        pcie_width,
        pcie_generation,
        nvlinks_active,
        part_repair_pending,
        unrepairable_memory,
        recovery_action,
        fabric,
        ..
    } = attempt.health;
    let counters: [fn(&fleet_proto::Health) -> _; 4] = [
        |it| it.ecc_corrected,
        |it| it.ecc_uncorrected,
        |it| it.pcie_replays,
        |it| it.nvlink_errors,
    ];
    let [ecc_corrected, ecc_uncorrected, pcie_replays, nvlink_errors] =
        counters.map(|counter| attempt.rise(counter));
    Health {
        ecc_corrected,
        ecc_uncorrected,
        pcie_replays,
        nvlink_errors,
        retired_pages,
        remapped_rows,
        remap_failed,
        sram_threshold_exceeded,
        pcie_width,
        pcie_generation,
        nvlinks_active,
        part_repair_pending,
        unrepairable_memory,
        recovery_action,
        fabric: fabric.map(|_| match attempt.health.fabric() {
            Fabric::None => FabricState::None,
            Fabric::Healthy => FabricState::Healthy,
            Fabric::NotJoined => FabricState::NotJoined,
            Fabric::Misconfigured => FabricState::Misconfigured,
            Fabric::Degraded => FabricState::Degraded,
        }),
    }
}

pub fn link(attempt: &Attempt) -> LinkResult {
    let TestResult {
        checked,
        wrong,
        gb_per_s,
        ..
    } = result(&attempt.total(), Role::First);
    let devices = attempt.task.devices.clone();
    LinkResult {
        devices,
        direct: attempt.coverage.as_ref().map(|it| it.code_path == "direct"),
        checked,
        wrong,
        gb_per_s,
    }
}

/// A card that heat holds back from the start never shows its top clock, so what it states counts too.
pub fn top_clock_mhz(attempt: &Attempt) -> Option<f32> {
    let seen = attempt.telemetry.sm_clock_mhz?.max;
    let stated = attempt.gpu().and_then(|gpu| gpu.max_sm_clock_mhz);
    let was_always_held = attempt
        .telemetry
        .thermal_cap_sm_clock_mhz
        .is_some_and(|held| held.max >= seen);
    Some(
        stated
            .filter(|_| was_always_held)
            .map_or(seen, |stated| seen.max(stated as f32)),
    )
}

pub fn clock_lost_percent(attempt: &Attempt) -> Option<f64> {
    let held = attempt.telemetry.thermal_cap_sm_clock_mhz?.mean;
    let top = top_clock_mhz(attempt)?;
    Some(rounded(f64::from(100.0 * (1.0 - held / top)), 1)).filter(|percent| percent.is_finite())
}

fn coverage(fact: fleet_proto::Coverage) -> Coverage {
    let fleet_proto::Coverage {
        tested_bytes,
        free_bytes,
        total_bytes,
        headroom_bytes,
        units,
        code_path,
        ..
    } = fact;
    Coverage {
        tested_bytes,
        free_bytes,
        total_bytes,
        headroom_bytes,
        units,
        code_path,
    }
}

fn result(tally: &Tally, role: Role) -> TestResult {
    let rate = |amount: u64| {
        (amount > 0 && tally.busy_ns > 0).then(|| rounded(amount as f64 / tally.busy_ns as f64, 1))
    };
    TestResult {
        name: tally.test().name().into(),
        role,
        rounds: tally.rounds,
        failed_rounds: tally.failed_rounds,
        checked: tally.checked,
        wrong: tally.wrong,
        planted: tally.planted,
        planted_caught: tally.planted_caught,
        seconds: rounded(tally.busy_ns as f64 / 1e9, 6),
        gb_per_s: rate(tally.bytes_moved),
        gflop_per_s: rate(tally.flops),
    }
}

pub fn telemetry(attempt: &Attempt) -> Telemetry {
    let window = &attempt.telemetry;
    let heated = attempt.heated.as_ref();
    let heating_power_w = heated.and_then(|heated| heated.power_w);
    let limit_w = attempt.gpu().and_then(|gpu| gpu.power_limit_w);
    let spread = |spread: Option<fleet_proto::Spread>| {
        let [min, mean, max] = spread
            .map(|spread| [spread.min, spread.mean, spread.max])?
            .map(|value| rounded(value.into(), 1));
        (min + mean + max)
            .is_finite()
            .then_some(Spread { min, mean, max })
    };
    let names = |bits: u64| {
        THROTTLE_REASONS
            .iter()
            .filter(|(bit, _)| bits & bit != 0)
            .map(|(_, name)| (*name).into())
            .collect()
    };
    Telemetry {
        temperature_c: spread(window.temperature_c),
        power_w: spread(window.power_w),
        sm_clock_mhz: spread(window.sm_clock_mhz),
        memory_clock_mhz: spread(window.memory_clock_mhz),
        fan_percent: spread(window.fan_percent),
        used_mib: spread(window.used_mib),
        throttle_reasons: window.throttle_reasons.map(names),
        heated_to_c: heated.map(|heated| heated.temperature_c),
        clock_lost_to_heat_percent: clock_lost_percent(attempt),
        levelled: heated.map(|heated| heated.levelled),
        heater: heated.and_then(|heated| known(&heated.heater)),
        heating_power_w,
        heating_power_percent: heating_power_w.zip(limit_w).and_then(|(watts, limit)| {
            watts
                .saturating_mul(100)
                .saturating_add(limit / 2)
                .checked_div(limit)
        }),
        max_memory_temperature_c: window.max_memory_temperature_c,
        min_margin_c: window.min_margin_c,
        series: attempt.trace.series(),
    }
}

fn wrong_values(attempt: &Attempt) -> impl Iterator<Item = WrongValue> {
    attempt.errors.iter().flat_map(move |errors| {
        errors.samples.iter().map(move |sample| WrongValue {
            test: errors.test().name().into(),
            role: role(attempt),
            round: errors.round,
            offset: (sample.site() == Site::Memory && !sample.is_garbled).then_some(sample.offset),
            expected: format!("{:#018x}", sample.expected),
            got: format!("{:#018x}", sample.got),
            unit: sample.unit,
            part: (sample.part != 0).then(|| sample.part().unit().into()),
            temperature_c: errors.temperature_c,
        })
    })
}
