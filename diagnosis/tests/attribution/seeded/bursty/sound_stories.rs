//! The scenarios in which failures gather on some nodes, though all hardware is sound.

use std::collections::BTreeSet;
use std::ops::Range;

use fastrand::Rng;

use super::chance::Draw;
use super::faults::Absence;
use super::job::{Fate, Job, Size, State};
use super::simulation::simulate;
use super::time::{DAY, END, HOUR, MINUTE, Period, Seconds};
use super::workload::{LENGTH_SPREAD, time_limit_for, time_of_work};
use super::world::{Booking, World};

/// When an incident may begin. There is ordinary traffic before it and after it.
const INCIDENT_START: Period = 2 * DAY..END - 2 * DAY;
/// How many nodes a group, a partition or a queue has to itself.
const FEW_NODES: Range<usize> = 2..5;
/// The median length of the sound jobs that a story adds.
const USUAL_LENGTH: Seconds = 20 * MINUTE;

pub fn retry_storm(world: &mut World, random: &mut Rng) {
    const CRON_INTERVAL: Seconds = 6 * HOUR;
    const RETRIES: Range<usize> = 200..1500;
    const RETRY_INTERVAL: Period = 10..3 * MINUTE;
    const NEIGHBOURS: usize = 2;
    const RETRIES_ON_NEIGHBOURS: f64 = 0.2;

    let user = world.any_user(random);
    let name = world.name_job("cron-ingest");
    let home = random.usize(..world.shared_nodes - NEIGHBOURS);
    let cron_job = |world: &World, random: &mut Rng, fate, node| Job {
        name,
        first_choice: Some(node),
        ..world.job_of(random, user, fate)
    };
    let began = random.u64(INCIDENT_START);
    let interval = random.mostly_short(RETRY_INTERVAL);
    let storm = began..began + interval * random.mostly_small(RETRIES) as Seconds;
    for at in every(CRON_INTERVAL, 0..END).filter(|at| !storm.contains(at)) {
        let fate = completes(random);
        world.book(at, cron_job(world, random, fate, home));
    }
    for at in every(interval, storm) {
        let node = if random.happens(RETRIES_ON_NEIGHBOURS) {
            home + random.usize(1..=NEIGHBOURS)
        } else {
            home
        };
        let fate = Fate::false_start(random);
        world.book(at, cron_job(world, random, fate, node));
    }
}

/// Each member keeps their own job names, so only the time and the place tie the failures together.
pub fn broken_group(world: &mut World, random: &mut Rng) {
    const MEMBERS: Range<usize> = 3..7;
    const BROKEN_FOR: Period = 2 * HOUR..6 * HOUR;
    const SOUND_JOBS_A_MEMBER: Range<usize> = 20..120;
    const TRIES_A_MEMBER: Range<usize> = 10..60;

    let nodes = world.set_aside(random.usize(FEW_NODES));
    let began = random.u64(INCIDENT_START);
    let broken = began..began + random.u64(BROKEN_FOR);
    let count = random.usize(MEMBERS);
    for user in some_users(world, random, count) {
        let sound_jobs = random.usize(SOUND_JOBS_A_MEMBER);
        let mut times: Vec<_> = (0..sound_jobs).map(|_| time_of_work(random)).collect();
        let tries = random.usize(TRIES_A_MEMBER);
        times.extend((0..tries).map(|_| random.u64(broken.clone())));
        for at in times {
            let fate = if broken.contains(&at) {
                Fate::false_start(random)
            } else {
                completes(random)
            };
            let job = world.job_of(random, user, fate);
            world.book(at, confined(random, job, &nodes));
        }
    }
}

