//! Sorts the cards that passed by model and limits, for the rules that compare them, and compares their temperatures.

use std::collections::{BTreeMap, HashSet};

use fleet_proto::stress::Purpose;
use fleet_proto::text;

use super::{Case, Judgement, median, speed, whereabouts, wiring};
use crate::{Attempt, Confidence, Target, Verdict, codes};

/// The card itself and three others.
const FEWEST_CARDS: usize = 4;
/// An outlier lies this many robust standard deviations from the median, and past the suite's threshold too.
const DEVIATIONS: f64 = 4.0;
const MAD_TO_DEVIATION: f64 = 1.4826;
/// The place in a chassis alone can make this much difference.
const NOTABLY_HOTTER_C: u32 = 15;
const MOST_NOTES: usize = 20;

/// How far from `middle` a value has to lie, not to be one of these.
pub fn outlying_distance(values: &[f64], middle: f64) -> f64 {
    let distances = values.iter().map(|value| (value - middle).abs());
    DEVIATIONS * MAD_TO_DEVIATION * median(distances.collect()).unwrap_or(0.0)
}

/// `judged` are the cards that another rule has found unwell, whose speed says nothing more.
pub fn apply(case: &Case<'_>, judged: &HashSet<String>, notes: &mut Vec<String>) -> Vec<Judgement> {
    let mut models = BTreeMap::<_, Vec<_>>::new();
    let has_passed = |card: &&Target<'_>| {
        card.gpu.is_some() && card.attempt(Purpose::First).is_some_and(Attempt::is_clean)
    };
    for card in case.targets.iter().filter(has_passed) {
        models.entry(card.model()).or_default().push(card);
    }
    let mut judgements = Vec::new();
    let mut uncompared = 0;
    for mut cards in models.into_values() {
        let mut of_links = wiring::lanes(case, &cards, notes);
        of_links.extend(wiring::nvlinks(case, &cards, notes));
        let blamed_for_links = of_links.iter().filter(|it| it.verdict == Verdict::Suspect);
        let blamed_for_links: HashSet<_> = blamed_for_links.flat_map(|it| &it.devices).collect();
        cards.retain(|card| !judged.contains(&card.id) && !blamed_for_links.contains(&card.id));

        let groups = with_the_same_limits(&cards);
        let (slow, lonely) = speed::apply(case, &cards, &groups);
        uncompared += lonely;
        judgements.extend(of_links.into_iter().chain(slow));
        judgements.extend(groups.iter().flat_map(|group| hot(case, group, notes)));
    }
    notes.extend((uncompared > 0).then(|| {
        format!(
            "The speed of {} was not compared, for too few peers with the same model and limits.",
            text::count(uncompared, "card")
        )
    }));
    judgements
}

/// A power cap, ECC or a desktop slows a sound card.
fn with_the_same_limits<'t, 'a>(cards: &[&'t Target<'a>]) -> Vec<Vec<&'t Target<'a>>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for &card in cards {
        let limits = card
            .gpu
            .as_ref()
            .map(|gpu| (gpu.power_limit_w, gpu.ecc, gpu.memory_mib, gpu.desktop));
        groups.entry(limits).or_default().push(card);
    }
    groups.into_values().collect()
}

fn hot(case: &Case<'_>, cards: &[&Target<'_>], notes: &mut Vec<String>) -> Vec<Judgement> {
    let peak_c = |card: &Target<'_>| {
        let all = card.attempt(Purpose::First)?.telemetry;
        // A card that holds its temperature target is as hot as it was set to be.
        let is_at_target = all.thermal_cap_readings > all.readings / 10;
        all.temperature_c
            .filter(|_| !is_at_target)
            .map(|heat| f64::from(heat.max))
    };
    let peaks: Vec<f64> = cards.iter().filter_map(|card| peak_c(card)).collect();
    let Some(middle) = median(peaks.clone()).filter(|_| peaks.len() >= FEWEST_CARDS) else {
        return Vec::new();
    };
    let outlying = outlying_distance(&peaks, middle);
    let limit = case.thresholds().hotter_c;

    let mut judgements = Vec::new();
    let gaps = cards
        .iter()
        .filter_map(|card| Some((card, peak_c(card)? - middle)));
    for (card, gap) in gaps.filter(|(_, gap)| *gap > outlying) {
        let summary = format!(
            "{} ran {gap:.0} C hotter than the {middle:.0} C of its peers, within its limits.",
            card.id
        );
        if limit > 0 && gap >= limit.into() {
            let next_step = format!("Check the airflow and heat sink of {}.", whereabouts(card));
            let finding = codes::HOTTER_THAN_PEERS.finding(Confidence::Likely, summary, next_step);
            judgements.push(Judgement::of_device(card, finding, Verdict::Suspect));
        } else if gap >= NOTABLY_HOTTER_C.into() && notes.len() < MOST_NOTES {
            notes.push(summary);
        }
    }
    judgements
}
