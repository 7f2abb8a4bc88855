//! Takes up the runs that an earlier coordinator left unfinished.
//!
//! Reading a large run from the store can take longer than a lease. So agents are let in meanwhile,
//! and their leases are renewed. Their events, and operators' requests, wait until it has been read.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use fleet_proto::Ending;
use fleet_proto::ending::Kind;
use fleet_proto::run::State;
use tokio_util::sync::CancellationToken;

use super::requests::{Inbox, answer};
use super::{ActiveRun, Executor, Request};
use crate::store::{Store, StoredRun};
use crate::{Error, Mode};

/// The reading rests until no agent has joined for this long, which leaves the processors to their
/// handshakes. It does so only for the first half of a lease.
const LULL: Duration = Duration::from_millis(50);

async fn read_unfinished_runs(store: Store) -> Result<Vec<StoredRun>, Error> {
    let mut runs = Vec::new();
    for run in store.unfinished_runs().await? {
        runs.push(store.load(run).await?);
    }
    Ok(runs)
}

impl Executor {
    /// Cancelled once the unfinished runs are taken up, and have asked for their nodes. Until then,
    /// the scheduler's holds must be left alone.
    pub(crate) fn runs_taken_up(&self) -> CancellationToken {
        self.runs_taken_up.clone()
    }

    /// Takes the runs up while no agent can call.
    pub(super) async fn take_up_runs(&mut self, now: Instant) -> Result<(), Error> {
        for stored in read_unfinished_runs(self.store.clone()).await? {
            self.resume(ActiveRun::new(stored, now));
        }
        self.turn(Vec::new(), now).await?;
        self.runs_taken_up.cancel();
        Ok(())
    }

    /// Takes the runs up, and serves the queue of joins meanwhile.
    pub(super) async fn take_up_runs_while_agents_join(
        &mut self,
        inbox: &mut Inbox,
    ) -> Result<(), Error> {
        let mut reading = std::pin::pin!(read_unfinished_runs(self.store.clone()));
        let mut heartbeats = tokio::time::interval(self.settings.timings.heartbeat);
        let mut running_tasks = HashMap::new();
        let rests_until = Instant::now() + self.settings.timings.lease / 2;
        let mut is_resting = false;
        let runs = loop {
            tokio::select! {
                runs = &mut reading, if !is_resting => break runs?,
                () = tokio::time::sleep(LULL), if is_resting => is_resting = false,
                _ = heartbeats.tick() => self.registry.heartbeat(Instant::now()),
                Some(Request::Join(hello, stream, reply)) = inbox.joins.recv() => {
                    let now = Instant::now();
                    is_resting = now < rests_until;
                    let session = self.admit(&hello, stream, now);
                    if let (Ok(_), Some(inventory)) = (&session, hello.inventory) {
                        // This acknowledges nothing, and renews the agent's leases at once.
                        self.registry.acknowledge(&inventory.node, &hello.start_id, 0, now);
                        running_tasks.insert(inventory.node, hello.running_tasks);
                    }
                    answer(reply, session);
                }
            }
        };

        let now = Instant::now();
        for stored in runs {
            self.resume(ActiveRun::new(stored, now));
        }
        for (node, running) in running_tasks {
            self.send_tasks_again(&node, &running, now);
        }
        self.turn(Vec::new(), now).await?;
        self.runs_taken_up.cancel();
        Ok(())
    }

    fn resume(&mut self, mut active: ActiveRun) {
        // The run waits only for nodes that left after this, as all did that have yet to rejoin.
        active.since = self.started_at;
        if active.run.reproduce().is_some() {
            active.run.set_state(State::Cancelling);
            active.run.ending_note = "The coordinator restarted, and a job's environment is never \
                                      stored, so the trials ended there."
                .into();
        }
        if self.settings.mode == Mode::Embedded {
            active.run.set_state(State::Cancelling);
            let detail = "the command that ran the test was killed, or its machine went down";
            for (id, task) in &active.open {
                self.uncommitted
                    .close(id, task, Ending::new(Kind::Cancelled, detail));
            }
        }
        self.holds.resume(&active);
        self.runs.insert(active.id(), active);
    }
}
