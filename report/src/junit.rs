//! JUnit XML: a suite for each node, and a case for each device. What was not tested is an error, so no build passes on it.

use std::io;

use fleet_diagnosis::{Cause, Device, Finding, Report, Verdict};
use fleet_proto::text::printable;
use quick_xml::Writer;
use quick_xml::events::{BytesDecl, BytesText, Event};

use crate::blame::{Blame, brief};
use crate::wording;

struct Case<'a> {
    name: String,
    seconds: f64,
    /// `failure`, `error` or `skipped`.
    flaw: Option<&'static str>,
    finding: Option<&'a Finding>,
    details: Vec<String>,
}

/// XML 1.0 has no way to write these.
fn allowed(text: &str) -> String {
    printable(&brief(text)).replace(['\u{fffe}', '\u{ffff}'], " ")
}

fn unless_silenced(flaw: &'static str, finding: Option<&Finding>) -> Option<&'static str> {
    let silenced = finding.and_then(|it| it.open.as_ref()?.acknowledgement.as_ref());
    Some(silenced.map_or(flaw, |_| "skipped"))
}

fn of_device<'a>(device: &Device, finding: Option<&'a Finding>) -> Case<'a> {
    Case {
        name: device.id.rsplit('/').next().unwrap_or("").into(),
        seconds: device.tests.iter().map(|test| test.seconds).sum(),
        flaw: match device.verdict {
            Verdict::Pass => None,
            Verdict::Untested => unless_silenced("error", finding),
            Verdict::Fail | Verdict::Suspect => unless_silenced("failure", finding),
        },
        finding,
        details: vec![format!(
            "{}: {}. {}",
            device.id,
            device.verdict,
            device.whereabouts()
        )],
    }
}

fn of_finding((number, finding): (usize, &Finding)) -> Case<'_> {
    let flaw = unless_silenced(
        if finding.cause == Cause::Undetermined {
            "error"
        } else {
            "failure"
        },
        Some(finding),
    );
    let name = format!("{number}. {}", wording::title(finding));
    Case {
        name,
        seconds: 0.0,
        flaw,
        finding: Some(finding),
        details: Vec::new(),
    }
}

fn counts<'a>(cases: impl Iterator<Item = &'a Case<'a>> + Clone) -> [(&'static str, String); 5] {
    let with = |flaw| {
        cases
            .clone()
            .filter(|case| case.flaw == Some(flaw))
            .count()
            .to_string()
    };
    let seconds = format!(
        "{:.3}",
        cases.clone().map(|case| case.seconds).sum::<f64>().abs()
    );
    [
        ("tests", cases.clone().count().to_string()),
        ("failures", with("failure")),
        ("errors", with("error")),
        ("skipped", with("skipped")),
        ("time", seconds),
    ]
}

fn write_case(out: &mut Writer<Vec<u8>>, suite: &str, case: &Case<'_>) -> io::Result<()> {
    let attributes = [
        ("classname", suite),
        ("name", &allowed(&case.name)),
        ("time", &format!("{:.3}", case.seconds.abs())),
    ];
    let element = out.create_element("testcase").with_attributes(attributes);
    let Some(flaw) = case.flaw else {
        return element.write_empty().map(drop);
    };
    let mut lines = case.details.clone();
    if let Some(finding) = case.finding {
        lines.extend(finding.evidence.iter().map(wording::exhibit));
        lines.extend(
            wording::commands(finding)
                .map(|(label, command)| format!("{label}: {}", brief(command))),
        );
        lines.extend(
            wording::standing(finding)
                .into_iter()
                .chain([format!("Next: {}", brief(&finding.next_step))]),
        );
    }
    let text = lines
        .iter()
        .map(|line| allowed(line))
        .collect::<Vec<_>>()
        .join("\n");
    let [code, summary] = case
        .finding
        .map_or([""; 2], |it| [&it.code, &it.summary])
        .map(allowed);
    let inner = |out: &mut Writer<_>| {
        let element = out
            .create_element(flaw)
            .with_attributes([("type", &*code), ("message", &*summary)]);
        element.write_text_content(BytesText::new(&text)).map(drop)
    };
    element.write_inner_content(inner).map(drop)
}

pub fn junit(report: &Report) -> io::Result<Vec<u8>> {
    let blame = Blame::of(report);
    let mut suites = Vec::<(String, Vec<Case<'_>>)>::new();
    for devices in report
        .devices
        .chunk_by(|left, right| left.node == right.node)
        .filter(|_| report.has_verdicts())
    {
        suites.push((
            allowed(&devices[0].node),
            devices
                .iter()
                .map(|it| of_device(it, blame.behind(it)))
                .collect(),
        ));
    }
    let mut others: Vec<_> = (1..).zip(blame.others()).map(of_finding).collect();
    if others.is_empty() && suites.is_empty() {
        others.push(Case {
            name: report.kind.to_string(),
            seconds: 0.0,
            flaw: None,
            finding: None,
            details: Vec::new(),
        });
    }
    suites.extend((!others.is_empty()).then(|| ("findings".into(), others)));

    let mut out = Writer::new_with_indent(Vec::new(), ' ', 2);
    out.write_event(Event::Decl(BytesDecl::new("1.0", Some("UTF-8"), None)))?;
    let mark = if report.simulated { " (simulated)" } else { "" };
    let write_suite = |out: &mut Writer<_>, (name, cases): &(String, Vec<Case<'_>>)| {
        let name = format!("{name}{mark}");
        let suite = out
            .create_element("testsuite")
            .with_attribute(("name", &*name));
        let suite = suite.with_attributes(counts(cases.iter()).iter().map(|it| (it.0, &*it.1)));
        suite
            .write_inner_content(|out| {
                cases
                    .iter()
                    .try_for_each(|case| write_case(out, &name, case))
            })
            .map(drop)
    };
    out.create_element("testsuites")
        .with_attribute(("name", &*format!("fleetctl {}{mark}", report.kind)))
        .with_attributes(
            counts(suites.iter().flat_map(|it| &it.1))
                .iter()
                .map(|it| (it.0, &*it.1)),
        )
        .write_inner_content(|out| suites.iter().try_for_each(|suite| write_suite(out, suite)))?;
    Ok([out.into_inner(), b"\n".into()].concat())
}
