//! The findings of an experiment on several nodes at a time.

mod culprits;
mod no_culprit;

use std::collections::BTreeMap;

use fleet_proto::text;

use super::choice::named_node;
use super::pool::{Factor, FactorId};
use super::{Wide, samples};
use crate::attribution::{self, OutcomeTable, Table, factor};
use crate::experiment::write_up::{self, Conclusions};

impl<'a> Wide<'a> {
    pub(in crate::experiment) fn conclusions(&self) -> Conclusions {
        let mut explained: Vec<_> = self
            .proven
            .iter()
            .map(|proven| self.finding_for(proven))
            .collect();
        explained.extend(self.lost_nodes());
        explained.extend(self.nodes_that_cannot_start());

        let mut otherwise = Vec::new();
        if self.proven.is_empty() {
            otherwise.extend(self.too_few_nodes());
            let says_why_nothing_ran = !explained.is_empty() || !otherwise.is_empty();
            if let Some(failure) = self.failure {
                otherwise.push(self.unexplained_finding(failure));
            } else if !self.samples.is_empty() || !says_why_nothing_ran {
                let is_on_a_suspect = |sample: &&samples::Sample| {
                    self.pool
                        .suspects
                        .iter()
                        .any(|&suspect| sample.has(suspect))
                };
                let on_suspects = samples::count(self.samples.iter().filter(is_on_a_suspect));
                otherwise.push(write_up::nothing_failed(
                    self.spec,
                    &self.trials,
                    on_suspects,
                ));
            }
        }

        let mut outcomes = OutcomeTable::default();
        for trial in &self.trials {
            outcomes.add(&trial.outcome(self.spec));
        }
        Conclusions {
            explained,
            otherwise,
            failures: self.failure.into_iter().collect(),
            rates: attribution::rates(&Table::new(outcomes)),
            notes: self.note_on_named_node().into_iter().collect(),
        }
    }

    /// The node that the output of most failures names, if no finding does.
    fn note_on_named_node(&self) -> Option<String> {
        let mut times_named = BTreeMap::<&str, u32>::new();
        for sample in self.unexplained().filter(|sample| sample.failed) {
            if let Some(node) = named_node(&self.trials[sample.position]) {
                *times_named.entry(node).or_default() += 1;
            }
        }
        let (node, times) = times_named.into_iter().max_by_key(|&(_, times)| times)?;
        (times > 1 && 2 * times > self.beliefs.all.failed).then(|| {
            format!(
                "The output of {} points at {node}. That proves nothing, since a rank that waits \
                 for another is often the first to fail.",
                text::count(times, "failed trial")
            )
        })
    }

    pub(super) fn names(&self, nodes: &[FactorId]) -> Vec<&'a str> {
        let nodes = nodes.iter();
        nodes.map(|&node| self.pool.nodes[node].name()).collect()
    }

    /// The names under which a report lists a factor. It has several if they always go together.
    fn factor_names(&self, id: FactorId) -> Vec<&'a str> {
        match &self.pool.factors[id] {
            Factor::Node => vec![factor::NODE],
            Factor::Card { .. } => vec![factor::DEVICE],
            Factor::Shared(attributes) => {
                attributes.iter().map(|attribute| attribute.name).collect()
            }
            Factor::Mixture { names, .. } => names.clone(),
            Factor::Setting(setting) => vec![setting.name],
            Factor::Heated => vec![factor::TEMP_C],
        }
    }
}
