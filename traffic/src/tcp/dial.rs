//! One connection to the partner, from the first attempt until the partner has proved itself.

use std::io;
use std::time::{Duration, Instant};

use fleet_platform::tcp::{self, Waiter};

use super::endpoint::Endpoints;
use super::message::{Channel, Message};

/// An attempt is made anew after this long. TCP's own pauses keep doubling, and the kernel asks
/// after a neighbour only while there are packets for it.
const ATTEMPT_LIMIT: Duration = Duration::from_millis(1500);
/// The pause after an attempt that failed.
const RETRY_PAUSE: Duration = Duration::from_millis(400);

pub(super) enum Dial {
    /// The next attempt is due at that time.
    Due(Instant),
    /// An attempt began at that time.
    Connecting(Channel, Instant),
    /// It has connected, and has shown the partner's secret.
    Greeted(Channel),
    /// The partner has shown ours.
    Proven(Channel),
}

impl Dial {
    /// Does what can be done without waiting. After an error it will try again.
    pub(super) fn advance(
        &mut self,
        interface: &str,
        endpoints: &Endpoints,
        number: usize,
    ) -> io::Result<()> {
        let now = Instant::now();
        *self = match std::mem::replace(self, Self::Due(now + RETRY_PAUSE)) {
            Self::Due(due) if due <= now => {
                let from = endpoints.own.address.ip();
                let stream = tcp::start_connecting(interface, from, endpoints.partner.address)?;
                Self::Connecting(Channel::new(stream)?, now)
            }
            Self::Connecting(channel, began) => {
                if let Some(error) = channel.stream.take_error()? {
                    return Err(error);
                }
                if channel.stream.peer_addr().is_ok() {
                    channel.send(Message::Hello(endpoints.partner.secret, number as u32))?;
                    Self::Greeted(channel)
                } else if now - began < ATTEMPT_LIMIT {
                    Self::Connecting(channel, began)
                } else {
                    Self::Due(now)
                }
            }
            Self::Greeted(mut channel) => match channel.receive()? {
                None => Self::Greeted(channel),
                Some(Message::Welcome(shown)) if shown == endpoints.own.secret => {
                    Self::Proven(channel)
                }
                Some(_) => return Err(io::Error::other("the listener did not know the secret")),
            },
            unchanged => unchanged,
        };
        Ok(())
    }

    /// Makes `waiter` wake when there is more to do.
    pub(super) fn wake(&self, waiter: &mut Waiter) {
        match self {
            Self::Connecting(channel, _) => waiter.for_connecting(&channel.stream),
            Self::Greeted(channel) => waiter.for_data(&channel.stream),
            Self::Due(_) | Self::Proven(_) => {}
        }
    }

    pub(super) fn is_connected(&self) -> bool {
        matches!(self, Self::Greeted(_) | Self::Proven(_))
    }

    pub(super) fn proven(&self) -> Option<&Channel> {
        match self {
            Self::Proven(channel) => Some(channel),
            _ => None,
        }
    }

    pub(super) fn into_proven(self) -> Option<Channel> {
        match self {
            Self::Proven(channel) => Some(channel),
            _ => None,
        }
    }
}
