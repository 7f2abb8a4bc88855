//! A finding, as the report gives it and as the fleet's state stores it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Action, Cause, Component, Confidence, Impact};

/// One thing that is wrong, with its evidence and what to do about it.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Finding {
    /// A stable word for what is wrong, which `fleetctl explain` describes.
    pub code: String,
    /// Where the fault lies.
    pub cause: Cause,
    /// The part at fault, if that is known.
    pub component: Option<Component>,
    /// How sure the finding is.
    pub confidence: Confidence,
    /// The factors that the failures follow, such as `device`, `node` or a label.
    pub follows: Vec<String>,
    /// Other factors that would explain the failures just as well.
    pub confounded_with: Vec<String>,
    /// The devices that it names.
    pub devices: Vec<String>,
    /// The nodes that it names.
    pub nodes: Vec<String>,
    /// The leaf switches that it names. Other findings lack it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub switches: Vec<String>,
    /// In a job of many ranks, the global ranks that it is about.
    #[serde(default)]
    pub ranks: Vec<u32>,
    /// The jobs that it is about.
    pub jobs: Vec<String>,
    /// What happened, for a person.
    pub summary: String,
    /// The lines and figures that it rests on.
    pub evidence: Vec<Exhibit>,
    /// What to do, for a script.
    pub action: Action,
    /// What to do, for a person.
    pub next_step: String,
    /// The command that runs the same test on the same data again.
    pub replay: Option<String>,
    /// In the fleet's state, since when it has been open and what clears it.
    pub open: Option<Open>,
    /// In a report of `analyze`, what the fault has cost and when it showed. Others lack it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub impact: Option<Impact>,
}

/// One piece of a finding's evidence.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
pub struct Exhibit {
    /// A line quoted from a log, or a sentence with figures.
    pub text: String,
    /// The log that a quoted line is from.
    pub file: Option<String>,
    /// The line's number in that log.
    pub line: Option<u64>,
    /// How often the line was repeated.
    pub count: Option<u64>,
    /// When the line was logged, if its time zone is known.
    pub time: Option<String>,
}

/// The record of a finding that no retest has cleared yet.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Open {
    /// An id that stays the same for as long as the finding is open.
    pub id: String,
    /// When the finding was opened.
    pub since: String,
    /// The last run that showed it. Null for one that an agent saw outside any run.
    pub run: Option<u64>,
    /// A command that clears the finding if it passes.
    pub retest: Option<String>,
    /// Who has silenced the finding, if anyone.
    pub acknowledgement: Option<Acknowledgement>,
}

/// An operator's word that a finding is known, which silences it for a time.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, JsonSchema)]
pub struct Acknowledgement {
    /// The user who acknowledged it.
    pub by: String,
    /// The reason that they gave.
    pub reason: String,
    /// When the finding counts again.
    pub until: String,
}
