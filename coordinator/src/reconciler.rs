//! Acts on the fleet's state: it tells each agent its node's verdict, and has the scheduler hold
//! and quarantine nodes. It also finds out for the executor which nodes are due, and which idle.
//!
//! It runs beside the executor, which therefore never waits for a slow scheduler.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fleet_proto::NodeVerdict;
use fleet_proto::text::printable;
use fleet_scheduler::holding::{Answer, HoldRequests, Holder};
use fleet_scheduler::occupancy::{self, Occupancy};
use fleet_scheduler::{Scheduler, View, quarantine};
use tokio::sync::{mpsc, watch};

use crate::executor::{Interest, Request};
use crate::fleet::Fleet;
use crate::occupancy_poll::{OccupancyPoll, POLL_WHILE_WAITING};
use crate::store::Store;
use crate::{Error, Policy};

/// How often it checks for changes.
const TICK: Duration = Duration::from_millis(500);
/// How often the scheduler is asked though nothing has changed here: while runs hold nodes, and
/// while none does.
const POLL_WHILE_HOLDING: Duration = Duration::from_secs(2);
const POLL_AT_REST: Duration = Duration::from_secs(30);
/// Verdicts are worked out again after this long in any case, since acknowledgements expire.
const VERDICTS_LIFETIME: Duration = Duration::from_secs(300);
/// While a fleet joins, its hardware changes all the time. So after the verdicts are worked out,
/// such changes wait for this many times as long as that took.
const HARDWARE_BACKOFF: u32 = 30;

/// The settings of `--quarantine`.
#[derive(Clone, Copy)]
pub struct Quarantine {
    /// No node is taken out if more than this percentage of the nodes would then be out.
    pub most_percent: u8,
    /// Only log what would be done.
    pub dry_run: bool,
}

/// What the reconciler reads, and what it acts on.
pub struct Reconciler {
    /// The source of the verdicts.
    pub fleet: Fleet,
    /// The store, for its audit log.
    pub store: Store,
    /// The executor's queue, which is given the verdicts and the answers to hold requests.
    pub executor: mpsc::Sender<Request>,
    /// The nodes that the runs want held.
    pub hold_requests: watch::Receiver<HoldRequests>,
    /// The nodes of which the executor wants to know whether they are idle.
    pub interest: watch::Receiver<Interest>,
    /// With one, the executor is also told how the nodes stand against its suite.
    pub rolling: Option<Policy>,
    /// With no scheduler, it only hands out verdicts.
    pub scheduler: Option<Arc<dyn Scheduler>>,
    /// With none, failed nodes stay in service.
    pub quarantine: Option<Quarantine>,
}

impl Reconciler {
    /// Runs until the store fails.
    pub async fn run(mut self) -> Result<(), Error> {
        let mut marks = Marks::default();
        let mut poll = OccupancyPoll::default();
        let mut verdicts = Arc::<[NodeVerdict]>::default();
        let mut verdicts_expire_at = Instant::now();
        let mut hardware_counts_from = Instant::now();
        let mut next_poll_at = Instant::now();
        loop {
            // A run's verdicts are in the fleet's state before it gives its nodes up. Reading the
            // requests first therefore never releases a node on an out-of-date verdict.
            let requests_changed = self.hold_requests.has_changed().unwrap_or(false);
            let requests = self.hold_requests.borrow_and_update().clone();
            let interest_changed = self.interest.has_changed().unwrap_or(false);
            let interest = self.interest.borrow_and_update().clone();

            let now = Instant::now();
            let state_changed = self.fleet.take_state_change();
            let hardware_changed = now >= hardware_counts_from && self.fleet.take_hardware_change();
            let verdicts_are_stale = state_changed || hardware_changed || now >= verdicts_expire_at;
            if verdicts_are_stale {
                verdicts = self.fleet.verdicts().await?.into();
                self.send_standings().await?;
                verdicts_expire_at = now + VERDICTS_LIFETIME;
                hardware_counts_from = now + HARDWARE_BACKOFF * now.elapsed();
                self.executor
                    .send(Request::Verdicts(verdicts.to_vec()))
                    .await
                    .ok();
            }

            let has_news = requests_changed || interest_changed || verdicts_are_stale;
            let is_due = has_news || now >= next_poll_at;
            if is_due && let Some(scheduler) = self.scheduler.clone() {
                let pause = if !requests.is_empty() {
                    POLL_WHILE_HOLDING
                } else if !interest.waiting.is_empty() {
                    POLL_WHILE_WAITING
                } else {
                    POLL_AT_REST
                };
                let watched = poll.names(&interest, now);
                marks = self
                    .update_scheduler(scheduler, marks, verdicts.clone(), requests, watched)
                    .await?;
                poll.note_pass(now, Instant::now());
                next_poll_at = Instant::now() + pause;
                // A slow scheduler is asked less often.
                tokio::time::sleep(now.elapsed()).await;
            }
            tokio::time::sleep(TICK).await;
        }
    }

