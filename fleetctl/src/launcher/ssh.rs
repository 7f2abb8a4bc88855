//! Starts an agent on each host through ssh.
//!
//! The agent's gRPC comes back through ssh's own standard input and output, so it needs no port, no
//! forwarding and no certificate. Each tunnel ends in a socket of its own, on which the coordinator
//! accepts that node alone.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fleet_coordinator::Listener;
use fleet_proto::text::command_line;
use fleet_rpc::Address;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdout, Command};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio_util::sync::CancellationToken;

use super::processes::{TemporaryAgents, relay_stderr, wait_or_kill};
use crate::cli::TIMINGS_VARIABLE;
use crate::output::say;

/// The line that an agent prints once it has started. What follows it is gRPC.
pub const GREETING: &str = "fleetctl tunnel 1\n";

/// The most hosts for one command. Each takes six open files, of the usual limit of 1,024.
pub const MAX_HOSTS: usize = 128;

/// The most connections being made at once. A jump host's sshd starts to refuse at ten.
const MAX_STARTING: usize = 8;

/// How much a shell's start-up files may print before the agent's greeting.
const MAX_BYTES_BEFORE_GREETING: u64 = 64 << 10;

/// How long to wait for the last of ssh's errors. A shared connection may keep that pipe open.
const STDERR_TIMEOUT: Duration = Duration::from_millis(200);

/// No terminal, no questions, and no long wait for a host that is down.
const SSH_OPTIONS: [&str; 5] = ["-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=20"];

/// Starts the agents, and adds a listener in `private_folder` for each.
pub async fn launch(
    hosts: &BTreeSet<String>,
    remote_binary: Option<&str>,
    private_folder: &Path,
    listeners: &mut Vec<Listener>,
) -> Result<TemporaryAgents> {
    let program = Arc::new(RemoteProgram::new(remote_binary)?);
    let starting = Arc::new(Semaphore::new(MAX_STARTING));
    let mut agents = TemporaryAgents::new();
    for (number, host) in hosts.iter().enumerate() {
        let socket = private_folder.join(number.to_string());
        let mut listener = Listener::bind(&Address::Unix(socket.clone())).await?;
        listener.only_for = Some(host.clone());
        listeners.push(listener);
        let tunnel = Tunnel {
            host: host.clone(),
            socket,
            program: program.clone(),
            starting: starting.clone(),
            stop: agents.stop_token(),
        };
        agents.spawn(vec![host.clone()], tunnel.run());
    }
    Ok(agents)
}

/// How fleetctl is run on a host.
struct RemoteProgram {
    /// The words of the command, before fleetctl's own arguments.
    command: Vec<String>,
    /// What the command must be sent first: this binary, or nothing if the host has its own.
    upload: Vec<u8>,
}

impl RemoteProgram {
    fn new(remote_binary: Option<&str>) -> Result<Self> {
        if let Some(path) = remote_binary {
            return Ok(Self {
                command: vec![path.into()],
                upload: Vec::new(),
            });
        }
        let upload = fleet_platform::this_process::read_executable()?;
        let script = receiving_script(upload.len());
        Ok(Self {
            command: vec!["sh".into(), "-c".into(), script, "fleetctl".into()],
            upload,
        })
    }
}

/// A shell script that reads a binary of `size` bytes from standard input, and runs it.
fn receiving_script(size: usize) -> String {
    // /tmp may be mounted noexec, so it looks for a folder in which a file can be executable.
    const MAKE_FILE: &str = concat!(
        r#"for p in "${TMPDIR:-/tmp}" /dev/shm "$HOME"; do "#,
        r#"f=$(mktemp "$p/fleetctl.XXXXXX") || continue; "#,
        r#"chmod 700 "$f"; [ -x "$f" ] && break; rm -f "$f"; done"#,
    );
    // The file is opened and deleted before it is filled, so that nothing is ever left behind.
    const OPEN_AND_DELETE: &str = r#"exec 3<"$f" 4>"$f"; rm -f "$f""#;
    const RUN: &str = r#"exec 4>&-; exec /proc/self/fd/3 "$@""#;
    format!("{MAKE_FILE}; {OPEN_AND_DELETE}; head -c {size} >&4 || exit; {RUN}")
}

