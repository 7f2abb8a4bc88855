//! The verbs. Each has a file or a folder with its `Arguments` and its `run`, and none imports
//! another: what two of them need belongs in a lower layer.
//!
//! To add a verb, write its file, list it in [`Verb`] and [`Verb::run`], and give it an example in
//! `cli/examples.rs`. clap shows the doc comments of verbs and arguments as their help.

mod access;
mod ack;
mod agent;
mod analyze;
mod audit;
mod background;
mod backup;
mod bundle;
mod burn_in;
mod cancel;
mod completions;
mod coordinator;
mod diff;
mod doctor;
mod epilog;
mod explain;
mod forget;
mod health;
mod history;
mod let_go;
mod login;
mod man;
mod nodes;
mod quarantine;
mod record;
mod report;
mod reproduce;
mod revoke;
mod runs;
mod schema;
mod suites;
mod temporary_agent;
mod token;
mod triage;
mod watch;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Command, CommandFactory, Parser};

use crate::{cli, config, exit};

const EXIT_STATUSES: &str = "Exit status: 0 no fault, 1 could not run, 2 wrong usage, \
                             10 hardware, 11 code, 12 capacity, 13 environment, 14 undetermined.";

/// Tests GPU fleets, and tells hardware faults from code
#[derive(Parser)]
#[command(name = "fleetctl", version, after_help = EXIT_STATUSES)]
pub enum Verb {
    /// Stress-test the GPUs and hosts of some nodes, and give each device a verdict
    #[command(after_help = EXIT_STATUSES)]
    BurnIn(burn_in::Arguments),
    /// Read a failed job's logs, and say what caused the failure and what to do
    #[command(after_help = EXIT_STATUSES)]
    Triage(triage::Arguments),
    /// Run a failing job many times on different GPUs, to find what its failure depends on
    #[command(after_help = EXIT_STATUSES)]
    Reproduce(reproduce::Arguments),
    /// Run a job while watching this machine, and explain it if it fails. Exits as the job does
    Record(record::Arguments),
    /// Find what the failures of many past jobs have in common
    #[command(after_help = EXIT_STATUSES)]
    Analyze(analyze::Arguments),
    /// Show the history of a GPU, a slot or a node: its figures, faults and swaps
    History(history::Arguments),
    /// Say what an Xid, an SXid, a CUDA error or a finding code means
    Explain(explain::Arguments),
    /// List the nodes and their GPUs
    Nodes(nodes::Arguments),
    /// List the built-in test suites, or print one
    Suites(suites::Arguments),
    /// List the runs, newest first
    Runs(runs::Arguments),
    /// Print the report of one run, or with --fleet the state of every device across all runs
    Report(report::Arguments),
    /// Compare two burn-ins: which devices broke, were fixed or became slower
    Diff(diff::Arguments),
    /// Silence an open finding, with a reason and an end date, or accept a GPU's drift
    Ack(ack::Arguments),
    /// Pack the evidence against one GPU into an archive, for a return request (RMA)
    Bundle(bundle::Arguments),
    /// Follow a run to its end, and print its report. Ctrl-C leaves the run going
    Watch(watch::Arguments),
    /// Stop a run on every node, and keep its results so far
    Cancel(cancel::Arguments),
    /// Run the coordinator daemon, which directs a fleet's agents and stores their results
    Coordinator(coordinator::Arguments),
    /// Run the agent daemon, which watches this node and tests it for a coordinator
    Agent(agent::Arguments),
    /// Print this node's last verdict, for Slurm, node-problem-detector or Nagios. Tests nothing
    Health(health::Arguments),
    /// Check this machine's driver, permissions, clock and connection to the coordinator
    Doctor(doctor::Arguments),
    /// Have this node's agent close its GPUs for a while, so that they can be reset
    LetGo(let_go::Arguments),
    /// Drain or taint the nodes with a confirmed failure, and return those that have passed since
    Quarantine(quarantine::Arguments),
    /// Store a Slurm job's outcome for `analyze`. Run it as EpilogSlurmctld. Always exits with 0
    Epilog(epilog::Arguments),
    /// Make a token, and print the command with which a node joins or a person logs in
    Token(token::Arguments),
    /// Exchange a token for your own certificate
    Login(login::Arguments),
    /// List the tokens and certificates that give access to the coordinator
    Access(access::Arguments),
    /// Revoke a token, or the certificates of some nodes or of a user. Takes effect at once
    Revoke(revoke::Arguments),
    /// Show the audit log: who changed what
    Audit(audit::Arguments),
    /// Remove retired nodes, so that `--nodes all` no longer expects them
    Forget(forget::Arguments),
    /// Copy a coordinator's SQLite store to a file while it runs, or into PostgreSQL
    Backup(backup::Arguments),
    /// Print the report's JSON Schema
    Schema,
    /// Print a shell's completion script
    Completions(completions::Arguments),
    /// Write the man pages into a folder
    Man(man::Arguments),
    /// The agent that --ssh and --srun start on each node
    #[command(hide = true)]
    TemporaryAgent(temporary_agent::Arguments),
    /// The process that keeps a detached run going when no coordinator is configured
    #[command(hide = true)]
    Background(background::Arguments),
}

