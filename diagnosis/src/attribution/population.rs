//! The runs that are still to be explained, with counts that stay current as rules claim some.
//!
//! A run that a mild cause explains is not dropped. It moves to a stratum of runs that fail about
//! as often, and is from then on compared only with those.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::iter::Sum;
use std::ops::{Add, Sub};
use std::rc::Rc;

use fleet_proto::outcome::Result as RunResult;

use super::rule::{Rule, Term};
use super::stats::Count;
use super::table::{Axis, Mark, Table};

/// The greatest rate of failure in each stratum but the background.
const MILD_RATES: [f64; 3] = [0.08, 0.25, 0.6];
const STRATA: usize = MILD_RATES.len() + 1;
/// A table with this many runs may have thousands of rules to test. A rival's runs are then not
/// gone over anew for each, which would take time with the square of the table's size.
const LARGE_TABLE: usize = 20_000;
/// The stratum of the runs that no rule has claimed.
const BACKGROUND: u8 = 0;
/// In place of a stratum, for a run that is not counted at all.
const ASIDE: u8 = STRATA as u8;

/// A count for each stratum.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Counts([Count; STRATA]);

impl Counts {
    /// All strata together.
    pub(super) fn pooled(self) -> Count {
        self.0.into_iter().sum()
    }

    /// The runs that no rule has claimed.
    pub(super) fn background(self) -> Count {
        self.0[usize::from(BACKGROUND)]
    }

    pub(super) fn by_stratum(self) -> impl Iterator<Item = Count> {
        self.0.into_iter()
    }

    /// Moves one run between strata. Either may be [`ASIDE`].
    fn shift(&mut self, run: Count, from: u8, to: u8) {
        if let Some(count) = self.0.get_mut(usize::from(from)) {
            *count = *count - run;
        }
        if let Some(count) = self.0.get_mut(usize::from(to)) {
            *count += run;
        }
    }
}

impl Add for Counts {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index] + other.0[index]))
    }
}

impl Sub for Counts {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index] - other.0[index]))
    }
}

impl Sum for Counts {
    fn sum<I: Iterator<Item = Self>>(counts: I) -> Self {
        counts.fold(Self::default(), Add::add)
    }
}

/// A mark, and the runs that have it.
#[derive(Clone, Copy)]
pub(super) struct MarkCounts {
    pub(super) mark: Mark,
    pub(super) counts: Counts,
}

impl MarkCounts {
    pub(super) fn failed(&self) -> u32 {
        self.counts.pooled().failed
    }
}

/// The marks that some runs have, in rising order, each counted among those runs.
pub(super) struct Tally(Vec<MarkCounts>);

impl Tally {
    /// The entries for the marks of one axis.
    pub(super) fn on_axis(&self, axis: &Axis) -> &[MarkCounts] {
        let position = |mark| self.0.partition_point(|entry| entry.mark < mark);
        &self.0[position(axis.marks.start)..position(axis.marks.end)]
    }

    /// The runs that have the term, or `None` if a run could be counted twice.
    pub(super) fn count(&self, table: &Table, term: &Term) -> Option<Counts> {
        term.is_countable_by_mark(table).then(|| self.sum(term))
    }

    fn sum(&self, term: &Term) -> Counts {
        let of_mark = |mark: &Mark| {
            let index = self.0.binary_search_by_key(mark, |entry| entry.mark).ok()?;
            Some(self.0[index].counts)
        };
        term.marks.iter().filter_map(of_mark).sum()
    }

    /// Keeps only the marks that pass the test.
    pub(super) fn retain(&mut self, keep: impl Fn(Mark) -> bool) {
        self.0.retain(|entry| keep(entry.mark));
    }
}

/// The runs that one rule has moved out of the background, so that it can give them back.
pub(super) struct Claim {
    runs: Vec<u32>,
    stratum: u8,
}

/// The runs that passed, and those that failed in one way.
pub(super) struct Population<'a> {
    table: &'a Table,
    failure: RunResult,
    /// For each run, how many claims put it in each stratum after the background, and aside.
    claims: Vec<[u16; STRATA]>,
    /// Each run's stratum, which is the highest that it is claimed for.
    strata: Vec<u8>,
    /// For each run, whether it counts here at all.
    is_evidence: Vec<bool>,
    by_mark: Vec<Counts>,
    /// All runs that are not set aside.
    pub(super) total: Counts,
    /// Room for a count of every mark. It is all zero between tallies.
    scratch: RefCell<Vec<Counts>>,
    /// In a large table, the tallies of the rivals that this round has met.
    rival_tallies: RefCell<BTreeMap<Term, Rc<Tally>>>,
}

impl<'a> Population<'a> {
    /// Starts with every run in the background, of those that `is_evidence` takes.
    pub(super) fn new(
        table: &'a Table,
        failure: RunResult,
        is_evidence: impl Fn(u32) -> bool,
    ) -> Self {
        let counts_here = |run| table.bears_on(run, failure) && is_evidence(run);
        let mut population = Self {
            table,
            failure,
            claims: vec![[0; STRATA]; table.results.len()],
            strata: vec![ASIDE; table.results.len()],
            is_evidence: table.runs().map(counts_here).collect(),
            by_mark: vec![Counts::default(); table.labels.len()],
            total: Counts::default(),
            scratch: vec![Counts::default(); table.labels.len()].into(),
            rival_tallies: RefCell::default(),
        };
        for run in table.runs().filter(|&run| counts_here(run)) {
            population.place(run, BACKGROUND);
        }
        population
    }

