//! The coordinator: a pure planner, an executor that owns all live state, the store, access and the gRPC services.
//! Internal to fleetctl.

mod access;
pub mod executor;
mod fleet;
mod job_scope;
mod listener;
mod planner;
mod reconciler;
mod reports;
mod scope;
mod services;
mod store;
mod web;
mod webhook;

use std::sync::Arc;
use std::time::{Duration, Instant};

use fleet_proto::{Invitation, Limit};
use fleet_rpc::Address;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use self::access::Access;
use self::executor::Executor;
pub use self::listener::Listener;
pub use self::planner::rerun;
pub use self::reconciler::Quarantine;
use self::services::Services;
pub use self::store::{Database, Store};
pub use self::web::{Web, WebSettings};
pub use self::webhook::Webhook;

/// How long open calls may take to finish once the coordinator is told to stop.
const DRAIN: Duration = Duration::from_secs(2);
/// It checks this often that it is still the active one, and stops when it cannot learn that in time.
const CONFIRMING: Duration = Duration::from_secs(2);
const UNCONFIRMED: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot listen on {address}: {reason}")]
    Listen { address: Address, reason: String },
    #[error("the store failed: {0}. Check its free space, and that it can be reached and written")]
    Store(#[from] sqlx::Error),
    #[error("the database does not answer")]
    StoreSilent,
    #[error("another coordinator has taken over")]
    Superseded,
    #[error(
        "the store holds a damaged record: {0}. Restore it from a backup, or choose another --data-dir"
    )]
    Damaged(#[from] prost::DecodeError),
    #[error(
        "the store holds a damaged record: {0}. Restore it from a backup, or choose another --data-dir"
    )]
    DamagedJson(#[from] serde_json::Error),
    #[error("cannot serve the pages: {0}")]
    Web(String),
    #[error(
        "the store has schema {0}, which a newer fleetctl wrote. Upgrade, or choose another store"
    )]
    NewerStore(i64),
    #[error("cannot use the CA: {0}")]
    Authority(String),
    #[error("cannot use the CA: {0}")]
    Certificate(#[from] rcgen::Error),
    #[error("run {0} could not be judged, which is a bug in fleetctl")]
    Judging(u64),
    #[error("the fleet's state could not be acted on, which is a bug in fleetctl")]
    Reconciler,
    #[error("the gRPC server failed: {0}")]
    Server(#[from] tonic::transport::Error),
    #[error("the gRPC server failed: {0}")]
    Reflection(#[from] tonic_reflection::server::Error),
}

impl Error {
    /// Whether waiting for a shared database may mend it. A wrong password, database or URL stays wrong.
    pub fn may_pass(&self) -> bool {
        match self {
            Self::Store(sqlx::Error::Database(error)) => !error.code().is_some_and(|code| {
                ["28", "3D", "42"]
                    .iter()
                    .any(|class| code.starts_with(class))
            }),
            Self::Store(sqlx::Error::Configuration(_) | sqlx::Error::Tls(_)) => false,
            other => matches!(other, Self::Store(_) | Self::StoreSilent | Self::Superseded),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// It remembers its nodes, and takes unfinished runs up again.
    Daemon,
    /// It lives as long as one command, so a run that it finds unfinished was interrupted.
    Embedded,
}

#[derive(Clone)]
pub struct Settings {
    pub database: Database,
    pub mode: Mode,
    /// Whether it will listen with TLS, and so needs a CA.
    pub tls: bool,
    /// A key and a certificate as PEM, in place of a CA of its own.
    pub site_authority: Option<String>,
    /// Of an agent's certificate.
    pub certificate_lifetime_ms: u64,
    /// For all runs together.
    pub limits: Vec<Limit>,
    pub keep_telemetry_ms: u64,
    pub keep_runs_ms: Option<u64>,
    pub webhook: Option<Webhook>,
    /// With one, a node is loaded only while it is held.
    pub scheduler: Option<Arc<dyn fleet_scheduler::Scheduler>>,
    pub quarantine: Option<Quarantine>,
    pub timings: fleet_proto::Timings,
}

impl Settings {
    /// With no TLS and no limits, and nothing ever deleted.
    pub fn plain(database: Database, mode: Mode) -> Self {
        let (site_authority, limits, keep_runs_ms) = Default::default();
        Self {
            database,
            mode,
            tls: false,
            site_authority,
            certificate_lifetime_ms: 0,
            limits,
            keep_telemetry_ms: u64::MAX,
            keep_runs_ms,
            webhook: None,
            scheduler: None,
            quarantine: None,
            timings: fleet_proto::Timings::default(),
        }
    }
}

pub struct Coordinator {
    executor: Executor,
    access: Arc<Access>,
    store: Store,
    settings: Settings,
    /// Ends when this is no longer the active coordinator.
    confirming: JoinSet<Error>,
}

async fn confirm(store: Store, is_shared: bool) -> Error {
    if !is_shared {
        return std::future::pending().await;
    }
    loop {
        match timeout(UNCONFIRMED, async { store.write().await?.commit().await }).await {
            Ok(Ok(())) => tokio::time::sleep(CONFIRMING).await,
            Ok(Err(error)) => return error,
            Err(_) => return Error::StoreSilent,
        }
    }
}

impl Coordinator {
    /// Returns once it is the active one. For SQLite, the caller makes sure that no other uses the file.
    pub async fn open(settings: &Settings) -> Result<Self, Error> {
        let store = Store::open(&settings.database).await?;
        let mut confirming = JoinSet::new();
        confirming.spawn(confirm(
            store.clone(),
            matches!(settings.database, Database::Postgres(_)),
        ));
        let access = Arc::new(Access::restore(store.clone(), settings).await?);
        let executor = Executor::restore(store.clone(), settings, Instant::now()).await?;
        if settings.mode == Mode::Daemon {
            let mut writer = store.write().await?;
            let version = env!("CARGO_PKG_VERSION");
            let limits: String = settings
                .limits
                .iter()
                .map(|limit| format!("; at most {limit}"))
                .collect();
            writer
                .audit(
                    "coordinator",
                    "activate",
                    &format!("epoch {}, version {version}{limits}", store.epoch),
                )
                .await?;
            writer.commit().await?;
        }
        Ok(Self {
            executor,
            access,
            store,
            confirming,
            settings: settings.clone(),
        })
    }

    /// A token for agents, if none has ever been given out.
    pub async fn first_invitation(&self) -> Result<Option<Invitation>, tonic::Status> {
        self.access.first_invitation().await
    }

    /// A token for that many agents that last as long as one command. Those of earlier commands are forgotten.
    pub async fn invite_guests(&self, count: u32) -> Result<Invitation, tonic::Status> {
        self.access.invite_guests(count).await
    }

    /// As PEM.
    pub fn authority_certificate(&self) -> Option<&str> {
        self.access.authority.as_ref().map(|it| &*it.certificate)
    }

    /// Newcomers are sent to the first of the listeners.
    pub async fn serve(
        mut self,
        listeners: Vec<Listener>,
        mut web: Option<Web>,
        shutdown: CancellationToken,
    ) -> Result<(), Error> {
        let (queues, inbox) = executor::queues();
        let stop = shutdown.child_token();
        let mut servers = JoinSet::new();
        let room = Arc::new(Semaphore::new(services::BYTES_WAITING));
        let mut public = None;
        for listener in listeners {
            let services = Services {
                queues: queues.clone(),
                store: self.store.clone(),
                access: self.access.clone(),
                reports: self.executor.reports.clone(),
                fleet: self.executor.fleet.clone(),
                room: room.clone(),
                address: listener.address.clone(),
                only_for: listener.only_for.clone(),
                public_address: public.get_or_insert(listener.address.clone()).clone(),
            };
            if let Some(web) = web.take() {
                servers.spawn(web.serve(services.clone(), stop.clone()));
            }
            servers.spawn(listener.serve(services.router().await?, stop.clone()));
        }
        if self.settings.mode == Mode::Daemon {
            let reconciler = reconciler::Reconciler {
                fleet: self.executor.fleet.clone(),
                store: self.store.clone(),
                executor: queues.operators.clone(),
                wishes: self.executor.holds.wishes.subscribe(),
                scheduler: self.settings.scheduler,
                quarantine: self.settings.quarantine,
            };
            let stewarding = stop.clone().run_until_cancelled_owned(reconciler.run());
            servers.spawn(async { stewarding.await.unwrap_or(Ok(())) });
        }
        if let Some(webhook) = self.settings.webhook {
            let delivering = stop
                .clone()
                .run_until_cancelled_owned(webhook.deliver(self.store.clone()));
            servers.spawn(async { delivering.await.unwrap_or(Ok(())) });
        }
        let outcome = tokio::select! {
            biased;
            () = shutdown.cancelled() => Ok(()),
            outcome = self.executor.run(inbox) => outcome,
            Some(Ok(error)) = self.confirming.join_next() => Err(error),
            Some(Ok(outcome)) = servers.join_next() => outcome,
        };
        stop.cancel();
        self.confirming.abort_all();
        timeout(DRAIN, async {
            while servers.join_next().await.is_some() {}
        })
        .await
        .ok();
        servers.shutdown().await;
        timeout(DRAIN, self.store.close()).await.ok();
        outcome
    }
}
