//! The worst thing that happened in the all-reduce of one node or group, and in its retest.

use fleet_proto::ending::Kind;

use super::is_cards_own_fault;
use crate::CollectiveOutcome;
use crate::collectives::{AllReduceRun, GroupTest, Member};

// The result codes of nccl.h.
const SYSTEM_ERROR: u32 = 2;
const INVALID_ARGUMENT: u32 = 4;
const INVALID_USAGE: u32 = 5;
const REMOTE_ERROR: u32 = 6;
pub(super) const TIMEOUT: u32 = 8;

/// What went wrong in one run, the worst first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Symptom {
    WrongSums,
    /// A kernel or the driver faulted.
    Crash,
    /// NCCL gave this result code.
    Error(u32),
    /// An error that the set-up causes.
    Setup,
    NotRun,
    Slow,
}

/// What a finding has to say of one test.
pub(super) struct Problem<'t, 'a> {
    pub test: &'t GroupTest<'a>,
    /// The newest run that had the symptom.
    pub run: &'t AllReduceRun<'a>,
    pub symptom: Symptom,
    /// Both runs had it.
    pub has_recurred: bool,
}

impl<'t, 'a> Problem<'t, 'a> {
    /// `None` if the test passed, if the node has no NCCL, or if something else says why it ended.
    pub(super) fn of(test: &'t GroupTest<'a>) -> Option<Self> {
        if test.has_passed() || test.first.lacks_nccl() {
            return None;
        }
        let newest_first = test.runs().rev();
        let with_symptoms = newest_first.filter_map(|run| Some((run, symptom_of(run)?)));
        let (run, symptom) = with_symptoms.min_by_key(|&(_, symptom)| symptom)?;

        let mut endings = test.last().members.iter().filter_map(Member::ending);
        let is_explained = test.last().is_open()
            || endings.any(|ending| is_cards_own_fault(ending) || ending.kind() == Kind::Cancelled);
        if is_explained && symptom != Symptom::WrongSums {
            return None;
        }
        let alike = test.runs().filter(|run| symptom_of(run) == Some(symptom));
        Some(Self {
            test,
            run,
            symptom,
            has_recurred: alike.count() > 1,
        })
    }

    /// All the nodes that took part.
    pub(super) fn nodes(&self) -> &'a [String] {
        &self.run.work.nodes
    }

    /// The nodes that a finding names: those that had the trouble, where that can be told.
    pub(super) fn suspects(&self) -> Vec<String> {
        let stands_out = |member: &&Member<'_>| match self.symptom {
            Symptom::Setup => has_setup_error(self.run, member),
            Symptom::NotRun => member.interruption().is_some(),
            _ => false,
        };
        let members = self.run.members.iter().filter(stands_out);
        let names: Vec<_> = members.map(|member| member.node.name().into()).collect();
        if names.is_empty() {
            self.nodes().to_vec()
        } else {
            names
        }
    }
}

fn has_setup_error(run: &AllReduceRun<'_>, member: &Member<'_>) -> bool {
    // Older versions of NCCL also give a system error for a link that fails under load.
    let has_crossed_network = run.is_across() && run.total(|result| result.checked) > 0;
    match member.error() {
        Some(SYSTEM_ERROR) => !has_crossed_network,
        Some(INVALID_ARGUMENT | INVALID_USAGE) => true,
        _ => member.attempt.ended(Kind::Setup).is_some(),
    }
}

/// Where one rank fails, the others only see it go, or wait for it.
fn is_second_hand(error: u32) -> bool {
    matches!(error, REMOTE_ERROR | TIMEOUT)
}

fn symptom_of(run: &AllReduceRun<'_>) -> Option<Symptom> {
    let members = || run.members.iter();
    Some(match run.outcome {
        CollectiveOutcome::Clean => return None,
        CollectiveOutcome::WrongData => Symptom::WrongSums,
        CollectiveOutcome::Slow => Symptom::Slow,
        _ if members().any(|member| has_setup_error(run, member)) => Symptom::Setup,
        CollectiveOutcome::NotRun => Symptom::NotRun,
        CollectiveOutcome::Failed if members().any(|member| member.crash().is_some()) => {
            Symptom::Crash
        }
        CollectiveOutcome::Failed => {
            let errors = members().filter_map(Member::error);
            // A rank that gives up waiting and ends brings a remote error on those that still wait.
            let order = |&error: &u32| (is_second_hand(error), error == REMOTE_ERROR, error);
            Symptom::Error(errors.min_by_key(order)?)
        }
    })
}
