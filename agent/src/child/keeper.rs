//! The child that runs a user's job for one trial, reads what it prints, and leaves none of its processes behind.

use std::ffi::{CString, OsStr};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError, SyncSender};
use std::time::{Duration, Instant};

use fleet_logs::Signatures;
use fleet_proto::keeper_answer::Answer;
use fleet_proto::{JobEnd, KeeperAnswer, KeeperOrder, Log, Task, Trial};
use nix::unistd::{User, initgroups, setgid, setuid};
use rustix::process::{DumpableBehavior, getpid, set_child_subreaper, set_dumpable_behavior};

use super::Pipe;
use crate::family;
use crate::kernel_log::KernelLog;
use crate::transcript::{Stream, Transcript};

const POLL: Duration = Duration::from_millis(20);
/// How long output may still come once the job's processes are gone.
const DRAIN: Duration = Duration::from_secs(2);
const SANITIZER: [&str; 5] = [
    "compute-sanitizer",
    "--target-processes",
    "all",
    "--error-exitcode",
    "1",
];

enum News {
    Printed(Stream, Vec<u8>),
    Closed,
    AgentGone,
}

pub fn run(mut pipe: Pipe) -> io::Result<()> {
    let KeeperOrder {
        task,
        user,
        kernel_log,
    } = pipe.receive()?;
    let task = task.unwrap_or_default();
    let trial = task
        .trial()
        .ok_or_else(|| io::Error::other("the task is not a trial"))?;
    let signatures = Signatures::new(Vec::new()).map_err(io::Error::other)?;
    let mut kernel_log =
        KernelLog::open_at_end(Path::new(OsStr::from_bytes(&kernel_log)), &signatures).ok();
    if !user.is_empty() {
        become_user(&user)?;
    }
    // The job can then read neither this process's memory nor its environment nor the files that the agent
    // inherited, and its orphans come here.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    close_fds::set_fds_cloexec(3, &[]);
    set_child_subreaper(Some(getpid()))?;
    let folder = tempfile::Builder::new()
        .prefix("fleetctl-trial-")
        .tempdir()?;

    let outcome = keep(
        &mut pipe,
        command(&task, trial, folder.path())?,
        trial,
        &signatures,
    );
    family::kill_descendants();
    let mut end = outcome?;
    let mut clues = kernel_log
        .iter_mut()
        .flat_map(|log| log.look().unwrap_or_default())
        .collect::<Vec<_>>();
    clues.retain(|clue| {
        clue.pci_address.is_empty()
            || trial
                .gpus
                .iter()
                .any(|gpu| gpu.pci_address == clue.pci_address)
    });
    clues.iter_mut().for_each(|clue| clue.line = 0);
    end.logs.push(Transcript::trimmed(Log {
        name: "the kernel's log".into(),
        clues,
        ..Log::default()
    }));
    drop(folder);
    pipe.send(&KeeperAnswer {
        answer: Some(Answer::JobEnd(end)),
    })
}

fn become_user(name: &str) -> io::Result<()> {
    let user = User::from_name(name)?
        .ok_or_else(|| io::Error::other(format!("there is no user {name}")))?;
    Ok(initgroups(&CString::new(name)?, user.gid)
        .and_then(|()| setgid(user.gid))
        .and_then(|()| setuid(user.uid))?)
}

fn command(task: &Task, trial: &Trial, folder: &Path) -> io::Result<Command> {
    let job = trial.job.clone().unwrap_or_default();
    let mut words = SANITIZER
        .into_iter()
        .filter(|_| trial.sanitize)
        .chain(job.command.iter().map(String::as_str));
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words).current_dir(&job.directory).env_clear();
    for entry in &trial.environment {
        if let Some(equals) = entry.iter().position(|&byte| byte == b'=') {
            command.env(
                OsStr::from_bytes(&entry[..equals]),
                OsStr::from_bytes(&entry[equals + 1..]),
            );
        }
    }
    let uuids = trial.gpus.iter().map(|gpu| &*gpu.uuid);
    let free_port = std::net::TcpListener::bind("0.0.0.0:0")?
        .local_addr()?
        .port();
    command
        .envs(&trial.varied)
        .env("CUDA_VISIBLE_DEVICES", uuids.collect::<Vec<_>>().join(","))
        .env("FLEETCTL_DEVICE", task.devices.join(","))
        .env("FLEETCTL_TRIAL", trial.number.to_string())
        .env("FLEETCTL_TRIAL_DIR", folder)
        .env("MASTER_PORT", free_port.to_string())
        // PyTorch's pool would hide an overrun from the sanitizer.
        .envs(
            trial
                .sanitize
                .then_some(("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")),
        );
    // In a group of its own, so that a script's `kill 0` spares this process.
    command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .process_group(0);
    Ok(command)
}

fn relay(
    mut from: impl Read + Send + 'static,
    stream: Stream,
    to: SyncSender<News>,
) -> io::Result<()> {
    let pass_on = move || {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(bytes @ 1..) = from.read(&mut buffer) {
            to.send(News::Printed(stream, buffer[..bytes].into())).ok();
        }
        to.send(News::Closed).ok();
    };
    std::thread::Builder::new().spawn(pass_on).map(drop)
}

fn keep(
    pipe: &mut Pipe,
    mut command: Command,
    trial: &Trial,
    signatures: &Signatures,
) -> io::Result<JobEnd> {
    let began = Instant::now();
    let (sender, news) = mpsc::sync_channel(16);
    let mut child = match command.spawn() {
        Ok(child) => child,
        Err(error) => {
            let program = command.get_program().display();
            let directory = command.get_current_dir().unwrap_or(Path::new("")).display();
            return Ok(JobEnd {
                not_started: format!("cannot start {program} in {directory}: {error}"),
                ..JobEnd::default()
            });
        }
    };
    pipe.send(&KeeperAnswer {
        answer: Some(Answer::ProcessGroup(child.id())),
    })?;
    child
        .stdout
        .take()
        .map(|out| relay(out, Stream::Out, sender.clone()))
        .transpose()?;
    child
        .stderr
        .take()
        .map(|err| relay(err, Stream::Err, sender.clone()))
        .transpose()?;
    let mut agent = pipe.try_clone()?;
    std::thread::Builder::new().spawn(move || {
        agent
            .receive::<()>()
            .or_else(|_| sender.send(News::AgentGone))
    })?;

    let mut transcript = Transcript::new(signatures);
    let mut open = 2;
    let mut ended = None::<(JobEnd, Instant)>;
    loop {
        match news.recv_timeout(POLL) {
            Ok(News::Printed(stream, bytes)) => transcript.feed(stream, &bytes),
            Ok(News::Closed) => open -= 1,
            Ok(News::AgentGone) | Err(RecvTimeoutError::Disconnected) => {
                return Err(io::Error::other("the agent has gone"));
            }
            Err(RecvTimeoutError::Timeout) => {}
        }
        if ended.is_none() {
            let status = child.try_wait()?;
            let ms = began.elapsed().as_millis() as u64;
            if status.is_some() || (1..=ms).contains(&trial.timeout_ms) {
                family::kill_descendants();
                let exit_status = status.and_then(|it| it.code());
                let signal = status.and_then(|it| it.signal());
                ended = Some((
                    JobEnd {
                        exit_status,
                        signal,
                        timed_out: status.is_none(),
                        ms,
                        ..JobEnd::default()
                    },
                    Instant::now(),
                ));
            }
        }
        if let Some((end, _)) = ended.take_if(|(_, since)| open == 0 || since.elapsed() > DRAIN) {
            return Ok(transcript.finish(&format!("trial {}", trial.number), end));
        }
    }
}
