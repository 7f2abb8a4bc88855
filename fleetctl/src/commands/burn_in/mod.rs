//! `fleetctl burn-in`: turns its flags and a suite into a run, shows the plan, and starts it.

mod arguments;
mod before_job;
mod network;
mod plan;
mod retest;

use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use fleet_proto::run_spec::Kind;
use fleet_proto::{BurnInSpec, RunPreview, RunSpec, TestPlan, WhenIdle, ids};
use tonic::{Code, Status};

pub use self::arguments::Arguments;
use crate::cli::parse;
use crate::client::start::{AfterStart, NewRun};
use crate::client::{Need, Session};
use crate::config::suite::Suite;
use crate::config::suite_network::{self, Devices};
use crate::exit::WrongUsage;
use crate::launcher::{self, Allocation};
use crate::output::report_writer::ReportWriter;
use crate::output::say;

/// A run's spec, and what the coordinator says that it would load.
struct Planned {
    spec: RunSpec,
    preview: RunPreview,
}

/// Runs the burn-in, and exits with the status of its cause unless it is detached.
pub async fn run(arguments: Arguments) -> Result<ExitCode> {
    if arguments.before_job {
        return Ok(before_job::run(arguments).await);
    }
    require_choice_of_nodes(&arguments)?;
    let suite = Suite::find(&arguments.suite).map_err(|error| WrongUsage(format!("{error:#}")))?;
    let writer = ReportWriter::open(&arguments.report)?;
    let need = if arguments.detach {
        Need::DetachedRun
    } else if arguments.dry_run {
        Need::Agent
    } else {
        Need::Run
    };
    let work = async |session: &mut Session| start(session, &arguments, &suite, writer).await;
    Session::with_nodes(&arguments.connection, &arguments.reach, need, work).await
}

/// A machine on its own is the only thing that could be meant. But a whole fleet or allocation is
/// never loaded by default.
fn require_choice_of_nodes(arguments: &Arguments) -> Result<()> {
    if arguments.chooses_nodes() {
        return Ok(());
    }
    let everything = if arguments.connection.has_coordinator() {
        "the coordinator's whole fleet"
    } else if Allocation::of_this_process()?.is_some() {
        "this Slurm allocation"
    } else {
        return Ok(());
    };
    bail!(WrongUsage(format!(
        "say which nodes to test with --nodes. `--nodes all` tests {everything}"
    )))
}

async fn start(
    session: &mut Session,
    arguments: &Arguments,
    suite: &Suite,
    writer: ReportWriter,
) -> Result<ExitCode> {
    let base = match arguments.retest {
        Some(run) => retest::spec(session, run, &arguments.only).await?,
        None => first_test(arguments, suite),
    };
    let wanted = with_overrides(base, arguments)?;
    let Planned { spec, preview } = preview_for_any_version(session, arguments, wanted).await?;
    let burn_in = spec.burn_in().cloned().unwrap_or_default();
    ensure!(
        burn_in.network.is_none() || preview.network.is_some(),
        "the coordinator is too old to test the network. Upgrade it, or leave the network out \
         with --devices"
    );
    ensure!(
        !arguments.when_idle || preview.waits_for_idle_nodes,
        "the coordinator is too old for --when-idle. Upgrade it"
    );
    let format = arguments.report.answer_format();
    if arguments.dry_run {
        plan::print_dry_run(&burn_in, &preview, format)?;
        return Ok(ExitCode::SUCCESS);
    }
    for line in plan::describe(&burn_in, &preview) {
        say(&line);
    }
    let then = if arguments.detach {
        AfterStart::Detach(format)
    } else {
        AfterStart::Follow(writer)
    };
    let run = NewRun {
        needs_consent: preview.online_nodes.len() > 1 && !arguments.yes,
        environment: Vec::new(),
        spec,
        preview,
        then,
    };
    run.start(session).await
}

