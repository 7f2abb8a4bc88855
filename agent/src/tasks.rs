//! The table of a node's running tasks, which starts each at most once and can stop any of them.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use fleet_proto::ending::Kind;
use fleet_proto::ids::{DeviceId, TaskId};
use fleet_proto::{Clue, Ending, Task};
use tokio::sync::{mpsc, oneshot, watch};

use crate::Config;
use crate::journal::Journal;
use crate::pulse_barrier::PulseBarrier;
use crate::run_task::{Assignment, Update, run_task};
use crate::steps::Steps;

/// How many ids are kept to recognise a task that is sent again.
const REMEMBERED_TASKS: usize = 4096;

struct Running {
    task: Task,
    began_unix_ms: u64,
    /// Absent once the task has been told to stop.
    stop: Option<oneshot::Sender<Ending>>,
}

/// The tasks that still have processes or hold devices.
pub(crate) struct Tasks {
    /// The steps that these tasks are members of.
    pub steps: Steps,
    config: Config,
    journal: Arc<Journal>,
    pulse_barrier: PulseBarrier,
    running: HashMap<TaskId, Running>,
    /// The newest first.
    seen: VecDeque<TaskId>,
    held: watch::Sender<BTreeSet<DeviceId>>,
    /// Unbounded, because each task thins its own observations and the main loop never waits.
    updates: mpsc::UnboundedSender<Update>,
}

impl Tasks {
    /// An empty table, whose tasks will report to `updates`.
    pub(crate) fn new(
        config: &Config,
        boot_id: &str,
        updates: mpsc::UnboundedSender<Update>,
    ) -> Self {
        Self::with_journal(config, Journal::new(&config.state_dir, boot_id), updates)
    }

    /// The same, for tasks that write nothing in the state folder.
    pub(crate) fn without_journal(config: &Config, updates: mpsc::UnboundedSender<Update>) -> Self {
        Self::with_journal(config, Journal::unwritten(), updates)
    }

    fn with_journal(
        config: &Config,
        journal: Journal,
        updates: mpsc::UnboundedSender<Update>,
    ) -> Self {
        Self {
            steps: Steps::default(),
            config: config.clone(),
            journal: Arc::new(journal),
            pulse_barrier: PulseBarrier::default(),
            running: HashMap::new(),
            seen: VecDeque::new(),
            held: watch::Sender::default(),
            updates,
        }
    }

    /// Whether no task is running.
    pub(crate) fn is_empty(&self) -> bool {
        self.running.is_empty()
    }

    /// The ids of the running tasks, in no order.
    pub(crate) fn ids(&self) -> Vec<String> {
        self.running.keys().map(TaskId::to_string).collect()
    }

    /// Starts a task, unless it has been seen before. With a `refusal`, or if one of its devices
    /// is held, the task does not start and the error is its ending.
    pub(crate) fn start(&mut self, task: &Task, refusal: Option<Ending>) -> Result<(), Ending> {
        let id = TaskId::from(task.id.as_str());
        if self.seen.contains(&id) {
            return Ok(());
        }
        self.seen.truncate(REMEMBERED_TASKS);
        self.seen.push_front(id.clone());

        // A refusal drops this, which stops the task's partners.
        let membership = self.steps.join(task);
        if let Some(ending) = refusal {
            return Err(ending);
        }
        if self.holds_any(&task.devices) {
            return Err(Ending::new(
                Kind::Busy,
                "another test, or a worker that would not die, still holds it",
            ));
        }

        let (stop_sender, stop) = oneshot::channel();
        let running = Running {
            task: task.clone(),
            began_unix_ms: fleet_platform::unix_ms(),
            stop: Some(stop_sender),
        };
        self.running.insert(id, running);
        self.publish_held();
        tokio::spawn(run_task(Assignment {
            task: task.clone(),
            config: self.config.clone(),
            journal: self.journal.clone(),
            pulse_ticket: self.pulse_barrier.join(task),
            membership,
            held: self.held.subscribe(),
            stop,
            updates: self.updates.clone(),
        }));
        Ok(())
    }

    /// Stops the chosen tasks with this ending. A task that was stopped before keeps its first.
    pub(crate) fn stop(&mut self, ending: &Ending, is_chosen: impl Fn(&Task) -> bool) {
        for running in self.running.values_mut() {
            if is_chosen(&running.task)
                && let Some(stop) = running.stop.take()
            {
                stop.send(ending.clone()).ok();
            }
        }
    }

    /// Stops every task with this ending.
    pub(crate) fn stop_all(&mut self, ending: &Ending) {
        self.stop(ending, |_| true);
    }

    /// Forgets a task that has no process left, which frees its devices.
    pub(crate) fn release(&mut self, id: &TaskId) {
        self.running.remove(id);
        self.publish_held();
    }

    /// The tests that a line of the kernel's log belongs to: those of its card, or of the host if
    /// it names none, that began before it was logged.
    pub(crate) fn concerned_by(&self, clue: &Clue) -> impl Iterator<Item = &Task> {
        let logged_unix_ms = match clue.at {
            Some(at) if at.zone_known => at.unix_ms.unwrap_or(0),
            _ => 0,
        };
        self.running
            .values()
            .filter(move |running| logged_unix_ms >= running.began_unix_ms as i64)
            .map(|running| &running.task)
            .filter(|task| tested_pci_address(task) == Some(&clue.pci_address))
    }

    fn holds_any(&self, devices: &[String]) -> bool {
        let held = self.held.borrow();
        devices.iter().any(|device| held.contains(device.as_str()))
    }

    fn publish_held(&self) {
        let tasks = self.running.values().map(|running| &running.task);
        let devices = tasks.flat_map(|task| &task.devices);
        self.held
            .send_replace(devices.map(|device| device.as_str().into()).collect());
    }
}

/// The address of the card that a stress test loads, which is empty for the host.
fn tested_pci_address(task: &Task) -> Option<&str> {
    match &task.stress()?.gpu {
        Some(gpu) => Some(&gpu.pci_address),
        None => Some(""),
    }
}
