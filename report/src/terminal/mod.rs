//! The report for a terminal. It ends with what to do, because the end is what stays on screen.

mod analysis;
mod devices;
mod jobs;
mod live;
mod network;
#[cfg(test)]
mod tests;

use fleet_diagnosis::{Analysis, Finding, LinkResult, Report, Verb};
use fleet_proto::text::{count, printable};

use crate::layout::{Style, Table};
use crate::wording::{self, SIMULATED};
use crate::{speeds, state};

/// Past this, a run's table of speeds gives a row only to failed and suspect cards.
const MOST_CARDS_WITH_SPEEDS: usize = 16;

/// Writes the report as text, in sections with an empty line between them.
pub fn text(report: &Report, style: Style) -> String {
    let no_analysis = Analysis::default();
    let analysis = report.analysis.as_ref().unwrap_or(&no_analysis);
    let mut sections = vec![
        introduction(report, style) + &analysis::readings(analysis, style),
        main_table(report, style),
        given_table(report, style),
        analysis::reliability(analysis, style),
        speed_table(report, style),
    ];
    sections.extend(network::sections(report, style));
    if let Some(live) = &report.live {
        sections.extend(live::sections(live, style));
    }
    sections.push(remarks(report, style));
    sections.push(style.heading("", &wording::outcome(report)));
    for (number, finding) in (1..).zip(&report.findings) {
        sections.push(finding_section(number, finding, style));
    }
    sections.push(analysis::watch_list(analysis, style));
    sections.push(analysis::past_faults(analysis, style));
    sections.push(silenced_findings(report, style));
    // A burn-in's table has already named the nodes.
    if let Some(nodes) = &report.exclude
        && report.kind != Verb::BurnIn
    {
        sections.push(format!("Exclude: {}\n", printable(nodes)));
    }
    sections.retain(|section| !section.is_empty());
    sections.join("\n")
}

fn introduction(report: &Report, style: Style) -> String {
    let mut out = style.heading("", &wording::report_title(report));
    if report.simulated {
        out += &style.paragraph("", SIMULATED);
    }
    if let Some(suite) = wording::suite(report) {
        out += &style.paragraph("", &suite);
    }
    if let Some(command) = wording::job_command(report) {
        out += &style.command("Job: ", &command);
    }
    for problem in wording::source_problems(report) {
        out += &style.paragraph("", &problem);
    }
    out
}

fn main_table(report: &Report, style: Style) -> String {
    if !report.rates.is_empty() {
        return jobs::rate_table(report, style);
    }
    if report.devices.is_empty() {
        return String::new();
    }
    match report.kind {
        Verb::Record => jobs::telemetry_table(&report.devices, style),
        Verb::Fleet => devices::fleet_table(&report.devices, style),
        _ => devices::run_table(&report.devices, style),
    }
}

fn given_table(report: &Report, style: Style) -> String {
    let rows = state::given_rows(report);
    if rows.is_empty() {
        return String::new();
    }
    let mut table = Table::new(state::GIVEN_HEADER);
    for row in rows {
        table.add_row(row);
    }
    style.paragraph("", state::GIVEN_CAPTION) + &table.render(style)
}

fn speed_table(report: &Report, style: Style) -> String {
    // The fleet's state lists every card, so that a delivery can be checked off.
    let most_cards = match report.kind {
        Verb::Fleet => usize::MAX,
        _ => MOST_CARDS_WITH_SPEEDS,
    };
    let rows = speeds::rows(report, most_cards);
    if rows.is_empty() {
        return String::new();
    }
    let mut table = Table::new(speeds::HEADER).colouring("Card");
    for row in rows {
        let colour = row.card.map(|card| devices::colour(card.verdict));
        table.add_coloured_row(row.cells, colour);
    }
    style.paragraph("", &speeds::caption(report)) + &table.render(style)
}

/// What is worth knowing but needs no action.
fn remarks(report: &Report, style: Style) -> String {
    let mut out = String::new();
    for remark in link_summary(&report.links).iter().chain(&report.notes) {
        out += &style.paragraph("", remark);
    }
    if let Some(offline) = state::offline(report) {
        out += &style.paragraph("Offline: ", &offline);
    }
    out + &style.paragraph("Not tested: ", &wording::not_tested(report))
}

/// Says how fast the copies between cards were, and which way they went.
fn link_summary(links: &[LinkResult]) -> Option<String> {
    let speeds = || links.iter().filter_map(|link| link.gb_per_s);
    let slowest = speeds().reduce(f64::min)?;
    let fastest = speeds().reduce(f64::max)?;
    let speed = if slowest.round() == fastest.round() {
        format!("{fastest:.0} GB/s")
    } else {
        format!("{slowest:.0} to {fastest:.0} GB/s")
    };
    let pairs = count(links.len(), "pair");
    let mut summary = format!("Copies between cards ran at {speed}, on {pairs} of cards.");

    for (is_direct, route) in [
        (true, "straight from card to card"),
        (false, "through host memory"),
    ] {
        let with_route = links.iter().filter(|link| link.direct == Some(is_direct));
        match with_route.count() {
            0 => {}
            all if all == links.len() => summary += &format!(" They went {route}."),
            some => summary += &format!(" {} copied {route}.", count(some, "pair")),
        }
    }
    Some(summary)
}

fn finding_section(number: usize, finding: &Finding, style: Style) -> String {
    let mut out = style.heading(&format!("{number}. "), &wording::title(finding));
    out += &style.paragraph("   ", &finding.summary);
    if let Some(impact) = &finding.impact {
        out += &analysis::impact_lines("   ", impact, style);
    }
    for exhibit in &finding.evidence {
        out += &style.paragraph("   - ", &wording::exhibit(exhibit));
    }
    for (label, command) in wording::commands(finding) {
        out += &style.command(&format!("   {label}: "), command);
    }
    if let Some(status) = wording::open_status(finding) {
        out += &style.paragraph("   ", &status);
    }
    out + &style.paragraph("   Next: ", &finding.next_step)
}

fn silenced_findings(report: &Report, style: Style) -> String {
    if report.acknowledged.is_empty() {
        return String::new();
    }
    let mut out = style.heading("", "Silenced:");
    for finding in &report.acknowledged {
        out += &style.paragraph("- ", &wording::silenced(finding));
    }
    out
}