    async fn send_standings(&self) -> Result<(), Error> {
        if let Some(policy) = &self.rolling {
            let standings = self.fleet.standings(policy.burn_in.clone()).await?;
            self.executor.send(Request::Standings(standings)).await.ok();
        }
        Ok(())
    }

    /// The scheduler's calls block, so `marks` goes to another thread, and is returned afterwards.
    async fn update_scheduler(
        &self,
        scheduler: Arc<dyn Scheduler>,
        mut marks: Marks,
        verdicts: Arc<[NodeVerdict]>,
        requests: HoldRequests,
        watched: BTreeSet<String>,
    ) -> Result<Marks, Error> {
        let settings = self.quarantine;
        let task = tokio::task::spawn_blocking(move || {
            let pass = marks.update(&*scheduler, settings, &verdicts, &requests, &watched);
            (marks, pass)
        });
        let (marks, pass) = task.await.map_err(|_| Error::Reconciler)?;

        // These go first, so that a run which is refused a node knows why.
        if !pass.occupancies.is_empty() {
            let occupancies = Request::Occupancies(pass.occupancies);
            self.executor.send(occupancies).await.ok();
        }
        self.executor.send(Request::Holds(pass.answers)).await.ok();
        for StepTaken { action, detail } in pass.steps_taken {
            tracing::info!("{action} {detail}");
            let mut writer = self.store.write().await?;
            writer.audit("coordinator", action, &detail).await?;
            writer.commit().await?;
        }
        Ok(marks)
    }
}

/// Keeps the scheduler's holds and quarantines up to date, one pass after another.
#[derive(Default)]
struct Marks {
    holder: Holder,
    /// What the last pass warned of, which is not logged again.
    warnings: BTreeSet<String>,
}

/// What came of one pass over the scheduler's nodes.
#[derive(Default)]
struct Pass {
    answers: Vec<Answer>,
    occupancies: BTreeMap<String, Occupancy>,
    steps_taken: Vec<StepTaken>,
    /// The scheduler failed a call, so some failed nodes may not be in quarantine yet.
    is_quarantine_incomplete: bool,
    warnings: BTreeSet<String>,
}

/// A node's going into quarantine or out of it, as the audit log words it.
struct StepTaken {
    action: &'static str,
    detail: String,
}

impl Marks {
    /// A failed node is quarantined before its hold is given up, so that no job comes between.
    fn update(
        &mut self,
        scheduler: &dyn Scheduler,
        settings: Option<Quarantine>,
        verdicts: &[NodeVerdict],
        requests: &HoldRequests,
        watched: &BTreeSet<String>,
    ) -> Pass {
        let mut pass = Pass::default();
        let requested = requests.keys().chain(watched).cloned().collect();
        let mut look = scheduler.look(&requested);
        if let Some(settings) = settings
            && let Ok(view) = &look
        {
            pass.quarantine(scheduler, view, settings, verdicts, requests);
        }
        // The view would show a hold where there is now a quarantine, which would be lifted.
        if !pass.steps_taken.is_empty() {
            look = scheduler.look(&requested);
        }

        if let Ok(view) = &look {
            pass.find_idle_nodes(scheduler, view, watched);
        }

        // Until it is known to be in quarantine, or to be left out of it, a failed node stays held.
        let releasable = verdicts
            .iter()
            .filter(|verdict| !(verdict.condemned && pass.is_quarantine_incomplete))
            .map(|verdict| verdict.node.clone())
            .collect();
        let holding = self
            .holder
            .update(scheduler, look, requests, &releasable, Instant::now());
        pass.answers = holding.answers;
        if let Some(error) = holding.error {
            pass.warnings.insert(error.to_string());
        }

        for warning in pass.warnings.difference(&self.warnings) {
            tracing::warn!("{}", printable(warning));
        }
        self.warnings = pass.warnings.clone();
        pass
    }
}

