//! Shows a run's progress on standard error: redrawn in place on a terminal, and as plain lines in
//! a pipe.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use fleet_proto::text::{count, duration, printable};
use fleet_proto::{DeviceProgress, Notice, Progress, ReproduceSpec, Run, run};
use indicatif::{ProgressBar, ProgressStyle};

use super::report_writer::ReportWriter;
use super::streams::say;

/// In a pipe, the time between lines is a tenth of the time gone, within these bounds.
const SHORTEST_LINE_INTERVAL: Duration = Duration::from_secs(10);
const LONGEST_LINE_INTERVAL: Duration = Duration::from_secs(300);

/// With less than this left, which would be shown as "0s", the planned time is used up.
const LEAST_REMAINING_MS: u64 = 500;

/// The terminal's rows that are not used for devices, so that the display never scrolls.
const SPARE_ROWS: usize = 5;

/// The progress of one run. It clears itself from the terminal when it is dropped.
pub struct ProgressDisplay {
    bar: ProgressBar,
    /// The number of the last notice that was shown.
    last_notice: u64,
    /// When the next line is due, in a pipe.
    next_line: Instant,
}

impl ProgressDisplay {
    /// Makes a display that shows nothing yet.
    pub fn new() -> Self {
        Self {
            bar: ProgressBar::new(1).with_style(style("{msg}")),
            last_notice: 0,
            next_line: Instant::now(),
        }
    }

    /// Writes a line that stays, above the bar.
    pub fn say(&self, line: &str) {
        self.bar.suspend(|| say(line));
    }

    /// Shows an update from the coordinator, and passes it on to any stream of events.
    pub fn show(&mut self, progress: &Progress, writer: &mut ReportWriter) {
        let notices = self.new_notices(&progress.notices);
        for notice in notices {
            self.say(&notice.text);
        }
        self.bar.suspend(|| writer.write_events(progress, notices));
        if progress.run.as_ref().is_none_or(Run::is_over) {
            return;
        }
        if !self.bar.is_hidden() {
            self.draw(progress);
        } else if Instant::now() >= self.next_line {
            say(&status_line(progress));
            let interval = Duration::from_millis(progress.elapsed_ms / 10)
                .clamp(SHORTEST_LINE_INTERVAL, LONGEST_LINE_INTERVAL);
            self.next_line = Instant::now() + interval;
        }
    }

    /// Returns the notices that have not been shown, and counts them as shown.
    fn new_notices<'a>(&mut self, notices: &'a [Notice]) -> &'a [Notice] {
        let newest = notices.last().map_or(0, |notice| notice.number);
        let last_shown = std::mem::replace(&mut self.last_notice, newest);
        // The numbers start again when the coordinator restarts.
        if newest < last_shown {
            return notices;
        }
        &notices[notices.partition_point(|notice| notice.number <= last_shown)..]
    }

    fn draw(&self, progress: &Progress) {
        match share_done(progress) {
            Some(Share { done, total }) => {
                self.bar.set_style(style("[{bar:16}] {msg}"));
                self.bar.update(|state| {
                    state.set_len(total.max(1));
                    state.set_pos(done);
                });
            }
            None => {
                self.bar.set_style(style("{spinner} {msg}"));
                self.bar.tick();
            }
        }
        let (height, width) = console::Term::stderr().size();
        let mut message = status_line(progress);
        for row in device_rows(progress, usize::from(height).saturating_sub(SPARE_ROWS)) {
            message += "\n";
            message += &console::truncate_str(&row, width.into(), "");
        }
        self.bar.set_message(message);
    }
}

impl Drop for ProgressDisplay {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template)
        .unwrap_or_else(|_| ProgressStyle::default_bar())
        .progress_chars("=> ")
        .tick_chars("-\\|/ ")
}

/// How much of the bar is filled.
#[derive(Debug, PartialEq)]
struct Share {
    done: u64,
    total: u64,
}

/// Returns `None` once a burn-in is past its planned time. Nobody knows then how much is left, and
/// a full bar would say that nothing is.
fn share_done(progress: &Progress) -> Option<Share> {
    if let Some(spec) = experiment(progress) {
        return Some(Share {
            done: progress.trials_done.into(),
            total: spec.max_trials.into(),
        });
    }
    if is_past_planned_time(progress) || progress.nodes_waiting > 0 {
        return None;
    }
    Some(Share {
        done: progress.elapsed_ms,
        total: progress.elapsed_ms.saturating_add(progress.remaining_ms),
    })
}

fn experiment(progress: &Progress) -> Option<&ReproduceSpec> {
    progress.run.as_ref()?.reproduce()
}

