//! Keeps a stream to the active coordinator open, whatever happens to it, and keeps the node's
//! certificate fresh.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use fleet_proto::coordinator_message::Message as Order;
use fleet_proto::{AgentMessage, CoordinatorMessage, EnrolRequest, RenewRequest, Timings, text};
use fleet_rpc::access_client::AccessClient;
use fleet_rpc::agents_client::AgentsClient;
use fleet_rpc::tls::{Key, Pin, Tls};
use fleet_rpc::{Address, Addresses};
use tokio::sync::mpsc;
use tokio::time::{Instant, MissedTickBehavior, interval_at, sleep, timeout};
use tokio_stream::wrappers::{IntervalStream, ReceiverStream};
use tokio_stream::{Stream, StreamExt};
use tonic::transport::Channel;
use tonic::{Code, Status};

const FIRST_RETRY: Duration = Duration::from_millis(100);
const SLOWEST_RETRY: Duration = Duration::from_secs(5);
/// Past this many messages on their way to the coordinator, events wait in the outbox.
const MESSAGES_IN_FLIGHT: usize = 256;

/// How to reach the coordinator.
#[derive(Clone)]
pub struct Dial {
    /// The coordinators, of which one is active. They are tried in turn.
    pub addresses: Addresses,
    /// The name that the node asks for a certificate in.
    pub node: String,
    /// The file with the node's key and certificate.
    pub credentials: PathBuf,
    /// A token, and the CA to trust with it. It is used only if no certificate works.
    pub invitation: Option<(String, Pin)>,
}

/// What the link tells its agent.
pub enum LinkEvent {
    /// There is a new stream, which takes a hello first. The one before is gone.
    Opened(mpsc::Sender<AgentMessage>),
    /// The coordinator has sent this.
    Received(Box<CoordinatorMessage>),
}

/// Why a call to the coordinator failed.
enum Problem {
    /// A later try may work.
    Transient(String),
    /// Trying again with the same credential cannot help.
    Refused(String),
}

impl From<Status> for Problem {
    fn from(status: Status) -> Self {
        let cause = std::error::Error::source(&status).map(fleet_rpc::root_cause);
        let reason = text::printable(cause.as_deref().unwrap_or(status.message()));
        match status.code() {
            Code::Unauthenticated | Code::PermissionDenied => Self::Refused(reason),
            _ => Self::Transient(reason),
        }
    }
}

/// How a session ended, when nothing failed.
enum SessionEnd {
    ClosedByCoordinator,
    /// A stream lasts only as long as the certificate that opened it, so a new one is opened.
    Renewed,
}

/// Connects, and connects again whenever the stream ends. It returns only when the agent is turned
/// away for good or no one takes the events, and gives the reason.
pub async fn stay_connected(
    dial: Dial,
    timings: Timings,
    events: mpsc::Sender<LinkEvent>,
) -> String {
    let addresses = dial.addresses.0.clone();
    let mut link = Link {
        tls: stored_certificate(&dial),
        dial,
        timings,
        events,
        has_just_enrolled: false,
        retry_delay: FIRST_RETRY,
        logged_problems: HashMap::new(),
    };
    while !link.events.is_closed() {
        for address in &addresses {
            let problem = match link.session(address).await {
                Ok(SessionEnd::Renewed) => break,
                // The certificate may have been revoked, and the invitation may still be good.
                Err(Problem::Refused(_)) if link.tls.is_some() && link.may_enrol() => {
                    link.tls = None;
                    continue;
                }
                Err(Problem::Refused(reason)) => {
                    return format!("cannot join the coordinator at {address}: {reason}");
                }
                _ if link.tls.as_ref().is_some_and(Tls::has_expired) => {
                    "this node's certificate has expired: join it again with a new token".into()
                }
                Err(Problem::Transient(reason)) => reason,
                Ok(SessionEnd::ClosedByCoordinator) => "it closed the stream".into(),
            };
            link.log_once(address, problem);
        }
        link.back_off().await;
    }
    "the agent has stopped".into()
}

/// The node's certificate, unless the invitation is to another fleet, where it would be of no use.
fn stored_certificate(dial: &Dial) -> Option<Tls> {
    let tls = Tls::read(&dial.credentials).ok()??;
    match &dial.invitation {
        Some((_token, pin)) if *pin != tls.pin => None,
        _ => Some(tls),
    }
}

struct Link {
    dial: Dial,
    timings: Timings,
    tls: Option<Tls>,
    events: mpsc::Sender<LinkEvent>,
    /// It has not joined since it got its certificate, so to get another would not help.
    has_just_enrolled: bool,
    retry_delay: Duration,
    /// The last problem that was logged for each address since the last session.
    logged_problems: HashMap<String, String>,
}

