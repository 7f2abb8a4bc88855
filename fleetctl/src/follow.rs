//! Follows a run to its end, through restarts of its coordinator.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use fleet_proto::{Progress, Run, RunRequest};

use tokio::signal::unix::{Signal, SignalKind, signal};
use tonic::{Code, Status};

use crate::outputs::Outputs;
use crate::progress::Display;
use crate::session::Session;

const RECONNECT_PATIENCE: Duration = Duration::from_secs(120);
/// One key press can arrive twice: from the terminal, and from a wrapper that passes signals on.
const SAME_PRESS: Duration = Duration::from_secs(1);

/// Ctrl-C and SIGTERM, from the moment that this exists.
pub struct Interrupts([Signal; 2]);

impl Interrupts {
    pub fn catch() -> Result<Self> {
        Ok(Self([
            signal(SignalKind::interrupt())?,
            signal(SignalKind::terminate())?,
        ]))
    }

    pub async fn next(&mut self) {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }
}

/// Returns the run once it is over. `id` 0, the newest, becomes that run's own at the first word of it.
pub async fn until_over(
    session: &mut Session,
    id: &mut u64,
    cancel: bool,
    mut show: impl FnMut(&Progress),
) -> Result<Run> {
    let mut last_heard = Instant::now();
    loop {
        let watch = async {
            if cancel {
                *id = session
                    .client
                    .cancel_run(RunRequest { run: *id })
                    .await?
                    .into_inner()
                    .id;
            }
            let mut stream = session
                .client
                .watch_run(RunRequest { run: *id })
                .await?
                .into_inner();
            while let Some(progress) = stream.message().await? {
                let run = progress.run.clone().unwrap_or_default();
                *id = run.id;
                last_heard = Instant::now();
                show(&progress);
                if run.is_over() {
                    return Ok(run);
                }
            }
            Err(Status::unavailable("the coordinator stopped"))
        };
        match watch.await {
            Ok(run) => return Ok(run),
            Err(status)
                if [
                    Code::NotFound,
                    Code::Unauthenticated,
                    Code::PermissionDenied,
                ]
                .contains(&status.code())
                    || session.is_embedded() =>
            {
                return Err(status.into());
            }
            Err(_) if last_heard.elapsed() > RECONNECT_PATIENCE => {
                bail!(
                    "lost the coordinator. Agents stop their load without it; once it is back, `fleetctl watch {id}` gives the results"
                )
            }
            Err(_) => {
                tokio::time::sleep(Duration::from_millis(500)).await;
                session.reconnect().await.ok();
            }
        }
    }
}

/// Shows progress and then the report. With `interrupts`, the first of them cancels the run.
pub async fn to_report(
    session: &mut Session,
    mut id: u64,
    mut outputs: Outputs,
    interrupts: Option<Interrupts>,
) -> Result<u8> {
    let mut display = Display::new();
    match interrupts {
        None => drop(
            until_over(session, &mut id, false, |progress| {
                display.show(progress, &mut outputs)
            })
            .await?,
        ),
        Some(mut interrupts) => {
            let interrupted = tokio::select! {
                outcome = until_over(session, &mut id, false, |progress| display.show(progress, &mut outputs)) => outcome.map(|_| false)?,
                () = interrupts.next() => true,
            };
            if interrupted {
                display
                    .line("Stopping the load, and keeping the results so far. Ctrl-C again leaves at once.");
                let first = Instant::now();
                let run = id;
                let again = async {
                    while first.elapsed() < SAME_PRESS {
                        interrupts.next().await;
                    }
                };
                tokio::select! {
                    outcome = until_over(session, &mut id, true, |progress| display.show(progress, &mut outputs)) => drop(outcome?),
                    () = again => bail!("left before run {run} had stopped; `fleetctl report {run}` gives its results"),
                }
            }
        }
    }
    drop(display);
    print_report(session, id, outputs).await
}

/// Returns the exit status of the report's cause.
pub async fn print_report(session: &mut Session, id: u64, outputs: Outputs) -> Result<u8> {
    let (report, json) = match session.report(id).await {
        Err(_) if !session.is_embedded() && session.reconnect().await.is_ok() => {
            session.report(id).await?
        }
        outcome => outcome?,
    };
    outputs.report(&report, &json)
}
