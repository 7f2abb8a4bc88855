//! What the failures of many past jobs follow.

use fleet_proto::outcome::Result as RunResult;
use fleet_proto::{CardEvent, Outcome, outcome, text};

use crate::attribution::{self, Count, Explanation, Kind, Looks, OutcomeTable, Table, counted};
use crate::history::CardHistories;
use crate::{Cause, Confidence, Finding, Rate, Report, Source, Verb, codes};

const HARDLY_BACKGROUND: f64 = 0.2;
const NODES_THAT_CLEAR_EACH_OTHER: usize = 3;

/// So many runs fail that it is no background, and no factor sets them apart.
fn everywhere(table: &Table, all: Count) -> Finding {
    let runs_with = |failure| {
        table
            .runs()
            .filter(move |&run| table.results[run as usize] == failure)
    };
    let failure = attribution::FAILURES
        .into_iter()
        .max_by_key(|&failure| runs_with(failure).count())
        .unwrap_or(RunResult::Fail);
    let nodes: std::collections::BTreeSet<_> = runs_with(failure)
        .flat_map(|run| table.labels_of(run, Kind::Node))
        .collect();
    let (code, next_step) = match failure {
        RunResult::OutOfMemory => (
            codes::JOB_OUT_OF_MEMORY,
            "Give the jobs more memory, or make them use less.",
        ),
        RunResult::Setup => (codes::JOB_CANNOT_RUN, "Mend what the errors name."),
        _ if table.has_one_job() && nodes.len() >= NODES_THAT_CLEAR_EACH_OTHER => (
            codes::FAILURES_FOLLOW_JOB,
            "Return no card. Look for the bug with `fleetctl reproduce --sanitize`.",
        ),
        _ => (
            codes::TOO_FEW_RUNS,
            "Add runs from other nodes and other times, or try `fleetctl reproduce`.",
        ),
    };
    let finding = code.finding(
        Confidence::Possible,
        format!(
            "Of all runs, {}, and no factor sets those apart.",
            counted(all)
        ),
        next_step,
    );
    let of_job = (table.has_one_job() && finding.cause != Cause::Undetermined)
        .then(|| ("job".into(), table.label(0).into()));
    let (follows, jobs) = of_job.into_iter().unzip();
    Finding {
        follows,
        jobs,
        ..finding
    }
}

/// `events` are the cards' own records, oldest first. `source` names the outcomes.
pub fn analyze(source: &str, mut sheet: OutcomeTable, events: &[CardEvent]) -> Report {
    let lives = CardHistories::new(events);
    let lines = sheet.rows() as u64;
    // These say where each card is now, and which others have been in its slot.
    for event in events.iter().filter(|event| event.gpu.is_some()) {
        let node = fleet_proto::ids::node_of(&event.device).into();
        let card = outcome::Card {
            node,
            device: event.device.clone(),
            uuid: event.uuid.clone(),
            ..Default::default()
        };
        sheet.add(&Outcome {
            cards: vec![card],
            ..Outcome::default()
        });
    }
    sheet.add_slots();
    let given = sheet.runs() - events.iter().filter(|event| event.gpu.is_some()).count();
    let table = Table::new(sheet);
    let faulty = lives.open_faults();
    let suspects: Vec<_> = table.axes[OutcomeTable::DEVICE]
        .marks
        .clone()
        .filter(|&mark| faulty.contains_key(table.label(mark)))
        .collect();

    // Every card adds its own small risk, so larger runs fail more in a sound fleet too.
    let is_size = |it: &Explanation| {
        it.rule.0[0].axis(&table).kind == Kind::Gpus
            && it.failure == RunResult::Fail
            && !table.has_one_job()
    };
    let (sizes, explanations): (Vec<_>, Vec<_>) =
        attribution::explain(&table, Looks::Once, &suspects)
            .into_iter()
            .partition(is_size);
    let mut findings: Vec<_> = explanations
        .iter()
        .map(|it| lives.backing(attribution::finding(&table, it)))
        .collect();
    let named = |id: &str, findings: &[Finding]| {
        findings
            .iter()
            .any(|it| it.cause == Cause::Hardware && it.devices.iter().any(|own| own == id))
    };
    let unnamed: Vec<_> = faulty
        .iter()
        .filter(|(id, _)| !named(id, &findings))
        .collect();
    findings.extend(unnamed.into_iter().map(|(id, fault)| {
        let summary = format!(
            "It has a fault on record ({}), and has not passed a burn-in since.",
            fault.code
        );
        let next_step =
            format!("`fleetctl history {id}` gives its life. Mend it, and run a burn-in.");
        lives.backing(
            codes::FAULT_ON_RECORD
                .finding(Confidence::Likely, summary, next_step)
                .on_device(id),
        )
    }));

    let counted_results = table
        .results
        .iter()
        .filter(|&&result| result != RunResult::NoEvidence);
    let all: Count = counted_results
        .map(|&result| Count::of_one(result != RunResult::Pass))
        .sum();
    if all.runs == 0 {
        let next_step = "Give a table of finished jobs, or store some with `analyze --import` or `fleetctl record`.";
        findings.push(codes::TOO_FEW_RUNS.finding(
            Confidence::Possible,
            "No run passed or failed.",
            next_step,
        ));
    }
    if findings.is_empty() && all.interval().0 > HARDLY_BACKGROUND {
        findings.push(everywhere(&table, all));
    }
    findings.sort_by_key(|finding| (finding.cause, finding.confidence));

    let mut notes = vec![format!("Of all runs, {}.", counted(all))];
    let left_out = given - all.runs as usize;
    notes.extend((left_out > 0).then(|| {
        format!(
            "Left out as cancelled or unfinished: {}.",
            text::count(left_out, "run")
        )
    }));
    notes.extend(sizes.iter().map(|it| {
        format!(
            "With {}, {}: more cards are more to go wrong.",
            it.rule.describe(&table),
            counted(it.inside)
        )
    }));
    notes.extend(table.effects.iter().map(|name| {
        format!(
            "The column {name} was left out: it seems to record failures, and not to cause them."
        )
    }));
    let rates = attribution::rates(&table);
    let unproven = |rate: &&Rate| {
        rate.factor == "device"
            && rate.failed >= 4
            && rate.low > 3.0 * all.rate()
            && !named(&rate.value, &findings)
    };
    notes.extend(rates.iter().find(unproven).filter(|_| findings.iter().all(|it| it.cause != Cause::Hardware)).map(|rate| {
        format!("{0} failed {1} of {2} runs, which proves nothing. `fleetctl reproduce --suspect {0}` would settle it.", rate.value, rate.failed, rate.runs)
    }));
    if findings.is_empty() && all.failed > 0 {
        notes.push("Nothing in the table explains those failures. A card or a job with few runs can still hide among them.".into());
    }
    let report = Report {
        sources: vec![Source {
            name: source.into(),
            lines,
            problem: None,
        }],
        rates,
        not_tested: vec!["the hardware itself: these are past runs, and no experiment".into()],
        notes,
        ..Report::new(Verb::Analyze, findings)
    };
    report.excluding_culprits()
}
