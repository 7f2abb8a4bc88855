//! Cards that reach their thermal limit or are throttled by heat: a hot card, node or room.

use fleet_proto::ending::Kind;
use fleet_proto::{Gpu, hostlist};

use super::case::ids_of;
use super::clusters::{self, Cluster, Factors, Shared};
use super::wording::whereabouts;
use super::{Case, Judgement, Outcome, throttling};
use crate::device::{clock_lost_percent, top_clock_mhz};
use crate::{Attempt, Code, Confidence, Finding, Target, Verdict};

/// A card this near to its temperature target is throttled by that, not by a hot spot or memory.
const NEAR_TARGET_C: f32 = 8.0;

/// What heat did to one card.
struct HeatProblem {
    code: Code,
    summary: String,
}

pub(super) fn apply(case: &Case<'_>, outcome: &mut Outcome) {
    let is_hot = |card: &Target<'_>| heat_problem(card).is_some();
    let hot_cards = case.targets.iter().filter(|card| is_hot(card)).collect();
    let passed_cool = |card: &Target<'_>| card.gpu.is_some() && card.is_sound() && !is_hot(card);
    // Of any two nodes, one is not the hot node itself.
    let cool_nodes: Vec<_> = case
        .nodes()
        .filter(|(_, cards)| cards.iter().any(passed_cool))
        .map(|(node, _)| node.name())
        .take(2)
        .collect();

    let finished_cool = |neighbour: &Target<'_>, _hot_card: &Target<'_>| {
        neighbour.ended(Kind::Completed).is_some() && !is_hot(neighbour)
    };
    let any_model = |_: &Gpu| true;
    for cluster in clusters::find(case, hot_cards, Factors::Labels, any_model, finished_cool) {
        let first = cluster.cards[0];
        if cluster.shared == Shared::Nothing {
            outcome.judgements.extend(of_card(first));
        } else {
            let another_node_is_cool = cool_nodes.iter().any(|&node| node != first.node.name());
            let judgement = of_cluster(&cluster, another_node_is_cool);
            outcome.judgements.push(judgement);
        }
    }
}

fn heat_problem(card: &Target<'_>) -> Option<HeatProblem> {
    let gpu = card.gpu.as_ref()?;
    if let Some(ending) = card.ended(Kind::TooHot) {
        let mut summary = format!("The card reached its thermal limit, and {}", ending.detail);
        if let Some(celsius) = gpu.shutdown_c {
            summary += &format!("; it shuts down at {celsius} C");
        }
        summary += ". Its tests were cut short.";
        let code = Code::Overheats;
        return Some(HeatProblem { code, summary });
    }
    let summary = card.attempts().find_map(|attempt| slowed(gpu, attempt))?;
    let code = Code::SlowedByHeat;
    Some(HeatProblem { code, summary })
}

/// A summary, if heat slowed the card more than it slows a sound one.
fn slowed(gpu: &Gpu, attempt: &Attempt) -> Option<String> {
    let telemetry = &attempt.telemetry;
    let readings = telemetry.readings;
    let slowed_readings = telemetry.thermal_slowdown_readings;
    if throttling::is_more_than_a_blink(slowed_readings, readings) {
        return Some(format!(
            "The card slowed itself for heat in {slowed_readings} of {readings} readings."
        ));
    }

    let capped_readings = telemetry.thermal_cap_readings;
    let capped_mhz = telemetry.thermal_cap_sm_clock_mhz?.mean;
    let kept_half_its_clock = capped_mhz >= telemetry.sm_clock_mhz?.max / 2.0;
    let is_excused = is_built_to_throttle(gpu, attempt) && kept_half_its_clock;
    if is_excused || !throttling::lasts(capped_readings, readings) {
        return None;
    }
    let top_mhz = top_clock_mhz(attempt)?;
    Some(format!(
        "Heat held the card to {capped_mhz:.0} of its {top_mhz:.0} MHz, in {capped_readings} of \
         {readings} readings."
    ))
}

