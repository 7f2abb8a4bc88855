//! The users, their habits, and the jobs that they submit on an ordinary day.

use std::ops::Range;

use fastrand::Rng;

use super::chance::Draw;
use super::job::{Fate, Job, Size, State};
use super::placement::Cluster;
use super::time::{DAY, END, HOUR, MINUTE, Period, Seconds};

/// About how many runs a table has, before its scenario adds any.
const RUNS: f64 = 10_000.0;
/// This many sessions give about that many runs.
const SESSIONS: usize = 1250;
const USERS: Range<usize> = 5..61;
/// The user of rank k is 1/k to this power as active as the first.
const ZIPF_EXPONENT: Range<f64> = 0.7..1.3;
/// The share of a user's submissions that have a bug.
const BUG_RATE: Range<f64> = 0.01..0.5;
/// The chance that a user's next job has a bug, if the last one had.
const STREAK_CHANCE: Range<f64> = 0.88..0.99;
/// The share of bugs that end a job within seconds.
const EARLY_BUGS: f64 = 0.85;
/// The share of streaks that are of running out of memory.
const MEMORY_BUGS: f64 = 0.04;
/// The share of users whose jobs save checkpoints until their time is up.
const USERS_WHO_RUN_TO_THE_LIMIT: f64 = 0.08;
const PREEMPTIBLE_USERS: f64 = 0.2;
const PREEMPTION_CHANCE: f64 = 0.1;
const CANCEL_CHANCE: Range<f64> = 0.01..0.15;
/// The chance that a user's job asks for one of their favourite nodes.
const LOYALTY: Range<f64> = 0.0..0.9;
const FAVOURITE_NODES: Range<usize> = 1..4;
const PROGRAMS_A_USER: Range<usize> = 1..6;
/// The names that many users give their jobs. They come first among the world's job names.
pub const COMMON_NAMES: [&str; 6] = ["python", "train.sh", "bash", "run.sh", "wrap", "test"];
const COMMONLY_NAMED: f64 = 0.4;
/// The median length of a program's runs, before it is fitted to the cluster.
const USUAL_LENGTH: Period = 3 * MINUTE..4 * HOUR;
/// The standard deviation of the logarithm of a program's lengths.
pub const LENGTH_SPREAD: f64 = 1.1;
/// A large cluster is left partly idle, rather than have its jobs stretched by more than this.
const MOST_STRETCH: f64 = 3.0;
const TIME_LIMITS: [Seconds; 6] = [30 * MINUTE, HOUR, 4 * HOUR, 12 * HOUR, DAY, 2 * DAY];
const LONGEST_LIMIT: Seconds = 3 * DAY;
/// A user asks for this many times a program's usual length.
const LIMIT_MARGIN: Seconds = 8;
/// The share of the submissions for one card that are arrays.
const ARRAY_CHANCE: f64 = 0.035;
const ARRAY_TASKS: Range<usize> = 4..80;
/// The share of an array's tasks that get past a bug that the others meet.
const LUCKY_TASKS: f64 = 0.03;
const WORKING_HOURS: Period = 8 * HOUR..20 * HOUR;
const SESSIONS_IN_WORKING_HOURS: f64 = 0.65;

/// Something that a user runs again and again.
#[derive(Clone, Copy)]
pub struct Program {
    pub name: usize,
    size: Size,
    usual_length: Seconds,
}

pub struct User {
    /// The user's share of all sessions.
    activity: f64,
    pub programs: Vec<Program>,
    favourite_nodes: Vec<usize>,
    loyalty: f64,
    bug_rate: f64,
    streak_chance: f64,
    cancel_chance: f64,
    is_preemptible: bool,
    runs_to_the_limit: bool,
}

/// A user sits down, and submits one program until they have had enough.
#[derive(Clone)]
pub struct Session {
    pub start: Seconds,
    pub user: usize,
    pub program: Program,
    /// The node that the last job has just freed.
    pub last_node: Option<usize>,
    /// Each session draws for itself, so that a fault in one changes little in the others.
    pub random: Rng,
}

