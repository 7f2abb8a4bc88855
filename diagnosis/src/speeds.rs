//! How fast a card was, beside its rating and the others of its model.

use std::collections::HashMap;

use fleet_proto::stress::Purpose;
use fleet_proto::{Test, ratings};

use crate::rules::median;
use crate::{Attempt, Speed, Speeds, Target};

/// A launch has to be this many times as long as an empty one, or its speed is mostly that of launching.
const LAUNCH_TIMES_EMPTY: f64 = 100.0;
/// The same, for an agent that does not time an empty launch.
const SHORTEST_ROUND_NS: u64 = 10_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Measure {
    Memory,
    Fp32,
    Tensor,
    Pcie,
    Peer,
}

fn computes_for_long_enough(attempt: &Attempt, tally: &fleet_proto::Tally) -> bool {
    match attempt
        .coverage
        .as_ref()
        .and_then(|coverage| coverage.empty_launch_ns)
    {
        Some(empty_ns) => {
            tally.busy_ns as f64 >= LAUNCH_TIMES_EMPTY * f64::from(empty_ns) * tally.launches as f64
        }
        None => tally.busy_ns / tally.rounds.max(1) >= SHORTEST_ROUND_NS,
    }
}

/// In GB/s or GFLOP/s.
fn of_test(card: &Target<'_>, test: Test) -> Option<f64> {
    let attempt = card.attempt(Purpose::First)?;
    let tally = attempt.tally(test).filter(|tally| tally.busy_ns > 0)?;
    let work = match test {
        Test::March | Test::Copy => tally.bytes_moved,
        _ if computes_for_long_enough(attempt, tally) => tally.flops,
        _ => return None,
    };
    (work > 0).then(|| work as f64 / tally.busy_ns as f64)
}

/// The fastest, since which cards lie near each other depends on the box.
fn of_best_link(card: &Target<'_>) -> Option<f64> {
    let is_own = |devices: &[String]| devices.contains(&card.id);
    let plain = card
        .node
        .plain_links
        .iter()
        .filter(|link| is_own(&link.devices));
    let whole = card
        .node
        .attempts
        .iter()
        .filter(|it| it.is_of_link() && is_own(&it.task.devices) && it.is_clean());
    let speeds = plain
        .map(|link| link.gb_per_s)
        .chain(whole.map(|attempt| crate::device::link(attempt).gb_per_s));
    speeds.flatten().reduce(f64::max)
}

impl Measure {
    /// In the order of the report's fields.
    const ALL: [Self; 5] = [
        Self::Memory,
        Self::Fp32,
        Self::Tensor,
        Self::Pcie,
        Self::Peer,
    ];

    /// The test that gives it.
    pub fn test(self) -> Test {
        match self {
            Self::Memory => Test::March,
            Self::Fp32 => Test::Matmul,
            Self::Tensor => Test::TensorFp16,
            Self::Pcie => Test::Copy,
            Self::Peer => Test::Peer,
        }
    }

    pub fn unit(self) -> &'static str {
        if matches!(self, Self::Fp32 | Self::Tensor) {
            "GFLOP/s"
        } else {
            "GB/s"
        }
    }

    pub fn of(self, card: &Target<'_>) -> Option<f64> {
        card.gpu.as_ref()?;
        if self == Self::Peer {
            of_best_link(card)
        } else {
            of_test(card, self.test())
        }
    }

    pub fn rating(self, card: &Target<'_>) -> Option<f64> {
        let gpu = card.gpu.as_ref()?;
        let sms = || Some(card.attempt(Purpose::First)?.coverage.as_ref()?.units);
        let health = card.health();
        match self {
            Self::Memory => gpu.rated_memory_gb_per_s().map(f64::from),
            Self::Fp32 => gpu.rated_fp32_gflop_per_s(sms()?),
            Self::Tensor => gpu.rated_tensor_gflop_per_s(sms()?),
            // Its copies go over C2C.
            Self::Pcie if gpu.coherent_memory => None,
            Self::Pcie => Some(ratings::pcie_gb_per_s(
                health.pcie_max_generation?,
                health.pcie_max_width?,
            )),
            Self::Peer => gpu
                .rated_nvlinks()
                .map(|links| ratings::nvlink_gb_per_s(gpu.target(), links)),
        }
    }
}

/// The median speeds of each model that a run has more than one of.
pub struct Medians<'a>(HashMap<(&'a str, Measure), f64>);

impl<'a> Medians<'a> {
    pub fn of(cards: &'a [Target<'_>]) -> Self {
        let mut all = HashMap::<_, Vec<_>>::new();
        for card in cards {
            for measure in Measure::ALL {
                all.entry((card.model(), measure))
                    .or_default()
                    .extend(measure.of(card));
            }
        }
        let several = all.into_iter().filter(|(_, speeds)| speeds.len() > 1);
        Self(
            several
                .filter_map(|(key, speeds)| Some((key, median(speeds)?)))
                .collect(),
        )
    }

    /// A card's entry in the report.
    pub fn beside(&self, card: &'a Target<'_>) -> Option<Box<Speeds>> {
        let rounded = |speed: f64| ((10.0 * speed).round() / 10.0) as f32;
        let all = Measure::ALL.map(|measure| {
            Some(Speed {
                measured: rounded(measure.of(card)?),
                rated: measure.rating(card).map(rounded),
                peers: self.0.get(&(card.model(), measure)).copied().map(rounded),
            })
        });
        let [
            memory_gb_per_s,
            fp32_gflop_per_s,
            tensor_gflop_per_s,
            pcie_gb_per_s,
            peer_gb_per_s,
        ] = all;
        let speeds = Speeds {
            memory_gb_per_s,
            fp32_gflop_per_s,
            tensor_gflop_per_s,
            pcie_gb_per_s,
            peer_gb_per_s,
        };
        all.iter().any(Option::is_some).then(|| Box::new(speeds))
    }
}
