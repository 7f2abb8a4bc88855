//! The history of a node's slots, as `fleetctl history NODE` shows it in a terminal.

use comfy_table::Color;
use fleet_diagnosis::{Fate, FigureState, MeasuredRun, NodeSlots, SlotHistory, Stay};

use super::figures::{self, date};
use super::{RUNS_SHOWN, figures_text};
use crate::layout::{Style, Table};
use crate::wording::{SIMULATED, comma_list, or_blank, short_model};

/// The titles over [`cells`].
pub(crate) const HEADER: [&str; 6] = ["Slot", "Card", "From", "Until", "Faults here", "Since then"];
/// So much of a UUID is nearly always enough for `fleetctl history`.
const UUID_CHARACTERS: usize = "GPU-12345678".len();
/// On the page of a whole node, each slot lists this many of its last runs.
const RUNS_SHOWN_OF_EACH_SLOT: usize = 3;

pub(crate) fn title(history: &NodeSlots) -> String {
    match &history.slots[..] {
        [slot] => format!("The slot of {} ({})", slot.device, slot.pci_address),
        _ => format!("The slots of {}", history.node),
    }
}

/// The last part of a slot's id, such as `gpu1`.
pub(crate) fn short_name(slot: &SlotHistory) -> &str {
    slot.device.rsplit('/').next().unwrap_or_default()
}

pub(crate) fn short_uuid(stay: &Stay) -> String {
    stay.uuid.chars().take(UUID_CHARACTERS).collect()
}

fn fate(stay: &Stay) -> String {
    let whereabouts = match stay.fate {
        Fate::InPlace => "still here".into(),
        Fate::Removed => "taken out".into(),
        Fate::Moved => format!("moved to {}", or_blank(stay.moved_to.as_ref())),
    };
    match stay.passed_since {
        Some(true) => whereabouts + ", and passed",
        Some(false) => whereabouts + ", and found faulty",
        None => whereabouts,
    }
}

/// One stay's row under [`HEADER`].
pub(crate) fn cells(slot: &SlotHistory, stay: &Stay) -> [String; 6] {
    [
        short_name(slot).into(),
        short_uuid(stay),
        date(&stay.from).into(),
        or_blank(stay.until.as_deref().map(date)),
        comma_list(&stay.faults),
        fate(stay),
    ]
}

/// The figures of all the cards that have been in a slot, oldest first.
pub(crate) fn runs_in(slot: &SlotHistory) -> Vec<&MeasuredRun> {
    let stays = slot.cards.iter();
    stays.flat_map(|stay| &stay.measurements).collect()
}

/// A sentence for each slot that needs attention, or one that says that none does.
pub(crate) fn summary(history: &NodeSlots) -> Vec<String> {
    if history.slots.is_empty() {
        return vec!["No card has been seen on this node.".into()];
    }
    let mut sentences = Vec::new();
    for slot in history.slots.iter().filter(|slot| slot.repeat_offender) {
        sentences.push(format!(
            "REPEAT OFFENDER: {} different cards were found faulty in the slot of {} ({}). Check \
             its riser, its power and its cooling before you fit another.",
            slot.faulty_cards, slot.device, slot.pci_address
        ));
    }
    if sentences.is_empty() {
        sentences.push("No slot has had more than one faulty card.".into());
    }
    for slot in &history.slots {
        let in_place = slot.cards.last().filter(|stay| stay.fate == Fate::InPlace);
        let runs = in_place.map_or(&[][..], |stay| &stay.measurements);
        if let Some(standing) = figures::standing(runs).filter(|_| has_changed(runs)) {
            sentences.push(format!("{}: {standing}", slot.device));
        }
    }
    sentences
}

fn has_changed(runs: &[MeasuredRun]) -> bool {
    let last = runs.iter().rfind(|run| !run.usual.is_empty());
    let in_force = last.filter(|run| !run.baseline_dropped);
    let mut figures = in_force.into_iter().flat_map(|run| &run.usual);
    figures.any(|usual| matches!(usual.state, FigureState::Watched | FigureState::Drifted))
}

/// Lists every card that has been in each slot, and then each slot's last figures.
pub(super) fn text(history: &NodeSlots, style: Style) -> String {
    let mut out = style.heading("", &title(history));
    if history.simulated {
        out += &style.paragraph("", SIMULATED);
    }
    let mut table = Table::new(HEADER).colouring("Faults here");
    for slot in &history.slots {
        for stay in &slot.cards {
            table.add_coloured_row(cells(slot, stay), Some(Color::Red));
        }
    }
    if !history.slots.is_empty() {
        out += &format!("\n{}\n", table.render(style));
    }

    let runs_shown = match history.slots.len() {
        1 => RUNS_SHOWN,
        _ => RUNS_SHOWN_OF_EACH_SLOT,
    };
    let mut has_figures = false;
    for slot in &history.slots {
        let runs = runs_in(slot);
        if let Some(stay) = slot.cards.last().filter(|_| !runs.is_empty()) {
            let model = short_model(stay.model.as_deref().unwrap_or_default());
            let heading = format!("{} ({}), {model}", slot.device, slot.pci_address);
            out += &figures_text(&heading, &runs, runs_shown, style);
            has_figures = true;
        }
    }
    if has_figures {
        out += &(style.paragraph("", figures::UNITS) + "\n");
    }
    for sentence in summary(history) {
        out += &style.paragraph("", &sentence);
    }
    out
}
