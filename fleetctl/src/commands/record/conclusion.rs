//! After the job's end, one of its tasks writes the report and stores the outcome.
//!
//! That is the first task to fail, or else the last one to pass. No task waits for long, since the
//! others may hang, or be on a node that is gone. A task that ends later still reports a fault of
//! its node's hardware that the first report lacked.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use fleet_diagnosis::{Cause, Finding, Report};
use fleet_proto::recording_end::Stopper;
use fleet_proto::{Outcome, text};
use tokio::time::timeout;

use super::peers::Peers;
use super::recorder::Recorder;
use super::reporting::Reporter;
use crate::cli::Connection;
use crate::client::unstored::Unstored;
use crate::client::{Need, Session};
use crate::output::say;
use crate::recordings::{Claim, Standing, Topic, Word};

/// A task that has no recording this long after this one began is taken to write elsewhere.
const TIME_TO_JOIN: Duration = Duration::from_secs(20);
/// After a failure, the other tasks get this long to end too.
const TIME_TO_FOLLOW: Duration = Duration::from_secs(10);
/// A task that has failed waits this long for the one that reports. If it left, `srun
/// --kill-on-bad-exit` would kill that one.
const TIME_TO_REPORT: Duration = Duration::from_secs(60);
const STORE_TIMEOUT: Duration = Duration::from_secs(30);

/// What is needed to conclude a job.
pub struct Conclusion<'a> {
    /// This task's recording, which has its end.
    pub recorder: &'a Recorder,
    /// Where the report goes.
    pub reporter: &'a Reporter,
    /// Where the outcome goes.
    pub connection: &'a Connection,
    /// When this task began.
    pub began: Instant,
    /// Whether its job ended with status 0, and was not ended for a stall.
    pub has_passed: bool,
}

impl Conclusion<'_> {
    /// Reports and stores, unless another task does.
    pub async fn run(self) {
        let peers = &self.recorder.peers;
        peers.show_activity().await;
        if self.has_passed {
            self.after_pass().await;
        } else {
            self.after_failure().await;
        }
    }

    async fn after_pass(&self) {
        let peers = &self.recorder.peers;
        peers.set_standing(Standing::Ended).await;
        if self.is_last().await && may_report(peers, Topic::End).await {
            self.conclude().await;
        } else {
            self.report_later_fault().await;
        }
    }

    /// A failure is reported even if a task that passed took this one for gone, and has reported.
    async fn after_failure(&self) {
        let peers = &self.recorder.peers;
        // This comes first, or a task that passes in between would report too.
        peers.claim(Topic::End).await;
        peers.set_standing(Standing::Ended).await;
        if may_report(peers, Topic::Failure).await {
            wait_for_ends(peers).await;
            self.conclude().await;
            peers.give_word(Topic::Failure, Word::Reported).await;
        } else {
            peers.wait_for_word(Topic::Failure, TIME_TO_REPORT).await;
            self.report_later_fault().await;
        }
    }

    /// Reports again if the step's failure has been reported, and this task has since seen a fault.
    /// The step keeps its one outcome.
    async fn report_later_fault(&self) {
        let peers = &self.recorder.peers;
        if peers.word(Topic::Failure).await.is_none() {
            return;
        }
        let Ok(own) = self.recorder.judge_own_part().await else {
            return;
        };
        if !self.claim_faults(&own.report).await {
            return;
        }
        match self.recorder.judge().await {
            Ok(verdict) => self.reporter.write(verdict.report).await,
            // A report of this task alone must not replace the step's files.
            Err(error) => say(&format!(
                "fleetctl: a fault of the hardware showed after the report was written: \
                 {error:#}. Give the job's folder to `fleetctl triage`."
            )),
        }
    }

    /// Claims the nodes whose hardware a report blames, and says whether any of them is new.
    async fn claim_faults(&self, report: &Report) -> bool {
        let findings = report.findings.iter();
        let faults = findings.filter(|finding| finding.cause == Cause::Hardware);
        let nodes: BTreeSet<_> = faults.flat_map(Finding::places).collect();
        let mut is_any_new = false;
        for node in nodes {
            is_any_new |= may_report(&self.recorder.peers, Topic::fault_on(node)).await;
        }
        is_any_new
    }

    async fn conclude(&self) {
        if let Err(error) = self.report_and_store().await {
            say(&format!("fleetctl: {error:#}"));
        }
    }

    /// Whether no other task is left to report.
    async fn is_last(&self) -> bool {
        let peers = &self.recorder.peers;
        loop {
            let outstanding = peers.outstanding(Standing::Ended).await;
            if outstanding.any_is_alive {
                return false;
            }
            if outstanding.absent == 0 || self.began.elapsed() > TIME_TO_JOIN {
                return true;
            }
            peers.pause().await;
        }
    }

    async fn report_and_store(&self) -> Result<()> {
        let verdict = self.recorder.judge().await?;
        // This keeps a task that ends later from reporting the same faults again.
        self.claim_faults(&verdict.report).await;
        if self.recorder.stopper() == Stopper::Record {
            self.reporter.write_to_files(verdict.report).await;
        } else {
            self.reporter.write(verdict.report).await;
        }
        let peers = &self.recorder.peers;
        let absent = peers.outstanding(Standing::Ended).await.absent;
        if absent > 0 {
            say(&format!(
                "fleetctl: this report and its outcome leave out {} of the step, whose recordings \
                 are not here. Give every task the same --record-dir, in a folder that the nodes \
                 share.",
                text::count(absent, "task")
            ));
        }
        let outcome = Outcome {
            id: format!("record/{:032x}", fastrand::u128(..)),
            ..verdict.outcome
        };
        store(self.connection, outcome).await
    }
}

/// Where the folder cannot settle who reports, a report too many is better than none.
async fn may_report(peers: &Peers, topic: Topic) -> bool {
    peers.claim(topic).await != Some(Claim::Lost)
}

async fn wait_for_ends(peers: &Peers) {
    let began = Instant::now();
    while began.elapsed() < TIME_TO_FOLLOW {
        let outstanding = peers.outstanding(Standing::Ended).await;
        if !outstanding.any_is_alive && outstanding.absent == 0 {
            return;
        }
        peers.pause().await;
    }
}

/// Stores the outcome, and any that were left over. It is put on disk first, in case that fails.
async fn store(connection: &Connection, outcome: Outcome) -> Result<()> {
    let unstored = Unstored::of(connection).ok();
    let is_kept = unstored
        .as_ref()
        .is_some_and(|unstored| unstored.keep(&outcome).is_ok());
    let storing = Session::with(connection, Need::Store, async |session| {
        session.add_outcomes(vec![outcome]).await?;
        if let Some(unstored) = &unstored {
            unstored.store(&mut session.client).await.ok();
        }
        Ok(())
    });
    let stored = timeout(STORE_TIMEOUT, storing).await;
    let consequence = match (is_kept, connection.has_coordinator()) {
        (false, _) => "the outcome was not stored",
        (true, true) => "the outcome is kept for the next `record` to store",
        (true, false) => "the outcome is kept for the next command to store",
    };
    stored
        .context("it took too long")
        .flatten()
        .context(consequence)
}
