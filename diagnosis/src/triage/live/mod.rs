//! Judges snapshots of jobs that are still running.
//!
//! `jobs` joins the nodes' parts into jobs, `motion` says whether each got on, and `groups` sorts
//! its processes by where they were. For a job that did not get on, `verdict` names the suspects,
//! from what `collectives`, `groups` and `hardware` show, and `next_step` says what to run.

mod collectives;
mod gaps;
mod groups;
mod hardware;
mod jobs;
mod motion;
mod next_step;
mod verdict;

use std::collections::{BTreeSet, HashMap};

use fleet_proto::log::Problem;
use fleet_proto::observation::Fact;
use fleet_proto::{Log, NodeHistory, NodeSnapshot, Observation, hostlist, ids};

use self::groups::Group;
use self::jobs::Job;
use self::motion::Motion;
use super::{Meanings, nodes_to_exclude, triage};
use crate::{Cause, Code, Finding, Live, LiveJob, Report};

/// All that is known of some nodes while their jobs run.
#[derive(Default)]
pub struct LiveEvidence {
    /// One for each node that was asked.
    pub snapshots: Vec<NodeSnapshot>,
    /// Ordinary logs, such as a job's output so far.
    pub logs: Vec<Log>,
    /// What the nodes' agents have seen lately.
    pub histories: Vec<NodeHistory>,
    /// Older news of the nodes does not count.
    pub since_ms: u64,
    /// The job is known to have gone quiet, so it gets a finding unless it is seen to move.
    pub has_stalled: bool,
    /// The nodes were reached with `--ssh`, as they have to be for another look.
    pub is_over_ssh: bool,
}

/// What holds for all jobs of one look.
struct Circumstances {
    has_stalled: bool,
    is_over_ssh: bool,
    /// The nodes that were last heard of too long ago to have any of the jobs' ranks.
    long_offline: BTreeSet<String>,
}

/// The report on the jobs that were running, and on what their logs and their nodes say.
pub fn triage_live(meanings: &Meanings, evidence: LiveEvidence) -> Report {
    let LiveEvidence {
        mut snapshots,
        logs,
        mut histories,
        since_ms,
        has_stalled,
        is_over_ssh,
    } = evidence;
    let circumstances = Circumstances {
        has_stalled,
        is_over_ssh,
        long_offline: offline_since(&histories, since_ms),
    };
    snapshots.sort_by(|left, right| hostlist::compare(&left.node, &right.node));
    add_news(&snapshots, &mut histories);
    let has_unread_file = logs.iter().any(|log| log.problem() == Problem::Unreadable);
    let mut report = triage(meanings, logs, &histories, since_ms);
    if has_stalled || !has_unread_file {
        // A kernel log that cannot be read is listed among the sources, and is no failure of a job.
        report
            .findings
            .retain(|finding| !finding.is(Code::LogUnreadable));
    }

    let jobs = jobs::assemble(&snapshots);
    let mut live = Live {
        watched_seconds: watched_seconds(&snapshots),
        nodes: hardware::describe_nodes(&snapshots),
        jobs: Vec::new(),
        gaps: gaps::describe(&snapshots),
    };
    let mut findings: Vec<Finding> = Vec::new();
    for job in &jobs {
        let (description, finding) = judge(job, &snapshots, &circumstances);
        live.jobs.push(description);
        // Processes with no rank may be a job to each node, and RAS tells each of them the same.
        let is_new = |new: &Finding| findings.iter().all(|known| !is_repeat(new, known));
        findings.extend(finding.filter(|new| job.has_ranks() || is_new(new)));
    }
    live.jobs.sort_by_key(|job| job.state);
    findings.sort_by_key(|finding| finding.is(Code::JobStandsStill));
    if findings.is_empty() && !has_stalled {
        findings.extend(gaps::blindness(&live));
    }

    report.findings = in_order(std::mem::take(&mut report.findings), findings, &jobs);
    let first = report.findings.first();
    report.cause = first.map_or(Cause::None, |finding| finding.cause);
    report.exclude = nodes_to_exclude(&report.findings);
    report.not_tested = vec!["the hardware itself: a look puts no load on anything".into()];
    if jobs.is_empty() {
        let note = "No process with a rank or a GPU was seen. A job in a container is seen only \
                    by an agent that sees the host's processes.";
        report.notes.push(note.into());
    }
    report.live = Some(live);
    report
}

fn offline_since(histories: &[NodeHistory], since_ms: u64) -> BTreeSet<String> {
    let is_gone = |history: &&NodeHistory| !history.online && history.last_seen_unix_ms < since_ms;
    let gone = histories.iter().filter(is_gone);
    let inventories = gone.flat_map(|history| &history.inventory);
    inventories
        .map(|inventory| inventory.node.clone())
        .collect()
}

