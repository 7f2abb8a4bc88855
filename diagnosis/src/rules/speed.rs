//! Compares a card's speed with the fastest group of its peers, and with its rating.
//!
//! The median would not do: half of the cards can be slow, or all of them. Throughout, `gap` is
//! the suite's threshold: the share by which a card has to be slower to count as slow.

use std::collections::BTreeMap;

use fleet_proto::stress::Purpose;

use super::shortfall::Shortfall;
use super::stats::{median, outlying_distance};
use super::wording::whereabouts;
use super::{Case, Judgement, throttling};
use crate::speeds::Measure;
use crate::{Code, Confidence, Finding, Target};

/// The least share of its memory's peak that a card should reach. DCGM's floors for an H100 and a
/// B200 come to 57% and 53%.
const LEAST_SHARE_OF_RATING: f64 = 0.55;
/// Links share switches and are timed only briefly, so a link has to be this much slower.
const LEAST_GAP_OF_LINKS: f64 = 0.4;
/// Sound cards differ by this much, however tight a suite's threshold is.
const NARROWEST_GROUP: f64 = 0.1;
/// Slow cards that differ by less than this are equally slow, however tight the threshold is.
const NARROWEST_BAND: f64 = 0.05;
/// However loose the threshold is, twice the least share of the rating is clearly better.
const WIDEST_GAP_TO_RATING: f64 = 0.5;
/// The very fastest cards may be overclocked or mistimed, so one in this many is passed over.
const ONE_IN_PASSED_OVER: usize = 10;
/// How many cards, from there down, are tried as the centre of the fastest group.
const CENTRES_TRIED: usize = 3;
/// The compute capability of Ampere, as `Gpu::target` gives it.
const AMPERE: u32 = 80;
/// What is compared between all cards with the same limits.
const OWN_MEASURES: [Measure; 3] = [Measure::Memory, Measure::Fp32, Measure::Tensor];

/// What the comparison of one model's cards came to.
pub(super) struct Comparison {
    pub(super) judgements: Vec<Judgement>,
    /// How many cards had no peers to be compared with.
    pub(super) uncompared: usize,
}

