//! `fleetctl triage`: reads a failed job's logs, and what its nodes saw, and has them judged.

mod log_files;

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use fleet_logs::Signatures;
use fleet_proto::{HistoryRequest, NodeHistory, Selection};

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
}

/// Prints the report, and exits with the status of its cause.
pub async fn run(arguments: Arguments) -> Result<ExitCode> {
    let writer = ReportWriter::open(&arguments.report)?;
    let rules = rules::load(&arguments.rules)?;
    let signatures = Signatures::new(rules.signatures).map_err(|why| anyhow!("--rules: {why}"))?;
    let mut paths = arguments.files;
    if paths.is_empty() && arguments.nodes.is_none() {
        if std::io::stdin().is_terminal() {
            bail!(WrongUsage::new(
                "give some files or folders, pipe a log in, or pass --nodes"
            ));
        }
        paths.push(log_files::STDIN.into());
    }
    let period_ms = parse::milliseconds(arguments.since);
    let since_ms = fleet_platform::unix_ms().saturating_sub(period_ms);
    let histories = match arguments.nodes {
        None => Vec::new(),
        Some(nodes) if arguments.remote.coordinator.is_some() => {
            ask_coordinator(&arguments.remote, HistoryRequest { nodes, period_ms }).await?
        }
        Some(nodes) => vec![look_at_this_node(&nodes, arguments.kernel_log, &signatures).await?],
    };
    let logs = log_files::read_all(&paths, &signatures)?;
    let report = fleet_diagnosis::triage(&rules.meanings, logs, &histories, since_ms);
    writer.write(&report, &report)
}

async fn ask_coordinator(remote: &Remote, request: HistoryRequest) -> Result<Vec<NodeHistory>> {
    let mut session = Session::connect(remote).await?;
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

/// Reads this machine's GPUs and kernel log. Nothing else in triage needs the agent's code.
async fn look_at_this_node(
    selection: &str,
    kernel_log: PathBuf,
    signatures: &Signatures,
) -> Result<NodeHistory> {
    let mut config = this_node::agent_config_from_environment(None)?;
    config.kernel_log = kernel_log;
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
    Ok(fleet_agent::look_back(&config, signatures).await)
}
