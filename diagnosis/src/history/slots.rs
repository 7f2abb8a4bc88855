//! The history of a node's slots: every card that has sat in each, and what became of it.
//!
//! A slot is known by its PCI address, since a card's number changes when another drops out.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use fleet_proto::card_event::Kind;
use fleet_proto::{CardEvent, Gpu, ids};
use serde::{Deserialize, Serialize};

use super::CardHistory;
use super::measurements::{MeasuredRun, add_to_runs};
use crate::device::known;
use crate::timestamp;

/// What `fleetctl history` gets for a name.
#[derive(Debug, Deserialize, Serialize)]
#[serde(untagged)]
pub enum History {
    /// That of a node, or of one of its slots.
    Node(NodeSlots),
    /// That of a card or a port.
    Card(CardHistory),
}

/// A node's slots, or one of them. Its JSON is a public contract, as the report's is.
#[derive(Debug, Deserialize, Serialize)]
pub struct NodeSlots {
    /// The node's name.
    pub node: String,
    /// Whether it is simulated.
    pub simulated: bool,
    /// The slots in which a card has been seen, by address.
    pub slots: Vec<SlotHistory>,
}

/// One slot.
#[derive(Debug, Deserialize, Serialize)]
pub struct SlotHistory {
    /// Its address on the PCI bus.
    pub pci_address: String,
    /// The id that its last card had.
    pub device: String,
    /// How many different cards were found faulty while they were in it.
    pub faulty_cards: usize,
    /// Whether that is more than one, which points at the slot.
    pub repeat_offender: bool,
    /// Each time that a card was in it, oldest first.
    pub cards: Vec<Stay>,
}

/// The time that one card spent in one slot.
#[derive(Debug, Deserialize, Serialize)]
pub struct Stay {
    /// The card's UUID.
    pub uuid: String,
    /// Its serial number, if the driver gives one.
    pub serial: Option<String>,
    /// Its model.
    pub model: Option<String>,
    /// When it was first seen there, as RFC 3339 in UTC.
    pub from: String,
    /// When it was found to be gone. Null while it is there.
    pub until: Option<String>,
    /// The codes of the faults that were found on it there.
    pub faults: BTreeSet<String>,
    /// What became of it.
    pub fate: Fate,
    /// If it has moved, the id that it had when it was last seen.
    pub moved_to: Option<String>,
    /// If it has left, whether its last verdict since then was a pass. Null if it has had none.
    pub passed_since: Option<bool>,
    /// Its figures there, oldest first.
    pub measurements: Vec<MeasuredRun>,
}

/// What became of a card that was in a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fate {
    /// It is still there.
    InPlace,
    /// It was taken out, and has been seen in no other slot since.
    Removed,
    /// It has been seen in another slot since.
    Moved,
}

/// Tells the history of a node's slots. `events` are all those of the cards that have been seen on
/// it, oldest first. `slot` narrows it to a PCI address, or to where an id such as `gpu1` last was.
pub fn history_of_node(node: &str, slot: Option<&str>, events: &[CardEvent]) -> NodeSlots {
    let mut timeline = Timeline::default();
    for event in events {
        timeline.take(node, event);
    }
    let mut slots = BTreeMap::<_, Vec<_>>::new();
    for placed in timeline.stays {
        slots.entry(placed.address).or_default().push(placed);
    }
    if let Some(slot) = slot {
        let address = address_of(&format!("{node}/{slot}"), events).unwrap_or(slot);
        slots.retain(|known, _| known.eq_ignore_ascii_case(address));
    }
    NodeSlots {
        node: node.into(),
        simulated: false,
        slots: slots.into_values().filter_map(slot_history).collect(),
    }
}

/// Where the last card with that id was.
fn address_of<'a>(device: &str, events: &'a [CardEvent]) -> Option<&'a str> {
    let with_that_id = events.iter().rev().filter(|event| event.device == device);
    let mut cards = with_that_id.filter_map(|event| event.gpu.as_ref());
    Some(&cards.next()?.pci_address)
}

fn slot_history(stays: Vec<Placed<'_>>) -> Option<SlotHistory> {
    let last = stays.last()?;
    let faulty = stays.iter().filter(|placed| !placed.stay.faults.is_empty());
    let faulty: BTreeSet<_> = faulty.map(|placed| &placed.stay.uuid).collect();
    Some(SlotHistory {
        pci_address: last.address.into(),
        device: last.device.into(),
        faulty_cards: faulty.len(),
        repeat_offender: faulty.len() > 1,
        cards: stays.into_iter().map(|placed| placed.stay).collect(),
    })
}

/// A stay, with where it was.
struct Placed<'a> {
    address: &'a str,
    device: &'a str,
    stay: Stay,
}

/// The stays on one node so far. The maps hold positions in `stays`.
#[derive(Default)]
struct Timeline<'a> {
    stays: Vec<Placed<'a>>,
    by_card: HashMap<&'a str, Vec<usize>>,
    last_of_slot: HashMap<&'a str, usize>,
}

