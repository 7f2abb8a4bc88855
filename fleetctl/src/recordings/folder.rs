//! The folder of one job: its files' names, and the small files through which its tasks agree.
//!
//! | File | Holds |
//! |---|---|
//! | `task-N.recording` | The task's recording |
//! | `task-N.standing` | Whether the task runs, has stalled or has ended |
//! | `activity` | A number that any task replaces when its job has printed. A step has only one |
//! | `TOPIC.claim` | Nothing at first. The task that made it writes the report, and then its word |
//!
//! No task leads, so any node may die. The small files are overwritten in place and opened anew for
//! each look. NFS then shows every change at once, and a full disk does not refuse them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use fleet_platform::{create_new_private, create_private_file, create_private_folder, sync_folder};

/// What the name of every job's folder starts with.
pub(super) const FOLDER_PREFIX: &str = "job-";
/// A task that runs `record` more often than this gets no more folders.
const MOST_RECORDS_OF_A_TASK: u32 = 10_000;

/// The folder of one job.
#[derive(Clone)]
pub struct JobFolder {
    path: PathBuf,
    /// It is in the step's first folder. Tasks that record different numbers of commands are not
    /// all in one folder, and must still know that the step prints.
    activity_path: PathBuf,
}

/// A task's place in a job's folder.
pub struct Membership {
    /// The folder.
    pub folder: JobFolder,
    /// The task's recording, still empty, and its path.
    pub file: (File, PathBuf),
    /// The folder was not there when this task came.
    pub is_first: bool,
}

/// What a task tells the others about itself.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standing {
    /// Its job runs.
    Running,
    /// Its recording has what it gathered when the job stalled, with `activity` at this number.
    Stalled(u64),
    /// Its recording has its end.
    Ended,
}

/// Something that one task reports for all.
#[derive(Clone, Copy)]
pub enum Topic {
    /// The stall with `activity` at this number.
    Stall(u64),
    /// The job's end. Any task that fails takes this claim, so that none that passes reports.
    End,
    /// The job's failure.
    Failure,
    /// A fault of the hardware on one node, which [`Topic::fault_on`] gives.
    Fault(u32),
}

impl Topic {
    /// The topic of this node's faults. The name is hashed, since it becomes part of a file's name.
    pub fn fault_on(node: &str) -> Self {
        Self::Fault(crc32fast::hash(node.as_bytes()))
    }
}

/// What came of trying to be the task that reports.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Claim {
    /// This task reports.
    Won,
    /// Another does.
    Lost,
}

/// What the task that has reported tells the others.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Word {
    /// The report is out.
    Reported = 1,
    /// The report is out, and each task is to end its job.
    EndTheJob = 2,
}

/// A kind and a number, which is all that a small file holds.
type Note = (u8, u64);

impl JobFolder {
    /// A folder that exists.
    pub fn at(path: &Path) -> Self {
        Self {
            path: path.into(),
            activity_path: path.join("activity"),
        }
    }

    /// Makes a task's files in the folder that is named for `job`. A task that records several
    /// commands in turn gets the next folder for each, and so does every other task of its step.
    pub fn join(root: &Path, job: &str, task: u32) -> io::Result<Membership> {
        let mut folder = Self::at(&root.join(format!("{FOLDER_PREFIX}{job}")));
        for turn in 1..=MOST_RECORDS_OF_A_TASK {
            if turn > 1 {
                folder.path = root.join(format!("{FOLDER_PREFIX}{job}+{turn}"));
            }
            let is_first = !folder.path.exists();
            create_private_folder(&folder.path)?;
            let path = folder.recording(task);
            let file = match create_new_private(&path) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => continue,
                created => created?,
            };
            // Some file systems have no locks, and some cannot sync a folder.
            file.try_lock().ok();
            sync_folder(&folder.path).ok();
            sync_folder(root).ok();
            return Ok(Membership {
                folder,
                file: (file, path),
                is_first,
            });
        }
        Err(io::Error::other("this task has made too many recordings"))
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The path of a task's recording.
    pub fn recording(&self, task: u32) -> PathBuf {
        self.path.join(format!("task-{task}.recording"))
    }

    /// The recordings that are there, by task.
    pub fn recordings(&self) -> io::Result<BTreeMap<u32, PathBuf>> {
        let mut found = BTreeMap::new();
        for entry in fs::read_dir(&self.path)? {
            let path = entry?.path();
            if let Some(task) = task_of(&path) {
                found.insert(task, path);
            }
        }
        Ok(found)
    }

    /// Tells the other tasks how this one stands.
    pub fn set_standing(&self, task: u32, standing: Standing) -> io::Result<()> {
        let note = match standing {
            Standing::Running => (0, 0),
            Standing::Stalled(activity) => (1, activity),
            Standing::Ended => (2, 0),
        };
        write_note(&self.standing_path(task), note)
    }

