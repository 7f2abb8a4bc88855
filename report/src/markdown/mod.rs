//! The report as Markdown, for a ticket: what to do, why, and the devices that did not pass.

mod analysis;
mod live;
mod network;

use fleet_diagnosis::{Analysis, Device, Finding, Report, Verdict};
use fleet_proto::text::{printable, shorten};

use crate::analysis::impact;
use crate::analysis::standing::Standings;
use crate::blame::{DevicesById, all_findings, devices_by_id};
use crate::network::whereabouts;
use crate::state;
use crate::wording::{self, SIMULATED, Span, or_blank};

/// These limits keep the text within the 64 KB or so that a ticket holds.
const MOST_FINDINGS: usize = 30;
const MOST_ROWS: usize = 100;
const MOST_DEVICES_LOCATED: usize = 4;
const MOST_CELL_CHARACTERS: usize = 150;

/// The characters that can start markup in the middle of a line.
const MARKUP_CHARACTERS: &str = "\\`*_[]<>|&~!$#";
/// A tracker makes a mention or a link of a word with one of these, whatever is escaped in it.
const LINK_MARKS: [&str; 3] = ["@", "://", "www."];

fn escape_word(word: &str) -> String {
    if LINK_MARKS.iter().any(|mark| word.contains(mark)) {
        // A bar would end a table's cell, even inside code.
        return code(&word.replace('|', "/"));
    }
    let mut escaped = String::new();
    for character in word.chars() {
        if MARKUP_CHARACTERS.contains(character) {
            escaped.push('\\');
        }
        escaped.push(character);
    }
    escaped
}

/// Escapes text for the middle of a line, so that none of it is read as markup.
pub(crate) fn plain(text: &str) -> String {
    let words: Vec<_> = printable(text).split(' ').map(escape_word).collect();
    words.join(" ")
}

/// Writes text as inline code, fenced by more backticks than it has in a row.
pub(crate) fn code(text: &str) -> String {
    let backtick_runs = text.split(|character| character != '`');
    let longest_run = backtick_runs.map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest_run + 1);
    let padding = if longest_run > 0 { " " } else { "" };
    format!("{fence}{padding}{}{padding}{fence}", printable(text))
}

/// Like [`plain`], except that a command between backticks stays code. It is not for tables.
fn sentence(text: &str) -> String {
    let escape = |span| match span {
        Span::Prose(prose) => plain(prose),
        Span::Code(command) => code(command),
    };
    wording::spans(text).into_iter().map(escape).collect()
}

/// Writes a table after an empty line, and escapes its cells.
pub(crate) fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut out = format!("\n| {} |\n|{}\n", header.join(" | "), "---|".repeat(N));
    for cells in rows {
        out += &format!("| {} |\n", cells.map(|cell| plain(&cell)).join(" | "));
    }
    out
}

/// The warning about simulated GPUs, or nothing if the report is of real ones.
pub(crate) fn simulated_warning(report: &Report) -> String {
    if report.simulated {
        format!("\n> **{SIMULATED}**\n")
    } else {
        String::new()
    }
}

fn location(device: &Device) -> String {
    let facts = [
        or_blank(device.model.as_ref()),
        whereabouts(device),
        or_blank(device.uuid.as_ref()),
    ];
    format!("{}: {}", device.id, wording::comma_list(facts))
}

/// Writes a finding as a heading and a list. Its cards are looked up in `devices`, to say where
/// they are.
pub(crate) fn finding(number: usize, finding: &Finding, devices: &DevicesById<'_>) -> String {
    let mut out = format!("\n### {number}. {}\n\n", plain(&wording::title(finding)));
    out += &format!("- **Finding:** {}\n", sentence(&finding.summary));
    if let Some(impact) = &finding.impact {
        out += &format!("- **Impact:** {}\n", plain(&impact::in_full(impact)));
    }
    out += &format!("- **Next:** {}\n", sentence(&finding.next_step));
    for id in finding.devices.iter().take(MOST_DEVICES_LOCATED) {
        if let Some(device) = devices.get(id.as_str()) {
            out += &format!("- **Where:** {}\n", plain(&location(device)));
        }
    }
    for exhibit in &finding.evidence {
        out += &format!("- **Evidence:** {}\n", code(&wording::exhibit(exhibit)));
    }
    for (label, command) in wording::commands(finding) {
        out += &format!("- **{label}:** {}\n", code(command));
    }
    if let Some(status) = wording::open_status(finding) {
        out += &format!("- {}\n", plain(&status));
    }
    out
}

