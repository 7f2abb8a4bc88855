//! The part of a report that shows jobs as they are running.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::terms::as_plain_enum;

/// What was seen of the jobs that were running.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
pub struct Live {
    /// The time between the first sample and the last.
    pub watched_seconds: f64,
    /// The nodes that were looked at.
    pub nodes: Vec<LiveNode>,
    /// The jobs on them, those that stand still first.
    pub jobs: Vec<LiveJob>,
    /// What could not be gathered.
    pub gaps: Vec<LiveGap>,
}

/// Whether a job got on while it was watched.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
#[schemars(transform = as_plain_enum)]
pub enum LiveState {
    /// It started no collective, or its processes did not run.
    Still,
    /// Its processes ran, and nothing shows whether they got anywhere.
    Unclear,
    /// It started collectives, or most of its stacks changed.
    Moving,
}

/// One running job.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct LiveJob {
    /// The name that `--job` takes, and that findings give in `jobs`.
    pub name: String,
    /// The account that it runs under.
    pub user: String,
    /// The command of its first process.
    pub command: Vec<String>,
    /// A hostlist of the nodes on which it was seen.
    pub nodes: String,
    /// How many ranks it has in all. Null if its processes have no ranks.
    pub world_size: Option<u32>,
    /// How many of its processes were seen.
    pub processes: usize,
    /// Whether it got on.
    pub state: LiveState,
    /// It was seen to start collectives, which shows that its ranks on other nodes move too.
    #[serde(skip)]
    pub has_started_collectives: bool,
    /// How that is known, and the state of its cards and ports, for a person.
    pub summary: String,
    /// Its processes, by where they were. The suspects come first, and then the largest groups.
    /// It is empty if nothing is known of that.
    pub groups: Vec<StackGroup>,
}

/// The processes of a job that were in one place.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct StackGroup {
    /// Their global ranks, if they have any.
    pub ranks: Vec<u32>,
    /// A hostlist of their nodes.
    pub nodes: String,
    /// Whether a finding names them all.
    pub suspect: bool,
    /// Who they are and what they were doing, for a person.
    pub summary: String,
    /// Their main threads' Python stack, the innermost frame first. Of a stack that changed, it is
    /// the part that did not.
    pub frames: Vec<StackFrame>,
}

/// One call in a Python stack.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct StackFrame {
    /// The function's name.
    pub function: String,
    /// Its file, from the top of its package.
    pub file: String,
    /// The line that it had reached.
    pub line: u32,
}

/// A node's hardware, as it was during the look.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct LiveNode {
    /// The name under which its agent joined.
    pub name: String,
    /// Its GPUs.
    pub cards: Vec<LiveCard>,
    /// Its network ports.
    pub ports: Vec<LivePort>,
}

/// One reading of a GPU. A figure that it does not report is null.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct LiveCard {
    /// The device's id.
    pub id: String,
    /// The share of the time in which it ran a kernel. One that waits in a collective runs one.
    pub utilization_percent: Option<u32>,
    /// Its temperature.
    pub temperature_c: Option<i32>,
    /// The power that it drew.
    pub power_w: Option<u32>,
    /// The memory in use.
    pub used_mib: Option<u64>,
    /// Why it could not be read.
    pub problem: Option<String>,
}

/// A network port, and what it counted during the look. A count that it does not keep is null.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct LivePort {
    /// The device's id.
    pub id: String,
    /// Whether it had a link at the end.
    pub up: bool,
    /// Damaged frames and symbols.
    pub errors: Option<u64>,
    /// Losses of the link.
    pub link_downs: Option<u64>,
    /// The times that an RDMA port had to send again.
    pub retransmissions: Option<u64>,
}

/// Something that could not be gathered.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct LiveGap {
    /// One word for a script, such as `no-py-spy`.
    pub code: String,
    /// A hostlist of the nodes concerned.
    pub nodes: String,
    /// What is missing and why, for a person.
    pub summary: String,
    /// How to get it.
    pub remedy: String,
}
