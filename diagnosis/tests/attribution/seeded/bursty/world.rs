//! Everything that is settled before the first job runs. A scenario is a change to it.

use std::ops::Range;

use fastrand::Rng;

use super::chance::Draw;
use super::faults::Faults;
use super::job::{Fate, Job, Size};
use super::placement::Cluster;
use super::time::{Period, Seconds};
use super::workload::{self, COMMON_NAMES, Session, User};

const NODES: Range<usize> = 8..257;
const CARDS_A_NODE: [usize; 2] = [4, 8];
/// The share of the cards' time that the users ask for.
const LOAD: Range<f64> = 0.25..0.7;
/// The same, where very wide jobs are still to be added.
const LOAD_BESIDE_WIDE_JOBS: f64 = 0.05;

/// Jobs that a scenario submits at a set time. Several are the tasks of an array.
pub struct Booking {
    pub at: Seconds,
    pub jobs: Vec<Job>,
}

pub struct World {
    pub cluster: Cluster,
    /// Ordinary jobs run on the first so many nodes. The others are set aside.
    pub shared_nodes: usize,
    /// Whether the table shows the nodes that are set aside as a debug partition.
    pub names_partitions: bool,
    pub users: Vec<User>,
    pub job_names: Vec<String>,
    pub sessions: Vec<Session>,
    pub bookings: Vec<Booking>,
    pub faults: Faults,
    /// When the whole fleet was failing, for whatever reason.
    pub outage: Option<Period>,
    /// The seed of what chance does to the runs.
    pub luck: u64,
}

impl World {
    /// A sound cluster with ordinary traffic. One that is for very wide jobs has the most nodes.
    pub fn new(random: &mut Rng, is_for_wide_jobs: bool) -> Self {
        let mut cluster = Cluster {
            nodes: random.mostly_small(NODES),
            cards_a_node: random.one_of(&CARDS_A_NODE),
            packs_cards: random.bool(),
        };
        let mut load = random.uniform(LOAD);
        if is_for_wide_jobs {
            cluster.nodes = NODES.end - 1;
            load = LOAD_BESIDE_WIDE_JOBS;
        }
        let mut job_names = COMMON_NAMES.map(String::from).to_vec();
        let users = workload::users(random, cluster, load, &mut job_names);
        Self {
            cluster,
            shared_nodes: cluster.nodes,
            names_partitions: false,
            sessions: workload::sessions(random, &users),
            users,
            job_names,
            bookings: Vec::new(),
            faults: Faults::background(random, cluster.nodes),
            outage: None,
            luck: random.u64(..),
        }
    }

    /// Takes the last nodes away from ordinary jobs, but at most a quarter of the cluster.
    pub fn set_aside(&mut self, count: usize) -> Range<usize> {
        self.shared_nodes = self.cluster.nodes - count.min(self.cluster.nodes / 4);
        self.shared_nodes..self.cluster.nodes
    }

    /// Adds a job name, and gives its number.
    pub fn name_job(&mut self, name: &str) -> usize {
        self.job_names.push(name.into());
        self.job_names.len() - 1
    }

    pub fn any_user(&self, random: &mut Rng) -> usize {
        random.usize(..self.users.len())
    }

    /// A job of this user's for one card of any shared node, named like one of their programs.
    pub fn job_of(&self, random: &mut Rng, user: usize, own_fate: Fate) -> Job {
        Job {
            user,
            name: random.one_of(&self.users[user].programs).name,
            size: Size::Cards(1),
            time_limit: workload::time_limit_for(own_fate.after).max(own_fate.after),
            own_fate,
            only_on: None,
            first_choice: None,
        }
    }

    pub fn book(&mut self, at: Seconds, job: Job) {
        self.bookings.push(Booking {
            at,
            jobs: vec![job],
        });
    }
}
