//! The report as the Open Compute Project's test and validation output, version 2.0.
//!
//! That is one JSON object to a line. The report is one test run, with a step for each device and
//! one for each finding that belongs to no device. Only a finding against the hardware is a failed
//! `diagnosis`. Any other is an `error`, by which the format means that the test could not judge.

mod hardware;
mod measurements;
#[cfg(test)]
mod tests;

use std::time::UNIX_EPOCH;

use fleet_diagnosis::{Cause, Device, Finding, Report, Verdict, timestamp};
use serde_json::{Map, Value, json};

use self::hardware::{culprit_ids, dut_info};
use crate::blame::{Blame, acknowledgement, brief};
use crate::{state, wording};

/// How a step or the run ended.
#[derive(Clone, Copy)]
enum Status {
    Complete,
    Error,
    Skip,
}

impl Status {
    fn name(self) -> &'static str {
        match self {
            Self::Complete => "COMPLETE",
            Self::Error => "ERROR",
            Self::Skip => "SKIP",
        }
    }
}

/// The lines so far.
struct Output {
    text: String,
    next_sequence_number: u64,
    /// The id of the step that is open. Steps do not overlap.
    step: u64,
    /// The time that the next line gets.
    time: String,
}

impl Output {
    fn line(&mut self, kind: &str, body: Value) {
        let line = json!({
            "sequenceNumber": self.next_sequence_number,
            "timestamp": self.time,
            kind: body,
        });
        self.text += &line.to_string();
        self.text.push('\n');
        self.next_sequence_number += 1;
    }

    fn of_run(&mut self, kind: &str, body: Value) {
        self.line("testRunArtifact", json!({ kind: without_nulls(body) }));
    }

    fn of_step(&mut self, kind: &str, body: Value) {
        let artifact = json!({"testStepId": self.step.to_string(), kind: without_nulls(body)});
        self.line("testStepArtifact", artifact);
    }

    fn start_step(&mut self, name: &str) {
        self.of_step("testStepStart", json!({"name": name}));
    }

    fn end_step(&mut self, status: Status) {
        self.of_step("testStepEnd", json!({"status": status.name()}));
        self.step += 1;
    }
}

/// The format has no null, so a field whose value is not known is left out.
fn without_nulls(mut object: Value) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    object
}

fn log(severity: &str, message: &str) -> Value {
    json!({"severity": severity, "message": message})
}

/// A time from the report, written anew. A saved report may hold anything in its place.
fn checked_time(text: Option<&String>, now_ms: u64) -> String {
    let time = text.and_then(|text| humantime::parse_rfc3339(text).ok());
    let since_epoch = time.and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    timestamp(since_epoch.map_or(now_ms, |since| 1000 * since.as_secs()))
}

fn parameters(report: &Report) -> Map<String, Value> {
    let mut parameters = Map::new();
    let sources: Vec<_> = report.sources.iter().map(|source| &source.name).collect();
    let parts = [
        json!(report.scope),
        json!({"command": report.job.as_ref().map(|job| &job.command)}),
        json!({"sources": (!sources.is_empty()).then_some(sources)}),
        json!({
            "require": report.sign_off.as_ref().map(|asked| &asked.suite),
            "max_age_seconds": report.sign_off.as_ref().map(|asked| asked.max_age_seconds),
        }),
    ];
    for part in parts {
        if let Value::Object(fields) = without_nulls(part) {
            parameters.extend(fields);
        }
    }
    // Many readers keep a number as a double, which would change a seed.
    if let Some(seed) = parameters.get_mut("seed") {
        *seed = seed.to_string().into();
    }
    parameters
}

fn run_start(report: &Report) -> Value {
    let verb = match report.kind {
        fleet_diagnosis::Verb::Fleet => "report --fleet".to_owned(),
        verb => verb.to_string(),
    };
    json!({
        "name": format!("fleetctl {}", report.kind),
        "version": env!("CARGO_PKG_VERSION"),
        "commandLine": format!("fleetctl {verb}"),
        "parameters": parameters(report),
        "dutInfo": dut_info(report),
        "metadata": without_nulls(json!({
            "run": report.run.as_ref().map(|run| run.id),
            "cause": report.cause,
            "exclude": report.exclude,
            "simulated": report.simulated,
        })),
    })
}

/// Writes what a finding says of each of these parts, and returns how its step ends.
fn write_finding(out: &mut Output, finding: &Finding, parts: &[&str]) -> Status {
    let message = format!(
        "{} Next: {}",
        brief(&finding.summary),
        brief(&finding.next_step)
    );
    if acknowledgement(finding).is_some() {
        let status = wording::open_status(finding).unwrap_or_default();
        let message = format!("{}: {message} {status}", finding.code);
        out.of_step("log", log("WARNING", &message));
        return Status::Skip;
    }
    let facts = json!({
        "code": finding.code, "cause": finding.cause, "component": finding.component,
        "confidence": finding.confidence, "action": finding.action,
        "evidence": brief_evidence(finding),
    });
    out.of_step(
        "extension",
        json!({"name": "fleetctl-finding", "content": without_nulls(facts)}),
    );

    let is_of_hardware = finding.cause == Cause::Hardware;
    if !is_of_hardware {
        out.of_step(
            "error",
            json!({"symptom": finding.code, "message": message}),
        );
    }
    let diagnosis = |part: Option<&str>| {
        json!({
            "verdict": finding.code,
            "type": if is_of_hardware { "FAIL" } else { "UNKNOWN" },
            "message": message,
            "hardwareInfoId": part,
            "subcomponent": finding.component.map(|component| json!({"name": component})),
        })
    };
    for part in parts {
        out.of_step("diagnosis", diagnosis(Some(part)));
    }
    if is_of_hardware && parts.is_empty() {
        out.of_step("diagnosis", diagnosis(None));
    }
    if is_of_hardware {
        Status::Complete
    } else {
        Status::Error
    }
}

