//! Joins the parts that the nodes have seen into jobs, and keeps different jobs apart.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use fleet_proto::process_snapshot::State;
use fleet_proto::{JobSnapshot, NodeSnapshot, ProcessSnapshot, Ranks, hostlist, text};

use crate::triage::ranks::list_ranks;

/// A process whose threads used less than one part in this many of a processor is at rest.
const TIME_PER_BUSY_TIME: u64 = 10;
/// The names by which a rank may reach a meeting point on its own node.
const OWN_NODE: [&str; 3] = ["localhost", "127.0.0.1", "::1"];

/// One process of a job, and its node.
#[derive(Clone, Copy)]
pub(super) struct Member<'a> {
    pub node: &'a NodeSnapshot,
    pub process: &'a ProcessSnapshot,
}

/// One node's part of a job.
pub(super) struct Part<'a> {
    pub node: &'a NodeSnapshot,
    pub job: &'a JobSnapshot,
    pub members: Vec<Member<'a>>,
}

/// A job, as far as the nodes have seen it.
pub(super) struct Job<'a> {
    pub name: String,
    /// Its first part, which stands for them all in what they share.
    pub first: &'a JobSnapshot,
    pub parts: Vec<Part<'a>>,
    /// The processes of all parts, in the order of their ranks.
    pub members: Vec<Member<'a>>,
}

/// What the parts of one job share.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Key<'a> {
    user: &'a str,
    scheduler_id: &'a str,
    size: usize,
    launch_id: &'a str,
}

pub(super) fn assemble(nodes: &[NodeSnapshot]) -> Vec<Job<'_>> {
    let mut jobs = Vec::new();
    let mut parts_by_key = BTreeMap::<_, Vec<_>>::new();
    for part in parts(nodes) {
        match Key::of(part.job) {
            // A part that has all ranks is a job, however many others look like it.
            Some(key) if part.ranks() < key.size => parts_by_key.entry(key).or_default().push(part),
            _ => jobs.extend(Job::of(vec![part])),
        }
    }
    join_local_meeting_points(&mut parts_by_key);
    for parts in parts_by_key.into_values() {
        if have_distinct_ranks(&parts) {
            jobs.extend(Job::of(one_for_each_node(parts)));
        } else {
            // These are several jobs, and nothing tells which parts belong together.
            jobs.extend(parts.into_iter().filter_map(|part| Job::of(vec![part])));
        }
    }
    jobs
}

/// Each node's parts, without the processes that have ended or that are another node's.
///
/// Agents that share a machine see the same processes. Such a process goes to the agent whose card
/// it uses, or else whose network it is in.
fn parts(nodes: &[NodeSnapshot]) -> Vec<Part<'_>> {
    let mut parts = Vec::new();
    for node in nodes {
        for job in &node.jobs {
            let processes = job.processes.iter();
            let running = processes.filter(|process| process.state() != State::Ended);
            let members = running.map(|process| Member { node, process }).collect();
            parts.push(Part { node, job, members });
        }
    }
    let mut owners = HashMap::new();
    for member in parts.iter().flat_map(|part| &part.members) {
        let owner = owners.entry(member.identity()).or_insert(*member);
        if member.claim() > owner.claim() {
            *owner = *member;
        }
    }
    for part in &mut parts {
        part.members.retain(|member| {
            let owner = owners.get(&member.identity());
            owner.is_some_and(|owner| std::ptr::eq(owner.process, member.process))
        });
    }
    parts.retain(|part| !part.members.is_empty());
    parts
}

/// The first node of a job may call its meeting point `localhost`, and the others by its name.
fn join_local_meeting_points<'a>(parts_by_key: &mut BTreeMap<Key<'a>, Vec<Part<'a>>>) {
    let local_keys = parts_by_key.keys().filter(|key| key.meets_locally());
    for local in local_keys.copied().collect::<Vec<_>>() {
        let fits = |key: &&Key<'_>| !key.meets_locally() && key.by_port() == local.by_port();
        let fitting: Vec<_> = parts_by_key.keys().filter(fits).copied().collect();
        if let [only] = fitting[..] {
            let parts = parts_by_key.remove(&local).unwrap_or_default();
            parts_by_key.entry(only).or_default().extend(parts);
        }
    }
}

