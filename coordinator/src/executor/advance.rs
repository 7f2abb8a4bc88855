//! The loop that every run is: ask the planner, store its steps, send them, and at the end have the
//! run judged.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use fleet_diagnosis::{Evidence, Experiment, MeasuredCard, StateUpdate};
use fleet_platform::unix_ms;
use fleet_proto::ids::{DeviceId, NodeName, RunId, TaskId};
use fleet_proto::run::State;
use fleet_proto::{BurnInSpec, CardEvent, Outcome, Run};

use super::{ActiveRun, Executor, TICK, card_claims, dispatch};
use crate::Error;
use crate::planner::{self, LoadedNode, Plan, Presence, Step, Surroundings, gate};
use crate::reports::{self, Packed};
use crate::store::{Issue, Store};

/// After planning, a run rests this many times as long as that took, which leaves the loop free
/// for events.
const REST_FACTOR: u32 = 8;
/// A run with more nodes is judged on another thread, since that takes seconds.
const NODES_JUDGED_IN_PLACE: usize = 64;

/// What is kept of a finished run.
pub struct Judged {
    run: Run,
    card_events: Vec<CardEvent>,
    measured: Vec<MeasuredCard>,
    trials: Vec<Outcome>,
    updates: Vec<StateUpdate>,
    report: Option<Packed>,
}

/// Judges a large run, away from the executor's loop.
async fn judge_apart(
    store: Store,
    run: Run,
    mut evidence: Evidence,
    impostors: BTreeSet<DeviceId>,
) -> Result<Judged, Error> {
    let id = RunId(run.id);
    store.add_baselines(&run, &mut evidence).await?;
    let judging = tokio::task::spawn_blocking(move || judge(run, evidence, &impostors));
    judging.await.map_err(|_| Error::Judging(id))
}

/// `impostors` are the cards that gave the UUID of another node's card.
fn judge(mut run: Run, mut evidence: Evidence, impostors: &BTreeSet<DeviceId>) -> Judged {
    let was_cancelled = run.state() == State::Cancelling;
    run.set_state(if was_cancelled {
        State::Cancelled
    } else {
        State::Finished
    });
    run.ended_unix_ms = Some(unix_ms().max(run.started_unix_ms));
    let mut report = fleet_diagnosis::judge_and_drop_attempts(&run, &mut evidence);
    run.cause = report.cause.to_string();

    let mut trials = match run.reproduce() {
        Some(spec) => Experiment::new(spec, &evidence).outcomes(),
        None => Vec::new(),
    };
    for outcome in &mut trials {
        outcome.unix_ms = run.started_unix_ms;
    }

    // All that follows needs only the inventories, and can have the rest's memory.
    for node in evidence.nodes.values_mut() {
        node.attempts = Vec::new();
        node.plain_links = Vec::new();
    }
    evidence.baselines = Default::default();
    let packed = reports::pack(&report).ok();
    card_claims::drop_uuids(impostors, &mut evidence, &mut report, &mut trials);
    let card_events = fleet_diagnosis::events_of_run(&run, &evidence, &report);
    let updates = fleet_diagnosis::updates_of_run(&run, &evidence, &report);
    drop(evidence);
    Judged {
        updates,
        card_events,
        measured: fleet_diagnosis::measurements_of_run(&run, &report),
        trials,
        report: packed,
        run,
    }
}

impl ActiveRun {
    /// The time between the starts of two nodes.
    fn stagger(&self) -> Duration {
        Duration::from_millis(self.run.burn_in().map_or(0, |spec| spec.stagger_ms))
    }

    /// How many nodes the stagger lets start now.
    fn starts_due(&mut self, now: Instant) -> usize {
        // Starts that were missed are made up only a little, or a delay would end in a surge.
        let earliest = now.checked_sub(TICK).unwrap_or(now);
        self.next_start = self.next_start.max(earliest);
        let Some(overdue) = now.checked_duration_since(self.next_start) else {
            return 0;
        };
        match overdue.as_millis().checked_div(self.stagger().as_millis()) {
            Some(missed) => missed as usize + 1,
            None => usize::MAX,
        }
    }
}

