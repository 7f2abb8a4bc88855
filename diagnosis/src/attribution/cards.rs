//! Works out which card each row is about, since cards move between slots.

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
/// when it moves.
pub(super) fn follow_by_uuid(outcomes: &mut OutcomeTable) {
    let slots = &outcomes.columns()[OutcomeTable::DEVICE];
    let uuids = &outcomes.columns()[OutcomeTable::UUID];
    if uuids.values().is_empty() {
        return;
    }
    let mut moves = Moves::default();
    for row in 0..outcomes.rows() {
        if uuids.cell(row) != ABSENT {
            moves.note(slots.text(row), uuids.text(row));
        }
    }
    let mut cards = Column::new(slots.name());
    for row in 0..outcomes.rows() {
        cards.set(row, moves.name_of_card(slots.text(row), uuids.text(row)));
    }
    outcomes.put_column(cards);
}

/// Where the cards have been. A slot here is a whole device id, and is empty if not known.
#[derive(Default)]
struct Moves<'a> {
    /// By UUID.
    last_slot: HashMap<&'a str, &'a str>,
    /// By slot.
    occupants: HashMap<&'a str, Occupant<'a>>,
}

/// The card that was last seen in a slot.
struct Occupant<'a> {
    uuid: &'a str,
    /// Whether any other card has been seen there.
    replaced_another: bool,
}

impl<'a> Moves<'a> {
    fn note(&mut self, slot: &'a str, uuid: &'a str) {
        self.last_slot.insert(uuid, slot);
        let occupant = self.occupants.entry(slot).or_insert(Occupant {
            uuid,
            replaced_another: false,
        });
        occupant.replaced_another |= occupant.uuid != uuid;
        occupant.uuid = uuid;
    }

    /// The name of a row's card. It is empty if there is no telling which card that was.
    fn name_of_card(&self, slot: &'a str, uuid: &'a str) -> &'a str {
        if !uuid.is_empty() {
            return self.present_name(uuid);
        }
        if slot.is_empty() {
            return "";
        }
        // A row with no UUID counts for a card only if no other has been in its slot.
        match self.occupants.get(slot) {
            None => slot,
            Some(occupant) if occupant.replaced_another => "",
            Some(occupant) => self.present_name(occupant.uuid),
        }
    }

    /// A card is named by its last slot, or by its UUID if another card has that slot now.
    fn present_name(&self, uuid: &'a str) -> &'a str {
        if let Some(&slot) = self.last_slot.get(uuid)
            && ids::node_of(slot) != slot
            && self.occupants[slot].uuid == uuid
        {
            return slot;
        }
        uuid
    }
}