/// Says how many entries were left out of a list, if any were.
fn left_out(all: usize, most_shown: usize) -> String {
    match all.saturating_sub(most_shown) {
        0 => String::new(),
        more => format!("\nAnd {more} more, which the HTML and CSV reports list.\n"),
    }
}

fn findings(report: &Report) -> String {
    let devices = devices_by_id(report);
    let mut out = String::new();
    for (number, listed) in (1..=MOST_FINDINGS).zip(all_findings(report)) {
        out += &finding(number, listed, &devices);
    }
    out + &left_out(all_findings(report).count(), MOST_FINDINGS)
}

fn device_row(device: &Device) -> [String; 5] {
    [
        device.id.clone(),
        device.verdict.to_string(),
        or_blank(device.reason.as_ref()),
        or_blank(device.model.as_ref()),
        whereabouts(device),
    ]
}

fn devices_not_passed(report: &Report) -> String {
    let mut devices: Vec<_> = report.devices.iter().collect();
    devices.retain(|device| device.verdict != Verdict::Pass);
    if devices.is_empty() || !report.has_verdicts() {
        return String::new();
    }
    devices.sort_by_key(|device| device.verdict);
    let rows = devices.iter().copied().take(MOST_ROWS).map(device_row);
    let mut out = String::from("\n### Devices that did not pass\n");
    out += &table(["Device", "Verdict", "Reason", "Model", "Where"], rows);
    out + &left_out(devices.len(), MOST_ROWS)
}

fn given(report: &Report) -> String {
    let rows = state::given_rows(report);
    if rows.is_empty() {
        return String::new();
    }
    let rows_left_out = left_out(rows.len(), MOST_ROWS);
    let short = |row: [String; 5]| row.map(|cell| shorten(&cell, MOST_CELL_CHARACTERS));
    let table = table(
        state::GIVEN_HEADER,
        rows.into_iter().take(MOST_ROWS).map(short),
    );
    format!(
        "\n### What was tested\n\n{}\n{table}{rows_left_out}",
        state::GIVEN_CAPTION
    )
}

fn rates(report: &Report) -> String {
    if report.rates.is_empty() {
        return String::new();
    }
    if let Some(standings) = Standings::of(report) {
        return analysis::rates(&report.rates, &standings);
    }
    let rows = report.rates.iter().take(MOST_ROWS).map(wording::rate_cells);
    format!("\n### Failure rates\n{}", table(wording::RATE_HEADER, rows))
}

fn scope(report: &Report) -> String {
    let mut out = String::from("\n### Scope\n\n");
    for line in wording::scope_lines(report) {
        // The label keeps the text off the start of the line, where more characters are markup.
        out += &format!("- Note: {}\n", plain(&line));
    }
    out + &format!("- Not tested: {}\n", sentence(&wording::not_tested(report)))
}

/// Writes the report as Markdown.
pub fn markdown(report: &Report) -> String {
    let mut out = format!("## {}\n", plain(&wording::report_title(report)));
    out += &simulated_warning(report);
    out += &format!("\n**{}**\n", plain(&wording::outcome(report)));
    if let Some(nodes) = &report.exclude {
        out += &format!("\nKeep jobs off {}.\n", code(nodes));
    }
    if let Some(offline) = state::offline(report) {
        out += &format!("\nOffline: {}\n", plain(&offline));
    }
    let no_analysis = Analysis::default();
    let analysis = report.analysis.as_ref().unwrap_or(&no_analysis);
    out += &findings(report);
    if let Some(live) = &report.live {
        out += &live::section(live);
    }
    out += &analysis::watch_list(analysis);
    out += &analysis::past_faults(analysis);
    out += &devices_not_passed(report);
    out += &given(report);
    out += &network::section(report);
    out += &analysis::reliability(analysis);
    out += &rates(report);
    out += &analysis::readings(analysis);
    out + &scope(report)
}

#[cfg(test)]
mod tests {
    use super::sentence;

    #[test]
    fn a_command_in_a_sentence_stays_code_and_a_stray_backtick_is_escaped() {
        assert_eq!(
            sentence("Run `nvidia-smi -q` on *"),
            r"Run `nvidia-smi -q` on \*"
        );
        assert_eq!(sentence("`a` `<b>"), r"\`a\` \`\<b\>");
    }
}
