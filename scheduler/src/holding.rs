//! Holds nodes while they are under test.
//!
//! A job can start between a look at a node and its marking. So a node counts as held only once a
//! later look shows the mark and no job.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use fleet_proto::Ending;
use fleet_proto::ending::Kind;
use fleet_proto::text::shorten;

use crate::{Error, Mark, NodeState, Scheduler, View};

/// How many characters are repeated of a job's name, or of the reason for someone else's drain.
const LONGEST_QUOTE: usize = 100;

/// A run's request to have one node held.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HoldRequest {
    /// Differs for every request, so that an answer to an old one is not taken for a new one's.
    pub number: u64,
    /// The id of the Slurm job that the run itself is in, if any. That job is no obstacle.
    pub allocation: String,
    /// Whether someone else's drain will do in place of a hold, as with `--on-drained`.
    pub on_drained: bool,
}

/// The open requests, by node.
pub type HoldRequests = BTreeMap<String, HoldRequest>;

/// The answer to a request. It is given again at each update, for as long as the request is open.
pub struct Answer {
    /// The node that was asked for.
    pub node: String,
    /// The number of the request.
    pub number: u64,
    /// Whether the node may be loaded. If not, its tasks get this ending.
    pub held: Result<(), Ending>,
}

impl Answer {
    fn to(request: &HoldRequest, node: &str, held: Result<(), Ending>) -> Self {
        Self {
            node: node.into(),
            number: request.number,
            held,
        }
    }
}

/// What came of one update of the holds.
pub struct Update {
    /// A node that has only just been marked has no answer until the next update.
    pub answers: Vec<Answer>,
    /// The scheduler's failure, if there was one.
    pub error: Option<Error>,
}

/// Marks and releases nodes, and remembers how far each open request has come.
#[derive(Default)]
pub struct Holder {
    /// The numbers of the requests that an earlier update has dealt with, by a mark if need be.
    handled: BTreeSet<u64>,
    /// The numbers of the requests whose nodes have been seen held.
    held: BTreeSet<u64>,
}

/// Where a request stands.
enum Progress {
    Unmarked,
    Held,
    Refused(Ending),
}

impl Holder {
    /// Marks the nodes that are requested, and gives back the held ones that no longer are.
    ///
    /// Only nodes in `releasable` are given back, since another fleet may share the scheduler.
    pub fn update(
        &mut self,
        scheduler: &dyn Scheduler,
        requests: &HoldRequests,
        releasable: &BTreeSet<String>,
    ) -> Update {
        let open: BTreeSet<u64> = requests.values().map(|request| request.number).collect();
        self.handled.retain(|number| open.contains(number));
        self.held.retain(|number| open.contains(number));

        let view = match scheduler.look(&requests.keys().cloned().collect()) {
            Ok(view) => view,
            Err(error) => return self.without_view(requests, error),
        };

        let mut answers = Vec::new();
        let mut unmarked = Vec::new();
        for (node, request) in requests {
            match self.progress(request, view.get(node)) {
                Progress::Unmarked => unmarked.push(node.clone()),
                Progress::Refused(why) => answers.push(Answer::to(request, node, Err(why))),
                Progress::Held => {
                    self.held.insert(request.number);
                    answers.push(Answer::to(request, node, Ok(())));
                }
            }
            self.handled.insert(request.number);
        }

        let marking = scheduler.set(&unmarked, Some(Mark::Hold), "under test");
        if let Err(error) = &marking {
            for node in &unmarked {
                answers.push(Answer::to(&requests[node], node, Err(cannot_hold(error))));
            }
        }
        let releasing = scheduler.set(&spare_holds(&view, requests, releasable), None, "");
        Update {
            answers,
            error: releasing.err().or(marking.err()),
        }
    }

    /// A mark that has been seen is still there, so only the other requests are refused.
    fn without_view(&self, requests: &HoldRequests, error: Error) -> Update {
        let mut answers = Vec::new();
        for (node, request) in requests {
            if !self.held.contains(&request.number) {
                answers.push(Answer::to(request, node, Err(cannot_hold(&error))));
            }
        }
        Update {
            answers,
            error: Some(error),
        }
    }

