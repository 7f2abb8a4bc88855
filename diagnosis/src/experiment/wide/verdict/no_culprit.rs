//! The finding for failures that follow no node, card or label.

use std::collections::BTreeSet;

use fleet_proto::outcome::Result as RunResult;
use fleet_proto::{hostlist, text};

use crate::attribution::{counted, factor};
use crate::experiment::odds::{self, LEADING};
use crate::experiment::wide::Wide;
use crate::experiment::{trials, write_up};
use crate::rules::short_hostlist;
use crate::{Code, Confidence, Finding, commands};

/// The number of nodes in a trial, as `confounded_with` names it.
const WIDTH: &str = "nodes";

impl Wide<'_> {
    pub(super) fn unexplained_finding(&self, failure: RunResult) -> Finding {
        let all = self.beliefs.all;
        let failures = trials::with_result(&self.trials, failure);
        let nodes: BTreeSet<_> = failures
            .clone()
            .flat_map(|trial| trial.placement.nodes())
            .collect();
        let spread = format!(
            "{} of {} trials failed, on {}",
            all.failed,
            all.runs,
            short_hostlist(&nodes)
        );

        let width = self.narrowest_failed();
        let remaining = self.remaining_nodes();
        let is_spared = self.is_spared_at(self.narrowest_tried());
        let weight = self.weight_of_anywhere(width, &remaining);
        let is_anywhere = self.is_widespread() && (is_spared || odds::is_sure_enough(weight, all));

        let mut finding = match write_up::of_kind(&self.trials, failure, &spread) {
            Some(finding) => finding,
            None if is_anywhere => self.anywhere(&spread, is_spared),
            None if remaining.len() == width || is_spared => {
                self.no_control(&spread, &nodes, is_spared)
            }
            None => self.too_few_trials(&spread),
        };
        if is_anywhere {
            finding.follows.insert(0, factor::JOB.into());
            finding.jobs = write_up::jobs(self.spec);
        }
        write_up::with_failures(finding.citing(self.counts_by_width()), failures)
    }

    fn anywhere(&self, spread: &str, is_spared_on_fewer: bool) -> Finding {
        let remaining = self.remaining_nodes();
        let mut finding = Code::FailuresFollowJob.finding(
            Confidence::Likely,
            format!("{spread}. No node or card stands out."),
            write_up::next_step_for_job(self.spec, &self.trials),
        );
        let unavoidable = self.unavoidable(self.narrowest_failed(), &remaining);
        let rivals = unavoidable.into_iter().flat_map(|id| self.factor_names(id));
        let rivals: BTreeSet<_> = rivals.map(String::from).collect();
        finding.confounded_with.extend(rivals);

        if self.could_be_few_bad_nodes() {
            finding.confidence = Confidence::Possible;
            finding.confounded_with.push(factor::NODE.into());
            finding.summary += " With so few nodes to spare, several bad ones would look the same.";
        }
        if is_spared_on_fewer {
            finding.summary += &self.remark_on_width();
            finding.follows.push(factor::GPUS.into());
            finding.confounded_with.push(WIDTH.into());
        } else if self.narrowest_failed() < self.full.nodes {
            let fewest = text::count(self.narrowest_failed(), "node");
            finding.summary += &format!(" It fails on as few as {fewest}.");
        }
        if self.narrowest_failed() > 1 {
            let network_test = commands::network_test_among(&self.names(&remaining));
            finding.next_step +=
                &format!(" `{network_test}` rules out a network that is bad everywhere.");
        }
        finding
    }

    fn remark_on_width(&self) -> String {
        let width = self.narrowest_tried();
        let narrow = self.count_at(self.on_nodes(width));
        format!(
            " The width matters: on {}, {} of {} trials failed.",
            text::count(width, "node"),
            narrow.failed,
            narrow.runs
        )
    }

    /// The finding for a job that could be tried at its width only on the same few nodes.
    fn no_control(
        &self,
        spread: &str,
        nodes: &BTreeSet<&str>,
        is_spared_on_fewer: bool,
    ) -> Finding {
        let mut summary = format!(
            "{spread}, and too few other nodes were there to take their place. A bug, a bad node \
             and a bad network all do that."
        );
        if is_spared_on_fewer {
            summary += &self.remark_on_width();
        }
        let names: Vec<_> = nodes.iter().collect();
        let next_step = format!(
            "Select more nodes than a trial needs. Without them, run `{}` and `{}`.",
            commands::network_test_among(&names),
            commands::standard_burn_in(&hostlist::fold(nodes))
        );
        let mut finding = Code::NoControl.finding(Confidence::Possible, summary, next_step);
        if is_spared_on_fewer {
            finding.follows.push(factor::GPUS.into());
        }
        finding
    }

    fn too_few_trials(&self, spread: &str) -> Finding {
        let likeliest = self
            .beliefs
            .likeliest()
            .filter(|&(_, weight)| weight > LEADING);
        let node = likeliest.and_then(|(culprit, _)| culprit.node(&self.pool));
        let suspect = node.map(|node| self.pool.nodes[node].name());
        let mut finding = write_up::too_few_trials(self.spec, spread, suspect);
        if let Some(suspect) = suspect {
            finding.summary += &format!(" So far, {suspect} is the likeliest cause.");
        }
        finding
    }

    /// A line for each width, if there were several.
    fn counts_by_width(&self) -> Vec<String> {
        let widths: BTreeSet<_> = self
            .samples
            .iter()
            .map(|sample| sample.shape.nodes)
            .collect();
        if widths.len() < 2 {
            return Vec::new();
        }
        let line = |width: usize| {
            let count = self.count_at(self.on_nodes(width));
            format!("on {}: {}", text::count(width, "node"), counted(count))
        };
        widths.into_iter().rev().map(line).collect()
    }
}
