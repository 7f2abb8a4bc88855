//! `fleetctl reproduce`: turns its flags into an experiment with a user's job, shows the plan, and
//! starts it.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use fleet_proto::reproduce_spec::Variable;
use fleet_proto::run_spec::Kind;
use fleet_proto::text::{command_line, count, duration};
use fleet_proto::{ReproduceSpec, RunPreview, hostlist};

use crate::cli::{Connection, Reach, ReportOptions, parse};
use crate::client::start::{AfterStart, NewRun};
use crate::client::{Need, Session};
use crate::config::job;
use crate::launcher;
use crate::output::report_writer::ReportWriter;
use crate::output::say;

/// What `fleetctl reproduce` takes on the command line.
#[derive(clap::Args)]
pub struct Arguments {
    /// The nodes that the job may run on: `all`, a hostlist or labels
    #[arg(long, default_value = "all", value_parser = parse::selection, value_name = "SELECTION")]
    nodes: Vec<String>,
    /// The GPU or node that you suspect: an id such as n02/gpu1, a UUID or a node
    /// [default: search for one]
    #[arg(long, value_delimiter = ',', value_name = "DEVICE")]
    suspect: Vec<String>,
    /// How many GPUs of one node the job uses. Smaller groups are tried to narrow a failure down
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    gpus: u32,
    /// Run the job at most this many times. Each time is called a trial
    #[arg(long, default_value_t = 200)]
    max_trials: u32,
    /// Stop each trial after this long. It then counts as a pass, unless you give --hang
    #[arg(long, value_parser = parse::duration)]
    timeout: Option<Duration>,
    /// The failure that you are after is a hang: a trial that reaches --timeout has failed
    #[arg(long, requires = "timeout")]
    hang: bool,
    /// Stop the whole experiment after this long
    #[arg(long, value_parser = parse::duration)]
    duration: Option<Duration>,
    /// Add trials on a GPU that is heated first
    #[arg(long)]
    heat: bool,
    /// Try the job with each of these values of an environment variable. Can be repeated
    #[arg(long, value_parser = variable, value_name = "NAME=A,B")]
    vary: Vec<Variable>,
    /// Add one trial under compute-sanitizer, on a node that has it installed
    #[arg(long)]
    sanitize: bool,
    /// Fail a trial if its standard output differs from that on other GPUs of the same model
    #[arg(long)]
    compare_output: bool,
    /// Run up to this many trials at once, on different GPUs. With no number, 8
    #[arg(
        long,
        num_args = 0..=1,
        default_value_t = 1,
        default_missing_value = "8",
        value_parser = clap::value_parser!(u32).range(1..=256),
        value_name = "TRIALS"
    )]
    parallel: u32,
    /// Use a node's idle GPUs even if another of its GPUs is in use
    #[arg(long)]
    share_node: bool,
    /// Print the run's number and return at once. `fleetctl watch` follows the run
    #[arg(long, conflicts_with = "output")]
    detach: bool,
    /// Do not ask before running the job
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    reach: Reach,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    report: ReportOptions,
    /// The job to run, with its arguments. It gets this directory and environment, and no shell
    #[arg(last = true, required = true)]
    command: Vec<String>,
}

/// Runs the experiment, and exits with the status of its cause unless it is detached.
pub async fn run(arguments: Arguments) -> Result<ExitCode> {
    let experiment = experiment(&arguments)?;
    let kind = Kind::Reproduce(experiment.clone());
    let spec = launcher::run_spec(kind, &arguments.reach, &arguments.connection)?;
    let writer = ReportWriter::open(&arguments.report)?;
    let (need, then) = if arguments.detach {
        let format = arguments.report.answer_format();
        (Need::DetachedRun, AfterStart::Detach(format))
    } else {
        (Need::Run, AfterStart::Follow(writer))
    };
    let start = async |session: &mut Session| {
        let preview = session.preview(&spec).await?;
        show_plan(&experiment, &preview);
        let run = NewRun {
            spec,
            preview,
            environment: job::environment(),
            needs_consent: !arguments.yes,
            then,
        };
        run.start(session).await
    };
    Session::with_nodes(&arguments.connection, &arguments.reach, need, start).await
}

fn experiment(arguments: &Arguments) -> Result<ReproduceSpec> {
    Ok(ReproduceSpec {
        nodes: arguments.nodes.join(","),
        job: Some(job::in_current_dir(&arguments.command)?),
        suspects: arguments.suspect.clone(),
        gpus: arguments.gpus,
        max_trials: arguments.max_trials,
        timeout_ms: limit_ms(arguments.timeout),
        duration_ms: limit_ms(arguments.duration),
        heat: arguments.heat,
        vary: arguments.vary.clone(),
        sanitize: arguments.sanitize,
        compare_output: arguments.compare_output,
        hang: arguments.hang,
        parallel: arguments.parallel,
        share_node: arguments.share_node,
        ..ReproduceSpec::default()
    })
}

/// To the API, 0 means no limit. So a limit that was given is at least 1 ms.
fn limit_ms(limit: Option<Duration>) -> u64 {
    limit.map_or(0, |limit| parse::milliseconds(limit).max(1))
}

fn show_plan(spec: &ReproduceSpec, preview: &RunPreview) {
    let job = spec.job.clone().unwrap_or_default();
    let mut limit = count(spec.max_trials, "time");
    if spec.duration_ms > 0 {
        limit += &format!(" or for {}", duration(spec.duration_ms));
    }
    let pace = if spec.parallel > 1 {
        format!("{} at once", spec.parallel)
    } else {
        "one at a time".into()
    };
    let gpus = count(preview.gpus, "GPU");
    let nodes = hostlist::fold(&preview.online_nodes);
    say(&format!("The job: {}", command_line(&job.command)));
    say(&format!(
        "It will run up to {limit}, {pace}, on the {gpus} of {nodes}."
    ));
    say(&format!(
        "Each trial runs in {}, and may overwrite its checkpoints there. $FLEETCTL_TRIAL_DIR is a \
         fresh folder to write in.",
        job.directory
    ));
}

/// Reads `NAME=A,B`.
fn variable(text: &str) -> Result<Variable> {
    let (name, values) = text.split_once('=').unwrap_or((text, ""));
    let values: Vec<String> = values.split(',').map(String::from).collect();
    let is_name = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    let values_differ = values.iter().any(|value| Some(value) != values.first());
    ensure!(
        is_name && values_differ,
        "give a variable and two or more values, such as BATCH=2,4"
    );
    let name = name.into();
    Ok(Variable { name, values })
}
