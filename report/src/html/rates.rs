//! Failure rates by factor, each with its interval, and the trials of an experiment.

use fleet_diagnosis::{Rate, Report, Trial};
use fleet_proto::text::printable;
use maud::{Markup, html};

use super::table;

const MOST_TRIALS: usize = 1000;

fn rate(rate: &Rate) -> Markup {
    let [low, share, high] = [
        rate.low,
        f64::from(rate.failed) / f64::from(rate.runs.max(1)),
        rate.high,
    ]
    .map(|it| 100.0 * it);
    html! {
        tr {
            td { (printable(&rate.value)) }
            td { (rate.failed) " of " (rate.runs) }
            td { div.interval {
                span style={ (format!("left:{low:.1}%;width:{:.1}%", high - low)) } {}
                b style={ (format!("left:{share:.1}%")) } {}
            } }
            td { (format!("{share:.0}% ({low:.0}% to {high:.0}%)")) }
        }
    }
}

fn trial(trial: &Trial) -> Markup {
    let varied = trial
        .varied
        .iter()
        .map(|(name, value)| format!("{name}={value}"));
    let flags = [(trial.heated, "heated"), (trial.sanitized, "sanitized")]
        .into_iter()
        .filter(|it| it.0)
        .map(|it| it.1.into());
    html! {
        tr {
            td { (trial.number) }
            td { (printable(&trial.devices.join(", "))) }
            td { (printable(&varied.chain(flags).collect::<Vec<_>>().join(", "))) }
            td { b { (trial.outcome) } " " (printable(trial.reason.as_deref().unwrap_or(""))) }
            td { @if !trial.output.is_empty() { details { summary { "Output" } pre { @for line in trial.output.lines() { (printable(line)) "\n" } } } } }
        }
    }
}

pub fn section(report: &Report) -> Markup {
    let followed = |factor: &str| {
        report
            .findings
            .iter()
            .any(|it| it.follows.iter().any(|name| name == factor))
    };
    let mut factors: Vec<_> = report
        .rates
        .chunk_by(|left, right| left.factor == right.factor)
        .collect();
    if factors.iter().any(|rates| rates.len() > 1) {
        factors.retain(|rates| rates.len() > 1 || followed(&rates[0].factor));
    }
    factors.sort_by_key(|rates| !followed(&rates[0].factor));
    html! {
        @if !factors.is_empty() { section #rates {
            h2 { "Failure rates" }
            p { small { "The dot is the share of runs that failed, from 0 to 100%, and the bar its 95% interval. Each factor shows the values that most surely fail often." } }
            @for rates in factors { article {
                h3 { "By " (printable(&rates[0].factor)) @if followed(&rates[0].factor) { ", which the failures follow" } }
                (table(["Value", "Failed", "0 to 100%", "Rate"], html! { @for it in rates { (rate(it)) } }))
            } }
        } }
        @if !report.trials.is_empty() { section { details {
            summary { (fleet_proto::text::count(report.trials.len(), "trial")) }
            (table(["Trial", "Devices", "With", "Outcome", ""], html! { @for it in report.trials.iter().take(MOST_TRIALS) { (trial(it)) } }))
        } } }
    }
}
