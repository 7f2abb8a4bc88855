//! `fleetctl record`. Nothing that goes wrong with the recording may harm the job or change its exit status.

use std::io::{ErrorKind, Write};
use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use fleet_agent::{Recording, Stream, Transcript};
use fleet_diagnosis::{Cause, Recorded, Report};
use fleet_logs::Signatures;
use fleet_proto::{AddOutcomesRequest, JobEnd, Outcome};
use fleet_report::Style;
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;
use tokio::process::{Child, Command};
use tokio::sync::mpsc;
use tokio::time::timeout;

use crate::cli::{Record, View};
use crate::output::say;
use crate::outputs::{self, Outputs};
use crate::session::{Need, Session};
use crate::{reproduce, services, tee};

/// The terminal sent it, and so to the job too.
const SI_KERNEL: i32 = 0x80;
/// A daemon that the job left behind may hold its output open for ever.
const QUIET: Duration = Duration::from_secs(1);
const LONGEST_DRAIN: Duration = Duration::from_secs(10);
const STORE_DEADLINE: Duration = Duration::from_secs(30);

pub async fn run(arguments: Record) -> Result<u8> {
    let job = reproduce::job_here(&arguments.command)?;
    let signatures = Signatures::new(Vec::new()).map_err(anyhow::Error::msg)?;
    let outputs = Outputs::open(&arguments.views)?;
    let mut recording = Recording::start(&services::this_machine()?, &signatures).await;
    let started_unix_ms = fleet_platform::unix_ms();

    let signals = relay_signals()?;
    let (copies, printed) = mpsc::channel(64);
    let (tees, [stdout, stderr]) = tee::both(copies)?;
    let spawned = Command::new(&job.command[0])
        .args(&job.command[1..])
        .stdout(stdout)
        .stderr(stderr)
        .spawn();
    let child = match spawned {
        Ok(child) => child,
        Err(error) => {
            say(&format!(
                "fleetctl: cannot start {}: {error}",
                job.command[0]
            ));
            return Ok(if error.kind() == ErrorKind::NotFound {
                127
            } else {
                126
            });
        }
    };
    let (end, stopped) = tokio::select! {
        ended = follow(child, signals, printed, Transcript::new(&signatures)) => ended?,
        () = recording.keep_up() => anyhow::bail!("the recording ended"),
    };
    let status = end.shell_status() as u8;

    tees.into_iter().for_each(tee::Tee::hand_over);
    let (history, cards) = recording.finish().await;
    let name = arguments.name.clone().unwrap_or_else(|| job.name());
    let (report, outcome) = fleet_diagnosis::judge_recording(Recorded {
        job,
        name,
        end,
        stopped,
        started_unix_ms,
        history,
        cards,
    });
    let told = tell(&report, outputs);
    let stored = timeout(STORE_DEADLINE, store(&arguments, outcome))
        .await
        .map_err(Into::into)
        .flatten()
        .context("the outcome was not stored");
    [told, stored]
        .into_iter()
        .filter_map(Result::err)
        .for_each(|error| say(&format!("fleetctl: {error:#}")));
    Ok(status)
}

/// Each signal, and whether the job has had it already.
fn relay_signals() -> Result<mpsc::UnboundedReceiver<(i32, bool)>> {
    let mut signals = SignalsInfo::<WithRawSiginfo>::new(
        [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2]
            .into_iter()
            .filter(|&it| !is_ignored(it)),
    )?;
    let (sender, receiver) = mpsc::unbounded_channel();
    let relay = move || {
        signals.forever().for_each(|it| {
            sender
                .send((it.si_signo, it.si_code == SI_KERNEL))
                .unwrap_or(())
        })
    };
    std::thread::Builder::new().spawn(relay)?;
    Ok(receiver)
}

/// As under nohup. To catch it would undo that for the job.
fn is_ignored(signal: i32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
}

/// With whether someone asked the job to stop.
async fn follow(
    mut child: Child,
    mut signals: mpsc::UnboundedReceiver<(i32, bool)>,
    mut printed: mpsc::Receiver<(Stream, Vec<u8>)>,
    mut transcript: Transcript<'_>,
) -> Result<(JobEnd, bool)> {
    let began = Instant::now();
    let pid = child.id().and_then(|pid| Pid::from_raw(pid as i32));
    let mut stopped = false;
    let status = loop {
        tokio::select! {
            biased;
            Some((signal, has_it)) = signals.recv() => {
                stopped |= ![SIGUSR1, SIGUSR2].contains(&signal);
                pid.zip(Signal::from_named_raw(signal)).filter(|_| !has_it).map(|(pid, signal)| kill_process(pid, signal));
            }
            status = child.wait() => break status?,
            Some((stream, bytes)) = printed.recv() => transcript.feed(stream, &bytes),
        }
    };
    let ms = began.elapsed().as_millis() as u64;
    let ended = Instant::now();
    while let (Ok(Some((stream, bytes))), true) = (
        timeout(QUIET, printed.recv()).await,
        ended.elapsed() < LONGEST_DRAIN,
    ) {
        transcript.feed(stream, &bytes);
    }
    let end = JobEnd {
        exit_status: status.code(),
        signal: status.signal(),
        ms,
        ..JobEnd::default()
    };
    Ok((
        transcript.finish("the job's output", end),
        stopped || !signals.is_empty(),
    ))
}

/// Standard output is the job's, so a failure is told on standard error.
fn tell(report: &Report, mut outputs: Outputs) -> Result<()> {
    let view = if outputs.has_files() {
        View::Text
    } else {
        outputs.stdout
    };
    let written = outputs.write_files(report, report);
    if report.cause != Cause::None {
        let shown = outputs::render(
            view,
            report,
            report,
            Style {
                width: 100,
                colour: false,
            },
        )?;
        std::io::stderr().write_all(&[b"\n", &shown[..]].concat())?;
    }
    written
}

async fn store(arguments: &Record, outcome: Outcome) -> Result<()> {
    let outcomes = vec![Outcome {
        id: format!("record/{:032x}", fastrand::u128(..)),
        ..outcome
    }];
    let add = async |session: &mut Session| {
        Ok(session
            .client
            .add_outcomes(AddOutcomesRequest { outcomes })
            .await
            .map(|_| 0)?)
    };
    Session::with(&arguments.client, Need::Store, add)
        .await
        .map(drop)
}
