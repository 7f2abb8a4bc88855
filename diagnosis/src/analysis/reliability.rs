//! How often runs fail for the time that they run: by node-day, and by the size of the job.

use std::collections::BTreeMap;

use fleet_proto::outcome::Ending;

use super::busy::BusyTime;
use super::crash_list::CrashList;
use super::impact::{rounded, total};
use super::runs::{Run, Runs, hours};
use crate::{FailureRate, Reliability, SizeReliability};

const HOURS_A_DAY: f64 = 24.0;

/// `None` unless most runs have a length. Every figure is of the runs that have one.
pub(super) fn of(runs: &Runs<'_>) -> Option<Reliability> {
    let node_days = node_days(runs);
    if !runs.has_lengths || node_days == 0.0 {
        return None;
    }
    let timed = || {
        let in_order = runs.in_order.iter().map(|&run| runs.get(run));
        in_order.filter(|run| run.length.is_some())
    };
    let rate = |kind: &str, count: usize| FailureRate {
        kind: kind.into(),
        count: count as u32,
        per_1000_node_days: rounded(1000.0 * count as f64 / node_days),
    };
    let crashes = CrashList::find(runs, |_| true).count();
    let job_failures = timed().filter(|run| run.failed() && !run.crashed()).count();
    let timeouts = timed().filter(|run| run.ending == Ending::Timeout).count();
    let gpu_hours = total(timed().filter_map(Run::gpu_hours));
    let lost = total(
        timed()
            .filter(|run| run.failed())
            .filter_map(Run::gpu_hours),
    );
    let counts_gpus = 2 * timed().filter(|run| run.gpus.is_some()).count() > timed().count();
    Some(Reliability {
        node_days: rounded(node_days),
        gpu_hours,
        gpu_hours_lost: gpu_hours.map(|_| lost.unwrap_or(0.0)),
        failures: vec![
            rate("node-crash", crashes),
            rate("job-failure", job_failures),
            rate("timeout", timeouts),
        ],
        size_unit: if counts_gpus { "gpus" } else { "nodes" }.into(),
        by_size: by_size(runs, counts_gpus),
    })
}

fn node_days(runs: &Runs<'_>) -> f64 {
    let mut busy_hours = 0.0;
    for node in runs.table.nodes() {
        let mut busy = BusyTime::default();
        for &run in runs.on(node) {
            busy_hours += busy.add(runs.get(run));
        }
    }
    busy_hours / HOURS_A_DAY
}

/// The sizes go by powers of two: 1, 2, 3 to 4, 5 to 8 and so on.
fn by_size(runs: &Runs<'_>, counts_gpus: bool) -> Vec<SizeReliability> {
    let mut classes = BTreeMap::<u64, SizeReliability>::new();
    for &number in &runs.in_order {
        let run = runs.get(number);

        let size = if counts_gpus {
            run.gpus
        } else {
            Some(run.nodes)
        };
        let (Some(size @ 1..), Some(length)) = (size, run.length) else {
            continue;
        };
        let class = classes.entry(u64::from(size).next_power_of_two());
        let class = class.or_insert(SizeReliability {
            from: size,
            to: size,
            runs: 0,
            hours: 0.0,
            failed: 0,
            crashed: 0,
            mean_hours_to_failure: None,
            mean_hours_to_crash: None,
        });
        class.from = class.from.min(size);
        class.to = class.to.max(size);
        class.runs += 1;
        class.hours += hours(length);
        class.failed += u32::from(run.failed());
        class.crashed += u32::from(run.crashed());
    }
    for class in classes.values_mut() {
        let hours_for_each =
            |count: u32| (count > 0).then(|| rounded(class.hours / f64::from(count)));
        let to_failure = hours_for_each(class.failed);
        class.mean_hours_to_crash = hours_for_each(class.crashed);
        class.mean_hours_to_failure = to_failure;
        class.hours = rounded(class.hours);
    }
    classes.into_values().collect()
}
