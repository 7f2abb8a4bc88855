//! Goes over all nodes and cards for one symptom, and follows the strongest lead first.
//!
//! The runs that a fault explains are then taken from the others. So the nodes that only shared
//! wide jobs with a bad one are left with nothing against them.

use std::cell::OnceCell;
use std::cmp::Ordering;
use std::collections::BinaryHeap;

use foldhash::HashMap;

use super::course::{Course, Since};
use super::users::Users;
use super::votes::Totals;
use super::{Culprit, Doubt, Fault, Symptom, Testimony, spells};
use crate::analysis::runs::Runs;
use crate::attribution::{Count, Mark};

/// A fault is proven at odds of 100 to 1, as a log, once the search is paid for. Few sound fleets
/// come near that bound, and a proven fault has more tests to pass.
pub(super) const PROVEN: f64 = 4.6;
/// From these odds on, a place is worth a burn-in.
const WORTH_WATCHING: f64 = 0.5;
/// Nothing is made of fewer runs with the symptom than this.
const FEWEST_HITS: usize = 2;
/// The runs in a window, weighed by themselves, gain less than this.
const GAIN_FROM_WEIGHING_AGAIN: f64 = 4.0;

/// The case against one node or card.
pub(super) struct Lead {
    pub(super) node: Mark,
    pub(super) place: Mark,
    /// The log of the odds for a fault, less the price of having searched for it.
    pub(super) score: f64,
    /// Its runs while the fault lasted.
    pub(super) runs: Vec<u32>,
    pub(super) course: Course,
}

/// The search for the faults with one symptom.
pub(in crate::analysis) struct Scan<'a> {
    pub(super) runs: &'a Runs<'a>,
    pub(super) testimony: &'a dyn Testimony,
    /// The cards that have a fault on record.
    suspects: &'a [Mark],
    cards_by_node: HashMap<Mark, Vec<Mark>>,
    /// For each run, whether a fault has taken it.
    is_taken: Vec<bool>,
    /// For each label's mark, the runs that passed or had the symptom.
    pub(super) by_label: Vec<Count>,
    /// The same for all runs.
    pub(super) in_all: Count,
    /// The log of the seconds that a run takes to pass on the median node, if runs have lengths.
    pub(super) usual_log_length: OnceCell<Option<f64>>,
    /// Worked out when a fault is first proven.
    pub(super) users: OnceCell<Users<'a>>,
}

impl<'a> Scan<'a> {
    pub(in crate::analysis) fn new(
        runs: &'a Runs<'a>,
        testimony: &'a dyn Testimony,
        suspects: &'a [Mark],
    ) -> Self {
        let mut cards_by_node = HashMap::<Mark, Vec<Mark>>::default();
        for card in runs.table.devices() {
            if let Some(node) = runs.node_of(card) {
                cards_by_node.entry(node).or_default().push(card);
            }
        }
        let mut scan = Self {
            runs,
            testimony,
            suspects,
            cards_by_node,
            is_taken: vec![false; runs.len()],
            by_label: Vec::new(),
            in_all: Count::default(),
            usual_log_length: OnceCell::new(),
            users: OnceCell::new(),
        };
        scan.count_labels();
        scan
    }

    /// Every fault, proven or not.
    pub(in crate::analysis) fn faults(&mut self) -> Vec<Fault> {
        let nodes = self.runs.table.nodes();
        let mut leads: BinaryHeap<Lead> = nodes.filter_map(|node| self.best_lead(node)).collect();
        let mut faults = Vec::new();
        while let Some(lead) = leads.pop() {
            let node = lead.node;
            let is_stale = lead.runs.iter().any(|&run| self.is_taken[run as usize]);
            if !is_stale {
                let found = self.follow(&lead);
                let takes_nothing = found.iter().all(|fault| fault.runs.is_empty());
                for fault in &found {
                    self.take_runs(fault);
                }
                faults.extend(found);
                if lead.score < PROVEN || takes_nothing {
                    continue;
                }
            }
            // The node may have another bad card, or have failed again after a repair.
            leads.extend(self.best_lead(node));
        }
        spells::join(self.runs, faults)
    }