    /// Takes a rule's runs out of the background. `rate` is how often they fail.
    pub(super) fn claim(&mut self, rule: &Rule, rate: f64) -> Claim {
        let mild_stratum = MILD_RATES.iter().position(|&most| rate <= most);
        let stratum = match mild_stratum {
            Some(index) if !rule.blames_hardware(self.table) => index as u8 + 1,
            _ => ASIDE,
        };
        let runs = rule.runs(self.table, |run| self.is_evidence[run as usize]);
        let claim = Claim { runs, stratum };
        self.adjust(&claim, 1);
        claim
    }

    /// Undoes a claim.
    pub(super) fn release(&mut self, claim: &Claim) {
        self.adjust(claim, -1);
    }

    /// The rule's runs that are not set aside.
    pub(super) fn runs(&self, rule: &Rule) -> Vec<u32> {
        rule.runs(self.table, |run| self.strata[run as usize] != ASIDE)
    }

    pub(super) fn count_mark(&self, mark: Mark) -> Counts {
        self.by_mark[mark as usize]
    }

    pub(super) fn count_rule(&self, rule: &Rule) -> Counts {
        match rule.only_term() {
            Some(term) if term.is_countable_by_mark(self.table) => {
                term.marks.iter().map(|&mark| self.count_mark(mark)).sum()
            }
            _ => self.count_runs(&self.runs(rule)),
        }
    }

    /// The tally of a rival's runs. In a large table it is as the round first found it.
    pub(super) fn tally_rival(&self, term: &Term) -> Rc<Tally> {
        let count = || Rc::new(self.tally(&self.runs(&term.clone().into())));
        if !self.is_large() {
            return count();
        }
        let mut tallies = self.rival_tallies.borrow_mut();
        Rc::clone(tallies.entry(term.clone()).or_insert_with(count))
    }

    pub(super) fn start_round(&mut self) {
        self.rival_tallies.get_mut().clear();
    }

    /// The count of a rival's runs, given the tally of its first term if it has two. In a large
    /// table, a run with several values of a set is counted for each.
    pub(super) fn count_rival(&self, rival: &Rule, of_first_term: Option<&Tally>) -> Counts {
        let last = &rival.terms[rival.terms.len() - 1];
        if !self.is_large() && !last.is_countable_by_mark(self.table) {
            return self.count_rule(rival);
        }
        let sum = match of_first_term {
            Some(tally) => tally.sum(last),
            None => last.marks.iter().map(|&mark| self.count_mark(mark)).sum(),
        };
        if sum.pooled().runs < self.total.pooled().runs {
            sum
        } else {
            self.total
        }
    }

    fn is_large(&self) -> bool {
        self.strata.len() >= LARGE_TABLE
    }

    /// None of the runs may be set aside.
    pub(super) fn count_runs(&self, runs: &[u32]) -> Counts {
        let mut counts = Counts::default();
        for &run in runs {
            counts.0[usize::from(self.strata[run as usize])] += self.one(run);
        }
        counts
    }

    /// Counts every mark among these runs, none of which may be set aside.
    pub(super) fn tally(&self, runs: &[u32]) -> Tally {
        let mut scratch = self.scratch.borrow_mut();
        let mut seen = Vec::new();
        for &run in runs {
            let stratum = usize::from(self.strata[run as usize]);
            let one = self.one(run);
            for &mark in self.table.marks_of(run) {
                let count = &mut scratch[mark as usize].0[stratum];
                if count.runs == 0 {
                    seen.push(mark);
                }
                *count += one;
            }
        }
        seen.sort_unstable();
        seen.dedup();
        let entry = |mark: Mark| MarkCounts {
            mark,
            counts: std::mem::take(&mut scratch[mark as usize]),
        };
        Tally(seen.into_iter().map(entry).collect())
    }

    fn one(&self, run: u32) -> Count {
        Count::of_one(self.table.result(run) == self.failure)
    }

    /// Moves a run to a stratum.
    fn place(&mut self, run: u32, stratum: u8) {
        let one = self.one(run);
        let before = std::mem::replace(&mut self.strata[run as usize], stratum);
        self.total.shift(one, before, stratum);
        for &mark in self.table.marks_of(run) {
            self.by_mark[mark as usize].shift(one, before, stratum);
        }
    }

    /// Adds a claim to its runs, or with -1 takes it away.
    fn adjust(&mut self, claim: &Claim, change: i16) {
        for &run in &claim.runs {
            let claims = &mut self.claims[run as usize];
            let own = &mut claims[usize::from(claim.stratum) - 1];
            *own = own.saturating_add_signed(change);
            let highest = claims.iter().rposition(|&count| count > 0);
            self.place(run, highest.map_or(BACKGROUND, |index| index as u8 + 1));
        }
    }
}
