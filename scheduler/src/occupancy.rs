//! Whether a node is idle, so that a test would be in no one's way.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use fleet_proto::text::shorten;

use crate::{Error, Mark, NodeState, Scheduler, View};

/// How many characters are repeated of a job's name, or of the reason for someone else's drain.
const LONGEST_QUOTE: usize = 100;

/// What the scheduler is doing with a node.
#[derive(Clone, Debug, PartialEq)]
pub enum Occupancy {
    /// It has no job, and none is waiting for it.
    Idle,
    /// This job is on it.
    Busy(String),
    /// A job that is waiting could run on it.
    Wanted,
    /// Someone else has drained it, for this reason.
    Drained(String),
    /// The same, and it still has a job.
    Draining(String),
    /// It is switched off to save power, or about to be.
    PoweringDown,
    /// The scheduler has no node of that name.
    Unknown,
}

impl fmt::Display for Occupancy {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Idle => write!(out, "it is idle"),
            Self::Busy(job) => write!(out, "job {job} is on it"),
            Self::Wanted => write!(out, "a pending job wants it"),
            Self::Drained(reason) | Self::Draining(reason) => {
                write!(out, "someone else has drained it: {reason}")
            }
            Self::PoweringDown => write!(out, "it is switched off to save power"),
            Self::Unknown => write!(out, "the scheduler does not know it"),
        }
    }
}

/// The occupancy of the named nodes. `view` has to have their jobs.
pub fn of_nodes(
    scheduler: &dyn Scheduler,
    view: &View,
    names: &BTreeSet<String>,
) -> Result<BTreeMap<String, Occupancy>, Error> {
    let mut occupancies = BTreeMap::new();
    let mut open_to_jobs = BTreeSet::new();
    for name in names {
        let node = view.get(name);
        let occupancy = node.map_or(Occupancy::Unknown, without_the_queue);
        // No job is waiting for a node that would stay in quarantine anyway.
        let is_quarantined = node.is_some_and(|node| node.mark == Some(Mark::Quarantine));
        if occupancy == Occupancy::Idle && !is_quarantined {
            open_to_jobs.insert(name.clone());
        }
        occupancies.insert(name.clone(), occupancy);
    }
    if !open_to_jobs.is_empty() {
        for name in scheduler.wanted(&open_to_jobs)? {
            occupancies.insert(name, Occupancy::Wanted);
        }
    }
    Ok(occupancies)
}

fn without_the_queue(node: &NodeState) -> Occupancy {
    if node.is_powering_down {
        return Occupancy::PoweringDown;
    }
    match (&node.drained_by_other, node.jobs.first()) {
        (Some(reason), Some(_)) => Occupancy::Draining(shorten(reason, LONGEST_QUOTE)),
        (Some(reason), None) => Occupancy::Drained(shorten(reason, LONGEST_QUOTE)),
        (None, Some(job)) => Occupancy::Busy(shorten(job, LONGEST_QUOTE)),
        (None, None) => Occupancy::Idle,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixture::{FakeScheduler, JOB};

    #[test]
    fn a_job_does_not_hide_someone_elses_drain() {
        let scheduler = FakeScheduler::of("busy idle theirs theirs-busy");
        scheduler.start_job("theirs-busy", JOB);
        let mut names = scheduler.names();
        names.insert("unknown".into());
        let view = scheduler.look(&names).unwrap();
        let occupancies = of_nodes(&scheduler, &view, &names).unwrap();
        let expected = [
            Occupancy::Busy(JOB.into()),
            Occupancy::Idle,
            Occupancy::Drained("new fans".into()),
            Occupancy::Draining("new fans".into()),
            Occupancy::Unknown,
        ];
        assert_eq!(Vec::from_iter(occupancies.into_values()), expected);
    }
}
