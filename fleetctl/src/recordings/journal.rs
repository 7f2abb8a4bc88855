//! One task's recording while it is being made: whole in memory, and copied to a file.
//!
//! A thread of its own writes the file, so that a slow, full or hung disk holds up nothing else.

use std::cell::{Ref, RefCell};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::mpsc;

use fleet_agent::Stream;
use fleet_platform::{create_new_private, sync_folder, unix_ms};
use fleet_proto::recording_entry::News;
use fleet_proto::{PrintedPiece, RecordingEntry, RecordingStart};
use tokio::sync::oneshot;

use super::contents::Contents;
use super::format::{header, push_frame};

/// Once this much has been appended, the file is written anew without what is no longer kept.
const MOST_APPENDED_BYTES: usize = 8 << 20;

/// A task's recording. The loops that follow one job share it.
pub struct Journal {
    state: RefCell<State>,
    /// It is `None` if there is no file.
    writer: Option<mpsc::Sender<Request>>,
}

#[derive(Default)]
struct State {
    contents: Contents,
    /// The frames since the last save, but for the output.
    unsaved: Vec<u8>,
    printed_bytes: u64,
    /// How much had been printed at the last save.
    saved_printed_bytes: u64,
    appended_bytes: usize,
    /// The file has a gap or is too long, so appending will not do.
    needs_rewrite: bool,
}

enum Change {
    Append(Vec<u8>),
    Rewrite(Vec<u8>),
}

struct Request {
    change: Change,
    done: oneshot::Sender<io::Result<()>>,
}

impl Journal {
    /// Starts a recording. `file` is the task's empty file and its path, if it could be made.
    pub fn start(start: RecordingStart, file: Option<(File, PathBuf)>) -> Self {
        let state = State {
            unsaved: header(),
            ..State::default()
        };
        let journal = Self {
            state: RefCell::new(state),
            writer: file.and_then(|(file, path)| Writer::start(file, path).ok()),
        };
        journal.add(News::Start(start));
        journal
    }

    /// All that is kept so far. Do not hold it across an `await`.
    pub fn contents(&self) -> Ref<'_, Contents> {
        Ref::map(self.state.borrow(), |state| &state.contents)
    }

    /// How much the job has printed so far.
    pub fn printed_bytes(&self) -> u64 {
        self.state.borrow().printed_bytes
    }

    /// Adds an entry.
    pub fn add(&self, news: News) {
        self.state.borrow_mut().add(Some(news));
    }

    /// Adds an entry that only shows that the task is still there.
    pub fn add_heartbeat(&self) {
        self.state.borrow_mut().add(None);
    }

    /// Adds a piece of output. Only what is still kept at the next save goes to disk.
    pub fn add_output(&self, stream: Stream, bytes: Vec<u8>) {
        let mut state = self.state.borrow_mut();
        let offset = state.printed_bytes;
        state.printed_bytes += bytes.len() as u64;
        state.contents.output.add(PrintedPiece {
            offset,
            is_stderr: stream == Stream::Err,
            bytes,
        });
    }

    /// Waits until all that has been added is on disk. It is safe to cancel.
    pub async fn save(&self) -> io::Result<()> {
        let Some(writer) = &self.writer else {
            return Ok(());
        };
        let change = self.state.borrow_mut().take_change();
        let (done, outcome) = oneshot::channel();
        writer.send(Request { change, done }).ok();
        let outcome = outcome.await.map_err(io::Error::other).flatten();
        if outcome.is_err() {
            self.state.borrow_mut().needs_rewrite = true;
        }
        outcome
    }
}

impl State {
    fn add(&mut self, news: Option<News>) {
        let entry = RecordingEntry {
            unix_ms: unix_ms(),
            news,
        };
        push_frame(&mut self.unsaved, &entry);
        self.contents.add(entry);
        if self.appended_bytes + self.unsaved.len() > MOST_APPENDED_BYTES {
            self.unsaved.clear();
            self.needs_rewrite = true;
        }
    }

    /// What brings the file up to date.
    fn take_change(&mut self) -> Change {
        let mut bytes = std::mem::take(&mut self.unsaved);
        let saved_up_to = std::mem::replace(&mut self.saved_printed_bytes, self.printed_bytes);
        let pieces = self.contents.output.pieces();
        for piece in pieces.filter(|piece| piece.offset >= saved_up_to) {
            let entry = RecordingEntry {
                unix_ms: unix_ms(),
                news: Some(News::Printed(piece.clone())),
            };
            push_frame(&mut bytes, &entry);
        }
        self.appended_bytes += bytes.len();
        if !self.needs_rewrite && self.appended_bytes <= MOST_APPENDED_BYTES {
            return Change::Append(bytes);
        }

        self.needs_rewrite = false;
        self.appended_bytes = 0;
        let mut whole = header();
        for entry in self.contents.entries() {
            push_frame(&mut whole, &entry);
        }
        Change::Rewrite(whole)
    }
}

