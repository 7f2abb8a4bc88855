//! A card beside the others of its model: its speed, its temperature and its links.

use std::collections::{BTreeMap, HashSet};

use fleet_proto::stress::Purpose;
use fleet_proto::{Test, text};

use super::{Case, Judgement, majority, median, whereabouts};
use crate::{Attempt, Confidence, Target, Verdict, codes};

/// The card itself and three others.
const FEWEST_CARDS: usize = 4;
/// An outlier lies this many robust standard deviations from the median, and past the suite's threshold too.
const DEVIATIONS: f64 = 4.0;
const MAD_TO_DEVIATION: f64 = 1.4826;
/// A shorter round of computing is mostly its launch.
const SHORTEST_ROUND_NS: u64 = 10_000_000;
/// The place in a chassis alone can make this much difference.
const NOTABLY_HOTTER_C: u32 = 15;

/// In GB/s or GFLOP/s.
pub fn speed(attempt: &Attempt, test: Test) -> Option<f64> {
    let tally = attempt.tally(test).filter(|tally| tally.busy_ns > 0)?;
    let of_compute = Some(tally.flops).filter(|_| tally.busy_ns / tally.rounds.max(1) >= SHORTEST_ROUND_NS);
    Some(
        if test == Test::March { Some(tally.bytes_moved) } else { of_compute }.filter(|&work| work > 0)?
            as f64
            / tally.busy_ns as f64,
    )
}

/// Each card with how far it lies above the median, if that is far, and the median.
fn outliers<'t, 'a>(
    cards: &[&'t Target<'a>],
    measure: impl Fn(&Attempt) -> Option<f64>,
) -> Vec<(&'t Target<'a>, f64, f64)> {
    let measured: Vec<_> =
        cards.iter().filter_map(|&card| Some((card, measure(card.attempt(Purpose::First)?)?))).collect();
    let Some(middle) =
        median(measured.iter().map(|it| it.1).collect()).filter(|_| measured.len() >= FEWEST_CARDS)
    else {
        return Vec::new();
    };
    let spread =
        MAD_TO_DEVIATION * median(measured.iter().map(|it| (it.1 - middle).abs()).collect()).unwrap_or(0.0);
    measured
        .into_iter()
        .filter(|it| (it.1 - middle).abs() > DEVIATIONS * spread)
        .map(|(card, own)| (card, own - middle, middle))
        .collect()
}

pub fn apply(case: &Case<'_>, judged: &HashSet<String>, notes: &mut Vec<String>) -> Vec<Judgement> {
    let (mut models, mut judgements) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for card in case
        .targets
        .iter()
        .filter(|it| it.gpu.is_some() && it.attempt(Purpose::First).is_some_and(Attempt::is_clean))
    {
        models.entry(card.model()).or_default().push(card);
    }
    let mut lonely = 0;
    for cards in models.values() {
        judgements.extend(links(cards, notes));
        // A power cap, ECC or a temperature target slows a sound card.
        let mut alike = BTreeMap::<_, Vec<_>>::new();
        for &card in cards.iter().filter(|card| !judged.contains(&card.id)) {
            let held_back = card
                .attempt(Purpose::First)
                .is_some_and(|it| 10 * it.telemetry.thermal_cap_readings > it.telemetry.readings);
            alike
                .entry((
                    card.gpu.as_ref().map(|gpu| (gpu.power_limit_w, gpu.ecc, gpu.memory_mib, gpu.desktop)),
                    held_back,
                ))
                .or_default()
                .push(card);
        }
        for ((_, held_back), cards) in alike {
            lonely += if cards.len() < FEWEST_CARDS || held_back { cards.len() } else { 0 };
            let narrow =
                |card: &Target<'_>| judgements.iter().any(|it: &Judgement| it.devices.contains(&card.id));
            let slow: Vec<_> = stragglers(case, &cards)
                .into_iter()
                .filter(|(card, _)| !held_back && !narrow(card))
                .map(|it| it.1)
                .collect();
            judgements.extend(slow.into_iter().chain(hot(case, &cards, notes)));
        }
    }
    notes.extend((lonely > 0).then(|| {
        format!(
            "The speed of {} was not judged, for too few peers with the same model and limits.",
            text::count(lonely, "card")
        )
    }));
    judgements
}

