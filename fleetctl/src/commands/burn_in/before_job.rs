//! `fleetctl burn-in --before-job`: a brief test of one job's cards, for a Slurm prolog or an init
//! container. It keeps to its time whatever happens, and fails only on a confirmed fault.

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use fleet_agent::Config;
use fleet_agent::before_job::{self, LocalTasks};
use fleet_coordinator::before_job::Check;
use fleet_diagnosis::{Cause, Device, Report, Verdict};
use fleet_platform::unix_ms;
use fleet_proto::ending::Kind;
use fleet_proto::observation::Fact;
use fleet_proto::{Ending, Inventory, Observation, Test, text};
use tokio::time::{Instant, sleep_until, timeout_at};

use super::arguments::Arguments;
use crate::cli::{ReportFormat, ReportOptions};
use crate::config::this_node;
use crate::launcher;
use crate::output::report_writer::ReportWriter;
use crate::output::{self, say};

const USUAL_LIMIT: Duration = Duration::from_secs(20);
/// How long the watchdog's last line may take to write.
const LAST_LINE: Duration = Duration::from_millis(50);

/// The moments at which the check moves on, as shares of its time limit.
#[derive(Clone, Copy)]
struct Timetable {
    began: Instant,
    limit: Duration,
}

impl Timetable {
    fn at_percent(self, percent: u32) -> Instant {
        self.began + self.limit / 100 * percent
    }

    /// It waits no longer for another agent to let go of the cards.
    fn stop_waiting(self) -> Instant {
        self.at_percent(35)
    }

    /// Once a card is in trouble, first tests end here, to leave time for its retest.
    fn make_way_for_retest(self) -> Instant {
        self.at_percent(55)
    }

    /// The workers are killed, so that the job finds the cards' memory free.
    fn stop_load(self) -> Instant {
        self.at_percent(85)
    }

    /// A worker that has not gone by now is left behind.
    fn judge(self) -> Instant {
        self.at_percent(93)
    }

    /// The process exits, whatever it is doing.
    fn exit(self) -> Instant {
        self.at_percent(96)
    }
}

/// Runs the check. Its exit status is that of `hardware` for a confirmed fault, and otherwise 0.
pub async fn run(arguments: Arguments) -> ExitCode {
    let timetable = Timetable {
        began: Instant::now(),
        limit: arguments.duration.unwrap_or(USUAL_LIMIT),
    };
    let status = Arc::new(AtomicU8::new(0));
    start_watchdog(timetable, status.clone());
    // In a task of its own, not even a panic can fail the job.
    let checking = tokio::spawn(check_and_tell(arguments, timetable, status.clone()));
    let outcome = checking.await.context("fleetctl itself failed").flatten();
    if let Err(error) = outcome {
        say_untested(&format!("{error:#}"));
    }
    status.load(Ordering::Relaxed).into()
}

fn say_untested(why: &str) {
    output::print(output::lines([format!("No GPU was tested: {why}.")])).ok();
}

/// Ends the process in time, even if a read of sysfs or a write of the output never returns.
fn start_watchdog(timetable: Timetable, status: Arc<AtomicU8>) {
    let watch = move || {
        std::thread::sleep(timetable.exit().saturating_duration_since(Instant::now()));
        let status = status.load(Ordering::Relaxed);
        if status == 0 {
            let tell = || say("The check ran out of time, so count the job's GPUs as untested.");
            std::thread::Builder::new().spawn(tell).ok();
            std::thread::sleep(LAST_LINE);
        }
        std::process::exit(status.into())
    };
    std::thread::Builder::new().spawn(watch).ok();
}

async fn check_and_tell(
    arguments: Arguments,
    timetable: Timetable,
    status: Arc<AtomicU8>,
) -> Result<()> {
    let mut config = this_node::agent_config_from_environment(None)?;
    // This also shortens the wait for another job's card that does not answer.
    config.timings.nvml = config.timings.nvml.min(timetable.limit);
    let order = arguments.slurm_gpu_order.as_ref();
    let slurms_count = ask_slurm_for_count(config.node.clone(), timetable);
    let finding_cards = before_job::inventory_of_job(&config, order, slurms_count);
    let inventory = timeout_at(timetable.stop_load(), finding_cards)
        .await
        .ok()
        .context("the driver did not list the cards in time")??;

    let seed = arguments.seed.unwrap_or_else(|| fastrand::u32(..).into());
    let report = test(&config, &inventory, &arguments.tests, seed, timetable).await;
    for device in &report.devices {
        if let Some(fault) = report.confirmed_fault_of(device) {
            status.store(Cause::Hardware.exit_status(), Ordering::Relaxed);
            let what = format!("{}: {}", fault.code, fault.summary);
            tell_daemon(&config, &inventory, device, &what);
        }
    }
    if let Err(error) = write(&report, &arguments.report) {
        output::error(&error);
    }
    Ok(())
}

async fn ask_slurm_for_count(node: String, timetable: Timetable) -> Option<usize> {
    let name = std::env::var("SLURMD_NODENAME").unwrap_or(node);
    let asking = tokio::task::spawn_blocking(move || launcher::whole_cards_of_node(&name));
    timeout_at(timetable.make_way_for_retest(), asking)
        .await
        .ok()?
        .ok()?
}

