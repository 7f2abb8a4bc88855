//! The votes of crashes on whether a node goes down more often than others do.
//!
//! A crash counts once, however many runs it ended, and against the hours for which the node was
//! busy. Under a wide job any of its nodes may have been the one, so it says less of each.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::votes::{Totals, Votes};
use super::{Symptom, Tally, Testimony};
use crate::analysis::busy::BusyTime;
use crate::analysis::crash_list::CrashList;
use crate::analysis::runs::Runs;
use crate::attribution::Mark;

/// How many times the usual rate of crashes a fault may add.
const ADDED_RATES: [f64; 8] = [3.0, 8.0, 20.0, 50.0, 120.0, 300.0, 800.0, 2000.0];

/// The testimony on crashes.
pub(in crate::analysis) struct Crashes<'a> {
    runs: &'a Runs<'a>,
    left_out: &'a [bool],
    list: CrashList,
    /// By node.
    records: HashMap<Mark, Record>,
    /// Of all nodes together.
    fleet: Record,
}

/// Some crashes, and the busy time that they came in.
#[derive(Clone, Copy, Default)]
struct Record {
    crashes: f64,
    hours: f64,
}

/// Some of a node's busy time, and the crash that it ended with.
struct Spell {
    hours: f64,
    /// How many nodes that crash may have been. 0 if there was none.
    suspects: usize,
}

impl<'a> Crashes<'a> {
    /// `left_out` tells for each run whether to disregard it.
    pub(in crate::analysis) fn new(runs: &'a Runs<'a>, left_out: &'a [bool]) -> Self {
        let mut all = Self {
            runs,
            left_out,
            list: CrashList::find(runs, |run| !left_out[run as usize]),
            records: HashMap::default(),
            fleet: Record::default(),
        };
        if all.count() == 0 {
            return all;
        }
        for node in runs.table.nodes() {
            let listed = runs.on(node).iter().copied();
            let tested: Vec<u32> = listed.filter(|&run| all.is_tested_by(run)).collect();
            let record = Record::of(&all.spells(node, &tested));
            all.records.insert(node, record);
            all.fleet.hours += record.hours;
        }
        all.fleet.crashes = all.count() as f64;
        all
    }

    /// How many crashes there were.
    pub(in crate::analysis) fn count(&self) -> usize {
        self.list.count()
    }

    /// A spell for each run: the time for which it alone, of those up to it, kept the node busy.
    fn spells(&self, node: Mark, listed: &[u32]) -> Vec<Spell> {
        let mut busy = BusyTime::default();
        let mut counted = BTreeSet::new();
        let mut spells = Vec::with_capacity(listed.len());
        for &number in listed {
            let run = self.runs.get(number);
            // Without lengths, every run is taken to be as long as any other.
            let hours = if self.runs.has_lengths {
                busy.add(run)
            } else {
                1.0
            };
            let crash = self.list.of_run(number);
            let crash = crash.filter(|_| self.is_hit(number, node));
            let suspects = match crash {
                Some(crash) if counted.insert(crash) => self.list.suspects(crash).len(),
                _ => 0,
            };
            spells.push(Spell { hours, suspects });
        }
        spells
    }

    /// The crashes that cannot have been this node's, and the busy time of all others.
    fn elsewhere(&self, node: Mark) -> Record {
        let own = self.records.get(&node).copied().unwrap_or_default();
        Record {
            crashes: self.fleet.crashes - own.crashes,
            hours: (self.fleet.hours - own.hours).max(0.0),
        }
    }
}

impl Spell {
    /// How much likelier its crash is if the node adds that many times the usual rate, as a log.
    fn log_odds_of_crash(&self, added: f64) -> f64 {
        match self.suspects {
            0 => 0.0,
            suspects => (added / suspects as f64).ln_1p(),
        }
    }
}

impl Record {
    fn of(spells: &[Spell]) -> Self {
        Self {
            crashes: spells.iter().filter(|spell| spell.suspects > 0).count() as f64,
            hours: spells.iter().map(|spell| spell.hours).sum(),
        }
    }
}

impl Testimony for Crashes<'_> {
    fn symptom(&self) -> Symptom {
        Symptom::Crash
    }

    fn is_tested_by(&self, run: u32) -> bool {
        self.runs.get(run).time.is_some() && !self.left_out[run as usize]
    }

    fn is_hit(&self, run: u32, place: Mark) -> bool {
        let crash = self.list.of_run(run);
        crash.is_some_and(|crash| self.list.suspects(crash).binary_search(&place).is_ok())
    }

    fn votes(&self, place: Mark, listed: &[u32]) -> Votes {
        let spells = self.spells(place, listed);
        let elsewhere = self.elsewhere(place);
        let usual_rate = (elsewhere.crashes + 1.0) / elsewhere.hours.max(1.0);
        let mut log_odds = Vec::with_capacity(ADDED_RATES.len() * spells.len());
        for spell in &spells {
            let vote =
                |added: f64| spell.log_odds_of_crash(added) - added * usual_rate * spell.hours;
            log_odds.extend(ADDED_RATES.map(vote));
        }
        let runs = listed.iter().copied().zip(0..).collect();
        Votes::new(ADDED_RATES.len(), log_odds, runs)
    }

    /// The votes take the usual rate as known, though it may rest on very few crashes. These odds
    /// are of where the crashes fell, given how many there were in all, and so need no rate.
    fn log_odds(&self, place: Mark, listed: &[u32]) -> f64 {
        let spells = self.spells(place, listed);
        let here = Record::of(&spells);
        let elsewhere = self.elsewhere(place);
        let all_crashes = here.crashes + elsewhere.crashes;
        // An hour is the least, or a node that crashes as each run starts would have no time at all.
        let hours = here.hours.max(1.0);
        let share_of_hours = hours / (hours + elsewhere.hours);
        let total = |added: f64| {
            let of_crashes: f64 = spells
                .iter()
                .map(|spell| spell.log_odds_of_crash(added))
                .sum();
            of_crashes - all_crashes * (added * share_of_hours).ln_1p()
        };
        Totals::new(ADDED_RATES.map(total).into()).log_odds()
    }

    fn tally(&self, place: Mark, listed: &[u32]) -> Tally {
        let spells = self.spells(place, listed);
        let here = Record::of(&spells);
        let elsewhere = self.elsewhere(place);
        let rate = elsewhere.crashes / elsewhere.hours.max(1.0);
        // A wide run meets the crashes of all its nodes.
        let widths = listed
            .iter()
            .map(|&run| f64::from(self.runs.get(run).nodes));
        let node_hours: f64 = spells
            .iter()
            .zip(widths)
            .map(|(spell, width)| spell.hours * width)
            .sum();
        Tally {
            witnesses: here.crashes as usize,
            seen: here.crashes,
            expected: rate * node_hours,
        }
    }

    fn is_mild(&self, _totals: &Totals, _tally: &Tally) -> bool {
        false
    }

    /// A job that brings its node down ends its neighbours too, so they are lost with it.
    fn without(&self, listed: &[u32], is_lost: &dyn Fn(u32) -> bool) -> Vec<u32> {
        let lost_runs = listed.iter().filter(|&&run| is_lost(run));
        let lost_crashes: BTreeSet<_> =
            lost_runs.filter_map(|&run| self.list.of_run(run)).collect();
        let met_lost_crash = |run| {
            let crash = self.list.of_run(run);
            crash.is_some_and(|crash| lost_crashes.contains(&crash))
        };
        let listed = listed.iter().copied();
        listed
            .filter(|&run| !is_lost(run) && !met_lost_crash(run))
            .collect()
    }
}
