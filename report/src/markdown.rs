//! Markdown for a ticket: what to do, the evidence, and the devices that did not pass.

use std::collections::HashMap;

use fleet_diagnosis::{Device, Finding, Report, Verdict};
use fleet_proto::text::printable;

use crate::wording::{self, SIMULATED};

/// A ticket holds about 64 KB.
const MOST_FINDINGS: usize = 30;
const MOST_ROWS: usize = 100;

/// For the middle of a line. A word that a tracker would link, or take for a mention, becomes code.
pub fn plain(text: &str) -> String {
    let escaped = |c: char| {
        if "\\`*_[]<>|&~!$#".contains(c) {
            format!("\\{c}")
        } else {
            c.into()
        }
    };
    let word = |word: &str| match ["@", "://", "www."].iter().any(|mark| word.contains(mark)) {
        true => code(&word.replace('|', "/")),
        false => word.chars().map(escaped).collect(),
    };
    printable(text)
        .split(' ')
        .map(word)
        .collect::<Vec<_>>()
        .join(" ")
}

pub fn code(text: &str) -> String {
    let longest = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest + 1);
    let space = if longest > 0 { " " } else { "" };
    format!("{fence}{space}{}{space}{fence}", printable(text))
}

pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let row = |cells: [String; N]| format!("| {} |\n", cells.map(|cell| plain(&cell)).join(" | "));
    format!(
        "\n| {} |\n|{}\n{}",
        header.join(" | "),
        "---|".repeat(N),
        rows.into_iter().map(row).collect::<String>()
    )
}

pub fn finding(number: usize, finding: &Finding, devices: &HashMap<&str, &Device>) -> String {
    let mut items = vec![
        format!("**Finding:** {}", plain(&finding.summary)),
        format!("**Next:** {}", plain(&finding.next_step)),
    ];
    let cards = finding
        .devices
        .iter()
        .take(4)
        .filter_map(|id| devices.get(&**id));
    items.extend(cards.map(|it| {
        let names = [it.model.clone(), Some(it.whereabouts()), it.uuid.clone()];
        let names: Vec<_> = names
            .into_iter()
            .flatten()
            .filter(|it| !it.is_empty())
            .collect();
        format!(
            "**Where:** {}",
            plain(&format!("{}: {}", it.id, names.join(", ")))
        )
    }));
    items.extend(
        finding
            .evidence
            .iter()
            .map(|it| format!("**Evidence:** {}", code(&wording::exhibit(it)))),
    );
    items.extend(
        wording::commands(finding)
            .map(|(label, command)| format!("**{label}:** {}", code(command))),
    );
    items.extend(wording::standing(finding).map(|line| plain(&line)));
    format!(
        "\n### {number}. {}\n\n- {}\n",
        plain(&wording::title(finding)),
        items.join("\n- ")
    )
}

fn rest(all: usize, shown: usize) -> String {
    if all > shown {
        format!(
            "\nAnd {} more, which the HTML and CSV reports list.\n",
            all - shown
        )
    } else {
        String::new()
    }
}

pub fn markdown(report: &Report) -> String {
    let (title, details) = wording::heading(report);
    let mut out = format!("## {}\n", plain(&title));
    out.extend(report.simulated.then(|| format!("\n> **{SIMULATED}**\n")));
    out += &format!("\n**{}**\n", plain(&wording::outcome(report)));
    out.extend(
        report
            .exclude
            .iter()
            .map(|nodes| format!("\nKeep jobs off {}.\n", code(nodes))),
    );
    let devices = report.devices.iter().map(|it| (&*it.id, it)).collect();
    let findings = report.findings.iter().chain(&report.acknowledged);
    out.extend(
        (1..=MOST_FINDINGS)
            .zip(findings.clone())
            .map(|(number, it)| finding(number, it, &devices)),
    );
    out += &rest(findings.count(), MOST_FINDINGS);

    let mut unwell: Vec<_> = report
        .devices
        .iter()
        .filter(|it| report.has_verdicts() && it.verdict != Verdict::Pass)
        .collect();
    unwell.sort_by_key(|it| it.verdict);
    if !unwell.is_empty() {
        let row = |it: &&Device| {
            let [reason, model] =
                [&it.reason, &it.model].map(|text| text.clone().unwrap_or_default());
            [
                it.id.clone(),
                it.verdict.to_string(),
                reason,
                model,
                it.whereabouts(),
            ]
        };
        out += "\n### Devices that did not pass\n";
        out += &table(
            ["Device", "Verdict", "Reason", "Model", "Where"],
            unwell.iter().take(MOST_ROWS).map(row),
        );
        out += &rest(unwell.len(), MOST_ROWS);
    }
    if !report.rates.is_empty() {
        let row = |it: &fleet_diagnosis::Rate| {
            let interval = format!("{:.0}% to {:.0}%", 100.0 * it.low, 100.0 * it.high);
            [
                it.factor.clone(),
                it.value.clone(),
                format!("{} of {}", it.failed, it.runs),
                interval,
            ]
        };
        out += "\n### Failure rates\n";
        out += &table(
            ["Factor", "Value", "Failed", "95% interval"],
            report.rates.iter().take(MOST_ROWS).map(row),
        );
    }
    out += "\n### Scope\n\n";
    out.extend(
        details
            .iter()
            .chain(&report.notes)
            .map(|line| format!("- Note: {}\n", plain(line))),
    );
    out + &format!("- Not tested: {}.\n", plain(&report.not_tested.join("; ")))
}
