//! A port's history. It is kept by the port's id, since its cable stays when its adapter goes.

use fleet_proto::card_event::Kind;
use fleet_proto::ids::{self, DeviceId};
use fleet_proto::{CardEvent, Clue, Inventory, NetworkPort, Run};

use super::CardHistory;
use super::card::{count_incidents, entry_of_event};
use crate::device::known;
use crate::{Cause, Device, DeviceKind, Evidence, Report, Verdict};

/// The port with that id, if its node lists it.
pub fn listed_port<'a>(inventory: &'a Inventory, id: &str) -> Option<&'a NetworkPort> {
    let (_node, name) = id.split_once('/')?;
    inventory
        .network_ports
        .iter()
        .find(|port| port.name == name)
}

fn event(kind: Kind, id: &str, port: &NetworkPort, unix_ms: u64) -> CardEvent {
    CardEvent {
        kind: kind.into(),
        uuid: format!("port/{id}"),
        device: id.into(),
        unix_ms,
        port: Some(NetworkPort {
            addresses: Vec::new(),
            counters: None,
            ..port.clone()
        }),
        ..CardEvent::default()
    }
}

/// The passes and the faults that a run gave to ports.
pub(super) fn events_of_run(
    run: &Run,
    unix_ms: u64,
    evidence: &Evidence,
    report: &Report,
) -> Vec<CardEvent> {
    let event = |kind: Kind, id: &str, code: &str, text: String| {
        let node = evidence.nodes.get(ids::node_of(id))?;
        Some(CardEvent {
            run: run.id,
            code: code.into(),
            text,
            ..event(kind, id, listed_port(&node.inventory, id)?, unix_ms)
        })
    };
    let mut events = Vec::new();
    for device in &report.devices {
        if device.kind == DeviceKind::Port && device.verdict == Verdict::Pass {
            events.extend(event(
                Kind::Passed,
                &device.id,
                "",
                pass_text(device, report),
            ));
        }
    }
    for finding in &report.findings {
        if finding.cause == Cause::Hardware {
            for id in &finding.devices {
                events.extend(event(
                    Kind::Fault,
                    id,
                    &finding.code,
                    finding.summary.clone(),
                ));
            }
        }
    }
    events
}

fn pass_text(port: &Device, report: &Report) -> String {
    let cap = report
        .network
        .as_ref()
        .and_then(|network| network.max_gbit_per_s);
    let speed = port.port.as_ref().and_then(|port| port.gbit_per_s);
    match (cap, speed) {
        (Some(cap), _) => format!("it passed a test that was capped at {cap} Gbit/s"),
        (None, Some(speed)) => format!("it passed a test at {speed:.1} Gbit/s"),
        (None, None) => "it passed a test".into(),
    }
}

/// The event for an agent's word that one of its ports flaps, is down or is gone.
pub(super) fn event_of_clue(inventory: &Inventory, clue: &Clue, unix_ms: u64) -> Option<CardEvent> {
    let id = DeviceId::port(&inventory.node, clue.watched_port()?);
    let lost_ms = clue
        .last_at
        .and_then(|moment| moment.unix_ms?.try_into().ok());
    let port = listed_port(inventory, &id)?;
    Some(CardEvent {
        code: clue.code.clone(),
        text: clue.text.clone(),
        ..event(Kind::Link, &id, port, lost_ms.unwrap_or(unix_ms))
    })
}

/// Tells the history of the port with that id, from the events of all devices, oldest first.
///
/// `listed` is the port as its node has it now. With neither that nor an event, it gives `None`.
pub fn history_of_port(
    id: &str,
    listed: Option<&NetworkPort>,
    events: &[CardEvent],
) -> Option<CardHistory> {
    let is_its_own = |event: &&CardEvent| event.port.is_some() && event.device == id;
    let own: Vec<CardEvent> = events.iter().filter(is_its_own).cloned().collect();
    let port = listed.or(own.last().and_then(|event| event.port.as_ref()))?;

    let mut entries = Vec::new();
    let mut last_address = "";
    for event in &own {
        let address = event
            .port
            .as_ref()
            .map_or("", |port| &port.hardware_address);
        if !address.is_empty() && address != last_address {
            last_address = address;
            entries.extend(entry_of_event(&CardEvent {
                kind: Kind::Seen.into(),
                code: String::new(),
                text: format!("with the hardware address {address}"),
                ..event.clone()
            }));
        }
        entries.extend(entry_of_event(event));
    }
    let incidents = count_incidents(&own);
    Some(CardHistory {
        uuid: String::new(),
        serial: None,
        model: known(&port.model),
        device: id.into(),
        port: Some(port.link().into()),
        simulated: false,
        incidents,
        repeat_offender: incidents > 1,
        jobs: 0,
        failed_jobs: 0,
        events: entries.into_iter().map(|dated| dated.entry).collect(),
        measurements: Vec::new(),
    })
}
