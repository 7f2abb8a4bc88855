//! Picks the next trials: first to see a failure, then to learn the most, and last to tell apart
//! the explanations that still fit.
//!
//! A placement is given here by its run in the experiment's table. The functions that rank
//! placements put the best first, and give none when they have nothing more to ask.

use std::cmp::Reverse;

use fleet_proto::outcome::Result as RunResult;

use super::beliefs::Beliefs;
use super::{FairControls, OneNode};
use crate::attribution::{Count, Rule};
use crate::experiment::trials::{self, Reason};
use crate::experiment::{CLEAN_ON_A_SUSPECT, CLEAN_ON_EACH, Placement, SUSPECTS_HEAD_START};

/// A placement whose latest trials, this many, all gave no evidence is not tried again.
const FRUITLESS_TRIALS: usize = 2;
/// A placement that no explanation covers, and that fails more often than this, is tried further.
const LOOSE_END_RATE: f64 = 0.3;
/// Gains of information are compared in steps of about 5%, so that near-equals take turns.
const GAIN_STEPS_PER_LOG: f64 = 20.0;
/// For a control, this many failures count as much as one more difference from the culprit.
const FAILURES_PER_DIFFERENCE: usize = 2;

/// Which placements get their share of trials while nothing has failed.
#[derive(Clone, Copy, PartialEq)]
enum Sweep {
    Everywhere,
    SuspectsOnly,
}

/// Whether a rule and its rival hold in a run.
#[derive(Clone, Copy, PartialEq)]
struct Holds {
    rule: bool,
    rival: bool,
}

