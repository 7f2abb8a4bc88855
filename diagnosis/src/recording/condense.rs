//! Makes room among the observations of a job that runs for weeks.

use std::collections::BTreeMap;

use fleet_proto::Observation;
use fleet_proto::observation::Fact;
use prost::Message;

use crate::Attempt;

/// Shrinks the observations, oldest first, to at most `most_bytes`.
///
/// The older half's windows of telemetry become one for each card, which keeps their extremes. If
/// that is not enough, as in a storm of kernel lines, some of the middle is dropped: the first
/// errors name the cause, and the last ones the end.
pub fn condense_observations(observations: &mut Vec<Observation>, most_bytes: usize) {
    let newer = observations.split_off(observations.len() / 2);
    let mut merged: BTreeMap<String, (Attempt, u64)> = BTreeMap::new();
    observations.retain(|observation| match &observation.fact {
        // Slowdowns that were far apart must not add up to a lasting one.
        Some(fact @ Fact::Telemetry(window)) if window.thermal_slowdown_readings == 0 => {
            let (sum, last_ms) = merged.entry(observation.device.clone()).or_default();
            sum.observe(fact, observation.unix_ms);
            *last_ms = observation.unix_ms;
            false
        }
        _ => true,
    });
    for (device, (sum, unix_ms)) in merged {
        observations.push(Observation {
            device,
            unix_ms,
            fact: Some(Fact::Telemetry(sum.telemetry)),
            ..Observation::default()
        });
    }
    observations.sort_by_key(|observation| observation.unix_ms);
    observations.extend(newer);

    while observations.iter().map(Message::encoded_len).sum::<usize>() > most_bytes {
        let count = observations.len();
        observations.drain(count / 4..count.div_ceil(2));
    }
}