fn stragglers<'t, 'a>(case: &Case<'_>, cards: &[&'t Target<'a>]) -> Vec<(&'t Target<'a>, Judgement)> {
    let mut slow = BTreeMap::<_, (&Target<'_>, Vec<_>)>::new();
    for test in [Test::March, Test::Matmul, Test::TensorFp16] {
        for (card, gap, middle) in outliers(cards, |attempt| speed(attempt, test)) {
            let (percent, unit) =
                (-100.0 * gap / middle, if test == Test::March { "GB/s" } else { "GFLOP/s" });
            if percent > case.thresholds().slower_percent.into() {
                let line = format!(
                    "{test}: {:.0} {unit}, {percent:.0}% below the median of {middle:.0}",
                    middle + gap
                );
                slow.entry(&card.id).or_insert((card, Vec::new())).1.push(line);
            }
        }
    }
    let judge = |(card, lines): (&'t Target<'a>, Vec<String>)| {
        let summary = format!(
            "Its results are right, and it is slower than the {} of its model.",
            text::count(cards.len() - 1, "other card")
        );
        let next_step = format!(
            "Check the clock settings of {} with `nvidia-smi -q -d CLOCK`, then its power and cooling.",
            whereabouts(card)
        );
        (
            card,
            Judgement::of_device(
                card,
                codes::STRAGGLER.finding(Confidence::Likely, summary, next_step).citing(lines),
                Verdict::Suspect,
            ),
        )
    };
    slow.into_values().map(judge).collect()
}

fn hot(case: &Case<'_>, cards: &[&Target<'_>], notes: &mut Vec<String>) -> Vec<Judgement> {
    let (limit, mut judgements) = (case.thresholds().hotter_c, Vec::new());
    for (card, gap, middle) in outliers(cards, |attempt| Some(attempt.telemetry.temperature_c?.max.into())) {
        let summary = format!(
            "{} ran {gap:.0} C hotter than the {middle:.0} C of its peers, within its limits.",
            card.id
        );
        if limit > 0 && gap >= limit.into() {
            let finding = codes::HOTTER_THAN_PEERS.finding(
                Confidence::Likely,
                summary,
                format!("Check the airflow and heat sink of {}.", whereabouts(card)),
            );
            judgements.push(Judgement::of_device(card, finding, Verdict::Suspect));
        } else if gap >= NOTABLY_HOTTER_C.into() && notes.len() < 20 {
            notes.push(summary);
        }
    }
    judgements
}

fn links(cards: &[&Target<'_>], notes: &mut Vec<String>) -> Vec<Judgement> {
    let usual_width = majority(cards.iter().filter_map(|card| card.health().pcie_width));
    let (usual_nvlinks, mut judgements, mut wired) =
        (majority(cards.iter().filter_map(|card| card.health().nvlinks_active)), Vec::new(), 0);
    for &card in cards {
        let (health, port_width) = (card.health(), card.pci_card().and_then(|it| it.port_width));
        match health.pcie_width.zip(usual_width) {
            Some((own, usual)) if own < usual && port_width.is_none_or(|port| own < port) => {
                let summary = format!(
                    "Under load its PCIe link has {own} lanes, where most cards of its model have {usual}."
                );
                let next_step =
                    format!("Reseat {} and its riser, unless that slot is wired so.", whereabouts(card));
                judgements.push(Judgement::of_device(
                    card,
                    codes::PCIE_NARROW.finding(Confidence::Likely, summary, next_step),
                    Verdict::Suspect,
                ));
            }
            _ => {
                wired += usize::from(health.pcie_width.is_some() && health.pcie_width < health.pcie_max_width)
            }
        }
        // With none at all, it is a card with no bridge.
        if let Some((own @ 1.., usual)) =
            health.nvlinks_active.zip(usual_nvlinks).filter(|(own, usual)| own < usual)
        {
            let summary = format!("It has {own} NVLinks up, where most cards of its model have {usual}.");
            let next_step =
                format!("Reset the cards of {}. If the link stays down, have it serviced.", card.node.name());
            judgements.push(Judgement::of_device(
                card,
                codes::NVLINK_DOWN.finding(Confidence::Likely, summary, next_step),
                Verdict::Suspect,
            ));
        }
    }
    notes.extend((wired > 0).then(|| {
        format!(
            "{} ran on fewer PCIe lanes than they can use, which may be how their slots are wired.",
            text::count(wired, "card")
        )
    }));
    judgements
}

#[cfg(test)]
mod tests {
    use crate::fixture::check;

    #[test]
    fn a_straggler_needs_peers_that_agree_among_themselves() {
        let speeds = |all: &[u32]| {
            (0..)
                .zip(all)
                .map(|(card, speed)| format!("a/gpu{card} speed:{speed}"))
                .collect::<Vec<_>>()
                .join("; ")
        };
        check(&speeds(&[100, 101, 99, 75]), "straggler a/gpu3", "pass pass pass suspect");
        check(&speeds(&[100, 100, 100, 93]), "", "pass pass pass pass");
        check(&speeds(&[100, 70, 115, 85, 130]), "", "pass pass pass pass pass");
        assert!(
            check(&speeds(&[100, 100, 50]), "", "pass pass pass").notes.concat().contains("too few peers")
        );
    }
}
