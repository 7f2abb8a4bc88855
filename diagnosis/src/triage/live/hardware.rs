//! What the cards and the network ports of a job's nodes showed.

use std::collections::BTreeMap;

use fleet_proto::ending::Kind;
use fleet_proto::ids::{self, DeviceId};
use fleet_proto::{CardSnapshot, Ending, NetworkPort, NodeSnapshot, text};

use super::jobs::{Job, Member};
use crate::{LiveCard, LiveNode, LivePort};

/// A card that waits in a collective runs a kernel all the time, and one that was given no work
/// runs none. These are the shares of the time, in percent, that count as each.
const WAITING_PERCENT: u32 = 90;
const IDLE_PERCENT: u32 = 5;

/// A port of one of the job's nodes that is not as it should be.
pub(super) struct PortTrouble<'a> {
    pub node: &'a str,
    /// It has no link, or lost it during the look. Otherwise it only counted errors.
    pub is_down: bool,
    pub text: String,
}

/// Why a card could not be read, unless that was fleetctl's own failure.
pub(super) fn own_failure(card: &CardSnapshot) -> Option<&Ending> {
    let failure = card.failure.as_ref()?;
    matches!(failure.kind(), Kind::CardLost | Kind::NoTelemetry).then_some(failure)
}

pub(super) fn describe_nodes(nodes: &[NodeSnapshot]) -> Vec<LiveNode> {
    let describe = |node: &NodeSnapshot| {
        let cards = node.cards.iter().map(|card| describe_card(node, card));
        let ports = node.ports.iter().map(|port| describe_port(node, port));
        LiveNode {
            name: node.node.clone(),
            cards: cards.collect(),
            ports: ports.collect(),
        }
    };
    let taken = nodes.iter().filter(|node| node.was_taken());
    taken.map(describe).collect()
}

fn describe_card(node: &NodeSnapshot, card: &CardSnapshot) -> LiveCard {
    let reading = card.reading.unwrap_or_default();
    let usage = reading.usage.unwrap_or_default();
    LiveCard {
        id: ids::gpu(&node.node, card.index),
        utilization_percent: usage.utilization_percent,
        temperature_c: reading.temperature_c,
        power_w: reading.power_w,
        used_mib: usage.used_mib,
        problem: card.failure.as_ref().map(|failure| failure.detail.clone()),
    }
}

fn describe_port(node: &NodeSnapshot, port: &NetworkPort) -> LivePort {
    let counters = port.counters.unwrap_or_default();
    LivePort {
        id: DeviceId::port(&node.node, &port.name).into(),
        up: port.up,
        errors: counters.errors,
        link_downs: counters.link_downs,
        retransmissions: counters.retransmissions,
    }
}

fn cards_of(member: &Member<'_>) -> impl Iterator<Item = LiveCard> {
    let cards = member.node.cards.iter();
    let own = cards.filter(|card| member.process.gpus.contains(&card.index));
    own.map(|card| describe_card(member.node, card))
}

/// The share of the time in which its busiest card ran a kernel.
fn utilization(member: &Member<'_>) -> Option<u32> {
    let shares = cards_of(member).filter_map(|card| card.utilization_percent);
    shares.max()
}

/// The few processes whose cards are idle, if those of all the others are at full load.
pub(super) fn with_idle_cards<'a>(job: &Job<'a>) -> Vec<Member<'a>> {
    let is_idle = |member: &Member<'_>| utilization(member).is_some_and(|own| own <= IDLE_PERCENT);
    let waits = |member: &Member<'_>| utilization(member) >= Some(WAITING_PERCENT);
    let (idle, others): (Vec<_>, Vec<_>) = job.members.iter().copied().partition(is_idle);
    if idle.len() <= others.len() && others.iter().all(waits) {
        idle
    } else {
        Vec::new()
    }
}

/// A line of evidence for each card of the process.
pub(super) fn card_lines(member: &Member<'_>) -> impl Iterator<Item = String> {
    cards_of(member).filter_map(|card| {
        let figures = [
            card.utilization_percent.map(|own| format!("{own}% busy")),
            card.temperature_c.map(|celsius| format!("{celsius} C")),
            card.power_w.map(|watts| format!("{watts} W")),
        ];
        let figures: Vec<_> = figures.into_iter().flatten().collect();
        (!figures.is_empty()).then(|| format!("{}: {}", card.id, figures.join(", ")))
    })
}

/// A port that is down counts only if it is up on most of the job's nodes, since many are unused.
pub(super) fn port_troubles<'a>(job: &Job<'a>) -> Vec<PortTrouble<'a>> {
    let nodes = || job.parts.iter().map(|part| part.node);
    let mut up_by_name = BTreeMap::<_, usize>::new();
    for port in nodes().flat_map(|node| &node.ports).filter(|port| port.up) {
        *up_by_name.entry(&port.name).or_default() += 1;
    }
    let mut troubles = Vec::new();
    for node in nodes() {
        for port in &node.ports {
            let up_elsewhere = up_by_name.get(&port.name).copied().unwrap_or(0);
            let counters = port.counters.unwrap_or_default();
            let (is_down, news) = if !port.up && 2 * up_elsewhere >= job.parts.len() {
                let others = text::count(up_elsewhere, "other node");
                (true, format!("has no link, and has one on {others}"))
            } else if counters.link_downs > Some(0) {
                (true, "lost its link during the look".into())
            } else if let Some(errors @ 1..) = counters.errors {
                let errors = text::count(errors, "error");
                (false, format!("counted {errors} during the look"))
            } else {
                continue;
            };
            troubles.push(PortTrouble {
                node: &node.node,
                is_down,
                text: format!("{} {news}", DeviceId::port(&node.node, &port.name)),
            });
        }
    }
    troubles
}

/// A sentence on the job's cards and one on its nodes' ports, where it has any.
pub(super) fn overview(job: &Job<'_>) -> Vec<String> {
    let mut sentences = Vec::new();
    let shares = || job.members.iter().filter_map(utilization);
    match (shares().min(), shares().max()) {
        (Some(least), Some(most)) if least < most => {
            sentences.push(format!("Its GPUs are from {least}% to {most}% busy."));
        }
        (Some(share), _) => sentences.push(format!("Its GPUs are {share}% busy.")),
        _ => {}
    }
    let has_ports = job.parts.iter().any(|part| !part.node.ports.is_empty());
    match &port_troubles(job)[..] {
        [] if has_ports && job.parts.len() > 1 => {
            sentences.push("No port of its nodes lost its link or counted errors.".into());
        }
        [] => {}
        [only] => sentences.push(format!("Port {}.", only.text)),
        [first, more @ ..] => {
            let more = text::count(more.len(), "more port");
            sentences.push(format!("Port {}, and {more} had trouble.", first.text));
        }
    }
    sentences
}
