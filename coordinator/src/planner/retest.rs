//! The retests within a burn-in. Each replays what failed, as hot as it was then, beside a control:
//! a sound device that does the same.

use std::collections::{BTreeSet, HashMap};

use fleet_diagnosis::{Attempt, NodeEvidence, Target};
use fleet_proto::stress::Purpose;
use fleet_proto::{BurnInSpec, Heating, Miscompares, Stress, Task, Test, TestPlan};

use super::gate::Gate;
use super::{SECOND_MS, tasks};

/// The time that a retest gets after heating. It ends sooner at its first error.
const LONGEST_RETEST_MS: u64 = 120 * SECOND_MS;
/// A pause before a retest, in which the earlier load dies away.
const SETTLING_MS: u64 = 600;
const RETEST_ROUNDS: u32 = 3;

/// What a control must have in common with its suspect.
#[derive(PartialEq, Eq, Hash)]
struct Sort<'a> {
    is_card: bool,
    software: &'a str,
}

impl<'a> Sort<'a> {
    fn of(target: &Target<'a>) -> Self {
        Self {
            is_card: target.gpu.is_some(),
            software: target.software(),
        }
    }
}

/// How a candidate for control differs from the suspect. The least is the best.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Difference {
    is_other_model: bool,
    is_on_other_node: bool,
}

/// The retests and controls that can start now. `targets` come node by node.
pub fn next<'a>(spec: &BurnInSpec, targets: &[Target<'a>], gate: &mut Gate<'a>) -> Vec<Task> {
    let mut with_a_control = BTreeSet::new();
    let mut candidates: HashMap<Sort<'_>, Vec<&Target<'a>>> = HashMap::new();
    for target in targets {
        let loads = target
            .attempts()
            .filter_map(|attempt| attempt.task.stress());
        with_a_control.extend(loads.map(|stress| stress.control_for.as_str()));
        if can_be_control(target) {
            candidates.entry(Sort::of(target)).or_default().push(target);
        }
    }

    let mut planned = Vec::new();
    for suspect in targets.iter().filter(|target| target.fit_for_load()) {
        let finished_trouble = suspect
            .first_trouble()
            .filter(|trouble| trouble.ending.is_some());
        let Some(replay) = finished_trouble.and_then(replay) else {
            continue;
        };
        if suspect.attempt(Purpose::Retest).is_none() {
            // Alone on its node, so that what recurs is its own and not its supply's.
            if gate.is_loaded(suspect.node) || !gate.admit(&[suspect.node]) {
                continue;
            }
            let stress = Stress {
                purpose: Purpose::Retest.into(),
                ..replay.clone()
            };
            planned.push(tasks::load(spec, suspect, stress));
        }
        if !with_a_control.contains(&*suspect.id)
            && let Some(alike) = candidates.get(&Sort::of(suspect))
            && let Some(control) = free_control(suspect, alike, gate)
            && gate.admit(&[control.node])
        {
            planned.push(control_task(spec, suspect, control, replay));
        }
    }

    if gate.is_idle() && !gate.is_holding_back() {
        for of_node in targets.chunk_by(|left, right| left.node.name() == right.node.name()) {
            let loads = all_cards_together(spec, of_node);
            if !loads.is_empty() && gate.admit(&[of_node[0].node]) {
                planned.extend(loads);
            }
        }
    }
    planned
}

/// The same for one node that is at rest, whatever other nodes are doing. Its controls are its own.
pub fn on_one_node<'a>(
    spec: &BurnInSpec,
    node: &'a NodeEvidence,
    gate: &mut Gate<'a>,
) -> Vec<Task> {
    let targets = node.targets(spec);
    let planned = next(spec, &targets, gate);
    if !planned.is_empty() || gate.is_holding_back() {
        return planned;
    }
    let mut loads = all_cards_together(spec, &targets);
    if !loads.is_empty() && !gate.admit(&[node]) {
        loads.clear();
    }
    loads
}

/// A card that was found busy when it was a control has an owner by now, and is not tried again.
fn can_be_control(target: &Target<'_>) -> bool {
    target.is_sound()
        && target
            .attempts()
            .all(|attempt| attempt.ending.is_none() || attempt.is_clean())
}

