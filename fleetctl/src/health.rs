//! `fleetctl health` and `fleetctl let-go`, which reach this node's agent through its files.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fleet_agent::status::{self, LET_GO_FILE, REWRITTEN_EVERY_MS};
use fleet_platform::unix_ms;
use fleet_proto::text::{duration, printable};
use fleet_proto::{AgentStatus, NodeVerdict};
use serde_json::json;

use crate::cli::{self, Asker, Health, LetGo, OwnAgent};
use crate::output::say;
use crate::{data_dir, queries, services};

/// Nagios's own, and no verdict to the others.
pub const NOT_KNOWN: u8 = 3;
const STALE_MS: u64 = 6 * REWRITTEN_EVERY_MS;
/// A worker on a sick card may take 30 s to die.
const TO_LET_GO: Duration = Duration::from_secs(45);

fn read(agent: &OwnAgent) -> Result<AgentStatus> {
    let path = services::places(agent)?.2;
    status::read(&path).with_context(|| format!("no agent's status in {}", path.display()))
}

fn is_fresh(status: &AgentStatus) -> bool {
    unix_ms().abs_diff(status.unix_ms) < STALE_MS
}

/// Bad news stands, however old. Good news needs an agent that would have heard of any worse.
fn verdict(status: &Result<AgentStatus>) -> NodeVerdict {
    let unknown = |summary| NodeVerdict {
        verdict: "unknown".into(),
        summary,
        ..NodeVerdict::default()
    };
    let status = match status {
        Ok(status) => status,
        Err(error) => return unknown(format!("{error:#}")),
    };
    match &status.verdict {
        Some(verdict) if ["fail", "suspect"].contains(&&*verdict.verdict) => verdict.clone(),
        _ if !is_fresh(status) => unknown(format!(
            "the agent stopped {} ago",
            duration(unix_ms().saturating_sub(status.unix_ms))
        )),
        _ if !status.connected => unknown("the agent has lost its coordinator".into()),
        verdict => verdict
            .clone()
            .unwrap_or_else(|| unknown("the coordinator has given no verdict yet".into())),
    }
}

fn has_live_coordinator() -> bool {
    let folder = std::env::var_os("FLEETCTL_DATA_DIR")
        .map(Into::into)
        .or_else(|| data_dir::default_path("coordinator").ok());
    folder.is_some_and(|folder| {
        std::os::unix::net::UnixStream::connect(folder.join("socket")).is_ok()
    })
}

pub fn answer(
    Health {
        asker,
        agent,
        format,
    }: &Health,
) -> u8 {
    let status = read(agent);
    let NodeVerdict {
        verdict,
        summary,
        condemned,
        sound,
        simulated,
        ..
    } = verdict(&status);
    let rank = ["pass", "suspect", "fail"]
        .iter()
        .position(|it| *it == verdict)
        .map_or(NOT_KNOWN, |it| it as u8);
    let summary =
        printable(&summary).replace('|', "/") + if simulated { " (simulated)" } else { "" };
    let (exit_status, line) = match asker {
        Asker::Nagios => (
            rank,
            format!(
                "GPU {} - {summary}",
                ["OK", "WARNING", "CRITICAL", "UNKNOWN"][usize::from(rank)]
            ),
        ),
        Asker::Npd => (
            [0, 1, 1, 2][usize::from(rank)],
            format!("{verdict}: {summary}"),
        ),
        Asker::Slurm => (condemned.into(), format!("{verdict}: {summary}")),
        Asker::Container if status.as_ref().is_ok_and(is_fresh) || has_live_coordinator() => {
            (0, "alive".into())
        }
        Asker::Container => (1, "no agent or coordinator is alive here".into()),
    };
    let value = json!({"verdict": verdict, "summary": summary, "confirmed_failure": condemned, "sound": sound, "simulated": simulated});
    queries::print_as(*format, line + "\n", &value).ok();
    exit_status
}

pub async fn let_go(
    LetGo {
        time,
        resume,
        agent,
    }: &LetGo,
) -> Result<u8> {
    let status = read(agent)?;
    ensure!(
        is_fresh(&status),
        "the agent is not running, so it holds no card"
    );
    let request = Path::new(OsStr::from_bytes(&status.state_dir)).join(LET_GO_FILE);
    let until_ms = if *resume {
        0
    } else {
        unix_ms().saturating_add(cli::milliseconds(*time))
    };
    status::write_public(&request, until_ms.to_string().as_bytes()).with_context(|| {
        format!(
            "cannot write {}: run this as root, or as the agent's account",
            request.display()
        )
    })?;
    let began = Instant::now();
    while read(agent)?.has_let_go == *resume {
        ensure!(
            began.elapsed() < TO_LET_GO,
            "the agent still has a card open. A process that hangs on it ends only with a reboot"
        );
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    say(&match resume {
        true => "The agent is watching its cards again.".into(),
        false => format!(
            "The agent has closed its cards, until {} or `fleetctl let-go --resume`.",
            fleet_diagnosis::timestamp(until_ms)
        ),
    });
    Ok(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pass_needs_a_live_agent_and_a_failure_does_not() {
        let said = |word: &str, age_ms, connected| {
            let given = Some(NodeVerdict {
                verdict: word.into(),
                ..NodeVerdict::default()
            });
            verdict(&Ok(AgentStatus {
                unix_ms: unix_ms() - age_ms,
                verdict: given,
                connected,
                ..AgentStatus::default()
            }))
            .verdict
        };
        let all = [
            said("pass", 0, true),
            said("pass", STALE_MS, true),
            said("pass", 0, false),
            said("fail", STALE_MS, false),
        ];
        assert_eq!(all, ["pass", "unknown", "unknown", "fail"]);
    }
}
