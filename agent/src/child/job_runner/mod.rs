//! The child that runs a user's job for one trial, reads what it prints, and leaves none of its
//! processes behind.

mod environment;
mod metric;

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::time::{Duration, Instant};

use fleet_logs::Signatures;
use fleet_platform::users::User;
use fleet_platform::{os_text, process, process_tree};
use fleet_proto::keeper_answer::Answer;
use fleet_proto::{JobEnd, KeeperAnswer, KeeperOrder, Log, Trial};

use self::metric::Metric;
use super::Pipe;
use crate::kernel_log::KernelLog;
use crate::transcript::{self, Stream, Transcript};

/// How often a job that prints nothing is checked for its end.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long output may still come once the job's processes are gone.
const DRAIN_DEADLINE: Duration = Duration::from_secs(2);
const READ_BYTES: usize = 64 << 10;
/// A job that prints faster than its output is scanned is made to wait past this many reads.
const QUEUE_LENGTH: usize = 16;
const SANITIZER: [&str; 5] = [
    "compute-sanitizer",
    "--target-processes",
    "all",
    "--error-exitcode",
    "1",
];

/// What the runner's other threads tell its main one.
enum Event {
    Printed(Stream, Vec<u8>),
    StreamClosed,
    /// The agent has closed the pipe, because it wants the job stopped or has itself gone.
    Stop,
}

/// Takes one order from the agent, runs its job, and answers with how that ended.
pub(super) fn run(mut pipe: Pipe) -> io::Result<()> {
    let order: KeeperOrder = pipe.receive()?;
    let task = order.task.unwrap_or_default();
    let trial = task
        .trial()
        .ok_or_else(|| io::Error::other("the task is not a trial"))?;
    let signatures = Signatures::new(Vec::new()).map_err(io::Error::other)?;
    // The job's account may not be allowed to open it, so it is opened first.
    let log_path = PathBuf::from(os_text::from_bytes(&order.kernel_log));
    let kernel_log = KernelLog::open_at_end(&log_path, &signatures).ok();
    isolate(&order.user)?;

    let folder = tempfile::Builder::new()
        .prefix("fleetctl-trial-")
        .tempdir()?;
    let mut command = command(trial);
    environment::set(&mut command, &task, trial, folder.path(), order.master_port);
    let outcome = run_job(&mut pipe, command, trial, &signatures);
    process_tree::kill_descendants();
    let mut end = outcome?;
    end.logs.push(logged_meanwhile(kernel_log, trial));
    // The folder must be gone by the time that the agent hears of the end.
    drop(folder);
    answer(&mut pipe, Answer::JobEnd(end))
}

fn answer(pipe: &mut Pipe, answer: Answer) -> io::Result<()> {
    pipe.send(&KeeperAnswer {
        answer: Some(answer),
    })
}

/// Becomes `user`, unless that is empty. The job can then read neither this process's memory nor
/// its environment nor the files that the agent inherited, and the job's orphans come here.
fn isolate(user: &str) -> io::Result<()> {
    if !user.is_empty() {
        let account = User::find(user)?;
        let missing = || io::Error::other(format!("there is no user {user}"));
        account.ok_or_else(missing)?.switch_to()?;
    }
    process::hide_own_memory()?;
    process::withhold_open_files();
    process_tree::adopt_orphans()
}

/// What the kernel logged during the trial, about the trial's cards or about no card.
fn logged_meanwhile(kernel_log: Option<KernelLog<'_>>, trial: &Trial) -> Log {
    let mut clues = match kernel_log {
        Some(mut log) => log.new_clues().unwrap_or_default(),
        None => Vec::new(),
    };
    clues.retain(|clue| {
        let mut cards = trial.gpus.iter();
        clue.pci_address.is_empty() || cards.any(|gpu| gpu.pci_address == clue.pci_address)
    });
    // The count of lines began in the middle of the log, so it would lead nowhere.
    for clue in &mut clues {
        clue.line = 0;
    }
    transcript::trim_to_fit(Log {
        name: "the kernel's log".into(),
        clues,
        ..Log::default()
    })
}

fn command(trial: &Trial) -> Command {
    let job = trial.job.clone().unwrap_or_default();
    let wrapper: &[&str] = if trial.sanitize { &SANITIZER } else { &[] };
    let job_words = job.command.iter().map(String::as_str);
    let mut words = wrapper.iter().copied().chain(job_words);
    let mut command = Command::new(words.next().unwrap_or_default());
    command
        .args(words)
        .current_dir(&job.directory)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    // A script's `kill 0` must spare this process.
    process::start_in_own_group(&mut command);
    command
}

