//! How far a step has come: which of its members are ready, and which have ended.

use fleet_proto::ending::Kind;
use fleet_proto::observation::Fact;
use fleet_proto::{Ending, JobEnd, Task, text};

use super::JointJob;

/// An address is passed on to every other member, so one node must not be able to make it large.
const MAX_ADDRESS_CHARS: usize = 512;

/// One task of a step.
#[derive(Debug)]
pub struct StepMember {
    /// The task as it was issued.
    pub task: Task,
    /// What it gave when it reported that it was ready.
    address: Option<String>,
    /// In a trial, how its job ended.
    job_end: Option<Box<JobEnd>>,
    ending: Option<Ending>,
}

/// Tasks that must run together, of which some have not ended.
#[derive(Debug, Default)]
pub struct OpenStep {
    /// In the order of their indexes. While a run is being read from the store, some may be
    /// missing.
    members: Vec<StepMember>,
}

/// What the members of a step that have not ended should be doing.
#[derive(Debug, PartialEq)]
pub enum StepState {
    /// Waiting, because a member is not ready yet.
    Gathering,
    /// Working. These are the members' addresses, by index.
    Running(Vec<String>),
    /// Finishing, because only passive members are left.
    Completed,
    /// Stopping, because a member has ended without doing its part.
    Broken,
}

impl StepMember {
    fn index(&self) -> u32 {
        self.task.member.as_ref().map_or(0, |member| member.index)
    }

    fn is_passive(&self) -> bool {
        self.task
            .member
            .as_ref()
            .is_some_and(|member| member.passive)
    }

    fn has_ended_early(&self) -> bool {
        let Some(ending) = &self.ending else {
            return false;
        };
        let job_failed = self
            .job_end
            .as_ref()
            .is_some_and(|end| end.exit_status != Some(0));
        ending.kind() != Kind::Completed || self.address.is_none() || job_failed
    }
}

impl OpenStep {
    pub(super) fn add(&mut self, task: Task) {
        // A task is large, and a fleet has tens of thousands of steps open at once.
        self.members.reserve_exact(1);
        self.members.push(StepMember {
            task,
            address: None,
            job_end: None,
            ending: None,
        });
        self.members.sort_by_key(StepMember::index);
    }

    /// Gives `None` if the task is no member, or has ended.
    pub(super) fn observe(&mut self, task_id: &str, fact: &Fact) -> Option<()> {
        let is_speaker =
            |member: &&mut StepMember| member.task.id == task_id && member.ending.is_none();
        let member = self.members.iter_mut().find(is_speaker)?;
        match fact {
            Fact::Ready(ready) => {
                member.address = Some(text::shorten(&ready.address, MAX_ADDRESS_CHARS))
            }
            Fact::JobEnd(end) => member.job_end = Some(Box::new(end.clone())),
            Fact::Ending(ending) => member.ending = Some(ending.clone()),
            _ => {}
        }
        Some(())
    }

    fn has_all_members(&self) -> bool {
        let place = self
            .members
            .first()
            .and_then(|first| first.task.member.as_ref());
        place.is_some_and(|place| self.members.len() >= place.count as usize)
    }

    pub(super) fn is_over(&self) -> bool {
        self.has_all_members() && self.open_tasks().next().is_none()
    }

    /// Every member's task, by index.
    pub fn tasks(&self) -> impl Iterator<Item = &Task> {
        self.members.iter().map(|member| &member.task)
    }

    /// The tasks of the members that have not ended.
    pub fn open_tasks(&self) -> impl Iterator<Item = &Task> {
        let open = self.members.iter().filter(|member| member.ending.is_none());
        open.map(|member| &member.task)
    }

    /// What follows from all that its members have reported.
    pub fn state(&self) -> StepState {
        if self.members.iter().any(StepMember::has_ended_early) {
            return StepState::Broken;
        }
        if !self.has_all_members() {
            return StepState::Gathering;
        }
        let mut active = self.members.iter().filter(|member| !member.is_passive());
        if active.all(|member| member.ending.is_some()) {
            return StepState::Completed;
        }
        let addresses: Option<Vec<_>> = self
            .members
            .iter()
            .map(|member| member.address.clone())
            .collect();
        addresses.map_or(StepState::Gathering, StepState::Running)
    }

    /// If this is a trial in which any job ended: its number, and its members' jobs as one.
    pub(super) fn joint_job(&self) -> Option<(u32, JointJob)> {
        let number = self.members.first()?.task.trial()?.number;
        let members = self.members.iter();
        let ends: Vec<_> = members
            .map(|member| (&member.task, member.job_end.as_deref()))
            .collect();
        Some((number, JointJob::new(&ends)?))
    }

    /// The member that watches the second card, if this is the test of a link.
    pub(super) fn far_end(&self) -> Option<&StepMember> {
        self.members
            .iter()
            .find(|member| member.task.watches_far_end())
    }

    /// How the test of a link ended, once both of its members have.
    pub(super) fn link_ending(&self) -> Option<Ending> {
        let far_end = self.far_end()?;
        let near_end = self
            .members
            .iter()
            .find(|member| member.task.stress().is_some())?;
        let far = far_end.ending.as_ref()?;
        let near = near_end.ending.as_ref()?;

        let has_own_reason =
            |ending: &Ending| !matches!(ending.kind(), Kind::Completed | Kind::PartnerEnded);
        if !has_own_reason(near) && has_own_reason(far) {
            return Some(Ending {
                device: far_end.task.device().into(),
                ..far.clone()
            });
        }
        if near.kind() == Kind::PartnerEnded {
            let detail = "the test of a link was stopped, and neither of its ends said why";
            return Some(Ending::new(Kind::ToolFailed, detail));
        }
        Some(near.clone())
    }
}