impl Pass {
    fn quarantine(
        &mut self,
        scheduler: &dyn Scheduler,
        view: &View,
        settings: Quarantine,
        verdicts: &[NodeVerdict],
        requests: &HoldRequests,
    ) {
        let is_in_use = |node: &str| requests.contains_key(node);
        let plan = quarantine::plan(view, verdicts, settings.most_percent, is_in_use);
        if let Some(why) = &plan.stopped {
            self.warnings
                .insert(format!("quarantine has stopped: {why}"));
        }
        for (step, mark) in plan.steps() {
            let action = if mark.is_some() {
                "quarantine"
            } else {
                "end-quarantine"
            };
            let detail = format!("{}: {}", step.node, step.reason);
            if settings.dry_run {
                self.warnings
                    .insert(format!("this is a dry run, or it would {action} {detail}"));
                continue;
            }
            match step.take(scheduler, mark) {
                Ok(()) => self.steps_taken.push(StepTaken { action, detail }),
                Err(error) => self.note_failure(&error),
            }
        }
    }

    fn find_idle_nodes(
        &mut self,
        scheduler: &dyn Scheduler,
        view: &View,
        names: &BTreeSet<String>,
    ) {
        match occupancy::of_nodes(scheduler, view, names) {
            Ok(occupancies) => self.occupancies = occupancies,
            Err(error) => {
                self.warnings.insert(error.to_string());
            }
        }
    }

    fn note_failure(&mut self, error: &fleet_scheduler::Error) {
        self.is_quarantine_incomplete = true;
        self.warnings.insert(error.to_string());
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;
    use std::sync::atomic::{AtomicBool, Ordering};

    use fleet_scheduler::{Error, Mark, NodeState, View};

    use super::*;

    /// A scheduler that refuses the first quarantine that it is asked for.
    struct FlakyScheduler {
        view: Mutex<View>,
        has_refused: AtomicBool,
    }

    impl Scheduler for FlakyScheduler {
        fn look(&self, _: &BTreeSet<String>) -> Result<View, Error> {
            Ok(self.view.lock().unwrap().clone())
        }

        fn wanted(&self, _: &BTreeSet<String>) -> Result<BTreeSet<String>, Error> {
            Ok(BTreeSet::new())
        }

        fn set(&self, nodes: &[String], mark: Option<Mark>, _: &str) -> Result<(), Error> {
            if mark == Some(Mark::Quarantine) && !self.has_refused.swap(true, Ordering::SeqCst) {
                return Err(Error::Api("timed out".into()));
            }
            for name in nodes {
                self.view.lock().unwrap().get_mut(name).unwrap().mark = mark;
            }
            Ok(())
        }
    }

    #[test]
    fn a_failed_node_stays_held_until_its_quarantine_has_taken() {
        let names = ["bad", "good"];
        let held = NodeState {
            mark: Some(Mark::Hold),
            ..NodeState::default()
        };
        let scheduler = FlakyScheduler {
            view: Mutex::new(names.map(|name| (name.into(), held.clone())).into()),
            has_refused: AtomicBool::new(false),
        };
        let verdicts = names.map(|name| NodeVerdict {
            node: name.into(),
            condemned: name == "bad",
            ..NodeVerdict::default()
        });
        let settings = Quarantine {
            most_percent: 50,
            dry_run: false,
        };

        let mut marks = Marks::default();
        for expected in [Mark::Hold, Mark::Quarantine] {
            marks.update(
                &scheduler,
                Some(settings),
                &verdicts,
                &HoldRequests::new(),
                &BTreeSet::new(),
            );
            let view = scheduler.look(&BTreeSet::new()).unwrap();
            assert_eq!(view["bad"].mark, Some(expected));
            assert_eq!(view["good"].mark, None);
        }
    }
}
