//! The state that the loops of one `record` share, and the loops that fill and save its journal.

use std::cell::Cell;
use std::convert::Infallible;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use fleet_agent::{Recording, Stream};
use fleet_diagnosis::{Meanings, RecordingVerdict, judge_recording};
use fleet_logs::Signatures;
use fleet_proto::recording_end::Stopper;
use fleet_proto::recording_entry::News;
use fleet_proto::{Job, Observation, RecordingStart, Stall, UsedCards};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::arguments::Arguments;
use super::peers::Peers;
use super::place::Place;
use crate::config::folders;
use crate::output::say;
use crate::recordings::{self, JobFolder, Journal, Membership, Pace};

/// Nothing waits longer than this for one write, since a file server may hang.
const DISK_TIMEOUT: Duration = Duration::from_secs(30);
/// Nor for the recordings of the other tasks.
const READING_TIMEOUT: Duration = Duration::from_secs(120);

/// One task's recording in the making.
pub struct Recorder {
    /// Which task of which job this is.
    pub place: Place,
    /// What has been seen.
    pub journal: Journal,
    /// The step's other tasks.
    pub peers: Peers,
    /// What to look for in the output.
    pub signatures: Arc<Signatures>,
    /// The job's own process has ended, though its output may still be being read.
    pub has_job_ended: Cell<bool>,
    folder: Option<JobFolder>,
    stopper: Cell<Stopper>,
    has_warned_of_disk: Cell<bool>,
    has_last_save_failed: Cell<bool>,
}

impl Recorder {
    /// Starts a recording. If its file cannot be made, it says so and records in memory.
    pub async fn open(arguments: &Arguments, job: &Job, node: &str) -> Result<Self> {
        let signatures = Arc::new(Signatures::new(Vec::new())?);
        let place = Place::of_this_process(node);
        let joined = join(arguments.record_dir.clone(), &place).await;
        let (folder, file) = match joined {
            Ok(membership) => (Some(membership.folder), Some(membership.file)),
            Err(error) => {
                say(&format!(
                    "fleetctl: the recording is kept only in memory: {error:#}. Choose a folder \
                     with --record-dir."
                ));
                (None, None)
            }
        };
        let start = RecordingStart {
            id: place.job.clone(),
            job: Some(job.clone()),
            name: arguments.name.clone().unwrap_or_else(|| job.name()),
            unix_ms: fleet_platform::unix_ms(),
            node: node.into(),
            boot_id: fleet_platform::host::boot_id(),
            task: place.task,
            tasks: place.tasks,
            nodes: place.nodes.clone(),
        };
        Ok(Self {
            journal: Journal::start(start, file),
            peers: Peers::new(&place, folder.clone()),
            place,
            signatures,
            has_job_ended: Cell::new(false),
            folder,
            stopper: Cell::new(Stopper::Nobody),
            has_warned_of_disk: Cell::new(false),
            has_last_save_failed: Cell::new(false),
        })
    }

    /// Who has asked the job to stop.
    pub fn stopper(&self) -> Stopper {
        self.stopper.get()
    }

    /// Notes that the job has been asked to stop. The first to ask counts.
    pub fn note_stop(&self, stopper: Stopper) {
        if self.stopper() == Stopper::Nobody {
            self.stopper.set(stopper);
        }
    }

    /// Records a piece of the job's output.
    pub fn note_output(&self, stream: Stream, bytes: Vec<u8>) {
        self.journal.add_output(stream, bytes);
        self.note_life();
    }

    /// Records that the job has gone on, if it had stalled. What it does as it is being stopped
    /// does not show that.
    pub fn note_life(&self) {
        let is_open = |stall: &Stall| stall.woke_unix_ms.is_none();
        let has_stalled = self
            .journal
            .contents()
            .recorded
            .stall
            .as_ref()
            .is_some_and(is_open);
        if has_stalled && self.stopper() == Stopper::Nobody {
            self.journal
                .add(News::WokeUnixMs(fleet_platform::unix_ms()));
        }
    }

