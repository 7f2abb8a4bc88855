//! `fleetctl record`: runs a job, watches this machine meanwhile, and explains a failure.
//!
//! Nothing that goes wrong with the recording may harm the job or change its exit status.

use std::io::{self, ErrorKind};
use std::process::{ExitCode, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use fleet_agent::{Recording, Stream, Transcript};
use fleet_diagnosis::Recorded;
use fleet_logs::Signatures;
use fleet_platform::signal_relay::SignalRelay;
use fleet_platform::tee::Tee;
use fleet_proto::{JobEnd, Outcome};
use tokio::process::{Child, Command};
use tokio::sync::mpsc;
use tokio::time::timeout;

use crate::cli::{Connection, ReportOptions};
use crate::client::{Need, Session};
use crate::config::{job, this_node};
use crate::output::report_writer::ReportWriter;
use crate::output::say;

// A process that the job left behind may hold its output open for ever. So once the job has ended,
// reading stops when the output has been quiet for a while, or has gone on for too long.
const QUIET_AFTER_END: Duration = Duration::from_secs(1);
const MAX_READING_AFTER_END: Duration = Duration::from_secs(10);

const STORE_TIMEOUT: Duration = Duration::from_secs(30);

/// The job's output waits when this many pieces of it have not been scanned yet.
const MAX_UNREAD_PIECES: usize = 64;

// The exit statuses that a shell gives for a command that it cannot start.
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;

/// What `fleetctl record` takes on the command line.
#[derive(clap::Args)]
pub struct Arguments {
    /// The job's name in what `analyze` shows [default: its program and script]
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    report: ReportOptions,
    /// The job to run, with its arguments
    #[arg(last = true, required = true)]
    command: Vec<String>,
}

/// A copy of something that the job printed.
struct Printed {
    stream: Stream,
    bytes: Vec<u8>,
}

/// A job that has been started.
struct RunningJob {
    child: Child,
    signals: SignalRelay,
    printed: mpsc::Receiver<Printed>,
}

/// How a job ended.
struct EndedJob {
    end: JobEnd,
    /// Someone asked it to stop, as with Ctrl-C, so its end says nothing about the hardware.
    was_stopped: bool,
}

/// Runs the job, and returns the job's own exit status.
pub async fn run(arguments: Arguments) -> Result<ExitCode> {
    let job = job::in_current_dir(&arguments.command)?;
    let (program, its_arguments) = job.command.split_first().context("no job was given")?;
    let signatures = Signatures::new(Vec::new())?;
    let writer = ReportWriter::open(&arguments.report)?;
    let config = this_node::agent_config_from_environment(None)?;
    let mut recording = Recording::start(&config, &signatures).await;
    let started_unix_ms = fleet_platform::unix_ms();

    let signals = SignalRelay::start()?;
    let (copies, printed) = mpsc::channel(MAX_UNREAD_PIECES);
    let (tee, streams) = Tee::start(
        copy_to(copies.clone(), Stream::Out),
        copy_to(copies, Stream::Err),
    )?;
    let spawned = Command::new(program)
        .args(its_arguments)
        .stdout(streams.stdout)
        .stderr(streams.stderr)
        .spawn();
    let running = match spawned {
        Ok(child) => RunningJob {
            child,
            signals,
            printed,
        },
        Err(error) => return Ok(cannot_start(program, &error)),
    };
    let EndedJob { end, was_stopped } = tokio::select! {
        ended = running.follow(Transcript::new(&signatures)) => ended?,
        () = recording.keep_up() => bail!("the recording ended"),
    };
    let exit_status = ExitCode::from(end.shell_status() as u8);
    tee.hand_over();

    let (history, cards) = recording.finish().await;
    let (report, outcome) = fleet_diagnosis::judge_recording(Recorded {
        name: arguments.name.unwrap_or_else(|| job.name()),
        job,
        end,
        stopped: was_stopped,
        started_unix_ms,
        history,
        cards,
    });
    if let Err(error) = writer.write_beside_job(&report) {
        say(&format!("fleetctl: {error:#}"));
    }
    if let Err(error) = store(&arguments.connection, outcome).await {
        say(&format!("fleetctl: the outcome was not stored: {error:#}"));
    }
    Ok(exit_status)
}

fn copy_to(copies: mpsc::Sender<Printed>, stream: Stream) -> impl FnMut(&[u8]) + Send + 'static {
    move |bytes| {
        let bytes = bytes.to_vec();
        copies.blocking_send(Printed { stream, bytes }).ok();
    }
}

fn cannot_start(program: &str, error: &io::Error) -> ExitCode {
    say(&format!("fleetctl: cannot start {program}: {error}"));
    match error.kind() {
        ErrorKind::NotFound => NOT_FOUND.into(),
        _ => CANNOT_EXECUTE.into(),
    }
}

impl RunningJob {
    /// Passes signals on to the job and scans its output, until it has ended.
    async fn follow(mut self, mut transcript: Transcript<'_>) -> Result<EndedJob> {
        let began = Instant::now();
        let mut was_stopped = false;
        let status = loop {
            tokio::select! {
                biased;
                Some(signal) = self.signals.next() => {
                    was_stopped |= signal.asks_to_stop();
                    signal.pass_on_to(&self.child);
                }
                status = self.child.wait() => break status?,
                Some(piece) = self.printed.recv() => transcript.feed(piece.stream, &piece.bytes),
            }
        };
        let end = job_end(status, began.elapsed());
        self.read_last_output(&mut transcript).await;
        Ok(EndedJob {
            end: transcript.finish("the job's output", end),
            // The terminal's signal may have ended the job before this process had looked at it.
            was_stopped: was_stopped || self.signals.has_pending(),
        })
    }

    async fn read_last_output(&mut self, transcript: &mut Transcript<'_>) {
        let ended = Instant::now();
        while let Ok(Some(piece)) = timeout(QUIET_AFTER_END, self.printed.recv()).await
            && ended.elapsed() < MAX_READING_AFTER_END
        {
            transcript.feed(piece.stream, &piece.bytes);
        }
    }
}

fn job_end(status: ExitStatus, ran_for: Duration) -> JobEnd {
    JobEnd {
        exit_status: status.code(),
        signal: fleet_platform::process::signal_of(status),
        ms: ran_for.as_millis() as u64,
        ..JobEnd::default()
    }
}

async fn store(connection: &Connection, outcome: Outcome) -> Result<()> {
    let outcome = Outcome {
        id: format!("record/{:032x}", fastrand::u128(..)),
        ..outcome
    };
    let storing = Session::with(connection, Need::Store, async |session| {
        session.add_outcomes(vec![outcome]).await
    });
    timeout(STORE_TIMEOUT, storing).await??;
    Ok(())
}
