//! A run as JSON lines, which are a public contract.
//!
//! Each line has `event`, `time`, `run` and `simulated`, and a body under the event's own name.

use fleet_diagnosis::{Report, Verb, timestamp};
use fleet_proto::{Notice, Progress, Run};
use serde_json::{Value, json};

use crate::blame::all_findings;
use crate::lists::run_json;
use crate::state;

/// What every line says besides its event.
struct Envelope {
    now_ms: u64,
    run: Option<u64>,
    simulated: bool,
}

impl Envelope {
    fn of_run(run: &Run, now_ms: u64) -> Self {
        Self {
            now_ms,
            run: Some(run.id),
            simulated: run.simulated,
        }
    }

    fn line(&self, event: &str, body: Value) -> String {
        let line = json!({
            "event": event,
            "time": timestamp(self.now_ms),
            "run": self.run,
            "simulated": self.simulated,
            event: body,
        });
        line.to_string() + "\n"
    }
}

/// Writes the `start` event, which describes the run.
pub fn start_line(run: &Run, now_ms: u64) -> String {
    Envelope::of_run(run, now_ms).line("start", run_json(run))
}

/// Writes a `progress` event, which says how far the run has come.
pub fn progress_line(run: &Run, progress: &Progress, now_ms: u64) -> String {
    let body = json!({
        "seconds": progress.elapsed_ms / 1000,
        "seconds_left": progress.remaining_ms / 1000,
        "devices": progress.devices,
        "running": progress.devices_running,
        "done": progress.devices_done,
        "trials": progress.trials_done,
    });
    Envelope::of_run(run, now_ms).line("progress", body)
}

/// Writes a `notice` event, which tells of something that has just happened.
pub fn notice_line(run: &Run, notice: &Notice, now_ms: u64) -> String {
    Envelope::of_run(run, now_ms).line("notice", json!({"text": notice.text}))
}

/// Writes an event for each device, trial, rate and finding of a report, one each for its
/// `analysis` and its `network` if it has them, and last the `result`.
pub fn report_lines(report: &Report, now_ms: u64) -> String {
    let envelope = Envelope {
        now_ms,
        run: report.run.as_ref().map(|run| run.id),
        simulated: report.simulated,
    };
    let mut out = String::new();
    for device in &report.devices {
        out += &envelope.line("device", json!(device));
    }
    for trial in &report.trials {
        out += &envelope.line("trial", json!(trial));
    }
    for rate in &report.rates {
        out += &envelope.line("rate", json!(rate));
    }
    for finding in all_findings(report) {
        out += &envelope.line("finding", json!(finding));
    }
    if let Some(analysis) = &report.analysis {
        out += &envelope.line("analysis", json!(analysis));
    }
    if let Some(network) = &report.network {
        out += &envelope.line("network", json!(network));
    }
    let mut result = json!({
        "kind": report.kind,
        "cause": report.cause,
        "exit_status": report.cause.exit_status(),
        "exclude": report.exclude,
        "not_tested": report.not_tested,
        "notes": report.notes,
    });
    if report.kind == Verb::Fleet {
        result["offline"] = json!(state::offline_nodes(report));
        result["sign_off"] = json!(report.sign_off);
    }
    out + &envelope.line("result", result)
}
