//! Finds the fewest rules that explain the failures, and tests each against whatever else would.

use std::collections::BTreeMap;

use fleet_proto::ids;
use fleet_proto::outcome::Result as RunResult;

use super::population::{Claim, Counts, Population, minus, plus, pooled};
use super::rule::{Rule, Term, narrows};
use super::stats::{Count, Looks, contrast};
use super::table::{Axis, Kind, Order, Table};

/// Odds of 500 to 1, as a log, once the search is paid for: at most 2 false alarms in 1,000.
const PROVEN: f64 = 6.2;
/// Odds of 100 to 1 tell one explanation from another.
const TOLD_APART: f64 = 4.6;
/// Another explanation is a rival if it holds in this share of the failures.
const RIVAL_SHARE: f64 = 0.25;
/// A set of values is tried only on an axis with at most this many.
const FEW_VALUES: usize = 32;
const LEAST_FAILURES: u32 = 3;
const MOST_ROUNDS: usize = 5;

pub struct Explanation {
    pub rule: Rule,
    pub failure: RunResult,
    pub inside: Count,
    /// The runs that nothing explains, or failing that all the others.
    pub elsewhere: Count,
    /// Rules that would do as well, and those that would not, with their other runs.
    pub confounded: Vec<Rule>,
    pub ruled_out: Vec<(Rule, Count)>,
}

/// What a rule starts from: one job, node or device, or whichever values of another axis fit best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Anchor {
    Mark(u32),
    Axis(usize),
}

pub struct Search<'a> {
    table: &'a Table,
    population: Population<'a>,
    failure: RunResult,
    looks: Looks,
    suspects: &'a [u32],
}

fn on_axis<'t>(tally: &'t [(u32, Counts)], axis: &Axis) -> &'t [(u32, Counts)] {
    let place = |mark| tally.partition_point(|entry| entry.0 < mark);
    &tally[place(axis.marks.start)..place(axis.marks.end)]
}

fn failed(counts: Counts) -> f64 {
    pooled(counts).failed.into()
}

impl<'a> Search<'a> {
    pub fn new(table: &'a Table, failure: RunResult, looks: Looks, suspects: &'a [u32]) -> Self {
        Self {
            table,
            population: Population::new(table, failure),
            failure,
            looks,
            suspects,
        }
    }

    /// Each round takes the anchors from the most particular to the most general, and examines the rules
    /// of the round before again in the light of the others.
    pub fn run(mut self) -> Vec<Explanation> {
        let mut found = BTreeMap::<Anchor, (Explanation, Claim)>::new();
        for _ in 0..MOST_ROUNDS {
            let mut changed = false;
            for anchor in self.anchors(found.keys().copied()) {
                let before = found.remove(&anchor).map(|(explanation, claim)| {
                    self.population.release(&claim);
                    explanation.rule
                });
                let now = self
                    .best_rule(anchor)
                    .and_then(|rule| self.scrutinise(rule));
                changed |= before.as_ref() != now.as_ref().map(|it| &it.rule);
                if let Some(explanation) = now {
                    let claim = self
                        .population
                        .claim(&explanation.rule, explanation.inside.rate());
                    found.insert(anchor, (explanation, claim));
                }
            }
            if !changed {
                break;
            }
        }
        let background = self.population.total[0];
        let against_background = |(it, _): (Explanation, Claim)| Explanation {
            elsewhere: if background.runs > 0 {
                background
            } else {
                it.elsewhere
            },
            ..it
        };
        found.into_values().map(against_background).collect()
    }

    fn anchors(&self, standing: impl Iterator<Item = Anchor>) -> Vec<Anchor> {
        let table = self.table;
        let population = &self.population;
        let promising = |&mark: &u32| {
            let counts = population.by_mark[mark as usize];
            // A job may fail only on a rare card, and seem sound on the whole.
            let is_job = table.axis_of(mark).kind == Kind::Job && !table.has_one_job();
            pooled(counts).failed >= LEAST_FAILURES
                && (is_job || self.odds(counts, population.total) > 0.0)
        };
        let axes = (0..table.axes.len())
            .filter(|&axis| !table.axes[axis].is_identity())
            .map(Anchor::Axis);
        let mut anchors: Vec<_> = table
            .identities()
            .filter(promising)
            .map(Anchor::Mark)
            .chain(axes)
            .chain(standing)
            .collect();
        anchors.sort_unstable();
        anchors.dedup();
        let standing = |anchor: Anchor| {
            let score = self
                .first_term(anchor)
                .map_or(f64::MAX, |term| self.score(&Rule(vec![term])));
            match anchor {
                Anchor::Mark(mark) => (table.axis_of(mark).kind, -score as i64),
                Anchor::Axis(_) => (Kind::Label, -(100.0 * score) as i64),
            }
        };
        anchors.sort_by_cached_key(|&anchor| standing(anchor));
        anchors
    }

    /// That `inside` fails more often than the rest of `whole`.
    fn odds(&self, inside: Counts, whole: Counts) -> f64 {
        inside
            .into_iter()
            .zip(minus(whole, inside))
            .map(|(inside, outside)| contrast(inside, outside, self.looks))
            .sum()
    }

