//! Under a scheduler, a task is sent only once its node is held.

use std::collections::BTreeSet;
use std::time::Instant;

use fleet_diagnosis::NodeEvidence;
use fleet_proto::Run;
use fleet_proto::coordinator_message::Message as Order;
use fleet_proto::run::State;
use fleet_scheduler::holding::{Answer, HoldRequest, HoldRequests};
use tokio::sync::watch;

use super::{ActiveRun, Executor};

#[derive(Default)]
pub struct Holds {
    is_needed: bool,
    pub wishes: watch::Sender<HoldRequests>,
    wishes_made: u64,
    held: BTreeSet<String>,
}

impl Holds {
    pub fn new(is_needed: bool) -> Self {
        Self {
            is_needed,
            ..Self::default()
        }
    }

    pub fn allow(&self, node: &str) -> bool {
        !self.is_needed || self.held.contains(node)
    }

    /// Whether the node may be loaded now. If not, it is asked for.
    pub fn secure(&mut self, node: &str, run: &Run) -> bool {
        if !self.allow(node) && !self.wishes.borrow().contains_key(node) {
            self.wishes_made += 1;
            let (allocation, on_drained) = run
                .spec
                .as_ref()
                .map(|it| (it.allocation.clone(), it.on_drained))
                .unwrap_or_default();
            let wish = HoldRequest {
                number: self.wishes_made,
                allocation,
                on_drained,
            };
            self.wishes
                .send_modify(|wishes| drop(wishes.insert(node.into(), wish)));
        }
        self.allow(node)
    }

    /// For a run that is taken up again, before its marks can be taken for spare.
    pub fn resume(&mut self, active: &ActiveRun) {
        for node in active
            .evidence
            .nodes
            .values()
            .filter(|node| node.is_working() || has_flaw(node))
        {
            self.secure(node.name(), &active.run);
        }
    }

    pub fn give_up(&mut self, is_spare: impl Fn(&str) -> bool) {
        self.wishes.send_if_modified(|wishes| {
            let spare = wishes.extract_if(.., |node, _| is_spare(node)).count();
            self.held.retain(|node| wishes.contains_key(node));
            spare > 0
        });
    }
}

fn has_flaw(node: &NodeEvidence) -> bool {
    node.attempts
        .iter()
        .any(|attempt| attempt.task.stress().is_some() && !attempt.is_clean())
}

impl ActiveRun {
    /// A node that has passed goes back at once. One with any flaw is kept for its retest, and for its verdict.
    fn needs(&self, name: &str) -> bool {
        self.evidence.nodes.get(name).is_some_and(|node| {
            let is_in_use = node.is_working()
                || self.unsettled.contains(name)
                || self.run.reproduce().is_some();
            is_in_use || has_flaw(node)
        })
    }
}

impl Executor {
    pub(super) fn give_up_spare_holds(&mut self) {
        // A run that is being judged has given its evidence away.
        if self.runs.values().all(|active| active.judging.is_none()) {
            self.holds.give_up(|name| {
                !self.unwatched.contains_key(name) && !self.runs.values().any(|it| it.needs(name))
            });
        }
    }

    pub(super) fn take_answers(&mut self, answers: Vec<Answer>, now: Instant) {
        let mut refused = BTreeSet::new();
        for Answer { node, number, held } in answers {
            let is_current = self
                .holds
                .wishes
                .borrow()
                .get(&node)
                .is_some_and(|wish| wish.number == number);
            if !is_current || (held.is_ok() && !self.holds.held.insert(node.clone())) {
                continue;
            }
            let start_id = self.registry.nodes.get(&node).map(|it| it.start_id.clone());
            for active in self.runs.values() {
                for task in active
                    .evidence
                    .nodes
                    .get(&node)
                    .into_iter()
                    .flat_map(|it| it.open_attempts())
                    .map(|it| &it.task)
                {
                    let Some(open) = active.open.get(&task.id) else {
                        continue;
                    };
                    let is_wanted = active.run.state() == State::Running
                        && Some(&open.start_id) == start_id.as_ref();
                    match &held {
                        Ok(()) if is_wanted => self.registry.send(&node, active.order(task), now),
                        Ok(()) => {}
                        Err(ending) => {
                            self.registry
                                .send(&node, Order::StopTask(task.id.clone()), now);
                            self.uncommitted.push(open.closed(&task.id, ending.clone()));
                        }
                    }
                }
            }
            refused.extend(held.is_err().then_some(node));
        }
        self.holds.give_up(|name| refused.contains(name));
    }
}
