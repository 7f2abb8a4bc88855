//! When a card must not be loaded. Pure.

use std::collections::VecDeque;
use std::time::Duration;

use fleet_proto::ending::Kind;
use fleet_proto::{
    Ending, Gpu, HARDWARE_SLOWDOWN, Reading, THERMAL_CAP, THERMAL_SLOWDOWN, Usage, text,
};

/// The longest that any load goes on with no word from whoever watches it.
pub const LONGEST_BLIND: Duration = Duration::from_secs(15);
const SHORTEST_BLIND: Duration = Duration::from_secs(3);
/// Of a card whose temperature is level. A neighbour's teardown can silence NVML for several seconds.
const BLIND_WHEN_LEVEL: Duration = Duration::from_secs(10);
/// About five seconds' worth. The temperature is level if none of these lies more than a degree below the newest.
const LEVEL_READINGS: usize = 50;
/// Faster than a card with no fan heats.
const WORST_RISE_C_A_SECOND: i32 = 3;
/// A card goes on heating for a moment after its load is stopped.
const BELOW_SHUTDOWN_C: i32 = 3;
/// The driver throttles to hold the memory at its maximum, so a card this far above has lost that fight.
const ABOVE_MEMORY_MAX_C: i32 = 5;
/// For a card that states no limit. The lowest shutdown temperature known to us is 91 C.
const FALLBACK_C: i32 = 89;
/// A desktop that keeps the card this busy is a game or a render.
const DESKTOP_UTILIZATION_PERCENT: u32 = 50;

/// Whether an idle agent must leave the card to someone else.
pub fn busy(gpu: &Gpu, usage: &Usage) -> Option<Ending> {
    let used_mib = usage.used_mib.unwrap_or(0);
    let utilization = usage.utilization_percent.unwrap_or(0);
    // In a container the process list can be empty, and then only the memory shows a user.
    let idle_mib = if gpu.desktop {
        (gpu.memory_mib / 4).max(2048)
    } else {
        (gpu.memory_mib / 20).max(1024)
    };
    // Where the card's memory is a NUMA node of the host, it stays in use after its process has ended.
    let is_left_over = gpu.coherent_memory && usage.utilization_percent == Some(0);
    let detail = match usage.compute_processes.unwrap_or(0) {
        0 if used_mib > idle_mib && !is_left_over => {
            format!("{} of its memory is in use", text::bytes(used_mib << 20))
        }
        0 if gpu.desktop && utilization >= DESKTOP_UTILIZATION_PERCENT => {
            format!("graphics keep it {utilization}% busy")
        }
        0 => return None,
        1 => "another process is using it".into(),
        processes => format!("{processes} other processes are using it"),
    };
    Some(Ending::new(Kind::Busy, detail))
}

/// The degrees that are left to each of a card's limits, in one reading.
struct Headroom {
    to_slowdown: Option<i32>,
    to_shutdown: Option<i32>,
    /// They come of T.Limit, which may follow any sensor, and not of the core's own temperature.
    is_of_margin: bool,
}

impl Headroom {
    fn of(gpu: &Gpu, reading: &Reading) -> Self {
        let between = |high: Option<i32>, low: Option<i32>| Some(high?.saturating_sub(low?));
        let by_margin = Self {
            to_slowdown: between(reading.margin_c, gpu.slowdown_margin_c),
            to_shutdown: between(reading.margin_c, gpu.shutdown_margin_c),
            is_of_margin: true,
        };
        if by_margin.to_stop().is_some() {
            return by_margin;
        }
        Self {
            to_slowdown: between(gpu.slowdown_c, reading.temperature_c),
            to_shutdown: between(gpu.shutdown_c, reading.temperature_c),
            is_of_margin: false,
        }
    }

    /// `None` for a card that states no limit.
    fn to_stop(&self) -> Option<i32> {
        let short_of_shutdown = self
            .to_shutdown
            .map(|degrees| degrees.saturating_sub(BELOW_SHUTDOWN_C));
        self.to_slowdown.into_iter().chain(short_of_shutdown).min()
    }
}

fn shows(reading: &Reading, reasons: u64) -> bool {
    reading
        .throttle_reasons
        .is_some_and(|shown| shown & reasons != 0)
}

