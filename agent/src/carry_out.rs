//! One task, from its locks to the end of its last process.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use fleet_proto::ending::Kind;
use fleet_proto::observation::Fact;
use fleet_proto::stress::Purpose;
use fleet_proto::task::Work;
use fleet_proto::{Ending, Observation, Ports, Stress, Task, text};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{sleep, timeout};

use crate::journal::Journal;
use crate::rendezvous::Ticket;
use crate::supervise::Supervision;
use crate::{Config, card_lock, inventory, sysfs};

/// Giving back a large host's memory takes a while. A worker that outlasts this is abandoned.
const EXIT_DEADLINE: Duration = Duration::from_secs(30);

pub enum Update {
    Observed(Box<Observation>),
    /// No process of this task is left.
    Released(String),
}

pub fn observation(task: &Task, fact: Fact) -> Observation {
    Observation {
        task: task.id.clone(),
        device: task.device().into(),
        unix_ms: fleet_platform::unix_ms(),
        fact: Some(fact),
    }
}

pub async fn carry_out(
    task: Task,
    config: Config,
    journal: Arc<Journal>,
    ticket: Option<Ticket>,
    held: watch::Receiver<BTreeSet<String>>,
    stopped: oneshot::Receiver<Ending>,
    updates: mpsc::UnboundedSender<Update>,
) {
    let emit = |fact| drop(updates.send(Update::Observed(Box::new(observation(&task, fact)))));
    let mut supervision = Supervision {
        journal: Some(journal.clone()),
        ticket,
        ..Supervision::default()
    };
    let host_health = || {
        task.stress()
            .filter(|stress| stress.gpu.is_none())
            .map(|_| Fact::Health(sysfs::host_health(&config.sysfs)))
    };
    host_health().into_iter().for_each(emit);
    let mut locks = Vec::new();
    let work = async {
        locks = match card_lock::take(&config.lock_dir, &task).await {
            Ok(taken) => taken,
            Err(busy) => return busy,
        };
        match &task.work {
            Some(Work::Survey(_)) => {
                emit(Fact::Inventory(inventory::take(&config).await));
                Ending::new(Kind::Completed, "")
            }
            Some(Work::Stress(stress)) => match node_in_use(stress, &config, &held).await {
                Some(busy) => busy,
                None => supervision
                    .watch(&task, stress, &config.timings, &emit)
                    .await
                    .map_or_else(|ending| ending, |never| match never {}),
            },
            Some(Work::Trial(trial)) => {
                crate::trial::run(&mut supervision, &task, trial, &config, &emit)
                    .await
                    .err()
                    .unwrap_or(Ending::new(Kind::Completed, ""))
            }
            Some(Work::WatchFarEnd(_)) | None => Ending::new(
                Kind::ToolFailed,
                "this agent does not know the task; upgrade it",
            ),
        }
    };
    let overdue = format!(
        "the task ran past its deadline of {}",
        text::duration(task.deadline_ms)
    );
    let ending = tokio::select! {
        ending = work => ending,
        ending = stopped => ending.unwrap_or_else(|_| Ending::new(Kind::Unreachable, "the agent was stopped")),
        () = sleep(Duration::from_millis(task.deadline_ms)) => Ending::new(Kind::ToolFailed, overdue),
    };

    drop(supervision.ticket.take());
    let mut survivor = None;
    if let Some(mut worker) = supervision.worker {
        survivor = timeout(EXIT_DEADLINE, worker.kill())
            .await
            .is_err()
            .then_some(worker);
    }
    journal.note(task.run, task.device(), None).await;
    let ports = task
        .stress()
        .map(|_| sysfs::ports(&config.sysfs))
        .filter(|ports| !ports.is_empty())
        .map(|ports| Fact::Ports(Ports { ports }));
    supervision
        .recorder
        .flush()
        .into_iter()
        .chain(host_health())
        .chain(ports)
        .for_each(emit);
    if matches!(
        ending.kind(),
        Kind::TooHot | Kind::Hung | Kind::Crashed | Kind::CardLost
    ) {
        supervision.recorder.lead_up().into_iter().for_each(emit);
    }
    // The ending may bring a retest at once, so the device is released before it wherever it can be.
    let release = || {
        drop(locks);
        updates.send(Update::Released(task.id.clone())).ok();
    };
    match survivor {
        None => {
            release();
            emit(Fact::Ending(ending));
        }
        Some(mut worker) => {
            emit(Fact::Ending(ending));
            worker.kill().await;
            release();
        }
    }
}

/// A retest or a control comes long after the survey, so the node is looked over again.
async fn node_in_use(
    stress: &Stress,
    config: &Config,
    held: &watch::Receiver<BTreeSet<String>>,
) -> Option<Ending> {
    if stress.share_node || stress.purpose() == Purpose::First {
        return None;
    }
    let mut inventory = inventory::take(config).await;
    inventory.gpus.retain(|gpu| {
        !held
            .borrow()
            .contains(&fleet_proto::ids::gpu(&config.node, gpu.index))
    });
    inventory.busy_card().map(|gpu| {
        Ending::new(
            Kind::Busy,
            format!("gpu{} of its node is in use", gpu.index),
        )
    })
}
