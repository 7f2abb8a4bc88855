//! Helpers for the runs that wait for idle nodes.

use crate::rolling_test::Reason;
use crate::{RollingTest, Run, RunSpec, WhenIdle};

impl RunSpec {
    /// Whether it is a rolling test that does not give way to jobs.
    pub fn insists(&self) -> bool {
        self.rolling.is_some_and(|test| test.insists)
    }
}

impl Run {
    /// How long it waits for busy nodes, if it does.
    pub fn when_idle(&self) -> Option<&WhenIdle> {
        self.spec.as_ref()?.when_idle.as_ref()
    }

    /// Whether it is a rolling test that does not give way to jobs.
    pub fn insists(&self) -> bool {
        self.spec.as_ref().is_some_and(RunSpec::insists)
    }

    /// Why the coordinator's policy started it, if it did.
    pub fn rolling(&self) -> Option<&RollingTest> {
        self.spec.as_ref()?.rolling.as_ref()
    }
}

impl Reason {
    /// One word for a script.
    pub fn name(self) -> &'static str {
        match self {
            Self::Unspecified => "other",
            Self::Xid => "xid",
            Self::Restarted => "restarted",
            Self::WatchList => "watch-list",
            Self::NewCard => "new-card",
            Self::NewDriver => "new-driver",
            Self::NeverTested => "never-tested",
            Self::Interval => "interval",
        }
    }
}
