//! Which nodes are idle, for the runs that wait for that and give way to others.
//!
//! The executor publishes the nodes that it needs to know of, and the reconciler asks the scheduler.
//! With no scheduler, only a survey can tell that a node is busy.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use fleet_diagnosis::NodeEvidence;
use fleet_proto::coordinator_message::Message as Order;
use fleet_proto::run::State;
use fleet_proto::{RunSpec, Task};
use fleet_scheduler::occupancy::Occupancy;
use tokio::sync::watch;

use super::active_run::Delivery;
use super::{ActiveRun, Executor, absence};

/// A node that seemed idle and was not is left alone for a time, which doubles from try to try.
const FIRST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(15 * 60);

/// The nodes whose occupancy matters.
#[derive(Clone, Default, PartialEq)]
pub struct Interest {
    /// Their tests are to give way at once, so they are asked for often.
    pub under_test: BTreeSet<String>,
    /// They wait for their turn.
    pub waiting: BTreeSet<String>,
}

struct Pause {
    until: Instant,
    length: Duration,
    /// The test was one that does not give way to jobs, so a job cannot have been the cause.
    outlasts_jobs: bool,
}

/// What is known of who is using the nodes.
#[derive(Default)]
pub struct Idleness {
    has_scheduler: bool,
    pub interest: watch::Sender<Interest>,
    occupancies: HashMap<String, Occupancy>,
    pauses: HashMap<String, Pause>,
}

impl Idleness {
    pub fn new(has_scheduler: bool) -> Self {
        Self {
            has_scheduler,
            ..Self::default()
        }
    }

    /// Takes in what the scheduler has said.
    pub fn update(&mut self, occupancies: BTreeMap<String, Occupancy>) {
        for (node, occupancy) in occupancies {
            // The scheduler knows what the node is used for, and will say when that is over.
            let is_explained = |pause: &Pause| is_for_jobs(&occupancy) && !pause.outlasts_jobs;
            if self.pauses.get(&node).is_some_and(is_explained) {
                self.pauses.remove(&node);
            }
            self.occupancies.insert(node, occupancy);
        }
    }

    /// What the scheduler last said of the node, if that still matters to a run.
    pub fn occupancy(&self, node: &str) -> Option<&Occupancy> {
        if self.has_scheduler {
            self.occupancies.get(node)
        } else {
            Some(&Occupancy::Idle)
        }
    }

    pub fn is_paused(&self, node: &str, now: Instant) -> bool {
        self.pauses.get(node).is_some_and(|pause| now < pause.until)
    }

    /// Leaves alone a node whose test has just been interrupted, unless the scheduler knows why.
    pub fn pause(&mut self, node: &str, insists: bool, now: Instant) {
        let is_explained = !insists && self.occupancy(node).is_some_and(is_for_jobs);
        if is_explained || self.is_paused(node, now) {
            return;
        }
        let length = match self.pauses.get(node) {
            Some(last) if now < last.until + LONGEST_PAUSE => LONGEST_PAUSE.min(2 * last.length),
            _ => FIRST_PAUSE,
        };
        let pause = Pause {
            until: now + length,
            length,
            outlasts_jobs: insists,
        };
        self.pauses.insert(node.into(), pause);
    }

    /// Whether a run with this spec may load the node now, as far as jobs are concerned.
    pub fn allows(&self, spec: &RunSpec, node: &str, now: Instant) -> bool {
        let is_in_the_way = |occupancy| stands_in_the_way(occupancy, spec);
        !self.is_paused(node, now) && !self.occupancy(node).is_none_or(is_in_the_way)
    }

    fn publish(&mut self, interest: Interest) {
        // An old answer must not pass for a new one when the node matters again.
        self.occupancies.retain(|node, _| {
            interest.under_test.contains(node) || interest.waiting.contains(node)
        });
        self.interest.send_if_modified(|published| {
            let is_news = *published != interest;
            *published = interest;
            is_news
        });
    }
}

fn is_for_jobs(occupancy: &Occupancy) -> bool {
    matches!(occupancy, Occupancy::Busy(_) | Occupancy::Wanted)
}

fn stands_in_the_way(occupancy: &Occupancy, spec: &RunSpec) -> bool {
    match occupancy {
        Occupancy::Idle => false,
        Occupancy::Busy(_) | Occupancy::Wanted => !spec.insists(),
        Occupancy::Drained(_) => !spec.on_drained,
        Occupancy::Draining(_) | Occupancy::PoweringDown => true,
        // An operator's run goes on to be refused its hold, so that its report says what is wrong.
        Occupancy::Unknown => spec.rolling.is_some(),
    }
}

