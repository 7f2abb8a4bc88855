//! New nodes against what was ordered: a suite's stated values, or else those of most nodes with the same cards.

use std::collections::BTreeMap;

use fleet_proto::{Gpu, hostlist};

use super::{Case, Judgement, majority};
use crate::speeds::Measure;
use crate::{Confidence, Finding, Target, Verdict, codes};

type Read = fn(&Target<'_>, &Gpu) -> Option<String>;

fn text(value: impl ToString) -> Option<String> {
    Some(value.to_string()).filter(|text| !text.is_empty())
}

fn speed(card: &Target<'_>, measure: Measure) -> Option<String> {
    text(measure.of(card)?.round())
}

/// These must be equal.
const SETTINGS: [(&str, Read); 7] = [
    ("gpus", |card, _| text(card.node.inventory.gpus.len())),
    ("model", |_, gpu| {
        text(gpu.model.trim_start_matches("NVIDIA "))
    }),
    ("vbios", |_, gpu| text(&gpu.vbios)),
    ("driver", |card, _| text(card.software())),
    ("ecc", |_, gpu| text(gpu.ecc?)),
    ("power_limit_w", |_, gpu| text(gpu.power_limit_w?)),
    ("infiniband_ports", |card, _| {
        text(
            card.node
                .inventory
                .ports
                .iter()
                .filter(|port| port.active)
                .count(),
        )
    }),
];
/// These must be reached. Where they are not stated, the rules on peers judge them.
const FLOORS: [(&str, Read); 5] = [
    ("pcie_width", |card, _| text(card.health().pcie_width?)),
    ("nvlinks", |card, _| {
        text(card.health().nvlinks_active.unwrap_or(0))
    }),
    ("memory_gb_per_s", |card, _| speed(card, Measure::Memory)),
    ("fp32_gflop_per_s", |card, _| speed(card, Measure::Fp32)),
    ("tensor_gflop_per_s", |card, _| speed(card, Measure::Tensor)),
];

/// Each with whether it is a number to reach.
pub fn expectation_names() -> impl Iterator<Item = (&'static str, bool)> + Clone {
    SETTINGS
        .iter()
        .map(|it| (it.0, false))
        .chain(FLOORS.iter().map(|it| (it.0, true)))
}

pub fn apply(case: &Case<'_>, notes: &mut Vec<String>) -> Vec<Judgement> {
    let Some(expect) = &case.spec.expect else {
        return Vec::new();
    };
    let cards: Vec<_> = case
        .targets
        .iter()
        .filter_map(|card| Some((card, card.gpu.as_ref().filter(|gpu| !gpu.uuid.is_empty())?)))
        .collect();
    let mut judgements = Vec::new();
    let mut unjudged = Vec::new();
    for (name, read) in SETTINGS {
        let mut values = BTreeMap::<_, Vec<_>>::new();
        cards.iter().for_each(|(card, gpu)| {
            values
                .entry(&gpu.model)
                .or_default()
                .extend(read(card, gpu))
        });
        let usual: BTreeMap<_, _> = values
            .into_iter()
            .filter(|it| !it.1.is_empty())
            .map(|(model, all)| (model, majority(all)))
            .collect();
        let stated = expect.stated.get(name);
        let mut odd = BTreeMap::<_, Vec<_>>::new();
        for (card, gpu) in &cards {
            let own = read(card, gpu).unwrap_or("not reported".into());
            match stated.or(usual
                .get(&gpu.model)
                .and_then(Option::as_ref)
                .filter(|_| expect.majority))
            {
                Some(wanted) if !own.eq_ignore_ascii_case(wanted.trim_start_matches("NVIDIA ")) => {
                    odd.entry((own, wanted)).or_default().push(*card)
                }
                None if expect.majority
                    && usual.contains_key(&gpu.model)
                    && !unjudged.contains(&name) =>
                {
                    unjudged.push(name)
                }
                _ => {}
            }
        }
        for ((own, wanted), cards) in odd {
            let mut nodes = cards
                .iter()
                .map(|card| card.node.name().to_owned())
                .collect::<Vec<_>>();
            let source = if stated.is_some() {
                "the suite asks for"
            } else {
                "most have"
            };
            nodes.dedup();
            let summary = format!("{name} is {own}, where {source} {wanted}.");
            let next_step = format!(
                "Bring {} into line, and test again.",
                hostlist::fold(&nodes)
            );
            let finding = codes::DIFFERS_FROM_SPEC
                .finding(Confidence::Confirmed, summary, next_step)
                .citing(cards.iter().map(|card| card.id.clone()));
            judgements.push(Judgement {
                finding: Finding {
                    nodes,
                    follows: vec![name.into()],
                    ..finding
                },
                verdict: Verdict::Untested,
                devices: Vec::new(),
            });
        }
    }
    for (card, gpu) in cards.iter().filter(|(card, _)| card.is_sound()) {
        let mut short = Vec::new();
        for (name, read, wanted) in FLOORS.iter().filter_map(|(name, read)| {
            Some((*name, read, expect.stated.get(*name)?.parse::<f64>().ok()?))
        }) {
            match read(card, gpu).and_then(|own| own.parse::<f64>().ok()) {
                Some(own) => short.extend(
                    (own < wanted)
                        .then(|| format!("{name} is {own}, and the suite asks for {wanted}")),
                ),
                None => unjudged.extend(Some(name).filter(|name| !unjudged.contains(name))),
            }
        }
        let finding = codes::BELOW_SPEC.finding(
            Confidence::Likely,
            "It falls short of what the suite asks for.",
            "Check its seating, power and cooling, and the suite's figure.",
        );
        judgements.extend(
            (!short.is_empty())
                .then(|| Judgement::of_device(card, finding.citing(short), Verdict::Suspect)),
        );
    }
    notes.extend((!unjudged.is_empty()).then(|| {
        format!(
            "Not checked on every card, for want of a majority or a measurement: {}.",
            unjudged.join(", ")
        )
    }));
    judgements
}
