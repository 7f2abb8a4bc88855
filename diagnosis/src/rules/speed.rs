//! A card's speed, beside the fastest group of its like and beside its rating. The median is not enough: half of the
//! cards can be slow, or all of them.

use std::collections::BTreeMap;

use fleet_proto::stress::Purpose;

use super::shortfall::Shortfall;
use super::{Case, Judgement, median, peers, whereabouts};
use crate::speeds::Measure;
use crate::{Confidence, Target, codes};

/// Of the memory's peak. DCGM's floors for an H100 and a B200 come to 57% and 53%.
const LEAST_SHARE_OF_RATING: f64 = 0.55;
/// Links share switches and are timed briefly, so their speed has to be this far below.
const LEAST_GAP_OF_LINKS: f64 = 0.4;
/// Sound cards differ by this much, however tight a suite's threshold is.
const NARROWEST_GROUP: f64 = 0.1;

/// What makes one card slow.
struct Slowness {
    /// Of the speed that it should have, by its worst measure.
    share: f64,
    lines: Vec<String>,
}

#[derive(Default)]
struct SlowCards<'t>(BTreeMap<&'t str, Slowness>);

impl<'t> SlowCards<'t> {
    fn add(&mut self, card: &'t Target<'_>, share: f64, line: String) {
        let slowness = self.0.entry(&card.id).or_insert(Slowness {
            share,
            lines: Vec::new(),
        });
        slowness.share = slowness.share.min(share);
        slowness.lines.push(line);
    }

    fn lines(&self, card: &Target<'_>) -> Vec<String> {
        self.0
            .get(&*card.id)
            .map(|slowness| slowness.lines.clone())
            .unwrap_or_default()
    }
}

/// The speed that sound cards have, and the least that counts as that. `gap` is the suite's threshold.
fn reference(mut speeds: Vec<f64>, gap: f64) -> Option<(f64, f64)> {
    speeds.sort_by(|left, right| right.total_cmp(left));
    // The very fastest may be overclocked or mistimed, so a group starts a tenth of the way down.
    let group_at = |anchor: usize| {
        let near = |speed: &f64| {
            (speed - speeds[anchor]).abs() <= gap.max(NARROWEST_GROUP) * speeds[anchor]
        };
        let group: Vec<f64> = speeds.iter().copied().filter(near).collect();
        // The fewer they are, the more it takes to be slower than they.
        let gap = gap * [2.0, 1.5].get(group.len().checked_sub(1)?).unwrap_or(&1.0);
        let stands_alone = speeds
            .get(anchor + 1)
            .is_some_and(|next| *next < (1.0 - gap) * speeds[anchor]);
        let usual = median(group.clone()).filter(|_| group.len() > 1 || stands_alone)?;
        Some((
            usual,
            usual - (gap * usual).max(peers::outlying_distance(&group, usual)),
        ))
    };
    (speeds.len() / 10..speeds.len()).take(3).find_map(group_at)
}

/// Whether there were enough cards with this measure to compare.
fn compare<'t>(
    cards: &[&'t Target<'_>],
    measure: Measure,
    gap: f64,
    slow: &mut SlowCards<'t>,
) -> bool {
    let measured: Vec<_> = cards
        .iter()
        .filter_map(|&card| Some((card, measure.of(card)?)))
        .collect();
    let Some((usual, least)) = reference(measured.iter().map(|it| it.1).collect(), gap) else {
        return false;
    };
    for (card, own) in measured.into_iter().filter(|(_, own)| *own < least) {
        let percent = 100.0 * (1.0 - own / usual);
        let line = format!(
            "{}: {own:.0} {}, {percent:.0}% below the {usual:.0} of its peers",
            measure.test(),
            measure.unit()
        );
        slow.add(card, own / usual, line);
    }
    true
}

/// Modules from Ampere on reach every other card of their box over NVLink. On other cards, a link's speed depends on
/// which pairs were tested.
fn compare_links<'t>(cards: &[&'t Target<'_>], gap: f64, slow: &mut SlowCards<'t>) {
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for &card in cards.iter().filter(|card| {
        card.gpu
            .as_ref()
            .is_some_and(|gpu| gpu.is_module() && gpu.target() >= 80)
    }) {
        if let Some(links @ 1..) = card.health().nvlinks_active {
            // Two cards have one link, and nothing says which of them slows it.
            let has_choice = card.node.inventory.gpus.len() > 2;
            alike
                .entry((links, card.node.inventory.gpus.len()))
                .or_default()
                .extend(has_choice.then_some(card));
        }
    }
    for cards in alike.values() {
        compare(cards, Measure::Peer, gap.max(LEAST_GAP_OF_LINKS), slow);
    }
}

