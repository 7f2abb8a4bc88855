//! Reads the status file of this node's agent daemon, which needs no network and no login.

use anyhow::{Context, Result};
use fleet_agent::status::{self, REWRITTEN_EVERY_MS};
use fleet_proto::AgentStatus;

use crate::cli::node::LocalAgent;
use crate::config::this_node::AgentFiles;

/// An agent that has not rewritten its status for this long is taken to have stopped.
pub const STALE_MS: u64 = 6 * REWRITTEN_EVERY_MS;

/// The status that the agent last wrote, however long ago.
pub fn read(agent: &LocalAgent) -> Result<AgentStatus> {
    let path = AgentFiles::of(agent)?.status_file;
    status::read(&path).with_context(|| format!("no agent's status in {}", path.display()))
}

/// Whether the agent that wrote this status is still running.
pub fn is_fresh(status: &AgentStatus) -> bool {
    fleet_platform::unix_ms().abs_diff(status.unix_ms) < STALE_MS
}
