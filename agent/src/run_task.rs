//! Runs one task, from taking its locks to the end of its last process.

use std::collections::BTreeSet;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use fleet_platform::{hardware, network_ports};
use fleet_proto::ending::Kind;
use fleet_proto::ids::{DeviceId, TaskId};
use fleet_proto::network_port::Link;
use fleet_proto::observation::Fact;
use fleet_proto::stress::Purpose;
use fleet_proto::task::Work;
use fleet_proto::{Ending, Observation, Ports, Ready, Stress, Task, text};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{sleep, timeout};

use crate::card_lock::CardLocks;
use crate::journal::Journal;
use crate::monitor::Monitor;
use crate::pulse_barrier::PulseTicket;
use crate::steps::Membership;
use crate::supervise::{Supervision, run_stress};
use crate::{Config, card_lock, far_end, inventory, traffic, trial};

/// Giving back a large host's memory takes a while. A worker that outlasts this is abandoned.
const EXIT_DEADLINE: Duration = Duration::from_secs(30);

/// What a running task tells the agent's main loop.
pub(crate) enum Update {
    /// The task has something for the coordinator.
    Observed(Box<Observation>),
    /// No process of this task is left, so its devices are free.
    Released(TaskId),
}

/// A task, with everything that ties it to the rest of the agent.
pub(crate) struct Assignment {
    /// The task as the coordinator sent it.
    pub task: Task,
    /// The agent's settings.
    pub config: Config,
    /// Where the node's load is kept on disk.
    pub journal: Arc<Journal>,
    /// Present if the task has a pulse test.
    pub pulse_ticket: Option<PulseTicket>,
    /// Present if the task is a member of a step.
    pub membership: Option<Membership>,
    /// The devices that the agent's tasks hold, this one's included.
    pub held: watch::Receiver<BTreeSet<DeviceId>>,
    /// Brings the ending with which the agent stops the task.
    pub stop: oneshot::Receiver<Ending>,
    /// The way to the main loop.
    pub updates: mpsc::UnboundedSender<Update>,
}

/// What every kind of work needs to know of its task, and its way to report.
pub(crate) struct TaskContext<'a> {
    /// The task whose work this is.
    pub task: &'a Task,
    /// The agent's settings.
    pub config: &'a Config,
    /// Present if the task is a member of a step.
    pub membership: Option<&'a Membership>,
    /// Absent for work whose observations are of no interest, such as heating for a trial.
    pub updates: Option<&'a mpsc::UnboundedSender<Update>>,
}

impl TaskContext<'_> {
    /// Sends a fact to the coordinator.
    pub(crate) fn emit(&self, fact: Fact) {
        if let Some(updates) = self.updates {
            let observation = Box::new(observation(self.task, fact));
            updates.send(Update::Observed(observation)).ok();
        }
    }

    /// Sends each of these facts to the coordinator.
    pub(crate) fn emit_all(&self, facts: impl IntoIterator<Item = Fact>) {
        for fact in facts {
            self.emit(fact);
        }
    }

    /// Tells the coordinator that this member of a step holds its devices and can start.
    pub(crate) fn report_ready(&self) {
        self.emit(Fact::Ready(Ready::default()));
    }

    /// Reports that the task is ready, waits until its whole step is, and gives the members'
    /// addresses by index. A task that runs alone reports nothing and goes on at once.
    pub(crate) async fn wait_for_go(&self) -> Vec<String> {
        self.wait_for_go_at(String::new()).await
    }

    /// The same, for a member that has an address to give the others.
    pub(crate) async fn wait_for_go_at(&self, address: String) -> Vec<String> {
        let Some(membership) = self.membership else {
            return Vec::new();
        };
        self.emit(Fact::Ready(Ready { address }));
        membership.go().await
    }

    /// Tells the task's partners on this node, if it has any, how its load ended.
    pub(crate) fn load_ended(&self, ending: &Ending) {
        if let Some(membership) = self.membership {
            membership.load_ended(ending);
        }
    }

    /// Waits until another member of the task's step has failed, which may be never.
    async fn partner_ended(&self) -> Ending {
        match self.membership {
            Some(membership) => membership.partner_ended().await,
            None => pending().await,
        }
    }
}

/// What a task has taken so far. It outlives the work, which may be dropped at any moment.
#[derive(Default)]
struct Resources {
    locks: CardLocks,
    supervision: Supervision,
    /// The card that a passive member guards.
    far_card: Option<Monitor>,
}

/// A fact of this task, stamped with the present time.
pub(crate) fn observation(task: &Task, fact: Fact) -> Observation {
    Observation {
        task: task.id.clone(),
        device: task.device().into(),
        unix_ms: fleet_platform::unix_ms(),
        fact: Some(fact),
    }
}

/// The ending of every task of an agent that is shutting down.
pub(crate) fn agent_stopped() -> Ending {
    Ending::new(Kind::Unreachable, "the agent was stopped")
}