/// One of the candidates that are most like the suspect. If none of those is free, it is waited
/// for.
fn free_control<'t, 'a>(
    suspect: &Target<'a>,
    candidates: &[&'t Target<'a>],
    gate: &Gate<'_>,
) -> Option<&'t Target<'a>> {
    let difference = |other: &Target<'_>| Difference {
        is_other_model: other.model() != suspect.model(),
        is_on_other_node: other.node.name() != suspect.node.name(),
    };
    let in_doubt = suspect.tests_in_doubt();
    let mut able = candidates
        .iter()
        .copied()
        .filter(|other| other.has_run(&in_doubt));
    let least = able.clone().map(difference).min()?;
    able.find(|other| difference(other) == least && !gate.is_loaded(other.node))
}

fn control_task(
    spec: &BurnInSpec,
    suspect: &Target<'_>,
    control: &Target<'_>,
    mut replay: Stress,
) -> Task {
    replay.set_purpose(Purpose::Control);
    replay.control_for = suspect.id.to_string();
    replay.gpu = control.gpu.clone();
    replay
        .tests
        .retain(|plan| tasks::can_run(control, plan.test()));
    tasks::load(spec, control, replay)
}

/// A card that failed while its neighbours were loaded, and passed alone, is loaded with them once
/// more.
fn all_cards_together(spec: &BurnInSpec, of_node: &[Target<'_>]) -> Vec<Task> {
    let mut cards = Vec::new();
    for card in of_node
        .iter()
        .filter(|target| target.gpu.is_some() && target.fit_for_load())
    {
        if let Some(first) = card
            .attempt(Purpose::First)
            .and_then(|attempt| attempt.task.stress())
        {
            cards.push((card, first));
        }
    }
    let one_passed_alone = cards
        .iter()
        .any(|(card, _)| card.attempt(Purpose::Retest).is_some_and(Attempt::is_clean));
    let is_done = cards
        .iter()
        .any(|(card, _)| card.attempt(Purpose::Together).is_some());
    if cards.len() < 2 || !one_passed_alone || is_done {
        return Vec::new();
    }

    let mut loads = Vec::new();
    for (card, first) in cards {
        let stress = Stress {
            purpose: Purpose::Together.into(),
            budget_ms: retest_budget_ms(first),
            start_after_ms: SETTLING_MS + first.start_after_ms,
            ..first.clone()
        };
        loads.push(tasks::load(spec, card, stress));
    }
    loads
}

fn retest_budget_ms(first: &Stress) -> u64 {
    let heating_ms = first.heating.map_or(0, |heating| heating.limit_ms);
    first.budget_ms.min(heating_ms + LONGEST_RETEST_MS)
}

/// The load that should bring the trouble back.
fn replay(trouble: &Attempt) -> Option<Stress> {
    let first = trouble.task.stress()?;
    let mut tests: Vec<_> = first
        .tests
        .iter()
        .filter_map(|plan| replay_test(trouble, plan))
        .collect();

    let hottest_error_c = trouble
        .errors
        .iter()
        .filter_map(|errors| errors.temperature_c)
        .max();
    let heating = first.heating.map(|heating| Heating {
        until_c: hottest_error_c,
        ..heating
    });
    if heating.is_some() && tests.iter().all(|plan| plan.test() != Test::Heat) {
        tests.insert(0, tasks::one_round(Test::Heat));
    }
    // A host takes as much memory as time allows, and has to take no less this time.
    let memory_bytes = match &trouble.coverage {
        Some(coverage) if first.gpu.is_none() => coverage.tested_bytes,
        _ => 0,
    };
    Some(Stress {
        tests,
        heating,
        budget_ms: retest_budget_ms(first),
        memory_bytes,
        control_for: String::new(),
        start_after_ms: SETTLING_MS,
        ..first.clone()
    })
}

/// After wrong results, only the tests that gave them are replayed, from the round that failed.
/// After a hang or a crash, all of them are.
fn replay_test(trouble: &Attempt, plan: &TestPlan) -> Option<TestPlan> {
    let is_its_own = |errors: &&Miscompares| errors.test == plan.test;
    let is_named_by_a_vote =
        |errors: &&Miscompares| errors.samples.iter().any(|sample| sample.part == plan.test);
    let own_errors = trouble.errors.iter().find(is_its_own);
    match own_errors.or_else(|| trouble.errors.iter().find(is_named_by_a_vote)) {
        Some(errors) => Some(TestPlan {
            first_round: errors.round,
            min_rounds: RETEST_ROUNDS,
            ..*plan
        }),
        None if trouble.errors.is_empty() || plan.test() == Test::Heat => Some(*plan),
        None => None,
    }
}
