//! What a run's watchers are told.

use std::collections::{HashMap, HashSet};
use std::time::Instant;

use fleet_diagnosis::{Attempt, Evidence};
use fleet_proto::stress::Purpose;
use fleet_proto::{BurnInSpec, DeviceProgress, Progress, Run};

use super::active_run::{ActiveRun, OpenTask};

const DEVICES_SHOWN: usize = 16;

/// For each node, its devices and how many of them are done. Only the nodes with news are counted again.
pub struct Counts {
    by_node: HashMap<String, (u32, u32)>,
    outdated: HashSet<String>,
}

impl Counts {
    pub fn of(evidence: &Evidence) -> Self {
        Self {
            by_node: HashMap::new(),
            outdated: evidence.nodes.keys().cloned().collect(),
        }
    }

    pub fn outdate(&mut self, node: &str) {
        self.outdated.insert(node.into());
    }

    fn totals(&mut self, spec: &BurnInSpec, evidence: &Evidence) -> (u32, u32) {
        for name in self.outdated.drain() {
            let targets = evidence
                .nodes
                .get(&name)
                .map(|node| node.targets(spec))
                .unwrap_or_default();
            let done = targets.iter().filter(|it| {
                it.obstacle.is_some()
                    || (it.attempts().next().is_some()
                        && it.attempts().all(|it| it.ending.is_some()))
            });
            self.by_node
                .insert(name, (targets.len() as u32, done.count() as u32));
        }
        self.by_node
            .values()
            .fold((0, 0), |all, own| (all.0 + own.0, all.1 + own.1))
    }
}

impl ActiveRun {
    fn remaining_ms(&self, online: impl Fn(&str) -> bool, now: Instant) -> u64 {
        let left_ms = |task: &OpenTask| {
            task.budget_ms.map_or(self.spec.duration_ms, |it| {
                it.saturating_sub((now - task.since).as_millis() as u64)
            })
        };
        let nodes = || self.evidence.nodes.values();
        let running_ms = self.open.values().map(left_ms).max().unwrap_or(0);
        let queued = nodes()
            .filter(|node| node.attempts.is_empty() && online(node.name()))
            .count() as u64;
        let is_limited = self.spec.max_parallel > 0 || !self.spec.limits.is_empty();
        let at_once = nodes()
            .filter(|node| is_limited && node.is_working())
            .count() as u64;
        let in_waves_ms = running_ms
            + if at_once == 0 {
                0
            } else {
                queued.div_ceil(at_once) * self.spec.duration_ms
            };
        in_waves_ms.max(queued * self.spec.stagger_ms + queued.min(1) * self.spec.duration_ms)
    }

    pub fn publish(&mut self, online: impl Fn(&str) -> bool, now: Instant) {
        let (devices, devices_done) = self.counts.totals(&self.spec, &self.evidence);
        let attempts = || self.evidence.nodes.values().flat_map(|node| &node.attempts);
        let mut running: Vec<_> = attempts()
            .filter(|it| it.ending.is_none() && !it.task.devices.is_empty())
            .collect();
        running.sort_by_cached_key(|attempt| attempt.errors.is_empty());
        let trials = self.run.reproduce().map(|_| {
            attempts()
                .filter(|it| it.task.trial().is_some() && it.ending.is_some())
                .count()
        });
        self.progress.send_replace(Progress {
            run: Some(self.run.clone()),
            elapsed_ms: self.elapsed_ms(),
            trials_done: trials.unwrap_or(0) as u32,
            remaining_ms: self.remaining_ms(online, now),
            devices,
            devices_running: running.len() as u32,
            devices_done,
            running: running
                .into_iter()
                .take(DEVICES_SHOWN)
                .map(device_progress)
                .collect(),
            notices: self.notices.iter().cloned().collect(),
        });
    }

    pub fn publish_end(self, run: Run) {
        let elapsed_ms = self.elapsed_ms();
        let notices = self.notices.into();
        self.progress.send_modify(|last| {
            let devices = last.devices;
            let trials_done = last.trials_done;
            *last = Progress {
                run: Some(run),
                elapsed_ms,
                devices,
                devices_done: devices,
                trials_done,
                notices,
                ..Progress::default()
            };
        });
    }
}

fn device_progress(attempt: &Attempt) -> DeviceProgress {
    let heats = attempt.task.stress().is_some_and(|stress| {
        stress
            .tests
            .iter()
            .any(|plan| plan.test() == fleet_proto::Test::Heat)
    });
    let activity = match attempt.purpose() {
        None => "trial",
        Some(Purpose::Retest) => "retest",
        Some(Purpose::Control) => "control",
        Some(Purpose::Together) => "together",
        _ if attempt.is_of_link() => "link",
        _ if attempt.coverage.is_none() => "starting",
        _ if heats && attempt.heated.is_none() => "heating",
        _ => "testing",
    };
    let total = attempt.total();
    DeviceProgress {
        device: attempt.task.device().into(),
        activity: activity.into(),
        rounds: total.rounds,
        wrong: total.wrong,
        temperature_c: attempt.latest.temperature_c.map(|spread| spread.max as i32),
        power_w: attempt.latest.power_w.map(|spread| spread.mean as u32),
    }
}
