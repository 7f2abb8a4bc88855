//! Names the run that would tell two explanations apart.

use fleet_proto::tables::{CARDS, CardModel};

use super::rule::{Rule, Term};
use super::table::{Kind, Order, Table, factor};

/// A sentence that says what to run.
pub(super) fn advice(rule: &Rule, rival: &Rule, table: &Table) -> String {
    let (Some(own), Some(theirs)) = (term_not_in(rule, rival), term_not_in(rival, rule)) else {
        let rival = rival.describe(table);
        return format!("More runs with {rival} would tell them apart.");
    };
    let card = card_at_hand(own, theirs, table).or_else(|| model_to_borrow(own, theirs, table));
    let example = match card {
        Some(card) => format!(", such as on {card}"),
        None => String::new(),
    };
    format!(
        "To tell them apart, run with {} and {}, or the other way round{example}.",
        own.describe(table),
        theirs.describe_opposite(table)
    )
}

/// The last term of `rule` that `other` lacks.
fn term_not_in<'a>(rule: &'a Rule, other: &Rule) -> Option<&'a Term> {
    rule.terms.iter().rfind(|term| !other.terms.contains(term))
}

/// A card in the table that has one of the terms and not the other.
fn card_at_hand(first: &Term, second: &Term, table: &Table) -> Option<String> {
    let is_about_cards = |term: &Term| {
        let kind = term.kind(table);
        matches!(kind, Kind::Card | Kind::Device | Kind::Node | Kind::Label)
    };
    if !is_about_cards(first) || !is_about_cards(second) {
        return None;
    }
    let has_one = |&run: &u32| first.holds(table, run) != second.holds(table, run);
    let run = table.runs().find(has_one)?;
    table.labels_of(run, Kind::Device).next().map(String::from)
}

/// A known model of card that has one of the terms and not the other.
fn model_to_borrow(first: &Term, second: &Term, table: &Table) -> Option<String> {
    let has_one = |card| Some(describes(first, table, card)? != describes(second, table, card)?);
    let card = CARDS.iter().find(|card| has_one(card) == Some(true))?;
    let name = short_name(card);
    Some(format!(
        "a {name} ({}, {} MiB)",
        card.generation(),
        card.memory_mib
    ))
}

/// Whether a model has the term, or `None` if the term is not about a sort of card.
fn describes(term: &Term, table: &Table, card: &CardModel) -> Option<bool> {
    let axis = term.axis(table);
    let labels = term.labels(table);
    let names = |name: &str| labels.iter().any(|label| label.eq_ignore_ascii_case(name));
    match (axis.name.as_str(), axis.order) {
        (factor::ARCH, _) => Some(names(&card.arch()) || names(card.generation())),
        (factor::MODEL, _) => Some(names(&card.model) || names(short_name(card))),
        (factor::MEMORY_MIB, Order::AtLeast) => Some(card.memory_mib >= labels[0].parse().ok()?),
        (factor::MEMORY_MIB, Order::AtMost) => Some(card.memory_mib <= labels[0].parse().ok()?),
        _ => None,
    }
}

fn short_name(card: &CardModel) -> &str {
    card.model.trim_start_matches("NVIDIA ")
}
