//! Picks each job's ranks from among the node's processes. It does no I/O.
//!
//! A rank's variables are also those of the shell above it and of the data loaders below it, and
//! a launcher has those of the launcher that started it. Only one process stands for each rank.

use std::collections::{BTreeMap, BTreeSet};

use fleet_proto::gap::Kind;
use fleet_proto::{CardSnapshot, Gap, Job, JobSnapshot, Look, ProcessSnapshot};

use super::launch::Launch;
use super::process_table::{Access, Entry, ProcessTable, Program};

/// The most jobs of one node, and the most processes of them all, that are watched.
const MOST_JOBS: usize = 32;
const MOST_PROCESSES: usize = 256;

/// One node's part of a job, before it is watched.
pub(super) struct FoundJob {
    /// Its processes are in the order of `entries`.
    pub snapshot: JobSnapshot,
    pub entries: Vec<Entry>,
}

/// The node's jobs, and why there may be more.
pub(super) struct Found {
    pub jobs: Vec<FoundJob>,
    pub gaps: Vec<Gap>,
}

/// What the processes of one job share.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct JobKey {
    user_id: u32,
    scheduler_id: String,
    launch_id: String,
    world_size: u32,
}

/// A process that stands for a rank, or that matters though it has none.
struct Member<'a> {
    entry: &'a Entry,
    launch: Option<Launch>,
}

struct Search<'a> {
    table: &'a ProcessTable,
    /// The cards that each process computes on, by its id.
    cards: BTreeMap<u32, Vec<u32>>,
}

/// Finds the jobs that `look` asks for. `is_one_job` says that the whole table is one job's.
pub(super) fn find(
    table: &ProcessTable,
    cards: &[CardSnapshot],
    look: &Look,
    is_one_job: bool,
) -> Found {
    let search = Search::new(table, cards);
    let mut members = search.ranks(is_one_job);
    members.extend(search.other_card_holders(&members));
    if members.is_empty() && is_one_job {
        members = search.main_programs();
    }
    let mut members_by_job = BTreeMap::<_, Vec<_>>::new();
    for member in members {
        let key = search.job_of(&member);
        members_by_job.entry(key).or_default().push(member);
    }
    let mut jobs: Vec<_> = members_by_job
        .into_iter()
        .map(|(key, members)| search.describe(key, members))
        .filter(|job| look.takes(&job.snapshot))
        .collect();

    let mut gaps = search.gaps(is_one_job, !jobs.is_empty());
    gaps.extend(keep_within_limits(&mut jobs));
    Found { jobs, gaps }
}

/// Leaves out whole jobs, and those that use no card first.
fn keep_within_limits(jobs: &mut Vec<FoundJob>) -> Option<Gap> {
    let uses_no_card = |job: &FoundJob| {
        let mut processes = job.snapshot.processes.iter();
        processes.all(|process| process.gpus.is_empty())
    };
    jobs.sort_by_key(uses_no_card);
    let found = jobs.len();
    let mut room = MOST_PROCESSES;
    jobs.retain(|job| {
        let fits = job.entries.len() <= room;
        if fits {
            room -= job.entries.len();
        }
        fits
    });
    jobs.truncate(MOST_JOBS);
    let detail = format!("it watches up to {MOST_JOBS} jobs and {MOST_PROCESSES} processes");
    (jobs.len() < found).then(|| Gap::new(Kind::TooMuch, detail))
}

impl<'a> Search<'a> {
    fn new(table: &'a ProcessTable, snapshots: &[CardSnapshot]) -> Self {
        let mut cards = BTreeMap::<_, Vec<_>>::new();
        for card in snapshots {
            let holders = card.holders.iter();
            for &pid in holders.flat_map(|holders| holders.processes.keys()) {
                cards.entry(pid).or_default().push(card.index);
            }
        }
        Self { table, cards }
    }

    fn entries(&self) -> impl Iterator<Item = &'a Entry> + use<'a> {
        let entries = self.table.0.values();
        entries.filter(|entry| entry.program != Program::Ours)
    }

    fn holds_card(&self, entry: &Entry) -> bool {
        self.cards.contains_key(&entry.pid)
    }

