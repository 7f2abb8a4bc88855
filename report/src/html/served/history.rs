//! The pages of the history of a card, a port, a slot and a node.

use fleet_diagnosis::{
    CardHistory, HistoryEvent, HistoryKind, MeasuredRun, NodeSlots, SlotHistory, Stay,
};
use fleet_proto::ids;
use fleet_proto::text::printable;
use maud::{Markup, PreEscaped, html};

use super::SERVED;
use super::charts::{self, Series};
use crate::history::{self, figures, slots};
use crate::html::{Frame, device_fragment, page, sentence, table, url_encoded};
use crate::wording::{comma_list, or_blank};

const STYLE: &str = include_str!("../../../assets/trends.css");

fn history_page(title: &str, simulated: bool, body: Markup) -> String {
    let frame = Frame {
        simulated,
        ..SERVED
    };
    page(title, frame, html! { style { (PreEscaped(STYLE)) } (body) })
}

fn event_row(event: &HistoryEvent) -> Markup {
    html! {
        tr {
            td { (event.time) }
            td { (printable(&event.device)) }
            td { @if event.is(HistoryKind::Fault) { b { (event.kind) } } @else { (event.kind) } }
            td {
                @if let Some(run) = event.run {
                    a href={ "/runs/" (run) (device_fragment(&event.device)) } { "Run " (run) }
                }
            }
            td {
                @if let Some(code) = &event.code { b { (printable(code)) } ": " }
                (sentence(&event.text))
            }
        }
    }
}

/// The table of runs' figures, newest first.
fn figures_section(runs: &[&MeasuredRun]) -> Markup {
    let row = |run: &&MeasuredRun| html! { tr { @for cell in figures::cells(run) { td { (printable(&cell)) } } } };
    html! {
        @if !runs.is_empty() {
            section #figures {
                h2 { "Figures" }
                (table(figures::HEADER, runs.iter().rev().map(row)))
                small { (figures::UNITS) }
            }
        }
    }
}

fn node_link(node: &str) -> Markup {
    html! { a href={ "/nodes/" (url_encoded(node)) } { "All slots of " (printable(node)) } }
}

/// Writes the page of the history of a card or a port, newest first.
pub fn card_history(card: &CardHistory) -> String {
    let is_port = card.port.is_some();
    let serial = card
        .serial
        .as_ref()
        .map(|serial| format!("serial {serial}"));
    let identity = comma_list([
        or_blank(card.model.as_ref()),
        or_blank((!is_port).then_some(&card.uuid)),
        or_blank(serial),
    ]);
    let was_seen = card.events.iter().any(|event| event.is(HistoryKind::Seen));
    let series = [Series {
        name: &card.device,
        runs: card.measurements.iter().collect(),
    }];
    let body = html! {
        p {
            (printable(&identity))
            @if was_seen && !is_port { ". " (node_link(ids::node_of(&card.device))) }
        }
        p.outcome { (history::summary(card)) }
        @if let Some(standing) = figures::standing(&card.measurements) { p { (standing) } }
        (charts::section(&series))
        section #events {
            h2 { "Events" }
            (table(history::HEADER, card.events.iter().rev().map(event_row)))
        }
        (figures_section(&series[0].runs))
    };
    let title = if is_port {
        format!("History of the port {}", card.device)
    } else {
        format!("History of the card last seen as {}", card.device)
    };
    history_page(&title, card.simulated, body)
}

fn stay_row(node: &str, slot: &SlotHistory, stay: &Stay) -> Markup {
    let [name, card, from, until, faults, fate] =
        slots::cells(slot, stay).map(|cell| printable(&cell));
    let place = format!("{node}/{}", slot.pci_address);
    html! {
        tr {
            td {
                a href={ "/slots/" (url_encoded(&place)) } { (name) }
                " " small { (printable(&slot.pci_address)) }
            }
            td {
                a href={ "/cards/" (url_encoded(&stay.uuid)) } { (card) }
                " " small { (printable(&or_blank(stay.model.as_ref()))) }
            }
            td { (from) }
            td { (until) }
            td { b { (faults) } }
            td { (fate) }
        }
    }
}

/// Writes the page of a node's slots, or of one slot.
pub fn node_history(history: &NodeSlots) -> String {
    let mut rows = Vec::new();
    for slot in &history.slots {
        rows.extend(
            slot.cards
                .iter()
                .map(|stay| stay_row(&history.node, slot, stay)),
        );
    }
    // One slot has a line for each of its cards, and a node one for each of its slots.
    let series: Vec<_> = match &history.slots[..] {
        [slot] => slot.cards.iter().map(series_of_stay).collect(),
        slots => slots.iter().map(series_of_slot).collect(),
    };
    let body = html! {
        @for line in slots::summary(history) { p.outcome { (printable(&line)) } }
        @if !rows.is_empty() { section #slots { (table(slots::HEADER, rows)) } }
        (charts::section(&series))
        @if let [slot] = &history.slots[..] {
            (figures_section(&slots::runs_in(slot)))
            p { (node_link(&history.node)) }
        }
    };
    history_page(&slots::title(history), history.simulated, body)
}

fn series_of_stay(stay: &Stay) -> Series<'_> {
    Series {
        name: &stay.uuid,
        runs: stay.measurements.iter().collect(),
    }
}

fn series_of_slot(slot: &SlotHistory) -> Series<'_> {
    Series {
        name: slots::short_name(slot),
        runs: slots::runs_in(slot),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn hostile_text_stays_text_and_odd_figures_are_still_drawn() {
        let hostile = "\"'><img src=x onerror=alert(1)>";
        let run = |unix_ms: u64, speed: f32| {
            json!({
                "unix_ms": unix_ms, "time": hostile, "device": hostile, "suite": hostile,
                "verdict": hostile, "memory_gb_per_s": speed, "peak_temperature_c": -speed,
                "wrong_values": u64::MAX,
            })
        };
        let stay = json!({
            "uuid": hostile, "serial": hostile, "model": hostile, "from": hostile, "until": hostile,
            "faults": [hostile], "fate": "moved", "moved_to": hostile,
            "measurements": [run(u64::MAX, f32::MAX), run(0, 0.0), run(0, f32::MIN_POSITIVE)],
        });
        let slot = json!({
            "pci_address": hostile, "device": hostile, "faulty_cards": 2, "repeat_offender": true,
            "cards": [stay, stay],
        });
        for slots in [json!([slot]), json!([slot, slot])] {
            let history = json!({"node": hostile, "simulated": false, "slots": slots});
            let page = node_history(&from_value(history).unwrap());
            assert!(page.contains("<circle") && page.contains("&lt;img"));
            assert!(!page.contains("<img") && !page.contains("NaN"));
        }
    }
}
