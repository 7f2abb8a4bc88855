//! `fleetctl reproduce`: turns its flags into an experiment with a user's job, shows the plan, and
//! starts it.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fleet_proto::reproduce_spec::Variable;
use fleet_proto::run_spec::Kind;
use fleet_proto::text::{command_line, count, duration};
use fleet_proto::{ReproduceSpec, RunPreview, Slowness, hostlist};

use crate::cli::{Connection, Reach, ReportOptions, parse};
use crate::client::start::{AfterStart, NewRun};
use crate::client::{Need, Session};
use crate::config::{job, topology};
use crate::exit::WrongUsage;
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
    /// How many GPUs of each node the job uses. Smaller groups are tried to narrow a failure down
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    gpus: u32,
    /// Run the job on this many nodes at once. torchrun needs no flags to find them
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..), value_name = "NODES")]
    trial_nodes: u32,
    /// Never try the job on fewer nodes than this. Fewer are tried only when its full width can
    /// show no more
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..), value_name = "NODES")]
    min_trial_nodes: u32,
    /// Slurm's topology.conf, which says which leaf switch each node is on [default: the nodes'
    /// labels, and in an allocation what Slurm says]
    #[arg(long, requires = "trial_nodes", value_name = "FILE")]
    topology: Option<PathBuf>,
    /// Run the job at most this many times. Each time is called a trial
    #[arg(long, default_value_t = 200)]
    max_trials: u32,
    /// Stop each trial after this long. It then counts as a pass, unless you give --hang
    #[arg(long, value_parser = parse::duration)]
    timeout: Option<Duration>,
    /// The failure that you are after is a hang: a trial that reaches --timeout has failed
    #[arg(long, requires = "timeout")]
    hang: bool,
    /// Fail a trial that takes this much longer than like trials on other hardware. With no number, 20%
    #[arg(long, num_args = 0..=1, value_parser = percent, value_name = "PERCENT")]
    slow: Option<Option<u32>>,
    /// Judge speed by the figure in this pattern's brackets, such as 'step time: ([0-9.]+)', and not
    /// by wall time. It implies --slow
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new(), value_name = "REGEX")]
    metric: Option<String>,
    /// What that figure is [default: a rate if the pattern has a word such as /s or throughput]
    #[arg(long, value_enum, requires = "metric", value_name = "KIND")]
    metric_is: Option<MetricKind>,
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
    /// Run up to this many trials at once, on different GPUs or nodes. With no number, 8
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

/// What `--metric` measures.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum MetricKind {
    /// Higher is slower
    Time,
    /// Higher is faster
    Rate,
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
        // An older coordinator would pass over these flags, and run another experiment.
        let has_new_flags = experiment.is_wide() || experiment.slow.is_some();
        ensure!(
            preview.trial_nodes > 0 || !has_new_flags,
            "the coordinator is too old for --trial-nodes and --slow: upgrade it"
        );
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
        trial_nodes: arguments.trial_nodes,
        min_trial_nodes: arguments.min_trial_nodes,
        slow: slowness(arguments),
        leaves: leaves(arguments)?,
        topology_file: topology_file(arguments)?,
    })
}

fn topology_file(arguments: &Arguments) -> Result<String> {
    let Some(path) = &arguments.topology else {
        return Ok(String::new());
    };
    Ok(std::path::absolute(path)?.display().to_string())
}

fn leaves(arguments: &Arguments) -> Result<topology::Leaves> {
    Ok(match &arguments.topology {
        Some(path) => topology::read(path).map_err(|why| WrongUsage(format!("{why:#}")))?,
        None if arguments.trial_nodes > 1 => launcher::leaves_of_allocation(),
        None => topology::Leaves::new(),
    })
}

fn slowness(arguments: &Arguments) -> Option<Slowness> {
    if arguments.slow.is_none() && arguments.metric.is_none() {
        return None;
    }
    let metric = arguments.metric.clone().unwrap_or_default();
    let kind = arguments.metric_is.unwrap_or_else(|| kind_of(&metric));
    Some(Slowness {
        percent: arguments.slow.flatten().unwrap_or(Slowness::USUAL_PERCENT),
        metric,
        higher_is_faster: kind == MetricKind::Rate,
    })
}

/// Guesses what a pattern's figure is from the words around it. The plan shows the guess.
fn kind_of(pattern: &str) -> MetricKind {
    const SECOND: [&str; 3] = ["s", "sec", "second"];
    const RATES: [&str; 6] = ["throughput", "flops", "tflops", "mfu", "tps", "wps"];
    // An escape such as \s is no word.
    let mut text = pattern
        .to_lowercase()
        .replace("\\/", "/")
        .replace("\\s", " ");
    for per in ["_per_", " per ", "-per-"] {
        text = text.replace(per, "/");
    }
    let mut words = text.split(|c: char| !c.is_ascii_alphabetic() && c != '/');
    let is_of_rate = |word: &str| {
        let mut units = word.split('/').skip(1);
        units.any(|unit| SECOND.contains(&unit)) || RATES.contains(&word)
    };
    if words.any(is_of_rate) {
        MetricKind::Rate
    } else {
        MetricKind::Time
    }
}

/// Reads `30` or `30%`.
fn percent(text: &str) -> Result<u32> {
    let number = text.strip_suffix('%').unwrap_or(text);
    number
        .parse()
        .context("give a whole percentage, such as 30")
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
    if spec.is_wide() {
        say(&format!(
            "Each trial runs it once on each of {} nodes, with {} on each.",
            spec.trial_nodes,
            count(spec.gpus, "GPU")
        ));
    }
    if let Some(slow) = &spec.slow {
        let measure = match (slow.metric.is_empty(), slow.higher_is_faster) {
            (true, _) => "its wall time",
            (false, false) => "the metric, taken as a time. --metric-is rate changes that",
            (false, true) => "the metric, taken as a rate. --metric-is time changes that",
        };
        say(&format!(
            "A trial fails if it takes {}% longer than the baseline, by {measure}.",
            slow.percent
        ));
    }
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

#[cfg(test)]
mod tests {
    use super::{MetricKind, kind_of};

    #[test]
    fn a_metric_is_a_rate_only_if_its_words_say_so() {
        let rates = [
            r"([0-9.]+) tokens/s",
            r"([0-9.]+)it\/s",
            r"samples_per_second': (\S+)",
            r"TFLOP/s/GPU\): (\S+)",
            r"Throughput:\s+(\S+)",
        ];
        let times = [
            r"([0-9.]+)s/it",
            r"(\S+) ms/step",
            r"time per step:\s(\S+)",
            r"took (\S+) s",
        ];
        for pattern in rates {
            assert!(kind_of(pattern) == MetricKind::Rate, "{pattern}");
        }
        for pattern in times {
            assert!(kind_of(pattern) == MetricKind::Time, "{pattern}");
        }
    }
}
