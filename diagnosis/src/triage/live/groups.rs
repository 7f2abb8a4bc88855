//! Sorts a job's processes by where they were, and picks out those that stand apart.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use fleet_proto::hostlist;
use fleet_proto::process_snapshot::State;
use fleet_proto::stack::Frame;

use super::jobs::{Job, Member, nodes_of, ranks_of, subject};
use crate::{StackFrame, StackGroup};

/// The files whose functions do nothing but wait for other ranks.
const WAITING_FILES: [&str; 2] = ["distributed_c10d.py", "_functional_collectives.py"];
/// Functions of any library that wait for other ranks.
const WAITING_FUNCTIONS: [&str; 5] = [
    "all_reduce",
    "allreduce",
    "all_gather",
    "reduce_scatter",
    "barrier",
];
/// How many frames a line of evidence quotes.
const FRAMES_QUOTED: usize = 3;

/// Where a process was throughout the watch.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Place<'a> {
    state: State,
    /// Empty if its stack was not read. If that changed, these are the frames that did not.
    frames: &'a [Frame],
    has_changed: bool,
}

/// The processes that were in one place.
pub(super) struct Group<'a> {
    place: Place<'a>,
    pub members: Vec<Member<'a>>,
}

/// The groups, the largest first.
pub(super) fn sort<'a>(job: &Job<'a>) -> Vec<Group<'a>> {
    let mut groups: Vec<Group<'a>> = Vec::new();
    let mut index_by_place = HashMap::new();
    for &member in &job.members {
        let place = Place::of(member);
        // Stacks that change share little, so they make one group with the frames that all share.
        let key = Place {
            frames: if place.has_changed { &[] } else { place.frames },
            ..place
        };
        let index = *index_by_place.entry(key).or_insert(groups.len());
        match groups.get_mut(index) {
            Some(group) => {
                group.place.frames = shared_outer_frames(group.place.frames, place.frames);
                group.members.push(member);
            }
            None => groups.push(Group {
                place,
                members: vec![member],
            }),
        }
    }
    groups.sort_by_key(|group| Reverse(group.members.len()));
    groups
}

/// The groups that a signal or the kernel holds, unless that befalls most of the job.
pub(super) fn held<'g, 'a>(groups: &'g [Group<'a>]) -> Vec<&'g Group<'a>> {
    let is_held = |group: &&Group<'_>| group.place.state != State::Ordinary;
    let held: Vec<_> = groups.iter().filter(is_held).collect();
    if 2 * size(held.iter().copied()) <= size(groups) {
        held
    } else {
        Vec::new()
    }
}

/// The groups whose stacks stand apart from the rest.
///
/// Ranks that wait in a collective are never among them while any rank is outside one. But most
/// waits cannot be told by the stack, since NCCL's calls return at once. Then it is the few against
/// the many, who may be in several groups, as the stages of a pipeline are.
pub(super) fn apart<'g, 'a>(groups: &'g [Group<'a>]) -> Vec<&'g Group<'a>> {
    let known: Vec<_> = groups.iter().filter(|group| group.has_stack()).collect();
    let all = size(known.iter().copied());
    let outside: Vec<_> = known
        .iter()
        .copied()
        .filter(|group| !group.waits())
        .collect();
    if outside.is_empty() {
        return much_smaller(&known);
    }
    if 2 * size(outside.iter().copied()) <= all {
        return outside;
    }
    much_smaller(&outside)
}

/// Of groups that are sorted by size, those that are far smaller than the largest.
fn much_smaller<'g, 'a>(groups: &[&'g Group<'a>]) -> Vec<&'g Group<'a>> {
    let [largest, .., smallest] = groups else {
        return Vec::new();
    };
    let largest = largest.members.len();
    let limit = smallest.members.len().max(largest / 4);
    let small = groups.iter().filter(|group| group.members.len() <= limit);
    let small: Vec<_> = small.copied().collect();
    if 2 * size(small.iter().copied()) <= largest {
        small
    } else {
        Vec::new()
    }
}