    fn progress(&self, request: &HoldRequest, node: Option<&NodeState>) -> Progress {
        let busy = |why: String, remedy: &str| {
            Progress::Refused(Ending::new(Kind::Busy, why).with_remedy(remedy))
        };
        let Some(node) = node else {
            return Progress::Refused(cannot_hold("the scheduler does not know it"));
        };
        if let Some(job) = node.jobs.iter().find(|job| **job != request.allocation) {
            let job = shorten(job, LONGEST_QUOTE);
            let why = format!("the scheduler has given the node to job {job}");
            return busy(why, "Wait until it is idle.");
        }
        if node.mark.is_some() {
            return Progress::Held;
        }
        if let Some(reason) = &node.drained_by_other {
            if request.on_drained {
                return Progress::Held;
            }
            let reason = shorten(reason, LONGEST_QUOTE);
            let why = format!("someone else has drained the node: {reason}");
            return busy(why, "If they will leave it drained, pass --on-drained.");
        }
        // It was marked and no longer is. To mark it again would overrule whoever did that.
        if self.handled.contains(&request.number) {
            let why = "someone gave the node back to the scheduler".into();
            return busy(
                why,
                "Find out who needs it, and test it again when it is free.",
            );
        }
        Progress::Unmarked
    }
}

fn spare_holds(view: &View, requests: &HoldRequests, releasable: &BTreeSet<String>) -> Vec<String> {
    let mut spare = Vec::new();
    for (name, node) in view {
        let is_held = node.mark == Some(Mark::Hold);
        if is_held && releasable.contains(name) && !requests.contains_key(name) {
            spare.push(name.clone());
        }
    }
    spare
}

fn cannot_hold(why: impl Display) -> Ending {
    Ending::new(Kind::Setup, format!("the node could not be held: {why}")).with_remedy(
        "Check that the coordinator's account may drain or taint the node: under Slurm, it has to \
         be an admin. Check too that the agent uses the scheduler's name for the node.",
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixture::{FakeScheduler, JOB};

    /// Requests the named nodes, and gives `+NODE` for each that is held and `-NODE` for each
    /// refusal.
    fn update(
        holder: &mut Holder,
        scheduler: &FakeScheduler,
        names: &str,
        template: &HoldRequest,
    ) -> String {
        let mut requests = HoldRequests::new();
        for (number, name) in (0..).zip(names.split(' ')) {
            let request = HoldRequest {
                number,
                ..template.clone()
            };
            requests.insert(name.into(), request);
        }
        let mut text = String::new();
        for answer in holder
            .update(scheduler, &requests, &scheduler.names())
            .answers
        {
            text += if answer.held.is_ok() { "+" } else { "-" };
            text += &answer.node;
        }
        text
    }

    #[test]
    fn a_node_is_held_only_when_it_is_seen_marked_and_idle() {
        let mut holder = Holder::default();
        let scheduler = FakeScheduler::of("a b c busy out theirs");
        let mut request = |names| update(&mut holder, &scheduler, names, &HoldRequest::default());
        assert_eq!(
            request("a b c busy out theirs unknown"),
            "-busy+out-theirs-unknown"
        );

        scheduler.start_job("b", "a job that slipped in");
        assert_eq!(request("a b c"), "+a-b+c");

        scheduler.set(&["a".into()], None, "").unwrap();
        assert_eq!(request("a"), "-a");
        assert!(scheduler.marked(Mark::Hold).is_empty());
        assert_eq!(scheduler.marked(Mark::Quarantine), ["out"]);
    }

    #[test]
    fn its_own_allocation_and_a_drain_that_it_was_told_of_are_no_obstacle() {
        let mut holder = Holder::default();
        let scheduler = FakeScheduler::of("busy theirs");
        let template = HoldRequest {
            allocation: JOB.into(),
            on_drained: true,
            number: 0,
        };
        update(&mut holder, &scheduler, "busy theirs", &template);
        assert_eq!(
            update(&mut holder, &scheduler, "busy theirs", &template),
            "+busy+theirs"
        );
        assert_eq!(scheduler.marked(Mark::Hold), ["busy"]);
    }
}
