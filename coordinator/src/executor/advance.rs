//! The loop that every run is: ask the planner, store its tasks, send them, and at the end have the run judged.

use std::time::{Duration, Instant};

use fleet_diagnosis::{Evidence, Experiment, StateUpdate};
use fleet_platform::unix_ms;
use fleet_proto::run::State;
use fleet_proto::{CardEvent, Outcome, Run, Task};

use super::{ActiveRun, Executor, GIVE_UP, TICK};
use crate::Error;
use crate::planner::{self, Plan, Presence, Surroundings, gate};
use crate::reports::{self, Packed};
use crate::store::Issue;

/// After planning, a run rests this many times as long as that took, which leaves the loop free for events.
const REST: u32 = 8;
/// A run with more nodes is judged on another thread, since that takes seconds.
const NODES_JUDGED_IN_PLACE: usize = 64;

pub struct Judged {
    run: Run,
    card_events: Vec<CardEvent>,
    trials: Vec<Outcome>,
    words: Vec<StateUpdate>,
    report: Option<Packed>,
}

fn judge(mut run: Run, mut evidence: Evidence) -> Judged {
    run.set_state(if run.state() == State::Cancelling {
        State::Cancelled
    } else {
        State::Finished
    });
    run.ended_unix_ms = Some(unix_ms().max(run.started_unix_ms));
    let report = fleet_diagnosis::judge(&run, &evidence);
    run.cause = report.cause.to_string();
    let mut trials = run
        .reproduce()
        .map(|spec| Experiment::new(spec, &evidence).outcomes())
        .unwrap_or_default();
    trials
        .iter_mut()
        .for_each(|outcome| outcome.unix_ms = run.started_unix_ms);
    // All that follows needs only the inventories, and can have the rest's memory.
    evidence
        .nodes
        .values_mut()
        .for_each(|node| (node.attempts, node.plain_links) = Default::default());
    let card_events = fleet_diagnosis::events_of_run(&run, &evidence, &report);
    let words = fleet_diagnosis::updates_of_run(&run, &evidence, &report);
    drop(evidence);
    Judged {
        words,
        card_events,
        trials,
        report: reports::pack(&report).ok(),
        run,
    }
}

impl Executor {
    pub(super) async fn advance_runs(&mut self, now: Instant) -> Result<(), Error> {
        for id in self.runs.keys().copied().collect::<Vec<_>>() {
            let Some(mut active) = self.runs.remove(&id) else {
                continue;
            };
            let judged = match active.judging.take_if(|judging| judging.is_finished()) {
                Some(judging) => Some(judging.await.map_err(|_| Error::Judging(id))?),
                None if active.judging.is_some() || !active.stale || now < active.rests_until => {
                    None
                }
                None => self.advance(&mut active, now).await?,
            };
            match judged {
                Some(judged) => self.finish(active, judged).await?,
                None => drop(self.runs.insert(id, active)),
            }
        }
        Ok(())
    }