impl ActiveRun {
    /// Whether it waits for idle nodes, and gives way. A rolling test does.
    pub fn is_patient(&self) -> bool {
        self.run.when_idle().is_some()
    }

    /// Whether no other run may take the node. A patient run gives up one that it has yet to test.
    /// It keeps one that it has tested, since its verdicts reach the fleet's state only at its end.
    pub fn owns(&self, name: &str) -> bool {
        let Some(node) = self.evidence.nodes.get(name) else {
            return false;
        };
        if !self.is_patient() {
            return !node.never_joined();
        }
        let is_through = !node.is_working() && !self.unsettled.contains(name);
        let has_result = !node.attempts.is_empty() && !node.was_interrupted() && is_through;
        self.run.rolling().is_none() && (has_result || node.is_in_doubt())
    }

    /// Whether it is loading the node, or has something to follow up there.
    pub fn occupies(&self, name: &str) -> bool {
        let node = self.evidence.nodes.get(name);
        self.is_at_work_on(name) || node.is_some_and(NodeEvidence::is_in_doubt)
    }

    fn is_at_work_on(&self, name: &str) -> bool {
        let node = self.evidence.nodes.get(name);
        node.is_some_and(NodeEvidence::is_working) || self.between_tasks.contains(name)
    }

    fn nodes_under_test(&self) -> BTreeSet<String> {
        let with_tasks = self.open.values().map(|task| &task.node);
        let all = with_tasks.chain(&self.between_tasks);
        all.map(|name| name.to_string()).collect()
    }

    /// Ends a rolling test early. The note lets its node keep its place in the queue.
    fn give_way(&mut self, name: &str, why: &str) {
        self.run.set_state(State::Cancelling);
        self.needs_planning = true;
        // The load may be what took the agent away, so that counts as a try.
        let node = self.evidence.nodes.get(name);
        if !node.is_some_and(NodeEvidence::went_away) {
            self.run.ending_note = format!("This rolling test gave way, because {why}.");
        }
    }
}

impl Executor {
    /// Whether a patient run, which has been taken out of `self.runs`, may load the node now.
    pub(super) fn is_free_for(&self, active: &ActiveRun, name: &str, now: Instant) -> bool {
        let Some((node, spec)) = active
            .evidence
            .nodes
            .get(name)
            .zip(active.run.spec.as_ref())
        else {
            return false;
        };
        // No job is to get a card that has just given a wrong result.
        if node.is_in_doubt() {
            return true;
        }
        let mut others = self.runs.values();
        let is_taken = others.any(|other| other.owns(name) || other.occupies(name));
        !is_taken && self.idleness.allows(spec, name, now)
    }

    /// Whether a run that has yet to begin must wait for a patient one to leave some of its nodes.
    pub(super) fn awaits_handover(&self, active: &ActiveRun) -> bool {
        if active.is_patient() || active.is_cancelling() || active.task_count > 0 {
            return false;
        }
        let is_in_the_way = |other: &ActiveRun| {
            let mut names = other.evidence.nodes.keys();
            names.any(|name| other.is_at_work_on(name) && active.owns(name))
        };
        self.runs.values().any(is_in_the_way)
    }

    /// Why a patient run has to leave a node that it is testing, if it does.
    fn reason_to_leave(&self, active: &ActiveRun, name: &str) -> Option<String> {
        let node = active.evidence.nodes.get(name)?;
        if node.is_in_doubt() {
            return None;
        }
        let spec = active.run.spec.as_ref()?;
        let mut others = self.runs.values().filter(|other| other.id() != active.id());
        if let Some(other) = others.find(|other| other.owns(name)) {
            return Some(format!("run {} wants the node", other.id()));
        }
        if let Some(occupancy) = self.idleness.occupancy(name)
            && stands_in_the_way(occupancy, spec)
        {
            return Some(occupancy.to_string());
        }
        if spec.insists() && !self.holds.allow(name) && !self.rolling.is_in_hours() {
            return Some("its hours ended while the node was still busy".into());
        }
        // The other cards need not finish a test that will be run again.
        let what_happened = if node.went_away() {
            "its agent was out of touch"
        } else {
            "the node turned out to be busy"
        };
        node.was_interrupted().then(|| what_happened.into())
    }