fn watched_seconds(snapshots: &[NodeSnapshot]) -> f64 {
    let longest_ms = snapshots.iter().map(|node| node.watched_ms).max();
    longest_ms.unwrap_or(0) as f64 / 1000.0
}

fn is_repeat(new: &Finding, known: &Finding) -> bool {
    let names_someone = !new.ranks.is_empty() || !new.nodes.is_empty();
    let names_the_same = new.ranks == known.ranks && new.nodes == known.nodes;
    names_someone && new.code == known.code && names_the_same
}

/// Adds the kernel's lines and the cards that could not be read to their nodes' histories.
fn add_news(snapshots: &[NodeSnapshot], histories: &mut Vec<NodeHistory>) {
    let mut index_by_node = HashMap::new();
    for (index, history) in histories.iter().enumerate() {
        if let Some(inventory) = &history.inventory {
            index_by_node.insert(inventory.node.clone(), index);
        }
    }
    for snapshot in snapshots.iter().filter(|snapshot| snapshot.was_taken()) {
        let observation = |device: String, fact| Observation {
            device,
            unix_ms: snapshot.unix_ms,
            fact: Some(fact),
            ..Observation::default()
        };
        let clues = snapshot.kernel_clues.iter();
        let mut news: Vec<_> = clues
            .map(|clue| observation(String::new(), Fact::Clue(clue.clone())))
            .collect();
        for card in &snapshot.cards {
            if let Some(failure) = hardware::own_failure(card) {
                let device = ids::gpu(&snapshot.node, card.index);
                news.push(observation(device, Fact::Ending(failure.clone())));
            }
        }
        match index_by_node.get(&snapshot.node) {
            Some(&index) => histories[index].observations.extend(news),
            None => histories.push(NodeHistory {
                inventory: snapshot.inventory.clone(),
                online: true,
                last_seen_unix_ms: snapshot.unix_ms,
                observations: news,
            }),
        }
    }
}

fn judge(
    job: &Job<'_>,
    nodes: &[NodeSnapshot],
    circumstances: &Circumstances,
) -> (LiveJob, Option<Finding>) {
    let mut motion = Motion::of(job);
    let by_collectives = motion.may_hang().then(|| collectives::compare(job, nodes));
    let by_collectives = by_collectives.flatten();
    if by_collectives.is_some() {
        motion = Motion::NoCollective;
    }
    let groups = groups::sort(job);
    let case = verdict::Case {
        job,
        nodes,
        groups: &groups,
        motion,
        circumstances,
    };
    let finding = case.finding(by_collectives);
    (describe(job, motion, &groups, finding.as_ref()), finding)
}

fn describe(
    job: &Job<'_>,
    motion: Motion,
    groups: &[Group<'_>],
    finding: Option<&Finding>,
) -> LiveJob {
    let suspects = finding.iter().flat_map(|finding| &finding.ranks);
    let suspects: BTreeSet<_> = suspects.copied().collect();
    let mut groups: Vec<_> = match groups {
        [only] if !only.says_something() => Vec::new(),
        _ => groups.iter().map(|own| own.describe(&suspects)).collect(),
    };
    groups.sort_by_key(|group| !group.suspect);
    let mut summary = vec![motion.sentence(job)];
    summary.extend(hardware::overview(job));
    LiveJob {
        name: job.name.clone(),
        user: job.first.user.clone(),
        command: job.first.job.clone().unwrap_or_default().command,
        nodes: hostlist::fold(job.node_names()),
        world_size: job.has_ranks().then_some(job.first.world_size),
        processes: job.members.len(),
        state: motion.state(),
        has_started_collectives: motion == Motion::StartedCollectives,
        summary: summary.join(" "),
        groups,
    }
}

/// A known cause comes before a suspect, unless it is on a node that none of the jobs uses.
fn in_order(of_logs: Vec<Finding>, of_jobs: Vec<Finding>, jobs: &[Job<'_>]) -> Vec<Finding> {
    let mut concerned: BTreeSet<_> = jobs.iter().flat_map(Job::node_names).collect();
    concerned.extend(of_jobs.iter().flat_map(Finding::places));
    let explains = |finding: &Finding| {
        let is_of_job = finding.places().next().is_none()
            || finding.places().any(|node| concerned.contains(node));
        finding.cause != Cause::Undetermined && is_of_job
    };
    let (causes, others): (Vec<_>, Vec<_>) = of_logs.into_iter().partition(explains);
    [causes, of_jobs, others].concat()
}
