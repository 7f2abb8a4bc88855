//! Failure rates by factor, each with its interval, and the trials of an experiment.

use fleet_diagnosis::{Rate, Report, Trial};
use fleet_proto::text::{count, printable};
use maud::{Markup, html};

use super::analysis::standing_link;
use super::table;
use crate::analysis::standing::{RATES_CAVEAT, Standings};
use crate::wording;

const MOST_TRIALS: usize = 1000;

/// The rates of one factor, such as `node`, with one rate for each of its values.
struct Factor<'a> {
    name: &'a str,
    rates: &'a [Rate],
    /// A finding says that the failures follow this factor.
    is_followed: bool,
}

/// The factors worth a table, with those that the failures follow first.
fn factors(report: &Report) -> Vec<Factor<'_>> {
    let mut factors = Vec::new();
    for rates in report
        .rates
        .chunk_by(|left, right| left.factor == right.factor)
    {
        let name = &rates[0].factor;
        let mut findings = report.findings.iter();
        let is_followed = findings.any(|finding| finding.follows.contains(name));
        factors.push(Factor {
            name,
            rates,
            is_followed,
        });
    }
    // A factor with one value compares nothing, so it is shown only if there is no better one.
    if factors.iter().any(|factor| factor.rates.len() > 1) {
        factors.retain(|factor| factor.rates.len() > 1 || factor.is_followed);
    }
    factors.sort_by_key(|factor| !factor.is_followed);
    factors
}

fn rate_row(rate: &Rate, standings: Option<&Standings<'_>>) -> Markup {
    let standing = standings.and_then(|standings| standings.of_rate(rate));
    let percent = 100.0 * f64::from(rate.failed) / f64::from(rate.runs.max(1));
    let bar_start = 100.0 * rate.low;
    let bar_width = 100.0 * rate.high - bar_start;
    html! {
        tr {
            td {
                (printable(&rate.value))
                @if let Some(standing) = standing { " " small { (standing_link(standing)) } }
            }
            td { (rate.failed) " of " (rate.runs) }
            td {
                div.interval {
                    span style=(format!("left:{bar_start:.1}%;width:{bar_width:.1}%")) {}
                    b style=(format!("left:{percent:.1}%")) {}
                }
            }
            td { (format!("{percent:.0}% ({})", wording::interval(rate))) }
        }
    }
}

fn factor_table(factor: &Factor<'_>, standings: Option<&Standings<'_>>) -> Markup {
    let header = [
        "Value",
        "Runs failed",
        "Failure rate, 0 to 100%",
        "Rate (95% interval)",
    ];
    html! {
        article {
            h3 {
                "By " (printable(factor.name))
                @if factor.is_followed { ", which the failures follow" }
            }
            (table(header, factor.rates.iter().map(|rate| rate_row(rate, standings))))
        }
    }
}

/// A table of failure rates for each factor.
pub(super) fn section(report: &Report) -> Markup {
    let factors = factors(report);
    let standings = Standings::of(report);
    html! {
        @if !factors.is_empty() {
            section #rates {
                h2 { "Failure rates" }
                @if standings.is_some() { p { (RATES_CAVEAT) } }
                p {
                    small {
                        "The dot is the share of runs that failed, and the bar is its 95% "
                        "interval. Each table lists the values with the strongest evidence of a "
                        "high failure rate."
                    }
                }
                @for factor in &factors { (factor_table(factor, standings.as_ref())) }
            }
        }
    }
}

/// What set a trial apart from a plain run of the job.
fn conditions(trial: &Trial) -> String {
    let mut conditions = Vec::new();
    for (name, value) in &trial.varied {
        conditions.push(format!("{name}={value}"));
    }
    if trial.heated {
        conditions.push("heated".into());
    }
    if trial.sanitized {
        conditions.push("sanitized".into());
    }
    conditions.join(", ")
}

/// Such as "81.3 s, metric 0.42, 1.31 times the baseline".
fn time(trial: &Trial) -> String {
    let seconds = trial.seconds.map(|seconds| format!("{seconds:.1} s"));
    let metric = trial.metric.map(|figure| format!("metric {figure}"));
    let slowdown = trial
        .slowdown
        .map(|ratio| format!("{ratio:.2} times the baseline"));
    let parts: Vec<_> = [seconds, metric, slowdown].into_iter().flatten().collect();
    parts.join(", ")
}

fn trial_row(trial: &Trial) -> Markup {
    let reason = wording::or_blank(trial.reason.as_ref());
    html! {
        tr {
            td { (trial.number) }
            td { (printable(&trial.devices.join(", "))) }
            td { (printable(&conditions(trial))) }
            td { b { (trial.outcome) } " " (printable(&reason)) }
            td { (time(trial)) }
            td {
                @if !trial.output.is_empty() {
                    details {
                        summary { "Show" }
                        pre { @for line in trial.output.lines() { (printable(line)) "\n" } }
                    }
                }
            }
        }
    }
}

/// The trials of an experiment, folded away.
pub(super) fn trials_section(report: &Report) -> Markup {
    let header = [
        "Trial",
        "Devices",
        "Conditions",
        "Outcome",
        "Time",
        "Output",
    ];
    html! {
        @if !report.trials.is_empty() {
            section {
                details {
                    summary { (count(report.trials.len(), "trial")) }
                    (table(header, report.trials.iter().take(MOST_TRIALS).map(trial_row)))
                }
            }
        }
    }
}