/// The burn-in that the suite describes, on the devices that the flags choose.
fn first_test(arguments: &Arguments, suite: &Suite) -> BurnInSpec {
    let mut spec = BurnInSpec {
        expect_nodes: arguments.expect_nodes.join(","),
        only: arguments.only.clone(),
        // 32 bits, so that every JSON reader keeps it exact.
        seed: fastrand::u32(..).into(),
        ..suite.spec_with_tests(&arguments.tests)
    };
    let is_port = |id: &String| ids::is_port(id);
    if !arguments.devices.is_empty() {
        suite_network::choose_devices(&mut spec, &arguments.devices, &suite.network);
    } else if !spec.only.is_empty() && spec.only.iter().all(is_port) {
        suite_network::choose_devices(&mut spec, &[Devices::Network], &suite.network);
    } else if spec.only.iter().any(is_port) {
        spec.network = Some(suite.network.clone());
    }
    spec.nodes = selection(arguments, &spec);
    if let Some(network) = &mut spec.network {
        network.leaves = launcher::leaves_of_allocation();
    }
    spec
}

/// The nodes that `--nodes` gives, else those of the devices that `--only` names, else all.
fn selection(arguments: &Arguments, spec: &BurnInSpec) -> String {
    if !arguments.nodes.is_empty() {
        return arguments.nodes.join(",");
    }
    // A port needs partners, and the coordinator takes only the nearest few.
    if spec.network.is_some() {
        return "all".into();
    }
    match ids::nodes_of(&arguments.only) {
        Some(nodes) if !nodes.is_empty() => nodes,
        _ => "all".into(),
    }
}

/// Applies the flags that may change a retest as well as a first test.
fn with_overrides(mut spec: BurnInSpec, arguments: &Arguments) -> Result<BurnInSpec> {
    if let Some(duration) = arguments.duration {
        spec.duration_ms = parse::milliseconds(duration);
    }
    if let Some(seed) = arguments.seed {
        spec.seed = seed;
    }
    if let Some(max_parallel) = arguments.max_parallel {
        spec.max_parallel = max_parallel;
    }
    let limits = arguments.limits.all();
    if !limits.is_empty() {
        spec.limits = limits;
    }
    spec.share_node = arguments.share_node;
    spec.stagger_ms = parse::milliseconds(arguments.stagger);
    ensure!(
        !spec.is_network_only() || arguments.tests.is_empty(),
        WrongUsage("--tests is for cards and hosts. For the network, use --transports".into())
    );
    match &mut spec.network {
        Some(network) => arguments.network.apply(network)?,
        None if arguments.network.are_given() => bail!(WrongUsage(
            "those flags are for the network, which this run does not test. Add --devices network \
             or --devices all"
                .into()
        )),
        None => {}
    }
    Ok(spec)
}

/// A coordinator of the first release refuses a suite that has tests which it does not know. Unless
/// the user asked for those by name, it is offered the suite without them.
async fn preview_for_any_version(
    session: &mut Session,
    arguments: &Arguments,
    wanted: BurnInSpec,
) -> Result<Planned> {
    let refusal = match preview(session, arguments, wanted.clone()).await {
        Ok(planned) => return Ok(planned),
        Err(refusal) => refusal,
    };
    let (tests, newer_tests): (Vec<TestPlan>, Vec<TestPlan>) =
        wanted.tests.iter().partition(|plan| plan.test().is_basic());
    let is_invalid = refusal.downcast_ref().map(Status::code) == Some(Code::InvalidArgument);
    if !is_invalid || newer_tests.is_empty() || !arguments.tests.is_empty() {
        return Err(refusal);
    }
    let mut planned = preview(session, arguments, BurnInSpec { tests, ..wanted }).await?;
    let names: Vec<&str> = newer_tests.iter().map(|plan| plan.test().name()).collect();
    planned.preview.warnings.push(format!(
        "The coordinator is too old for {}, which are left out. Upgrade it.",
        names.join(", ")
    ));
    Ok(planned)
}

async fn preview(
    session: &mut Session,
    arguments: &Arguments,
    burn_in: BurnInSpec,
) -> Result<Planned> {
    let kind = Kind::BurnIn(burn_in);
    let mut spec = launcher::run_spec(kind, &arguments.reach, &arguments.connection)?;
    let max_wait_ms = parse::milliseconds(arguments.max_wait);
    spec.when_idle = arguments.when_idle.then_some(WhenIdle { max_wait_ms });
    spec.sort();
    let preview = session.preview(&spec).await?;
    Ok(Planned { spec, preview })
}
