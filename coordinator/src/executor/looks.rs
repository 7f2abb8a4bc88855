//! Asks agents for a look at their running jobs, and passes their snapshots on to the caller.
//!
//! A look is no run. It holds no node and loads nothing, so it needs no task and may go on beside
//! one. Its snapshots show other people's code, and only the asking of it is stored.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use fleet_proto::coordinator_message::Message as Order;
use fleet_proto::gap::Kind;
use fleet_proto::ids::NodeName;
use fleet_proto::{
    Capability, Gap, Inventory, Look, LookAnswer, LookOrder, LookRequest, NodeSnapshot, hostlist,
    text,
};
use prost::Message;
use tokio::sync::mpsc;
use tonic::Status;

use super::Executor;
use super::operations::HOSTLIST_CHARS_IN_THE_AUDIT_LOG;
use crate::Error;

const MOST_LOOKS_AT_ONCE: usize = 8;
/// The most that the snapshots of one look may take together. A node's is usually under 50 KiB.
const MOST_BYTES_A_LOOK: usize = 512 << 20;
const MOST_JOB_NAME_BYTES: usize = 1024;
/// The time that a snapshot gets to arrive, beyond its agent's own deadline.
const TRANSIT_TIME: Duration = Duration::from_secs(20);
/// About this many nodes of a selection ask RAS whatever ranks they have.
const NODES_THAT_ASK_RAS: usize = 8;

/// One snapshot for each node of a look. The queue ends after the last.
pub type Snapshots = mpsc::UnboundedReceiver<NodeSnapshot>;

/// A look that some nodes have still to answer.
struct OpenLook {
    awaited: BTreeSet<NodeName>,
    caller: mpsc::UnboundedSender<NodeSnapshot>,
    deadline: Instant,
    bytes_left: usize,
}

/// The looks that are going on, by their ids.
#[derive(Default)]
pub(super) struct Looks {
    open: BTreeMap<u64, OpenLook>,
    count: u64,
}

impl Looks {
    /// Passes a snapshot on, if it is one that was asked of that node.
    pub(super) fn take_answer(&mut self, node: &str, answer: LookAnswer) {
        let Some(look) = self.open.get_mut(&answer.id) else {
            return;
        };
        if !look.awaited.remove(node) {
            return;
        }
        let snapshot = match answer.snapshot {
            Some(snapshot) => look.admit(node, snapshot),
            None => NodeSnapshot::missing(node, Kind::NoAnswer),
        };
        look.caller.send(snapshot).ok();
        self.open.retain(|_, look| !look.awaited.is_empty());
    }

    /// Answers for a node that has opened a new stream, since its looks ended with the old one.
    pub(super) fn give_up_on(&mut self, node: &str, now: Instant) {
        if self.open.values().any(|look| look.awaited.contains(node)) {
            self.close_overdue(|other| other != node, now);
        }
    }

    /// Answers for the nodes that will not, and forgets the looks whose callers have gone.
    pub(super) fn close_overdue(&mut self, is_online: impl Fn(&str) -> bool, now: Instant) {
        for look in self.open.values_mut() {
            look.awaited.retain(|node| {
                let may_answer = now < look.deadline && is_online(node);
                if !may_answer {
                    let snapshot = NodeSnapshot::missing(node, Kind::NoAnswer);
                    look.caller.send(snapshot).ok();
                }
                may_answer
            });
        }
        self.open
            .retain(|_, look| !look.awaited.is_empty() && !look.caller.is_closed());
    }
}

impl OpenLook {
    fn admit(&mut self, node: &str, mut snapshot: NodeSnapshot) -> NodeSnapshot {
        let Some(bytes_left) = self.bytes_left.checked_sub(snapshot.encoded_len()) else {
            let detail = format!("a look has up to {} MiB", MOST_BYTES_A_LOOK >> 20);
            return NodeSnapshot {
                gaps: vec![Gap::new(Kind::TooMuch, detail)],
                ..NodeSnapshot::missing(node, Kind::TooMuch)
            };
        };
        self.bytes_left = bytes_left;
        // An agent speaks only of its own node.
        snapshot.node = node.into();
        if let Some(inventory) = &mut snapshot.inventory {
            inventory.node = node.into();
        }
        snapshot
    }
}

impl Executor {
    /// The outer error is the store's, and stops the coordinator. The inner one is a refusal.
    pub(super) async fn look(
        &mut self,
        request: LookRequest,
        now: Instant,
    ) -> Result<Result<Snapshots, Status>, Error> {
        let look = request.look.unwrap_or_default();
        let nodes = match self.check_look(&request.nodes, &look) {
            Ok(nodes) => nodes,
            Err(refusal) => return Ok(Err(refusal)),
        };
        // No agent is asked before the log has it.
        let mut writer = self.store.write().await?;
        let detail = audit_detail(&nodes, &look);
        writer.audit(&request.user, "look-at-jobs", &detail).await?;
        writer.commit().await?;

        let (caller, snapshots) = mpsc::unbounded_channel();
        let mut awaited = Vec::new();
        for node in &nodes {
            match self.obstacle_to_look(node) {
                Some(reason) => {
                    caller.send(NodeSnapshot::missing(&node.node, reason)).ok();
                }
                None => awaited.push(NodeName::from(node.node.as_str())),
            }
        }
        if !awaited.is_empty() {
            let id = self.send_look(&awaited, &look, now);
            let open = OpenLook {
                awaited: awaited.into_iter().collect(),
                caller,
                deadline: now + look.deadline() + TRANSIT_TIME,
                bytes_left: MOST_BYTES_A_LOOK,
            };
            self.looks.open.insert(id, open);
        }
        Ok(Ok(snapshots))
    }