/// Each device of a finding repeats this, so it must not grow with their number.
fn brief_evidence(finding: &Finding) -> Option<String> {
    const MOST_LINES: usize = 8;
    let lines = finding.evidence.iter().take(MOST_LINES);
    let lines: Vec<_> = lines.map(|line| brief(&wording::exhibit(line))).collect();
    (!lines.is_empty()).then(|| brief(&lines.join("\n")))
}

fn write_device(out: &mut Output, report: &Report, device: &Device, finding: Option<&Finding>) {
    out.start_step(&device.id);
    for line in state::lines_of(device) {
        out.of_step("log", log("INFO", &line));
    }
    for measurement in measurements::of_device(device) {
        out.of_step("measurement", measurement);
    }
    let status = match (device.verdict, finding) {
        // A card that a recorded job ran on was watched, and not judged.
        _ if !report.has_verdicts() => Status::Complete,
        (Verdict::Pass, _) => {
            let verdict = format!("{}-pass", device.kind);
            let pass = json!({"verdict": verdict, "type": "PASS", "hardwareInfoId": device.id});
            out.of_step("diagnosis", pass);
            Status::Complete
        }
        (_, Some(finding)) => {
            // The devices of a node that is at fault are not at fault themselves.
            let is_of_its_node = finding.devices.is_empty() && finding.nodes.contains(&device.node);
            let is_blamed = finding.cause == Cause::Hardware && is_of_its_node;
            let part = if is_blamed { &device.node } else { &device.id };
            write_finding(out, finding, &[part])
        }
        (verdict, None) => {
            let symptom = device.reason.clone().unwrap_or(verdict.to_string());
            out.of_step("error", json!({"symptom": symptom}));
            Status::Error
        }
    };
    out.end_step(status);
}

/// The lines about the report as a whole: what it covered, and what it did not.
fn write_remarks(out: &mut Output, report: &Report) {
    let mut lines = Vec::new();
    lines.extend(report.simulated.then(|| log("WARNING", wording::SIMULATED)));
    lines.push(log("INFO", &wording::report_title(report)));
    for line in wording::scope_lines(report) {
        lines.push(log("INFO", &line));
    }
    if let Some(offline) = state::offline(report) {
        lines.push(log("WARNING", &format!("Offline: {offline}")));
    }
    lines.push(log(
        "INFO",
        &format!("Not tested: {}", wording::not_tested(report)),
    ));
    for line in lines {
        out.of_run("log", line);
    }
}

/// A report that tested no hardware cannot pass any.
fn run_end(report: &Report) -> Value {
    let (status, result) = match report.cause {
        Cause::Hardware => (Status::Complete, "FAIL"),
        Cause::None if report.has_verdicts() => (Status::Complete, "PASS"),
        Cause::None => (Status::Skip, "NOT_APPLICABLE"),
        _ => (Status::Error, "NOT_APPLICABLE"),
    };
    json!({"status": status.name(), "result": result})
}

/// Writes the report in that format. `now_ms` dates a report that belongs to no run.
pub fn ocp(report: &Report, now_ms: u64) -> String {
    let run = report.run.as_ref();
    let mut out = Output {
        text: String::new(),
        next_sequence_number: 0,
        step: 0,
        time: checked_time(run.map(|run| &run.started), now_ms),
    };
    out.line("schemaVersion", json!({"major": 2, "minor": 0}));
    out.of_run("testRunStart", run_start(report));
    write_remarks(&mut out, report);

    // Every verdict is reached when the run ends.
    out.time = checked_time(run.and_then(|run| run.ended.as_ref()), now_ms);
    let blame = Blame::of(report);
    for device in &report.devices {
        write_device(&mut out, report, device, blame.behind(device));
    }
    for (name, measurements) in measurements::of_other_tests(report) {
        out.start_step(name);
        for measurement in measurements {
            out.of_step("measurement", measurement);
        }
        out.end_step(Status::Complete);
    }
    let other_findings = if report.has_verdicts() {
        blame.without_a_device()
    } else {
        crate::blame::all_findings(report).collect()
    };
    for finding in other_findings {
        out.start_step(&wording::title(finding));
        let ids = culprit_ids(finding);
        let parts: Vec<_> = ids.iter().map(String::as_str).collect();
        let status = write_finding(&mut out, finding, &parts);
        out.end_step(status);
    }
    out.of_run("log", log("INFO", &wording::outcome(report)));
    out.of_run("testRunEnd", run_end(report));
    out.text
}
