//! Judges what `record` left on disk, when triage is given that.

use std::path::PathBuf;

use anyhow::Result;
use fleet_diagnosis::{Meanings, Report, judge_recording};
use fleet_logs::Signatures;

use super::log_files;
use crate::output::say;
use crate::recordings::{self, JobFolder};

/// The paths that the user named, if any of them stands for a job's recordings.
pub struct RecordedPaths {
    folders: Vec<JobFolder>,
    /// These are read as further logs of that job.
    other_paths: Vec<PathBuf>,
}

impl RecordedPaths {
    /// Gives `None` if all the paths are ordinary logs.
    pub fn among(paths: &[PathBuf]) -> Option<Self> {
        let mut folders = Vec::new();
        let mut other_paths = Vec::new();
        for path in paths {
            if let Some(folder) = recordings::job_folder_at(path) {
                folders.push(folder);
            } else if let Some(newest) = recordings::newest_in(path) {
                say(&format!(
                    "The newest recording there is {}.",
                    newest.path().display()
                ));
                folders.push(newest);
            } else {
                other_paths.push(path.clone());
            }
        }
        (!folders.is_empty()).then_some(Self {
            folders,
            other_paths,
        })
    }

    /// The report that `record` gave, or would have given.
    pub fn judge(&self, meanings: &Meanings, signatures: &Signatures) -> Result<Report> {
        let job = recordings::read_folders(&self.folders, signatures)?;
        let other_logs = log_files::read_all(&self.other_paths, signatures)?;
        Ok(judge_recording(meanings, &job, other_logs).report)
    }
}