fn is_past_planned_time(progress: &Progress) -> bool {
    progress.remaining_ms < LEAST_REMAINING_MS
}

fn status_line(progress: &Progress) -> String {
    let elapsed = duration(progress.elapsed_ms);
    if let Some(spec) = experiment(progress) {
        let most = count(spec.max_trials, "trial");
        return format!("{elapsed} gone; {} of at most {most}", progress.trials_done);
    }
    let running = progress.devices_running;
    let is_cancelling = progress.run.as_ref().map(Run::state) == Some(run::State::Cancelling);
    let state = if is_cancelling {
        format!("stopping; {running} running")
    } else if progress.nodes_waiting > 0 {
        let nodes = count(progress.nodes_waiting, "node");
        format!("waiting for {nodes}; {running} running")
    } else if !is_past_planned_time(progress) {
        let remaining = duration(progress.remaining_ms);
        format!("about {remaining} left; {running} running")
    } else if progress.running.is_empty() {
        "waiting for the next step".into()
    } else {
        let activities = activities(&progress.running);
        format!("past the planned time; {running} still running ({activities})")
    };
    let devices = count(progress.devices, "device");
    let done = progress.devices_done;
    format!("{elapsed} gone, {state}, {done} of {devices} done")
}

/// What the devices are doing, such as "heating, testing".
fn activities(devices: &[DeviceProgress]) -> String {
    let distinct: BTreeSet<&str> = devices.iter().map(|device| &*device.activity).collect();
    printable(&Vec::from_iter(distinct).join(", "))
}

/// A row for each running device that fits, and one that counts the rest.
fn device_rows(progress: &Progress, most_rows: usize) -> Vec<String> {
    let name_lengths = progress.running.iter().map(|device| device.device.len());
    let name_width = name_lengths.max().unwrap_or(0);
    let mut rows: Vec<String> = progress
        .running
        .iter()
        .take(most_rows)
        .map(|device| printable(&device_row(device, name_width)))
        .collect();
    let not_shown = (progress.devices_running as usize).saturating_sub(rows.len());
    if not_shown > 0 {
        rows.push(format!("  and {not_shown} more"));
    }
    rows
}

fn device_row(device: &DeviceProgress, name_width: usize) -> String {
    let name = &device.device;
    let activity = &device.activity;
    let temperature = device.temperature_c.map(|celsius| format!("{celsius} C"));
    let temperature = temperature.unwrap_or_default();
    let power = device.power_w.map(|watts| format!("{watts} W"));
    let power = power.unwrap_or_default();
    // A trial runs the user's job, which has no rounds.
    let rounds = if activity == "trial" {
        String::new()
    } else {
        count(device.rounds, "round")
    };
    let errors = match device.wrong {
        0 => String::new(),
        wrong => count(wrong, "wrong value"),
    };
    format!(
        "  {name:name_width$}  {activity:8}  {temperature:>5}  {power:>6}  {rounds:>12}  {errors}"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn burn_in(elapsed_ms: u64, remaining_ms: u64, activities: &[&str]) -> Progress {
        let device = |&activity: &&str| DeviceProgress {
            activity: activity.into(),
            ..DeviceProgress::default()
        };
        Progress {
            elapsed_ms,
            remaining_ms,
            devices: 3,
            devices_running: activities.len() as u32,
            running: activities.iter().map(device).collect(),
            ..Progress::default()
        }
    }

    #[test]
    fn within_the_planned_time_the_bar_shows_the_time_gone() {
        let progress = burn_in(2000, 3000, &["testing"]);
        let expected = Share {
            done: 2000,
            total: 5000,
        };
        assert_eq!(share_done(&progress), Some(expected));
        assert_eq!(
            status_line(&progress),
            "2s gone, about 3s left; 1 running, 0 of 3 devices done"
        );
    }

    #[test]
    fn past_the_planned_time_there_is_no_bar_and_the_line_says_what_still_runs() {
        let progress = burn_in(40_000, 0, &["testing", "heating", "testing"]);
        assert_eq!(share_done(&progress), None);
        assert_eq!(
            status_line(&progress),
            "40s gone, past the planned time; 3 still running (heating, testing), \
             0 of 3 devices done"
        );
    }

    #[test]
    fn a_notice_is_shown_once_and_again_after_the_coordinator_restarts() {
        let notices = [1, 2, 3].map(|number| Notice {
            number,
            ..Notice::default()
        });
        let mut display = ProgressDisplay::new();
        assert_eq!(display.new_notices(&notices[..2]), &notices[..2]);
        assert_eq!(display.new_notices(&notices), &notices[2..]);
        assert_eq!(display.new_notices(&notices[..1]), &notices[..1]);
    }
}
