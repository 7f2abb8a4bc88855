//! A card's life, by its UUID: where it has been, and what has been found on it.

use std::collections::BTreeMap;

use fleet_proto::card_event::Kind;
use fleet_proto::outcome::Result as RunResult;
use fleet_proto::{CardEvent, Clue, Inventory, Outcome, Run};
use serde::{Deserialize, Serialize};

use crate::device::known;
use crate::{Cause, Confidence, Evidence, Finding, Meanings, Report, Verdict, Weight, timestamp};

/// Faults within this long of each other, with no pass between them, are one incident.
const INCIDENT_MS: u64 = 24 * 3600 * 1000;
const EVENTS_CITED: usize = 3;

/// Its JSON is a public contract, as the report's is.
#[derive(Debug, Deserialize, Serialize)]
pub struct CardHistory {
    pub uuid: String,
    pub serial: Option<String>,
    pub model: Option<String>,
    /// Where it was last seen.
    pub device: String,
    #[serde(default)]
    pub simulated: bool,
    pub incidents: u32,
    pub repeat_offender: bool,
    pub jobs: u32,
    pub failed_jobs: u32,
    pub events: Vec<HistoryEvent>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct HistoryEvent {
    pub time: String,
    /// `seen`, `passed`, `fault`, `xid` or `job-failed`.
    pub kind: String,
    pub device: String,
    pub run: Option<u64>,
    pub code: Option<String>,
    pub text: String,
}

/// What a run that has ended says of each card.
pub fn events_of_run(run: &Run, evidence: &Evidence, report: &Report) -> Vec<CardEvent> {
    let event = |kind: Kind, device: &str, code: &str, text: &str| {
        let inventory = &evidence
            .nodes
            .get(fleet_proto::ids::node_of(device))?
            .inventory;
        let gpu = inventory
            .gpus
            .iter()
            .find(|gpu| inventory.gpu_id(gpu.index) == device)?;
        let uuid = known(&gpu.uuid)?;
        let unix_ms = run.ended_unix_ms?;
        Some(CardEvent {
            kind: kind.into(),
            uuid,
            device: device.into(),
            unix_ms,
            run: run.id,
            code: code.into(),
            text: text.into(),
            gpu: None,
        })
    };
    // A few chosen tests clear no card.
    let whole = run.burn_in().is_some_and(|spec| spec.is_whole_suite());
    let passed = report
        .devices
        .iter()
        .filter(|device| whole && device.verdict == Verdict::Pass);
    let blamed = report
        .findings
        .iter()
        .filter(|finding| finding.cause == Cause::Hardware);
    let faults = blamed.flat_map(|it| {
        it.devices
            .iter()
            .filter_map(|id| event(Kind::Fault, id, &it.code, &it.summary))
    });
    passed
        .filter_map(|device| event(Kind::Passed, &device.id, "", "it passed a burn-in"))
        .chain(faults)
        .collect()
}

pub fn sightings(inventory: &Inventory, unix_ms: u64) -> impl Iterator<Item = CardEvent> {
    inventory
        .gpus
        .iter()
        .filter(|gpu| !gpu.uuid.is_empty())
        .map(move |gpu| CardEvent {
            kind: Kind::Seen.into(),
            uuid: gpu.uuid.clone(),
            device: inventory.gpu_id(gpu.index),
            unix_ms,
            text: format!("at {}", gpu.pci_address),
            gpu: Some(fleet_proto::Gpu {
                obstacle: None,
                ..gpu.clone()
            }),
            ..CardEvent::default()
        })
}

/// What a line of a node's kernel log says of one of its cards.
pub fn event_of_clue(inventory: &Inventory, clue: &Clue, unix_ms: u64) -> Option<CardEvent> {
    let gpu = inventory
        .gpus
        .iter()
        .find(|gpu| !gpu.uuid.is_empty() && gpu.pci_address == clue.pci_address)?;
    let meaning = Meanings::built_in()
        .of(clue)
        .filter(|_| clue.code == "xid")?;
    let is_fault = meaning.role == Weight::Cause && meaning.cause == Cause::Hardware;
    Some(CardEvent {
        kind: if is_fault { Kind::Fault } else { Kind::Xid }.into(),
        uuid: gpu.uuid.clone(),
        device: inventory.gpu_id(gpu.index),
        unix_ms: clue
            .at
            .and_then(|at| at.unix_ms?.try_into().ok())
            .unwrap_or(unix_ms),
        code: meaning.code,
        text: clue.text.clone(),
        ..CardEvent::default()
    })
}

pub struct CardHistories<'a> {
    by_uuid: BTreeMap<&'a str, Vec<&'a CardEvent>>,
    /// The card that is in each slot now.
    tenants: BTreeMap<&'a str, &'a str>,
}

impl<'a> CardHistories<'a> {
    pub fn new(events: &'a [CardEvent]) -> Self {
        let mut by_uuid = BTreeMap::<_, Vec<_>>::new();
        let mut slots = BTreeMap::new();
        let mut tenants = BTreeMap::new();
        for event in events {
            by_uuid.entry(&*event.uuid).or_default().push(event);
            if event.kind() == Kind::Seen {
                slots.insert(&*event.uuid, &*event.device);
                tenants.insert(&*event.device, &*event.uuid);
            }
        }
        tenants.retain(|slot, uuid| slots[uuid] == *slot);
        Self { by_uuid, tenants }
    }

