//! `reproduce` surveys its nodes, and then runs trials in waves. No trial starts while another's result is out,
//! because failures end sooner than passes and would be over-counted.

use fleet_diagnosis::{Evidence, Experiment, Placement};
use fleet_proto::task::Work;
use fleet_proto::{ReproduceSpec, Task};

use super::{DEADLINE_ALLOWANCE_MS, LEASE_MS, survey};
use crate::scope::MAX_DURATION_MS;

pub fn next(
    spec: &ReproduceSpec,
    evidence: &Evidence,
    online: &dyn Fn(&str) -> bool,
    elapsed_ms: u64,
) -> Vec<Task> {
    let attempts = || evidence.nodes.values().flat_map(|node| &node.attempts);
    if attempts().next().is_none() {
        return evidence
            .nodes
            .values()
            .filter(|node| online(node.name()))
            .map(survey)
            .collect();
    }
    let done = attempts()
        .filter(|attempt| attempt.task.trial().is_some())
        .count() as u32;
    let left_ms = if spec.duration_ms == 0 {
        MAX_DURATION_MS
    } else {
        spec.duration_ms.saturating_sub(elapsed_ms)
    };
    if attempts().any(|attempt| attempt.ending.is_none()) || done >= spec.max_trials || left_ms == 0
    {
        return Vec::new();
    }
    let timeout_ms = if spec.duration_ms > 0 && !(1..=left_ms).contains(&spec.timeout_ms) {
        left_ms
    } else {
        spec.timeout_ms
    };
    let task = |(number, placement): (u32, Placement<'_>)| {
        let mut task = placement.task(spec, number);
        let earlier = evidence.nodes[&task.node]
            .attempts
            .iter()
            .rfind(|it| it.task.devices.iter().any(|id| task.devices.contains(id)));
        let was_heated = earlier
            .and_then(|it| it.task.trial())
            .is_some_and(|trial| trial.heat_first);
        if let Some(Work::Trial(trial)) = &mut task.work {
            trial.timeout_ms = timeout_ms;
            trial.cool_first = was_heated && !trial.heat_first;
        }
        let deadline_ms = if timeout_ms == 0 {
            MAX_DURATION_MS
        } else {
            timeout_ms
        } + DEADLINE_ALLOWANCE_MS;
        Task {
            deadline_ms,
            lease_ms: LEASE_MS,
            ..task
        }
    };
    let most = spec.parallel.clamp(1, spec.max_trials - done);
    (done + 1..)
        .zip(Experiment::new(spec, evidence).next(most as usize, online))
        .map(task)
        .collect()
}
