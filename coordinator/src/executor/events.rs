//! Takes events in: the runs see them, the store commits them, and only then is anyone told.

use std::collections::BTreeSet;
use std::time::Instant;

use fleet_platform::unix_ms;
use fleet_proto::ids::{RunId, TaskId};
use fleet_proto::observation::Fact;
use fleet_proto::{Ending, Observation};
use prost::Message;

use super::active_run::{ActiveRun, OpenTask};
use super::intake::Position;
use super::{Executor, Incoming};
use crate::Error;
use crate::store::Event;

/// The events that the next commit takes in.
#[derive(Default)]
pub struct Uncommitted {
    from_agents: Vec<Incoming>,
    own_endings: Vec<Event>,
}

/// What follows from the events of one commit.
#[derive(Default)]
struct Consequences {
    /// The steps of which a member has become ready or has ended.
    changed_steps: BTreeSet<(RunId, TaskId)>,
    /// The events that are lines of kernels' logs.
    clues: Vec<Event>,
}

impl Uncommitted {
    pub fn add(&mut self, incoming: Incoming) {
        self.from_agents.push(incoming);
    }

    /// Ends a task in the coordinator's own name, because its agent will not report on it.
    pub fn close(&mut self, id: &TaskId, task: &OpenTask, ending: Ending) {
        let observation = Observation {
            task: id.to_string(),
            device: task.device.as_deref().unwrap_or_default().into(),
            unix_ms: unix_ms(),
            fact: Some(Fact::Ending(ending)),
        };
        self.own_endings.push(Event {
            node: task.node.to_string(),
            // No agent's start id has a slash, and a task that is closed twice is stored once.
            source: format!("coordinator/{id}"),
            sequence: 1,
            bytes: observation.encode_to_vec(),
            observation,
        });
    }
}

impl Executor {
    /// The runs see events before their commit. That is safe because no order goes out in between,
    /// and a commit that fails ends the executor.
    pub(super) async fn commit(&mut self, now: Instant) -> Result<(), Error> {
        let batch = std::mem::take(&mut self.uncommitted);
        let mut consequences = Consequences::default();
        // Until this is dropped, the agents' streams are read only a little further.
        let mut credit = Vec::new();
        for incoming in batch.from_agents {
            let sent = Position {
                start_id: incoming.start_id,
                sequence: incoming.sequence,
            };
            credit.extend(incoming.credit);
            if self.is_new(&incoming.event, &sent).await? {
                self.take_in(incoming.event, &mut consequences, now);
            } else {
                self.intake.make_due(&incoming.event.node);
            }
        }
        for ending in batch.own_endings {
            self.show_to_runs(&ending, &mut consequences);
            self.intake.add_alone(ending);
        }

        // Clues go first, because the events' commit lets their agent forget them.
        self.note_clues(&consequences.clues).await?;
        let due = self.intake.take_due(now);
        if !due.rows.is_empty() {
            self.store.append(due.rows).await?;
        }
        for (run, step) in consequences.changed_steps {
            self.direct_step(run, &step, now);
        }
        for (node, sent) in due.acknowledgements {
            self.registry
                .acknowledge(&node, &sent.start_id, sent.sequence, now);
        }
        Ok(())
    }

    /// Notes that an agent has sent an event, and says whether this is its first copy.
    async fn is_new(&mut self, event: &Event, sent: &Position) -> Result<bool, Error> {
        let last_taken = match self.intake.last_taken(event) {
            Some(sequence) => sequence,
            None => self.store.last_sequence(&event.node, &event.source).await?,
        };
        self.intake
            .note_arrival(event, last_taken.max(event.sequence), sent);
        Ok(event.sequence > last_taken)
    }

    fn take_in(&mut self, event: Event, consequences: &mut Consequences, now: Instant) {
        match &event.observation.fact {
            Some(Fact::Inventory(inventory)) => {
                self.registry.refresh(&event.node, &event.source, inventory);
            }
            Some(Fact::Clue(_)) => consequences.clues.push(event.clone()),
            _ => {}
        }
        let run = self.show_to_runs(&event, consequences);
        match run.and_then(|run| self.runs.get(&run)) {
            Some(active) if self.is_large(active) => {
                self.intake.add_to_bundle(event, active.id(), now);
            }
            _ => self.intake.add_alone(event),
        }
    }

    /// Gives the run that has taken the event as one of its tasks', if any has.
    fn show_to_runs(&mut self, event: &Event, consequences: &mut Consequences) -> Option<RunId> {
        let observation = &event.observation;
        let has_the_task = |active: &&mut ActiveRun| {
            let task = active.open.get(observation.task.as_str());
            task.is_some_and(|task| event.node == task.node)
        };
        let active = self.runs.values_mut().find(has_the_task)?;
        if let Some(step) = active.observe(&event.node, observation) {
            consequences.changed_steps.insert((active.id(), step));
        }
        Some(active.id())
    }

    /// Adds what the kernels' logs say of cards to the cards' histories and to the fleet's state.
    async fn note_clues(&self, events: &[Event]) -> Result<(), Error> {
        let mut card_events = Vec::new();
        let mut updates = Vec::new();
        let mut simulated = false;
        for event in events {
            if let Some(Fact::Clue(clue)) = &event.observation.fact
                && let Some(node) = self.registry.nodes.get(event.node.as_str())
                && let Some(card_event) = node.card_event(clue)
            {
                // What a test saw is left to that test's verdict.
                if event.observation.task.is_empty() {
                    updates.extend(fleet_diagnosis::update_of_fault(
                        &node.inventory,
                        &card_event,
                    ));
                }
                simulated |= node.inventory.simulated();
                card_events.push(card_event);
            }
        }
        self.store.add_card_events(&card_events).await?;
        if !updates.is_empty() {
            self.fleet.take_in(updates, None, simulated).await?;
        }
        Ok(())
    }
}
