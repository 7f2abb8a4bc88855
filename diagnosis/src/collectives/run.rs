//! One run of an all-reduce, put together from what each of its nodes saw.

use fleet_proto::ending::Kind;
use fleet_proto::{AllReduce, AllReduceResult, Ending, Gpu, hostlist};

use crate::{Attempt, Collective, CollectiveOutcome, NodeEvidence};

/// One node's part of an all-reduce.
#[derive(Clone, Copy)]
pub struct Member<'a> {
    /// The node.
    pub node: &'a NodeEvidence,
    /// Its task, and what it saw.
    pub attempt: &'a Attempt,
}

impl<'a> Member<'a> {
    /// Its cards, in the order of their ranks.
    pub fn gpus(&self) -> &'a [Gpu] {
        let traffic = self.attempt.task.traffic();
        traffic.map_or(&[], |traffic| &traffic.gpus)
    }

    pub(crate) fn result(&self) -> Option<&'a AllReduceResult> {
        self.attempt.all_reduce_result.as_deref()
    }

    pub(crate) fn ending(&self) -> Option<&'a Ending> {
        self.attempt.ending.as_ref()
    }

    /// NCCL's result code, if a call failed.
    pub(crate) fn error(&self) -> Option<u32> {
        self.result()?.error
    }

    /// Its ending, if a kernel or the driver faulted.
    pub(crate) fn crash(&self) -> Option<&'a Ending> {
        let is_crash = |ending: &&Ending| matches!(ending.kind(), Kind::Crashed | Kind::Hung);
        self.ending().filter(is_crash)
    }

    /// Its ending, if something other than the all-reduce stopped it.
    pub(crate) fn interruption(&self) -> Option<&'a Ending> {
        use Kind::{Completed, Crashed, Hung, PartnerEnded};
        let ending = self.ending()?;
        let is_of_the_test = matches!(ending.kind(), Completed | Crashed | Hung | PartnerEnded);
        (!is_of_the_test).then_some(ending)
    }

    /// Whether it completed, checked its sums, and caught every error that was planted in them.
    fn has_proof(&self) -> bool {
        let is_proven = |result: &AllReduceResult| {
            result.checked > 0 && result.planted > 0 && result.planted_caught == result.planted
        };
        self.attempt.ended(Kind::Completed).is_some() && self.result().is_some_and(is_proven)
    }
}

/// What all-reduces must share for one to be a control of another.
#[derive(Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Build<'a> {
    /// The model of each card of a node.
    pub models: Vec<&'a str>,
    /// As NCCL gives it, or 0 if it is not known.
    pub nccl_version: u32,
    driver: &'a str,
}

/// What all-reduces must share for their speeds to be compared.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct SpeedClass<'a> {
    build: Build<'a>,
    nodes: usize,
    bytes: u64,
    /// Without NVLink, the data passes through the host.
    processor: &'a str,
}

/// One run of an all-reduce.
pub struct AllReduceRun<'a> {
    /// The work of one of its members. They differ only in their first rank.
    pub work: &'a AllReduce,
    /// Its members, in the order of their ranks.
    pub members: Vec<Member<'a>>,
    /// How it went.
    pub outcome: CollectiveOutcome,
    /// The median bus bandwidth of like ones, if its sums were right and it is not the only one.
    pub(crate) usual_gb_per_s: Option<f64>,
}

