//! Places a distributed job's ranks, and finds who held the others up.
//!
//! `placement` says where each rank ran. Where no line gives a cause, `mismatch`, `waits` and
//! `reports` compare the ranks, and the first of their verdicts becomes the finding.

mod mismatch;
mod placement;
mod reports;
mod standings;
mod verdict;
mod waits;

use std::collections::BTreeSet;

use fleet_proto::log::Kind;
use fleet_proto::{Log, Ranks, text};

use self::placement::Placement;
pub(super) use self::placement::is_address;
use self::standings::Standings;
use self::verdict::Verdict;
pub(super) use self::verdict::list_ranks;
use self::waits::Waits;
use super::item::Item;
use super::leads::Leads;
use super::meanings::{Meanings, Weight};
use super::notes::Notes;
use crate::{Code, Finding, Property};

/// What all logs and dumps together say of a job's ranks.
pub(super) struct Job {
    placement: Placement,
}

impl Job {
    /// Gathers the facts, and fills in the rank, node and card of each clue where they are known.
    pub(super) fn locate(logs: &mut [Log]) -> Self {
        forget_ranks_of_subgroups(logs);
        let placement = Placement::of(logs);
        for (index, log) in logs.iter_mut().enumerate() {
            let rank_of_log = Ranks::named_in(&log.name);
            let lone_failure = lone_failed_rank(log);
            for clue in &mut log.clues {
                // Before version 2.2, PyTorch put no rank before a traceback.
                let its_failure = lone_failure.filter(|&(_, line)| {
                    clue.raised && clue.line < line && clue.code != Code::PeerWentAway
                });
                let rank = rank_of_log.or(its_failure.map(|(rank, _)| rank));
                placement.locate(clue, index, rank);
            }
        }
        Self { placement }
    }

    /// Compares the ranks, and adds to or replaces the findings that single lines gave.
    pub(super) fn name_culprits(
        &self,
        meanings: &Meanings,
        logs: &[Log],
        leads: &Leads<'_, '_>,
        findings: &mut Vec<Finding>,
        notes: &mut Notes,
    ) {
        let standings = Standings::of(logs);
        if standings.are_of_several_jobs {
            notes.add(
                "These logs are of several jobs, so their ranks are not compared. Give triage one \
                 job at a time."
                    .into(),
            );
            return;
        }
        let waiting = waiting_ranks(&standings, leads);
        let failure = leads.first_failure;
        if let Some(own_error) = failure.filter(|failure| is_own_error(failure)) {
            return self.add_to_own_error(own_error, meanings, logs, &standings, findings);
        }
        // A job that has not failed may be at any point, so only dumps that stand alone count.
        let has_only_dumps = logs.iter().all(|log| log.kind() == Kind::Dump);
        let verdict = if failure.is_some() || has_only_dumps || !waiting.is_empty() {
            self.compare(logs, &standings, &waiting)
        } else {
            reports::by_ras(logs, &self.placement, false)
        };
        match verdict.and_then(|verdict| verdict.into_finding(meanings, &self.placement)) {
            Some(finding) => take_in(finding, meanings, findings),
            None => self.say_why_nobody_is_named(logs, &standings, &waiting, findings, notes),
        }
    }

    /// Names the ranks behind an error whose own line does not.
    fn add_to_own_error(
        &self,
        error: &Item<'_>,
        meanings: &Meanings,
        logs: &[Log],
        standings: &Standings<'_>,
        findings: &mut Vec<Finding>,
    ) {
        let into_finding = |verdict: Verdict| verdict.into_finding(meanings, &self.placement);
        if error.is(Code::CollectiveMismatch) {
            if let Some(finding) = mismatch::find(standings, &self.placement).and_then(into_finding)
            {
                take_in(finding, meanings, findings);
            }
        } else if error.is(Code::HostOutOfMemory)
            && error.clue.rank.is_none()
            && let Some(killed) =
                reports::killed_ranks(logs, &self.placement).and_then(into_finding)
        {
            take_in(killed, meanings, findings);
        }
    }