    fn check_look(&self, selection: &str, look: &Look) -> Result<Vec<Inventory>, Status> {
        if look.job.len() > MOST_JOB_NAME_BYTES {
            return Err(Status::invalid_argument("no job has so long a name"));
        }
        if self.looks.open.len() >= MOST_LOOKS_AT_ONCE {
            return Err(Status::resource_exhausted(format!(
                "{MOST_LOOKS_AT_ONCE} looks at running jobs are going on: try again in a minute"
            )));
        }
        self.selected_nodes(selection, "")
    }

    fn obstacle_to_look(&self, node: &Inventory) -> Option<Kind> {
        if !self.registry.online(&node.node) {
            Some(Kind::Offline)
        } else if !node.can(Capability::Live) {
            Some(Kind::AgentTooOld)
        } else if node.job_user.is_empty() {
            Some(Kind::JobsNotAllowed)
        } else {
            None
        }
    }

    /// Gives the look's id.
    fn send_look(&mut self, nodes: &[NodeName], look: &Look, now: Instant) -> u64 {
        self.looks.count += 1;
        let id = self.looks.count;
        let spacing = nodes.len().div_ceil(NODES_THAT_ASK_RAS);
        for (index, node) in nodes.iter().enumerate() {
            let look = Some(Look {
                spares_ras: !index.is_multiple_of(spacing),
                ..look.clone()
            });
            self.registry
                .send(node, Order::Look(LookOrder { id, look }), now);
        }
        id
    }
}

fn audit_detail(nodes: &[Inventory], look: &Look) -> String {
    let names = hostlist::fold(nodes.iter().map(|node| &node.node));
    let names = text::shorten(&names, HOSTLIST_CHARS_IN_THE_AUDIT_LOG);
    match look.job.as_str() {
        "" => format!("all jobs on {names}"),
        job => format!("the job {job:?} on {names}"),
    }
}

#[cfg(test)]
mod tests {
    use mpsc::error::TryRecvError;

    use super::*;

    const ID: u64 = 1;
    const MINUTE: Duration = Duration::from_secs(60);

    fn look_at(nodes: &[&str], bytes_left: usize, now: Instant) -> (Looks, Snapshots) {
        let (caller, snapshots) = mpsc::unbounded_channel();
        let open = OpenLook {
            awaited: nodes.iter().copied().map(NodeName::from).collect(),
            caller,
            deadline: now + MINUTE,
            bytes_left,
        };
        let mut looks = Looks::default();
        looks.open.insert(ID, open);
        (looks, snapshots)
    }

    fn answer(id: u64, claimed_node: &str) -> LookAnswer {
        let snapshot = Some(NodeSnapshot {
            node: claimed_node.into(),
            watched_ms: 1,
            ..NodeSnapshot::default()
        });
        LookAnswer { id, snapshot }
    }

    #[test]
    fn a_node_answers_once_for_itself_and_only_what_it_was_asked() {
        let (mut looks, mut snapshots) = look_at(&["n1", "n2"], 1000, Instant::now());
        looks.take_answer("n3", answer(ID, "n1"));
        looks.take_answer("n1", answer(ID + 1, "n1"));
        assert_eq!(snapshots.try_recv(), Err(TryRecvError::Empty));

        looks.take_answer("n1", answer(ID, "n2"));
        looks.take_answer("n1", answer(ID, "n1"));
        looks.take_answer("n2", answer(ID, "n2"));
        assert_eq!(snapshots.try_recv().unwrap().node, "n1");
        assert_eq!(snapshots.try_recv().unwrap().node, "n2");
        assert_eq!(snapshots.try_recv(), Err(TryRecvError::Disconnected));
    }

    #[test]
    fn a_node_that_leaves_or_stays_silent_does_not_hold_the_caller_up() {
        let now = Instant::now();
        let (mut looks, mut snapshots) = look_at(&["n1", "n2"], 1000, now);
        let unanswered = |node| Ok(NodeSnapshot::missing(node, Kind::NoAnswer));
        looks.close_overdue(|node| node == "n1", now);
        assert_eq!(snapshots.try_recv(), unanswered("n2"));
        assert_eq!(snapshots.try_recv(), Err(TryRecvError::Empty));
        looks.close_overdue(|_| true, now + MINUTE);
        assert_eq!(snapshots.try_recv(), unanswered("n1"));
        assert_eq!(snapshots.try_recv(), Err(TryRecvError::Disconnected));
    }

    #[test]
    fn a_node_that_joins_again_has_lost_its_look() {
        let now = Instant::now();
        let (mut looks, mut snapshots) = look_at(&["n1", "n2"], 1000, now);
        looks.give_up_on("n2", now);
        assert_eq!(snapshots.try_recv().unwrap().node, "n2");
        assert_eq!(snapshots.try_recv(), Err(TryRecvError::Empty));
    }

    #[test]
    fn a_look_has_a_limit_on_its_size_and_ends_with_its_caller() {
        let now = Instant::now();
        let (mut looks, mut snapshots) = look_at(&["n1", "n2"], 1, now);
        looks.take_answer("n1", answer(ID, "n1"));
        assert_eq!(snapshots.try_recv().unwrap().gaps[0].kind(), Kind::TooMuch);
        drop(snapshots);
        looks.close_overdue(|_| true, now);
        assert!(looks.open.is_empty());
    }
}
