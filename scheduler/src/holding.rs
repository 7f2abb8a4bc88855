//! Holds nodes while they are under test.
//!
//! A job can start between a look at a node and its marking. So a node counts as held only once a
//! later look shows the mark and no job.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::time::{Duration, Instant};

use fleet_proto::Ending;
use fleet_proto::ending::Kind;
use fleet_proto::text::shorten;

use crate::{Error, Mark, NodeState, Scheduler, View};

/// How many characters are repeated of a job's name, or of the reason for someone else's drain.
const LONGEST_QUOTE: usize = 100;
/// How long a request waits for a scheduler that is restarting or overloaded.
const LONGEST_OUTAGE: Duration = Duration::from_secs(120);

/// A run's request to have one node held.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HoldRequest {
    /// Differs for every request, so that an answer to an old one is not taken for a new one's.
    pub number: u64,
    /// The id of the Slurm job that the run itself is in, if any. That job is no obstacle.
    pub allocation: String,
    /// Whether someone else's drain will do in place of a hold, as with `--on-drained`.
    pub on_drained: bool,
    /// The node is marked though it has jobs, and there is no answer until they have ended.
    pub waits_for_jobs: bool,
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
    /// A node that has only just been marked has no answer until the next update. Nor has one that
    /// waits for its jobs, or for the scheduler to come back.
    pub answers: Vec<Answer>,
    /// The scheduler's failure, if there was one.
    pub error: Option<Error>,
}

/// Marks and releases nodes, and remembers how far each open request has come.
#[derive(Default)]
pub struct Holder {
    /// The numbers of the requests whose nodes have been marked, or seen marked.
    marked: BTreeSet<u64>,
    /// The numbers of the requests whose nodes have been seen held.
    held: BTreeSet<u64>,
    /// When the scheduler began to fail each request, by number.
    failing_since: BTreeMap<u64, Instant>,
}

/// Where a request stands.
enum Progress {
    Unmarked,
    WaitingForJobs,
    Held,
    Refused(Ending),
}

impl Holder {
    /// Marks the nodes that are requested, and gives back the held ones that no longer are.
    ///
    /// `look` has the jobs of the requested nodes, and is newer than the last change of a mark.
    /// Only nodes in `releasable` are given back, since another fleet may share the scheduler.
    pub fn update(
        &mut self,
        scheduler: &dyn Scheduler,
        look: Result<View, Error>,
        requests: &HoldRequests,
        releasable: &BTreeSet<String>,
        now: Instant,
    ) -> Update {
        let open: BTreeSet<u64> = requests.values().map(|request| request.number).collect();
        self.marked.retain(|number| open.contains(number));
        self.held.retain(|number| open.contains(number));
        self.failing_since.retain(|number, _| open.contains(number));

        let view = match look {
            Ok(view) => view,
            Err(error) => return self.without_view(requests, error, now),
        };

        let mut answers = Vec::new();
        let mut unmarked = Vec::new();
        for (node, request) in requests {
            match self.progress(request, view.get(node)) {
                Progress::Unmarked => unmarked.push(node.clone()),
                Progress::WaitingForJobs => self.note_marked(request),
                Progress::Refused(why) => answers.push(Answer::to(request, node, Err(why))),
                Progress::Held => {
                    self.note_marked(request);
                    self.held.insert(request.number);
                    answers.push(Answer::to(request, node, Ok(())));
                }
            }
        }

        let marking = scheduler.set(&unmarked, Some(Mark::Hold), "under test");
        for node in &unmarked {
            let request = &requests[node];
            match &marking {
                Ok(()) => self.note_marked(request),
                Err(error) => answers.extend(self.refusal(request, node, error, now)),
            }
        }
        let releasing = scheduler.set(&spare_holds(&view, requests, releasable), None, "");
        Update {
            answers,
            error: releasing.err().or(marking.err()),
        }
    }

    fn note_marked(&mut self, request: &HoldRequest) {
        self.marked.insert(request.number);
        self.failing_since.remove(&request.number);
    }

    /// A mark that has been seen is still there, so only the other requests can be refused.
    fn without_view(&mut self, requests: &HoldRequests, error: Error, now: Instant) -> Update {
        let mut answers = Vec::new();
        for (node, request) in requests {
            if !self.held.contains(&request.number) {
                answers.extend(self.refusal(request, node, &error, now));
            }
        }
        Update {
            answers,
            error: Some(error),
        }
    }

