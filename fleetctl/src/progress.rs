//! A run's progress on stderr: redrawn in place on a terminal, and as plain lines in a pipe.

use std::time::{Duration, Instant};

use fleet_proto::text::{count, duration, printable};
use fleet_proto::{DeviceProgress, Progress, run};
use indicatif::{ProgressBar, ProgressStyle};

use crate::output::say;
use crate::outputs::Outputs;

/// Lines in a pipe start this far apart, and spread out as a run grows long.
const FIRST_LINE_INTERVAL: Duration = Duration::from_secs(10);
const LONGEST_LINE_INTERVAL: Duration = Duration::from_secs(300);

pub struct Display {
    bar: ProgressBar,
    last_notice: u64,
    next_line: Instant,
}

impl Display {
    pub fn new() -> Self {
        let style = ProgressStyle::with_template("[{bar:16}] {msg}")
            .unwrap_or_else(|_| ProgressStyle::default_bar());
        Self {
            bar: ProgressBar::new(1).with_style(style.progress_chars("=> ")),
            last_notice: 0,
            next_line: Instant::now(),
        }
    }

    pub fn line(&self, text: &str) {
        self.bar.suspend(|| say(text));
    }

    pub fn show(&mut self, progress: &Progress, outputs: &mut Outputs) {
        // Numbers start again when the coordinator does.
        let newest = progress.notices.last().map_or(0, |notice| notice.number);
        let seen = if newest < self.last_notice {
            0
        } else {
            self.last_notice
        };
        let news = &progress.notices[progress
            .notices
            .partition_point(|notice| notice.number <= seen)..];
        news.iter().for_each(|notice| self.line(&notice.text));
        self.bar.suspend(|| outputs.progress(progress, news));
        self.last_notice = newest;
        if progress.run.as_ref().is_none_or(fleet_proto::Run::is_over) {
            return;
        }
        if !self.bar.is_hidden() {
            self.draw(progress);
        } else if Instant::now() >= self.next_line {
            say(&status(progress));
            self.next_line = Instant::now()
                + Duration::from_millis(progress.elapsed_ms / 10)
                    .clamp(FIRST_LINE_INTERVAL, LONGEST_LINE_INTERVAL);
        }
    }

    fn draw(&self, progress: &Progress) {
        let (height, width) = console::Term::stderr().size();
        let name_width = progress
            .running
            .iter()
            .map(|device| device.device.len())
            .max()
            .unwrap_or(0);
        let shown = progress
            .running
            .iter()
            .take(usize::from(height).saturating_sub(5));
        let mut lines: Vec<_> = shown
            .map(|device| printable(&row(device, name_width)))
            .collect();
        let hidden = (progress.devices_running as usize).saturating_sub(lines.len());
        lines.extend((hidden > 0).then(|| format!("  and {hidden} more")));
        let rows: String = lines
            .iter()
            .map(|line| format!("\n{}", console::truncate_str(line, width.into(), "")))
            .collect();
        let (done, whole) = match progress.run.as_ref().and_then(fleet_proto::Run::reproduce) {
            Some(spec) => (progress.trials_done.into(), spec.max_trials.into()),
            None => (
                progress.elapsed_ms,
                progress.elapsed_ms + progress.remaining_ms,
            ),
        };
        self.bar.update(|state| {
            state.set_len(whole.max(1));
            state.set_pos(done);
        });
        self.bar.set_message(status(progress) + &rows);
    }
}

impl Drop for Display {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

fn status(progress: &Progress) -> String {
    if let Some(spec) = progress.run.as_ref().and_then(fleet_proto::Run::reproduce) {
        return format!(
            "{} gone; {} of at most {}",
            duration(progress.elapsed_ms),
            progress.trials_done,
            count(spec.max_trials, "trial")
        );
    }
    let left = match progress.remaining_ms {
        _ if progress
            .run
            .as_ref()
            .is_some_and(|run| run.state() == run::State::Cancelling) =>
        {
            "stopping".into()
        }
        0..500 => "finishing".into(),
        remaining_ms => format!("about {} left", duration(remaining_ms)),
    };
    let done = progress.devices_done;
    let devices = count(progress.devices, "device");
    format!(
        "{} gone, {left}; {} running, {done} of {devices} done",
        duration(progress.elapsed_ms),
        progress.devices_running
    )
}

fn row(device: &DeviceProgress, name_width: usize) -> String {
    let temperature = device
        .temperature_c
        .map(|celsius| format!("{celsius} C"))
        .unwrap_or_default();
    let power = device
        .power_w
        .map(|watts| format!("{watts} W"))
        .unwrap_or_default();
    let errors = if device.wrong > 0 {
        count(device.wrong, "wrong value")
    } else {
        String::new()
    };
    format!(
        "  {:name_width$}  {:8}  {temperature:>5}  {power:>6}  {:>12}  {errors}",
        device.device,
        device.activity,
        if device.activity == "trial" {
            String::new()
        } else {
            count(device.rounds, "round")
        }
    )
}
