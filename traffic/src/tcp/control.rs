//! The connection that keeps the two ends in step, and notices when the other has gone.
//!
//! Each end sends heartbeats. A partner's kernel acknowledges them even while its process is held
//! up, so a busy node is never taken for a broken link.

use std::net::TcpStream;
use std::thread::sleep;
use std::time::{Duration, Instant};

use fleet_platform::tcp::{self, Waiter};
use fleet_proto::Ending;
use fleet_proto::ending::Kind;

use super::message::{Channel, Message};
use super::{Stop, TICK};
use crate::FlowEnd;

pub(super) const HEARTBEAT: Duration = Duration::from_millis(500);
/// The link is broken when nothing has crossed it for this long. TCP has tried five times by then.
const SILENCE_LIMIT: Duration = Duration::from_secs(7);
/// How much longer than planned a partner may take, while the link works.
pub(super) const LATENESS_LIMIT: Duration = Duration::from_secs(30);
/// How long a last message gets to arrive.
const LAST_MESSAGE_LIMIT: Duration = Duration::from_secs(1);
const ACKNOWLEDGEMENT_POLL: Duration = Duration::from_millis(2);

/// Measures a wait, without the time for which this process was held up.
pub(super) struct Stopwatch {
    waited: Duration,
    last_look: Instant,
}

impl Stopwatch {
    pub(super) fn start() -> Self {
        Self {
            waited: Duration::ZERO,
            last_look: Instant::now(),
        }
    }

    /// The time so far. It has to be read about once a tick.
    pub(super) fn read(&mut self) -> Duration {
        let now = Instant::now();
        self.waited += (now - self.last_look).min(5 * TICK);
        self.last_look = now;
        self.waited
    }
}

pub(super) struct Control {
    channel: Channel,
    last_sent_at: Instant,
    acknowledged_bytes: u64,
    silence: Stopwatch,
    /// How many the partner has sent.
    pub heartbeats: u32,
}

impl Control {
    pub(super) fn new(channel: Channel) -> Self {
        Self {
            channel,
            last_sent_at: Instant::now(),
            acknowledged_bytes: 0,
            silence: Stopwatch::start(),
            heartbeats: 0,
        }
    }

    /// How many words of the partner's messages arrived wrong.
    pub(super) fn damaged_words(&self) -> u64 {
        self.channel.damaged_words
    }

    /// A failure shows at the next read, after whatever the partner had to say.
    pub(super) fn send(&mut self, message: Message) {
        self.channel.send(message).ok();
        self.last_sent_at = Instant::now();
    }

    /// Sends a message, and gives it time to arrive before the connection is closed.
    pub(super) fn send_last(&mut self, message: Message) {
        deliver(&self.channel, message);
    }

    /// Notes that data has crossed the link. Heartbeats may be crowded out meanwhile.
    pub(super) fn note_progress(&mut self) {
        self.silence = Stopwatch::start();
    }

    /// Waits up to `limit` for a message, and deals with those that may come at any time.
    pub(super) fn poll(
        &mut self,
        end: &FlowEnd<'_>,
        limit: Duration,
    ) -> Result<Option<Message>, Stop> {
        let mut waiter = Waiter::default();
        waiter.for_data(&self.channel.stream);
        waiter.wait(limit);
        let received = self.channel.receive();
        let message = received.map_err(|error| Stop::lost_connection(&error))?;
        end.agent.alive();
        if self.last_sent_at.elapsed() >= HEARTBEAT {
            self.send(Message::Heartbeat);
        }
        let Some(message) = message else {
            return self.check_link().map(|()| None);
        };
        self.note_progress();
        match message {
            Message::Heartbeat => self.heartbeats = self.heartbeats.saturating_add(1),
            Message::Ping => self.send(Message::Pong),
            Message::GivingUp(problem) => return Err(Stop::told_by_partner(problem)),
            _ => return Ok(Some(message)),
        }
        Ok(None)
    }

    fn check_link(&mut self) -> Result<(), Stop> {
        let acknowledged_bytes = acknowledged(&self.channel.stream);
        if acknowledged_bytes != self.acknowledged_bytes {
            self.acknowledged_bytes = acknowledged_bytes;
            self.note_progress();
        }
        if self.silence.read() < SILENCE_LIMIT {
            return Ok(());
        }
        let seconds = SILENCE_LIMIT.as_secs();
        Err(Stop::broke_off(format!(
            "the partner answered at first, and then not for {seconds} s"
        )))
    }

    /// Waits for the partner's next message.
    pub(super) fn next(&mut self, end: &FlowEnd<'_>) -> Result<Message, Stop> {
        let mut waited = Stopwatch::start();
        while waited.read() < LATENESS_LIMIT {
            if let Some(message) = self.poll(end, TICK)? {
                return Ok(message);
            }
        }
        Err(partner_is_late())
    }

    /// Waits for the partner's next message, which has to be `expected`.
    pub(super) fn wait_for(&mut self, end: &FlowEnd<'_>, expected: Message) -> Result<(), Stop> {
        if self.next(end)? == expected {
            Ok(())
        } else {
            Err(out_of_turn())
        }
    }
}

/// The bytes of `stream` that the other end's kernel has acknowledged.
pub(super) fn acknowledged(stream: &TcpStream) -> u64 {
    tcp::sending(stream).map_or(0, |sending| sending.acknowledged_bytes)
}

/// Sends a message, and waits briefly until something more is acknowledged.
pub(super) fn deliver(channel: &Channel, message: Message) {
    let before = acknowledged(&channel.stream);
    if channel.send(message).is_err() {
        return;
    }
    let began = Instant::now();
    while acknowledged(&channel.stream) == before && began.elapsed() < LAST_MESSAGE_LIMIT {
        sleep(ACKNOWLEDGEMENT_POLL);
    }
}

pub(super) fn partner_is_late() -> Stop {
    let seconds = LATENESS_LIMIT.as_secs();
    let detail = format!("the link works, but the partner's worker is over {seconds} s late");
    Stop::Failed(Ending::new(Kind::ToolFailed, detail))
}

pub(super) fn out_of_turn() -> Stop {
    let detail = "the partner sent a message out of turn";
    Stop::Failed(Ending::new(Kind::ToolFailed, detail))
}
