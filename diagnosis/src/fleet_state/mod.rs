//! The state of the fleet: for each card, host and node, its last test and the findings that no retest has cleared.

mod state;
#[cfg(test)]
mod tests;
mod update;

use std::collections::{BTreeMap, BTreeSet};

use fleet_proto::{Inventory, ids};
use serde::{Deserialize, Serialize};

pub use self::update::{ENOUGH_PEERS, StateUpdate, update_of_fault, updates_of_run};
use crate::{Acknowledgement, Device, Finding, Tested, Verdict, codes};

/// How thorough a test was, or has to be to clear a finding.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
struct Rigour {
    /// A bit for each, by its number in the API.
    tests: u64,
    budget_seconds: f64,
    /// Needed where the finding comes of that suite's own thresholds.
    suite: Option<String>,
    /// Cards in the run, itself among them: of its model, and of its node.
    peers: usize,
    neighbours: usize,
    whole_node: bool,
    /// That had cards loaded.
    nodes: usize,
    /// A job, with the options of its trials. A burn-in does not clear what only a job has shown.
    job: Option<String>,
}

impl Rigour {
    fn meets(&self, needed: &Self) -> bool {
        needed.tests & !self.tests == 0
            && self.budget_seconds >= needed.budget_seconds
            && (needed.suite.is_none() || self.suite == needed.suite)
            && self.peers >= needed.peers
            && (self.neighbours >= needed.neighbours || self.whole_node)
            && self.nodes >= needed.nodes
            && self.whole_node >= needed.whole_node
            && self.job == needed.job
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
struct Fault {
    /// Its culprits are cut down to this subject.
    finding: Finding,
    verdict: Verdict,
    needs: Rigour,
    /// When a kernel last logged it. Only a run that began after that can clear it.
    logged: Option<String>,
}

/// These say nothing of a device, so they leave its earlier verdict standing.
fn is_mere_absence(finding: &Finding) -> bool {
    [
        codes::BUSY,
        codes::CANCELLED,
        codes::NOT_FINISHED,
        codes::NODE_UNREACHABLE,
        codes::NODES_CUT_OFF,
    ]
    .iter()
    .any(|code| code.id == finding.code)
}

/// What is known of one subject. It is stored as JSON, so a field keeps its name and its meaning.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct DeviceState {
    /// A device's id, or a node's name, as of the last word on it.
    place: String,
    tested: Option<Tested>,
    /// When that run began.
    tested_from: Option<String>,
    faults: Vec<Fault>,
    /// Kept while it has a fault, for the case that the driver loses it.
    card: Option<Box<Device>>,
}

/// A card is followed by its UUID from slot to slot.
fn subject_of(device: &Device) -> String {
    device.uuid.as_ref().map_or_else(
        || format!("device/{}", device.id),
        |uuid| format!("card/{uuid}"),
    )
}

fn subject_of_node(name: &str) -> String {
    format!("node/{name}")
}

#[derive(Default)]
pub struct Changes {
    /// To be stored, by subject.
    pub standings: Vec<(String, DeviceState)>,
    /// Those that were not open before, or not as grave.
    pub findings: Vec<Finding>,
}

#[derive(Default)]
pub struct FleetState(BTreeMap<String, DeviceState>);

impl DeviceState {
    /// Returns the faults that are news.
    fn take_in(&mut self, word: StateUpdate) -> Vec<Fault> {
        let mut earlier = std::mem::take(&mut self.faults);
        let mut news = Vec::new();
        let was_tested = self.tested.is_some() || word.tested.is_some();
        for mut fault in word
            .faults
            .into_iter()
            .filter(|it| !(was_tested && is_mere_absence(&it.finding)))
        {
            let same = earlier
                .iter()
                .position(|it| it.finding.code == fault.finding.code);
            match same.map(|index| earlier.remove(index)) {
                Some(old) if fault.logged.is_some() => {
                    fault = Fault {
                        logged: old.logged.clone().max(fault.logged),
                        ..old
                    }
                }
                // Weaker evidence of the same fault neither lowers the verdict nor makes it easier to clear.
                Some(old) if old.verdict < fault.verdict => fault = old,
                Some(old) if old.verdict == fault.verdict && !word.rigour.meets(&old.needs) => {
                    fault = old
                }
                Some(old) if old.verdict == fault.verdict => {
                    for (open, old) in fault.finding.open.iter_mut().zip(old.finding.open) {
                        open.id = old.id;
                        open.since = old.since;
                        open.acknowledgement = old.acknowledgement;
                    }
                }
                _ => news.extend(Some(fault.clone()).filter(|it| !is_mere_absence(&it.finding))),
            }
            self.faults.push(fault);
        }
        let is_settled = |old: &Fault| match word.verdict {
            None => false,
            Some(Verdict::Untested) => is_mere_absence(&old.finding),
            Some(Verdict::Fail) if old.finding.code == codes::ERROR_NOT_CONFIRMED.id => true,
            Some(now) => {
                let is_answered = now == Verdict::Pass || old.verdict == Verdict::Untested;
                is_answered
                    && word.rigour.meets(&old.needs)
                    && old.logged.as_ref().is_none_or(|time| *time <= word.time)
            }
        };
        self.faults
            .extend(earlier.into_iter().filter(|old| !is_settled(old)));
        self.faults.sort_by_key(|fault| fault.verdict);
        self.card = word
            .card
            .or(self.card.take())
            .filter(|_| !self.faults.is_empty());
        self.tested_from = word
            .tested
            .as_ref()
            .map(|_| word.time)
            .or(self.tested_from.take());
        self.place = word.place;
        self.tested = word.tested.or(self.tested.take());
        news
    }

