//! What the services ask of the executor, and the queues in which that waits.

use std::collections::{BTreeMap, BTreeSet};

use fleet_diagnosis::NodeStanding;
use fleet_proto::ids::{NodeName, RunId};
use fleet_proto::{
    DueNode, Hello, LookAnswer, LookRequest, NodeVerdict, Observation, Progress, Run, RunPreview,
    RunSpec, StartRunRequest,
};
use fleet_scheduler::holding::Answer;
use fleet_scheduler::occupancy::Occupancy;
use prost::Message;
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot, watch};
use tonic::Status;

use super::looks::Snapshots;
use super::{DueQuestion, NodeList, Stream, hello};
use crate::rolling::watch_list::WatchList;
use crate::store::Event;

/// When this many requests of agents wait, their senders do too.
pub(super) const AGENTS_QUEUE: usize = 4096;
const OPERATORS_QUEUE: usize = 16;

/// Takes the executor's answer to one request.
pub type Reply<T> = oneshot::Sender<Result<T, Status>>;

/// Something for the executor to act on.
pub enum Request {
    /// An agent has opened a stream. The reply is the number of its session.
    Join(Box<Hello>, Stream, Reply<u64>),
    /// An agent's stream has ended.
    Leave {
        /// The agent's node.
        node: NodeName,
        /// The number that its join was given.
        session: u64,
        /// Its connection was not closed, and just went quiet.
        silent: bool,
    },
    /// An agent has observed something.
    Event(Box<Incoming>),
    /// The scheduler has held these nodes, or refused to.
    Holds(Vec<Answer>),
    /// The fleet's state of these nodes, for their agents.
    Verdicts(Vec<NodeVerdict>),
    /// What the scheduler is doing with nodes that runs are testing or waiting for.
    Occupancies(BTreeMap<String, Occupancy>),
    /// How every node stands against the suite of the rolling policy.
    Standings(Vec<NodeStanding>),
    /// The nodes whose jobs have been failing.
    WatchList(WatchList),
    /// Lists the queue of a rolling policy.
    Due(Box<DueQuestion>, Reply<Vec<DueNode>>),
    /// Lists the nodes that a selection takes.
    Nodes(String, Reply<NodeList>),
    /// Says what a run would load.
    Preview(Option<Box<RunSpec>>, Reply<RunPreview>),
    /// Starts a run.
    Start(Box<StartRunRequest>, Reply<Run>),
    /// Has the agents look at their running jobs.
    Look(LookRequest, Reply<Snapshots>),
    /// An agent has done so.
    LookAnswer {
        /// The agent's node.
        node: NodeName,
        /// What it saw.
        answer: Box<LookAnswer>,
        /// The room that the answer takes in the queue.
        credit: Vec<OwnedSemaphorePermit>,
    },
    /// Drops retired nodes.
    Forget {
        /// The nodes to drop.
        nodes: BTreeSet<String>,
        /// Those of them that have a certificate, and so are known even if they never joined.
        enrolled: BTreeSet<String>,
        /// Says why none was dropped.
        reply: Reply<()>,
    },
    /// Stops a run's load.
    Cancel {
        /// The run to stop.
        run: RunId,
        /// Who asks, for the audit log.
        actor: String,
        /// Gives the run, or `None` if it is over.
        reply: Reply<Option<Run>>,
    },
    /// Follows a run's progress. The reply is `None` if the run is over.
    Watch(RunId, Reply<Option<watch::Receiver<Progress>>>),
}

/// An event on its way from an agent to the store.
pub struct Incoming {
    pub(super) event: Event,
    /// The agent that sent it. That is not its source if an earlier agent left it in the spool.
    pub(super) start_id: String,
    /// The sequence number to acknowledge to that agent.
    pub(super) sequence: u64,
    /// The room that it takes, which is given back once it is committed.
    pub credit: Vec<OwnedSemaphorePermit>,
}

impl Incoming {
    /// Takes what the agent with `start_id` has sent.
    pub fn new(node: &str, start_id: &str, sent: fleet_proto::Event) -> Self {
        // What cannot be decoded is still stored, under no task, so that it is acknowledged and is
        // not sent for ever.
        let observation = Observation::decode(&*sent.observation).unwrap_or_default();
        let mut event = Event {
            node: node.into(),
            source: start_id.into(),
            sequence: sent.sequence,
            bytes: sent.observation,
            observation,
        };
        if hello::is_start_id(&sent.earlier_start_id) {
            event.source = sent.earlier_start_id;
            event.sequence = sent.earlier_sequence;
        }
        Self {
            event,
            start_id: start_id.into(),
            sequence: sent.sequence,
            credit: Vec::new(),
        }
    }
}

/// The senders' ends. Operators and nodes that join have queues of their own, so that they never
/// wait behind a fleet's events.
#[derive(Clone)]
pub(crate) struct Queues {
    pub operators: mpsc::Sender<Request>,
    pub joins: mpsc::Sender<Request>,
    pub agents: mpsc::Sender<Request>,
}

/// The executor's ends of the same queues.
pub(crate) struct Inbox {
    pub operators: mpsc::Receiver<Request>,
    pub joins: mpsc::Receiver<Request>,
    pub agents: mpsc::Receiver<Request>,
}

pub(crate) fn queues() -> (Queues, Inbox) {
    let (operators, from_operators) = mpsc::channel(OPERATORS_QUEUE);
    let (joins, from_joins) = mpsc::channel(AGENTS_QUEUE);
    let (agents, from_agents) = mpsc::channel(AGENTS_QUEUE);
    let queues = Queues {
        operators,
        joins,
        agents,
    };
    let inbox = Inbox {
        operators: from_operators,
        joins: from_joins,
        agents: from_agents,
    };
    (queues, inbox)
}

/// Answers a request. A caller that has gone away needs no answer.
pub(super) fn answer<T>(reply: Reply<T>, answer: Result<T, Status>) {
    reply.send(answer).ok();
}
