//! Learns from Slurm how one attempt of a job ended.
//!
//! Slurm does not tell its epilog. A job is COMPLETING until its epilogs have ended and its nodes
//! have let go of it, and one that is requeued goes straight on to PENDING.

use std::time::Duration;

use anyhow::{Context, Result};

use crate::launcher::JobRecord;

/// The pause between two looks at a job doubles from the first of these to the second. That is two
/// minutes in all.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(64);
/// The states of a job that has ended and is to run again.
const REQUEUED_STATES: [&str; 6] = [
    "PENDING",
    "REQUEUED",
    "REQUEUE_HOLD",
    "SPECIAL_EXIT",
    "CONFIGURING",
    "RUNNING",
];
/// The state behind COMPLETING that each of Slurm's reasons gives away.
const STATE_OF_REASON: [(&str, &str); 5] = [
    ("NonZeroExitCode", "FAILED"),
    ("RaisedSignal", "FAILED"),
    ("TimeLimit", "TIMEOUT"),
    ("NodeDown", NODE_FAIL),
    ("OutOfMemory", "OUT_OF_MEMORY"),
];
const NODE_FAIL: &str = "NODE_FAIL";
const REQUEUED: &str = "REQUEUED";

/// Slurm's commands, and the time between them.
pub(super) trait Slurm {
    /// Runs a command, and returns what it printed.
    fn ask(&mut self, program: &str, arguments: &[&str]) -> Result<String>;
    fn wait(&mut self, pause: Duration);
}

/// What the epilog is told of the attempt that has ended.
pub(super) struct Attempt<'a> {
    pub(super) id: &'a str,
    pub(super) nodes: &'a [String],
    /// STATUS:SIGNAL.
    pub(super) exit_code: &'a str,
    /// How often the job had been requeued when its prolog ran, if one did.
    pub(super) restarts_at_start: Option<u64>,
    /// The same, when its epilog was started.
    pub(super) restarts_at_end: u64,
}

/// How an attempt ended.
#[derive(Default)]
pub(super) struct Ending {
    /// One of Slurm's states.
    pub(super) state: String,
    /// Whether the job stayed COMPLETING, so that its state comes from other signs.
    pub(super) is_inferred: bool,
    /// The node that went down under it. It may be empty.
    pub(super) failed_node: String,
    /// In Unix seconds. Slurm overwrites both as it requeues a job.
    pub(super) start: Option<u64>,
    pub(super) end: Option<u64>,
}

