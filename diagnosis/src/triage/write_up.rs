//! Words a finding for each lead that the ranking has picked.

use std::collections::BTreeSet;

use fleet_proto::{Clue, NodeHistory};

use super::context::{Context, Line};
use super::history;
use super::item::Item;
use super::leads::Lead;
use super::meanings::Weight;
use crate::attribution::factor;
use crate::device::known;
use crate::{Cause, Code, Confidence, Exhibit, Finding};

/// How many different lines a finding quotes.
const MOST_EXHIBITS: usize = 8;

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
        let devices: BTreeSet<_> = grounds()
            .filter_map(|clue| self.context.device_id(clue))
            .collect();
        let nodes: BTreeSet<_> = grounds().filter_map(|clue| known(&clue.node)).collect();

        let mut finding = meaning.finding_on(confidence(lead), &nodes);
        let quoted = lead.grounds.iter().chain(consequences);
        finding.evidence = exhibits(quoted.map(|item| Line {
            log: item.log,
            clue: item.clue,
        }));
        let is_about_cards = meaning.cause == Cause::Hardware
            || meaning.is(Code::GpuOutOfMemory)
            || (clue.about_node && meaning.cause != Cause::Code);
        if is_about_cards && !devices.is_empty() {
            finding.devices = devices.into_iter().collect();
        } else if is_about_cards || meaning.is(Code::NodeFailed) {
            finding.nodes = nodes.into_iter().collect();
        }
        finding.follows = match meaning.cause {
            Cause::Hardware if finding.devices.is_empty() => vec![factor::NODE.into()],
            Cause::Hardware => vec![factor::DEVICE.into()],
            Cause::Code => vec![factor::JOB.into()],
            _ => Vec::new(),
        };
        // A rank that only timed out is the first to notice, and not the first to fail.
        if let Some(rank) = clue.rank
            && meaning.role <= Weight::Symptom
        {
            finding.summary += &format!(" Rank {rank} failed first.");
        }
        match self.context.device_id(clue) {
            Some(device) => {
                finding.citing(history::circumstances(self.histories, &device, clue.at))
            }
            None => finding,
        }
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
    if meaning.role != Weight::Cause {
        Confidence::Possible
    } else if (meaning.cause == Cause::Hardware && !is_inferred)
        || meaning.is(Code::BadAccessTraced)
    {
        Confidence::Confirmed
    } else {
        Confidence::Likely
    }
}

/// Quotes lines. Those that say the same of the same card are quoted once, with their count.
pub(super) fn exhibits<'a>(lines: impl IntoIterator<Item = Line<'a>>) -> Vec<Exhibit> {
    let mut quoted: Vec<(Line<'a>, u64)> = Vec::new();
    for line in lines {
        if let Some((_, count)) = quoted
            .iter_mut()
            .find(|(first, _)| says_the_same(*first, line))
        {
            *count = count.saturating_add(line.clue.count);
            continue;
        }
        let is_quoted_already = quoted.iter().any(|(first, _)| ends_in(*first, line));
        if quoted.len() < MOST_EXHIBITS && !is_quoted_already {
            quoted.push((line, line.clue.count));
        }
    }
    quoted
        .into_iter()
        .map(|(line, count)| exhibit(line, count))
        .collect()
}

fn says_the_same(left: Line<'_>, right: Line<'_>) -> bool {
    // Each rank names its own card, and all of them failing alike is one piece of news.
    let card = |clue: &Clue| if clue.rank.is_some() { None } else { clue.gpu };
    left.log.name == right.log.name
        && left.clue.code == right.clue.code
        && left.clue.pci_address == right.clue.pci_address
        && left.clue.program == right.clue.program
        && card(left.clue) == card(right.clue)
        && left
            .clue
            .signature_values()
            .eq(right.clue.signature_values())
}

/// Whether `traceback` opens a traceback whose exception is the other line.
fn ends_in(traceback: Line<'_>, other: Line<'_>) -> bool {
    traceback.log.name == other.log.name
        && traceback.clue.exception() == Some((other.clue.line, &other.clue.text))
}

fn exhibit(Line { log, clue }: Line<'_>, count: u64) -> Exhibit {
    // The first line of a traceback says nothing, and its exception does.
    let (line, text) = clue.exception().unwrap_or((clue.line, &clue.text));
    Exhibit {
        text: text.into(),
        file: Some(log.name.clone()),
        line: (line > 0).then_some(line),
        count: Some(count),
        time: exact_time(clue),
    }
}

/// The clue's time, if its log gives both the year and the zone.
fn exact_time(clue: &Clue) -> Option<String> {
    let at = clue.at?;
    if !at.zone_known || at.year_missing {
        return None;
    }
    let unix_ms = at.unix_ms?.try_into().ok()?;
    Some(crate::timestamp(unix_ms))
}
