//! The report and the outcome of one job that was watched as it ran.

use fleet_proto::observation::Fact;
use fleet_proto::outcome::Result as RunResult;
use fleet_proto::{Gpu, Job, JobEnd, NodeHistory, Outcome, text};

use crate::triage::Failure;
use crate::{
    Attempt, Cause, Confidence, Meanings, NodeEvidence, Report, Target, Verb, Verdict, device,
    triage,
};

const SIGPIPE: i32 = 13;

pub struct Recorded {
    pub job: Job,
    pub name: String,
    pub end: JobEnd,
    /// Someone asked it to stop, so its end says nothing.
    pub stopped: bool,
    pub started_unix_ms: u64,
    pub history: NodeHistory,
    /// The indexes of the cards that it used, or nothing where that is not known.
    pub cards: Vec<u32>,
}

pub fn judge_recording(mut recorded: Recorded) -> (Report, Outcome) {
    let node = NodeEvidence {
        inventory: recorded.history.inventory.clone().unwrap_or_default(),
        ..NodeEvidence::default()
    };
    let inventory = &node.inventory;
    let (used, unused): (Vec<_>, Vec<_>) = inventory
        .gpus
        .iter()
        .partition(|gpu| recorded.cards.is_empty() || recorded.cards.contains(&gpu.index));
    recorded.history.observations.retain(|it| {
        let about = |gpu: &&Gpu| {
            it.device == inventory.gpu_id(gpu.index)
                || matches!(&it.fact, Some(Fact::Clue(clue)) if clue.pci_address == gpu.pci_address)
        };
        !unused.iter().any(about)
    });
    let Recorded {
        job,
        name,
        end,
        stopped,
        started_unix_ms,
        history,
        cards,
    } = recorded;
    let watched = |gpu: &Gpu| {
        let mut attempt = Attempt::default();
        let own = history
            .observations
            .iter()
            .filter(|it| it.device == inventory.gpu_id(gpu.index));
        own.for_each(|it| {
            it.fact
                .iter()
                .for_each(|fact| attempt.observe(fact, it.unix_ms))
        });
        attempt
    };

    let passed = end.exit_status == Some(0);
    let stopped = stopped || end.signal == Some(SIGPIPE);
    let mut report = triage(
        Meanings::built_in(),
        end.logs.clone(),
        std::slice::from_ref(&history),
        started_unix_ms,
    );
    // A log that could not be read is told below. It does not make a job that passed a failure.
    report.findings.retain(|it| {
        it.code != "log-unreadable" && (!(passed || stopped) || it.cause == Cause::Hardware)
    });
    let how = end.signal.map_or(
        format!("ended with status {}", end.exit_status.unwrap_or(0)),
        |signal| format!("was killed by signal {signal}"),
    );
    if report.findings.is_empty() && !passed && !stopped {
        let unknown = Meanings::built_in().get("unknown-failure");
        report.findings.extend(unknown.map(|it| {
            it.finding(Confidence::Possible)
                .citing([format!("the job {how}")])
        }));
    }
    report
        .findings
        .iter_mut()
        .for_each(|it| it.next_step = it.next_step.replace("--nodes NODE", "--nodes all"));
    report.notes.insert(
        0,
        format!("The job {how} after {}.", text::duration(end.ms)),
    );

    let failure = Failure::shown_by(report.findings.first().cloned(), Some(end.shell_status()));
    let result = if passed {
        RunResult::Pass
    } else if stopped {
        RunResult::NoEvidence
    } else {
        failure.result
    };
    let mut outcome = Outcome {
        job: name.clone(),
        result: result.into(),
        error: failure.error().into(),
        unix_ms: started_unix_ms + end.ms,
        ..Outcome::default()
    };
    for &gpu in &used {
        let attempt = watched(gpu);
        let id = inventory.gpu_id(gpu.index);
        let mut card = inventory.outcome_card(Some(gpu));
        card.factors.extend(
            attempt
                .telemetry
                .temperature_c
                .map(|it| ("temp_c".into(), it.max.to_string())),
        );
        card.factors.insert("gpus".into(), used.len().to_string());
        outcome.cards.push(card);
        let target = Target {
            id,
            node: &node,
            gpu: Some(gpu.clone()),
            obstacle: None,
        };
        report.devices.push(crate::Device {
            telemetry: Some(device::telemetry(&attempt)),
            ..device::describe(&target, Verdict::Untested, None)
        });
    }
    if cards.is_empty() {
        outcome.cards = vec![inventory.outcome_card(None)];
        report.notes.extend((!used.is_empty()).then(|| {
            "It is not known which cards it used, so its outcome counts for the node alone.".into()
        }));
    }
    let report = Report {
        kind: Verb::Record,
        cause: report
            .findings
            .first()
            .map_or(Cause::None, |finding| finding.cause),
        job: Some(crate::Job {
            name,
            command: job.command,
            directory: job.directory,
        }),
        not_tested: vec!["the hardware itself: record only watches".into()],
        ..report
    };
    (report.excluding_culprits(), outcome)
}
