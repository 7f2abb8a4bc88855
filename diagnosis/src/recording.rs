//! The report and the outcome of one job that `record` watched as it ran.

use fleet_proto::observation::Fact;
use fleet_proto::outcome::{Card, Result as RunResult};
use fleet_proto::{Gpu, Inventory, Job, JobEnd, NodeHistory, Observation, Outcome, text};

use crate::attribution::factor;
use crate::triage::logs_of;
use crate::{
    Attempt, Cause, Code, Confidence, Device, Failure, Meanings, NodeEvidence, Report, Target,
    Verb, Verdict, device, triage,
};

/// A job gets this signal when whoever reads its output goes away.
const SIGPIPE: i32 = 13;

/// All that was seen of one job.
pub struct Recorded {
    /// The command, and where it ran.
    pub job: Job,
    /// The name that its outcome is stored under.
    pub name: String,
    /// How it ended, with the clues in its output.
    pub end: JobEnd,
    /// Whether someone asked it to stop, so that its end says nothing.
    pub stopped: bool,
    /// When it started.
    pub started_unix_ms: u64,
    /// What the node's kernel and cards said meanwhile.
    pub history: NodeHistory,
    /// The indexes of the cards that it used. It is empty where that is not known.
    pub cards: Vec<u32>,
}

/// The report to show, and the outcome to store.
pub fn judge_recording(mut recorded: Recorded) -> (Report, Outcome) {
    let node = NodeEvidence {
        inventory: recorded.history.inventory.clone().unwrap_or_default(),
        ..NodeEvidence::default()
    };
    let inventory = &node.inventory;
    let cards_are_known = !recorded.cards.is_empty();
    let (used, unused): (Vec<_>, Vec<_>) = inventory
        .gpus
        .iter()
        .partition(|gpu| !cards_are_known || recorded.cards.contains(&gpu.index));
    recorded.history.observations.retain(|observation| {
        !unused
            .iter()
            .any(|gpu| is_about(observation, gpu, inventory))
    });

    let mut report = recorded.triaged();
    let mut outcome = recorded.outcome(&report);
    for &gpu in &used {
        let id = inventory.gpu_id(gpu.index);
        let watched = recorded.watched(&id);
        outcome
            .cards
            .push(outcome_card(inventory, gpu, &watched, used.len()));
        let target = Target {
            id: id.into(),
            node: &node,
            gpu: Some(gpu.clone()),
            obstacle: None,
        };
        report.devices.push(Device {
            telemetry: Some(device::telemetry(&watched)),
            ..device::describe(&target, Verdict::Untested, None)
        });
    }
    if !cards_are_known {
        outcome.cards = vec![inventory.outcome_card(None)];
        if !used.is_empty() {
            let note =
                "It is not known which cards it used, so its outcome counts for the node alone.";
            report.notes.push(note.into());
        }
    }

    report.kind = Verb::Record;
    report.cause = report
        .findings
        .first()
        .map_or(Cause::None, |finding| finding.cause);
    report.job = Some(crate::Job {
        name: recorded.name,
        command: recorded.job.command,
        directory: recorded.job.directory,
    });
    report.not_tested = vec!["the hardware itself: record only watches".into()];
    (report.excluding_culprits(), outcome)
}

impl Recorded {
    fn passed(&self) -> bool {
        self.end.exit_status == Some(0)
    }

    fn was_stopped(&self) -> bool {
        self.stopped || self.end.signal == Some(SIGPIPE)
    }

    /// It follows "the job".
    fn how_it_ended(&self) -> String {
        match self.end.signal {
            Some(signal) => format!("was killed by signal {signal}"),
            None => format!("ended with status {}", self.end.exit_status.unwrap_or(0)),
        }
    }

    /// Triage's report, corrected by what triage cannot know: whether the job failed.
    fn triaged(&self) -> Report {
        let meanings = Meanings::built_in();
        let histories = std::slice::from_ref(&self.history);
        let mut report = triage(
            meanings,
            logs_of(&self.end),
            histories,
            self.started_unix_ms,
        );
        // A log that could not be read is listed among the sources. It does not make a failure.
        report
            .findings
            .retain(|finding| !finding.is(Code::LogUnreadable));
        let how = self.how_it_ended();
        if self.passed() || self.was_stopped() {
            report
                .findings
                .retain(|finding| finding.cause == Cause::Hardware);
        } else if report.findings.is_empty()
            && let Some(unknown) = meanings.of_code(Code::UnknownFailure)
        {
            let finding = unknown.finding(Confidence::Possible);
            report
                .findings
                .push(finding.citing([format!("the job {how}")]));
        }
        let duration = text::duration(self.end.ms);
        report
            .notes
            .insert(0, format!("The job {how} after {duration}."));
        report
    }

    /// Its outcome, still without its cards.
    fn outcome(&self, report: &Report) -> Outcome {
        let failure = Failure::shown_by(report.findings.first().cloned(), self.end.shell_status());
        let result = if self.passed() {
            RunResult::Pass
        } else if self.was_stopped() {
            RunResult::NoEvidence
        } else {
            failure.result
        };
        Outcome {
            job: self.name.clone(),
            result: result.into(),
            error: failure.error().into(),
            unix_ms: self.started_unix_ms + self.end.ms,
            start_unix_ms: self.started_unix_ms,
            ..Outcome::default()
        }
    }

    /// What was seen of one card, summed up as for a task.
    fn watched(&self, device: &str) -> Attempt {
        let mut attempt = Attempt::default();
        for observation in &self.history.observations {
            if let Some(fact) = &observation.fact
                && observation.device == device
            {
                attempt.observe(fact, observation.unix_ms);
            }
        }
        attempt
    }
}

/// The kernel's lines name a card by its address, and all other observations by its id.
fn is_about(observation: &Observation, gpu: &Gpu, inventory: &Inventory) -> bool {
    let has_its_address =
        matches!(&observation.fact, Some(Fact::Clue(clue)) if clue.pci_address == gpu.pci_address);
    has_its_address || observation.device == inventory.gpu_id(gpu.index)
}

fn outcome_card(inventory: &Inventory, gpu: &Gpu, watched: &Attempt, cards_used: usize) -> Card {
    let mut card = inventory.outcome_card(Some(gpu));
    if let Some(temperature) = watched.telemetry.temperature_c {
        card.factors
            .insert(factor::TEMP_C.into(), temperature.max.to_string());
    }
    card.factors
        .insert(factor::GPUS.into(), cards_used.to_string());
    card
}
