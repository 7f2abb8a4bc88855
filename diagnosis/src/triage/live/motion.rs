//! Says whether a job got on while it was watched.
//!
//! Stacks that stay the same prove nothing: a sound job spends most of its time in a few calls. So
//! a job stands still only if its counts of collectives do, or if its processes did not run.

use fleet_proto::Collectives;
use fleet_proto::process_snapshot::State;

use super::jobs::{Job, Member};
use crate::LiveState;

/// What shows best whether a job got on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Motion {
    StartedCollectives,
    StacksChanged,
    NoCollective,
    /// Enough of its processes did not run to hold up the rest.
    AtRest,
    /// Its processes ran, but most were seen in one place each.
    SameStacks,
    /// Its processes ran, and no more is known.
    Unknown,
    /// Only a client such as `srun` was seen, which rests whatever its job does.
    Elsewhere,
}

impl Motion {
    pub(super) fn of(job: &Job<'_>) -> Self {
        let command = job.first.job.as_ref();
        if command.is_some_and(fleet_proto::Job::runs_elsewhere) {
            return Self::Elsewhere;
        }
        let counted: Vec<_> = counted_twice(job).collect();
        let has_moved = |counts: &&Collectives| counts.progress.first() != counts.progress.last();
        if counted.iter().any(has_moved) {
            return Self::StartedCollectives;
        }
        // A rank may wait for its collective in a loop of Python's.
        if counted.iter().copied().any(shows_a_wait) {
            return Self::NoCollective;
        }
        let count = |test: fn(&Member<'_>) -> bool| {
            job.members.iter().filter(|member| test(member)).count()
        };
        let all = job.members.len();
        let sampled = count(|member| member.was_sampled());
        let changed = count(|member| member.stack_changed());
        let at_rest = count(|member| member.is_at_rest());
        let held = count(|member| member.state() != State::Ordinary);
        // Ranks that wait for one at rest may spin, as those of MPI do.
        let others_spin = at_rest > 0 && sampled == all && changed == 0;
        if 2 * changed > sampled {
            Self::StacksChanged
        } else if !counted.is_empty() {
            Self::NoCollective
        } else if held > 0 || 2 * at_rest >= all || others_spin {
            Self::AtRest
        } else if sampled > 0 {
            Self::SameStacks
        } else {
            Self::Unknown
        }
    }

    pub(super) fn state(self) -> LiveState {
        match self {
            Self::StartedCollectives | Self::StacksChanged => LiveState::Moving,
            Self::NoCollective | Self::AtRest => LiveState::Still,
            Self::SameStacks | Self::Unknown | Self::Elsewhere => LiveState::Unclear,
        }
    }

    pub(super) fn may_hang(self) -> bool {
        self.state() != LiveState::Moving
    }

    pub(super) fn sentence(self, job: &Job<'_>) -> String {
        let watch = job.watch_text();
        match self {
            Self::StartedCollectives => format!("It is moving: it started collectives in {watch}."),
            Self::StacksChanged => format!("It is moving: most of its stacks changed in {watch}."),
            Self::NoCollective => format!("It stands still: it started no collective in {watch}."),
            Self::AtRest => {
                let is_held =
                    |member: &&Member<'_>| member.is_at_rest() || member.state() != State::Ordinary;
                let resting = job.members.iter().filter(is_held).count();
                let who = match job.members.len() {
                    1 => "its process".into(),
                    all if all == resting => "its processes".into(),
                    all => format!("{resting} of its {all} processes"),
                };
                format!("It stands still: {who} did not run in {watch}.")
            }
            Self::SameStacks => format!(
                "It may or may not be moving: its processes ran, but stayed in the same calls for \
                 {watch}."
            ),
            Self::Unknown => "It may or may not be moving: its processes ran, and neither stacks \
                              nor counts of collectives show how far."
                .into(),
            Self::Elsewhere => "It may or may not be moving: this command has its work done by \
                                processes that were not seen."
                .into(),
        }
    }
}

/// The accounts that gave a count both before and after the watch.
fn counted_twice<'a>(job: &Job<'a>) -> impl Iterator<Item = &'a Collectives> {
    let of_ras = job.parts.iter().flat_map(|part| &part.job.ras);
    let members = job.members.iter();
    let of_recorders = members.flat_map(|member| &member.process.flight_recorder);
    let all = of_ras.chain(of_recorders);
    all.filter(|collectives| collectives.progress.len() > 1)
}

fn shows_a_wait(collectives: &Collectives) -> bool {
    let mut positions = collectives.ranks.iter().flat_map(|ranks| &ranks.positions);
    positions.any(|position| position.waits_in.is_some() || !position.peers.is_empty())
}
