//! `fleetctl health`: gives this node's last verdict to a monitoring system, in that system's own
//! exit statuses. It only reads a file that the agent keeps, so it answers at once.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use fleet_diagnosis::Verdict;
use fleet_proto::text::{duration, printable};
use fleet_proto::{AgentStatus, NodeVerdict};
use serde_json::json;

use crate::cli::Format;
use crate::cli::node::LocalAgent;
use crate::client::agent_status::{self, is_fresh};
use crate::config::folders;
use crate::output;

/// Nagios's exit status for "unknown". No other caller takes it for a verdict.
pub const NAGIOS_UNKNOWN: u8 = 3;

/// What `fleetctl health` takes on the command line.
#[derive(clap::Args)]
pub struct Arguments {
    /// The program that is asking, which decides the exit statuses
    #[arg(
        long = "for",
        value_enum,
        default_value = "nagios",
        ignore_case = true,
        value_name = "CALLER"
    )]
    caller: Caller,
    #[command(flatten)]
    agent: LocalAgent,
    /// The output's format
    #[arg(long, value_enum, default_value = "text", ignore_case = true)]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Caller {
    /// 0 pass, 1 suspect, 2 fail, 3 untested or not known
    Nagios,
    /// node-problem-detector: 0 pass, 1 suspect or fail, 2 untested or not known
    Npd,
    /// 1 for a confirmed failure of the hardware, and otherwise 0
    Slurm,
    /// 0 while this container's agent or coordinator is alive, whatever the verdict
    Container,
}

/// What a caller is told.
struct Answer {
    exit_status: u8,
    line: String,
}

/// Prints one line, and returns the caller's exit status for the verdict.
pub fn run(arguments: Arguments) -> ExitCode {
    let status = agent_status::read(&arguments.agent);
    let is_agent_alive = status.as_ref().is_ok_and(is_fresh);
    let node = trusted_verdict(status);
    // Nagios takes what follows a bar for performance data.
    let mut summary = printable(&node.summary).replace('|', "/");
    if node.simulated {
        summary += " (simulated)";
    }
    let plain_line = format!("{}: {summary}", node.verdict);
    let answer = match arguments.caller {
        Caller::Nagios => for_nagios(verdict_of(&node), &summary),
        Caller::Npd => Answer {
            exit_status: npd_status(verdict_of(&node)),
            line: plain_line,
        },
        Caller::Slurm => Answer {
            exit_status: u8::from(node.condemned),
            line: plain_line,
        },
        Caller::Container => for_container(is_agent_alive || is_coordinator_alive()),
    };
    let json = json!({
        "verdict": node.verdict,
        "summary": summary,
        "confirmed_failure": node.condemned,
        "sound": node.sound,
        "simulated": node.simulated,
    });
    output::answer(arguments.format, &(answer.line + "\n"), &json).ok();
    answer.exit_status.into()
}

/// Returns `None` for "unknown", and for any verdict that only a newer coordinator has.
fn verdict_of(node: &NodeVerdict) -> Option<Verdict> {
    serde_json::from_value(json!(node.verdict)).ok()
}

/// Bad news holds however old it is. Good news holds only while there is an agent that would have
/// heard of anything worse.
fn trusted_verdict(status: Result<AgentStatus>) -> NodeVerdict {
    let status = match status {
        Ok(status) => status,
        Err(error) => return unknown(format!("{error:#}")),
    };
    if let Some(node) = &status.verdict
        && let Some(Verdict::Fail | Verdict::Suspect) = verdict_of(node)
    {
        return node.clone();
    }
    if !is_fresh(&status) {
        let age_ms = fleet_platform::unix_ms().saturating_sub(status.unix_ms);
        return unknown(format!("the agent stopped {} ago", duration(age_ms)));
    }
    if !status.connected {
        return unknown("the agent has lost its coordinator".into());
    }
    status
        .verdict
        .unwrap_or_else(|| unknown("the coordinator has given no verdict yet".into()))
}

fn unknown(why: String) -> NodeVerdict {
    NodeVerdict {
        verdict: "unknown".into(),
        summary: why,
        ..NodeVerdict::default()
    }
}

fn for_nagios(verdict: Option<Verdict>, summary: &str) -> Answer {
    let (exit_status, state) = match verdict {
        Some(Verdict::Pass) => (0, "OK"),
        Some(Verdict::Suspect) => (1, "WARNING"),
        Some(Verdict::Fail) => (2, "CRITICAL"),
        Some(Verdict::Untested) | None => (NAGIOS_UNKNOWN, "UNKNOWN"),
    };
    let line = format!("GPU {state} - {summary}");
    Answer { exit_status, line }
}

fn npd_status(verdict: Option<Verdict>) -> u8 {
    match verdict {
        Some(Verdict::Pass) => 0,
        Some(Verdict::Suspect | Verdict::Fail) => 1,
        Some(Verdict::Untested) | None => 2,
    }
}

fn for_container(is_alive: bool) -> Answer {
    if is_alive {
        Answer {
            exit_status: 0,
            line: "alive".into(),
        }
    } else {
        Answer {
            exit_status: 1,
            line: "no agent or coordinator is alive here".into(),
        }
    }
}

fn is_coordinator_alive() -> bool {
    let given = std::env::var_os("FLEETCTL_DATA_DIR").map(PathBuf::from);
    let Ok(data_dir) = folders::coordinator_data_dir(given.as_deref()) else {
        return false;
    };
    fleet_platform::local_socket::is_listening(&folders::admin_socket(&data_dir))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::client::agent_status::STALE_MS;

    fn status(verdict: &str) -> AgentStatus {
        AgentStatus {
            unix_ms: fleet_platform::unix_ms(),
            connected: true,
            verdict: Some(NodeVerdict {
                verdict: verdict.into(),
                ..NodeVerdict::default()
            }),
            ..AgentStatus::default()
        }
    }

    fn stale(mut status: AgentStatus) -> AgentStatus {
        status.unix_ms -= STALE_MS;
        status
    }

    fn disconnected(mut status: AgentStatus) -> AgentStatus {
        status.connected = false;
        status
    }

    #[test]
    fn a_pass_needs_a_live_agent_and_a_failure_does_not() {
        let trusted = |status| trusted_verdict(Ok(status)).verdict;
        assert_eq!(trusted(status("pass")), "pass");
        assert_eq!(trusted(stale(status("pass"))), "unknown");
        assert_eq!(trusted(disconnected(status("pass"))), "unknown");
        assert_eq!(trusted(stale(disconnected(status("fail")))), "fail");
    }

    #[test]
    fn each_verdict_has_its_callers_exit_status() {
        for (word, nagios, npd) in [
            ("pass", 0, 0),
            ("suspect", 1, 1),
            ("fail", 2, 1),
            ("untested", 3, 2),
            ("from-a-newer-release", 3, 2),
        ] {
            let verdict = verdict_of(&trusted_verdict(Ok(status(word))));
            assert_eq!(for_nagios(verdict, "").exit_status, nagios, "{word}");
            assert_eq!(npd_status(verdict), npd, "{word}");
        }
    }
}
