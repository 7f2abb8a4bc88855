//! A card's history, by its UUID: where it has been, what it measured, and what has been found on it.
//!
//! `events`, `measurements` and `changes` make the events that the coordinator stores. `card` tells
//! one card's history from them, `slots` that of a node's slots, and `index` answers questions about
//! all cards at once. `ports` makes and tells the history of network ports.

mod card;
mod changes;
mod events;
mod index;
mod measurements;
mod ports;
mod slots;

pub use self::card::{CardHistory, HistoryEvent, HistoryKind, history_in_outcomes, history_of};
pub use self::changes::{CardChange, ChangeKind, Departures, departures};
pub use self::events::{event_of_clue, events_of_run, new_baseline_event, sightings};
pub use self::index::CardHistories;
pub use self::measurements::{MeasuredCard, MeasuredRun, UsualFigure, measurements_of_run};
pub use self::ports::{history_of_port, listed_port};
pub use self::slots::{Fate, History, NodeSlots, SlotHistory, Stay, history_of_node};
