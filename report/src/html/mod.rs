//! The report as one page that needs no other file. What to do and the map are in its markup, and its script adds
//! search and each card's charts.

mod cards;
mod findings;
mod map;
mod rates;
pub mod served;
mod speeds;

use base64::prelude::*;
use fleet_diagnosis::{Report, Verdict};
use fleet_proto::text::printable;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::wording::{self, SIMULATED, VERDICTS};

const STYLE: &str = include_str!("../../assets/report.css");
const SCRIPT: &str = concat!(
    "\"use strict\";\n",
    include_str!("../../assets/charts.js"),
    include_str!("../../assets/report.js")
);

/// Lets a page run its own script, and load nothing.
pub fn content_policy() -> String {
    let digest = BASE64_STANDARD.encode(fleet_proto::digest::sha256(SCRIPT.as_bytes()));
    format!(
        "default-src 'none'; style-src 'unsafe-inline'; img-src data:; script-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    )
}

#[derive(Clone, Copy, Default)]
struct Frame {
    simulated: bool,
    /// It links to the coordinator's other pages.
    served: bool,
    reloads: bool,
}

fn page(title: &str, frame: Frame, body: Markup) -> String {
    let markup = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(content_policy());
                meta name="viewport" content="width=device-width, initial-scale=1";
                @if frame.reloads { meta http-equiv="refresh" content="3"; }
                title { @if frame.simulated { "SIMULATED: " } (printable(title)) }
                link rel="icon" href="data:,";
                style { (PreEscaped(STYLE)) }
            }
            body.simulated[frame.simulated].served[frame.served] {
                @if frame.simulated { p #simulated { (SIMULATED) } }
                @if frame.served { nav { b { "fleetctl" } a href="/" { "Fleet" } a href="/runs" { "Runs" } a href="/metrics" { "Metrics" } } }
                main { h1 { (printable(title)) } (body) }
                footer { "fleetctl " (env!("CARGO_PKG_VERSION")) }
            }
        }
    };
    markup.into_string()
}

/// Each verdict has a sign of its own, so that none depends on a colour.
fn sign(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Fail => "X",
        Verdict::Suspect => "!",
        Verdict::Untested => "?",
        Verdict::Pass => "",
    }
}

fn table<const N: usize>(header: [&str; N], rows: Markup) -> Markup {
    html! { div.scroll { table { thead { tr { @for title in header { th { (title) } } } } tbody { (rows) } } } }
}

fn encoded(text: &str) -> String {
    const KEPT: &percent_encoding::AsciiSet =
        &percent_encoding::NON_ALPHANUMERIC.remove(b'/').remove(b'-');
    percent_encoding::utf8_percent_encode(text, KEPT).to_string()
}

fn render(report: &Report, served: bool) -> std::io::Result<String> {
    let (title, details) = wording::heading(report);
    let data = cards::packed(report)?;
    let body = html! {
        p.outcome { (wording::outcome(report)) }
        @if report.has_verdicts() && !report.devices.is_empty() {
            div.tallies { @for verdict in VERDICTS {
                span { i class={ "cell " (verdict) } { (sign(verdict)) } b { (report.devices.iter().filter(|it| it.verdict == verdict).count()) } " " (verdict) }
            } }
        }
        (findings::actions(report))
        (map::section(report))
        (speeds::section(report))
        (cards::section(report))
        (rates::section(report))
        (findings::evidence(report))
        section {
            h2 { "Scope" }
            ul {
                @if let Some(run) = &report.run {
                    li { "Started at " (run.started) @if let Some(name) = &run.started_by { " by " (printable(name)) } }
                }
                @for line in details.iter().chain(&report.notes) { li { (printable(line)) } }
                li { b { "Not tested: " } (printable(&report.not_tested.join("; "))) "." }
            }
        }
        dialog #card aria-label="Details of a device" {}
        script #data type="text/plain" { (data) }
        script { (PreEscaped(SCRIPT)) }
    };
    Ok(page(
        &title,
        Frame {
            simulated: report.simulated,
            served,
            reloads: false,
        },
        body,
    ))
}

pub fn report(report: &Report) -> std::io::Result<String> {
    render(report, false)
}