fn have_distinct_ranks(parts: &[Part<'_>]) -> bool {
    let members = parts.iter().flat_map(|part| &part.members);
    let mut ranks = members.filter_map(|member| member.process.rank);
    let mut seen = BTreeSet::new();
    ranks.all(|rank| seen.insert(rank))
}

/// Joins the parts that share a node. An agent makes a part of each task whose rank it cannot read.
fn one_for_each_node(parts: Vec<Part<'_>>) -> Vec<Part<'_>> {
    let mut joined: Vec<Part<'_>> = Vec::new();
    for part in parts {
        match joined.last_mut() {
            Some(last) if std::ptr::eq(last.node, part.node) => last.members.extend(part.members),
            _ => joined.push(part),
        }
    }
    joined
}

/// The number of a job's ranks on all nodes, by its variables or else by its RAS. It is 0 if
/// neither says.
fn ranks_in_all(job: &JobSnapshot) -> usize {
    if job.world_size > 0 {
        return job.world_size as usize;
    }
    let view = job.ras.as_ref().and_then(|ras| ras.ranks.as_ref());
    view.map_or(0, |view| view.world_size as usize)
}

impl Part<'_> {
    /// The number of cards that its processes compute on.
    pub(super) fn cards(&self) -> usize {
        let cards = self.members.iter().flat_map(|member| &member.process.gpus);
        cards.collect::<BTreeSet<_>>().len()
    }

    /// How many of the job's ranks it has. RAS counts one for each card, whichever process has it.
    fn ranks(&self) -> usize {
        if self.job.world_size > 0 {
            self.members.len()
        } else {
            self.members.len().max(self.cards())
        }
    }
}

impl<'a> Key<'a> {
    /// It is `None` if nothing ties the part to those on other nodes.
    fn of(job: &'a JobSnapshot) -> Option<Self> {
        let launch_id = if job.world_size > 0 {
            &job.launch_id
        } else {
            let of_ras = job.ras.as_ref().map(|ras| &ras.job_id);
            of_ras.filter(|id| !id.is_empty())?
        };
        Some(Self {
            user: &job.user,
            scheduler_id: &job.scheduler_id,
            size: ranks_in_all(job),
            launch_id,
        })
    }

    fn meets_locally(&self) -> bool {
        let meeting_point = self.launch_id.rsplit_once(':');
        meeting_point.is_some_and(|(host, _)| OWN_NODE.contains(&host))
    }

    /// The key without its meeting point's host.
    fn by_port(self) -> Option<Self> {
        let (_, launch_id) = self.launch_id.rsplit_once(':')?;
        Some(Self { launch_id, ..self })
    }
}

impl<'a> Job<'a> {
    fn of(parts: Vec<Part<'a>>) -> Option<Self> {
        let first = parts.first()?.job;
        let members = parts.iter().flat_map(|part| &part.members);
        let mut members: Vec<_> = members.copied().collect();
        members.sort_by_key(|member| member.process.rank);
        Some(Self {
            name: first.name(),
            first,
            parts,
            members,
        })
    }

    pub(super) fn has_ranks(&self) -> bool {
        self.first.world_size > 0
    }

    pub(super) fn world_size(&self) -> u32 {
        self.first.world_size.min(Ranks::MOST)
    }

    /// The number of its ranks, which RAS may know where the processes' own ranks are not known.
    pub(super) fn size(&self) -> usize {
        ranks_in_all(self.first).min(Ranks::MOST as usize)
    }

    pub(super) fn is_on_one_node(&self) -> bool {
        self.parts.len() == 1 && self.unseen() == 0
    }

    /// How many of its ranks are in none of its parts.
    pub(super) fn unseen(&self) -> usize {
        let seen = self.parts.iter().map(Part::ranks).sum();
        self.size().saturating_sub(seen)
    }

    /// Which ranks those are. It is empty if the processes' ranks are not known.
    pub(super) fn unseen_ranks(&self) -> BTreeSet<u32> {
        let seen = ranks_of(&self.members);
        let all = 0..self.world_size();
        all.filter(|rank| !seen.contains(rank)).collect()
    }

    /// The most ranks that it has on any node.
    pub(super) fn ranks_a_node(&self) -> usize {
        let of_part = |part: &Part<'_>| part.ranks().max(part.job.local_size as usize);
        self.parts.iter().map(of_part).max().unwrap_or(1)
    }

    pub(super) fn node_names(&self) -> impl Iterator<Item = &'a str> {
        self.parts.iter().map(|part| part.node.node.as_str())
    }

    /// How long it was watched, as in "10s".
    pub(super) fn watch_text(&self) -> String {
        let shortest_ms = self.parts.iter().map(|part| part.node.watched_ms).min();
        match shortest_ms.unwrap_or(0) {
            ms @ ..1000 => format!("{ms}ms"),
            ms => text::duration(ms),
        }
    }
}

