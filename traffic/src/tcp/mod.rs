//! A checked flow over TCP.
//!
//! Both ends listen and both dial, so that a firewall at either is met. Then they measure the
//! latency, try one full-size packet each way, and take turns to send. Each end sends on the
//! connections that it dialled. One more connection carries the messages that keep them in step.

mod connect;
mod control;
mod dial;
mod endpoint;
mod idle_link;
mod message;
mod packets;
mod reach;
mod receive;
mod ring;
mod send;
#[cfg(test)]
mod tests;

use std::io;
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::Duration;

use fleet_proto::ending::Kind;
use fleet_proto::flow_result::Problem;
use fleet_proto::{Ending, FlowResult, Transfer};

use self::connect::Connections;
use self::endpoint::Endpoints;
use self::message::Message;
use crate::FlowEnd;

/// The longest that any thread sleeps before it looks around.
const TICK: Duration = Duration::from_millis(100);
/// Each stream takes two of the 1,024 files that a process can usually open.
const MOST_STREAMS: u32 = 256;

/// Why a flow ended early.
#[derive(Debug)]
enum Stop {
    /// The network did not carry it. That is a result, and the text says what happened.
    Problem(Problem, String),
    /// The partner reset a connection, or something in its name did.
    Reset,
    /// This node could not do its part.
    Failed(Ending),
}

impl Stop {
    fn broke_off(detail: impl Into<String>) -> Self {
        Self::Problem(Problem::BrokeOff, detail.into())
    }

    /// A connection that was open has failed.
    fn lost_connection(error: &io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::ConnectionReset => Self::Reset,
            io::ErrorKind::UnexpectedEof => Self::broke_off("the partner hung up early"),
            _ => Self::broke_off(format!("a connection failed: {error}")),
        }
    }

    /// The partner has given up, for this reason.
    fn told_by_partner(problem: Problem) -> Self {
        let detail = match problem {
            Problem::Blocked => "the partner's connections to this port were kept out",
            _ => "the partner stopped hearing from this port",
        };
        Self::Problem(problem, detail.into())
    }

    /// The system refused something that has nothing to do with the network.
    fn cannot(action: &str, error: io::Error) -> Self {
        let detail = format!("cannot {action}: {error}");
        Self::Failed(Ending::new(Kind::ToolFailed, detail))
    }

    /// The message that tells the partner. The coordinator tells it of a failure.
    fn message(&self) -> Option<Message> {
        match self {
            Self::Problem(problem, _) => Some(Message::GivingUp(*problem)),
            Self::Reset => Some(Message::GivingUp(Problem::BrokeOff)),
            Self::Failed(_) => None,
        }
    }
}

impl FlowEnd<'_> {
    fn streams(&self) -> usize {
        self.flow.streams.clamp(1, MOST_STREAMS) as usize
    }

    fn duration(&self) -> Duration {
        Duration::from_millis(self.flow.duration_ms)
    }

    fn sends_first(&self) -> bool {
        self.index == 0
    }
}

pub(crate) fn run(end: &FlowEnd<'_>) -> Result<FlowResult, Ending> {
    let (listener, endpoints) = Endpoints::listen_and_meet(end)?;
    let mut result = FlowResult::default();
    let outcome = connect::both_ways(end, listener, &endpoints)
        .and_then(|connections| run_connected(end, connections, &mut result));
    let (problem, mut detail) = match outcome {
        Ok(()) => return Ok(result),
        Err(Stop::Failed(ending)) => return Err(ending),
        Err(Stop::Problem(problem, detail)) => (problem, detail),
        // A node resets a connection whose packets begin to arrive at its other interface.
        Err(Stop::Reset) if endpoints.arp_warning().is_some() => {
            (Problem::Blocked, "a connection was reset".into())
        }
        Err(Stop::Reset) => (Problem::BrokeOff, "a connection was reset".into()),
    };
    if problem == Problem::Blocked
        && let Some(warning) = endpoints.arp_warning()
    {
        detail = format!("{detail}, and {warning}");
    }
    result.set_problem(problem);
    result.detail = detail;
    Ok(result)
}

/// Fills `result` as far as the flow gets.
fn run_connected(
    end: &FlowEnd<'_>,
    mut connections: Connections,
    result: &mut FlowResult,
) -> Result<(), Stop> {
    let outcome = take_turns(end, &mut connections, result);
    let control = &mut connections.control;
    if let Some(message) = outcome.as_ref().err().and_then(Stop::message) {
        control.send_last(message);
    }
    let damaged = control.damaged_words();
    if damaged > 0 {
        let transfer = result.host_memory.get_or_insert_default();
        transfer.checked += damaged;
        transfer.wrong += damaged;
    }
    outcome
}

fn take_turns(
    end: &FlowEnd<'_>,
    connections: &mut Connections,
    result: &mut FlowResult,
) -> Result<(), Stop> {
    let control = &mut connections.control;
    result.latency_ns = Some(idle_link::latency_ns(end, control)?);
    idle_link::try_full_size(end, control, &connections.probe)?;

    let transfer = result.host_memory.insert(Transfer::default());
    let outgoing = std::mem::take(&mut connections.outgoing);
    if end.sends_first() {
        send::run(end, control, outgoing, transfer)?;
        receive::run(end, control, &connections.incoming, transfer)?;
        // To hang up now could lose the last message. The result stands whatever the answer.
        control.wait_for(end, Message::Goodbye).ok();
    } else {
        receive::run(end, control, &connections.incoming, transfer)?;
        send::run(end, control, outgoing, transfer)?;
        control.send(Message::Goodbye);
    }
    Ok(())
}

/// Whether a read or a write only ran out of time.
fn is_timeout(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
    )
}

/// Starts the thread of one stream.
fn spawn<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    work: impl FnOnce() -> T + Send + 'scope,
) -> Result<ScopedJoinHandle<'scope, T>, Stop> {
    let started = thread::Builder::new().spawn_scoped(scope, work);
    started.map_err(|error| Stop::cannot("start a thread", error))
}

fn mean(shares: &[f32]) -> Option<f32> {
    (!shares.is_empty()).then(|| shares.iter().sum::<f32>() / shares.len() as f32)
}
