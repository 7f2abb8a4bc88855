//! How likely each account of the failures is, while none of them is proven yet.

use fleet_proto::outcome::Result as RunResult;

use super::OneNode;
use crate::attribution::{Kind, LEAST_RATIO, Rule, Table, Term, log_chance_of_ratio};
use crate::experiment::odds::{self, FAILURES_ANYWHERE, LEADING, SURE};

/// To say that a job fails anywhere, it has to fail on this many cards and nodes. Two bad cards
/// could pass for a bad job, and three hardly.
const PLACES_ANYWHERE: usize = 3;

/// One account of the failures, and how well it has done.
struct Belief {
    /// What the failures follow. `None` is that they follow nothing.
    rule: Option<Rule>,
    /// Its probability. Until [`Beliefs::new`] has scaled them, it is the log of a multiple of
    /// that.
    weight: f64,
    /// The chance of a failure where the rule holds.
    inside: f64,
    /// The chance of a failure elsewhere.
    outside: f64,
}

impl Belief {
    fn chance_of_failure(&self, table: &Table, run: u32) -> f64 {
        match &self.rule {
            Some(rule) if !rule.holds(table, run) => self.outside,
            _ => self.inside,
        }
    }
}

/// Every account of one kind of failure. The first is that the failures follow nothing.
pub(super) struct Beliefs(Vec<Belief>);

impl Beliefs {
    /// Scales the weights so that they add up to 1.
    fn new(mut beliefs: Vec<Belief>) -> Self {
        let log_total = odds::log_sum(beliefs.iter().map(|belief| belief.weight));
        for belief in &mut beliefs {
            belief.weight = (belief.weight - log_total).exp();
        }
        Self(beliefs)
    }

    /// The rule that is likelier than all other accounts together, if there is one.
    pub(super) fn leader(&self) -> Option<&Rule> {
        let leader = self.0.iter().find(|belief| belief.weight > LEADING)?;
        leader.rule.as_ref()
    }

    /// Whether it is all but sure that the failures follow nothing.
    pub(super) fn surely_follow_nothing(&self) -> bool {
        self.weight_of_nothing() >= SURE
    }

    /// How much one more trial like this run is expected to teach, in nats.
    pub(super) fn information_gain(&self, table: &Table, run: u32) -> f64 {
        let forecast = |belief: &Belief| (belief.weight, belief.chance_of_failure(table, run));
        odds::information_gain(self.0.iter().map(forecast))
    }

    fn weight_of_nothing(&self) -> f64 {
        self.0[0].weight
    }
}

impl OneNode<'_> {
    /// Weighs every account of that kind of failure against the trials so far.
    pub(super) fn beliefs(&self, failure: RunResult) -> Beliefs {
        let table = &self.table;
        let all = self.count_all(failure);
        let as_one = all.if_any();
        let mut beliefs = vec![Belief {
            rule: None,
            weight: as_one.log_likelihood,
            inside: as_one.chance_of_failure,
            outside: 0.0,
        }];
        for rule in self.conceivable_rules(failure) {
            let own = self.count(failure, |run| rule.holds(table, run));
            let others = all - own;
            let inside = own.if_any();
            let outside = others.if_sound();
            let log_likelihood = inside.log_likelihood + outside.log_likelihood;
            let matters = log_chance_of_ratio(LEAST_RATIO, own, others);
            beliefs.push(Belief {
                weight: log_likelihood + matters - rule.cost(table, &self.suspects),
                rule: Some(rule),
                inside: inside.chance_of_failure,
                outside: outside.chance_of_failure,
            });
        }
        Beliefs::new(beliefs)
    }

    /// Whether the job has failed often enough, and on enough cards and nodes, to clear them.
    pub(super) fn is_widespread(&self, failure: RunResult) -> bool {
        let on_enough = |kind| {
            let at_hand = self
                .table
                .axis_of_kind(kind)
                .map_or(0, |axis| axis.marks.len());
            self.failed_on(failure, kind).len() >= PLACES_ANYWHERE.min(at_hand)
        };
        self.count_all(failure).failed >= FAILURES_ANYWHERE
            && on_enough(Kind::Device)
            && on_enough(Kind::Node)
    }

    /// Whether the report may say that the job fails wherever it runs.
    pub(super) fn fails_anywhere(&self, failure: RunResult) -> bool {
        let weight = self.beliefs(failure).weight_of_nothing();
        self.is_widespread(failure) && odds::is_sure_enough(weight, self.count_all(failure))
    }

    /// Each term that tells some runs from others, alone and, once it has failed, narrowed.
    fn conceivable_rules(&self, failure: RunResult) -> Vec<Rule> {
        let table = &self.table;
        let terms: Vec<_> = (table.jobs().end..table.labels.len() as u32)
            .map(|mark| Term::at(table, mark))
            .filter(|term| !table.runs().all(|run| term.holds(table, run)))
            .collect();
        let second_terms: Vec<_> = terms
            .iter()
            .filter(|term| !term.axis(table).is_identity())
            .collect();
        let mut rules = Vec::new();
        for first in &terms {
            let has_failed = self.count(failure, |run| first.holds(table, run)).failed > 0;
            for second in &second_terms {
                if has_failed && first.kind(table).is_narrowed_by(second.kind(table)) {
                    rules.push(Rule::pair(first, second));
                }
            }
            rules.push(first.clone().into());
        }
        rules
    }
}
