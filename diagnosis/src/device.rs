//! Turns what was observed of a device into its entry in the report.

use fleet_proto::stress::Purpose;
use fleet_proto::{Fabric, Gpu, Miscompare, Miscompares, Tally, ids};

use crate::{
    Attempt, Coverage, Device, DeviceKind, FabricState, Health, LinkResult, LinkSummary, Role,
    Spread, Target, Telemetry, TestResult, Verdict, WrongValue,
};

/// The report shows this many wrong values of each attempt. The rest are in the store.
const ERRORS_SHOWN_PER_ATTEMPT: usize = 16;
const BYTES_PER_MIB: u64 = 1 << 20;
/// NVML's bit for each reason to hold the clocks down, and the report's word for it.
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

/// Facts leave a text empty when it is unknown, and the report makes it null.
pub(crate) fn known(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| text.into())
}

/// Rounds to a number of decimal places.
pub(crate) fn rounded(value: f64, places: i32) -> f64 {
    let scale = 10f64.powi(places);
    (value * scale).round() / scale
}

/// Why an attempt was made, as the report says it.
pub(crate) fn role(attempt: &Attempt) -> Role {
    match attempt.purpose() {
        Some(Purpose::Retest) => Role::Retest,
        Some(Purpose::Control) => Role::Control,
        Some(Purpose::Together) => Role::Together,
        _ => Role::First,
    }
}

impl Device {
    /// An entry that says nothing but what the device is, and its verdict.
    pub(crate) fn bare(id: &str, kind: DeviceKind, verdict: Verdict) -> Self {
        Self {
            id: id.into(),
            node: ids::node_of(id).into(),
            kind,
            verdict,
            reason: None,
            model: None,
            uuid: None,
            pci_address: None,
            serial: None,
            slot: None,
            arch: None,
            memory_mib: None,
            vbios: None,
            power_limit_w: None,
            coverage: None,
            tests: Vec::new(),
            telemetry: None,
            health: None,
            speeds: None,
            errors: Vec::new(),
            control_for: Vec::new(),
            tested: None,
            passes: Vec::new(),
            not_tested: Vec::new(),
            measured: None,
            sign_off: None,
            port: None,
        }
    }
}

/// A device's entry, without its speeds, which need the other cards of the run, and without what
/// [`add_results`] gives it.
pub(crate) fn describe(target: &Target<'_>, verdict: Verdict, reason: Option<String>) -> Device {
    let gpu = target.gpu.as_ref();
    let gpu_text = |field: fn(&Gpu) -> &String| known(field(gpu?));
    let first = target.attempt(Purpose::First);
    let errors = target
        .attempts()
        .flat_map(|attempt| wrong_values(attempt).take(ERRORS_SHOWN_PER_ATTEMPT));
    let control_for = target
        .attempts()
        .filter_map(|attempt| known(&attempt.task.stress()?.control_for));
    let kind = match gpu {
        Some(_) => DeviceKind::Gpu,
        None => DeviceKind::Host,
    };
    Device {
        reason,
        model: known(target.model()),
        uuid: gpu_text(|gpu| &gpu.uuid),
        pci_address: gpu_text(|gpu| &gpu.pci_address),
        serial: gpu_text(|gpu| &gpu.serial),
        slot: target.slot().map(Into::into),
        arch: gpu_text(|gpu| &gpu.arch),
        memory_mib: memory_mib(target),
        vbios: gpu_text(|gpu| &gpu.vbios),
        power_limit_w: gpu.and_then(|gpu| gpu.power_limit_w),
        coverage: first.and_then(coverage),
        health: first.map(health),
        errors: errors.collect(),
        control_for: control_for.collect(),
        ..Device::bare(&target.id, kind, verdict)
    }
}

/// Adds the results of a device's tests and its readings, which are most of its entry.
pub(crate) fn add_results(device: &mut Device, target: &Target<'_>) {
    let first = target.attempt(Purpose::First);
    let first_with_readings = first.filter(|first| first.telemetry.readings > 0);
    device.tests = test_results(target);
    device.telemetry = first_with_readings.map(telemetry);
}

