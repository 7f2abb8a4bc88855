//! Starting and ending single processes and process groups.

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};

use rustix::process::{
    DumpableBehavior, Pid, Signal, getpid, kill_process, kill_process_group, set_dumpable_behavior,
};

/// The first descriptor after stdin, stdout and stderr.
const FIRST_OTHER_DESCRIPTOR: i32 = 3;

/// A command that runs this same program again, even after an upgrade has replaced its file.
pub fn this_program() -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("fleetctl");
    command
}

/// Makes a command start a process group of its own, whose id is the child's. Ctrl-C then does
/// not reach the child, and a signal to the child's group does not reach this process.
pub fn start_in_own_group(command: &mut Command) {
    command.process_group(0);
}

/// Turns this process into the command. It returns only if that fails.
pub fn replace_with(command: &mut Command) -> io::Error {
    command.exec()
}

/// Kills every process of a group that [`start_in_own_group`] made, if any is left.
pub fn kill_group(leader: u32) {
    if let Some(group) = pid(leader) {
        kill_process_group(group, Signal::KILL).ok();
    }
}

/// The number of the signal that ended a process, if one did.
pub fn signal_of(status: ExitStatus) -> Option<i32> {
    status.signal()
}

/// Ends this process at once. No exit handler runs, and no core is dumped.
pub fn kill_self() -> ! {
    kill_process(getpid(), Signal::KILL).ok();
    std::process::abort()
}

/// Keeps other processes of the same account from reading this one's memory or environment.
pub fn hide_own_memory() -> io::Result<()> {
    Ok(set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}

/// Keeps the files that this process has open, or has inherited, from its future children.
pub fn withhold_open_files() {
    close_fds::set_fds_cloexec(FIRST_OTHER_DESCRIPTOR, &[]);
}

pub(crate) fn pid(id: u32) -> Option<Pid> {
    Pid::from_raw(id.try_into().ok()?)
}