    /// The answer to a request that the scheduler has failed, or none while it is worth a retry.
    fn refusal(
        &mut self,
        request: &HoldRequest,
        node: &str,
        error: &Error,
        now: Instant,
    ) -> Option<Answer> {
        if !error.is_transient() {
            return Some(Answer::to(request, node, Err(cannot_hold(error))));
        }
        let since = *self.failing_since.entry(request.number).or_insert(now);
        let has_lasted = now.duration_since(since) >= LONGEST_OUTAGE;
        has_lasted.then(|| Answer::to(request, node, Err(scheduler_is_away(error))))
    }

    fn progress(&self, request: &HoldRequest, node: Option<&NodeState>) -> Progress {
        let Some(node) = node else {
            return Progress::Refused(cannot_hold("the scheduler does not know it"));
        };
        if node.is_powering_down {
            return busy(
                "Slurm is switching the node off to save power",
                "Set SuspendExcStates=drain in slurm.conf, so that a held node stays on.",
            );
        }

        let job = node.jobs.iter().find(|job| **job != request.allocation);
        let may_wait = request.waits_for_jobs && !self.held.contains(&request.number);
        if let Some(job) = job
            && !may_wait
        {
            let job = shorten(job, LONGEST_QUOTE);
            let why = format!("the scheduler has given the node to job {job}");
            return busy(why, "Wait until it is idle.");
        }

        // This comes before the mark, since a node can be cordoned in the middle of its test.
        if let Some(reason) = &node.drained_by_other
            && !request.on_drained
        {
            let reason = shorten(reason, LONGEST_QUOTE);
            let why = format!("someone else has drained the node: {reason}");
            return busy(why, "If they will leave it drained, pass --on-drained.");
        }

        let takes_no_jobs = node.mark.is_some() || node.drain_in_the_way().is_some();
        if takes_no_jobs && job.is_some() {
            return Progress::WaitingForJobs;
        }
        if takes_no_jobs {
            return Progress::Held;
        }
        // It was marked and no longer is. To mark it again would overrule whoever did that.
        if self.marked.contains(&request.number) {
            return busy(
                "someone gave the node back to the scheduler",
                "Find out who needs it, and test it again when it is free.",
            );
        }
        Progress::Unmarked
    }
}

