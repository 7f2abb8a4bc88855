//! Reads recordings from disk, whether they are whole, still growing, or cut short by a crash.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use fleet_diagnosis::{RecordedJob, RecordedTask, TaskState};
use fleet_logs::Signatures;
use fleet_platform::host::boot_id;
use fleet_proto::{RecordingStart, text};

use super::contents::Contents;
use super::folder::{JobFolder, task_of};
use super::format::Entries;
use super::pace::Pace;
use super::pruning::newest_first;

/// `record` writes no file as long as this.
const MOST_FILE_BYTES: u64 = 64 << 20;
/// The first entry has the job's command, and nearly always fits in this.
const START_BYTES: u64 = 256 << 10;

/// The job's folder, if the path is that or one of the recordings in it.
pub fn job_folder_at(path: &Path) -> Option<JobFolder> {
    if task_of(path).is_some() && path.is_file() {
        let path = std::path::absolute(path).ok()?;
        return path.parent().map(JobFolder::at);
    }
    let folder = JobFolder::at(path);
    let has_recordings = !folder.recordings().ok()?.is_empty();
    has_recordings.then_some(folder)
}

/// The folder of the job that last wrote in `root`, if that is a folder of jobs.
pub fn newest_in(root: &Path) -> Option<JobFolder> {
    let newest = newest_first(root).into_iter().next()?;
    Some(JobFolder::at(&newest.path))
}

/// Reads one job from its folder, or from the folder that each of its nodes had.
pub fn read_folders(folders: &[JobFolder], signatures: &Signatures) -> Result<RecordedJob> {
    let mut job = RecordedJob::default();
    let mut tasks = BTreeMap::new();
    for folder in folders {
        let name = folder.path().display().to_string();
        let paths = folder.recordings();
        let paths = paths.with_context(|| format!("cannot read {name}"))?;
        for task in read_tasks(paths, signatures, &mut job.problems) {
            tasks.insert((task.recorded.start.id.clone(), task.number()), task);
        }
        job.folder.get_or_insert(name);
    }
    job.tasks = tasks.into_values().collect();
    let Some(first) = job.tasks.first() else {
        bail!("no recording can be read. {}", job.problems.join(" "));
    };
    let id = &first.recorded.start.id;
    ensure!(
        job.tasks.iter().all(|task| task.recorded.start.id == *id),
        "these recordings are of several jobs: give one job at a time"
    );
    Ok(job)
}

/// A job of this process's own task, and of the other tasks that its folder holds.
pub fn read_others(
    own: RecordedTask,
    folder: Option<&JobFolder>,
    signatures: &Signatures,
) -> RecordedJob {
    let mut job = RecordedJob::default();
    if let Some(folder) = folder {
        let mut paths = folder.recordings().unwrap_or_default();
        paths.remove(&own.number());
        job.tasks = read_tasks(paths, signatures, &mut job.problems);
        job.folder = Some(folder.path().display().to_string());
    }
    job.tasks.push(own);
    job.tasks.sort_by_key(RecordedTask::number);
    job
}

fn read_tasks(
    paths: BTreeMap<u32, PathBuf>,
    signatures: &Signatures,
    problems: &mut Vec<String>,
) -> Vec<RecordedTask> {
    let mut tasks = Vec::new();
    for path in paths.into_values() {
        let name = path.display();
        // This comes first, or a task that ends in between would seem to have been cut off.
        let is_running = is_being_written(&path);
        match read_file(&path, MOST_FILE_BYTES) {
            Ok((contents, unread_bytes)) => {
                let task = contents.into_task(is_running, signatures);
                if unread_bytes > 0 && task.state != TaskState::Running {
                    let amount = text::count(unread_bytes, "byte");
                    problems.push(format!("{name} ends in {amount} that cannot be read."));
                }
                tasks.push(task);
            }
            Err(error) => problems.push(format!("{name} cannot be read: {error}.")),
        }
    }
    tasks
}

/// The contents of a file's first bytes, and how many of those were no sound frame.
fn read_file(path: &Path, most_bytes: u64) -> Result<(Contents, usize)> {
    // A pipe would never open.
    ensure!(fs::metadata(path)?.is_file(), "it is not a plain file");
    let mut bytes = Vec::new();
    File::open(path)?.take(most_bytes).read_to_end(&mut bytes)?;
    let mut entries = Entries::of(&bytes)?;
    let mut contents = Contents::default();
    for entry in entries.by_ref() {
        contents.add(entry);
    }
    let has_start = contents.recorded.start.job.is_some();
    ensure!(has_start, "it ends before its first entry");
    Ok((contents, entries.unread_bytes()))
}

/// Whether a recording's writer is still there, as far as can be told from here.
///
/// On the writer's own machine its lock tells. Elsewhere a lock may not show, or may outlast a dead
/// node, so there it is the time since the file last changed.
pub fn is_being_written(path: &Path) -> bool {
    let start = match read_file(path, START_BYTES) {
        Ok((contents, _)) => contents.recorded.start,
        // Its writer may have only just made it.
        Err(_) if path.is_file() => RecordingStart::default(),
        Err(_) => return false,
    };
    let Ok(file) = File::open(path) else {
        return false;
    };
    if !start.boot_id.is_empty() && start.boot_id == boot_id() {
        match file.try_lock_shared() {
            Ok(()) => return false,
            Err(fs::TryLockError::WouldBlock) => return true,
            Err(fs::TryLockError::Error(_)) => {}
        }
    }
    let changed = file.metadata().and_then(|metadata| metadata.modified());
    let age = changed.map(|changed| changed.elapsed().unwrap_or_default());
    age.is_ok_and(|age| age < Pace::of(start.tasks).silence())
}
