//! The report for a person: a table with like rows folded, and last what to do.

use std::collections::BTreeMap;

use comfy_table::Color;
use fleet_diagnosis::{Cause, Device, DeviceKind, Exhibit, Finding, Report, Verb, Verdict};
use fleet_proto::hostlist;
use fleet_proto::text::{bytes, command_line, count, duration, printable};

use crate::jobs;
use crate::layout::{Style, counted_models, short_model};

/// What was judged: a title, and lines below it.
fn heading(report: &Report) -> (String, Vec<String>) {
    let lines: u64 = report.sources.iter().map(|source| source.lines).sum();
    let title = match (&report.run, report.kind) {
        (Some(run), _) => {
            let after = run.seconds.map(|seconds| format!(" after {}", duration((seconds * 1000.0) as u64)));
            let what = report.scope.as_ref().map_or_else(
                || format!("with {}", count(report.trials.len(), "trial")),
                |scope| format!("of {}", scope.hostlist),
            );
            format!("Run {}, {} {what}: {}{}", run.id, run.kind, run.state, after.unwrap_or_default())
        }
        (None, Verb::Analyze) => format!(
            "Analysis of {}, {}",
            report.sources.first().map_or("", |it| &it.name),
            count(lines, "row")
        ),
        (None, Verb::Record) => "Recorded by fleetctl".into(),
        (None, _) => format!("Triage of {}, {}", count(report.sources.len(), "log"), count(lines, "line")),
    };
    let suite = report.scope.iter().map(|scope| {
        let (tests, budget) = (
            if scope.tests.len() > 6 { count(scope.tests.len(), "test") } else { scope.tests.join(", ") },
            duration((scope.budget_seconds * 1000.0) as u64),
        );
        format!("Suite {} ({tests}), {budget} a device, seed {}", scope.suite, scope.seed)
    });
    let job = report.job.iter().map(|job| format!("Job: {}", command_line(&job.command)));
    let skipped = report
        .sources
        .iter()
        .filter_map(|source| Some(format!("{}: {}.", source.name, source.problem.as_ref()?)));
    (title, suite.chain(job).chain(skipped.take(5)).collect())
}

fn exhibit(exhibit: &Exhibit) -> String {
    let Some(file) = &exhibit.file else { return exhibit.text.clone() };
    let place = match (exhibit.line, &exhibit.time) {
        (Some(line), _) => format!("{file}:{line}"),
        (None, Some(time)) => format!("{file}, {time}"),
        (None, None) => file.clone(),
    };
    let repeats = exhibit.count.filter(|&count| count > 1).map(|count| format!(" ({count} times)"));
    format!("{place}{}: {}", repeats.unwrap_or_default(), exhibit.text)
}

pub fn text(report: &Report, style: Style) -> String {
    let (title, details) = heading(report);
    let mut out = style.bold(&style.paragraph("", &title));
    if report.simulated {
        out += &style.paragraph("", "SIMULATED: these GPUs are gpu-sim's, and say nothing of real hardware.");
    }
    out.extend(details.iter().map(|line| style.paragraph("", line)));
    if !report.rates.is_empty() {
        out += &format!("\n{}", jobs::rates(&report.rates, style));
    } else if report.kind == Verb::Record && !report.devices.is_empty() {
        out += &format!("\n{}", jobs::watched(&report.devices, style));
    } else if !report.devices.is_empty() {
        out += "\n";
        out += &style.table(
            ["NODES", "DEVICES", "VERDICT", "MEMORY TESTED", "PEAK", "REASON"],
            2,
            rows(&report.devices),
        );
    }
    out += "\n";
    out.extend(links(report).map(|line| style.paragraph("", &line)));
    out.extend(report.notes.iter().map(|note| style.paragraph("", note)));
    out += &style.paragraph("Not tested: ", &format!("{}.", report.not_tested.join("; ")));
    out += "\n";
    out += &style.bold(&style.paragraph("", &outcome(report)));
    out.extend((1..).zip(&report.findings).map(|(number, found)| finding(number, found, style)));
    out.extend(
        report
            .exclude
            .iter()
            .filter(|_| report.kind != Verb::BurnIn)
            .map(|nodes| format!("\nExclude: {}\n", printable(nodes))),
    );
    out
}

fn links(report: &Report) -> Option<String> {
    let speeds = || report.links.iter().filter_map(|link| link.gb_per_s);
    let (least, most) = (speeds().reduce(f64::min)?, speeds().reduce(f64::max)?);
    let direct = report.links.iter().filter(|link| link.direct == Some(true)).count();
    let range = if least.round() == most.round() { String::new() } else { format!("{least:.0} to ") };
    Some(format!(
        "Between cards: {}, {direct} direct, at {range}{most:.0} GB/s.",
        count(report.links.len(), "link")
    ))
}