    /// What a rank is shown to have done outranks what its peers say, and that outranks silence.
    fn compare(
        &self,
        logs: &[Log],
        standings: &Standings<'_>,
        waiting: &BTreeSet<u32>,
    ) -> Option<Verdict> {
        let placement = &self.placement;
        let mut clues = logs.iter().flat_map(|log| &log.clues);
        let has_timeouts = clues.any(|clue| clue.code == Code::CollectiveTimeout);
        let waits = Waits::of(standings, placement);
        mismatch::find(standings, placement)
            .or_else(|| reports::killed_ranks(logs, placement))
            .or_else(|| waits.late_ranks())
            .or_else(|| reports::by_ras(logs, placement, has_timeouts))
            .or_else(|| reports::by_connections(logs, placement, waiting, has_timeouts))
            .or_else(|| reports::exited_rank(logs, placement, waiting))
            .or_else(|| waits.silent_ranks(waiting, &reports::live_nodes(logs, placement)))
            .or_else(|| waits.nobody_late())
            .or_else(|| waits.deadlock())
    }

    fn say_why_nobody_is_named(
        &self,
        logs: &[Log],
        standings: &Standings<'_>,
        waiting: &BTreeSet<u32>,
        findings: &mut Vec<Finding>,
        notes: &mut Notes,
    ) {
        let mut facts = logs.iter().flat_map(|log| &log.ranks);
        if facts.any(|facts| facts.ras_answers == 1 && !facts.ras_outliers.is_empty()) {
            notes.add(
                "RAS shows ranks with different counts, as it does in a sound job too. Ask it \
                 again, and give triage both answers."
                    .into(),
            );
        }
        let dumps = text::count(standings.dumped.len(), "rank");
        if waiting.is_empty() {
            if !standings.dumped.is_empty() {
                notes.add(format!(
                    "In the dumps of {dumps}, no rank waits for another."
                ));
            }
            return;
        }
        // Dumps that show a wait are no clean logs, even if they single out nobody.
        if findings.is_empty()
            && let Some(meaning) = Meanings::built_in().of_code(Code::CollectiveTimeout)
        {
            let line = format!("the dumps show {} waiting", list_ranks(waiting));
            findings.push(meaning.finding(crate::Confidence::Possible).citing([line]));
        }
        let world_size = self.placement.world_size;
        if self.placement.is_size_stated && waiting.len() < world_size as usize {
            notes.add(format!(
                "Only {} of the {world_size} ranks say that they waited, which singles out nobody.",
                waiting.len()
            ));
        }
    }
}

/// Compares the ranks of a job that still runs, by what they answered. No rank has ended, and one
/// that gave no answer may only have no server, so silence counts for nothing.
pub(super) fn compare_running(answers: &[Log]) -> Option<Finding> {
    let placement = Placement::of(answers);
    let standings = Standings::of(answers);
    let waits = Waits::of(&standings, &placement);
    mismatch::find(&standings, &placement)
        .or_else(|| waits.late_ranks())
        .or_else(|| reports::by_ras(answers, &placement, false))
        .or_else(|| waits.nobody_late())
        .or_else(|| waits.deadlock())?
        .into_finding(Meanings::built_in(), &placement)
}

/// The rank and the line of a log's only failed rank, by its launcher's summary.
fn lone_failed_rank(log: &Log) -> Option<(u32, u64)> {
    let exits = log.ranks.iter().flat_map(|facts| &facts.exits);
    let mut own_exits = exits.filter(|exit| exit.status != -reports::SIGTERM);
    let exit = own_exits.next()?;
    let has_prefixes = log
        .clues
        .iter()
        .any(|clue| clue.raised && clue.rank.is_some() && clue.line < exit.line);
    let is_lone = own_exits.next().is_none() && exit.status > 0 && !has_prefixes;
    is_lone.then_some((exit.rank, exit.line))
}

