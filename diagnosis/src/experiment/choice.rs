//! Picks the next trials: first to see a failure, then to learn the most, and last to part what still fits.

use std::collections::BTreeSet;

use fleet_proto::outcome::Result as RunResult;

use super::{Experiment, Placement};
use crate::attribution::{Count, Kind, LEAST_RATIO, Rule, Term, at_least, narrows};

/// Passes that show a failure to be rare: under 1 in 9 on a suspect, and under 1 in 3 elsewhere.
const CLEAN_ON_A_SUSPECT: u32 = 30;
const CLEAN_ON_EACH: u32 = 10;
/// The suspects' lead over all the other cards, while nothing has failed.
const SUSPECTS_HEAD_START: u32 = 10;
/// A place that gave no evidence this often, and never any, is not tried again.
const FRUITLESS: usize = 2;
/// For "it fails anywhere": the belief, and how many failures, cards and nodes must show it.
const SURE: f64 = 0.95;
const FAILURES_ANYWHERE: u32 = 5;
const PLACES_ANYWHERE: usize = 3;

/// When the trials run out, this belief will do, after this many failures.
const FAIRLY_SURE: (f64, u32) = (0.5, 15);
const LEADING: f64 = 0.5;
const LOOSE_END: f64 = 0.3;

/// One account of the failures, and how well it has done.
struct Belief {
    /// `None` is that they follow nothing.
    rule: Option<Rule>,
    weight: f64,
    inside: f64,
    outside: f64,
}

fn entropy(chance: f64) -> f64 {
    -[chance, 1.0 - chance]
        .map(|share| if share > 0.0 { share * share.ln() } else { 0.0 })
        .iter()
        .sum::<f64>()
}