/// Draws users who keep about the share `load` of the cards busy, and adds their jobs' names.
pub fn users(random: &mut Rng, cluster: Cluster, load: f64, names: &mut Vec<String>) -> Vec<User> {
    let count = random.usize(USERS);
    let exponent = random.uniform(ZIPF_EXPONENT);
    let weight = |rank: usize| (rank as f64).powf(-exponent);
    let total_weight: f64 = (1..=count).map(weight).sum();
    let mut users: Vec<_> = (1..=count)
        .map(|rank| User::new(random, cluster, weight(rank) / total_weight, names))
        .collect();

    let wanted = load * (cluster.nodes * cluster.cards_a_node) as f64 * END as f64;
    let asked: f64 = users.iter().map(|user| user.card_seconds(cluster)).sum();
    let stretch = (wanted / asked).min(MOST_STRETCH);
    for program in users.iter_mut().flat_map(|user| &mut user.programs) {
        program.usual_length = (program.usual_length as f64 * stretch).ceil() as Seconds;
    }
    users
}

/// Draws the sessions of the whole six weeks.
pub fn sessions(random: &mut Rng, users: &[User]) -> Vec<Session> {
    let mut sessions = Vec::new();
    for (number, user) in users.iter().enumerate() {
        let count = (user.activity * SESSIONS as f64).ceil() as usize;
        for _ in 0..count {
            let start = time_of_work(random);
            sessions.push(user.session(random, number, start));
        }
    }
    sessions
}

/// A moment in the six weeks, more likely by day than by night.
pub fn time_of_work(random: &mut Rng) -> Seconds {
    let hours = if random.happens(SESSIONS_IN_WORKING_HOURS) {
        WORKING_HOURS
    } else {
        0..DAY
    };
    random.u64(..END / DAY) * DAY + random.u64(hours)
}

/// The shortest of the usual time limits that allows this length.
pub fn time_limit_for(length: Seconds) -> Seconds {
    let enough = TIME_LIMITS.into_iter().find(|&limit| limit >= length);
    enough.unwrap_or(LONGEST_LIMIT)
}

impl Program {
    fn new(random: &mut Rng, cluster: Cluster, names: &mut Vec<String>) -> Self {
        let name = if random.happens(COMMONLY_NAMED) {
            random.usize(..COMMON_NAMES.len())
        } else {
            names.push(format!("exp{}", names.len()));
            names.len() - 1
        };
        let percentile = random.u8(..100);
        let size = match percentile {
            0..65 => Size::Cards(1),
            65..80 => Size::Cards(2),
            80..92 => Size::Cards(cluster.cards_a_node),
            _ => Size::Nodes(random.mostly_small(2..3 + cluster.nodes / 8)),
        };
        Self {
            name,
            size,
            usual_length: random.mostly_short(USUAL_LENGTH),
        }
    }

    fn mean_card_seconds(&self, cluster: Cluster) -> f64 {
        let cards = match self.size {
            Size::Cards(cards) => cards,
            Size::Nodes(nodes) => nodes * cluster.cards_a_node,
        };
        let mean_over_median = (LENGTH_SPREAD.powi(2) / 2.0).exp();
        cards as f64 * self.usual_length as f64 * mean_over_median
    }
}

impl User {
    fn new(random: &mut Rng, cluster: Cluster, activity: f64, names: &mut Vec<String>) -> Self {
        let programs = random.usize(PROGRAMS_A_USER);
        let favourites = random.usize(FAVOURITE_NODES);
        Self {
            activity,
            programs: (0..programs)
                .map(|_| Program::new(random, cluster, names))
                .collect(),
            favourite_nodes: (0..favourites)
                .map(|_| random.usize(..cluster.nodes))
                .collect(),
            loyalty: random.uniform(LOYALTY),
            bug_rate: random.log_uniform(BUG_RATE),
            streak_chance: random.uniform(STREAK_CHANCE),
            cancel_chance: random.log_uniform(CANCEL_CHANCE),
            is_preemptible: random.happens(PREEMPTIBLE_USERS),
            runs_to_the_limit: random.happens(USERS_WHO_RUN_TO_THE_LIMIT),
        }
    }

