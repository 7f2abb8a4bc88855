//! The service for agents: one stream each, which can hold up no other.

use std::sync::Arc;
use std::time::Duration;

use fleet_platform::unix_ms;
use fleet_proto::agent_message::Message as Said;
use fleet_proto::coordinator_message::Message as Order;
use fleet_proto::ids::NodeName;
use fleet_proto::{AgentMessage, CoordinatorMessage, Hello};
use fleet_rpc::agents_server::Agents;
use prost::Message;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::time::{Instant, interval_at, sleep_until, timeout};
use tokio_stream::wrappers::{IntervalStream, ReceiverStream};
use tokio_stream::{Stream, StreamExt};
use tokio_util::sync::CancellationToken;
use tonic::{Request as Call, Response, Status, Streaming};

use super::{Answer, Services, stopping};
use crate::access::{Caller, Items};
use crate::executor::{self, Incoming, Request};

const ORDERS_QUEUED: usize = 1024;
/// The most events of one agent that may wait for their commit.
const EVENTS_WAITING: usize = 128;
/// The most bytes that may wait, of all agents together.
pub const BYTES_WAITING: usize = 64 << 20;
/// An agent is read at up to 1,000 events and 1 MB a second, after a first burst. A box of 16 cards
/// needs a tenth of that.
const TIME_AN_EVENT: Duration = Duration::from_millis(1);
const TIME_A_BYTE: Duration = Duration::from_micros(1);
const BURST: Duration = Duration::from_secs(5);
/// An agent that does not renew its certificate is reminded about this many times in its lifetime.
const REMINDERS_A_LIFETIME: u32 = 16;
const SHORTEST_REMINDER_INTERVAL: Duration = Duration::from_millis(100);

/// How an agent's side of its stream ended.
enum StreamEnd {
    Closed,
    WentSilent,
}

/// Slows down the reading of one agent that sends too much.
struct RateLimit {
    /// When all that has been read would have been due at the steady rate.
    paid_until: Instant,
}

impl RateLimit {
    async fn pay_for(&mut self, bytes: u32) {
        let cost = TIME_AN_EVENT.max(TIME_A_BYTE * bytes);
        self.paid_until = self.paid_until.max(Instant::now()) + cost;
        if let Some(due) = self.paid_until.checked_sub(BURST)
            && due > Instant::now()
        {
            sleep_until(due).await;
        }
    }
}

/// Orders to renew the agent's certificate, from half its lifetime on. The agent then opens a new
/// stream with the new one.
fn renewal_reminders(caller: &Caller) -> Items<Box<Order>> {
    let Caller::Holder(credential, _) = caller else {
        return Box::pin(tokio_stream::empty());
    };
    let issued_ms = credential.issued_unix_ms;
    let lifetime = Duration::from_millis(credential.expires_unix_ms.saturating_sub(issued_ms));
    let age = Duration::from_millis(unix_ms().saturating_sub(issued_ms));
    let first = Instant::now() + (lifetime / 2).saturating_sub(age);
    let interval = (lifetime / REMINDERS_A_LIFETIME).max(SHORTEST_REMINDER_INTERVAL);
    let times = IntervalStream::new(interval_at(first, interval));
    Box::pin(times.map(|_| Ok(Box::new(Order::Renew(true)))))
}

/// The executor's orders with the reminders among them. It ends when the executor drops the
/// session.
fn messages_to_agent(
    orders: mpsc::Receiver<Box<Order>>,
    caller: &Caller,
) -> impl Stream<Item = Result<CoordinatorMessage, Status>> + use<> {
    // `None` marks the end of the orders, because the reminders never end by themselves.
    let orders = ReceiverStream::new(orders)
        .map(|order| Some(Ok(order)))
        .chain(tokio_stream::once(None));
    let all = orders.merge(renewal_reminders(caller).map(Some));
    all.map_while(|order| {
        Some(order?.map(|order| CoordinatorMessage {
            message: Some(*order),
        }))
    })
}

/// Heartbeats may come before the hello.
async fn read_hello(incoming: &mut Streaming<AgentMessage>) -> Result<Hello, Status> {
    while let Some(received) = incoming.message().await? {
        match received.message {
            Some(Said::Hello(hello)) => return Ok(hello),
            Some(Said::Event(_) | Said::LookAnswer(_)) => break,
            None => {}
        }
    }
    Err(Status::invalid_argument("a session begins with a hello"))
}

