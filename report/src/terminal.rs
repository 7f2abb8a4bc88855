//! The report for a person: a table with like rows folded, and last what to do.

use std::collections::BTreeMap;

use comfy_table::Color;
use fleet_diagnosis::{Device, DeviceKind, Finding, Report, Verb, Verdict};
use fleet_proto::hostlist;
use fleet_proto::text::{bytes, count, printable};

use crate::layout::{Style, counted_models, short_model};
use crate::wording::{self, SIMULATED, exhibit, heading, outcome};
use crate::{jobs, speeds};

/// Past this, the table of speeds gives a row only to the cards that are unwell.
const MOST_CARDS_WITH_SPEEDS: usize = 16;

pub fn text(report: &Report, style: Style) -> String {
    let (title, details) = heading(report);
    let mut out = style.bold(&style.paragraph("", &title));
    if report.simulated {
        out += &style.paragraph("", SIMULATED);
    }
    out.extend(details.iter().map(|line| style.paragraph("", line)));
    if !report.rates.is_empty() {
        out += &format!("\n{}", jobs::rates(&report.rates, style));
    } else if report.kind == Verb::Record && !report.devices.is_empty() {
        out += &format!("\n{}", jobs::watched(&report.devices, style));
    } else if report.kind == Verb::Fleet && !report.devices.is_empty() {
        let header = [
            "DEVICE",
            "MODEL",
            "SERIAL OR UUID",
            "VERDICT",
            "LAST TESTED",
            "REASON",
        ];
        out += &format!(
            "\n{}",
            style.table(header, 3, report.devices.iter().map(signed_off))
        );
    } else if !report.devices.is_empty() {
        out += "\n";
        out += &style.table(
            [
                "NODES",
                "DEVICES",
                "VERDICT",
                "MEMORY TESTED",
                "PEAK",
                "REASON",
            ],
            2,
            rows(&report.devices),
        );
    }
    out += &speed_table(report, style);
    out += "\n";
    out.extend(links(report).map(|line| style.paragraph("", &line)));
    out.extend(report.notes.iter().map(|note| style.paragraph("", note)));
    out += &style.paragraph(
        "Not tested: ",
        &format!("{}.", report.not_tested.join("; ")),
    );
    out += "\n";
    out += &style.bold(&style.paragraph("", &outcome(report)));
    out.extend(
        (1..)
            .zip(&report.findings)
            .map(|(number, found)| finding(number, found, style)),
    );
    if !report.acknowledged.is_empty() {
        out += &format!("\n{}\n", style.bold("Silenced:"));
        let line = |it: &Finding| {
            format!(
                "{}. {}",
                wording::title(it),
                wording::standing(it).unwrap_or_default()
            )
        };
        out.extend(
            report
                .acknowledged
                .iter()
                .map(|it| style.paragraph("- ", &line(it))),
        );
    }
    out.extend(
        report
            .exclude
            .iter()
            .filter(|_| report.kind != Verb::BurnIn)
            .map(|nodes| format!("\nExclude: {}\n", printable(nodes))),
    );
    out
}

fn signed_off(device: &Device) -> ([String; 6], Option<Color>) {
    let model = device.model.as_deref().map_or("", short_model).into();
    let name = device
        .serial
        .clone()
        .or(device.uuid.clone())
        .unwrap_or_default();
    let tested = device
        .tested
        .as_ref()
        .map(|it| format!("{}, run {}", it.time.get(..10).unwrap_or(""), it.run));
    let tested = tested.unwrap_or("never".into());
    let reason = device.reason.clone().unwrap_or_default();
    (
        [
            device.id.clone(),
            model,
            name,
            device.verdict.to_string(),
            tested,
            reason,
        ],
        Some(colour(device.verdict)),
    )
}

fn colour(verdict: Verdict) -> Color {
    match verdict {
        Verdict::Fail => Color::Red,
        Verdict::Suspect | Verdict::Untested => Color::Yellow,
        Verdict::Pass => Color::Green,
    }
}

fn speed_table(report: &Report, style: Style) -> String {
    let rows = speeds::rows(report, MOST_CARDS_WITH_SPEEDS);
    if rows.is_empty() {
        return String::new();
    }
    let header = speeds::HEADER.map(str::to_uppercase);
    let rows = rows
        .into_iter()
        .map(|row| (row.cells, row.card.map(|card| colour(card.verdict))));
    let table = style.table(header.each_ref().map(String::as_str), 0, rows);
    format!("\n{}{table}", style.paragraph("", &speeds::caption(report)))
}

fn links(report: &Report) -> Option<String> {
    let speeds = || report.links.iter().filter_map(|link| link.gb_per_s);
    let least = speeds().reduce(f64::min)?;
    let most = speeds().reduce(f64::max)?;
    let direct = report
        .links
        .iter()
        .filter(|link| link.direct == Some(true))
        .count();
    let range = if least.round() == most.round() {
        String::new()
    } else {
        format!("{least:.0} to ")
    };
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
        if node[0].verdict >= Verdict::Untested
            && node.iter().all(|device| device.reason == node[0].reason)
        {
            groups
                .entry(RowKey {
                    whole_nodes: true,
                    ..RowKey::new(&node[0], contents(node))
                })
                .or_default()
                .extend(node);
            continue;
        }
        let (passed, others): (Vec<_>, Vec<_>) = node
            .iter()
            .partition(|device| device.verdict == Verdict::Pass);
        for device in others {
            let model = device
                .model
                .as_deref()
                .filter(|_| device.kind == DeviceKind::Gpu);
            let name = part(device)
                + &model
                    .map(|model| format!(" ({})", short_model(model)))
                    .unwrap_or_default();
            groups.insert(
                RowKey {
                    own_node: Some(&device.node),
                    ..RowKey::new(device, name)
                },
                vec![device],
            );
        }
        if let Some(first) = passed.first() {
            let parts = hostlist::fold(passed.iter().map(|device| part(device)));
            groups
                .entry(RowKey::new(first, parts))
                .or_default()
                .extend(passed);
        }
    }
    groups.into_iter().map(|(key, devices)| row(key, &devices))
}

