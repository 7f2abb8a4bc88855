//! The table of speeds that the terminal and the page share.
//!
//! Each model has a row for its rating, one for its median, and then the rows of its cards.

use std::collections::BTreeMap;

use fleet_diagnosis::{Device, Report, Speed, Speeds, Verb, Verdict};

use crate::wording::short_model;

/// The titles of the columns: the row's name, those of [`COLUMNS`], and the power.
pub(crate) const HEADER: [&str; 7] = ["Card", "Memory", "FP32", "Tensor", "PCIe", "Peer", "Power"];

const GFLOPS_IN_A_TFLOP: f32 = 1000.0;
/// Figures below this get one decimal place.
const LEAST_WHOLE_FIGURE: f32 = 100.0;

/// A figure of a [`Speed`], which has one decimal place, without the error of its `f32`.
pub(crate) fn exactly(figure: f32) -> f64 {
    (10.0 * f64::from(figure)).round() / 10.0
}

/// One of the speeds that the table shows.
struct Column {
    select: fn(&Speeds) -> Option<Speed>,
    /// Turns the report's unit into the table's.
    divisor: f32,
}

const COLUMNS: [Column; 5] = [
    Column {
        select: |speeds| speeds.memory_gb_per_s,
        divisor: 1.0,
    },
    Column {
        select: |speeds| speeds.fp32_gflop_per_s,
        divisor: GFLOPS_IN_A_TFLOP,
    },
    Column {
        select: |speeds| speeds.tensor_gflop_per_s,
        divisor: GFLOPS_IN_A_TFLOP,
    },
    Column {
        select: |speeds| speeds.pcie_gb_per_s,
        divisor: 1.0,
    },
    Column {
        select: |speeds| speeds.peer_gb_per_s,
        divisor: 1.0,
    },
];

impl Column {
    fn of_card(&self, card: &Device) -> Option<Speed> {
        (self.select)(card.speeds.as_deref()?)
    }

    fn of_cards(&self, cards: &[&Device]) -> impl Iterator<Item = Speed> {
        cards.iter().filter_map(|card| self.of_card(card))
    }

    /// In the fleet's state the cards come from different runs, so their `peers` will not do.
    fn median(&self, cards: &[&Device]) -> Option<f32> {
        let mut speeds: Vec<_> = self.of_cards(cards).map(|speed| speed.measured).collect();
        speeds.sort_by(f32::total_cmp);
        let below = speeds.get(speeds.len().checked_sub(1)? / 2)?;
        let above = speeds.get(speeds.len() / 2)?;
        Some(f32::midpoint(*below, *above))
    }

    fn cell(&self, figure: Option<f32>) -> String {
        match figure.map(|figure| figure / self.divisor) {
            Some(figure) if figure < LEAST_WHOLE_FIGURE => format!("{figure:.1}"),
            Some(figure) => format!("{figure:.0}"),
            None => "-".into(),
        }
    }
}

/// A row of the table.
pub(crate) struct Row<'a> {
    /// The card that the row is about. A row that sums up a model has none.
    pub card: Option<&'a Device>,
    /// The cells under [`HEADER`].
    pub cells: [String; 7],
}

impl<'a> Row<'a> {
    fn new(
        name: String,
        figure_in: impl Fn(&Column) -> Option<f32>,
        power_percent: Option<u32>,
    ) -> Self {
        let [memory, fp32, tensor, pcie, peer] =
            COLUMNS.map(|column| column.cell(figure_in(&column)));
        let power = power_percent.map_or("-".into(), |percent| format!("{percent}%"));
        Self {
            card: None,
            cells: [name, memory, fp32, tensor, pcie, peer, power],
        }
    }

    fn of_card(card: &'a Device) -> Self {
        let measured = |column: &Column| Some(column.of_card(card)?.measured);
        Self {
            card: Some(card),
            ..Self::new(card.id.clone(), measured, card.heating_power_percent())
        }
    }

    fn of_rating(model: &str, cards: &[&Device]) -> Self {
        let rating = |column: &Column| {
            let ratings = column.of_cards(cards).filter_map(|speed| speed.rated);
            ratings.reduce(f32::max)
        };
        Self::new(format!("{}, rated", short_model(model)), rating, None)
    }

    fn of_median(cards: &[&Device]) -> Self {
        let median = |column: &Column| column.median(cards);
        let powers = sorted_powers(cards);
        let power = powers.get(powers.len() / 2).copied();
        Self::new(format!("median of {} cards", cards.len()), median, power)
    }

    fn of_lowest(cards: &[&Device]) -> Self {
        let lowest = |column: &Column| {
            let measured = column.of_cards(cards).map(|speed| speed.measured);
            measured.reduce(f32::min)
        };
        let power = sorted_powers(cards).first().copied();
        Self::new("lowest of any card".into(), lowest, power)
    }
}

