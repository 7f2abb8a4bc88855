//! What both the takers and the readers of a node's snapshot have to know.

use std::time::Duration;

use crate::{Gap, JobSnapshot, Look, NodeSnapshot, gap, text};

/// How much of an error's own words a gap keeps.
const MOST_DETAIL_CHARS: usize = 200;

impl Look {
    /// How long a job is watched unless the caller says otherwise.
    pub const USUAL_WATCH: Duration = Duration::from_secs(10);
    /// The shortest watch.
    pub const SHORTEST_WATCH: Duration = Duration::from_millis(100);
    /// The longest watch.
    pub const LONGEST_WATCH: Duration = Duration::from_secs(300);
    /// What a snapshot may take beyond its watch, if every source runs into its deadline.
    const LONGEST_OVERHEAD: Duration = Duration::from_secs(150);

    /// The time between the first sample and the last.
    pub fn watch(&self) -> Duration {
        match self.watch_ms {
            0 => Self::USUAL_WATCH,
            ms => Duration::from_millis(ms).clamp(Self::SHORTEST_WATCH, Self::LONGEST_WATCH),
        }
    }

    /// The longest that an agent takes over it.
    pub fn deadline(&self) -> Duration {
        self.watch() + Self::LONGEST_OVERHEAD
    }

    /// Whether it asks for this job.
    pub fn takes(&self, job: &JobSnapshot) -> bool {
        self.job.is_empty() || [&job.name(), &job.scheduler_id, &job.launch_id].contains(&&self.job)
    }
}

impl Gap {
    /// A gap, with an error's own words made short and printable. They may be empty.
    pub fn new(kind: gap::Kind, detail: impl ToString) -> Self {
        let detail = text::shorten(&detail.to_string(), MOST_DETAIL_CHARS);
        Self {
            kind: kind.into(),
            detail: text::printable(&detail),
        }
    }
}

impl NodeSnapshot {
    /// The snapshot of a node that was not looked at, for this reason.
    pub fn missing(node: &str, reason: gap::Kind) -> Self {
        Self {
            node: node.into(),
            gaps: vec![Gap::new(reason, "")],
            ..Self::default()
        }
    }

    /// Whether the node was looked at.
    pub fn was_taken(&self) -> bool {
        self.watched_ms > 0
    }
}

impl JobSnapshot {
    /// What reports call the job, such as `4711/n01:29500`.
    pub fn name(&self) -> String {
        match (self.scheduler_id.as_str(), self.launch_id.as_str()) {
            ("", "") => format!("of-{}", self.user),
            ("", only) | (only, "") => only.into(),
            (scheduler_id, launch_id) => format!("{scheduler_id}/{launch_id}"),
        }
    }
}
