//! What to do, and the evidence for it.

use std::collections::HashMap;

use fleet_diagnosis::{Device, Finding, Report};
use fleet_proto::text::{count, printable, shorten};
use maud::{Markup, html};

use super::{encoded, sign, table};
use crate::layout::short_model;
use crate::wording;

/// Past these, a finding has only its row, and then only its cards' details, so that a page stays small.
const FINDINGS_IN_FULL: usize = 200;
const ROWS: usize = 2000;
const FIRST_ROWS: usize = 25;

fn row(
    report: &Report,
    number: usize,
    finding: &Finding,
    devices: &HashMap<&str, &Device>,
) -> Markup {
    let cards: Vec<_> = finding
        .devices
        .iter()
        .filter(|_| finding.devices.len() <= 2)
        .filter_map(|id| devices.get(&**id))
        .collect();
    let rack = |card: &Device| {
        let found = report
            .nodes
            .binary_search_by(|it| fleet_proto::hostlist::compare(&it.name, &card.node));
        report
            .nodes
            .get(found.ok()?)?
            .labels
            .get("rack")
            .map(|rack| format!("rack {rack}"))
    };
    html! {
        tr {
            td.action { (finding.action) }
            td.culprit {
                @if cards.is_empty() { b { (printable(&shorten(&wording::culprits(finding), 200))) } }
                @for card in &cards { div {
                    @if report.has_verdicts() { i class={ "cell " (card.verdict) } title=(card.verdict) { (sign(card.verdict)) } }
                    a href={ "#device=" (encoded(&card.id)) } { (printable(&card.id)) }
                } }
                @for job in &finding.jobs { div { (printable(job)) } }
            }
            td { @for card in &cards {
                div { (printable(&rack(card).into_iter().chain([card.whereabouts()]).collect::<Vec<_>>().join(", "))) }
                small { (printable(card.model.as_deref().map_or("", short_model))) }
            } }
            td {
                @if number <= FINDINGS_IN_FULL { a href={ "#finding-" (number) } { (printable(&finding.code)) } } @else { (printable(&finding.code)) }
                " " small { (wording::grounds(finding)) }
                div { @for (number, part) in printable(&finding.next_step).split('`').enumerate() {
                    @if number % 2 == 1 { code { (part) } } @else { (part) }
                } }
            }
        }
    }
}

pub fn actions(report: &Report) -> Markup {
    let devices = report.devices.iter().map(|it| (&*it.id, it)).collect();
    let rows = |from: usize, to: usize| {
        let rows = html! { @for (number, finding) in (1..=to).zip(&report.findings).skip(from) { (row(report, number, finding, &devices)) } };
        table(
            [
                "Action",
                "What",
                "Where to find it",
                "Why, and the next step",
            ],
            rows,
        )
    };
    html! {
        @if !report.findings.is_empty() { section #actions {
            h2 { "What to do" }
            (rows(0, FIRST_ROWS))
            @if report.findings.len() > FIRST_ROWS { details {
                summary { (count(report.findings.len() - FIRST_ROWS, "more finding")) }
                (rows(FIRST_ROWS, ROWS))
                @if report.findings.len() > ROWS { p { "The first " (ROWS) " are listed. The map and the CSV report have every device." } }
            } }
            @if let Some(nodes) = &report.exclude { p { "Keep jobs off " code { (printable(nodes)) } } }
        } }
        @if !report.acknowledged.is_empty() { section {
            h2 { "Silenced" }
            ul { @for finding in report.acknowledged.iter().take(ROWS) {
                li { b { (printable(&wording::title(finding))) } ". " (printable(&wording::standing(finding).unwrap_or_default())) }
            } }
        } }
    }
}

pub fn evidence(report: &Report) -> Markup {
    html! {
        @if !report.findings.is_empty() { section {
            h2 { "Evidence" }
            @for (number, finding) in (1..=FINDINGS_IN_FULL).zip(&report.findings) { article id={ "finding-" (number) } {
                h3 { (number) ". " (printable(&wording::title(finding))) }
                p { (printable(&finding.summary)) }
                ul { @for exhibit in &finding.evidence { li { (printable(&wording::exhibit(exhibit))) } } }
                @if !finding.confounded_with.is_empty() { p { "It cannot be told from: " (printable(&finding.confounded_with.join(", "))) } }
                @for (label, command) in wording::commands(finding) { p { (label) ": " code { (printable(command)) } } }
                @if let Some(line) = wording::standing(finding) { p { small { (printable(&line)) } } }
            } }
        } }
    }
}