/// Judges `cards`, which are of one model. `groups` are the same cards, grouped by their limits.
pub(super) fn judge(
    case: &Case<'_>,
    cards: &[&Target<'_>],
    groups: &[Vec<&Target<'_>>],
) -> Comparison {
    let gap = f64::from(case.thresholds().slower_percent) / 100.0;
    let mut slow = SlowCards::default();
    let mut uncompared = cards.len();
    for group in groups {
        uncompared -= compare_group(group, gap, &mut slow);
    }
    let all_below_rating = compare_with_rating(cards, gap, &mut slow);

    let shortfall = Shortfall {
        what: "are slower",
        component: None,
        settings: "the clocks with `nvidia-smi -q -d CLOCK`, and the power mode of the BIOS",
        line: &|card| match slow.lines(card).first() {
            Some(line) => line.clone(),
            None => rating_line(card),
        },
        does_better: &|other, card| is_faster(other, card, gap),
        of_card: &|card| straggler(card, slow.lines(card)),
    };
    let mut judgements = Vec::new();
    judgements.extend(shortfall.below_rating(case, &all_below_rating, "memory_gb_per_s"));
    for equally_slow in slow.bands(cards, gap) {
        judgements.extend(shortfall.below_peers(case, equally_slow));
    }
    Comparison {
        judgements,
        uncompared,
    }
}

fn straggler(card: &Target<'_>, lines: &[String]) -> Finding {
    let summary = "Its results are right, but it is slower than other cards of its model.";
    let next_step = format!(
        "Check the clock settings of {} with `nvidia-smi -q -d CLOCK`, then its power and cooling.",
        whereabouts(card)
    );
    Code::Straggler
        .finding(Confidence::Likely, summary, next_step)
        .citing(lines.iter().cloned())
}

/// How slow one card is.
struct Slowness {
    /// The share of the proper speed that it reached, by its worst measure.
    share: f64,
    /// A line of evidence for each measure by which it is slow.
    lines: Vec<String>,
}

/// The cards that were found slow, by id.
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

    fn get(&self, card: &Target<'_>) -> Option<&Slowness> {
        self.0.get(&*card.id)
    }

    fn lines(&self, card: &Target<'_>) -> &[String] {
        self.get(card).map_or(&[], |slowness| &slowness.lines)
    }

    /// The slow ones of `cards`, grouped so that those in a band are about equally slow.
    fn bands<'c, 'a>(&self, cards: &[&'c Target<'a>], gap: f64) -> Vec<Vec<&'c Target<'a>>> {
        let width = gap.max(NARROWEST_BAND);
        let mut tops: Vec<f64> = self.0.values().map(|slowness| slowness.share).collect();
        tops.sort_by(|left, right| right.total_cmp(left));
        tops.dedup_by(|next, top| *next >= (1.0 - width) * *top);

        let mut bands = vec![Vec::new(); tops.len()];
        for &card in cards {
            if let Some(slowness) = self.get(card) {
                let tops_above = tops.partition_point(|&top| top >= slowness.share);
                bands[tops_above.saturating_sub(1)].push(card);
            }
        }
        bands
    }
}

/// The speed of sound cards.
struct Baseline {
    usual: f64,
    /// A card below this is slow.
    least: f64,
}

impl Baseline {
    /// That of the fastest group among `speeds`, if they have one.
    fn of(mut speeds: Vec<f64>, gap: f64) -> Option<Self> {
        speeds.sort_by(|left, right| right.total_cmp(left));
        let passed_over = speeds.len() / ONE_IN_PASSED_OVER;
        let mut centres = (passed_over..speeds.len()).take(CENTRES_TRIED);
        centres.find_map(|centre| Self::around(&speeds, centre, gap))
    }

    /// That of the cards about as fast as the one at index `centre`. `speeds` are in falling order.
    fn around(speeds: &[f64], centre: usize, gap: f64) -> Option<Self> {
        let centre_speed = speeds[centre];
        let reach = gap.max(NARROWEST_GROUP) * centre_speed;
        let is_near = |speed: &f64| (speed - centre_speed).abs() <= reach;
        let group: Vec<f64> = speeds.iter().copied().filter(is_near).collect();
        // The fewer they are, the more it takes to be slower than they.
        let gap = match group.len() {
            1 => gap * 2.0,
            2 => gap * 1.5,
            _ => gap,
        };
        let next = speeds.get(centre + 1);
        let is_far_ahead = next.is_some_and(|&next| next < (1.0 - gap) * centre_speed);
        if group.len() == 1 && !is_far_ahead {
            return None;
        }
        let usual = median(group.clone())?;
        let least = usual - (gap * usual).max(outlying_distance(&group, usual));
        Some(Self { usual, least })
    }
}

/// Compares cards with the same limits by every measure, and returns how many it could compare.
fn compare_group<'t>(group: &[&'t Target<'_>], gap: f64, slow: &mut SlowCards<'t>) -> usize {
    let runs_freely = |card: &&Target<'_>| {
        let first = card.attempt(Purpose::First);
        first.is_some_and(|first| !throttling::holds_its_target(&first.telemetry))
    };
    let cards: Vec<_> = group.iter().copied().filter(runs_freely).collect();
    let mut were_compared = false;
    for measure in OWN_MEASURES {
        were_compared |= compare(&cards, measure, gap, slow);
    }
    compare_links(&cards, gap, slow);
    if were_compared { cards.len() } else { 0 }
}

