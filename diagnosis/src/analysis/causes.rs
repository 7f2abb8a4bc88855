//! Takes the causes of failure out of a table in turn: outages, hardware, then jobs and labels.

use fleet_proto::outcome::Result as RunResult;
use foldhash::HashSet;

use super::expectation::{Event, Levels};
use super::factors::{self, Explained};
use super::hardware::{Crashes, Failures, Fault, Scan, SharedOnset, Wording, take_shared_onsets};
use super::referee::Referee;
use super::runs::Runs;
use super::standings::Standings;
use super::{lapsed, outages, whole_table};
use crate::attribution::{self, Explanation, Kind, Looks, Mark, Table};
use crate::{Finding, WatchedNode};

/// All that a table's failures are put down to.
pub(super) struct Causes {
    /// The failed runs of each outage.
    pub(super) outages: Vec<Vec<u32>>,
    shared_onsets: Vec<SharedOnset>,
    /// The faults of hardware, proven or not.
    pub(super) faults: Vec<Fault>,
    /// For each run, whether one of those explains it.
    pub(super) left_out: Vec<bool>,
    /// What the other failures follow, ...
    pub(super) explained: Vec<Explained>,
    /// ... where that is not just the number of cards.
    pub(super) of_size: Vec<Explained>,
    /// The hardware that they follow, and that has since been quiet.
    pub(super) lapsed: Vec<WatchedNode>,
}

impl Causes {
    /// `suspects` are the cards that have a fault on record.
    pub(super) fn find(runs: &Runs<'_>, suspects: &[Mark]) -> Self {
        let mut in_outage = vec![false; runs.len()];
        let mut outages = Vec::new();
        for mut ended in outages::find(runs) {
            leave_out(&mut in_outage, &ended);
            ended.retain(|&run| runs.get(run).failed());
            outages.push(ended);
        }

        let expectations = Levels::fit(runs, Event::Failure, &in_outage);
        let failures = Failures::new(runs, &expectations);
        let mut scan = Scan::new(runs, &failures, suspects);
        let has_passes = runs.has_passes();
        let mut faults = if has_passes {
            scan.faults()
        } else {
            Vec::new()
        };
        // A card with a fault on record is a finding already. Its runs are left to the search below,
        // which can say which job fails on it.
        faults.retain(|fault| fault.doubt.is_none() || !suspects.contains(&fault.place()));
        let mut shared_onsets = take_shared_onsets(runs, &mut faults);
        let mut left_out = in_outage.clone();
        for run in shared_onsets.iter().flat_map(SharedOnset::runs) {
            left_out[run as usize] = true;
        }
        for fault in faults.iter().filter(|fault| fault.explains_its_runs()) {
            leave_out(&mut left_out, &fault.runs);
        }

        let crashes = Crashes::new(runs, &in_outage);
        if crashes.count() > 0 {
            faults.extend(Scan::new(runs, &crashes, &[]).faults());
        }
        if has_passes && runs.iter().any(|run| Event::Timeout.befell(run)) {
            let expectations = Levels::fit(runs, Event::Timeout, &in_outage);
            let timeouts = Failures::new(runs, &expectations);
            let mut found = Scan::new(runs, &timeouts, suspects).faults();
            shared_onsets.extend(take_shared_onsets(runs, &mut found));
            faults.extend(found);
        }

        let referee = Referee::new(
            runs,
            &left_out,
            &expectations.of_nodes,
            &scan,
            failures.scatter(),
        );
        let explanations = attribution::explain(runs.table, Looks::Once, suspects, &referee);
        let (of_size, of_others): (Vec<_>, Vec<_>) = factors::recount(runs, explanations)
            .into_iter()
            .partition(|one| is_only_size(&one.explanation, runs.table));
        let mut explained = Vec::new();
        let mut lapsed = Vec::new();
        for one in of_others {
            if let Some(line) = lapsed::watched_instead(runs, &one, suspects) {
                leave_out(&mut left_out, &one.failed);
                lapsed.push(line);
            } else {
                explained.push(one);
            }
        }
        Self {
            outages,
            shared_onsets,
            faults,
            left_out,
            explained,
            of_size,
            lapsed,
        }
    }

    /// A finding for each cause that is still there, and for each outage.
    pub(super) fn findings(
        &self,
        runs: &Runs<'_>,
        standings: &Standings<'_>,
        wording: &Wording<'_>,
    ) -> Vec<Finding> {
        let proven = standings.present.iter();
        let mut findings: Vec<Finding> = proven.map(|fault| wording.finding(fault)).collect();
        findings.extend(whole_table::outages(runs, &self.outages));
        findings.extend(self.shared_onsets.iter().map(|onset| onset.finding(runs)));
        findings.extend(factors::findings(runs, &self.explained));

        let explained_runs = self.explained.iter().flat_map(|one| &one.failed);
        let explained_runs: HashSet<u32> = explained_runs.copied().collect();
        for fault in &standings.unproven {
            let is_explained = |run: &&u32| explained_runs.contains(run);
            let is_mostly_explained =
                2 * fault.hits.iter().filter(is_explained).count() > fault.hits.len();
            if !fault.is_over && (fault.explains_its_runs() || !is_mostly_explained) {
                findings.extend(wording.open_question(fault));
            }
        }
        findings
    }
}

fn leave_out(left_out: &mut [bool], listed: &[u32]) {
    for &run in listed {
        left_out[run as usize] = true;
    }
}

/// Every card adds its own small risk, so larger runs fail more in a sound fleet too.
fn is_only_size(explanation: &Explanation, table: &Table) -> bool {
    explanation.rule.first().kind(table) == Kind::Gpus
        && explanation.failure == RunResult::Fail
        && !table.has_one_job()
}
