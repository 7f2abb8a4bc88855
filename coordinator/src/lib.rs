//! The coordinator: a pure planner, an executor that owns all live state, the store and the gRPC services.
//! Internal to fleetctl.

mod executor;
mod job_scope;
mod listener;
mod planner;
mod scope;
mod services;
mod store;

use std::path::Path;
use std::time::Duration;

use fleet_proto::Address;
use fleet_proto::agents_server::AgentsServer;
use fleet_proto::control_server::ControlServer;
use tokio_util::sync::CancellationToken;

use self::executor::Executor;
pub use self::listener::Listener;
use self::services::Services;
use self::store::Store;

/// How long open calls may take to finish once the coordinator is told to stop.
const DRAIN: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot listen on {address}: {reason}")]
    Listen { address: Address, reason: String },
    #[error("the store failed: {0}. Check the free space and the permissions of the data directory")]
    Store(#[from] sqlx::Error),
    #[error("the store holds a damaged record: {0}. Restore it from a backup, or choose another --data-dir")]
    Damaged(#[from] prost::DecodeError),
    #[error("the store has schema {0}, which a newer fleetctl wrote. Upgrade, or choose another --data-dir")]
    NewerStore(i64),
    #[error("the gRPC server failed: {0}")]
    Server(#[from] tonic::transport::Error),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// It remembers its nodes, and takes unfinished runs up again.
    Standing,
    /// It lives as long as one command, so a run that it finds unfinished was interrupted.
    Embedded,
}

pub struct Coordinator {
    executor: Executor,
    store: Store,
}

impl Coordinator {
    /// The caller makes sure that no other coordinator uses `data_dir`.
    pub async fn open(data_dir: &Path, mode: Mode) -> Result<Self, Error> {
        let store = Store::open(&data_dir.join("fleet.db")).await?;
        Ok(Self { executor: Executor::restore(store.clone(), mode).await?, store })
    }

    pub async fn serve(self, listener: Listener, shutdown: CancellationToken) -> Result<(), Error> {
        let (requests, inbox) = executor::channel();
        let services = Services { executor: requests, store: self.store.clone() };
        let router = tonic::transport::Server::builder()
            .http2_keepalive_interval(Some(Address::PING_INTERVAL))
            .http2_keepalive_timeout(Some(Address::PING_TIMEOUT))
            .add_service(AgentsServer::new(services.clone()))
            .add_service(ControlServer::new(services));
        let mut server = tokio::spawn(listener.serve(router, shutdown.clone()));
        let outcome = tokio::select! {
            outcome = self.executor.run(inbox) => outcome,
            () = shutdown.cancelled() => Ok(()),
        };
        shutdown.cancel();
        let served = tokio::time::timeout(DRAIN, &mut server).await;
        server.abort();
        self.store.close().await;
        outcome.and(served.ok().and_then(Result::ok).unwrap_or(Ok(())))
    }
}
