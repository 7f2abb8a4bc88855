//! The agent's end of one of its children. The other end is in [`crate::child`].

use std::io;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::time::Duration;

use fleet_platform::pipe::{PipeToChild, spawn_with_pipe};
use fleet_platform::process::{signal_of, start_in_own_group, this_program};
use fleet_proto::ending::Kind;
use fleet_proto::{Ending, ProbeAnswer, probe_answer, text};
use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, ChildStderr};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_stream::StreamExt;
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};

use crate::child::{MAX_FRAME_BYTES, frame};

const STDERR_TAIL_BYTES: usize = 400;
/// How long a post-mortem waits for the exit status, and again for the end of stderr.
const POST_MORTEM_DEADLINE: Duration = Duration::from_secs(1);
const SEND_DEADLINE: Duration = Duration::from_millis(20);

/// If it is set, the driver keeps the kernels that it compiles here, and not in the account's home.
pub static KERNEL_CACHE: OnceLock<PathBuf> = OnceLock::new();

/// A child, and the pipe to it. The child is killed when this is dropped.
pub(crate) struct Process {
    child: Child,
    pipe: FramedRead<PipeToChild, LengthDelimitedCodec>,
    stderr_tail: JoinHandle<Vec<u8>>,
    /// It has processes of its own to end first, so it is never killed.
    ends_by_itself: bool,
}

impl Drop for Process {
    fn drop(&mut self) {
        if !self.ends_by_itself {
            self.child.start_kill().ok();
        }
    }
}

impl Process {
    /// Starts this program again with these arguments. CUDA shows it only `visible_cards`.
    pub(crate) fn start(arguments: &[&str], visible_cards: &str) -> Result<Self, Ending> {
        Self::spawn(command(arguments, visible_cards)).map_err(|error| {
            Ending::new(
                Kind::ToolFailed,
                format!("cannot start a child process: {error}"),
            )
        })
    }

    fn spawn(command: Command) -> io::Result<Self> {
        let (mut child, pipe) = spawn_with_pipe(command)?;
        let pipe = LengthDelimitedCodec::builder()
            .max_frame_length(MAX_FRAME_BYTES)
            .new_read(pipe);
        Ok(Self {
            stderr_tail: tokio::spawn(read_tail(child.stderr.take())),
            child,
            pipe,
            ends_by_itself: false,
        })
    }

    /// Makes this a child that is asked to end, by the closing of its pipe, and is never killed.
    pub(crate) fn ending_by_itself(mut self) -> Self {
        self.ends_by_itself = true;
        self
    }

    /// Sends a small message. A child that does not read cannot hold the agent up, and its
    /// silence is noticed elsewhere.
    pub(crate) async fn send(&mut self, message: &impl Message) {
        timeout(SEND_DEADLINE, self.send_large(message)).await.ok();
    }

    /// Sends a message that may not fit the pipe's buffer, however long the child takes to read.
    pub(crate) async fn send_large(&mut self, message: &impl Message) {
        self.pipe.get_mut().write_all(&frame(message)).await.ok();
    }

    /// The child's next message, or `None` once it has closed its end or written nonsense.
    /// Safe to cancel.
    pub(crate) async fn receive<M: Message + Default>(&mut self) -> Option<M> {
        let body = self.pipe.next().await?.ok()?;
        M::decode(body).ok()
    }

    /// As [`Self::receive`], for a child that is a probe.
    pub(crate) async fn probe_answer(&mut self) -> Option<probe_answer::Answer> {
        self.receive::<ProbeAnswer>().await?.answer
    }

    /// Says how a child that stopped answering came to its end. `role` is what users call it.
    pub(crate) async fn post_mortem(&mut self, role: &str) -> Ending {
        let how = match timeout(POST_MORTEM_DEADLINE, self.child.wait()).await {
            Ok(Ok(status)) => match signal_of(status) {
                Some(signal) => format!("was killed by signal {signal}"),
                None => format!("ended with {status}"),
            },
            _ => "stopped answering".into(),
        };
        let stderr = match timeout(POST_MORTEM_DEADLINE, &mut self.stderr_tail).await {
            Ok(Ok(tail)) => text::printable(String::from_utf8_lossy(&tail).trim()),
            _ => String::new(),
        };
        let separator = if stderr.is_empty() { "" } else { ": " };
        Ending::new(
            Kind::ToolFailed,
            format!("the {role} {how}{separator}{stderr}"),
        )
    }

    /// Closes the pipe in the child's direction. Its last messages can still be received.
    pub(crate) async fn ask_to_end(&mut self) {
        self.pipe.get_mut().shutdown().await.ok();
    }

    /// Ends the child, and waits for that. On a hung card it may take for ever.
    pub(crate) async fn kill(&mut self) {
        if self.ends_by_itself {
            self.ask_to_end().await;
        } else {
            self.child.start_kill().ok();
        }
        self.child.wait().await.ok();
    }
}

fn command(arguments: &[&str], visible_cards: &str) -> Command {
    let mut command = this_program();
    command
        .args(arguments)
        .env("CUDA_VISIBLE_DEVICES", visible_cards)
        .env("RUST_BACKTRACE", "0")
        .stdout(Stdio::null())
        .stderr(Stdio::piped());
    if let Some(folder) = KERNEL_CACHE.get() {
        command.env("CUDA_CACHE_PATH", folder);
    }
    // The agent's settings may hold secrets, and no child needs any.
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"FLEETCTL_") {
            command.env_remove(name);
        }
    }
    // Ctrl-C must reach the child as the agent's cancellation, and not as a crash.
    start_in_own_group(&mut command);
    command
}

/// Reads a child's stderr to its end, and keeps the last of it.
async fn read_tail(stderr: Option<ChildStderr>) -> Vec<u8> {
    let mut tail = Vec::new();
    if let Some(mut stderr) = stderr {
        while let Ok(1..) = stderr.read_buf(&mut tail).await {
            tail.drain(..tail.len().saturating_sub(STDERR_TAIL_BYTES));
        }
    }
    tail
}
