//! Finds the first cause of a failure in a job's logs and in what its nodes logged.
//!
//! Structure comes first. `runs` keeps the last run of each file, `ranks` says where each rank ran,
//! and `voice` drops what such a text, or such a level of logging, cannot mean.
//!
//! Each clue that is left has a meaning (`meanings`). `leads` picks the job's first failure and the
//! news from the nodes that bears on it, with the help of `survival`, `first_failure`, `relevance`
//! and `patterns`. `ranking` puts those in order, and `write_up` words them. Last, `ranks` finds
//! who held the others up, and `versions` adds any mismatch.
//!
//! `live` builds on all this for a job that is still running.

mod advice;
mod context;
mod endings;
mod error_tables;
mod exhibits;
mod first_failure;
mod history;
mod item;
mod leads;
mod links;
mod live;
mod meanings;
mod notes;
mod outcome;
mod patterns;
mod ranking;
mod ranks;
mod relevance;
mod runs;
mod suggested_experiment;
mod survival;
mod versions;
mod voice;
mod write_up;

use std::collections::BTreeSet;

use fleet_proto::log::Problem;
use fleet_proto::{Log, NodeHistory, hostlist};

use self::context::Context;
use self::item::Item;
use self::leads::Leads;
pub(crate) use self::links::{NODES_THAT_SHARE_A_CAUSE, TOGETHER_MS};
pub use self::live::{LiveEvidence, triage_live};
pub use self::meanings::{Meaning, MeaningError, Meanings, Weight};
use self::notes::Notes;
pub(crate) use self::outcome::logs_of;
pub use self::outcome::{Failure, classify_failure};
pub(crate) use self::suggested_experiment::SuggestedExperiment;
use self::write_up::WriteUp;
use crate::device::known;
use crate::{Cause, Code, Confidence, Finding, Property, Report, Verb};

/// The report on some logs, and on what the nodes' agents saw from `since_ms` on.
pub fn triage(
    meanings: &Meanings,
    mut logs: Vec<Log>,
    histories: &[NodeHistory],
    since_ms: u64,
) -> Report {
    for history in histories {
        logs.push(history::as_log(history, since_ms));
    }
    let mut notes = Notes::default();
    for log in &mut logs {
        runs::keep_last(meanings, log, &mut notes);
    }
    let job = ranks::Job::locate(&mut logs);
    let context = Context::new(&logs);
    let mut items = Item::all_in(&logs, meanings);
    items.retain(voice::is_heard);
    links::drop_second_accounts(&mut items);
    links::notice_links_lost_in_use(meanings, &context, &mut items);
    links::doubt_ports_that_never_worked(meanings, &mut items);
    links::doubt_ports_that_failed_together(meanings, &mut items);
    patterns::doubt_uniform_stress_failures(meanings, &context, &mut items);

    let leads = Leads::gather(meanings, &context, &items, &mut notes);
    let write_up = WriteUp {
        context: &context,
        histories,
    };
    let mut findings = ranking::findings(&leads, &write_up);
    job.name_culprits(meanings, &logs, &leads, &mut findings, &mut notes);
    versions::add_mismatches(meanings, &context, &mut findings, &mut notes);
    findings.extend(unreadable(meanings, &logs));

    let sources = endings::sources(&logs, &leads, &mut notes);
    let mut inventories = histories.iter().flat_map(|history| &history.inventory);
    Report {
        simulated: inventories.any(|inventory| inventory.simulated()),
        sources,
        exclude: nodes_to_exclude(&findings),
        not_tested: vec![
            "the hardware itself: triage reads logs, and puts no load on anything".into(),
        ],
        notes: notes.into_lines(),
        ..Report::new(Verb::Triage, findings)
    }
}

/// The hostlist of the nodes that are, or may be, at fault.
fn nodes_to_exclude(findings: &[Finding]) -> Option<String> {
    let nodes = findings
        .iter()
        .filter(|finding| matches!(finding.cause, Cause::Hardware | Cause::Undetermined))
        .filter(|finding| !finding.has(Property::ExcludesNoNode) || singles_out_node(finding))
        .flat_map(Finding::places)
        // A scheduler knows its nodes by their names.
        .filter(|node| !ranks::is_address(node));
    known(&hostlist::fold(nodes))
}

/// Whether, of a job's many ranks, only those of one node failed.
fn singles_out_node(finding: &Finding) -> bool {
    let nodes: BTreeSet<_> = finding.places().collect();
    !finding.ranks.is_empty() && nodes.len() == 1
}

/// The finding for logs that could not be read.
///
/// An empty or binary file among real logs is only listed. With nothing else to read, it is the
/// answer.
fn unreadable(meanings: &Meanings, logs: &[Log]) -> Option<Finding> {
    let nothing_was_read = logs.iter().all(|log| log.problem() != Problem::None);
    let mut problems: Vec<_> = logs
        .iter()
        .filter(|log| nothing_was_read || log.problem() == Problem::Unreadable)
        .map(|log| format!("{}: {}", log.name, log.detail))
        .collect();
    if logs.is_empty() {
        problems.push("no file was found".into());
    }
    if problems.is_empty() {
        return None;
    }
    let meaning = meanings.of_code(Code::LogUnreadable)?;
    Some(meaning.finding(Confidence::Confirmed).citing(problems))
}
