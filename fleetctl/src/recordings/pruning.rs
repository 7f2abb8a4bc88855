//! Removes old recordings.

use std::cmp::Reverse;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::folder::{FOLDER_PREFIX, task_of};

const MOST_JOBS: usize = 200;
const MOST_BYTES: u64 = 1 << 30;
const LONGEST_KEPT: Duration = Duration::from_secs(30 * 24 * 3600);
/// A job whose files have changed within this time may still be running, and is never removed.
const RECENT: Duration = Duration::from_secs(3600);

/// The extensions of the files that `record` makes, besides `activity`.
const EXTENSIONS: [&str; 4] = ["recording", "draft", "standing", "claim"];

/// One job's folder.
pub(super) struct StoredJob {
    pub(super) path: PathBuf,
    /// Only those that `record` made.
    files: Vec<PathBuf>,
    bytes: u64,
    changed: SystemTime,
}

/// Removes the recordings in `root` that are too old, and the oldest of too many or too large ones.
/// It touches no file that `record` did not make.
pub fn prune(root: &Path, now: SystemTime) {
    let mut bytes_so_far = 0;
    for (newer_jobs, mut job) in newest_first(root).into_iter().enumerate() {
        bytes_so_far += job.bytes;
        let age = now.duration_since(job.changed).unwrap_or_default();
        let is_surplus = newer_jobs >= MOST_JOBS || bytes_so_far > MOST_BYTES;
        if age > LONGEST_KEPT || (is_surplus && age > RECENT) {
            // The recordings go last, so that a folder which is left half done is found again.
            job.files.sort_by_key(|file| task_of(file));
            for file in job.files {
                fs::remove_file(file).ok();
            }
            fs::remove_dir(job.path).ok();
        }
    }
}

/// The jobs' folders in `root`, by when they last changed.
pub(super) fn newest_first(root: &Path) -> Vec<StoredJob> {
    let mut jobs = Vec::new();
    for entry in fs::read_dir(root).into_iter().flatten().flatten() {
        let has_prefix = entry
            .file_name()
            .to_string_lossy()
            .starts_with(FOLDER_PREFIX);
        if has_prefix && entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            jobs.extend(stored_job(entry.path()));
        }
    }
    jobs.sort_by_key(|job| Reverse(job.changed));
    jobs
}

/// It is `None` for a folder that holds no recording.
fn stored_job(path: PathBuf) -> Option<StoredJob> {
    let mut job = StoredJob {
        path,
        files: Vec::new(),
        bytes: 0,
        changed: SystemTime::UNIX_EPOCH,
    };
    for entry in fs::read_dir(&job.path).ok()?.flatten() {
        let file = entry.path();
        if is_ours(&file)
            && let Ok(metadata) = entry.metadata()
        {
            job.bytes += metadata.len();
            job.changed = job.changed.max(metadata.modified().ok()?);
            job.files.push(file);
        }
    }
    let has_recording = job.files.iter().any(|file| task_of(file).is_some());
    has_recording.then_some(job)
}

fn is_ours(file: &Path) -> bool {
    match file.extension() {
        Some(extension) => EXTENSIONS.iter().any(|ours| extension == *ours),
        None => file.ends_with("activity"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: Duration = Duration::from_secs(24 * 3600);

    /// Makes a file of that age and size, with no blocks on disk.
    fn plant(root: &Path, name: &str, age: Duration, bytes: u64) -> PathBuf {
        let path = root.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let file = fs::File::create(&path).unwrap();
        file.set_len(bytes).unwrap();
        file.set_modified(SystemTime::now() - age).unwrap();
        path
    }

    #[test]
    fn old_recordings_go_and_other_files_stay() {
        let root = tempfile::tempdir().unwrap();
        let plant = |name, days| plant(root.path(), name, DAY * days, 1);
        let kept = [
            plant("job-new/task-0.recording", 29),
            plant("job-noted/notes.txt", 40),
            plant("job-of-the-user/activity", 40),
            plant("saved/task-0.recording", 40),
        ];
        let removed = plant("job-noted/task-0.recording", 31);
        plant("job-old/task-0.recording", 31);
        plant("job-old/activity", 31);
        prune(root.path(), SystemTime::now());
        assert!(kept.iter().all(|path| path.exists()));
        assert!(!removed.exists());
        assert!(!root.path().join("job-old").exists());
    }

    #[test]
    fn the_oldest_of_too_many_go_unless_they_may_be_running() {
        let root = tempfile::tempdir().unwrap();
        let plant = |name: &str, age, bytes| plant(root.path(), name, age, bytes);
        let oldest = plant("job-oldest/task-0.recording", DAY * 2, 1);
        for job in 0..MOST_JOBS {
            plant(&format!("job-{job}/task-0.recording"), DAY, 1);
        }
        prune(root.path(), SystemTime::now());
        assert!(!oldest.exists());
        assert_eq!(newest_first(root.path()).len(), MOST_JOBS);

        let huge = plant("job-huge/task-0.recording", Duration::ZERO, MOST_BYTES + 1);
        prune(root.path(), SystemTime::now());
        assert!(huge.exists());
        assert_eq!(newest_first(root.path()).len(), 1);
    }
}