/// The share of its rating that its memory reached. A power cap lowers what can be asked of it.
fn share_of_rating(card: &Target<'_>) -> Option<f64> {
    let gpu = card.gpu.as_ref()?;
    let limits = gpu.power_limit_w.zip(gpu.default_power_limit_w);
    let power_share = limits.map_or(1.0, |(limit, default)| {
        (f64::from(limit) / f64::from(default)).min(1.0)
    });
    Some(Measure::Memory.of(card)? / (Measure::Memory.rating(card)? * power_share))
}

fn is_faster(other: &Target<'_>, card: &Target<'_>, gap: f64) -> bool {
    let measures = [
        Measure::Memory,
        Measure::Fp32,
        Measure::Tensor,
        Measure::Peer,
    ];
    let mut speeds = measures
        .into_iter()
        .filter_map(|measure| measure.of(other).zip(measure.of(card)));
    speeds.any(|(others, own)| own < (1.0 - gap / 2.0) * others)
}

fn rating_line(card: &Target<'_>) -> String {
    let own = Measure::Memory.of(card).unwrap_or(0.0);
    let rated = Measure::Memory.rating(card).unwrap_or(0.0);
    format!(
        "march: {own:.0} GB/s, {:.0}% of the {rated:.0} that its memory is rated for",
        100.0 * own / rated
    )
}

/// `cards` are of one model, and `groups` those of them that have the same limits.
/// Returns also how many of them had no peers to be compared with.
pub fn apply(
    case: &Case<'_>,
    cards: &[&Target<'_>],
    groups: &[Vec<&Target<'_>>],
) -> (Vec<Judgement>, usize) {
    let gap = f64::from(case.thresholds().slower_percent) / 100.0;
    let mut slow = SlowCards::default();
    let mut uncompared = cards.len();
    for group in groups {
        // A card that holds its temperature target is slower by design.
        let is_free = |card: &&Target<'_>| {
            card.attempt(Purpose::First).is_some_and(|it| {
                10 * u64::from(it.telemetry.thermal_cap_readings) <= it.telemetry.readings.into()
            })
        };
        let free: Vec<_> = group.iter().copied().filter(is_free).collect();
        let compared = [Measure::Memory, Measure::Fp32, Measure::Tensor]
            .map(|it| compare(&free, it, gap, &mut slow));
        uncompared -= if compared.contains(&true) {
            free.len()
        } else {
            0
        };
        compare_links(&free, gap, &mut slow);
    }

    let rated: Vec<_> = cards
        .iter()
        .filter_map(|&card| Some((card, share_of_rating(card)?)))
        .collect();
    let far_below: Vec<_> = rated
        .iter()
        .copied()
        .filter(|(_, share)| *share < LEAST_SHARE_OF_RATING)
        .collect();
    // Cards a little on either side of the line are all alike, and it is no fault to be the one below it.
    let has_better = rated
        .iter()
        .any(|(_, share)| *share >= LEAST_SHARE_OF_RATING / (1.0 - gap).max(0.5));
    let mut with_their_like = Vec::new();
    for (card, share) in far_below {
        if has_better || slow.0.contains_key(&*card.id) {
            slow.add(card, share, rating_line(card));
        } else {
            with_their_like.push(card);
        }
    }

    let of_card = |card: &Target<'_>| {
        let next_step = format!(
            "Check the clock settings of {} with `nvidia-smi -q -d CLOCK`, then its power and cooling.",
            whereabouts(card)
        );
        let summary = "Its results are right, and it is slower than other cards of its model.";
        codes::STRAGGLER
            .finding(Confidence::Likely, summary, next_step)
            .citing(slow.lines(card))
    };
    let shortfall = Shortfall {
        what: "are slower",
        component: None,
        settings: "the clocks with `nvidia-smi -q -d CLOCK`, and the power mode of the BIOS",
        line: &|card| {
            slow.lines(card)
                .into_iter()
                .next()
                .unwrap_or_else(|| rating_line(card))
        },
        does_better: &|other, card| is_faster(other, card, gap),
        of_card: &of_card,
    };
    let mut judgements =
        Vec::from_iter(shortfall.below_rating(case, &with_their_like, "memory_gb_per_s"));
    for alike in bands(cards, &slow, gap) {
        judgements.extend(shortfall.beside_better(case, alike));
    }
    (judgements, uncompared)
}