/// "8 x H200, host".
fn contents(node: &[Device]) -> String {
    let (gpus, hosts): (Vec<_>, Vec<_>) = node
        .iter()
        .partition(|device| device.kind == DeviceKind::Gpu);
    let gpus = (!gpus.is_empty())
        .then(|| counted_models(gpus.iter().map(|gpu| gpu.model.as_deref().unwrap_or(""))));
    gpus.into_iter()
        .chain(hosts.first().map(|_| "host".into()))
        .collect::<Vec<_>>()
        .join(", ")
}

fn row(key: RowKey<'_>, devices: &[&Device]) -> ([String; 6], Option<Color>) {
    let peaks = devices.iter().filter_map(|device| device.peak_c());
    let peak = peaks
        .reduce(f64::max)
        .map(|celsius| format!("{celsius:.0} C"))
        .unwrap_or_default();
    let colour = colour(key.verdict);
    let nodes = hostlist::fold(devices.iter().map(|device| &device.node));
    let reason = key.reason.unwrap_or("");
    (
        [
            nodes,
            key.devices,
            key.verdict.to_string(),
            memory_tested(devices),
            peak,
            reason.into(),
        ],
        Some(colour),
    )
}

/// The least that any of these devices had swept: a share of what was free for cards, and a size for hosts.
fn memory_tested(devices: &[&Device]) -> String {
    let swept = |kind| {
        let swept = devices.iter().filter(move |device| {
            device.kind == kind
                && device.tests.iter().any(|test| {
                    test.name
                        .parse()
                        .is_ok_and(fleet_proto::Test::sweeps_memory)
                })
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

fn finding(number: usize, finding: &Finding, style: Style) -> String {
    let title = wording::title(finding);
    let mut out = format!(
        "\n{}",
        style.bold(&style.paragraph(&format!("{number}. "), &title))
    );
    out += &style.paragraph("   ", &finding.summary);
    out.extend(
        finding
            .evidence
            .iter()
            .map(|it| style.paragraph("   - ", &exhibit(it))),
    );
    // Not wrapped, so that it can be pasted.
    out.extend(
        wording::commands(finding)
            .map(|(label, command)| format!("   {label}: {}\n", printable(command))),
    );
    out.extend(wording::standing(finding).map(|line| style.paragraph("   ", &line)));
    out + &style.paragraph("   Next: ", &finding.next_step)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn report(model: &str) -> Report {
        let device = |(node, gpu): (u32, u32)| {
            let (verdict, reason) = if (node, gpu) == (7, 1) {
                ("fail", Some("memory-stuck-bit"))
            } else {
                ("pass", None)
            };
            json!({"id": format!("n{node:03}/gpu{gpu}"), "node": format!("n{node:03}"), "kind": "gpu", "verdict": verdict,
                   "reason": reason, "model": model, "tests": [], "errors": []})
        };
        let devices: Vec<_> = (1..=500)
            .flat_map(|node| (0..4).map(move |gpu| (node, gpu)))
            .map(device)
            .collect();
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
        let out = text(
            &report("NVIDIA H200"),
            Style {
                width: 100,
                colour: false,
            },
        );
        let lines: Vec<_> = out
            .lines()
            .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
            .collect();
        assert_eq!(
            lines[5..8],
            [
                "n007 gpu1 (H200) fail memory-stuck-bit",
                "n007 gpu[0,2-3] pass",
                "n[001-006,008-500] 4 x H200 pass"
            ]
        );
        assert!(
            lines.len() < 24
                && lines[1].starts_with("SIMULATED")
                && out.ends_with("Next: Drain n007.\n"),
            "{out}"
        );
    }

    #[test]
    fn a_narrow_terminal_breaks_no_finding_code() {
        let out = text(
            &report("NVIDIA GeForce GTX 1080 Ti"),
            Style {
                width: 80,
                colour: false,
            },
        );
        assert!(
            out.lines().all(|line| line.len() <= 80) && out.contains("  memory-stuck-bit\n"),
            "{out}"
        );
        let out = text(
            &report("NVIDIA GeForce GTX 1080 Ti"),
            Style {
                width: 40,
                colour: false,
            },
        );
        assert!(
            out.lines().all(|line| line.len() <= 40)
                && out.contains("  reason: memory-stuck-bit\n"),
            "{out}"
        );
    }

    #[test]
    fn text_from_a_node_cannot_steer_the_terminal() {
        let out = text(
            &report("x\x1b[2J\r\x07"),
            Style {
                width: 40,
                colour: false,
            },
        );
        assert!(
            !out.contains(|c: char| c.is_control() && c != '\n'),
            "{out:?}"
        );
    }
}
