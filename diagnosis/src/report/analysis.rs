//! The parts of the report that only `analyze` gives. Times are in RFC 3339 and UTC.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What a table of past jobs shows besides its findings.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
pub struct Analysis {
    /// How each file was read. It is empty for the store.
    pub tables: Vec<TableReading>,
    /// The nodes that fail more than they should, but not provably. The likeliest is first.
    pub watch_list: Vec<WatchedNode>,
    /// The faults of hardware that have ended, the latest first.
    pub past_faults: Vec<PastFault>,
    /// How often runs fail for the time that they run. Null without their starts and ends.
    pub reliability: Option<Reliability>,
    /// The runs and failures over time. Null without times.
    pub timeline: Option<Timeline>,
}

/// What a fault has cost, and when it showed.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
pub struct Impact {
    /// How many of the runs that it is about failed.
    pub failed_runs: u32,
    /// The GPU-hours of those runs. Null without their starts, their ends and their GPUs.
    pub gpu_hours_lost: Option<f64>,
    /// When the first of them failed. Null without times.
    pub began: Option<String>,
    /// When the last of them failed. Null without times.
    pub last_seen: Option<String>,
}

/// How one file was read.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
pub struct TableReading {
    /// The file.
    pub name: String,
    /// The heading of the column that served in each role, such as `node` or `start`.
    pub roles: BTreeMap<String, String>,
    /// The headings of the columns that were tried as factors.
    pub factors: Vec<String>,
    /// The headings of the columns that were not used.
    pub unused: Vec<String>,
    /// The rows that were skipped, by reason.
    pub skipped: Vec<SkippedRows>,
}

/// The rows of a file that were skipped for one reason.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
pub struct SkippedRows {
    /// What is odd about them, for a person.
    pub reason: String,
    /// How many they are.
    pub rows: u64,
    /// The line of the first of them.
    pub first_line: u64,
}

/// A node that is not proven to be at fault, but is worth a burn-in.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct WatchedNode {
    /// The node's name.
    pub node: String,
    /// Its cards that the failures point to, if they point to some.
    pub devices: Vec<String>,
    /// What was seen, and why that is no proof.
    pub reason: String,
    /// The command that would settle it.
    pub burn_in: String,
}

/// A fault of hardware whose node or card has since run well, or has left the fleet.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct PastFault {
    /// The cards that had it.
    pub devices: Vec<String>,
    /// The nodes that had it.
    pub nodes: Vec<String>,
    /// What happened, and what shows that it is over.
    pub summary: String,
    /// What it cost, and when.
    pub impact: Impact,
}

/// How often runs fail for the time that they run.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Reliability {
    /// The days for which nodes had at least one run, added over all nodes.
    pub node_days: f64,
    /// The GPU-hours of all runs. Null if no run says how many GPUs it had.
    pub gpu_hours: Option<f64>,
    /// The GPU-hours of the runs that failed.
    pub gpu_hours_lost: Option<f64>,
    /// How often each kind of failure occurs.
    pub failures: Vec<FailureRate>,
    /// What `by_size` counts: `gpus`, or `nodes` if most runs do not say how many GPUs they had.
    pub size_unit: String,
    /// The mean time to failure of runs of each size, the smallest first.
    pub by_size: Vec<SizeReliability>,
}

/// How often one kind of failure occurs.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct FailureRate {
    /// `node-crash`, `job-failure` or `timeout`.
    pub kind: String,
    /// How many there were. A crash counts once, however many runs it ended.
    pub count: u32,
    /// That number for each 1,000 node-days.
    pub per_1000_node_days: f64,
}

/// How long runs of one size last before they fail.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct SizeReliability {
    /// The smallest size of these runs.
    pub from: u32,
    /// The largest.
    pub to: u32,
    /// How many runs there were, however they ended.
    pub runs: u32,
    /// How long they ran in all.
    pub hours: f64,
    /// How many of them failed in any way.
    pub failed: u32,
    /// How many of those were ended by a node's crash.
    pub crashed: u32,
    /// The hours of running for each failure. Null if none failed.
    pub mean_hours_to_failure: Option<f64>,
    /// The hours of running for each run that a crash ended. Null if there was none.
    pub mean_hours_to_crash: Option<f64>,
}

/// The runs and failures over time, in steps of one length.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Timeline {
    /// When the first step starts.
    pub start: String,
    /// The length of a step.
    pub step_seconds: u64,
    /// The whole fleet first, and then what the findings, the past faults and the watch list name.
    pub rows: Vec<TimelineRow>,
}

/// The runs of the fleet, or of one node or card, over time.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct TimelineRow {
    /// `fleet`, or the name of the node or card.
    pub name: String,
    /// Why it is shown: `fleet`, `finding`, `past-fault` or `watch-list`.
    pub shown_as: String,
    /// What `failed` counts: `failures` of any kind, `timeouts` or `crashes`.
    pub counts: String,
    /// How many runs passed or failed in each step.
    pub runs: Vec<u32>,
    /// How many of those failed.
    pub failed: Vec<u32>,
    /// The faults to mark: the fleet's outages, or the node's or card's own fault.
    pub marks: Vec<TimelineMark>,
}

/// The time from a fault's first failure to its last.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct TimelineMark {
    /// When it began.
    pub began: String,
    /// When it was last seen.
    pub last_seen: String,
}
