//! Large tables for timing, in the layouts that make an analysis slow. Their runs are independent.

use std::fmt::Write;
use std::ops::Range;

use fastrand::Rng;

use super::BACKGROUND_RATE;
use super::seeded::bursty::iso_time;

const NODES: u32 = 2500;
const CARDS_A_NODE: u32 = 4;
const USERS: u32 = 200;
const ROWS_A_JOB: u32 = 30;
/// Where there are very many users, each has about this many rows.
const ROWS_A_RARE_USER: u32 = 5;
/// One job in this many is buggy.
const JOBS_A_BUGGY_JOB: u32 = 4;
/// Where there are hundreds of bad nodes, one in this many is.
const NODES_A_BAD_NODE: u32 = 8;
/// The share of its runs that a buggy job or a bad node fails.
const FAULTY_RATE: f64 = 0.6;
const WIDE_JOB_NODES: Range<u32> = 100..500;
const SPAN_SECONDS: u64 = 42 * 24 * 3600;
const RUN_SECONDS: Range<u64> = 10..7200;

/// What a table holds. Each differs from the first in one way.
#[derive(Clone, Copy, PartialEq, strum::Display)]
pub enum Layout {
    /// One job name for every 30 rows, and a quarter of the jobs buggy.
    #[strum(to_string = "many buggy jobs, with users and times")]
    BuggyJobs,
    #[strum(to_string = "many buggy jobs, without users or times")]
    BuggyJobsAlone,
    #[strum(to_string = "a job name for each row")]
    UniqueNames,
    #[strum(to_string = "one user")]
    OneUser,
    #[strum(to_string = "a user for every five rows")]
    ManyUsers,
    #[strum(to_string = "every run failing")]
    AllFailing,
    #[strum(to_string = "jobs of hundreds of nodes")]
    WideJobs,
    #[strum(to_string = "hundreds of bad nodes")]
    ManyBadNodes,
}

impl Layout {
    /// Those for which only the growth is bounded.
    pub const AWKWARD: [Self; 6] = [
        Self::UniqueNames,
        Self::OneUser,
        Self::ManyUsers,
        Self::AllFailing,
        Self::WideJobs,
        Self::ManyBadNodes,
    ];

    /// A table of so many rows, as CSV. It covers six weeks, however many they are.
    pub fn table(self, rows: u32) -> String {
        let mut random = Rng::with_seed(1);
        let has_users_and_times = self != Self::BuggyJobsAlone;
        let mut text = String::from("run,job,node,gpu,outcome");
        if has_users_and_times {
            text.push_str(",user,start,end");
        }
        for run in 0..rows {
            let job = match self {
                Self::UniqueNames => run,
                _ => random.u32(..rows / ROWS_A_JOB),
            };
            let node = random.u32(..NODES);
            let place = self.place(&mut random, node);
            let failed = random.f64() < self.chance_of_failing(job, node);
            let outcome = if failed { "FAILED" } else { "COMPLETED" };
            // Writing to a String cannot fail.
            write!(text, "\n{run},job{job},{place},{outcome}").ok();
            if has_users_and_times {
                let user = self.user(&mut random, job, rows);
                let start = SPAN_SECONDS * u64::from(run) / u64::from(rows);
                let end = start + random.u64(RUN_SECONDS);
                write!(text, ",u{user},{},{}", iso_time(start), iso_time(end)).ok();
            }
        }
        text.push('\n');
        text
    }

    /// The cells `node` and `gpu` of a run on this node, or around it.
    fn place(self, random: &mut Rng, node: u32) -> String {
        if self != Self::WideJobs {
            return format!("n{node:04},{}", random.u32(..CARDS_A_NODE));
        }
        let width = random.u32(WIDE_JOB_NODES);
        let first = node.min(NODES - width);
        format!("n[{first:04}-{:04}],\"0,1,2,3\"", first + width - 1)
    }

    fn chance_of_failing(self, job: u32, node: u32) -> f64 {
        match self {
            Self::AllFailing => 1.0,
            Self::ManyBadNodes if node.is_multiple_of(NODES_A_BAD_NODE) => FAULTY_RATE,
            _ if job.is_multiple_of(JOBS_A_BUGGY_JOB) => FAULTY_RATE,
            _ => BACKGROUND_RATE,
        }
    }

    fn user(self, random: &mut Rng, job: u32, rows: u32) -> u32 {
        match self {
            Self::OneUser => 0,
            Self::ManyUsers => random.u32(..rows / ROWS_A_RARE_USER),
            // Each user has buggy jobs and sound ones, so that no user explains the failures.
            _ => job / JOBS_A_BUGGY_JOB % USERS,
        }
    }
}
