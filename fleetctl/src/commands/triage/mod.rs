//! `fleetctl triage`: reads a failed job's logs, and what its nodes saw, and has them judged.
//! With `--live`, it also looks at the jobs that are still running there.

mod live;
mod log_files;
mod recorded;

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use fleet_diagnosis::LiveEvidence;
use fleet_logs::Signatures;
use fleet_proto::{HistoryRequest, NodeHistory, NodeSnapshot, Selection};

use crate::cli::node::{DEFAULT_KERNEL_LOG, KERNEL_LOG_VARIABLE};
use crate::cli::{Remote, ReportOptions, parse};
use crate::client::{Session, replies};
use crate::config::{rules, this_node};
use crate::exit::WrongUsage;
use crate::output::report_writer::ReportWriter;
use crate::output::say;

/// What `fleetctl triage` takes on the command line.
#[derive(clap::Args)]
pub struct Arguments {
    /// Log files, or folders of them, plain or compressed. `-` is standard input
    /// [default: standard input]
    files: Vec<PathBuf>,
    /// Also read what the agents of these nodes have seen: `all`, a hostlist or labels
    #[arg(long, value_parser = parse::selection, value_name = "SELECTION")]
    nodes: Option<String>,
    /// How far back to look on those nodes
    #[arg(long, default_value = "2h", value_parser = parse::duration, requires = "nodes")]
    since: Duration,
    /// A TOML file of your own log signatures and findings. Can be repeated
    #[arg(long, value_name = "FILE")]
    rules: Vec<PathBuf>,
    #[command(flatten)]
    remote: Remote,
    /// This machine's kernel log, which --nodes reads when no coordinator is configured
    #[arg(
        long,
        env = KERNEL_LOG_VARIABLE,
        default_value = DEFAULT_KERNEL_LOG,
        value_name = "FILE"
    )]
    kernel_log: PathBuf,
    #[command(flatten)]
    report: ReportOptions,
    #[command(flatten)]
    live: live::Options,
}

/// Prints the report, and exits with the status of its cause.
pub async fn run(arguments: Arguments) -> Result<ExitCode> {
    let writer = ReportWriter::open(&arguments.report)?;
    let rules = rules::load(&arguments.rules)?;
    let signatures = Signatures::new(rules.signatures).map_err(|why| anyhow!("--rules: {why}"))?;
    let period_ms = parse::milliseconds(arguments.since);
    let since_ms = fleet_platform::unix_ms().saturating_sub(period_ms);
    let report = if let Some(recorded) = recorded::RecordedPaths::among(&arguments.files) {
        ensure!(
            arguments.nodes.is_none() && !arguments.live.live,
            WrongUsage::new("a recording has what its nodes saw, so leave out --nodes and --live")
        );
        recorded.judge(&rules.meanings, &signatures)?
    } else if arguments.live.live {
        // A wrong path is better told before the look than after it.
        let logs = log_files::read_all(&arguments.files, &signatures)?;
        let (snapshots, histories) = look_at_jobs(&arguments, &signatures).await?;
        let evidence = LiveEvidence {
            snapshots,
            logs,
            histories,
            since_ms,
            has_stalled: false,
            is_over_ssh: arguments.live.ssh.is_some(),
        };
        fleet_diagnosis::triage_live(&rules.meanings, evidence)
    } else {
        let paths = paths_or_stdin(&arguments)?;
        let histories = look_back(&arguments, &signatures).await?;
        let logs = log_files::read_all(&paths, &signatures)?;
        fleet_diagnosis::triage(&rules.meanings, logs, &histories, since_ms)
    };
    writer.write(&report, &report)
}

fn paths_or_stdin(arguments: &Arguments) -> Result<Vec<PathBuf>> {
    if !arguments.files.is_empty() || arguments.nodes.is_some() {
        return Ok(arguments.files.clone());
    }
    if std::io::stdin().is_terminal() {
        bail!(WrongUsage::new(
            "give some files or folders, pipe a log in, or pass --nodes"
        ));
    }
    Ok(vec![log_files::STDIN.into()])
}

/// What the selected nodes have seen lately.
async fn look_back(arguments: &Arguments, signatures: &Signatures) -> Result<Vec<NodeHistory>> {
    let Some(selection) = &arguments.nodes else {
        return Ok(Vec::new());
    };
    if arguments.remote.coordinator.is_some() {
        let mut session = Session::connect(&arguments.remote).await?;
        return ask_for_histories(&mut session, selection, arguments.since).await;
    }
    let config = this_machine(selection, arguments)?;
    Ok(vec![fleet_agent::look_back(&config, signatures).await])
}

/// The selected nodes' running jobs, and what those nodes have seen lately.
async fn look_at_jobs(
    arguments: &Arguments,
    signatures: &Signatures,
) -> Result<(Vec<NodeSnapshot>, Vec<NodeHistory>)> {
    let Arguments { live, remote, .. } = arguments;
    let selection = arguments.nodes.as_deref().unwrap_or("all");
    if let Some(snapshots) = live.look_with_own_agents(remote, selection).await? {
        return Ok((snapshots, Vec::new()));
    }
    if remote.coordinator.is_none() {
        let config = this_machine(selection, arguments)?;
        live.announce();
        let snapshot = fleet_agent::take_snapshot(&config, &live.look(), None).await;
        let history = fleet_agent::look_back(&config, signatures).await;
        return Ok((vec![snapshot], vec![history]));
    }
    if arguments.nodes.is_none() {
        bail!(WrongUsage::new(
            "say with --nodes where the job runs. `--nodes all` looks at the whole fleet"
        ));
    }
    let mut session = Session::connect(remote).await?;
    live.announce();
    let snapshots = live::ask(&mut session, selection, live.look()).await?;
    let histories = ask_for_histories(&mut session, selection, arguments.since).await?;
    Ok((snapshots, histories))
}

async fn ask_for_histories(
    session: &mut Session,
    selection: &str,
    period: Duration,
) -> Result<Vec<NodeHistory>> {
    let request = HistoryRequest {
        nodes: selection.into(),
        period_ms: parse::milliseconds(period),
    };
    let pieces = replies::collect(session.client.get_history(request).await?).await?;
    // A long history comes in several pieces, one after the other, each with the node's inventory.
    let mut histories: Vec<NodeHistory> = Vec::new();
    for piece in pieces {
        match histories.last_mut() {
            Some(last) if last.inventory == piece.inventory => {
                last.observations.extend(piece.observations);
            }
            _ => histories.push(piece),
        }
    }
    Ok(histories)
}

/// The settings with which this machine is read, if it is among the selected nodes.
fn this_machine(selection: &str, arguments: &Arguments) -> Result<fleet_agent::Config> {
    let mut config = this_node::agent_config_from_environment(None)?;
    config.kernel_log.clone_from(&arguments.kernel_log);
    let node = &config.node;
    let no_labels = BTreeMap::new();
    let is_selected = selection
        .parse::<Selection>()
        .is_ok_and(|selection| selection.admits(node, &no_labels));
    ensure!(
        is_selected,
        "no coordinator is configured, so the only node is this one, {node}: pass --coordinator, \
         or --nodes all"
    );
    say("No coordinator is configured, so only this machine is read.");
    Ok(config)
}