/// Whether a sound card of this sort sits at its thermal cap under load.
fn is_built_to_throttle(gpu: &Gpu, attempt: &Attempt) -> bool {
    // An agent of the first release reads neither the top clock nor the target.
    let is_unknown = gpu.max_sm_clock_mhz.is_none();
    if gpu.is_laptop() || is_unknown {
        return true;
    }
    let telemetry = &attempt.telemetry;
    let Some(target_c) = gpu.target_c else {
        return gpu.is_geforce() || telemetry.fan_percent.is_some();
    };
    let peak_c = telemetry.temperature_c.map_or(f32::MAX, |heat| heat.max);
    peak_c >= target_c as f32 - NEAR_TARGET_C
}

/// One line of evidence on how hot a test made the card.
fn readings(attempt: &Attempt) -> Option<String> {
    let telemetry = &attempt.telemetry;
    let heat = telemetry.temperature_c?;
    let mut line = format!(
        "from {:.0} C to {:.0} C within {:.0} s",
        heat.min,
        heat.max,
        attempt.seconds()
    );
    if let Some(percent) = clock_lost_percent(attempt) {
        line += &format!(", which cost {percent:.0}% of its clock");
    }
    if let Some(celsius) = telemetry.max_memory_temperature_c {
        line += &format!("; its memory reached {celsius} C");
    }
    if let Some(fan) = telemetry.fan_percent {
        line += &format!(
            "; the fan read up to {:.0}%, which is its intended speed and not its real one",
            fan.max
        );
    }
    Some(line)
}

fn of_card(card: &Target<'_>) -> Option<Judgement> {
    let HeatProblem { code, summary } = heat_problem(card)?;
    let next_step = format!(
        "Check the fans, airflow and heat sink of {} in {}, then test it again.",
        whereabouts(card),
        card.node.name()
    );
    let finding = code
        .finding(Confidence::Confirmed, summary, next_step)
        .citing(card.attempts().filter_map(readings));
    Some(Judgement::of_device(card, finding, Verdict::Suspect))
}

fn of_cluster(cluster: &Cluster<'_, '_>, another_node_is_cool: bool) -> Judgement {
    let mut finding = cluster_finding(cluster, another_node_is_cool);
    finding.nodes = cluster.nodes();
    finding.follows = cluster.follows();
    let lines = cluster.cards.iter().filter_map(|card| {
        let readings = card.attempts().find_map(readings)?;
        Some(format!("{}: {readings}", card.id))
    });
    let verdict = match cluster.shared {
        Shared::Node | Shared::PerhapsNode => Verdict::Suspect,
        Shared::Nothing | Shared::Factor { .. } | Shared::Run => Verdict::Untested,
    };
    Judgement {
        finding: finding.citing(lines),
        verdict,
        devices: ids_of(&cluster.cards),
    }
}

fn cluster_finding(cluster: &Cluster<'_, '_>, another_node_is_cool: bool) -> Finding {
    let cards = cluster.describe();
    let nodes = hostlist::fold(cluster.nodes());
    let finding = |code: Code, confidence, reasoning: &str, check: String| {
        let summary = format!("{cards} overheated or were throttled by heat. {reasoning}");
        code.finding(confidence, summary, format!("Replace no card. {check}"))
    };
    match cluster.shared {
        Shared::Node if another_node_is_cool => finding(
            Code::NodeTooHot,
            Confidence::Likely,
            "Other nodes stayed cool, so the cause is in this node.",
            format!("Check the fans, filters and airflow of {nodes}, then test it again."),
        ),
        Shared::Node => finding(
            Code::NodeTooHot,
            Confidence::Possible,
            "The cause is the node or its room, and no cool node was tested to tell which.",
            format!(
                "Check the air that {nodes} takes in, then its fans and filters, and test it again."
            ),
        ),
        Shared::PerhapsNode => finding(
            Code::NodeTooHot,
            Confidence::Possible,
            "No other card of the node finished a test, so the cause may be the card or the node.",
            format!("Check the fans, heat sinks and airflow of {nodes}, then test it again."),
        ),
        Shared::Nothing | Shared::Factor { .. } | Shared::Run => finding(
            Code::RoomTooHot,
            Confidence::Likely,
            "So many at once share a cause: the air of their room or rack, or their coolant.",
            format!("Check the cooling that {nodes} share, then test them again."),
        ),
    }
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
                .map(|(name, state)| node(name, state))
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
