//! The child that runs a user's job for one trial, reads what it prints, and leaves none of its
//! processes behind.

use std::io::{self, Read};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::time::{Duration, Instant};

use fleet_logs::Signatures;
use fleet_platform::users::User;
use fleet_platform::{os_text, process, process_tree};
use fleet_proto::keeper_answer::Answer;
use fleet_proto::{JobEnd, KeeperAnswer, KeeperOrder, Log, Task, Trial};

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
    AgentGone,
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
    let command = command(&task, trial, folder.path())?;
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

fn command(task: &Task, trial: &Trial, folder: &Path) -> io::Result<Command> {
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
    set_environment(&mut command, task, trial, folder)?;
    // A script's `kill 0` must spare this process.
    process::start_in_own_group(&mut command);
    Ok(command)
}

/// Gives the job the environment of whoever started the run, and the trial's variables over that.
fn set_environment(
    command: &mut Command,
    task: &Task,
    trial: &Trial,
    folder: &Path,
) -> io::Result<()> {
    command.env_clear();
    for entry in &trial.environment {
        if let Some(equals) = entry.iter().position(|&byte| byte == b'=') {
            let name = os_text::from_bytes(&entry[..equals]);
            let value = os_text::from_bytes(&entry[equals + 1..]);
            command.env(name, value);
        }
    }
    let uuids: Vec<_> = trial.gpus.iter().map(|gpu| gpu.uuid.as_str()).collect();
    let free_port = TcpListener::bind("0.0.0.0:0")?.local_addr()?.port();
    command
        .envs(&trial.varied)
        .env("CUDA_VISIBLE_DEVICES", uuids.join(","))
        .env("FLEETCTL_DEVICE", task.devices.join(","))
        .env("FLEETCTL_TRIAL", trial.number.to_string())
        .env("FLEETCTL_TRIAL_DIR", folder)
        .env("MASTER_PORT", free_port.to_string());
    if trial.sanitize {
        // PyTorch's pool would hide an overrun from the sanitizer.
        command.env("PYTORCH_NO_CUDA_MEMORY_CACHING", "1");
    }
    Ok(())
}

/// Starts the job and follows it to its end. It fails if the agent goes away.
fn run_job(
    pipe: &mut Pipe,
    mut command: Command,
    trial: &Trial,
    signatures: &Signatures,
) -> io::Result<JobEnd> {
    let began = Instant::now();
    let mut job = match command.spawn() {
        Ok(job) => job,
        Err(error) => return Ok(not_started(&command, &error)),
    };
    answer(pipe, Answer::ProcessGroup(job.id()))?;
    let mut output = Output::capture(&mut job, pipe, signatures)?;

    let end = loop {
        output.take_next()?;
        if let Some(end) = check_for_end(&mut job, began, trial)? {
            break end;
        }
    };
    // What the job left running would keep its output open.
    process_tree::kill_descendants();
    output.drain()?;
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

/// How the job ended, once it has exited or has run past the trial's timeout.
fn check_for_end(job: &mut Child, began: Instant, trial: &Trial) -> io::Result<Option<JobEnd>> {
    let status = job.try_wait()?;
    let ms = began.elapsed().as_millis() as u64;
    let is_overdue = trial.timeout_ms > 0 && ms >= trial.timeout_ms;
    if status.is_none() && !is_overdue {
        return Ok(None);
    }
    Ok(Some(JobEnd {
        exit_status: status.and_then(|status| status.code()),
        signal: status.and_then(process::signal_of),
        timed_out: status.is_none(),
        ms,
        ..JobEnd::default()
    }))
}

/// What the job prints, as the threads that read it hand it in.
struct Output<'a> {
    events: Receiver<Event>,
    transcript: Transcript<'a>,
    open_streams: usize,
}

impl<'a> Output<'a> {
    fn capture(job: &mut Child, agent: &Pipe, signatures: &'a Signatures) -> io::Result<Self> {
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
            sender.send(Event::AgentGone).ok();
        })?;
        Ok(Self {
            events,
            transcript: Transcript::new(signatures),
            open_streams,
        })
    }

    /// Waits briefly for one event. It fails if the agent has gone.
    fn take_next(&mut self) -> io::Result<()> {
        match self.events.recv_timeout(POLL_INTERVAL) {
            Ok(Event::Printed(stream, bytes)) => self.transcript.feed(stream, &bytes),
            Ok(Event::StreamClosed) => self.open_streams -= 1,
            Ok(Event::AgentGone) | Err(RecvTimeoutError::Disconnected) => {
                return Err(io::Error::other("the agent has gone"));
            }
            Err(RecvTimeoutError::Timeout) => {}
        }
        Ok(())
    }

    /// Takes in the rest of the output.
    fn drain(&mut self) -> io::Result<()> {
        let began = Instant::now();
        while self.open_streams > 0 && began.elapsed() <= DRAIN_DEADLINE {
            self.take_next()?;
        }
        Ok(())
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
