//! The service for agents: one stream each, which can hold up no other.

use std::sync::Arc;
use std::time::Duration;

use fleet_platform::unix_ms;
use fleet_proto::agent_message::Message as Said;
use fleet_proto::coordinator_message::Message as Order;
use fleet_proto::{AgentMessage, CoordinatorMessage, Hello, SILENCE};
use fleet_rpc::agents_server::Agents;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::{Instant, interval_at, sleep_until, timeout};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::{IntervalStream, ReceiverStream};
use tokio_util::sync::CancellationToken;
use tonic::{Request as Call, Response, Status, Streaming};

use super::{Answer, Services, stopping};
use crate::access::{Caller, Items};
use crate::executor::{Incoming, Request};

const ORDERS_QUEUED: usize = 1024;
/// Uncommitted events: of one agent in number, and of all in bytes.
const EVENTS_WAITING: usize = 128;
pub const BYTES_WAITING: usize = 64 << 20;
/// An agent is read at up to 1,000 events and 1 MB a second, after a first burst. A box of 16 cards needs a tenth.
const TIME_AN_EVENT: Duration = Duration::from_millis(1);
const TIME_A_BYTE: Duration = Duration::from_micros(1);
const BURST: Duration = Duration::from_secs(5);

/// An agent is told to renew its certificate from half its life on. It then opens a new stream with the new one.
fn reminders(caller: &Caller) -> Items<Option<Box<Order>>> {
    let Caller::Holder(credential, _) = caller else {
        return Box::pin(tokio_stream::empty());
    };
    let life = Duration::from_millis(
        credential
            .expires_unix_ms
            .saturating_sub(credential.issued_unix_ms),
    );
    let age = Duration::from_millis(unix_ms().saturating_sub(credential.issued_unix_ms));
    let times = interval_at(
        Instant::now() + (life / 2).saturating_sub(age),
        (life / 16).max(Duration::from_millis(100)),
    );
    Box::pin(IntervalStream::new(times).map(|_| Ok(Some(Box::new(Order::Renew(true))))))
}

async fn hello(incoming: &mut Streaming<AgentMessage>) -> Result<Hello, Status> {
    loop {
        match incoming.message().await?.map(|it| it.message) {
            Some(Some(Said::Hello(hello))) => return Ok(hello),
            Some(None) => {}
            _ => return Err(Status::invalid_argument("a session begins with a hello")),
        }
    }
}

impl Services {
    /// Says whether the stream went silent, where it did not close.
    async fn relay(
        &self,
        node: &str,
        start_id: &str,
        mut incoming: Streaming<AgentMessage>,
    ) -> Result<bool, Status> {
        let own_room = Arc::new(Semaphore::new(EVENTS_WAITING));
        let mut paid_until = Instant::now();
        loop {
            let Ok(message) = timeout(SILENCE, incoming.message()).await else {
                return Ok(true);
            };
            let Some(message) = message? else {
                return Ok(false);
            };
            let event = if let Some(Said::Event(event)) = message.message {
                Some(event)
            } else {
                None
            };
            let bytes = event
                .as_ref()
                .map_or(0, |event| event.observation.len() as u32);
            paid_until = paid_until.max(Instant::now()) + TIME_AN_EVENT.max(TIME_A_BYTE * bytes);
            if let Some(due) = paid_until
                .checked_sub(BURST)
                .filter(|&due| due > Instant::now())
            {
                sleep_until(due).await;
            }
            let Some(event) = event else { continue };
            let own = own_room
                .clone()
                .acquire_owned()
                .await
                .map_err(|_| stopping())?;
            let shared = self
                .room
                .clone()
                .acquire_many_owned(bytes)
                .await
                .map_err(|_| stopping())?;
            let mut incoming = Box::new(Incoming::new(node, start_id, event));
            incoming.credit = vec![own, shared];
            self.queues
                .agents
                .send(Request::Event(incoming))
                .await
                .map_err(|_| stopping())?;
        }
    }
}

#[tonic::async_trait]
impl Agents for Services {
    type SessionStream = Items<CoordinatorMessage>;

    async fn session(&self, call: Call<Streaming<AgentMessage>>) -> Answer<Self::SessionStream> {
        let caller = self.caller(&call)?;
        let mut incoming = call.into_inner();
        let hello = timeout(SILENCE, hello(&mut incoming))
            .await
            .map_err(|_| Status::deadline_exceeded("no hello came"))??;
        let node = hello
            .inventory
            .as_ref()
            .map(|it| it.node.clone())
            .unwrap_or_default();
        let start_id = hello.start_id.clone();
        let caller = caller.speaking_for(&node)?;
        let services = self.clone();
        let answered = CancellationToken::new();
        let (orders, outgoing) = mpsc::channel(ORDERS_QUEUED);
        let (answer, joined) = oneshot::channel();
        let (complain, mut complaint) = oneshot::channel();
        let answering = answered.clone().drop_guard();
        let lapse = caller.clone().lapse();
        // On a task of its own: if this call is dropped half way, the node must still be seen to leave.
        tokio::spawn(async move {
            let (reply, session) = oneshot::channel();
            services
                .queues
                .joins
                .send(Request::Join(Box::new(hello), orders, reply))
                .await
                .ok();
            let session = session.await.unwrap_or_else(|_| Err(stopping()));
            answer.send(session.clone()).ok();
            let Ok(session) = session else { return };
            let outcome = tokio::select! {
                outcome = services.relay(&node, &start_id, incoming) => outcome,
                status = lapse => Err(status),
                () = answered.cancelled() => Ok(false),
            };
            let silent = matches!(outcome, Ok(true));
            outcome.err().map(|status| complain.send(status));
            services
                .queues
                .agents
                .send(Request::Leave {
                    node,
                    session,
                    silent,
                })
                .await
                .ok();
        });
        joined.await.map_err(|_| stopping())??;

        let orders = ReceiverStream::new(outgoing)
            .map(Some)
            .chain(tokio_stream::once(None))
            .map(Ok);
        let orders = orders
            .merge(reminders(&caller))
            .map_while(Result::transpose);
        let orders = orders.map(|order| {
            order.map(|order| CoordinatorMessage {
                message: Some(*order),
            })
        });

        let last_word = std::iter::from_fn(move || {
            let _until_the_end = &answering;
            complaint.try_recv().ok().map(Err)
        });
        Ok(Response::new(Box::pin(
            orders.chain(tokio_stream::iter(last_word)),
        )))
    }
}