/// The owner of the file. It keeps the file locked, which tells readers that the task is alive.
struct Writer {
    file: File,
    path: PathBuf,
    /// A write has failed, so whatever was appended would follow a torn frame.
    has_gap: bool,
}

impl Writer {
    fn start(file: File, path: PathBuf) -> io::Result<mpsc::Sender<Request>> {
        let (sender, requests) = mpsc::channel::<Request>();
        let mut writer = Self {
            file,
            path,
            has_gap: false,
        };
        std::thread::Builder::new().spawn(move || {
            for request in requests {
                let outcome = match request.change {
                    Change::Append(bytes) => writer.append(&bytes),
                    Change::Rewrite(bytes) => writer.rewrite(&bytes),
                };
                writer.has_gap = outcome.is_err();
                request.done.send(outcome).ok();
            }
        })?;
        Ok(sender)
    }

    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        if self.has_gap {
            return Err(io::Error::other("an earlier write failed"));
        }
        if bytes.is_empty() {
            return Ok(());
        }
        self.file.write_all(bytes)?;
        self.file.sync_data()
    }

    /// The old file stays until the new one is whole.
    fn rewrite(&mut self, bytes: &[u8]) -> io::Result<()> {
        let draft_path = self.path.with_extension("draft");
        let mut draft = create_new_private(&draft_path)?;
        // Some file systems have no locks.
        draft.try_lock().ok();
        let replaced = draft
            .write_all(bytes)
            .and_then(|()| draft.sync_data())
            .and_then(|()| fs::rename(&draft_path, &self.path));
        if replaced.is_err() {
            fs::remove_file(&draft_path).ok();
            return replaced;
        }
        self.file = draft;
        self.path.parent().map_or(Ok(()), sync_folder)
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use fastrand::Rng;
    use fleet_proto::observation::Fact;
    use fleet_proto::{Clue, Observation, Stall};

    use super::super::format::Entries;
    use super::*;

    fn journal_in(path: &Path, tasks: u32) -> Journal {
        let start = RecordingStart {
            tasks,
            ..RecordingStart::default()
        };
        let file = create_new_private(path).unwrap();
        Journal::start(start, Some((file, path.into())))
    }

    fn read_back(path: &Path) -> Contents {
        let mut contents = Contents::default();
        for entry in Entries::of(&fs::read(path).unwrap()).unwrap() {
            contents.add(entry);
        }
        contents
    }

    fn clue(text: String) -> News {
        let clue = Clue {
            text,
            ..Clue::default()
        };
        News::Observation(Observation {
            fact: Some(Fact::Clue(clue)),
            ..Observation::default()
        })
    }

    #[tokio::test]
    async fn the_file_stays_bounded_and_gives_what_memory_holds() {
        for seed in 0..3 {
            let mut dice = Rng::with_seed(seed);
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("task");
            let journal = journal_in(&path, 10_000);
            for step in 0..1500 {
                match dice.u8(..40) {
                    0 => journal.save().await.unwrap(),
                    1 => journal.add(News::Stall(Stall::default())),
                    2 => journal.add(News::WokeUnixMs(step)),
                    3..25 => journal.add(clue(format!("{step:<20000}"))),
                    _ => journal.add_output(Stream::Out, vec![b'x'; dice.usize(1..30_000)]),
                }
                let length = fs::metadata(&path).unwrap().len();
                assert!(length < 9 << 20, "seed {seed}: {length}");
            }
            journal.save().await.unwrap();

            let on_disk = read_back(&path);
            let in_memory = journal.contents();
            assert_eq!(on_disk.recorded.stall, in_memory.recorded.stall);
            assert!(on_disk.recorded.observations == in_memory.recorded.observations);
            let is_on_disk = |piece| on_disk.output.pieces().any(|other| other == piece);
            assert!(in_memory.output.pieces().all(is_on_disk), "seed {seed}");
        }
    }

    #[tokio::test]
    async fn a_failed_write_is_made_good_by_the_next_save() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("task");
        let full_disk = File::options().write(true).open("/dev/full").unwrap();
        let journal = Journal::start(RecordingStart::default(), Some((full_disk, path.clone())));
        journal.add(clue("before".into()));
        assert!(journal.save().await.is_err());
        journal.add(clue("after".into()));
        journal.save().await.unwrap();
        assert_eq!(read_back(&path).recorded.observations.len(), 2);
    }
}