fn size<'g, 'a: 'g>(groups: impl IntoIterator<Item = &'g Group<'a>>) -> usize {
    groups.into_iter().map(|group| group.members.len()).sum()
}

/// The outer frames that two stacks share.
fn shared_outer_frames<'a>(one: &'a [Frame], other: &[Frame]) -> &'a [Frame] {
    let pairs = one.iter().rev().zip(other.iter().rev());
    let shared = pairs.take_while(|(left, right)| left == right).count();
    &one[one.len() - shared..]
}

impl<'a> Place<'a> {
    fn of(member: Member<'a>) -> Self {
        let stacks = member.process.stacks.iter().map(|stack| &stack.frames[..]);
        let frames = stacks.reduce(|shared, next| shared_outer_frames(shared, next));
        Self {
            state: member.state(),
            frames: frames.filter(|_| member.was_sampled()).unwrap_or_default(),
            has_changed: member.stack_changed(),
        }
    }
}

impl Group<'_> {
    pub(super) fn has_stack(&self) -> bool {
        self.place.has_changed || !self.place.frames.is_empty()
    }

    /// Whether anything is known of where it was.
    pub(super) fn says_something(&self) -> bool {
        self.has_stack() || self.place.state != State::Ordinary
    }

    pub(super) fn has_changed(&self) -> bool {
        self.place.has_changed
    }

    /// Whether its stack shows it in a collective.
    pub(super) fn waits(&self) -> bool {
        let waits = |frame: &Frame| {
            WAITING_FILES.iter().any(|file| frame.file.ends_with(file))
                || WAITING_FUNCTIONS.contains(&frame.function.as_str())
        };
        self.place.frames.iter().any(waits)
    }

    /// What its processes were doing, as in "stopped by a signal" or "in load (train.py:12)".
    pub(super) fn doing(&self) -> String {
        self.doing_within(1)
    }

    /// A line of evidence, with the innermost frames.
    pub(super) fn exhibit(&self) -> String {
        let doing = self.doing_within(FRAMES_QUOTED);
        format!("{}: {doing}", subject(&self.members))
    }

    fn doing_within(&self, frames: usize) -> String {
        let calls = self.place.frames.iter().take(frames);
        let calls: Vec<_> = calls
            .map(|frame| format!("{} ({}:{})", frame.function, frame.file, frame.line))
            .collect();
        let call = format!("in {}", calls.join(", called by "));
        match (self.condition(), calls.is_empty()) {
            (Some(condition), true) => condition,
            (Some(condition), false) => format!("{condition}, {call}"),
            (None, false) => call,
            (None, true) => "without a Python stack".into(),
        }
    }

    /// What there is to say of them beside their frames.
    fn condition(&self) -> Option<String> {
        let first = self.members.first()?;
        Some(match (self.place.state, &*first.process.kernel_function) {
            (State::Stopped, _) => "stopped by a signal or a debugger".into(),
            (State::InKernel, "") => "blocked in the kernel".into(),
            (State::InKernel, function) => format!("blocked in the kernel's {function}"),
            _ if self.place.has_changed => "at work, with a stack that changes".into(),
            _ => return None,
        })
    }

    pub(super) fn describe(&self, suspects: &BTreeSet<u32>) -> StackGroup {
        let ranks = ranks_of(&self.members);
        let frame = |frame: &Frame| StackFrame {
            function: frame.function.clone(),
            file: frame.file.clone(),
            line: frame.line,
        };
        let who = subject(&self.members);
        let summary = match self.condition() {
            Some(condition) => format!("{who}, {condition}"),
            None if self.has_stack() => who,
            None => format!("{who}, without a Python stack"),
        };
        StackGroup {
            suspect: !ranks.is_empty() && ranks.is_subset(suspects),
            ranks: ranks.into_iter().collect(),
            nodes: hostlist::fold(nodes_of(&self.members)),
            summary,
            frames: self.place.frames.iter().map(frame).collect(),
        }
    }
}