impl<'a> Timeline<'a> {
    fn take(&mut self, node: &str, event: &'a CardEvent) {
        let is_here = ids::node_of(&event.device) == node;
        if let Some(gpu) = &event.gpu {
            return self.take_sighting(event, gpu, is_here);
        }
        let of_card = self.by_card.get(event.uuid.as_str());
        let Some((&last, earlier)) = of_card.and_then(|stays| stays.split_last()) else {
            return;
        };
        if matches!(event.kind(), Kind::Passed | Kind::Fault) {
            let left_behind = earlier.iter().copied().chain((!is_here).then_some(last));
            for position in left_behind {
                self.stays[position].stay.passed_since = Some(event.kind() == Kind::Passed);
            }
        }
        if !is_here {
            return;
        }
        let stay = &mut self.stays[last].stay;
        match event.kind() {
            Kind::Removed => stay.end(event),
            Kind::Fault => stay.faults.extend([event.code.clone()]),
            _ => add_to_runs(&mut stay.measurements, event),
        }
    }

    fn take_sighting(&mut self, event: &'a CardEvent, gpu: &'a Gpu, is_here: bool) {
        let address = gpu.pci_address.as_str();
        let of_card = self.by_card.entry(&event.uuid).or_default();
        for &position in &*of_card {
            let placed = &mut self.stays[position];
            if !is_here || placed.address != address {
                placed.stay.end(event);
                placed.stay.fate = Fate::Moved;
                placed.stay.moved_to = Some(event.device.clone());
            }
        }
        if !is_here {
            return;
        }
        if let Some(&position) = self.last_of_slot.get(address) {
            let placed = &mut self.stays[position];
            if placed.stay.uuid == event.uuid && placed.stay.until.is_none() {
                placed.device = &event.device;
                return;
            }
            placed.stay.end(event);
        }
        of_card.push(self.stays.len());
        self.last_of_slot.insert(address, self.stays.len());
        self.stays.push(Placed {
            address,
            device: &event.device,
            stay: Stay::beginning(event, gpu),
        });
    }
}

impl Stay {
    fn beginning(sighting: &CardEvent, gpu: &Gpu) -> Self {
        Self {
            uuid: sighting.uuid.clone(),
            serial: known(&gpu.serial),
            model: known(&gpu.model),
            from: timestamp(sighting.unix_ms),
            until: None,
            faults: BTreeSet::new(),
            fate: Fate::InPlace,
            moved_to: None,
            passed_since: None,
            measurements: Vec::new(),
        }
    }

    /// Ends it at the time of an event, unless it has ended before.
    fn end(&mut self, event: &CardEvent) {
        if self.until.is_none() {
            self.until = Some(timestamp(event.unix_ms));
            self.fate = Fate::Removed;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::changes::tests::node;
    use super::*;
    use crate::sightings;

    /// Each step is a node and its slots, or a device, its card and `fails` or `passes`.
    fn events(steps: &str) -> Vec<CardEvent> {
        let mut events = Vec::new();
        for step in steps.split("; ") {
            match step.split(' ').collect::<Vec<_>>()[..] {
                [name, slots] => events.extend(sightings(&node(name, slots), 0)),
                [device, uuid, verdict] => events.push(CardEvent {
                    kind: if verdict == "fails" {
                        Kind::Fault
                    } else {
                        Kind::Passed
                    }
                    .into(),
                    uuid: uuid.into(),
                    device: device.into(),
                    code: "device-lost".into(),
                    ..CardEvent::default()
                }),
                _ => panic!("{step}"),
            }
        }
        events
    }

    fn fates(slot: &SlotHistory) -> Vec<(&str, Fate)> {
        let stays = slot.cards.iter();
        stays.map(|stay| (stay.uuid.as_str(), stay.fate)).collect()
    }

    #[test]
    fn a_slot_that_keeps_killing_cards_shows_each_and_what_became_of_it() {
        let events =
            events("n ab; n/gpu1 b fails; n ac; m b; m/gpu0 b passes; n/gpu1 c fails; n ad");
        let slots = history_of_node("n", None, &events).slots;
        assert!(!slots[0].repeat_offender && slots[1].repeat_offender);
        assert_eq!(fates(&slots[0]), [("a", Fate::InPlace)]);
        assert_eq!(
            fates(&slots[1]),
            [
                ("b", Fate::Moved),
                ("c", Fate::Removed),
                ("d", Fate::InPlace)
            ]
        );
        let moved = &slots[1].cards[0];
        assert_eq!(moved.moved_to.as_deref(), Some("m/gpu0"));
        assert_eq!(moved.passed_since, Some(true));
        assert!(
            history_of_node("m", None, &events).slots[0].cards[0]
                .faults
                .is_empty()
        );
    }

    #[test]
    fn one_card_that_fails_twice_does_not_blame_its_slot() {
        let events = events("n a; n/gpu0 a fails; n b; n a; n/gpu0 a fails");
        let slot = &history_of_node("n", None, &events).slots[0];
        assert_eq!((slot.cards.len(), slot.faulty_cards), (3, 1));
    }

    #[test]
    fn a_slot_keeps_its_card_when_the_cards_are_renumbered() {
        let events = events("n ab; n -b");
        for name in ["gpu0", "0000:01:00.0"] {
            let slots = history_of_node("n", Some(name), &events).slots;
            assert_eq!(fates(&slots[0]), [("b", Fate::InPlace)]);
        }
        assert!(history_of_node("n", Some("gpu7"), &events).slots.is_empty());
    }
}
