//! Finds the nodes and cards that fail more than their runs would lead one to expect.
//!
//! Each symptom has a [`Testimony`], which turns a place's runs into `votes`. `scan` follows the
//! strongest leads, `culprit` tells a card from its node, `doubts` tries to break each case, and
//! `write_up` words what is left.

mod course;
mod crashes;
mod culprit;
mod doubts;
mod failures;
mod figures;
mod jury;
mod scan;
mod scatter;
mod spells;
mod together;
mod unknown_ends;
mod users;
mod votes;
mod work;
mod write_up;

use fleet_proto::outcome::Result as RunResult;

pub(super) use self::course::LONG_QUIET;
pub(super) use self::crashes::Crashes;
pub(super) use self::failures::Failures;
pub(super) use self::scan::Scan;
pub(super) use self::together::{SharedOnset, take_shared_onsets};
use self::votes::{Totals, Votes};
pub(super) use self::write_up::Wording;
use super::expectation::Event;
use super::runs::{Run, Runs};
use crate::attribution::{Count, Mark};

/// Odds of 20 to 1, as a log, tell one culprit from another once a fault is proven.
const TOLD_APART: f64 = 3.0;

/// How a fault shows. Each is tested by itself.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Symptom {
    Failure,
    Timeout,
    Crash,
}

impl Symptom {
    fn befell(self, run: &Run) -> bool {
        match self {
            Self::Failure => Event::Failure.befell(run),
            Self::Timeout => Event::Timeout.befell(run),
            Self::Crash => run.crashed(),
        }
    }

    /// One run if it passed or had the symptom, and none otherwise.
    pub(super) fn count(self, run: &Run) -> Count {
        if self.befell(run) || run.result == RunResult::Pass {
            Count::of_one(self.befell(run))
        } else {
            Count::default()
        }
    }
}

/// What the runs of a node or a card say about one symptom. Lists of runs have the earliest first.
pub(super) trait Testimony {
    fn symptom(&self) -> Symptom;

    /// Whether the run shows anything about the symptom.
    fn is_tested_by(&self, run: u32) -> bool;

    /// One run if it is tested and passed or had the symptom, and none otherwise.
    fn count_of(&self, runs: &Runs<'_>, run: u32) -> Count {
        if self.is_tested_by(run) {
            self.symptom().count(runs.get(run))
        } else {
            Count::default()
        }
    }

    /// Whether the run had the symptom, and that place could be the reason.
    fn is_hit(&self, run: u32, place: Mark) -> bool;

    /// The votes of some of the tested runs on a place.
    fn votes(&self, place: Mark, listed: &[u32]) -> Votes;

    /// The log of the odds that the same runs give for a fault.
    fn log_odds(&self, place: Mark, listed: &[u32]) -> f64 {
        self.votes(place, listed).totals().log_odds()
    }

    /// What the bare number of witnesses with the symptom says, where that means anything.
    fn totals_by_number(&self, _place: Mark, _listed: &[u32]) -> Option<Totals> {
        None
    }

    /// The log of the odds if each hour were a witness, where that means anything.
    fn log_odds_by_hours(&self, _place: Mark, _listed: &[u32]) -> Option<f64> {
        None
    }

    /// Whether runs are plainly tied in ways that the table gives no means to count.
    fn hides_repeats(&self) -> bool {
        false
    }

    /// What the same runs come to, counted by witness.
    fn tally(&self, place: Mark, listed: &[u32]) -> Tally;

    /// Whether the fault that fits the runs best is too mild to act on.
    fn is_mild(&self, totals: &Totals, tally: &Tally) -> bool;

    /// The runs that are left if the `lost` ones are not believed.
    fn without(&self, listed: &[u32], is_lost: &dyn Fn(u32) -> bool) -> Vec<u32> {
        let listed = listed.iter().copied();
        listed.filter(|&run| !is_lost(run)).collect()
    }
}

/// Runs counted by witness. One whose runs ended differently counts in part.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    witnesses: usize,
    /// How many had the symptom.
    seen: f64,
    /// How many would have it on a sound node.
    expected: f64,
}

impl Tally {
    /// The witnesses as if each were one run.
    fn count(self) -> Count {
        Count {
            runs: self.witnesses as u32,
            failed: self.seen.round() as u32,
        }
    }
}

/// The hardware that a fault points to, within one node.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Culprit {
    Node,
    Card(Mark),
    /// Some of its cards, which always ran together.
    CardsTogether,
    /// That card or its whole node: the other cards ran too little to tell.
    CardOrNode(Mark),
}

impl Culprit {
    /// The card that is singled out, if one is.
    fn card(self) -> Option<Mark> {
        match self {
            Self::Card(card) | Self::CardOrNode(card) => Some(card),
            Self::Node | Self::CardsTogether => None,
        }
    }
}

/// Why hardware is not blamed, though the failures gather on it.
#[derive(Clone, PartialEq)]
pub(super) enum Doubt {
    /// The odds are short of proof.
    TooFewWitnesses,
    /// It fails more often than it should, but not by much.
    Mild,
    /// Later runs suggest that it has ended, and are too few to show it.
    PerhapsOver,
    /// Failures come in bursts all over the table, which does not say whose they are, or when.
    HiddenRepeats,
    /// It has always failed more, and the table does not say whether its runs are longer or shorter.
    NoLengths,
    /// Its crashed runs have only their starts, so they may have met far fewer crashes.
    NoEnds,
    /// The case does not survive the loss of its worst hour.
    OneHour,
    /// The case does not survive the loss of this user.
    OneUser(Mark),
    /// The case does not survive the loss of the users who ran nowhere else.
    OwnUsers,
    /// Its users failed as often on other nodes meanwhile.
    UsersFailElsewhere,
    /// The case does not survive the loss of this job.
    OneJob(Mark),
    /// Other nodes or cards would explain the same failures.
    RanWith,
    /// So would this label, such as a driver or a partition, which little else has.
    Label(Mark),
    /// Its runs are much shorter or longer than others, so it gets another sort of work.
    OtherWork,
}

/// Another node, or a card of one, that shared most of a fault's failed runs.
pub(super) struct Rival {
    place: Mark,
    /// The log of the odds that the fault is the culprit's, and not this one's.
    odds_against: f64,
}

/// A node or a card on which a symptom gathers.
pub(super) struct Fault {
    pub(super) symptom: Symptom,
    pub(super) node: Mark,
    pub(super) culprit: Culprit,
    /// `None` if the fault is proven.
    pub(super) doubt: Option<Doubt>,
    /// Whether later runs show that it has ended.
    pub(super) is_over: bool,
    /// The log of the odds for it, less the price of having searched for it.
    pub(super) score: f64,
    /// The culprit's runs while it lasted, the earliest first.
    pub(super) runs: Vec<u32>,
    /// Those of them that had the symptom.
    pub(super) hits: Vec<u32>,
    pub(super) tally: Tally,
    /// Those that are not ruled out.
    rivals: Vec<Rival>,
    /// The temperature from which a card fails, if it does only when hot.
    pub(super) hot_from: Option<Mark>,
}

impl Fault {
    /// The card if one is singled out, or else the node.
    pub(super) fn place(&self) -> Mark {
        self.culprit.card().unwrap_or(self.node)
    }

    /// Whether its failures are accounted for, so that no job or label should be blamed for them.
    pub(super) fn explains_its_runs(&self) -> bool {
        matches!(
            self.doubt,
            None | Some(Doubt::OwnUsers | Doubt::OneUser(_) | Doubt::OneJob(_) | Doubt::RanWith)
        )
    }
}