fn sorted_powers(cards: &[&Device]) -> Vec<u32> {
    let mut powers: Vec<_> = cards
        .iter()
        .filter_map(|card| card.heating_power_percent())
        .collect();
    powers.sort_unstable();
    powers
}

/// Explains the table's columns and units.
pub(crate) fn caption(report: &Report) -> String {
    let title = match (report.kind, report.simulated) {
        (Verb::Fleet, true) => "Latest simulated speeds",
        (Verb::Fleet, false) => "Latest speeds",
        (_, true) => "Simulated speeds",
        (_, false) => "Speeds",
    };
    format!(
        "{title}: memory, PCIe and peer (card to card) are in GB/s, FP32 and tensor in TFLOP/s. \
         \"Rated\" is the theoretical peak, which real work does not reach. \
         Power is what the card drew while it was heated, as a share of its limit."
    )
}

/// The rows of one model. With `most_faulty`, only that many failed or suspect cards get a row.
fn model_rows<'a>(model: &str, cards: &[&'a Device], most_faulty: Option<usize>) -> Vec<Row<'a>> {
    let mut rows = vec![Row::of_rating(model, cards)];
    if let [only] = cards {
        rows.push(Row::of_card(only));
        return rows;
    }
    rows.push(Row::of_median(cards));
    let cards_in_order = cards.iter().copied();
    match most_faulty {
        None => rows.extend(cards_in_order.map(Row::of_card)),
        Some(most_faulty) => {
            rows.push(Row::of_lowest(cards));
            let is_faulty =
                |card: &&Device| matches!(card.verdict, Verdict::Fail | Verdict::Suspect);
            rows.extend(
                cards_in_order
                    .filter(is_faulty)
                    .take(most_faulty)
                    .map(Row::of_card),
            );
        }
    }
    rows
}

/// The table's rows, of which only a report with verdicts has any. With more than `most_cards`, the
/// cards that passed are left out, and each model gets a row with its lowest figures instead.
pub(crate) fn rows(report: &Report, most_cards: usize) -> Vec<Row<'_>> {
    if !report.has_verdicts() {
        return Vec::new();
    }
    let mut by_model = BTreeMap::<&str, Vec<&Device>>::new();
    for card in &report.devices {
        if card.speeds.is_some() || card.heating_power_percent().is_some() {
            let model = card.model.as_deref().unwrap_or_default();
            by_model.entry(model).or_default().push(card);
        }
    }
    let measured: usize = by_model.values().map(Vec::len).sum();
    // The models share half of the room, which leaves the rest for their summary rows.
    let most_faulty = (measured > most_cards).then(|| most_cards / 2 / by_model.len());
    by_model
        .into_iter()
        .flat_map(|(model, cards)| model_rows(model, &cards, most_faulty))
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::fixture;

    const RATED: &str = "H200, rated|4800|-|-|-|-|-";
    const MEDIAN: &str = "median of 3 cards|4300|48.1|-|-|-|96%";
    const SLOW_CARD: &str = "n1/gpu1|2100|48.1|-|-|-|96%";

    fn card(index: u32, memory_gb_per_s: u32, verdict: &str) -> Value {
        let mut card = fixture::card("n1", index);
        card["verdict"] = json!(verdict);
        card["telemetry"] = json!({"heating_power_percent": 95 + index});
        card["speeds"] = json!({
            "memory_gb_per_s": {"measured": memory_gb_per_s, "rated": 4800, "peers": 4300},
            "fp32_gflop_per_s": {"measured": 48120, "peers": 48120},
        });
        card
    }

    fn lines(most_cards: usize) -> Vec<String> {
        let cards = vec![
            card(0, 4300, "pass"),
            card(1, 2100, "suspect"),
            card(2, 4310, "pass"),
        ];
        let report = fixture::burn_in(cards, Vec::new());
        let rows = super::rows(&report, most_cards);
        rows.iter().map(|row| row.cells.join("|")).collect()
    }

    #[test]
    fn each_card_stands_under_its_rating_and_its_median() {
        let first = "n1/gpu0|4300|48.1|-|-|-|95%";
        let last = "n1/gpu2|4310|48.1|-|-|-|97%";
        assert_eq!(lines(3), [RATED, MEDIAN, first, SLOW_CARD, last]);
    }

    #[test]
    fn a_large_run_keeps_only_the_faulty_cards() {
        let lowest = "lowest of any card|2100|48.1|-|-|-|95%";
        assert_eq!(lines(2), [RATED, MEDIAN, lowest, SLOW_CARD]);
    }
}