    fn score_of(&self, rule: &Rule, counts: Counts) -> f64 {
        self.odds(counts, self.population.total) - rule.cost(self.table, self.suspects) - PROVEN
    }

    fn score(&self, rule: &Rule) -> f64 {
        self.score_of(rule, self.population.count(rule))
    }

    /// The best threshold, value or set of values of one axis, added to `terms`.
    fn extended(
        &self,
        terms: &[Term],
        axis: &Axis,
        entries: &[(u32, Counts)],
    ) -> Option<(f64, Rule)> {
        let mut entries = entries.to_vec();
        let gathers = axis.order != Order::None || entries.len() <= FEW_VALUES;
        if axis.order == Order::None {
            entries
                .retain(|entry| pooled(entry.1).failed >= if gathers { 1 } else { LEAST_FAILURES });
            entries.sort_by(|left, right| pooled(left.1).rate().total_cmp(&pooled(right.1).rate()));
        }
        let mut marks = Vec::new();
        let mut sum = Counts::default();
        let mut best = None::<(f64, Rule)>;
        for &(mark, counts) in entries.iter().rev() {
            if !gathers {
                (marks, sum) = Default::default();
            }
            marks.insert(marks.partition_point(|&other| other < mark), mark);
            sum = plus(sum, counts);
            let term = if axis.order == Order::None {
                Term(marks.clone())
            } else {
                Term::at(self.table, mark)
            };
            let rule = Rule([terms, &[term]].concat());
            let score = self.score_of(&rule, sum);
            if best.as_ref().is_none_or(|best| score > best.0) {
                best = Some((score, rule));
            }
        }
        best
    }

    fn first_term(&self, anchor: Anchor) -> Option<Term> {
        match anchor {
            Anchor::Mark(mark) => Some(Term(vec![mark])),
            Anchor::Axis(axis) => {
                let axis = &self.table.axes[axis];
                let entries = axis
                    .marks
                    .clone()
                    .map(|mark| (mark, self.population.by_mark[mark as usize]));
                self.extended(
                    &[],
                    axis,
                    &entries
                        .filter(|it| pooled(it.1).runs > 0)
                        .collect::<Vec<_>>(),
                )?
                .1
                .0
                .pop()
            }
        }
    }

    fn best_rule(&self, anchor: Anchor) -> Option<Rule> {
        let table = self.table;
        let plain = Rule(vec![self.first_term(anchor)?]);
        let first = plain.0[0].axis(table);
        let mut candidates = vec![(self.score(&plain), plain.clone())];
        if narrows(first.kind, Kind::Gpus) {
            let mut tally = self.population.tally(&self.population.runs(&plain));
            let foreign = |mark: u32| {
                table.axis_of(mark).kind == Kind::Device
                    && ids::node_of(table.label(mark)) != table.label(plain.0[0].0[0])
            };
            tally.retain(|entry| first.kind != Kind::Node || !foreign(entry.0));
            let axes = table
                .axes
                .iter()
                .filter(|axis| narrows(first.kind, axis.kind));
            let narrowed =
                axes.filter_map(|axis| self.extended(&plain.0, axis, on_axis(&tally, axis)));
            let better: Vec<_> = narrowed
                .filter(|it| it.0 > candidates[0].0.max(0.0))
                .collect();
            candidates.extend(
                better
                    .into_iter()
                    .map(|(_, rule)| (self.score(&rule), rule)),
            );
        }
        candidates
            .into_iter()
            .max_by(|left, right| left.0.total_cmp(&right.0))
            .filter(|it| it.0 > 0.0)
            .map(|it| it.1)
    }

    /// The terms that hold in many of the failures of a tally.
    fn rival_terms(&self, tally: &[(u32, Counts)], failures: f64, with_sets: bool) -> Vec<Term> {
        let mut terms = Vec::new();
        for axis in &self.table.axes {
            let entries = on_axis(tally, axis);
            if axis.order != Order::None {
                let mut covered = 0.0;
                let nearly_all = |entry: &&(u32, Counts)| {
                    covered += failed(entry.1);
                    covered >= 0.9 * failures
                };
                terms.extend(
                    entries
                        .iter()
                        .rev()
                        .find(nearly_all)
                        .map(|entry| Term::at(self.table, entry.0)),
                );
                continue;
            }
            let with_share = |share: f64| {
                entries
                    .iter()
                    .filter(move |it| failed(it.1) >= share * failures)
                    .map(|it| it.0)
            };
            terms.extend(with_share(RIVAL_SHARE).map(|mark| Term(vec![mark])));
            let set: Vec<_> = with_share(0.05).collect();
            if with_sets && !axis.is_identity() && set.len() > 1 {
                terms.push(Term(set));
            }
        }
        terms
    }

