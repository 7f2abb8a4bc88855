//! The phrases and sentences that all the formats for people share.

use std::collections::BTreeMap;

use fleet_diagnosis::{Cause, Exhibit, Finding, Rate, Report, RunSummary, Verb, Verdict};
use fleet_proto::hostlist;
use fleet_proto::text::{command_line, count, duration};

use crate::network::{self, collectives};
use crate::{analysis, live, state};

/// The warning that every view of simulated GPUs carries.
pub const SIMULATED: &str = "SIMULATED: these results come from gpu-sim, not from real hardware.";

/// Every verdict, the worst first.
pub(crate) const VERDICTS: [Verdict; 4] = [
    Verdict::Fail,
    Verdict::Suspect,
    Verdict::Untested,
    Verdict::Pass,
];

/// Longer lists of tests and of devices are given as counts.
const MOST_TESTS_NAMED: usize = 6;
const MOST_DEVICES_NAMED: usize = 4;
const MOST_TABLES_NAMED: usize = 3;
const MOST_SOURCE_PROBLEMS: usize = 5;

/// Each verdict has a sign of its own, so that a reader need not tell colours apart.
pub(crate) fn sign(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Fail => "X",
        Verdict::Suspect => "!",
        Verdict::Untested => "?",
        Verdict::Pass => "",
    }
}

/// A stretch of a sentence in which commands stand between backticks.
#[derive(Debug, PartialEq)]
pub(crate) enum Span<'a> {
    /// Ordinary text.
    Prose(&'a str),
    /// What stood between two backticks.
    Code(&'a str),
}

/// Splits text at its backticks. Unless they pair up around some text, it is all prose.
pub(crate) fn spans(text: &str) -> Vec<Span<'_>> {
    let mut spans = Vec::new();
    let mut rest = text;
    while let Some((prose, after_backtick)) = rest.split_once('`') {
        match after_backtick.split_once('`') {
            Some((code, after_code)) if !code.is_empty() => {
                spans.extend([Span::Prose(prose), Span::Code(code)]);
                rest = after_code;
            }
            _ => return vec![Span::Prose(text)],
        }
    }
    spans.push(Span::Prose(rest));
    spans
}

/// Joins the parts with commas, and leaves out the empty ones.
pub(crate) fn comma_list(parts: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let mut list = String::new();
    for part in parts {
        if !list.is_empty() && !part.as_ref().is_empty() {
            list += ", ";
        }
        list += part.as_ref();
    }
    list
}