/// Forgets the ranks of time-outs that may count within a smaller group. Before version 2.2,
/// PyTorch gave no others.
fn forget_ranks_of_subgroups(logs: &mut [Log]) {
    let facts = || logs.iter().flat_map(|log| &log.ranks);
    let places = facts().flat_map(|facts| &facts.places);
    let world_size = places
        .map(|place| place.communicator_size)
        .max()
        .unwrap_or(0);
    let positions = facts().flat_map(|facts| &facts.positions);
    let in_group = positions.filter(|position| position.is_rank_in_group);
    let Some(highest) = in_group.map(|position| position.rank).max() else {
        return;
    };
    if 2 * highest >= world_size && !facts().any(|facts| facts.has_ranks_of_subgroups) {
        return;
    }
    for log in logs {
        if let Some(facts) = &mut log.ranks {
            facts
                .positions
                .retain(|position| !position.is_rank_in_group);
        }
        for clue in &mut log.clues {
            clue.rank.take_if(|_| clue.code == Code::CollectiveTimeout);
        }
    }
}

/// The ranks that wait, by their dumps or by any line.
fn waiting_ranks(standings: &Standings<'_>, leads: &Leads<'_, '_>) -> BTreeSet<u32> {
    let waiters = leads
        .of_job
        .iter()
        .filter(|item| item.has(Property::OnlyWaited));
    // A rank that is asked for a dump speaks of a time-out too, and its counts show it idle.
    let is_idle = |rank: &u32| standings.heard.contains(rank) && !standings.dumped.contains(rank);
    let by_lines = waiters
        .filter_map(|item| item.clue.rank)
        .filter(|rank| !is_idle(rank));
    by_lines.chain(standings.waiting.iter().copied()).collect()
}

/// Whether a failure says more than that a rank waited, or was ended.
fn is_own_error(failure: &Item<'_>) -> bool {
    let is_consequence = failure.has(Property::OnlyWaited)
        || failure.is(Code::ProcessKilled)
        || failure.is(Code::TimeLimit)
        || failure.is(Code::NetworkSetup)
        || failure.is(Code::NodeFailed)
        || failure.is_warning();
    let is_bare_line = failure.role() >= Weight::Vague && !failure.clue.raised;
    !is_consequence && !is_bare_line
}

/// Puts a comparison's finding in the place of one that only says that ranks waited. A cause from
/// a node's own log stays first, and explains the comparison if it is about the same node.
fn take_in(mut finding: Finding, meanings: &Meanings, findings: &mut Vec<Finding>) {
    let Some(first) = findings.first_mut() else {
        findings.push(finding);
        return;
    };
    // The kernel's line on a kill for memory often names no node, and never a rank.
    if first.is(Code::HostOutOfMemory) && finding.is(Code::RankEndedFirst) && first.nodes.is_empty()
    {
        first.ranks = finding.ranks;
        first.nodes = finding.nodes;
        return;
    }
    let role = meanings.get(&first.code).map(|meaning| meaning.role);
    let is_vague = role >= Some(Weight::Vague)
        || first.has(Property::OnlyWaited)
        || (first.is(Code::NodeFailed) && first.nodes.is_empty() && !finding.nodes.is_empty());
    let places: BTreeSet<_> = first.places().collect();
    let is_of_node = !places.is_empty() && first.ranks.is_empty();
    if first.code == finding.code || first.is(Code::TimeLimit) || (is_vague && !is_of_node) {
        let is_new =
            |exhibit: &crate::Exhibit| finding.evidence.iter().all(|own| own.text != exhibit.text);
        let consequences: Vec<_> = first.evidence.drain(..).filter(is_new).collect();
        finding.evidence.extend(consequences);
        *first = finding;
    } else if !finding.nodes.is_empty() && finding.places().all(|node| places.contains(node)) {
        if first.ranks.is_empty() {
            first.ranks = finding.ranks;
        }
    } else if !finding.ranks.is_empty() || !finding.nodes.is_empty() {
        // A fault in some process's kernel, on another node, is no better a lead.
        let stays_first = !is_vague && !first.has(Property::ExcludesNoNode);
        findings.insert(usize::from(stays_first), finding);
    }
}
