//! The agent's side of steps: the tasks that must run together, on one node or on several.
//!
//! Each member prepares, reports that it is ready and waits for the coordinator's `Go`. Members
//! that share this node also learn of each other's end here, with no coordinator between them, so
//! a card that overheats stops its partner's load even while the coordinator is away.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use fleet_proto::ending::Kind;
use fleet_proto::ids::TaskId;
use fleet_proto::{EndMember, Ending, Go, Member, Task};
use tokio::sync::watch;

/// How many failed steps are remembered, and how many orders for tasks that have not arrived.
/// Past this, the oldest is forgotten.
const REMEMBERED: usize = 256;

/// The members of steps that run on this node.
#[derive(Clone, Default)]
pub(crate) struct Steps(Arc<Mutex<Table>>);

/// One task's part in its step. Dropping it says that the task has no process left.
pub(crate) struct Membership {
    steps: Steps,
    task: TaskId,
    signals: watch::Receiver<Signals>,
}

/// What a member has been told so far.
#[derive(Default)]
struct Signals {
    /// The address of each member, once all of them are ready.
    go: Option<Vec<String>>,
    /// The step has succeeded, so a passive member may complete.
    finish: bool,
    /// Another member has failed while this one was still at work.
    partner_ended: bool,
    /// An active member on this node may still have a process on this member's card.
    partner_has_processes: bool,
}

/// An order from the coordinator to one member.
enum Order {
    Go(Vec<String>),
    Finish,
    Abort,
}

#[derive(Clone, Copy, PartialEq)]
enum Progress {
    Working,
    Completed,
    Failed,
}

struct LocalMember {
    task: TaskId,
    member: Member,
    progress: Progress,
    told_to_finish: bool,
    /// Its task is over. It stays in the table until that is true of its local partners too.
    released: bool,
    signals: watch::Sender<Signals>,
}

#[derive(Default)]
struct Table {
    members: Vec<LocalMember>,
    /// The ids of steps that have failed, for the sake of members that arrive afterwards.
    failed_steps: VecDeque<String>,
    /// Orders for tasks that are not running here. Such a task may still arrive.
    early_orders: VecDeque<(TaskId, Order)>,
}

impl Steps {
    /// Enters a task in its step. A task that is no member of one gets `None`.
    pub(crate) fn join(&self, task: &Task) -> Option<Membership> {
        let member = task.member.as_deref()?.clone();
        let id = TaskId::from(task.id.as_str());
        let (sender, signals) = watch::channel(Signals::default());
        self.table().add(LocalMember {
            task: id.clone(),
            member,
            progress: Progress::Working,
            told_to_finish: false,
            released: false,
            signals: sender,
        });
        Some(Membership {
            steps: self.clone(),
            task: id,
            signals,
        })
    }

    /// Lets a member start its load.
    pub(crate) fn go(&self, go: Go) {
        self.table().obey(go.task.into(), Order::Go(go.addresses));
    }

