//! Decides what the next trials are for: to see a failure, to learn the most, to set a leader
//! against controls, to find a node's card, or to see whether the width matters.

use fleet_proto::outcome::Result as RunResult;

use super::accounts::Culprit;
use super::groups::Groups;
use super::pool::{Factor, FactorId};
use super::{Wide, dropouts};
use crate::experiment::Placement;
use crate::experiment::odds::{FAILURES_ANYWHERE, SURE};
use crate::experiment::placement::Shape;
use crate::experiment::trials::{self, EndedTrial, Reason};

/// The experiment ends when this many trials of one size in a row have given no evidence.
const FRUITLESS_TRIALS: usize = 8;
/// A job fails anywhere only if it would take at least this many bad nodes to explain its failures.
const NODES_ANYWHERE: usize = 4;
/// Once a culprit is proven, another is sought only while one has this weight.
const LOOSE_END: f64 = 0.1;
/// The job has to fail this often at one width before it is tried on fewer nodes.
const FAILURES_BEFORE_NARROWING: u32 = 3;
/// Fewer nodes are given up after this many passes, even if that proves nothing.
const MOST_NARROW_PASSES: u32 = 40;
/// A node that the output names is followed up until it has been in this many failures.
const FAILURES_OF_A_HINT: usize = 3;

/// With `--slow`, each node and label sits out this many trials before the run may find none slow.
const TRIALS_WITHOUT_EACH: usize = 3;
/// On fewer nodes, this many trials come before those, so that each node is in a few.
const NARROW_TRIALS_TIMED: u32 = 8;

/// What trials are for.
#[derive(Clone, Copy)]
pub(super) enum Aim {
    /// To see a first failure.
    Sweep,
    /// To see how the job does at this size, on the nodes that have been tried least.
    Sample,
    /// To try the node that a failure's output names, among others.
    FollowHint(FactorId),
    /// To learn the most about the accounts that still fit.
    Learn,
    /// To see the job fail without the few nodes that were in all its failures.
    Spread,
    /// To time a group that lacks this factor.
    Avoid(FactorId),
    /// To set trials with a culprit against controls without it.
    Test(Culprit),
    /// To tell the cards of this proven node apart.
    FindCard(FactorId),
}

