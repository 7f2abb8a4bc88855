//! Events are committed in batches. Only then do the runs see them, and are their agents told.

use std::collections::{BTreeSet, HashMap};
use std::time::Instant;

use fleet_platform::unix_ms;
use fleet_proto::ids::{NodeName, TaskId};
use fleet_proto::observation::Fact;
use fleet_proto::{Ending, Observation};
use prost::Message;
use tokio::sync::OwnedSemaphorePermit;

use super::active_run::OpenTask;
use super::{Executor, Incoming};
use crate::Error;
use crate::store::Event;

/// One start of one node's agent.
#[derive(PartialEq, Eq, Hash)]
struct Sender {
    node: NodeName,
    start_id: String,
}

/// The batch that the next commit stores.
#[derive(Default)]
pub struct Uncommitted {
    events: Vec<Event>,
    /// The highest sequence number that each agent may forget afterwards.
    acknowledgements: HashMap<Sender, u64>,
    credit: Vec<OwnedSemaphorePermit>,
}

impl Uncommitted {
    pub fn add(&mut self, incoming: Incoming) {
        let sender = Sender {
            node: incoming.event.node.as_str().into(),
            start_id: incoming.start_id,
        };
        let highest = self.acknowledgements.entry(sender).or_default();
        *highest = incoming.sequence.max(*highest);
        self.credit.extend(incoming.credit);
        self.events.push(incoming.event);
    }

    /// Ends a task in the coordinator's own name, because its agent will not report on it.
    pub fn close(&mut self, id: &TaskId, task: &OpenTask, ending: Ending) {
        let observation = Observation {
            task: id.to_string(),
            device: task.device.as_deref().unwrap_or_default().into(),
            unix_ms: unix_ms(),
            fact: Some(Fact::Ending(ending)),
        };
        self.events.push(Event {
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
    pub(super) async fn commit(&mut self, now: Instant) -> Result<(), Error> {
        let batch = std::mem::take(&mut self.uncommitted);
        if batch.events.is_empty() {
            return Ok(());
        }
        // Clues go first, because the events' commit lets their agent forget them.
        self.note_clues(&batch.events).await?;
        let are_new = self.store.append(&batch.events).await?;

        let mut changed_steps = BTreeSet::new();
        for (event, is_new) in batch.events.iter().zip(are_new) {
            if !is_new {
                continue;
            }
            if let Some(Fact::Inventory(inventory)) = &event.observation.fact {
                self.registry.refresh(&event.node, &event.source, inventory);
            }
            for (&run, active) in &mut self.runs {
                if let Some(step) = active.observe(&event.node, &event.observation) {
                    changed_steps.insert((run, step));
                }
            }
        }
        for (run, step) in changed_steps {
            self.direct_step(run, &step, now);
        }
        for (sender, sequence) in batch.acknowledgements {
            self.registry
                .acknowledge(&sender.node, &sender.start_id, sequence, now);
        }
        // This lets the agents' streams be read again.
        drop(batch.credit);
        Ok(())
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
