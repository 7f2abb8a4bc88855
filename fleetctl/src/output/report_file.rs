//! One file that `--output` names.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use fleet_platform::folders::draft_beside;

use crate::cli::ReportFormat;

/// A file that a report is to be written to.
pub struct ReportFile {
    /// The format of what it is to hold.
    pub format: ReportFormat,
    /// Its path, without any `FORMAT=` before it.
    pub path: PathBuf,
    /// The open file once anything has been appended, or the first error in doing that.
    appending: Option<io::Result<File>>,
}

impl ReportFile {
    /// Reads `FORMAT=FILE` or `FILE`. If neither a prefix nor the extension names a format, the
    /// file gets `default_format`.
    pub fn parse(argument: &Path, default_format: ReportFormat) -> Self {
        if let Some(text) = argument.to_str()
            && let Some((prefix, path)) = text.split_once('=')
            && let Some(format) = format_named(prefix)
        {
            return Self::new(format, Path::new(path));
        }
        let format = format_by_extension(argument).unwrap_or(default_format);
        Self::new(format, argument)
    }

    fn new(format: ReportFormat, path: &Path) -> Self {
        Self {
            format,
            path: path.into(),
            appending: None,
        }
    }

    /// Checks that the file could be written, and leaves it as it is.
    pub fn check(&self) -> Result<()> {
        ensure!(
            self.path.file_name().is_some() && !self.path.is_dir(),
            "give a file's name"
        );
        if self.can_be_replaced() {
            draft_beside(&self.path)?;
        }
        Ok(())
    }

    /// Writes at once, so that a reader can follow the file. [`Self::finish`] gives any error.
    pub fn append(&mut self, bytes: &[u8]) {
        let appending = self
            .appending
            .get_or_insert_with(|| File::create(&self.path));
        if let Ok(file) = appending
            && let Err(error) = file.write_all(bytes)
        {
            *appending = Err(error);
        }
    }

    /// Writes the report, after whatever has been appended.
    pub fn finish(self, bytes: &[u8]) -> io::Result<()> {
        match self.appending {
            Some(file) => file?.write_all(bytes),
            None if self.can_be_replaced() => self.replace_with(bytes),
            None => fs::write(&self.path, bytes),
        }
    }

    /// Replaces the file in one step, so that a reader such as node_exporter never sees half of it.
    fn replace_with(&self, bytes: &[u8]) -> io::Result<()> {
        let mut draft = draft_beside(&self.path)?;
        if let Ok(old) = fs::metadata(&self.path) {
            draft.as_file().set_permissions(old.permissions())?;
        }
        draft.write_all(bytes)?;
        draft.persist(&self.path)?;
        Ok(())
    }

    /// A link, a pipe or a device has to be written through, and not replaced.
    fn can_be_replaced(&self) -> bool {
        match fs::symlink_metadata(&self.path) {
            Ok(existing) => existing.is_file(),
            Err(_) => true,
        }
    }
}

/// The Open Compute output is JSON lines too, and `run.ocp.jsonl` is meant as that.
fn format_by_extension(path: &Path) -> Option<ReportFormat> {
    let of_last = |path: &Path| format_named(path.extension()?.to_str()?);
    let format = of_last(path)?;
    let before_it = of_last(Path::new(path.file_stem()?));
    match before_it {
        Some(ReportFormat::Ocp) if format.is_json() => before_it,
        _ => Some(format),
    }
}

fn format_named(name: &str) -> Option<ReportFormat> {
    let ignore_case = true;
    ReportFormat::from_str(name, ignore_case).ok()
}
