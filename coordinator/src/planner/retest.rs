//! A retest replays what failed, as hot as it was then, beside a sound device that does the same.

use std::collections::{BTreeSet, HashMap};

use fleet_diagnosis::{Attempt, Target};
use fleet_proto::stress::Purpose;
use fleet_proto::{BurnInSpec, Heating, Stress, Task, Test, TestPlan};

use super::{Load, SECOND, task};

/// After heating. A retest ends sooner at its first error.
const LONGEST_RETEST_MS: u64 = 120 * SECOND;
const RETEST_ROUNDS: u32 = 3;

pub fn next<'a>(spec: &BurnInSpec, targets: &[Target<'a>], mut load: Load<'a>) -> Vec<Task> {
    let stresses =
        || targets.iter().flat_map(|target| target.attempts()).filter_map(|attempt| attempt.task.stress());
    let controlled: BTreeSet<&str> = stresses().map(|stress| &*stress.control_for).collect();
    let working = |target: &&Target<'_>| target.attempts().any(|attempt| attempt.ending.is_none());
    let mut held: BTreeSet<&str> = targets.iter().filter(working).map(|target| &*target.id).collect();
    // A card that was busy as a control has an owner by now.
    let usable = |target: &&Target<'_>| {
        target.is_sound() && target.attempts().all(|attempt| attempt.ending.is_none() || attempt.is_clean())
    };
    let mut sound: HashMap<_, Vec<&Target<'a>>> = HashMap::new();
    for target in targets.iter().filter(usable) {
        sound.entry((target.gpu.is_some(), target.software())).or_default().push(target);
    }

    let mut tasks = Vec::new();
    for suspect in targets.iter().filter(|target| target.fit_for_load()) {
        let Some(stress) =
            suspect.first_trouble().filter(|trouble| trouble.ending.is_some()).and_then(replay)
        else {
            continue;
        };
        let node = suspect.node.name();
        if suspect.attempt(Purpose::Retest).is_none() {
            // Alone on its node but for its control, so that what recurs is its own.
            if load.nodes.contains(node) || !load.admit(node) {
                continue;
            }
            tasks.push(task(spec, suspect, Stress { purpose: Purpose::Retest.into(), ..stress.clone() }));
        }
        if controlled.contains(&*suspect.id) {
            continue;
        }
        let likeness = |other: &Target<'_>| (other.model() != suspect.model(), other.node.name() != node);
        let candidates =
            sound.get(&(suspect.gpu.is_some(), suspect.software())).map_or(&[][..], Vec::as_slice);
        let free = candidates.iter().filter(|other| !held.contains(&*other.id));
        if let Some(control) =
            free.min_by_key(|other| likeness(other)).filter(|control| load.admit(control.node.name()))
        {
            held.insert(&control.id);
            let (purpose, control_for) = (Purpose::Control.into(), suspect.id.clone());
            tasks.push(task(
                spec,
                control,
                Stress { purpose, control_for, gpu: control.gpu.clone(), ..stress },
            ));
        }
    }
    tasks
}

/// After wrong results, only the tests that gave them. After a hang or a crash, all of them.
fn replay(trouble: &Attempt) -> Option<Stress> {
    let first = trouble.task.stress()?;
    let replayed = |plan: &TestPlan| {
        let failed = trouble.errors.iter().find(|errors| errors.test == plan.test);
        let again =
            failed.map(|errors| TestPlan { first_round: errors.round, min_rounds: RETEST_ROUNDS, ..*plan });
        again.or((trouble.errors.is_empty() || plan.test() == Test::Heat).then_some(*plan))
    };
    let mut tests: Vec<_> = first.tests.iter().filter_map(replayed).collect();
    let until_c = trouble.errors.iter().filter_map(|errors| errors.temperature_c).max();
    let heating = first.heating.map(|heating| Heating { until_c, ..heating });
    if heating.is_some() && tests.iter().all(|plan| plan.test() != Test::Heat) {
        tests.insert(0, TestPlan { test: Test::Heat.into(), min_rounds: 1, first_round: 0 });
    }
    Some(Stress {
        tests,
        heating,
        budget_ms: first.budget_ms.min(heating.map_or(0, |heating| heating.limit_ms) + LONGEST_RETEST_MS),
        // A host takes as much as time allows, and has to take no less this time.
        memory_bytes: trouble
            .coverage
            .as_ref()
            .filter(|_| first.gpu.is_none())
            .map_or(0, |coverage| coverage.tested_bytes),
        control_for: String::new(),
        start_after_ms: 0,
        ..first.clone()
    })
}
