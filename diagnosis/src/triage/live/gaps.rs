//! Says what could not be gathered, and how to get it.

use std::collections::{BTreeMap, BTreeSet};

use fleet_proto::gap::Kind;
use fleet_proto::{Gap, JobSnapshot, NodeSnapshot, hostlist};

use crate::{Code, Confidence, Finding, Live, LiveGap, LiveJob, LiveState};

/// One entry for each kind of gap, with all the nodes that have it.
pub(super) fn describe(snapshots: &[NodeSnapshot]) -> Vec<LiveGap> {
    let mut by_kind = BTreeMap::<_, (&Gap, BTreeSet<_>)>::new();
    for node in snapshots {
        let of_jobs = node.jobs.iter().flat_map(|job| {
            let gaps = job.gaps.iter();
            gaps.filter(move |gap| matters_to(job, gap.kind()))
        });
        for gap in node.gaps.iter().chain(of_jobs) {
            let (_, nodes) = by_kind.entry(gap.kind()).or_insert((gap, BTreeSet::new()));
            nodes.insert(&node.node);
        }
    }
    let describe = |(gap, nodes): (&Gap, BTreeSet<_>)| {
        let (missing, remedy) = wording(gap.kind());
        let name = gap.kind().as_str_name().trim_start_matches("KIND_");
        LiveGap {
            code: name.to_lowercase().replace('_', "-"),
            nodes: hostlist::fold(nodes),
            summary: match gap.detail.trim_end_matches('.') {
                "" => format!("{missing}."),
                detail => format!("{missing}: {detail}."),
            },
            remedy: remedy.into(),
        }
    };
    by_kind.into_values().map(describe).collect()
}

/// Only a job of several ranks on cards would have RAS, and RAS makes up for the flight recorder.
fn matters_to(job: &JobSnapshot, kind: Kind) -> bool {
    let mut processes = job.processes.iter();
    match kind {
        Kind::NoRas => job.world_size > 1 && processes.any(|process| !process.gpus.is_empty()),
        Kind::NoFlightRecorder => job.world_size > 1 && job.ras.is_none(),
        _ => true,
    }
}

/// The finding for a look that gaps have left with nothing to judge, which is no clean result.
pub(super) fn blindness(live: &Live) -> Option<Finding> {
    let was_judged = |job: &LiveJob| {
        let mut groups = job.groups.iter();
        job.state != LiveState::Unclear || groups.any(|group| !group.frames.is_empty())
    };
    let gap = live.gaps.first()?;
    if live.jobs.iter().any(was_judged) {
        return None;
    }
    let code = Code::JobsNotSeen;
    let finding = code.finding(Confidence::Confirmed, code.meaning(), &gap.remedy);
    let line = |gap: &LiveGap| format!("{}: {}", gap.nodes, gap.summary);
    Some(finding.citing(live.gaps.iter().map(line)))
}

/// What is missing and why, and the way out.
fn wording(kind: Kind) -> (&'static str, &'static str) {
    const AS_ROOT: &str = "Run the agent as root, or look as the job's own user with `fleetctl \
                           triage --live --ssh HOSTLIST`.";
    match kind {
        Kind::Unspecified => (
            "Something that this version does not know of is missing",
            "Use a fleetctl that is as new as the agents.",
        ),
        Kind::Offline => (
            "Nothing was seen, since no agent is connected",
            "See whether the node is up and its agent runs.",
        ),
        Kind::AgentTooOld => (
            "Nothing was seen, since the agent is too old to look at jobs",
            "Upgrade it, or use `fleetctl triage --live --ssh HOSTLIST`.",
        ),
        Kind::JobsNotAllowed => (
            "Nothing was seen, since the agent does not allow jobs",
            "Start it with --allow-jobs, or use `fleetctl triage --live --ssh HOSTLIST`.",
        ),
        Kind::AgentBusy => (
            "Nothing was seen, since the agent is busy with other looks",
            "Try again in a minute.",
        ),
        Kind::NoAnswer => (
            "Nothing was seen, since the agent gave no answer",
            "See whether the node is up, and try again.",
        ),
        Kind::OtherAccounts => (
            "Ranks may be missing, since the agent may not read other accounts' processes",
            AS_ROOT,
        ),
        Kind::HiddenProcesses => (
            "Ranks may be missing, since the agent cannot see some processes that use the GPUs",
            "Let its container share the host's process ids, with hostPID or --pid=host.",
        ),
        Kind::ProcessUnreadable => (
            "A rank may be missing, since the kernel did not describe a process in time",
            "That process is likely stuck in a driver or a file system, which `ps -eo \
             pid,stat,wchan` on the node shows.",
        ),
        Kind::TooMuch => (
            "Some jobs or frames were left out",
            "Name one job with --job, or fewer nodes.",
        ),
        Kind::CardsUnread => (
            "The GPUs were not read",
            "Try `nvidia-smi` on the node, or `fleetctl let-go --resume`.",
        ),
        Kind::NoPySpy => (
            "There are no Python stacks, since py-spy is not on the agent's PATH",
            "Install it there with `pip install py-spy`.",
        ),
        Kind::NoRightToTrace => (
            "There are no Python stacks, since the agent may not read the job's memory",
            "Run the agent as root, with CAP_SYS_PTRACE. The job's own user may do so only where \
             kernel.yama.ptrace_scope is 0.",
        ),
        Kind::PySpyFailed => (
            "py-spy gave no stack for some processes",
            "If the job's Python is newer than py-spy, run `pip install --upgrade py-spy`.",
        ),
        Kind::NoRas => (
            "NCCL's RAS was not asked, since the job does not listen for it",
            "It needs NCCL 2.24 or later, and NCCL_RAS_ENABLE not set to 0.",
        ),
        Kind::RasShared => (
            "NCCL's RAS was not asked, since another job listens on the same port",
            "Give each job a port of its own, as in NCCL_RAS_ADDR=localhost:28029.",
        ),
        Kind::RasFailed => (
            "NCCL's RAS gave no status",
            "Try `ncclras -v` on the node. A rank that is stopped cannot answer.",
        ),
        Kind::NoFlightRecorder => (
            "The job does not offer PyTorch's flight recorder",
            "Start it with TORCH_WORKER_SERVER_SOCKET set, and run each rank within \
             `torch.distributed.elastic.control_plane.worker_main()`.",
        ),
        Kind::FlightRecorderFailed => (
            "Some ranks' flight recorders gave no dump",
            "A rank that is stopped cannot answer. If the dump is too large, lower \
             TORCH_FR_BUFFER_SIZE.",
        ),
    }
}
