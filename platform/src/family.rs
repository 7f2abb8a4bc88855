//! A process and all that it has started, to be ended together.

use std::collections::HashMap;

use rustix::process::{Signal, kill_process};

use crate::process::pid;
use crate::processes::{self, Activity};

/// Some processes. Each is known by its start too, since its id may pass to another when it ends.
pub struct Family {
    start_ticks_by_id: HashMap<u32, u64>,
}

impl Family {
    /// This process and its descendants, as they are now.
    pub fn of(head: u32) -> Self {
        let status = processes::status(head);
        let head = status.map(|status| (head, status.start_ticks));
        let mut family = Self {
            start_ticks_by_id: head.into_iter().collect(),
        };
        family.refresh();
        family
    }

    /// Forgets the members that have ended, and takes in those that the others have started.
    /// A member stays one when its parent ends.
    pub fn refresh(&mut self) {
        let mut children: HashMap<u32, Vec<(u32, u64)>> = HashMap::new();
        let mut unvisited = Vec::new();
        for id in processes::all() {
            let status = processes::status(id);
            let Some(status) = status.filter(|status| status.activity != Activity::Ended) else {
                continue;
            };
            let process = (id, status.start_ticks);
            children.entry(status.parent).or_default().push(process);
            if self.start_ticks_by_id.get(&id) == Some(&status.start_ticks) {
                unvisited.push(process);
            }
        }
        self.start_ticks_by_id.clear();
        while let Some((id, start_ticks)) = unvisited.pop() {
            self.start_ticks_by_id.insert(id, start_ticks);
            unvisited.extend(children.remove(&id).unwrap_or_default());
        }
    }

    /// Whether all had ended at the last look.
    pub fn is_gone(&self) -> bool {
        self.start_ticks_by_id.is_empty()
    }

    /// Asks each member to end. One that is suspended is woken to hear that.
    pub fn ask_to_end(&self) {
        self.send(Signal::TERM);
        self.send(Signal::CONT);
    }

    /// Kills each member.
    pub fn kill(&self) {
        self.send(Signal::KILL);
    }

    fn send(&self, signal: Signal) {
        for member in self.start_ticks_by_id.keys().copied().filter_map(pid) {
            kill_process(member, signal).ok();
        }
    }
}
