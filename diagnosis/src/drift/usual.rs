//! The arithmetic of one figure of a baseline.
//!
//! A change is positive when it is for the worse. It is in percent for a speed, and otherwise in
//! the figure's own unit.

use fleet_proto::Usual;
use fleet_proto::usual::Figure;

use crate::{FigureName, FigureState};

/// A figure is judged once it has been learnt from this many runs.
pub const FEWEST_BASELINE_RUNS: u32 = 5;
/// After this many it stays as it is, so that a slow drift cannot drag it along.
const MOST_RUNS: u32 = 12;
/// A figure has drifted once this many runs in a row were beyond its limit. In a large fleet, two
/// unrelated bad runs in a row would come every week.
const STRIKES_OF_A_DRIFT: u32 = 3;
/// The limit is this many of the card's own standard deviations...
const DEVIATIONS: f32 = 3.0;
/// ...and this many more, divided by the number of runs, since few runs may hide the scatter.
const DEVIATIONS_FOR_FEW_RUNS: f32 = 15.0;

pub(super) fn is_speed(figure: Figure) -> bool {
    FigureName::of(figure).is_some_and(FigureName::is_speed)
}

/// Where a figure stood after the run that left it.
pub(crate) fn state_of(usual: &Usual) -> FigureState {
    match usual.strikes {
        STRIKES_OF_A_DRIFT.. => FigureState::Drifted,
        1.. => FigureState::Watched,
        0 if usual.runs < FEWEST_BASELINE_RUNS => FigureState::Learning,
        0 => FigureState::Steady,
    }
}

/// The change from what is usual to `value`.
pub(super) fn worse_by(usual: &Usual, value: f32) -> f32 {
    if is_speed(usual.figure()) {
        100.0 * (1.0 - value / usual.mean)
    } else {
        value - usual.mean
    }
}

/// What `value` was before a change.
pub(super) fn without_change(figure: Figure, value: f32, worse_by: f32) -> f32 {
    if is_speed(figure) {
        value / (1.0 - worse_by / 100.0)
    } else {
        value - worse_by
    }
}

/// The largest change that is no strike. It is at least `least`, however steady the card has been.
///
/// A figure that has drifted has to come halfway back, or its finding would come and go.
pub(super) fn limit(usual: &Usual, least: f32) -> f32 {
    let one_deviation = worse_by(usual, usual.mean + usual.deviation).abs();
    let deviations = DEVIATIONS + DEVIATIONS_FOR_FEW_RUNS / usual.runs as f32;
    let limit = least.max(deviations * one_deviation);
    match state_of(usual) {
        FigureState::Drifted => limit / 2.0,
        _ => limit,
    }
}

pub(super) fn unlearnt(figure: Figure) -> Usual {
    Usual {
        figure: figure.into(),
        ..Usual::default()
    }
}

/// Takes one more run into the mean and the deviation, by Welford's method.
pub(super) fn learn(usual: &mut Usual, value: f32) {
    if usual.runs >= MOST_RUNS || !value.is_finite() {
        return;
    }
    let runs_before = usual.runs as f32;
    let squares_before = usual.deviation.powi(2) * (runs_before - 1.0).max(0.0);
    let distance = value - usual.mean;
    usual.runs += 1;
    usual.mean += distance / usual.runs as f32;
    let squares = squares_before + distance * (value - usual.mean);
    usual.deviation = (squares.max(0.0) / runs_before.max(1.0)).sqrt();
}