fn memory_mib(target: &Target<'_>) -> Option<u64> {
    let mib = match &target.gpu {
        Some(gpu) => gpu.memory_mib,
        None => target.node.inventory.host.as_ref()?.memory_bytes / BYTES_PER_MIB,
    };
    (mib > 0).then_some(mib)
}

fn coverage(attempt: &Attempt) -> Option<Coverage> {
    let coverage = attempt.coverage.as_ref()?;
    Some(Coverage {
        tested_bytes: coverage.tested_bytes,
        free_bytes: coverage.free_bytes,
        total_bytes: coverage.total_bytes,
        headroom_bytes: coverage.headroom_bytes,
        units: coverage.units,
        code_path: coverage.code_path.clone(),
    })
}

fn test_results(target: &Target<'_>) -> Vec<TestResult> {
    // Spare capacity would add up over a large fleet's cards.
    let count = target.attempts().map(|attempt| attempt.tallies.len()).sum();
    let mut results = Vec::with_capacity(count);
    for attempt in target.attempts() {
        for tally in &attempt.tallies {
            results.push(test_result(tally, role(attempt)));
        }
    }
    results
}

fn test_result(tally: &Tally, role: Role) -> TestResult {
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
        gb_per_s: billions_per_second(tally.bytes_moved, tally.busy_ns),
        gflop_per_s: billions_per_second(tally.flops, tally.busy_ns),
    }
}

fn billions_per_second(amount: u64, nanoseconds: u64) -> Option<f64> {
    (amount > 0 && nanoseconds > 0).then(|| rounded(amount as f64 / nanoseconds as f64, 1))
}

/// The entry of a test between two cards.
pub(crate) fn link(summary: &LinkSummary) -> LinkResult {
    LinkResult {
        devices: summary.ends.iter().map(ToString::to_string).collect(),
        direct: summary.is_direct,
        checked: summary.checked,
        wrong: summary.wrong,
        gb_per_s: link_gb_per_s(summary),
    }
}

/// The speed of a link's copies, one way.
pub(crate) fn link_gb_per_s(summary: &LinkSummary) -> Option<f64> {
    billions_per_second(summary.bytes_moved, summary.busy_ns)
}

fn health(attempt: &Attempt) -> Health {
    let latest = &attempt.health;
    let fabric = match latest.fabric() {
        Fabric::None => FabricState::None,
        Fabric::Healthy => FabricState::Healthy,
        Fabric::NotJoined => FabricState::NotJoined,
        Fabric::Misconfigured => FabricState::Misconfigured,
        Fabric::Degraded => FabricState::Degraded,
    };
    Health {
        ecc_corrected: attempt.rise(|health| health.ecc_corrected),
        ecc_uncorrected: attempt.rise(|health| health.ecc_uncorrected),
        pcie_replays: attempt.rise(|health| health.pcie_replays),
        nvlink_errors: attempt.rise(|health| health.nvlink_errors),
        retired_pages: latest.retired_pages,
        remapped_rows: latest.remapped_rows,
        remap_failed: latest.remap_failed,
        sram_threshold_exceeded: latest.sram_threshold_exceeded,
        pcie_width: latest.pcie_width,
        pcie_generation: latest.pcie_generation,
        nvlinks_active: latest.nvlinks_active,
        part_repair_pending: latest.part_repair_pending,
        unrepairable_memory: latest.unrepairable_memory,
        recovery_action: latest.recovery_action,
        fabric: latest.fabric.is_some().then_some(fabric),
    }
}

