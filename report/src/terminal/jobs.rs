//! The terminal's tables about users' jobs: failure rates, and what `record` saw of each card.

use fleet_diagnosis::{Device, Rate, Spread};

use crate::layout::{Style, Table};
use crate::wording::{self, comma_list, or_blank};

const MOST_VALUES_OF_A_FACTOR: usize = 3;

/// Whether a factor earns room in a terminal. The page and the JSON have all of them.
fn is_worth_showing(rates_of_factor: &[Rate]) -> bool {
    match &*rates_of_factor[0].factor {
        "device" | "heated" => true,
        "job" | "node" | "gpus" => rates_of_factor.len() > 1,
        factor => factor.starts_with("env:"),
    }
}

/// For each of the main factors, the values that fail most often.
pub(super) fn rate_table(rates: &[Rate], style: Style) -> String {
    let mut table = Table::new(wording::RATE_HEADER);
    let factors = rates.chunk_by(|left, right| left.factor == right.factor);
    for rates_of_factor in factors.filter(|rates| is_worth_showing(rates)) {
        for rate in rates_of_factor.iter().take(MOST_VALUES_OF_A_FACTOR) {
            table.add_row(wording::rate_cells(rate));
        }
    }
    style.paragraph("", "The highest failure rates:") + &table.render(style)
}

fn range(spread: Option<Spread>, unit: &str) -> String {
    or_blank(spread.map(|spread| format!("{:.0} to {:.0} {unit}", spread.min, spread.max)))
}

/// The range of each card's readings while a job was recorded.
pub(super) fn telemetry_table(devices: &[Device], style: Style) -> String {
    let mut table = Table::new([
        "Device",
        "Temperature",
        "SM clock",
        "Memory in use",
        "Throttled by",
    ]);
    for device in devices {
        let Some(telemetry) = &device.telemetry else {
            continue;
        };
        let reasons = telemetry.throttle_reasons.iter().flatten();
        table.add_row([
            device.id.clone(),
            range(telemetry.temperature_c, "C"),
            range(telemetry.sm_clock_mhz, "MHz"),
            range(telemetry.used_mib, "MiB"),
            comma_list(reasons.filter(|&reason| reason != "idle")),
        ]);
    }
    table.render(style)
}
