//! The report. Its JSON is a public contract: fields may be added, and none changes its meaning.
//!
//! The doc comments of these types are the descriptions in `docs/report.schema.json`.

mod analysis;
mod devices;
mod findings;
mod jobs;
mod live;
mod measurements;
mod network;
mod sign_off;
mod terms;
mod trend;

use std::collections::BTreeMap;

use fleet_proto::hostlist;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::analysis::*;
pub use self::devices::*;
pub use self::findings::*;
pub use self::jobs::*;
pub use self::live::*;
pub use self::measurements::*;
pub use self::network::*;
pub use self::sign_off::*;
pub use self::terms::*;
pub use self::trend::*;
use crate::device::known;

/// The version of the report's format.
pub const SCHEMA: u32 = 1;

/// How a report that was saved before `Scope::partial` existed says that its run was partial.
const OLD_PARTIAL_LINE: &str = "the other devices of these nodes (left out by --only or --retest)";

/// The result of any verb that judges something.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Report {
    /// The version of this format.
    pub schema: u32,
    /// The verb that gave the report.
    pub kind: Verb,
    /// Whether any node's cards were simulated.
    pub simulated: bool,
    /// The cause of the first finding, which decides the exit status.
    pub cause: Cause,
    /// The run that was judged. Null where no run was started.
    pub run: Option<RunSummary>,
    /// What a burn-in was asked to test.
    pub scope: Option<Scope>,
    /// The logs and nodes that triage read.
    #[serde(default)]
    pub sources: Vec<Source>,
    /// A hostlist of the nodes to keep jobs off.
    pub exclude: Option<String>,
    /// What is wrong, the gravest first.
    pub findings: Vec<Finding>,
    /// In the fleet's state, the findings that `fleetctl ack` has silenced. They decide neither
    /// `cause` nor `exclude`.
    #[serde(default)]
    pub acknowledged: Vec<Finding>,
    /// The nodes that the report covers.
    pub nodes: Vec<Node>,
    /// The devices that the report covers.
    pub devices: Vec<Device>,
    /// The tests of copies between two cards.
    #[serde(default)]
    pub links: Vec<LinkResult>,
    /// In a burn-in, how each card compares with its own past. A card with some other finding has
    /// no entry, and other reports lack this.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub trends: Vec<Trend>,
    /// The traffic between nodes. Reports of runs that did not test it lack this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub network: Option<Network>,
    /// The job that `reproduce` or `record` ran.
    pub job: Option<Job>,
    /// Each time that the job was run.
    #[serde(default)]
    pub trials: Vec<Trial>,
    /// The failure rates that `reproduce` or `analyze` found, by factor.
    #[serde(default)]
    pub rates: Vec<Rate>,
    /// What `analyze` found besides its findings. Other reports lack it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub analysis: Option<Analysis>,
    /// The jobs that were looked at while they ran. Other reports lack it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub live: Option<Live>,
    /// What `--require` and `--max-age` asked of the fleet's state. Other reports lack it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sign_off: Option<SignOff>,
    /// What was left out, so that a pass is not read as more than it is.
    pub not_tested: Vec<String>,
    /// Remarks that need no action.
    pub notes: Vec<String>,
}

impl Report {
    /// A report with these findings and nothing else yet. The first finding gives it its cause.
    pub(crate) fn new(kind: Verb, findings: Vec<Finding>) -> Self {
        Self {
            schema: SCHEMA,
            kind,
            simulated: false,
            cause: findings.first().map_or(Cause::None, |first| first.cause),
            run: None,
            scope: None,
            sources: Vec::new(),
            exclude: None,
            findings,
            acknowledged: Vec::new(),
            nodes: Vec::new(),
            devices: Vec::new(),
            links: Vec::new(),
            trends: Vec::new(),
            network: None,
            job: None,
            trials: Vec::new(),
            rates: Vec::new(),
            analysis: None,
            live: None,
            sign_off: None,
            not_tested: Vec::new(),
            notes: Vec::new(),
        }
    }