fn outcome_of(work: &AllReduce, members: &[Member<'_>]) -> CollectiveOutcome {
    let was_wrong = |member: &Member<'_>| member.result().is_some_and(|result| result.wrong > 0);
    let was_stopped = |member: &Member<'_>| member.interruption().is_some();
    let has_failed = |member: &Member<'_>| member.error().is_some() || member.crash().is_some();
    if members.iter().any(was_wrong) {
        CollectiveOutcome::WrongData
    } else if members.iter().any(was_stopped) {
        // The others' errors then only say that it has gone.
        CollectiveOutcome::NotRun
    } else if members.iter().any(has_failed) {
        CollectiveOutcome::Failed
    } else if members.len() == work.nodes.len() && members.iter().all(Member::has_proof) {
        CollectiveOutcome::Clean
    } else {
        CollectiveOutcome::NotRun
    }
}

/// Writes NCCL's number for a version as its manual does. Up to 2.8, the number has a digit less.
fn version_text(number: u32) -> String {
    let one_major = if number < 10_000 { 1000 } else { 10_000 };
    let minor = number % one_major / 100;
    format!("{}.{minor}.{}", number / one_major, number % 100)
}

impl<'a> AllReduceRun<'a> {
    pub(super) fn new(work: &'a AllReduce, mut members: Vec<Member<'a>>) -> Self {
        members.sort_by_key(|member| member.attempt.task.member_index());
        Self {
            outcome: outcome_of(work, &members),
            work,
            members,
            usual_gb_per_s: None,
        }
    }

    /// The name of the node that has rank 0.
    pub fn first_node(&self) -> &'a str {
        self.work.nodes.first().map_or("", String::as_str)
    }

    pub(crate) fn is_across(&self) -> bool {
        self.work.nodes.len() > 1
    }

    /// Whether any of its members has not ended.
    pub fn is_open(&self) -> bool {
        self.members.iter().any(|member| member.ending().is_none())
    }

    fn results(&self) -> impl Iterator<Item = &'a AllReduceResult> {
        self.members.iter().filter_map(Member::result)
    }

    /// Why a member could not load NCCL, if one could not.
    pub(crate) fn unavailable(&self) -> Option<&'a str> {
        let mut reasons = self.results().map(|result| result.unavailable.as_str());
        reasons.find(|reason| !reason.is_empty())
    }

    /// Whether it only found out that its node has no NCCL.
    pub(crate) fn lacks_nccl(&self) -> bool {
        !self.is_across() && self.unavailable().is_some()
    }

    /// The cards and the software of its first node.
    pub fn build(&self) -> Build<'a> {
        let Some(first) = self.members.first() else {
            return Build::default();
        };
        Build {
            models: first.gpus().iter().map(|gpu| gpu.model.as_str()).collect(),
            nccl_version: self.greatest(|result| result.version.into()) as u32,
            driver: first.node.inventory.driver_version(),
        }
    }

    pub(super) fn speed_class(&self) -> SpeedClass<'a> {
        let first = self.members.first();
        let host = first.and_then(|member| member.node.inventory.host.as_ref());
        SpeedClass {
            build: self.build(),
            nodes: self.work.nodes.len(),
            bytes: self.greatest(|result| result.bytes),
            processor: host.map_or("", |host| &host.cpu_model),
        }
    }

    fn greatest(&self, field: fn(&AllReduceResult) -> u64) -> u64 {
        self.results().map(field).max().unwrap_or(0)
    }

    /// A count of all its members together.
    pub(crate) fn total(&self, field: fn(&AllReduceResult) -> u64) -> u64 {
        self.results().map(field).fold(0, u64::saturating_add)
    }

    /// The bus bandwidth, as nccl-tests defines it. One rank alone has none.
    ///
    /// No rank can finish before all have done their part. So the quickest node's time is the
    /// all-reduce's own, and the others' include waiting for that node to begin.
    pub(crate) fn bus_gb_per_s(&self) -> Option<f64> {
        if self.work.ranks < 2 {
            return None;
        }
        let timed = self.results().filter(|result| result.ns > 0);
        let bytes_per_ns = |result: &AllReduceResult| {
            result.bytes as f64 * result.rounds as f64 / result.ns as f64
        };
        let gb_per_s = timed.map(bytes_per_ns).max_by(f64::total_cmp)?;
        let ranks = f64::from(self.work.ranks);
        Some(gb_per_s * 2.0 * (ranks - 1.0) / ranks)
    }

    pub(super) fn summary(&self) -> Collective {
        let version = self.build().nccl_version;
        Collective {
            nodes: hostlist::fold(&self.work.nodes),
            ranks: self.work.ranks,
            retest: self.work.is_retest,
            outcome: self.outcome,
            nccl_version: (version > 0).then(|| version_text(version)),
            bytes: self.greatest(|result| result.bytes),
            bus_gb_per_s: self.bus_gb_per_s(),
            checked: self.total(|result| result.checked),
            wrong: self.total(|result| result.wrong),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::version_text;

    #[test]
    fn both_of_nccls_ways_to_number_a_version_are_read() {
        assert_eq!(version_text(22705), "2.27.5");
        assert_eq!(version_text(20906), "2.9.6");
        assert_eq!(version_text(2804), "2.8.4");
    }
}
