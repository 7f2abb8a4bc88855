//! Has a job's flight recorders and RAS compared in the same way as dumps on disk.

use std::collections::BTreeSet;

use fleet_proto::log::Kind;
use fleet_proto::ras_outlier::Kind as OutlierKind;
use fleet_proto::{Log, NodeSnapshot, RankPlace, Ranks};

use super::jobs::{Job, Member};
use crate::triage::ranks;
use crate::{Code, Confidence, Finding};

/// Who holds the others up, by their counts of collectives. The job must not be moving.
pub(super) fn compare(job: &Job<'_>, nodes: &[NodeSnapshot]) -> Option<Finding> {
    let mut logs: Vec<_> = job.members.iter().filter_map(flight_recorder).collect();
    let views = best_views_of_ras(job);
    if let Some(&view) = views.first() {
        logs.push(dump("NCCL's RAS".into(), view.clone()));
    }
    if logs.is_empty() {
        return None;
    }
    logs.push(dump("the job's processes".into(), places(job, nodes)));
    let finding = ranks::compare_running(&logs)?;
    if !finding.is(Code::RanksFellSilent) {
        return Some(finding);
    }
    if disagree(&views) {
        let summary = "The job has fallen into parts whose RAS cannot reach each other, which \
                       points at the network.";
        return Some(Code::NoRankLate.finding(Confidence::Possible, summary, ""));
    }
    // A node that is cut off finds all the others missing.
    let names_most = job.size() > 0 && 2 * finding.ranks.len() > job.size();
    (!names_most).then_some(finding)
}

fn dump(name: String, ranks: Ranks) -> Log {
    Log {
        name,
        kind: Kind::Dump.into(),
        ranks: Some(ranks),
        ..Log::default()
    }
}

/// One answer is of no use, since it may be of a rank in mid-stride.
fn flight_recorder(member: &Member<'_>) -> Option<Log> {
    let recorder = member.process.flight_recorder.as_ref()?;
    let ranks = recorder.ranks.clone();
    let ranks = ranks.filter(|_| recorder.progress.len() > 1)?;
    Some(dump("flight recorder".into(), ranks))
}

/// Each node's RAS speaks of the whole job, so those that hear from most ranks are enough.
fn best_views_of_ras<'a>(job: &Job<'a>) -> Vec<&'a Ranks> {
    let answers = job.parts.iter().flat_map(|part| &part.job.ras);
    let mut views: Vec<_> = answers.flat_map(|answer| &answer.ranks).collect();
    let fewest = views.iter().map(|view| missing(view).len()).min();
    views.retain(|view| Some(missing(view).len()) == fewest);
    views
}

/// The processes that a RAS does not hear from, each by its node's address and its id.
fn missing(view: &Ranks) -> BTreeSet<(&str, Option<u32>)> {
    let outliers = view.ras_outliers.iter();
    let missing = outliers.filter(|outlier| outlier.kind() == OutlierKind::Missing);
    let places = missing.flat_map(|outlier| &outlier.place);
    places
        .map(|place| (place.node.as_str(), place.pid))
        .collect()
}

/// Whether views that are equally good miss different processes, as the two ends of a cut link do.
fn disagree(views: &[&Ranks]) -> bool {
    let accounts: BTreeSet<_> = views.iter().map(|view| missing(view)).collect();
    accounts.len() > 1
}

/// Where each rank runs. RAS knows a node only by its address.
fn places(job: &Job<'_>, nodes: &[NodeSnapshot]) -> Ranks {
    let place = |member: &Member<'_>| RankPlace {
        rank: member.process.rank.filter(|&rank| rank < Ranks::MOST),
        node: member.node.node.clone(),
        pid: Some(member.process.own_pid),
        ..RankPlace::default()
    };
    let mut ranks = Ranks {
        places: job.members.iter().map(place).collect(),
        world_size: job.world_size(),
        ..Ranks::default()
    };
    let is_whole = job.has_ranks() && job.unseen() == 0;
    let nodes: Vec<_> = if is_whole {
        job.parts.iter().map(|part| part.node).collect()
    } else {
        nodes.iter().collect()
    };
    // Every node may have the same address on some private link.
    let mut shared = BTreeSet::new();
    for node in nodes {
        for address in node.ports.iter().flat_map(|port| &port.addresses) {
            let ip = address.split('/').next().unwrap_or(address);
            let earlier = ranks.node_by_address.insert(ip.into(), node.node.clone());
            if earlier.is_some_and(|earlier| earlier != node.node) {
                shared.insert(ip);
            }
        }
    }
    ranks
        .node_by_address
        .retain(|ip, _| !shared.contains(ip.as_str()));
    ranks
}
