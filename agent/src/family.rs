//! The processes that descend from this one.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};

/// A process that is stuck in the driver is left after this long.
const PATIENCE: Duration = Duration::from_secs(20);

fn parent(pid: u32) -> Option<u32> {
    let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The name before the last bracket may hold anything.
    let after_name = &stat[stat.iter().rposition(|&byte| byte == b')')? + 1..];
    std::str::from_utf8(after_name)
        .ok()?
        .split_whitespace()
        .nth(1)?
        .parse()
        .ok()
}

/// `None` if there is no such process here, as when NVML gives the host's pids in a container.
pub fn is_descendant(pid: u32) -> Option<bool> {
    Some(
        std::iter::successors(Some(parent(pid)?), |&pid| parent(pid))
            .take(256)
            .any(|it| it == std::process::id()),
    )
}

fn descendants() -> Vec<u32> {
    let pids = std::fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let mut children = HashMap::<_, Vec<u32>>::new();
    pids.for_each(|pid| children.entry(parent(pid)).or_default().push(pid));
    let mut found = vec![std::process::id()];
    let mut next = 0;
    while let Some(&pid) = found.get(next) {
        found.extend(children.remove(&Some(pid)).into_iter().flatten());
        next += 1;
    }
    found.split_off(1)
}

/// For a subreaper, to whom every orphan comes. It goes on until none is left, as one may fork meanwhile.
pub fn kill_descendants() {
    let began = Instant::now();
    loop {
        let left = descendants();
        if left.is_empty() || began.elapsed() > PATIENCE {
            return;
        }
        left.into_iter()
            .filter_map(|pid| Pid::from_raw(pid as i32))
            .for_each(|pid| kill_process(pid, Signal::KILL).unwrap_or(()));
        std::thread::sleep(Duration::from_millis(5));
        while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {}
    }
}