impl<'a> OneNode<'a> {
    /// Up to `most` trials on different cards, on nodes that are `online`. With none, the
    /// experiment is over.
    pub(in crate::experiment) fn next(
        &self,
        most: usize,
        online: &dyn Fn(&str) -> bool,
    ) -> Vec<Placement<'a>> {
        let failure = trials::failure_to_explain(&self.trials);
        let open = self.open_placements(failure.unwrap_or(RunResult::Fail), online);
        let mut ranked = match failure {
            None => self.sweep(&open, Sweep::Everywhere),
            Some(failure) => self.pursue(failure, &open),
        };
        // A set-up that is wrong somewhere else is not what the suspects were named for.
        if ranked.is_empty() && failure.is_some_and(|failure| failure != RunResult::Fail) {
            let open = self.open_placements(RunResult::Fail, online);
            ranked = self.sweep(&open, Sweep::SuspectsOnly);
        }
        if let Some(sanitized) = self.sanitizer_trial(ranked.is_empty(), &open) {
            return vec![sanitized];
        }
        let mut chosen: Vec<Placement<'a>> = Vec::new();
        for run in ranked {
            if chosen.len() == most {
                break;
            }
            let placement = self.placement(run);
            if !chosen.iter().any(|other| self.clash(other, placement)) {
                chosen.push(placement.clone());
            }
        }
        chosen
    }

    /// Whether two trials cannot run side by side. On one node they would slow each other.
    fn clash(&self, left: &Placement<'_>, right: &Placement<'_>) -> bool {
        let share_a_node = left.first_node().node == right.first_node().node;
        share_a_node && (self.spec.slow.is_some() || left.shares_a_card_with(right))
    }

    /// The one trial under the sanitizer, if it is due. It runs where the job first failed. If the
    /// job never fails it is the last trial, on a suspect if there is one.
    fn sanitizer_trial(&self, nothing_else_to_try: bool, open: &[u32]) -> Option<Placement<'a>> {
        if !self.spec.sanitize || self.trials.iter().any(|trial| trial.placement.sanitize) {
            return None;
        }
        let is_last = nothing_else_to_try || self.trials.len() + 1 >= self.spec.max_trials as usize;
        let placement = match trials::with_result(&self.trials, RunResult::Fail).next() {
            Some(first_failure) => &first_failure.placement,
            None if is_last => {
                let run = open.iter().max_by_key(|&&run| self.is_on_a_suspect(run))?;
                self.placement(*run)
            }
            None => return None,
        };
        Some(placement.sanitized())
    }

    fn same_placement(&self, left: u32, right: u32) -> bool {
        self.table.marks_of(left) == self.table.marks_of(right)
    }

    /// How many trials have run with that placement, whatever became of them.
    fn tries(&self, placement: u32) -> u32 {
        let own = self
            .trial_runs()
            .filter(|&run| self.same_placement(run, placement));
        own.count() as u32
    }

    /// Orders placements so that they take turns. With `--slow`, one that has had only its warm-up
    /// comes before a fresh one, or a large selection would spend every trial on warm-ups.
    fn turn(&self, placement: u32) -> u32 {
        match self.tries(placement) {
            0 if self.spec.slow.is_some() => 1,
            1 if self.spec.slow.is_some() => 0,
            tries => tries,
        }
    }

    fn count_at(&self, placement: u32, failure: RunResult) -> Count {
        self.count(failure, |run| self.same_placement(run, placement))
    }

    /// The placements that can be tried now, and that may give evidence about that failure.
    fn open_placements(&self, failure: RunResult, online: &dyn Fn(&str) -> bool) -> Vec<u32> {
        self.placement_runs()
            .filter(|&run| online(&self.placement(run).first_node().node))
            .filter(|&run| !self.is_fruitless(run, failure))
            .collect()
    }

    fn is_fruitless(&self, placement: u32, failure: RunResult) -> bool {
        let results: Vec<_> = (0..)
            .zip(&self.trials)
            .filter(|(run, trial)| {
                self.same_placement(*run, placement) && !trial.placement.sanitize
            })
            .map(|(_, trial)| trial.result)
            .collect();
        let Some(latest) = results.last_chunk::<FRUITLESS_TRIALS>() else {
            return false;
        };
        !latest.contains(&RunResult::Pass) && !latest.contains(&failure)
    }

    /// The placements of full size that have not yet had their share, the least tried first.
    fn sweep(&self, open: &[u32], sweep: Sweep) -> Vec<u32> {
        let mut due: Vec<_> = open
            .iter()
            .copied()
            .filter(|&run| self.placement(run).shape().cards >= self.spec.gpus as usize)
            .filter(|&run| self.tries(run) < self.share_of_trials(run, sweep))
            .collect();
        let on_suspects = self
            .trial_runs()
            .filter(|&run| self.is_on_a_suspect(run))
            .count() as u32;
        let on_others = self.trials.len() as u32 - on_suspects;
        let is_suspects_turn = on_suspects < on_others + SUSPECTS_HEAD_START;
        due.sort_by_cached_key(|&run| {
            let must_wait = self.is_on_a_suspect(run) != is_suspects_turn;
            (must_wait, !self.began_slowly(run), self.tries(run))
        });
        due
    }

    /// Whether a placement has had only its warm-up, and that was slow. Only a second trial can
    /// tell whether that means anything.
    fn began_slowly(&self, placement: u32) -> bool {
        let mut own = (0..)
            .zip(&self.trials)
            .filter(|(run, _)| self.same_placement(*run, placement));
        match (own.next(), own.next()) {
            (Some((_, only)), None) => {
                only.reason == Reason::WarmUp && only.pace.is_some_and(|pace| pace.is_slow)
            }
            _ => false,
        }
    }

    /// How many trials a placement gets in a sweep. The variants on one card share that card's.
    fn share_of_trials(&self, placement: u32, sweep: Sweep) -> u32 {
        let of_card = if self.is_on_a_suspect(placement) {
            CLEAN_ON_A_SUSPECT
        } else if sweep == Sweep::SuspectsOnly {
            0
        } else if self.suspects.is_empty() {
            CLEAN_ON_EACH
        } else {
            CLEAN_ON_EACH / 2
        };
        let variables = self.spec.vary.iter();
        let settings: u32 = variables
            .map(|variable| variable.values.len() as u32)
            .product();
        let temperatures = if self.spec.heat { 2 } else { 1 };
        of_card.div_ceil(settings * temperatures)
    }

    /// Ranks the placements once the job has failed.
    fn pursue(&self, failure: RunResult, open: &[u32]) -> Vec<u32> {
        if self
            .explanations
            .iter()
            .any(|found| found.failure == failure)
        {
            let settling = self.settle_a_dispute(failure, open);
            return settling.unwrap_or_else(|| self.loose_ends(failure, open));
        }
        let beliefs = self.beliefs(failure);
        if let Some(rule) = beliefs.leader()
            && rule.blames_hardware(&self.table)
        {
            return self.alternate_with_controls(failure, rule, open);
        }
        if !beliefs.surely_follow_nothing() {
            return self.most_informative(&beliefs, open);
        }
        if self.is_widespread(failure) {
            return Vec::new();
        }
        self.spread_out(failure, open)
    }

    fn most_informative(&self, beliefs: &Beliefs, open: &[u32]) -> Vec<u32> {
        let mut ranked = open.to_vec();
        ranked.sort_by_cached_key(|&run| {
            let gain = beliefs
                .information_gain(&self.table, run)
                .max(f64::MIN_POSITIVE);
            let coarse_gain = (GAIN_STEPS_PER_LOG * gain.ln()) as i64;
            (Reverse(coarse_gain), self.turn(run))
        });
        ranked
    }

    /// The placements where the job has been tried and has failed least, to show that it fails
    /// there too.
    fn spread_out(&self, failure: RunResult, open: &[u32]) -> Vec<u32> {
        let mut ranked = open.to_vec();
        ranked.sort_by_cached_key(|&run| {
            let node = self.placement(run).first_node();
            let on_node = self.count(failure, |other| {
                std::ptr::eq(self.placement(other).first_node(), node)
            });
            (self.turn(run) + on_node.failed, !self.is_on_a_suspect(run))
        });
        ranked
    }

    /// The rule's placements and the controls that are most like them, in turn.
    fn alternate_with_controls(&self, failure: RunResult, rule: &Rule, open: &[u32]) -> Vec<u32> {
        let table = &self.table;
        let last_trial = self.trials.len().saturating_sub(1) as u32;
        let last_was_culprit = rule.holds(table, last_trial);
        let culprit = table.runs().find(|&run| rule.holds(table, run));
        let culprits_marks = culprit.map_or(&[][..], |run| table.marks_of(run));
        let fair_controls = FairControls::of(rule, table, &self.trials);
        let unfitness_as_control = |run: u32| {
            let marks = table.marks_of(run).iter();
            let differences = marks.filter(|mark| !culprits_marks.contains(mark)).count();
            // A control that has failed may be a second culprit.
            let failures = self.count_at(run, failure).failed as usize;
            differences + failures / FAILURES_PER_DIFFERENCE
        };
        let mut ranked = open.to_vec();
        ranked.sort_by_cached_key(|&run| {
            let is_culprit = rule.holds(table, run);
            let must_wait = is_culprit == last_was_culprit;
            let unfitness = if is_culprit {
                0
            } else {
                unfitness_as_control(run)
            };
            let is_unfair = !is_culprit && !fair_controls.include(self.placement(run));
            (must_wait, is_unfair, unfitness, self.turn(run))
        });
        ranked
    }

    /// Where the job has also failed, often enough that there may be a second cause.
    fn loose_ends(&self, failure: RunResult, open: &[u32]) -> Vec<u32> {
        let is_loose = |&run: &u32| {
            let own = self.count_at(run, failure);
            let mut rules = self.explanations.iter().map(|found| &found.rule);
            let is_explained = rules.any(|rule| rule.holds(&self.table, run));
            own.rate() > LOOSE_END_RATE && own.runs < CLEAN_ON_A_SUSPECT && !is_explained
        };
        open.iter().copied().filter(is_loose).collect()
    }

    /// Trials for the first explanation and rival that some placement can tell apart.
    fn settle_a_dispute(&self, failure: RunResult, open: &[u32]) -> Option<Vec<u32>> {
        for explanation in self
            .explanations
            .iter()
            .filter(|found| found.failure == failure)
        {
            for rival in &explanation.confounded {
                if let Some(ranked) = self.tell_apart(failure, &explanation.rule, rival, open) {
                    return Some(ranked);
                }
            }
        }
        None
    }

    /// The placements where only one of the two holds, and as their controls those that differ
    /// from them only in the rule. Whichever group has had fewer trials comes first.
    fn tell_apart(
        &self,
        failure: RunResult,
        rule: &Rule,
        rival: &Rule,
        open: &[u32],
    ) -> Option<Vec<u32>> {
        let holds = |run: u32| Holds {
            rule: rule.holds(&self.table, run),
            rival: rival.holds(&self.table, run),
        };
        let only_rival = Holds {
            rule: false,
            rival: true,
        };
        let only_rule = Holds {
            rule: true,
            rival: false,
        };
        let is_open = |&wanted: &Holds| open.iter().any(|&run| holds(run) == wanted);
        let telling = [only_rival, only_rule].into_iter().find(is_open)?;
        let mut ranked = open.to_vec();
        ranked.retain(|&run| holds(run).rival == telling.rival);
        ranked.sort_by_cached_key(|&run| {
            let group = holds(run);
            let in_group = self.count(failure, |other| holds(other) == group);
            (in_group.runs, self.turn(run))
        });
        Some(ranked)
    }
}
