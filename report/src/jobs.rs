//! The tables of the verbs that are about users' jobs.

use comfy_table::Color;
use fleet_diagnosis::{CardHistory, Device, Rate, Spread};
use fleet_proto::text::count;

use crate::layout::{Style, short_model};

const RATES_A_FACTOR: usize = 3;

/// Of each factor that has more than one value, those that fail most. Jobs and devices say the most.
pub(crate) fn rates(rates: &[Rate], style: Style) -> String {
    let telling = |of_factor: &&[Rate]| match &*of_factor[0].factor {
        "device" | "heated" => true,
        "job" | "node" | "gpus" => of_factor.len() > 1,
        other => other.starts_with("env:"),
    };
    let shown = rates
        .chunk_by(|left, right| left.factor == right.factor)
        .filter(telling)
        .flat_map(|it| it.iter().take(RATES_A_FACTOR));
    let row = |rate: &Rate| {
        let interval = format!("{:.0}% to {:.0}%", 100.0 * rate.low, 100.0 * rate.high);
        (
            [
                rate.factor.clone(),
                rate.value.clone(),
                format!("{} of {}", rate.failed, rate.runs),
                interval,
            ],
            None,
        )
    };
    style.table(
        ["MOST FAILURES BY", "VALUE", "FAILED", "95% INTERVAL"],
        0,
        shown.map(row),
    )
}

pub(crate) fn watched(devices: &[Device], style: Style) -> String {
    let row = |device: &Device| {
        let telemetry = device.telemetry.as_ref()?;
        let range = |spread: Option<Spread>, unit| {
            spread
                .map(|it| format!("{:.0} to {:.0} {unit}", it.min, it.max))
                .unwrap_or_default()
        };
        let reasons = telemetry
            .throttle_reasons
            .iter()
            .flatten()
            .filter(|reason| *reason != "idle")
            .cloned()
            .collect::<Vec<_>>();
        let figures = [
            (telemetry.temperature_c, "C"),
            (telemetry.sm_clock_mhz, "MHz"),
            (telemetry.used_mib, "MiB"),
        ];
        let [heat, clock, memory] = figures.map(|(spread, unit)| range(spread, unit));
        Some((
            [device.id.clone(), heat, clock, memory, reasons.join(", ")],
            None,
        ))
    };
    style.table(
        [
            "DEVICE",
            "TEMPERATURE",
            "CLOCK",
            "MEMORY IN USE",
            "SLOWED BY",
        ],
        0,
        devices.iter().filter_map(row),
    )
}

pub(crate) fn life_summary(life: &CardHistory) -> String {
    let offender = if life.repeat_offender {
        "REPEAT OFFENDER: "
    } else {
        ""
    };
    format!(
        "{offender}{} of hardware. {} of {} on it failed.",
        count(life.incidents, "incident"),
        life.failed_jobs,
        count(life.jobs, "job")
    )
}

pub fn life_text(life: &CardHistory, style: Style) -> String {
    let serial = life
        .serial
        .as_ref()
        .map(|serial| format!(", serial {serial}"))
        .unwrap_or_default();
    let title = format!(
        "{} {}{serial}, last seen as {}",
        short_model(life.model.as_deref().unwrap_or("")),
        life.uuid,
        life.device
    );
    let row = |event: &fleet_diagnosis::HistoryEvent| {
        let said = event
            .code
            .as_ref()
            .map_or(event.text.clone(), |code| format!("{code}: {}", event.text));
        let run = event.run.map(|run| run.to_string()).unwrap_or_default();
        (
            [
                event.time.clone(),
                event.device.clone(),
                event.kind.clone(),
                run,
                said,
            ],
            (event.kind == "fault").then_some(Color::Red),
        )
    };
    let summary = life_summary(life);
    let table = style.table(
        ["TIME", "DEVICE", "EVENT", "RUN", "WHAT"],
        2,
        life.events.iter().map(row),
    );
    let simulated = if life.simulated {
        style.paragraph("", crate::wording::SIMULATED)
    } else {
        String::new()
    };
    format!(
        "{}{simulated}\n{table}\n{}",
        style.bold(&style.paragraph("", &title)),
        style.paragraph("", &summary)
    )
}
