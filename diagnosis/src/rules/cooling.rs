//! Cards that reach their thermal limit or are throttled by heat: a hot card, a hot box or a hot room.

use fleet_proto::ending::Kind;
use fleet_proto::{Gpu, hostlist};

use super::company::{self, Company, Factors, Shared};
use super::{Case, Judgement, throttling, whereabouts};
use crate::codes::{self, Code};
use crate::device::{clock_lost_percent, top_clock_mhz};
use crate::{Attempt, Confidence, Finding, Target, Verdict};

/// A card that comes this near to its target is throttled by that, and not by a hot spot or its memory.
const NEAR_TARGET_C: f32 = 8.0;

/// Whether a sound card of its sort sits at its thermal cap under load.
fn is_built_to_throttle(gpu: &Gpu, attempt: &Attempt) -> bool {
    let peak_c = attempt
        .telemetry
        .temperature_c
        .map_or(f32::MAX, |heat| heat.max);
    // An agent of the first release reads neither the top clock nor the target.
    let is_unknown = gpu.max_sm_clock_mhz.is_none();
    match gpu.target_c {
        _ if gpu.is_laptop() || is_unknown => true,
        Some(target_c) => peak_c >= target_c as f32 - NEAR_TARGET_C,
        None => gpu.is_geforce() || attempt.telemetry.fan_percent.is_some(),
    }
}

fn slowed(gpu: &Gpu, attempt: &Attempt) -> Option<String> {
    let all = &attempt.telemetry;
    if throttling::is_more_than_a_blink(all.thermal_slowdown_readings, all.readings) {
        return Some(format!(
            "The card slowed itself for heat in {} of {} readings.",
            all.thermal_slowdown_readings, all.readings
        ));
    }
    let held_mhz = all.thermal_cap_sm_clock_mhz?.mean;
    let is_excused = is_built_to_throttle(gpu, attempt) && held_mhz >= all.sm_clock_mhz?.max / 2.0;
    let top_mhz = top_clock_mhz(attempt)?;
    (throttling::lasts(all.thermal_cap_readings, all.readings) && !is_excused).then(|| {
        format!(
            "Heat held the card to {held_mhz:.0} of its {top_mhz:.0} MHz, in {} of {} readings.",
            all.thermal_cap_readings, all.readings
        )
    })
}

/// With its summary.
fn trouble(card: &Target<'_>) -> Option<(Code, String)> {
    let gpu = card.gpu.as_ref()?;
    if let Some(ending) = card.ended(Kind::TooHot) {
        let shutdown = gpu
            .shutdown_c
            .map(|celsius| format!("; it shuts down at {celsius} C"))
            .unwrap_or_default();
        let summary = format!(
            "The card reached its thermal limit, and {}{shutdown}. Its tests were cut short.",
            ending.detail
        );
        return Some((codes::OVERHEATS, summary));
    }
    card.attempts()
        .find_map(|attempt| slowed(gpu, attempt))
        .map(|summary| (codes::SLOWED_BY_HEAT, summary))
}

fn readings(attempt: &Attempt) -> Option<String> {
    let all = &attempt.telemetry;
    let heat = all.temperature_c?;
    let mut line = format!(
        "from {:.0} C to {:.0} C within {:.0} s",
        heat.min,
        heat.max,
        attempt.seconds()
    );
    line.extend(
        clock_lost_percent(attempt)
            .map(|percent| format!(", which cost {percent:.0}% of its clock")),
    );
    line.extend(
        all.max_memory_temperature_c
            .map(|celsius| format!("; its memory reached {celsius} C")),
    );
    line.extend(all.fan_percent.map(|fan| {
        format!(
            "; the fan read up to {:.0}%, which is its intended speed and not its real one",
            fan.max
        )
    }));
    Some(line)
}

fn of_card(card: &Target<'_>) -> Option<Judgement> {
    let (code, summary) = trouble(card)?;
    let next_step = format!(
        "Check the fans, airflow and heat sink of {} in {}, then test it again.",
        whereabouts(card),
        card.node.name()
    );
    let finding = code.finding(Confidence::Confirmed, summary, next_step);
    Some(Judgement::of_device(
        card,
        finding.citing(card.attempts().filter_map(readings)),
        Verdict::Suspect,
    ))
}

fn of_company(company: &Company<'_, '_>, another_node_is_cool: bool) -> Judgement {
    let nodes = hostlist::fold(company.nodes());
    let what = format!(
        "{} overheated or were throttled by heat.",
        company.describe()
    );
    let (finding, verdict) = match company.shared {
        Shared::Node if another_node_is_cool => {
            let summary = format!("{what} Other nodes stayed cool, so that is this box.");
            let next_step = format!(
                "Replace no card. Check the fans, filters and airflow of {nodes}, then test it again."
            );
            (
                codes::NODE_TOO_HOT.finding(Confidence::Likely, summary, next_step),
                Verdict::Suspect,
            )
        }
        Shared::Node => {
            let summary = format!(
                "{what} That is the box or its room, and no cool node was tested to tell which."
            );
            let next_step = format!(
                "Replace no card. Check the air that {nodes} takes in, then its fans and filters, and test it again."
            );
            (
                codes::NODE_TOO_HOT.finding(Confidence::Possible, summary, next_step),
                Verdict::Suspect,
            )
        }
        Shared::PerhapsNode => {
            let summary = format!(
                "{what} No other card of it finished a test, to tell a hot card from a hot box."
            );
            let next_step = format!(
                "Replace no card. Check the fans, heat sinks and airflow of {nodes}, then test it again."
            );
            (
                codes::NODE_TOO_HOT.finding(Confidence::Possible, summary, next_step),
                Verdict::Suspect,
            )
        }
        _ => {
            let summary = format!(
                "{what} So many at once share a cause: the air of their room or rack, or their coolant."
            );
            let next_step = format!(
                "Replace no card. Check the cooling that {nodes} share, then test them again."
            );
            (
                codes::ROOM_TOO_HOT.finding(Confidence::Likely, summary, next_step),
                Verdict::Untested,
            )
        }
    };
    let line = |card: &&Target<'_>| {
        Some(format!(
            "{}: {}",
            card.id,
            card.attempts().find_map(readings)?
        ))
    };
    let finding = Finding {
        nodes: company.nodes(),
        follows: company.follows(),
        ..finding
    };
    Judgement {
        finding: finding.citing(company.cards.iter().filter_map(line)),
        verdict,
        devices: company.devices(),
    }
}

