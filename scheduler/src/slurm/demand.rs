//! Which nodes Slurm's pending jobs want.
//!
//! Only Slurm can match a job to a node: features, memory, limits and backfill all have a say. So
//! this watches what Slurm does. A job that has stayed pending beside an idle node for a whole
//! cycle of the scheduler cannot use that node. Every other job that waits for nodes of its
//! partition wants it.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use fleet_proto::hostlist;

use super::command;
use super::nodes::NodeLine;
use crate::{Error, Mark};

/// By default Slurm goes through its whole queue every 60 s, and backfills every 30 s.
const SCHEDULING_CYCLE: Duration = Duration::from_secs(65);

/// The starts of the reasons of jobs that wait for nothing but nodes, or that Slurm has yet to
/// look at.
const WAITING_FOR_NODES: [&str; 7] = [
    "None",
    "SchedDefer",
    "Priority",
    "Resources",
    "NodeDown",
    "ReqNodeNotAvail",
    "Nodes required",
];

/// A pending job that waits for nodes.
pub(super) struct PendingJob {
    /// The tasks of an array share it.
    id: String,
    partitions: Vec<String>,
    node_count: usize,
    /// The nodes that it names, if it can run on no others.
    only_on: Option<Vec<String>>,
    /// A job of higher priority stands in its way.
    is_behind_another: bool,
}

impl PendingJob {
    pub fn all() -> Result<Vec<Self>, Error> {
        let options = [
            "--all",
            "--noheader",
            "--states=PD",
            "--format=%F|%P|%D|%n|%r",
        ];
        let listing = command("squeue", &options)?;
        Ok(listing.lines().filter_map(Self::parse).collect())
    }

    fn parse(line: &str) -> Option<Self> {
        let fields: Vec<_> = line.splitn(5, '|').collect();
        let [id, partitions, node_count, named_nodes, reason] = fields[..] else {
            return None;
        };
        let is_its_reason = |start: &&str| reason.starts_with(start);
        if !WAITING_FOR_NODES.iter().any(is_its_reason) {
            return None;
        }
        // What cannot be read is taken for the job that is easiest to place.
        let node_count = node_count.parse().unwrap_or(1);
        let named_nodes = hostlist::expand(named_nodes.trim_start_matches("(null)"));
        let names_all = |nodes: &Vec<String>| nodes.len() >= node_count.max(1);
        Some(Self {
            id: id.into(),
            partitions: partitions.split(',').map(String::from).collect(),
            node_count,
            only_on: named_nodes.ok().filter(names_all),
            is_behind_another: reason == "Priority",
        })
    }
}

/// The nodes of a partition that could take a job now, were none of them held.
#[derive(Clone, Copy, Default)]
struct Room {
    empty: usize,
    partly_free: usize,
}

impl Room {
    fn nodes(self) -> usize {
        self.empty + self.partly_free
    }
}

/// A job's present chance of starting in one partition.
#[derive(Clone, Copy)]
struct Chance {
    /// When the job got it.
    since: Instant,
    room: Room,
    is_behind_another: bool,
}

impl Chance {
    /// Whether it is better than the one before, so that Slurm may now decide otherwise.
    fn is_better_than(self, before: Self, job: &PendingJob) -> bool {
        let has_more_room =
            self.room.empty > before.room.empty || self.room.nodes() > before.room.nodes();
        let has_moved_up = before.is_behind_another && !self.is_behind_another;
        has_moved_up || (job.node_count > 1 && has_more_room)
    }
}

/// The stretch of time in which a node was last idle, and Slurm free to use it.
#[derive(Clone, Copy)]
struct IdleSpell {
    from: Instant,
    until: Instant,
    /// A hold has ended it.
    is_over: bool,
}

impl IdleSpell {
    /// Whether Slurm had a whole cycle in which to start a job that has had its chance `since`.
    fn has_passed_over(self, since: Instant) -> bool {
        self.until.saturating_duration_since(self.from.max(since)) >= SCHEDULING_CYCLE
    }
}

