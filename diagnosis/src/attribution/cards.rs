//! Works out which card each row is about, since cards move between slots.

use std::collections::BTreeSet;

use fleet_proto::ids;
use fleet_proto::outcome_table::{ABSENT, Column, OutcomeTable};
use foldhash::HashMap;

use super::table::factor;

/// A slot is a factor only if this many nodes have it.
const FEWEST_NODES_WITH_A_SLOT: usize = 4;

/// Adds each card's place in its node as a factor, unless the table has its own column for that.
///
/// The same slot failing in every node is one fault of their design, and not many bad cards.
pub(crate) fn add_slots(outcomes: &mut OutcomeTable) {
    let columns = outcomes.columns();
    if columns.iter().any(|column| column.name() == factor::SLOT) {
        return;
    }
    let devices = &columns[OutcomeTable::DEVICE];
    let mut nodes_with_slot = HashMap::<&str, usize>::default();
    for device in devices.values() {
        *nodes_with_slot.entry(slot_of(device)).or_default() += 1;
    }
    let slots = devices.derive(factor::SLOT, |device| {
        let slot = slot_of(device);
        let is_common = nodes_with_slot[slot] >= FEWEST_NODES_WITH_A_SLOT;
        if is_common { slot } else { "" }
    });
    outcomes.put_column(slots);
}

/// `gpu3` of `NODE/gpu3`.
fn slot_of(device: &str) -> &str {
    device.rsplit('/').next().unwrap_or("")
}

/// Renames the device of each row after the card that it was, so that a card keeps its record
/// when it moves. Returns the UUIDs of the cards whose slot a later card has taken.
pub(super) fn follow_by_uuid(outcomes: &mut OutcomeTable) -> BTreeSet<String> {
    let slots = &outcomes.columns()[OutcomeTable::DEVICE];
    let uuids = &outcomes.columns()[OutcomeTable::UUID];
    if uuids.values().is_empty() {
        return BTreeSet::new();
    }
    let mut moves = Moves::default();
    for row in 0..outcomes.rows() {
        if uuids.cell(row) != ABSENT && slots.cell(row) != ABSENT {
            let details = outcomes.details()[outcomes.run_of_row(row) as usize];
            let unix_ms = details.end_unix_ms.max(details.start_unix_ms);
            moves.note(slots.text(row), uuids.text(row), unix_ms);
        }
    }
    let mut cards = Column::new(slots.name());
    for row in 0..outcomes.rows() {
        cards.set(row, moves.name_of_card(slots.text(row), uuids.text(row)));
    }
    let is_replaced = |uuid: &&String| moves.is_replaced(uuid);
    let replaced = uuids.values().iter().filter(is_replaced).cloned().collect();
    outcomes.put_column(cards);
    replaced
}

/// Where the cards have been. A slot here is a whole device id.
#[derive(Default)]
struct Moves<'a> {
    /// The slot of each UUID.
    slots: HashMap<&'a str, Latest<'a>>,
    /// The UUID in each slot.
    occupants: HashMap<&'a str, Latest<'a>>,
}

/// The latest of the slots that a card was seen in, or of the cards seen in a slot.
struct Latest<'a> {
    /// `None` if several are as late, since the order of rows says nothing.
    name: Option<&'a str>,
    /// 0 if no row has a time.
    unix_ms: u64,
    /// Whether there has been more than one.
    has_changed: bool,
}

impl<'a> Latest<'a> {
    fn note(all: &mut HashMap<&'a str, Self>, key: &'a str, name: &'a str, unix_ms: u64) {
        let latest = all.entry(key).or_insert(Self {
            name: Some(name),
            unix_ms,
            has_changed: false,
        });
        let differs = latest.name != Some(name);
        latest.has_changed |= differs;
        if unix_ms > latest.unix_ms {
            latest.name = Some(name);
            latest.unix_ms = unix_ms;
        } else if unix_ms == latest.unix_ms && differs {
            latest.name = None;
        }
    }
}

impl<'a> Moves<'a> {
    fn note(&mut self, slot: &'a str, uuid: &'a str, unix_ms: u64) {
        Latest::note(&mut self.slots, uuid, slot, unix_ms);
        Latest::note(&mut self.occupants, slot, uuid, unix_ms);
    }

    /// The name of a row's card. It is empty if there is no telling which card that was.
    fn name_of_card(&self, slot: &'a str, uuid: &'a str) -> &'a str {
        if !uuid.is_empty() {
            return self.present_name(uuid);
        }
        // A row with no UUID counts for a card only if no other has been in its slot.
        match self.occupants.get(slot) {
            None => slot,
            Some(occupant) if occupant.has_changed => "",
            Some(occupant) => occupant.name.map_or("", |uuid| self.present_name(uuid)),
        }
    }

    /// A card's last slot, and the card that was last seen there.
    fn last_slot(&self, uuid: &str) -> Option<(&'a str, &'a str)> {
        let slot = self.slots.get(uuid)?.name?;
        Some((slot, self.occupants.get(slot)?.name?))
    }

    /// A card is named by its last slot, or by its UUID if another card may have that slot now.
    fn present_name(&self, uuid: &'a str) -> &'a str {
        match self.last_slot(uuid) {
            Some((slot, occupant)) if occupant == uuid && ids::node_of(slot) != slot => slot,
            _ => uuid,
        }
    }

    fn is_replaced(&self, uuid: &str) -> bool {
        self.last_slot(uuid)
            .is_some_and(|(_, occupant)| occupant != uuid)
    }
}