async fn test(
    config: &Config,
    inventory: &Inventory,
    tests: &[Test],
    seed: u64,
    timetable: Timetable,
) -> Report {
    let started_unix_ms = unix_ms();
    let longest_wait = timetable
        .stop_waiting()
        .saturating_duration_since(Instant::now());
    before_job::wait_for_other_agents(config, inventory, longest_wait).await;

    let mut check = Check::new(inventory.clone(), tests, seed);
    let mut tasks = LocalTasks::new(config);
    let allowed = text::duration(timetable.limit.as_millis() as u64);
    let out_of_time = Ending::new(Kind::Cancelled, format!("the check's {allowed} ran out"));
    let testing = test_until_done(&mut check, &mut tasks, timetable);
    if timeout_at(timetable.stop_load(), testing).await.is_err() {
        tasks.stop_all(&out_of_time);
        let ending = wait_for_endings(&mut check, &mut tasks);
        timeout_at(timetable.judge(), ending).await.ok();
    }
    abandon_open_tasks(&mut check);
    check.report(started_unix_ms, unix_ms())
}

async fn test_until_done(check: &mut Check, tasks: &mut LocalTasks, timetable: Timetable) {
    let gave_way = Ending::new(Kind::Cancelled, "its test made way for a retest");
    let mut has_made_way = false;
    loop {
        for task in check.next_tasks() {
            if let Err(refusal) = tasks.start(&task) {
                check.observe(&refusal);
            }
        }
        if check.open_tasks().is_empty() {
            return;
        }
        let must_make_way = check.is_retest_waiting() && !has_made_way;
        tokio::select! {
            observations = tasks.next() => {
                for observation in &observations {
                    check.observe(observation);
                }
            }
            () = sleep_until(timetable.make_way_for_retest()), if must_make_way => {
                tasks.stop_all(&gave_way);
                has_made_way = true;
            }
        }
    }
}

async fn wait_for_endings(check: &mut Check, tasks: &mut LocalTasks) {
    while !check.open_tasks().is_empty() {
        for observation in &tasks.next().await {
            check.observe(observation);
        }
    }
}

/// Ends the tasks whose workers are stuck in the driver.
fn abandon_open_tasks(check: &mut Check) {
    let detail = "time ran out, and its worker has not let go of it";
    let ids: Vec<_> = check
        .open_tasks()
        .iter()
        .map(|task| task.id.clone())
        .collect();
    for task in ids {
        check.observe(&Observation {
            task,
            fact: Some(Fact::Ending(Ending::new(Kind::Cancelled, detail))),
            ..Observation::default()
        });
    }
}

/// A node need not have a daemon, so a note that cannot be left is no error.
fn tell_daemon(config: &Config, inventory: &Inventory, device: &Device, what: &str) {
    for gpu in &inventory.gpus {
        if inventory.gpu_id(gpu.index) == device.id && !gpu.uuid.is_empty() {
            before_job::leave_note(&config.lock_dir, gpu, what).ok();
        }
    }
}

/// As text the report is a line for each card, which suits a log. Any other format has all of it.
fn write(report: &Report, options: &ReportOptions) -> Result<()> {
    let lines = lines(report);
    if options.format == ReportFormat::Text {
        output::print(output::lines(lines))?;
        return ReportWriter::open_unchecked(options)?.write_to_files(report);
    }
    for line in &lines {
        say(line);
    }
    ReportWriter::open_unchecked(options)?.write(report, report)?;
    Ok(())
}

/// Confirmed faults come first, since a prolog takes the first line for the node's reason.
fn lines(report: &Report) -> Vec<String> {
    let mut devices: Vec<_> = report.devices.iter().collect();
    devices.sort_by_key(|device| (report.confirmed_fault_of(device).is_none(), device.verdict));
    let mut lines: Vec<_> = devices.iter().map(|device| line(report, device)).collect();
    if report.simulated {
        lines.push(fleet_report::SIMULATED.into());
    }
    lines
}

fn line(report: &Report, device: &Device) -> String {
    let id = &device.id;
    if let Some(fault) = report.confirmed_fault_of(device) {
        return format!(
            "{id} failed ({}). {} {}",
            fault.code, fault.summary, fault.next_step
        );
    }
    let Some(reason) = report.reason_of(device) else {
        return format!("{id} passed the check before a job.");
    };
    let code = &reason.code;
    let summary = &reason.summary;
    if device.verdict != Verdict::Untested {
        return format!("{id} is suspect ({code}), which does not stop the job. {summary}");
    }
    // Where the cards' reasons differ, the summary leaves them to the evidence.
    let label = format!("{id}: ");
    let mut evidence = reason.evidence.iter();
    match evidence.find_map(|exhibit| exhibit.text.strip_prefix(&label)) {
        Some(detail) => format!("{id} is untested ({code}): {detail}."),
        None => format!("{id} is untested ({code}). {summary}"),
    }
}