/// The way from the agent on one host to its socket on this machine.
struct Tunnel {
    host: String,
    socket: PathBuf,
    program: Arc<RemoteProgram>,
    /// A permit is held from the start of ssh until the agent's greeting.
    starting: Arc<Semaphore>,
    stop: CancellationToken,
}

impl Tunnel {
    /// Runs until the agent ends or is stopped. If it fails, the other hosts go on.
    async fn run(self) {
        if let Err(error) = self.try_run().await {
            let host = &self.host;
            say(&format!(
                "{host}: {error:#}. Check that `ssh {host} true` works without asking anything, \
                 and that the host can run this binary or the one that --remote-binary names."
            ));
        }
    }

    async fn try_run(&self) -> Result<()> {
        let Some(permit) = self.stop.run_until_cancelled(self.starting.acquire()).await else {
            return Ok(());
        };
        let mut ssh = self.start_ssh()?;
        let relaying = tokio::spawn(relay_stderr(self.host.clone(), ssh.stderr.take()));
        let carrying = self.carry(&mut ssh, permit?);
        let outcome = self.stop.run_until_cancelled(carrying).await;
        wait_or_kill(ssh).await;
        tokio::time::timeout(STDERR_TIMEOUT, relaying).await.ok();
        outcome.unwrap_or(Ok(()))
    }

    fn start_ssh(&self) -> Result<Child> {
        let ssh = std::env::var("FLEETCTL_SSH").unwrap_or("ssh".into());
        let mut ssh_words = ssh.split_whitespace();
        let mut command = Command::new(ssh_words.next().unwrap_or("ssh"));
        command
            .args(ssh_words)
            .args(SSH_OPTIONS)
            .args(["--", &self.host])
            .arg(self.remote_command())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true);
        // This way ssh does not see Ctrl-C, and cannot ask for a password.
        fleet_platform::process::start_in_own_group(command.as_std_mut());
        command
            .spawn()
            .with_context(|| format!("cannot start {ssh}"))
    }

    fn remote_command(&self) -> String {
        let mut words = self.program.command.clone();
        words.extend(["temporary-agent", "--name", &self.host].map(String::from));
        // ssh passes no variables on. An older --remote-binary does not know this flag, so it is
        // added only when it is needed.
        let timings = std::env::var(TIMINGS_VARIABLE).unwrap_or_default();
        if !timings.is_empty() {
            words.push(format!("--timings={timings}"));
        }
        command_line(&words)
    }

    /// Starts the agent, and then copies bytes both ways until either side closes.
    async fn carry(&self, ssh: &mut Child, permit: SemaphorePermit<'_>) -> Result<()> {
        let mut to_agent = ssh.stdin.take().context("ssh has no standard input")?;
        let from_agent = ssh.stdout.take().context("ssh has no standard output")?;
        let mut from_agent = BufReader::new(from_agent);
        // An upload that fails shows as a missing greeting.
        let (_uploaded, greeted) = tokio::join!(
            to_agent.write_all(&self.program.upload),
            read_greeting(&mut from_agent)
        );
        greeted?;
        drop(permit);

        let coordinator = fleet_platform::local_socket::connect(&self.socket).await?;
        let (mut from_coordinator, mut to_coordinator) = tokio::io::split(coordinator);
        tokio::select! {
            _ = tokio::io::copy(&mut from_coordinator, &mut to_agent) => Ok(()),
            _ = tokio::io::copy(&mut from_agent, &mut to_coordinator) => Ok(()),
        }
    }
}

async fn read_greeting(from_agent: &mut BufReader<ChildStdout>) -> Result<()> {
    let mut start_of_output = from_agent.take(MAX_BYTES_BEFORE_GREETING);
    let mut seen = Vec::new();
    while !seen.ends_with(GREETING.as_bytes()) {
        let bytes_read = start_of_output.read_until(b'\n', &mut seen).await?;
        ensure!(bytes_read > 0, "no agent started");
    }
    Ok(())
}
