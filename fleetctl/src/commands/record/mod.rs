//! `fleetctl record`: runs a job, watches this machine meanwhile, and explains a failure or a stall.
//!
//! Nothing that goes wrong with the recording may harm the job or change its exit status.
//!
//! While the job runs, four loops share one [`Recorder`]. They follow the `job`, watch the node,
//! save the journal, and watch for a `stall`. None of them blocks, so a disk that hangs holds up
//! neither the job's output nor its signals. The `conclusion` comes after them.

mod arguments;
mod conclusion;
mod job;
mod peers;
mod place;
mod quiet;
mod recorder;
mod reporting;
mod stall;

use std::cell::RefCell;
use std::future::pending;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::Result;
use fleet_agent::{Config, Recording};
use fleet_platform::signal_relay;
use fleet_proto::recording_end::Stopper;
use fleet_proto::recording_entry::News;
use fleet_proto::{Job, JobEnd, RecordingEnd};

pub use self::arguments::Arguments;
use self::conclusion::Conclusion;
use self::job::{RunningJob, Wiring};
use self::recorder::Recorder;
use self::reporting::Reporter;
use self::stall::StallWatch;
use crate::config::this_node;
use crate::output::say;

/// Runs the job, and returns the job's own exit status.
pub async fn run(arguments: Arguments) -> Result<ExitCode> {
    let began = Instant::now();
    let (job, config, recorder) = match prepare(&arguments).await {
        Ok(prepared) => prepared,
        Err(error) => return Ok(job::run_unrecorded(&arguments.command, &error)),
    };
    let reporter = Reporter::open(&arguments.report);
    let mut watch = Recording::start(&config, &recorder.signatures).await;
    recorder
        .journal
        .add(News::Inventory(watch.inventory().clone()));
    recorder.observe(Vec::new(), &watch);
    recorder.save().await;

    let started = match Wiring::set_up() {
        Ok(wiring) => RunningJob::start(&job, wiring),
        Err(error) => return Ok(job::run_unrecorded(&job.command, &error.into())),
    };
    let has_started = started.is_ok();
    let end = match started {
        Ok(running) => {
            let following = follow(running, &arguments, &recorder, &reporter, &config);
            tokio::select! {
                end = following => end?,
                never = recorder.watch_node(&mut watch) => match never {},
                never = recorder.keep_saving() => match never {},
            }
        }
        Err(error) => {
            let program = job.command.first().map_or("", String::as_str);
            say(&format!("fleetctl: cannot start {program}: {error}"));
            job::not_started(&error)
        }
    };
    let status = end.job_end.as_ref().map_or(0, JobEnd::shell_status);
    if end.lost_output_bytes > 0 {
        say("fleetctl: some of the job's output could not be written. Is the disk full?");
    }
    if status == 0 {
        // A task that succeeds in silence has got over its stall too.
        recorder.note_life();
    }
    let last_observations = watch.last().await;
    recorder.observe(last_observations, &watch);
    drop(watch);
    recorder.journal.add(News::End(end));
    recorder.save().await;

    // A lone job that could not start has said all there is to say.
    if has_started || recorder.peers.exist() {
        let conclusion = Conclusion {
            recorder: &recorder,
            reporter: &reporter,
            connection: &arguments.connection,
            began,
            has_passed: status == 0 && recorder.stopper() != Stopper::Record,
        };
        conclusion.run().await;
    }
    Ok(ExitCode::from(status as u8))
}

async fn prepare(arguments: &Arguments) -> Result<(Job, Config, Recorder)> {
    signal_relay::outlive_file_size_limit()?;
    let job = crate::config::job::in_current_dir(&arguments.command)?;
    let config = this_node::agent_config_from_environment(None)?;
    let recorder = Recorder::open(arguments, &job, &config.node).await?;
    Ok((job, config, recorder))
}

/// Follows the job to its end, and watches for stalls meanwhile if asked to.
async fn follow(
    running: RunningJob,
    arguments: &Arguments,
    recorder: &Recorder,
    reporter: &Reporter,
    config: &Config,
) -> Result<RecordingEnd> {
    let Some(limit) = arguments.stall else {
        return Ok(running.follow(recorder).await?);
    };
    let stall_watch = StallWatch {
        limit,
        ends_job: arguments.end_on_stall,
        recorder,
        reporter,
        config,
        job: running.handle(),
        ending: RefCell::default(),
    };
    let watching = async {
        stall_watch.run().await;
        pending().await
    };
    let end = tokio::select! {
        end = running.follow(recorder) => end?,
        end = watching => end,
    };
    stall_watch.finish().await;
    Ok(end)
}
