//! The all-reduces of a burn-in: first within each node, and then across the nodes that passed.
//! One that goes wrong is repeated once.
//!
//! Each stage waits for the one before it, since only then is it known which ones are slow.

use std::collections::{BTreeMap, HashSet};

use fleet_diagnosis::collectives::{self, Collectives, GroupTest, Member};
use fleet_diagnosis::{Evidence, NodeEvidence};
use fleet_proto::task::Work;
use fleet_proto::{AllReduce, BurnInSpec, Gpu, Task, Traffic, traffic};

use super::gate::Gate;
use super::{SECOND_MS, Step};

/// A larger group would take more halving to find its bad node, and test no more of each.
const LARGEST_GROUP: usize = 16;
/// Each all-reduce gets one part in so many of a device's budget.
const BUDGET_SHARE: u64 = 20;
const LONGEST_MS: u64 = 60 * SECOND_MS;
/// Added to the deadline. It is more than the worker's own limits on its start and its rounds.
const DEADLINE_ALLOWANCE_MS: u64 = 1200 * SECOND_MS;

type NodeFilter<'f> = &'f dyn Fn(&NodeEvidence) -> bool;

/// One node of an all-reduce, with the cards that it gives.
struct Participant<'a> {
    node: &'a NodeEvidence,
    gpus: Vec<Gpu>,
}

impl<'a> From<&Member<'a>> for Participant<'a> {
    fn from(member: &Member<'a>) -> Self {
        Self {
            node: member.node,
            gpus: member.gpus().to_vec(),
        }
    }
}

/// The all-reduces that can start now.
///
/// `is_available` says that a node is online, surveyed and idle, and that its agent sends traffic.
/// `has_sound_ports` says that none of its ports failed to pass, so that it may join a group.
pub fn next<'a>(
    spec: &BurnInSpec,
    evidence: &'a Evidence,
    is_available: NodeFilter<'_>,
    has_sound_ports: NodeFilter<'_>,
    gate: &mut Gate<'a>,
) -> Vec<Step> {
    if !collectives::are_wanted(spec) {
        return Vec::new();
    }
    let done = Collectives::of(evidence);
    let mut stage = Stage {
        spec,
        gate,
        is_available,
        steps: Vec::new(),
        has_work: false,
    };
    stage.first_tests_within(evidence, &done.within);
    if !stage.has_work {
        stage.retests(&done.within);
    }
    if !stage.has_work && collectives::may_cross_nodes(spec) {
        stage.first_tests_across(&done, has_sound_ports);
    }
    if !stage.has_work {
        stage.retests(&done.across);
    }
    stage.steps
}

/// Collects the steps of the earliest stage that is not over.
struct Stage<'s, 'a> {
    spec: &'s BurnInSpec,
    gate: &'s mut Gate<'a>,
    is_available: NodeFilter<'s>,
    steps: Vec<Step>,
    /// Some all-reduce is running, is about to, or waits for a limit.
    has_work: bool,
}

impl<'a> Stage<'_, 'a> {
    fn first_tests_within(&mut self, evidence: &'a Evidence, done: &[GroupTest<'a>]) {
        self.has_work |= done.iter().any(|test| test.first.is_open());
        let tested: HashSet<_> = done.iter().map(|test| test.first.first_node()).collect();
        for node in evidence.nodes.values() {
            if tested.contains(node.name()) || !(self.is_available)(node) {
                continue;
            }
            let cards = collectives::usable_cards(self.spec, node);
            if !cards.is_empty() && self.admit(&[node]) {
                let gpus = cards.into_iter().cloned().collect();
                self.add_step(vec![Participant { node, gpus }], false);
            }
        }
    }

    fn retests(&mut self, done: &[GroupTest<'a>]) {
        self.has_work |= done.iter().any(|test| test.last().is_open());
        for test in done.iter().filter(|test| test.wants_retest()) {
            let members = &test.first.members;
            let nodes: Vec<_> = members.iter().map(|member| member.node).collect();
            if nodes.iter().all(|node| (self.is_available)(node)) && self.admit(&nodes) {
                self.add_step(members.iter().map(Participant::from).collect(), true);
            }
        }
    }

    fn first_tests_across(&mut self, done: &Collectives<'a>, has_sound_ports: NodeFilter<'_>) {
        self.has_work |= done.across.iter().any(|test| test.first.is_open());
        let groups = done.across.iter();
        let grouped: HashSet<_> = groups.flat_map(|test| &test.first.work.nodes).collect();
        let may_join = |member: &&Member<'a>| {
            !grouped.contains(&member.node.inventory.node)
                && (self.is_available)(member.node)
                && has_sound_ports(member.node)
        };

        // NCCL refuses to join ranks whose versions differ.
        let mut members_by_kind = BTreeMap::<_, Vec<&Member<'a>>>::new();
        for test in done.within.iter().filter(|test| test.has_passed()) {
            let build = test.last().build();
            let alike = members_by_kind.entry((build.models, build.nccl_version));
            let members = test.last().members.iter().filter(may_join);
            alike.or_default().extend(members);
        }
        for members in members_by_kind.into_values() {
            self.form_groups(&members);
        }
    }

    /// Splits like nodes into groups of neighbours, which are as even in size as they can be.
    fn form_groups(&mut self, members: &[&Member<'a>]) {
        let nodes: Vec<_> = members.iter().map(|member| member.node).collect();
        let mut start = 0;
        while start < nodes.len() {
            let rest = &nodes[start..];
            let sizes = 2..=rest.len().min(LARGEST_GROUP);
            let fitting = sizes.take_while(|&size| self.gate.could_admit(&rest[..size]));
            let largest = fitting.last().unwrap_or(1);
            let size = rest.len().div_ceil(rest.len().div_ceil(largest));
            if size > 1 && self.admit(&rest[..size]) {
                let group = members[start..start + size].iter();
                self.add_step(group.map(|&member| member.into()).collect(), false);
            }
            start += size;
        }
    }

    /// Nodes that the limits can never admit do not hold the later stages up.
    fn admit(&mut self, nodes: &[&'a NodeEvidence]) -> bool {
        self.has_work |= self.gate.could_admit(nodes);
        self.gate.admit(nodes)
    }

    fn add_step(&mut self, group: Vec<Participant<'_>>, is_retest: bool) {
        let names = group.iter().map(|member| member.node.name().to_owned());
        let mut work = AllReduce {
            first_rank: 0,
            ranks: group.iter().map(|member| member.gpus.len() as u32).sum(),
            nodes: names.collect(),
            duration_ms: (self.spec.duration_ms / BUDGET_SHARE).min(LONGEST_MS),
            is_retest,
        };
        let mut tasks = Vec::new();
        for participant in group {
            let cards = participant.gpus.len() as u32;
            tasks.push(task(self.spec, participant, work.clone()));
            work.first_rank += cards;
        }
        self.steps.push(Step::together(tasks, Vec::new()));
    }
}

fn task(spec: &BurnInSpec, Participant { node, gpus }: Participant<'_>, work: AllReduce) -> Task {
    let ids = gpus.iter().map(|gpu| node.inventory.gpu_id(gpu.index));
    Task {
        node: node.name().into(),
        devices: ids.collect(),
        seed: spec.seed,
        deadline_ms: work.duration_ms + DEADLINE_ALLOWANCE_MS,
        work: Some(Work::Traffic(Box::new(Traffic {
            gpus,
            kind: Some(traffic::Kind::AllReduce(work)),
        }))),
        ..Task::default()
    }
}

#[cfg(test)]
mod tests;
