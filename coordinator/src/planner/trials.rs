//! The order of `reproduce`: it surveys its nodes, and then runs trials in waves.
//!
//! A trial is one step, with a task on each of its nodes. No trial starts while another's
//! result is out, because failures end sooner than passes and would be over-counted.

use fleet_diagnosis::{Attempt, Evidence, Experiment};
use fleet_proto::task::Work;
use fleet_proto::{ReproduceSpec, Task};

use super::tasks::{self, DEADLINE_ALLOWANCE_MS};
use super::{Plan, Presence, Step, Surroundings};
use crate::scope::MAX_DURATION_MS;

pub fn next(spec: &ReproduceSpec, evidence: &Evidence, around: &Surroundings<'_>) -> Plan {
    let is_online = |name: &str| (around.presence)(name) == Presence::Online;
    let steps = if evidence.attempts().next().is_none() {
        let online = evidence
            .nodes
            .values()
            .filter(|node| is_online(node.name()));
        online.map(tasks::survey).map(Step::single).collect()
    } else {
        next_wave(spec, evidence, &is_online, around.elapsed_ms)
    };
    Plan {
        steps,
        waiting: false,
    }
}

fn next_wave(
    spec: &ReproduceSpec,
    evidence: &Evidence,
    is_online: &dyn Fn(&str) -> bool,
    elapsed_ms: u64,
) -> Vec<Step> {
    let is_under_way = evidence.attempts().any(|attempt| attempt.ending.is_none());
    let trials = evidence
        .attempts()
        .filter_map(|attempt| attempt.task.trial());
    let done = trials.map(|trial| trial.number).max().unwrap_or(0);
    let is_time_up = spec.duration_ms > 0 && elapsed_ms >= spec.duration_ms;
    if is_under_way || done >= spec.max_trials || is_time_up {
        return Vec::new();
    }

    let timeout_ms = timeout_ms(spec, elapsed_ms);
    let longest_ms = if timeout_ms == 0 {
        MAX_DURATION_MS
    } else {
        timeout_ms
    };
    let most = spec.parallel.clamp(1, spec.max_trials - done);
    let placements = Experiment::new(spec, evidence).next(most as usize, is_online);

    let mut wave = Vec::new();
    for (number, placement) in (done + 1..).zip(placements) {
        let mut members = placement.tasks(spec, number);
        for task in &mut members {
            task.deadline_ms = longest_ms + DEADLINE_ALLOWANCE_MS;
            let is_still_hot = was_last_heated(evidence, task);
            if let Some(Work::Trial(trial)) = &mut task.work {
                trial.timeout_ms = timeout_ms;
                trial.cool_first = is_still_hot && !trial.heat_first;
            }
        }
        wave.push(Step::together(members, Vec::new()));
    }
    wave
}

/// A trial's own limit, or what is left of the run's time if that is less. 0 is no limit.
fn timeout_ms(spec: &ReproduceSpec, elapsed_ms: u64) -> u64 {
    if spec.duration_ms == 0 {
        return spec.timeout_ms;
    }
    let left_ms = spec.duration_ms.saturating_sub(elapsed_ms);
    if spec.timeout_ms == 0 {
        left_ms
    } else {
        spec.timeout_ms.min(left_ms)
    }
}

/// Whether the last trial on any of the task's cards heated them first.
fn was_last_heated(evidence: &Evidence, task: &Task) -> bool {
    let Some(node) = evidence.nodes.get(task.node.as_str()) else {
        return false;
    };
    let shares_a_card = |attempt: &&Attempt| {
        attempt
            .task
            .devices
            .iter()
            .any(|id| task.devices.contains(id))
    };
    let last = node.attempts.iter().rfind(shares_a_card);
    last.and_then(|attempt| attempt.task.trial())
        .is_some_and(|trial| trial.heat_first)
}