impl Verb {
    /// Does what the user asked for, and returns the exit status.
    pub async fn run(self) -> Result<ExitCode> {
        match self {
            Self::BurnIn(arguments) => burn_in::run(arguments).await,
            Self::Triage(arguments) => triage::run(arguments).await,
            Self::Reproduce(arguments) => reproduce::run(arguments).await,
            Self::Record(arguments) => record::run(arguments).await,
            Self::Analyze(arguments) => analyze::run(arguments).await,
            Self::History(arguments) => history::run(arguments).await,
            Self::Explain(arguments) => explain::run(arguments),
            Self::Nodes(arguments) => nodes::run(arguments).await,
            Self::Suites(arguments) => suites::run(arguments),
            Self::Runs(arguments) => runs::run(arguments).await,
            Self::Report(arguments) => report::run(arguments).await,
            Self::Diff(arguments) => diff::run(arguments).await,
            Self::Ack(arguments) => ack::run(arguments).await,
            Self::Bundle(arguments) => bundle::run(arguments).await,
            Self::Watch(arguments) => watch::run(arguments).await,
            Self::Cancel(arguments) => cancel::run(arguments).await,
            Self::Coordinator(arguments) => coordinator::run(arguments).await,
            Self::Agent(arguments) => agent::run(arguments).await,
            Self::Health(arguments) => Ok(health::run(arguments)),
            Self::Doctor(arguments) => doctor::run(arguments).await,
            Self::LetGo(arguments) => let_go::run(arguments).await,
            Self::Quarantine(arguments) => quarantine::run(arguments).await,
            Self::Epilog(arguments) => Ok(epilog::run(arguments).await),
            Self::Token(arguments) => token::run(arguments).await,
            Self::Login(arguments) => login::run(arguments).await,
            Self::Access(arguments) => access::run(arguments).await,
            Self::Revoke(arguments) => revoke::run(arguments).await,
            Self::Audit(arguments) => audit::run(arguments).await,
            Self::Forget(arguments) => forget::run(arguments).await,
            Self::Backup(arguments) => backup::run(arguments).await,
            Self::Schema => schema::run(),
            Self::Completions(arguments) => completions::run(arguments, command_line()),
            Self::Man(arguments) => man::run(arguments, command_line()),
            Self::TemporaryAgent(arguments) => temporary_agent::run(arguments).await,
            Self::Background(arguments) => background::run(arguments).await,
        }
    }
}

/// The definition of the whole command line, without the config file's defaults.
pub fn command_line() -> Command {
    Verb::command()
        .mut_subcommands(config::file::with_config_flag)
        .mut_subcommands(cli::with_examples)
}

/// The exit status for a command line or a config file that did not parse.
pub fn wrong_usage_status(words: &[String]) -> ExitCode {
    match words.first().map(String::as_str) {
        // To Nagios the usual status, 2, would mean a dead GPU.
        Some("health") => health::NAGIOS_UNKNOWN.into(),
        // To Slurm any failure of an epilog means a sick node.
        Some("epilog") => ExitCode::SUCCESS,
        // Nothing but a bad card may keep a job from starting.
        Some("burn-in") if words.iter().any(|word| word == "--before-job") => {
            crate::output::say("No GPU was tested, because of that mistake.");
            ExitCode::SUCCESS
        }
        _ => exit::WRONG_USAGE.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Splits at spaces, except between single quotes.
    fn shell_words(line: &str) -> Vec<&str> {
        let mut words = Vec::new();
        for (index, part) in line.split('\'').enumerate() {
            let is_quoted = index % 2 == 1;
            if is_quoted {
                words.push(part);
            } else {
                words.extend(part.split_whitespace());
            }
        }
        words
    }

    #[test]
    fn every_example_parses() {
        for example in cli::EXAMPLES.lines() {
            if let Err(error) = Verb::try_parse_from(shell_words(&format!("fleetctl {example}"))) {
                panic!("{example}: {error}");
            }
        }
    }

    #[test]
    fn every_verb_has_an_example_and_every_argument_has_help() {
        for verb in command_line().get_subcommands() {
            let name = verb.get_name();
            let has_example = cli::EXAMPLES
                .lines()
                .any(|example| example.split(' ').next() == Some(name));
            assert!(has_example || verb.is_hide_set(), "{name} has no example");
            for argument in verb.get_arguments() {
                let id = argument.get_id();
                assert!(argument.get_help().is_some(), "{name}: {id} has no help");
            }
        }
    }
}
