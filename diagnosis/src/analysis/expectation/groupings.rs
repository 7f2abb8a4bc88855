//! The ways in which runs are alike: by width, user, job, label and context.
//!
//! A grouping gives each run the number of its group. Runs that lack a value are group 0.

use super::Event;
use super::risks::Sample;
use crate::analysis::runs::{Run, Runs};
use crate::attribution::{Axis, Count, Kind, Mark, Order};

/// The values of a measure, such as a temperature, make this many groups.
const GROUPS_OF_A_MEASURE: usize = 8;
/// A run on this many nodes is wide.
const WIDE_NODES: u32 = 8;
/// Runs whose risk lies below, between and above these have contexts of their own. A failure in the
/// same hour says more of a careful user than of one whose runs often fail.
const RISK_STEPS: [f32; 2] = [0.7, 1.4];

/// The groupings of some runs.
pub(super) struct Groupings {
    /// By shape, by user and by job.
    pub(super) of_workload: [Vec<u32>; 3],
    /// By each other factor, such as a driver, a partition or a temperature.
    pub(super) of_labels: Vec<Vec<u32>>,
    contexts: Vec<u8>,
}

impl Groupings {
    /// `contexts` has one for every run of the table.
    pub(super) fn new(runs: &Runs<'_>, listed: &[u32], event: Event, contexts: &[u8]) -> Self {
        let table = runs.table;
        let is_label = |axis: &&Axis| {
            let is_workload = axis.kind == Kind::Gpus || axis.marks == table.users();
            // A number's falling axis would repeat its rising one.
            let is_repeat = axis.order == Order::AtMost;
            !axis.is_identity() && !is_workload && !is_repeat && !axis.marks.is_empty()
        };
        let axes = table.axes.iter().filter(is_label);
        let labels: Vec<_> = axes
            .map(|axis| Label::new(runs, listed, event, axis))
            .collect();
        // One pass serves all labels, since fetching a run's marks is what takes the time.
        let mut of_labels = vec![Vec::new(); labels.len()];
        for &run in listed {
            for (groups, label) in of_labels.iter_mut().zip(&labels) {
                groups.push(label.group_of(runs, run));
            }
        }
        let by =
            |group_of: fn(&Run) -> u32| listed.iter().map(|&run| group_of(runs.get(run))).collect();
        Self {
            of_workload: [
                by(shape),
                by(|run| with_width(run.user, run)),
                by(|run| with_width(run.job, run)),
            ],
            of_labels,
            contexts: listed.iter().map(|&run| contexts[run as usize]).collect(),
        }
    }

    /// By how the owner's other runs fared at the time, and by the risk of the workload.
    pub(super) fn of_context(&self, samples: &[Sample]) -> Vec<u32> {
        let group = |(&context, sample): (&u8, &Sample)| {
            if context == 0 {
                return 0;
            }
            let step = RISK_STEPS.partition_point(|&step| step < sample.risk);
            (usize::from(context) * (RISK_STEPS.len() + 1) + step) as u32
        };
        self.contexts.iter().zip(samples).map(group).collect()
    }
}

/// The power of two of a run's width, and whether it is a task of an array. Those spill over many
/// nodes, while the lone jobs in which users debug keep to the first few.
fn shape(run: &Run) -> u32 {
    let width = run.gpus.unwrap_or(0).max(run.nodes).max(1);
    2 * width.ilog2() + u32::from(run.submission != 0)
}

/// The group of a user or a job. A wide run fails mostly for its width, however careful its user,
/// so wide runs are apart.
fn with_width(mark: Option<Mark>, run: &Run) -> u32 {
    mark.map_or(0, |mark| 1 + 2 * mark + u32::from(run.nodes >= WIDE_NODES))
}

/// One factor that is no part of the workload.
struct Label<'a> {
    axis: &'a Axis,
    /// The runs of each of its values, where a run can have several.
    counts: Vec<Count>,
}

impl<'a> Label<'a> {
    fn new(runs: &Runs<'_>, listed: &[u32], event: Event, axis: &'a Axis) -> Self {
        let mut counts = vec![Count::default(); axis.marks.len()];
        if axis.has_shared_runs {
            for &run in listed {
                for mark in runs.table.marks_in(run, &axis.marks) {
                    counts[(mark - axis.marks.start) as usize] +=
                        Count::of_one(event.befell(runs.get(run)));
                }
            }
        }
        Self { axis, counts }
    }

    fn group_of(&self, runs: &Runs<'_>, run: u32) -> u32 {
        let marks = &self.axis.marks;
        let values = runs
            .table
            .marks_in(run, marks)
            .iter()
            .map(|mark| (mark - marks.start) as usize);
        // A run that spans several racks or drivers fails with the worst of them.
        let rate = |value: usize| self.counts[value].rate();
        let worst = values.max_by(|&left, &right| rate(left).total_cmp(&rate(right)));
        let values_a_group = if self.axis.is_ordered() {
            marks.len().div_ceil(GROUPS_OF_A_MEASURE)
        } else {
            1
        };
        worst.map_or(0, |value| 1 + (value / values_a_group) as u32)
    }
}
