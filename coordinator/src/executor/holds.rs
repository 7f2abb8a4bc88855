//! Under a scheduler, a task is sent only once its node is held, which keeps jobs off that node.
//! The executor only publishes the nodes that it wants. The reconciler makes the slow calls.

use std::collections::BTreeSet;
use std::time::Instant;

use fleet_diagnosis::{Attempt, NodeEvidence};
use fleet_proto::coordinator_message::Message as Order;
use fleet_proto::ids::NodeName;
use fleet_proto::{Ending, Run, Task};
use fleet_scheduler::holding::{Answer, HoldRequest, HoldRequests};
use tokio::sync::watch;

use super::active_run::Delivery;
use super::{ActiveRun, Executor, absence, dispatch};

/// The nodes that the runs want held, and those that are.
#[derive(Default)]
pub struct Holds {
    /// There is a scheduler. Without one, any node may be loaded at once.
    is_needed: bool,
    pub requests: watch::Sender<HoldRequests>,
    /// Numbers the requests, so that a late answer to an earlier one is not taken for this one's.
    requests_made: u64,
    held: BTreeSet<NodeName>,
}

impl Holds {
    pub fn new(is_needed: bool) -> Self {
        Self {
            is_needed,
            ..Self::default()
        }
    }

    /// Whether the node may be loaded now.
    pub fn allow(&self, node: &str) -> bool {
        !self.is_needed || self.held.contains(node)
    }

    /// The same, and if it may not, the node is asked for.
    pub fn secure(&mut self, node: &str, run: &Run) -> bool {
        if self.allow(node) {
            return true;
        }
        let spec = run.spec.as_ref();
        let waits_for_jobs = run.insists();
        // A run that takes a node over from a rolling test does not take over its patience.
        let is_alike = |request: &HoldRequest| request.waits_for_jobs == waits_for_jobs;
        if !self.requests.borrow().get(node).is_some_and(is_alike) {
            self.requests_made += 1;
            let request = HoldRequest {
                number: self.requests_made,
                allocation: spec.map(|spec| spec.allocation.clone()).unwrap_or_default(),
                on_drained: spec.is_some_and(|spec| spec.on_drained),
                waits_for_jobs,
            };
            self.requests.send_modify(|requests| {
                requests.insert(node.into(), request);
            });
        }
        false
    }

    /// Asks again for the nodes of a run that is taken up after a restart. Otherwise the reconciler
    /// would take their drains for left-overs, and lift them.
    pub fn resume(&mut self, active: &ActiveRun) {
        for node in active.evidence.nodes.values() {
            let is_needed = if active.is_patient() {
                active.occupies(node.name())
            } else {
                node.is_working() || has_flaw(node) || active.keeps_as_partner(node)
            };
            if is_needed {
                self.secure(node.name(), &active.run);
            }
        }
    }

    fn give_up(&mut self, is_spare: impl Fn(&str) -> bool) {
        self.requests.send_if_modified(|requests| {
            let before = requests.len();
            requests.retain(|node, _| !is_spare(node));
            self.held.retain(|node| requests.contains_key(&**node));
            requests.len() < before
        });
    }

    fn is_awaited(&self, answer: &Answer) -> bool {
        let requests = self.requests.borrow();
        requests
            .get(&answer.node)
            .is_some_and(|request| request.number == answer.number)
    }
}

fn has_flaw(node: &NodeEvidence) -> bool {
    let is_flawed = |attempt: &Attempt| attempt.task.stress().is_some() && !attempt.is_clean();
    node.attempts.iter().any(is_flawed)
}

impl ActiveRun {
    /// A node that has passed goes back at once. One with any flaw is kept for its retest, and for
    /// its verdict. In a test of the network, any node may yet be needed as a partner.
    fn needs(&self, name: &str) -> bool {
        if self.is_patient() {
            return self.occupies(name);
        }
        let Some(node) = self.evidence.nodes.get(name) else {
            return false;
        };
        let is_in_use =
            node.is_working() || self.unsettled.contains(name) || self.run.reproduce().is_some();
        is_in_use || has_flaw(node) || self.keeps_as_partner(node)
    }

    fn keeps_as_partner(&self, node: &NodeEvidence) -> bool {
        let tests_network = self
            .run
            .burn_in()
            .is_some_and(|spec| spec.network.is_some());
        tests_network && node.can_send_traffic()
    }
}

impl Executor {
    pub(super) fn give_up_spare_holds(&mut self) {
        // A run that is being judged has given its evidence away, and cannot say what it needs.
        if self.runs.values().any(|active| active.judging.is_some()) {
            return;
        }
        self.holds.give_up(|name| {
            !self.unwatched.contains_key(name)
                && !self.runs.values().any(|active| active.needs(name))
        });
    }

    pub(super) fn take_hold_answers(&mut self, answers: Vec<Answer>, now: Instant) {
        let mut refused = BTreeSet::new();
        for answer in answers {
            if !self.holds.is_awaited(&answer) {
                continue;
            }
            match answer.held {
                Ok(()) => self.send_waiting_tasks(&answer.node, now),
                Err(why) => {
                    self.close_refused_tasks(&answer.node, &why, now);
                    refused.insert(answer.node);
                }
            }
        }
        self.holds.give_up(|name| refused.contains(name));
    }

    /// Sends the tasks that waited for this node's hold, with their partners on other nodes.
    fn send_waiting_tasks(&mut self, node: &str, now: Instant) {
        let is_news = self.holds.held.insert(node.into());
        if !is_news {
            return;
        }
        for active in self.runs.values_mut() {
            let mut waiting: Vec<Task> = Vec::new();
            for own in active.evidence.open_tasks(node) {
                // A step with two members on this node comes up twice.
                if !waiting.iter().any(|task| task.id == own.id) {
                    waiting.extend(dispatch::with_partners(active, own).into_iter().cloned());
                }
            }
            for task in &waiting {
                if !active.is_cancelling() {
                    active.restart_deadline_if_unsent(task, now);
                    dispatch::send_task(active, task, &mut self.holds, &mut self.registry, now);
                } else if active.delivery(task) == Some(Delivery::NotSent) {
                    // It will never be sent, so no agent will report on it.
                    active.close(task, absence::cancelled(), &mut self.uncommitted);
                } else if task.trial().is_none() {
                    // It may be running, so its agent has to say when it has stopped. For a trial,
                    // that was settled when the agent joined.
                    dispatch::send_task(active, task, &mut self.holds, &mut self.registry, now);
                    self.registry
                        .send(&task.node, Order::StopTask(task.id.clone()), now);
                }
            }
        }
    }

    fn close_refused_tasks(&mut self, node: &str, why: &Ending, now: Instant) {
        for active in self.runs.values() {
            for task in active.evidence.open_tasks(node) {
                // The hold may have been lost under a task that is running.
                self.registry
                    .send(node, Order::StopTask(task.id.clone()), now);
                active.close(task, why.clone(), &mut self.uncommitted);
            }
        }
    }
}
