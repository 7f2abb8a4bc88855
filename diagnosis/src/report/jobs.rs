//! The parts of the report that are about users' jobs.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::TrialOutcome;

/// A user's program that fleetctl ran.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Job {
    /// The name under which its outcomes are counted.
    pub name: String,
    /// The program and its arguments.
    pub command: Vec<String>,
    /// Its working directory.
    pub directory: String,
}

/// One run of a job.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Trial {
    /// Its number within the run.
    pub number: u32,
    /// The cards that it ran on.
    pub devices: Vec<String>,
    /// The value that it had of each varied factor.
    pub varied: BTreeMap<String, String>,
    /// Whether its cards were heated first.
    pub heated: bool,
    /// Whether it ran under compute-sanitizer.
    pub sanitized: bool,
    /// How it ended.
    pub outcome: TrialOutcome,
    /// Why it failed, as a finding's code, or why it is no evidence.
    pub reason: Option<String>,
    /// The status that the job exited with.
    pub exit_status: Option<i32>,
    /// The signal that ended the job.
    pub signal: Option<i32>,
    /// How long the job ran.
    pub seconds: Option<f64>,
    /// The figure that `--metric` took from its output.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub metric: Option<f64>,
    /// How many times as long as the baseline it took, if it passed and was compared.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slowdown: Option<f64>,
    /// The highest temperature of its cards.
    pub peak_c: Option<f32>,
    /// The start and the end of what the job printed.
    pub output: String,
}

/// How often the runs with one value of a factor failed.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Rate {
    /// The factor's name, such as `node` or `driver`.
    pub factor: String,
    /// The value that these runs share.
    pub value: String,
    /// How many runs had that value.
    pub runs: u32,
    /// How many of them failed.
    pub failed: u32,
    /// The lower end of the 95% interval of the share that fails.
    pub low: f64,
    /// The upper end of that interval.
    pub high: f64,
}
