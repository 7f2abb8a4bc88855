//! A card's history, by its UUID: where it has been, and what has been found on it.
//!
//! `events` makes the events that the coordinator stores. `card` tells one card's history from
//! them, and `index` answers questions about all cards at once. `ports` does the first two for
//! network ports.

mod card;
mod events;
mod index;
mod ports;

pub use self::card::{CardHistory, HistoryEvent, HistoryKind, history_in_outcomes, history_of};
pub use self::events::{event_of_clue, events_of_run, sightings};
pub use self::index::CardHistories;
pub use self::ports::{history_of_port, listed_port};
