//! How a coordinator is set up.

use std::sync::Arc;
use std::time::Duration;

use fleet_proto::{Limit, Timings};
use fleet_scheduler::Scheduler;

use crate::{Database, Policy, Quarantine, Webhook};

/// How long a coordinator lives.
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// It outlives its runs. It remembers its nodes, and takes unfinished runs up again.
    Daemon,
    /// It lives as long as one command, so a run that it finds unfinished was interrupted.
    Embedded,
}

/// All that a coordinator is told at its start.
#[derive(Clone)]
pub struct Settings {
    /// Where its store is.
    pub database: Database,
    /// Whether it is a daemon.
    pub mode: Mode,
    /// Whether it will listen with TLS, and so needs a CA.
    pub tls: bool,
    /// A key and a certificate as PEM, in place of a CA of its own.
    pub site_authority: Option<String>,
    /// How long an agent's certificate is valid.
    pub certificate_lifetime_ms: u64,
    /// How long a node has to be offline before a token for any node may give its name to a new
    /// key. `None` is never.
    pub rejoin_after: Option<Duration>,
    /// The limits on load that hold for all runs together.
    pub limits: Vec<Limit>,
    /// How long it keeps what agents observe outside any run.
    pub keep_telemetry_ms: u64,
    /// How long it keeps a run that has ended. `None` is for ever.
    pub keep_runs_ms: Option<u64>,
    /// Where changes of the fleet's state are posted.
    pub webhook: Option<Webhook>,
    /// With one, a node is loaded only while it is held.
    pub scheduler: Option<Arc<dyn Scheduler>>,
    /// With this, nodes that have failed are taken out of the scheduler's service.
    pub quarantine: Option<Quarantine>,
    /// With one, it tests idle nodes by itself.
    pub rolling: Option<Policy>,
    /// How long it waits for its agents.
    pub timings: Timings,
}

impl Settings {
    /// With no TLS and no limits, and nothing ever deleted.
    pub fn plain(database: Database, mode: Mode) -> Self {
        Self {
            database,
            mode,
            tls: false,
            site_authority: None,
            certificate_lifetime_ms: 0,
            rejoin_after: None,
            limits: Vec::new(),
            keep_telemetry_ms: u64::MAX,
            keep_runs_ms: None,
            webhook: None,
            scheduler: None,
            quarantine: None,
            rolling: None,
            timings: Timings::default(),
        }
    }
}