/// Starts the job and follows it to its end, or until the agent stops it.
fn run_job(
    pipe: &mut Pipe,
    mut command: Command,
    trial: &Trial,
    signatures: &Signatures,
) -> io::Result<JobEnd> {
    let metric = Metric::of(trial).map_err(io::Error::other)?;
    let began = Instant::now();
    let mut job = match command.spawn() {
        Ok(job) => job,
        Err(error) => return Ok(not_started(&command, &error)),
    };
    answer(pipe, Answer::ProcessGroup(job.id()))?;
    let mut output = Output::capture(&mut job, pipe, signatures, metric)?;

    let mut end = loop {
        output.take_next();
        if let Some(end) = check_for_end(&mut job, began, trial, output.must_stop)? {
            break end;
        }
    };
    // What the job left running would keep its output open.
    process_tree::kill_descendants();
    output.drain();
    end.figure = output.metric.and_then(Metric::finish);
    let name = format!("trial {}", trial.number);
    Ok(output.transcript.finish(&name, end))
}

fn not_started(command: &Command, error: &io::Error) -> JobEnd {
    let program = command.get_program().display();
    let directory = command.get_current_dir().unwrap_or(Path::new("")).display();
    JobEnd {
        not_started: format!("cannot start {program} in {directory}: {error}"),
        ..JobEnd::default()
    }
}

/// How the job ended, once it has exited, has run past the trial's timeout or has to stop.
fn check_for_end(
    job: &mut Child,
    began: Instant,
    trial: &Trial,
    must_stop: bool,
) -> io::Result<Option<JobEnd>> {
    let status = job.try_wait()?;
    let ms = began.elapsed().as_millis() as u64;
    let is_overdue = trial.timeout_ms > 0 && ms >= trial.timeout_ms;
    if status.is_none() && !is_overdue && !must_stop {
        return Ok(None);
    }
    Ok(Some(JobEnd {
        exit_status: status.and_then(|status| status.code()),
        signal: status.and_then(process::signal_of),
        timed_out: status.is_none() && is_overdue,
        stopped: status.is_none() && !is_overdue,
        ms,
        ..JobEnd::default()
    }))
}

/// What the job prints, as the threads that read it hand it in.
struct Output<'a> {
    events: Receiver<Event>,
    transcript: Transcript<'a>,
    metric: Option<Metric>,
    open_streams: usize,
    must_stop: bool,
}

impl<'a> Output<'a> {
    fn capture(
        job: &mut Child,
        agent: &Pipe,
        signatures: &'a Signatures,
        metric: Option<Metric>,
    ) -> io::Result<Self> {
        let (sender, events) = mpsc::sync_channel(QUEUE_LENGTH);
        let mut open_streams = 0;
        if let Some(stdout) = job.stdout.take() {
            relay(stdout, Stream::Out, sender.clone())?;
            open_streams += 1;
        }
        if let Some(stderr) = job.stderr.take() {
            relay(stderr, Stream::Err, sender.clone())?;
            open_streams += 1;
        }
        agent.when_closed(move || {
            sender.send(Event::Stop).ok();
        })?;
        Ok(Self {
            events,
            transcript: Transcript::new(signatures),
            metric,
            open_streams,
            must_stop: false,
        })
    }

    /// Waits briefly for one event.
    fn take_next(&mut self) {
        match self.events.recv_timeout(POLL_INTERVAL) {
            Ok(Event::Printed(stream, bytes)) => {
                self.transcript.feed(stream, &bytes);
                if let Some(metric) = &mut self.metric {
                    metric.feed(stream, &bytes);
                }
            }
            Ok(Event::StreamClosed) => self.open_streams -= 1,
            Ok(Event::Stop) | Err(RecvTimeoutError::Disconnected) => self.must_stop = true,
            Err(RecvTimeoutError::Timeout) => {}
        }
    }

    /// Takes in the rest of the output.
    fn drain(&mut self) {
        let began = Instant::now();
        while self.open_streams > 0 && began.elapsed() <= DRAIN_DEADLINE {
            self.take_next();
        }
    }
}

/// Reads one of the job's streams on a thread of its own.
fn relay(
    mut from: impl Read + Send + 'static,
    stream: Stream,
    to: SyncSender<Event>,
) -> io::Result<()> {
    std::thread::Builder::new().spawn(move || {
        let mut buffer = vec![0; READ_BYTES];
        while let Ok(bytes @ 1..) = from.read(&mut buffer) {
            to.send(Event::Printed(stream, buffer[..bytes].into())).ok();
        }
        to.send(Event::StreamClosed).ok();
    })?;
    Ok(())
}
