//! Has a job's flight recorders and RAS compared in the same way as dumps on disk.

use std::collections::BTreeSet;

use fleet_proto::log::Kind;
use fleet_proto::ras_outlier::Kind as OutlierKind;
use fleet_proto::{Log, NodeSnapshot, RankPlace, Ranks};

use super::jobs::{Job, Member};
use crate::triage::ranks;
use crate::{Code, Finding};

/// Who holds the others up, by their counts of collectives. The job must not be moving.
pub(super) fn compare(job: &Job<'_>, nodes: &[NodeSnapshot]) -> Option<Finding> {
    let mut logs: Vec<_> = job.members.iter().filter_map(flight_recorder).collect();
    logs.extend(best_view_of_ras(job));
    if logs.is_empty() {
        return None;
    }
    logs.push(dump("the job's processes".into(), places(job, nodes)));
    // A node that is cut off finds all the others missing.
    let names_most = |finding: &Finding| {
        let is_most = job.has_ranks() && 2 * finding.ranks.len() > job.world_size() as usize;
        finding.is(Code::RanksFellSilent) && is_most
    };
    ranks::compare_running(&logs).filter(|finding| !names_most(finding))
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

/// Each node's RAS speaks of the whole job, so the one that hears from most ranks is enough.
fn best_view_of_ras(job: &Job<'_>) -> Option<Log> {
    let views = job.parts.iter().flat_map(|part| &part.job.ras);
    let missing = |view: &&Ranks| {
        let outliers = view.ras_outliers.iter();
        let missing = outliers.filter(|outlier| outlier.kind() == OutlierKind::Missing);
        missing.count()
    };
    let best = views.flat_map(|view| &view.ranks).min_by_key(missing)?;
    Some(dump("NCCL's RAS".into(), best.clone()))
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
