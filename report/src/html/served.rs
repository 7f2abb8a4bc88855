//! The pages that a coordinator serves. Unlike a saved report, they link to each other.

use std::io;

use fleet_diagnosis::{CardHistory, HistoryEvent, HistoryKind, Report, timestamp};
use fleet_proto::text::{count, duration, printable, shorten};
use fleet_proto::{DeviceProgress, Progress, Run};
use maud::{Markup, html};

use super::{Frame, device_fragment, page, sentence, table, url_encoded};
use crate::history;
use crate::lists::run_kind;
use crate::wording::{comma_list, or_blank};

const MOST_HOSTLIST_CHARACTERS: usize = 200;

const SERVED: Frame = Frame {
    simulated: false,
    served: true,
    reloads: false,
};

/// Writes the page of a run that has ended, or of the fleet's state.
pub fn report(report: &Report) -> io::Result<String> {
    let simulated = report.simulated;
    super::report_page(
        report,
        Frame {
            simulated,
            ..SERVED
        },
    )
}

/// Writes the page that says why a request was refused or failed.
pub fn problem(title: &str, text: &str) -> String {
    page(title, SERVED, html! { p { (sentence(text)) } })
}

fn nodes_of(run: &Run) -> String {
    shorten(&run.nodes, MOST_HOSTLIST_CHARACTERS)
}

fn run_row(run: &Run) -> Markup {
    html! {
        tr {
            td { a href={ "/runs/" (run.id) } { "Run " (run.id) } }
            td { (timestamp(run.started_unix_ms)) }
            td { (printable(&run_kind(run))) }
            td { (run.state().name()) }
            td { b { (run.cause) } }
            td { (nodes_of(run)) }
            td { (printable(&run.started_by)) }
        }
    }
}

/// Writes the list of runs, which reloads itself while any of them is going on.
pub fn runs(runs: &[Run]) -> String {
    let body = if runs.is_empty() {
        html! { p { "No run yet. Start one with " code { "fleetctl burn-in --nodes all" } } }
    } else {
        let header = [
            "Run",
            "Started",
            "Kind",
            "State",
            "Cause",
            "Nodes",
            "Started by",
        ];
        table(header, runs.iter().map(run_row))
    };
    let frame = Frame {
        simulated: runs.iter().any(|run| run.simulated),
        reloads: !runs.iter().all(Run::is_over),
        ..SERVED
    };
    page("Runs", frame, body)
}

fn running_device_row(device: &DeviceProgress) -> Markup {
    html! {
        tr {
            td {
                a href={ "/cards/" (url_encoded(&device.device)) } { (printable(&device.device)) }
            }
            td { (device.activity) }
            td { @if let Some(celsius) = device.temperature_c { (celsius) " C" } }
            td { @if let Some(watts) = device.power_w { (watts) " W" } }
            td { (device.rounds) }
            td { @if device.wrong > 0 { b { (device.wrong) } } @else { "0" } }
        }
    }
}

/// How far a run has come. An experiment stops when it has its answer, so it has no time left.
fn progress_summary(run: &Run, progress: &Progress) -> Markup {
    let total_ms = progress.elapsed_ms.saturating_add(progress.remaining_ms);
    html! {
        "Running for " (duration(progress.elapsed_ms)) ". "
        @if run.reproduce().is_some() {
            (count(progress.trials_done, "trial")) " done."
        } @else {
            "About " (duration(progress.remaining_ms)) " left. "
            (progress.devices_done) " of " (count(progress.devices, "device")) " done, and "
            (progress.devices_running) " running. "
            progress value=(progress.elapsed_ms) max=(total_ms.max(1)) {}
        }
    }
}

/// Writes the page of a run that is going on. It reloads itself, and so becomes the run's report.
pub fn live(run: &Run, progress: &Progress) -> String {
    let header = [
        "Device",
        "Activity",
        "Temperature",
        "Power",
        "Rounds",
        "Wrong values",
    ];
    let body = html! {
        p { (printable(&run_kind(run))) " on " (nodes_of(run)) }
        p.outcome { (progress_summary(run, progress)) }
        @if !progress.running.is_empty() {
            (table(header, progress.running.iter().map(running_device_row)))
        }
        @if !progress.notices.is_empty() {
            h2 { "Events, newest first" }
            ul { @for notice in progress.notices.iter().rev() { li { (sentence(&notice.text)) } } }
        }
    };
    let frame = Frame {
        simulated: run.simulated,
        reloads: true,
        ..SERVED
    };
    let title = format!("Run {}: {}", run.id, run.state().name());
    page(&title, frame, body)
}

fn event_row(event: &HistoryEvent) -> Markup {
    html! {
        tr {
            td { (event.time) }
            td { (printable(&event.device)) }
            td { @if event.is(HistoryKind::Fault) { b { (event.kind) } } @else { (event.kind) } }
            td {
                @if let Some(run) = event.run {
                    a href={ "/runs/" (run) (device_fragment(&event.device)) } { "Run " (run) }
                }
            }
            td {
                @if let Some(code) = &event.code { b { (printable(code)) } ": " }
                (sentence(&event.text))
            }
        }
    }
}

/// Writes the page of the history of a card or a port, newest first.
pub fn card_history(card: &CardHistory) -> String {
    let is_port = card.port.is_some();
    let identity = comma_list([
        or_blank(card.model.as_ref()),
        or_blank((!is_port).then_some(&card.uuid)),
        or_blank(
            card.serial
                .as_ref()
                .map(|serial| format!("serial {serial}")),
        ),
    ]);
    let body = html! {
        p { (printable(&identity)) }
        p.outcome { (history::summary(card)) }
        (table(history::HEADER, card.events.iter().rev().map(event_row)))
    };
    let title = if is_port {
        format!("History of the port {}", card.device)
    } else {
        format!("History of the card last seen as {}", card.device)
    };
    let simulated = card.simulated;
    page(
        &title,
        Frame {
            simulated,
            ..SERVED
        },
        body,
    )
}