impl Attempt<'_> {
    /// This blocks until Slurm knows the job's final state, for up to two minutes.
    pub(super) fn ending(&self, slurm: &mut impl Slurm) -> Result<Ending> {
        let mut pause = FIRST_PAUSE;
        let mut record = self.look(slurm)?;
        let was_requeued_at_once = self.is_requeued(&record);
        while is_completing(&record) && !self.is_requeued(&record) && pause <= LONGEST_PAUSE {
            slurm.wait(pause);
            pause *= 2;
            record = self.look(slurm)?;
        }
        let mut ending = Ending::default();
        if was_requeued_at_once {
            ending.state = self.state_before_requeue(&record, slurm).into();
        } else if self.is_requeued(&record) {
            // It had ended by itself, and no node's failure requeues such a job.
            ending.state = self.state_by_exit_code(&record).into();
        } else {
            ending.start = record.number("StartTime");
            ending.end = record.number("EndTime");
            ending.is_inferred = is_completing(&record);
            ending.state = record.field("JobState").into();
        }
        if ending.is_inferred {
            ending.state = self.state_behind_completing(&record, slurm);
        }
        if ending.state == NODE_FAIL {
            ending.failed_node = self.failed_node(&record, slurm);
        }
        Ok(ending)
    }

    fn look(&self, slurm: &mut impl Slurm) -> Result<JobRecord> {
        let listing = slurm.ask("scontrol", &["show", "job", self.id])?;
        JobRecord::find(&listing, self.id).context("Slurm has forgotten the job")
    }

    fn is_requeued(&self, record: &JobRecord) -> bool {
        let restarts_before = self.restarts_at_start.unwrap_or(self.restarts_at_end);
        record.number("Restarts") > Some(restarts_before)
            || REQUEUED_STATES.contains(&record.field("JobState"))
    }

    /// Why a job was requeued.
    ///
    /// When a person or a preemption requeues a job, Slurm counts the restart before it starts the
    /// epilog. It counts it afterwards when a node has failed, when the exit status asks for it
    /// (RequeueExit), and for each round of a scrontab job.
    fn state_before_requeue(&self, record: &JobRecord, slurm: &mut impl Slurm) -> &'static str {
        let is_counted_afterwards = record.number("Restarts") > Some(self.restarts_at_end);
        let by_exit_code = self.state_by_exit_code(record);
        if is_counted_afterwards && self.has_failing_status() {
            by_exit_code
        } else if !self.nodes_down(slurm).is_empty() {
            NODE_FAIL
        } else if !is_counted_afterwards {
            REQUEUED
        } else if is_cron(record) {
            by_exit_code
        } else {
            NODE_FAIL
        }
    }

    /// What its exit code shows of an attempt that has been requeued.
    fn state_by_exit_code(&self, record: &JobRecord) -> &'static str {
        if self.has_failing_status() {
            "FAILED"
        } else if !is_cron(record) {
            REQUEUED
        } else if self.exit_code == "0:0" {
            "COMPLETED"
        } else {
            // The signal tells a crash from a time limit or a cancellation, when the run is stored.
            "FAILED"
        }
    }

    /// Whether it exited with a status other than 0, whatever the signal.
    fn has_failing_status(&self) -> bool {
        !self.exit_code.starts_with("0:")
    }

    /// The state of a job that a node will not let go of, as when a GPU hangs.
    fn state_behind_completing(&self, record: &JobRecord, slurm: &mut impl Slurm) -> String {
        // Accounting has the state as soon as the job ends, but not every site keeps it.
        let query = ["-XnP", "--format=JobIDRaw,State", "--jobs", self.id];
        let listing = slurm.ask("sacct", &query).unwrap_or_default();
        let mut lines = listing.lines();
        let accounted = lines.find_map(|line| line.strip_prefix(self.id)?.strip_prefix('|'));
        let accounted = accounted.filter(|state| *state != "RUNNING");

        let mut reasons = STATE_OF_REASON.iter();
        let by_reason = reasons.find(|(reason, _)| record.field("Reason").starts_with(reason));
        // With no reason it passed or was cancelled, and only the second claims nothing.
        let by_reason = by_reason.map_or("CANCELLED", |(_, state)| state);
        accounted.unwrap_or(by_reason).into()
    }

    /// The node that Slurm names (from 23.02 on), or else the only one of the job's that is down.
    fn failed_node(&self, record: &JobRecord, slurm: &mut impl Slurm) -> String {
        match record.field("FailedNode") {
            "" => match self.nodes_down(slurm).as_slice() {
                [node] => node.clone(),
                _ => String::new(),
            },
            named => named.into(),
        }
    }

    /// The job's nodes that are down now.
    fn nodes_down(&self, slurm: &mut impl Slurm) -> Vec<String> {
        let query = [
            "--all",
            "--noheader",
            "--Node",
            "--states=down",
            "--format=%N",
        ];
        let listing = slurm.ask("sinfo", &query).unwrap_or_default();
        let is_down = |node: &&String| listing.lines().any(|line| line.trim() == *node);
        self.nodes.iter().filter(is_down).cloned().collect()
    }
}

fn is_completing(record: &JobRecord) -> bool {
    record.field("JobState") == "COMPLETING"
}

fn is_cron(record: &JobRecord) -> bool {
    record.field("CronJob") == "Yes"
}

#[cfg(test)]
mod tests {
    use anyhow::bail;

    use super::*;

    /// A Slurm whose job 7 shows each of `fields` in turn, and then stays at the last.
    #[derive(Default)]
    struct Scripted {
        fields: Vec<&'static str>,
        down: &'static str,
        accounted: Option<&'static str>,
        waited: Duration,
    }

    impl Slurm for Scripted {
        fn ask(&mut self, program: &str, _: &[&str]) -> Result<String> {
            match (program, self.accounted) {
                ("scontrol", _) => Ok(format!("JobId=7 JobName=x\n   {}", self.fields[0])),
                ("sinfo", _) => Ok(self.down.into()),
                ("sacct", Some(listing)) => Ok(listing.into()),
                _ => bail!("accounting is disabled"),
            }
        }

