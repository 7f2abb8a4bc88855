//! The state of one device, node or leaf switch, and the rules by which its findings open and clear.
//!
//! Verdicts sort from the gravest, so `a < b` means that `a` is worse.

use serde::{Deserialize, Serialize};

use super::StateKey;
use super::criteria::ClearCriteria;
use super::fault::Fault;
use super::ports::PortRecord;
use super::records::{self, Record};
use super::time::Time;
use super::update::StateUpdate;
use crate::{Device, Measurements, Property, Speeds, Tested, Verdict};

/// What is known of one card, host, port, node or leaf switch.
///
/// It is stored as JSON, so a field keeps its name and its meaning.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct DeviceState {
    /// The device's id, or the node's name, at the last update. Empty once its node is forgotten.
    pub(super) place: String,
    /// The last burn-in that tested it.
    pub(super) tested: Option<Tested>,
    /// When that burn-in began.
    tested_from: Option<Time>,
    /// The gravest comes first.
    pub(super) faults: Vec<Fault>,
    /// The card's description, kept while it has a fault in case the driver stops listing it.
    pub(super) card: Option<Box<Device>>,
    /// The description of a port. Other states lack it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) port: Option<Box<PortRecord>>,
    /// Its burn-ins, the newest first. Those of a node are the tests of its whole network.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) records: Vec<Record>,
    /// When its last fault was logged, or the run that showed it began. It outlasts the finding.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) last_fault: Option<Time>,
    /// The version of the driver at a card's last burn-in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) driver: Option<String>,
    /// The boot id of its node at the last burn-in of a card or a host.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) boot_id: Option<String>,
    /// The latest of each of a card's speeds, and of its other figures.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) speeds: Option<Box<Speeds>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) measured: Option<Box<Measurements>>,
}

impl DeviceState {
    /// Takes an update in, and returns the faults that were not open before, or not as grave.
    pub(super) fn apply(&mut self, mut update: StateUpdate) -> Vec<Fault> {
        let mut seen_now = std::mem::take(&mut update.faults);
        // A run that could not test the device leaves the verdict of one that could.
        if self.tested.is_some() || update.tested.is_some() {
            seen_now.retain(|fault| !fault.is_mere_absence());
        }

        self.note_faults(&seen_now, &update);

        let mut earlier = std::mem::take(&mut self.faults);
        let mut new_faults = Vec::new();
        for fault in seen_now {
            match take_with_code(&mut earlier, &fault.finding.code) {
                Some(old) if fault.logged.is_some() || old.verdict <= fault.verdict => {
                    self.faults.push(merge(old, fault, &update.criteria));
                }
                _ => {
                    if !fault.is_mere_absence() {
                        new_faults.push(fault.clone());
                    }
                    self.faults.push(fault);
                }
            }
        }
        earlier.retain(|old| !clears(&update, old));
        self.faults.extend(earlier);
        self.faults.sort_by_key(|fault| fault.verdict);

        if let Some(port) = update.port.take()
            && (update.tested.is_some() || self.tested.is_none())
        {
            self.describe_port(port);
        }
        self.keep_results(&mut update);
        self.place = update.place;
        if update.tested.is_some() {
            self.tested = update.tested;
            self.tested_from = Some(update.began);
        }
        if self.faults.is_empty() {
            self.card = None;
        } else if update.card.is_some() {
            self.card = update.card;
        }
        new_faults
    }

    /// Moves `last_fault` on, so that no earlier pass counts once these faults are cleared.
    fn note_faults(&mut self, seen_now: &[Fault], update: &StateUpdate) {
        // A node's faults void the passes of its cards, which its traffic says nothing against.
        let is_node = matches!(update.key, StateKey::Node(_));
        let voids_passes =
            |fault: &&Fault| fault.voids_passes() && !(is_node && fault.needs.traffic.is_some());
        if self.last_fault.is_none() {
            // An older release stored its open faults without this.
            let open = self.faults.iter().filter(voids_passes);
            self.last_fault = open.filter_map(Fault::opened).max();
        }
        for fault in seen_now.iter().filter(voids_passes) {
            let time = fault.logged.unwrap_or(update.began);
            self.last_fault = self.last_fault.max(Some(time));
        }
    }