/// Compares cards by one measure, and returns whether they gave a baseline for it.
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
    let speeds = measured.iter().map(|&(_, speed)| speed).collect();
    let Some(Baseline { usual, least }) = Baseline::of(speeds, gap) else {
        return false;
    };
    for (card, speed) in measured {
        if speed < least {
            let share = speed / usual;
            let line = format!(
                "{}: {speed:.0} {}, {:.0}% below the {usual:.0} of its peers",
                measure.test(),
                measure.unit(),
                100.0 * (1.0 - share)
            );
            slow.add(card, share, line);
        }
    }
    true
}

/// Compares the links of modules from Ampere on, which reach every card of their node over NVLink.
/// On other cards, a link's speed depends on which pairs were tested.
fn compare_links<'t>(cards: &[&'t Target<'_>], gap: f64, slow: &mut SlowCards<'t>) {
    let mut wired_alike = BTreeMap::<_, Vec<_>>::new();
    for &card in cards {
        let gpu = card.gpu.as_ref();
        let reaches_all = gpu.is_some_and(|gpu| gpu.is_module() && gpu.target() >= AMPERE);
        let links = card.health().nvlinks_active.unwrap_or(0);
        let cards_in_node = card.node.inventory.gpus.len();
        // Two cards have one link, and nothing says which of them slows it.
        if reaches_all && links > 0 && cards_in_node > 2 {
            let wiring = (links, cards_in_node);
            wired_alike.entry(wiring).or_default().push(card);
        }
    }
    for cards in wired_alike.values() {
        compare(cards, Measure::Peer, gap.max(LEAST_GAP_OF_LINKS), slow);
    }
}

/// Finds the cards whose memory is far below its rating. Those that others outdo are added to
/// `slow`. The rest are returned, since nothing sets them apart from their model.
fn compare_with_rating<'t, 'a>(
    cards: &[&'t Target<'a>],
    gap: f64,
    slow: &mut SlowCards<'t>,
) -> Vec<&'t Target<'a>> {
    let rated: Vec<_> = cards
        .iter()
        .filter_map(|&card| Some((card, share_of_rating(card)?)))
        .collect();
    // Cards just above and just below the line are alike, so a better one has to clear it well.
    let clearly_better = LEAST_SHARE_OF_RATING / (1.0 - gap.min(WIDEST_GAP_TO_RATING));
    let any_is_better = rated.iter().any(|&(_, share)| share >= clearly_better);

    let mut like_their_model = Vec::new();
    for (card, share) in rated {
        if share < LEAST_SHARE_OF_RATING {
            if any_is_better || slow.get(card).is_some() {
                slow.add(card, share, rating_line(card));
            } else {
                like_their_model.push(card);
            }
        }
    }
    like_their_model
}

/// The share of its rating that a card's memory reached. A power cap lowers the rating.
fn share_of_rating(card: &Target<'_>) -> Option<f64> {
    let gpu = card.gpu.as_ref()?;
    let power_share = match (gpu.power_limit_w, gpu.default_power_limit_w) {
        (Some(limit), Some(default)) => (f64::from(limit) / f64::from(default)).min(1.0),
        _ => 1.0,
    };
    Some(Measure::Memory.of(card)? / (Measure::Memory.rating(card)? * power_share))
}

fn rating_line(card: &Target<'_>) -> String {
    let speed = Measure::Memory.of(card).unwrap_or(0.0);
    let rated = Measure::Memory.rating(card).unwrap_or(0.0);
    format!(
        "march: {speed:.0} GB/s, {:.0}% of the {rated:.0} that its memory is rated for",
        100.0 * speed / rated
    )
}

/// Whether `other` beats `card` by half the threshold, by any measure.
fn is_faster(other: &Target<'_>, card: &Target<'_>, gap: f64) -> bool {
    let mut measures = OWN_MEASURES.into_iter().chain([Measure::Peer]);
    measures.any(|measure| match (measure.of(other), measure.of(card)) {
        (Some(others), Some(own)) => own < (1.0 - gap / 2.0) * others,
        _ => false,
    })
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