/// Devices with the same key share a row. Rows sort in the order of these fields.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct RowKey<'a> {
    verdict: Verdict,
    reason: Option<&'a str>,
    whole_nodes: bool,
    /// Keeps a device that needs attention on a row of its own.
    own_node: Option<&'a str>,
    devices: String,
}

impl<'a> RowKey<'a> {
    fn new(like: &'a Device, devices: String) -> Self {
        Self {
            verdict: like.verdict,
            reason: like.reason.as_deref(),
            whole_nodes: false,
            own_node: None,
            devices,
        }
    }
}

/// Nodes that wholly passed, or were wholly untested for one reason, fold into hostlists.
fn rows(devices: &[Device]) -> impl Iterator<Item = ([String; 6], Option<Color>)> {
    let mut groups: BTreeMap<RowKey<'_>, Vec<&Device>> = BTreeMap::new();
    let part = |device: &Device| device.id.rsplit('/').next().unwrap_or("").to_owned();
    for node in devices.chunk_by(|left, right| left.node == right.node) {
        if node[0].verdict >= Verdict::Untested && node.iter().all(|device| device.reason == node[0].reason) {
            groups
                .entry(RowKey { whole_nodes: true, ..RowKey::new(&node[0], contents(node)) })
                .or_default()
                .extend(node);
            continue;
        }
        let (passed, others): (Vec<_>, Vec<_>) =
            node.iter().partition(|device| device.verdict == Verdict::Pass);
        for device in others {
            let model = device.model.as_deref().filter(|_| device.kind == DeviceKind::Gpu);
            let name =
                part(device) + &model.map(|model| format!(" ({})", short_model(model))).unwrap_or_default();
            groups.insert(RowKey { own_node: Some(&device.node), ..RowKey::new(device, name) }, vec![device]);
        }
        if let Some(first) = passed.first() {
            let parts = hostlist::fold(passed.iter().map(|device| part(device)));
            groups.entry(RowKey::new(first, parts)).or_default().extend(passed);
        }
    }
    groups.into_iter().map(|(key, devices)| row(key, &devices))
}

/// "8 x H200, host".
fn contents(node: &[Device]) -> String {
    let (gpus, hosts): (Vec<_>, Vec<_>) = node.iter().partition(|device| device.kind == DeviceKind::Gpu);
    let gpus =
        (!gpus.is_empty()).then(|| counted_models(gpus.iter().map(|gpu| gpu.model.as_deref().unwrap_or(""))));
    gpus.into_iter().chain(hosts.first().map(|_| "host".into())).collect::<Vec<_>>().join(", ")
}

fn row(key: RowKey<'_>, devices: &[&Device]) -> ([String; 6], Option<Color>) {
    let peaks = devices.iter().filter_map(|device| Some(device.telemetry.as_ref()?.temperature_c?.max));
    let peak = peaks.reduce(f64::max).map(|celsius| format!("{celsius:.0} C")).unwrap_or_default();
    let colour = match key.verdict {
        Verdict::Fail => Color::Red,
        Verdict::Suspect | Verdict::Untested => Color::Yellow,
        Verdict::Pass => Color::Green,
    };
    let (nodes, reason) =
        (hostlist::fold(devices.iter().map(|device| &device.node)), key.reason.unwrap_or(""));
    ([nodes, key.devices, key.verdict.to_string(), memory_tested(devices), peak, reason.into()], Some(colour))
}

