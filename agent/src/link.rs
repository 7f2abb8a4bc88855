//! Keeps a stream to the coordinator open, whatever happens to it.

use std::time::Duration;

use fleet_proto::agents_client::AgentsClient;
use fleet_proto::{Address, AgentMessage, CoordinatorMessage, root_cause};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

const FIRST_RETRY: Duration = Duration::from_millis(100);
const SLOWEST_RETRY: Duration = Duration::from_secs(8);
const MESSAGES_IN_FLIGHT: usize = 256;

pub enum LinkEvent {
    /// A new stream, which takes a hello first. The one before is gone.
    Opened(mpsc::Sender<AgentMessage>),
    Received(Box<CoordinatorMessage>),
}

pub async fn maintain(address: Address, events: mpsc::Sender<LinkEvent>) {
    let (mut delay, mut last_problem) = (FIRST_RETRY, String::new());
    while !events.is_closed() {
        let mut joined = false;
        let problem =
            session(&address, &events, &mut joined).await.err().unwrap_or("it closed the stream".into());
        if joined {
            delay = FIRST_RETRY;
        }
        if joined || problem != last_problem {
            tracing::warn!("no connection to the coordinator at {address}: {problem}; trying again");
        }
        last_problem = problem;
        // The jitter keeps a fleet from coming back all at once.
        tokio::time::sleep(delay.mul_f64(0.5 + fastrand::f64())).await;
        delay = (2 * delay).min(SLOWEST_RETRY);
    }
}

async fn session(
    address: &Address,
    events: &mpsc::Sender<LinkEvent>,
    joined: &mut bool,
) -> Result<(), String> {
    let channel = address.connect().await.map_err(|error| root_cause(&error))?;
    let (sender, outgoing) = mpsc::channel(MESSAGES_IN_FLIGHT);
    let refusal = |status: tonic::Status| fleet_proto::text::printable(status.message());
    events.send(LinkEvent::Opened(sender)).await.ok();
    let mut incoming = AgentsClient::new(channel)
        .session(ReceiverStream::new(outgoing))
        .await
        .map_err(refusal)?
        .into_inner();
    tracing::info!("joined the coordinator at {address}");
    *joined = true;
    while let Some(message) = incoming.message().await.map_err(refusal)? {
        events.send(LinkEvent::Received(Box::new(message))).await.ok();
    }
    Ok(())
}