    /// The UUIDs that fit a UUID or its start, a serial, or a device id.
    pub fn find(&self, name: &str) -> Vec<&'a str> {
        let start = format!("gpu-{}", name.to_lowercase().trim_start_matches("gpu-"));
        let fits = |(uuid, events): &(&&'a str, &Vec<&'a CardEvent>)| {
            let by_serial = events
                .iter()
                .filter_map(|event| event.gpu.as_ref())
                .any(|gpu| !name.is_empty() && gpu.serial == name);
            by_serial
                || uuid.to_lowercase().starts_with(&start)
                || self.tenants.get(name) == Some(*uuid)
        };
        self.by_uuid.iter().filter(fits).map(|it| *it.0).collect()
    }

    fn verdicts(&self, device: &str) -> impl DoubleEndedIterator<Item = &'a CardEvent> {
        let events = self
            .tenants
            .get(device)
            .and_then(|uuid| self.by_uuid.get(uuid));
        events
            .into_iter()
            .flatten()
            .copied()
            .filter(|event| matches!(event.kind(), Kind::Passed | Kind::Fault))
    }

    /// By device id, the cards in service whose last verdict was a fault.
    pub fn open_faults(&self) -> BTreeMap<&'a str, &'a CardEvent> {
        let open = |&device: &&'a str| {
            Some((
                device,
                self.verdicts(device)
                    .next_back()
                    .filter(|last| last.kind() == Kind::Fault)?,
            ))
        };
        self.tenants.keys().filter_map(open).collect()
    }

    /// Adds what is on record of the cards that a finding blames. A fault there confirms it.
    pub fn backing(&self, mut finding: Finding) -> Finding {
        let on_named_node = |id: &&str| {
            finding
                .nodes
                .iter()
                .any(|node| node == fleet_proto::ids::node_of(id))
        };
        let of_nodes = self
            .tenants
            .keys()
            .copied()
            .filter(|_| !finding.nodes.is_empty())
            .filter(on_named_node);
        let cards = finding
            .devices
            .iter()
            .map(String::as_str)
            .chain(of_nodes)
            .filter(|_| finding.cause == Cause::Hardware);
        let latest: Vec<Vec<_>> = cards
            .map(|id| self.verdicts(id).rev().take(EVENTS_CITED).collect())
            .collect();
        // An experiment's trials are among the outcomes, so its finding would confirm itself.
        let confirms =
            |event: &&CardEvent| event.kind() == Kind::Fault && !event.code.starts_with("fail");
        if finding.code != "fault-on-record"
            && latest
                .iter()
                .any(|events| events.first().is_some_and(confirms))
        {
            finding.confidence = Confidence::Confirmed;
        }
        finding.citing(latest.concat().iter().map(|event| {
            format!(
                "{}, {}: {}",
                event.device,
                timestamp(event.unix_ms),
                event.text
            )
        }))
    }
}

/// The life of a card that no agent has seen, and only tables of outcomes name.
pub fn history_in_outcomes(
    card: &fleet_proto::outcome::Card,
    outcomes: &[Outcome],
) -> Option<CardHistory> {
    let model = card.factors.get("model").cloned().unwrap_or_default();
    let gpu = Some(fleet_proto::Gpu {
        uuid: card.uuid.clone(),
        model,
        ..Default::default()
    });
    history_of(
        &[CardEvent {
            device: card.device.clone(),
            gpu,
            ..CardEvent::default()
        }],
        outcomes,
    )
}

/// `events` are one card's, oldest first, and `outcomes` those of the jobs that ran on it.
pub fn history_of(events: &[CardEvent], outcomes: &[Outcome]) -> Option<CardHistory> {
    let last_seen = events.iter().rfind(|event| event.gpu.is_some())?;
    let gpu = last_seen.gpu.as_ref()?;
    let mut incidents = 0;
    let mut last_fault = None;
    let mut told = Vec::new();
    for event in events {
        let kind = match event.kind() {
            Kind::Seen => "seen",
            Kind::Passed => {
                last_fault = None;
                "passed"
            }
            Kind::Fault => {
                incidents += u32::from(
                    last_fault
                        .replace(event.unix_ms)
                        .is_none_or(|then| event.unix_ms > then + INCIDENT_MS),
                );
                "fault"
            }
            Kind::Xid => "xid",
            Kind::Unspecified => continue,
        };
        let run = Some(event.run).filter(|&run| run > 0);
        let code = known(&event.code);
        let time = timestamp(event.unix_ms);
        told.push(HistoryEvent {
            time,
            kind: kind.into(),
            device: event.device.clone(),
            run,
            code,
            text: event.text.clone(),
        });
    }
    let jobs = outcomes
        .iter()
        .filter(|outcome| outcome.result() != RunResult::NoEvidence);
    let failed: Vec<_> = jobs
        .clone()
        .filter(|outcome| outcome.result() == RunResult::Fail)
        .collect();
    told.extend(
        failed
            .iter()
            .filter(|outcome| outcome.unix_ms > 0)
            .map(|outcome| HistoryEvent {
                time: timestamp(outcome.unix_ms),
                kind: "job-failed".into(),
                device: outcome
                    .cards
                    .iter()
                    .find(|card| {
                        if gpu.uuid.is_empty() {
                            card.device == last_seen.device
                        } else {
                            card.uuid == gpu.uuid
                        }
                    })
                    .map(|card| card.device.clone())
                    .unwrap_or_default(),
                run: None,
                code: None,
                text: format!("{}: {}", outcome.job, outcome.error),
            }),
    );
    told.sort_by(|left, right| left.time.cmp(&right.time));
    Some(CardHistory {
        uuid: gpu.uuid.clone(),
        serial: known(&gpu.serial),
        model: known(&gpu.model),
        device: last_seen.device.clone(),
        simulated: false,
        incidents,
        repeat_offender: incidents > 1,
        jobs: jobs.count() as u32,
        failed_jobs: failed.len() as u32,
        events: told,
    })
}
