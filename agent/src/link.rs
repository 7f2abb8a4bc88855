//! Keeps a stream to the active coordinator open, whatever happens to it, and keeps the node's certificate fresh.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use fleet_proto::coordinator_message::Message as Order;
use fleet_proto::{AgentMessage, CoordinatorMessage, EnrolRequest, RenewRequest, Timings};
use fleet_rpc::access_client::AccessClient;
use fleet_rpc::agents_client::AgentsClient;
use fleet_rpc::tls::{Key, Pin, Tls};
use fleet_rpc::{Address, Addresses};
use tokio::sync::mpsc;
use tokio::time::{Instant, interval_at, timeout};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::{IntervalStream, ReceiverStream};
use tonic::transport::Channel;
use tonic::{Code, Status};

const FIRST_RETRY: Duration = Duration::from_millis(100);
const SLOWEST_RETRY: Duration = Duration::from_secs(5);
const MESSAGES_IN_FLIGHT: usize = 256;

/// How to reach the coordinator.
#[derive(Clone)]
pub struct Dial {
    pub addresses: Addresses,
    pub node: String,
    /// The node's key and certificate.
    pub credentials: PathBuf,
    /// A token, and the CA to trust with it. It is used only where there is no certificate that works.
    pub invitation: Option<(String, Pin)>,
}

pub enum LinkEvent {
    /// A new stream, which takes a hello first. The one before is gone.
    Opened(mpsc::Sender<AgentMessage>),
    Received(Box<CoordinatorMessage>),
}

enum Problem {
    Passing(String),
    /// Trying again with the same credential cannot help.
    Refused(String),
    /// A stream lasts only as long as the certificate that opened it.
    Renewed,
}

impl From<Status> for Problem {
    fn from(status: Status) -> Self {
        let refused = matches!(
            status.code(),
            Code::Unauthenticated | Code::PermissionDenied
        );
        let cause = std::error::Error::source(&status).map(fleet_rpc::root_cause);
        let text = fleet_proto::text::printable(cause.as_deref().unwrap_or(status.message()));
        if refused {
            Self::Refused(text)
        } else {
            Self::Passing(text)
        }
    }
}

async fn answer<T>(
    silence: Duration,
    call: impl Future<Output = Result<T, Status>>,
) -> Result<T, Problem> {
    Ok(timeout(silence, call)
        .await
        .map_err(|_| Problem::Passing("it has gone silent".into()))??)
}

struct Link {
    dial: Dial,
    timings: Timings,
    tls: Option<Tls>,
    events: mpsc::Sender<LinkEvent>,
    /// On the last try.
    joined: bool,
    /// Since it last joined.
    enrolled: bool,
}

// TEMPORARY
/// [`stay_connected`] with the default timings.
pub async fn maintain(dial: Dial, events: mpsc::Sender<LinkEvent>) -> String {
    stay_connected(dial, Timings::default(), events).await
}

/// Returns only when the agent is turned away for good, with the reason.
pub async fn stay_connected(
    dial: Dial,
    timings: Timings,
    events: mpsc::Sender<LinkEvent>,
) -> String {
    let addresses = dial.addresses.0.clone();
    let mut link = Link {
        tls: Tls::read(&dial.credentials).ok().flatten(),
        dial,
        timings,
        events,
        joined: false,
        enrolled: false,
    };
    // A new pin means a new fleet, where the old certificate is of no use.
    link.tls.take_if(|tls| {
        link.dial
            .invitation
            .as_ref()
            .is_some_and(|(_, pin)| *pin != tls.pin)
    });
    let mut delay = FIRST_RETRY;
    let mut told = HashMap::new();
    while !link.events.is_closed() {
        for address in &addresses {
            let problem = match link.session(address).await.err() {
                Some(Problem::Refused(_)) if link.tls.is_some() && link.may_enrol() => {
                    link.tls = None;
                    continue;
                }
                Some(Problem::Renewed) => {
                    delay = FIRST_RETRY;
                    break;
                }
                Some(Problem::Refused(why)) => {
                    return format!("cannot join the coordinator at {address}: {why}");
                }
                _ if link.tls.as_ref().is_some_and(Tls::has_expired) => {
                    "this node's certificate has expired: join it again with a new token".into()
                }
                Some(Problem::Passing(why)) => why,
                None => "it closed the stream".into(),
            };
            if std::mem::take(&mut link.joined) {
                delay = FIRST_RETRY;
                told = HashMap::new();
            }
            if told.insert(address.to_string(), problem.clone()).as_ref() != Some(&problem) {
                tracing::warn!(
                    "no connection to the coordinator at {address}: {problem}; trying again"
                );
            }
        }
        // The jitter keeps a fleet from coming back all at once.
        tokio::time::sleep(delay.mul_f64(0.5 + fastrand::f64())).await;
        delay = (2 * delay).min(SLOWEST_RETRY);
    }
    "the agent has stopped".into()
}

