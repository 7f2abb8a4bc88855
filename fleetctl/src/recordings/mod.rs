//! What `record` keeps on disk, and how the tasks of one step meet there.
//!
//! A job has one folder. Each of its tasks appends to a file of its own there (`journal`), in
//! frames that a crash can cut short but not confuse (`format`). A task's entries add up to its
//! `contents`, both in the process that writes them and in one that reads them later (`reading`).

mod contents;
mod folder;
mod format;
mod journal;
mod kept_output;
mod pace;
mod pruning;
mod reading;

pub use folder::{Claim, JobFolder, Membership, Standing, Topic, Word};
pub use journal::Journal;
pub use pace::Pace;
pub use pruning::prune;
pub use reading::{is_being_written, job_folder_at, newest_in, read_folders, read_others};
