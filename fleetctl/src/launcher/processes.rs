//! Looks after the ssh or srun processes through which temporary agents run.

use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, ChildStderr};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::output::say;

/// An agent whose connection closes stops its load and removes its files within this time.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);

/// How much of a process's standard error is shown to the user.
const MAX_STDERR_BYTES: u64 = 16 << 10;

/// The temporary agents of one command.
pub struct TemporaryAgents {
    /// One task for each ssh or srun process.
    tasks: JoinSet<()>,
    stop: CancellationToken,
    report_lost: mpsc::UnboundedSender<String>,
    lost: mpsc::UnboundedReceiver<String>,
}

impl TemporaryAgents {
    pub(super) fn new() -> Self {
        let (report_lost, lost) = mpsc::unbounded_channel();
        Self {
            tasks: JoinSet::new(),
            stop: CancellationToken::new(),
            report_lost,
            lost,
        }
    }

    /// The token that tells each task to end its process.
    pub(super) fn stop_token(&self) -> CancellationToken {
        self.stop.clone()
    }

    /// Runs the task of one process, which serves `nodes`. They are lost when the task ends.
    pub(super) fn spawn(
        &mut self,
        nodes: Vec<String>,
        task: impl Future<Output = ()> + Send + 'static,
    ) {
        let report_lost = self.report_lost.clone();
        self.tasks.spawn(async move {
            task.await;
            for node in nodes {
                report_lost.send(node).ok();
            }
        });
    }

    /// The nodes whose agents have ended since the last call.
    pub fn lost_nodes(&mut self) -> Vec<String> {
        std::iter::from_fn(|| self.lost.try_recv().ok()).collect()
    }

    /// Ends every agent, and waits for its process.
    pub async fn stop(self) {
        self.stop.cancel();
        self.tasks.join_all().await;
    }
}

/// Shows the start of a process's standard error under `label`. If it failed, that says why.
pub async fn relay_stderr(label: String, stderr: Option<ChildStderr>) {
    let Some(mut stderr) = stderr else { return };
    let mut lines = BufReader::new((&mut stderr).take(MAX_STDERR_BYTES)).lines();
    while let Ok(Some(line)) = lines.next_line().await {
        say(&format!("{label}: {}", line.trim()));
    }
    // The rest is read too, or the process would block on a full pipe.
    let mut nowhere = tokio::io::sink();
    tokio::io::copy(&mut stderr, &mut nowhere).await.ok();
}

/// Waits for a process whose standard input has been closed, which tells an agent to exit. Kills it
/// if that takes too long.
pub async fn wait_or_kill(mut child: Child) {
    let exited = tokio::time::timeout(EXIT_TIMEOUT, child.wait()).await;
    if exited.is_err() {
        child.kill().await.ok();
    }
}