/// How long the load may go on after each reading, if no other comes.
#[derive(Default)]
pub struct Patience {
    recent_degrees_left: VecDeque<i32>,
}

impl Patience {
    /// NVML pauses while a box's cards start up or close down. A card that is cool, or level, can wait that out.
    pub fn after(&mut self, gpu: &Gpu, reading: &Reading) -> Duration {
        let by_fallback = reading
            .temperature_c
            .map_or(0, |celsius| FALLBACK_C.saturating_sub(celsius));
        let left_c = Headroom::of(gpu, reading).to_stop().unwrap_or(by_fallback);
        let recent = &mut self.recent_degrees_left;
        recent.push_back(left_c);
        if recent.len() > LEVEL_READINGS {
            recent.pop_front();
        }
        let is_level = recent.len() == LEVEL_READINGS
            && recent
                .iter()
                .all(|&before| before.saturating_sub(left_c) <= 1);
        let least = if is_level {
            BLIND_WHEN_LEVEL
        } else {
            SHORTEST_BLIND
        };
        Duration::from_secs((left_c / WORST_RISE_C_A_SECOND).max(0) as u64)
            .clamp(least, LONGEST_BLIND)
    }
}

/// The load stops at any limit. The card is blamed only by its own word: a temperature past the limit that it states,
/// or its flags for throttling.
pub fn too_hot(gpu: &Gpu, reading: &Reading) -> Option<Ending> {
    let celsius = reading.temperature_c?;
    let mut headroom = Headroom::of(gpu, reading);
    let is_slowed = shows(reading, HARDWARE_SLOWDOWN | THERMAL_SLOWDOWN);
    let is_throttled = is_slowed || shows(reading, THERMAL_CAP);
    // A target may lie a degree or two below the slowdown, and a sound card swings about its target.
    if gpu.target_c.is_some() && headroom.to_shutdown.is_some() && !is_slowed {
        headroom.to_slowdown = None;
    }
    let hot_memory = reading.memory_temperature_c.filter(|&memory_c| {
        gpu.memory_max_c
            .is_some_and(|most| memory_c >= most.saturating_add(ABOVE_MEMORY_MAX_C))
    });

    let stopped = format!("the guard stopped the load at {celsius} C");
    let (is_blamed, detail) = match (headroom.to_stop(), reading.margin_c, hot_memory) {
        (Some(..=0), Some(margin), _) if headroom.is_of_margin => (
            is_throttled,
            format!("{stopped}, with a T.Limit of {margin} C"),
        ),
        (Some(..=0), ..) => (true, stopped),
        (.., Some(memory_c)) => (true, format!("{stopped}, with its memory at {memory_c} C")),
        (None, ..) if celsius >= FALLBACK_C && is_slowed => (true, stopped),
        (None, ..) if celsius >= FALLBACK_C => (
            false,
            format!("the card states no thermal limit, so the load was stopped at {celsius} C"),
        ),
        _ => return None,
    };
    let ending = match is_blamed {
        true => Ending::new(Kind::TooHot, detail),
        false if headroom.is_of_margin => Ending::new(
            Kind::NoTelemetry,
            detail + ", though the card showed no throttling",
        ),
        false => Ending::new(Kind::NoTelemetry, detail),
    };
    Some(Ending {
        temperature_c: Some(celsius),
        ..ending
    })
}