/// The slow cards, with those together that are about equally slow.
fn bands<'t, 'a>(
    cards: &[&'t Target<'a>],
    slow: &SlowCards<'_>,
    gap: f64,
) -> Vec<Vec<&'t Target<'a>>> {
    const NARROWEST: f64 = 0.05;
    let mut shares: Vec<f64> = slow.0.values().map(|slowness| slowness.share).collect();
    shares.sort_by(|left, right| right.total_cmp(left));
    // What is left are the tops of the bands.
    shares.dedup_by(|next, top| *next >= (1.0 - gap.max(NARROWEST)) * *top);
    let mut bands = vec![Vec::new(); shares.len()];
    for &card in cards {
        if let Some(slowness) = slow.0.get(&*card.id) {
            bands[shares
                .partition_point(|top| *top >= slowness.share)
                .saturating_sub(1)]
            .push(card);
        }
    }
    bands
}

#[cfg(test)]
mod tests {
    use crate::fixture::check;

    /// Each card on a node of its own.
    fn speeds(model: &str, all: &[u32]) -> String {
        let card = |(node, speed)| format!("n{node}/gpu0 {model} speed:{speed}");
        (0..).zip(all).map(card).collect::<Vec<_>>().join("; ")
    }

    #[test]
    fn a_straggler_needs_peers_that_agree_among_themselves() {
        check(
            &speeds("", &[100, 101, 99, 75]),
            "straggler n3/gpu0",
            "pass pass pass suspect",
        );
        check(&speeds("", &[100, 100, 100, 93]), "", "pass pass pass pass");
        check(
            &speeds("", &[100, 70, 115, 85, 130]),
            "",
            "pass pass pass pass pass",
        );
        check(
            &speeds("", &[100, 100, 50]),
            "straggler n2/gpu0",
            "pass pass suspect",
        );
        check(&speeds("", &[100, 100, 85]), "", "pass pass pass");
        assert!(
            check(&speeds("", &[100, 85]), "", "pass pass")
                .notes
                .concat()
                .contains("too few peers")
        );
    }

    #[test]
    fn the_faster_of_two_groups_is_the_measure_unless_it_is_one_card_among_many() {
        check(
            &speeds("", &[100, 100, 60, 60]),
            "straggler n2/gpu0; straggler n3/gpu0",
            "pass pass suspect suspect",
        );
        check(
            &speeds("", &[100, 60, 60, 60]),
            "held-back-together n1 n2 n3",
            "pass untested untested untested",
        );
        check(
            &speeds("", &[[200].as_slice(), &[100; 11]].concat()),
            "",
            &["pass"; 12].join(" "),
        );
        let one_box = "a/gpu0 speed:100; a/gpu1 speed:100; b/gpu0 speed:60; b/gpu1";
        check(
            &format!("{one_box} speed:61"),
            "held-back-together b",
            "pass pass untested untested",
        );
        check(
            &format!("{one_box} speed:30"),
            "straggler b/gpu1; held-back-together b",
            "pass pass untested suspect",
        );
    }

    #[test]
    fn cards_that_are_all_far_below_their_rating_are_not_blamed() {
        check(&speeds("h100", &[2300, 2300]), "", "pass pass");
        check(&speeds("h100", &[1500]), "below-rating n0", "untested");
        check(
            &speeds("h100", &[1500, 1500, 1500]),
            "below-rating n0 n1 n2",
            "untested untested untested",
        );
        check(
            &speeds("h100", &[1850, 1835]),
            "below-rating n1",
            "pass untested",
        );
        check(
            &speeds("h100", &[2900, 1500]),
            "straggler n1/gpu0",
            "pass suspect",
        );
    }
}
