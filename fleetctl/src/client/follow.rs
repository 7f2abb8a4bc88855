//! Follows a run to its end, through restarts of its coordinator, and then writes its report.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use fleet_platform::interrupts::Interrupts;
use fleet_proto::{Progress, Run, RunRequest};
use tonic::{Code, Status};

use super::session::Session;
use crate::output::progress::ProgressDisplay;
use crate::output::report_writer::ReportWriter;

const RECONNECT_TIMEOUT: Duration = Duration::from_secs(120);
const RECONNECT_INTERVAL: Duration = Duration::from_millis(500);

/// Interrupts this close together count as one. A key press can arrive twice: from the terminal,
/// and from a wrapper that passes signals on.
const SAME_KEY_PRESS: Duration = Duration::from_secs(1);

/// Shows a run's progress, and then its report. Ctrl-C ends this process, and leaves the run going.
pub async fn watch(session: &mut Session, id: u64, mut writer: ReportWriter) -> Result<ExitCode> {
    let mut display = ProgressDisplay::new();
    let run = Follower::new(session, id)
        .until_over(|progress| display.show(progress, &mut writer))
        .await?;
    // This clears the bar from the terminal.
    drop(display);
    write_report(session, run.id, writer).await
}

/// Like [`watch`], but for the command that started the run. The first interrupt cancels the run,
/// and the second gives up waiting for it to stop.
pub async fn supervise(
    session: &mut Session,
    id: u64,
    mut writer: ReportWriter,
    mut interrupts: Interrupts,
) -> Result<ExitCode> {
    let mut display = ProgressDisplay::new();
    let running =
        Follower::new(session, id).until_over(|progress| display.show(progress, &mut writer));
    let ended = tokio::select! {
        run = running => Some(run?),
        () = interrupts.next() => None,
    };
    if ended.is_none() {
        display.say(
            "Stopping the load, and keeping the results so far. \
             Press Ctrl-C again to leave at once.",
        );
        let stopping = Follower::cancelling(session, id)
            .until_over(|progress| display.show(progress, &mut writer));
        tokio::select! {
            run = stopping => run?,
            () = another_key_press(&mut interrupts) => {
                bail!("left before run {id} had stopped; `fleetctl report {id}` gives its results")
            }
        };
    }
    // This clears the bar from the terminal.
    drop(display);
    write_report(session, id, writer).await
}

/// Cancels a run, and returns it once its load has stopped.
pub async fn cancel(session: &mut Session, id: u64) -> Result<Run> {
    Follower::cancelling(session, id).until_over(|_| {}).await
}

/// Writes a run's report, and returns the exit status of its cause.
pub async fn write_report(
    session: &mut Session,
    id: u64,
    writer: ReportWriter,
) -> Result<ExitCode> {
    let mut report = session.report(id).await;
    // Another command's coordinator goes away as soon as its run ends.
    if report.is_err() && !session.is_embedded() && session.reconnect().await.is_ok() {
        report = session.report(id).await;
    }
    let report = report?;
    writer.write(&report.parsed, &report.json)
}

async fn another_key_press(interrupts: &mut Interrupts) {
    let first_press = Instant::now();
    while first_press.elapsed() < SAME_KEY_PRESS {
        interrupts.next().await;
    }
}

struct Follower<'a> {
    session: &'a mut Session,
    /// This may start as 0, for the newest run. It becomes that run's own number at the first
    /// reply, so that a reconnection follows the same run.
    id: u64,
    /// Whether to ask for the run to be cancelled, on each connection.
    cancels: bool,
    last_update: Instant,
}

impl<'a> Follower<'a> {
    fn new(session: &'a mut Session, id: u64) -> Self {
        Self {
            session,
            id,
            cancels: false,
            last_update: Instant::now(),
        }
    }

    fn cancelling(session: &'a mut Session, id: u64) -> Self {
        Self {
            cancels: true,
            ..Self::new(session, id)
        }
    }

    /// Calls `show` with each update, and returns the run once it is over.
    async fn until_over(mut self, mut show: impl FnMut(&Progress)) -> Result<Run> {
        loop {
            let status = match self.follow_one_connection(&mut show).await {
                Ok(run) => return Ok(run),
                Err(status) => status,
            };
            let is_refusal = matches!(
                status.code(),
                Code::NotFound | Code::Unauthenticated | Code::PermissionDenied
            );
            if is_refusal || self.session.is_embedded() {
                return Err(status.into());
            }
            ensure!(
                self.last_update.elapsed() <= RECONNECT_TIMEOUT,
                "lost the coordinator. Agents stop their load without it. Once it is back, \
                 `fleetctl watch {}` gives the results",
                self.id
            );
            tokio::time::sleep(RECONNECT_INTERVAL).await;
            self.session.reconnect().await.ok();
        }
    }

    async fn follow_one_connection(
        &mut self,
        show: &mut impl FnMut(&Progress),
    ) -> Result<Run, Status> {
        let client = &mut self.session.client;
        if self.cancels {
            let cancelled = client.cancel_run(RunRequest { run: self.id }).await?;
            self.id = cancelled.into_inner().id;
        }
        let reply = client.watch_run(RunRequest { run: self.id }).await?;
        let mut updates = reply.into_inner();
        while let Some(progress) = updates.message().await? {
            let run = progress.run.clone().unwrap_or_default();
            self.id = run.id;
            self.last_update = Instant::now();
            show(&progress);
            if run.is_over() {
                return Ok(run);
            }
        }
        Err(Status::unavailable("the coordinator stopped"))
    }
}
