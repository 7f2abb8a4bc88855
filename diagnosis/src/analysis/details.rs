//! What an analysis needs of an [`OutcomeTable`], and a [`Table`] does not keep.

use std::collections::BTreeMap;

use fleet_proto::outcome_table::{OutcomeTable, RunDetails};

use crate::attribution::{Table, factor};

/// The facts of each run, by its number.
pub(super) struct Details {
    pub(super) of_runs: Vec<RunDetails>,
    pub(super) gpus: Vec<Option<u32>>,
    /// The node that went down under a run, where the scheduler names it.
    pub(super) failed_nodes: BTreeMap<u32, String>,
}

impl Details {
    pub(super) fn of(outcomes: &OutcomeTable) -> Self {
        let mut gpus = vec![None; outcomes.runs()];
        let mut columns = outcomes.columns().iter();
        if let Some(column) = columns.find(|column| column.name() == factor::GPUS) {
            for row in 0..outcomes.rows() {
                gpus[outcomes.run_of_row(row) as usize] = column.text(row).parse().ok();
            }
        }
        Self {
            of_runs: outcomes.details().to_vec(),
            gpus,
            failed_nodes: outcomes.failed_nodes().clone(),
        }
    }

    /// Renumbers the runs, here and in the table, so that each node's are together and in order.
    ///
    /// Most passes go node by node, and on a large table they would otherwise wait for memory.
    pub(super) fn gather_by_node(&mut self, table: &mut Table) {
        let mut order: Vec<u32> = (0..self.of_runs.len() as u32).collect();
        order.sort_by_cached_key(|&run| {
            let details = &self.of_runs[run as usize];
            let node = table.marks_in(run, &table.nodes()).first().copied();
            (node, details.end_unix_ms.max(details.start_unix_ms))
        });
        table.renumber(&order);
        self.of_runs = order
            .iter()
            .map(|&run| self.of_runs[run as usize])
            .collect();
        self.gpus = order.iter().map(|&run| self.gpus[run as usize]).collect();
        let mut by_old_number = std::mem::take(&mut self.failed_nodes);
        for (new, old) in (0..).zip(&order) {
            self.failed_nodes
                .extend(by_old_number.remove(old).map(|node| (new, node)));
        }
    }
}
