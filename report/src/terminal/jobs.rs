//! The terminal's tables about users' jobs: failure rates, and what `record` saw of each card.

use fleet_diagnosis::{Device, Rate, Report, Spread};

use crate::analysis::standing::{self, RATES_CAVEAT, Standings};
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
fn highest_rates(rates: &[Rate]) -> impl Iterator<Item = &Rate> {
    let factors = rates.chunk_by(|left, right| left.factor == right.factor);
    factors
        .filter(|rates_of_factor| is_worth_showing(rates_of_factor))
        .flat_map(|rates_of_factor| rates_of_factor.iter().take(MOST_VALUES_OF_A_FACTOR))
}

/// The highest failure rates. Those of `analyze` come with what it concludes of each node and card.
pub(super) fn rate_table(report: &Report, style: Style) -> String {
    let Some(standings) = Standings::of(report) else {
        let mut table = Table::new(wording::RATE_HEADER);
        for rate in highest_rates(&report.rates) {
            table.add_row(wording::rate_cells(rate));
        }
        return style.paragraph("", "The highest failure rates:") + &table.render(style);
    };
    let mut table = Table::new(standing::HEADER);
    for rate in highest_rates(&report.rates) {
        table.add_row(standings.rate_cells(rate));
    }
    let caption = format!("The highest failure rates. {RATES_CAVEAT}");
    style.paragraph("", &caption) + &table.render(style)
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