impl<'a> Experiment<'a> {
    /// Up to `most` trials on different cards. With none, the experiment is over.
    pub fn next(&self, most: usize, online: &dyn Fn(&str) -> bool) -> Vec<Placement<'a>> {
        if !self.certainties().is_empty() {
            return Vec::new();
        }
        let failure = self.failure();
        let open = self.open_placements(failure.unwrap_or(RunResult::Fail), online);
        let mut ranked = failure.map_or_else(
            || self.sweep(&open, true),
            |failure| self.pursue(failure, &open),
        );
        // A set-up that is wrong somewhere else is not what the suspects were named for.
        if ranked.is_empty() && failure.is_some_and(|failure| failure != RunResult::Fail) {
            ranked = self.sweep(&self.open_placements(RunResult::Fail, online), false);
        }
        if let Some(traced) = self.to_sanitize(ranked.is_empty(), &open) {
            return vec![traced];
        }
        let mut chosen = Vec::<Placement<'a>>::new();
        for placement in ranked.into_iter().map(|run| self.placement(run)) {
            if chosen.len() < most
                && !chosen
                    .iter()
                    .any(|other| other.shares_a_card_with(placement))
            {
                chosen.push(placement.clone());
            }
        }
        chosen
    }

    /// Where it first failed, or if it never does on a suspect.
    fn to_sanitize(&self, at_end: bool, open: &[u32]) -> Option<Placement<'a>> {
        let failed = self
            .trials
            .iter()
            .find(|trial| trial.result == RunResult::Fail)
            .map(|trial| &trial.placement);
        let any = || {
            open.iter()
                .max_by_key(|&&run| self.is_suspect(run))
                .map(|&run| self.placement(run))
        };
        let is_last = at_end || self.trials.len() + 1 >= self.spec.max_trials as usize;
        let due = self.spec.sanitize && self.trials.iter().all(|trial| !trial.placement.sanitize);
        failed
            .or_else(|| any().filter(|_| is_last))
            .filter(|_| due)
            .map(|it| Placement {
                sanitize: true,
                heat_first: false,
                ..it.clone()
            })
    }

    fn same_placement(&self, left: u32, right: u32) -> bool {
        self.table.marks_of(left) == self.table.marks_of(right)
    }

    fn tries(&self, placement: u32) -> u32 {
        (0..self.trials.len() as u32)
            .filter(|&run| self.same_placement(run, placement))
            .count() as u32
    }

    fn open_placements(&self, failure: RunResult, online: &dyn Fn(&str) -> bool) -> Vec<u32> {
        let fruitless = |run: u32| {
            let own = (0..).zip(&self.trials).filter(|(other, trial)| {
                self.same_placement(*other, run) && !trial.placement.sanitize
            });
            let latest: Vec<_> = own.map(|(_, trial)| trial.result).collect();
            latest.last_chunk::<FRUITLESS>().is_some_and(|last| {
                last.iter()
                    .all(|result| ![RunResult::Pass, failure].contains(result))
            })
        };
        let all = self.trials.len() as u32..self.table.runs().end;
        all.filter(|&run| online(&self.placement(run).node.node) && !fruitless(run))
            .collect()
    }

    /// The placements that have not yet had their share, the least tried first.
    fn sweep(&self, open: &[u32], everywhere: bool) -> Vec<u32> {
        let variants = self
            .spec
            .vary
            .iter()
            .map(|it| it.values.len() as u32)
            .product::<u32>()
            << u32::from(self.spec.heat);
        let on_others = if self.suspects.is_empty() {
            CLEAN_ON_EACH
        } else {
            CLEAN_ON_EACH / 2
        };
        let share = |run| {
            if self.is_suspect(run) {
                CLEAN_ON_A_SUSPECT
            } else {
                on_others * u32::from(everywhere)
            }
            .div_ceil(variants)
        };
        let on_suspects = (0..self.trials.len() as u32)
            .filter(|&run| self.is_suspect(run))
            .count() as u32;
        let suspects_turn = 2 * on_suspects < self.trials.len() as u32 + SUSPECTS_HEAD_START;
        let whole = |run: &u32| self.placement(*run).gpus.len() >= self.spec.gpus as usize;
        let mut due: Vec<_> = open
            .iter()
            .copied()
            .filter(whole)
            .filter(|&run| self.tries(run) < share(run))
            .collect();
        due.sort_by_cached_key(|&run| (self.is_suspect(run) != suspects_turn, self.tries(run)));
        due
    }

    fn pursue(&self, failure: RunResult, open: &[u32]) -> Vec<u32> {
        let mut explained = self
            .explanations
            .iter()
            .filter(|it| it.failure == failure)
            .peekable();
        if explained.peek().is_some() {
            let mut disputes =
                explained.flat_map(|it| it.confounded.iter().map(move |rival| (&it.rule, rival)));
            let parting = disputes.find_map(|(rule, rival)| self.part(failure, rule, rival, open));
            return parting.unwrap_or_else(|| self.loose_ends(failure, open));
        }
        let beliefs = self.beliefs(failure);
        let leader = beliefs
            .iter()
            .find(|it| it.weight > LEADING)
            .and_then(|it| it.rule.as_ref());
        if let Some(rule) = leader.filter(|rule| rule.blames_hardware(&self.table)) {
            return self.by_turns(failure, rule, open);
        }
        let mut ranked = open.to_vec();
        if beliefs[0].weight < SURE {
            let gain = |run: u32| {
                let chance = |it: &Belief| {
                    if it
                        .rule
                        .as_ref()
                        .is_none_or(|rule| rule.holds(&self.table, run))
                    {
                        it.inside
                    } else {
                        it.outside
                    }
                };
                let (mean, doubt) = beliefs.iter().fold((0.0, 0.0), |sum, it| {
                    let chance = chance(it);
                    (
                        sum.0 + it.weight * chance,
                        sum.1 + it.weight * entropy(chance),
                    )
                });
                // As a log, and coarsely, so that near-equals take turns.
                (20.0 * (entropy(mean) - doubt).max(f64::MIN_POSITIVE).ln()) as i64
            };
            ranked.sort_by_cached_key(|&run| (-gain(run), self.tries(run)));
        } else if self.is_spread(failure) {
            ranked.clear();
        } else {
            let failed_on_node = |run| {
                self.count(failure, |other| {
                    std::ptr::eq(self.placement(other).node, self.placement(run).node)
                })
                .failed
            };
            ranked.sort_by_cached_key(|&run| {
                (self.tries(run) + failed_on_node(run), !self.is_suspect(run))
            });
        }
        ranked
    }

    /// The rule's placements and the controls that are most like them, in turn.
    fn by_turns(&self, failure: RunResult, rule: &Rule, open: &[u32]) -> Vec<u32> {
        let table = &self.table;
        let last = self.trials.len().saturating_sub(1) as u32;
        let culprit = table
            .runs()
            .find(|&run| rule.holds(table, run))
            .map_or(&[][..], |run| table.marks_of(run));
        let unlike = |run: u32| {
            table
                .marks_of(run)
                .iter()
                .filter(|mark| !culprit.contains(mark))
                .count()
        };
        // A control that has failed may be a second culprit, and no control.
        let failures = |run: u32| {
            self.count(failure, |other| self.same_placement(other, run))
                .failed
        };
        let mut ranked = open.to_vec();
        ranked.sort_by_cached_key(|&run| match rule.holds(table, run) {
            true => (rule.holds(table, last), 0, self.tries(run)),
            false => (
                !rule.holds(table, last),
                unlike(run) + failures(run) as usize / 2,
                self.tries(run),
            ),
        });
        ranked
    }

    /// Where it has also failed, often enough that there may be a second cause.
    fn loose_ends(&self, failure: RunResult, open: &[u32]) -> Vec<u32> {
        let loose = |&run: &u32| {
            let own = self.count(failure, |other| self.same_placement(other, run));
            own.rate() > LOOSE_END
                && own.runs < CLEAN_ON_A_SUSPECT
                && !self
                    .explanations
                    .iter()
                    .any(|it| it.rule.holds(&self.table, run))
        };
        open.iter().copied().filter(loose).collect()
    }

    /// Placements where one holds and the other does not, or their like where both agree, whichever has had fewer trials.
    fn part(
        &self,
        failure: RunResult,
        rule: &Rule,
        rival: &Rule,
        open: &[u32],
    ) -> Option<Vec<u32>> {
        let cell = |run: u32| (rule.holds(&self.table, run), rival.holds(&self.table, run));
        let differing = [(false, true), (true, false)]
            .into_iter()
            .find(|&wanted| open.iter().any(|&run| cell(run) == wanted))?;
        let tried = |wanted| self.count(failure, |run| cell(run) == wanted).runs;
        let mut ranked: Vec<_> = open
            .iter()
            .copied()
            .filter(|&run| cell(run).1 == differing.1)
            .collect();
        ranked.sort_by_cached_key(|&run| (tried(cell(run)), self.tries(run)));
        Some(ranked)
    }

    /// The first is that failures follow nothing. The weights add up to 1.
    fn beliefs(&self, failure: RunResult) -> Vec<Belief> {
        let table = &self.table;
        let terms: Vec<_> = (table.axes[0].marks.end..table.labels.len() as u32)
            .map(|mark| Term::at(table, mark))
            .collect();
        let all = self.count(failure, |_| true);
        let is_whole = |term: &&Term| table.runs().all(|run| term.holds(table.marks_of(run)));
        let telling: Vec<_> = terms.iter().filter(|term| !is_whole(term)).collect();
        let seconds: Vec<_> = telling
            .iter()
            .filter(|term| !term.axis(table).is_identity())
            .collect();
        let mut rules = Vec::new();
        for &first in &telling {
            let has_failed = self
                .count(failure, |run| first.holds(table.marks_of(run)))
                .failed
                > 0;
            let narrowing = seconds.iter().filter(|second| {
                has_failed && narrows(first.axis(table).kind, second.axis(table).kind)
            });
            rules.extend(
                narrowing
                    .map(|&&second| Rule(vec![first.clone(), second.clone()]))
                    .chain([Rule(vec![first.clone()])]),
            );
        }
        let believed = |rule: Rule| {
            let own: Count = self.count(failure, |run| rule.holds(table, run));
            let inside = own.if_any();
            let outside = (all - own).if_sound();
            let weight = inside.0 + outside.0 + at_least(LEAST_RATIO, own, all - own)
                - rule.cost(table, &self.suspects);
            Belief {
                rule: Some(rule),
                weight,
                inside: inside.1,
                outside: outside.1,
            }
        };
        let nothing = Belief {
            rule: None,
            weight: all.if_any().0,
            inside: all.if_any().1,
            outside: 0.0,
        };
        let mut beliefs: Vec<_> = [nothing]
            .into_iter()
            .chain(rules.into_iter().map(believed))
            .collect();
        let best = beliefs.iter().map(|it| it.weight).fold(f64::MIN, f64::max);
        let sum: f64 = beliefs.iter().map(|it| (it.weight - best).exp()).sum();
        beliefs
            .iter_mut()
            .for_each(|it| it.weight = (it.weight - best).exp() / sum);
        beliefs
    }

    /// The cards or nodes on which it failed.
    pub(super) fn failed_on(&self, failure: RunResult, kind: Kind) -> BTreeSet<&str> {
        let failed = (0..)
            .zip(&self.trials)
            .filter(|(_, trial)| trial.result == failure);
        failed
            .flat_map(|(run, _)| self.table.labels_of(run, kind))
            .collect()
    }

    /// Two bad cards could be mistaken for a bad job, and three hardly.
    fn is_spread(&self, failure: RunResult) -> bool {
        let enough = |kind| {
            let at_hand = self
                .table
                .axes
                .iter()
                .find(|axis| axis.kind == kind)
                .map_or(0, |axis| axis.marks.len());
            self.failed_on(failure, kind).len() >= PLACES_ANYWHERE.min(at_hand)
        };
        self.count(failure, |_| true).failed >= FAILURES_ANYWHERE
            && enough(Kind::Device)
            && enough(Kind::Node)
    }

    pub(super) fn fails_anywhere(&self, failure: RunResult) -> bool {
        let belief = self.beliefs(failure)[0].weight;
        let failures = self.count(failure, |_| true).failed;
        self.is_spread(failure)
            && (belief >= SURE || (belief >= FAIRLY_SURE.0 && failures >= FAIRLY_SURE.1))
    }
}
