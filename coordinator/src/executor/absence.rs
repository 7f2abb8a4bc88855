//! Nodes that come back, and tasks whose agents never will.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use fleet_proto::coordinator_message::Message as Order;
use fleet_proto::ending::Kind;
use fleet_proto::run::State;
use fleet_proto::{Ending, Hello};
use tonic::Status;

use super::{Executor, GIVE_UP, Stream};

/// Nodes that fall silent within this long of each other do so for one reason.
const AT_ONCE: Duration = Duration::from_secs(30);

impl Executor {
    pub(super) fn join(
        &mut self,
        hello: &Hello,
        stream: Stream,
        now: Instant,
    ) -> Result<u64, Status> {
        let session = self.registry.join(hello, stream, now)?;
        let name = hello
            .inventory
            .as_ref()
            .map_or("", |inventory| &inventory.node);
        tracing::info!(node = name, "joined");
        self.catching_up.insert(name.into());
        let mut unwanted: BTreeSet<_> = hello.running_tasks.iter().collect();
        for active in self.runs.values_mut() {
            let Some(node) = active.evidence.nodes.get(name) else {
                continue;
            };
            let cancelling = active.run.state() == State::Cancelling;
            active.stale = true;
            for task in node.open_attempts().map(|attempt| &attempt.task) {
                // A new agent is never given the old one's load: that load may be what took the node down.
                let Some(open) = active
                    .open
                    .get(&task.id)
                    .filter(|it| it.start_id == hello.start_id)
                else {
                    continue;
                };
                if cancelling && !hello.running_tasks.contains(&task.id) && task.trial().is_some() {
                    // Sent again, a job that never arrived would start with no environment, only to be stopped.
                    self.uncommitted.push(open.closed(
                        &task.id,
                        Ending::new(Kind::Cancelled, "the run was cancelled"),
                    ));
                    continue;
                }
                unwanted.remove(&task.id);
                if self.holds.secure(name, &active.run) {
                    self.registry.send(name, active.order(task), now);
                }
                if cancelling {
                    self.registry
                        .send(name, Order::StopTask(task.id.clone()), now);
                }
            }
        }
        unwanted
            .into_iter()
            .for_each(|id| self.registry.send(name, Order::StopTask(id.clone()), now));
        Ok(session)
    }

    /// Once a new agent has handed in its spool, what its forerunner left open will stay so.
    pub(super) fn close_orphans(&mut self) {
        let has_caught_up = |name: &String| {
            self.registry
                .nodes
                .get(name)
                .is_none_or(|node| !node.has_backlog())
        };
        for name in self.catching_up.extract_if(.., has_caught_up) {
            let Some(now) = self.registry.nodes.get(&name).filter(|node| node.online()) else {
                continue;
            };
            for (active, then) in self
                .runs
                .values()
                .filter_map(|it| Some((it, it.evidence.nodes.get(&name)?)))
            {
                for task in then.open_attempts().map(|attempt| &attempt.task) {
                    let Some(open) = active
                        .open
                        .get(&task.id)
                        .filter(|it| it.start_id != now.start_id)
                    else {
                        continue;
                    };
                    let rebooted =
                        task.stress().is_some() && now.inventory.boot_id != then.inventory.boot_id;
                    let ending = match now
                        .inventory
                        .collapse
                        .as_ref()
                        .filter(|load| load.run == task.run)
                    {
                        Some(load) => Ending::new(Kind::WentDown, load.account()),
                        None if rebooted => Ending::new(Kind::WentDown, "restarted under the load"),
                        None => {
                            Ending::new(Kind::Unreachable, "the agent restarted during the test")
                        }
                    };
                    self.uncommitted.push(open.closed(&task.id, ending));
                }
            }
        }
    }

    fn silence(&self, since: Instant) -> Ending {
        let nodes = || self.registry.nodes.values();
        let about_then = |other: Instant| other.max(since) - other.min(since) <= AT_ONCE;
        let others_silent = nodes()
            .filter(|node| node.last_silence.is_some_and(about_then))
            .count()
            .saturating_sub(1) as u32;
        let others_in_touch = nodes()
            .filter(|node| node.online() && !node.last_silence.is_some_and(about_then))
            .count() as u32;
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

    pub(super) fn close_overdue(&mut self, now: Instant) {
        // Counting the others takes a look at every node, and all that are given up in one tick fell silent together.
        let mut silence = None;
        let mut late = Vec::new();
        self.unwatched.retain(|_, since| now - *since <= GIVE_UP);
        for active in self.runs.values() {
            // A cancel does not wait for a node that is away: its lease stops the load there.
            let cancelling = active.run.state() == State::Cancelling;
            for (id, task) in &active.open {
                let node = self.registry.nodes.get(&task.node);
                let ending = match node.map_or(Some(Duration::MAX), |node| node.away(now)) {
                    Some(away) if cancelling => {
                        self.unwatched.extend(
                            now.checked_sub(away)
                                .map(|since| (task.node.clone(), since)),
                        );
                        Ending::new(
                            Kind::Unreachable,
                            "the node was out of touch when the run was cancelled",
                        )
                    }
                    None if cancelling && !self.holds.allow(&task.node) => {
                        Ending::new(Kind::Cancelled, "the run was cancelled")
                    }
                    Some(away) if away > GIVE_UP => {
                        match node.and_then(|node| node.fell_silent()) {
                            Some(since) if !task.device.is_empty() => {
                                silence.get_or_insert_with(|| self.silence(since)).clone()
                            }
                            _ => Ending::new(
                                Kind::Unreachable,
                                "the agent went away during the test",
                            ),
                        }
                    }
                    _ if now > task.since + task.deadline + 2 * GIVE_UP => {
                        late.push((task.node.clone(), id.clone()));
                        Ending::new(
                            Kind::ToolFailed,
                            "the agent did not end the task by its deadline",
                        )
                    }
                    _ => continue,
                };
                self.uncommitted.push(task.closed(id, ending));
            }
        }
        late.into_iter()
            .for_each(|(node, id)| self.registry.send(&node, Order::StopTask(id), now));
    }
}
