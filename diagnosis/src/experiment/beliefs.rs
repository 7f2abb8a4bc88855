//! How likely each account of the failures is, while none of them is proven yet.

use fleet_proto::outcome::Result as RunResult;

use super::Experiment;
use crate::attribution::{Kind, LEAST_RATIO, Rule, Table, Term, log_chance_of_ratio};

/// A belief with more weight than this leads all the others together.
const LEADING: f64 = 0.5;
/// The belief that the failures follow nothing is enough at this weight.
const SURE: f64 = 0.95;
/// When the trials have run out, it is also enough at this weight, ...
const FAIRLY_SURE: f64 = 0.5;
/// ... after this many failures.
const FAILURES_WHEN_FAIRLY_SURE: u32 = 15;
/// To say that a job fails anywhere takes this many failures, ...
const FAILURES_ANYWHERE: u32 = 5;
/// ... on this many cards and nodes. Two bad cards could pass for a bad job, and three hardly.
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
        let log_weights = || beliefs.iter().map(|belief| belief.weight);
        // Taking the greatest away first keeps the exponentials from all being zero.
        let greatest = log_weights().fold(f64::MIN, f64::max);
        let sum: f64 = log_weights().map(|weight| (weight - greatest).exp()).sum();
        for belief in &mut beliefs {
            belief.weight = (belief.weight - greatest).exp() / sum;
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
        let mut overall_chance = 0.0;
        let mut entropy_that_remains = 0.0;
        for belief in &self.0 {
            let chance = belief.chance_of_failure(table, run);
            overall_chance += belief.weight * chance;
            entropy_that_remains += belief.weight * entropy(chance);
        }
        entropy(overall_chance) - entropy_that_remains
    }

    fn weight_of_nothing(&self) -> f64 {
        self.0[0].weight
    }
}

/// The entropy of one trial that fails with that chance.
fn entropy(chance: f64) -> f64 {
    let part = |share: f64| if share > 0.0 { share * share.ln() } else { 0.0 };
    -(part(chance) + part(1.0 - chance))
}

impl Experiment<'_> {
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
        let beliefs = self.beliefs(failure);
        let is_fairly_sure = beliefs.weight_of_nothing() >= FAIRLY_SURE
            && self.count_all(failure).failed >= FAILURES_WHEN_FAIRLY_SURE;
        self.is_widespread(failure) && (beliefs.surely_follow_nothing() || is_fairly_sure)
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
