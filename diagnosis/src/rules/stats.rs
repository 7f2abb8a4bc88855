//! The few statistics that the rules compare cards and nodes with.

/// Among fewer values than this, none is the norm.
const FEWEST_FOR_A_MAJORITY: usize = 3;
/// An outlier lies this many robust standard deviations from the median.
const OUTLYING_DEVIATIONS: f64 = 4.0;
/// Turns a median absolute deviation into the standard deviation of a normal distribution.
const MAD_TO_DEVIATION: f64 = 1.4826;

/// The middle value, or the greater of the two in the middle.
pub(crate) fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

/// The value that more than half of them have, if there are at least three.
pub(crate) fn majority<T: Ord + Clone>(values: impl IntoIterator<Item = T>) -> Option<T> {
    let mut values: Vec<_> = values.into_iter().collect();
    if values.len() < FEWEST_FOR_A_MAJORITY {
        return None;
    }
    values.sort();
    let middle = &values[values.len() / 2];
    let alike = values.iter().filter(|&value| value == middle).count();
    (2 * alike > values.len()).then(|| middle.clone())
}

/// How far from `middle` a value has to lie to be an outlier among `values`.
pub(super) fn outlying_distance(values: &[f64], middle: f64) -> f64 {
    let distances = values.iter().map(|value| (value - middle).abs());
    OUTLYING_DEVIATIONS * MAD_TO_DEVIATION * median(distances.collect()).unwrap_or(0.0)
}
