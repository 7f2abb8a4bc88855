//! Makes all the connections of a flow, in both directions, and keeps strangers out.
//!
//! Each end dials the probe, which is number 0, and then one connection for each stream. The end
//! that sends first also dials the control connection, as its last.

use std::collections::VecDeque;
use std::io;
use std::net::{TcpListener, TcpStream};
use std::time::Instant;

use fleet_platform::tcp::Waiter;
use fleet_proto::flow_result::Problem;

use super::control::{Control, deliver, out_of_turn};
use super::dial::Dial;
use super::endpoint::Endpoints;
use super::message::{Channel, Message};
use super::reach::Reach;
use super::{Stop, TICK};
use crate::FlowEnd;

/// How many strangers at the partner's address may stay connected. The oldest then make room.
const MOST_STRANGERS: usize = 64;
/// A flood of connections must leave time for the rest of the work.
const MOST_ACCEPTS_AT_ONCE: usize = 32;

/// The connections of a flow. The partner has proved itself on each.
pub(super) struct Connections {
    pub control: Control,
    /// For this end's full-size packet. It has its own, because a lost one blocks all behind it.
    pub probe: TcpStream,
    /// Only held open, so that the partner's full-size packet is acknowledged.
    _partners_probe: TcpStream,
    /// The streams that this end sends on.
    pub outgoing: Vec<TcpStream>,
    pub incoming: Vec<TcpStream>,
}

/// The connections while they are being made.
struct Meeting<'a> {
    endpoints: &'a Endpoints,
    /// Absent once the partner's connections are in.
    listener: Option<TcpListener>,
    /// Connections from the partner's address that have not shown the secret, oldest first.
    unproven: VecDeque<Channel>,
    /// The partner's connections, by number.
    accepted: Vec<Option<Channel>>,
    dials: Vec<Dial>,
    reach: Reach<'a>,
}

/// Dials the partner and accepts its connections, or finds out why that cannot be done.
pub(super) fn both_ways(
    end: &FlowEnd<'_>,
    listener: TcpListener,
    endpoints: &Endpoints,
) -> Result<Connections, Stop> {
    let count = |with_control: bool| 1 + end.streams() + usize::from(with_control);
    let now = Instant::now();
    let mut meeting = Meeting {
        endpoints,
        listener: Some(listener),
        unproven: VecDeque::new(),
        accepted: (0..count(!end.sends_first())).map(|_| None).collect(),
        dials: (0..count(end.sends_first()))
            .map(|_| Dial::Due(now))
            .collect(),
        reach: Reach::new(&end.flow.port, endpoints.partner),
    };
    loop {
        end.agent.alive();
        meeting.dial(&end.flow.port);
        meeting.accept()?;
        meeting.admit();
        if meeting.is_complete() {
            return meeting.into_connections(end);
        }
        if let Some(problem) = meeting.partners_problem() {
            return Err(Stop::told_by_partner(problem));
        }
        if let Some((problem, detail)) = meeting.reach.verdict() {
            meeting.tell_partner(problem);
            return Err(Stop::Problem(problem, detail));
        }
        meeting.wait();
    }
}

impl Meeting<'_> {
    fn dial(&mut self, interface: &str) {
        for (number, dial) in self.dials.iter_mut().enumerate() {
            if let Err(error) = dial.advance(interface, self.endpoints, number) {
                self.reach.note_error(error);
            }
        }
        let is_connected = self.dials.iter().any(Dial::is_connected);
        self.reach.note_connected(is_connected);
    }

    fn accept(&mut self) -> Result<(), Stop> {
        let Some(listener) = &self.listener else {
            return Ok(());
        };
        for _ in 0..MOST_ACCEPTS_AT_ONCE {
            let (stream, from) = match listener.accept() {
                Ok(accepted) => accepted,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
                Err(error) => return Err(Stop::cannot("accept a connection", error)),
            };
            if from.ip() == self.endpoints.partner.address.ip() {
                self.reach.note_heard();
                self.unproven.extend(Channel::new(stream));
            }
        }
        Ok(())
    }

    /// Welcomes the connections that have shown the secret, and drops those that showed any other.
    fn admit(&mut self) {
        for mut channel in std::mem::take(&mut self.unproven) {
            match channel.receive() {
                Ok(None) => self.unproven.push_back(channel),
                Ok(Some(Message::Hello(shown, number))) if shown == self.endpoints.own.secret => {
                    let welcome = Message::Welcome(self.endpoints.partner.secret);
                    if let Some(place) = self.accepted.get_mut(number as usize)
                        && channel.send(welcome).is_ok()
                    {
                        *place = Some(channel);
                    }
                }
                _ => {}
            }
        }
        while self.unproven.len() > self.accepted.len() + MOST_STRANGERS {
            self.unproven.pop_front();
        }
        if self.accepted.iter().all(Option::is_some) {
            self.listener = None;
            self.unproven.clear();
        }
    }

    fn is_complete(&self) -> bool {
        self.listener.is_none() && self.dials.iter().all(|dial| dial.proven().is_some())
    }

    /// The problem that the partner has given up with. It sends nothing else on our probe.
    fn partners_problem(&mut self) -> Option<Problem> {
        let Some(Dial::Proven(probe)) = self.dials.first_mut() else {
            return None;
        };
        match probe.receive() {
            Ok(Some(Message::GivingUp(problem))) => Some(problem),
            _ => None,
        }
    }

    /// Tells it on its probe, and on the control connection in case that it has got further.
    fn tell_partner(&self, problem: Problem) {
        let control = if self.dials.len() > self.accepted.len() {
            self.dials.last().and_then(Dial::proven)
        } else {
            self.accepted.last().and_then(Option::as_ref)
        };
        let probe = self.accepted.first().and_then(Option::as_ref);
        for channel in [control, probe].into_iter().flatten() {
            deliver(channel, Message::GivingUp(problem));
        }
    }

    fn wait(&self) {
        let mut waiter = Waiter::default();
        if let Some(listener) = &self.listener {
            waiter.for_connection(listener);
        }
        for channel in &self.unproven {
            waiter.for_data(&channel.stream);
        }
        for dial in &self.dials {
            dial.wake(&mut waiter);
        }
        waiter.wait(TICK);
    }

    fn into_connections(self, end: &FlowEnd<'_>) -> Result<Connections, Stop> {
        let mut dialled: Vec<_> = self
            .dials
            .into_iter()
            .filter_map(Dial::into_proven)
            .collect();
        let mut accepted: Vec<_> = self.accepted.into_iter().flatten().collect();
        let control = if end.sends_first() {
            dialled.pop()
        } else {
            accepted.pop()
        };
        let mut outgoing = dialled.into_iter().map(|channel| channel.stream);
        let mut incoming = accepted.into_iter().map(|channel| channel.stream);
        Ok(Connections {
            control: Control::new(control.ok_or_else(out_of_turn)?),
            probe: outgoing.next().ok_or_else(out_of_turn)?,
            _partners_probe: incoming.next().ok_or_else(out_of_turn)?,
            outgoing: outgoing.collect(),
            incoming: incoming.collect(),
        })
    }
}