    /// Sets `exclude` to the nodes of the hardware that its findings blame.
    pub(crate) fn excluding_culprits(mut self) -> Self {
        let is_of_hardware = |finding: &&Finding| finding.cause == Cause::Hardware;
        let blaming = self.findings.iter().filter(is_of_hardware);
        self.exclude = known(&hostlist::fold(blaming.flat_map(Finding::places)));
        self
    }

    /// Whether the run took only chosen devices, and so says nothing of the others on its nodes.
    pub fn is_partial(&self) -> bool {
        match self.scope.as_ref().and_then(|scope| scope.partial) {
            Some(partial) => partial,
            None => self.not_tested.iter().any(|line| line == OLD_PARTIAL_LINE),
        }
    }

    /// Whether its devices' verdicts come from tests.
    pub fn has_verdicts(&self) -> bool {
        matches!(self.kind, Verb::BurnIn | Verb::Fleet)
    }
}

/// Who started a run and when, and how far it is.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct RunSummary {
    /// The run's number.
    pub id: u64,
    /// The verb that started it.
    pub kind: Verb,
    /// Whether it is still going, finished or was cancelled.
    pub state: String,
    /// The user who started it.
    pub started_by: Option<String>,
    /// When it started, in RFC 3339 and UTC.
    pub started: String,
    /// When it ended. Null while it is going.
    pub ended: Option<String>,
    /// How long it took. Null while it is going.
    pub seconds: Option<f64>,
}

/// What a burn-in was asked to test.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Scope {
    /// `--nodes`, as it was given.
    pub selection: String,
    /// The nodes that the selection came to.
    pub hostlist: String,
    /// The sorts of device that were asked for.
    pub devices: Vec<DeviceKind>,
    /// The name of the suite.
    pub suite: String,
    /// The names of the tests.
    pub tests: Vec<String>,
    /// The time that each device's first test was given.
    pub budget_seconds: f64,
    /// The seed of the tests' data.
    pub seed: u64,
    /// Whether `--only` or `--retest` chose among the nodes' devices. Older reports lack it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub partial: Option<bool>,
}

/// A log that triage read.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Source {
    /// The file, or the node that the log came from.
    pub name: String,
    /// How many lines were read.
    pub lines: u64,
    /// Why some or all of it was not read.
    pub problem: Option<String>,
    /// What sort of text triage took it for.
    #[serde(default)]
    pub kind: Option<TextKind>,
    /// In a job's output, how the last run ended.
    #[serde(default)]
    pub ending: Option<RunEnding>,
}

/// One machine.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Node {
    /// The name under which its agent joined.
    pub name: String,
    /// The worst verdict of its devices, and of the findings that name it.
    pub verdict: Verdict,
    /// The labels that its agent was given, such as its rack.
    pub labels: BTreeMap<String, String>,
    /// The version of its NVIDIA driver.
    pub driver: Option<String>,
    /// How many InfiniBand ports it has, up or down. Null outside a burn-in, and for a node that
    /// was not reached.
    pub infiniband_ports: Option<usize>,
    /// Whether that number was compared with similar nodes' and not faulted, so that a retest
    /// accepts it too.
    #[serde(default)]
    pub infiniband_ports_accepted: bool,
    /// In a burn-in, how many RoCE ports it has, used or not. A node with none lacks it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub roce_ports: Option<usize>,
    /// Present and true if that number was compared with similar nodes' and not faulted.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub roce_ports_accepted: bool,
    /// In the fleet's state, whether its agent is connected. Other reports lack it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub online: Option<bool>,
    /// When the agent of a node that is offline was last heard from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_seen: Option<String>,
}

#[cfg(test)]
mod tests {
    use super::OLD_PARTIAL_LINE;

    #[test]
    fn a_partial_run_is_known_by_its_field_or_in_an_older_report_by_its_line() {
        let mut report = crate::fixture::report("a/gpu0 ok");
        report.not_tested.push(OLD_PARTIAL_LINE.into());
        assert!(!report.is_partial());
        report.scope.as_mut().unwrap().partial = None;
        assert!(report.is_partial());
    }
}