    fn plan(&self, active: &mut ActiveRun, now: Instant) -> Plan {
        let presence = |name: &str| match self.registry.nodes.get(name).map(|node| node.away(now)) {
            _ if active.offline_at_start.contains(name) => Presence::Gone,
            Some(None) => Presence::Online,
            Some(Some(away)) if away <= GIVE_UP && away <= now - active.since => Presence::Expected,
            _ => Presence::Gone,
        };
        if let Some(spec) = active.run.reproduce() {
            let online = |name: &str| presence(name) == Presence::Online;
            return Plan {
                tasks: planner::trials::next(spec, &active.evidence, &online, active.elapsed_ms()),
                waiting: false,
            };
        }
        let every_card = fleet_proto::BurnInSpec {
            gpus: true,
            ..Default::default()
        };
        let unwatched = self
            .unwatched
            .keys()
            .filter_map(|name| self.registry.nodes.get(name))
            .filter(|node| !node.online());
        let mut others: Vec<_> = unwatched
            .map(|node| (&node.inventory, gate::watts(&every_card, &node.inventory)))
            .collect();
        for other in self
            .runs
            .values()
            .filter(|_| !self.settings.limits.is_empty())
        {
            let spec = other.run.burn_in().unwrap_or(&every_card);
            let working = other
                .evidence
                .nodes
                .values()
                .filter(|node| node.is_working() || other.between_tasks.contains(node.name()));
            others
                .extend(working.map(|node| (&node.inventory, gate::watts(spec, &node.inventory))));
        }
        // Starts that were missed are made up only a little, or a delay would end in a surge.
        let stagger = Duration::from_millis(active.spec.stagger_ms);
        active.next_start = active.next_start.max(now.checked_sub(TICK).unwrap_or(now));
        let due = now.checked_duration_since(active.next_start);
        let starts = due.map_or(0, |due| {
            due.as_millis()
                .checked_div(stagger.as_millis())
                .map_or(usize::MAX, |it| it as usize + 1)
        });
        let around = Surroundings {
            presence: &presence,
            limits: &self.settings.limits,
            others: &others,
            starts,
        };
        let plan = planner::next(
            &active.spec,
            &active.evidence,
            &mut active.unsettled,
            &around,
        );
        active.next_start += stagger
            * plan
                .tasks
                .iter()
                .filter(|task| task.devices.is_empty())
                .count() as u32;
        plan
    }

    /// Gives the verdict, if the run has ended and that is quickly had.
    async fn advance(
        &mut self,
        active: &mut ActiveRun,
        now: Instant,
    ) -> Result<Option<Judged>, Error> {
        let began = Instant::now();
        let plan = if active.run.state() == State::Cancelling {
            Plan::default()
        } else {
            self.plan(active, now)
        };
        active.between_tasks.clear();
        active.stale = plan.waiting;
        active.rests_until = now + REST * began.elapsed();

        let issue = |(number, task): (usize, Task)| {
            // The run's start time keeps ids apart for an agent that outlives a store, and the epoch for one that
            // outlives its restoring.
            let id = format!(
                "{}-{:x}-{}-{number}",
                active.run.id, active.run.started_unix_ms, self.store.epoch
            );
            let agent_start_id = self
                .registry
                .nodes
                .get(&task.node)
                .map(|node| node.start_id.clone())
                .unwrap_or_default();
            (
                Task {
                    id,
                    run: active.run.id,
                    ..task
                },
                Issue {
                    agent_start_id,
                    unix_ms: unix_ms(),
                },
            )
        };
        let tasks: Vec<_> = (active.task_count..).zip(plan.tasks).map(issue).collect();
        if !tasks.is_empty() {
            self.store.add_tasks(active.task_count, &tasks).await?;
        }
        for (task, issue) in tasks {
            if self.holds.secure(&task.node, &active.run) {
                self.registry.send(&task.node, active.order(&task), now);
            }
            active.add_task(task, issue.agent_start_id, now);
        }
        if plan.waiting || !active.open.is_empty() {
            return Ok(None);
        }
        let run = active.run.clone();
        let evidence = std::mem::take(&mut active.evidence);
        if evidence.nodes.len() <= NODES_JUDGED_IN_PLACE {
            return Ok(Some(judge(run, evidence)));
        }
        active.judging = Some(tokio::task::spawn_blocking(|| judge(run, evidence)));
        Ok(None)
    }

    async fn finish(
        &mut self,
        active: ActiveRun,
        Judged {
            run,
            card_events,
            trials,
            words,
            report,
        }: Judged,
    ) -> Result<(), Error> {
        self.store.add_card_events(&card_events).await?;
        self.store.add_outcomes(&trials, None).await?;
        self.fleet.take_in(words, Some(&run), run.simulated).await?;
        // Now, so that the next run asks for these nodes on its own terms.
        self.give_up_spare_holds();
        tracing::info!(run = run.id, cause = run.cause, "{}", run.state().name());
        report
            .into_iter()
            .for_each(|report| self.reports.keep(run.id, report));
        active.publish_end(run);
        Ok(())
    }
}