impl Link {
    fn may_enrol(&self) -> bool {
        self.dial.invitation.is_some() && !self.enrolled
    }

    fn unusable(&self, error: std::io::Error) -> Problem {
        Problem::Refused(format!(
            "cannot use {}: {error}",
            self.dial.credentials.display()
        ))
    }

    async fn enrol(&mut self, address: &Address) -> Result<(), Problem> {
        let (token, pin) = self.dial.invitation.clone().ok_or_else(|| {
            Problem::Refused(
                "this node has no certificate. `fleetctl token` there gives the command that joins it".into(),
            )
        })?;
        let key = Key::at(&self.dial.credentials).map_err(|error| self.unusable(error))?;
        let signing_request = key
            .signing_request()
            .map_err(|error| self.unusable(error))?;
        let channel = address
            .connect(Some(&Tls {
                pin,
                identity: None,
            }))
            .await
            .map_err(Problem::Passing)?;
        let request = EnrolRequest {
            token,
            signing_request,
            node: self.dial.node.clone(),
        };
        let certificates = answer(
            self.timings.silence,
            AccessClient::new(channel).enrol(request),
        )
        .await?
        .into_inner()
        .certificates;
        self.tls = Some(
            key.save_with(&certificates, &self.dial.credentials)
                .map_err(|error| self.unusable(error))?,
        );
        self.enrolled = true;
        Ok(())
    }

    async fn renew(&mut self, channel: Channel) -> Result<(), Problem> {
        let key = Key::at(&self.dial.credentials).map_err(|error| self.unusable(error))?;
        let request = RenewRequest {
            signing_request: key
                .signing_request()
                .map_err(|error| self.unusable(error))?,
        };
        let certificates = answer(
            self.timings.silence,
            AccessClient::new(channel).renew(request),
        )
        .await?
        .into_inner()
        .certificates;
        self.tls = Some(
            key.save_with(&certificates, &self.dial.credentials)
                .map_err(|error| self.unusable(error))?,
        );
        tracing::info!("renewed this node's certificate");
        Ok(())
    }

    async fn session(&mut self, address: &Address) -> Result<(), Problem> {
        let lacks_one = self
            .tls
            .as_ref()
            .is_none_or(|tls| tls.has_expired() && self.may_enrol());
        if matches!(address, Address::Tls(_)) && lacks_one {
            self.enrol(address).await?;
        }
        let channel = address
            .connect(self.tls.as_ref())
            .await
            .map_err(Problem::Passing)?;
        let (sender, outgoing) = mpsc::channel(MESSAGES_IN_FLIGHT);
        self.events.send(LinkEvent::Opened(sender)).await.ok();
        let mut beats = interval_at(
            Instant::now() + self.timings.heartbeat,
            self.timings.heartbeat,
        );
        beats.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        // The heartbeats end with the rest, so that the coordinator sees at once when an agent has gone.
        let outgoing = ReceiverStream::new(outgoing)
            .map(Some)
            .chain(tokio_stream::once(None));
        let outgoing = outgoing
            .merge(IntervalStream::new(beats).map(|_| Some(AgentMessage::default())))
            .map_while(|it| it);
        let mut incoming = answer(
            self.timings.silence,
            AgentsClient::new(channel.clone()).session(outgoing),
        )
        .await?
        .into_inner();
        tracing::info!("joined the coordinator at {address}");
        self.joined = true;
        self.enrolled = false;
        while let Some(message) = answer(self.timings.silence, incoming.message()).await? {
            if let Some(Order::Renew(_)) = message.message {
                match self.renew(channel.clone()).await {
                    Ok(()) => return Err(Problem::Renewed),
                    Err(Problem::Passing(why) | Problem::Refused(why)) => {
                        tracing::warn!("cannot renew this node's certificate: {why}")
                    }
                    Err(Problem::Renewed) => {}
                }
            }
            self.events
                .send(LinkEvent::Received(Box::new(message)))
                .await
                .ok();
        }
        Ok(())
    }
}
