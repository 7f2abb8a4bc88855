//! The node's kernel and processors, and this process's share of them.

use std::{fs, io};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::hardware::read_trimmed;

/// An id that differs for every boot of the node. It is empty if it cannot be read.
pub fn boot_id() -> String {
    read_trimmed("/proc/sys/kernel/random/boot_id")
}

/// The kernel's version, as `uname -r` gives it. It is empty if it cannot be read.
pub fn kernel_release() -> String {
    read_trimmed("/proc/sys/kernel/osrelease")
}

/// The name of the first processor. It is empty where the kernel gives none, as on Arm.
pub fn cpu_model() -> String {
    for line in read_trimmed("/proc/cpuinfo").lines() {
        if let Some((key, value)) = line.split_once(':')
            && key.trim() == "model name"
        {
            return value.trim().into();
        }
    }
    String::new()
}

/// The numbers of the cores that the calling thread may run on.
pub fn allowed_cores() -> io::Result<Vec<usize>> {
    let allowed = sched_getaffinity(None)?;
    let all = 0..CpuSet::MAX_CPU;
    Ok(all.filter(|&core| allowed.is_set(core)).collect())
}

/// Keeps the calling thread on one of its [`allowed_cores`].
pub fn pin_thread_to_core(core: usize) -> io::Result<()> {
    if core >= CpuSet::MAX_CPU {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let mut only = CpuSet::new();
    only.set(core);
    Ok(sched_setaffinity(None, &only)?)
}

/// Lowers this process's priority by `niceness`, and makes it the first to be killed if memory
/// runs out. A sandbox may refuse either, which is no error.
pub fn yield_to_other_work(niceness: i32) {
    rustix::process::nice(niceness).ok();
    fs::write("/proc/self/oom_score_adj", "1000").ok();
}
