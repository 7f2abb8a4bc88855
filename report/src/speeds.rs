//! The table of speeds that the terminal and the page share: for each model its rating, its median and its cards.

use std::collections::BTreeMap;

use fleet_diagnosis::{Device, Report, Speed, Verb, Verdict};

use crate::layout::short_model;

pub const HEADER: [&str; 7] = ["Card", "Memory", "FP32", "Tensor", "PCIe", "Peer", "Power"];
/// What each speed is divided by: arithmetic is shown in TFLOP/s.
const DIVISORS: [f32; 5] = [1.0, 1000.0, 1000.0, 1.0, 1.0];

pub struct Row<'a> {
    /// Of a row that is about one card.
    pub card: Option<&'a Device>,
    pub cells: [String; 7],
}

pub fn caption(report: &Report) -> String {
    let title = if report.simulated {
        "Simulated speeds"
    } else {
        "Speeds"
    };
    format!(
        "{title}, in GB/s and for arithmetic TFLOP/s. A rating is a peak that no real work reaches. Power is the share \
         of its limit that a card held while heating."
    )
}

fn speed(card: &Device, column: usize) -> Option<Speed> {
    card.speeds.as_ref()?.all()[column]
}

fn row<'a>(
    name: String,
    speed_in: impl Fn(usize) -> Option<f32>,
    power_percent: Option<u32>,
) -> Row<'a> {
    let figure = |column: usize| match speed_in(column).map(|speed| speed / DIVISORS[column]) {
        Some(speed) if speed < 100.0 => format!("{speed:.1}"),
        Some(speed) => format!("{speed:.0}"),
        None => "-".into(),
    };
    let power = power_percent.map_or("-".into(), |percent| format!("{percent}%"));
    Row {
        card: None,
        cells: [
            name,
            figure(0),
            figure(1),
            figure(2),
            figure(3),
            figure(4),
            power,
        ],
    }
}

fn of_card(card: &Device) -> Row<'_> {
    let measured = |column| Some(speed(card, column)?.measured);
    Row {
        card: Some(card),
        ..row(card.id.clone(), measured, card.heating_power_percent())
    }
}

/// With `most_unwell`, only that many cards get a row, and none that passed.
fn of_model<'a>(model: &str, cards: &[&'a Device], most_unwell: Option<usize>) -> Vec<Row<'a>> {
    let column = |column| cards.iter().filter_map(move |card| speed(card, column));
    let mut powers: Vec<_> = cards
        .iter()
        .filter_map(|card| card.heating_power_percent())
        .collect();
    powers.sort_unstable();

    let rated = |index| {
        column(index)
            .filter_map(|speed| speed.rated)
            .reduce(f32::max)
    };
    let mut rows = vec![row(format!("{}, rated", short_model(model)), rated, None)];
    if cards.len() > 1 {
        let median = |index| column(index).find_map(|speed| speed.peers);
        rows.push(row(
            format!("median of {}", cards.len()),
            median,
            powers.get(powers.len() / 2).copied(),
        ));
    }
    let Some(most_unwell) = most_unwell.filter(|_| cards.len() > 1) else {
        rows.extend(cards.iter().map(|card| of_card(card)));
        return rows;
    };
    let lowest = |index| column(index).map(|speed| speed.measured).reduce(f32::min);
    rows.push(row(
        "lowest of each".into(),
        lowest,
        powers.first().copied(),
    ));
    let unwell = cards.iter().filter(|card| card.verdict < Verdict::Untested);
    rows.extend(unwell.take(most_unwell).map(|card| of_card(card)));
    rows
}

/// A run of more than `most_cards` is summed up.
pub fn rows(report: &Report, most_cards: usize) -> Vec<Row<'_>> {
    let is_measured =
        |card: &&Device| card.speeds.is_some() || card.heating_power_percent().is_some();
    let cards: Vec<_> = report
        .devices
        .iter()
        .filter(is_measured)
        .filter(|_| report.kind == Verb::BurnIn)
        .collect();
    let mut by_model = BTreeMap::<_, Vec<_>>::new();
    for &card in &cards {
        by_model
            .entry(card.model.as_deref().unwrap_or(""))
            .or_default()
            .push(card);
    }
    let most_unwell = (cards.len() > most_cards).then(|| most_cards / 2 / by_model.len());
    by_model
        .into_iter()
        .flat_map(|(model, cards)| of_model(model, &cards, most_unwell))
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn lines(most_cards: usize) -> Vec<String> {
        let card = |(number, memory): (usize, u32)| {
            json!({"id": format!("n1/gpu{number}"), "node": "n1", "kind": "gpu", "model": "NVIDIA H200",
                   "verdict": if memory < 4000 { "suspect" } else { "pass" }, "tests": [], "errors": [],
                   "telemetry": {"heating_power_percent": 95 + number},
                   "speeds": {"memory_gb_per_s": {"measured": memory, "rated": 4800, "peers": 4300},
                              "fp32_gflop_per_s": {"measured": 48120, "peers": 48120}}})
        };
        let devices: Vec<_> = [4300, 2100, 4310]
            .into_iter()
            .enumerate()
            .map(card)
            .collect();
        let report = json!({"schema": 1, "kind": "burn-in", "simulated": false, "cause": "hardware", "devices": devices,
                            "nodes": [], "notes": [], "not_tested": [], "findings": []});
        let report = serde_json::from_value(report).unwrap();
        rows(&report, most_cards)
            .iter()
            .map(|row| row.cells.join("|"))
            .collect()
    }

    #[test]
    fn each_card_stands_under_its_rating_and_its_peers_and_a_large_run_keeps_the_unwell() {
        let top = [
            "H200, rated|4800|-|-|-|-|-",
            "median of 3|4300|48.1|-|-|-|96%",
        ];
        let slow = "n1/gpu1|2100|48.1|-|-|-|96%";
        assert_eq!(
            lines(3),
            [
                top[0],
                top[1],
                "n1/gpu0|4300|48.1|-|-|-|95%",
                slow,
                "n1/gpu2|4310|48.1|-|-|-|97%"
            ]
        );
        assert_eq!(
            lines(2),
            [top[0], top[1], "lowest of each|2100|48.1|-|-|-|95%", slow]
        );
    }
}
