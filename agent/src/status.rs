//! The two files through which commands on the node reach its standing agent, with no network between.

use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use fleet_platform::unix_ms;
use fleet_proto::AgentStatus;
use prost::Message;
use tokio::sync::watch;

/// In the state folder. It holds the time, in milliseconds, until which the agent is to leave the cards alone.
pub const LET_GO_FILE: &str = "let-go";
const PULSE: Duration = Duration::from_millis(500);
pub const REWRITTEN_EVERY_MS: u64 = 10_000;

pub fn read(path: &Path) -> io::Result<AgentStatus> {
    Ok(AgentStatus::decode(&*std::fs::read(path)?)?)
}

/// Whole or not at all, and for anyone to read.
pub fn write_public(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(std::path::absolute(path)?.with_file_name(""))?;
    file.as_file()
        .set_permissions(std::fs::Permissions::from_mode(0o644))?;
    file.write_all(bytes)?;
    Ok(file.persist(path).map(drop)?)
}

/// On a thread of its own, so that a slow disk never holds up a lease. It ends with the sender of `status`.
pub fn keep(
    path: PathBuf,
    state_dir: &Path,
    status: watch::Receiver<AgentStatus>,
) -> watch::Receiver<bool> {
    let request = state_dir.join(LET_GO_FILE);
    let (asking, is_asked) = watch::channel(false);
    let keep = move || {
        let mut written = AgentStatus::default();
        let mut has_warned = false;
        while status.has_changed().is_ok() {
            let until_ms = std::fs::read_to_string(&request)
                .ok()
                .and_then(|text| text.trim().parse::<u64>().ok());
            asking.send_replace(until_ms > Some(unix_ms()));
            let now = status.borrow().clone();
            let is_old = now.unix_ms.abs_diff(written.unix_ms) >= REWRITTEN_EVERY_MS;
            if is_old
                || written
                    != (AgentStatus {
                        unix_ms: written.unix_ms,
                        ..now.clone()
                    })
            {
                if let (Err(error), false) = (write_public(&path, &now.encode_to_vec()), has_warned)
                {
                    has_warned = true;
                    tracing::warn!(
                        "cannot write {}, so `fleetctl health` has no answer: {error}",
                        path.display()
                    );
                }
                written = now;
            }
            std::thread::sleep(PULSE);
        }
    };
    std::thread::Builder::new()
        .spawn(keep)
        .inspect_err(|error| tracing::warn!("no status is kept: {error}"))
        .ok();
    is_asked
}
