//! The coordinator: a pure planner, an executor that owns all live state, the store, access control
//! and the gRPC services. Internal to fleetctl: this crate's Rust API is not public.

mod access;
mod error;
pub mod executor;
mod fleet;
mod job_scope;
mod listener;
mod network_scope;
mod occupancy_poll;
mod planner;
mod reconciler;
mod reports;
mod rolling;
mod scope;
mod services;
mod settings;
mod store;
mod web;
mod webhook;

use std::sync::Arc;
use std::time::{Duration, Instant};

use fleet_proto::Invitation;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use self::access::Access;
pub use self::error::Error;
use self::executor::Executor;
pub use self::listener::Listener;
pub use self::planner::{before_job, rerun};
pub use self::reconciler::Quarantine;
pub use self::rolling::Policy;
use self::rolling::watch_list;
use self::services::Services;
pub use self::settings::{Mode, Settings};
pub use self::store::{CopiedTable, Database, Store};
pub use self::web::{Web, WebSettings};
pub use self::webhook::Webhook;

/// How long open calls may take to finish once the coordinator is told to stop.
const DRAIN: Duration = Duration::from_secs(2);
/// A coordinator on a shared database checks this often that it is still the active one.
const LEADERSHIP_CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// It stops if that check gets no answer for this long.
const LEADERSHIP_CHECK_DEADLINE: Duration = Duration::from_secs(30);

/// A coordinator that has become the active one, and is ready to serve.
pub struct Coordinator {
    executor: Executor,
    access: Arc<Access>,
    store: Store,
    settings: Settings,
    /// Ends when this is no longer the active coordinator.
    leadership: JoinSet<Error>,
}

/// Ends when another coordinator has taken over, or when that can no longer be ruled out.
async fn check_leadership(store: Store) -> Error {
    loop {
        // Every commit checks the epoch, an empty one too.
        let empty_commit = async { store.write().await?.commit().await };
        match timeout(LEADERSHIP_CHECK_DEADLINE, empty_commit).await {
            Ok(Ok(())) => tokio::time::sleep(LEADERSHIP_CHECK_INTERVAL).await,
            Ok(Err(error)) => return error,
            Err(_) => return Error::StoreSilent,
        }
    }
}

async fn audit_activation(store: &Store, settings: &Settings) -> Result<(), Error> {
    let mut detail = format!(
        "epoch {}, version {}",
        store.epoch,
        env!("CARGO_PKG_VERSION")
    );
    for limit in &settings.limits {
        detail += &format!("; at most {limit}");
    }
    let mut writer = store.write().await?;
    writer.audit("coordinator", "activate", &detail).await?;
    writer.commit().await
}

/// Runs background work until the coordinator stops.
async fn until_stopped(
    stop: CancellationToken,
    work: impl Future<Output = Result<(), Error>>,
) -> Result<(), Error> {
    stop.run_until_cancelled(work).await.unwrap_or(Ok(()))
}

impl Coordinator {
    /// Returns once it is the active one. For SQLite, the caller makes sure that no other uses the
    /// file.
    pub async fn open(settings: &Settings) -> Result<Self, Error> {
        let store = Store::open(&settings.database).await?;
        let mut leadership = JoinSet::new();
        if matches!(settings.database, Database::Postgres(_)) {
            leadership.spawn(check_leadership(store.clone()));
        }
        let access = Arc::new(Access::restore(store.clone(), settings).await?);
        let now = Instant::now();
        let executor = match settings.mode {
            Mode::Daemon => Executor::without_runs(store.clone(), settings, now).await?,
            Mode::Embedded => Executor::restore(store.clone(), settings, now).await?,
        };
        if settings.mode == Mode::Daemon {
            audit_activation(&store, settings).await?;
        }
        Ok(Self {
            executor,
            access,
            store,
            leadership,
            settings: settings.clone(),
        })
    }

    /// A token for agents, if none has ever been given out.
    pub async fn first_invitation(&self) -> Result<Option<Invitation>, tonic::Status> {
        self.access.first_invitation().await
    }

    /// A token for that many temporary agents. Those of earlier commands are forgotten.
    pub async fn invite_guests(&self, count: u32) -> Result<Invitation, tonic::Status> {
        self.access.invite_guests(count).await
    }

    /// The certificate of its CA as PEM, if it has one.
    pub fn authority_certificate(&self) -> Option<&str> {
        self.access
            .authority
            .as_ref()
            .map(|authority| &*authority.certificate)
    }

    /// Serves until `shutdown`. Tokens send newcomers to the first of the listeners.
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
                rolling: self.settings.rolling.clone().map(Arc::new),
                room: room.clone(),
                silence: self.settings.timings.silence,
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
                hold_requests: self.executor.holds.requests.subscribe(),
                interest: self.executor.idleness.interest.subscribe(),
                rolling: self.settings.rolling.clone(),
                scheduler: self.settings.scheduler,
                quarantine: self.settings.quarantine,
            };
            let runs_taken_up = self.executor.runs_taken_up();
            servers.spawn(until_stopped(stop.clone(), async move {
                runs_taken_up.cancelled().await;
                reconciler.run().await
            }));
        }
        if let Some(policy) = &self.settings.rolling {
            tracing::info!("rolling tests: {policy}");
            let lookout = watch_list::keep_fresh(self.store.clone(), queues.operators.clone());
            servers.spawn(until_stopped(stop.clone(), lookout));
        }
        if let Some(webhook) = self.settings.webhook {
            let delivery = webhook.deliver(self.store.clone());
            servers.spawn(until_stopped(stop.clone(), delivery));
        }
        let outcome = tokio::select! {
            biased;
            () = shutdown.cancelled() => Ok(()),
            outcome = self.executor.run(inbox) => outcome,
            Some(Ok(error)) = self.leadership.join_next() => Err(error),
            Some(Ok(outcome)) = servers.join_next() => outcome,
        };
        stop.cancel();
        self.leadership.abort_all();
        let open_calls = async { while servers.join_next().await.is_some() {} };
        timeout(DRAIN, open_calls).await.ok();
        servers.shutdown().await;
        timeout(DRAIN, self.store.close()).await.ok();
        outcome
    }
}
