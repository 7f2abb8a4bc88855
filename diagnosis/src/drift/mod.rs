//! Compares each card with its own past.
//!
//! A card has a [`Baseline`] for each set of conditions that it has been tested under. A run is
//! weighed against the baseline that the last like run left, and leaves the next one. Every one of
//! them is stored, so a run can be judged again.
//!
//! `sample` takes the figures and the conditions from a run, `peers` finds the change that cards
//! share, and `usual` is the arithmetic of one figure.

mod peers;
mod sample;
#[cfg(test)]
mod series;
#[cfg(test)]
mod tests;
mod usual;

use fleet_proto::usual::Figure;
use fleet_proto::{Baseline, Usual};

use self::peers::{Peers, Shared};
pub(crate) use self::sample::Sample;
pub use self::sample::{WantedBaseline, baselines_wanted};
pub use self::usual::FEWEST_BASELINE_RUNS;
pub(crate) use self::usual::state_of;
use crate::{ComparedFigure, FigureName, FigureState, Trend};

/// A card beside others of its node has to be this much hotter than it was.
const LEAST_DRIFT_C: f32 = 8.0;
/// With no other card of its node, nothing measures the room, and it has to be this much hotter.
const LEAST_DRIFT_ALONE_C: f32 = 14.0;
/// Sound cards' speeds vary by this much, however tight a suite's threshold is.
const LEAST_DRIFT_PERCENT: f32 = 3.0;
/// The median of fewer peers than this is too unsteady to correct a baseline by.
const PEERS_TO_CORRECT_BY: usize = 3;

/// Weighs the cards of one run, and gives a trend for each.
///
/// `slower_percent` is the suite's threshold for comparing a card with others. A card differs less
/// from itself than from others, so half of that counts here.
pub(crate) fn weigh(samples: &[Sample<'_>], slower_percent: u32) -> Vec<Trend> {
    let peers = Peers::of(samples);
    let least_percent = (slower_percent as f32 / 2.0).max(LEAST_DRIFT_PERCENT);
    let weigh_card = |sample| {
        let card = Card {
            sample,
            peers: &peers,
            least_percent,
        };
        card.trend()
    };
    samples.iter().map(weigh_card).collect()
}

/// One card of a run, with what it is weighed by.
struct Card<'a> {
    sample: &'a Sample<'a>,
    peers: &'a Peers<'a>,
    least_percent: f32,
}

