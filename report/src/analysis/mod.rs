//! What the formats for people say of the parts of a report that only `analyze` gives.
//!
//! Everything here is plain text, which each format lays out and escapes.

pub(crate) mod impact;
pub(crate) mod readings;
pub(crate) mod reliability;
pub(crate) mod standing;
#[cfg(test)]
mod tests;
pub(crate) mod watch_list;

pub(crate) use fleet_diagnosis::times;
use fleet_diagnosis::{Analysis, PastFault};
use fleet_proto::text::count;
use fleet_proto::{hostlist, ids};

use crate::wording::comma_list;

const MOST_CARDS_NAMED: usize = 4;

/// What stands above the past faults.
pub(crate) const PAST_FAULTS_CAPTION: &str = "These have ended, and need no action now.";

/// Says that there is a watch list or a past fault. `None` if there is neither.
pub(crate) fn besides_findings(analysis: &Analysis) -> Option<String> {
    let mut sentences = Vec::new();
    match analysis.watch_list.len() {
        0 => {}
        1 => sentences.push("1 node is on the watch list, and needs a burn-in.".into()),
        nodes => sentences.push(format!(
            "{nodes} nodes are on the watch list, and need a burn-in."
        )),
    }
    if !analysis.past_faults.is_empty() {
        let faults = count(analysis.past_faults.len(), "past fault");
        sentences.push(format!("The runs show {faults} of hardware."));
    }
    (!sentences.is_empty()).then(|| sentences.join(" "))
}

/// Names some cards and nodes. Many cards are counted, and only their nodes are named.
fn places(cards: &[String], nodes: &[String]) -> String {
    let cards = if cards.len() > MOST_CARDS_NAMED {
        let their_nodes = hostlist::fold(cards.iter().map(|card| ids::node_of(card)));
        format!("{} cards of {their_nodes}", cards.len())
    } else {
        cards.join(", ")
    };
    comma_list([cards, hostlist::fold(nodes)])
}

/// The cards and nodes that had a past fault.
pub(crate) fn past_culprits(fault: &PastFault) -> String {
    places(&fault.devices, &fault.nodes)
}

/// Says how many entries were left out of a list, if any were.
pub(crate) fn left_out(all: usize, most_shown: usize) -> Option<String> {
    let more = all.saturating_sub(most_shown);
    (more > 0).then(|| format!("And {more} more, which the JSON report lists."))
}

/// A figure with no more digits than a reader needs: "0.4", "3.2", "714".
fn figure(value: f64) -> String {
    const LEAST_SHOWN: f64 = 0.1;
    const LEAST_WITHOUT_DECIMAL: f64 = 9.95;
    if value == 0.0 {
        "0".into()
    } else if value < LEAST_SHOWN {
        format!("under {LEAST_SHOWN}")
    } else if value < LEAST_WITHOUT_DECIMAL {
        format!("{value:.1}")
    } else {
        format!("{value:.0}")
    }
}
