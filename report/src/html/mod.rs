//! The report as one HTML page that needs no other file.
//!
//! What to do, the map and the tables are in the markup, so they need no JavaScript. The page's
//! script, which is in `assets/`, adds search and each device's charts.

mod analysis;
mod cards;
mod findings;
mod live;
mod map;
mod network;
mod rates;
pub mod served;
mod speeds;
mod state;
mod timeline;

use std::io;

use base64::prelude::*;
use fleet_diagnosis::{Analysis, Device, Report, Verb, Verdict};
use fleet_proto::text::printable;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::wording::{self, SIMULATED, Span, VERDICTS, sign};

const STYLE: &str = concat!(
    include_str!("../../assets/report.css"),
    include_str!("../../assets/network.css")
);
const SCRIPT: &str = concat!(
    "\"use strict\";\n",
    include_str!("../../assets/charts.js"),
    include_str!("../../assets/details.js"),
    include_str!("../../assets/ports.js"),
    include_str!("../../assets/report.js")
);
const RELOAD_SECONDS: u32 = 3;

/// The Content-Security-Policy of every page: it may run our own script, and load nothing.
pub fn content_policy() -> String {
    let digest = BASE64_STANDARD.encode(fleet_proto::digest::sha256(SCRIPT.as_bytes()));
    format!(
        "default-src 'none'; style-src 'unsafe-inline'; img-src data:; \
         script-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    )
}

/// What a page has around its content.
#[derive(Clone, Copy, Default)]
struct Frame {
    /// It warns that the GPUs are simulated.
    simulated: bool,
    /// It comes from a coordinator, and links to that coordinator's other pages.
    served: bool,
    /// It shows something that is still changing, so the browser loads it again and again.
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
                @if frame.reloads { meta http-equiv="refresh" content=(RELOAD_SECONDS); }
                title { @if frame.simulated { "SIMULATED: " } (printable(title)) }
                link rel="icon" href="data:,";
                style { (PreEscaped(STYLE)) }
            }
            body.simulated[frame.simulated].served[frame.served] {
                @if frame.simulated { p #simulated { (SIMULATED) } }
                @if frame.served {
                    nav {
                        b { "fleetctl" }
                        a href="/" { "Fleet" }
                        a href="/nodes" { "Nodes" }
                        a href="/runs" { "Runs" }
                        a href="/metrics" { "Metrics" }
                    }
                }
                main {
                    h1 { (printable(title)) }
                    (body)
                }
                footer { "fleetctl " (env!("CARGO_PKG_VERSION")) }
            }
        }
    };
    markup.into_string()
}

/// A small square with a verdict's colour and sign.
fn badge(verdict: Verdict) -> Markup {
    html! { i class={ "cell " (verdict) } title=(verdict) { (sign(verdict)) } }
}

/// Text in which a command between backticks is shown as code.
fn sentence(text: &str) -> Markup {
    html! {
        @for span in wording::spans(&printable(text)) {
            @match span {
                Span::Prose(prose) => { (prose) }
                Span::Code(command) => { code { (command) } }
            }
        }
    }
}

fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = Markup>) -> Markup {
    html! {
        div.scroll {
            table {
                thead { tr { @for title in header { th { (title) } } } }
                tbody { @for row in rows { (row) } }
            }
        }
    }
}

/// Escapes a device's id for a URL, and leaves an ordinary one readable.
fn url_encoded(device_id: &str) -> String {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-');
    utf8_percent_encode(device_id, ESCAPED).to_string()
}

/// The fragment of a URL that makes the page's script open a device's details.
fn device_fragment(device_id: &str) -> String {
    format!("#device={}", url_encoded(device_id))
}

fn device_link(device: &Device) -> Markup {
    html! { a href=(device_fragment(&device.id)) { (printable(&device.id)) } }
}

fn verdict_counts(report: &Report) -> Markup {
    html! {
        @if report.has_verdicts() && !report.devices.is_empty() {
            div.tallies {
                @for verdict in VERDICTS {
                    @let devices = wording::devices_with(report, verdict);
                    span { (badge(verdict)) b { (devices) } " " (verdict) }
                }
            }
        }
    }
}

fn scope(report: &Report) -> Markup {
    html! {
        section {
            h2 { "Scope" }
            ul {
                @if let Some(run) = &report.run {
                    li {
                        "Started at " (printable(&run.started))
                        @if let Some(user) = &run.started_by { " by " (printable(user)) }
                    }
                }
                @if let Some(suite) = wording::suite(report) { li { (printable(&suite)) } }
                @if let Some(command) = wording::job_command(report) {
                    li { "Job: " code { (printable(&command)) } }
                }
                @for problem in wording::source_problems(report) { li { (sentence(&problem)) } }
                @for note in &report.notes { li { (sentence(note)) } }
                // The fleet's state says this beside what was tested.
                @if report.kind != Verb::Fleet {
                    li { b { "Not tested: " } (sentence(&wording::not_tested(report))) }
                }
            }
        }
    }
}

fn report_page(report: &Report, frame: Frame) -> io::Result<String> {
    let device_data = cards::packed_data(report)?;
    let no_analysis = Analysis::default();
    let analysis = report.analysis.as_ref().unwrap_or(&no_analysis);
    let body = html! {
        p.outcome { (wording::outcome(report)) }
        (verdict_counts(report))
        (state::offline(report))
        (findings::section(report))
        (findings::silenced_section(report))
        @if let Some(live) = &report.live { (live::sections(live)) }
        (analysis::watch_list(analysis))
        (analysis::past_faults(analysis))
        (timeline::section(report))
        (analysis::reliability(analysis))
        (network::section(report))
        (map::section(report))
        (state::section(report))
        (cards::section(report))
        (speeds::section(report))
        (rates::section(report))
        (rates::trials_section(report))
        (analysis::readings(analysis))
        (scope(report))
        dialog #card aria-label="Details of a device" {}
        script #data type="text/plain" { (device_data) }
        script { (PreEscaped(SCRIPT)) }
    };
    Ok(page(&wording::report_title(report), frame, body))
}

/// Writes the report as a page to be saved in a file.
pub fn report(report: &Report) -> io::Result<String> {
    let frame = Frame {
        simulated: report.simulated,
        ..Frame::default()
    };
    report_page(report, frame)
}

#[cfg(test)]
mod tests {
    use crate::fixture::one_failure;

    #[test]
    fn a_finding_is_told_once() {
        let page = super::report(&one_failure()).unwrap();
        for text in [
            "Bit 17 reads 1.",
            "Replace the card.",
            "march: 3 wrong values",
        ] {
            assert_eq!(page.matches(text).count(), 1, "{text}");
        }
    }

    #[test]
    fn backticks_become_code_and_their_content_stays_text() {
        let mut report = one_failure();
        let text = "Run `a <b>` now";
        report.findings[0].summary = text.into();
        report.findings[0].next_step = text.into();
        report.notes.push(text.into());
        report.not_tested.push(text.into());
        let page = super::report(&report).unwrap();
        assert_eq!(page.matches("Run <code>a &lt;b&gt;</code> now").count(), 4);
    }
}
