//! The report of `analyze`: what the failures of many past jobs follow.
//!
//! Runs on a real cluster are not independent, so the causes are taken out in turn. `outages` finds
//! the times at which everything failed. `hardware` weighs each node and card by its `witnesses`,
//! against an `expectation` of each run. The search of [`attribution`] then explains what is left
//! by jobs and labels, under a `referee`.

mod bursts;
mod busy;
mod causes;
mod clock;
mod crash_list;
mod details;
mod expectation;
mod factors;
mod hardware;
mod impact;
mod lapsed;
mod notes;
mod outages;
mod referee;
mod reliability;
mod runs;
mod standings;
mod timeline;
mod whole_table;
mod witnesses;

use fleet_proto::outcome::Card;
use fleet_proto::{CardEvent, Outcome, ids};

use self::causes::Causes;
use self::details::Details;
use self::hardware::Wording;
use self::runs::Runs;
use self::standings::Standings;
use crate::attribution::{self, Mark, OutcomeTable, Table};
use crate::history::CardHistories;
use crate::{Analysis, Cause, Code, Confidence, Finding, Report, Source, Verb};

/// Explains the failures in a table of outcomes.
///
/// `source` names the table in the report. `events` are the cards' own records, oldest first.
pub fn analyze(source: &str, mut outcomes: OutcomeTable, events: &[CardEvent]) -> Report {
    let histories = CardHistories::new(events);
    let rows_given = outcomes.rows();
    let mut details = Details::of(&outcomes);
    add_sightings(&mut outcomes, events);
    attribution::add_slots(&mut outcomes);
    let mut table = Table::new(outcomes);
    details.gather_by_node(&mut table);
    let runs = Runs::new(&table, details);

    let open_faults = histories.open_faults();
    let has_open_fault = |&mark: &Mark| open_faults.contains_key(table.label(mark));
    let suspects: Vec<Mark> = table.devices().filter(has_open_fault).collect();
    let causes = Causes::find(&runs, &suspects);

    let wording = Wording::new(&runs);
    let standings = Standings::new(&runs, &causes.faults, &wording);
    let mut findings = causes.findings(&runs, &standings, &wording);
    for (device, fault) in open_faults {
        if !blames(&findings, device) {
            findings.push(fault_on_record(device, fault));
        }
    }
    if findings.is_empty() {
        findings.extend(whole_table::for_want_of_others(&runs, &causes.left_out));
    }
    let backed = findings
        .into_iter()
        .map(|finding| histories.backing(finding));
    let mut findings: Vec<Finding> = backed.collect();
    impact::rank(&mut findings);

    let analysis = Analysis {
        tables: Vec::new(),
        watch_list: standings.watch_list(&runs, &wording, &causes, &findings),
        past_faults: standings
            .past
            .iter()
            .map(|fault| wording.past_fault(fault))
            .collect(),
        reliability: reliability::of(&runs),
        timeline: timeline::of(&runs, &causes.outages, &standings.for_timeline()),
    };
    let report = Report {
        sources: vec![Source {
            name: source.into(),
            lines: rows_given as u64,
            problem: None,
            kind: None,
            ending: None,
        }],
        rates: attribution::rates(&table),
        analysis: Some(analysis),
        not_tested: notes::not_tested(&runs),
        notes: notes::on_table(&runs, &causes.of_size, !findings.is_empty()),
        ..Report::new(Verb::Analyze, findings)
    };
    report.excluding_culprits()
}

/// Adds a run that is no evidence for each time that a card was seen in a slot. These say where
/// each card is now, and which others have been in its slot.
fn add_sightings(outcomes: &mut OutcomeTable, events: &[CardEvent]) {
    for event in events.iter().filter(|event| event.gpu.is_some()) {
        let card = Card {
            node: ids::node_of(&event.device).into(),
            device: event.device.clone(),
            uuid: event.uuid.clone(),
            ..Card::default()
        };
        outcomes.add(&Outcome {
            cards: vec![card],
            unix_ms: event.unix_ms,
            ..Outcome::default()
        });
    }
}

fn blames(findings: &[Finding], device: &str) -> bool {
    findings
        .iter()
        .filter(|finding| finding.cause == Cause::Hardware)
        .any(|finding| finding.devices.iter().any(|blamed| blamed == device))
}

fn fault_on_record(device: &str, fault: &CardEvent) -> Finding {
    let summary = format!(
        "It has a fault on record ({}), and has not passed a burn-in since.",
        fault.code
    );
    let next_step =
        format!("`fleetctl history {device}` gives its history. Fix it, and run a burn-in.");
    Code::FaultOnRecord
        .finding(Confidence::Likely, summary, next_step)
        .on_device(device)
}
