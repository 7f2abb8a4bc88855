//! What happens when a job has gone quiet.
//!
//! Every task gathers its part and saves it. One of them claims the report, waits for the others'
//! parts, and writes it. A sign of life at any point calls off what has not been done yet.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use fleet_agent::{Config, take_snapshot};
use fleet_platform::unix_ms;
use fleet_proto::recording_end::Stopper;
use fleet_proto::recording_entry::News;
use fleet_proto::{Look, Stall, text};
use tokio::task::JoinHandle;

use super::job::JobHandle;
use super::quiet::QuietClock;
use super::recorder::Recorder;
use super::reporting::Reporter;
use crate::cli::parse::milliseconds;
use crate::output::say;
use crate::recordings::{Claim, Standing, Topic, Word};

/// The job's processes are watched for as long as it was allowed to be quiet, up to this.
const LONGEST_WATCH: Duration = Duration::from_secs(10);
/// The reporter waits this long for a task that is alive. A snapshot can take minutes on a node
/// whose driver hangs.
const LONGEST_WAIT_FOR_PARTS: Duration = Duration::from_secs(200);

/// The watch for stalls of one job.
pub struct StallWatch<'a> {
    /// How long the job may be quiet.
    pub limit: Duration,
    /// Whether a job that stands still is ended.
    pub ends_job: bool,
    /// This task's recording.
    pub recorder: &'a Recorder,
    /// Where reports go.
    pub reporter: &'a Reporter,
    /// This node's settings.
    pub config: &'a Config,
    /// The job.
    pub job: JobHandle,
    /// The task that ends the job, once there is one.
    pub ending: RefCell<Option<JoinHandle<()>>>,
}

/// The job has shown a sign of life.
struct Woke;

impl StallWatch<'_> {
    /// Deals with each stall, until the job has been asked to stop or has ended.
    pub async fn run(&self) {
        let mut clock = QuietClock::start(self.recorder, &self.job, self.limit).await;
        for number in 1.. {
            clock.run_out().await;
            if self.is_over() {
                return;
            }
            let activity = clock.signs().activity.unwrap_or(0);
            let outcome = self.handle(number, activity, &mut clock).await;
            if self.is_over() {
                return;
            }
            if outcome.is_ok() {
                return self.end_job();
            }
            self.recorder.note_life();
            self.recorder.peers.forget(Topic::Stall(activity)).await;
        }
    }

    /// Waits until a job that this has begun to end is gone, with all its processes.
    pub async fn finish(self) {
        if let Some(ending) = self.ending.into_inner() {
            ending.await.ok();
        }
    }

    fn is_over(&self) -> bool {
        self.recorder.stopper() != Stopper::Nobody || self.recorder.has_job_ended.get()
    }

    /// Sees one stall through. It returns `Ok` only if the job is to be ended.
    async fn handle(
        &self,
        number: u32,
        activity: u64,
        clock: &mut QuietClock<'_>,
    ) -> Result<(), Woke> {
        let peers = &self.recorder.peers;
        let topic = Topic::Stall(activity);
        let speaks_for_job = peers.include_first_task().await;
        self.gather(number, speaks_for_job, clock.quiet()).await;
        still_quiet(clock.look().await)?;
        peers.set_standing(Standing::Stalled(activity)).await;

        let claim = peers.claim(topic).await;
        let is_reporter = match claim {
            Some(claim) => speaks_for_job && claim == Claim::Won,
            None => self.recorder.place.task == 0,
        };
        if !speaks_for_job && number == 1 && claim != Some(Claim::Lost) {
            say(&format!(
                "fleetctl: the job is quiet on {}, but task 0 has no recording here and may be \
                 printing. Give every task the same --record-dir, in a folder that the nodes share.",
                self.config.node
            ));
        }
        let mut word = None;
        if is_reporter {
            let given = self.report(activity, clock).await?;
            peers.give_word(topic, given).await;
            word = Some(given);
        }
        loop {
            if word.is_none() {
                word = peers.word(topic).await;
            }
            if word == Some(Word::EndTheJob) {
                return Ok(());
            }
            // Once told to, the other tasks end their part, which is a sign of life.
            if !clock.tick().await && peers.word(topic).await != Some(Word::EndTheJob) {
                return Err(Woke);
            }
        }
    }

    /// Looks at the job's processes here, and saves what it sees.
    async fn gather(&self, number: u32, speaks_for_job: bool, quiet: Duration) {
        let signatures = &self.recorder.signatures;
        // What the job prints as it is stopped may push these lines out of the recording.
        let logs = self.recorder.journal.contents().scan_output(signatures);
        let mut stall = Stall {
            number,
            unix_ms: unix_ms(),
            quiet_ms: milliseconds(quiet),
            logs,
            is_unconfirmed: !speaks_for_job,
            ..Stall::default()
        };
        // The node may not outlast the look.
        self.recorder.journal.add(News::Stall(stall.clone()));
        let look = Look {
            watch_ms: milliseconds(self.limit.min(LONGEST_WATCH)),
            // One RAS answers for the whole job.
            spares_ras: !self.recorder.peers.is_outermost(),
            ..Look::default()
        };
        let snapshot = take_snapshot(self.config, &look, Some(std::process::id())).await;
        stall.snapshot = Some(snapshot);
        let noted = self.recorder.journal.contents().recorded.stall.clone();
        stall.woke_unix_ms = noted.and_then(|noted| noted.woke_unix_ms);
        self.recorder.journal.add(News::Stall(stall));
        self.recorder.save().await;
    }

    /// Writes the report for all tasks, and decides what they are to do.
    async fn report(&self, activity: u64, clock: &mut QuietClock<'_>) -> Result<Word, Woke> {
        let peers = &self.recorder.peers;
        let began = Instant::now();
        let mut outstanding = peers.outstanding(Standing::Stalled(activity)).await;
        while outstanding.any_is_alive && began.elapsed() < LONGEST_WAIT_FOR_PARTS {
            peers.pause().await;
            still_quiet(clock.look().await)?;
            outstanding = peers.outstanding(Standing::Stalled(activity)).await;
        }
        let verdict = self.recorder.judge().await;
        still_quiet(clock.look().await && !self.is_over())?;
        let limit = text::duration(milliseconds(self.limit));
        let quiet = format!("fleetctl: the job has printed nothing for over {limit}");
        let verdict = match verdict {
            Ok(verdict) => verdict,
            Err(error) => {
                say(&format!("{quiet}, and is left running: {error:#}."));
                return Ok(Word::Reported);
            }
        };

        self.reporter.write(verdict.report).await;
        if !verdict.stands_still {
            say(&format!("{quiet}, but its processes are getting on."));
            clock.restart().await;
            return Err(Woke);
        }
        if !self.ends_job {
            say(&format!("{quiet}. It is left running."));
            return Ok(Word::Reported);
        }
        if !outstanding.is_nobody() {
            say(&format!(
                "{quiet}. It is left running, since a task that has not answered may be at work."
            ));
            return Ok(Word::Reported);
        }
        still_quiet(clock.look().await)?;
        say(&format!("{quiet}, so it is being ended."));
        Ok(Word::EndTheJob)
    }

    fn end_job(&self) {
        self.recorder.note_stop(Stopper::Record);
        self.ending.replace(Some(self.job.end()));
    }
}

fn still_quiet(is_quiet: bool) -> Result<(), Woke> {
    if is_quiet { Ok(()) } else { Err(Woke) }
}
