//! The rules that judge a burn-in, and the order in which they run.
//!
//! Blaming a sound device is the worst error, and passing an untested one the second worst.

// The rules.
mod collectives;
mod cooling;
mod drift;
mod expectations;
mod health;
pub(crate) mod idle_ports;
mod links;
mod logged;
mod own_faults;
mod peers;
mod ports;
mod power;
mod recurrence;
mod shared_failure;
mod speed;
mod untested;
mod wiring;

// What they share.
mod cards_in_traffic;
mod case;
mod clusters;
mod host_copies;
mod judgement;
mod shortfall;
mod stats;
mod symptom;
mod throttling;
mod wording;

pub(crate) use self::case::Case;
pub use self::expectations::expectation_names;
pub(crate) use self::judgement::{Judgement, Outcome};
pub(crate) use self::stats::{majority, median};
pub(crate) use self::throttling::holds_its_target;
pub(crate) use self::wording::{counted, short_hostlist};
use crate::{Cause, Property};

/// A rule reads the case, and adds its judgements and notes to what earlier rules found.
type Rule = fn(&Case<'_>, &mut Outcome);

/// Every rule, in the order in which they run.
const RULES: &[Rule] = &[
    // One shared cause is a better explanation than several bad cards, so these come first.
    shared_failure::apply,
    power::apply,
    own_faults::apply,
    cooling::apply,
    links::apply,
    // This leaves out the cards that the rules above found faulty or hot.
    peers::apply,
    wiring::apply_to_fabrics,
    idle_ports::apply,
    expectations::apply,
    ports::apply,
    collectives::apply,
    cards_in_traffic::apply,
    // This comes late: it asks for proof of every device that no other rule has judged.
    untested::apply,
    // This weighs only the cards that would otherwise pass.
    drift::apply,
    collectives::apply_to_unfinished_run,
];

/// Runs every rule on the case.
pub(crate) fn apply(case: &Case<'_>) -> Outcome {
    let mut outcome = Outcome::default();
    for rule in RULES {
        rule(case, &mut outcome);
    }
    own_faults::mention_cards_that_passed(case, &mut outcome);
    for Judgement { finding, .. } in &mut outcome.judgements {
        let needs_company = finding.needs_peers() || finding.has(Property::NeedsTraffic);
        if finding.cause == Cause::Hardware || needs_company {
            finding.replay = Some(case.replay(finding));
        }
    }
    outcome
}
