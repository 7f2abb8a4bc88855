//! A command's connection to its coordinator: a configured one, another command's, or its own.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use fleet_diagnosis::Report;
use fleet_proto::{ListNodesRequest, ListRunsRequest, Node, ReportPiece, Run, RunRequest};
use fleet_rpc::control_client::ControlClient;
use serde::de::DeserializeOwned;

use tonic::transport::Channel;
use tonic::{Response, Status, Streaming};

use crate::cli::{Connection, Reach, Remote};
use crate::crew::Crew;
use crate::data_dir::{self, DataDir, Holder};
use crate::embedded::{self, Embedded};
use crate::output::say;
use crate::services::node_name;

/// How long to wait for another command to let go of the data directory.
const LOCK_PATIENCE: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(50);

/// What a command needs when no coordinator is configured.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    Store,
    Agent,
    Run,
    DetachedRun,
}

#[derive(Clone)]
enum Place {
    Configured(Remote),
    Local(PathBuf),
}

pub struct Session {
    pub client: ControlClient<Channel>,
    place: Place,
    embedded: Option<Embedded>,
}

pub async fn connect(remote: &Remote) -> Result<ControlClient<Channel>> {
    crate::remote::connect(remote).await.map(ControlClient::new)
}

pub async fn all<T>(call: Result<Response<Streaming<T>>, Status>) -> Result<Vec<T>> {
    let mut stream = call?.into_inner();
    let mut items = Vec::new();
    while let Some(item) = stream.message().await? {
        items.push(item);
    }
    Ok(items)
}

/// Homes are shared between the nodes of a cluster, and a store cannot be.
fn local_path(client: &Connection) -> Result<PathBuf> {
    client.data_dir.clone().map_or_else(
        || data_dir::default_path(&format!("local/{}", node_name(None)?)),
        Ok,
    )
}

impl Session {
    /// Runs a verb, which gives the exit status, and closes the session whatever comes of it.
    pub async fn with(
        client: &Connection,
        need: Need,
        verb: impl AsyncFnOnce(&mut Self) -> Result<u8>,
    ) -> Result<u8> {
        let place = match client.remote.coordinator {
            Some(_) => Place::Configured(client.remote.clone()),
            None => Place::Local(local_path(client)?),
        };
        if let (Place::Local(path), true) = (&place, need != Need::Store) {
            say(&format!(
                "No coordinator is configured, so one runs here, for this machine alone. Its store is in {}.",
                path.display()
            ));
        }
        let mut session = Self::at(place, need).await?;
        let outcome = verb(&mut session).await;
        session.close(outcome).await
    }

    /// For a verb that starts a run, which may need temporary agents.
    pub async fn reaching(
        client: &Connection,
        reach: &Reach,
        need: Need,
        verb: impl AsyncFnOnce(&mut Self) -> Result<u8>,
    ) -> Result<u8> {
        let Some(crew) = reach.crew(client)? else {
            return Self::with(client, need, verb).await;
        };
        anyhow::ensure!(
            need != Need::DetachedRun,
            "temporary agents end with this command, so it cannot --detach"
        );
        let path = local_path(client)?;
        let Ok(data_dir) = DataDir::take(&path)? else {
            bail!(
                "another fleetctl is using {}: wait for it, or pass another --data-dir",
                path.display()
            )
        };
        let embedded = Embedded::start(data_dir, false, Some(&crew)).await?;
        embedded
            .data_dir
            .announce(&Holder::BurnIn(embedded.address.clone()))?;
        let client = connect(&embedded.address.clone().into()).await?;
        let mut session = Self {
            client,
            place: Place::Local(path),
            embedded: Some(embedded),
        };
        let outcome = async {
            session.wait_for(&crew).await?;
            verb(&mut session).await
        }
        .await;
        session.close(outcome).await
    }

    /// Until each agent has joined or failed, or none has for a long time.
    async fn wait_for(&mut self, crew: &Crew) -> Result<()> {
        let mut awaited = crew.nodes.clone();
        let mut last_news = Instant::now();
        while !awaited.is_empty() && last_news.elapsed() < embedded::JOIN_DEADLINE {
            tokio::time::sleep(4 * POLL).await;
            let joined = self
                .nodes("all".into())
                .await?
                .into_iter()
                .filter_map(|node| Some(node.inventory?.node));
            let lost = std::iter::from_fn(|| {
                self.embedded
                    .as_mut()?
                    .launched
                    .as_mut()?
                    .lost
                    .try_recv()
                    .ok()
            });
            if joined
                .chain(lost)
                .filter(|name| awaited.remove(name))
                .count()
                > 0
            {
                last_news = Instant::now();
            }
        }
        Ok(())
    }

