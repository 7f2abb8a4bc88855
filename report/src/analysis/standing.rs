//! What the report concludes of each node and card, to be shown beside its raw failure rate.
//!
//! A sound node that took one user's retries can have the highest rate of all, so a rate must
//! not be shown as if it were a verdict.

use std::collections::HashMap;
use std::fmt;

use fleet_diagnosis::{Rate, Report, Verb};
use fleet_proto::ids;

use crate::wording::{self, RATE_HEADER};

/// What stands above the failure rates of `analyze`.
pub(crate) const RATES_CAVEAT: &str = "These count every run, retries included, so a sound node \
    that took one user's failing jobs can come first. Act on the findings, not on these rates.";

/// The titles of the columns that [`Standings::rate_cells`] fills.
pub(crate) const HEADER: [&str; 5] = {
    let [factor, value, failed, interval] = RATE_HEADER;
    [factor, value, failed, interval, "Conclusion"]
};

/// Where the report names a node or a card. The gravest is first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Standing {
    /// In the finding with that number.
    Finding(usize),
    Watched,
    PastFault,
    NotBlamed,
}

impl fmt::Display for Standing {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Finding(number) => write!(out, "see finding {number}"),
            Self::Watched => out.write_str("see watch list"),
            Self::PastFault => out.write_str("see past faults"),
            Self::NotBlamed => out.write_str("not blamed"),
        }
    }
}

/// An index of the nodes and cards that a report names.
#[derive(Default)]
pub(crate) struct Standings<'a> {
    /// By a card's id or a node's name.
    named: HashMap<&'a str, Standing>,
    /// By the name of a node whose card is named.
    of_its_cards: HashMap<&'a str, Standing>,
}

impl<'a> Standings<'a> {
    /// `None` unless the report is of `analyze`. The rates of an experiment have no retries.
    pub fn of(report: &'a Report) -> Option<Self> {
        if report.kind != Verb::Analyze {
            return None;
        }
        let mut standings = Self::default();
        for (number, finding) in (1..).zip(&report.findings) {
            standings.add(&finding.devices, &finding.nodes, Standing::Finding(number));
        }
        if let Some(analysis) = &report.analysis {
            for watched in &analysis.watch_list {
                let whole_node = watched.devices.is_empty().then_some(&watched.node);
                standings.add(&watched.devices, whole_node, Standing::Watched);
            }
            for fault in &analysis.past_faults {
                standings.add(&fault.devices, &fault.nodes, Standing::PastFault);
            }
        }
        Some(standings)
    }

    /// What is named twice keeps its first standing.
    fn add(
        &mut self,
        devices: &'a [String],
        nodes: impl IntoIterator<Item = &'a String>,
        standing: Standing,
    ) {
        for name in devices.iter().chain(nodes) {
            self.named.entry(name).or_insert(standing);
        }
        for device in devices {
            let node = ids::node_of(device);
            self.of_its_cards.entry(node).or_insert(standing);
        }
    }

    /// A card shares the standing of its node, and a node that of its cards.
    pub fn of_place(&self, name: &str) -> Standing {
        let own = self.named.get(name);
        let of_its_node = self.named.get(ids::node_of(name));
        let of_its_cards = self.of_its_cards.get(name);
        let gravest = [own, of_its_node, of_its_cards].into_iter().flatten().min();
        gravest.copied().unwrap_or(Standing::NotBlamed)
    }

    /// `None` unless the rate is that of a node or a card.
    pub fn of_rate(&self, rate: &Rate) -> Option<Standing> {
        matches!(&*rate.factor, "node" | "device").then(|| self.of_place(&rate.value))
    }

    /// A failure rate as a row of a table, with the standing of its node or card.
    pub fn rate_cells(&self, rate: &Rate) -> [String; 5] {
        let [factor, value, failed, interval] = wording::rate_cells(rate);
        let standing = wording::or_blank(self.of_rate(rate));
        [factor, value, failed, interval, standing]
    }
}