    /// Keeps what a burn-in gave the device, and what it measured.
    fn keep_results(&mut self, update: &mut StateUpdate) {
        if let Some(mut record) = update.record.take() {
            record.began = update.began;
            records::add(&mut self.records, *record, self.last_fault);
        }
        if update.driver.is_some() {
            self.driver = update.driver.take();
        }
        if update.boot_id.is_some() {
            self.boot_id = update.boot_id.take();
        }
        if let Some(newer) = update.speeds.take() {
            let older = self.speeds.take().unwrap_or_default();
            self.speeds = Some(Box::new(newer.or(&older)));
        }
        if let Some(newer) = update.measured.take() {
            let older = self.measured.take().unwrap_or_default();
            self.measured = Some(Box::new(newer.or(&older)));
        }
    }

    /// The last burn-in, if an older release stored it and it stands as a pass.
    ///
    /// That release kept no verdict, but any other verdict left a fault open until the next pass.
    pub(super) fn unrecorded_pass(&self, last_fault: Option<Time>) -> Option<&Tested> {
        let tested = self.tested.as_ref()?;
        let is_unrecorded = tested.budget_seconds.is_none();
        let stands = self.faults.is_empty() && last_fault <= self.tested_from;
        (is_unrecorded && stands).then_some(tested)
    }

    /// A run that was given no topology leaves the port on the leaf that it was known to be on.
    ///
    /// The passes of an adapter that has been replaced are dropped.
    fn describe_port(&mut self, mut port: Box<PortRecord>) {
        if self
            .port
            .as_ref()
            .is_some_and(|old| old.is_other_adapter(&port))
        {
            self.records.clear();
        }
        if port.details.leaf.is_none() {
            port.details.leaf = self.port.take().and_then(|old| old.details.leaf);
        }
        self.port = Some(port);
    }

    /// Whether the update is of a logged fault from before the device's last test.
    ///
    /// An agent that restarts reads its kernel's log again, and must not reopen what was cleared.
    pub(super) fn was_tested_since(&self, update: &StateUpdate) -> bool {
        let Some(tested_from) = self.tested_from else {
            return false;
        };
        let mut log_times = update.faults.iter().filter_map(|fault| fault.logged);
        log_times.any(|logged| logged <= tested_from)
    }
}

fn take_with_code(faults: &mut Vec<Fault>, code: &str) -> Option<Fault> {
    let index = faults.iter().position(|fault| fault.finding.code == code)?;
    Some(faults.remove(index))
}

/// What stays open when a fault is seen again, in a log or by a test that was like `criteria`.
fn merge(old: Fault, mut new: Fault, criteria: &ClearCriteria) -> Fault {
    if new.logged.is_some() {
        return Fault {
            logged: old.logged.max(new.logged),
            ..old
        };
    }
    // Weaker evidence of the same fault neither lowers the verdict nor makes it easier to clear.
    if old.verdict < new.verdict || !criteria.meets(&old.needs) {
        return old;
    }
    // The evidence is fresh, but to its readers it is still the same finding.
    if let Some(open) = &mut new.finding.open
        && let Some(old_open) = old.finding.open
    {
        open.id = old_open.id;
        open.since = old_open.since;
        open.acknowledgement = old_open.acknowledgement;
    }
    new
}

/// Whether an update clears a fault that it did not see again.
fn clears(update: &StateUpdate, fault: &Fault) -> bool {
    match update.verdict {
        None => false,
        // The new reason for having no test takes the place of the old one.
        Some(Verdict::Untested) => fault.is_mere_absence(),
        Some(Verdict::Fail) if fault.finding.has(Property::SupersededByFailure) => true,
        Some(verdict) => {
            let is_answered = verdict == Verdict::Pass || fault.verdict == Verdict::Untested;
            let began_after_log = fault.logged.is_none_or(|logged| logged <= update.began);
            is_answered && began_after_log && update.criteria.meets(&fault.needs)
        }
    }
}
