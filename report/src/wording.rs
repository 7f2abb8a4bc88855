//! Sentences that every format for people shares.

use fleet_diagnosis::{Cause, Exhibit, Finding, Report, Verb, Verdict};
use fleet_proto::hostlist;
use fleet_proto::text::{command_line, count, duration};

pub const SIMULATED: &str =
    "SIMULATED: these GPUs are gpu-sim's, and say nothing of real hardware.";
pub const VERDICTS: [Verdict; 4] = [
    Verdict::Fail,
    Verdict::Suspect,
    Verdict::Untested,
    Verdict::Pass,
];

/// What was judged: a title, and lines below it.
pub fn heading(report: &Report) -> (String, Vec<String>) {
    let lines: u64 = report.sources.iter().map(|source| source.lines).sum();
    let title = match (&report.run, report.kind) {
        (Some(run), _) => {
            let after = run
                .seconds
                .map(|seconds| format!(" after {}", duration((seconds * 1000.0) as u64)));
            let what = report.scope.as_ref().map_or_else(
                || format!("with {}", count(report.trials.len(), "trial")),
                |scope| format!("of {}", scope.hostlist),
            );
            format!(
                "Run {}, {} {what}: {}{}",
                run.id,
                run.kind,
                run.state,
                after.unwrap_or_default()
            )
        }
        (None, Verb::Analyze) => format!(
            "Analysis of {}, {}",
            report.sources.first().map_or("", |it| &it.name),
            count(lines, "row")
        ),
        (None, Verb::Fleet) => format!(
            "The state of the fleet, {}",
            count(report.nodes.len(), "node")
        ),
        (None, Verb::Record) => "Recorded by fleetctl".into(),
        (None, _) => format!(
            "Triage of {}, {}",
            count(report.sources.len(), "log"),
            count(lines, "line")
        ),
    };
    let suite = report.scope.iter().map(|scope| {
        let tests = if scope.tests.len() > 6 {
            count(scope.tests.len(), "test")
        } else {
            scope.tests.join(", ")
        };
        let budget = duration((scope.budget_seconds * 1000.0) as u64);
        format!(
            "Suite {} ({tests}), {budget} a device, seed {}",
            scope.suite, scope.seed
        )
    });
    let job = report
        .job
        .iter()
        .map(|job| format!("Job: {}", command_line(&job.command)));
    let skipped = report
        .sources
        .iter()
        .filter_map(|source| Some(format!("{}: {}.", source.name, source.problem.as_ref()?)));
    (title, suite.chain(job).chain(skipped.take(5)).collect())
}

pub fn exhibit(exhibit: &Exhibit) -> String {
    let Some(file) = &exhibit.file else {
        return exhibit.text.clone();
    };
    let place = match (exhibit.line, &exhibit.time) {
        (Some(line), _) => format!("{file}:{line}"),
        (None, Some(time)) => format!("{file}, {time}"),
        (None, None) => file.clone(),
    };
    let repeats = exhibit
        .count
        .filter(|&count| count > 1)
        .map(|count| format!(" ({count} times)"));
    format!("{place}{}: {}", repeats.unwrap_or_default(), exhibit.text)
}

pub fn outcome(report: &Report) -> String {
    let tally = |verdict| {
        Some(
            report
                .devices
                .iter()
                .filter(|device| device.verdict == verdict)
                .count(),
        )
        .filter(|&n| n > 0)
        .map(|n| format!("{n} {verdict}"))
    };
    let tallies: Vec<_> = VERDICTS.into_iter().filter_map(tally).collect();
    let devices = count(report.devices.len(), "device");
    match report.cause {
        Cause::None if report.kind == Verb::Analyze => {
            "The failures follow nothing in particular.".into()
        }
        Cause::None if !report.has_verdicts() => "No failure found in these logs.".into(),
        Cause::None if !report.acknowledged.is_empty() => {
            format!(
                "No finding is open but those that are silenced. Of {devices}: {}.",
                tallies.join(", ")
            )
        }
        Cause::None => format!("No fault found: {devices} passed."),
        cause if tallies.is_empty() || !report.has_verdicts() => format!("Cause: {cause}."),
        cause => format!("Cause: {cause}. Of {devices}: {}.", tallies.join(", ")),
    }
}

pub fn culprits(finding: &Finding) -> String {
    let devices = if finding.devices.len() > 4 {
        count(finding.devices.len(), "device")
    } else {
        finding.devices.join(", ")
    };
    let parts = [devices, hostlist::fold(&finding.nodes)];
    parts
        .into_iter()
        .filter(|part| !part.is_empty())
        .collect::<Vec<_>>()
        .join(", ")
}

/// "hardware, confirmed".
pub fn grounds(finding: &Finding) -> String {
    match finding.cause {
        Cause::Undetermined => finding.cause.to_string(),
        cause => format!("{cause}, {}", finding.confidence),
    }
}

pub fn title(finding: &Finding) -> String {
    let culprits = Some(culprits(finding))
        .filter(|text| !text.is_empty())
        .map(|text| text + ": ");
    format!(
        "{}{} ({})",
        culprits.unwrap_or_default(),
        finding.code,
        grounds(finding)
    )
}

/// Of a finding in the fleet's state.
pub fn standing(finding: &Finding) -> Option<String> {
    let open = finding.open.as_ref()?;
    let run = open
        .run
        .map(|run| format!(", and last seen in run {run}"))
        .unwrap_or_default();
    let silenced = open
        .acknowledgement
        .as_ref()
        .map(|it| format!(" Silenced by {} until {}: {}", it.by, it.until, it.reason));
    Some(format!(
        "Finding {}, open since {}{run}.{}",
        open.id,
        open.since,
        silenced.unwrap_or_default()
    ))
}

/// Each with its label.
pub fn commands(finding: &Finding) -> impl Iterator<Item = (&'static str, &String)> {
    let retest = finding.open.as_ref().and_then(|open| open.retest.as_ref());
    let replay = finding.replay.as_ref().filter(|&it| Some(it) != retest);
    retest
        .map(|it| ("Retest", it))
        .into_iter()
        .chain(replay.map(|it| ("Replay", it)))
}
