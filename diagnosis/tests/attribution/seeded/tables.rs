//! Tables of past jobs on a seeded fleet.

use std::fmt::Write;

use fastrand::Rng;
use fleet_diagnosis::{Finding, Report};

use super::bursty::iso_time;

/// The card that is at fault, where one is.
pub const BAD_CARD: &str = "n1/gpu1";
pub const CARDS_A_NODE: u32 = 4;
const NODES_A_RACK: u32 = 4;
const JOBS: u32 = 10;
const DRIVERS: u32 = 3;
/// The job, driver, rack, node and card that are at fault, where one is. Cards are numbered
/// across the fleet.
const BAD_JOB: u32 = 0;
const BAD_DRIVER: u32 = 0;
const BAD_RACK: u32 = 1;
const BAD_NODE: u32 = 1;
const BAD_CARD_NUMBER: u32 = 5;

struct Model {
    name: &'static str,
    arch: &'static str,
    memory_mib: u32,
}

const fn model(name: &'static str, arch: &'static str, memory_mib: u32) -> Model {
    Model {
        name,
        arch,
        memory_mib,
    }
}

/// The nodes have these in turn.
static MODELS: [Model; 5] = [
    model("T4", "Turing", 15360),
    model("2080 Ti", "Turing", 11264),
    model("A10", "Ampere", 23028),
    model("3060", "Ampere", 12288),
    model("L4", "Ada", 23034),
];

/// What makes runs fail, beyond the background.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Planted {
    Nothing,
    /// Jobs fail at rates from 0 to 20%.
    UnevenJobs,
    BuggyJob,
    /// A buggy job that ran four times in five on one card.
    PinnedJob,
    /// A job that fails only on cards with much memory.
    SizeBug,
    BadDriver,
    BadRack,
    BadCard,
    /// A card that fails only when it is hot.
    HotCard,
    BadNode,
    /// A bad card and a buggy job.
    CardAndJob,
    /// One card in 200 is bad.
    ManyCards,
}

impl Planted {
    /// Whether a report has found this cause, and nothing else.
    pub fn is_found_in(self, report: &Report) -> bool {
        let in_short = |finding: &Finding| {
            let mut words = vec![finding.cause.to_string(), finding.follows.join("+")];
            words.extend(finding.devices.iter().chain(&finding.nodes).cloned());
            words.join(" ")
        };
        let found: Vec<_> = report.findings.iter().map(in_short).collect();
        let wanted = match self {
            Self::BuggyJob | Self::PinnedJob => "code job".into(),
            Self::SizeBug => "code job+memory_mib".into(),
            Self::BadDriver => "environment driver".into(),
            Self::BadRack => "environment rack".into(),
            Self::BadCard => format!("hardware device {BAD_CARD}"),
            Self::HotCard => format!("hardware device+temp_c {BAD_CARD}"),
            Self::BadNode => "hardware node n1".into(),
            Self::CardAndJob => format!("hardware device {BAD_CARD}; code job"),
            Self::Nothing | Self::UnevenJobs | Self::ManyCards => String::new(),
        };
        found.join("; ") == wanted
    }

    /// The chance that this cause fails a run.
    fn chance(self, job: u32, cards: &[Card]) -> f64 {
        let any = |holds: fn(&Card) -> bool| cards.iter().any(holds);
        let is_bad_job = job == BAD_JOB;
        match self {
            Self::UnevenJobs => f64::from(job) / 45.0,
            Self::BuggyJob | Self::PinnedJob if is_bad_job => 0.5,
            Self::SizeBug if is_bad_job && any(|card| card.model().memory_mib > 13_000) => 0.5,
            Self::BadDriver if any(|card| card.driver == BAD_DRIVER) => 0.15,
            Self::BadRack if any(|card| card.rack() == BAD_RACK) => 0.3,
            Self::BadCard if any(Card::is_bad) => 0.5,
            Self::HotCard if any(|card| card.is_bad() && card.celsius >= 75) => 0.95,
            Self::BadNode if any(|card| card.node == BAD_NODE) => 0.5,
            Self::CardAndJob if is_bad_job || any(Card::is_bad) => 0.5,
            Self::ManyCards if any(|card| card.number() % 200 == BAD_CARD_NUMBER) => 0.5,
            _ => 0.0,
        }
    }
}

/// The size of a fleet and of its table.
#[derive(Clone, Copy)]
pub struct Shape {
    pub nodes: u32,
    /// The table ends with the run that reaches this many rows.
    pub rows: u32,
    /// Whether a fifth of the runs use 2, 4 or 8 cards.
    pub large_runs: bool,
    /// The chance that each card fails its run for no reason.
    pub background: f64,
}

