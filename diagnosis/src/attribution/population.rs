//! The runs that are still to be explained, with their counts kept current as explanations claim some.

use std::borrow::Cow;
use std::cell::RefCell;

use fleet_proto::outcome::Result as RunResult;

use super::rule::{Rule, Term};
use super::stats::Count;
use super::table::{Order, Table};

/// Runs that a mild cause explains are compared only with runs that fail about as often. These are the
/// greatest rates of those strata. The first stratum is the background, and beyond the last a run is set aside.
const MILD_RATES: [f64; 3] = [0.08, 0.25, 0.6];
const STRATA: usize = MILD_RATES.len() + 1;
const ASIDE: u8 = STRATA as u8;

/// For each stratum.
pub type Counts = [Count; STRATA];

pub fn plus(left: Counts, right: Counts) -> Counts {
    std::array::from_fn(|stratum| left[stratum] + right[stratum])
}

pub fn minus(left: Counts, right: Counts) -> Counts {
    std::array::from_fn(|stratum| left[stratum] - right[stratum])
}

pub fn pooled(counts: Counts) -> Count {
    counts.into_iter().sum()
}

pub struct Claim {
    runs: Vec<u32>,
    stratum: u8,
}

pub struct Population<'a> {
    pub table: &'a Table,
    failure: RunResult,
    /// How many claims put each run in each stratum past the first, and the highest of those.
    claims: Vec<[u16; STRATA]>,
    strata: Vec<u8>,
    /// The runs of each job, node and device.
    members: Vec<Vec<u32>>,
    pub by_mark: Vec<Counts>,
    pub total: Counts,
    scratch: RefCell<Vec<Counts>>,
}

impl<'a> Population<'a> {
    /// The runs that passed, and those that failed in that way.
    pub fn new(table: &'a Table, failure: RunResult) -> Self {
        let mut population = Self {
            table,
            failure,
            claims: vec![[0; STRATA]; table.results.len()],
            strata: vec![ASIDE; table.results.len()],
            members: vec![Vec::new(); table.identities().len()],
            by_mark: vec![Counts::default(); table.labels.len()],
            total: Counts::default(),
            scratch: vec![Counts::default(); table.labels.len()].into(),
        };
        for run in table
            .runs()
            .filter(|&run| [RunResult::Pass, failure].contains(&table.results[run as usize]))
        {
            population.place(run, 0);
            for &mark in table
                .marks_of(run)
                .iter()
                .take_while(|mark| table.identities().contains(mark))
            {
                population.members[mark as usize].push(run);
            }
        }
        population
    }

    fn one(&self, run: u32) -> Count {
        Count::of_one(self.table.results[run as usize] == self.failure)
    }

    fn place(&mut self, run: u32, stratum: u8) {
        let one = self.one(run);
        let before = std::mem::replace(&mut self.strata[run as usize], stratum);
        let shift = |counts: &mut Counts| {
            if let Some(count) = counts.get_mut(usize::from(before)) {
                *count = *count - one;
            }
            if let Some(count) = counts.get_mut(usize::from(stratum)) {
                *count = *count + one;
            }
        };
        shift(&mut self.total);
        self.table
            .marks_of(run)
            .iter()
            .for_each(|&mark| shift(&mut self.by_mark[mark as usize]));
    }

    fn adjust(&mut self, claim: &Claim, by: i16) {
        for &run in &claim.runs {
            let claims = &mut self.claims[run as usize];
            let own = &mut claims[usize::from(claim.stratum) - 1];
            *own = own.saturating_add_signed(by);
            let stratum = claims
                .iter()
                .rposition(|&count| count > 0)
                .map_or(0, |index| index as u8 + 1);
            self.place(run, stratum);
        }
    }

    /// `rate` is how often the rule's runs fail.
    pub fn claim(&mut self, rule: &Rule, rate: f64) -> Claim {
        let mild = MILD_RATES
            .iter()
            .position(|&most| rate <= most)
            .filter(|_| !rule.blames_hardware(self.table));
        let counted = |run: &u32| {
            [RunResult::Pass, self.failure].contains(&self.table.results[*run as usize])
        };
        let runs = self
            .all_runs(rule)
            .iter()
            .copied()
            .filter(counted)
            .collect();
        let claim = Claim {
            runs,
            stratum: mild.map_or(ASIDE, |index| index as u8 + 1),
        };
        self.adjust(&claim, 1);
        claim
    }

    pub fn release(&mut self, claim: &Claim) {
        self.adjust(claim, -1);
    }

    fn all_runs(&self, rule: &Rule) -> Cow<'_, [u32]> {
        let lists = rule
            .0
            .iter()
            .filter(|term| term.0.len() == 1)
            .filter_map(|term| self.members.get(term.0[0] as usize));
        match lists.min_by_key(|list| list.len()) {
            Some(list) if rule.0.len() == 1 => list.into(),
            Some(list) => list
                .iter()
                .copied()
                .filter(|&run| rule.holds(self.table, run))
                .collect(),
            None => self
                .table
                .runs()
                .filter(|&run| rule.holds(self.table, run))
                .collect(),
        }
    }

    pub fn runs(&self, rule: &Rule) -> Vec<u32> {
        self.all_runs(rule)
            .iter()
            .copied()
            .filter(|&run| self.strata[run as usize] != ASIDE)
            .collect()
    }

    pub fn count_runs(&self, runs: impl IntoIterator<Item = u32>) -> Counts {
        let mut counts = Counts::default();
        for run in runs {
            let count = &mut counts[usize::from(self.strata[run as usize])];
            *count = *count + self.one(run);
        }
        counts
    }

    pub fn count(&self, rule: &Rule) -> Counts {
        match &rule.0[..] {
            // A run has one mark on an ordered axis, and may have several on another.
            [term] if term.0.len() == 1 || term.axis(self.table).order != Order::None => term
                .0
                .iter()
                .map(|&mark| self.by_mark[mark as usize])
                .fold(Counts::default(), plus),
            _ => self.count_runs(self.runs(rule)),
        }
    }

    /// How many runs of a tally have the term, unless one run could be counted twice.
    pub fn within(&self, tally: &[(u32, Counts)], term: &Term) -> Option<Counts> {
        let of_mark =
            |mark: &u32| Some(tally[tally.binary_search_by_key(mark, |entry| entry.0).ok()?].1);
        (term.0.len() == 1 || term.axis(self.table).order != Order::None).then(|| {
            term.0
                .iter()
                .filter_map(of_mark)
                .fold(Counts::default(), plus)
        })
    }

    /// The marks that these runs have, in order, each with its counts among them.
    pub fn tally(&self, runs: &[u32]) -> Vec<(u32, Counts)> {
        let mut scratch = self.scratch.borrow_mut();
        let mut seen = Vec::new();
        for &run in runs {
            let stratum = usize::from(self.strata[run as usize]);
            let one = self.one(run);
            for &mark in self.table.marks_of(run) {
                let count = &mut scratch[mark as usize][stratum];
                if count.runs == 0 {
                    seen.push(mark);
                }
                *count = *count + one;
            }
        }
        seen.sort_unstable();
        seen.dedup();
        seen.into_iter()
            .map(|mark| (mark, std::mem::take(&mut scratch[mark as usize])))
            .collect()
    }
}