/// Whether our own test of a card must stop. Its pids may be the host's, so our worker is known only by count.
pub fn must_stop(gpu: &Gpu, reading: &Reading) -> Option<Ending> {
    let strangers = reading
        .usage
        .and_then(|usage| usage.compute_processes)
        .is_some_and(|processes| processes > 1);
    let given_up = || {
        Ending::new(
            Kind::Busy,
            "another process began to use it, so the test gave it up",
        )
    };
    too_hot(gpu, reading).or(strangers.then(given_up))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stops_at(slowdown_c: Option<i32>, shutdown_c: Option<i32>) -> (i32, Kind) {
        let gpu = Gpu {
            slowdown_c,
            shutdown_c,
            ..Gpu::default()
        };
        let stop = |celsius| {
            must_stop(
                &gpu,
                &Reading {
                    temperature_c: Some(celsius),
                    ..Reading::default()
                },
            )
        };
        (0..200)
            .find_map(|celsius| Some((celsius, stop(celsius)?.kind())))
            .unwrap()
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
        let gpu = Gpu {
            slowdown_c: Some(93),
            ..Gpu::default()
        };
        let mut patience = Patience::default();
        let mut seconds = |celsius| {
            patience
                .after(
                    &gpu,
                    &Reading {
                        temperature_c: celsius,
                        ..Reading::default()
                    },
                )
                .as_secs()
        };
        assert_eq!(
            [Some(35), Some(69), Some(88), Some(120), None].map(&mut seconds),
            [15, 8, 3, 3, 3]
        );
        assert_eq!(
            [Some(88); 60].map(&mut seconds).last(),
            Some(&10),
            "it is level"
        );
        assert_eq!(seconds(Some(90)), 3);
    }

    /// Of a card with these offsets on T.Limit, at a core temperature that says nothing.
    fn at_margin(
        offsets: (i32, i32),
        target_c: Option<i32>,
        margin: i32,
        reasons: u64,
    ) -> Option<Kind> {
        let gpu = Gpu {
            slowdown_margin_c: Some(offsets.0),
            shutdown_margin_c: Some(offsets.1),
            target_c,
            ..Gpu::default()
        };
        let reading = Reading {
            temperature_c: Some(70),
            margin_c: Some(margin),
            throttle_reasons: Some(reasons),
            ..Reading::default()
        };
        too_hot(&gpu, &reading).map(|ending| ending.kind())
    }

    #[test]
    fn the_margin_is_followed_live_and_blames_only_with_the_throttle_flags() {
        let h100 = |margin, reasons| at_margin((-2, -8), None, margin, reasons);
        assert_eq!([h100(5, 0), h100(-1, 0x20)], [None; 2]);
        assert_eq!([h100(-2, 0x20), h100(-6, 0x8)], [Some(Kind::TooHot); 2]);
        assert_eq!(h100(-2, 0x4), Some(Kind::NoTelemetry));
        assert_eq!(
            at_margin((-3, -5), None, -2, 0x20),
            Some(Kind::TooHot),
            "a B200 shuts down soon after"
        );
    }

    #[test]
    fn a_geforce_may_swing_about_its_target() {
        let rtx_4090 = |margin, reasons| at_margin((-2, -7), Some(84), margin, reasons);
        assert_eq!([rtx_4090(-2, 0x20), rtx_4090(-3, 0x24)], [None; 2]);
        assert_eq!(
            [rtx_4090(-2, 0x68), rtx_4090(-4, 0x20)],
            [Some(Kind::TooHot); 2]
        );
    }

    #[test]
    fn memory_that_is_far_past_its_maximum_stops_the_load() {
        let gpu = Gpu {
            slowdown_c: Some(89),
            memory_max_c: Some(95),
            ..Gpu::default()
        };
        let stops = |memory_c| {
            too_hot(
                &gpu,
                &Reading {
                    temperature_c: Some(70),
                    memory_temperature_c: Some(memory_c),
                    ..Reading::default()
                },
            )
        };
        assert!(stops(96).is_none() && stops(100).unwrap().detail.contains("memory at 100 C"));
    }

    #[test]
    fn memory_that_a_superchip_has_not_given_back_is_no_job() {
        let gpu = Gpu {
            coherent_memory: true,
            memory_mib: 189_000,
            ..Gpu::default()
        };
        let usage = |percent| Usage {
            used_mib: Some(90_000),
            utilization_percent: Some(percent),
            ..Usage::default()
        };
        assert!(busy(&gpu, &usage(0)).is_none() && busy(&gpu, &usage(40)).is_some());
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
            busy(
                &Gpu {
                    desktop,
                    memory_mib: 11_264,
                    ..Gpu::default()
                },
                &usage,
            )
            .is_some()
        };
        assert!(!is_busy(true, Some(0), 1500, 10));
        assert!(
            !is_busy(false, Some(0), 600, 100),
            "utilisation lags behind our own last test"
        );
        assert!(is_busy(true, Some(0), 1500, 90));
        assert!(is_busy(false, Some(1), 200, 0));
        assert!(is_busy(false, None, 5000, 0));
    }
}
