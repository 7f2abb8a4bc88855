//! A card that reaches its own thermal limit.

use fleet_proto::TelemetryWindow;
use fleet_proto::ending::Kind;

use super::{Judgement, whereabouts};
use crate::{Confidence, Target, Verdict, codes};

/// About a second. The flag can blink while clocks change.
const LASTING_READINGS: u32 = 10;

/// A sound GeForce sits at its thermal cap too, but at well over half its top clock.
fn slowed(all: &TelemetryWindow) -> Option<String> {
    if all.thermal_slowdown_readings >= LASTING_READINGS {
        return Some(format!(
            "The card slowed itself for heat in {} of {} readings.",
            all.thermal_slowdown_readings, all.readings
        ));
    }
    let (capped_mhz, top_mhz) = (all.thermal_cap_sm_clock_mhz?.mean, all.sm_clock_mhz?.max);
    (all.thermal_cap_readings >= LASTING_READINGS && capped_mhz < top_mhz / 2.0).then(|| {
        format!(
            "Heat held the card to {capped_mhz:.0} of its {top_mhz:.0} MHz, in {} of {} readings.",
            all.thermal_cap_readings, all.readings
        )
    })
}

pub fn apply(target: &Target<'_>) -> Option<Judgement> {
    let gpu = target.gpu.as_ref()?;
    let slowed = target.attempts().find_map(|attempt| slowed(&attempt.telemetry));
    let (code, summary) = match (target.ended(Kind::TooHot), slowed) {
        (Some(ending), _) => {
            let shutdown =
                gpu.shutdown_c.map(|celsius| format!("; it shuts down at {celsius} C")).unwrap_or_default();
            (
                codes::OVERHEATS,
                format!(
                    "The card reached its thermal limit, and {}{shutdown}. Its tests were cut short.",
                    ending.detail
                ),
            )
        }
        (None, Some(summary)) => (codes::SLOWED_BY_HEAT, summary),
        (None, None) => return None,
    };
    let next_step = format!(
        "Check the fans, airflow and heat sink of {} in {}, then test it again.",
        whereabouts(target),
        target.node.name()
    );
    let readings = target.attempts().filter_map(|attempt| {
        let (all, heat) = (&attempt.telemetry, attempt.telemetry.temperature_c?);
        let seconds = all.end_unix_ms.saturating_sub(all.start_unix_ms) as f64 / 1000.0;
        let fan = all.fan_percent.map(|fan| {
            format!("; the fan read up to {:.0}%, which is its intended speed and not its real one", fan.max)
        });
        let lost = crate::device::clock_lost_percent(all)
            .map(|percent| format!(", which cost {percent:.0}% of its clock"));
        Some(format!(
            "from {:.0} C to {:.0} C within {seconds:.0} s{}{}",
            heat.min,
            heat.max,
            lost.unwrap_or_default(),
            fan.unwrap_or_default()
        ))
    });
    let finding =
        code.finding(Confidence::Confirmed, summary, next_step).on_device(&target.id).citing(readings);
    Some(Judgement { finding, verdict: Verdict::Suspect, devices: vec![target.id.clone()] })
}

#[cfg(test)]
mod tests {
    use crate::fixture::check;

    #[test]
    fn heat_makes_a_card_suspect_only_when_the_card_itself_says_so() {
        check("a/gpu0 too-hot; a/gpu1 ok", "overheats a/gpu0", "suspect pass");
        check("a/gpu0 slowed:40; a/gpu1 slowed:2", "slowed-by-heat a/gpu0", "suspect pass");
        check("a/gpu0 capped:600; a/gpu1 capped:1500", "slowed-by-heat a/gpu0", "suspect pass");
        check("a/gpu0 bit:64 too-hot", "overheats a/gpu0; error-not-confirmed a/gpu0", "suspect");
    }
}