    /// One process for each rank.
    fn ranks(&self, is_one_job: bool) -> Vec<Member<'a>> {
        let launchers = self.launchers();
        let mut candidates = BTreeMap::<_, Vec<_>>::new();
        for entry in self.entries() {
            let Some(launch) = entry.variables.launch() else {
                continue;
            };
            // Anything that srun starts alone is rank 0 of 1.
            let matters = launch.world_size > 1 || is_one_job || self.holds_card(entry);
            if matters && !launchers.contains(&entry.pid) {
                let rank = launch.rank;
                let launch = Some(launch);
                let member = Member { entry, launch };
                let key = (self.job_of(&member), rank);
                candidates.entry(key).or_default().push(member);
            }
        }
        let best = |members: Vec<Member<'a>>| {
            let members = members.into_iter();
            members.min_by_key(|member| self.unlikeliness(member.entry))
        };
        let mut ranks_by_job = BTreeMap::<_, usize>::new();
        for (job, _) in candidates.keys() {
            *ranks_by_job.entry(job.clone()).or_default() += 1;
        }
        // `mp.spawn` is for a task that has a node to itself.
        candidates.retain(|(job, _), members| {
            ranks_by_job[job] > 1 || !self.are_spawned_workers(members)
        });
        candidates.into_values().filter_map(best).collect()
    }

    /// Whether the processes with one rank's variables are several workers, each with ranks of its
    /// own that no variable gives, as those of `mp.spawn` are.
    fn are_spawned_workers(&self, members: &[Member<'_>]) -> bool {
        let is_worker = |member: &&Member<'_>| {
            let mut ancestors = self.table.ancestors(member.entry);
            self.holds_card(member.entry) && !ancestors.any(|above| self.holds_card(above))
        };
        let is_by_torchrun = |member: &Member<'_>| {
            member
                .launch
                .as_ref()
                .is_some_and(|launch| launch.is_by_torchrun)
        };
        members.iter().filter(is_worker).count() > 1 && !members.iter().any(is_by_torchrun)
    }

    /// Orders the processes of one rank, so that the one that does its work comes first.
    fn unlikeliness(&self, entry: &Entry) -> impl Ord + use<> {
        (
            !self.holds_card(entry),
            entry.program != Program::Python,
            entry.program == Program::Wrapper,
            self.table.ancestors(entry).count(),
            entry.start_ticks,
        )
    }

    /// The processes that have a rank only because they were given one to start other ranks with.
    fn launchers(&self) -> BTreeSet<u32> {
        let numbers = |launch: Launch| (launch.rank, launch.world_size, launch.is_by_torchrun);
        let mut launchers = BTreeSet::new();
        for entry in self.entries() {
            let Some(own) = entry.variables.launch().map(numbers) else {
                continue;
            };
            for ancestor in self.table.ancestors(entry) {
                let theirs = ancestor.variables.launch().map(numbers);
                if theirs.is_some_and(|theirs| theirs != own) && !self.holds_card(ancestor) {
                    launchers.insert(ancestor.pid);
                }
            }
        }
        // What a launcher starts beside the ranks, such as `tee`, has the launcher's variables.
        let of_launchers: BTreeSet<_> = launchers
            .iter()
            .filter_map(|pid| self.table.0.get(pid))
            .filter_map(|entry| self.outer_identity(entry))
            .collect();
        let is_beside = |entry: &&Entry| {
            let identity = self.outer_identity(entry);
            !self.holds_card(entry) && identity.is_some_and(|own| of_launchers.contains(&own))
        };
        launchers.extend(self.entries().filter(is_beside).map(|entry| entry.pid));
        launchers
    }

    /// The job and the rank that a process's variables give, unless torchrun set them.
    fn outer_identity(&self, entry: &Entry) -> Option<(JobKey, u32)> {
        let launch = entry.variables.launch()?;
        let rank = launch.rank;
        let is_by_torchrun = launch.is_by_torchrun;
        let launch = Some(launch);
        (!is_by_torchrun).then(|| (self.job_of(&Member { entry, launch }), rank))
    }

    /// The processes that compute on a card and have no rank, as those of `mp.spawn` have none.
    fn other_card_holders(&self, ranks: &[Member<'a>]) -> Vec<Member<'a>> {
        let rank_pids: BTreeSet<_> = ranks.iter().map(|member| member.entry.pid).collect();
        self.entries()
            .filter(|entry| self.holds_card(entry) && !rank_pids.contains(&entry.pid))
            .map(Member::without_rank)
            .collect()
    }

    /// Of a job with no rank and no card: its topmost Python processes, or else its other programs.
    fn main_programs(&self) -> Vec<Member<'a>> {
        for program in [Program::Python, Program::Other, Program::Wrapper] {
            let runs_it = |entry: &Entry| entry.program == program;
            let topmost: Vec<_> = self
                .entries()
                .filter(|entry| runs_it(entry) && !self.table.ancestors(entry).any(runs_it))
                .map(Member::without_rank)
                .collect();
            if !topmost.is_empty() {
                return topmost;
            }
        }
        Vec::new()
    }

    fn job_of(&self, member: &Member<'_>) -> JobKey {
        let entry = member.entry;
        let (launch_id, world_size) = match &member.launch {
            Some(launch) => (launch.id.clone(), launch.world_size),
            None => {
                let ancestors = self.table.ancestors(entry);
                let pythons = ancestors.take_while(|above| above.program == Program::Python);
                (format!("pid-{}", pythons.last().unwrap_or(entry).pid), 0)
            }
        };
        JobKey {
            user_id: entry.user_id,
            scheduler_id: entry.variables.scheduler_id(),
            launch_id,
            world_size,
        }
    }

    fn describe(&self, key: JobKey, members: Vec<Member<'_>>) -> FoundJob {
        let first = members.first();
        let launch = first.and_then(|first| first.launch.as_ref());
        let process = |member: &Member<'_>| {
            let entry = member.entry;
            ProcessSnapshot {
                pid: entry.pid,
                own_pid: entry.own_pid,
                start_ticks: entry.start_ticks,
                rank: member.launch.as_ref().map(|launch| launch.rank),
                gpus: self.cards.get(&entry.pid).cloned().unwrap_or_default(),
                shares_network: entry.shares_network,
                ..ProcessSnapshot::default()
            }
        };
        let snapshot = JobSnapshot {
            user: first.map_or(String::new(), |first| first.entry.user_name.clone()),
            scheduler_id: key.scheduler_id,
            launch_id: key.launch_id,
            world_size: key.world_size,
            local_size: launch.map_or(0, |launch| launch.local_size),
            is_under_torchrun: launch.is_some_and(|launch| launch.is_by_torchrun),
            job: first.map(|first| Job {
                command: first.entry.command.clone(),
                directory: first.entry.directory.clone(),
            }),
            processes: members.iter().map(process).collect(),
            ..JobSnapshot::default()
        };
        let entries = members.iter().map(|member| member.entry.clone()).collect();
        FoundJob { snapshot, entries }
    }

    fn gaps(&self, is_one_job: bool, has_found_jobs: bool) -> Vec<Gap> {
        // A node has at least the agent's own process.
        if self.table.0.is_empty() && !is_one_job {
            return vec![Gap::new(Kind::ProcessUnreadable, "none could be listed")];
        }
        let mut gaps = Vec::new();
        let may_be_job = |entry: &Entry| {
            // Most nodes run some daemon of root's in Python, but a container's job is root's too.
            let may_be_daemon = entry.user_id == 0 && has_found_jobs;
            self.holds_card(entry) || (entry.program == Program::Python && !may_be_daemon)
        };
        let mut denied = self
            .entries()
            .filter(|entry| entry.access == Access::Denied);
        if denied.any(may_be_job) {
            gaps.push(Gap::new(Kind::OtherAccounts, ""));
        }
        if let Some(stuck) = self.entries().find(|entry| entry.access == Access::Stuck) {
            let detail = format!("pid {}", stuck.pid);
            gaps.push(Gap::new(Kind::ProcessUnreadable, detail));
        }
        let is_hidden = |pid: &u32| !self.table.0.contains_key(pid);
        if !is_one_job && self.cards.keys().any(is_hidden) {
            gaps.push(Gap::new(Kind::HiddenProcesses, ""));
        }
        gaps
    }
}

impl<'a> Member<'a> {
    fn without_rank(entry: &'a Entry) -> Self {
        let launch = None;
        Self { entry, launch }
    }
}

#[cfg(test)]
mod tests;
