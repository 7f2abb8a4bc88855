//! When a card must not be loaded. Pure.

use std::time::Duration;

use fleet_proto::ending::Kind;
use fleet_proto::{Ending, Gpu, Reading, Usage, text};

/// The longest that any load goes on with no word from whoever watches it.
pub const LONGEST_BLIND: Duration = Duration::from_secs(15);
const SHORTEST_BLIND: Duration = Duration::from_secs(3);
/// Faster than a card with no fan heats.
const WORST_RISE_C_A_SECOND: i32 = 3;
/// A card goes on heating for a moment after its load is stopped.
const BELOW_SHUTDOWN_C: i32 = 3;
/// For a card that states no limit. The lowest shutdown temperature known to us is 92 C.
const FALLBACK_C: i32 = 89;
/// A desktop that keeps the card this busy is a game or a render.
const DESKTOP_UTILIZATION_PERCENT: u32 = 50;

/// Whether an idle agent must leave the card to someone else.
pub fn busy(gpu: &Gpu, usage: &Usage) -> Option<Ending> {
    let (used_mib, utilization) = (usage.used_mib.unwrap_or(0), usage.utilization_percent.unwrap_or(0));
    // In a container the process list can be empty, and then only the memory shows a user.
    let idle_mib = if gpu.desktop { (gpu.memory_mib / 4).max(2048) } else { (gpu.memory_mib / 20).max(1024) };
    let detail = match usage.compute_processes.unwrap_or(0) {
        0 if used_mib > idle_mib => format!("{} of its memory is in use", text::bytes(used_mib << 20)),
        0 if gpu.desktop && utilization >= DESKTOP_UTILIZATION_PERCENT => {
            format!("graphics keep it {utilization}% busy")
        }
        0 => return None,
        1 => "another process is using it".into(),
        processes => format!("{processes} other processes are using it"),
    };
    Some(Ending::new(Kind::Busy, detail))
}

fn limit(gpu: &Gpu) -> Option<i32> {
    gpu.slowdown_c.into_iter().chain(gpu.shutdown_c.map(|shutdown| shutdown - BELOW_SHUTDOWN_C)).min()
}

/// How long a reading stays good. NVML pauses while a box's cards start up, and a cool card can wait that out.
pub fn shelf_life(gpu: &Gpu, reading: &Reading) -> Duration {
    let margin_c =
        reading.temperature_c.map_or(0, |celsius| limit(gpu).unwrap_or(FALLBACK_C).saturating_sub(celsius));
    Duration::from_secs((margin_c / WORST_RISE_C_A_SECOND).max(0) as u64).clamp(SHORTEST_BLIND, LONGEST_BLIND)
}

pub fn too_hot(gpu: &Gpu, reading: &Reading) -> Option<Ending> {
    let limit = limit(gpu);
    let celsius = reading.temperature_c.filter(|&celsius| celsius >= limit.unwrap_or(FALLBACK_C))?;
    let ending = match limit {
        Some(_) => Ending::new(Kind::TooHot, format!("the guard stopped the load at {celsius} C")),
        None => Ending::new(
            Kind::NoTelemetry,
            format!("the card states no thermal limit, so the load was stopped at {celsius} C"),
        ),
    };
    Some(Ending { temperature_c: Some(celsius), ..ending })
}

/// Whether our own test of a card must stop. Its pids may be the host's, so our worker is known only by count.
pub fn must_stop(gpu: &Gpu, reading: &Reading) -> Option<Ending> {
    let strangers =
        reading.usage.and_then(|usage| usage.compute_processes).is_some_and(|processes| processes > 1);
    let given_up = || Ending::new(Kind::Busy, "another process began to use it, so the test gave it up");
    too_hot(gpu, reading).or(strangers.then(given_up))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stops_at(slowdown_c: Option<i32>, shutdown_c: Option<i32>) -> (i32, Kind) {
        let gpu = Gpu { slowdown_c, shutdown_c, ..Gpu::default() };
        let stop = |celsius| must_stop(&gpu, &Reading { temperature_c: Some(celsius), ..Reading::default() });
        (0..200).find_map(|celsius| Some((celsius, stop(celsius)?.kind()))).unwrap()
    }

    #[test]
    fn the_guard_stops_short_of_shutdown_and_blames_only_by_the_cards_own_limit() {
        assert_eq!(stops_at(Some(89), Some(95)), (89, Kind::TooHot));
        assert_eq!(stops_at(Some(95), Some(96)), (93, Kind::TooHot));
        assert_eq!(stops_at(None, Some(96)), (93, Kind::TooHot));
        assert_eq!(stops_at(None, None), (89, Kind::NoTelemetry));
    }

    #[test]
    fn the_hotter_the_card_the_sooner_a_reading_is_stale() {
        let gpu = Gpu { slowdown_c: Some(93), ..Gpu::default() };
        let seconds =
            |celsius| shelf_life(&gpu, &Reading { temperature_c: celsius, ..Reading::default() }).as_secs();
        assert_eq!([Some(35), Some(69), Some(88), Some(120), None].map(seconds), [15, 8, 3, 3, 3]);
    }

    #[test]
    fn a_desktop_alone_is_not_busy_but_a_game_or_a_hidden_job_is() {
        let is_busy = |desktop, processes, used_mib, utilization| {
            let usage = Usage {
                compute_processes: processes,
                graphics_processes: None,
                used_mib: Some(used_mib),
                utilization_percent: Some(utilization),
            };
            busy(&Gpu { desktop, memory_mib: 11_264, ..Gpu::default() }, &usage).is_some()
        };
        assert!(!is_busy(true, Some(0), 1500, 10));
        assert!(!is_busy(false, Some(0), 600, 100), "utilisation lags behind our own last test");
        assert!(is_busy(true, Some(0), 1500, 90));
        assert!(is_busy(false, Some(1), 200, 0));
        assert!(is_busy(false, None, 5000, 0));
    }
}
