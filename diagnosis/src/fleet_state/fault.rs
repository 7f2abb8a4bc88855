//! An open finding, as one of its culprits keeps it.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use fleet_proto::hostlist;
use serde::{Deserialize, Serialize};

use super::criteria::ClearCriteria;
use super::time::Time;
use crate::{Code, Finding, Property, Verdict};

/// One culprit's share of an open finding.
///
/// It is stored as JSON, so a field keeps its name and its meaning.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct Fault {
    /// It names no other culprit than this one.
    pub finding: Finding,
    pub verdict: Verdict,
    /// What it takes to clear it.
    pub needs: ClearCriteria,
    /// When a kernel last logged it. Only a run that began after that can clear it.
    pub logged: Option<Time>,
}

impl Fault {
    /// Whether it says only that the device could not be tested, as `busy` or `cancelled` do.
    pub(super) fn is_mere_absence(&self) -> bool {
        self.finding.has(Property::MereAbsence)
    }

    /// Whether it casts doubt on earlier passes. A driver that would not load, say, does not.
    pub(super) fn voids_passes(&self) -> bool {
        let is_unexplained =
            self.finding.is(Code::FailureUnexplained) || self.finding.is(Code::NodeWentSilent);
        self.verdict <= Verdict::Suspect || is_unexplained
    }

    /// When its finding was opened.
    pub(super) fn opened(&self) -> Option<Time> {
        self.finding.open.as_ref()?.since.parse().ok()
    }
}

/// Whether `fleetctl ack` has silenced a finding.
pub(super) fn is_silenced(finding: &Finding) -> bool {
    let open = finding.open.as_ref();
    open.is_some_and(|open| open.acknowledgement.is_some())
}

/// Puts the shares of each finding together again, with the gravest finding first.
///
/// Shares that are not silenced alike stay apart.
pub(super) fn join(shares: Vec<Fault>) -> Vec<Finding> {
    let mut by_identity = BTreeMap::new();
    for share in shares {
        let open = share.finding.open.as_ref();
        let identity = open.map(|open| (open.id.clone(), open.acknowledgement.clone()));
        match by_identity.entry(identity) {
            Entry::Vacant(entry) => {
                entry.insert(share);
            }
            Entry::Occupied(entry) => {
                let whole = entry.into_mut();
                whole.finding.devices.extend(share.finding.devices);
                whole.finding.nodes.extend(share.finding.nodes);
                whole.finding.switches.extend(share.finding.switches);
                whole.verdict = whole.verdict.min(share.verdict);
            }
        }
    }

    let mut faults: Vec<Fault> = by_identity.into_values().collect();
    for fault in &mut faults {
        sort_names(&mut fault.finding.devices);
        sort_names(&mut fault.finding.nodes);
        sort_names(&mut fault.finding.switches);
    }
    faults.sort_by_cached_key(|fault| {
        let finding = &fault.finding;
        let first_culprit = finding.devices.first().or(finding.nodes.first()).cloned();
        (
            finding.cause,
            fault.verdict,
            finding.confidence,
            first_culprit,
        )
    });
    faults.into_iter().map(|fault| fault.finding).collect()
}

fn sort_names(names: &mut Vec<String>) {
    names.sort_by(|left, right| hostlist::compare(left, right));
    names.dedup();
}
