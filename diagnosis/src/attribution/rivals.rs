//! Tests a rule against its rivals: the other rules that hold in many of the same failures.
//!
//! If a job only ever ran on one card, both would explain its failures. Each rival is ruled out,
//! or cannot be told apart from the rule, or is the better explanation and defeats it.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use super::population::{Counts, MarkCounts, Tally};
use super::rule::{Rule, Term};
use super::search::{PROVEN, Search};
use super::table::{Kind, Table};
use super::{Explanation, LEAST_RATIO, RuledOut};

/// Odds of 100 to 1, as a log, tell one explanation from another.
const TOLD_APART: f64 = 4.6;
/// A value is a rival if it holds in this share of the rule's failures.
const VALUE_SHARE: f64 = 0.25;
/// The values that each hold in this share are a rival together.
const SET_MEMBER_SHARE: f64 = 0.05;
/// The tightest threshold that holds in this share is a rival.
const THRESHOLD_SHARE: f64 = 0.9;

/// Gives `None` if a rival explains what the rule does not, and leaves it too little of its own.
pub(super) fn test(search: &Search<'_>, rule: Rule) -> Option<Explanation> {
    let mut contest = Contest::new(search, &rule);
    if contest.only_marks_large_runs() {
        return None;
    }
    let mut confounded = Vec::new();
    let mut ruled_out = Vec::new();
    let mut rivals = contest.first_rivals();
    while let Some(rival) = rivals.pop_front() {
        let overlap = contest.overlap(&rival);
        if rival == rule || overlap.rival == search.population.total {
            continue;
        }
        let for_rule = contest.support(contest.inside, overlap.rival, overlap.both);
        let for_rival = contest.support(overlap.rival, contest.inside, overlap.both);
        let rival_matters = for_rival.total() >= TOLD_APART;
        let needed = contest.support_needed(&rival, overlap.rival, rival_matters);
        // A job may do harm only on some cards. That cannot be so if the rule holds without it.
        if for_rule.beyond < needed {
            rivals.extend(contest.narrowings_of_job(&rival));
        }
        if for_rule.total() >= needed {
            ruled_out.push(RuledOut {
                rule: rival,
                other_runs: (overlap.rival - overlap.both).pooled(),
            });
        } else if rival_matters {
            return None;
        } else if !contest.says_the_same(&rival) {
            confounded.push(rival);
        }
    }
    let inside = contest.inside;
    Some(Explanation {
        rule,
        failure: search.failure,
        inside: inside.pooled(),
        elsewhere: (search.population.total - inside).pooled(),
        confounded,
        ruled_out,
    })
}

/// The runs of a rival, and those that it shares with the rule.
struct Overlap<T> {
    rival: T,
    both: T,
}

/// The log of the odds that one rule matters, once another is allowed for.
struct Support {
    /// Among the runs that the other rule holds in.
    within: f64,
    /// Among the rest.
    beyond: f64,
}

impl Support {
    fn total(&self) -> f64 {
        self.within + self.beyond
    }
}

/// One rule under test, with what is counted once for all its rivals.
struct Contest<'a> {
    search: &'a Search<'a>,
    table: &'a Table,
    rule: &'a Rule,
    blames_hardware: bool,
    /// The rule's runs, their count, and the count of each mark among them.
    runs: Vec<u32>,
    inside: Counts,
    tally: Tally,
    /// The terms that hold in many of the rule's failures.
    common_terms: Vec<Term>,
    /// The tallies for each first term of a rival with two, which many such rivals share.
    by_first_term: BTreeMap<Term, Overlap<Rc<Tally>>>,
}

impl<'a> Contest<'a> {
    fn new(search: &'a Search<'a>, rule: &'a Rule) -> Self {
        let table = search.table;
        let runs = search.population.runs(rule);
        let inside = search.population.count_rule(rule);
        let tally = search.population.tally(&runs);
        let blames_hardware = rule.blames_hardware(table);
        let failures = f64::from(inside.pooled().failed);
        Self {
            search,
            table,
            rule,
            blames_hardware,
            common_terms: common_terms(table, &tally, failures, !blames_hardware),
            runs,
            inside,
            tally,
            by_first_term: BTreeMap::new(),
        }
    }

    /// A run on many cards fails more often, and is likelier to have a hot card, a given slot or a
    /// given driver among them. So such a rule has to hold among runs of one size too.
    fn only_marks_large_runs(&self) -> bool {
        let kind = self.rule.first().kind(self.table);
        if !matches!(kind, Kind::Card | Kind::Heat | Kind::Label) {
            return false;
        }
        let Some(sizes) = self.table.axis_of_kind(Kind::Gpus) else {
            return false;
        };
        let mut observed = 0.0;
        let mut expected = 0.0;
        for size in self.tally.on_axis(sizes) {
            let inside = size.counts.pooled();
            let outside = (self.search.population.count_mark(size.mark) - size.counts).pooled();
            if outside.runs > 0 {
                observed += f64::from(inside.failed);
                expected += f64::from(inside.runs) * outside.rate();
            }
        }
        observed < LEAST_RATIO * expected
    }

