//! Tells from the lengths of a node's runs whether it gets another sort of work than most.
//!
//! A queue for short trials has more failures than others, and one for long jobs more timeouts.

use fleet_proto::outcome::Result as RunResult;

use super::scan::Scan;
use super::{Culprit, Fault, Symptom, together};
use crate::analysis::witnesses::Witnesses;
use crate::attribution::{Looks, Mark, contrast};

/// A node whose passes are this many times shorter or longer than most gets another sort of work.
const OTHER_WORK_RATIO: f64 = 4.0;
/// That takes this many witnesses to tell.
const FEWEST_PASSES: usize = 8;
/// A place ran well before at odds of 100 to 1, as a log, which also pays for the choice of a time.
const CHANGED: f64 = 4.6;

impl Scan<'_> {
    pub(super) fn gets_other_work(&self, fault: &Fault) -> bool {
        let usual = *self
            .usual_log_length
            .get_or_init(|| self.median_log_length());
        let Some((of_passes, usual)) = self.log_length_of_passes(fault.node).zip(usual) else {
            return false;
        };
        let Some(of_hits) = self.mean_log_length(&fault.hits, 1) else {
            return false;
        };
        let limit = OTHER_WORK_RATIO.ln();
        let has_short_passes = usual - of_passes > limit;
        // A fault that ends every long run leaves only short passes too. But its runs last longer
        // than those, and a hang lasts as long as any job may.
        match fault.symptom {
            Symptom::Failure => has_short_passes && of_hits <= of_passes,
            Symptom::Timeout => (has_short_passes && of_hits <= usual) || of_passes - usual > limit,
            Symptom::Crash => false,
        }
    }

    /// Whether only the lengths that the table lacks could tell a fault from another sort of work.
    ///
    /// A node's work does not single out one of its cards, and seldom changes overnight.
    pub(super) fn needs_lengths(&self, fault: &Fault) -> bool {
        let is_of_card = matches!(fault.culprit, Culprit::Card(_));
        let lacks_them = self.runs.hides_bursts && !self.runs.has_lengths;
        lacks_them && !is_of_card && !self.ran_well_before(fault)
    }

    fn ran_well_before(&self, fault: &Fault) -> bool {
        let Some(onset) = together::onset(self.runs, fault) else {
            return false;
        };
        let place = fault.place();
        let mut earlier = self.runs.on(place).to_vec();
        earlier.retain(|&run| {
            self.testimony.is_tested_by(run) && self.runs.get(run).time < Some(*onset.end())
        });
        let before = self.testimony.tally(place, &earlier).count();
        contrast(fault.tally.count(), before, Looks::Once) >= CHANGED
    }

    fn median_log_length(&self) -> Option<f64> {
        let nodes = self.runs.table.nodes();
        let mut of_nodes: Vec<f64> = nodes
            .filter_map(|node| self.log_length_of_passes(node))
            .collect();
        of_nodes.sort_by(f64::total_cmp);
        of_nodes.get(of_nodes.len() / 2).copied()
    }

    fn log_length_of_passes(&self, node: Mark) -> Option<f64> {
        let mut passes = self.runs.on(node).to_vec();
        passes.retain(|&run| self.runs.get(run).result == RunResult::Pass);
        self.mean_log_length(&passes, FEWEST_PASSES)
    }

    /// The mean, by witness, of the log of the seconds that these runs took.
    fn mean_log_length(&self, listed: &[u32], fewest_witnesses: usize) -> Option<f64> {
        let mut timed = listed.to_vec();
        timed.retain(|&run| self.runs.get(run).length.is_some());
        let witnesses = Witnesses::among(self.runs, &timed);
        let mut sum = 0.0;
        for (index, &run) in timed.iter().enumerate() {
            let seconds = self.runs.get(run).length.unwrap_or(0);
            sum += witnesses.share(index) * f64::from(seconds).ln_1p();
        }
        let count = witnesses.sizes.len();
        (count >= fewest_witnesses).then(|| sum / count as f64)
    }
}