impl<'a> Member<'a> {
    /// What tells a process from all others, whichever agent sees it.
    fn identity(&self) -> (&'a str, u32, u64, Option<u32>) {
        let inventory = self.node.inventory.as_ref();
        let boot_id = inventory.map(|inventory| inventory.boot_id.as_str());
        let machine = boot_id.filter(|id| !id.is_empty());
        let process = self.process;
        (
            machine.unwrap_or(&self.node.node),
            process.pid,
            process.start_ticks,
            process.rank,
        )
    }

    /// How good a reason its agent has to call it its own.
    fn claim(&self) -> (bool, bool) {
        (!self.process.gpus.is_empty(), self.process.shares_network)
    }

    /// Whether its stack was read often enough to show a change.
    pub(super) fn was_sampled(&self) -> bool {
        let samples = self.process.stacks.iter().map(|stack| stack.samples);
        samples.fold(0, u32::saturating_add) > 1
    }

    pub(super) fn stack_changed(&self) -> bool {
        self.process.stacks.len() > 1
    }

    /// Whether its main thread never ran, and its other threads hardly did.
    pub(super) fn is_at_rest(&self) -> bool {
        let is_idle = self.process.cpu_ms <= self.node.watched_ms / TIME_PER_BUSY_TIME;
        self.process.switches == Some(0) && is_idle
    }

    /// Its state. One that is in the kernel at every look but wakes in between is only reading.
    pub(super) fn state(&self) -> State {
        match self.process.state() {
            State::InKernel if self.process.switches.unwrap_or(0) > 0 => State::Ordinary,
            state => state,
        }
    }
}

pub(super) fn ranks_of(members: &[Member<'_>]) -> BTreeSet<u32> {
    let ranks = members.iter().filter_map(|member| member.process.rank);
    ranks.collect()
}

pub(super) fn nodes_of<'a>(members: &[Member<'a>]) -> BTreeSet<&'a str> {
    let nodes = members.iter().map(|member| member.node.node.as_str());
    nodes.collect()
}

/// As in "Rank 3 (pid 4711) on n02" or "Ranks 0-2 on n[01-02]", to start a sentence.
pub(super) fn subject(members: &[Member<'_>]) -> String {
    let ranks = ranks_of(members);
    let listed = list_ranks(&ranks).replacen('r', "R", 1);
    let who = match members {
        [only] if ranks.is_empty() => format!("Process {}", only.process.pid),
        [only] => format!("{listed} (pid {})", only.process.pid),
        _ if ranks.is_empty() => format!("{} processes", members.len()),
        _ => listed,
    };
    format!("{who} on {}", hostlist::fold(nodes_of(members)))
}
