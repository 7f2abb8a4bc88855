//! One card's history, as `fleetctl history` shows it.

use fleet_proto::card_event::Kind;
use fleet_proto::outcome::{Card, Result as JobResult};
use fleet_proto::{CardEvent, Gpu, Outcome};
use serde::{Deserialize, Serialize};

use super::measurements::{MeasuredRun, add_to_runs};
use crate::device::known;
use crate::{PortLink, timestamp};

/// Faults within this long of each other, with no pass between them, are one incident.
const INCIDENT_MS: u64 = 24 * 3600 * 1000;

/// All that is on record of one card or port. Its JSON is a public contract, as the report's is.
#[derive(Debug, Deserialize, Serialize)]
pub struct CardHistory {
    /// The card's UUID. It is empty for a port, and for a card that a table of outcomes names
    /// only by its place.
    pub uuid: String,
    /// The serial number, if the driver gives one.
    pub serial: Option<String>,
    /// The model's name, if it is known.
    pub model: Option<String>,
    /// The id that it had when it was last seen.
    pub device: String,
    /// For a network port, what sort it is. A card lacks it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub port: Option<PortLink>,
    /// Whether its node is simulated.
    #[serde(default)]
    pub simulated: bool,
    /// How often it has had a fault. Faults within a day, with no pass between them, count once.
    pub incidents: u32,
    /// Whether it has had more than one incident.
    pub repeat_offender: bool,
    /// How many stored jobs ran on it and passed or failed.
    pub jobs: u32,
    /// How many of those failed in a way that a card could cause.
    pub failed_jobs: u32,
    /// What happened to it, oldest first.
    pub events: Vec<HistoryEvent>,
    /// A card's figures in its last burn-ins, oldest first.
    #[serde(default)]
    pub measurements: Vec<MeasuredRun>,
}

/// One entry in a card's history.
#[derive(Debug, Deserialize, Serialize)]
pub struct HistoryEvent {
    /// When it happened, as RFC 3339 in UTC.
    pub time: String,
    /// The name of a [`HistoryKind`], or of a kind that a newer coordinator has.
    pub kind: String,
    /// The id that the card had then.
    pub device: String,
    /// The run that it comes from, if any.
    pub run: Option<u64>,
    /// The code of the finding, for a fault or an Xid.
    pub code: Option<String>,
    /// What happened, in words.
    pub text: String,
}

/// The kinds of entry in a card's history.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum HistoryKind {
    /// An agent saw the card in a new place.
    Seen,
    /// It passed a burn-in with a whole suite.
    Passed,
    /// A burn-in, an experiment or an Xid blamed it.
    Fault,
    /// Its driver logged an Xid that does not blame the hardware.
    Xid,
    /// An agent saw a port flap, stay down or vanish.
    Link,
    /// A job failed on it.
    JobFailed,
    /// Its node no longer had it.
    Removed,
    /// An operator had its baselines learnt anew.
    NewBaseline,
}

impl HistoryKind {
    fn name(self) -> &'static str {
        self.into()
    }
}

impl HistoryEvent {
    /// Whether the entry is of that kind.
    pub fn is(&self, kind: HistoryKind) -> bool {
        self.kind == kind.name()
    }
}

/// An entry, with the time that it is sorted by.
pub(super) struct Dated {
    unix_ms: u64,
    pub entry: HistoryEvent,
}

/// The history of a card that no agent has seen, and only tables of outcomes name.
pub fn history_in_outcomes(card: &Card, outcomes: &[Outcome]) -> Option<CardHistory> {
    let gpu = Gpu {
        uuid: card.uuid.clone(),
        model: card.factors.get("model").cloned().unwrap_or_default(),
        ..Gpu::default()
    };
    // With no kind, it describes the card and is not listed.
    let description = CardEvent {
        device: card.device.clone(),
        gpu: Some(gpu),
        ..CardEvent::default()
    };
    history_of(&[description], outcomes)
}

