//! Passes signals on to a child, so that wrapping a job does not change how it can be stopped.

use std::io;
use std::sync::Arc;

use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXFSZ};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;
use tokio::process::Child;
use tokio::sync::mpsc;

const RELAYED: [i32; 6] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2];

/// Linux's `si_code` for a signal that the kernel sent, as it does for a terminal's keys.
const SI_KERNEL: i32 = 0x80;

/// Catches the signals that a user or a scheduler would send to a job.
pub struct SignalRelay {
    caught: mpsc::UnboundedReceiver<CaughtSignal>,
}

/// One signal that this process has received.
pub struct CaughtSignal {
    number: i32,
    /// A terminal sends its signals to the whole process group, and so to the child too.
    is_from_terminal: bool,
}

impl SignalRelay {
    /// Starts to catch signals. One that is being ignored, as SIGHUP is under nohup, is left so.
    /// Catching it would end that protection for a child.
    pub fn start() -> io::Result<Self> {
        let mut signals = SignalsInfo::<WithRawSiginfo>::new(not_ignored(&RELAYED))?;
        let (sender, caught) = mpsc::unbounded_channel();
        std::thread::Builder::new().spawn(move || {
            for info in signals.forever() {
                let signal = CaughtSignal {
                    number: info.si_signo,
                    is_from_terminal: info.si_code == SI_KERNEL,
                };
                sender.send(signal).ok();
            }
        })?;
        Ok(Self { caught })
    }

    /// Waits for the next signal.
    pub async fn next(&mut self) -> Option<CaughtSignal> {
        self.caught.recv().await
    }

    /// Whether a signal has been caught that [`Self::next`] has not returned yet.
    pub fn has_pending(&self) -> bool {
        !self.caught.is_empty()
    }
}

impl CaughtSignal {
    /// Whether it asks a job to end. SIGUSR1 and SIGUSR2 usually ask for a checkpoint.
    pub fn asks_to_stop(&self) -> bool {
        !matches!(self.number, SIGUSR1 | SIGUSR2)
    }

    /// Sends it to a child, unless the child has had it already or has ended.
    pub fn pass_on_to(&self, child: &Child) {
        if !self.is_from_terminal
            && let Some(id) = child.id()
            && let Some(pid) = Pid::from_raw(id as i32)
            && let Some(signal) = Signal::from_named_raw(self.number)
        {
            kill_process(pid, signal).ok();
        }
    }
}

/// Makes a write past `ulimit -f` fail, where it would otherwise end this process.
pub fn outlive_file_size_limit() -> io::Result<()> {
    outlive(&[SIGXFSZ])
}

/// Makes this process take no notice of the signals that are meant for a job.
pub(crate) fn outlive_relayed_signals() -> io::Result<()> {
    outlive(&RELAYED)
}

/// The signals are caught and not ignored, because a child would inherit the ignoring.
fn outlive(signals: &[i32]) -> io::Result<()> {
    for number in not_ignored(signals) {
        signal_hook::flag::register(number, Arc::default())?;
    }
    Ok(())
}

fn not_ignored(signals: &[i32]) -> Vec<i32> {
    let ignored = ignored_signals();
    let is_heard = |number: &i32| ignored & (1 << (number - 1)) == 0;
    signals.iter().copied().filter(is_heard).collect()
}

/// The signals that this process ignores, as a mask in which signal 1 is the lowest bit.
fn ignored_signals() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    u64::from_str_radix(mask.unwrap_or("0").trim(), 16).unwrap_or(0)
}
