//! `fleetctl let-go`: asks this node's agent to close its GPUs, since one that is open cannot be
//! reset. The request is a file in the agent's state folder, and the reply is in its status file.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fleet_agent::status::LET_GO_FILE;
use fleet_platform::{os_text, write_public};

use crate::cli::node::LocalAgent;
use crate::cli::parse;
use crate::client::agent_status;
use crate::output::say;

/// A worker on a sick card may take 30 s to die.
const TIMEOUT: Duration = Duration::from_secs(45);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// What `fleetctl let-go` takes on the command line.
#[derive(clap::Args)]
pub struct Arguments {
    /// The agent opens its GPUs again after this long
    #[arg(
        long = "for",
        default_value = "10m",
        value_parser = parse::duration,
        value_name = "DURATION"
    )]
    time: Duration,
    /// Have the agent open its GPUs again now
    #[arg(long, conflicts_with = "time")]
    resume: bool,
    #[command(flatten)]
    agent: LocalAgent,
}

/// Makes the request, and returns once the agent has acted on it.
pub async fn run(arguments: Arguments) -> Result<ExitCode> {
    if arguments.resume {
        let long_ago = 0;
        keep_closed_until(&arguments.agent, long_ago)?;
        wait_until_closed_is(false, &arguments.agent).await?;
        say("The agent is watching its cards again.");
    } else {
        let duration_ms = parse::milliseconds(arguments.time);
        let until_unix_ms = fleet_platform::unix_ms().saturating_add(duration_ms);
        keep_closed_until(&arguments.agent, until_unix_ms)?;
        wait_until_closed_is(true, &arguments.agent).await?;
        say(&format!(
            "The agent has closed its cards, until {} or `fleetctl let-go --resume`.",
            fleet_diagnosis::timestamp(until_unix_ms)
        ));
    }
    Ok(ExitCode::SUCCESS)
}

fn keep_closed_until(agent: &LocalAgent, until_unix_ms: u64) -> Result<()> {
    let status = agent_status::read(agent)?;
    ensure!(
        agent_status::is_fresh(&status),
        "the agent is not running, so it holds no card"
    );
    let request = PathBuf::from(os_text::from_bytes(&status.state_dir)).join(LET_GO_FILE);
    write_public(&request, until_unix_ms.to_string().as_bytes()).with_context(|| {
        format!(
            "cannot write {}: run this as root, or as the agent's account",
            request.display()
        )
    })
}

async fn wait_until_closed_is(wanted: bool, agent: &LocalAgent) -> Result<()> {
    let problem = if wanted {
        "the agent still has a card open. A process that hangs on it ends only with a reboot"
    } else {
        "the agent has not opened its cards again. Its log may say why"
    };
    let began = Instant::now();
    while agent_status::read(agent)?.has_let_go != wanted {
        ensure!(began.elapsed() < TIMEOUT, problem);
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    Ok(())
}