/// One card during one run.
struct Card {
    node: u32,
    index: u32,
    driver: u32,
    celsius: u32,
}

impl Card {
    fn number(&self) -> u32 {
        CARDS_A_NODE * self.node + self.index
    }

    fn is_bad(&self) -> bool {
        self.number() == BAD_CARD_NUMBER
    }

    fn rack(&self) -> u32 {
        self.node / NODES_A_RACK
    }

    fn model(&self) -> &'static Model {
        &MODELS[self.node as usize % MODELS.len()]
    }
}

/// The table as CSV.
pub fn table(seed: u64, planted: Planted, shape: Shape) -> String {
    let mut random = Rng::with_seed(seed);
    let drivers: Vec<_> = (0..shape.nodes).map(|_| random.u32(..DRIVERS)).collect();
    let mut text =
        "run,job,node,gpu,rack,model,arch,memory_mib,driver,temp_c,outcome,error\n".to_owned();
    let mut rows = 0;
    for run in 0.. {
        let job = random.u32(..JOBS);
        let may_be_pinned = planted == Planted::PinnedJob && job == BAD_JOB;
        let cards = pick_cards(&mut random, shape, &drivers, may_be_pinned);
        let failed = random.f64() < planted.chance(job, &cards)
            || cards.iter().any(|_| random.f64() < shape.background);
        let outcome = if failed {
            "fail,CUDA error: unspecified launch failure"
        } else {
            "pass,"
        };
        for card in &cards {
            let Card {
                node,
                index,
                driver,
                celsius,
            } = card;
            let Model {
                name,
                arch,
                memory_mib,
            } = card.model();
            let rack = card.rack();
            // Writing to a String cannot fail.
            writeln!(
                text,
                "{run},job{job},n{node},{index},r{rack},{name},{arch},{memory_mib},\
                 5{driver}0.1,{celsius},{outcome}"
            )
            .ok();
            rows += 1;
        }
        if rows >= shape.rows {
            break;
        }
    }
    text
}

/// The same table, with a user, a start and an end for each run that have no bearing on how it ended.
pub fn with_users_and_times(table: &str) -> String {
    const USERS: u32 = 12;
    const SPAN_SECONDS: u64 = 28 * 24 * 3600;
    const RUN_SECONDS: std::ops::Range<u64> = 120..7200;

    let mut lines = table.lines();
    let mut text = format!("{},user,start,end\n", lines.next().unwrap_or(""));
    for line in lines {
        // The rows of one run get the same cells.
        let run = line.split(',').next().and_then(|run| run.parse().ok());
        let mut random = Rng::with_seed(run.unwrap_or(0) ^ table.len() as u64);
        let user = random.u32(..USERS);
        let start = random.u64(..SPAN_SECONDS);
        let end = start + random.u64(RUN_SECONDS);
        // Writing to a String cannot fail.
        writeln!(text, "{line},u{user},{},{}", iso_time(start), iso_time(end)).ok();
    }
    text
}

/// The neighbouring cards that one run gets. `drivers` has each node's driver.
fn pick_cards(random: &mut Rng, shape: Shape, drivers: &[u32], may_be_pinned: bool) -> Vec<Card> {
    let is_large = shape.large_runs && random.u8(..5) == 0;
    let size = if is_large { 2 << random.u32(..3) } else { 1 };
    let is_pinned = may_be_pinned && random.u8(..5) > 0;
    let any_of_them = if is_pinned {
        BAD_CARD_NUMBER
    } else {
        random.u32(..CARDS_A_NODE * shape.nodes)
    };
    let first = any_of_them / size * size;
    let card = |number: u32| {
        let node = number / CARDS_A_NODE % shape.nodes;
        Card {
            node,
            index: number % CARDS_A_NODE,
            driver: drivers[node as usize],
            celsius: random.u32(55..92),
        }
    };
    (first..first + size).map(card).collect()
}

/// The table of a fleet of 8 to 256 nodes, whose hardware is sound.
pub fn sound_fleet(seed: u64) -> String {
    use Planted::*;
    const CAUSES: [Planted; 7] = [
        Nothing, UnevenJobs, BuggyJob, PinnedJob, SizeBug, BadDriver, BadRack,
    ];

    let mut random = Rng::with_seed(seed);
    let nodes = 8 << random.u32(..6);
    let background = [0.005, 0.02, 0.05][random.usize(..3)];
    let runs_a_card = 5 << random.u32(..4);
    let shape = Shape {
        nodes,
        rows: CARDS_A_NODE * nodes * runs_a_card,
        large_runs: random.bool(),
        background,
    };
    table(seed, CAUSES[seed as usize % CAUSES.len()], shape)
}
