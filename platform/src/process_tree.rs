//! The processes that descend from this one.

use std::collections::HashMap;
use std::io;
use std::time::{Duration, Instant};

use rustix::process::{Signal, WaitOptions, getpid, kill_process, set_child_subreaper, wait};

use crate::process::pid;
use crate::processes;

/// A process that is stuck in a driver is left alive after this long.
const KILL_DEADLINE: Duration = Duration::from_secs(20);
const PAUSE_BETWEEN_KILLS: Duration = Duration::from_millis(5);
/// Ids are reused, so a chain of parents that is read one by one could be a loop.
const MAX_DEPTH: usize = 256;

/// Makes this process the parent of every descendant whose own parent ends, so that none can
/// escape [`kill_descendants`].
pub fn adopt_orphans() -> io::Result<()> {
    Ok(set_child_subreaper(Some(getpid()))?)
}

/// Whether a process descends from this one. It is `None` if no such process can be seen, as when
/// NVML gives the host's ids inside a container.
pub fn is_descendant(id: u32) -> Option<bool> {
    let parent = parent_of(id)?;
    let ancestors = std::iter::successors(Some(parent), |&child| parent_of(child));
    let own_id = std::process::id();
    Some(ancestors.take(MAX_DEPTH).any(|ancestor| ancestor == own_id))
}

/// Kills and reaps every descendant. It repeats until none is left, as one may fork meanwhile.
pub fn kill_descendants() {
    let began = Instant::now();
    loop {
        let left = descendants();
        if left.is_empty() || began.elapsed() > KILL_DEADLINE {
            return;
        }
        for process in left.into_iter().filter_map(pid) {
            kill_process(process, Signal::KILL).ok();
        }
        std::thread::sleep(PAUSE_BETWEEN_KILLS);
        while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {}
    }
}

fn descendants() -> Vec<u32> {
    let mut children: HashMap<u32, Vec<u32>> = HashMap::new();
    for id in processes::all() {
        if let Some(parent) = parent_of(id) {
            children.entry(parent).or_default().push(id);
        }
    }
    let mut found = children.remove(&std::process::id()).unwrap_or_default();
    let mut next = 0;
    while let Some(id) = found.get(next) {
        let own_children = children.remove(id).unwrap_or_default();
        found.extend(own_children);
        next += 1;
    }
    found
}

fn parent_of(id: u32) -> Option<u32> {
    Some(processes::status(id)?.parent)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_is_not_its_own_descendant() {
        assert_eq!(is_descendant(std::process::id()), Some(false));
        assert_eq!(is_descendant(u32::MAX), None);
    }
}
