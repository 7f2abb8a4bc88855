//! Phrases that several rules put into their findings.

use fleet_proto::{hostlist, text};

use crate::{Attempt, Role, Target};

/// A hostlist in a sentence is cut to this length, since the row of each device repeats it.
const LONGEST_HOSTLIST: usize = 200;

/// A hostlist that is short enough for a sentence.
pub(crate) fn short_hostlist(nodes: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    text::shorten(&hostlist::fold(nodes), LONGEST_HOSTLIST)
}

/// Counts cards and names their nodes, as in "3 cards of n[1-2]".
pub(crate) fn counted(cards: &[&Target<'_>]) -> String {
    let nodes = short_hostlist(cards.iter().map(|card| card.node.name()));
    format!("{} of {nodes}", text::count(cards.len(), "card"))
}

/// Tells a technician how to find a card in its chassis.
pub(super) fn whereabouts(target: &Target<'_>) -> String {
    let gpu = match &target.gpu {
        Some(gpu) if !gpu.pci_address.is_empty() => gpu,
        _ => return target.id.to_string(),
    };
    let mut address = gpu.pci_address.clone();
    if !gpu.serial.is_empty() {
        address += &format!(", serial {}", gpu.serial);
    }
    match target.slot() {
        Some(slot) => format!("the card in slot {slot} ({address})"),
        None => format!("the card at {address}"),
    }
}

/// The next step after an error that is not proof.
pub(super) fn soak_first(target: &Target<'_>) -> String {
    let node = target.node.name();
    format!("Test {node} again with --suite soak before anything is replaced.")
}

/// One line of evidence on how an attempt went.
pub(super) fn account(target: &Target<'_>, attempt: &Attempt) -> String {
    let role = match crate::device::role(attempt) {
        Role::First => "first test".into(),
        other => other.to_string(),
    };
    let mut line = format!("{}, {role}: ", target.id);

    let total = attempt.total();
    let rounds = text::count(total.rounds, "round");
    if total.wrong == 0 {
        line += &format!("no error in {rounds}");
    } else {
        let wrong = text::count(total.wrong, "wrong value");
        line += &format!("{wrong} in {} of {rounds}", total.failed_rounds);
    }
    if let Some(celsius) = coolest_error_c(attempt) {
        line += &format!(", from {celsius} C");
    }
    if let Some(ending) = &attempt.ending
        && !ending.detail.is_empty()
    {
        line += &format!("; {}", ending.detail);
    }
    line
}

/// The lowest temperature at which an attempt gave a wrong value.
pub(super) fn coolest_error_c(attempt: &Attempt) -> Option<i32> {
    let errors = attempt.errors.iter();
    errors.filter_map(|errors| errors.temperature_c).min()
}

/// Makes a sentence of a clause, with a capital and one full stop.
pub(super) fn sentence(clause: &str) -> String {
    let mut sentence = format!("{}.", clause.trim_end_matches('.'));
    // The names of cards and of CUDA calls keep their case.
    let starts_with_a_name = clause.starts_with("gpu") || clause.starts_with("cu");
    if !starts_with_a_name && let Some(first_letter) = sentence.get_mut(..1) {
        first_letter.make_ascii_uppercase();
    }
    sentence
}
