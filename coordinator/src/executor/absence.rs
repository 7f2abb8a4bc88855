//! Nodes that come back, and tasks whose agents never will.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use fleet_proto::coordinator_message::Message as Order;
use fleet_proto::ending::Kind;
use fleet_proto::{Ending, Hello, Inventory, Task};
use tonic::Status;

use super::active_run::Delivery;
use super::registry::Registry;
use super::{Executor, Stream, dispatch};

/// Nodes that fall silent within this long of each other do so for one reason.
const AT_ONCE: Duration = Duration::from_secs(30);

pub(super) fn cancelled() -> Ending {
    Ending::new(Kind::Cancelled, "the run was cancelled")
}

fn name_in(hello: &Hello) -> &str {
    let inventory = hello.inventory.as_ref();
    inventory.map_or("", |inventory| &inventory.node)
}

impl Executor {
    /// Takes an agent in, sends it its tasks again, and stops those that no run wants.
    pub(super) fn join(
        &mut self,
        hello: &Hello,
        stream: Stream,
        now: Instant,
    ) -> Result<u64, Status> {
        let session = self.admit(hello, stream, now)?;
        self.send_tasks_again(name_in(hello), &hello.running_tasks, now);
        Ok(session)
    }

    /// Gives an agent its session, whose number this returns.
    pub(super) fn admit(
        &mut self,
        hello: &Hello,
        stream: Stream,
        now: Instant,
    ) -> Result<u64, Status> {
        let session = self.registry.join(hello, stream, now)?;
        tracing::info!(node = name_in(hello), "joined");
        Ok(session)
    }

    /// `running` are the ids of the tasks that the node's agent said it has.
    pub(super) fn send_tasks_again(&mut self, name: &str, running: &[String], now: Instant) {
        self.catching_up.insert(name.into());
        let mut unwanted: BTreeSet<_> = running.iter().collect();
        for active in self.runs.values_mut() {
            active.needs_planning |= active.evidence.nodes.contains_key(name);
            for task in &active.open_tasks(name) {
                if !dispatch::is_still_its_agent(active, task, &self.registry) {
                    continue;
                }
                let has_arrived = running.contains(&task.id);
                if active.is_cancelling() && task.trial().is_some() && !has_arrived {
                    // Sent again, the job would start with no environment, only to be stopped.
                    active.close(task, cancelled(), &mut self.uncommitted);
                    continue;
                }
                unwanted.remove(&task.id);
                dispatch::send_task(active, task, &mut self.holds, &mut self.registry, now);
                if active.is_cancelling() {
                    self.registry
                        .send(name, Order::StopTask(task.id.clone()), now);
                }
            }
        }
        for id in unwanted {
            self.registry.send(name, Order::StopTask(id.clone()), now);
        }
    }

    /// Closes the tasks that an earlier agent left open, once the new one has handed in its spool.
    pub(super) fn close_orphans(&mut self) {
        let nodes = &self.registry.nodes;
        let caught_up = self.catching_up.extract_if(.., |name| {
            nodes.get(name).is_none_or(|node| !node.has_backlog())
        });
        for name in caught_up {
            let Some(node) = nodes.get(&name).filter(|node| node.online()) else {
                continue;
            };
            for active in self.runs.values() {
                let Some(in_run) = active.evidence.nodes.get(&*name) else {
                    continue;
                };
                for task in active.evidence.open_tasks(&name) {
                    if !dispatch::is_still_its_agent(active, task, &self.registry) {
                        let ending = ending_of_orphan(task, &in_run.inventory, &node.inventory);
                        active.close(task, ending, &mut self.uncommitted);
                    }
                }
            }
        }
    }

    /// Closes the tasks of nodes that have stayed away too long, and tasks far past their
    /// deadlines.
    pub(super) fn close_overdue(&mut self, now: Instant) {
        let give_up = self.settings.timings.give_up();
        self.unwatched.retain(|_, since| now - *since <= give_up);
        // Working it out takes a look at every node. All that are given up in one tick fell silent
        // together, so they share it.
        let mut silence = None;
        // A node has many tasks, and to find it among thousands is most of this loop's work.
        let mut found = HashMap::new();

        for active in self.runs.values() {
            for (id, task) in &active.open {
                let absence = found.entry(&task.node).or_insert_with(|| {
                    let node = self.registry.nodes.get(&task.node);
                    let away = node.map_or(Some(Duration::MAX), |node| node.away(now));
                    (away, node.and_then(|node| node.fell_silent()))
                });
                let (away, fell_silent) = *absence;
                let ending = match away {
                    // A cancel does not wait for a node that is away: its lease stops the load
                    // there.
                    Some(away) if active.is_cancelling() => {
                        if let Some(since) = now.checked_sub(away) {
                            self.unwatched.insert(task.node.clone(), since);
                        }
                        let detail = "the node was out of touch when the run was cancelled";
                        Ending::new(Kind::Unreachable, detail)
                    }
                    // It waits for a hold, and has loaded nothing.
                    None if active.is_cancelling()
                        && !self.holds.allow(&task.node)
                        && (task.delivery == Delivery::NotSent || task.device.is_none()) =>
                    {
                        cancelled()
                    }
                    // Its node is being emptied, which takes as long as the jobs there do.
                    None if active.run.insists() && !self.holds.allow(&task.node) => {
                        continue;
                    }
                    Some(away) if away > give_up => match fell_silent {
                        Some(since) if task.device.is_some() => silence
                            .get_or_insert_with(|| ending_of_silence(&self.registry, since))
                            .clone(),
                        _ => Ending::new(Kind::Unreachable, "the agent went away during the test"),
                    },
                    _ if now > task.since + task.deadline + 2 * give_up => {
                        self.registry
                            .send(&task.node, Order::StopTask(id.to_string()), now);
                        Ending::new(
                            Kind::ToolFailed,
                            "the agent did not end the task by its deadline",
                        )
                    }
                    _ => continue,
                };
                self.uncommitted.close(id, task, ending);
            }
        }
    }
}

/// Why a task was left open, by the node's inventory `before` it and `after` its agent's return.
fn ending_of_orphan(task: &Task, before: &Inventory, after: &Inventory) -> Ending {
    if let Some(load) = &after.collapse
        && load.run == task.run
    {
        return Ending::new(Kind::WentDown, load.account());
    }
    let was_a_load = task.stress().is_some() || task.traffic().is_some();
    if was_a_load && after.boot_id != before.boot_id {
        return Ending::new(Kind::WentDown, "restarted under the load");
    }
    Ending::new(Kind::Unreachable, "the agent restarted during the test")
}

/// The ending for a node that fell silent at `since`. What other nodes did then tells a dead node
/// from a broken network.
fn ending_of_silence(registry: &Registry, since: Instant) -> Ending {
    let is_about_then = |other: Instant| other.max(since) - other.min(since) <= AT_ONCE;
    let mut silent = 0u32;
    let mut others_in_touch = 0;
    for node in registry.nodes.values() {
        if node.last_silence.is_some_and(is_about_then) {
            silent += 1;
        } else if node.online() {
            others_in_touch += 1;
        }
    }
    let others_silent = silent.saturating_sub(1);
    let detail = match (others_silent, others_in_touch) {
        (0, 0) => "the node went silent during the test",
        (0, _) => "the node went silent during the test, while others stayed in touch",
        (_, 0) => "all nodes went silent at once, during the test",
        _ => "several nodes went silent at once, during the test",
    };
    Ending {
        others_silent,
        others_in_touch,
        ..Ending::new(Kind::Silent, detail)
    }
}
