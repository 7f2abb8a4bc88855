//! The ways in which runs are alike: by width, user, job, label and context.
//!
//! A grouping gives each run the number of its group. Runs that lack a value are group 0.

use super::risks::Sample;
use crate::analysis::runs::Runs;
use crate::attribution::{Axis, Count, Kind, Mark, Order};

/// The values of a measure, such as a temperature, make this many groups.
const GROUPS_OF_A_MEASURE: usize = 8;
/// Runs whose risk lies below, between and above these have contexts of their own. A failure in the
/// same hour says more of a careful user than of one whose runs often fail.
const RISK_STEPS: [f32; 2] = [0.7, 1.4];

/// The groupings of some runs.
pub(super) struct Groupings<'a> {
    runs: &'a Runs<'a>,
    listed: &'a [u32],
    /// By mark, for the marks of labels.
    counts: Vec<Count>,
}

impl<'a> Groupings<'a> {
    /// There is a sample for each listed run.
    pub(super) fn new(runs: &'a Runs<'a>, listed: &'a [u32], samples: &[Sample]) -> Self {
        let table = runs.table;
        let mut counts = vec![Count::default(); table.labels.len()];
        let labels = table.identities().end..table.labels.len() as Mark;
        for (&run, sample) in listed.iter().zip(samples) {
            for &mark in table.marks_in(run, &labels) {
                counts[mark as usize] += Count::of_one(sample.failed);
            }
        }
        Self {
            runs,
            listed,
            counts,
        }
    }

    /// By width, by user and by job.
    pub(super) fn of_workload(&self) -> [Vec<u32>; 3] {
        let runs = self.runs;
        let of_mark = |mark: Option<Mark>| mark.map_or(0, |mark| mark + 1);
        let of_width = |run| {
            let nodes = runs.nodes_of(run).len() as u32;
            runs.get(run).gpus.unwrap_or(0).max(nodes).max(1).ilog2()
        };
        [
            self.by(of_width),
            self.by(|run| of_mark(runs.get(run).user)),
            self.by(|run| of_mark(runs.get(run).job)),
        ]
    }

    /// By each other factor, such as a driver, a partition or a temperature.
    pub(super) fn of_labels(&self) -> impl Iterator<Item = Vec<u32>> {
        let table = self.runs.table;
        let is_label = |axis: &&Axis| {
            let is_workload = axis.kind == Kind::Gpus || axis.marks == table.users();
            // A number's falling axis would repeat its rising one.
            let is_repeat = axis.order == Order::AtMost;
            !axis.is_identity() && !is_workload && !is_repeat && !axis.marks.is_empty()
        };
        let labels = table.axes.iter().filter(is_label);
        labels.map(|axis| self.by(|run| self.group_on(axis, run)))
    }

    /// By how the owner's other runs fared at the time. `contexts` has that for every run.
    pub(super) fn of_context(&self, contexts: &[u8], samples: &[Sample]) -> Vec<u32> {
        let group = |(&run, sample): (&u32, &Sample)| {
            let step = RISK_STEPS.partition_point(|&step| step < sample.risk);
            (usize::from(contexts[run as usize]) * (RISK_STEPS.len() + 1) + step) as u32
        };
        self.listed.iter().zip(samples).map(group).collect()
    }

    fn by(&self, group_of: impl Fn(u32) -> u32) -> Vec<u32> {
        self.listed.iter().copied().map(group_of).collect()
    }

    fn group_on(&self, axis: &Axis, run: u32) -> u32 {
        let rate = |mark: Mark| self.counts[mark as usize].rate();
        let marks = self.runs.table.marks_in(run, &axis.marks).iter().copied();
        // A run that spans several racks or drivers fails with the worst of them.
        let Some(worst) = marks.max_by(|&left, &right| rate(left).total_cmp(&rate(right))) else {
            return 0;
        };
        let marks_a_group = if axis.is_ordered() {
            axis.marks.len().div_ceil(GROUPS_OF_A_MEASURE)
        } else {
            1
        };
        1 + (worst - axis.marks.start) / marks_a_group as u32
    }
}