    /// An agent that restarts reads its kernel's log again.
    fn has_heard(&self, word: &StateUpdate) -> bool {
        word.faults
            .iter()
            .any(|fault| fault.logged.is_some() && fault.logged <= self.tested_from)
    }
}

/// Joins the parts of a finding that names several subjects.
fn joined(faults: impl IntoIterator<Item = Fault>) -> Vec<Finding> {
    let mut whole = BTreeMap::<_, Fault>::new();
    for fault in faults {
        let key = fault
            .finding
            .open
            .as_ref()
            .map(|it| (it.id.clone(), it.acknowledgement.clone()));
        match whole.get_mut(&key) {
            Some(Fault {
                finding, verdict, ..
            }) => {
                finding.devices.extend(fault.finding.devices);
                finding.nodes.extend(fault.finding.nodes);
                *verdict = fault.verdict.min(*verdict);
            }
            None => drop(whole.insert(key, fault)),
        }
    }
    let mut faults: Vec<_> = whole.into_values().collect();
    for names in faults
        .iter_mut()
        .flat_map(|it| [&mut it.finding.devices, &mut it.finding.nodes])
    {
        names.sort_by(|left, right| fleet_proto::hostlist::compare(left, right));
        names.dedup();
    }
    faults.sort_by_cached_key(
        |Fault {
             finding, verdict, ..
         }| {
            (
                finding.cause,
                *verdict,
                finding.confidence,
                finding.devices.first().or(finding.nodes.first()).cloned(),
            )
        },
    );
    faults.into_iter().map(|fault| fault.finding).collect()
}

impl FleetState {
    pub fn new(standings: impl IntoIterator<Item = (String, DeviceState)>) -> Self {
        Self(standings.into_iter().collect())
    }

    pub fn take_in(&mut self, words: Vec<StateUpdate>) -> Changes {
        let mut standings = BTreeMap::new();
        let mut news = Vec::new();
        for word in words {
            let subject = word.subject.clone();
            let standing = match self.0.get_mut(&subject) {
                Some(standing) if standing.has_heard(&word) => continue,
                Some(standing) => standing,
                None if word.faults.is_empty() && word.tested.is_none() => continue,
                None => self.0.entry(subject.clone()).or_default(),
            };
            news.extend(standing.take_in(word));
            standings.insert(subject, standing.clone());
        }
        Changes {
            standings: standings.into_iter().collect(),
            findings: joined(news),
        }
    }

    /// Silences findings, or with `None` ends that. `name` is a finding's id, a device's id or UUID, or a node.
    pub fn acknowledge(
        &mut self,
        nodes: &[Inventory],
        name: &str,
        code: &str,
        acknowledgement: Option<Acknowledgement>,
    ) -> Changes {
        let mut places: Vec<_> = nodes
            .iter()
            .map(|it| (subject_of_node(&it.node), it.node.clone()))
            .collect();
        for (device, subjects) in self.rows(nodes).flatten() {
            places.extend(
                subjects
                    .into_iter()
                    .map(|subject| (subject, device.id.clone())),
            );
        }
        let mut standings = Vec::new();
        let mut found = Vec::new();
        for (subject, place) in places {
            let is_named = [&place, ids::node_of(&place)].contains(&name)
                || subject
                    .strip_prefix("card/")
                    .is_some_and(|uuid| uuid.eq_ignore_ascii_case(name));
            let (Some(standing), before) = (self.0.get_mut(&subject), found.len()) else {
                continue;
            };
            for fault in standing
                .faults
                .iter_mut()
                .filter(|it| code.is_empty() || it.finding.code == code)
            {
                let is_meant = |open: &&mut crate::Open| {
                    (is_named || open.id == name)
                        && (acknowledgement.is_some() || open.acknowledgement.is_some())
                };
                if let Some(open) = fault.finding.open.as_mut().filter(is_meant) {
                    open.acknowledgement.clone_from(&acknowledgement);
                    found.push(fault.clone());
                }
            }
            standings.extend((found.len() > before).then(|| (subject, standing.clone())));
        }
        Changes {
            standings,
            findings: joined(found),
        }
    }

    /// Drops the nodes and their hosts, and returns those subjects. A card may turn up again elsewhere, so it keeps its
    /// findings, but no longer counts as missing.
    pub fn forget(
        &mut self,
        nodes: &BTreeSet<String>,
    ) -> (Vec<String>, Vec<(String, DeviceState)>) {
        let is_there = |standing: &DeviceState| nodes.contains(ids::node_of(&standing.place));
        let gone = self.0.extract_if(.., |subject, it| {
            is_there(it) && !subject.starts_with("card/")
        });
        let gone = gone.map(|(subject, _)| subject).collect();
        let unplace = |(subject, standing): (&String, &mut DeviceState)| {
            standing.place.clear();
            (subject.clone(), standing.clone())
        };
        (
            gone,
            self.0
                .iter_mut()
                .filter(|(_, it)| is_there(it))
                .map(unplace)
                .collect(),
        )
    }
}
