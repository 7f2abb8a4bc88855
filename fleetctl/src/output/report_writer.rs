//! Writes a report to standard output and to any number of files, each in its own format.

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fleet_diagnosis::{Cause, Report};
use fleet_platform::unix_ms;
use fleet_proto::{Notice, Progress};
use fleet_report::{Style, events};
use serde::Serialize;

use super::report_file::ReportFile;
use super::streams::{print, say};
use crate::cli::{ReportFormat, ReportOptions};

const FILE_STYLE: Style = Style {
    width: 120,
    colour: false,
};
const STDERR_STYLE: Style = Style {
    width: 100,
    colour: false,
};
const PROGRESS_EVENT_INTERVAL: Duration = Duration::from_secs(5);

/// The places that one command's report goes to.
///
/// Its methods take the report twice. `json` is the report as the coordinator sent it, with any
/// fields that this version does not know. A command that made the report itself passes that.
pub struct ReportWriter {
    stdout_format: ReportFormat,
    files: Vec<ReportFile>,
    /// When the last progress event was due. It is `None` until the first update.
    last_progress_event: Option<Instant>,
}

impl ReportWriter {
    /// Fails now, and not after hours of testing, if a file cannot be written.
    pub fn open(options: &ReportOptions) -> Result<Self> {
        let writer = Self::open_unchecked(options)?;
        for file in &writer.files {
            file.check()
                .with_context(|| format!("cannot write {}", file.path.display()))?;
        }
        Ok(writer)
    }

    /// For a report that is ready now, which a file that cannot be written must not hold back.
    pub fn open_unchecked(options: &ReportOptions) -> Result<Self> {
        let mut stdout_format = options.format;
        let mut files = Vec::<ReportFile>::new();
        for argument in &options.output {
            let file = ReportFile::parse(argument, options.format);
            if file.path == Path::new("-") {
                stdout_format = file.format;
                continue;
            }
            let name = file.path.display();
            let is_repeated = files.iter().any(|earlier| earlier.path == file.path);
            ensure!(!is_repeated, "--output names {name} twice");
            // Whoever asks for a page in a file does not want its source on the screen too.
            if file.format == stdout_format && !stdout_format.is_json() {
                stdout_format = ReportFormat::Text;
            }
            files.push(file);
        }
        Ok(Self {
            stdout_format,
            files,
            last_progress_event: None,
        })
    }

    /// Writes the events of a run in progress to each output that takes JSON lines.
    pub fn write_events(&mut self, progress: &Progress, new_notices: &[Notice]) {
        let Some(run) = &progress.run else { return };
        let now_ms = unix_ms();
        let mut lines = String::new();
        if self.last_progress_event.is_none() {
            lines += &events::start_line(run, now_ms);
        }
        for notice in new_notices {
            lines += &events::notice_line(run, notice, now_ms);
        }
        let is_due = self
            .last_progress_event
            .is_none_or(|last| last.elapsed() >= PROGRESS_EVENT_INTERVAL);
        if is_due {
            self.last_progress_event = Some(Instant::now());
            if !run.is_over() {
                lines += &events::progress_line(run, progress, now_ms);
            }
        }
        for file in &mut self.files {
            if file.format == ReportFormat::Jsonl {
                file.append(lines.as_bytes());
            }
        }
        if self.stdout_format == ReportFormat::Jsonl {
            print(&lines).ok();
        }
    }

    /// Writes the report everywhere, and returns the exit status of its cause.
    pub fn write(self, report: &Report, json: &impl Serialize) -> Result<ExitCode> {
        // Every other format has a place to say this itself.
        if report.simulated && self.has_format(ReportFormat::Hostlist) {
            say(fleet_report::SIMULATED);
        }
        let written = write_files(self.files, report, json);
        let shown = render(self.stdout_format, report, json, Style::of_stdout())?;
        print(shown)?;
        written?;
        Ok(report.cause.exit_status().into())
    }

    /// Writes the report of a job that owns standard output. Besides the files, it goes to standard
    /// error, and only if the job failed.
    pub fn write_beside_job(self, report: &Report) -> Result<()> {
        let format = if self.files.is_empty() {
            self.stdout_format
        } else {
            ReportFormat::Text
        };
        let written = write_files(self.files, report, report);
        if report.cause != Cause::None {
            let mut shown = b"\n".to_vec();
            shown.extend(render(format, report, report, STDERR_STYLE)?);
            io::stderr().write_all(&shown)?;
        }
        written
    }

    /// Writes the report to the files alone.
    pub fn write_to_files(self, report: &Report) -> Result<()> {
        write_files(self.files, report, report)
    }

    fn has_format(&self, format: ReportFormat) -> bool {
        self.stdout_format == format || self.files.iter().any(|file| file.format == format)
    }
}

/// A file that cannot be written does not keep the others from being written.
fn write_files(files: Vec<ReportFile>, report: &Report, json: &impl Serialize) -> Result<()> {
    let mut problems = Vec::new();
    for file in files {
        let path = file.path.clone();
        let rendered = render(file.format, report, json, FILE_STYLE);
        if let Err(error) = rendered.and_then(|bytes| file.finish(&bytes)) {
            problems.push(format!("{}: {error}", path.display()));
        }
    }
    ensure!(
        problems.is_empty(),
        "cannot write {}",
        problems.join(", or ")
    );
    Ok(())
}

fn render(
    format: ReportFormat,
    report: &Report,
    json: &impl Serialize,
    style: Style,
) -> io::Result<Vec<u8>> {
    Ok(match format {
        ReportFormat::Text => fleet_report::text(report, style).into(),
        ReportFormat::Json => fleet_report::json(json)?.into(),
        ReportFormat::Jsonl => events::report_lines(report, unix_ms()).into(),
        ReportFormat::Html => fleet_report::html::report(report)?.into(),
        ReportFormat::Csv => fleet_report::csv(report)?,
        ReportFormat::Markdown => fleet_report::markdown(report).into(),
        ReportFormat::Junit => fleet_report::junit(report)?,
        ReportFormat::Ocp => fleet_report::ocp(report, unix_ms()).into(),
        ReportFormat::Hostlist => excluded_nodes(report)?.into(),
        ReportFormat::Prometheus => fleet_report::metrics::of_report(report, unix_ms()).into(),
    })
}

/// The nodes to keep jobs off. This is made to be pasted into a command, so it must hold nothing
/// that a shell would run or that a program would take for a flag.
fn excluded_nodes(report: &Report) -> io::Result<String> {
    let Some(hostlist) = &report.exclude else {
        return Ok(String::new());
    };
    let is_safe = |c: char| c.is_ascii_alphanumeric() || "-_.,[]".contains(c);
    if !hostlist.chars().all(is_safe) || hostlist.starts_with('-') {
        return Err(io::Error::other(
            "a node's name is not safe to print in a hostlist: see `exclude` in --format json",
        ));
    }
    Ok(format!("{hostlist}\n"))
}
