//! Compares each trial's time with that of its like: trials of the same size, on the same models
//! and with the same settings, that ran at about the same time.

use std::collections::{BTreeMap, BTreeSet};

use fleet_proto::outcome::Result as RunResult;
use fleet_proto::{ReproduceSpec, Slowness, hostlist};
use foldhash::HashSet;

use super::trials::{EndedTrial, Reason};
use crate::attribution::{Count, Looks, contrast};
use crate::commands;
use crate::rules::median;

/// Starting a process varies by about this much, so a smaller difference in wall time is none.
const LEAST_DIFFERENCE_MS: f64 = 100.0;
/// The baseline comes from this many of the nearest trials.
const BASELINE_TRIALS: usize = 8;
/// Among this many trials or more, the fastest may be a fluke, and the second is taken.
const ENOUGH_TO_DROP_FASTEST: usize = 4;
/// Without `--slow`, a difference is clear at these odds, as a log, once the search is paid for.
const CLEAR_DIFFERENCE: f64 = 3.0;

/// How a trial's time compares with that of its like.
#[derive(Clone, Copy)]
pub(super) struct Pace {
    /// How many times as long as the baseline it took.
    pub(super) slowdown: f64,
    pub(super) is_slow: bool,
    /// It was the first trial on some of its hardware.
    pub(super) is_warm_up: bool,
}

/// A trial that passed, with what is compared of it.
struct Timed<'a> {
    /// Its place among all trials.
    position: usize,
    /// Milliseconds, or the metric's figure, or the inverse of that if it is a rate.
    time: f64,
    /// The UUIDs of its cards.
    cards: Vec<&'a str>,
    is_warm_up: bool,
}

/// Fails the slow trials, and sets aside those whose time says nothing.
pub(super) fn fail_slow_trials(
    spec: &ReproduceSpec,
    slow: &Slowness,
    trials: &mut [EndedTrial<'_>],
) {
    let paces = paces(spec, slow, trials);
    for (trial, pace) in trials.iter_mut().zip(paces) {
        if trial.result != RunResult::Pass {
            continue;
        }
        trial.pace = pace;
        match pace {
            None => trial.set_aside(Reason::NoFigure),
            // A fast one goes too. Otherwise fresh hardware could only pass, and would look better.
            Some(pace) if pace.is_warm_up => trial.set_aside(Reason::WarmUp),
            Some(pace) if pace.is_slow => {
                trial.result = RunResult::Fail;
                trial.reason = Reason::Slow;
            }
            Some(_) => {}
        }
    }
}

/// The pace of each trial that passed and has a time.
fn paces(spec: &ReproduceSpec, slow: &Slowness, trials: &[EndedTrial<'_>]) -> Vec<Option<Pace>> {
    let mut used = HashSet::default();
    let mut alike = BTreeMap::<_, Vec<Timed<'_>>>::new();
    for (position, trial) in trials.iter().enumerate() {
        let placement = &trial.placement;
        if trial
            .job_end()
            .is_none_or(|end| !end.not_started.is_empty())
        {
            continue;
        }
        let cards: Vec<_> = placement.gpus().map(|gpu| gpu.uuid.as_str()).collect();
        let used_before = used.len();
        if spec.is_wide() {
            // A warm-up for every card would take too many of the trials.
            used.extend(placement.nodes());
        } else {
            used.extend(cards.iter().copied());
        }
        let Some(time) = time_of(slow, trial) else {
            continue;
        };
        alike.entry(placement.likeness()).or_default().push(Timed {
            position,
            time,
            cards,
            is_warm_up: used.len() > used_before,
        });
    }

    let mut paces = vec![None; trials.len()];
    for timed in alike.values() {
        // Times may drift either way, so the comparison spreads both ways from a fast trial.
        let start = fast_one(timed);
        compare_in_turn(slow, timed[start..].iter(), &mut paces);
        compare_in_turn(slow, timed[..=start].iter().rev(), &mut paces);
    }
    paces
}

fn time_of(slow: &Slowness, trial: &EndedTrial<'_>) -> Option<f64> {
    let end = trial
        .job_end()
        .filter(|_| trial.result == RunResult::Pass)?;
    if slow.metric.is_empty() {
        return Some(end.ms.max(1) as f64);
    }
    let figure = end
        .figure
        .filter(|figure| figure.is_normal() && *figure > 0.0)?;
    Some(if slow.higher_is_faster {
        figure.recip()
    } else {
        figure
    })
}

/// The position of the trial that shows best how fast the job can be. There is at least one.
fn fast_one<'t>(timed: impl IntoIterator<Item = &'t Timed<'t>>) -> usize {
    let mut by_time: Vec<_> = timed.into_iter().enumerate().collect();
    by_time.sort_by(|(_, left), (_, right)| left.time.total_cmp(&right.time));
    let rank = usize::from(by_time.len() >= ENOUGH_TO_DROP_FASTEST);
    by_time[rank].0
}

/// Compares each trial with a baseline that follows the job's drift. The first trial starts it.
///
/// Only cards that have been fast can move the baseline. So a long row of trials on slow hardware
/// stays slow, while a job that becomes slower everywhere soon has a new baseline.
fn compare_in_turn<'t>(
    slow: &Slowness,
    timed: impl Iterator<Item = &'t Timed<'t>>,
    paces: &mut [Option<Pace>],
) {
    let least_ratio = 1.0 + f64::from(slow.percent) / 100.0;
    let least_difference = if slow.metric.is_empty() {
        LEAST_DIFFERENCE_MS
    } else {
        0.0
    };
    let mut fast_cards = HashSet::default();
    let mut references: Vec<&Timed<'_>> = Vec::new();
    for trial in timed {
        let recent = &references[references.len().saturating_sub(BASELINE_TRIALS)..];
        let baseline = if recent.is_empty() {
            trial.time
        } else {
            recent[fast_one(recent.iter().copied())].time
        };
        let slowdown = trial.time / baseline;
        let is_slow = slowdown >= least_ratio && trial.time - baseline >= least_difference;
        paces[trial.position] = Some(Pace {
            slowdown,
            is_slow,
            is_warm_up: trial.is_warm_up,
        });

        if !is_slow {
            fast_cards.extend(trial.cards.iter().copied());
        }
        let is_on_fast_cards = trial.cards.iter().all(|card| fast_cards.contains(card));
        if is_on_fast_cards && !(is_slow && trial.is_warm_up) {
            references.push(trial);
        }
    }
}

