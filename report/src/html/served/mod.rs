//! The pages that a coordinator serves. Unlike a saved report, they link to each other.

mod charts;
mod history;

use std::io;

use fleet_diagnosis::{Report, timestamp};
use fleet_proto::text::{count, duration, printable, shorten};
use fleet_proto::{DeviceProgress, Inventory, Node, Progress, Run};
use maud::{Markup, html};
use serde_json::{Value, json};

pub use self::history::{card_history, node_history};
use super::{Frame, page, sentence, table, url_encoded};
use crate::lists::{run_json, run_kind};
use crate::wording::counted_models;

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

fn node_row(node: &Node) -> Option<Markup> {
    let inventory = node.inventory.as_ref()?;
    let models = inventory.gpus.iter().map(|gpu| gpu.model.as_str());
    Some(html! {
        tr {
            td { a href={ "/nodes/" (url_encoded(&inventory.node)) } { (printable(&inventory.node)) } }
            td { @if node.online { "online" } @else { b { "offline" } } }
            td { (printable(&counted_models(models))) }
            td { (printable(inventory.driver_version())) }
            td { (printable(&inventory.agent_version)) }
        }
    })
}

/// Writes the list of nodes, each with a link to the history of its slots.
pub fn nodes(nodes: &[Node]) -> String {
    let header = ["Node", "State", "GPUs", "Driver", "Agent"];
    let mut inventories = nodes.iter().filter_map(|node| node.inventory.as_ref());
    let frame = Frame {
        simulated: inventories.any(Inventory::simulated),
        ..SERVED
    };
    page(
        "Nodes",
        frame,
        table(header, nodes.iter().filter_map(node_row)),
    )
}

/// Describes a run that is going on as JSON, with what [`live`] shows of it.
pub fn live_json(run: &Run, progress: &Progress) -> Value {
    let device = |device: &DeviceProgress| {
        json!({
            "device": device.device,
            "activity": device.activity,
            "temperature_c": device.temperature_c,
            "power_w": device.power_w,
            "rounds": device.rounds,
            "wrong": device.wrong,
        })
    };
    let running: Value = progress.running.iter().map(device).collect();
    let notices: Value = progress
        .notices
        .iter()
        .map(|notice| &*notice.text)
        .collect();
    json!({
        "run": run_json(run),
        "progress": {
            "elapsed_seconds": progress.elapsed_ms as f64 / 1000.0,
            "remaining_seconds": progress.remaining_ms as f64 / 1000.0,
            "devices": progress.devices,
            "devices_running": progress.devices_running,
            "devices_done": progress.devices_done,
            "trials_done": progress.trials_done,
            "running": running,
            "notices": notices,
        },
    })
}