/// Runs a task. Its last observation is always its ending.
pub(crate) async fn run_task(assignment: Assignment) {
    let task = &assignment.task;
    let updates = &assignment.updates;
    let context = TaskContext {
        task,
        config: &assignment.config,
        membership: assignment.membership.as_ref(),
        updates: Some(updates),
    };
    let mut resources = Resources::default();
    resources.supervision.journal = Some(assignment.journal.clone());
    resources.supervision.pulse_ticket = assignment.pulse_ticket;

    emit_host_health(&context);
    let ending = tokio::select! {
        biased;
        stop = assignment.stop => stop.unwrap_or_else(|_| agent_stopped()),
        ending = context.partner_ended() => ending,
        ending = deadline(task) => ending,
        ending = work(&context, &assignment.held, &mut resources) => ending,
    };
    context.load_ended(&ending);
    resources.supervision.pulse_ticket = None;

    if let Some(monitor) = resources.far_card.take() {
        far_end::report(&context, monitor, &ending).await;
    }
    let processes_ended = end_processes(&context, &mut resources.supervision);
    let is_stuck = timeout(EXIT_DEADLINE, processes_ended).await.is_err();
    assignment.journal.note(task.run, task.device(), None).await;
    emit_last_facts(&context, &mut resources.supervision, &ending);

    let ended = Update::Observed(Box::new(observation(task, Fact::Ending(ending))));
    let released = Update::Released(task.id.as_str().into());
    if is_stuck {
        // The run goes on without this device, which stays held for as long as the process lives.
        updates.send(ended).ok();
        end_processes(&context, &mut resources.supervision).await;
        drop(resources);
        updates.send(released).ok();
    } else {
        // The ending may bring a retest at once, so the device has to be free before it.
        drop(resources);
        updates.send(released).ok();
        updates.send(ended).ok();
    }
}

async fn deadline(task: &Task) -> Ending {
    sleep(Duration::from_millis(task.deadline_ms)).await;
    let allowed = text::duration(task.deadline_ms);
    Ending::new(
        Kind::ToolFailed,
        format!("the task ran past its deadline of {allowed}"),
    )
}

/// Locks the task's cards and does its work.
async fn work(
    context: &TaskContext<'_>,
    held: &watch::Receiver<BTreeSet<DeviceId>>,
    resources: &mut Resources,
) -> Ending {
    match card_lock::take(&context.config.lock_dir, context.task).await {
        Ok(locks) => resources.locks = locks,
        Err(busy) => return busy,
    }
    match &context.task.work {
        Some(Work::Survey(_)) => {
            context.wait_for_go().await;
            context.emit(Fact::Inventory(inventory::take(context.config).await));
            Ending::new(Kind::Completed, "")
        }
        Some(Work::Stress(stress)) => match node_in_use(stress, context.config, held).await {
            Some(busy) => busy,
            None => run_stress(&mut resources.supervision, context, stress).await,
        },
        Some(Work::Trial(trial)) => {
            match trial::run(&mut resources.supervision, context, trial).await {
                Ok(()) => Ending::new(Kind::Completed, ""),
                Err(ending) => ending,
            }
        }
        Some(Work::WatchFarEnd(watch)) => {
            far_end::watch(context, watch, &mut resources.far_card).await
        }
        Some(Work::Traffic(traffic)) => {
            match traffic::run(&mut resources.supervision, context, traffic).await {
                Ok(()) => Ending::new(Kind::Completed, ""),
                Err(ending) => ending,
            }
        }
        None => Ending::new(
            Kind::ToolFailed,
            "this agent does not know the task; upgrade it",
        ),
    }
}

/// A retest or a control comes long after the survey, so the node is looked over again.
async fn node_in_use(
    stress: &Stress,
    config: &Config,
    held: &watch::Receiver<BTreeSet<DeviceId>>,
) -> Option<Ending> {
    if stress.share_node || stress.purpose() == Purpose::First {
        return None;
    }
    let mut inventory = inventory::take(config).await;
    // The far card of a link is checked by whoever guards it, who may not have arrived yet.
    let far_index = stress.peer.as_ref().map(|peer| peer.index);
    inventory.gpus.retain(|gpu| {
        let device = DeviceId::gpu(&config.node, gpu.index);
        !held.borrow().contains(&device) && Some(gpu.index) != far_index
    });
    let busy = inventory.busy_card()?;
    Some(Ending::new(
        Kind::Busy,
        format!("gpu{} of its node is in use", busy.index),
    ))
}

/// Kills the task's child, and waits until no process of its step is left on its devices.
/// On a hung card that may take for ever.
async fn end_processes(context: &TaskContext<'_>, supervision: &mut Supervision) {
    if let Some(child) = &mut supervision.child {
        if context.task.trial().is_some() {
            trial::stop_job(context, child).await;
        }
        child.kill().await;
    }
    if let Some(membership) = context.membership {
        membership.partners_gone().await;
    }
}

/// Sends the error counts of the host's memory, if the task tests the host.
fn emit_host_health(context: &TaskContext<'_>) {
    let stress = context.task.stress();
    if stress.is_some_and(|stress| stress.gpu.is_none()) {
        context.emit(Fact::Health(hardware::host_health(&context.config.sysfs)));
    }
}

/// Sends what is left to say before the task's ending.
fn emit_last_facts(context: &TaskContext<'_>, supervision: &mut Supervision, ending: &Ending) {
    context.emit_all(supervision.recorder.flush());
    emit_host_health(context);
    if context.task.stress().is_some() {
        let ports = hardware::ports(&context.config.sysfs);
        let mut roce_ports = network_ports::list(&context.config.sysfs);
        roce_ports.retain(|port| port.link() == Link::Roce);
        if !ports.is_empty() || !roce_ports.is_empty() {
            context.emit(Fact::Ports(Ports { ports, roce_ports }));
        }
    }
    let is_the_cards_fault = matches!(
        ending.kind(),
        Kind::TooHot | Kind::Hung | Kind::Crashed | Kind::CardLost
    );
    if is_the_cards_fault {
        context.emit_all(supervision.recorder.lead_up());
    }
}
