//! The user's job: starts it, passes its signals on, and reads its output until it has ended.

use std::io::{self, ErrorKind};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use fleet_agent::{Stream, Transcript};
use fleet_platform::family::Family;
use fleet_platform::process::{replace_with, signal_of};
use fleet_platform::processes::{self, Activity};
use fleet_platform::signal_relay::SignalRelay;
use fleet_platform::tee::{ChildStreams, Tee};
use fleet_platform::unix_ms;
use fleet_proto::recording_end::Stopper;
use fleet_proto::{Job, JobEnd, RecordingEnd};
use tokio::process::{Child, Command};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::recorder::Recorder;
use crate::output::say;

// A process that the job left behind may hold its output open for ever. So once the job has ended,
// reading stops when the output has been quiet for a while, or has gone on for too long.
const QUIET_AFTER_END: Duration = Duration::from_secs(1);
const MAX_READING_AFTER_END: Duration = Duration::from_secs(10);

/// The job's output waits when this many pieces of it have not been scanned yet.
const MAX_UNREAD_PIECES: usize = 64;

/// A job that is ended gets this long between SIGTERM and SIGKILL, as it does from Slurm.
const TIME_TO_END: Duration = Duration::from_secs(30);
const LOOK_WHILE_ENDING: Duration = Duration::from_millis(100);

// The exit statuses that a shell gives for a command that it cannot start.
const CANNOT_EXECUTE: i32 = 126;
const NOT_FOUND: i32 = 127;

/// A copy of something that the job printed.
struct Printed {
    stream: Stream,
    bytes: Vec<u8>,
}

/// A job that has been started.
pub struct RunningJob {
    child: Child,
    signals: SignalRelay,
    printed: mpsc::Receiver<Printed>,
    handle: JobHandle,
}

/// A view of a running job.
#[derive(Clone)]
pub struct JobHandle {
    process: u32,
    tee: Tee,
}

impl JobHandle {
    /// Whether the job cannot print: it is suspended, or its output waits for a reader.
    pub fn is_held(&self) -> bool {
        let status = processes::status(self.process);
        let is_suspended = status.is_some_and(|status| status.activity == Activity::Stopped);
        is_suspended || self.tee.is_held_up()
    }

    /// Starts to end the job and all that it has started. The task finishes once they are gone.
    pub fn end(&self) -> JoinHandle<()> {
        let process = self.process;
        tokio::task::spawn_blocking(move || {
            let mut family = Family::of(process);
            family.ask_to_end();
            let asked = Instant::now();
            while !family.is_gone() && asked.elapsed() < TIME_TO_END {
                std::thread::sleep(LOOK_WHILE_ENDING);
                family.refresh();
            }
            family.kill();
        })
    }
}

/// What stands between a job and its signals and output. It has to be there before the job is.
pub struct Wiring {
    signals: SignalRelay,
    printed: mpsc::Receiver<Printed>,
    tee: Tee,
    streams: ChildStreams,
}

impl Wiring {
    /// It fails if the process may have no more threads or open files.
    pub fn set_up() -> io::Result<Self> {
        let signals = SignalRelay::start()?;
        let (copies, printed) = mpsc::channel(MAX_UNREAD_PIECES);
        let (tee, streams) = Tee::start(
            copy_to(copies.clone(), Stream::Out),
            copy_to(copies, Stream::Err),
        )?;
        Ok(Self {
            signals,
            printed,
            tee,
            streams,
        })
    }
}

impl RunningJob {
    /// Starts the job, with this process's input and environment.
    pub fn start(job: &Job, wiring: Wiring) -> io::Result<Self> {
        let (program, arguments) = job.command.split_first().ok_or(ErrorKind::NotFound)?;
        let Wiring {
            signals,
            printed,
            tee,
            streams,
        } = wiring;
        let child = Command::new(program)
            .args(arguments)
            .stdout(streams.stdout)
            .stderr(streams.stderr)
            .spawn()?;
        let process = child.id().unwrap_or_default();
        Ok(Self {
            child,
            signals,
            printed,
            handle: JobHandle { process, tee },
        })
    }

