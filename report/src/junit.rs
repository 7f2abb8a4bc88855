//! The report as JUnit XML: a suite for each node, and a case for each device.
//!
//! A device that was not tested is an error, so that no build passes on it.

use std::io;
use std::time::Duration;

use fleet_diagnosis::{Analysis, Cause, Device, Finding, Report, Verb, Verdict};
use fleet_proto::text::printable;
use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};

use crate::analysis::{self, impact};
use crate::blame::{Blame, acknowledgement, brief, name_on_node};
use crate::network::{self, collectives};
use crate::{state, wording};

/// Shortens text, and takes out the characters that XML 1.0 has no way to write.
fn xml_text(text: &str) -> String {
    printable(&brief(text)).replace(['\u{fffe}', '\u{ffff}'], " ")
}

/// The status of a case that did not pass. Its description starts with `lines`.
fn non_success(
    kind: NonSuccessKind,
    finding: Option<&Finding>,
    mut lines: Vec<String>,
) -> TestCaseStatus {
    let mut status = match finding.and_then(acknowledgement) {
        Some(_) => TestCaseStatus::skipped(),
        None => TestCaseStatus::non_success(kind),
    };
    status.set_type("").set_message("");
    if let Some(finding) = finding {
        status.set_type(xml_text(&finding.code));
        status.set_message(xml_text(&finding.summary));
        if let Some(impact) = &finding.impact {
            lines.push(format!("Impact: {}", impact::in_full(impact)));
        }
        lines.extend(finding.evidence.iter().map(wording::exhibit));
        for (label, command) in wording::commands(finding) {
            lines.push(format!("{label}: {}", brief(command)));
        }
        lines.extend(wording::open_status(finding));
        lines.push(format!("Next: {}", brief(&finding.next_step)));
    }
    let lines: Vec<_> = lines.iter().map(|line| xml_text(line)).collect();
    status.set_description(lines.join("\n"));
    status
}

fn device_case(device: &Device, finding: Option<&Finding>) -> TestCase {
    let status = |kind| {
        let place = network::whereabouts(device);
        let first_line = format!("{}: {}. {place}", device.id, device.verdict);
        let mut lines = vec![first_line];
        lines.extend(state::shortfall(device).map(|why| format!("Not signed off: {why}")));
        non_success(kind, finding, lines)
    };
    let status = match device.verdict {
        Verdict::Pass => TestCaseStatus::success(),
        Verdict::Untested => status(NonSuccessKind::Error),
        Verdict::Fail | Verdict::Suspect => status(NonSuccessKind::Failure),
    };
    let seconds = device.tests.iter().map(|test| test.seconds).sum();
    let mut case = TestCase::new(xml_text(name_on_node(device)), status);
    case.time = Duration::try_from_secs_f64(seconds).ok();
    let mut output = state::lines_of(device);
    output.insert(0, network::measurements(device));
    output.retain(|line| !line.is_empty());
    if !output.is_empty() {
        let lines: Vec<_> = output.iter().map(|line| xml_text(line)).collect();
        case.set_system_out(lines.join("\n"));
    }
    case
}

fn finding_case(number: usize, finding: &Finding) -> TestCase {
    let kind = match finding.cause {
        Cause::Undetermined => NonSuccessKind::Error,
        _ => NonSuccessKind::Failure,
    };
    let name = xml_text(&format!("{number}. {}", wording::title(finding)));
    TestCase::new(name, non_success(kind, Some(finding), Vec::new()))
}

/// The watch list and the past faults. Neither is a finding, so neither is a case that could fail.
fn analysis_output(analysis: &Analysis) -> Option<String> {
    let mut lines = Vec::new();
    for watched in &analysis.watch_list {
        lines.push(format!("Watch list: {}: {}", watched.node, watched.reason));
        lines.push(format!("Burn-in: {}", watched.burn_in));
    }
    for fault in &analysis.past_faults {
        let culprits = analysis::past_culprits(fault);
        lines.push(format!("Past fault: {culprits}: {}", fault.summary));
        lines.push(format!("Impact: {}", impact::in_full(&fault.impact)));
    }
    let lines: Vec<_> = lines.iter().map(|line| xml_text(line)).collect();
    (!lines.is_empty()).then(|| lines.join("\n"))
}

/// The table of all-reduces. What is wrong with one is a finding, so none is a case of its own.
fn collectives_output(report: &Report) -> Option<String> {
    let mut lines = Vec::new();
    for row in collectives::rows(report) {
        let cells = collectives::HEADER.iter().zip(&row.cells);
        let known = cells.filter(|(_, cell)| !cell.is_empty());
        let facts: Vec<_> = known
            .map(|(title, cell)| format!("{title}: {cell}"))
            .collect();
        lines.push(xml_text(&format!("All-reduce. {}", facts.join("; "))));
    }
    (!lines.is_empty()).then(|| lines.join("\n"))
}