/// The least that any of these devices had swept: a share of what was free for cards, and a size for hosts.
fn memory_tested(devices: &[&Device]) -> String {
    let swept = |kind| {
        let swept = devices.iter().filter(move |device| {
            device.kind == kind
                && device
                    .tests
                    .iter()
                    .any(|test| test.name.parse().is_ok_and(fleet_proto::Test::sweeps_memory))
        });
        swept.filter_map(|device| device.coverage.as_ref())
    };
    let share = swept(DeviceKind::Gpu)
        .map(|it| (1000.0 * it.tested_bytes as f64 / it.free_bytes.max(1) as f64).floor() / 10.0)
        .reduce(f64::min);
    let host = swept(DeviceKind::Host).map(|it| it.tested_bytes).min();
    let parts = [
        share.map(|percent| format!("{percent:.1}% of free")),
        host.map(|least| format!("host {}", bytes(least))),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

fn outcome(report: &Report) -> String {
    let tally = |verdict| {
        Some(report.devices.iter().filter(|device| device.verdict == verdict).count())
            .filter(|&n| n > 0)
            .map(|n| format!("{n} {verdict}"))
    };
    let tallies: Vec<_> = [Verdict::Fail, Verdict::Suspect, Verdict::Untested, Verdict::Pass]
        .into_iter()
        .filter_map(tally)
        .collect();
    let devices = count(report.devices.len(), "device");
    match report.cause {
        Cause::None if report.kind == Verb::Analyze => "The failures follow nothing in particular.".into(),
        Cause::None if report.kind != Verb::BurnIn => "No failure found in these logs.".into(),
        Cause::None => format!("No fault found: {devices} passed."),
        cause if tallies.is_empty() || report.kind != Verb::BurnIn => format!("Cause: {cause}."),
        cause => format!("Cause: {cause}. Of {devices}: {}.", tallies.join(", ")),
    }
}

fn finding(number: usize, finding: &Finding, style: Style) -> String {
    let culprits = if finding.devices.len() > 4 {
        count(finding.devices.len(), "device")
    } else {
        finding.devices.join(", ")
    };
    let culprits = Some(culprits + &hostlist::fold(&finding.nodes))
        .filter(|text| !text.is_empty())
        .map(|text| text + ": ");
    let confidence = if finding.cause == Cause::Undetermined {
        String::new()
    } else {
        format!(", {}", finding.confidence)
    };
    let title = format!("{}{} ({}{confidence})", culprits.unwrap_or_default(), finding.code, finding.cause);
    let mut out = format!("\n{}", style.bold(&style.paragraph(&format!("{number}. "), &title)));
    out += &style.paragraph("   ", &finding.summary);
    out.extend(finding.evidence.iter().map(|it| style.paragraph("   - ", &exhibit(it))));
    // Not wrapped, so that it can be pasted.
    out.extend(finding.replay.iter().map(|command| format!("   Replay: {}\n", printable(command))));
    out + &style.paragraph("   Next: ", &finding.next_step)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn report(model: &str) -> Report {
        let device = |(node, gpu): (u32, u32)| {
            let (verdict, reason) =
                if (node, gpu) == (7, 1) { ("fail", Some("memory-stuck-bit")) } else { ("pass", None) };
            json!({"id": format!("n{node:03}/gpu{gpu}"), "node": format!("n{node:03}"), "kind": "gpu", "verdict": verdict,
                   "reason": reason, "model": model, "tests": [], "errors": []})
        };
        let devices: Vec<_> =
            (1..=500).flat_map(|node| (0..4).map(move |gpu| (node, gpu))).map(device).collect();
        serde_json::from_value(json!({
            "schema": 1, "kind": "burn-in", "simulated": true, "cause": "hardware", "devices": devices, "nodes": [], "notes": [model], "not_tested": ["links"],
            "run": {"id": 3, "kind": "burn-in", "state": "finished", "started": ""},
            "scope": {"selection": "all", "hostlist": "n[001-500]", "devices": [], "suite": "quick", "tests": [], "budget_seconds": 60, "seed": 1},
            "findings": [{"code": "memory-stuck-bit", "cause": "hardware", "confidence": "confirmed", "follows": [], "confounded_with": [],
                          "devices": ["n007/gpu1"], "nodes": [], "jobs": [], "summary": model, "evidence": [{"text": model}],
                          "action": "replace", "next_step": "Drain n007."}],
        }))
        .unwrap()
    }

    #[test]
    fn five_hundred_nodes_fit_a_screen_that_ends_with_the_next_step() {
        let out = text(&report("NVIDIA H200"), Style { width: 100, colour: false });
        let lines: Vec<_> =
            out.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
        assert_eq!(
            lines[5..8],
            [
                "n007 gpu1 (H200) fail memory-stuck-bit",
                "n007 gpu[0,2-3] pass",
                "n[001-006,008-500] 4 x H200 pass"
            ]
        );
        assert!(
            lines.len() < 24 && lines[1].starts_with("SIMULATED") && out.ends_with("Next: Drain n007.\n"),
            "{out}"
        );
    }

    #[test]
    fn a_narrow_terminal_breaks_no_finding_code() {
        let out = text(&report("NVIDIA GeForce GTX 1080 Ti"), Style { width: 80, colour: false });
        assert!(out.lines().all(|line| line.len() <= 80) && out.contains("  memory-stuck-bit\n"), "{out}");
    }

    #[test]
    fn text_from_a_node_cannot_steer_the_terminal() {
        let out = text(&report("x\x1b[2J\r\x07"), Style { width: 40, colour: false });
        assert!(!out.contains(|c: char| c.is_control() && c != '\n'), "{out:?}");
    }
}