/// Tells a card's history from its events, oldest first, and the outcomes of the jobs that ran on
/// it. It gives `None` if no event describes the card.
pub fn history_of(events: &[CardEvent], outcomes: &[Outcome]) -> Option<CardHistory> {
    let last_seen = events.iter().rfind(|event| event.gpu.is_some())?;
    let gpu = last_seen.gpu.as_ref()?;
    let is_this_card = |card: &Card| {
        if gpu.uuid.is_empty() {
            card.device == last_seen.device
        } else {
            card.uuid == gpu.uuid
        }
    };

    let mut entries: Vec<Dated> = events.iter().filter_map(entry_of_event).collect();
    let mut jobs = 0;
    let mut failed_jobs = 0;
    for outcome in outcomes {
        if outcome.result() != JobResult::NoEvidence {
            jobs += 1;
        }
        if outcome.result() == JobResult::Fail {
            failed_jobs += 1;
            let card = outcome.cards.iter().find(|card| is_this_card(card));
            entries.extend(entry_of_failure(outcome, card));
        }
    }
    // By the second, as they are shown. Within one, the card's own events come before its jobs'.
    entries.sort_by_key(|dated| dated.unix_ms / 1000);

    let mut measurements = Vec::new();
    for event in events {
        add_to_runs(&mut measurements, event);
    }
    let incidents = count_incidents(events);
    Some(CardHistory {
        uuid: gpu.uuid.clone(),
        serial: known(&gpu.serial),
        model: known(&gpu.model),
        device: last_seen.device.clone(),
        port: None,
        simulated: false,
        incidents,
        repeat_offender: incidents > 1,
        jobs,
        failed_jobs,
        events: entries.into_iter().map(|dated| dated.entry).collect(),
        measurements,
    })
}

pub(super) fn count_incidents(events: &[CardEvent]) -> u32 {
    let mut incidents = 0;
    let mut last_fault_ms = None;
    for event in events {
        match event.kind() {
            Kind::Passed => last_fault_ms = None,
            Kind::Fault => {
                let is_apart = |last_ms: u64| event.unix_ms.saturating_sub(last_ms) > INCIDENT_MS;
                if last_fault_ms.is_none_or(is_apart) {
                    incidents += 1;
                }
                last_fault_ms = Some(event.unix_ms);
            }
            _ => {}
        }
    }
    incidents
}

pub(super) fn entry_of_event(event: &CardEvent) -> Option<Dated> {
    let kind = match event.kind() {
        Kind::Seen => HistoryKind::Seen,
        Kind::Passed => HistoryKind::Passed,
        Kind::Fault => HistoryKind::Fault,
        Kind::Xid => HistoryKind::Xid,
        Kind::Link => HistoryKind::Link,
        Kind::Removed => HistoryKind::Removed,
        Kind::NewBaseline => HistoryKind::NewBaseline,
        Kind::Measured | Kind::Unspecified => return None,
    };
    let entry = HistoryEvent {
        time: timestamp(event.unix_ms),
        kind: kind.name().into(),
        device: event.device.clone(),
        run: (event.run > 0 && kind != HistoryKind::NewBaseline).then_some(event.run),
        code: known(&event.code),
        text: event.text.clone(),
    };
    Some(Dated {
        unix_ms: event.unix_ms,
        entry,
    })
}

/// A job from a table without times has no place in the list, and gives `None`.
fn entry_of_failure(outcome: &Outcome, card: Option<&Card>) -> Option<Dated> {
    if outcome.unix_ms == 0 {
        return None;
    }
    let entry = HistoryEvent {
        time: timestamp(outcome.unix_ms),
        kind: HistoryKind::JobFailed.name().into(),
        device: card.map(|card| card.device.clone()).unwrap_or_default(),
        run: None,
        code: None,
        text: format!("{}: {}", outcome.job, outcome.error),
    };
    Some(Dated {
        unix_ms: outcome.unix_ms,
        entry,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A line of a kernel's log can claim any time.
    #[test]
    fn faults_at_the_end_of_time_are_one_incident() {
        let fault = CardEvent {
            kind: Kind::Fault.into(),
            unix_ms: u64::MAX,
            ..CardEvent::default()
        };
        assert_eq!(count_incidents(&[fault.clone(), fault]), 1);
    }
}
