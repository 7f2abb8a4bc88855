//! Checks new nodes against what was ordered: the values that a suite states under `expect`, or
//! else those that most cards of the same model have.

use std::collections::BTreeMap;

use fleet_proto::{Expectations, Gpu, hostlist};

use super::case::{ids_of, nodes_of};
use super::stats::majority;
use super::{Case, Judgement, Outcome};
use crate::device::known;
use crate::speeds::Measure;
use crate::{Code, Confidence, Target, Verdict};

/// Suites may write a model with or without this.
const VENDOR_PREFIX: &str = "NVIDIA ";

/// A value that must equal the expected one.
struct Setting {
    name: &'static str,
    read: fn(&Target<'_>, &Gpu) -> Option<String>,
}

const SETTINGS: &[Setting] = &[
    Setting {
        name: "gpus",
        read: |card, _| Some(card.node.inventory.gpus.len().to_string()),
    },
    Setting {
        name: "model",
        read: |_, gpu| known(gpu.model.trim_start_matches(VENDOR_PREFIX)),
    },
    Setting {
        name: "vbios",
        read: |_, gpu| known(&gpu.vbios),
    },
    Setting {
        name: "driver",
        read: |card, _| known(card.software()),
    },
    Setting {
        name: "ecc",
        read: |_, gpu| Some(gpu.ecc?.to_string()),
    },
    Setting {
        name: "power_limit_w",
        read: |_, gpu| Some(gpu.power_limit_w?.to_string()),
    },
    Setting {
        name: "infiniband_ports",
        read: |card, _| {
            let ports = card.node.inventory.ports.iter();
            Some(ports.filter(|port| port.active).count().to_string())
        },
    },
];

/// A number that must reach the stated one. Where none is stated, the rules on peers judge it.
struct Floor {
    name: &'static str,
    read: fn(&Target<'_>) -> Option<f64>,
}

const FLOORS: &[Floor] = &[
    Floor {
        name: "pcie_width",
        read: |card| card.health().pcie_width.map(f64::from),
    },
    Floor {
        name: "nvlinks",
        read: |card| Some(card.health().nvlinks_active.unwrap_or(0).into()),
    },
    Floor {
        name: "memory_gb_per_s",
        read: |card| Measure::Memory.of(card).map(f64::round),
    },
    Floor {
        name: "fp32_gflop_per_s",
        read: |card| Measure::Fp32.of(card).map(f64::round),
    },
    Floor {
        name: "tensor_gflop_per_s",
        read: |card| Measure::Tensor.of(card).map(f64::round),
    },
];

/// The keys that a suite can state under `expect`, each with whether it is a number to reach.
pub fn expectation_names() -> impl Iterator<Item = (&'static str, bool)> + Clone {
    let settings = SETTINGS.iter().map(|setting| (setting.name, false));
    let floors = FLOORS.iter().map(|floor| (floor.name, true));
    settings.chain(floors)
}

pub(super) fn apply(case: &Case<'_>, outcome: &mut Outcome) {
    let Some(expect) = &case.spec.expect else {
        return;
    };
    let mut inspection = Inspection {
        expect,
        unchecked: Vec::new(),
    };
    // A card without a UUID is one that the driver could not read.
    let cards: Vec<_> = case
        .targets
        .iter()
        .filter_map(|card| Some((card, card.gpu.as_ref()?)))
        .filter(|(_, gpu)| !gpu.uuid.is_empty())
        .collect();
    for setting in SETTINGS {
        let judgements = inspection.check_setting(setting, &cards);
        outcome.judgements.extend(judgements);
    }
    for (card, _) in cards {
        if card.is_sound() {
            outcome.judgements.extend(inspection.check_floors(card));
        }
    }
    if !inspection.unchecked.is_empty() {
        outcome.notes.push(format!(
            "Not checked on every card, since there was no majority or no measurement: {}.",
            inspection.unchecked.join(", ")
        ));
    }
}

/// The checks of one run against its suite.
struct Inspection<'a> {
    expect: &'a Expectations,
    /// The keys that could not be checked on some card.
    unchecked: Vec<&'static str>,
}

impl Inspection<'_> {
    fn note_unchecked(&mut self, name: &'static str) {
        if !self.unchecked.contains(&name) {
            self.unchecked.push(name);
        }
    }