/// The clock that a card would reach if it were cool.
pub(crate) fn top_clock_mhz(attempt: &Attempt) -> Option<f32> {
    let seen = attempt.telemetry.sm_clock_mhz?.max;
    let capped = attempt.telemetry.thermal_cap_sm_clock_mhz;
    // A card that heat holds back from the start never shows its top clock, so it is asked.
    let was_always_capped = capped.is_some_and(|capped| capped.max >= seen);
    match attempt.gpu().and_then(|gpu| gpu.max_sm_clock_mhz) {
        Some(stated) if was_always_capped => Some(seen.max(stated as f32)),
        _ => Some(seen),
    }
}

/// How far below its top clock a card ran while heat held it back.
pub(crate) fn clock_lost_percent(attempt: &Attempt) -> Option<f64> {
    let capped = attempt.telemetry.thermal_cap_sm_clock_mhz?.mean;
    let top = top_clock_mhz(attempt)?;
    let percent = rounded(f64::from(100.0 * (1.0 - capped / top)), 1);
    percent.is_finite().then_some(percent)
}

/// What a card's sensors read during an attempt.
pub(crate) fn telemetry(attempt: &Attempt) -> Telemetry {
    let window = &attempt.telemetry;
    let heated = attempt.heated.as_ref();
    Telemetry {
        temperature_c: window.temperature_c.and_then(spread),
        power_w: window.power_w.and_then(spread),
        sm_clock_mhz: window.sm_clock_mhz.and_then(spread),
        memory_clock_mhz: window.memory_clock_mhz.and_then(spread),
        fan_percent: window.fan_percent.and_then(spread),
        used_mib: window.used_mib.and_then(spread),
        throttle_reasons: window.throttle_reasons.map(throttle_reasons),
        heated_to_c: heated.map(|heated| heated.temperature_c),
        clock_lost_to_heat_percent: clock_lost_percent(attempt),
        levelled: heated.map(|heated| heated.levelled),
        heater: heated.and_then(|heated| known(&heated.heater)),
        heating_power_w: heated.and_then(|heated| heated.power_w),
        heating_power_percent: heating_power_percent(attempt),
        max_memory_temperature_c: window.max_memory_temperature_c,
        min_margin_c: window.min_margin_c,
        series: attempt.trace.series(),
    }
}

/// `None` if a figure is not finite, since JSON cannot hold that.
fn spread(readings: fleet_proto::Spread) -> Option<Spread> {
    let min = rounded(readings.min.into(), 1);
    let mean = rounded(readings.mean.into(), 1);
    let max = rounded(readings.max.into(), 1);
    let are_finite = (min + mean + max).is_finite();
    are_finite.then_some(Spread { min, mean, max })
}

fn throttle_reasons(bits: u64) -> Vec<String> {
    THROTTLE_REASONS
        .into_iter()
        .filter(|(bit, _)| bits & bit != 0)
        .map(|(_, name)| name.into())
        .collect()
}

/// The power while heating as a share of the power limit, to the nearest percent.
fn heating_power_percent(attempt: &Attempt) -> Option<u32> {
    let watts = attempt.heated.as_ref()?.power_w?;
    let limit = attempt.gpu()?.power_limit_w?;
    let hundredfold = watts.saturating_mul(100);
    hundredfold.saturating_add(limit / 2).checked_div(limit)
}

fn wrong_values(attempt: &Attempt) -> impl Iterator<Item = WrongValue> {
    let role = role(attempt);
    attempt.errors.iter().flat_map(move |errors| {
        let samples = errors.samples.iter();
        samples.map(move |sample| wrong_value(role, errors, sample))
    })
}

fn wrong_value(role: Role, errors: &Miscompares, sample: &Miscompare) -> WrongValue {
    let names_part = sample.part != 0;
    WrongValue {
        test: errors.test().name().into(),
        role,
        round: errors.round,
        offset: sample.is_bad_cell().then_some(sample.offset),
        expected: format!("{:#018x}", sample.expected),
        got: format!("{:#018x}", sample.got),
        unit: sample.unit,
        part: names_part.then(|| sample.part().unit().into()),
        temperature_c: errors.temperature_c,
    }
}
