//! Rates of failure, as a report gives them.

use fleet_proto::outcome::Result as RunResult;

use super::stats::Count;
use super::table::{Order, Table};
use crate::Rate;

/// How many values of each factor are listed.
const RATES_A_FACTOR: usize = 12;
/// A share under this rounds to one digit of percent, and is given a decimal.
const SMALL_SHARE: f64 = 0.095;

/// A count in words: "12 of 20 failed (60%, between 39% and 78%)".
pub(crate) fn counted(count: Count) -> String {
    let interval = count.interval();
    format!(
        "{} of {} failed ({}, between {} and {})",
        count.failed,
        count.runs,
        percent(count.rate()),
        percent(interval.low),
        percent(interval.high)
    )
}

fn percent(share: f64) -> String {
    let decimals = usize::from(share > 0.0 && share < SMALL_SHARE);
    format!("{:.decimals$}%", 100.0 * share)
}

/// Each factor's values, those that most surely fail often first.
pub(crate) fn rates(table: &Table) -> Vec<Rate> {
    let mut by_mark = vec![Count::default(); table.labels.len()];
    for run in table.finished_runs() {
        let one = Count::of_one(table.result(run) != RunResult::Pass);
        for &mark in table.marks_of(run) {
            by_mark[mark as usize] += one;
        }
    }
    let mut rates = Vec::new();
    // A number's falling axis would repeat its rising one.
    for axis in table.axes.iter().filter(|axis| axis.order != Order::AtMost) {
        let mut of_axis = Vec::new();
        for mark in axis.marks.clone() {
            let count = by_mark[mark as usize];
            if count.runs > 0 {
                of_axis.push(rate(&axis.name, table.label(mark), count));
            }
        }
        of_axis.sort_by(|left, right| right.low.total_cmp(&left.low));
        rates.extend(of_axis.into_iter().take(RATES_A_FACTOR));
    }
    rates
}

fn rate(factor: &str, value: &str, count: Count) -> Rate {
    let to_four_decimals = |share: f64| (1e4 * share).round() / 1e4;
    let interval = count.interval();
    Rate {
        factor: factor.into(),
        value: value.into(),
        runs: count.runs,
        failed: count.failed,
        low: to_four_decimals(interval.low),
        high: to_four_decimals(interval.high),
    }
}
