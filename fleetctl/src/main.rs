//! The one binary: client, coordinator, agent, and the agent's children.

mod access;
mod analyze;
mod bundle;
mod burn_in;
mod cli;
mod config;
mod coordinator;
mod crew;
mod data_dir;
mod doctor;
mod embedded;
mod epilog;
mod follow;
mod health;
mod invites;
mod launch;
mod output;
mod outputs;
mod progress;
mod quarantine;
mod queries;
mod record;
mod reference;
mod remote;
mod reports;
mod reproduce;
mod retest;
mod rules;
mod services;
mod session;
mod suite;
mod tee;
mod toml_file;
mod triage;

use std::process::ExitCode;

use anyhow::Result;

use crate::cli::Verb;
use crate::output::say;

/// glibc's keeps what each thread has freed to that thread, which costs a coordinator of 10,000 nodes hundreds of MiB.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const COULD_NOT_RUN: u8 = 1;
const WRONG_USAGE: u8 = 2;

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args_os()
        .skip(1)
        .map(|argument| argument.to_string_lossy().into())
        .collect();
    if let Some(status) = fleet_agent::child::run_if_asked(&arguments) {
        return status;
    }
    let verb = match config::parse_arguments() {
        Ok(verb) => verb,
        Err(error) => {
            let status = match error.downcast_ref::<clap::Error>() {
                Some(usage) => (usage.print().ok(), usage.exit_code() as u8).1,
                None => complain(&error).max(WRONG_USAGE),
            };
            // To Nagios a 2 is a dead card, and to Slurm any failure of an epilog is a sick node.
            return match arguments.first().map(String::as_str) {
                Some("health") if status != 0 => health::NOT_KNOWN,
                Some("epilog") => 0,
                _ => status,
            }
            .into();
        }
    };
    // Only a standing coordinator has work for many threads, and an agent's node may have hundreds of cores.
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    if !matches!(verb, Verb::Coordinator(_)) {
        runtime.worker_threads(2);
    }
    let outcome = runtime
        .enable_all()
        .build()
        .map_err(Into::into)
        .and_then(|runtime| {
            let outcome = runtime.block_on(dispatch(verb));
            // A thread that waits on stdin would hold up an orderly shutdown for ever.
            runtime.shutdown_timeout(std::time::Duration::from_millis(100));
            outcome
        });
    ExitCode::from(outcome.unwrap_or_else(|error| complain(&error)))
}

/// Returns the exit status.
async fn dispatch(verb: Verb) -> Result<u8> {
    match verb {
        Verb::BurnIn(arguments) => burn_in::run(arguments).await,
        Verb::Triage(arguments) => triage::run(arguments).await,
        Verb::Reproduce(arguments) => reproduce::run(arguments).await,
        Verb::Record(arguments) => record::run(arguments).await,
        Verb::Analyze(arguments) => analyze::run(arguments).await,
        Verb::History { card, client } => queries::history(card, &client).await,
        Verb::Explain(arguments) => triage::explain(arguments),
        Verb::Nodes { nodes, client } => queries::nodes(nodes, &client).await,
        Verb::Suites { name, format } => suite::show(name.as_deref(), format),
        Verb::Runs { limit, client } => queries::runs(limit, &client).await,
        Verb::Report(arguments) => reports::report(arguments).await,
        Verb::Diff(arguments) => reports::diff(arguments).await,
        Verb::Ack(arguments) => reports::acknowledge(arguments).await,
        Verb::Bundle(arguments) => bundle::run(arguments).await,
        Verb::Schema => reference::schema(),
        Verb::Completions { shell } => reference::completions(shell),
        Verb::Man { folder } => reference::man(&folder),
        Verb::Watch { run, client, views } => queries::watch(run, &client, &views).await,
        Verb::Cancel { run, client } => queries::cancel(run, &client).await,
        Verb::Coordinator(arguments) => coordinator::run(arguments).await,
        Verb::Backup { file, data_dir } => coordinator::back_up(&file, data_dir).await,
        Verb::Token(arguments) => access::token(arguments).await,
        Verb::Login { remote, joining } => access::login(remote, joining).await,
        Verb::Access(client) => access::list(&client).await,
        Verb::Revoke(arguments) => access::revoke(arguments).await,
        Verb::Audit { limit, client } => access::audit(limit, &client).await,
        Verb::Forget { nodes, client } => access::forget(nodes, &client).await,
        Verb::Agent(arguments) => services::agent(arguments).await,
        Verb::Health(arguments) => Ok(health::answer(&arguments)),
        Verb::LetGo(arguments) => health::let_go(&arguments).await,
        Verb::Doctor(arguments) => doctor::run(arguments).await,
        Verb::Quarantine(arguments) => quarantine::run(arguments).await,
        Verb::Epilog(connection) => Ok(epilog::run(&connection).await),
        Verb::TemporaryAgent(arguments) => crew::agent::run(arguments).await,
        Verb::Background { data_dir } => embedded::background(&data_dir).await,
    }
}

fn complain(error: &anyhow::Error) -> u8 {
    let status = error.downcast_ref::<tonic::Status>();
    let mut message = String::new();
    // Some errors repeat their source's words.
    for cause in error.chain() {
        let text = cause
            .downcast_ref::<tonic::Status>()
            .map_or_else(|| cause.to_string(), |status| status.message().into());
        if !message.contains(&text) {
            message += &format!(": {text}");
        }
    }
    // A service's last words are a line of its log.
    if tracing::dispatcher::has_been_set() {
        tracing::error!(
            "{}",
            fleet_proto::text::printable(message.trim_start_matches(": "))
        );
    } else {
        say(&format!("fleetctl{message}"));
    }
    if status.is_some_and(|status| status.code() == tonic::Code::InvalidArgument) {
        WRONG_USAGE
    } else {
        COULD_NOT_RUN
    }
}