impl Executor {
    pub(super) async fn advance_runs(&mut self, now: Instant) -> Result<(), Error> {
        let ids: Vec<_> = self.runs.keys().copied().collect();
        for id in ids {
            // Taken out, so that `self.runs` holds just the other runs meanwhile.
            let Some(mut active) = self.runs.remove(&id) else {
                continue;
            };
            let is_due = active.judging.is_none()
                && active.needs_planning
                && now >= active.next_planning
                && !self.awaits_handover(&active);
            let judged = match active.judging.take_if(|judging| judging.is_finished()) {
                Some(judging) => Some(judging.await.map_err(|_| Error::Judging(id))??),
                None if is_due => self.advance(&mut active, now).await?,
                None => None,
            };
            if let Some(judged) = judged {
                self.finish(active, judged).await?;
            } else {
                self.runs.insert(id, active);
            }
        }
        Ok(())
    }

    /// Starts what the planner asks for. If a small run has ended, this gives its judgement.
    async fn advance(
        &mut self,
        active: &mut ActiveRun,
        now: Instant,
    ) -> Result<Option<Judged>, Error> {
        let began = Instant::now();
        if active.is_patient() {
            self.leave_wanted_nodes(active, now);
        }
        let plan = if active.is_cancelling() {
            Plan::default()
        } else {
            self.plan(active, now)
        };
        active.between_tasks.clear();
        active.needs_planning = plan.waiting;
        active.next_planning = now + REST_FACTOR * began.elapsed();

        self.issue(active, plan.steps, now).await?;
        if plan.waiting || !active.open.is_empty() {
            return Ok(None);
        }

        let run = active.run.clone();
        let mut evidence = std::mem::take(&mut active.evidence);
        let impostors = self.registry.impostors(&evidence);
        if evidence.nodes.len() <= NODES_JUDGED_IN_PLACE {
            self.store.add_baselines(&run, &mut evidence).await?;
            return Ok(Some(judge(run, evidence, &impostors)));
        }
        let judging = judge_apart(self.store.clone(), run, evidence, impostors);
        active.judging = Some(tokio::spawn(judging));
        Ok(None)
    }

    fn plan(&self, active: &mut ActiveRun, now: Instant) -> Plan {
        let starts = active.starts_due(now);
        let Some(spec) = &active.run.spec else {
            return Plan::default();
        };
        // A node that was away before this coordinator took the run up is not waited for.
        let patience = self.settings.timings.give_up().min(now - active.since);
        let connection = |name: &str| {
            if active.offline_at_start.contains(name) {
                return Presence::Gone;
            }
            let Some(node) = self.registry.nodes.get(name) else {
                return Presence::Gone;
            };
            match node.away(now) {
                None => Presence::Online,
                Some(away) if away <= patience => Presence::Expected,
                Some(_) => Presence::Gone,
            }
        };
        let mut occupied = BTreeSet::new();
        if active.is_patient() {
            let is_free = |name: &&NodeName| self.is_free_for(active, name, now);
            occupied.extend(
                active
                    .unsettled
                    .iter()
                    .filter(|name| !is_free(name))
                    .cloned(),
            );
        }
        // `--when-idle` also waits for a node that has been switched off since the run began.
        let waits_for_absent = active.is_patient() && active.run.rolling().is_none();
        let presence = |name: &str| match connection(name) {
            Presence::Online if occupied.contains(name) => Presence::Occupied,
            Presence::Gone if waits_for_absent && !active.offline_at_start.contains(name) => {
                Presence::Occupied
            }
            as_it_is => as_it_is,
        };
        let around = Surroundings {
            presence: &presence,
            limits: &self.settings.limits,
            loaded_elsewhere: &self.loaded_elsewhere(),
            starts,
            elapsed_ms: active.elapsed_ms(),
        };
        let plan = planner::next(spec, &active.evidence, &mut active.unsettled, &around);

        // A node's survey is its start.
        let surveys = plan
            .steps
            .iter()
            .flat_map(Step::tasks)
            .filter(|task| task.is_survey());
        active.next_start += active.stagger() * surveys.count() as u32;
        plan
    }