    /// A run on many cards fails more often, and is likelier to have a hot card, a given slot or a given driver among
    /// them. So such a rule has to hold among runs of one size too.
    fn only_marks_large_runs(&self, rule: &Rule, tally: &[(u32, Counts)]) -> bool {
        let of_cards = matches!(
            rule.0[0].axis(self.table).kind,
            Kind::Card | Kind::Heat | Kind::Label
        );
        let Some(sizes) = self
            .table
            .axes
            .iter()
            .find(|axis| of_cards && axis.kind == Kind::Gpus)
        else {
            return false;
        };
        let mut observed = 0.0;
        let mut expected = 0.0;
        for &(size, inside) in on_axis(tally, sizes) {
            let outside = pooled(minus(self.population.by_mark[size as usize], inside));
            if outside.runs > 0 {
                observed += failed(inside);
                expected += f64::from(pooled(inside).runs) * outside.rate();
            }
        }
        observed < super::LEAST_RATIO * expected
    }

    /// `None` if a rival explains what the rule does not, and leaves it too little of its own.
    fn scrutinise(&self, rule: Rule) -> Option<Explanation> {
        let table = self.table;
        let population = &self.population;
        let runs = self.population.runs(&rule);
        let inside = population.count(&rule);
        let total = population.total;
        let is_hardware = rule.blames_hardware(table);
        let tally = population.tally(&runs);
        if self.only_marks_large_runs(&rule, &tally) {
            return None;
        }
        let terms = self.rival_terms(&tally, failed(inside), !is_hardware);
        let own_axis = |term: &Term| {
            let same_factor = |own: &Term| own.axis(table).name == term.axis(table).name;
            !term.axis(table).is_identity() && rule.0.iter().any(same_factor)
        };
        let mut rivals: Vec<_> = terms
            .iter()
            .filter(|term| !own_axis(term))
            .map(|term| Rule(vec![term.clone()]))
            .collect();
        rivals.extend(
            rule.0
                .iter()
                .filter(|term| !terms.contains(term) || own_axis(term))
                .map(|term| Rule(vec![term.clone()])),
        );
        let mut confounded = Vec::new();
        let mut ruled_out = Vec::new();
        let mut next = 0;
        // For a rival's first term: the tallies of all its runs, and of those that it shares with the rule.
        let mut tallies = BTreeMap::<Vec<u32>, [Vec<(u32, Counts)>; 2]>::new();
        let shared = |other: &Rule| {
            runs.iter()
                .copied()
                .filter(|&run| other.holds(table, run))
                .collect::<Vec<_>>()
        };
        while let Some(rival) = rivals.get(next).cloned() {
            next += 1;
            let [theirs, both] = match &rival.0[..] {
                [only] => [None, population.within(&tally, only)],
                [first, second] => {
                    let alone = Rule(vec![first.clone()]);
                    let of_first = || {
                        [population.runs(&alone), shared(&alone)]
                            .map(|runs| population.tally(&runs))
                    };
                    tallies
                        .entry(first.0.clone())
                        .or_insert_with(of_first)
                        .each_ref()
                        .map(|it| population.within(it, second))
                }
                _ => [None; 2],
            };
            let theirs = theirs.unwrap_or_else(|| population.count(&rival));
            let both = both.unwrap_or_else(|| population.count_runs(shared(&rival)));
            if rival == rule || theirs == total {
                continue;
            }
            let given = |own: Counts, other: Counts| {
                (
                    self.odds(both, other),
                    self.odds(minus(own, both), minus(total, other)),
                )
            };
            let (within, beyond) = given(inside, theirs);
            let their_own = given(theirs, inside);
            let rival_matters = their_own.0 + their_own.1 >= TOLD_APART;
            // Out of all the cards that the rival covers, one is bound to look worst, unless it was named beforehand.
            let needed = match is_hardware && (rival_matters || !rival.blames_hardware(table)) {
                true if rule.0[0].0.iter().all(|mark| self.suspects.contains(mark)) => PROVEN,
                true => {
                    PROVEN
                        + (f64::from(pooled(theirs).runs) / f64::from(pooled(inside).runs))
                            .ln()
                            .max(0.0)
                }
                false => TOLD_APART,
            };
            // A job may do harm only on some cards. That cannot be so if the rule holds without the job.
            if let ([first], true) = (&rival.0[..], beyond < needed) {
                let kind = first.axis(table).kind;
                let second = |term: &&Term| narrows(kind, term.axis(table).kind) && !own_axis(term);
                let pairs = terms
                    .iter()
                    .filter(second)
                    .filter(|_| matches!(kind, Kind::Job | Kind::Input));
                rivals.extend(pairs.map(|term| Rule(vec![first.clone(), term.clone()])));
            }
            let is_part = rival.0.iter().all(|term| rule.0.contains(term));

            match () {
                () if within + beyond >= needed => {
                    ruled_out.push((rival, pooled(minus(theirs, both))))
                }
                () if rival_matters => return None,
                () if is_part && rival.blames_hardware(table) == is_hardware => {}
                () => confounded.push(rival),
            }
        }
        let elsewhere = pooled(minus(total, inside));
        Some(Explanation {
            rule,
            failure: self.failure,
            inside: pooled(inside),
            elsewhere,
            confounded,
            ruled_out,
        })
    }
}
