//! A retest replays what failed, as hot as it was then, beside a sound device that does the same.

use std::collections::{BTreeSet, HashMap};

use fleet_diagnosis::{Attempt, Target};
use fleet_proto::stress::Purpose;
use fleet_proto::{BurnInSpec, Heating, Miscompares, Stress, Task, Test, TestPlan};

use super::{Gate, SECOND, can_run, task};

/// After heating. A retest ends sooner at its first error.
const LONGEST_RETEST_MS: u64 = 120 * SECOND;
/// For the load before to have died away.
const SETTLING_MS: u64 = 600;
const RETEST_ROUNDS: u32 = 3;

pub fn next<'a>(spec: &BurnInSpec, targets: &[Target<'a>], load: &mut Gate<'a>) -> Vec<Task> {
    let stresses = || {
        targets
            .iter()
            .flat_map(|target| target.attempts())
            .filter_map(|attempt| attempt.task.stress())
    };
    let controlled: BTreeSet<&str> = stresses().map(|stress| &*stress.control_for).collect();

    // A card that was busy as a control has an owner by now.
    let usable = |target: &&Target<'_>| {
        target.is_sound()
            && target
                .attempts()
                .all(|attempt| attempt.ending.is_none() || attempt.is_clean())
    };
    let mut sound: HashMap<_, Vec<&Target<'a>>> = HashMap::new();
    for target in targets.iter().filter(usable) {
        sound
            .entry((target.gpu.is_some(), target.software()))
            .or_default()
            .push(target);
    }

    let mut tasks = Vec::new();
    let loaded = !load.nodes.is_empty();
    for suspect in targets.iter().filter(|target| target.fit_for_load()) {
        let Some(stress) = suspect
            .first_trouble()
            .filter(|trouble| trouble.ending.is_some())
            .and_then(replay)
        else {
            continue;
        };
        let node = suspect.node.name();
        if suspect.attempt(Purpose::Retest).is_none() {
            // Alone on its node, so that what recurs is its own and not its supply's.
            if load.nodes.contains(node) || !load.admit(suspect.node) {
                continue;
            }
            tasks.push(task(
                spec,
                suspect,
                Stress {
                    purpose: Purpose::Retest.into(),
                    ..stress.clone()
                },
            ));
        }

        if controlled.contains(&*suspect.id) {
            continue;
        }
        let likeness =
            |other: &Target<'_>| (other.model() != suspect.model(), other.node.name() != node);
        let candidates = sound
            .get(&(suspect.gpu.is_some(), suspect.software()))
            .map_or(&[][..], Vec::as_slice);
        let in_doubt = suspect.tests_in_doubt();
        let candidates = candidates.iter().filter(|other| other.has_run(&in_doubt));
        let best = candidates.clone().map(|other| likeness(other)).min();
        let free = |other: &&&Target<'_>| {
            Some(likeness(other)) == best && !load.nodes.contains(other.node.name())
        };
        if let Some(control) = candidates
            .clone()
            .find(free)
            .filter(|control| load.admit(control.node))
        {
            let purpose = Purpose::Control.into();
            let control_for = suspect.id.clone();
            let mut tests = stress.tests.clone();
            tests.retain(|plan| can_run(control, plan.test()));
            tasks.push(task(
                spec,
                control,
                Stress {
                    purpose,
                    control_for,
                    gpu: control.gpu.clone(),
                    tests,
                    ..stress
                },
            ));
        }
    }
    if tasks.is_empty() && !loaded && !load.is_holding_back {
        let nodes = targets.chunk_by(|left, right| left.node.name() == right.node.name());
        tasks.extend(
            nodes
                .flat_map(|node| {
                    Some(together(spec, node))
                        .filter(|all| !all.is_empty() && load.admit(node[0].node))
                })
                .flatten(),
        );
    }
    tasks
}

/// A card that failed in company and passed alone gets its company again, once.
fn together(spec: &BurnInSpec, node: &[Target<'_>]) -> Vec<Task> {
    let cards: Vec<_> = node
        .iter()
        .filter(|it| it.gpu.is_some() && it.fit_for_load())
        .filter_map(|it| Some((it, it.attempt(Purpose::First)?.task.stress()?)))
        .collect();
    let passed_alone = cards
        .iter()
        .any(|(card, _)| card.attempt(Purpose::Retest).is_some_and(Attempt::is_clean));
    if cards.len() < 2
        || !passed_alone
        || cards
            .iter()
            .any(|(card, _)| card.attempt(Purpose::Together).is_some())
    {
        return Vec::new();
    }
    let again = |(card, first): &(&Target<'_>, &Stress)| {
        let start_after_ms = SETTLING_MS + first.start_after_ms;
        task(
            spec,
            card,
            Stress {
                purpose: Purpose::Together.into(),
                budget_ms: shortened(first),
                start_after_ms,
                ..(*first).clone()
            },
        )
    };
    cards.iter().map(again).collect()
}

fn shortened(first: &Stress) -> u64 {
    first
        .budget_ms
        .min(first.heating.map_or(0, |heating| heating.limit_ms) + LONGEST_RETEST_MS)
}

/// After wrong results, only the tests that gave them. After a hang or a crash, all of them.
fn replay(trouble: &Attempt) -> Option<Stress> {
    let first = trouble.task.stress()?;
    let replayed = |plan: &TestPlan| {
        let failed = trouble
            .errors
            .iter()
            .find(|errors| errors.test == plan.test);
        let by_vote =
            |errors: &&Miscompares| errors.samples.iter().any(|sample| sample.part == plan.test);
        let again = failed
            .or(trouble.errors.iter().find(by_vote))
            .map(|errors| TestPlan {
                first_round: errors.round,
                min_rounds: RETEST_ROUNDS,
                ..*plan
            });
        again.or((trouble.errors.is_empty() || plan.test() == Test::Heat).then_some(*plan))
    };
    let mut tests: Vec<_> = first.tests.iter().filter_map(replayed).collect();
    let until_c = trouble
        .errors
        .iter()
        .filter_map(|errors| errors.temperature_c)
        .max();
    let heating = first.heating.map(|heating| Heating { until_c, ..heating });
    if heating.is_some() && tests.iter().all(|plan| plan.test() != Test::Heat) {
        tests.insert(
            0,
            TestPlan {
                test: Test::Heat.into(),
                min_rounds: 1,
                first_round: 0,
            },
        );
    }
    Some(Stress {
        tests,
        heating,
        budget_ms: shortened(first),
        // A host takes as much as time allows, and has to take no less this time.
        memory_bytes: trouble
            .coverage
            .as_ref()
            .filter(|_| first.gpu.is_none())
            .map_or(0, |coverage| coverage.tested_bytes),
        control_for: String::new(),
        start_after_ms: SETTLING_MS,
        ..first.clone()
    })
}