    /// The nodes outside the run being planned that count towards the coordinator's own limits.
    fn loaded_elsewhere(&self) -> Vec<LoadedNode<'_>> {
        let mut loaded = Vec::new();
        if self.settings.limits.is_empty() {
            return loaded;
        }
        let every_card = BurnInSpec {
            gpus: true,
            ..BurnInSpec::default()
        };
        let mut add = |spec: &BurnInSpec, inventory| {
            loaded.push(LoadedNode {
                inventory,
                watts: gate::watts(spec, inventory),
            });
        };
        for name in self.unwatched.keys() {
            if let Some(node) = self.registry.nodes.get(name).filter(|node| !node.online()) {
                add(&every_card, &node.inventory);
            }
        }
        for other in self.runs.values() {
            let spec = other.run.burn_in().unwrap_or(&every_card);
            for node in other.evidence.nodes.values() {
                if node.is_working() || other.between_tasks.contains(node.name()) {
                    add(spec, &node.inventory);
                }
            }
        }
        loaded
    }

    /// Stores the steps' tasks, all in one commit, and then sends them.
    pub(super) async fn issue(
        &mut self,
        active: &mut ActiveRun,
        steps: Vec<Step>,
        now: Instant,
    ) -> Result<(), Error> {
        if steps.is_empty() {
            return Ok(());
        }
        // The run's start time keeps ids apart for an agent that outlives a store, and the epoch
        // for one that outlives the store's restoring from a backup.
        let run = &active.run;
        let prefix = format!("{}-{:x}-{}", run.id, run.started_unix_ms, self.store.epoch);
        let mut number = active.task_count;
        let mut new_id = || {
            number += 1;
            TaskId::from(format!("{prefix}-{}", number - 1))
        };

        let mut issued = Vec::new();
        for mut task in steps
            .into_iter()
            .flat_map(|step| step.into_tasks(&mut new_id))
        {
            task.run = run.id;
            task.lease_ms = self.settings.timings.lease.as_millis() as u64;
            let node = self.registry.nodes.get(task.node.as_str());
            let agent_start_id = node.map(|node| node.start_id.clone()).unwrap_or_default();
            issued.push((
                task,
                Issue {
                    agent_start_id,
                    unix_ms: unix_ms(),
                },
            ));
        }
        self.store.add_tasks(active.task_count, &issued).await?;

        // A member is sent only when the run knows of its whole step.
        for (task, issue) in &issued {
            active.add_task(task.clone(), issue.agent_start_id.clone(), now);
        }
        for (task, _) in &issued {
            dispatch::send_task(active, task, &mut self.holds, &mut self.registry, now);
        }
        Ok(())
    }

    async fn finish(&mut self, active: ActiveRun, judged: Judged) -> Result<(), Error> {
        let run = judged.run;
        self.store
            .add_results_of_run(&run, &judged.card_events, &judged.measured)
            .await?;
        self.store.add_outcomes(&judged.trials, None).await?;
        self.fleet
            .take_in(judged.updates, Some(&run), run.simulated)
            .await?;
        self.rolling.note_end(&run);
        // At once, so that the next run asks for these nodes on its own terms.
        self.give_up_spare_holds();
        tracing::info!(run = run.id, cause = run.cause, "{}", run.state().name());
        if let Some(report) = judged.report {
            self.reports.keep(run.id, report);
        }
        active.publish_end(run);
        Ok(())
    }
}
