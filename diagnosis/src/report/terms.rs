//! The enums of the report. Each value is one word, the same in JSON and in text.
//!
//! Earlier variants sort first, and the order of findings and the worst verdict rely on that.

use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};
use strum::Display;

/// Lists an enum's values in the schema's `enum`, where schemars would give a `oneOf` with each
/// variant's doc comment. Code that is generated from the published schema relies on that form.
pub(super) fn as_plain_enum(schema: &mut Schema) {
    let Some(variants) = schema.remove("oneOf") else {
        return;
    };
    let variants = variants.as_array().into_iter().flatten();
    let words = variants.filter_map(|variant| variant.get("const").cloned());
    schema.insert("type".into(), "string".into());
    schema.insert("enum".into(), words.collect());
}

/// Where a fault lies. A report's cause is that of its first finding.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, JsonSchema, Display,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[schemars(transform = as_plain_enum)]
pub enum Cause {
    /// A card, a link or a node is faulty.
    Hardware,
    /// The job's own code or data is at fault.
    Code,
    /// The job ran out of memory, time or another resource.
    Capacity,
    /// The set-up or the surroundings are at fault, such as a driver or a room's cooling.
    Environment,
    /// The evidence does not show the cause.
    Undetermined,
    /// Nothing is wrong.
    None,
}

impl Cause {
    /// The status that fleetctl exits with when a report has this cause.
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

/// What a test says of a device or a node, from the worst to the best.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, JsonSchema, Display,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[schemars(transform = as_plain_enum)]
pub enum Verdict {
    /// It has a confirmed fault.
    Fail,
    /// It probably has a fault, and jobs should stay off it.
    Suspect,
    /// There is no proof either way.
    Untested,
    /// It ran its tests, and nothing is wrong with it.
    Pass,
}

/// How sure a finding is.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, JsonSchema, Display,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[schemars(transform = as_plain_enum)]
pub enum Confidence {
    /// The fault recurred beside a control, or was reported or measured directly.
    Confirmed,
    /// It is the best explanation of the evidence.
    Likely,
    /// Other explanations fit the evidence too.
    Possible,
}

/// The part that a finding blames.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, JsonSchema, Display,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[schemars(transform = as_plain_enum)]
pub enum Component {
    /// A card's memory.
    Memory,
    /// A card's SMs.
    Compute,
    /// Fans, heat sinks, air or coolant.
    Cooling,
    /// Power supplies and their cables.
    Power,
    /// A PCIe link, slot or riser.
    Pcie,
    /// The links between cards, and NVSwitches.
    Interconnect,
    /// The network between nodes, and its adapters.
    Network,
    /// The device as a whole.
    Device,
    /// The host's memory.
    HostMemory,
    /// The host's processor.
    Cpu,
    /// The NVIDIA driver and the software around it.
    Driver,
}

/// What to do about a finding, in one word for a script.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, JsonSchema, Display,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[schemars(transform = as_plain_enum)]
pub enum Action {
    /// Replace the part.
    Replace,
    /// Take the part out and seat it again, with its cables.
    Reseat,
    /// Reboot the node.
    Reboot,
    /// Reset the card.
    ResetGpu,
    /// Look further, with other tests or the vendor's diagnostic.
    Diagnose,
    /// Check the power supplies and their cables.
    CheckPower,
    /// Fix the job's code or data.
    FixCode,
    /// Make the job use less memory.
    UseLessMemory,
    /// Raise the limit that the job reached.
    RaiseLimit,
    /// Restore the cooling.
    FixCooling,
    /// Correct the software or the settings.
    FixSetup,
    /// Run the test or the job again.
    Retest,
}

/// The command that a report comes from.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, JsonSchema, Display,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[schemars(transform = as_plain_enum)]
pub enum Verb {
    /// A stress test of devices.
    BurnIn,
    /// A reading of logs.
    Triage,
    /// An experiment that runs a job on chosen cards.
    Reproduce,
    /// An analysis of many jobs' outcomes.
    Analyze,
    /// One job, run with its cards watched.
    Record,
    /// The fleet's state, gathered from many runs.
    Fleet,
}

/// How a trial of an experiment ended.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, JsonSchema, Display,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[schemars(transform = as_plain_enum)]
pub enum TrialOutcome {
    /// The job succeeded.
    Pass,
    /// The job failed.
    Fail,
    /// The job did not start or was stopped, so the trial does not count.
    NoEvidence,
}

/// What a card reports of its NVSwitch fabric.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, JsonSchema, Display,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[schemars(transform = as_plain_enum)]
pub enum FabricState {
    /// The card has no fabric.
    None,
    /// The card has joined a fabric that works.
    Healthy,
    /// The card has not joined its fabric.
    NotJoined,
    /// The fabric is set up wrongly.
    Misconfigured,
    /// The fabric has lost bandwidth or a route.
    Degraded,
}

/// The sort of a device.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, JsonSchema, Display,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[schemars(transform = as_plain_enum)]
pub enum DeviceKind {
    /// A card.
    Gpu,
    /// A node's own memory and cores.
    Host,
    /// A network port, with its cable and the switch's end of that.
    Port,
}

/// Why a test was run on a device.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, JsonSchema, Display,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[schemars(transform = as_plain_enum)]
pub enum Role {
    /// It is the device's first test in the run.
    First,
    /// It repeats a test that went wrong, in a new process.
    Retest,
    /// It runs another device's failed test, to show that the software works.
    Control,
    /// It loads all of a node's cards at once again, after a retest passed alone.
    Together,
}

/// What sort of text a log is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[schemars(transform = as_plain_enum)]
pub enum TextKind {
    /// The output of a job or a tool.
    Output,
    /// A node's kernel log, journal or syslog, or what its agent saw.
    SystemLog,
    /// The file that `nvidia-bug-report.sh` writes.
    BugReport,
    /// The log of the NVIDIA driver's installer, or of DKMS.
    InstallerLog,
    /// The log of the X server.
    XServerLog,
    /// A flight-recorder dump, or the JSON of NCCL's RAS.
    Dump,
    /// The output of `nvidia-smi`.
    Table,
}

/// How a run ended, going by its output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[schemars(transform = as_plain_enum)]
pub enum RunEnding {
    /// It says that its work is done.
    Succeeded,
    /// Someone asked it to stop.
    Stopped,
    /// It failed.
    Crashed,
    /// Its output ends with no word on that. It may still be running.
    CutOff,
}