/// What has been seen of the queue and the idle nodes so far.
#[derive(Default)]
pub(super) struct Demand {
    /// By job and partition. A job that has too few nodes there has none.
    chances: HashMap<(String, String), Chance>,
    idle_spells: HashMap<String, IdleSpell>,
    last_look: Option<Instant>,
}

/// When a job last got a chance, in each partition and on each node that a job names.
#[derive(Default)]
struct NewestChances<'a> {
    in_partition: HashMap<&'a str, Instant>,
    on_node: HashMap<&'a str, Instant>,
}

fn keep_newest<'a>(newest: &mut HashMap<&'a str, Instant>, name: &'a str, since: Instant) {
    let kept = newest.entry(name).or_insert(since);
    *kept = since.max(*kept);
}

fn is_held_and_empty(node: &NodeLine) -> bool {
    node.mark() == Some(Mark::Hold) && !node.has_job()
}

impl Demand {
    /// Takes in a look at the cluster, and gives the nodes that a pending job wants.
    pub fn update(
        &mut self,
        nodes: &[NodeLine],
        jobs: &[PendingJob],
        now: Instant,
    ) -> BTreeSet<String> {
        // Jobs may have come and gone while no one looked.
        let is_recent = |then: Instant| now - then < SCHEDULING_CYCLE;
        if !self.last_look.is_some_and(is_recent) {
            *self = Self::default();
        }
        self.last_look = Some(now);
        self.update_idle_spells(nodes, now);
        let newest = self.update_chances(nodes, jobs, now);

        let mut wanted = BTreeSet::new();
        for node in nodes {
            let in_partition = newest.in_partition.get(node.partition.as_str());
            let Some(&since) = in_partition.max(newest.on_node.get(node.name.as_str())) else {
                continue;
            };
            let spell = self.idle_spells.get(&node.name);
            if !spell.is_some_and(|spell| spell.has_passed_over(since)) {
                wanted.insert(node.name.clone());
            }
        }
        wanted
    }

    fn update_idle_spells(&mut self, nodes: &[NodeLine], now: Instant) {
        let mut spells = HashMap::new();
        for node in nodes {
            let before = self.idle_spells.get(&node.name).copied();
            if node.is_idle() {
                let going_on = before.filter(|spell| !spell.is_over);
                let spell = IdleSpell {
                    from: going_on.map_or(now, |spell| spell.from),
                    until: now,
                    is_over: false,
                };
                spells.insert(node.name.clone(), spell);
            } else if let Some(mut spell) = before.filter(|_| is_held_and_empty(node)) {
                spell.is_over = true;
                spells.insert(node.name.clone(), spell);
            }
        }
        self.idle_spells = spells;
    }

    fn update_chances<'a>(
        &mut self,
        nodes: &[NodeLine],
        jobs: &'a [PendingJob],
        now: Instant,
    ) -> NewestChances<'a> {
        let rooms = rooms(nodes);
        let mut chances = HashMap::new();
        let mut newest = NewestChances::default();
        for job in jobs {
            for partition in &job.partitions {
                let room = rooms.get(partition.as_str()).copied().unwrap_or_default();
                if room.nodes() < job.node_count {
                    continue;
                }
                let key = (job.id.clone(), partition.clone());
                let mut chance = Chance {
                    since: now,
                    room,
                    is_behind_another: job.is_behind_another,
                };
                if let Some(&before) = self.chances.get(&key)
                    && !chance.is_better_than(before, job)
                {
                    chance.since = before.since;
                }
                chances.insert(key, chance);

                let Some(names) = &job.only_on else {
                    keep_newest(&mut newest.in_partition, partition, chance.since);
                    continue;
                };
                for name in names {
                    keep_newest(&mut newest.on_node, name, chance.since);
                }
            }
        }
        self.chances = chances;
        newest
    }
}

/// The room in each partition.
fn rooms(nodes: &[NodeLine]) -> HashMap<&str, Room> {
    let mut rooms = HashMap::<_, Room>::new();
    for node in nodes {
        let room = rooms.entry(node.partition.as_str()).or_default();
        if node.is_idle() || is_held_and_empty(node) {
            room.empty += 1;
        } else if node.is_partly_free() {
            room.partly_free += 1;
        }
    }
    rooms
}

