//! Passes signals on to a child, so that wrapping a job does not change how it can be stopped.

use std::io;
use std::ops::RangeInclusive;
use std::sync::Arc;

use rustix::process::{Pid, Signal, getppid, kill_process};
use signal_hook::consts::{
    SIGALRM, SIGHUP, SIGINT, SIGIO, SIGPROF, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGVTALRM,
    SIGXCPU, SIGXFSZ,
};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithOrigin;
use signal_hook::low_level::siginfo::{Cause, Origin};
use tokio::process::Child;
use tokio::sync::mpsc;

use crate::processes;

const ASKING_TO_STOP: [i32; 4] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM];
/// A job may catch any of these, as a request for a checkpoint or a warning of its time limit.
const OTHERS: [i32; 8] = [
    SIGUSR1,
    SIGUSR2,
    SIGALRM,
    SIGVTALRM,
    SIGPROF,
    SIGXCPU,
    SIGIO,
    Signal::POWER.as_raw(),
];
/// These are survived and not passed on. The C libraries keep the lower ones for themselves.
const REAL_TIME: RangeInclusive<i32> = 35..=64;

/// Catches the signals that a user or a scheduler would send to a job.
pub struct SignalRelay {
    caught: mpsc::UnboundedReceiver<CaughtSignal>,
}

/// One signal that this process has received.
pub struct CaughtSignal {
    number: i32,
    /// Its sender has signalled the child too. Many jobs take a second signal as "stop at once".
    has_reached_child: bool,
}

impl SignalRelay {
    /// Starts to catch signals. One that is being ignored, as SIGHUP is under nohup, is left so.
    /// Catching it would end that protection for a child.
    pub fn start() -> io::Result<Self> {
        outlive(REAL_TIME)?;
        let mut signals = SignalsInfo::<WithOrigin>::new(not_ignored(relayed()))?;
        let (sender, caught) = mpsc::unbounded_channel();
        std::thread::Builder::new().spawn(move || {
            for origin in signals.forever() {
                let signal = CaughtSignal {
                    number: origin.signal,
                    has_reached_child: went_to_whole_job(&origin),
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
    /// Whether it asks a job to end. The others usually ask for a checkpoint.
    pub fn asks_to_stop(&self) -> bool {
        ASKING_TO_STOP.contains(&self.number)
    }

    /// Sends it to a child, unless the child has had it already or has ended.
    pub fn pass_on_to(&self, child: &Child) {
        if !self.has_reached_child
            && let Some(id) = child.id()
            && let Some(pid) = Pid::from_raw(id as i32)
            && let Some(signal) = Signal::from_named_raw(self.number)
        {
            kill_process(pid, signal).ok();
        }
    }
}

fn relayed() -> impl Iterator<Item = i32> {
    ASKING_TO_STOP.into_iter().chain(OTHERS)
}

/// A terminal signals the whole process group, and Slurm may signal every process of a step.
fn went_to_whole_job(origin: &Origin) -> bool {
    if origin.cause == Cause::Kernel {
        return true;
    }
    let Some(sender) = origin.process else {
        return false;
    };
    let title = processes::command(sender.pid as u32).unwrap_or_default();
    let is_parent = getppid().is_some_and(|parent| parent.as_raw_pid() == sender.pid);
    let is_tracked_by_cgroup = cgroups("self") != cgroups(&sender.pid.to_string());
    is_slurms_broadcast(&title.join(" "), is_parent && is_tracked_by_cgroup)
}

fn cgroups(process: &str) -> Option<String> {
    std::fs::read_to_string(format!("/proc/{process}/cgroup")).ok()
}

/// `title` is the sender's, such as `slurmstepd: [12.0]`.
///
/// Where Slurm tracks a step by a cgroup, as it does by default, it signals only the tasks, which
/// are its children. Its other trackers signal every process, and leave a task in Slurm's own cgroup.
fn is_slurms_broadcast(title: &str, is_task_in_a_cgroup: bool) -> bool {
    title.starts_with("slurmstepd: [") && !is_task_in_a_cgroup
}

/// Makes a write past `ulimit -f` fail, where it would otherwise end this process.
pub fn outlive_file_size_limit() -> io::Result<()> {
    outlive([SIGXFSZ])
}

/// Makes this process take no notice of the signals that are meant for a job.
pub(crate) fn outlive_relayed_signals() -> io::Result<()> {
    outlive(relayed().chain(REAL_TIME))
}

/// The signals are caught and not ignored, because a child would inherit the ignoring.
fn outlive(signals: impl IntoIterator<Item = i32>) -> io::Result<()> {
    for number in not_ignored(signals) {
        signal_hook::flag::register(number, Arc::default())?;
    }
    Ok(())
}

fn not_ignored(signals: impl IntoIterator<Item = i32>) -> Vec<i32> {
    let ignored = ignored_signals();
    let is_heard = |number: &i32| ignored & (1 << (number - 1)) == 0;
    signals.into_iter().filter(is_heard).collect()
}

/// The signals that this process ignores, as a mask in which signal 1 is the lowest bit.
fn ignored_signals() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    u64::from_str_radix(mask.unwrap_or("0").trim(), 16).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::is_slurms_broadcast;

    #[test]
    fn only_a_task_in_a_cgroup_of_its_own_passes_slurms_signals_on() {
        assert!(!is_slurms_broadcast("slurmstepd: [12.0]", true));
        assert!(is_slurms_broadcast("slurmstepd: [12.batch]", false));
        assert!(!is_slurms_broadcast("slurmstepd: [12.batch]", true));
        assert!(!is_slurms_broadcast("bash", false));
    }
}
