//! A coordinator, and an agent for this machine, inside the command. They talk gRPC like any others.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use fleet_coordinator::{Coordinator, Database, Listener, Mode, Settings};
use fleet_rpc::Address;
use tempfile::TempDir;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::crew::{Crew, Launched};
use crate::data_dir::{DataDir, Holder};
use crate::services::{dial, stop_signal, this_machine};
use crate::session::Session;

/// An agent gives up on NVML well within this.
pub const JOIN_DEADLINE: Duration = Duration::from_secs(120);
/// How long a background coordinator waits for the run that it was started for.
const UNCLAIMED: Duration = Duration::from_secs(15);

const GUESTS_LIFETIME_MS: u64 = 90 * 24 * 3600 * 1000;

pub struct Embedded {
    pub address: Address,
    pub data_dir: DataDir,
    pub launched: Option<Launched>,
    agent: Option<JoinHandle<Result<(), String>>>,
    stop_agent: CancellationToken,
    coordinator: JoinHandle<Result<(), fleet_coordinator::Error>>,
    stop_coordinator: CancellationToken,
    _socket_folder: TempDir,
}

impl Embedded {
    pub async fn start(data_dir: DataDir, with_agent: bool, crew: Option<&Crew>) -> Result<Self> {
        let folder = crate::data_dir::private_folder()?;
        let address = Address::Unix(folder.path().join("socket"));
        let mut listeners = vec![Listener::bind(&address).await?];
        let settings = Settings {
            tls: crew.is_some_and(Crew::needs_tls),
            certificate_lifetime_ms: GUESTS_LIFETIME_MS,
            timings: crate::services::timings_from_environment()?,
            ..Settings::plain(Database::in_folder(&data_dir.path), Mode::Embedded)
        };
        let coordinator = Coordinator::open(&settings)
            .await
            .with_context(|| format!("in {}", data_dir.path.display()))?;
        let config = this_machine()?;
        let launched = match crew {
            Some(crew) => Some(
                crew.launch(&coordinator, folder.path(), &mut listeners)
                    .await?,
            ),
            None => None,
        };
        let stop_agent = CancellationToken::new();
        let stop_coordinator = CancellationToken::new();
        Ok(Self {
            agent: with_agent.then(|| {
                tokio::spawn(fleet_agent::run(
                    config.clone(),
                    dial(&config, address.clone().into()),
                    fleet_agent::Lifetime::OneCommand,
                    stop_agent.clone(),
                ))
            }),
            coordinator: tokio::spawn(coordinator.serve(listeners, None, stop_coordinator.clone())),
            _socket_folder: folder,
            launched,
            stop_agent,
            stop_coordinator,
            address,
            data_dir,
        })
    }

    /// Gives the coordinator's error, if it stopped on one.
    pub async fn stop(self) -> Result<()> {
        self.data_dir.announce(&Holder::Unknown)?;
        self.stop_agent.cancel();
        if let Some(launched) = self.launched {
            launched.dismiss().await;
        }
        if let Some(agent) = self.agent {
            agent.await?.map_err(anyhow::Error::msg)?;
        }
        self.stop_coordinator.cancel();
        Ok(self.coordinator.await??)
    }
}

/// Starts `background` in a process that outlives this one, and returns its address.
pub async fn detach(data_dir: DataDir) -> Result<Address> {
    let path = data_dir.path.clone();
    drop(data_dir);
    let log = path.join("background.log");
    let mut command = Command::new(std::env::current_exe()?);
    command
        .arg("background")
        .arg(&path)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(std::fs::File::create(&log)?);
    let mut child = command
        .spawn()
        .context("cannot start the background process")?;
    let began = Instant::now();
    while child.try_wait()?.is_none() && began.elapsed() < JOIN_DEADLINE {
        tokio::time::sleep(Duration::from_millis(100)).await;
        if let Err(Holder::BurnIn(address)) = DataDir::take(&path)? {
            return Ok(address);
        }
    }
    bail!(
        "the background process did not start: {}",
        std::fs::read_to_string(log)?.trim()
    )
}

/// Carries one detached run, and ends with it.
pub async fn background(data_dir: &Path) -> Result<u8> {
    rustix::process::setsid().context("cannot leave the terminal's session")?;
    let started_ms = fleet_platform::unix_ms();
    let stopped = stop_signal(false)?;
    let mut session = Session::for_background(data_dir).await?;
    let carry = async {
        let began = Instant::now();
        loop {
            tokio::time::sleep(Duration::from_millis(500)).await;
            match session
                .runs(1)
                .await?
                .pop()
                .filter(|run| run.started_unix_ms >= started_ms)
            {
                Some(run) if run.is_over() => return Ok(0),
                None if began.elapsed() > UNCLAIMED => return Ok(0),
                _ => {}
            }
        }
    };
    let outcome = stopped.run_until_cancelled(carry).await.unwrap_or(Ok(0));
    session.close(outcome).await
}
