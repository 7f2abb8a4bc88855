//! The findings, each told once: what to do, to which card, and why.

use fleet_diagnosis::{Device, Finding, Report, Verb};
use fleet_proto::hostlist;
use fleet_proto::text::{count, printable, shorten};
use maud::{Markup, PreEscaped, html};

use super::analysis::impact_lines;
use super::{badge, device_link, map, sentence, table};
use crate::analysis::left_out;
use crate::blame::{DevicesById, devices_by_id};
use crate::network::whereabouts;
use crate::wording::{self, comma_list, or_blank, short_model};

/// The rows after these are folded away.
const ROWS_SHOWN_AT_FIRST: usize = 25;
/// To keep a page small, later findings have no summary or evidence, and the last have no row.
const MOST_FINDINGS_IN_FULL: usize = 200;
const MOST_ROWS: usize = 2000;
/// A finding with more devices names them together, and does not say where each one is.
const MOST_DEVICES_LOCATED: usize = 2;
const MOST_CULPRIT_CHARACTERS: usize = 200;
/// A finding may fold thousands of jobs. The first few are shown, and more can be unfolded.
const JOBS_SHOWN_AT_FIRST: usize = 5;
const MOST_JOBS: usize = 200;
const MOST_JOB_CHARACTERS: usize = 80;

/// A table of past jobs does not say where a card is, so their impact takes that column.
fn header(report: &Report) -> [&'static str; 4] {
    let third = match report.analysis {
        Some(_) => "Impact",
        None => "Location",
    };
    ["Action and finding", "Applies to", third, "Details"]
}

fn rack_of<'a>(device: &Device, report: &'a Report) -> Option<&'a str> {
    let nodes = &report.nodes;
    let position = nodes.binary_search_by(|node| hostlist::compare(&node.name, &device.node));
    map::rack(nodes.get(position.ok()?)?)
}

fn location(device: &Device, report: &Report) -> Markup {
    let rack = rack_of(device, report).map(|rack| format!("rack {rack}"));
    let place = comma_list([or_blank(rack), whereabouts(device)]);
    html! {
        div { (printable(&place)) }
        small { (printable(device.model.as_deref().map_or("", short_model))) }
    }
}

fn job_names(jobs: &[String]) -> Markup {
    let name = |job: &String| html! { div.job { (printable(&shorten(job, MOST_JOB_CHARACTERS))) } };
    let mut names = jobs.iter().take(MOST_JOBS).map(name);
    html! {
        @for name in names.by_ref().take(JOBS_SHOWN_AT_FIRST) { (name) }
        @if jobs.len() > JOBS_SHOWN_AT_FIRST {
            details.jobs {
                summary { (count(jobs.len() - JOBS_SHOWN_AT_FIRST, "more job")) }
                @for name in names { (name) }
                @if let Some(more) = left_out(jobs.len(), MOST_JOBS) { small { (more) } }
            }
        }
    }
}

/// What the finding blames: links to its `located` devices, or else names, and then its jobs.
fn culprits(finding: &Finding, located: &[&Device], report: &Report) -> Markup {
    html! {
        @if located.is_empty() {
            b { (printable(&shorten(&wording::culprits(finding), MOST_CULPRIT_CHARACTERS))) }
        }
        @for device in located {
            div {
                @if report.has_verdicts() { (badge(device.verdict)) }
                (device_link(device))
            }
        }
        (job_names(&finding.jobs))
    }
}

/// The evidence for a finding and the commands that go with it, or nothing if it has neither.
fn evidence(finding: &Finding, is_unfolded: bool) -> Markup {
    let items = html! {
        @for exhibit in &finding.evidence { li { (printable(&wording::exhibit(exhibit))) } }
        @if !finding.confounded_with.is_empty() {
            li {
                "The failures could just as well follow: "
                (printable(&finding.confounded_with.join(", ")))
            }
        }
        @for (label, command) in wording::commands(finding) {
            li { (label) ": " code { (printable(command)) } }
        }
        @if let Some(status) = wording::open_status(finding) { li { (printable(&status)) } }
    };
    let items = items.into_string();
    html! {
        @if !items.is_empty() {
            details.evidence open[is_unfolded] {
                summary { "Evidence" }
                ul { (PreEscaped(items)) }
            }
        }
    }
}

fn row(number: usize, finding: &Finding, devices: &DevicesById<'_>, report: &Report) -> Markup {
    let mut located = Vec::new();
    if finding.devices.len() <= MOST_DEVICES_LOCATED {
        located.extend(
            finding
                .devices
                .iter()
                .filter_map(|id| devices.get(id.as_str()).copied()),
        );
    }
    let is_in_full = number <= MOST_FINDINGS_IN_FULL;
    // Where there is no map to make room for, the quoted lines are what the reader came for.
    let is_unfolded = !report.has_verdicts();
    html! {
        tr id={ "finding-" (number) } {
            td.finding {
                div.action {
                    // The timeline and the rates refer to findings by number.
                    @if report.kind == Verb::Analyze { (number) ". " }
                    (finding.action)
                }
                div { (printable(&finding.code)) }
                small { (wording::cause_and_confidence(finding)) }
            }
            td.culprit { (culprits(finding, &located, report)) }
            @if let Some(impact) = &finding.impact {
                td.impact { (impact_lines(impact)) }
            } @else {
                td.location { @for device in &located { (location(device, report)) } }
            }
            td {
                @if is_in_full { div { (sentence(&finding.summary)) } }
                div {
                    b { "Next: " } (sentence(&finding.next_step)) " "
                    @if is_in_full { (evidence(finding, is_unfolded)) }
                }
            }
        }
    }
}

/// The table of open findings, and the nodes to keep jobs off.
pub(super) fn section(report: &Report) -> Markup {
    let findings = report.findings.len();
    if findings == 0 {
        return html! {};
    }
    let devices = devices_by_id(report);
    let mut rows = (1..=MOST_ROWS)
        .zip(&report.findings)
        .map(|(number, finding)| row(number, finding, &devices, report));
    html! {
        section #actions .stacks[report.analysis.is_some()] {
            h2 { "What to do" }
            (table(header(report), rows.by_ref().take(ROWS_SHOWN_AT_FIRST)))
            @if findings > ROWS_SHOWN_AT_FIRST {
                details {
                    summary { (count(findings - ROWS_SHOWN_AT_FIRST, "more finding")) }
                    (table(header(report), rows))
                    @if findings > MOST_ROWS {
                        p {
                            "Only the first " (MOST_ROWS) " findings are listed. "
                            "The map and the CSV report have every device."
                        }
                    }
                }
            }
            @if let Some(nodes) = &report.exclude {
                p { "Keep jobs off " code { (printable(nodes)) } }
            }
        }
    }
}

/// The findings that `fleetctl ack` has silenced.
pub(super) fn silenced_section(report: &Report) -> Markup {
    html! {
        @if !report.acknowledged.is_empty() {
            section {
                h2 { "Silenced findings" }
                ul {
                    @for finding in report.acknowledged.iter().take(MOST_ROWS) {
                        li { (printable(&wording::silenced(finding))) }
                    }
                }
            }
        }
    }
}