impl<'a> Wide<'a> {
    /// Up to `most` trials that share no node.
    ///
    /// A node that is offline is planned like any other. Its trial then waits for it, or ends before
    /// any job has started, and either way the evidence shows what became of the node.
    pub(in crate::experiment) fn next(&self, most: usize) -> Vec<Placement<'a>> {
        if self.is_fruitless() {
            return Vec::new();
        }
        let open = self.remaining_nodes();
        let wave_for = |aim: Option<(Aim, Shape)>| match aim {
            Some((aim, shape)) => Groups::new(self, shape, open.clone()).wave(aim, most),
            None => Vec::new(),
        };
        let mut wave = wave_for(self.aim(&open));
        if wave.is_empty() {
            wave = wave_for(self.seek_faster_group(&open));
        }
        match self.sanitizer_trial(wave.is_empty(), open) {
            Some(sanitized) => vec![sanitized],
            None => wave,
        }
    }

    /// The one trial under the sanitizer, if it is due. It runs where the job first failed. If the
    /// job never fails it is the last trial.
    fn sanitizer_trial(
        &self,
        nothing_else_to_try: bool,
        open: Vec<FactorId>,
    ) -> Option<Placement<'a>> {
        if !self.spec.sanitize || self.trials.iter().any(|trial| trial.placement.sanitize) {
            return None;
        }
        let is_open = |name| {
            self.pool
                .node_named(name)
                .is_some_and(|node| open.contains(&node))
        };
        let mut failures = trials::with_result(&self.trials, RunResult::Fail);
        if let Some(failure) = failures.find(|trial| trial.placement.nodes().all(is_open)) {
            return Some(failure.placement.sanitized());
        }
        let is_last = nothing_else_to_try || self.trials.len() + 1 >= self.spec.max_trials as usize;
        if !is_last {
            return None;
        }
        let placement = Groups::new(self, self.full, open).least_tried(true)?;
        Some(placement.sanitized())
    }

    fn aim(&self, open: &[FactorId]) -> Option<(Aim, Shape)> {
        if self.failure.is_none() {
            return Some((Aim::Sweep, self.full));
        }
        if self.proven.is_empty() {
            return self.seek_first_culprit(open);
        }
        for proven in &self.proven {
            if let Some(node) = proven.culprit.node(&self.pool)
                && open.contains(&node)
                && let Some(shape) = self.shape_to_tell_cards(node)
            {
                return Some((Aim::FindCard(node), shape));
            }
        }
        let (_, weight) = self.beliefs.likeliest()?;
        if self.beliefs.all.failed == 0 || weight < LOOSE_END {
            return None;
        }
        let width = self.narrowest_failed();
        let aim = self.pursue(width, &self.without_culprits(open))?;
        Some((aim, self.on_nodes(width)))
    }

    /// With `--slow`, trials that all hold the slow node look alike. So each node and label is left
    /// out of a few before the run may find none slow. If no node is spare, those are narrower.
    fn seek_faster_group(&self, open: &[FactorId]) -> Option<(Aim, Shape)> {
        if self.spec.slow.is_none() || self.failure.is_some() || self.samples.is_empty() {
            return None;
        }
        let mut shape = self.full;
        if open.len() == shape.nodes {
            shape.nodes = self.narrower_than(shape.nodes)?;
            if self.does_not_run_at(shape) {
                return None;
            }
            if self.count_at(shape).runs < NARROW_TRIALS_TIMED {
                return Some((Aim::Sample, shape));
            }
        }
        let is_due = |&factor: &FactorId| {
            let timed = self.samples.iter().filter(|sample| sample.shape == shape);
            timed.filter(|sample| !sample.has(factor)).count() < TRIALS_WITHOUT_EACH
                && self.pool.can_avoid(factor, open, shape.nodes)
        };
        let factor = open
            .iter()
            .copied()
            .chain(self.pool.labels())
            .find(is_due)?;
        Some((Aim::Avoid(factor), shape))
    }

    fn is_fruitless(&self) -> bool {
        let last_sample = self.samples.last().map_or(0, |sample| sample.position + 1);
        let since = &self.trials[last_sample..];
        let latest_shape = since.last().map(|trial| trial.placement.shape());
        let is_fruitless = |trial: &&EndedTrial<'_>| {
            // Neither of these can go on for ever.
            let is_transient = trial.reason == Reason::WarmUp || dropouts::was_kept_back(trial);
            !is_transient && Some(trial.placement.shape()) == latest_shape
        };
        since.iter().filter(is_fruitless).count() >= FRUITLESS_TRIALS
    }

    /// Goes on at the present width while that can teach something, and then halves it.
    fn seek_first_culprit(&self, open: &[FactorId]) -> Option<(Aim, Shape)> {
        let width = self.narrowest_tried();
        let shape = self.on_nodes(width);
        let count = self.count_at(shape);
        if width < self.full.nodes {
            let never_fails = count.failed == 0 && count.runs >= MOST_NARROW_PASSES;
            if self.does_not_run_at(shape) {
                return Some((Aim::Sample, self.on_nodes(self.last_width_to_try(width)?)));
            }
            if self.is_spared_at(width) || never_fails {
                // That it fails in any group is still to be shown at the last width where it does.
                let failing = self.narrowest_failed();
                let can_spread = failing > width && open.len() > failing && !self.is_widespread();
                return can_spread.then_some((Aim::Spread, self.on_nodes(failing)));
            }
            if count.runs == 0 {
                return Some((Aim::Sample, shape));
            }
        }
        if let Some(aim) = self.pursue(width, open) {
            return Some((aim, shape));
        }
        let is_anywhere = self.beliefs.weight_of_nothing() >= SURE && self.is_widespread();
        if is_anywhere && !self.could_follow_width() {
            return None;
        }
        if count.failed < FAILURES_BEFORE_NARROWING {
            return Some((Aim::Sample, shape));
        }
        Some((Aim::Sample, self.on_nodes(self.narrower_than(width)?)))
    }

    /// A wrong set-up or a shortage needs no more explaining, and times do not compare across widths.
    fn could_follow_width(&self) -> bool {
        self.trials.iter().any(|trial| {
            let is_crash = matches!(trial.result, RunResult::Fail | RunResult::ProgramError);
            is_crash && trial.reason != Reason::Slow
        })
    }

    /// What groups of that width could still show.
    fn pursue(&self, width: usize, open: &[FactorId]) -> Option<Aim> {
        if open.len() <= width {
            return None;
        }
        if let Some(leader) = self.beliefs.leader(&self.pool) {
            let has_controls = match leader {
                Culprit::Factor(factor) => self.pool.can_avoid(factor, open, width),
                Culprit::Pair(_) => true,
            };
            return has_controls.then_some(Aim::Test(leader));
        }
        if let Some(node) = self.hint().filter(|node| open.contains(node)) {
            return Some(Aim::FollowHint(node));
        }
        if self.weight_of_anywhere(width, open) < SURE {
            return Some(Aim::Learn);
        }
        (!self.is_widespread()).then_some(Aim::Spread)
    }

    /// The factors that every group of that width has, so that no trial can clear them.
    pub(super) fn unavoidable(&self, width: usize, open: &[FactorId]) -> Vec<FactorId> {
        let others = self.pool.first_other..self.pool.factors.len();
        others
            .filter(|&factor| !self.pool.can_avoid(factor, open, width))
            .collect()
    }

    /// The weight of the accounts by which any group of that width may fail.
    pub(super) fn weight_of_anywhere(&self, width: usize, open: &[FactorId]) -> f64 {
        let unavoidable = self.unavoidable(width, open).into_iter();
        let of_unavoidable: f64 = unavoidable
            .map(|factor| self.beliefs.weight_of(factor))
            .sum();
        self.beliefs.weight_of_nothing() + of_unavoidable
    }

    /// Whether the job has failed too often, and in too many places, for a few bad nodes.
    pub(super) fn is_widespread(&self) -> bool {
        let spare_nodes = self
            .remaining_nodes()
            .len()
            .saturating_sub(self.narrowest_failed());
        // With few nodes to spare, a few nodes lie in every group that can be built.
        let needed = (spare_nodes + 1).clamp(2, NODES_ANYWHERE);
        self.beliefs.all.failed >= FAILURES_ANYWHERE && self.beliefs.cover.len() >= needed
    }

    /// Whether a few bad nodes would explain every failure, as they can when few nodes are spare.
    pub(super) fn could_be_few_bad_nodes(&self) -> bool {
        self.beliefs.cover.len() < NODES_ANYWHERE
    }

    /// Those of these nodes that can make a group with no proven culprit.
    pub(super) fn without_culprits(&self, nodes: &[FactorId]) -> Vec<FactorId> {
        let mut nodes = nodes.to_vec();
        for proven in &self.proven {
            nodes.retain(|&node| !self.brings(node, proven.culprit));
        }
        nodes
    }

    /// Whether a group has to do without the node to be free of the culprit.
    pub(super) fn brings(&self, node: FactorId, culprit: Culprit) -> bool {
        match culprit {
            Culprit::Pair([first, _]) => node == first,
            Culprit::Factor(factor) => match self.pool.factors[factor] {
                Factor::Shared(_) => self.pool.nodes[node].has(factor),
                _ => node == factor,
            },
        }
    }

    /// The node that the last failure's output names, while that is still news. It only picks the
    /// next group. A rank that waited for another is often the one that complains.
    fn hint(&self) -> Option<FactorId> {
        let wave = self.spec.parallel.max(1) as usize;
        let mut latest = self.samples.iter().rev().take(wave);
        let failure = latest.find(|sample| sample.failed)?;
        let node = self
            .pool
            .node_named(named_node(&self.trials[failure.position])?)?;
        let failures = self
            .samples
            .iter()
            .filter(|sample| sample.failed && sample.has(node));
        (failures.count() < FAILURES_OF_A_HINT).then_some(node)
    }
}

/// The one node of a failed trial that its output singles out, or on which alone the job failed.
pub(super) fn named_node<'a>(trial: &EndedTrial<'a>) -> Option<&'a str> {
    let nodes: Vec<_> = trial.placement.nodes().collect();
    let mut named = Vec::new();
    if let Some(finding) = trial.finding() {
        let is_named = |node: &&str| finding.places().any(|place| place == *node);
        named.extend(nodes.iter().copied().filter(is_named));
        if named.is_empty() {
            // The job is told to start a rank for each card.
            let ranks_a_node = trial.placement.shape().cards.max(1);
            let node_of = |&rank: &u32| nodes.get(rank as usize / ranks_a_node).copied();
            named.extend(finding.ranks.iter().filter_map(node_of));
            named.dedup();
        }
    }
    if named.is_empty() {
        named.extend(trial.joint?.failed_on.iter().map(String::as_str));
    }
    match named[..] {
        [only] => Some(only),
        _ => None,
    }
}