    /// Whether a term is only another value or threshold of a factor that the rule already has.
    fn is_of_own_factor(&self, term: &Term) -> bool {
        let axis = term.axis(self.table);
        let mut own_axes = self.rule.terms.iter().map(|own| own.axis(self.table));
        !axis.is_identity() && own_axes.any(|own| own.name == axis.name)
    }

    /// Each common term of another factor, and each of the rule's own terms by itself.
    fn first_rivals(&self) -> VecDeque<Rule> {
        let common = self.common_terms.iter();
        let mut terms: Vec<_> = common.filter(|term| !self.is_of_own_factor(term)).collect();
        for own in &self.rule.terms {
            if !terms.contains(&own) {
                terms.push(own);
            }
        }
        terms.into_iter().cloned().map(Rule::from).collect()
    }

    /// If the rival is just a job or an input, that with each common term that may narrow it.
    fn narrowings_of_job(&self, rival: &Rule) -> Vec<Rule> {
        let Some(first) = rival.only_term() else {
            return Vec::new();
        };
        let kind = first.kind(self.table);
        if !matches!(kind, Kind::Job | Kind::Input) {
            return Vec::new();
        }
        self.common_terms
            .iter()
            .filter(|term| kind.is_narrowed_by(term.kind(self.table)))
            .filter(|term| !self.is_of_own_factor(term))
            .map(|second| Rule::pair(first, second))
            .collect()
    }

    /// The rule's runs that another rule holds in too.
    fn shared_runs(&self, other: &Rule) -> Vec<u32> {
        let runs = self.runs.iter().copied();
        runs.filter(|&run| other.holds(self.table, run)).collect()
    }

    /// Tallies save a pass over the runs for most rivals.
    fn overlap(&mut self, rival: &Rule) -> Overlap<Counts> {
        let population = &self.search.population;
        let first = rival.first();
        if rival.terms.len() > 1 && !self.by_first_term.contains_key(first) {
            let shared = self.shared_runs(&first.clone().into());
            let tallies = Overlap {
                rival: population.tally_rival(first),
                both: Rc::new(population.tally(&shared)),
            };
            self.by_first_term.insert(first.clone(), tallies);
        }
        let (of_first_term, both) = match rival.terms.get(1) {
            None => (None, self.tally.count(self.table, first)),
            Some(second) => {
                let tallies = &self.by_first_term[first];
                (
                    Some(&*tallies.rival),
                    tallies.both.count(self.table, second),
                )
            }
        };
        Overlap {
            rival: population.count_rival(rival, of_first_term),
            both: both.unwrap_or_else(|| population.count_runs(&self.shared_runs(rival))),
        }
    }

    /// The support for the rule with the runs `own`, given the rule with the runs `other`.
    fn support(&self, own: Counts, other: Counts, both: Counts) -> Support {
        let total = self.search.population.total;
        Support {
            within: self.search.odds(both, other),
            beyond: self.search.odds(own - both, total - other),
        }
    }

    /// How much support rules the rival out. To blame hardware takes more than to blame a job.
    fn support_needed(&self, rival: &Rule, rival_runs: Counts, rival_matters: bool) -> f64 {
        let is_idle_hardware = !rival_matters && rival.blames_hardware(self.table);
        if !self.blames_hardware || is_idle_hardware {
            return TOLD_APART;
        }
        let blamed = &self.rule.first().marks;
        if blamed
            .iter()
            .all(|mark| self.search.suspects.contains(mark))
        {
            return PROVEN;
        }
        // Of all the cards that the rival covers, one is bound to look worst.
        let choices = f64::from(rival_runs.pooled().runs) / f64::from(self.inside.pooled().runs);
        PROVEN + choices.ln().max(0.0)
    }

    /// Whether the rival is only a part of the rule, and puts the blame on the same side.
    fn says_the_same(&self, rival: &Rule) -> bool {
        let is_part = rival
            .terms
            .iter()
            .all(|term| self.rule.terms.contains(term));
        is_part && rival.blames_hardware(self.table) == self.blames_hardware
    }
}

/// The terms that hold in many of the failures of a tally. `with_sets` allows sets of values.
fn common_terms(table: &Table, tally: &Tally, failures: f64, with_sets: bool) -> Vec<Term> {
    let mut terms = Vec::new();
    for axis in &table.axes {
        let entries = tally.on_axis(axis);
        if axis.is_ordered() {
            terms.extend(threshold_covering(
                table,
                entries,
                THRESHOLD_SHARE * failures,
            ));
            continue;
        }
        let marks_with = |share: f64| {
            entries
                .iter()
                .filter(move |entry| f64::from(entry.failed()) >= share * failures)
                .map(|entry| entry.mark)
        };
        terms.extend(marks_with(VALUE_SHARE).map(Term::single));
        if with_sets && !axis.is_identity() {
            let marks: Vec<_> = marks_with(SET_MEMBER_SHARE).collect();
            if marks.len() > 1 {
                terms.push(Term { marks });
            }
        }
    }
    terms
}

/// The tightest threshold on an ordered axis that takes in that many failures.
fn threshold_covering(table: &Table, entries: &[MarkCounts], failures: f64) -> Option<Term> {
    let mut covered = 0.0;
    for entry in entries.iter().rev() {
        covered += f64::from(entry.failed());
        if covered >= failures {
            return Some(Term::at(table, entry.mark));
        }
    }
    None
}
