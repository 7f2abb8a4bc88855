//! The report. Its JSON is a public contract: fields may be added, and none changes its meaning.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub const SCHEMA: u32 = 1;

/// An enum that is written, in JSON and in text, as one word. Earlier variants sort first.
macro_rules! words {
    ($(#[$doc:meta])* $name:ident { $($variant:ident = $word:literal),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, JsonSchema)]
        pub enum $name {
            $(#[serde(rename = $word)] $variant),*
        }

        impl fmt::Display for $name {
            fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                out.pad(match self { $(Self::$variant => $word),* })
            }
        }
    };
}

words!(Cause { Hardware = "hardware", Code = "code", Capacity = "capacity", Environment = "environment", Undetermined = "undetermined", None = "none" });
words!(Verdict { Fail = "fail", Suspect = "suspect", Untested = "untested", Pass = "pass" });
words!(Confidence { Confirmed = "confirmed", Likely = "likely", Possible = "possible" });
words!(Component { Memory = "memory", Compute = "compute", Cooling = "cooling", Power = "power", Pcie = "pcie", Interconnect = "interconnect", Network = "network", Device = "device", HostMemory = "host-memory", Cpu = "cpu", Driver = "driver" });
words!(Action { Replace = "replace", Reseat = "reseat", Reboot = "reboot", ResetGpu = "reset-gpu", Diagnose = "diagnose", CheckPower = "check-power", FixCode = "fix-code", UseLessMemory = "use-less-memory", RaiseLimit = "raise-limit", FixCooling = "fix-cooling", FixSetup = "fix-setup", Retest = "retest" });
words!(Verb { BurnIn = "burn-in", Triage = "triage", Reproduce = "reproduce", Analyze = "analyze", Record = "record", Fleet = "fleet" });
words!(TrialOutcome { Pass = "pass", Fail = "fail", NoEvidence = "no-evidence" });
words!(FabricState { None = "none", Healthy = "healthy", NotJoined = "not-joined", Misconfigured = "misconfigured", Degraded = "degraded" });
words!(DeviceKind { Gpu = "gpu", Host = "host" });
words!(
    /// Why a test was run on a device.
    Role { First = "first", Retest = "retest", Control = "control", Together = "together" }
);

impl Cause {
    pub fn exit_status(self) -> u8 {
        match self {
            Self::None => 0,
            Self::Hardware => 10,
            Self::Code => 11,
            Self::Capacity => 12,
            Self::Environment => 13,
            Self::Undetermined => 14,
        }
    }
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Report {
    pub schema: u32,
    /// The verb that gave it.
    pub kind: Verb,
    pub simulated: bool,
    pub cause: Cause,
    /// Null where no run was started.
    pub run: Option<RunSummary>,
    /// Of a burn-in.
    pub scope: Option<Scope>,
    /// The logs and nodes that triage read.
    #[serde(default)]
    pub sources: Vec<Source>,
    /// A hostlist of the nodes to keep jobs off.
    pub exclude: Option<String>,
    pub findings: Vec<Finding>,
    /// Of the fleet's state: the findings that `fleetctl ack` has silenced. They decide neither cause nor `exclude`.
    #[serde(default)]
    pub acknowledged: Vec<Finding>,
    pub nodes: Vec<Node>,
    pub devices: Vec<Device>,
    #[serde(default)]
    pub links: Vec<LinkResult>,
    /// Of `reproduce` and `record`.
    pub job: Option<Job>,
    #[serde(default)]
    pub trials: Vec<Trial>,
    /// Of `reproduce` and `analyze`.
    #[serde(default)]
    pub rates: Vec<Rate>,
    pub not_tested: Vec<String>,
    /// Remarks that need no action.
    pub notes: Vec<String>,
}

impl Report {
    /// With the cause of its first finding, and nothing else yet.
    pub(crate) fn new(kind: Verb, findings: Vec<Finding>) -> Self {
        let (sources, nodes, devices, links, trials, rates, not_tested, notes) = Default::default();
        let (run, scope, exclude, job, simulated) = Default::default();
        let cause = findings
            .first()
            .map_or(Cause::None, |finding| finding.cause);
        Self {
            schema: SCHEMA,
            kind,
            simulated,
            cause,
            run,
            scope,
            sources,
            exclude,
            findings,
            acknowledged: Vec::new(),
            nodes,
            devices,
            links,
            job,
            trials,
            rates,
            not_tested,
            notes,
        }
    }

    /// Excludes the nodes of the hardware that its findings blame.
    pub(crate) fn excluding_culprits(self) -> Self {
        let blamed = self
            .findings
            .iter()
            .filter(|finding| finding.cause == Cause::Hardware);
        let nodes = fleet_proto::hostlist::fold(blamed.flat_map(Finding::places));
        Self {
            exclude: crate::device::known(&nodes),
            ..self
        }
    }
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Job {
    pub name: String,
    pub command: Vec<String>,
    pub directory: String,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Trial {
    pub number: u32,
    pub devices: Vec<String>,
    pub varied: BTreeMap<String, String>,
    pub heated: bool,
    pub sanitized: bool,
    pub outcome: TrialOutcome,
    /// Why it failed, as a finding's code, or why it is no evidence.
    pub reason: Option<String>,
    pub exit_status: Option<i32>,
    pub signal: Option<i32>,
    pub seconds: Option<f64>,
    pub peak_c: Option<f32>,
    pub output: String,
}

/// How often the runs with one value of a factor failed, with the 95% interval of that share.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Rate {
    pub factor: String,
    pub value: String,
    pub runs: u32,
    pub failed: u32,
    pub low: f64,
    pub high: f64,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct RunSummary {
    pub id: u64,
    pub kind: Verb,
    pub state: String,
    pub started_by: Option<String>,
    /// RFC 3339, in UTC.
    pub started: String,
    pub ended: Option<String>,
    pub seconds: Option<f64>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Scope {
    /// `--nodes`, as it was given.
    pub selection: String,
    /// What it came to, as a hostlist.
    pub hostlist: String,
    pub devices: Vec<DeviceKind>,
    pub suite: String,
    pub tests: Vec<String>,
    pub budget_seconds: f64,
    pub seed: u64,
    /// Whether `--only` or `--retest` chose among the nodes' devices. Older reports lack it.
    pub partial: Option<bool>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Finding {
    pub code: String,
    pub cause: Cause,
    pub component: Option<Component>,
    pub confidence: Confidence,
    pub follows: Vec<String>,
    pub confounded_with: Vec<String>,
    pub devices: Vec<String>,
    pub nodes: Vec<String>,
    pub jobs: Vec<String>,
    pub summary: String,
    pub evidence: Vec<Exhibit>,
    pub action: Action,
    pub next_step: String,
    /// The command that runs the same test on the same data again.
    pub replay: Option<String>,
    /// Of the fleet's state.
    pub open: Option<Open>,
}

/// A finding that no retest has cleared yet.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Open {
    /// It stays the same for as long as the finding is open.
    pub id: String,
    pub since: String,
    /// The last run that showed it. Null for one that an agent saw outside any run.
    pub run: Option<u64>,
    /// A command whose passing clears it.
    pub retest: Option<String>,
    pub acknowledgement: Option<Acknowledgement>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, JsonSchema)]
pub struct Acknowledgement {
    pub by: String,
    pub reason: String,
    pub until: String,
}

/// The last burn-in that tested a device.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Tested {
    pub run: u64,
    pub time: String,
    pub suite: String,
    /// It had every test of the quick suite.
    pub every_test: bool,
}

/// One piece of a finding's evidence.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
pub struct Exhibit {
    pub text: String,
    /// Where a quoted line stands, how often it was repeated, and its time if its zone is known.
    pub file: Option<String>,
    pub line: Option<u64>,
    pub count: Option<u64>,
    pub time: Option<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Source {
    pub name: String,
    pub lines: u64,
    /// Why some or all of it was not read.
    pub problem: Option<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Node {
    pub name: String,
    /// The worst of its devices, and of the findings that name it.
    pub verdict: Verdict,
    pub labels: BTreeMap<String, String>,
    pub driver: Option<String>,
    /// How many it has, up or down. Null outside a burn-in, and for a node that was not reached.
    pub infiniband_ports: Option<usize>,
    /// That number was compared with like nodes' and not faulted, so a retest accepts it too.
    #[serde(default)]
    pub infiniband_ports_accepted: bool,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Device {
    pub id: String,
    pub node: String,
    pub kind: DeviceKind,
    pub verdict: Verdict,
    /// Why it did not pass: the code of its first finding.
    pub reason: Option<String>,
    pub model: Option<String>,
    pub uuid: Option<String>,
    pub pci_address: Option<String>,
    pub serial: Option<String>,
    pub slot: Option<String>,
    pub arch: Option<String>,
    pub memory_mib: Option<u64>,
    pub vbios: Option<String>,
    pub power_limit_w: Option<u32>,
    pub coverage: Option<Coverage>,
    pub tests: Vec<TestResult>,
    pub telemetry: Option<Telemetry>,
    pub health: Option<Health>,
    /// Of a card, over its first test.
    pub speeds: Option<Box<Speeds>>,
    pub errors: Vec<WrongValue>,
    /// The devices whose retests it was the control of.
    #[serde(default)]
    pub control_for: Vec<String>,
    /// Of the fleet's state.
    pub tested: Option<Tested>,
}

/// What a device said of itself over its first test. What it does not report is null.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Health {
    /// These four are rises during the test.
    pub ecc_corrected: Option<u64>,
    pub ecc_uncorrected: Option<u64>,
    pub pcie_replays: Option<u64>,
    pub nvlink_errors: Option<u64>,
    pub retired_pages: Option<u64>,
    pub remapped_rows: Option<u64>,
    pub remap_failed: Option<bool>,
    /// The driver tells only an agent that runs as root.
    pub sram_threshold_exceeded: Option<bool>,
    pub pcie_width: Option<u32>,
    pub pcie_generation: Option<u32>,
    pub nvlinks_active: Option<u32>,
    /// A memory channel or a TPC waits for a reset to be replaced by a spare.
    pub part_repair_pending: Option<bool>,
    pub unrepairable_memory: Option<bool>,
    /// NVML's number for what the driver asks for: 0 nothing, 1 a reset, 2 a reboot.
    pub recovery_action: Option<u32>,
    pub fabric: Option<FabricState>,
}

/// A speed that was not measured is null.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
pub struct Speeds {
    /// Of the march.
    pub memory_gb_per_s: Option<Speed>,
    pub fp32_gflop_per_s: Option<Speed>,
    /// In fp16, by our own kernel.
    pub tensor_gflop_per_s: Option<Speed>,
    /// Copies with the host, each way.
    pub pcie_gb_per_s: Option<Speed>,
    /// Copies with the card that it reaches fastest, each way.
    pub peer_gb_per_s: Option<Speed>,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Speed {
    pub measured: f32,
    /// The card's peak, which no real work reaches.
    pub rated: Option<f32>,
    /// The median of the cards of its model, if the run has others.
    pub peers: Option<f32>,
}

impl Speeds {
    /// Of the fields, in the order of [`Self::all`].
    pub const NAMES: [&str; 5] = [
        "memory_gb_per_s",
        "fp32_gflop_per_s",
        "tensor_gflop_per_s",
        "pcie_gb_per_s",
        "peer_gb_per_s",
    ];

    pub fn all(&self) -> [Option<Speed>; 5] {
        [
            self.memory_gb_per_s,
            self.fp32_gflop_per_s,
            self.tensor_gflop_per_s,
            self.pcie_gb_per_s,
            self.peer_gb_per_s,
        ]
    }
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct LinkResult {
    pub devices: Vec<String>,
    /// Otherwise the copies went through the host.
    pub direct: Option<bool>,
    pub checked: u64,
    pub wrong: u64,
    pub gb_per_s: Option<f64>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Coverage {
    pub tested_bytes: u64,
    pub free_bytes: u64,
    pub total_bytes: u64,
    pub headroom_bytes: u64,
    /// SMs or cores.
    pub units: u32,
    pub code_path: String,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct TestResult {
    pub name: String,
    pub role: Role,
    pub rounds: u64,
    pub failed_rounds: u64,
    pub checked: u64,
    pub wrong: u64,
    pub planted: u64,
    pub planted_caught: u64,
    /// By the device's own timers, as the rates are.
    pub seconds: f64,
    pub gb_per_s: Option<f64>,
    pub gflop_per_s: Option<f64>,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Spread {
    pub min: f64,
    pub mean: f64,
    pub max: f64,
}

/// Over the device's first test. What the card does not report is null.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Telemetry {
    pub temperature_c: Option<Spread>,
    pub power_w: Option<Spread>,
    pub sm_clock_mhz: Option<Spread>,
    pub memory_clock_mhz: Option<Spread>,
    pub fan_percent: Option<Spread>,
    pub used_mib: Option<Spread>,
    pub throttle_reasons: Option<Vec<String>>,
    /// The temperature at which heating ended and testing began, and whether it was level by then.
    pub heated_to_c: Option<i32>,
    pub levelled: Option<bool>,
    /// The load that drew the most, and its mean power while heating, also as a share of the power limit.
    pub heater: Option<String>,
    pub heating_power_w: Option<u32>,
    pub heating_power_percent: Option<u32>,
    pub max_memory_temperature_c: Option<i32>,
    /// The least T.Limit: degrees left until the driver throttles.
    pub min_margin_c: Option<i32>,
    /// How far below its top clock heat held it, while it did.
    pub clock_lost_to_heat_percent: Option<f64>,
    #[serde(default)]
    pub series: Series,
}

/// Up to 40 steps. Each has the time of its end, its highest temperature, and its mean power and clock.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
pub struct Series {
    /// From the first reading.
    pub seconds: Vec<f32>,
    pub temperature_c: Vec<Option<u16>>,
    pub power_w: Vec<Option<u16>>,
    pub sm_clock_mhz: Vec<Option<u16>>,
    /// The times of wrong values, Xids, and a bad end.
    pub errors_at: Vec<f32>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct WrongValue {
    pub test: String,
    pub role: Role,
    pub round: u64,
    /// For memory: bytes from the start of the memory under test.
    pub offset: Option<u64>,
    /// In hexadecimal, because JSON numbers lose bits.
    pub expected: String,
    pub got: String,
    pub unit: Option<u32>,
    /// The part of that SM, where a vote named it.
    pub part: Option<String>,
    pub temperature_c: Option<i32>,
}

impl Report {
    /// Whether the run took only chosen devices, and so says nothing of the others on its nodes.
    pub fn is_partial(&self) -> bool {
        match self.scope.as_ref().and_then(|scope| scope.partial) {
            Some(partial) => partial,
            None => {
                // A report saved before that field existed says so only in this line.
                const OLD_LINE: &str =
                    "the other devices of these nodes (left out by --only or --retest)";
                self.not_tested.iter().any(|line| line == OLD_LINE)
            }
        }
    }

    /// Whether its devices' verdicts come of tests.
    pub fn has_verdicts(&self) -> bool {
        matches!(self.kind, Verb::BurnIn | Verb::Fleet)
    }
}

impl Device {
    /// "slot 3, PCI 0000:65:00.0, serial 1234".
    pub fn whereabouts(&self) -> String {
        let parts = [
            ("slot", &self.slot),
            ("PCI", &self.pci_address),
            ("serial", &self.serial),
        ];
        let known = parts
            .into_iter()
            .filter_map(|(name, value)| Some(format!("{name} {}", value.as_ref()?)));
        known.collect::<Vec<_>>().join(", ")
    }

    pub fn heating_power_percent(&self) -> Option<u32> {
        self.telemetry.as_ref()?.heating_power_percent
    }

    pub fn peak_c(&self) -> Option<f64> {
        Some(self.telemetry.as_ref()?.temperature_c?.max)
    }
}
