//! A run as JSON lines. Each has `event`, `time`, `run` and `simulated`, and they are a public contract.

use fleet_diagnosis::{Report, timestamp};
use fleet_platform::unix_ms;
use fleet_proto::{Notice, Progress, Run};
use serde_json::{Value, json};

fn line(event: &str, run: Option<u64>, simulated: bool, body: Value) -> String {
    json!({"event": event, "time": timestamp(unix_ms()), "run": run, "simulated": simulated, event: body})
        .to_string()
        + "\n"
}

pub fn started(run: &Run) -> String {
    line(
        "start",
        Some(run.id),
        run.simulated,
        crate::lists::run_json(run),
    )
}

pub fn progress(run: &Run, progress: &Progress) -> String {
    let body = json!({
        "seconds": progress.elapsed_ms / 1000, "seconds_left": progress.remaining_ms / 1000, "devices": progress.devices,
        "running": progress.devices_running, "done": progress.devices_done, "trials": progress.trials_done,
    });
    line("progress", Some(run.id), run.simulated, body)
}

pub fn notice(run: &Run, notice: &Notice) -> String {
    line(
        "notice",
        Some(run.id),
        run.simulated,
        json!({"text": notice.text}),
    )
}

/// The last is the `result`.
pub fn of_report(report: &Report) -> String {
    let line = |event, body| {
        line(
            event,
            report.run.as_ref().map(|run| run.id),
            report.simulated,
            body,
        )
    };
    let mut out = String::new();
    out.extend(report.devices.iter().map(|it| line("device", json!(it))));
    out.extend(report.trials.iter().map(|it| line("trial", json!(it))));
    out.extend(report.rates.iter().map(|it| line("rate", json!(it))));
    out.extend(
        report
            .findings
            .iter()
            .chain(&report.acknowledged)
            .map(|it| line("finding", json!(it))),
    );
    let result = json!({
        "kind": report.kind, "cause": report.cause, "exit_status": report.cause.exit_status(), "exclude": report.exclude,
        "not_tested": report.not_tested, "notes": report.notes,
    });
    out + &line("result", result)
}
