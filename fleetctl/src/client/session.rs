//! A command's connection to its coordinator: a configured one, another command's, or its own.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use fleet_diagnosis::{CardHistory, Report};
use fleet_proto::{
    AddOutcomesRequest, CardLifeRequest, GreetRequest, ListNodesRequest, ListRunsRequest, Node,
    Outcome, PreviewRunRequest, Run, RunPreview, RunRequest, RunSpec, SignOffRequest,
};
use fleet_rpc::Address;
use fleet_rpc::access_client::AccessClient;
use fleet_rpc::control_client::ControlClient;
use tonic::Status;
use tonic::transport::Channel;

use super::data_dir::{DataDir, Holder, Lock, local_data_dir};
use super::embedded::{self, Agents, Embedded};
use super::replies::{self, Document};
use super::unstored::Unstored;
use super::{nearby, remote};
use crate::cli::{Connection, Reach, Remote};
use crate::launcher::Launcher;
use crate::output::say;

/// How long to wait for a brief command to release the data directory.
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);
/// How long to wait for a run to release it. A detached run does so a moment after it ends.
const RUN_LOCK_TIMEOUT: Duration = Duration::from_secs(2);

const POLL_INTERVAL: Duration = Duration::from_millis(50);
const JOIN_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// What a command needs to be started for it when no coordinator is configured.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    /// Only the store of past runs.
    Store,
    /// Also an agent, to describe this machine.
    Agent,
    /// Also this machine to itself, for a run that ends with the command.
    Run,
    /// The same in a background process, for a run that outlives the command.
    DetachedRun,
}

/// Where the coordinator is, so that it can be reached again.
#[derive(Clone)]
enum Location {
    Configured(Remote),
    /// On this machine, with its store in this data directory.
    Local(PathBuf),
}

/// An open connection to a coordinator.
pub struct Session {
    /// The coordinator's API, for the calls that have no method here.
    pub client: ControlClient<Channel>,
    access: AccessClient<Channel>,
    location: Location,
    /// The coordinator itself, if it runs inside this process.
    embedded: Option<Embedded>,
}

/// Opening and closing.
impl Session {
    /// Opens a session, does `work` with it, and closes it whether or not that succeeds.
    pub async fn with<T>(
        connection: &Connection,
        need: Need,
        work: impl AsyncFnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let mut session = Self::open(connection, need).await?;
        let outcome = work(&mut session).await;
        session.close(outcome).await
    }

    /// Like [`Self::with`], but starts temporary agents if `reach` calls for them.
    pub async fn with_nodes<T>(
        connection: &Connection,
        reach: &Reach,
        need: Need,
        work: impl AsyncFnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let Some(launcher) = Launcher::choose(reach, connection)? else {
            return Self::with(connection, need, work).await;
        };
        ensure!(
            need != Need::DetachedRun,
            "temporary agents end with this command, so it cannot --detach"
        );
        let path = local_data_dir(connection)?;
        let Lock::Acquired(data_dir) = DataDir::try_lock(&path)? else {
            bail!(
                "another fleetctl is using {}: wait for it, or pass another --data-dir",
                path.display()
            )
        };
        let embedded = Embedded::start(data_dir, Agents::Temporary(&launcher)).await?;
        embedded.share()?;
        let mut session = Self::connect_locally(embedded.address.clone(), &path).await?;
        session.embedded = Some(embedded);
        let outcome = match session.wait_for_temporary_agents(&launcher.nodes).await {
            Ok(()) => work(&mut session).await,
            Err(error) => Err(error),
        };
        session.close(outcome).await
    }

    async fn open(connection: &Connection, need: Need) -> Result<Self> {
        if connection.has_coordinator() {
            return Self::connect(&connection.remote).await;
        }
        let path = local_data_dir(connection)?;
        if need == Need::Store {
            nearby::remark(connection);
        } else {
            say(&format!(
                "No coordinator is configured, so one runs here, for this machine alone. \
                 Its store is in {}.",
                path.display()
            ));
        }
        Self::open_local(&path, need).await
    }

    /// Connects to a configured coordinator. Such a session does not have to be closed.
    pub async fn connect(remote: &Remote) -> Result<Self> {
        let channel = remote::connect(remote).await?;
        Ok(Self {
            client: ControlClient::new(channel.clone()),
            access: AccessClient::new(channel),
            location: Location::Configured(remote.clone()),
            embedded: None,
        })
    }

    async fn connect_locally(address: Address, data_dir: &Path) -> Result<Self> {
        let mut session = Self::connect(&address.into()).await?;
        session.location = Location::Local(data_dir.into());
        Ok(session)
    }