    /// A view of it for whoever watches it meanwhile.
    pub fn handle(&self) -> JobHandle {
        self.handle.clone()
    }

    /// Passes signals on to the job and records its output, until it has ended.
    pub async fn follow(mut self, recorder: &Recorder) -> io::Result<RecordingEnd> {
        let began = Instant::now();
        let mut transcript = Transcript::new(&recorder.signatures);
        let mut take_in = |piece: Printed| {
            transcript.feed(piece.stream, &piece.bytes);
            recorder.note_output(piece.stream, piece.bytes);
        };
        let status = loop {
            tokio::select! {
                biased;
                Some(signal) = self.signals.next() => {
                    if signal.asks_to_stop() {
                        recorder.note_stop(Stopper::User);
                    }
                    signal.pass_on_to(&self.child);
                }
                status = self.child.wait() => break status?,
                Some(piece) = self.printed.recv() => take_in(piece),
            }
        };
        let end = JobEnd {
            exit_status: status.code(),
            signal: signal_of(status),
            ms: began.elapsed().as_millis() as u64,
            ..JobEnd::default()
        };
        let ended_unix_ms = unix_ms();
        recorder.has_job_ended.set(true);

        self.read_last_output(take_in).await;
        // The terminal's signal may have ended the job before this process had looked at it.
        if self.signals.has_pending() {
            recorder.note_stop(Stopper::User);
        }
        Ok(RecordingEnd {
            job_end: Some(transcript.finish("", end)),
            stopper: recorder.stopper().into(),
            unix_ms: ended_unix_ms,
            lost_output_bytes: self.handle.tee.lost_bytes(),
        })
    }

    /// Reads what is left once the job has ended.
    ///
    /// Output that waits for a slow reader would be lost if this process left. So the wait for that
    /// has no limit, just as the job's own would have had none, and only a signal ends it.
    async fn read_last_output(&mut self, mut take_in: impl FnMut(Printed)) {
        let mut deadline = Instant::now() + MAX_READING_AFTER_END;
        while Instant::now() < deadline {
            match timeout(QUIET_AFTER_END, self.printed.recv()).await {
                Ok(Some(piece)) => take_in(piece),
                Err(_) if self.has_output_under_way() && !self.signals.has_pending() => {
                    deadline += QUIET_AFTER_END;
                }
                Ok(None) | Err(_) => return,
            }
        }
    }

    fn has_output_under_way(&self) -> bool {
        self.handle.tee.is_held_up() || !self.printed.is_empty()
    }
}

/// Turns this process into the job, for when it cannot be recorded. It returns only if the job
/// cannot be started either.
pub fn run_unrecorded(command: &[String], why: &anyhow::Error) -> ExitCode {
    say(&format!("fleetctl: the job runs unrecorded: {why:#}"));
    let Some((program, arguments)) = command.split_first() else {
        return ExitCode::from(NOT_FOUND as u8);
    };
    let error = replace_with(std::process::Command::new(program).args(arguments));
    say(&format!("fleetctl: cannot start {program}: {error}"));
    ExitCode::from(shell_status_of(&error) as u8)
}

fn shell_status_of(error: &io::Error) -> i32 {
    match error.kind() {
        ErrorKind::NotFound => NOT_FOUND,
        _ => CANNOT_EXECUTE,
    }
}

/// The end of a job that could not be started.
pub fn not_started(error: &io::Error) -> RecordingEnd {
    let end = JobEnd {
        exit_status: Some(shell_status_of(error)),
        ..JobEnd::default()
    };
    RecordingEnd {
        job_end: Some(end),
        unix_ms: unix_ms(),
        ..RecordingEnd::default()
    }
}

fn copy_to(copies: mpsc::Sender<Printed>, stream: Stream) -> impl FnMut(&[u8]) + Send + 'static {
    move |bytes| {
        let bytes = bytes.to_vec();
        copies.blocking_send(Printed { stream, bytes }).ok();
    }
}