pub fn bad_hour(world: &mut World, random: &mut Rng) {
    const LENGTH: Period = 40 * MINUTE..90 * MINUTE;
    const RETRYING_USERS: Range<usize> = 4..16;

    let began = busy_moment(world, random);
    let outage = began..began + random.u64(LENGTH);
    let meeting_node = random.usize(..world.shared_nodes);
    let count = random.usize(RETRYING_USERS);
    for user in some_users(world, random, count) {
        for node in [meeting_node, random.usize(..world.shared_nodes)] {
            let start = random.u64(outage.clone());
            let mut session = world.users[user].session(random, user, start);
            session.last_node = Some(node);
            world.sessions.push(session);
        }
    }
    world.faults.shared_service_down = Some(outage.clone());
    world.outage = Some(outage);
}

pub fn power_cut(world: &mut World, random: &mut Rng) {
    const SHARE_OF_NODES: Range<f64> = 0.7..1.0;
    const LENGTH: Period = 30 * MINUTE..6 * HOUR;
    /// Slurm does not notice every dead node in the same second.
    const NOTICED_WITHIN: Seconds = 2 * MINUTE;

    let began = busy_moment(world, random);
    let back = began + random.mostly_short(LENGTH);
    let dark_nodes = random.uniform(SHARE_OF_NODES) * world.cluster.nodes as f64;
    for node in 0..dark_nodes.ceil() as usize {
        let absence = Absence {
            during: began + random.u64(..NOTICED_WITHIN)..back,
            state: State::NodeFail,
            fault: None,
        };
        world.faults.add_absence(node, absence);
    }
    world.outage = Some(began..back);
}

pub fn long_job_nodes(world: &mut World, random: &mut Rng) {
    const LENGTH: Period = DAY..4 * DAY;
    /// At this rate a fifth to a half of the long jobs fail, and about one short job in a hundred.
    const FAILURES_A_NODE_HOUR: Range<f64> = 0.004..0.012;
    const JOBS_A_CARD: usize = 18;

    let nodes = world.set_aside(random.usize(FEW_NODES));
    world.faults.failures_a_node_hour = random.uniform(FAILURES_A_NODE_HOUR);
    for _ in 0..JOBS_A_CARD * nodes.len() * world.cluster.cards_a_node {
        let user = world.any_user(random);
        let fate = Fate::completes(random.u64(LENGTH));
        let job = world.job_of(random, user, fate);
        world.book(time_of_work(random), confined(random, job, &nodes));
    }
}

pub fn debug_partition(world: &mut World, random: &mut Rng) {
    const VISITS: Range<usize> = 150..500;
    const TRIES_A_VISIT: Range<usize> = 1..12;
    const FAILING_SHARE: Range<f64> = 0.4..0.8;
    const TEST_LENGTH: Period = 10..15 * MINUTE;
    const EDITING: Period = 30..15 * MINUTE;

    let nodes = world.set_aside(random.usize(FEW_NODES));
    let failing_share = random.uniform(FAILING_SHARE);
    for _ in 0..random.usize(VISITS) {
        let user = world.any_user(random);
        let passes = Fate::completes(random.mostly_short(TEST_LENGTH));
        let test = world.job_of(random, user, passes);
        let test = confined(random, test, &nodes);
        let mut at = time_of_work(random);
        for _ in 0..random.mostly_small(TRIES_A_VISIT) {
            let mut job = test.clone();
            if random.happens(failing_share) {
                job.own_fate = Fate::false_start(random);
            }
            let next = at + job.own_fate.after + random.mostly_short(EDITING);
            world.book(at, job);
            at = next;
        }
    }
}

pub fn owned_node(world: &mut World, random: &mut Rng) {
    const JOBS: Range<usize> = 150..900;
    const FAILING_SHARE: Range<f64> = 0.5..0.95;

    let node = world.set_aside(1);
    let owner = world.any_user(random);
    world.sessions.retain(|session| session.user != owner);
    let failing_share = random.uniform(FAILING_SHARE);
    for _ in 0..random.usize(JOBS) {
        let mut fate = completes(random);
        if random.happens(failing_share) {
            let after = random.mostly_short(1..fate.after + 1);
            fate = Fate::fails(random, after);
        }
        let job = world.job_of(random, owner, fate);
        world.book(time_of_work(random), confined(random, job, &node));
    }
}

