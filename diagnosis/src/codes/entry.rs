//! What the catalogue records about a code, and the builder that its entries are written with.

use fleet_proto::outcome::Result as JobResult;

use super::{Code, Property};
use crate::{Action, Cause, Component, Weight};

/// Everything about one code but its meaning, which is the entry's doc comment.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub(super) id: &'static str,
    pub(super) cause: Cause,
    pub(super) action: Action,
    pub(super) component: Option<Component>,
    pub(super) properties: &'static [Property],
    pub(super) twin: Option<Code>,
    pub(super) job_result: Option<JobResult>,
    /// The weight and the next step of a code that logs can show.
    pub(super) in_logs: Option<(Weight, &'static str)>,
    pub(super) serious_from: Option<u64>,
    /// The action and the summary in logs, of a code that burn-ins give too.
    pub(super) differs_in_logs: Option<(Action, &'static str)>,
}

/// Starts an entry. `id` is the code as reports give it, and can never change.
pub(super) const fn entry(id: &'static str, cause: Cause, action: Action) -> Entry {
    Entry {
        id,
        cause,
        action,
        component: None,
        properties: &[],
        twin: None,
        job_result: None,
        in_logs: None,
        serious_from: None,
        differs_in_logs: None,
    }
}

impl Entry {
    /// Names the part that is usually at fault. A rule that knows better may name another.
    pub(super) const fn component(mut self, component: Component) -> Self {
        self.component = Some(component);
        self
    }

    /// Says how triage, retests and the fleet's state treat the code.
    pub(super) const fn properties(mut self, properties: &'static [Property]) -> Self {
        self.properties = properties;
        self
    }

    /// Names the code that a test gives for the same fault. The link holds both ways.
    pub(super) const fn twin_of(mut self, twin: Code) -> Self {
        self.twin = Some(twin);
        self
    }

    /// Says how a job that failed with this code counts, where the cause alone does not.
    pub(super) const fn job_result(mut self, result: JobResult) -> Self {
        self.job_result = Some(result);
        self
    }

    /// Lets signatures give the code. Its meaning then serves as the finding's summary.
    /// In `next_step`, `--nodes NODE` stands for the nodes concerned.
    pub(super) const fn in_logs(mut self, role: Weight, next_step: &'static str) -> Self {
        self.in_logs = Some((role, next_step));
        self
    }

    /// Turns a remark into a cause once it has been logged `count` times.
    pub(super) const fn serious_from(mut self, count: u64) -> Self {
        self.serious_from = Some(count);
        self
    }

    /// Gives triage an action and a summary of its own, for a code that burn-ins give too.
    pub(super) const fn differs_in_logs(mut self, action: Action, summary: &'static str) -> Self {
        self.differs_in_logs = Some((action, summary));
        self
    }
}
