//! Turns each node's events into rows for the store, and says when its agent may forget them.
//! It does no I/O.
//!
//! In a large run, a node's routine observations wait for a few seconds in a bundle. They are not
//! acknowledged meanwhile, so their agent keeps them as well. Anything else from that node takes
//! the bundle into the next commit with it.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use fleet_proto::Observation;
use fleet_proto::ids::{NodeName, RunId};
use fleet_proto::observation::Fact;

use crate::store::{Bundle, Event, Row};

/// A bundle is committed this long after its first observation, at the latest.
const LONGEST_WAIT: Duration = Duration::from_secs(5);

/// The events up to a sequence number, of one start of an agent.
pub struct Position {
    pub start_id: String,
    pub sequence: u64,
}

/// What is to be committed now, and what follows from that.
#[derive(Default)]
pub struct Due {
    pub rows: Vec<Row>,
    /// What each agent may forget once the rows are committed.
    pub acknowledgements: Vec<(NodeName, Position)>,
}

struct OpenBundle {
    bundle: Bundle,
    run: RunId,
    deadline: Instant,
}

#[derive(Default)]
struct NodeIntake {
    /// The last event that was taken of each source, with the source in use at the end. An agent
    /// sends in order and resends from its oldest event, so all before that one were taken too.
    taken: Vec<Position>,
    /// The last event that each of its agents has sent since the node's last commit.
    unacknowledged: Vec<Position>,
    open: Option<OpenBundle>,
    /// It is listed for the next commit.
    is_due: bool,
}

/// The events of all nodes, between their arrival and their commit.
#[derive(Default)]
pub struct Intake {
    nodes: HashMap<NodeName, NodeIntake>,
    /// The rows for the next commit. Those of one node are in the order of its events.
    rows: Vec<Row>,
    due_nodes: Vec<NodeName>,
    /// When each bundle has to be committed, the earliest first.
    deadlines: VecDeque<(Instant, NodeName)>,
}

/// Whether no order and no notice can follow from it before its task's ending comes.
fn is_routine(observation: &Observation) -> bool {
    matches!(
        observation.fact,
        Some(
            Fact::Telemetry(_)
                | Fact::Tally(_)
                | Fact::Health(_)
                | Fact::Coverage(_)
                | Fact::Heated(_)
                | Fact::Ports(_)
        )
    )
}

/// Raises the position of one start, and moves that to the end of the list.
fn advance(positions: &mut Vec<Position>, start_id: &str, sequence: u64) {
    let is_its = |position: &Position| position.start_id == start_id;
    let mut position = match positions.iter().rposition(is_its) {
        Some(index) => positions.remove(index),
        None => Position {
            start_id: start_id.into(),
            sequence,
        },
    };
    position.sequence = position.sequence.max(sequence);
    positions.push(position);
}

impl Intake {
    /// The sequence number of the last event that was taken from this event's source. It is `None`
    /// if only the store can tell.
    pub fn last_taken(&self, event: &Event) -> Option<u64> {
        let mut taken = self.nodes.get(event.node.as_str())?.taken.iter();
        let position = taken.rfind(|position| position.start_id == event.source)?;
        Some(position.sequence)
    }

    /// Notes that an agent has sent an event, which may be a second copy. `last_taken` is how far
    /// its source has come with it.
    pub fn note_arrival(&mut self, event: &Event, last_taken: u64, sent: &Position) {
        let node = self.node(&event.node);
        advance(&mut node.taken, &event.source, last_taken);
        advance(&mut node.unacknowledged, &sent.start_id, sent.sequence);
    }

    /// Gives an event a row of its own in the next commit.
    pub fn add_alone(&mut self, event: Event) {
        self.make_due(&event.node);
        self.close_bundle(&event.node);
        self.rows.push(Row::Single(Box::new(event)));
    }

    /// Adds an event of this run to its node's bundle.
    pub fn add_to_bundle(&mut self, event: Event, run: RunId, now: Instant) {
        if !is_routine(&event.observation) {
            self.make_due(&event.node);
        }
        if let Some(open) = &mut self.node(&event.node).open
            && open.run == run
            && open.bundle.source == event.source
            && !open.bundle.is_full()
        {
            return open.bundle.push(&event);
        }

        let name = NodeName::from(event.node.as_str());
        self.close_bundle(&name);
        let deadline = now + LONGEST_WAIT;
        self.node(&name).open = Some(OpenBundle {
            bundle: Bundle::new(event),
            run,
            deadline,
        });
        self.deadlines.push_back((deadline, name));
    }

    /// Has the next commit take all that a node has sent, and acknowledge it.
    pub fn make_due(&mut self, name: &str) {
        let was_due = std::mem::replace(&mut self.node(name).is_due, true);
        if !was_due {
            self.due_nodes.push(name.into());
        }
    }

    /// Takes out what has to be committed now.
    pub fn take_due(&mut self, now: Instant) -> Due {
        while let Some((deadline, name)) = self.deadlines.pop_front_if(|(at, _)| *at <= now) {
            // The bundle that this deadline was for may have been committed since.
            let open = self.node(&name).open.as_ref();
            if open.is_some_and(|open| open.deadline == deadline) {
                self.make_due(&name);
            }
        }

        let mut acknowledgements = Vec::new();
        for name in std::mem::take(&mut self.due_nodes) {
            self.close_bundle(&name);
            let node = self.node(&name);
            node.is_due = false;
            // The store will know how far the other sources have come.
            node.taken.drain(..node.taken.len().saturating_sub(1));
            for position in node.unacknowledged.drain(..) {
                acknowledgements.push((name.clone(), position));
            }
        }
        Due {
            rows: std::mem::take(&mut self.rows),
            acknowledgements,
        }
    }

    fn close_bundle(&mut self, name: &str) {
        if let Some(open) = self.node(name).open.take() {
            self.make_due(name);
            self.rows.push(Row::Bundle(open.bundle));
        }
    }

    fn node(&mut self, name: &str) -> &mut NodeIntake {
        self.nodes.entry(name.into()).or_default()
    }
}
