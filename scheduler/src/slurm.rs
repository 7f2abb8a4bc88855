//! Slurm, through its own commands. A drain is fleetctl's if its reason starts with fleetctl's words.

use std::collections::BTreeSet;
use std::io::{Read, Seek};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use fleet_proto::{hostlist, text};

use crate::{DEADLINE, Mark, NodeState, Scheduler, View};

const REASONS: [(Mark, &str); 2] = [
    (Mark::Hold, "fleetctl hold: "),
    (Mark::Quarantine, "fleetctl quarantine: "),
];
/// An argument holds 128 KiB.
const NODES_A_COMMAND: usize = 400;

pub struct Slurm;

/// Gives what it printed.
pub fn command(program: &str, arguments: &[&str]) -> Result<String, String> {
    let run = || {
        let mut said = [tempfile::tempfile()?, tempfile::tempfile()?];
        let mut command = Command::new(program);
        // A user's own settings would narrow or reshape the lists.
        for (name, _) in std::env::vars_os().filter(|it| {
            ["SINFO_", "SQUEUE_"]
                .iter()
                .any(|start| it.0.to_string_lossy().starts_with(start))
        }) {
            command.env_remove(name);
        }
        let mut child = command
            .args(arguments)
            .stdin(Stdio::null())
            .stdout(said[0].try_clone()?)
            .stderr(said[1].try_clone()?)
            .spawn()?;
        // By polling, since Slurm starts its scripts with SIGCHLD blocked.
        let began = Instant::now();
        while child.try_wait()?.is_none() && began.elapsed() < DEADLINE {
            std::thread::sleep(Duration::from_millis(10));
        }
        let Some(status) = child.try_wait()? else {
            return child
                .kill()
                .and_then(|()| child.wait())
                .and(Err(std::io::Error::other("it did not answer in time")));
        };
        let file = &mut said[usize::from(!status.success())];
        let mut bytes = Vec::new();
        file.rewind().and_then(|()| file.read_to_end(&mut bytes))?;
        let text = String::from_utf8_lossy(&bytes).into_owned();
        if status.success() {
            Ok(text)
        } else {
            Err(std::io::Error::other(text::shorten(text.trim(), 300)))
        }
    };
    run().map_err(|error: std::io::Error| format!("{program}: {error}"))
}

fn node_state(state: &str, reason: &str) -> NodeState {
    let is_drained = state.starts_with("drain");
    let mark = REASONS
        .iter()
        .find(|it| is_drained && reason.starts_with(it.1))
        .map(|it| it.0);
    let is_closed = is_drained
        || ["down", "fail", "future", "inval"]
            .iter()
            .any(|it| state.starts_with(it));
    let has_reason = !["none", "(null)", ""].contains(&reason);
    let drained_by_other = (mark.is_none() && (is_closed || has_reason))
        .then(|| if has_reason { reason } else { state }.into());
    NodeState {
        mark,
        drained_by_other,
        jobs: Vec::new(),
    }
}

impl Scheduler for Slurm {
    fn look(&self, jobs_on: &BTreeSet<String>) -> Result<View, String> {
        let nodes = command(
            "sinfo",
            &["--all", "--noheader", "--Node", "--format=%N|%T|%E"],
        )?;
        let node = |line: &str| {
            let (name, rest) = line.split_once('|')?;
            rest.split_once('|')
                .map(|(state, reason)| (name.to_owned(), node_state(state, reason)))
        };
        let mut view: View = nodes.lines().filter_map(node).collect();
        if jobs_on.is_empty() {
            return Ok(view);
        }
        let jobs = command(
            "squeue",
            &[
                "--all",
                "--noheader",
                "--states=R,CF,CG,S,ST,RS,SI,SO",
                "--format=%A|%N",
            ],
        )?;
        for (job, nodes) in jobs.lines().filter_map(|line| line.split_once('|')) {
            for name in hostlist::expand(nodes).map_err(|error| format!("squeue: {error}"))? {
                view.entry(name)
                    .and_modify(|node| node.jobs.push(job.into()));
            }
        }
        // With PrivateData, an account may see that a node is in use, and not by which job.
        for name in nodes
            .lines()
            .filter(|line| {
                ["|alloc", "|mix", "|comp", "|draining"]
                    .iter()
                    .any(|it| line.contains(it))
            })
            .filter_map(|line| line.split('|').next())
        {
            view.get_mut(name)
                .filter(|node| node.jobs.is_empty())
                .into_iter()
                .for_each(|node| node.jobs.push("(hidden)".into()));
        }
        Ok(view)
    }

    fn set(&self, nodes: &[String], mark: Option<Mark>, reason: &str) -> Result<(), String> {
        let reason = REASONS
            .iter()
            .find(|it| Some(it.0) == mark)
            .map(|it| format!("Reason={}{}", it.1, text::printable(reason)));
        nodes.chunks(NODES_A_COMMAND).try_for_each(|nodes| {
            let names = format!("NodeName={}", hostlist::fold(nodes));
            // RESUME would also bring back a node that has gone down meanwhile.
            let change = reason
                .as_ref()
                .map_or(vec!["State=UNDRAIN"], |reason| vec!["State=DRAIN", reason]);
            command("scontrol", &[&["update", &names][..], &change].concat()).map(drop)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_drain_with_its_own_words_is_its_own() {
        let whose = |(state, reason)| {
            let node = node_state(state, reason);
            (node.mark, node.drained_by_other.is_some())
        };
        assert_eq!(
            [("idle", "none"), ("mixed~", "none")].map(whose),
            [(None, false); 2]
        );
        assert_eq!(
            whose(("drained*", "fleetctl quarantine: gpu0")),
            (Some(Mark::Quarantine), false)
        );
        let others = [
            ("drained", "ask fleetctl hold: "),
            ("down*", "fleetctl hold: x"),
            ("down", "none"),
            ("reboot", "Reboot ASAP"),
        ];
        assert_eq!(others.map(whose), [(None, true); 4]);
    }
}
