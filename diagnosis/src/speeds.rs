//! How fast a card was, beside its rating and the other cards of its model.

use std::collections::HashMap;

use fleet_proto::stress::Purpose;
use fleet_proto::{Tally, Test, ratings};

use crate::device::{self, rounded};
use crate::rules::median;
use crate::{Attempt, LinkSummary, Speed, Speeds, Target};

/// A launch has to take this many times as long as an empty one, or it mostly measures launching.
const LEAST_TIMES_AN_EMPTY_LAUNCH: f64 = 100.0;
/// A round has to take this long instead, if the agent did not time an empty launch.
const SHORTEST_ROUND_NS: u64 = 10_000_000;

/// One of a card's speeds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Measure {
    Memory,
    Fp32,
    Tensor,
    /// Copies with the host.
    Pcie,
    /// Copies with another card.
    Peer,
}

impl Measure {
    const ALL: [Self; 5] = [
        Self::Memory,
        Self::Fp32,
        Self::Tensor,
        Self::Pcie,
        Self::Peer,
    ];

    /// The test that measures it.
    pub(crate) fn test(self) -> Test {
        match self {
            Self::Memory => Test::March,
            Self::Fp32 => Test::Matmul,
            Self::Tensor => Test::TensorFp16,
            Self::Pcie => Test::Copy,
            Self::Peer => Test::Peer,
        }
    }

    /// The unit of [`Self::of`] and [`Self::rating`].
    pub(crate) fn unit(self) -> &'static str {
        match self {
            Self::Fp32 | Self::Tensor => "GFLOP/s",
            Self::Memory | Self::Pcie | Self::Peer => "GB/s",
        }
    }

    /// What a card reached in its first test. `None` for a host, or without a sound measurement.
    pub(crate) fn of(self, card: &Target<'_>) -> Option<f64> {
        card.gpu.as_ref()?;
        if self == Self::Peer {
            return fastest_link(card);
        }
        let first = card.attempt(Purpose::First)?;
        let tally = first.tally(self.test())?;
        let work = match self {
            Self::Memory | Self::Pcie | Self::Peer => tally.bytes_moved,
            Self::Fp32 | Self::Tensor if computes_for_long_enough(first, tally) => tally.flops,
            Self::Fp32 | Self::Tensor => return None,
        };
        (work > 0 && tally.busy_ns > 0).then(|| work as f64 / tally.busy_ns as f64)
    }

    /// The peak that the card is built for, if that is known.
    pub(crate) fn rating(self, card: &Target<'_>) -> Option<f64> {
        let gpu = card.gpu.as_ref()?;
        let sms = || Some(card.attempt(Purpose::First)?.coverage.as_ref()?.units);
        match self {
            Self::Memory => gpu.rated_memory_gb_per_s().map(f64::from),
            Self::Fp32 => gpu.rated_fp32_gflop_per_s(sms()?),
            Self::Tensor => gpu.rated_tensor_gflop_per_s(sms()?),
            // A superchip's copies go over C2C.
            Self::Pcie if gpu.coherent_memory => None,
            Self::Pcie => {
                let health = card.health();
                let generation = health.pcie_max_generation?;
                Some(ratings::pcie_gb_per_s(generation, health.pcie_max_width?))
            }
            Self::Peer => Some(ratings::nvlink_gb_per_s(gpu.target(), gpu.rated_nvlinks()?)),
        }
    }
}

fn computes_for_long_enough(attempt: &Attempt, tally: &Tally) -> bool {
    let coverage = attempt.coverage.as_ref();
    match coverage.and_then(|coverage| coverage.empty_launch_ns) {
        Some(empty_ns) => {
            let shortest_launch_ns = LEAST_TIMES_AN_EMPTY_LAUNCH * f64::from(empty_ns);
            tally.busy_ns as f64 >= shortest_launch_ns * tally.launches as f64
        }
        None => tally.busy_ns / tally.rounds.max(1) >= SHORTEST_ROUND_NS,
    }
}

/// Only a card's fastest link can be compared, since the others depend on how its node is wired.
fn fastest_link(card: &Target<'_>) -> Option<f64> {
    let speed_if_own = |link: &LinkSummary| {
        if link.ends.contains(&card.id) {
            device::link_gb_per_s(link)
        } else {
            None
        }
    };
    let of_plain_links = card.node.plain_links.iter().filter_map(speed_if_own);
    let attempts = card.node.attempts.iter();
    let clean_links = attempts.filter(|attempt| attempt.is_of_link() && attempt.is_clean());
    let of_other_links = clean_links.filter_map(|attempt| speed_if_own(&attempt.link_summary()?));
    of_plain_links.chain(of_other_links).reduce(f64::max)
}

/// The median speeds of each model that a run has more than one card of.
pub(crate) struct Medians<'a>(HashMap<(&'a str, Measure), f64>);

impl<'a> Medians<'a> {
    pub(crate) fn of(cards: &'a [Target<'_>]) -> Self {
        let mut speeds = HashMap::<_, Vec<_>>::new();
        for card in cards {
            for measure in Measure::ALL {
                let of_model = speeds.entry((card.model(), measure)).or_default();
                of_model.extend(measure.of(card));
            }
        }
        let medians = speeds
            .into_iter()
            .filter(|(_, speeds)| speeds.len() > 1)
            .filter_map(|(key, speeds)| Some((key, median(speeds)?)));
        Self(medians.collect())
    }

    /// A card's speeds for the report, if any was measured.
    pub(crate) fn speeds_of(&self, card: &'a Target<'_>) -> Option<Box<Speeds>> {
        let shown = |speed: f64| rounded(speed, 1) as f32;
        let speed = |measure: Measure| {
            Some(Speed {
                measured: shown(measure.of(card)?),
                rated: measure.rating(card).map(shown),
                peers: self.0.get(&(card.model(), measure)).copied().map(shown),
            })
        };
        let speeds = Speeds {
            memory_gb_per_s: speed(Measure::Memory),
            fp32_gflop_per_s: speed(Measure::Fp32),
            tensor_gflop_per_s: speed(Measure::Tensor),
            pcie_gb_per_s: speed(Measure::Pcie),
            peer_gb_per_s: speed(Measure::Peer),
        };
        let has_any = speeds.all().iter().any(Option::is_some);
        has_any.then(|| Box::new(speeds))
    }
}
