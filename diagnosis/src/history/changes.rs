//! Finds the cards that have been taken out of a node, or swapped.
//!
//! A driver that lists no card proves nothing: it may be broken, or show this agent only some. So a
//! card is gone only if another is in its slot, or if the PCI bus shows that slot empty.

use std::collections::BTreeMap;

use fleet_proto::card_event::Kind;
use fleet_proto::{CardEvent, Gpu, Inventory};
use serde::{Deserialize, Serialize};

use crate::device::known;
use crate::timestamp;

/// A change to a node's cards, as the webhook tells it. Its JSON is a public contract.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct CardChange {
    /// What happened.
    pub kind: ChangeKind,
    /// When the coordinator learnt of it, as RFC 3339 in UTC.
    pub time: String,
    /// The id of the card that is in the slot, or else of the one that was.
    pub device: String,
    /// The slot's address on the PCI bus.
    pub pci_address: String,
    /// The UUID of the card that has gone.
    pub old_uuid: Option<String>,
    /// Its serial number.
    pub old_serial: Option<String>,
    /// The UUID of the card that is there now, or in a dispute the UUID that it claims.
    pub new_uuid: Option<String>,
    /// Its serial number.
    pub new_serial: Option<String>,
    /// The same in words.
    pub text: String,
}

/// The kinds of change to a node's cards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum ChangeKind {
    /// The slot is empty.
    CardRemoved,
    /// Another card is in the slot.
    CardReplaced,
    /// The card gives a UUID that another node has.
    UuidDisputed,
}

impl CardChange {
    fn new(
        kind: ChangeKind,
        device: String,
        old: Option<&Gpu>,
        new: Option<&Gpu>,
        unix_ms: u64,
    ) -> Self {
        let in_the_slot = new.or(old);
        Self {
            kind,
            time: timestamp(unix_ms),
            device,
            pci_address: in_the_slot
                .map(|gpu| gpu.pci_address.clone())
                .unwrap_or_default(),
            old_uuid: old.and_then(|gpu| known(&gpu.uuid)),
            old_serial: old.and_then(|gpu| known(&gpu.serial)),
            new_uuid: new.and_then(|gpu| known(&gpu.uuid)),
            new_serial: new.and_then(|gpu| known(&gpu.serial)),
            text: String::new(),
        }
    }

    /// The card with the id `device` gives a UUID that `first_node` had before it, and still has.
    pub fn of_dispute(device: String, gpu: &Gpu, first_node: &str, unix_ms: u64) -> Self {
        Self {
            text: format!(
                "It claims to be {}, which {first_node} has. Its results are kept out of that \
                 card's record.",
                gpu.uuid
            ),
            ..Self::new(ChangeKind::UuidDisputed, device, None, Some(gpu), unix_ms)
        }
    }
}

/// What follows from the cards that have left one node.
#[derive(Default)]
pub struct Departures {
    /// For their histories.
    pub events: Vec<CardEvent>,
    /// For the webhook.
    pub changes: Vec<CardChange>,
}

/// The last card that was seen in a slot.
struct Occupant<'a> {
    device: &'a str,
    gpu: &'a Gpu,
    is_removed: bool,
}

/// Compares a node's inventory with `placements`: the sightings and removals that are on record
/// for that node, oldest first, and without those of this inventory.
pub fn departures(inventory: &Inventory, placements: &[CardEvent], unix_ms: u64) -> Departures {
    let mut departures = Departures::default();
    for old in last_occupants(placements).into_values() {
        let address = &old.gpu.pci_address;
        let mut with_uuids = inventory.gpus.iter().filter(|gpu| !gpu.uuid.is_empty());
        if with_uuids.clone().any(|gpu| gpu.uuid == old.gpu.uuid) {
            continue;
        }
        let successor = with_uuids.find(|gpu| gpu.pci_address == *address);
        let change = match successor {
            Some(new) => replacement(inventory, old.gpu, new, unix_ms),
            None if !old.is_removed && shows_empty(inventory, address) => removal(&old, unix_ms),
            None => continue,
        };
        departures.changes.push(change);
        if !old.is_removed {
            departures.events.push(CardEvent {
                kind: Kind::Removed.into(),
                uuid: old.gpu.uuid.clone(),
                device: old.device.into(),
                unix_ms,
                text: match successor {
                    Some(new) => format!("{} has its place at {address}", new.uuid),
                    None => format!("it is no longer on the PCI bus at {address}"),
                },
                ..CardEvent::default()
            });
        }
    }
    departures
}

