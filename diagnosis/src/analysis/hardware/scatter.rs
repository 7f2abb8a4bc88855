//! Measures how much ordinary nodes differ from each other.

use super::Tally;

/// A node shows how far chance scatters the nodes if its failures have this variance, ...
const LEAST_VARIANCE: f64 = 2.0;
/// ... and there are this many such nodes.
const FEWEST_NODES: usize = 8;
/// The median of the square of a standard normal variable, ...
const MEDIAN_SQUARE: f64 = 0.455;
/// ... and the relative error of that median among n, times the root of n.
const MEDIAN_SQUARE_ERROR: f64 = 2.3;
/// A scatter counts only if it is more than this many of those errors above 1.
const ERRORS_ALLOWED: f64 = 3.0;

/// How many times more the middling nodes differ from each other than chance would make them.
///
/// It is 1 unless runs are tied in ways that the table does not show, as retries are in a table
/// with no times. It goes by medians, so that a few bad nodes do not raise it.
pub(super) fn among(nodes: Vec<Tally>) -> f64 {
    let standard_score = |tally: Tally| {
        let variance = tally.expected * (1.0 - tally.expected / tally.witnesses as f64);
        (variance >= LEAST_VARIANCE).then(|| (tally.seen - tally.expected) / variance.sqrt())
    };
    let scores: Vec<f64> = nodes.into_iter().filter_map(standard_score).collect();
    if scores.len() < FEWEST_NODES {
        return 1.0;
    }
    let middle = median(scores.clone());
    let squares = scores.iter().map(|score| (score - middle).powi(2));
    let measured = median(squares.collect()) / MEDIAN_SQUARE;
    let by_chance = 1.0 + ERRORS_ALLOWED * MEDIAN_SQUARE_ERROR / (scores.len() as f64).sqrt();
    if measured > by_chance { measured } else { 1.0 }
}

/// The lower median of at least one figure.
fn median(mut figures: Vec<f64>) -> f64 {
    let middle = (figures.len() - 1) / 2;
    *figures.select_nth_unstable_by(middle, f64::total_cmp).1
}
