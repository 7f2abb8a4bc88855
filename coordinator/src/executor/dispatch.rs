//! Sends tasks to their agents, and leads the members of a step through their rendezvous.
//!
//! Every order here follows from what is stored, and does no harm when it is repeated. So an agent
//! that reconnects, or a coordinator that takes over, simply sends it again.

use std::collections::BTreeSet;
use std::time::Instant;

use fleet_diagnosis::StepState;
use fleet_proto::coordinator_message::Message as Order;
use fleet_proto::ending::Kind;
use fleet_proto::ids::RunId;
use fleet_proto::{EndMember, Ending, Go, Task};

use super::active_run::Delivery;
use super::holds::Holds;
use super::registry::Registry;
use super::{ActiveRun, Executor};

/// The tasks of this one's step that have not ended. For most tasks, that is the task alone.
pub(super) fn with_partners<'a>(active: &'a ActiveRun, task: &'a Task) -> Vec<&'a Task> {
    match task.step().and_then(|id| active.evidence.step(id)) {
        Some(step) => step.open_tasks().collect(),
        None => vec![task],
    }
}

/// Sends a task once all the nodes of its step are held, and asks for those that are not.
pub(super) fn send_task(
    active: &mut ActiveRun,
    task: &Task,
    holds: &mut Holds,
    registry: &mut Registry,
    now: Instant,
) {
    let nodes: BTreeSet<_> = with_partners(active, task)
        .iter()
        .map(|member| &member.node)
        .collect();
    let mut are_all_held = true;
    for node in nodes {
        are_all_held &= holds.secure(node, &active.run);
    }
    if !are_all_held || !is_still_its_agent(active, task, registry) {
        return;
    }
    registry.send(&task.node, active.start_order(task), now);
    if let Some(open) = active.open.get_mut(task.id.as_str()) {
        open.delivery = Delivery::Sent;
    }

    // An agent that has been away may have missed what its step did meanwhile.
    let state = task
        .step()
        .and_then(|id| active.evidence.step(id))
        .map(|step| step.state());
    if let Some(order) = state.and_then(|state| member_order(active, task, &state)) {
        registry.send(&task.node, order, now);
    }
}

/// A new agent is never given the old one's load, because that load may be what took the node down.
pub(super) fn is_still_its_agent(active: &ActiveRun, task: &Task, registry: &Registry) -> bool {
    let open = active.open.get(task.id.as_str());
    let node = registry.nodes.get(task.node.as_str());
    open.zip(node)
        .is_some_and(|(open, node)| open.start_id == node.start_id)
}

/// What a member is to be told while its step is in that state.
fn member_order(active: &ActiveRun, member: &Task, state: &StepState) -> Option<Order> {
    let task = member.id.clone();
    match state {
        StepState::Gathering => None,
        StepState::Running(_) if active.is_cancelling() => None,
        StepState::Running(addresses) => Some(Order::Go(Go {
            task,
            addresses: addresses.clone(),
        })),
        StepState::Completed => Some(Order::EndMember(EndMember {
            task,
            completed: true,
        })),
        StepState::Broken => Some(Order::EndMember(EndMember {
            task,
            completed: false,
        })),
    }
}

impl Executor {
    /// Tells a step's members what follows, after one of them has become ready or has ended.
    pub(super) fn direct_step(&mut self, run: RunId, step_id: &str, now: Instant) {
        let Some(active) = self.runs.get_mut(&run) else {
            return;
        };
        let Some(step) = active.evidence.step(step_id) else {
            return;
        };
        let state = step.state();
        let mut perhaps_unsent = Vec::new();
        for member in step.open_tasks() {
            let delivery = active.delivery(member);
            if state == StepState::Broken && delivery == Some(Delivery::NotSent) {
                // No agent will report on a member that was still waiting for a hold.
                let detail = "another task of its step could not run";
                active.close(
                    member,
                    Ending::new(Kind::PartnerEnded, detail),
                    &mut self.uncommitted,
                );
                continue;
            }
            if let Some(order) = member_order(active, member, &state) {
                self.registry.send(&member.node, order, now);
            }
            if state == StepState::Broken && delivery == Some(Delivery::Unknown) {
                perhaps_unsent.push(member.clone());
            }
        }
        // Only the agent knows whether it has such a member, and how that ended. If it has not, the
        // member now ends before it has loaded anything.
        for member in perhaps_unsent {
            send_task(active, &member, &mut self.holds, &mut self.registry, now);
        }
    }
}