    /// About how much of the cluster the user's runs take in all.
    fn card_seconds(&self, cluster: Cluster) -> f64 {
        let programs = self.programs.iter();
        let one_run_of_each: f64 = programs
            .map(|program| program.mean_card_seconds(cluster))
            .sum();
        self.activity * RUNS * one_run_of_each / self.programs.len() as f64
    }

    /// A session with any of the user's programs. `number` is the user's own.
    pub fn session(&self, random: &mut Rng, number: usize, start: Seconds) -> Session {
        Session {
            start,
            user: number,
            program: random.one_of(&self.programs),
            last_node: None,
            random: random.fork(),
        }
    }

    /// How the bug in the user's next submission shows, given that of the last. `None` is no bug.
    pub fn next_bug(&self, random: &mut Rng, last_bug: Option<State>) -> Option<State> {
        if last_bug.is_some() {
            return last_bug.filter(|_| random.happens(self.streak_chance));
        }
        // Streaks begin just often enough to make up the user's rate of bugs.
        let odds = self.bug_rate / (1.0 - self.bug_rate);
        if !random.happens(odds * (1.0 - self.streak_chance)) {
            None
        } else if random.happens(MEMORY_BUGS) {
            Some(State::OutOfMemory)
        } else {
            Some(State::failed(random))
        }
    }

    /// The session's next submission: one job, or the tasks of an array, which share the bug.
    pub fn submission(&self, session: &mut Session, bug: Option<State>) -> Vec<Job> {
        let program = session.program;
        let random = &mut session.random;
        let is_array = matches!(program.size, Size::Cards(1)) && random.happens(ARRAY_CHANCE);
        let tasks = if is_array {
            random.mostly_small(ARRAY_TASKS)
        } else {
            1
        };
        let favourite = random.one_of(&self.favourite_nodes);
        let favourite = random.happens(self.loyalty).then_some(favourite);
        let margin = if self.runs_to_the_limit {
            1
        } else {
            LIMIT_MARGIN
        };
        let time_limit = time_limit_for(margin * program.usual_length);
        let is_cancelled = random.happens(self.cancel_chance);
        let task = |_| {
            let is_lucky = is_array && random.happens(LUCKY_TASKS);
            let sound_fate = self.sound_fate(random, program, time_limit);
            let own_fate = match bug {
                Some(state) if !is_lucky => meet_bug(random, sound_fate, state),
                _ if is_cancelled => cut_short(random, sound_fate, State::Cancelled),
                _ => sound_fate,
            };
            Job {
                user: session.user,
                name: program.name,
                size: program.size,
                time_limit,
                own_fate,
                only_on: None,
                first_choice: session.last_node.or(favourite),
            }
        };
        (0..tasks).map(task).collect()
    }

    /// How a job ends that has no bug and is not cancelled.
    fn sound_fate(&self, random: &mut Rng, program: Program, time_limit: Seconds) -> Fate {
        let length = random.log_normal(program.usual_length, LENGTH_SPREAD);
        let fate = if self.runs_to_the_limit || length >= time_limit {
            Fate::times_out(time_limit)
        } else {
            Fate::completes(length)
        };
        if self.is_preemptible && random.happens(PREEMPTION_CHANCE) {
            cut_short(random, fate, State::Preempted)
        } else {
            fate
        }
    }
}

fn meet_bug(random: &mut Rng, sound_fate: Fate, state: State) -> Fate {
    if random.happens(EARLY_BUGS) {
        Fate {
            state,
            ..Fate::false_start(random)
        }
    } else {
        cut_short(random, sound_fate, state)
    }
}

fn cut_short(random: &mut Rng, fate: Fate, state: State) -> Fate {
    Fate {
        state,
        after: random.u64(1..=fate.after),
    }
}