/// The median slowdown of those of these trials that failed by being slow.
pub(super) fn median_slowdown<'t, 'a: 't>(
    trials: impl Iterator<Item = &'t EndedTrial<'a>>,
) -> Option<f64> {
    let slow = trials.filter(|trial| trial.reason == Reason::Slow);
    median(
        slow.filter_map(|trial| Some(trial.pace?.slowdown))
            .collect(),
    )
}

/// The timed trials of one card or node.
#[derive(Default)]
struct Timings {
    /// Here a failure is a slow trial.
    count: Count,
    slowdowns: Vec<f64>,
}

/// For an experiment without `--slow`: a note on the card or node that is clearly the slowest.
pub(super) fn note(spec: &ReproduceSpec, trials: &[EndedTrial<'_>]) -> Option<String> {
    let by_wall_time = Slowness::by_wall_time();
    let mut all = Count::default();
    let mut by_part = BTreeMap::<String, Timings>::new();
    for (trial, pace) in trials.iter().zip(paces(spec, &by_wall_time, trials)) {
        let Some(pace) = pace.filter(|pace| !pace.is_warm_up) else {
            continue;
        };
        all += Count::of_one(pace.is_slow);
        let nodes = trial.placement.nodes().map(String::from);
        for part in nodes.chain(trial.placement.devices()) {
            let timings = by_part.entry(part).or_default();
            timings.count += Count::of_one(pace.is_slow);
            timings.slowdowns.push(pace.slowdown);
        }
    }

    let odds = |timings: &Timings| contrast(timings.count, all - timings.count, Looks::Once);
    let needed = CLEAR_DIFFERENCE + (by_part.len() as f64).ln();
    // Of equals the last wins, and in this order that is the node and not one of its cards.
    let parts = by_part.iter().rev();
    let (part, timings) =
        parts.max_by(|(_, left), (_, right)| odds(left).total_cmp(&odds(right)))?;
    if odds(timings) < needed || 2 * timings.count.failed <= timings.count.runs {
        return None;
    }
    let slowdown = median(timings.slowdowns.clone())?;
    let command = commands::reproduce(&ReproduceSpec {
        suspects: vec![part.clone()],
        slow: Some(by_wall_time),
        ..spec.clone()
    });
    Some(format!(
        "The job took {slowdown:.1} times as long with {part} as elsewhere, in the median of {} \
         trials. To follow that up, run `{command}`.",
        timings.count.runs
    ))
}

/// The trials that have a time, and are not of a size at which the job does not run.
fn timed<'t, 'a>(trials: &'t [EndedTrial<'a>]) -> impl Iterator<Item = &'t EndedTrial<'a>> {
    trials.iter().filter(|trial| {
        trial.pace.is_some() && !matches!(trial.reason, Reason::TooFewCards | Reason::TooFewNodes)
    })
}

/// Whether wall times were to be compared, and `--timeout` has made them all the same.
pub(super) fn ran_until_timeout(spec: &ReproduceSpec, trials: &[EndedTrial<'_>]) -> bool {
    let mut ends = timed(trials).filter_map(EndedTrial::job_end).peekable();
    spec.compares_wall_times() && ends.peek().is_some() && ends.all(|end| end.timed_out)
}

/// With `--slow`: lines on the nodes whose speed could not be compared with any other's.
pub(super) fn not_compared(spec: &ReproduceSpec, trials: &[EndedTrial<'_>]) -> Vec<String> {
    if ran_until_timeout(spec, trials) {
        let line = "speed, since every trial ran until --timeout: give --metric, or a shorter job";
        return vec![line.into()];
    }
    let timed: Vec<_> = timed(trials).collect();
    let mut nodes_by_model = BTreeMap::<&str, BTreeSet<&str>>::new();
    let mut trials_by_node = BTreeMap::<&str, usize>::new();
    for share in timed.iter().flat_map(|trial| &trial.placement.shares) {
        *trials_by_node.entry(&share.node.node).or_default() += 1;
        for gpu in &share.gpus {
            let nodes = nodes_by_model.entry(&gpu.model).or_default();
            nodes.insert(&share.node.node);
        }
    }
    nodes_by_model.retain(|_, nodes| nodes.len() == 1);
    let alone: BTreeSet<_> = nodes_by_model.into_values().flatten().collect();
    trials_by_node.retain(|node, count| *count == timed.len() && !alone.contains(node));

    let mut lines = Vec::new();
    if !alone.is_empty() {
        let nodes = hostlist::fold(alone);
        lines.push(format!(
            "the speed of {nodes} as a whole, for want of another node with the same model"
        ));
    }
    if !trials_by_node.is_empty() {
        let nodes = hostlist::fold(trials_by_node.keys());
        lines.push(format!(
            "the speed of {nodes}, for want of a trial without them to compare with"
        ));
    }
    lines
}
