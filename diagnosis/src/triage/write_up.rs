//! Words a finding for each lead that the ranking has picked.

use std::collections::BTreeSet;

use fleet_proto::clue::Basis;
use fleet_proto::ids::DeviceId;
use fleet_proto::{Clue, NodeHistory};

use super::context::{Context, Line};
use super::exhibits::exhibits;
use super::item::Item;
use super::leads::Lead;
use super::meanings::Weight;
use super::{advice, history};
use crate::attribution::factor;
use crate::device::known;
use crate::{Cause, Code, Component, Confidence, Finding, Property};

/// What is needed, beside a lead itself, to word its finding.
pub(super) struct WriteUp<'a> {
    pub(super) context: &'a Context<'a>,
    pub(super) histories: &'a [NodeHistory],
}

impl WriteUp<'_> {
    /// The lead's finding. The `consequences` are only quoted.
    pub(super) fn finding(&self, lead: &Lead<'_, '_>, consequences: &[&Item<'_>]) -> Finding {
        let Item { clue, meaning, .. } = lead.item;
        let grounds = || lead.grounds.iter().map(|item| item.clue);
        // A rank that only waited is the first to notice, and not the first to fail.
        let is_bare_line = meaning.is(Code::UnknownFailure) && !clue.raised;
        let is_culprit = !meaning.has(Property::OnlyWaited) && !is_bare_line;
        let mut nodes = BTreeSet::new();
        if is_culprit {
            nodes.extend(grounds().filter_map(|clue| known(&clue.node)));
        }

        let mut finding = meaning.finding_on(confidence(lead), &nodes);
        let quoted = lead.grounds.iter().chain(consequences);
        finding.evidence = exhibits(quoted.map(|item| Line {
            log: item.log,
            clue: item.clue,
        }));
        if is_culprit {
            self.name_culprits(lead, &mut finding);
        }
        advice::fit(lead.item, &mut finding);
        finding.follows = match meaning.cause {
            Cause::Hardware if finding.devices.is_empty() => vec![factor::NODE.into()],
            Cause::Hardware => vec![factor::DEVICE.into()],
            Cause::Code => vec![factor::JOB.into()],
            _ => Vec::new(),
        };
        if is_culprit && !finding.ranks.is_empty() {
            finding.summary += &who_failed_first(clue, finding.ranks.len());
        }
        match self.context.device_id(clue) {
            Some(device) => {
                finding.citing(history::circumstances(self.histories, &device, clue.at))
            }
            None => finding,
        }
    }

    /// Fills in the ranks, and for each line its card or port, or else its node.
    fn name_culprits(&self, lead: &Lead<'_, '_>, finding: &mut Finding) {
        let Item { clue, meaning, .. } = lead.item;
        let grounds = || lead.grounds.iter().map(|item| item.clue);
        let ranks: BTreeSet<_> = grounds().filter_map(|clue| clue.rank).collect();
        finding.ranks = ranks.into_iter().collect();

        let is_of_ranks = !finding.ranks.is_empty();
        let is_about_cards = meaning.cause == Cause::Hardware
            || meaning.is(Code::GpuOutOfMemory)
            || (meaning.is(Code::GpuFault) && is_of_ranks)
            || (clue.about_node && meaning.cause != Cause::Code);
        let is_about_nodes = meaning.is(Code::NodeFailed) || meaning.is(Code::PortsFailedTogether);
        if !is_about_cards && !is_of_ranks && !is_about_nodes {
            return;
        }
        // A rank's card is not to blame for its node's memory or network.
        let is_of_host = matches!(
            meaning.component,
            Some(Component::Network | Component::HostMemory | Component::Cpu)
        );
        let mut devices = BTreeSet::new();
        let mut nodes = BTreeSet::new();
        for clue in grounds() {
            let port = clue.watched_port().filter(|_| !is_about_nodes);
            match (port, self.context.device_id(clue)) {
                (Some(port), _) => devices.insert(DeviceId::port(&clue.node, port).into()),
                (None, Some(device)) if is_about_cards && !is_of_host => devices.insert(device),
                _ => nodes.insert(clue.node.as_str()),
            };
        }
        finding.devices = devices.into_iter().collect();
        let nodes_of_cards: BTreeSet<_> = finding.places().collect();
        let other_nodes = nodes.difference(&nodes_of_cards);
        finding.nodes = other_nodes.filter_map(|node| known(node)).collect();
    }
}

/// A sentence for the summary of a finding that is about `ranks` ranks.
fn who_failed_first(first: &Clue, ranks: usize) -> String {
    let Some(rank) = first.rank else {
        return String::new();
    };
    let place = match known(&first.node) {
        Some(node) => format!(", on {node},"),
        None => String::new(),
    };
    if first.about_node {
        format!(" Rank {rank} ran on that card.")
    } else if ranks > 1 {
        format!(" {ranks} ranks failed in this way, and rank {rank}{place} did so first.")
    } else {
        format!(" Rank {rank}{place} failed first.")
    }
}

/// Only a line that states a fault of the hardware outright, or a sanitizer's trace, is proof.
fn confidence(lead: &Lead<'_, '_>) -> Confidence {
    let meaning = &lead.item.meaning;
    let is_inferred = meaning.yields
        || meaning.serious_from.is_some()
        || lead
            .grounds
            .iter()
            .any(|item| item.meaning.code != meaning.code);
    let rests_on_words = lead.item.clue.basis() == Basis::Words;
    if meaning.role != Weight::Cause || rests_on_words || lead.item.is_warning() {
        Confidence::Possible
    } else if (meaning.cause == Cause::Hardware && !is_inferred)
        || meaning.is(Code::BadAccessTraced)
    {
        Confidence::Confirmed
    } else {
        Confidence::Likely
    }
}
