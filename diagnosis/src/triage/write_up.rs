//! Makes findings of the clues that the rules have picked.

use std::collections::{BTreeMap, BTreeSet};

use fleet_proto::{Clue, Log, NodeHistory, hostlist};

use super::context::Context;
use super::history;
use super::item::{Item, exhibit};
use super::meanings::Weight;
use crate::{Cause, Confidence, Exhibit, Finding};

const MOST_EXHIBITS: usize = 8;

pub struct WriteUp<'a> {
    pub context: &'a Context<'a>,
    pub histories: &'a [NodeHistory],
}

/// Lines that say the same of the same card are quoted once, with their count.
fn folded<'a>(said: impl IntoIterator<Item = (&'a Log, &'a Clue)>) -> Vec<Exhibit> {
    let mut exhibits = Vec::<Exhibit>::new();
    let mut seen = BTreeMap::<_, usize>::new();
    for (log, clue) in said {
        let key = (
            &log.name,
            &clue.code,
            &clue.values,
            &clue.pci_address,
            &clue.program,
            clue.gpu.filter(|_| clue.rank.is_none()),
        );
        match seen.get(&key) {
            Some(&index) => {
                exhibits[index].count = exhibits[index]
                    .count
                    .map(|count| count.saturating_add(clue.count))
            }
            None if exhibits.len() < MOST_EXHIBITS => {
                seen.insert(key, exhibits.len());
                exhibits.push(exhibit(log, clue));
            }
            None => {}
        }
    }
    exhibits
}

pub fn quoting<'a>(
    finding: Finding,
    said: impl IntoIterator<Item = (&'a Log, &'a Clue)>,
) -> Finding {
    Finding {
        evidence: folded(said),
        ..finding
    }
}

impl WriteUp<'_> {
    /// `grounds` say the same as `lead` or add up to it. `consequences` are only quoted.
    pub fn finding(
        &self,
        lead: &Item<'_>,
        grounds: &[&Item<'_>],
        consequences: &[&Item<'_>],
    ) -> Finding {
        let meaning = &lead.meaning;
        let inferred = meaning.yields
            || meaning.serious_from.is_some()
            || grounds.iter().any(|item| item.meaning.code != meaning.code);
        let confidence = match meaning.cause {
            _ if meaning.role != Weight::Cause => Confidence::Possible,
            Cause::Hardware if !inferred => Confidence::Confirmed,
            _ if meaning.code == "bad-access-traced" => Confidence::Confirmed,
            _ => Confidence::Likely,
        };
        let mut finding = quoting(
            meaning.finding(confidence),
            grounds
                .iter()
                .chain(consequences)
                .map(|item| (item.log, item.clue)),
        );

        let devices: BTreeSet<_> = grounds
            .iter()
            .filter_map(|item| self.context.device_id(item.clue))
            .collect();
        let nodes: BTreeSet<_> = grounds
            .iter()
            .filter_map(|item| crate::device::known(&item.clue.node))
            .collect();
        let about_cards = meaning.cause == Cause::Hardware
            || meaning.code == "gpu-out-of-memory"
            || (lead.clue.about_node && meaning.cause != Cause::Code);
        if about_cards && !devices.is_empty() {
            finding.devices = devices.into_iter().collect();
        } else if about_cards || meaning.code == "node-failed" {
            finding.nodes = nodes.iter().cloned().collect();
        }
        finding.follows = match meaning.cause {
            Cause::Hardware if finding.devices.is_empty() => vec!["node".into()],
            Cause::Hardware => vec!["device".into()],
            Cause::Code => vec!["job".into()],
            _ => Vec::new(),
        };
        if let Some(rank) = lead.clue.rank.filter(|_| meaning.role <= Weight::Symptom) {
            finding.summary += &format!(" Rank {rank} failed first.");
        }
        let place = if nodes.is_empty() {
            "all".into()
        } else {
            hostlist::fold(&nodes)
        };
        finding.next_step = finding.next_step.replace(
            "--nodes NODE",
            &format!(
                "--nodes {}",
                if place.contains('[') {
                    format!("'{place}'")
                } else {
                    place
                }
            ),
        );
        let around = self
            .context
            .device_id(lead.clue)
            .map(|device| history::circumstances(self.histories, &device, lead.clue.at));
        finding.citing(around.into_iter().flatten())
    }
}
