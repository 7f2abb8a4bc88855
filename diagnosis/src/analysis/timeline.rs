//! Counts runs and failures over time, for the fleet and for the places that the report names.

use super::hardware::{Fault, Symptom};
use super::runs::{DAY, HOUR, MINUTE, Runs, Seconds, timestamp};
use crate::attribution::Count;
use crate::{Timeline, TimelineMark, TimelineRow};

/// The shortest of these is taken that gives at most [`MOST_STEPS`].
const STEP_LENGTHS: [Seconds; 9] = [
    MINUTE,
    10 * MINUTE,
    HOUR,
    3 * HOUR,
    6 * HOUR,
    12 * HOUR,
    DAY,
    7 * DAY,
    28 * DAY,
];
const MOST_STEPS: Seconds = 120;
/// The timeline has at most this many rows of nodes and cards.
const MOST_PLACES: usize = 40;

/// The steps of a timeline.
struct Steps<'a> {
    runs: &'a Runs<'a>,
    start: Seconds,
    length: Seconds,
    count: usize,
}

/// `outages` has the failed runs of each, and `faults` says why each is shown.
pub(super) fn of(
    runs: &Runs<'_>,
    outages: &[Vec<u32>],
    faults: &[(&Fault, &str)],
) -> Option<Timeline> {
    let steps = Steps::new(runs)?;
    let mut fleet = steps.row("fleet", "fleet", &runs.in_order, Symptom::Failure);
    fleet.marks = outages
        .iter()
        .filter_map(|failed| steps.mark(failed))
        .collect();
    let mut rows = vec![fleet];
    for &(fault, shown_as) in faults.iter().take(MOST_PLACES) {
        let name = runs.table.label(fault.place());
        let mut row = steps.row(name, shown_as, runs.on(fault.place()), fault.symptom);
        row.marks.extend(steps.mark(&fault.hits));
        rows.push(row);
    }
    Some(Timeline {
        start: timestamp(steps.start),
        step_seconds: steps.length.into(),
        rows,
    })
}

impl<'a> Steps<'a> {
    fn new(runs: &'a Runs<'a>) -> Option<Self> {
        let first = runs.in_order.iter().find_map(|&run| runs.get(run).time)?;
        let last = runs.latest_time()?;
        let shortest = (last - first) / MOST_STEPS + 1;
        let round_length = STEP_LENGTHS.into_iter().find(|&length| length >= shortest);
        let length = round_length.unwrap_or(shortest.next_multiple_of(DAY));
        let start = first - first % length.min(DAY);
        Some(Self {
            runs,
            start,
            length,
            count: ((last - start) / length) as usize + 1,
        })
    }

    /// A row for timeouts or crashes counts only those as failures.
    fn row(&self, name: &str, shown_as: &str, listed: &[u32], symptom: Symptom) -> TimelineRow {
        let mut row = TimelineRow {
            name: name.into(),
            shown_as: shown_as.into(),
            counts: match symptom {
                Symptom::Failure => "failures",
                Symptom::Timeout => "timeouts",
                Symptom::Crash => "crashes",
            }
            .into(),
            runs: vec![0; self.count],
            failed: vec![0; self.count],
            marks: Vec::new(),
        };
        for &run in listed {
            let run = self.runs.get(run);
            let count = match symptom {
                Symptom::Failure if run.is_finished() => Count::of_one(run.failed()),
                _ => symptom.count(run),
            };
            if let Some(time) = run.time {
                let step = ((time - self.start) / self.length) as usize;
                row.runs[step] += count.runs;
                row.failed[step] += count.failed;
            }
        }
        row
    }

    /// From the first of these runs to the last.
    fn mark(&self, failed: &[u32]) -> Option<TimelineMark> {
        let mut times = failed.iter().filter_map(|&run| self.runs.get(run).time);
        let began = times.next()?;
        Some(TimelineMark {
            began: timestamp(began),
            last_seen: timestamp(times.next_back().unwrap_or(began)),
        })
    }
}
