//! `fleetctl background`, which is hidden. With no coordinator configured, `--detach` starts this
//! process to hold the embedded coordinator and agent until the run is over.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::client::{Need, Session};
use crate::shutdown;

/// How long to wait for the command that started this process to start its run.
const RUN_START_TIMEOUT: Duration = Duration::from_secs(15);
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// What `fleetctl background` takes on the command line.
#[derive(clap::Args)]
pub struct Arguments {
    /// The folder of the store
    data_dir: PathBuf,
}

/// Serves one run, and ends with it.
pub async fn run(Arguments { data_dir }: Arguments) -> Result<ExitCode> {
    fleet_platform::this_process::leave_terminal()
        .context("cannot leave the terminal's session")?;
    let started_unix_ms = fleet_platform::unix_ms();
    let stop = shutdown::on_interrupt()?;
    let mut session = Session::open_local(&data_dir, Need::Run).await?;
    let waiting = wait_for_run_to_end(&mut session, started_unix_ms);
    let outcome = stop.run_until_cancelled(waiting).await.unwrap_or(Ok(()));
    session.close(outcome).await?;
    Ok(ExitCode::SUCCESS)
}

/// Returns when a run that began after `since_unix_ms` is over, or if none begins in time.
async fn wait_for_run_to_end(session: &mut Session, since_unix_ms: u64) -> Result<()> {
    let began = Instant::now();
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        let is_done = match session.runs(1).await?.pop() {
            Some(newest) if newest.started_unix_ms >= since_unix_ms => newest.is_over(),
            _ => began.elapsed() > RUN_START_TIMEOUT,
        };
        if is_done {
            return Ok(());
        }
    }
}
