//! The agent's end of a child process.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::OnceLock;
use std::time::Duration;

use fleet_proto::{Ending, ending, text};
use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::process::{Child, ChildStderr, Command};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_stream::StreamExt;
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};

use crate::child::MAX_FRAME_BYTES;

const STDERR_TAIL_BYTES: usize = 400;
const BRIEF: Duration = Duration::from_secs(1);

/// Where the driver keeps the kernels that it compiles, in place of the account's home.
pub static KERNEL_CACHE: OnceLock<PathBuf> = OnceLock::new();

pub struct Process {
    child: Child,
    pipe: FramedRead<UnixStream, LengthDelimitedCodec>,
    stderr: JoinHandle<Vec<u8>>,
    /// It has processes of its own to end first.
    ends_by_itself: bool,
}

impl Drop for Process {
    fn drop(&mut self) {
        if !self.ends_by_itself {
            self.child.start_kill().ok();
        }
    }
}

async fn tail(stderr: Option<ChildStderr>) -> Vec<u8> {
    let (mut tail, Some(mut stderr)) = (Vec::new(), stderr) else {
        return Vec::new();
    };
    while stderr
        .read_buf(&mut tail)
        .await
        .is_ok_and(|bytes| bytes > 0)
    {
        tail.drain(..tail.len().saturating_sub(STDERR_TAIL_BYTES));
    }
    tail
}

impl Process {
    /// `visible_cards` are the only ones that CUDA shows it. The process is killed when this is dropped.
    pub fn start(arguments: &[&str], visible_cards: &str) -> Result<Self, Ending> {
        let start = || -> io::Result<Self> {
            let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
            ours.set_nonblocking(true)?;
            // This path is still the running binary after an upgrade has replaced the file.
            let mut command = Command::new("/proc/self/exe");
            command
                .arg0("fleetctl")
                .args(arguments)
                .env("CUDA_VISIBLE_DEVICES", visible_cards)
                .env("RUST_BACKTRACE", "0")
                .envs(KERNEL_CACHE.get().map(|folder| ("CUDA_CACHE_PATH", folder)));
            // The agent's settings may hold secrets, and no child needs any.
            for (name, _) in std::env::vars_os()
                .filter(|(name, _)| name.as_encoded_bytes().starts_with(b"FLEETCTL_"))
            {
                command.env_remove(name);
            }
            command
                .stdin(OwnedFd::from(theirs))
                .stdout(Stdio::null())
                .stderr(Stdio::piped());
            // In a group of its own, so that Ctrl-C reaches it as a cancel and not as a crash.
            let mut child = command.process_group(0).spawn()?;
            let pipe = LengthDelimitedCodec::builder()
                .max_frame_length(MAX_FRAME_BYTES)
                .new_read(UnixStream::from_std(ours)?);
            Ok(Self {
                stderr: tokio::spawn(tail(child.stderr.take())),
                child,
                pipe,
                ends_by_itself: false,
            })
        };
        start().map_err(|error| {
            Ending::new(
                ending::Kind::ToolFailed,
                format!("cannot start a child process: {error}"),
            )
        })
    }

    /// It is then asked to end, by the closing of its pipe, and never killed.
    pub fn ending_by_itself(mut self) -> Self {
        self.ends_by_itself = true;
        self
    }

    /// A child that does not read cannot hold the agent up. Its silence is noticed elsewhere.
    pub async fn send(&mut self, message: &impl Message) {
        timeout(Duration::from_millis(20), self.send_large(message))
            .await
            .ok();
    }

    pub async fn send_large(&mut self, message: &impl Message) {
        let body = message.encode_to_vec();
        let frame = [&(body.len() as u32).to_be_bytes(), &body[..]].concat();
        self.pipe.get_mut().write_all(&frame).await.ok();
    }

    /// `None` once the child has closed its end, or written nonsense. Safe to cancel.
    pub async fn receive<M: Message + Default>(&mut self) -> Option<M> {
        M::decode(self.pipe.next().await?.ok()?).ok()
    }

    /// Says how a child that stopped answering came to its end.
    pub async fn post_mortem(&mut self, role: &str) -> Ending {
        let how = match timeout(BRIEF, self.child.wait()).await {
            Ok(Ok(status)) => status
                .signal()
                .map_or(format!("ended with {status}"), |signal| {
                    format!("was killed by signal {signal}")
                }),
            _ => "stopped answering".into(),
        };
        let said = timeout(BRIEF, &mut self.stderr)
            .await
            .ok()
            .and_then(Result::ok)
            .unwrap_or_default();
        let said = text::printable(String::from_utf8_lossy(&said).trim());
        let separator = if said.is_empty() { "" } else { ": " };
        Ending::new(
            ending::Kind::ToolFailed,
            format!("the {role} {how}{separator}{said}"),
        )
    }

    /// Kills it, and waits. On a hung card that may take for ever.
    pub async fn kill(&mut self) {
        let asked = if self.ends_by_itself {
            self.pipe.get_mut().shutdown().await
        } else {
            self.child.start_kill()
        };
        asked.ok();
        self.child.wait().await.ok();
    }
}