#[cfg(test)]
mod tests {
    use super::*;

    const HELD: &str = "drained|fleetctl hold: under test";
    const IDLE: &str = "idle|none";
    const BUSY: &str = "allocated|none";

    struct Cluster {
        demand: Demand,
        now: Instant,
    }

    impl Cluster {
        fn new() -> Self {
            Self {
                demand: Demand::default(),
                now: Instant::now(),
            }
        }

        /// Looks every 5 s for so long at the nodes a and b of the partition gpu, and gives those
        /// that are wanted in the end.
        fn wanted_after(&mut self, seconds: u64, states: [&str; 2], queue: &str) -> String {
            let node = |(name, state)| NodeLine::parse(&format!("{name}|gpu|{state}")).unwrap();
            let nodes: Vec<_> = ["a", "b"].into_iter().zip(states).map(node).collect();
            let jobs: Vec<_> = queue.lines().filter_map(PendingJob::parse).collect();
            let mut wanted = BTreeSet::new();
            for _ in 0..seconds / 5 {
                self.now += Duration::from_secs(5);
                wanted = self.demand.update(&nodes, &jobs, self.now);
            }
            wanted.into_iter().collect()
        }
    }

    #[test]
    fn a_job_wants_the_nodes_that_it_could_run_on() {
        let wanted = |queue| Cluster::new().wanted_after(5, [HELD, HELD], queue);
        assert_eq!(wanted("1|gpu|1||Resources"), "ab");
        assert_eq!(wanted("1|cpu,gpu|2||Nodes required for job are DOWN"), "ab");
        assert_eq!(wanted("1|gpu|1|b|ReqNodeNotAvail, UnavailableNodes:b"), "b");
        assert_eq!(wanted("1|gpu|2|b|None"), "ab");
        for queue in [
            "1|cpu|1||Resources",
            "1|gpu|3||Resources",
            "1|gpu|1||Dependency",
            "1|gpu|1||JobHeldUser",
            "1|gpu|1||QOSMaxGRESPerUser",
            "nonsense",
        ] {
            assert_eq!(wanted(queue), "", "{queue}");
        }
    }

    #[test]
    fn a_job_that_slurm_leaves_pending_beside_an_idle_node_does_not_want_it() {
        let mut cluster = Cluster::new();
        let old = "1|gpu|1||Priority";
        assert_eq!(cluster.wanted_after(60, [IDLE, BUSY], old), "ab");
        assert_eq!(cluster.wanted_after(15, [IDLE, BUSY], old), "b");
        assert_eq!(cluster.wanted_after(600, [HELD, BUSY], old), "b");

        // Slurm has had no chance to try this one, however long the hold lasts.
        let with_new = "1|gpu|1||Priority\n2|gpu|1||Priority";
        assert_eq!(cluster.wanted_after(600, [HELD, BUSY], with_new), "ab");
        assert_eq!(cluster.wanted_after(5, [HELD, BUSY], old), "b");
        let moved_up = "1|gpu|1||Resources";
        assert_eq!(cluster.wanted_after(5, [HELD, BUSY], moved_up), "ab");
    }

    #[test]
    fn a_wide_job_wants_a_held_node_once_enough_others_are_free() {
        let wide = "1|gpu|2||Resources";
        for other in [BUSY, "mixed|none"] {
            let mut cluster = Cluster::new();
            cluster.wanted_after(100, [IDLE, other], wide);
            assert!(!cluster.wanted_after(5, [HELD, other], wide).contains('a'));
            assert_eq!(cluster.wanted_after(5, [HELD, IDLE], wide), "ab");
        }
    }

    #[test]
    fn what_was_seen_before_a_long_gap_is_forgotten() {
        let mut cluster = Cluster::new();
        let queue = "1|gpu|1||Priority";
        cluster.wanted_after(5, [IDLE, BUSY], queue);
        cluster.now += Duration::from_secs(600);
        assert_eq!(cluster.wanted_after(5, [IDLE, BUSY], queue), "ab");
    }
}
