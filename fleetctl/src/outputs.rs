//! Where a report goes: standard output, and any number of files, each in its own format.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use fleet_diagnosis::Report;
use fleet_proto::{Notice, Progress};
use fleet_report::{Style, events};
use serde::Serialize;
use tempfile::NamedTempFile;

use crate::cli::{View, Views};
use crate::output::{print, say};

const IN_A_FILE: Style = Style {
    width: 120,
    colour: false,
};
const BETWEEN_PROGRESS_EVENTS: Duration = Duration::from_secs(5);

struct Target {
    view: View,
    path: PathBuf,
    /// Events go into it as they come.
    stream: Option<io::Result<File>>,
}

pub struct Outputs {
    pub stdout: View,
    files: Vec<Target>,
    last_progress: Option<Instant>,
}

/// `json` is the same report, with any fields that a newer coordinator gave it.
pub fn render(
    view: View,
    report: &Report,
    json: &impl Serialize,
    style: Style,
) -> io::Result<Vec<u8>> {
    Ok(match view {
        View::Text => fleet_report::text(report, style).into(),
        View::Json => fleet_report::json(json)?.into(),
        View::Jsonl => events::of_report(report).into(),
        View::Html => fleet_report::html::report(report)?.into(),
        View::Csv => fleet_report::csv(report)?,
        View::Markdown => fleet_report::markdown(report).into(),
        View::Junit => fleet_report::junit(report)?,
        View::Hostlist => {
            // It is made to be pasted into a command.
            let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.,[]".contains(c);
            let nodes = report.exclude.as_deref().unwrap_or("");
            if !nodes.chars().all(is_plain) || nodes.starts_with('-') {
                return Err(io::Error::other(
                    "a node's name cannot stand in a hostlist: see `exclude` in --format json",
                ));
            }
            report
                .exclude
                .iter()
                .flat_map(|nodes| format!("{nodes}\n").into_bytes())
                .collect()
        }
        View::Prometheus => {
            fleet_report::metrics::of_report(report, fleet_platform::unix_ms()).into()
        }
    })
}

/// It gets its name only once it is whole. node_exporter reads no file until then.
pub fn draft_beside(path: &Path) -> io::Result<NamedTempFile> {
    let folder = std::path::absolute(path)?.with_file_name("");
    let made = tempfile::Builder::new()
        .permissions(fs::Permissions::from_mode(0o666))
        .tempfile_in(folder);
    made.map_err(|error| error.kind().into())
}

/// A link, a pipe or a device is written through, and not replaced.
fn is_replaceable(path: &Path) -> bool {
    !fs::symlink_metadata(path).is_ok_and(|found| !found.is_file())
}

impl Target {
    fn parse(given: &Path, otherwise: View) -> Self {
        let named = |name: &str| View::from_str(name, true).ok();
        let prefixed = given
            .to_str()
            .and_then(|it| it.split_once('='))
            .and_then(|(name, path)| Some((named(name)?, path.into())));
        let by_extension = || {
            (
                given
                    .extension()
                    .and_then(|it| named(it.to_str()?))
                    .unwrap_or(otherwise),
                given.into(),
            )
        };
        let (view, path) = prefixed.unwrap_or_else(by_extension);
        Self {
            view,
            path,
            stream: None,
        }
    }

    fn check(&self) -> Result<()> {
        ensure!(
            self.path.file_name().is_some() && !self.path.is_dir(),
            "give a file's name"
        );
        Ok(if is_replaceable(&self.path) {
            draft_beside(&self.path).map(drop)
        } else {
            Ok(())
        }?)
    }

    fn append(&mut self, bytes: &[u8]) {
        let stream = self.stream.get_or_insert_with(|| File::create(&self.path));
        if let Ok(Err(error)) = stream.as_mut().map(|file| file.write_all(bytes)) {
            *stream = Err(error);
        }
    }

    fn finish(mut self, bytes: &[u8]) -> io::Result<()> {
        if self.stream.is_some() || !is_replaceable(&self.path) {
            self.append(bytes);
            return self.stream.transpose().map(drop);
        }
        let mut draft = draft_beside(&self.path)?;
        fs::metadata(&self.path).map_or(Ok(()), |old| {
            draft.as_file().set_permissions(old.permissions())
        })?;
        draft.write_all(bytes)?;
        Ok(draft.persist(&self.path).map(drop)?)
    }
}

impl Outputs {
    /// It fails now, and not after hours of testing, if a file cannot be written.
    pub fn open(views: &Views) -> Result<Self> {
        let mut stdout = views.format;
        let mut files = Vec::<Target>::new();
        for file in views
            .output
            .iter()
            .map(|given| Target::parse(given, views.format))
        {
            if file.path == Path::new("-") {
                stdout = file.view;
                continue;
            }
            file.check()
                .with_context(|| format!("cannot write {}", file.path.display()))?;
            ensure!(
                files.iter().all(|it| it.path != file.path),
                "--output names {} twice",
                file.path.display()
            );
            // Whoever asks for a page in a file does not want it on the screen too.
            if file.view == stdout && !matches!(stdout, View::Json | View::Jsonl) {
                stdout = View::Text;
            }
            files.push(file);
        }
        Ok(Self {
            stdout,
            files,
            last_progress: None,
        })
    }

    pub fn has_files(&self) -> bool {
        !self.files.is_empty()
    }

    pub fn progress(&mut self, progress: &Progress, news: &[Notice]) {
        let Some(run) = &progress.run else { return };
        let mut lines = if self.last_progress.is_none() {
            events::started(run)
        } else {
            String::new()
        };
        lines.extend(news.iter().map(|notice| events::notice(run, notice)));
        if self
            .last_progress
            .is_none_or(|last| last.elapsed() >= BETWEEN_PROGRESS_EVENTS)
        {
            self.last_progress = Some(Instant::now());
            lines.extend((!run.is_over()).then(|| events::progress(run, progress)));
        }
        self.files
            .iter_mut()
            .filter(|it| it.view == View::Jsonl)
            .for_each(|it| it.append(lines.as_bytes()));
        if self.stdout == View::Jsonl {
            print(&lines).ok();
        }
    }

    /// One that fails does not keep the others from being written.
    pub fn write_files(&mut self, report: &Report, json: &impl Serialize) -> Result<()> {
        let write = |file: Target| {
            let name = file.path.display().to_string();
            let outcome =
                render(file.view, report, json, IN_A_FILE).and_then(|bytes| file.finish(&bytes));
            outcome.err().map(|error| format!("{name}: {error}"))
        };
        let problems: Vec<_> = self.files.drain(..).filter_map(write).collect();
        if !problems.is_empty() {
            bail!("cannot write {}", problems.join(", or "));
        }
        Ok(())
    }

    /// Returns the exit status of the report's cause.
    pub fn report(mut self, report: &Report, json: &impl Serialize) -> Result<u8> {
        if report.simulated
            && self
                .files
                .iter()
                .map(|it| it.view)
                .chain([self.stdout])
                .any(|view| view == View::Hostlist)
        {
            say(fleet_report::SIMULATED);
        }
        let written = self.write_files(report, json);
        print(&render(self.stdout, report, json, Style::of_stdout())?)?;
        written.map(|()| report.cause.exit_status())
    }
}