    /// How a task stands. One that has not said counts as running.
    pub fn standing(&self, task: u32) -> Standing {
        match read_note(&self.standing_path(task)) {
            Some((1, activity)) => Standing::Stalled(activity),
            Some((2, _)) => Standing::Ended,
            _ => Standing::Running,
        }
    }

    /// Tells the other tasks that the job is not quiet.
    pub fn show_activity(&self) -> io::Result<()> {
        write_note(&self.activity_path, (0, fastrand::u64(..)))
    }

    /// A number that changes whenever any task shows activity.
    pub fn activity(&self) -> Option<u64> {
        let (_kind, number) = read_note(&self.activity_path)?;
        Some(number)
    }

    /// Tries to be the one task that reports on a topic.
    pub fn claim(&self, topic: Topic) -> io::Result<Claim> {
        match create_new_private(&self.claim_path(topic)) {
            Ok(_) => Ok(Claim::Won),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(Claim::Lost),
            Err(error) => Err(error),
        }
    }

    /// Gives the word on a topic that this task has claimed.
    pub fn give_word(&self, topic: Topic, word: Word) -> io::Result<()> {
        write_note(&self.claim_path(topic), (word as u8, 0))
    }

    /// The word on a topic, once it has been given.
    pub fn word(&self, topic: Topic) -> Option<Word> {
        let (kind, _number) = read_note(&self.claim_path(topic))?;
        let words = [Word::Reported, Word::EndTheJob];
        words.into_iter().find(|&word| word as u8 == kind)
    }

    /// Removes the claim on a topic that is over, so that claims do not pile up.
    pub fn forget(&self, topic: Topic) {
        fs::remove_file(self.claim_path(topic)).ok();
    }

    fn standing_path(&self, task: u32) -> PathBuf {
        self.path.join(format!("task-{task}.standing"))
    }

    fn claim_path(&self, topic: Topic) -> PathBuf {
        self.path.join(match topic {
            Topic::Stall(activity) => format!("stall-{activity:016x}.claim"),
            Topic::End => "end.claim".into(),
            Topic::Failure => "failure.claim".into(),
            Topic::Fault(node) => format!("fault-{node:08x}.claim"),
        })
    }
}

/// The task whose recording has this path, if it is that of a recording.
pub(super) fn task_of(path: &Path) -> Option<u32> {
    let name = path.file_name()?.to_str()?;
    let number = name.strip_prefix("task-")?.strip_suffix(".recording")?;
    number.parse().ok()
}

fn write_note(path: &Path, (kind, number): Note) -> io::Result<()> {
    let open = || File::options().write(true).open(path);
    let mut file = open().or_else(|_| create_private_file(path).and_then(|()| open()))?;
    let mut bytes = vec![kind];
    bytes.extend(number.to_le_bytes());
    file.write_all(&bytes)
}

fn read_note(path: &Path) -> Option<Note> {
    let mut bytes = [0; 9];
    File::open(path).ok()?.read_exact(&mut bytes).ok()?;
    let [kind, number @ ..] = bytes;
    Some((kind, u64::from_le_bytes(number)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tasks_of_a_step_meet_in_one_folder_for_each_command_that_they_record() {
        let root = tempfile::tempdir().unwrap();
        let join = |task| JobFolder::join(root.path(), "7.0", task).unwrap().folder;
        let first_of_0 = join(0);
        let second_of_0 = join(0);
        assert_eq!(join(1).path, first_of_0.path);
        assert_eq!(join(1).path, second_of_0.path);
        assert_ne!(first_of_0.path, second_of_0.path);
        assert!(first_of_0.recordings().unwrap().into_keys().eq([0, 1]));
    }

    #[test]
    fn a_task_that_is_a_command_ahead_still_shows_the_others_that_it_prints() {
        let root = tempfile::tempdir().unwrap();
        let join = |task| JobFolder::join(root.path(), "7.0", task).unwrap().folder;
        let behind = join(1);
        join(0);
        let ahead = join(0);
        let before = behind.activity();
        ahead.show_activity().unwrap();
        assert_ne!(behind.activity(), before);
    }

    #[test]
    fn one_task_wins_each_claim_and_the_others_hear_its_word() {
        let root = tempfile::tempdir().unwrap();
        let folder = JobFolder::at(root.path());
        let stall = Topic::Stall(5);
        assert_eq!(folder.claim(stall).unwrap(), Claim::Won);
        assert_eq!(folder.claim(stall).unwrap(), Claim::Lost);
        assert_eq!(folder.claim(Topic::Stall(6)).unwrap(), Claim::Won);
        assert_eq!(folder.word(stall), None);
        folder.give_word(stall, Word::EndTheJob).unwrap();
        assert_eq!(folder.word(stall), Some(Word::EndTheJob));
        assert_eq!(folder.word(Topic::End), None);
    }
}
