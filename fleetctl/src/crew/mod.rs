//! Agents that last as long as one command: through ssh, or through srun in an allocation.

pub mod agent;
mod slurm;
mod ssh;

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fleet_coordinator::{Coordinator, Listener};
use fleet_proto::{RunSpec, Selection, hostlist, run_spec};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, ChildStderr};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use self::slurm::Allocation;
use crate::cli::{Connection, Reach};
use crate::output::say;

/// An agent whose connection closes stops its load within this, and removes its files.
const TO_LEAVE: Duration = Duration::from_secs(10);
const MOST_COMPLAINT_BYTES: u64 = 16 << 10;

enum Way {
    Ssh,
    Srun,
}

pub struct Crew {
    way: Way,
    pub nodes: BTreeSet<String>,
    binary: Option<String>,
}

/// The processes that carry a crew.
pub struct Launched {
    carriers: JoinSet<()>,
    stop: CancellationToken,
    /// Nodes whose agents will never join.
    pub lost: mpsc::UnboundedReceiver<String>,
}

#[derive(Clone)]
struct Carrier {
    stop: CancellationToken,
    lost: mpsc::UnboundedSender<String>,
}

impl Reach {
    pub fn crew(&self, connection: &Connection) -> Result<Option<Crew>> {
        let allocation = Allocation::of_this_process()?;
        let binary = self.remote_binary.clone();
        if let Some(hosts) = &self.ssh {
            let nodes = Selection::parse_names(hosts).map_err(anyhow::Error::msg)?;
            ensure!(
                (1..=ssh::MOST_HOSTS).contains(&nodes.len()),
                "--ssh takes from 1 to {} hosts. For more, run a coordinator",
                ssh::MOST_HOSTS
            );
            return Ok(Some(Crew {
                way: Way::Ssh,
                nodes,
                binary,
            }));
        }
        let allocation =
            match self.srun {
                true => Some(allocation.context(
                    "--srun works inside an allocation: start one with salloc or sbatch",
                )?),
                false => allocation
                    .filter(|it| connection.remote.coordinator.is_none() && it.own.is_none()),
            };
        Ok(allocation.map(|it| Crew {
            way: Way::Srun,
            nodes: it.nodes,
            binary,
        }))
    }

    /// Inside an allocation, `all` is its nodes, whatever else a coordinator has. A crew's nodes are expected.
    pub fn spec(&self, mut kind: run_spec::Kind, connection: &Connection) -> Result<RunSpec> {
        let crew = self.crew(connection)?;
        let allocation = Allocation::of_this_process()?;
        let allocation =
            allocation.filter(|_| crew.is_none() && connection.remote.coordinator.is_some());
        let (selection, expected) = match &mut kind {
            run_spec::Kind::BurnIn(spec) => (&mut spec.nodes, Some(&mut spec.expect_nodes)),
            run_spec::Kind::Reproduce(spec) => (&mut spec.nodes, None),
        };
        let Selection { names, .. } = selection.parse().map_err(anyhow::Error::msg)?;
        if let (Some(crew), Some(expected)) = (crew, expected) {
            let absent = crew
                .nodes
                .iter()
                .filter(|name| names.as_ref().is_none_or(|names| names.contains(*name)));
            *expected = [hostlist::fold(absent), expected.clone()].join(",");
        }
        if let Some(allocation) = allocation.as_ref().filter(|_| names.is_none()) {
            let labels = hostlist::terms(selection)
                .filter(|term| term.contains('='))
                .map(String::from);
            *selection = [allocation
                .own
                .clone()
                .unwrap_or_else(|| hostlist::fold(&allocation.nodes))]
            .into_iter()
            .chain(labels)
            .collect::<Vec<_>>()
            .join(",");
        }
        Ok(RunSpec {
            kind: Some(kind),
            allocation: allocation.map(|it| it.id).unwrap_or_default(),
            on_drained: self.on_drained,
        })
    }
}

impl Crew {
    pub fn needs_tls(&self) -> bool {
        matches!(self.way, Way::Srun)
    }

    /// Adds the listeners that its agents come to. `folder` is private.
    pub async fn launch(
        &self,
        coordinator: &Coordinator,
        folder: &std::path::Path,
        listeners: &mut Vec<Listener>,
    ) -> Result<Launched> {
        let (losing, lost) = mpsc::unbounded_channel();
        let stop = CancellationToken::new();
        let mut carriers = JoinSet::new();
        let carrier = Carrier {
            stop: stop.clone(),
            lost: losing,
        };
        let how = if self.needs_tls() { "srun" } else { "ssh" };
        say(&format!(
            "Starting temporary agents on {}, through {how}.",
            hostlist::fold(&self.nodes)
        ));
        match self.way {
            Way::Ssh => ssh::launch(self, &carrier, folder, listeners, &mut carriers).await?,
            Way::Srun => {
                slurm::launch(self, carrier, coordinator, listeners, &mut carriers).await?
            }
        }
        Ok(Launched {
            carriers,
            stop,
            lost,
        })
    }
}

impl Launched {
    pub async fn dismiss(self) {
        self.stop.cancel();
        self.carriers.join_all().await;
    }
}

/// Passes on the start of what a launcher prints, which is why it failed, if it did.
async fn relay_complaints(name: String, stderr: Option<ChildStderr>) {
    let Some(mut stderr) = stderr else { return };
    let mut lines = BufReader::new((&mut stderr).take(MOST_COMPLAINT_BYTES)).lines();
    while let Ok(Some(line)) = lines.next_line().await {
        say(&format!("{name}: {}", line.trim()));
    }
    tokio::io::copy(&mut stderr, &mut tokio::io::sink())
        .await
        .ok();
}

/// Its standard input has been closed, which is what tells an agent to go.
async fn see_off(mut child: Child) {
    if tokio::time::timeout(TO_LEAVE, child.wait()).await.is_err() {
        child.kill().await.ok();
    }
}