pub fn apply(case: &Case<'_>) -> Vec<Judgement> {
    let hot: Vec<_> = case
        .targets
        .iter()
        .filter(|card| trouble(card).is_some())
        .collect();
    let is_cool =
        |card: &Target<'_>| card.gpu.is_some() && card.is_sound() && trouble(card).is_none();
    let cool_nodes: Vec<_> = case
        .nodes()
        .filter(|(_, cards)| cards.iter().any(is_cool))
        .take(2)
        .collect();
    let judge = |company: Company<'_, '_>| match company.shared {
        Shared::Nothing => of_card(company.cards[0]),
        _ => {
            let own_node = company.cards[0].node.name();
            Some(of_company(
                &company,
                cool_nodes.iter().any(|(node, _)| node.name() != own_node),
            ))
        }
    };
    let stayed_cool = |other: &Target<'_>, _: &Target<'_>| {
        other.ended(Kind::Completed).is_some() && trouble(other).is_none()
    };
    company::sort(case, hot, Factors::Labels, |_| true, stayed_cool)
        .into_iter()
        .filter_map(judge)
        .collect()
}

#[cfg(test)]
mod tests {
    use crate::fixture::check;

    #[test]
    fn heat_makes_a_card_suspect_only_when_the_card_itself_says_so() {
        check(
            "a/gpu0 too-hot; a/gpu1 ok",
            "overheats a/gpu0",
            "suspect pass",
        );
        check(
            "a/gpu0 slowed:40; a/gpu1 slowed:2",
            "slowed-by-heat a/gpu0",
            "suspect pass",
        );
        check(
            "a/gpu0 capped:600; a/gpu1 capped:1500",
            "slowed-by-heat a/gpu0",
            "suspect pass",
        );
        check(
            "a/gpu0 bit:64 too-hot",
            "overheats a/gpu0; error-not-confirmed a/gpu0",
            "suspect",
        );
    }

    #[test]
    fn a_neighbour_that_never_got_hot_does_not_clear_the_box() {
        check(
            "a/gpu0 too-hot; a/gpu1 hung",
            "node-too-hot a; failure-unexplained a/gpu1",
            "suspect untested",
        );
    }

    #[test]
    fn only_a_card_at_its_own_target_may_sit_at_its_thermal_cap() {
        check(
            "a/gpu0 h100 capped:1700; a/gpu1 h100",
            "slowed-by-heat a/gpu0",
            "suspect pass",
        );
        check("a/gpu0 target:83 peak:83 capped:1500", "", "pass");
        check(
            "a/gpu0 target:83 peak:65 capped:1500",
            "slowed-by-heat a/gpu0",
            "suspect",
        );
    }

    #[test]
    fn a_hot_box_is_told_from_a_hot_rack_and_a_hot_room() {
        let node = |name: &str, state: &str| format!("{name}/gpu0 {state}; {name}/gpu1 {state}");
        let fleet = |nodes: &[(&str, &str)]| {
            nodes
                .iter()
                .map(|it| node(it.0, it.1))
                .collect::<Vec<_>>()
                .join("; ")
        };
        let one_box = check(
            &fleet(&[("a", "too-hot"), ("b", "ok")]),
            "node-too-hot a",
            "suspect suspect pass pass",
        );
        assert_eq!(one_box.findings[0].confidence, crate::Confidence::Likely);
        check(
            &fleet(&[("a", "too-hot"), ("b", "slowed:40")]),
            "room-too-hot a b",
            &["untested"; 4].join(" "),
        );

        let racks = [
            ("a", "rack:1 too-hot"),
            ("b", "rack:1 too-hot"),
            ("c", "rack:2"),
            ("d", "rack:2"),
            ("e", "rack:3"),
        ];
        let verdicts = [["untested"; 4].join(" "), ["pass"; 6].join(" ")].join(" ");
        assert_eq!(
            check(&fleet(&racks), "room-too-hot a b", &verdicts).findings[0].follows,
            ["rack"]
        );
        check(
            "a/gpu0 too-hot; a/gpu1 ok; b/gpu0 too-hot; b/gpu1 ok; c/gpu0 too-hot; c/gpu1 ok",
            "overheats a/gpu0; overheats b/gpu0; overheats c/gpu0",
            "suspect pass suspect pass suspect pass",
        );
    }
}
