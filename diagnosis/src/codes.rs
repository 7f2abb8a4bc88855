//! Every finding code. A code never gets a second meaning, and `docs/findings.md` has an entry for each.

use crate::{Action, Cause, Component, Confidence, Exhibit, Finding};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Code {
    pub id: &'static str,
    cause: Cause,
    component: Option<Component>,
    action: Action,
}

macro_rules! codes {
    ($($name:ident = $id:literal, $cause:ident, $($component:ident)?, $action:ident;)*) => {
        $(pub const $name: Code = Code {
            id: $id,
            cause: Cause::$cause,
            component: [$(Some(Component::$component),)? None][0],
            action: Action::$action,
        };)*
        #[cfg(test)]
        const ALL: &[Code] = &[$($name),*];
    };
}

codes! {
    MEMORY_STUCK_BIT = "memory-stuck-bit", Hardware, Memory, Replace;
    MEMORY_ADDRESS_ALIAS = "memory-address-alias", Hardware, Memory, Replace;
    MEMORY_DATA_LINE = "memory-data-line", Hardware, Memory, Replace;
    MEMORY_ERRORS = "memory-errors", Hardware, Memory, Replace;
    COMPUTE_BAD_UNIT = "compute-bad-unit", Hardware, Compute, Replace;
    WRONG_RESULTS = "wrong-results", Hardware, Device, Replace;
    ERROR_NOT_CONFIRMED = "error-not-confirmed", Hardware, Device, Retest;
    DEVICE_HANGS = "device-hangs", Hardware, Device, Reboot;
    DEVICE_CRASHES = "device-crashes", Hardware, Device, Reboot;
    DEVICE_LOST = "device-lost", Hardware, Device, Reseat;
    OVERHEATS = "overheats", Hardware, Cooling, FixCooling;
    SLOWED_BY_HEAT = "slowed-by-heat", Hardware, Cooling, FixCooling;
    NODE_FAILS_EVERY_CARD = "node-fails-every-card", Hardware, , Reboot;
    WRONG_ON_EVERY_UNIT = "wrong-on-every-unit", Environment, Driver, FixSetup;
    SAME_FAILURE_EVERYWHERE = "same-failure-everywhere", Environment, Driver, FixSetup;
    DRIVER_UNUSABLE = "driver-unusable", Environment, Driver, FixSetup;
    SETUP_PREVENTS_TEST = "setup-prevents-test", Environment, , FixSetup;
    NOTHING_TO_TEST = "nothing-to-test", Environment, , FixSetup;
    FAILURE_UNEXPLAINED = "failure-unexplained", Undetermined, , Retest;
    CARD_UNSEEN = "card-unseen", Undetermined, , Retest;
    BUSY = "busy", Undetermined, , Retest;
    NODE_UNREACHABLE = "node-unreachable", Undetermined, , Retest;
    CANCELLED = "cancelled", Undetermined, , Retest;
    NOT_FINISHED = "not-finished", Undetermined, , Retest;
    NO_TEMPERATURE = "no-temperature", Undetermined, , Retest;
    MEMORY_NOT_COVERED = "memory-not-covered", Undetermined, , Retest;
    TOOL_FAILED = "tool-failed", Undetermined, , Retest;
    FAILURES_FOLLOW_CARD = "failures-follow-card", Hardware, Device, Diagnose;
    FAILS_WHEN_HOT = "fails-when-hot", Hardware, Cooling, FixCooling;
    FAILURES_FOLLOW_NODE = "failures-follow-node", Hardware, , Diagnose;
    FAULT_ON_RECORD = "fault-on-record", Hardware, Device, Retest;
    FAILURES_FOLLOW_JOB = "failures-follow-job", Code, , FixCode;
    JOB_OUT_OF_MEMORY = "job-out-of-memory", Capacity, , UseLessMemory;
    FAILURES_FOLLOW_SETUP = "failures-follow-setup", Environment, , FixSetup;
    JOB_CANNOT_RUN = "job-cannot-run", Environment, , FixSetup;
    FACTORS_CONFOUNDED = "factors-confounded", Undetermined, , Retest;
    NO_CONTROL = "no-control", Undetermined, , Retest;
    NOT_REPRODUCED = "not-reproduced", Undetermined, , Retest;
    TOO_FEW_RUNS = "too-few-runs", Undetermined, , Retest;
    OUTPUTS_DIFFER = "outputs-differ", Undetermined, , Retest;
}

impl Code {
    /// A finding that names no culprit yet.
    pub fn finding(
        self,
        confidence: Confidence,
        summary: impl Into<String>,
        next_step: impl Into<String>,
    ) -> Finding {
        Finding {
            code: self.id.into(),
            cause: self.cause,
            component: self.component,
            confidence,
            follows: Vec::new(),
            confounded_with: Vec::new(),
            devices: Vec::new(),
            nodes: Vec::new(),
            jobs: Vec::new(),
            summary: summary.into(),
            evidence: Vec::new(),
            action: self.action,
            next_step: next_step.into(),
            replay: None,
        }
    }
}

impl Finding {
    /// The nodes that it names, or whose cards it does.
    pub(crate) fn places(&self) -> impl Iterator<Item = &str> {
        let cards = self.devices.iter().filter_map(|id| Some(id.split_once('/')?.0));
        cards.chain(self.nodes.iter().map(String::as_str))
    }

    pub(crate) fn on_device(self, id: &str) -> Self {
        Self { devices: vec![id.into()], follows: vec!["device".into()], ..self }
    }

    /// A fleet can give more lines than anyone reads, so the rest are counted.
    pub(crate) fn citing(mut self, lines: impl IntoIterator<Item = String>) -> Self {
        const MOST: usize = 20;
        let mut lines = lines.into_iter();
        self.evidence.extend(lines.by_ref().take(MOST).map(|text| Exhibit { text, ..Exhibit::default() }));
        self.evidence.extend(
            Some(lines.count())
                .filter(|&more| more > 0)
                .map(|more| Exhibit { text: format!("and {more} more"), ..Exhibit::default() }),
        );
        self
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_manual_has_an_entry_for_each_code_with_its_cause_and_action() {
        let manual = include_str!("../../docs/findings.md");
        for code in super::ALL {
            let row = format!("| `{}` | {} | {} |", code.id, code.cause, code.action);
            assert!(manual.contains(&row), "{row}");
        }
    }
}