    /// Records what the node's watch sees. It never returns.
    pub async fn watch_node(&self, watch: &mut Recording<'_>) -> Infallible {
        loop {
            let observations = watch.next().await;
            self.observe(observations, watch);
        }
    }

    /// Records observations, and the job's cards if those have changed.
    pub fn observe(&self, observations: Vec<Observation>, watch: &Recording<'_>) {
        for observation in observations {
            self.journal.add(News::Observation(observation));
        }
        let indexes = watch.cards();
        if indexes != self.journal.contents().recorded.cards {
            self.journal.add(News::Cards(UsedCards { indexes }));
        }
    }

    /// Saves the journal as it grows. It never returns.
    pub async fn keep_saving(&self) -> Infallible {
        let pace = Pace::of(self.place.tasks);
        let mut last_heartbeat = Instant::now();
        loop {
            if last_heartbeat.elapsed() >= pace.heartbeat() {
                last_heartbeat = Instant::now();
                self.journal.add_heartbeat();
            }
            let saved = self.journal.save().await;
            // Each try after a failure writes the whole file.
            let pause = match saved {
                Ok(()) => pace.save_interval(),
                Err(_) => pace.heartbeat(),
            };
            self.note_save(saved);
            sleep(pause).await;
        }
    }

    /// Saves the journal now, or gives up after a while.
    pub async fn save(&self) {
        // The first try may only show that a write which was under way has failed.
        let saving = async {
            match self.journal.save().await {
                Ok(()) => Ok(()),
                Err(_) => self.journal.save().await,
            }
        };
        let saved = timeout(DISK_TIMEOUT, saving).await;
        self.note_save(saved.map_err(io::Error::from).flatten());
    }

    /// Keeps how a save went, and warns of the first that fails.
    fn note_save(&self, saved: io::Result<()>) {
        self.has_last_save_failed.set(saved.is_err());
        if let (Err(error), Some(folder)) = (saved, &self.folder)
            && !self.has_warned_of_disk.replace(true)
        {
            say(&format!(
                "fleetctl: cannot write the recording in {}: {error}. It is kept in memory \
                 meanwhile.",
                folder.path().display()
            ));
        }
    }

    /// Judges the job by this task's recording and by those that the others have written.
    pub async fn judge(&self) -> Result<RecordingVerdict> {
        self.judge_with(self.folder.clone()).await
    }

    /// Judges the job by this task's recording alone, which reads nothing from disk.
    pub async fn judge_own_part(&self) -> Result<RecordingVerdict> {
        self.judge_with(None).await
    }

    async fn judge_with(&self, folder: Option<JobFolder>) -> Result<RecordingVerdict> {
        let contents = self.journal.contents().clone();
        let has_disk_failed = self.has_last_save_failed.get();
        let signatures = self.signatures.clone();
        let judging = spawn_blocking(move || {
            let is_running = true;
            let own = contents.into_task(is_running, &signatures);
            let mut job = recordings::read_others(own, folder.as_ref(), &signatures);
            job.has_disk_failed = has_disk_failed;
            judge_recording(Meanings::built_in(), &job, Vec::new())
        });
        let judged = timeout(READING_TIMEOUT, judging).await;
        Ok(judged.context("the recordings could not be read in time")??)
    }
}

/// Makes this task's file. The first task to come also starts to remove old recordings.
async fn join(root: Option<PathBuf>, place: &Place) -> Result<Membership> {
    let root = match root {
        Some(root) => std::path::absolute(root)?,
        None => folders::in_user_state("recordings")
            .ok()
            .context("HOME is not set")?,
    };
    let failure = format!("cannot write in {}", root.display());
    let joining = spawn_blocking({
        let root = root.clone();
        let job = place.job.clone();
        let task = place.task;
        move || JobFolder::join(&root, &job, task)
    });
    let joined = timeout(DISK_TIMEOUT, joining).await;
    let membership = joined.context(failure.clone())??.context(failure)?;
    if membership.is_first {
        spawn_blocking(move || recordings::prune(&root, SystemTime::now()));
    }
    Ok(membership)
}