fn busy(why: impl Into<String>, remedy: &str) -> Progress {
    Progress::Refused(Ending::new(Kind::Busy, why.into()).with_remedy(remedy))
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

fn scheduler_is_away(error: &Error) -> Ending {
    let minutes = LONGEST_OUTAGE.as_secs() / 60;
    let why = format!("the node could not be held in {minutes} minutes of tries: {error}");
    Ending::new(Kind::Setup, why).with_remedy(
        "Check that the scheduler is running, and that the coordinator can reach it. Then test the \
         node again.",
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixture::{FakeScheduler, JOB, cordon};

    /// A holder, its scheduler and a clock.
    struct Bench {
        holder: Holder,
        scheduler: FakeScheduler,
        /// What each request asks for.
        template: HoldRequest,
        /// What every look fails with, if it does.
        look_failure: Option<fn() -> Error>,
        now: Instant,
    }

    impl Bench {
        fn of(names: &str) -> Self {
            Self {
                holder: Holder::default(),
                scheduler: FakeScheduler::of(names),
                template: HoldRequest::default(),
                look_failure: None,
                now: Instant::now(),
            }
        }

        /// Requests the named nodes, and gives `+NODE` for each that is held and `-NODE` for each
        /// refusal.
        fn request(&mut self, names: &str) -> String {
            let mut requests = HoldRequests::new();
            for (number, name) in (0..).zip(names.split(' ')) {
                let request = HoldRequest {
                    number,
                    ..self.template.clone()
                };
                requests.insert(name.into(), request);
            }
            let nodes = self.scheduler.names();
            let look = match self.look_failure {
                Some(failure) => Err(failure()),
                None => self.scheduler.look(&nodes),
            };
            let update = self
                .holder
                .update(&self.scheduler, look, &requests, &nodes, self.now);
            let mut text = String::new();
            for answer in update.answers {
                text += if answer.held.is_ok() { "+" } else { "-" };
                text += &answer.node;
            }
            text
        }
    }

    fn outage() -> Error {
        Error::Unavailable {
            program: "sinfo".into(),
            problem: "no answer".into(),
        }
    }

    fn forbidden() -> Error {
        Error::Api("403 Forbidden".into())
    }

    #[test]
    fn a_node_is_held_only_when_it_is_seen_marked_and_idle() {
        let mut bench = Bench::of("a b c busy out theirs");
        assert_eq!(
            bench.request("a b c busy out theirs unknown"),
            "-busy+out-theirs-unknown"
        );

        bench.scheduler.start_job("b", "a job that slipped in");
        assert_eq!(bench.request("a b c"), "+a-b+c");

        bench.scheduler.set(&["a".into()], None, "").unwrap();
        assert_eq!(bench.request("a"), "-a");
        assert!(bench.scheduler.marked(Mark::Hold).is_empty());
        assert_eq!(bench.scheduler.marked(Mark::Quarantine), ["out"]);
    }

    #[test]
    fn its_own_allocation_and_a_drain_that_it_was_told_of_are_no_obstacle() {
        let mut bench = Bench::of("busy cordoned theirs");
        bench.template.allocation = JOB.into();
        bench.template.on_drained = true;
        bench.request("busy cordoned theirs");
        assert_eq!(
            bench.request("busy cordoned theirs"),
            "+busy+cordoned+theirs"
        );
        assert_eq!(bench.scheduler.marked(Mark::Hold), ["busy", "cordoned"]);
    }

    #[test]
    fn a_cordon_or_a_power_down_ends_a_hold() {
        let mut bench = Bench::of("a b cordoned");
        assert_eq!(bench.request("a b cordoned"), "-cordoned");
        assert_eq!(bench.request("a b"), "+a+b");
        bench.scheduler.change("a", cordon);
        bench
            .scheduler
            .change("b", |node| node.is_powering_down = true);
        assert_eq!(bench.request("a b"), "-a-b");
    }

    #[test]
    fn a_request_that_waits_for_jobs_marks_at_once_and_is_held_when_they_end() {
        let mut bench = Bench::of("busy theirs");
        bench.template.waits_for_jobs = true;
        bench.scheduler.start_job("theirs", JOB);
        assert_eq!(bench.request("busy theirs"), "-theirs");
        assert_eq!(bench.scheduler.marked(Mark::Hold), ["busy"]);
        assert_eq!(bench.request("busy"), "");

        bench.scheduler.change("busy", |node| node.jobs.clear());
        assert_eq!(bench.request("busy"), "+busy");
        bench
            .scheduler
            .start_job("busy", "a job that ignores the mark");
        assert_eq!(bench.request("busy"), "-busy");
    }

    #[test]
    fn a_short_outage_refuses_no_node() {
        let mut bench = Bench::of("a");
        bench.look_failure = Some(outage);
        assert_eq!(bench.request("a"), "");

        bench.look_failure = None;
        bench.scheduler.fail_marking_with(Some(outage));
        bench.now += LONGEST_OUTAGE / 2;
        assert_eq!(bench.request("a"), "");
        bench.scheduler.fail_marking_with(None);
        assert_eq!(bench.request("a"), "");

        // The marking was progress, so this outage is timed from its own start.
        bench.look_failure = Some(outage);
        bench.now += LONGEST_OUTAGE;
        assert_eq!(bench.request("a"), "");
        bench.look_failure = None;
        assert_eq!(bench.request("a"), "+a");
    }

    #[test]
    fn a_long_outage_refuses_only_the_nodes_that_have_waited_through_it() {
        let mut bench = Bench::of("held late waiting");
        bench.request("held");
        assert_eq!(bench.request("held"), "+held");
        bench.look_failure = Some(outage);
        assert_eq!(bench.request("held waiting"), "");
        bench.now += LONGEST_OUTAGE;
        assert_eq!(bench.request("held waiting late"), "-waiting");
    }

    #[test]
    fn marking_that_fails_for_long_is_refused_though_looks_succeed() {
        let mut bench = Bench::of("a");
        bench.scheduler.fail_marking_with(Some(outage));
        assert_eq!(bench.request("a"), "");
        bench.now += LONGEST_OUTAGE;
        assert_eq!(bench.request("a"), "-a");
    }

    #[test]
    fn a_lack_of_rights_is_refused_at_once() {
        let mut bench = Bench::of("a");
        bench.scheduler.fail_marking_with(Some(forbidden));
        assert_eq!(bench.request("a"), "-a");
        bench.look_failure = Some(forbidden);
        assert_eq!(bench.request("a"), "-a");
    }
}
