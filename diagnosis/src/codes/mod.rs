//! The catalogue of finding codes, for every verb. `docs/findings.md` is generated from it.
//!
//! Each area's file holds entries: a doc comment, which users read as the code's meaning, a
//! variant of [`Code`], and what the `entry` module's builder records about it.

#[macro_use]
mod declare;
mod entry;
mod property;

#[macro_use]
mod hardware;
#[macro_use]
mod environment;
#[macro_use]
mod network;
#[macro_use]
mod collectives;
#[macro_use]
mod untested;
#[macro_use]
mod jobs;
#[macro_use]
mod recordings;
#[macro_use]
mod log_hardware;
#[macro_use]
mod log_jobs;
#[macro_use]
mod log_environment;
#[macro_use]
mod log_undetermined;
#[macro_use]
mod log_drivers;
#[macro_use]
mod log_ranks;
#[macro_use]
mod live;

use std::cmp::Ordering;
use std::fmt;
use std::sync::LazyLock;

use fleet_proto::outcome::Result as JobResult;
use foldhash::HashMap;

use self::entry::{Entry, entry};
pub use self::property::Property;
use self::property::Property::*;
use crate::{Action, Cause, Component, Confidence, Finding, NextStep, Weight};

catalogue!(
    hardware,
    environment,
    network,
    collectives,
    untested,
    jobs,
    recordings,
    log_hardware,
    log_jobs,
    log_environment,
    log_undetermined,
    log_drivers,
    log_ranks,
    live,
);

/// What a code means when logs show it.
#[derive(Clone, Debug)]
pub struct LogMeaning {
    /// How much a line with this code decides.
    pub role: Weight,
    /// Where the fault lies.
    pub cause: Cause,
    /// The part at fault, if the code tells.
    pub component: Option<Component>,
    /// What to do, for a script.
    pub action: Action,
    /// What happened, for a person.
    pub summary: &'static str,
    /// What to do, for a person.
    pub next_step: NextStep,
    /// See [`Property::Late`].
    pub late: bool,
    /// See [`Property::Yields`].
    pub yields: bool,
    /// See [`Property::Lasting`].
    pub lasting: bool,
    /// A remark becomes a cause once it has been logged this often.
    pub serious_from: Option<u64>,
}

impl Code {
    /// The code that reports write as `id`. Users' rules and newer versions have other ids.
    pub fn from_id(id: &str) -> Option<Self> {
        static BY_ID: LazyLock<HashMap<&str, Code>> =
            LazyLock::new(|| Code::ALL.iter().map(|&code| (code.id(), code)).collect());
        BY_ID.get(id).copied()
    }

    /// The code as reports write it, such as `memory-stuck-bit`.
    pub fn id(self) -> &'static str {
        self.entry().id
    }

    /// Where the fault lies.
    pub fn cause(self) -> Cause {
        self.entry().cause
    }

    /// The part that is usually at fault, if the code tells.
    pub fn component(self) -> Option<Component> {
        self.entry().component
    }

    /// What to do about it.
    pub fn action(self) -> Action {
        self.entry().action
    }

    /// Whether its entry lists the property.
    pub fn has(self, property: Property) -> bool {
        self.entry().properties.contains(&property)
    }

    /// The codes for the same fault when it is found another way: in logs, or by a test.
    pub fn twins(self) -> impl Iterator<Item = Self> {
        let is_twin = move |other: &Self| {
            self.entry().twin == Some(*other) || other.entry().twin == Some(self)
        };
        Self::ALL.iter().copied().filter(is_twin)
    }

    /// How a job that failed with this code counts, where the cause alone does not say.
    pub fn job_result(self) -> Option<JobResult> {
        self.entry().job_result
    }

    /// Whether a test, an experiment or a table of outcomes can give it without any log.
    pub fn is_found_by_tests(self) -> bool {
        self.entry().in_logs.is_none() || self.entry().differs_in_logs.is_some()
    }

    /// What it means in logs, or `None` if no log can show it.
    pub fn in_logs(self) -> Option<LogMeaning> {
        let entry = self.entry();
        let (role, next_step) = entry.in_logs?;
        let (action, summary) = entry
            .differs_in_logs
            .unwrap_or((entry.action, self.meaning()));
        Some(LogMeaning {
            role,
            cause: entry.cause,
            component: entry.component,
            action,
            summary,
            next_step: NextStep::from(next_step),
            late: self.has(Late),
            yields: self.has(Yields),
            lasting: self.has(Lasting),
            serious_from: entry.serious_from,
        })
    }

    /// A finding with this code, which names no culprit yet.
    pub fn finding(
        self,
        confidence: Confidence,
        summary: impl Into<String>,
        next_step: impl Into<String>,
    ) -> Finding {
        Finding {
            code: self.id().into(),
            cause: self.cause(),
            component: self.component(),
            confidence,
            follows: Vec::new(),
            confounded_with: Vec::new(),
            devices: Vec::new(),
            nodes: Vec::new(),
            switches: Vec::new(),
            jobs: Vec::new(),
            summary: summary.into(),
            evidence: Vec::new(),
            action: self.action(),
            next_step: next_step.into(),
            ranks: Vec::new(),
            replay: None,
            open: None,
            impact: None,
        }
    }

    /// The finding for a line with this code in a log of `node`. It names no culprit yet.
    pub fn logged_finding(self, confidence: Confidence, node: &str) -> Option<Finding> {
        let meaning = self.in_logs()?;
        let next_step = meaning.next_step.for_node(node);
        Some(Finding {
            action: meaning.action,
            ..self.finding(confidence, meaning.summary, next_step)
        })
    }
}

impl fmt::Display for Code {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(self.id())
    }
}

/// Codes sort by id, so that moving an entry does not reorder a report.
impl Ord for Code {
    fn cmp(&self, other: &Self) -> Ordering {
        self.id().cmp(other.id())
    }
}

impl PartialOrd for Code {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq<Code> for str {
    fn eq(&self, code: &Code) -> bool {
        self == code.id()
    }
}

impl PartialEq<Code> for String {
    fn eq(&self, code: &Code) -> bool {
        self == code.id()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_id_is_its_variants_name_and_so_belongs_to_one_code() {
        for &code in Code::ALL {
            let variant = format!("{code:?}").to_lowercase();
            assert_eq!(code.id().replace('-', ""), variant);
            assert_eq!(Code::from_id(code.id()), Some(code));
        }
        assert_eq!(Code::from_id("a-users-own"), None);
    }

    #[test]
    fn twins_link_a_code_of_logs_with_a_code_of_tests_both_ways() {
        for &code in Code::ALL {
            for twin in code.twins() {
                assert_ne!(code.is_found_by_tests(), twin.is_found_by_tests(), "{code}");
                assert!(twin.twins().any(|back| back == code), "{code}");
            }
        }
        assert!(Code::DeviceLost.twins().eq([Code::CardLost]));
    }

    #[test]
    fn a_silent_node_keeps_one_action_in_burn_ins_and_another_in_triage() {
        let code = Code::NodeWentSilent;
        assert_eq!(code.action(), Action::Diagnose);
        assert_eq!(code.in_logs().unwrap().action, Action::Retest);
    }
}
