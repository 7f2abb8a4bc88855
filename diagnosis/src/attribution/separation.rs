//! Names the run that would tell two explanations apart.

use fleet_proto::tables::{CARDS, CardModel};

use super::rule::{Rule, Term};
use super::table::{Kind, Order, Table};

/// The term of `rule` that `other` lacks.
fn own_term<'a>(rule: &'a Rule, other: &Rule) -> Option<&'a Term> {
    rule.0.iter().rfind(|term| !other.0.contains(term))
}

/// `None` if the term is not about a sort of card.
fn describes(term: &Term, table: &Table, card: &CardModel) -> Option<bool> {
    let axis = term.axis(table);
    let labels = term.labels(table);
    let is = |name: &str| labels.iter().any(|label| label.eq_ignore_ascii_case(name));
    match (&*axis.name, axis.order) {
        ("arch", _) => Some(is(&card.arch()) || is(card.generation())),
        ("model", _) => Some(is(&card.model) || is(card.model.trim_start_matches("NVIDIA "))),
        ("memory_mib", Order::AtLeast) => Some(card.memory_mib >= labels[0].parse().ok()?),
        ("memory_mib", Order::AtMost) => Some(card.memory_mib <= labels[0].parse().ok()?),
        _ => None,
    }
}

/// One of the table's own cards, or else a model to borrow.
fn card_with_one_of(first: &Term, second: &Term, table: &Table) -> Option<String> {
    let is_of_card = |term: &Term| {
        matches!(
            term.axis(table).kind,
            Kind::Card | Kind::Device | Kind::Node | Kind::Label
        )
    };
    let differ = |&run: &u32| first.holds(table.marks_of(run)) != second.holds(table.marks_of(run));
    let at_hand = table
        .runs()
        .filter(|_| is_of_card(first) && is_of_card(second))
        .find(differ);
    let to_borrow = || {
        let differ = |card: &&CardModel| {
            describes(first, table, card)
                .zip(describes(second, table, card))
                .is_some_and(|it| it.0 != it.1)
        };
        CARDS.iter().find(differ).map(|card| {
            format!(
                "a {} ({}, {} MiB)",
                card.model.trim_start_matches("NVIDIA "),
                card.generation(),
                card.memory_mib
            )
        })
    };
    at_hand
        .and_then(|run| table.labels_of(run, Kind::Device).next().map(Into::into))
        .or_else(to_borrow)
}

pub fn advice(rule: &Rule, rival: &Rule, table: &Table) -> String {
    let Some((own, theirs)) = own_term(rule, rival).zip(own_term(rival, rule)) else {
        return format!(
            "More runs with {} would tell them apart.",
            rival.describe(table)
        );
    };
    let example = card_with_one_of(own, theirs, table)
        .map(|card| format!(", such as on {card}"))
        .unwrap_or_default();
    format!(
        "To tell them apart, run with {} and {}, or the other way round{example}.",
        own.describe(table, false),
        theirs.describe(table, true)
    )
}
