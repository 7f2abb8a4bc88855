//! How often runs fail for the time that they run, as a sentence and two tables.

use fleet_diagnosis::{FailureRate, Reliability, SizeReliability};

use super::figure;

/// The titles of the columns that [`rate_rows`] fills.
pub(crate) const RATE_HEADER: [&str; 3] = ["Failure", "Count", "Per 1,000 node-days"];
/// What stands above the table of [`size_rows`].
pub(crate) const SIZE_CAPTION: &str = "Mean time to failure (MTTF) by job size";

/// Sizes go by powers of two, so only a damaged report has more rows.
const MOST_ROWS: usize = 33;

/// Whether most runs say how many GPUs they had.
fn counts_gpus(reliability: &Reliability) -> bool {
    reliability.size_unit == "gpus"
}

/// How much work the figures rest on, and how much of it was lost.
pub(crate) fn summary(reliability: &Reliability) -> String {
    let node_days = figure(reliability.node_days);
    let busy = format!("Nodes were busy for {node_days} node-days.");
    let (Some(lost), Some(all)) = (reliability.gpu_hours_lost, reliability.gpu_hours) else {
        return busy;
    };
    let share = format!("{} of {} GPU-hours", figure(lost), figure(all));
    if counts_gpus(reliability) {
        format!("{busy} Failed runs lost {share}.")
    } else {
        format!("{busy} Most runs do not give their GPUs. Among the rest, failures lost {share}.")
    }
}

/// A row for each kind of failure.
pub(crate) fn rate_rows(reliability: &Reliability) -> impl Iterator<Item = [String; 3]> {
    reliability.failures.iter().take(MOST_ROWS).map(rate_cells)
}

fn rate_cells(rate: &FailureRate) -> [String; 3] {
    [
        rate.kind.replace('-', " "),
        rate.count.to_string(),
        figure(rate.per_1000_node_days),
    ]
}

/// The titles of the columns that [`size_rows`] fills.
pub(crate) fn size_header(reliability: &Reliability) -> [&'static str; 7] {
    let unit = if counts_gpus(reliability) {
        "GPUs"
    } else {
        "Nodes"
    };
    [
        unit,
        "Runs",
        "Hours run",
        "Failed",
        "MTTF",
        "Crashed",
        "MTTF, crashes only",
    ]
}

/// A row for each size of job.
pub(crate) fn size_rows(reliability: &Reliability) -> impl Iterator<Item = [String; 7]> {
    reliability.by_size.iter().take(MOST_ROWS).map(size_cells)
}

fn size_cells(class: &SizeReliability) -> [String; 7] {
    let size = if class.from == class.to {
        class.from.to_string()
    } else {
        format!("{} to {}", class.from, class.to)
    };
    [
        size,
        class.runs.to_string(),
        figure(class.hours),
        class.failed.to_string(),
        mean_time(class.mean_hours_to_failure),
        class.crashed.to_string(),
        mean_time(class.mean_hours_to_crash),
    ]
}

fn mean_time(hours: Option<f64>) -> String {
    const MINUTES_AN_HOUR: f64 = 60.0;
    match hours {
        None => "-".into(),
        Some(hours @ ..1.0) => format!("{} min", figure(hours * MINUTES_AN_HOUR)),
        Some(hours) => format!("{} h", figure(hours)),
    }
}