/// What the fleet's state says of itself as a whole.
fn state_output(report: &Report) -> Option<String> {
    if report.kind != Verb::Fleet {
        return None;
    }
    let mut lines = vec![wording::outcome(report)];
    lines.extend(state::offline(report).map(|offline| format!("Offline: {offline}")));
    lines.extend(
        report
            .not_tested
            .iter()
            .map(|gap| format!("Not tested: {gap}")),
    );
    let lines: Vec<_> = lines.iter().map(|line| xml_text(line)).collect();
    Some(lines.join("\n"))
}

/// Adds a suite of these cases. Each case, each suite and the whole get a `time`.
fn add_suite(xml: &mut quick_junit::Report, name: &str, cases: Vec<TestCase>) {
    let mut suite = TestSuite::new(name);
    let mut suite_time = Duration::ZERO;
    for mut case in cases {
        let case_time = case.time.unwrap_or_default();
        suite_time = suite_time.saturating_add(case_time);
        case.set_classname(name).set_time(case_time);
        suite.add_test_case(case);
    }
    suite.set_time(suite_time);
    xml.set_time(xml.time.unwrap_or_default().saturating_add(suite_time));
    xml.add_test_suite(suite);
}

/// Writes the report as JUnit XML. Findings that belong to no device get a suite of their own.
pub fn junit(report: &Report) -> io::Result<Vec<u8>> {
    let blame = Blame::of(report);
    let mark = if report.simulated { " (simulated)" } else { "" };
    let mut xml = quick_junit::Report::new(format!("fleetctl {}{mark}", report.kind));
    if report.has_verdicts() {
        for devices in report
            .devices
            .chunk_by(|left, right| left.node == right.node)
        {
            let name = xml_text(&devices[0].node) + mark;
            let case = |device| device_case(device, blame.behind(device));
            add_suite(&mut xml, &name, devices.iter().map(case).collect());
        }
    }

    let mut cases = Vec::new();
    for (number, finding) in (1..).zip(blame.without_a_device()) {
        cases.push(finding_case(number, finding));
    }
    if cases.is_empty() && xml.test_suites.is_empty() {
        // Some build servers refuse a file that has no case at all.
        cases.push(TestCase::new(
            report.kind.to_string(),
            TestCaseStatus::success(),
        ));
    }
    if !cases.is_empty() {
        add_suite(&mut xml, &format!("findings{mark}"), cases);
    }
    let output = report.analysis.as_ref().and_then(analysis_output);
    let output = output.or_else(|| state_output(report));
    if let Some(output) = output.or_else(|| collectives_output(report))
        && let Some(suite) = xml.test_suites.last_mut()
    {
        suite.set_system_out(output);
    }

    let mut out = Vec::new();
    xml.serialize(&mut out).map_err(io::Error::other)?;
    Ok(out)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::fixture::{burn_in, card, failed_card, finding};

    #[test]
    fn each_verdict_has_its_element_and_text_stays_text() {
        let mut untested = card("n1", 3);
        untested["verdict"] = json!("untested");
        let mut open = finding("n1/gpu0");
        open["summary"] = json!("<a>\u{ffff}\0\"");
        let mut silenced = finding("n1/gpu1");
        let acknowledgement = json!({"by": "ann", "reason": "why", "until": "May"});
        silenced["open"] =
            json!({"id": "f1", "since": "April", "acknowledgement": acknowledgement});
        let devices = vec![
            failed_card("n1", 0),
            failed_card("n1", 1),
            card("n1", 2),
            untested,
        ];

        let xml = super::junit(&burn_in(devices, vec![open, silenced])).unwrap();
        let xml = String::from_utf8(xml).unwrap();
        for expected in [
            r#"<testsuites name="fleetctl burn-in (simulated)" tests="4" skipped="1" failures="1""#,
            r#"<testsuite name="n1 (simulated)" tests="4" skipped="1" errors="1" failures="1""#,
            r#"<testcase name="gpu2" classname="n1 (simulated)" time="0.000"/>"#,
            r#"<failure message="&lt;a&gt;  &quot;" type="memory-stuck-bit">n1/gpu0: fail. "#,
            "\nmarch: 3 wrong values\nNext: Replace the card.</failure>",
            r#"<skipped message="Bit 17 reads 1." type="memory-stuck-bit">"#,
            r#"<error message="" type="">n1/gpu3: untested. </error>"#,
        ] {
            assert!(xml.contains(expected), "{expected} is not in {xml}");
        }
        assert_eq!(xml.matches(" time=").count(), 6);
    }
}
