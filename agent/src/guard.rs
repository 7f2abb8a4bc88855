//! The guard, which decides when a card must not be loaded. This module does no I/O.

use std::collections::VecDeque;
use std::time::Duration;

use fleet_proto::ending::Kind;
use fleet_proto::{
    Ending, Gpu, HARDWARE_SLOWDOWN, Reading, THERMAL_CAP, THERMAL_SLOWDOWN, Usage, text,
};

/// The longest that any load goes on without a reading, which is called going blind.
pub(crate) const LONGEST_BLIND: Duration = Duration::from_secs(15);
const SHORTEST_BLIND: Duration = Duration::from_secs(3);
/// A card whose temperature is level may go blind for at least this long, because a neighbour's
/// teardown can silence NVML for several seconds.
const BLIND_WHEN_LEVEL: Duration = Duration::from_secs(10);
/// The temperature is level if none of this many readings, about five seconds' worth, lies more
/// than `LEVEL_WITHIN_C` below the newest.
const LEVEL_READINGS: usize = 50;
const LEVEL_WITHIN_C: i32 = 1;
/// Even a card with no fan heats more slowly than this.
const WORST_RISE_C_A_SECOND: i32 = 3;
/// The load stops this far below shutdown, since a card goes on heating for a moment afterwards.
const BELOW_SHUTDOWN_C: i32 = 3;
/// The driver throttles to hold the memory at its maximum. This far above, it has failed to.
const ABOVE_MEMORY_MAX_C: i32 = 5;
/// The limit for a card that states none. The lowest shutdown temperature known to us is 91 C.
const FALLBACK_LIMIT_C: i32 = 89;
/// A desktop that keeps the card this busy is running a game or a render.
const DESKTOP_UTILIZATION_PERCENT: u32 = 50;
/// An idle card has at most a twentieth of its memory in use, or 1 GiB if that is more.
const IDLE_MEMORY: MemoryAllowance = MemoryAllowance {
    one_part_in: 20,
    at_least_mib: 1024,
};
/// An idle desktop may hold a quarter of the memory, or 2 GiB if that is more.
const IDLE_DESKTOP_MEMORY: MemoryAllowance = MemoryAllowance {
    one_part_in: 4,
    at_least_mib: 2048,
};

struct MemoryAllowance {
    one_part_in: u64,
    at_least_mib: u64,
}