impl Card<'_> {
    fn trend(&self) -> Trend {
        let mut usuals = self.carried_over();
        let mut figures = Vec::new();
        let mut untypical = Vec::new();
        for usual in &mut usuals {
            let Some(mut compared) = self.compare(usual) else {
                continue;
            };
            let is_a_strike = compared.unexplained() > compared.limit;
            usual.strikes = if is_a_strike {
                usual.strikes.saturating_add(1)
            } else {
                0
            };
            compared.state = state_of(usual);

            // A run that is even halfway to a limit is not learnt from, or a drift would widen it.
            let uncorrected = compared.worse_by - self.correction(usual.figure()).unwrap_or(0.0);
            if uncorrected > compared.limit / 2.0 {
                untypical.push(usual.figure());
            }
            figures.push(compared.rounded());
        }
        if usuals.iter().all(|usual| usual.strikes == 0) {
            self.learn(&mut usuals, &untypical);
        }
        if self.sample.has_new_software() {
            self.shift_to_new_software(&mut usuals);
        }
        figures.shrink_to_fit();
        usuals.shrink_to_fit();
        Trend {
            device: self.sample.device.into(),
            baseline: crate::baseline_id(self.sample.conditions),
            figures,
            next: Baseline {
                conditions: self.sample.conditions,
                software: self.sample.software,
                figures: usuals,
            },
        }
    }

    /// What the last like run left, as far as it still holds.
    ///
    /// A new driver may change any speed. Unless enough peers show by how much, it is learnt again.
    /// One that had drifted before is kept, or an upgrade would excuse it.
    fn carried_over(&self) -> Vec<Usual> {
        let Some(baseline) = self.sample.baseline else {
            return Vec::new();
        };
        let still_holds = |usual: &&Usual| {
            !self.sample.has_new_software()
                || state_of(usual) == FigureState::Drifted
                || !usual::is_speed(usual.figure())
                || self.correction(usual.figure()).is_some()
        };
        let figures = baseline.figures.iter();
        figures.filter(still_holds).copied().collect()
    }

    /// `None` if the figure is not one that is judged, was not measured, or is still being learnt.
    fn compare(&self, usual: &Usual) -> Option<ComparedFigure> {
        let figure = usual.figure();
        let name = FigureName::of(figure)?;
        let measured = self.sample.value(figure)?;
        if usual.runs < FEWEST_BASELINE_RUNS {
            return None;
        }

        let shared = self.peers.shared(self.sample, figure);
        let has_neighbours = shared.is_some_and(|shared| shared.is_of_its_node);
        let least = match (name.is_speed(), has_neighbours) {
            (true, true) => self.least_percent,
            (true, false) => 2.0 * self.least_percent,
            (false, true) => LEAST_DRIFT_C,
            (false, false) => LEAST_DRIFT_ALONE_C,
        };
        // Peers that have improved make no card look worse.
        let mut explained = shared.map_or(0.0, |shared| shared.worse_by).max(0.0);
        if !name.is_speed() {
            explained = explained.max(self.heat_explained(usual, shared));
        }

        Some(ComparedFigure {
            name,
            measured,
            usual: usual.mean,
            runs: usual.runs,
            worse_by: usual::worse_by(usual, measured),
            explained,
            limit: usual::limit(usual, least),
            state: state_of(usual),
        })
    }

    /// The degrees that a higher power explains, and a warmer start if few neighbours show the room.
    fn heat_explained(&self, usual_peak: &Usual, shared: Option<Shared>) -> f32 {
        let now_and_usual = |figure| {
            let usual = self.sample.usual(figure)?;
            Some((self.sample.value(figure)?, usual.mean))
        };
        let Some((coolest_c, usual_coolest_c)) = now_and_usual(Figure::CoolestTemperatureC) else {
            return 0.0;
        };
        let shows_room =
            |shared: Shared| shared.is_of_its_node && shared.peers >= PEERS_TO_CORRECT_BY;
        let warmer_start_c = if shared.is_some_and(shows_room) {
            0.0
        } else {
            coolest_c - usual_coolest_c
        };
        let usual_rise_c = usual_peak.mean - usual_coolest_c;
        let more_power = now_and_usual(Figure::HeatingPowerW)
            .map_or(0.0, |(watts, usual_watts)| watts / usual_watts - 1.0);
        warmer_start_c.max(0.0) + (usual_rise_c * more_power).max(0.0)
    }

    /// The change that enough of its peers share for a baseline to be corrected by it.
    fn correction(&self, figure: Figure) -> Option<f32> {
        let is_steady = |shared: &Shared| shared.peers >= PEERS_TO_CORRECT_BY;
        let shared = self.peers.shared(self.sample, figure).filter(is_steady)?;
        Some(shared.worse_by)
    }

    /// Learns each figure as it would have been without what the peers share. So a warm day does
    /// not widen the limit, and a card that is fitted in winter is not blamed for the summer.
    fn learn(&self, usuals: &mut Vec<Usual>, untypical: &[Figure]) {
        for &(figure, measured) in &self.sample.values {
            // The speeds are learnt from the same runs, and so are the figures of heat.
            let is_alike = |other: &Figure| usual::is_speed(*other) == usual::is_speed(figure);
            if untypical.iter().any(is_alike) {
                continue;
            }
            let known = usuals.iter().position(|usual| usual.figure() == figure);
            let position = known.unwrap_or_else(|| {
                usuals.push(usual::unlearnt(figure));
                usuals.len() - 1
            });
            let shared = self.correction(figure).unwrap_or(0.0);
            let corrected = usual::without_change(figure, measured, shared);
            usual::learn(&mut usuals[position], corrected);
        }
    }

    /// Moves each speed by what the new software did to the peers.
    fn shift_to_new_software(&self, usuals: &mut [Usual]) {
        for usual in usuals {
            if usual::is_speed(usual.figure())
                && let Some(percent_lost) = self.correction(usual.figure())
            {
                usual.mean *= 1.0 - percent_lost / 100.0;
            }
        }
    }
}
