//! The history of a card, a port or a node, as `fleetctl history` shows it in a terminal.

pub(crate) mod figures;
pub(crate) mod slots;

use comfy_table::Color;
use fleet_diagnosis::{CardHistory, History, HistoryEvent, HistoryKind, MeasuredRun, Verdict};
use fleet_proto::text::count;

use crate::layout::{Style, Table};
use crate::wording::{SIMULATED, or_blank, short_model};

/// The titles of the columns in a table of events.
pub(crate) const HEADER: [&str; 5] = ["Time", "Device", "Event", "Run", "Detail"];
/// The terminal lists this many of the last runs. The JSON and the pages have more.
const RUNS_SHOWN: usize = 20;

/// Says how often the card or port has been faulty, and how the jobs on a card have fared.
pub(crate) fn summary(history: &CardHistory) -> String {
    let warning = if history.repeat_offender {
        "REPEAT OFFENDER: "
    } else {
        ""
    };
    let device = if history.port.is_some() {
        "port"
    } else {
        "card"
    };
    let faults = match history.incidents {
        0 => format!("No hardware fault has been found on this {device}."),
        1 => format!("This {device} has been found faulty once."),
        incidents => {
            format!("This {device} has been found faulty on {incidents} separate occasions.")
        }
    };
    if history.port.is_some() {
        return format!("{warning}{faults}");
    }
    let jobs = match history.jobs {
        0 => "No job is on record for it.".into(),
        jobs => format!(
            "{} of {} on it failed.",
            history.failed_jobs,
            count(jobs, "job")
        ),
    };
    format!("{warning}{faults} {jobs}")
}

fn title(history: &CardHistory) -> String {
    if let Some(link) = history.port {
        return format!("Port {} ({link})", history.device);
    }
    let model = short_model(history.model.as_deref().unwrap_or_default());
    let mut title = format!("{model} {}", history.uuid);
    if let Some(serial) = &history.serial {
        title += &format!(", serial {serial}");
    }
    format!("{title}, last seen as {}", history.device)
}

fn event_row(event: &HistoryEvent) -> [String; 5] {
    let detail = match &event.code {
        Some(code) => format!("{code}: {}", event.text),
        None => event.text.clone(),
    };
    [
        event.time.clone(),
        event.device.clone(),
        event.kind.clone(),
        or_blank(event.run),
        detail,
    ]
}

/// A table of the last `most` of these runs, under a heading.
fn figures_text(heading: &str, runs: &[&MeasuredRun], most: usize, style: Style) -> String {
    let shown = &runs[runs.len().saturating_sub(most)..];
    let mut table = Table::new(figures::HEADER)
        .colouring("Verdict")
        .optional("Errors");
    for run in shown {
        let is_a_pass = run.verdict == Verdict::Pass.to_string();
        table.add_coloured_row(figures::cells(run), (!is_a_pass).then_some(Color::Red));
    }
    let heading = if shown.len() < runs.len() {
        format!("{heading}: the last {} runs", shown.len())
    } else {
        heading.into()
    };
    format!("{}{}\n", style.heading("", &heading), table.render(style))
}

/// Shows the history of a card, a port, a slot or a node.
pub fn any_history_text(history: &History, style: Style) -> String {
    match history {
        History::Card(card) => history_text(card, style),
        History::Node(node) => slots::text(node, style),
    }
}

/// Lists a card's events and then its figures, oldest first, and ends with a summary.
pub fn history_text(history: &CardHistory, style: Style) -> String {
    let mut out = style.heading("", &title(history));
    if history.simulated {
        out += &style.paragraph("", SIMULATED);
    }
    let mut table = Table::new(HEADER).colouring("Event");
    for event in &history.events {
        let is_fault = event.is(HistoryKind::Fault);
        table.add_coloured_row(event_row(event), is_fault.then_some(Color::Red));
    }
    out += &format!("\n{}\n", table.render(style));
    if !history.measurements.is_empty() {
        let runs: Vec<_> = history.measurements.iter().collect();
        out += &figures_text("Figures", &runs, RUNS_SHOWN, style);
        out += &(style.paragraph("", figures::UNITS) + "\n");
    }
    if let Some(standing) = figures::standing(&history.measurements) {
        out += &style.paragraph("", &standing);
    }
    out + &style.paragraph("", &summary(history))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    fn summary(incidents: u32, jobs: u32) -> String {
        let history = json!({
            "uuid": "GPU-1", "device": "n1/gpu0", "events": [], "jobs": jobs, "failed_jobs": 0,
            "incidents": incidents, "repeat_offender": incidents > 1,
        });
        super::summary(&serde_json::from_value(history).unwrap())
    }

    #[test]
    fn the_summary_counts_jobs_only_if_there_were_some() {
        assert_eq!(
            summary(1, 0),
            "This card has been found faulty once. No job is on record for it."
        );
        assert_eq!(
            summary(2, 5),
            "REPEAT OFFENDER: This card has been found faulty on 2 separate occasions. \
             0 of 5 jobs on it failed."
        );
    }
}
