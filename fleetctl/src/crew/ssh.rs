//! An agent on each host, whose gRPC comes back through ssh's own standard input and output. So it needs no port, no
//! forwarding and no certificate, and the socket that it reaches lets it speak for its node alone.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use fleet_coordinator::Listener;
use fleet_proto::text::command_line;
use fleet_rpc::Address;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;

use super::agent::GREETING;
use super::{Carrier, Crew, relay_complaints, see_off};
use crate::output::say;

/// Each takes six open files, of the usual 1,024.
pub const MOST_HOSTS: usize = 128;
/// A jump host's sshd starts to refuse at ten.
const STARTING_AT_ONCE: usize = 8;
/// A shell's start-up files may print before the agent does.
const MOST_NOISE_BYTES: u64 = 64 << 10;

/// The binary comes on standard input, and is deleted before it starts. /tmp may not allow programs.
fn receiver(bytes: usize) -> String {
    let find = r#"for p in "${TMPDIR:-/tmp}" /dev/shm "$HOME"; do f=$(mktemp "$p/fleetctl.XXXXXX") || continue; chmod 700 "$f"; [ -x "$f" ] && break; rm -f "$f"; done"#;
    format!(
        r#"{find}; exec 3<"$f" 4>"$f"; rm -f "$f"; head -c {bytes} >&4 || exit; exec 4>&-; exec /proc/self/fd/3 "$@""#
    )
}

fn start(host: &str, binary: Option<&str>, bytes: usize) -> Result<Child> {
    let own = std::env::var("FLEETCTL_SSH").unwrap_or("ssh".into());
    let mut words = own.split_whitespace();
    let mut agent = Vec::from(["temporary-agent", "--name", host].map(String::from));
    // Only if it is set, since an older --remote-binary does not know the flag.
    let timings = std::env::var(crate::cli::TIMINGS_VARIABLE).unwrap_or_default();
    if !timings.is_empty() {
        agent.push(format!("--timings={timings}"));
    }
    let program = binary.map_or_else(
        || {
            ["sh", "-c", &receiver(bytes), "fleetctl"]
                .map(String::from)
                .into()
        },
        |path| vec![path.into()],
    );
    let mut command = Command::new(words.next().unwrap_or("ssh"));
    // In a group of its own it does not see Ctrl-C, and cannot ask for a password.
    command
        .args(words)
        .args([
            "-T",
            "-o",
            "BatchMode=yes",
            "-o",
            "ConnectTimeout=20",
            "--",
            host,
        ])
        .arg(command_line(&[&program[..], &agent].concat()));
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .process_group(0)
        .kill_on_drop(true);
    command
        .spawn()
        .with_context(|| format!("cannot start {own}"))
}

async fn tunnel(
    child: &mut Child,
    payload: &[u8],
    socket: &Path,
    turn: OwnedSemaphorePermit,
) -> Result<()> {
    let (mut to_agent, from_agent) = child
        .stdin
        .take()
        .zip(child.stdout.take())
        .context("ssh has no pipes")?;
    let mut from_agent = BufReader::new(from_agent);
    let mut noise = Vec::new();
    let greeted = async {
        let mut start = (&mut from_agent).take(MOST_NOISE_BYTES);
        while !noise.ends_with(GREETING.as_bytes()) {
            ensure!(
                start.read_until(b'\n', &mut noise).await? > 0,
                "no agent started"
            );
        }
        Ok(())
    };
    tokio::join!(to_agent.write_all(payload), greeted).1?;
    drop(turn);
    let (mut orders, mut news) = UnixStream::connect(socket).await?.into_split();
    tokio::select! {
        _ = tokio::io::copy(&mut orders, &mut to_agent) => Ok(()),
        _ = tokio::io::copy(&mut from_agent, &mut news) => Ok(()),
    }
}

async fn carry(
    host: &str,
    binary: Option<String>,
    payload: &[u8],
    socket: PathBuf,
    turns: Arc<Semaphore>,
    carrier: &Carrier,
) -> Result<()> {
    let Some(turn) = carrier
        .stop
        .run_until_cancelled(turns.acquire_owned())
        .await
        .transpose()?
    else {
        return Ok(());
    };
    let mut child = start(host, binary.as_deref(), payload.len())?;
    let complaints = tokio::spawn(relay_complaints(host.into(), child.stderr.take()));
    let outcome = carrier
        .stop
        .run_until_cancelled(tunnel(&mut child, payload, &socket, turn))
        .await;
    see_off(child).await;
    // A shared connection of ssh's may keep the pipe open.
    tokio::time::timeout(std::time::Duration::from_millis(200), complaints)
        .await
        .ok();
    outcome.unwrap_or(Ok(()))
}

pub async fn launch(
    crew: &Crew,
    carrier: &Carrier,
    folder: &Path,
    listeners: &mut Vec<Listener>,
    carriers: &mut JoinSet<()>,
) -> Result<()> {
    let payload: Arc<[u8]> = if crew.binary.is_some() {
        Vec::new()
    } else {
        std::fs::read("/proc/self/exe")?
    }
    .into();
    let turns = Arc::new(Semaphore::new(STARTING_AT_ONCE));
    for (number, host) in crew.nodes.iter().cloned().enumerate() {
        let socket = folder.join(number.to_string());
        let mut listener = Listener::bind(&Address::Unix(socket.clone())).await?;
        listener.only_for = Some(host.clone());
        listeners.push(listener);
        let binary = crew.binary.clone();
        let payload = payload.clone();
        let turns = turns.clone();
        let carrier = carrier.clone();
        carriers.spawn(async move {
            if let Err(error) = carry(&host, binary, &payload, socket, turns, &carrier).await {
                say(&format!("{host}: {error:#}. `ssh {host} true` must work with no question, and the host must run this binary or --remote-binary."));
            }
            carrier.lost.send(host).ok();
        });
    }
    Ok(())
}
