//! Makes the events of cards' histories from inventories, runs and kernel logs.

use fleet_proto::card_event::Kind;
use fleet_proto::{CardEvent, Clue, Gpu, Inventory, Run, ids};

use super::ports;
use crate::device::known;
use crate::{Cause, Device, Evidence, Meanings, Report, Verdict, Weight};

/// The passes and the faults that a run gave to cards and ports, once it has ended.
pub fn events_of_run(run: &Run, evidence: &Evidence, report: &Report) -> Vec<CardEvent> {
    let Some(unix_ms) = run.ended_unix_ms else {
        return Vec::new();
    };
    let event = |kind: Kind, device: &str, code: &str, text: &str| {
        Some(CardEvent {
            kind: kind.into(),
            uuid: uuid_of(device, evidence)?,
            device: device.into(),
            unix_ms,
            run: run.id,
            code: code.into(),
            text: text.into(),
            ..CardEvent::default()
        })
    };

    let mut events = ports::events_of_run(run, unix_ms, evidence, report);
    // A few chosen tests clear no card, and nor does a test of the network.
    if run
        .burn_in()
        .is_some_and(|spec| spec.is_whole_suite() && !spec.is_network_only())
    {
        for device in &report.devices {
            if device.verdict == Verdict::Pass {
                events.extend(event(Kind::Passed, &device.id, "", "it passed a burn-in"));
            }
        }
    }
    for finding in &report.findings {
        if finding.cause == Cause::Hardware {
            for id in &finding.devices {
                events.extend(event(Kind::Fault, id, &finding.code, &finding.summary));
            }
        }
    }
    events
}

/// A host has no UUID, and neither has a card that its driver cannot reach.
fn uuid_of(device: &str, evidence: &Evidence) -> Option<String> {
    let inventory = &evidence.nodes.get(ids::node_of(device))?.inventory;
    let mut cards = inventory.gpus.iter();
    let card = cards.find(|gpu| inventory.gpu_id(gpu.index) == device)?;
    known(&card.uuid)
}

/// An event for each card of a node that has a UUID, which says where it was at that time.
pub fn sightings(inventory: &Inventory, unix_ms: u64) -> impl Iterator<Item = CardEvent> {
    let known_cards = inventory.gpus.iter().filter(|gpu| !gpu.uuid.is_empty());
    known_cards.map(move |gpu| CardEvent {
        kind: Kind::Seen.into(),
        uuid: gpu.uuid.clone(),
        device: inventory.gpu_id(gpu.index),
        unix_ms,
        text: format!("at {}", gpu.pci_address),
        gpu: Some(Gpu {
            obstacle: None,
            ..gpu.clone()
        }),
        ..CardEvent::default()
    })
}

/// The event after which a card's baselines are learnt anew. `newest_run` tells it from an
/// earlier such event, and `text` says who asked for that and why.
pub fn new_baseline_event(
    card: &Device,
    newest_run: u64,
    text: &str,
    unix_ms: u64,
) -> Option<CardEvent> {
    Some(CardEvent {
        kind: Kind::NewBaseline.into(),
        uuid: card.uuid.clone()?,
        device: card.id.clone(),
        unix_ms,
        run: newest_run,
        text: text.into(),
        ..CardEvent::default()
    })
}

/// The event for an Xid in a node's kernel log, which is a fault if that Xid blames the hardware.
/// A failed check before a job gives an event too, and so does the watch's word on a port.
///
/// `unix_ms` is used if the line has no time of its own. Any other clue gives `None`.
pub fn event_of_clue(inventory: &Inventory, clue: &Clue, unix_ms: u64) -> Option<CardEvent> {
    if ![Clue::XID, Clue::FAILED_BEFORE_JOB].contains(&clue.code.as_str()) {
        return ports::event_of_clue(inventory, clue, unix_ms);
    }
    let mut cards = inventory.gpus.iter();
    let gpu = cards.find(|gpu| !gpu.uuid.is_empty() && gpu.pci_address == clue.pci_address)?;
    let meaning = Meanings::built_in().of(clue)?;
    let is_fault = meaning.role == Weight::Cause && meaning.cause == Cause::Hardware;
    let kind = if is_fault { Kind::Fault } else { Kind::Xid };
    let logged_ms = clue.at.and_then(|moment| moment.unix_ms?.try_into().ok());
    Some(CardEvent {
        kind: kind.into(),
        uuid: gpu.uuid.clone(),
        device: inventory.gpu_id(gpu.index),
        unix_ms: logged_ms.unwrap_or(unix_ms),
        code: meaning.code,
        text: clue.text.clone(),
        ..CardEvent::default()
    })
}
