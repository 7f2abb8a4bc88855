//! The pages that only a coordinator has.

use fleet_diagnosis::{CardHistory, Report, timestamp};
use fleet_proto::text::{count, duration, printable, shorten};
use fleet_proto::{Progress, Run};
use maud::html;

use super::{Frame, encoded, page, table};

fn frame(simulated: bool, reloads: bool) -> Frame {
    Frame {
        simulated,
        served: true,
        reloads,
    }
}

pub fn report(report: &Report) -> std::io::Result<String> {
    super::render(report, true)
}

pub fn problem(title: &str, text: &str) -> String {
    page(
        title,
        frame(false, false),
        html! { p { (printable(text)) } },
    )
}

pub fn runs(runs: &[Run]) -> String {
    let rows = html! {
        @for run in runs { tr {
            td { a href={ "/runs/" (run.id) } { "Run " (run.id) } }
            td { (timestamp(run.started_unix_ms)) }
            td { (printable(&crate::lists::what(run))) }
            td { (run.state().name()) }
            td { b { (run.cause) } }
            td { (shorten(&run.nodes, 200)) }
            td { (printable(&run.started_by)) }
        } }
    };
    let body = html! {
        @if runs.is_empty() { p { "No run yet. Start one with " code { "fleetctl burn-in --nodes all" } } }
        @else { (table(["Run", "Started", "What", "State", "Cause", "Nodes", "By"], rows)) }
    };
    page(
        "Runs",
        frame(
            runs.iter().any(|run| run.simulated),
            !runs.iter().all(Run::is_over),
        ),
        body,
    )
}

/// It reloads itself, and so becomes the report when the run ends.
pub fn live(run: &Run, progress: &Progress) -> String {
    let figure =
        |value: Option<String>, unit| value.map(|it| format!("{it} {unit}")).unwrap_or_default();
    let rows = html! {
        @for device in &progress.running { tr {
            td { a href={ "/cards/" (encoded(&device.device)) } { (printable(&device.device)) } }
            td { (device.activity) }
            td { (figure(device.temperature_c.map(|it| it.to_string()), "C")) }
            td { (figure(device.power_w.map(|it| it.to_string()), "W")) }
            td { (device.rounds) }
            td { @if device.wrong > 0 { b { (device.wrong) } } @else { "0" } }
        } }
    };
    let body = html! {
        p { (printable(&crate::lists::what(run))) " on " (shorten(&run.nodes, 200)) }
        p.outcome {
            (duration(progress.elapsed_ms)) " gone. "
            @if run.reproduce().is_some() { (count(progress.trials_done, "trial")) " done." } @else {
                "About " (duration(progress.remaining_ms)) " left. " (progress.devices_done) " of " (count(progress.devices, "device")) " done, and "
                (progress.devices_running) " running. "
                progress value=(progress.elapsed_ms) max=((progress.elapsed_ms + progress.remaining_ms).max(1)) {}
            }
        }
        @if !progress.running.is_empty() { (table(["Device", "Doing", "Temperature", "Power", "Rounds", "Wrong values"], rows)) }
        @if !progress.notices.is_empty() {
            h2 { "News, the latest first" }
            ul { @for notice in progress.notices.iter().rev() { li { (printable(&notice.text)) } } }
        }
    };
    page(
        &format!("Run {}: {}", run.id, run.state().name()),
        frame(run.simulated, true),
        body,
    )
}

pub fn life(life: &CardHistory) -> String {
    let rows = html! {
        @for event in life.events.iter().rev() { tr {
            td { (event.time) }
            td { (printable(&event.device)) }
            td { @if event.kind == "fault" { b { "fault" } } @else { (event.kind) } }
            td { @if let Some(run) = event.run { a href={ "/runs/" (run) "#device=" (encoded(&event.device)) } { "Run " (run) } } }
            td { @if let Some(code) = &event.code { b { (printable(code)) } ": " } (printable(&event.text)) }
        } }
    };
    let names = [
        life.model.clone(),
        Some(life.uuid.clone()),
        life.serial.as_ref().map(|it| format!("serial {it}")),
    ];
    let body = html! {
        p { (printable(&names.into_iter().flatten().collect::<Vec<_>>().join(", "))) }
        p.outcome { (crate::jobs::life_summary(life)) }
        (table(["Time", "Device", "Event", "Run", "What"], rows))
    };
    page(
        &format!("The card last seen as {}", life.device),
        frame(life.simulated, false),
        body,
    )
}