    /// Gives a judgement for each wrong value that the setting has on some cards.
    fn check_setting(
        &mut self,
        setting: &Setting,
        cards: &[(&Target<'_>, &Gpu)],
    ) -> Vec<Judgement> {
        let name = setting.name;
        let stated = self.expect.stated.get(name);
        if stated.is_none() && !self.expect.majority {
            return Vec::new();
        }
        let majorities = majority_by_model(setting, cards);
        let mut odd_cards = BTreeMap::<_, Vec<_>>::new();
        for &(card, gpu) in cards {
            let wanted = match (stated, majorities.get(&*gpu.model)) {
                (Some(wanted), _) | (None, Some(Some(wanted))) => wanted,
                (None, Some(None)) => {
                    self.note_unchecked(name);
                    continue;
                }
                // No card of its model reports the setting.
                (None, None) => continue,
            };
            let own = (setting.read)(card, gpu).unwrap_or("not reported".into());
            if !own.eq_ignore_ascii_case(wanted.trim_start_matches(VENDOR_PREFIX)) {
                odd_cards.entry((own, wanted)).or_default().push(card);
            }
        }

        let source = match stated {
            Some(_) => "the suite asks for",
            None => "most have",
        };
        let mut judgements = Vec::new();
        for ((own, wanted), cards) in odd_cards {
            let summary = format!("{name} is {own}, where {source} {wanted}.");
            judgements.push(differs_from_spec(name, summary, &cards));
        }
        judgements
    }

    fn check_floors(&mut self, card: &Target<'_>) -> Option<Judgement> {
        let mut lines = Vec::new();
        for &Floor { name, read } in FLOORS {
            let stated = self.expect.stated.get(name);
            let Some(wanted) = stated.and_then(|stated| stated.parse::<f64>().ok()) else {
                continue;
            };
            match read(card) {
                Some(own) if own < wanted => {
                    lines.push(format!("{name} is {own}, and the suite asks for {wanted}"));
                }
                Some(_) => {}
                None => self.note_unchecked(name),
            }
        }
        if lines.is_empty() {
            return None;
        }
        let summary = "It falls short of what the suite asks for.";
        let next_step = "Check its seating, power and cooling, and the suite's figure.";
        let finding = Code::BelowSpec
            .finding(Confidence::Likely, summary, next_step)
            .citing(lines);
        Some(Judgement::of_device(card, finding, Verdict::Suspect))
    }
}

/// For each model that reports the setting, the value that most of its cards have, if any.
fn majority_by_model<'g>(
    setting: &Setting,
    cards: &[(&Target<'_>, &'g Gpu)],
) -> BTreeMap<&'g str, Option<String>> {
    let mut values = BTreeMap::<&str, Vec<_>>::new();
    for &(card, gpu) in cards {
        if let Some(value) = (setting.read)(card, gpu) {
            values.entry(&gpu.model).or_default().push(value);
        }
    }
    values
        .into_iter()
        .map(|(model, values)| (model, majority(values)))
        .collect()
}

/// Names the nodes of cards with a wrong setting. The cards themselves keep their verdicts.
fn differs_from_spec(setting: &str, summary: String, cards: &[&Target<'_>]) -> Judgement {
    let nodes = nodes_of(cards);
    let next_step = format!(
        "Correct that on {}, and test again.",
        hostlist::fold(&nodes)
    );
    let mut finding = Code::DiffersFromSpec
        .finding(Confidence::Confirmed, summary, next_step)
        .citing(ids_of(cards).into_iter().map(String::from));
    finding.nodes = nodes;
    finding.follows = vec![setting.into()];
    Judgement {
        finding,
        verdict: Verdict::Untested,
        devices: Vec::new(),
    }
}