    fn take_runs(&mut self, fault: &Fault) {
        let mut taken = fault.runs.clone();
        if fault.culprit.card().is_some() && fault.doubt.is_none() {
            // The node's runs that name no card may have had this one, and must not blame the node.
            let mut of_node = self.open_runs_during(fault.node, &fault.runs);
            of_node.retain(|&run| self.runs.cards_of(run).is_empty());
            taken.extend(of_node);
        }
        for run in taken {
            self.is_taken[run as usize] = true;
        }
    }

    /// Whether some of a place's runs prove a lasting fault, such as those in which it was hot.
    pub(in crate::analysis) fn proves(&self, place: Mark, is_chosen: impl Fn(u32) -> bool) -> bool {
        let is_node = self.runs.table.nodes().contains(&place);
        let node = self.runs.node_of(place);
        // A lead that fell short has taken these runs, and they may still prove a narrower fault.
        let mut chosen = self.runs.on(place).to_vec();
        chosen.retain(|&run| self.testimony.is_tested_by(run) && is_chosen(run));
        let lead = node.and_then(|node| self.lead(node, place, chosen));
        lead.is_some_and(|lead| {
            let culprit = if is_node {
                Culprit::Node
            } else {
                Culprit::Card(place)
            };
            let fault = self.fault(&lead, culprit, lead.runs.clone());
            fault.doubt.is_none() && !fault.is_over
        })
    }

    pub(in crate::analysis) fn has_fault_on_record(&self, card: Mark) -> bool {
        self.suspects.contains(&card)
    }

    /// The cards of a node. A crash is never one card's.
    pub(super) fn cards_in(&self, node: Mark) -> &[Mark] {
        match self.cards_by_node.get(&node) {
            Some(cards) if self.testimony.symptom() != Symptom::Crash => cards,
            _ => &[],
        }
    }

    /// The runs of a place that show something, and that no fault has taken.
    pub(super) fn open_runs(&self, place: Mark) -> Vec<u32> {
        let is_open = |&run: &u32| !self.is_taken[run as usize] && self.testimony.is_tested_by(run);
        self.runs
            .on(place)
            .iter()
            .copied()
            .filter(is_open)
            .collect()
    }

    /// Those of them that ended from the first to the last of some other runs.
    pub(super) fn open_runs_during(&self, place: Mark, others: &[u32]) -> Vec<u32> {
        let span = self.runs.time_of(others.first())..=self.runs.time_of(others.last());
        let mut listed = self.open_runs(place);
        listed.retain(|&run| span.contains(&self.runs.get(run).time));
        listed
    }

    pub(super) fn totals(&self, place: Mark, listed: &[u32]) -> Totals {
        self.testimony.votes(place, listed).totals()
    }

    /// The stronger of the cases against a node as a whole, and against each of its cards.
    fn best_lead(&self, node: Mark) -> Option<Lead> {
        let of_node = self.open_runs(node);
        let node_runs = of_node.len();
        let mut best = self.lead(node, node, of_node);
        for &card in self.cards_in(node) {
            let of_card = self.open_runs(card);
            let says_no_more = of_card.len() == node_runs && !self.suspects.contains(&card);
            if !says_no_more {
                best = best.max(self.lead(node, card, of_card));
            }
        }
        best.or_else(|| self.lead_by_hours(node))
    }

    /// A place on the watch list for a node whose failures would be proof if each hour counted.
    ///
    /// A table of a few days and a few users has too few witnesses for any other lead.
    fn lead_by_hours(&self, node: Mark) -> Option<Lead> {
        let runs = self.open_runs(node);
        let score = self.testimony.log_odds_by_hours(node, &runs)? - self.search_cost(node);
        (score >= PROVEN).then_some(Lead {
            node,
            place: node,
            score: WORTH_WATCHING,
            runs,
            course: Course::Lasting,
        })
    }

