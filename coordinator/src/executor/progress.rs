//! What a run's watchers are told of how far it has come.

use std::collections::{HashMap, HashSet};
use std::time::Instant;

use fleet_diagnosis::{Attempt, Evidence, NodeEvidence, Target};
use fleet_proto::ids::NodeName;
use fleet_proto::stress::Purpose;
use fleet_proto::{BurnInSpec, DeviceProgress, Progress, Run, Test};

use super::active_run::{ActiveRun, OpenTask};
use crate::planner::flows;

const DEVICES_SHOWN: usize = 16;

#[derive(Clone, Copy, Default)]
struct Count {
    devices: u32,
    done: u32,
}

/// How many devices each node has, and how many are done. Only nodes with news are counted again.
pub struct DeviceCounts {
    by_node: HashMap<NodeName, Count>,
    changed: HashSet<NodeName>,
}

impl DeviceCounts {
    pub fn of(evidence: &Evidence) -> Self {
        let changed = evidence
            .nodes
            .values()
            .map(|node| node.name().into())
            .collect();
        Self {
            by_node: HashMap::new(),
            changed,
        }
    }

    pub fn mark_changed(&mut self, node: &str) {
        self.changed.insert(node.into());
    }

    fn total(&mut self, spec: &BurnInSpec, evidence: &Evidence, is_patient: bool) -> Count {
        for name in self.changed.drain() {
            let node = evidence.nodes.get(&*name);
            let targets = node.map(|node| node.targets(spec)).unwrap_or_default();
            let is_to_start_again = is_patient && node.is_some_and(NodeEvidence::was_interrupted);
            let is_through = |target: &&Target<'_>| is_done(target) && !is_to_start_again;
            let done = targets.iter().filter(is_through).count();
            let ports = node.map(count_ports).unwrap_or_default();
            self.by_node.insert(
                name,
                Count {
                    devices: targets.len() as u32 + ports.devices,
                    done: done as u32 + ports.done,
                },
            );
        }
        let mut total = Count::default();
        for count in self.by_node.values() {
            total.devices += count.devices;
            total.done += count.done;
        }
        total
    }
}

/// A port counts from its first flow on, and is done between flows.
fn count_ports(node: &NodeEvidence) -> Count {
    let flows = || {
        node.attempts
            .iter()
            .filter(|attempt| attempt.task.flow().is_some())
    };
    let ports: HashSet<_> = flows().map(|attempt| attempt.task.device()).collect();
    let running = flows().filter(|attempt| attempt.ending.is_none()).count();
    Count {
        devices: ports.len() as u32,
        done: ports.len().saturating_sub(running) as u32,
    }
}

fn is_done(target: &Target<'_>) -> bool {
    let has_begun = target.attempts().next().is_some();
    let is_at_rest = target.attempts().all(|attempt| attempt.ending.is_some());
    target.obstacle.is_some() || (has_begun && is_at_rest)
}

impl ActiveRun {
    /// An estimate from the budgets. It leaves out retests, and cards that are still heating.
    fn remaining_ms(
        &self,
        spec: &BurnInSpec,
        is_online: impl Fn(&str) -> bool,
        now: Instant,
    ) -> u64 {
        let test_ms = if spec.is_network_only() {
            flows::planned_ms(spec)
        } else {
            spec.duration_ms
        };
        let left_ms = |task: &OpenTask| match task.budget_ms {
            Some(budget_ms) => budget_ms.saturating_sub((now - task.since).as_millis() as u64),
            // A survey has its node's whole test before it.
            None => test_ms,
        };
        let running_ms = self.open.values().map(left_ms).max().unwrap_or(0);
        let nodes = self.evidence.nodes.values();
        let queued = nodes
            .clone()
            .filter(|node| node.attempts.is_empty() && is_online(node.name()))
            .count() as u64;
        if queued == 0 {
            return running_ms;
        }

        // Under a limit, the queue goes through in waves about as large as the present one.
        let is_limited = spec.max_parallel > 0 || !spec.limits.is_empty();
        let working = nodes.filter(|node| node.is_working()).count() as u64;
        let waves = if is_limited && working > 0 {
            queued.div_ceil(working)
        } else {
            0
        };
        let by_waves_ms = running_ms + waves * test_ms;
        let by_stagger_ms = queued * spec.stagger_ms + test_ms;
        by_waves_ms.max(by_stagger_ms)
    }

    /// Gives the watchers the present state.
    pub fn publish(&mut self, is_online: impl Fn(&str) -> bool, now: Instant) {
        let mut progress = Progress {
            run: Some(self.run.clone()),
            elapsed_ms: self.elapsed_ms(),
            notices: self.notices.to_vec(),
            ..Progress::default()
        };
        if let Some(spec) = self.run.burn_in() {
            let is_patient = self.is_patient();
            let count = self.counts.total(spec, &self.evidence, is_patient);
            progress.devices = count.devices;
            progress.devices_done = count.done;
            progress.remaining_ms = self.remaining_ms(spec, is_online, now);
        }

        if self.is_patient() {
            let is_waiting = |name: &&NodeName| !self.occupies(name);
            progress.nodes_waiting = self.unsettled.iter().filter(is_waiting).count() as u32;
        }

        let mut running = Vec::new();
        for attempt in self.evidence.attempts() {
            match attempt.ending {
                None if !attempt.task.is_survey() => running.push(attempt),
                // A trial on several nodes counts once.
                Some(_) if attempt.task.trial().is_some() && attempt.task.member_index() == 0 => {
                    progress.trials_done += 1;
                }
                _ => {}
            }
        }
        // Those in trouble come first.
        running.sort_by_cached_key(|attempt| attempt.errors.is_empty());
        progress.devices_running = running.len() as u32;
        progress.running = running
            .into_iter()
            .take(DEVICES_SHOWN)
            .map(device_progress)
            .collect();
        self.progress.send_replace(progress);
    }

    /// Gives the watchers the finished run, which ends their streams.
    pub fn publish_end(self, run: Run) {
        let elapsed_ms = self.elapsed_ms();
        self.progress.send_modify(|last| {
            *last = Progress {
                run: Some(run),
                elapsed_ms,
                devices: last.devices,
                devices_done: last.devices,
                trials_done: last.trials_done,
                notices: self.notices.to_vec(),
                ..Progress::default()
            };
        });
    }
}

fn device_progress(attempt: &Attempt) -> DeviceProgress {
    let activity = match attempt.purpose() {
        None if attempt.task.flow().is_some() => "flow",
        None if attempt.task.all_reduce().is_some() => "all-reduce",
        None => "trial",
        Some(Purpose::Retest) => "retest",
        Some(Purpose::Control) => "control",
        Some(Purpose::Together) => "together",
        Some(Purpose::First) if attempt.is_of_link() => "link",
        Some(Purpose::First) if attempt.coverage.is_none() => "starting",
        Some(Purpose::First) if attempt.has_test(Test::Heat) && attempt.heated.is_none() => {
            "heating"
        }
        Some(Purpose::First) => "testing",
    };
    let total = attempt.total();
    DeviceProgress {
        device: attempt.task.device().into(),
        activity: activity.into(),
        rounds: total.rounds,
        wrong: total.wrong,
        temperature_c: attempt.latest_temperature_c,
        power_w: attempt.latest_power_w,
    }
}
