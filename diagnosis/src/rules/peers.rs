//! Compares the cards that passed with others of their model: their links, speed and temperature.

use std::collections::{BTreeMap, HashSet};

use fleet_proto::ids::DeviceId;
use fleet_proto::stress::Purpose;
use fleet_proto::text;

use super::stats::{median, outlying_distance};
use super::wording::whereabouts;
use super::{Case, Judgement, Outcome, speed, throttling, wiring};
use crate::{Attempt, Cause, Code, Component, Confidence, Target, Verdict};

/// Comparing temperatures takes the card itself and three others.
const FEWEST_CARDS: usize = 4;
/// A smaller gap gets no note, since a card's place in its chassis can cause it.
const NOTABLY_HOTTER_C: f64 = 15.0;
/// Hot cards get no more notes once the report has this many.
const MOST_NOTES: usize = 20;

pub(super) fn apply(case: &Case<'_>, outcome: &mut Outcome) {
    let faulty = faulty_or_hot(outcome);
    let mut uncompared = 0;
    for mut cards in passed_by_model(case) {
        let mut of_links = wiring::judge_lanes(case, &cards, &mut outcome.notes);
        of_links.extend(wiring::judge_nvlinks(case, &cards, &mut outcome.notes));

        // The speed of a card with a known fault says nothing more.
        let with_bad_links: HashSet<_> = of_links
            .iter()
            .filter(|judgement| judgement.verdict == Verdict::Suspect)
            .flat_map(|judgement| &judgement.devices)
            .collect();
        cards.retain(|card| !faulty.contains(&card.id) && !with_bad_links.contains(&card.id));
        outcome.judgements.extend(of_links);

        let groups = by_limits(&cards);
        let speeds = speed::judge(case, &cards, &groups);
        uncompared += speeds.uncompared;
        outcome.judgements.extend(speeds.judgements);
        for group in &groups {
            compare_temperatures(case, group, outcome);
        }
    }
    if uncompared > 0 {
        outcome.notes.push(format!(
            "The speed of {} was not compared: there are too few peers with the same model and \
             limits.",
            text::count(uncompared, "card")
        ));
    }
}

/// The devices in which earlier rules found a hardware fault, or that ran too hot.
fn faulty_or_hot(outcome: &Outcome) -> HashSet<DeviceId> {
    let mut ids = HashSet::new();
    for judgement in &outcome.judgements {
        let finding = &judgement.finding;
        if finding.cause == Cause::Hardware || finding.component == Some(Component::Cooling) {
            ids.extend(judgement.devices.iter().cloned());
        }
    }
    ids
}

/// The cards that passed their first test, grouped by model.
fn passed_by_model<'a>(case: &Case<'a>) -> Vec<Vec<&'a Target<'a>>> {
    let mut models = BTreeMap::<_, Vec<_>>::new();
    for card in case.targets {
        if card.gpu.is_some() && card.attempt(Purpose::First).is_some_and(Attempt::is_clean) {
            models.entry(card.model()).or_default().push(card);
        }
    }
    models.into_values().collect()
}

/// Groups cards by what slows a sound one: its power limit, ECC, its memory size and a desktop.
fn by_limits<'t, 'a>(cards: &[&'t Target<'a>]) -> Vec<Vec<&'t Target<'a>>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for &card in cards {
        let gpu = card.gpu.as_ref();
        let limits = gpu.map(|gpu| (gpu.power_limit_w, gpu.ecc, gpu.memory_mib, gpu.desktop));
        groups.entry(limits).or_default().push(card);
    }
    groups.into_values().collect()
}

/// The highest temperature of a card's first test, unless the card held itself at its target.
fn free_peak_c(card: &Target<'_>) -> Option<f64> {
    let telemetry = &card.attempt(Purpose::First)?.telemetry;
    if throttling::holds_its_target(telemetry) {
        return None;
    }
    Some(telemetry.temperature_c?.max.into())
}

fn compare_temperatures(case: &Case<'_>, cards: &[&Target<'_>], outcome: &mut Outcome) {
    let peaks: Vec<f64> = cards.iter().filter_map(|card| free_peak_c(card)).collect();
    let usual_c = match median(peaks.clone()) {
        Some(usual_c) if peaks.len() >= FEWEST_CARDS => usual_c,
        _ => return,
    };
    let outlying_c = outlying_distance(&peaks, usual_c);
    // A threshold of 0 turns the finding off.
    let threshold_c = case.thresholds().hotter_c;

    let gaps = cards
        .iter()
        .filter_map(|card| Some((card, free_peak_c(card)? - usual_c)));
    for (card, gap_c) in gaps.filter(|&(_, gap_c)| gap_c > outlying_c) {
        let summary = format!(
            "{} ran {gap_c:.0} C hotter than the {usual_c:.0} C of its peers, within its limits.",
            card.id
        );
        if threshold_c > 0 && gap_c >= threshold_c.into() {
            let next_step = format!("Check the airflow and heat sink of {}.", whereabouts(card));
            let finding = Code::HotterThanPeers.finding(Confidence::Likely, summary, next_step);
            let judgement = Judgement::of_device(card, finding, Verdict::Suspect);
            outcome.judgements.push(judgement);
        } else if gap_c >= NOTABLY_HOTTER_C && outcome.notes.len() < MOST_NOTES {
            outcome.notes.push(summary);
        }
    }
}