impl Services {
    /// Passes the agent's events to the executor, until its stream ends.
    async fn relay_events(
        &self,
        node: &str,
        start_id: &str,
        mut incoming: Streaming<AgentMessage>,
    ) -> Result<StreamEnd, Status> {
        let own_room = Arc::new(Semaphore::new(EVENTS_WAITING));
        let mut rate_limit = RateLimit {
            paid_until: Instant::now(),
        };
        loop {
            let Ok(received) = timeout(self.silence, incoming.message()).await else {
                return Ok(StreamEnd::WentSilent);
            };
            let Some(received) = received? else {
                return Ok(StreamEnd::Closed);
            };
            let request = match received.message {
                Some(Said::Event(event)) => {
                    let bytes = event.observation.len() as u32;
                    rate_limit.pay_for(bytes).await;
                    let credit = self.take_room(&own_room, bytes).await?;
                    let mut event = Box::new(Incoming::new(node, start_id, event));
                    event.credit = credit;
                    Request::Event(event)
                }
                Some(Said::LookAnswer(answer)) => {
                    let bytes = answer.encoded_len() as u32;
                    rate_limit.pay_for(bytes).await;
                    Request::LookAnswer {
                        node: node.into(),
                        answer,
                        credit: self.take_room(&own_room, bytes).await?,
                    }
                }
                Some(Said::Hello(_)) | None => {
                    rate_limit.pay_for(0).await;
                    continue;
                }
            };
            let sent = self.queues.agents.send(request).await;
            sent.map_err(|_| stopping())?;
        }
    }

    /// Waits for a place in the agent's own room, and for so many bytes of that which all share.
    async fn take_room(
        &self,
        own_room: &Arc<Semaphore>,
        bytes: u32,
    ) -> Result<Vec<OwnedSemaphorePermit>, Status> {
        let own = own_room.clone().acquire_owned().await;
        let shared = self.room.clone().acquire_many_owned(bytes).await;
        let both: Result<_, _> = [own, shared].into_iter().collect();
        both.map_err(|_| stopping())
    }

    /// Gives the number of the new session.
    async fn join(&self, hello: Hello, orders: executor::Stream) -> Result<u64, Status> {
        let (reply, session) = oneshot::channel();
        let request = Request::Join(Box::new(hello), orders, reply);
        self.queues.joins.send(request).await.ok();
        session.await.map_err(|_| stopping())?
    }
}

#[tonic::async_trait]
impl Agents for Services {
    type SessionStream = Items<CoordinatorMessage>;

    async fn session(&self, call: Call<Streaming<AgentMessage>>) -> Answer<Self::SessionStream> {
        let caller = self.caller(&call)?;
        let mut incoming = call.into_inner();
        let hello = timeout(self.silence, read_hello(&mut incoming)).await;
        let hello = hello.map_err(|_| Status::deadline_exceeded("no hello came"))??;
        let node = NodeName::from(
            hello
                .inventory
                .as_ref()
                .map_or("", |inventory| &inventory.node),
        );
        let start_id = hello.start_id.clone();
        let caller = caller.speaking_for(&node)?;
        let connected = self.access.note_connected(&node)?;

        let (orders, queued_orders) = mpsc::channel(ORDERS_QUEUED);
        let (tell_joined, joined) = oneshot::channel();
        let (tell_error, mut error) = oneshot::channel();
        // Cancelled when the stream to the agent is dropped, or this call before it has made one.
        let hung_up = CancellationToken::new();
        let hang_up_on_drop = hung_up.clone().drop_guard();
        let credential_lapses = caller.clone().lapse();
        let services = self.clone();

        // On a task of its own: if this call is dropped half way, the node must still be seen to
        // leave.
        tokio::spawn(async move {
            let _until_the_stream_ends = connected;
            let session = services.join(hello, orders).await;
            tell_joined.send(session.clone()).ok();
            let Ok(session) = session else { return };
            let end = tokio::select! {
                end = services.relay_events(&node, &start_id, incoming) => end,
                status = credential_lapses => Err(status),
                () = hung_up.cancelled() => Ok(StreamEnd::Closed),
            };
            let silent = matches!(end, Ok(StreamEnd::WentSilent));
            if let Err(status) = end {
                tell_error.send(status).ok();
            }
            let leave = Request::Leave {
                node,
                session,
                silent,
            };
            services.queues.agents.send(leave).await.ok();
        });
        joined.await.map_err(|_| stopping())??;

        // After the last order, the agent is told why its session ended, if there was an error.
        let closing_error = std::iter::from_fn(move || {
            let _owned_by_the_stream = &hang_up_on_drop;
            error.try_recv().ok().map(Err)
        });
        let messages = messages_to_agent(queued_orders, &caller);
        Ok(Response::new(Box::pin(
            messages.chain(tokio_stream::iter(closing_error)),
        )))
    }
}
