//! Chooses the heater: tries each load in turn, and keeps the one that draws the most power. Pure.

use std::time::Duration;

/// NVML gives the mean power of the last second, so a load is tried for longer than that.
const TRIAL_TIME: Duration = Duration::from_millis(1500);
const ROUND_TIME: Duration = Duration::from_millis(400);
/// A load that draws this share of the power limit leaves nothing for another to gain.
const ENOUGH_PERCENT: u32 = 97;

/// What keeps the SMs busy.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Work {
    Cublas,
    Tensor,
    Fp32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Load {
    pub name: &'static str,
    pub work: Work,
    /// A memory test runs beside it, on another stream.
    pub sweeps: bool,
}

/// The likeliest first. A product fills the SMs, so a sweep beside it may take more than it gives.
const LOADS: [Load; 5] = [
    Load {
        name: "cublas+memory",
        work: Work::Cublas,
        sweeps: true,
    },
    Load {
        name: "tensor+memory",
        work: Work::Tensor,
        sweeps: true,
    },
    Load {
        name: "cublas",
        work: Work::Cublas,
        sweeps: false,
    },
    Load {
        name: "fp32+memory",
        work: Work::Fp32,
        sweeps: true,
    },
    Load {
        name: "fp32",
        work: Work::Fp32,
        sweeps: false,
    },
];

pub struct Heater {
    power_limit_w: Option<u32>,
    /// With the watts that each drew. A card with no power sensor gives none.
    tried: Vec<(Load, Option<u32>)>,
}

impl Heater {
    pub fn new(power_limit_w: Option<u32>) -> Self {
        Self {
            power_limit_w,
            tried: Vec::new(),
        }
    }

    /// The load of the next round, and how long that is to last. Every card can run fp32.
    pub fn next(&self, can_run: impl Fn(Work) -> bool) -> (Load, Duration) {
        let usable = self
            .tried
            .iter()
            .rev()
            .filter(|(load, _)| can_run(load.work));
        let best = usable.max_by_key(|(_, watts)| *watts);
        let untried = LOADS
            .into_iter()
            .find(|&load| can_run(load.work) && !self.has_tried(load));
        match (best, untried) {
            (Some(&(load, watts)), _) if self.is_enough(watts) => (load, ROUND_TIME),
            (_, Some(load)) => (load, TRIAL_TIME),
            (best, None) => (
                best.map_or(LOADS[LOADS.len() - 1], |&(load, _)| load),
                ROUND_TIME,
            ),
        }
    }

    /// With the card's power at the end of a round of that load.
    pub fn ran(&mut self, load: Load, watts: Option<u32>) {
        if !self.has_tried(load) {
            self.tried.push((load, watts));
        }
    }

    fn has_tried(&self, load: Load) -> bool {
        self.tried.iter().any(|(tried, _)| *tried == load)
    }

    /// With no sensor there is nothing to choose by.
    fn is_enough(&self, watts: Option<u32>) -> bool {
        let enough_w = self
            .power_limit_w
            .map(|limit| limit.saturating_mul(ENOUGH_PERCENT) / 100);
        watts.is_none_or(|watts| enough_w.is_some_and(|enough| watts >= enough))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The loads of six rounds on a 700 W card.
    fn rounds(
        watts: impl Fn(&str) -> Option<u32>,
        can_run: impl Fn(usize, Work) -> bool,
    ) -> String {
        let mut heater = Heater::new(Some(700));
        let names = (0..6).map(|round| {
            let (load, _) = heater.next(|work| can_run(round, work));
            heater.ran(load, watts(load.name));
            load.name
        });
        names.collect::<Vec<_>>().join(" ").replace("+memory", "+")
    }

    #[test]
    fn the_load_that_draws_the_most_is_kept() {
        let watts = |name: &str| Some(if name == "cublas" { 650 } else { 500 });
        assert_eq!(
            rounds(watts, |_, _| true),
            "cublas+ tensor+ cublas fp32+ fp32 cublas"
        );
        assert_eq!(
            rounds(watts, |_, work| work == Work::Fp32),
            "fp32+ fp32 fp32+ fp32+ fp32+ fp32+"
        );
    }

    #[test]
    fn the_search_ends_at_the_power_limit_or_with_no_sensor_and_goes_on_when_cublas_drops_out() {
        assert_eq!(
            rounds(|_| None, |_, work| work != Work::Cublas),
            ["tensor+"; 6].join(" ")
        );
        let until_round_two = |round, work| work != Work::Cublas || round < 2;
        assert_eq!(
            rounds(|_| Some(690), until_round_two),
            "cublas+ cublas+ tensor+ tensor+ tensor+ tensor+"
        );
    }
}