/// By PCI address.
fn last_occupants(placements: &[CardEvent]) -> BTreeMap<&str, Occupant<'_>> {
    let mut occupants = BTreeMap::<_, Occupant<'_>>::new();
    let mut addresses = BTreeMap::new();
    for event in placements {
        let earlier_address = addresses.get(&event.uuid).copied();
        let is_still_there = |address: &&str| {
            let occupant = occupants.get(address);
            occupant.is_some_and(|occupant| occupant.gpu.uuid == event.uuid)
        };
        let earlier = earlier_address.filter(is_still_there);
        let earlier = earlier.and_then(|address| occupants.remove(address));
        let occupant = match (&event.gpu, earlier) {
            (Some(gpu), _) => Occupant {
                device: &event.device,
                gpu,
                is_removed: false,
            },
            (None, Some(earlier)) => Occupant {
                is_removed: true,
                ..earlier
            },
            (None, None) => continue,
        };
        let address = occupant.gpu.pci_address.as_str();
        addresses.insert(&event.uuid, address);
        occupants.insert(address, occupant);
    }
    occupants
}

/// A bus that lacks a card which the driver lists, as some sandboxes' do, shows nothing.
fn shows_empty(inventory: &Inventory, address: &str) -> bool {
    let is_on_bus = |address: &str| {
        inventory
            .pci_cards
            .iter()
            .any(|card| card.address == address)
    };
    let shows_listed_cards = inventory.gpus.iter().all(|gpu| is_on_bus(&gpu.pci_address));
    inventory.pci_problem.is_empty() && shows_listed_cards && !is_on_bus(address)
}

fn name_of(gpu: &Gpu) -> String {
    match known(&gpu.serial) {
        Some(serial) => format!("{} (serial {serial})", gpu.uuid),
        None => gpu.uuid.clone(),
    }
}

fn replacement(inventory: &Inventory, old: &Gpu, new: &Gpu, unix_ms: u64) -> CardChange {
    let device = inventory.gpu_id(new.index);
    CardChange {
        text: format!("{} has taken the place of {}.", name_of(new), name_of(old)),
        ..CardChange::new(
            ChangeKind::CardReplaced,
            device,
            Some(old),
            Some(new),
            unix_ms,
        )
    }
}

fn removal(old: &Occupant<'_>, unix_ms: u64) -> CardChange {
    let device = old.device.into();
    CardChange {
        text: format!(
            "{} has been taken out, or has fallen off the bus.",
            name_of(old.gpu)
        ),
        ..CardChange::new(
            ChangeKind::CardRemoved,
            device,
            Some(old.gpu),
            None,
            unix_ms,
        )
    }
}

#[cfg(test)]
pub(super) mod tests {
    use fleet_proto::PciCard;

    use super::*;
    use crate::sightings;

    /// A node with a letter for each slot: a card, `-` for none, or `?` for one that the driver
    /// does not list.
    pub fn node(name: &str, slots: &str) -> Inventory {
        let mut inventory = Inventory {
            node: name.into(),
            ..Inventory::default()
        };
        for (slot, card) in slots.chars().enumerate().filter(|&(_, card)| card != '-') {
            let address = format!("0000:0{slot}:00.0");
            inventory.pci_cards.push(PciCard {
                address: address.clone(),
                ..PciCard::default()
            });
            if card != '?' {
                inventory.gpus.push(Gpu {
                    index: inventory.gpus.len() as u32,
                    uuid: card.into(),
                    pci_address: address,
                    ..Gpu::default()
                });
            }
        }
        inventory
    }

    /// The changes and the number of removals of a node that has these inventories in turn.
    fn changes(inventories: &[Inventory]) -> (String, usize) {
        let mut record = Vec::new();
        let mut told = Vec::new();
        let mut removals = 0;
        for inventory in inventories {
            let departures = departures(inventory, &record, 0);
            removals += departures.events.len();
            record.extend(departures.events);
            record.extend(sightings(inventory, 0));
            for change in departures.changes {
                let [old, new] = [change.old_uuid, change.new_uuid].map(Option::unwrap_or_default);
                told.push(format!("{old}>{new}"));
            }
        }
        (told.join(" "), removals)
    }

    #[test]
    fn a_card_is_gone_only_if_its_slot_is_empty_or_has_another() {
        for (steps, told, removals) in [
            ("ab ac ac", "b>c", 1),
            ("ab -b -b cb", "a> a>c", 1),
            ("ab a- ab a-", "b> b>", 2),
            ("ab ?? a? ab", "", 0),
            ("ab ?? ac", "b>c", 1),
            ("ab ba", "", 0),
            ("a- -a -b", "a>b", 1),
        ] {
            let inventories: Vec<_> = steps.split(' ').map(|slots| node("n", slots)).collect();
            assert_eq!(changes(&inventories), (told.into(), removals), "{steps}");
        }
    }

    #[test]
    fn a_bus_that_cannot_be_seen_shows_no_removal() {
        let mut sandboxed = node("n", "a-");
        sandboxed.pci_cards.clear();
        let mut unreadable = node("n", "--");
        unreadable.pci_problem = "no sysfs".into();
        assert_eq!(changes(&[node("n", "ab"), sandboxed, unreadable]).1, 0);
    }
}
