//! The two files through which commands on a node reach its daemon, with no network between: the
//! status that the daemon writes, and the request to let go of the cards that it reads.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use fleet_platform::{unix_ms, write_public};
use fleet_proto::AgentStatus;
use prost::Message;
use tokio::sync::watch;

use crate::Config;

/// The name of the request in the state folder. The file holds the time, in milliseconds since
/// 1970, until which the agent is to leave the cards alone.
pub const LET_GO_FILE: &str = "let-go";
/// A status that has not changed is written this often, to show that the agent is alive.
pub const REWRITTEN_EVERY_MS: u64 = 10_000;
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// Reads the status that a daemon last wrote.
pub fn read(path: &Path) -> io::Result<AgentStatus> {
    Ok(AgentStatus::decode(&*std::fs::read(path)?)?)
}

/// A daemon's end of the two files. A thread of its own reads and writes them until this is
/// dropped, so that a slow disk never holds up a lease.
pub(crate) struct StatusFile {
    status: watch::Sender<AgentStatus>,
    is_asked_to_let_go: watch::Receiver<bool>,
}

impl StatusFile {
    /// Starts the thread, with the first status that it is to write.
    pub(crate) fn start(config: &Config, first: AgentStatus) -> Self {
        let (status, newest_status) = watch::channel(first);
        let (let_go_sender, is_asked_to_let_go) = watch::channel(false);
        let request_path = config.state_dir.join(LET_GO_FILE);
        let mut writer = Writer {
            path: config.status_file.clone(),
            written: AgentStatus::default(),
            has_warned: false,
        };
        let poll = move || {
            // This fails once the sender has been dropped.
            while newest_status.has_changed().is_ok() {
                let_go_sender.send_replace(asks_to_let_go(&request_path));
                let newest = newest_status.borrow().clone();
                writer.write_if_due(newest);
                std::thread::sleep(POLL_INTERVAL);
            }
        };
        if let Err(error) = std::thread::Builder::new().spawn(poll) {
            tracing::warn!("no status is kept: {error}");
        }
        Self {
            status,
            is_asked_to_let_go,
        }
    }

    /// Gives the status that is to be written next.
    pub(crate) fn update(&self, status: AgentStatus) {
        self.status.send_replace(status);
    }

    /// Whether a request to let go of the cards is in force.
    pub(crate) fn is_asked_to_let_go(&self) -> bool {
        *self.is_asked_to_let_go.borrow()
    }
}

fn asks_to_let_go(request_path: &Path) -> bool {
    let text = std::fs::read_to_string(request_path).unwrap_or_default();
    let until_unix_ms: u64 = text.trim().parse().unwrap_or(0);
    until_unix_ms > unix_ms()
}

struct Writer {
    path: PathBuf,
    written: AgentStatus,
    has_warned: bool,
}

impl Writer {
    fn write_if_due(&mut self, status: AgentStatus) {
        let is_old = status.unix_ms.abs_diff(self.written.unix_ms) >= REWRITTEN_EVERY_MS;
        let at_the_same_time = AgentStatus {
            unix_ms: self.written.unix_ms,
            ..status.clone()
        };
        if !is_old && at_the_same_time == self.written {
            return;
        }
        if let Err(error) = write_public(&self.path, &status.encode_to_vec())
            && !self.has_warned
        {
            self.has_warned = true;
            tracing::warn!(
                "cannot write {}, so `fleetctl health` has no answer: {error}",
                self.path.display()
            );
        }
        self.written = status;
    }
}
