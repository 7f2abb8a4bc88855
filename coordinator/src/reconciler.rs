//! Acts on the fleet's state: it tells each agent its node's verdict, and has the scheduler hold and quarantine nodes.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fleet_proto::NodeVerdict;
use fleet_scheduler::holding::{Answer, HoldRequests, Holder};
use fleet_scheduler::{Scheduler, quarantine};
use tokio::sync::{mpsc, watch};

use crate::Error;
use crate::executor::Request;
use crate::fleet::Fleet;
use crate::store::Store;

const PULSE: Duration = Duration::from_millis(500);
/// Between two looks at the scheduler, while nodes are held and while none is.
const WHILE_HOLDING: Duration = Duration::from_secs(2);
const AT_REST: Duration = Duration::from_secs(30);
/// A silence may have ended.
const VERDICTS_LAST: Duration = Duration::from_secs(300);
/// News of hardware comes in floods as a fleet joins, so it may take only this part of the time.
const NEW_HARDWARE_SHARE: u32 = 30;

#[derive(Clone, Copy)]
pub struct Quarantine {
    pub most_percent: u8,
    pub dry_run: bool,
}

pub struct Reconciler {
    pub fleet: Fleet,
    pub store: Store,
    pub executor: mpsc::Sender<Request>,
    pub wishes: watch::Receiver<HoldRequests>,
    pub scheduler: Option<Arc<dyn Scheduler>>,
    pub quarantine: Option<Quarantine>,
}

#[derive(Default)]
struct Round {
    holder: Holder,
    /// What it logged last time, and so does not repeat.
    warnings: BTreeSet<String>,
}