/// Its tasks die so fast that a few nodes take them all.
pub fn huge_array(world: &mut World, random: &mut Rng) {
    const TASKS: Range<usize> = 1000..5000;

    let user = world.any_user(random);
    let fate = Fate::false_start(random);
    let mut task = world.job_of(random, user, fate);
    task.first_choice = Some(random.usize(..world.shared_nodes));
    world.bookings.push(Booking {
        at: random.u64(INCIDENT_START),
        jobs: vec![task; random.usize(TASKS)],
    });
}

pub fn wide_jobs(world: &mut World, random: &mut Rng) {
    const JOBS: Range<usize> = 400..700;
    const WIDTH: Range<usize> = 8..241;
    const WIDE_LENGTH: Seconds = 2 * HOUR;
    /// At this rate a job of 200 nodes lasts 5 to 25 hours between failures.
    const FAILURES_A_NODE_HOUR: Range<f64> = 0.0002..0.001;
    const FALSE_STARTS: f64 = 0.1;

    world.faults.failures_a_node_hour = random.log_uniform(FAILURES_A_NODE_HOUR);
    for _ in 0..random.usize(JOBS) {
        let user = world.any_user(random);
        let fate = if random.happens(FALSE_STARTS) {
            Fate::false_start(random)
        } else {
            Fate::completes(random.log_normal(WIDE_LENGTH, LENGTH_SPREAD))
        };
        let job = Job {
            size: Size::Nodes(random.mostly_small(WIDTH)),
            first_choice: Some(random.usize(..world.shared_nodes)),
            ..world.job_of(random, user, fate)
        };
        world.book(random.u64(..END), job);
    }
}

pub fn timeout_user(world: &mut World, random: &mut Rng) {
    const JOBS: Range<usize> = 150..600;
    const LIMIT: Period = 30 * MINUTE..4 * HOUR;

    let user = world.any_user(random);
    world.sessions.retain(|session| session.user != user);
    let favourites = [(); 2].map(|()| random.usize(..world.shared_nodes));
    let fate = Fate::times_out(time_limit_for(random.mostly_short(LIMIT)));
    for _ in 0..random.usize(JOBS) {
        let job = Job {
            first_choice: Some(random.one_of(&favourites)),
            ..world.job_of(random, user, fate)
        };
        world.book(time_of_work(random), job);
    }
}

/// The fate of a sound job of ordinary length.
fn completes(random: &mut Rng) -> Fate {
    Fate::completes(random.log_normal(USUAL_LENGTH, LENGTH_SPREAD))
}

/// The job, for any one of these nodes and no other.
fn confined(random: &mut Rng, job: Job, nodes: &Range<usize>) -> Job {
    Job {
        only_on: Some(nodes.clone()),
        first_choice: Some(random.usize(nodes.clone())),
        ..job
    }
}

/// So many different users, or all if there are fewer.
fn some_users(world: &World, random: &mut Rng, count: usize) -> Vec<usize> {
    let mut users: Vec<_> = (0..world.users.len()).collect();
    random.shuffle(&mut users);
    users.truncate(count);
    users
}

fn every(interval: Seconds, period: Period) -> impl Iterator<Item = Seconds> {
    period.step_by(interval as usize)
}

/// A moment at which many different jobs run, since an outage of an idle cluster leaves no trace.
fn busy_moment(world: &World, random: &mut Rng) -> Seconds {
    const MOMENTS_TRIED: usize = 12;

    let rehearsal = simulate(world);
    let running_jobs = |moment: &Seconds| {
        let running = rehearsal
            .iter()
            .filter(|run| (run.allocation.start..run.end).contains(moment));
        let numbers: BTreeSet<_> = running.map(|run| run.id.number).collect();
        numbers.len()
    };
    let moments = (0..MOMENTS_TRIED).map(|_| random.u64(INCIDENT_START));
    let busiest = moments.max_by_key(running_jobs);
    busiest.unwrap_or(INCIDENT_START.start)
}