        fn wait(&mut self, pause: Duration) {
            self.waited += pause;
            if self.fields.len() > 1 {
                self.fields.remove(0);
            }
        }
    }

    fn showing(fields: &[&'static str]) -> Scripted {
        Scripted {
            fields: fields.into(),
            ..Scripted::default()
        }
    }

    fn ending(slurm: &mut Scripted, exit_code: &str, restarts_at_end: u64) -> Ending {
        let attempt = Attempt {
            id: "7",
            nodes: &["n1".into(), "n2".into()],
            exit_code,
            restarts_at_start: Some(0),
            restarts_at_end,
        };
        attempt.ending(slurm).unwrap()
    }

    #[test]
    fn waits_for_the_final_state_and_takes_its_times() {
        let mut slurm = showing(&[
            "JobState=COMPLETING Restarts=0",
            "JobState=CANCELLED Restarts=0 StartTime=100 EndTime=160",
        ]);
        let ending = ending(&mut slurm, "0:0", 0);
        assert_eq!(ending.state, "CANCELLED");
        assert_eq!((ending.start, ending.end), (Some(100), Some(160)));
    }

    #[test]
    fn tells_why_a_job_was_requeued() {
        const AGAIN: &str = "JobState=COMPLETING Restarts=1 StartTime=160";
        const CRON: &str = "JobState=PENDING Restarts=1 CronJob=Yes";
        for (fields, exit_code, restarts_at_end, state) in [
            (AGAIN, "0:0", 0, "NODE_FAIL"),
            (AGAIN, "0:1", 0, "NODE_FAIL"),
            (AGAIN, "0:0", 1, "REQUEUED"),
            (AGAIN, "42:0", 0, "FAILED"),
            (CRON, "0:0", 0, "COMPLETED"),
            (CRON, "0:15", 0, "FAILED"),
            (CRON, "0:11", 0, "FAILED"),
        ] {
            let mut slurm = showing(&[fields]);
            let ending = ending(&mut slurm, exit_code, restarts_at_end);
            assert_eq!(ending.state, state, "{fields} {exit_code}");
            assert_eq!((ending.start, slurm.waited), (None, Duration::ZERO));
        }
    }

    #[test]
    fn a_round_of_a_cron_job_met_a_crash_only_if_its_node_is_down() {
        let mut slurm = showing(&["JobState=PENDING Restarts=1 CronJob=Yes"]);
        slurm.down = "n2\n";
        assert_eq!(ending(&mut slurm, "0:0", 0).state, "NODE_FAIL");
    }

    #[test]
    fn a_job_that_is_requeued_after_its_end_blames_no_node() {
        let mut slurm = showing(&[
            "JobState=COMPLETING Restarts=0",
            "JobState=PENDING Restarts=1",
        ]);
        assert_eq!(ending(&mut slurm, "0:0", 0).state, "REQUEUED");
    }

    #[test]
    fn names_the_failed_node_only_if_it_is_plain() {
        for (fields, down, node) in [
            ("JobState=NODE_FAIL FailedNode=n1", "n2", "n1"),
            ("JobState=NODE_FAIL", "n2\nn2\nn9\n", "n2"),
            ("JobState=NODE_FAIL", "n1\nn2\n", ""),
            ("JobState=FAILED", "n2\n", ""),
        ] {
            let mut slurm = showing(&[fields]);
            slurm.down = down;
            assert_eq!(ending(&mut slurm, "0:0", 0).failed_node, node);
        }
    }

    #[test]
    fn a_job_that_stays_completing_is_still_stored() {
        for (fields, accounted, state) in [
            ("JobState=COMPLETING Reason=TimeLimit", None, "TIMEOUT"),
            ("JobState=COMPLETING Reason=NonZeroExitCode", None, "FAILED"),
            ("JobState=COMPLETING Reason=None", None, "CANCELLED"),
            (
                "JobState=COMPLETING",
                Some("71|FAILED\n7|COMPLETED\n"),
                "COMPLETED",
            ),
        ] {
            let mut slurm = showing(&[fields]);
            slurm.accounted = accounted;
            let ending = ending(&mut slurm, "0:0", 0);
            assert_eq!((ending.state.as_str(), ending.is_inferred), (state, true));
            assert!(slurm.waited < super::super::DEADLINE / 2);
        }
    }
}
