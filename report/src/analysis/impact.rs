//! What a fault has cost, and when it showed.

use fleet_diagnosis::Impact;
use fleet_proto::text::count;

use super::{figure, times};
use crate::wording::comma_list;

/// "189 GPU-hours lost", if that is known.
pub(crate) fn gpu_hours(impact: &Impact) -> Option<String> {
    Some(format!("{} GPU-hours lost", figure(impact.gpu_hours_lost?)))
}

/// "263 failed runs".
pub(crate) fn failed_runs(impact: &Impact) -> String {
    count(impact.failed_runs, "failed run")
}

/// The times that are known, each after its label.
pub(crate) fn times(impact: &Impact) -> Vec<(&'static str, String)> {
    let labelled = [("began", &impact.began), ("last seen", &impact.last_seen)];
    labelled
        .into_iter()
        .filter_map(|(label, time)| Some((label, times::readable(time.as_ref()?))))
        .collect()
}

/// "189 GPU-hours lost in 263 failed runs."
pub(crate) fn cost(impact: &Impact) -> String {
    match gpu_hours(impact) {
        Some(lost) => format!("{lost} in {}.", failed_runs(impact)),
        None => format!("{}.", failed_runs(impact)),
    }
}

/// "Began day 3, last seen day 20." `None` without times.
pub(crate) fn period(impact: &Impact) -> Option<String> {
    let times = times(impact).into_iter();
    let list = comma_list(times.map(|(label, time)| format!("{label} {time}")));
    let (initial, rest) = list.split_at_checked(1)?;
    Some(format!("{}{rest}.", initial.to_uppercase()))
}

/// The cost and the period, on one line.
pub(crate) fn in_full(impact: &Impact) -> String {
    match period(impact) {
        Some(period) => format!("{} {period}", cost(impact)),
        None => cost(impact),
    }
}