    /// Stops the patient runs' tasks on the nodes that someone else wants.
    ///
    /// A node stays held until its agent has said that the load has stopped.
    pub(super) fn give_way(&mut self, now: Instant) {
        let ids: Vec<_> = self.runs.keys().copied().collect();
        for id in ids {
            let is_at_work = |active: &ActiveRun| active.is_patient() && active.judging.is_none();
            if !self.runs.get(&id).is_some_and(is_at_work) {
                continue;
            }
            if let Some(mut active) = self.runs.remove(&id) {
                self.leave_wanted_nodes(&mut active, now);
                self.runs.insert(id, active);
            }
        }
    }

    /// The same for one run, which has been taken out of `self.runs`.
    pub(super) fn leave_wanted_nodes(&mut self, active: &mut ActiveRun, now: Instant) {
        let is_rolling = active.run.rolling().is_some();
        let mut names = active.nodes_under_test();
        if is_rolling {
            // It ends even if it has not begun, so that another node can have its place.
            names.insert(active.run.nodes.clone());
        }
        for name in names {
            let Some(why) = self.reason_to_leave(active, &name) else {
                continue;
            };
            self.idleness.pause(&name, active.run.insists(), now);
            let tasks = active.open_tasks(&name);
            for task in &tasks {
                self.stop(active, task, now);
            }
            if is_rolling && !active.is_cancelling() {
                active.give_way(&name, &why);
            }
            if !tasks.is_empty() {
                active.notices.note_giving_way(&name, &why);
            }
        }
    }

    fn stop(&mut self, active: &ActiveRun, task: &Task, now: Instant) {
        if active.delivery(task) == Some(Delivery::NotSent) {
            active.close(task, absence::cancelled(), &mut self.uncommitted);
        } else {
            let order = Order::StopTask(task.id.clone());
            self.registry.send(&task.node, order, now);
        }
    }

    /// Tells the reconciler which nodes to ask the scheduler about.
    pub(super) fn publish_interest(&mut self) {
        if !self.idleness.has_scheduler {
            return;
        }
        let mut interest = Interest {
            waiting: self.rolling.waiting_nodes(),
            ..Interest::default()
        };
        for active in self.runs.values().filter(|active| active.is_patient()) {
            interest.under_test.extend(active.nodes_under_test());
            let unsettled = active.unsettled.iter();
            interest.waiting.extend(unsettled.map(ToString::to_string));
        }
        self.idleness.publish(interest);
    }
}

#[cfg(test)]
mod tests {
    use fleet_proto::RollingTest;

    use super::*;

    fn rolling(insists: bool) -> RunSpec {
        RunSpec {
            rolling: Some(RollingTest { insists, reason: 0 }),
            ..RunSpec::default()
        }
    }

    fn tell(idleness: &mut Idleness, occupancy: Occupancy) {
        idleness.update([("a".into(), occupancy)].into());
    }

    #[test]
    fn a_pause_doubles_until_a_job_explains_why_the_node_is_busy() {
        let mut idleness = Idleness::new(true);
        let mut now = Instant::now();
        assert!(!idleness.allows(&rolling(false), "a", now));
        tell(&mut idleness, Occupancy::Idle);
        for length in [FIRST_PAUSE, 2 * FIRST_PAUSE] {
            idleness.pause("a", false, now);
            assert!(!idleness.allows(&rolling(false), "a", now + length * 3 / 4));
            now += length;
            assert!(idleness.allows(&rolling(false), "a", now));
        }
        idleness.pause("a", false, now);
        tell(&mut idleness, Occupancy::Busy("7".into()));
        tell(&mut idleness, Occupancy::Idle);
        assert!(idleness.allows(&rolling(false), "a", now));
    }

    #[test]
    fn a_test_that_insists_is_not_started_again_and_again() {
        let mut idleness = Idleness::new(true);
        let now = Instant::now();
        tell(&mut idleness, Occupancy::Draining("new fans".into()));
        assert!(!idleness.allows(&rolling(true), "a", now));
        tell(&mut idleness, Occupancy::Wanted);
        assert!(idleness.allows(&rolling(true), "a", now));
        idleness.pause("a", true, now);
        tell(&mut idleness, Occupancy::Wanted);
        assert!(!idleness.allows(&rolling(true), "a", now));
    }
}