    pub async fn for_background(data_dir: &Path) -> Result<Self> {
        Self::at(Place::Local(data_dir.into()), Need::Run).await
    }

    async fn at(place: Place, need: Need) -> Result<Self> {
        let (began, path) = match &place {
            Place::Configured(remote) => {
                return Ok(Self {
                    client: connect(remote).await?,
                    place,
                    embedded: None,
                });
            }
            Place::Local(path) => (Instant::now(), path),
        };
        let address = loop {
            match DataDir::take(path)? {
                Ok(data_dir) if need == Need::DetachedRun => {
                    break embedded::detach(data_dir).await?;
                }
                Ok(data_dir) => return Self::embed(data_dir, need).await,
                Err(Holder::BurnIn(address)) if matches!(need, Need::Store | Need::Agent) => {
                    break address;
                }
                Err(Holder::Standing(address)) => {
                    bail!(
                        "a coordinator is using {}: pass --coordinator {address}",
                        path.display()
                    )
                }
                // A detached run lets go a moment after it ends.
                Err(Holder::BurnIn(_)) if began.elapsed() > LOCK_PATIENCE / 5 => {
                    bail!(
                        "a burn-in or an experiment is already running on this machine: follow it with `fleetctl watch`, or stop it with `fleetctl cancel latest`"
                    )
                }
                Err(Holder::Unknown) if began.elapsed() > LOCK_PATIENCE => {
                    bail!(
                        "another fleetctl is using {}: try again, or pass --data-dir",
                        path.display()
                    )
                }
                Err(_) => tokio::time::sleep(POLL).await,
            }
        };
        Ok(Self {
            client: connect(&address.into()).await?,
            place,
            embedded: None,
        })
    }

    async fn embed(data_dir: DataDir, need: Need) -> Result<Self> {
        let place = Place::Local(data_dir.path.clone());
        let began = Instant::now();
        let embedded = Embedded::start(data_dir, need != Need::Store, None).await?;
        let mut session = Self {
            client: connect(&embedded.address.clone().into()).await?,
            place,
            embedded: None,
        };
        while need != Need::Store && session.nodes("all".into()).await?.is_empty() {
            anyhow::ensure!(
                began.elapsed() < embedded::JOIN_DEADLINE,
                "the agent for this machine did not start"
            );
            tokio::time::sleep(POLL).await;
        }
        if need == Need::Run {
            embedded
                .data_dir
                .announce(&Holder::BurnIn(embedded.address.clone()))?;
        }
        Ok(Self {
            embedded: Some(embedded),
            ..session
        })
    }

    pub fn is_embedded(&self) -> bool {
        self.embedded.is_some()
    }

    /// After a restart of the coordinator, or the end of the command whose coordinator this one used.
    pub async fn reconnect(&mut self) -> Result<()> {
        *self = Self::at(self.place.clone(), Need::Store).await?;
        Ok(())
    }

    /// Stops an embedded coordinator. If that had failed, its error is the one that explains `outcome`.
    pub async fn close(self, outcome: Result<u8>) -> Result<u8> {
        drop(self.client);
        if let Some(embedded) = self.embedded {
            embedded.stop().await?;
        }
        outcome
    }

    pub async fn nodes(&mut self, nodes: String) -> Result<Vec<Node>> {
        all(self.client.list_nodes(ListNodesRequest { nodes }).await).await
    }

    pub async fn runs(&mut self, limit: u32) -> Result<Vec<Run>> {
        all(self.client.list_runs(ListRunsRequest { limit }).await).await
    }

    pub async fn fleet(&mut self, nodes: String) -> Result<(Report, Json)> {
        joined(self.client.get_fleet(ListNodesRequest { nodes }).await).await
    }

    pub async fn report(&mut self, run: u64) -> Result<(Report, Json)> {
        joined(self.client.get_report(RunRequest { run }).await).await
    }
}

/// As it came, so that an older client drops none of a newer coordinator's fields.
pub struct Json(pub Vec<u8>);

impl serde::Serialize for Json {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        serde_transcode::transcode(&mut serde_json::Deserializer::from_slice(&self.0), out)
    }
}

pub async fn joined<T: DeserializeOwned>(
    call: Result<Response<Streaming<ReportPiece>>, Status>,
) -> Result<(T, Json)> {
    let json: Vec<u8> = all(call)
        .await?
        .into_iter()
        .flat_map(|piece| piece.json)
        .collect();
    let read = serde_json::from_slice(&json).map(|report| (report, Json(json)));
    read.context(
        "this fleetctl cannot read the coordinator's report: use the coordinator's version",
    )
}