    /// Tells a member that its step is over.
    pub(crate) fn end(&self, end: EndMember) {
        let order = if end.completed {
            Order::Finish
        } else {
            Order::Abort
        };
        self.table().obey(end.task.into(), order);
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Table {
    fn add(&mut self, local: LocalMember) {
        let task = local.task.clone();
        let step = local.member.step.clone();
        self.members.push(local);
        self.signal(&step);

        // Those that are for other tasks are put back.
        for (addressee, order) in std::mem::take(&mut self.early_orders) {
            if addressee == task {
                self.obey(addressee, order);
            } else {
                self.early_orders.push_back((addressee, order));
            }
        }
    }

    fn find(&mut self, task: &TaskId) -> Option<&mut LocalMember> {
        self.members
            .iter_mut()
            .find(|local| local.task == *task && !local.released)
    }

    fn obey(&mut self, task: TaskId, order: Order) {
        let Some(local) = self.find(&task) else {
            remember(&mut self.early_orders, (task, order));
            return;
        };
        let step = local.member.step.clone();
        match order {
            Order::Go(addresses) => local.signals.send_modify(|signals| {
                signals.go.get_or_insert(addresses);
            }),
            Order::Finish => local.told_to_finish = true,
            Order::Abort => self.fail(&step),
        }
        self.signal(&step);
    }

    fn record(&mut self, task: &TaskId, progress: Progress) {
        let Some(local) = self.find(task) else {
            return;
        };
        local.progress = progress;
        let step = local.member.step.clone();
        if progress == Progress::Failed {
            self.fail(&step);
        }
        self.signal(&step);
    }

    fn release(&mut self, task: &TaskId) {
        let Some(local) = self.find(task) else {
            return;
        };
        local.released = true;
        let step = local.member.step.clone();
        if local.progress == Progress::Working {
            local.progress = Progress::Failed;
            self.fail(&step);
        }
        self.signal(&step);
        if self.members_of(&step).all(|local| local.released) {
            self.members.retain(|local| local.member.step != step);
        }
    }

    fn fail(&mut self, step: &str) {
        if !self.has_failed(step) {
            remember(&mut self.failed_steps, step.to_owned());
        }
    }

    fn has_failed(&self, step: &str) -> bool {
        self.failed_steps.iter().any(|failed| failed == step)
    }

    fn members_of(&self, step: &str) -> impl Iterator<Item = &LocalMember> {
        self.members
            .iter()
            .filter(move |local| local.member.step == step)
    }

    /// Works out what each local member of a step should know now, and tells it.
    fn signal(&self, step: &str) {
        let has_failed = self.has_failed(step);
        let local_count = self.members_of(step).count();
        let active = || self.members_of(step).filter(|local| !local.member.passive);
        let loads_completed = active().all(|local| local.progress == Progress::Completed);
        let has_processes = active().any(|local| !local.released);
        let has_active = active().next().is_some();

        for local in self.members_of(step) {
            // With the whole step on this node, there is no need to wait for the coordinator.
            let sees_whole_step = has_active && local_count == local.member.count as usize;
            let others_completed = local.told_to_finish || sees_whole_step;
            local.signals.send_modify(|signals| {
                // A member whose load is over keeps its own ending, which says more.
                signals.partner_ended |= has_failed && local.progress == Progress::Working;
                // Whatever it is told, a card stays guarded while a load here still uses it.
                signals.finish = others_completed && loads_completed;
                signals.partner_has_processes = local.member.passive && has_processes;
            });
        }
    }
}

fn remember<T>(queue: &mut VecDeque<T>, item: T) {
    if queue.len() == REMEMBERED {
        queue.pop_front();
    }
    queue.push_back(item);
}

impl Membership {
    /// Waits until every member is ready, and gives their addresses by index.
    /// It never returns in a step that has failed.
    pub(crate) async fn go(&self) -> Vec<String> {
        self.wait_until(|signals| signals.go.is_some() && !signals.partner_ended)
            .await;
        self.signals.borrow().go.clone().unwrap_or_default()
    }

    /// Whether this member has been told to go.
    pub(crate) fn has_started(&self) -> bool {
        self.signals.borrow().go.is_some()
    }

    /// Waits until the members that have an end of their own have completed.
    pub(crate) async fn finish(&self) {
        self.wait_until(|signals| signals.finish).await;
    }

    /// Waits until another member has failed, and gives the ending for this one.
    pub(crate) async fn partner_ended(&self) -> Ending {
        self.wait_until(|signals| signals.partner_ended).await;
        Ending::new(
            Kind::PartnerEnded,
            "a task that had to run together with this one ended early",
        )
    }

    /// Waits until no partner on this node can have a process on this member's card.
    pub(crate) async fn partners_gone(&self) {
        self.wait_until(|signals| !signals.partner_has_processes)
            .await;
    }

    /// Tells the partners on this node how this member's load ended. It may be called again, as
    /// when the card turns out to be lost just after a load that completed.
    pub(crate) fn load_ended(&self, ending: &Ending) {
        let progress = match ending.kind() {
            Kind::Completed => Progress::Completed,
            _ => Progress::Failed,
        };
        self.steps.table().record(&self.task, progress);
    }

    async fn wait_until(&self, condition: impl Fn(&Signals) -> bool) {
        // The table keeps the sender for as long as this membership exists.
        self.signals.clone().wait_for(condition).await.ok();
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.steps.table().release(&self.task);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    /// Member `index` of a step of two, in which member 1 is passive.
    fn join(steps: &Steps, step: &str, index: u32) -> Membership {
        let task = Task {
            id: format!("{step}{index}"),
            member: Some(Box::new(Member {
                step: step.into(),
                index,
                count: 2,
                passive: index == 1,
            })),
            ..Task::default()
        };
        steps.join(&task).unwrap()
    }

    fn go(steps: &Steps, task: &str, address: &str) {
        steps.go(Go {
            task: task.into(),
            addresses: vec![address.into()],
        });
    }

    fn end(steps: &Steps, task: &str, completed: bool) {
        steps.end(EndMember {
            task: task.into(),
            completed,
        });
    }

    fn is_due(future: impl Future) -> bool {
        future.now_or_never().is_some()
    }

    #[test]
    fn a_task_that_is_no_member_has_no_membership() {
        assert!(Steps::default().join(&Task::default()).is_none());
    }

    #[test]
    fn a_member_waits_for_its_own_go_and_keeps_the_first() {
        let steps = Steps::default();
        let active = join(&steps, "a", 0);
        go(&steps, "a1", "other");
        assert!(!is_due(active.go()));
        go(&steps, "a0", "first");
        go(&steps, "a0", "second");
        assert_eq!(active.go().now_or_never().unwrap(), ["first"]);
    }

    #[test]
    fn orders_that_come_before_their_task_are_kept_for_it() {
        let steps = Steps::default();
        go(&steps, "a0", "");
        end(&steps, "b0", false);
        end(&steps, "c1", true);
        assert!(is_due(join(&steps, "a", 0).go()));
        assert!(is_due(join(&steps, "b", 0).partner_ended()));
        assert!(is_due(join(&steps, "c", 1).finish()));
    }

    #[test]
    fn a_failure_stops_the_partner_and_no_other_step() {
        let steps = Steps::default();
        let active = join(&steps, "a", 0);
        let passive = join(&steps, "a", 1);
        let bystander = join(&steps, "b", 0);
        passive.load_ended(&Ending::new(Kind::TooHot, ""));
        let ending = active.partner_ended().now_or_never().unwrap();
        assert_eq!(ending.kind(), Kind::PartnerEnded);
        assert!(!is_due(bystander.partner_ended()));
    }

    #[test]
    fn the_member_that_failed_first_keeps_its_own_ending() {
        let steps = Steps::default();
        let active = join(&steps, "a", 0);
        let passive = join(&steps, "a", 1);
        active.load_ended(&Ending::new(Kind::Crashed, ""));
        passive.load_ended(&passive.partner_ended().now_or_never().unwrap());
        end(&steps, "a0", false);
        assert!(!is_due(active.partner_ended()));
        assert!(!is_due(passive.finish()));
    }

    #[test]
    fn a_member_that_arrives_after_its_partner_was_refused_never_starts() {
        let steps = Steps::default();
        drop(join(&steps, "a", 1));
        let late = join(&steps, "a", 0);
        go(&steps, "a0", "");
        assert!(is_due(late.partner_ended()));
        assert!(!is_due(late.go()));
    }

    #[test]
    fn a_step_that_is_all_on_this_node_finishes_without_the_coordinator() {
        let steps = Steps::default();
        let passive = join(&steps, "a", 1);
        assert!(!is_due(passive.finish()));
        let active = join(&steps, "a", 0);
        assert!(!is_due(passive.finish()));
        active.load_ended(&Ending::new(Kind::Completed, ""));
        assert!(is_due(passive.finish()));
    }

    #[test]
    fn a_passive_member_with_a_remote_partner_finishes_when_it_is_told() {
        let steps = Steps::default();
        let passive = join(&steps, "a", 1);
        end(&steps, "a1", true);
        end(&steps, "a1", true);
        assert!(is_due(passive.finish()));
        assert!(is_due(passive.partners_gone()));
        assert!(!is_due(passive.partner_ended()));
    }

    #[test]
    fn the_far_card_is_guarded_and_held_for_as_long_as_the_partner_may_use_it() {
        let steps = Steps::default();
        let active = join(&steps, "a", 0);
        let passive = join(&steps, "a", 1);
        end(&steps, "a1", true);
        assert!(!is_due(passive.finish()));
        active.load_ended(&Ending::new(Kind::Completed, ""));
        assert!(is_due(active.partners_gone()));
        assert!(!is_due(passive.partners_gone()));
        drop(active);
        assert!(is_due(passive.partners_gone()));
        assert!(is_due(passive.finish()));
    }

    #[test]
    fn what_is_remembered_is_bounded() {
        let steps = Steps::default();
        for number in 0..2 * REMEMBERED {
            drop(join(&steps, &format!("s{number}-"), 0));
            end(&steps, &format!("s{number}-0"), false);
        }
        let table = steps.table();
        assert!(table.members.is_empty());
        assert_eq!(table.failed_steps.len(), REMEMBERED);
        assert_eq!(table.early_orders.len(), REMEMBERED);
    }
}
