//! Writes the reports of one job: one for each stall, and one at its end.

use std::sync::Arc;

use anyhow::Result;
use fleet_diagnosis::Report;
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use crate::cli::ReportOptions;
use crate::output::report_writer::ReportWriter;
use crate::output::say;

/// The way to standard error and to the files of `--output`. Each report replaces those files.
pub struct Reporter {
    options: ReportOptions,
    /// It is held while a report is written, so that a late one cannot replace a newer one.
    turn: Arc<Mutex<()>>,
}

impl Reporter {
    /// Warns now, and not after hours, if a file cannot be written. The job may have waited days
    /// for its nodes, so it runs all the same.
    pub fn open(options: &ReportOptions) -> Self {
        if let Err(error) = ReportWriter::open(options) {
            say(&format!("fleetctl: {error:#}. The job runs all the same."));
        }
        Self {
            options: options.clone(),
            turn: Arc::default(),
        }
    }

    /// Writes a report, on another thread, so that the job's signals are passed on meanwhile.
    pub async fn write(&self, report: Report) {
        self.write_with(report, ReportWriter::write_beside_job)
            .await;
    }

    /// The same, for a report that standard error has had already.
    pub async fn write_to_files(&self, report: Report) {
        self.write_with(report, ReportWriter::write_to_files).await;
    }

    async fn write_with(&self, report: Report, write: fn(ReportWriter, &Report) -> Result<()>) {
        let turn = self.turn.clone().lock_owned().await;
        let options = self.options.clone();
        let writing = spawn_blocking(move || {
            let _turn = turn;
            let writer = ReportWriter::open_unchecked(&options);
            if let Err(error) = writer.and_then(|writer| write(writer, &report)) {
                say(&format!("fleetctl: {error:#}"));
            }
        });
        writing.await.ok();
    }
}