/// Why a card that we do not load yet has to be left to someone else, if it has.
pub(crate) fn busy(gpu: &Gpu, usage: &Usage) -> Option<Ending> {
    let used_mib = usage.used_mib.unwrap_or(0);
    let utilization = usage.utilization_percent.unwrap_or(0);
    // Memory that is a NUMA node of the host stays in use after its process has ended.
    let is_left_over = gpu.coherent_memory && usage.utilization_percent == Some(0);
    let detail = match usage.compute_processes.unwrap_or(0) {
        // In a container the list of processes can be empty, and only the memory shows a user.
        0 if used_mib > idle_memory_mib(gpu) && !is_left_over => {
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

fn idle_memory_mib(gpu: &Gpu) -> u64 {
    let allowance = if gpu.desktop {
        IDLE_DESKTOP_MEMORY
    } else {
        IDLE_MEMORY
    };
    (gpu.memory_mib / allowance.one_part_in).max(allowance.at_least_mib)
}

/// Why our own test of a card has to stop, if it has.
pub(crate) fn must_stop(gpu: &Gpu, reading: &Reading) -> Option<Ending> {
    if let Some(ending) = too_hot(gpu, reading) {
        return Some(ending);
    }
    // NVML may give the host's process ids, so our worker can be told from others only by count.
    let processes = reading.usage?.compute_processes?;
    let detail = "another process began to use it, so the test gave it up";
    (processes > 1).then(|| Ending::new(Kind::Busy, detail))
}

/// Why a card is too hot for any load, if it is.
///
/// The load stops at any limit. But the card is blamed, with `TooHot`, only on its own evidence: a
/// temperature past a limit that it states, or its flags for throttling.
pub(crate) fn too_hot(gpu: &Gpu, reading: &Reading) -> Option<Ending> {
    let celsius = reading.temperature_c?;
    let reasons = reading.throttle_reasons.unwrap_or(0);
    let is_slowed = reasons & (HARDWARE_SLOWDOWN | THERMAL_SLOWDOWN) != 0;
    let is_throttled = is_slowed || reasons & THERMAL_CAP != 0;

    let mut headroom = Headroom::of(gpu, reading);
    // A target may lie just below the slowdown, and a sound card swings about its target.
    if gpu.target_c.is_some() && headroom.to_shutdown_c.is_some() && !is_slowed {
        headroom.to_slowdown_c = None;
    }
    let degrees_left = headroom.to_stop_c();

    let stopped = format!("the guard stopped the load at {celsius} C");
    let ending = if degrees_left.is_some_and(|degrees| degrees <= 0) {
        match headroom.margin_c {
            None => Ending::new(Kind::TooHot, stopped),
            Some(margin) => stopped_by_margin(&stopped, margin, is_throttled),
        }
    } else if let Some(memory_c) = overheated_memory_c(gpu, reading) {
        let detail = format!("{stopped}, with its memory at {memory_c} C");
        Ending::new(Kind::TooHot, detail)
    } else if degrees_left.is_some() || celsius < FALLBACK_LIMIT_C {
        return None;
    } else if is_slowed {
        Ending::new(Kind::TooHot, stopped)
    } else {
        Ending::new(
            Kind::NoTelemetry,
            format!("the card states no thermal limit, so the load was stopped at {celsius} C"),
        )
    };
    Some(Ending {
        temperature_c: Some(celsius),
        ..ending
    })
}

fn stopped_by_margin(stopped: &str, margin_c: i32, is_throttled: bool) -> Ending {
    let detail = format!("{stopped}, with a T.Limit of {margin_c} C");
    if is_throttled {
        return Ending::new(Kind::TooHot, detail);
    }
    Ending::new(
        Kind::NoTelemetry,
        detail + ", though the card showed no throttling",
    )
}

/// The memory's temperature, if it is far past the card's maximum.
fn overheated_memory_c(gpu: &Gpu, reading: &Reading) -> Option<i32> {
    let memory_c = reading.memory_temperature_c?;
    let limit_c = gpu.memory_max_c?.saturating_add(ABOVE_MEMORY_MAX_C);
    (memory_c >= limit_c).then_some(memory_c)
}

/// The degrees that are left to each of a card's limits, in one reading.
struct Headroom {
    to_slowdown_c: Option<i32>,
    to_shutdown_c: Option<i32>,
    /// The T.Limit that they were worked out from, which may follow any of the card's sensors.
    /// It is absent if they come from the core's temperature.
    margin_c: Option<i32>,
}

impl Headroom {
    fn of(gpu: &Gpu, reading: &Reading) -> Self {
        let between = |high: Option<i32>, low: Option<i32>| Some(high?.saturating_sub(low?));
        let by_margin = Self {
            to_slowdown_c: between(reading.margin_c, gpu.slowdown_margin_c),
            to_shutdown_c: between(reading.margin_c, gpu.shutdown_margin_c),
            margin_c: reading.margin_c,
        };
        if by_margin.to_stop_c().is_some() {
            return by_margin;
        }
        Self {
            to_slowdown_c: between(gpu.slowdown_c, reading.temperature_c),
            to_shutdown_c: between(gpu.shutdown_c, reading.temperature_c),
            margin_c: None,
        }
    }

    /// The degrees that are left until the load has to stop, unless the card states no limit.
    fn to_stop_c(&self) -> Option<i32> {
        let short_of_shutdown = self
            .to_shutdown_c
            .map(|degrees| degrees.saturating_sub(BELOW_SHUTDOWN_C));
        let limits = [self.to_slowdown_c, short_of_shutdown];
        limits.into_iter().flatten().min()
    }
}

/// Says how long a load may go on after each reading, if no other comes. NVML pauses while a
/// node's cards start up or close down, and a card that is cool, or level, can wait that out.
#[derive(Default)]
pub(crate) struct ShelfLife {
    recent_degrees_left: VecDeque<i32>,
}

impl ShelfLife {
    /// Takes in a card's newest reading, and says how long it is good for.
    pub(crate) fn after(&mut self, gpu: &Gpu, reading: &Reading) -> Duration {
        let to_fallback_c = reading
            .temperature_c
            .map_or(0, |celsius| FALLBACK_LIMIT_C.saturating_sub(celsius));
        let left_c = Headroom::of(gpu, reading)
            .to_stop_c()
            .unwrap_or(to_fallback_c);
        self.recent_degrees_left.push_back(left_c);
        if self.recent_degrees_left.len() > LEVEL_READINGS {
            self.recent_degrees_left.pop_front();
        }

        let shortest = if self.is_level(left_c) {
            BLIND_WHEN_LEVEL
        } else {
            SHORTEST_BLIND
        };
        let seconds_to_limit = (left_c / WORST_RISE_C_A_SECOND).max(0);
        Duration::from_secs(seconds_to_limit as u64).clamp(shortest, LONGEST_BLIND)
    }

    fn is_level(&self, left_c: i32) -> bool {
        let recent = &self.recent_degrees_left;
        let is_near = |before: &i32| before.saturating_sub(left_c) <= LEVEL_WITHIN_C;
        recent.len() == LEVEL_READINGS && recent.iter().all(is_near)
    }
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
        let mut shelf_life = ShelfLife::default();
        let mut seconds = |celsius| {
            shelf_life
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

    /// How the guard ends the test of a card with these limits on T.Limit, whose core is cool.
    fn at_margin(
        (slowdown_margin_c, shutdown_margin_c): (i32, i32),
        target_c: Option<i32>,
        margin: i32,
        reasons: u64,
    ) -> Option<Kind> {
        let gpu = Gpu {
            slowdown_margin_c: Some(slowdown_margin_c),
            shutdown_margin_c: Some(shutdown_margin_c),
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