/// Lists the first few names and counts the rest, as in "a, b and 7 more".
pub(crate) fn first_few(names: &[impl AsRef<str>], most_named: usize) -> String {
    let named = comma_list(names.iter().take(most_named));
    match names.len().saturating_sub(most_named) {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}

/// Writes a value that may be missing, as nothing if it is.
pub(crate) fn or_blank(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

/// A card's model without the maker's name.
pub(crate) fn short_model(model: &str) -> &str {
    if model.is_empty() {
        "unknown GPU"
    } else {
        model.trim_start_matches("NVIDIA ")
    }
}

/// Counts cards by model, as in "2 x GeForce RTX 3060, 1 x TITAN Xp".
pub(crate) fn counted_models<'a>(models: impl IntoIterator<Item = &'a str>) -> String {
    let mut counts = BTreeMap::<&str, usize>::new();
    for model in models {
        *counts.entry(short_model(model)).or_default() += 1;
    }
    comma_list(
        counts
            .iter()
            .map(|(model, cards)| format!("{cards} x {model}")),
    )
}

fn seconds_text(seconds: f64) -> String {
    duration((seconds * 1000.0) as u64)
}

/// One line that says what the report is about.
pub(crate) fn report_title(report: &Report) -> String {
    if let Some(run) = &report.run {
        return run_title(run, report);
    }
    if let (Verb::Triage, Some(live)) = (report.kind, &report.live) {
        return live::title(live);
    }
    let lines_of_each = report.sources.iter().map(|source| source.lines);
    let lines = lines_of_each.fold(0, u64::saturating_add);
    match report.kind {
        Verb::Analyze => format!("Analysis of {}, {}", analyzed(report), count(lines, "row")),
        Verb::Fleet => {
            let nodes = count(report.nodes.len(), "node");
            format!("The state of the fleet, {nodes}")
        }
        Verb::Record => "Recorded by fleetctl".into(),
        Verb::Triage | Verb::BurnIn | Verb::Reproduce => {
            let logs = count(report.sources.len(), "log");
            format!("Triage of {logs}, {}", count(lines, "line"))
        }
    }
}

/// Names what `analyze` read, or counts the files if they are many.
fn analyzed(report: &Report) -> String {
    let analysis = report.analysis.as_ref();
    match analysis.map_or(0, |analysis| analysis.tables.len()) {
        ..=MOST_TABLES_NAMED => or_blank(report.sources.first().map(|source| &source.name)),
        files => count(files, "file"),
    }
}

fn run_title(run: &RunSummary, report: &Report) -> String {
    let extent = match &report.scope {
        Some(scope) => format!("of {}", scope.hostlist),
        None => format!("with {}", count(report.trials.len(), "trial")),
    };
    let title = format!("Run {}, {} {extent}: {}", run.id, run.kind, run.state);
    match run.seconds {
        Some(seconds) => format!("{title} after {}", seconds_text(seconds)),
        None => title,
    }
}

/// Says which tests a burn-in ran, for how long and with which seed.
pub(crate) fn suite(report: &Report) -> Option<String> {
    let scope = report.scope.as_ref()?;
    if network::is_only_subject(report) {
        // The suite's tests and their budget are for cards and hosts, and none was tested.
        let tests = network::test_names(report);
        return Some(format!(
            "Suite {} ({tests}), seed {}",
            scope.suite, scope.seed
        ));
    }
    let tests = if scope.tests.len() > MOST_TESTS_NAMED {
        count(scope.tests.len(), "test")
    } else {
        scope.tests.join(", ")
    };
    let budget = seconds_text(scope.budget_seconds);
    Some(format!(
        "Suite {} ({tests}), {budget} per device, seed {}",
        scope.suite, scope.seed
    ))
}

/// The command of the user's job, as it could be typed in a shell.
pub(crate) fn job_command(report: &Report) -> Option<String> {
    Some(command_line(&report.job.as_ref()?.command))
}

/// Says why each of the first few logs that could not be read in full was not.
pub(crate) fn source_problems(report: &Report) -> impl Iterator<Item = String> {
    report
        .sources
        .iter()
        .filter_map(|source| Some(format!("{}: {}.", source.name, source.problem.as_ref()?)))
        .take(MOST_SOURCE_PROBLEMS)
}

/// What was run or read, and the report's notes, a line each.
pub(crate) fn scope_lines(report: &Report) -> Vec<String> {
    let mut lines = Vec::new();
    lines.extend(suite(report));
    lines.extend(job_command(report).map(|command| format!("Job: {command}")));
    lines.extend(source_problems(report));
    lines.extend(report.notes.iter().cloned());
    lines
}

/// The sentence that follows "Not tested:".
pub(crate) fn not_tested(report: &Report) -> String {
    format!("{}.", report.not_tested.join("; "))
}

/// How many of the report's devices have that verdict.
pub(crate) fn devices_with(report: &Report, verdict: Verdict) -> usize {
    let verdicts = report.devices.iter().map(|device| device.verdict);
    verdicts.filter(|&given| given == verdict).count()
}

/// Counts the devices by verdict, as in "Of 12 devices: 1 fail, 11 pass."
fn verdict_counts(report: &Report) -> String {
    let mut counts = Vec::new();
    for verdict in VERDICTS {
        let devices = devices_with(report, verdict);
        if devices > 0 {
            counts.push(format!("{devices} {verdict}"));
        }
    }
    format!("Of {}: {}.", counted_devices(report), counts.join(", "))
}

/// Counts the report's devices, as ports if it has no others.
fn counted_devices(report: &Report) -> String {
    let noun = if network::is_only_subject(report) {
        "port"
    } else {
        "device"
    };
    count(report.devices.len(), noun)
}

/// Says what passed, in a report that has no finding.
fn all_passed(report: &Report) -> String {
    let passed = format!("{} passed", counted_devices(report));
    match collectives::counted_clean(report) {
        None => passed,
        Some(clean) if report.devices.is_empty() => clean,
        Some(clean) => format!("{passed}, and {clean}"),
    }
}

/// The report's result, in a sentence or two.
pub(crate) fn outcome(report: &Report) -> String {
    let Some(sign_off) = &report.sign_off else {
        return outcome_of_findings(report);
    };
    let required = state::required(sign_off);
    if !sign_off.met {
        return format!(
            "Not signed off: every device must have passed {required}. {}",
            outcome_of_findings(report)
        );
    }
    let covered = report
        .devices
        .iter()
        .filter(|device| device.sign_off.is_some());
    format!(
        "Signed off: {} passed {required}.",
        count(covered.count(), "device")
    )
}

fn outcome_of_findings(report: &Report) -> String {
    let analysis = report.analysis.as_ref();
    if let Some(besides) = analysis.and_then(analysis::besides_findings) {
        return match report.cause {
            Cause::None => format!("No present fault is proven. {besides}"),
            cause => format!("Cause: {cause}. {besides}"),
        };
    }
    if let (Cause::None, Some(live)) = (report.cause, &report.live) {
        return live::without_findings(live).into();
    }
    match report.cause {
        Cause::None if report.kind == Verb::Analyze => {
            "No card, node, job or other factor is linked to failures.".into()
        }
        Cause::None if !report.has_verdicts() => "No failure found in these logs.".into(),
        Cause::None if !report.acknowledged.is_empty() => {
            format!("Every open finding is silenced. {}", verdict_counts(report))
        }
        Cause::None => match state::weak_passes(report) {
            Some(warning) => format!("No fault found: {}. {warning}", all_passed(report)),
            None => format!("No fault found: {}.", all_passed(report)),
        },
        cause if report.has_verdicts() && !report.devices.is_empty() => {
            format!("Cause: {cause}. {}", verdict_counts(report))
        }
        cause => format!("Cause: {cause}."),
    }
}

/// One piece of evidence. A quoted line starts with the place that it came from.
pub(crate) fn exhibit(exhibit: &Exhibit) -> String {
    let Some(file) = &exhibit.file else {
        return exhibit.text.clone();
    };
    let place = match (exhibit.line, &exhibit.time) {
        (Some(line), _) => format!("{file}:{line}"),
        (None, Some(time)) => format!("{file}, {time}"),
        (None, None) => file.clone(),
    };
    match exhibit.count {
        Some(times) if times > 1 => format!("{place} ({times} times): {}", exhibit.text),
        _ => format!("{place}: {}", exhibit.text),
    }
}

/// The devices, nodes and switches that a finding blames. It is empty if there are none.
pub(crate) fn culprits(finding: &Finding) -> String {
    let devices = if finding.devices.len() > MOST_DEVICES_NAMED {
        count(finding.devices.len(), "device")
    } else {
        finding.devices.join(", ")
    };
    let switches = match &finding.switches[..] {
        [] => String::new(),
        [only] => format!("switch {only}"),
        several => format!("switches {}", hostlist::fold(several)),
    };
    comma_list([devices, hostlist::fold(&finding.nodes), switches])
}

/// A finding's cause and how sure that is, as in "hardware, confirmed".
pub(crate) fn cause_and_confidence(finding: &Finding) -> String {
    match finding.cause {
        Cause::Undetermined => finding.cause.to_string(),
        cause => format!("{cause}, {}", finding.confidence),
    }
}

/// Names a finding in one line, as in "n02/gpu0: memory-stuck-bit (hardware, confirmed)".
pub fn title(finding: &Finding) -> String {
    let what = format!("{} ({})", finding.code, cause_and_confidence(finding));
    let culprits = culprits(finding);
    if culprits.is_empty() {
        what
    } else {
        format!("{culprits}: {what}")
    }
}

/// For a finding in the fleet's state: its id, how long it has been open, and who silenced it.
pub(crate) fn open_status(finding: &Finding) -> Option<String> {
    let open = finding.open.as_ref()?;
    let mut status = format!("Finding {}, open since {}", open.id, open.since);
    if let Some(run) = open.run {
        status += &format!(", last seen in run {run}");
    }
    status += ".";
    if let Some(silence) = &open.acknowledgement {
        status += &format!(
            " Silenced by {} until {}: {}",
            silence.by, silence.until, silence.reason
        );
    }
    Some(status)
}

/// One line about a silenced finding.
pub(crate) fn silenced(finding: &Finding) -> String {
    format!("{}. {}", title(finding), or_blank(open_status(finding)))
}

/// The commands that go with a finding, each after its label.
pub(crate) fn commands(finding: &Finding) -> Vec<(&'static str, &str)> {
    let retest = finding
        .open
        .as_ref()
        .and_then(|open| open.retest.as_deref());
    let mut commands = Vec::new();
    if let Some(retest) = retest {
        commands.push(("Retest", retest));
    }
    if let Some(replay) = finding.replay.as_deref()
        && Some(replay) != retest
    {
        commands.push(("Replay", replay));
    }
    commands
}

/// The 95% interval of a failure rate, as in "12% to 31%".
pub(crate) fn interval(rate: &Rate) -> String {
    format!("{:.0}% to {:.0}%", 100.0 * rate.low, 100.0 * rate.high)
}

/// The titles of the columns that [`rate_cells`] fills.
pub(crate) const RATE_HEADER: [&str; 4] = ["Factor", "Value", "Runs failed", "95% interval"];

/// A failure rate as a row of a table.
pub(crate) fn rate_cells(rate: &Rate) -> [String; 4] {
    [
        rate.factor.clone(),
        rate.value.clone(),
        format!("{} of {}", rate.failed, rate.runs),
        interval(rate),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_backticks_in_pairs_mark_code() {
        let paired = [Span::Prose("Run "), Span::Code("a b"), Span::Prose(".")];
        assert_eq!(spans("Run `a b`."), paired);
        for text in ["`a` and `b", "``a``", "none"] {
            assert_eq!(spans(text), [Span::Prose(text)]);
        }
    }
}