    /// The case that these runs make against a place, if it is worth watching.
    fn lead(&self, node: Mark, place: Mark, listed: Vec<u32>) -> Option<Lead> {
        let hits = listed
            .iter()
            .filter(|&&run| self.testimony.is_hit(run, place));
        if hits.take(FEWEST_HITS).count() < FEWEST_HITS {
            return None;
        }
        let votes = self.testimony.votes(place, &listed);
        let window = if self.runs.has_times {
            votes.best_window()
        } else {
            votes.whole_window()
        };
        let cost = window.cost + self.search_cost(place);
        let estimate = votes.totals_of(&window.witnesses).log_odds() - cost;
        if estimate + GAIN_FROM_WEIGHING_AGAIN < WORTH_WATCHING {
            return None;
        }
        let mut runs = votes.runs_of(&window.witnesses);
        let score = self.testimony.log_odds(place, &runs) - cost;
        if score < WORTH_WATCHING {
            return None;
        }
        if window.witnesses.start > 0 {
            // The first witnesses may have begun before the fault did.
            let first_hit = runs
                .iter()
                .position(|&run| self.testimony.is_hit(run, place));
            runs.drain(..first_hit.unwrap_or(0));
        }
        let later = votes.runs_of(&(window.witnesses.end..votes.witnesses()));
        let since = Since {
            during: runs,
            later,
            sound_since: window.sound_since,
        };
        let (course, runs) = if self.runs.has_times {
            self.course(place, since)
        } else {
            (Course::Lasting, since.during)
        };
        Some(Lead {
            node,
            place,
            score,
            runs,
            course,
        })
    }

    /// The log of the number of places like it that were searched. Nodes and cards share the prior
    /// evenly, and the cards with a fault on record have as much as all cards.
    pub(super) fn search_cost(&self, place: Mark) -> f64 {
        let table = self.runs.table;
        let like_it = if self.suspects.contains(&place) {
            self.suspects.len()
        } else if table.nodes().contains(&place) {
            table.nodes().len()
        } else {
            table.devices().len()
        };
        (2.0 * like_it as f64).ln()
    }

    /// The faults behind a lead: one, or one for each of several cards.
    fn follow(&self, lead: &Lead) -> Vec<Fault> {
        let fault_of = |culprit: Culprit| {
            let place = culprit.card().unwrap_or(lead.node);
            let runs = if place == lead.place {
                lead.runs.clone()
            } else {
                self.open_runs_during(place, &lead.runs)
            };
            self.fault(lead, culprit, runs)
        };
        self.culprits(lead).into_iter().map(fault_of).collect()
    }

    fn fault(&self, lead: &Lead, culprit: Culprit, runs: Vec<u32>) -> Fault {
        let mut fault = Fault {
            symptom: self.testimony.symptom(),
            node: lead.node,
            culprit,
            doubt: None,
            is_over: lead.course == Course::Over,
            score: lead.score,
            runs,
            hits: Vec::new(),
            tally: Default::default(),
            rivals: Vec::new(),
            hot_from: None,
        };
        let place = fault.place();
        let listed = fault.runs.iter().copied();
        fault.hits = listed
            .filter(|&run| self.testimony.is_hit(run, place))
            .collect();
        fault.tally = self.testimony.tally(place, &fault.runs);
        fault.doubt = if lead.score < PROVEN {
            Some(Doubt::TooFewWitnesses)
        } else if lead.course == Course::PerhapsOver {
            Some(Doubt::PerhapsOver)
        } else {
            fault.rivals = self.rival_places(&fault);
            self.doubt(&fault)
        };
        fault.hot_from = self.hot_from(&fault);
        fault
    }
}

impl Ord for Lead {
    fn cmp(&self, other: &Self) -> Ordering {
        let by_score = self.score.total_cmp(&other.score);
        by_score.then(other.place.cmp(&self.place))
    }
}

impl PartialOrd for Lead {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Lead {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Lead {}
