//! What a run has learnt from its all-reduces. The planner and the rule read the same summary.

mod cards;
#[cfg(test)]
pub(crate) mod fixture;
mod gaps;
mod run;

use std::collections::{BTreeMap, HashMap};

use fleet_proto::ending::Kind;
use fleet_proto::{BurnInSpec, hostlist};

pub use self::cards::usable_cards;
pub(crate) use self::gaps::not_tested;
pub use self::run::{AllReduceRun, Build, Member};
use crate::rules::median;
use crate::{Collective, CollectiveOutcome, Evidence};

/// An all-reduce is slow below this share of the median of like ones.
const SLOW_BELOW: f64 = 0.75;

/// Whether the run is to have all-reduces.
pub fn are_wanted(spec: &BurnInSpec) -> bool {
    spec.network.as_ref().is_some_and(|network| network.nccl)
}

/// Whether they may cross the network. NCCL cannot be held to a rate, so a cap forbids that.
pub fn may_cross_nodes(spec: &BurnInSpec) -> bool {
    let network = spec.network.as_ref();
    network.is_some_and(|network| network.max_mbit_per_s == 0)
}

/// The all-reduce of one node or one group of nodes, with its retest.
pub struct GroupTest<'a> {
    /// Its first run.
    pub first: AllReduceRun<'a>,
    /// The same again, if the first went wrong.
    pub retest: Option<AllReduceRun<'a>>,
}

impl<'a> GroupTest<'a> {
    /// Its one or two runs, the older first.
    pub fn runs(&self) -> impl DoubleEndedIterator<Item = &AllReduceRun<'a>> {
        std::iter::once(&self.first).chain(&self.retest)
    }

    /// Its newest run.
    pub fn last(&self) -> &AllReduceRun<'a> {
        self.retest.as_ref().unwrap_or(&self.first)
    }

    /// How many of its runs had that outcome.
    pub fn count(&self, outcome: CollectiveOutcome) -> usize {
        self.runs().filter(|run| run.outcome == outcome).count()
    }

    /// Whether it ended clean, and never failed or gave a wrong sum.
    pub fn has_passed(&self) -> bool {
        self.last().outcome == CollectiveOutcome::Clean
            && self.count(CollectiveOutcome::WrongData) == 0
            && self.count(CollectiveOutcome::Failed) == 0
    }

    /// Whether its first run went wrong, and a second is safe and may say more.
    pub fn wants_retest(&self) -> bool {
        let is_repeatable = |member: &Member<'_>| {
            use Kind::{Completed, Crashed, Hung, PartnerEnded, ToolFailed};
            let kind = member.ending().map(|ending| ending.kind());
            matches!(
                kind,
                Some(Completed | Crashed | Hung | PartnerEnded | ToolFailed)
            )
        };
        self.retest.is_none()
            && self.first.outcome != CollectiveOutcome::Clean
            && self.first.unavailable().is_none()
            && self.first.members.iter().all(is_repeatable)
    }
}

/// All the all-reduces of a run, in the order of their first nodes' names.
#[derive(Default)]
pub struct Collectives<'a> {
    /// Those among the GPUs of one node.
    pub within: Vec<GroupTest<'a>>,
    /// Those of several nodes.
    pub across: Vec<GroupTest<'a>>,
}

impl<'a> Collectives<'a> {
    /// Gathers the members of each all-reduce, and compares their speeds.
    pub fn of(evidence: &'a Evidence) -> Self {
        let mut runs = runs_of(evidence);
        compare_speeds(&mut runs);

        let mut collectives = Self::default();
        for run in runs {
            let tests = if run.is_across() {
                &mut collectives.across
            } else {
                &mut collectives.within
            };
            match tests.last_mut() {
                Some(test) if test.first.work.nodes == run.work.nodes => test.retest = Some(run),
                _ => tests.push(GroupTest {
                    first: run,
                    retest: None,
                }),
            }
        }
        for tests in [&mut collectives.within, &mut collectives.across] {
            tests.sort_by(|left, right| {
                hostlist::compare(left.first.first_node(), right.first.first_node())
            });
        }
        collectives
    }

    /// Those within nodes, and then those across them.
    pub fn all(&self) -> impl Iterator<Item = &GroupTest<'a>> {
        self.within.iter().chain(&self.across)
    }
}

/// Every run of an all-reduce. A retest comes just after the run that it repeats.
fn runs_of(evidence: &Evidence) -> Vec<AllReduceRun<'_>> {
    let mut members_by_run = BTreeMap::<_, (_, Vec<_>)>::new();
    for node in evidence.nodes.values() {
        for attempt in &node.attempts {
            let Some(work) = attempt.task.all_reduce() else {
                continue;
            };
            // A node is in at most one group, so its first node tells a group from the others.
            let key = (work.nodes.first(), work.nodes.len(), work.is_retest);
            let (_, members) = members_by_run.entry(key).or_insert((work, Vec::new()));
            members.push(Member { node, attempt });
        }
    }
    let runs = members_by_run.into_values();
    runs.map(|(work, members)| AllReduceRun::new(work, members))
        .collect()
}

/// Marks the clean runs that are slow. First runs alone set the norm, so a retest changes no other
/// run's outcome.
fn compare_speeds(runs: &mut [AllReduceRun<'_>]) {
    let is_clean = |run: &AllReduceRun<'_>| run.outcome == CollectiveOutcome::Clean;
    let mut speeds = HashMap::<_, Vec<_>>::new();
    for run in runs.iter() {
        if is_clean(run) && !run.work.is_retest {
            let of_class = speeds.entry(run.speed_class()).or_default();
            of_class.extend(run.bus_gb_per_s());
        }
    }
    let medians: HashMap<_, _> = speeds
        .into_iter()
        .filter(|(_, speeds)| speeds.len() > 1)
        .filter_map(|(class, speeds)| Some((class, median(speeds)?)))
        .collect();

    for run in runs.iter_mut().filter(|run| is_clean(run)) {
        run.usual_gb_per_s = medians.get(&run.speed_class()).copied();
        let both = run.bus_gb_per_s().zip(run.usual_gb_per_s);
        if both.is_some_and(|(own, usual)| own < SLOW_BELOW * usual) {
            run.outcome = CollectiveOutcome::Slow;
        }
    }
}

/// The nodes that have had an all-reduce, and passed all that they have had.
pub(crate) fn nodes_that_passed(evidence: &Evidence) -> impl Iterator<Item = &str> {
    let mut has_passed = HashMap::new();
    for test in Collectives::of(evidence).all() {
        for node in &test.first.work.nodes {
            *has_passed.entry(node.as_str()).or_insert(true) &= test.has_passed();
        }
    }
    let nodes = has_passed.into_iter();
    nodes.filter_map(|(node, has_passed)| has_passed.then_some(node))
}

/// Every all-reduce as the report lists it. A node that has no NCCL has had none.
pub(crate) fn summaries(evidence: &Evidence) -> Vec<Collective> {
    let collectives = Collectives::of(evidence);
    let runs = collectives.all().flat_map(GroupTest::runs);
    runs.filter(|run| !run.lacks_nccl())
        .map(AllReduceRun::summary)
        .collect()
}