impl Round {
    /// A failed node is quarantined before its hold is given up, so no job comes between.
    fn pass(
        &mut self,
        scheduler: &dyn Scheduler,
        rule: Option<Quarantine>,
        verdicts: &[NodeVerdict],
        wishes: &HoldRequests,
    ) -> (Vec<Answer>, Vec<(&'static str, String)>) {
        let mut warnings = Vec::new();
        let (taken, is_unsure) = rule
            .map(|rule| Self::quarantine(scheduler, rule, verdicts, wishes, &mut warnings))
            .unwrap_or_default();
        // Until it is known to be in quarantine, or to be left out of it, a failed node stays held.
        let own = verdicts
            .iter()
            .filter(|it| !(is_unsure && it.condemned))
            .map(|it| it.node.clone())
            .collect();
        let (answers, trouble) = self.holder.pass(scheduler, wishes, &own);
        let warnings: BTreeSet<_> = warnings.into_iter().chain(trouble).collect();
        warnings
            .difference(&self.warnings)
            .for_each(|it| tracing::warn!("{}", fleet_proto::text::printable(it)));
        self.warnings = warnings;
        (answers, taken)
    }

    /// Gives each step that was taken, as an action and its detail, and whether the scheduler failed it.
    fn quarantine(
        scheduler: &dyn Scheduler,
        rule: Quarantine,
        verdicts: &[NodeVerdict],
        wishes: &HoldRequests,
        warnings: &mut Vec<String>,
    ) -> (Vec<(&'static str, String)>, bool) {
        let plan = quarantine::plan(scheduler, verdicts, rule.most_percent, |node| {
            wishes.contains_key(node)
        });
        let mut has_failed = plan.is_err();
        let plan = plan.map_err(|why| warnings.push(why)).unwrap_or_default();
        warnings.extend(
            plan.stopped
                .iter()
                .map(|why| format!("quarantine has stopped: {why}")),
        );
        let mut taken = Vec::new();
        for (step, mark) in plan.steps() {
            let action = if mark.is_some() {
                "quarantine"
            } else {
                "end-quarantine"
            };
            let detail = format!("{}: {}", step.node, step.reason);
            match if rule.dry_run {
                Err(format!("a dry run, or it would {action} {detail}"))
            } else {
                step.take(scheduler, mark)
            } {
                Ok(()) => taken.push((action, detail)),
                Err(why) => {
                    has_failed |= !rule.dry_run;
                    warnings.push(why);
                }
            }
        }
        (taken, has_failed)
    }
}

impl Reconciler {
    async fn consult(
        &self,
        scheduler: Arc<dyn Scheduler>,
        mut round: Round,
        verdicts: Arc<[NodeVerdict]>,
        wishes: HoldRequests,
    ) -> Result<Round, Error> {
        let rule = self.quarantine;
        let work = move || {
            let (answers, taken) = round.pass(&*scheduler, rule, &verdicts, &wishes);
            (round, answers, taken)
        };
        let (round, answers, taken) = tokio::task::spawn_blocking(work)
            .await
            .map_err(|_| Error::Reconciler)?;
        self.executor.send(Request::Holds(answers)).await.ok();
        for (action, detail) in taken {
            tracing::info!("{action} {detail}");
            let mut writer = self.store.write().await?;
            writer.audit("coordinator", action, &detail).await?;
            writer.commit().await?;
        }
        Ok(round)
    }

    /// Ends only when the store fails.
    pub async fn run(mut self) -> Result<(), Error> {
        let mut round = Round::default();
        let mut verdicts = Arc::<[NodeVerdict]>::default();
        let [mut next_verdicts, mut next_hardware, mut next_look] = [Instant::now(); 3];
        loop {
            // The wishes first: a run's verdicts are in the ledger before it gives its nodes up.
            let mut has_news = self.wishes.has_changed().unwrap_or(false);
            let wishes = self.wishes.borrow_and_update().clone();
            let now = Instant::now();
            if self.fleet.take_news(now >= next_hardware) || now >= next_verdicts {
                verdicts = self.fleet.verdicts().await?.into();
                has_news = true;
                next_verdicts = now + VERDICTS_LAST;
                next_hardware = now + NEW_HARDWARE_SHARE * now.elapsed();
                self.executor
                    .send(Request::Verdicts(verdicts.to_vec()))
                    .await
                    .ok();
            }
            if let Some(scheduler) = self
                .scheduler
                .clone()
                .filter(|_| has_news || now >= next_look)
            {
                let pause = if wishes.is_empty() {
                    AT_REST
                } else {
                    WHILE_HOLDING
                };
                round = self
                    .consult(scheduler, round, verdicts.clone(), wishes)
                    .await?;
                next_look = Instant::now() + pause;
                // A slow scheduler is asked less often.
                tokio::time::sleep(now.elapsed()).await;
            }
            tokio::time::sleep(PULSE).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use fleet_scheduler::{Mark, NodeState, View};

    use super::*;

    /// Refuses the first quarantine that it is asked for.
    struct Fickle(Mutex<(View, bool)>);

    impl Scheduler for Fickle {
        fn look(&self, _: &BTreeSet<String>) -> Result<View, String> {
            Ok(self.0.lock().unwrap().0.clone())
        }

        fn set(&self, nodes: &[String], mark: Option<Mark>, _: &str) -> Result<(), String> {
            let (view, has_refused) = &mut *self.0.lock().unwrap();
            if mark == Some(Mark::Quarantine) && !std::mem::replace(has_refused, true) {
                return Err("timed out".into());
            }
            nodes
                .iter()
                .for_each(|name| view.get_mut(name).unwrap().mark = mark);
            Ok(())
        }
    }

    #[test]
    fn a_failed_node_stays_held_until_its_quarantine_has_taken() {
        let names = ["bad", "good"];
        let view = names.map(|it| {
            (
                it.into(),
                NodeState {
                    mark: Some(Mark::Hold),
                    ..NodeState::default()
                },
            )
        });
        let verdicts = names.map(|it| NodeVerdict {
            node: it.into(),
            condemned: it == "bad",
            ..NodeVerdict::default()
        });
        let scheduler = Fickle(Mutex::new((view.into(), false)));
        let mut round = Round::default();
        for expected in [Mark::Hold, Mark::Quarantine] {
            round.pass(
                &scheduler,
                Some(Quarantine {
                    most_percent: 50,
                    dry_run: false,
                }),
                &verdicts,
                &HoldRequests::new(),
            );
            let view = scheduler.look(&BTreeSet::new()).unwrap();
            assert_eq!(names.map(|it| view[it].mark), [Some(expected), None]);
        }
    }
}
