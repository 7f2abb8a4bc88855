//! The gRPC services, and what they share.

mod access;
mod agents;
mod control;
mod due;
mod histories;
mod views;

use std::sync::Arc;
use std::time::Duration;

use fleet_proto::MAX_MESSAGE_BYTES;
use fleet_rpc::Address;
use fleet_rpc::access_server::AccessServer;
use fleet_rpc::agents_server::AgentsServer;
use fleet_rpc::control_server::ControlServer;
use tokio::sync::{Semaphore, oneshot};
use tokio_stream::StreamExt;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Server;
use tonic::transport::server::Router;
use tonic::{Request as Call, Response, Status};

pub use self::agents::BYTES_WAITING;
use crate::Error;
use crate::access::{Access, Caller, Items};
use crate::executor::{Queues, Reply, Request};
use crate::fleet::Fleet;
use crate::reports::Reports;
use crate::store::Store;

/// What a stream may send ahead of what has been read. With 10,000 of them, it has to be little.
const WINDOW_BYTES: u32 = 4 << 10;
const STREAMS_A_CONNECTION: u32 = 16;
/// The largest message of a call that a stranger can make.
const MAX_OPEN_MESSAGE_BYTES: usize = 64 << 10;

type Answer<T> = Result<Response<T>, Status>;

/// What the services of one listener share with the executor.
#[derive(Clone)]
pub struct Services {
    pub queues: Queues,
    pub store: Store,
    pub access: Arc<Access>,
    pub reports: Arc<Reports>,
    pub fleet: Fleet,
    /// The policy for rolling tests, if there is one.
    pub rolling: Option<Arc<crate::Policy>>,
    /// Room for events between their arrival and their commit, in bytes.
    pub room: Arc<Semaphore>,
    /// An agent's stream is given up after this long without a message.
    pub silence: Duration,
    /// Where this copy listens, which decides how its callers are known.
    pub address: Address,
    /// The one node that this listener's tunnel leads to, if it is the end of one.
    pub only_for: Option<String>,
    /// Where newcomers are sent.
    pub public_address: Address,
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        match error {
            Error::Store(_) | Error::Superseded | Error::StoreSilent => {
                Self::unavailable(error.to_string())
            }
            _ => Self::internal(error.to_string()),
        }
    }
}

fn stopping() -> Status {
    Status::unavailable("the coordinator is stopping")
}

fn items<T: Send + 'static>(caller: &Caller, items: Vec<T>) -> Response<Items<T>> {
    Response::new(caller.guard(tokio_stream::iter(items).map(Ok)))
}

/// In a request for a list, a limit of 0 is no limit.
fn row_limit(requested: u32) -> u32 {
    if requested == 0 { u32::MAX } else { requested }
}

/// Carries a change through even if its caller hangs up, so that the store and the memory agree.
async fn to_the_end<T: Send + 'static>(
    change: impl Future<Output = Result<T, Status>> + Send + 'static,
) -> Answer<T> {
    let outcome = tokio::spawn(change).await.map_err(|_| stopping())?;
    outcome.map(Response::new)
}

impl Services {
    fn caller<T>(&self, call: &Call<T>) -> Result<Caller, Status> {
        if let Some(node) = &self.only_for {
            return Ok(Caller::tunnelled(node));
        }
        match self.address {
            Address::Unix(_) => Ok(Access::owner(call)),
            Address::Plain(_) => Ok(Caller::Anyone),
            Address::Tls(_) => self.access.holder(call),
        }
    }

    /// Passes a request to the executor, and waits for its answer.
    pub async fn ask<T>(&self, request: impl FnOnce(Reply<T>) -> Request) -> Result<T, Status> {
        let (reply, answer) = oneshot::channel();
        self.queues.operators.send(request(reply)).await.ok();
        answer.await.map_err(|_| stopping())?
    }

    /// All services, with gRPC health and reflection.
    pub async fn router(self) -> Result<Router, Error> {
        let mut server = Server::builder();
        if let Address::Tls(_) = self.address {
            let authority = self
                .access
                .authority
                .as_ref()
                .ok_or_else(|| Error::Authority("there is none".into()))?;
            server = server.tls_config(authority.server()?)?;
        }
        let (reporter, health) = tonic_health::server::health_reporter();
        reporter.set_serving::<AgentsServer<Self>>().await;
        reporter.set_serving::<ControlServer<Self>>().await;
        reporter.set_serving::<AccessServer<Self>>().await;
        let reflection = || {
            let own = tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(fleet_rpc::DESCRIPTORS);
            own.register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let health = health.max_decoding_message_size(MAX_OPEN_MESSAGE_BYTES);
        let reflection_v1 = reflection()
            .build_v1()?
            .max_decoding_message_size(MAX_OPEN_MESSAGE_BYTES);
        let reflection_v1alpha = reflection()
            .build_v1alpha()?
            .max_decoding_message_size(MAX_OPEN_MESSAGE_BYTES);
        let access =
            AccessServer::new(self.clone()).max_decoding_message_size(MAX_OPEN_MESSAGE_BYTES);
        let agents = AgentsServer::new(self.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let control = ControlServer::new(self.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);

        Ok(server
            .http2_keepalive_interval(Some(Address::PING_INTERVAL))
            .http2_keepalive_timeout(Some(Address::PING_TIMEOUT))
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(STREAMS_A_CONNECTION * WINDOW_BYTES)
            .max_concurrent_streams(STREAMS_A_CONNECTION)
            .add_service(health)
            .add_service(reflection_v1)
            .add_service(reflection_v1alpha)
            .add_service(access)
            .add_service(self.for_the_known(agents))
            .add_service(self.for_the_known(control)))
    }

    /// Turns strangers away before their message is read.
    fn for_the_known<S>(
        &self,
        service: S,
    ) -> InterceptedService<S, impl Interceptor + Clone + use<S>> {
        let services = self.clone();
        InterceptedService::new(service, move |call: Call<()>| {
            services.caller(&call).map(|_| call)
        })
    }
}