impl Link {
    /// Holds one stream until it ends.
    async fn session(&mut self, address: &Address) -> Result<SessionEnd, Problem> {
        if matches!(address, Address::Tls(_)) && self.needs_certificate() {
            self.enrol(address).await?;
        }
        let channel = connect(address, self.tls.as_ref()).await?;
        let (sender, outgoing) = mpsc::channel(MESSAGES_IN_FLIGHT);
        self.events.send(LinkEvent::Opened(sender)).await.ok();
        let outgoing = with_heartbeats(outgoing, self.timings.heartbeat);
        let mut client = AgentsClient::new(channel.clone());
        let mut incoming = self.answer(client.session(outgoing)).await?.into_inner();

        tracing::info!("joined the coordinator at {address}");
        self.has_just_enrolled = false;
        self.retry_delay = FIRST_RETRY;
        self.logged_problems.clear();

        while let Some(message) = self.answer(incoming.message()).await? {
            if let Some(Order::Renew(_)) = message.message {
                match self.renew(channel.clone()).await {
                    Ok(()) => return Ok(SessionEnd::Renewed),
                    Err(Problem::Transient(reason) | Problem::Refused(reason)) => {
                        tracing::warn!("cannot renew this node's certificate: {reason}");
                    }
                }
            }
            let received = LinkEvent::Received(Box::new(message));
            self.events.send(received).await.ok();
        }
        Ok(SessionEnd::ClosedByCoordinator)
    }

    fn may_enrol(&self) -> bool {
        self.dial.invitation.is_some() && !self.has_just_enrolled
    }

    fn needs_certificate(&self) -> bool {
        match &self.tls {
            Some(tls) => tls.has_expired() && self.may_enrol(),
            None => true,
        }
    }

    /// Trades the invitation's token for a certificate.
    async fn enrol(&mut self, address: &Address) -> Result<(), Problem> {
        let Some((token, pin)) = self.dial.invitation.clone() else {
            let reason = "this node has no certificate. \
                          `fleetctl token` there gives the command that joins it";
            return Err(Problem::Refused(reason.into()));
        };
        let (key, signing_request) = self.signing_request()?;
        let anonymous = Tls {
            pin,
            identity: None,
        };
        let mut client = AccessClient::new(connect(address, Some(&anonymous)).await?);
        let request = EnrolRequest {
            token,
            signing_request,
            node: self.dial.node.clone(),
        };
        let issued = self.answer(client.enrol(request)).await?.into_inner();
        let saved = key.save_with(&issued.certificates, &self.dial.credentials);
        self.tls = Some(saved.map_err(|error| self.unusable_credentials(error))?);
        self.has_just_enrolled = true;
        Ok(())
    }

    /// Trades the present certificate for a new one.
    async fn renew(&mut self, channel: Channel) -> Result<(), Problem> {
        let (key, signing_request) = self.signing_request()?;
        let mut client = AccessClient::new(channel);
        let request = RenewRequest { signing_request };
        let issued = self.answer(client.renew(request)).await?.into_inner();
        let saved = key.save_with(&issued.certificates, &self.dial.credentials);
        self.tls = Some(saved.map_err(|error| self.unusable_credentials(error))?);
        tracing::info!("renewed this node's certificate");
        Ok(())
    }

    /// The node's key, and a request to certify it.
    fn signing_request(&self) -> Result<(Key, Vec<u8>), Problem> {
        let unusable = |error| self.unusable_credentials(error);
        let key = Key::at(&self.dial.credentials).map_err(unusable)?;
        let request = key.signing_request().map_err(unusable)?;
        Ok((key, request))
    }

    fn unusable_credentials(&self, error: std::io::Error) -> Problem {
        let path = self.dial.credentials.display();
        Problem::Refused(format!("cannot use {path}: {error}"))
    }

    /// Waits for the coordinator's answer, for as long as it may be silent.
    async fn answer<T>(&self, call: impl Future<Output = Result<T, Status>>) -> Result<T, Problem> {
        match timeout(self.timings.silence, call).await {
            Ok(answer) => Ok(answer?),
            Err(_) => Err(Problem::Transient("it has gone silent".into())),
        }
    }

    /// Logs a problem, unless it is the one that this address had the last time.
    fn log_once(&mut self, address: &Address, problem: String) {
        let address = address.to_string();
        if self.logged_problems.get(&address) != Some(&problem) {
            tracing::warn!(
                "no connection to the coordinator at {address}: {problem}; trying again"
            );
            self.logged_problems.insert(address, problem);
        }
    }

    /// Waits before the next round of tries, and twice as long the next time.
    async fn back_off(&mut self) {
        // The jitter keeps a fleet from coming back all at once.
        let jitter = 0.5 + fastrand::f64();
        sleep(self.retry_delay.mul_f64(jitter)).await;
        self.retry_delay = (2 * self.retry_delay).min(SLOWEST_RETRY);
    }
}

async fn connect(address: &Address, tls: Option<&Tls>) -> Result<Channel, Problem> {
    let channel = address.connect(tls).await;
    channel.map_err(|error| Problem::Transient(error.to_string()))
}

/// Adds an empty message every `period`. The heartbeats end when the messages do, so that the
/// coordinator sees at once that an agent has gone.
fn with_heartbeats(
    messages: mpsc::Receiver<AgentMessage>,
    period: Duration,
) -> impl Stream<Item = AgentMessage> {
    let mut ticks = interval_at(Instant::now() + period, period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let heartbeats = IntervalStream::new(ticks).map(|_| Some(AgentMessage::default()));
    let end_mark = tokio_stream::once(None);
    let messages = ReceiverStream::new(messages).map(Some).chain(end_mark);
    messages.merge(heartbeats).map_while(std::convert::identity)
}