    /// Starts a coordinator on the store in `path`, or uses that of a run which is going on there.
    pub async fn open_local(path: &Path, need: Need) -> Result<Self> {
        let began = Instant::now();
        let folder = path.display();
        loop {
            match DataDir::try_lock(path)? {
                Lock::Acquired(data_dir) if need == Need::DetachedRun => {
                    let address = embedded::start_in_background(data_dir).await?;
                    return Self::connect_locally(address, path).await;
                }
                Lock::Acquired(data_dir) => return Self::embed(data_dir, need).await,
                Lock::HeldBy(Holder::Run(address)) if matches!(need, Need::Store | Need::Agent) => {
                    return Self::connect_locally(address, path).await;
                }
                Lock::HeldBy(Holder::Run(_)) => ensure!(
                    began.elapsed() <= RUN_LOCK_TIMEOUT,
                    "a burn-in or an experiment is already running on this machine: follow it \
                     with `fleetctl watch`, or stop it with `fleetctl cancel latest`"
                ),
                Lock::HeldBy(Holder::Daemon(address)) => {
                    bail!("a coordinator is using {folder}: pass --coordinator {address}")
                }
                Lock::HeldBy(Holder::Unknown) => ensure!(
                    began.elapsed() <= LOCK_TIMEOUT,
                    "another fleetctl is using {folder}: try again, or pass --data-dir"
                ),
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    async fn embed(data_dir: DataDir, need: Need) -> Result<Self> {
        let path = data_dir.path.clone();
        let agents = match need {
            Need::Store => Agents::None,
            Need::Agent | Need::Run | Need::DetachedRun => Agents::ThisMachine,
        };
        let embedded = Embedded::start(data_dir, agents).await?;
        let mut session = Self::connect_locally(embedded.address.clone(), &path).await?;
        if need != Need::Store {
            session.wait_for_local_agent().await?;
        }
        if need == Need::Run {
            embedded.share()?;
        }
        session.embedded = Some(embedded);
        // What is not stored now still waits for the next command.
        Unstored::of_data_dir(&path)
            .store(&mut session.client)
            .await
            .ok();
        Ok(session)
    }

    async fn wait_for_local_agent(&mut self) -> Result<()> {
        let deadline = Instant::now() + embedded::join_timeout()?;
        while self.nodes("all").await?.is_empty() {
            ensure!(
                Instant::now() < deadline,
                "the agent for this machine did not start"
            );
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }

    /// Waits until each agent has joined or failed, or none has done either for a long time.
    async fn wait_for_temporary_agents(&mut self, nodes: &BTreeSet<String>) -> Result<()> {
        let timeout = embedded::join_timeout()?;
        let mut awaited = nodes.clone();
        let mut last_change = Instant::now();
        while !awaited.is_empty() && last_change.elapsed() < timeout {
            tokio::time::sleep(JOIN_POLL_INTERVAL).await;
            let nodes = self.nodes("all").await?;
            let joined = nodes.into_iter().filter_map(|node| node.inventory);
            let lost = self.embedded.iter_mut().flat_map(Embedded::lost_nodes);
            for name in joined.map(|inventory| inventory.node).chain(lost) {
                if awaited.remove(&name) {
                    last_change = Instant::now();
                }
            }
        }
        Ok(())
    }

    /// Whether the coordinator runs inside this process, where it cannot be restarted.
    pub fn is_embedded(&self) -> bool {
        self.embedded.is_some()
    }

    /// Connects again after the coordinator has restarted. If it was another command's, and that
    /// command has ended, this opens the store itself.
    pub async fn reconnect(&mut self) -> Result<()> {
        *self = match &self.location {
            Location::Configured(remote) => Self::connect(remote).await?,
            Location::Local(path) => Self::open_local(path, Need::Store).await?,
        };
        Ok(())
    }

    /// Stops an embedded coordinator, and passes `outcome` on. If the coordinator had failed, its
    /// error is returned instead, since that is what explains the outcome.
    pub async fn close<T>(self, outcome: Result<T>) -> Result<T> {
        // The coordinator waits for its clients to hang up.
        drop(self.client);
        drop(self.access);
        if let Some(embedded) = self.embedded {
            embedded.stop().await?;
        }
        outcome
    }
}

/// The calls that several verbs make.
impl Session {
    /// The nodes that `selection` admits. It is written as for `--nodes`.
    pub async fn nodes(&mut self, selection: &str) -> Result<Vec<Node>> {
        let nodes = selection.into();
        replies::collect(self.client.list_nodes(ListNodesRequest { nodes }).await?).await
    }

    /// The version of the coordinator's fleetctl.
    pub async fn coordinator_version(&mut self) -> Result<String> {
        let greeting = self.access.greet(GreetRequest {}).await?;
        Ok(greeting.into_inner().version)
    }

    /// The newest runs, newest first. A `limit` of 0 gives them all.
    pub async fn runs(&mut self, limit: u32) -> Result<Vec<Run>> {
        replies::collect(self.client.list_runs(ListRunsRequest { limit }).await?).await
    }

    /// The present state of the selected nodes' devices, across all runs.
    pub async fn fleet_state(&mut self, selection: &str) -> Result<Document<Report>> {
        let nodes = selection.into();
        replies::document(self.client.get_fleet(ListNodesRequest { nodes }).await?).await
    }

    /// The same state, held to a suite and a greatest age.
    pub async fn sign_off(&mut self, request: SignOffRequest) -> Result<Document<Report>> {
        match self.client.sign_off(request).await {
            Err(status) if status.code() == tonic::Code::Unimplemented => {
                bail!("the coordinator is too old for --require and --max-age: upgrade it")
            }
            reply => replies::document(reply?).await,
        }
    }

    /// The report of one run.
    pub async fn report(&mut self, run: u64) -> Result<Document<Report>> {
        replies::document(self.client.get_report(RunRequest { run }).await?).await
    }

    /// The history of the card with this id, serial number, UUID, or start of a UUID.
    pub async fn card_history(&mut self, card: &str) -> Result<Document<CardHistory>> {
        let card = card.into();
        let request = CardLifeRequest {
            card,
            ..CardLifeRequest::default()
        };
        replies::document(self.client.get_card_life(request).await?).await
    }

    /// Asks what a run would load, and starts nothing.
    pub async fn preview(&mut self, spec: &RunSpec) -> Result<RunPreview, Status> {
        let spec = Some(spec.clone());
        let reply = self.client.preview_run(PreviewRunRequest { spec }).await?;
        Ok(reply.into_inner())
    }

    /// Stores the outcomes of jobs, and returns how many of them were new.
    pub async fn add_outcomes(&mut self, outcomes: Vec<Outcome>) -> Result<u64> {
        let request = AddOutcomesRequest { outcomes };
        Ok(self.client.add_outcomes(request).await?.into_inner().added)
    }
}
