//! Messages and timed bursts over a wire, with a bound on every wait.

use std::collections::VecDeque;
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::message::{Burst, Message};
use crate::verbs::wire::{Event, Fault, Lane, Region, Target, Wire};

/// A wait polls without a pause for this long, which covers a whole burst on a fast link.
const SPIN: Duration = Duration::from_millis(5);
/// After that it sleeps between polls, for this share of the time that it has waited.
const NAPS_IN_A_WAIT: u32 = 64;
/// No sleep is longer, so the agent hears from the worker in between.
const LONGEST_NAP: Duration = Duration::from_millis(20);
/// A burst is timed well if the moment of its end is known to within this share of its time.
const TIMING_PRECISION: u32 = 16;
/// The ends take turns, so a partner that has sent more unread messages does not keep to the rules.
const MOST_UNREAD: usize = 16;

pub(super) struct Channel<'a> {
    wire: &'a mut dyn Wire,
    /// Tells the agent that the worker has not hung.
    alive: &'a dyn Fn(),
    unread: VecDeque<Message>,
    /// For each lane, the messages that the partner's adapter has not yet acknowledged.
    in_flight: [usize; 2],
    is_writing: bool,
    /// For each lane, its first failure. Later ones only follow from that.
    failures: [Option<Fault>; 2],
}

impl<'a> Channel<'a> {
    pub(super) fn new(wire: &'a mut dyn Wire, alive: &'a dyn Fn()) -> Self {
        Self {
            wire,
            alive,
            unread: VecDeque::new(),
            in_flight: [0; 2],
            is_writing: false,
            failures: [None, None],
        }
    }

    /// Connects afresh, and forgets what was under way.
    pub(super) fn connect(&mut self) -> Result<(), Fault> {
        (self.alive)();
        self.in_flight = [0; 2];
        self.failures = [None, None];
        self.wire.connect()
    }

    /// Queues a message. If it is lost, the next wait says so.
    pub(super) fn send(&mut self, message: Message) -> Result<(), Fault> {
        self.send_on(Lane::Main, message)
    }

    pub(super) fn send_on(&mut self, lane: Lane, message: Message) -> Result<(), Fault> {
        if let Some(failure) = &self.failures[lane as usize] {
            return Err(failure.clone());
        }
        self.in_flight[lane as usize] += 1;
        self.wire.send(lane, message.encode())
    }

    /// The partner's next message.
    pub(super) fn receive(&mut self, limit: Duration) -> Result<Message, Fault> {
        self.receive_while_up(Lane::Main, limit)
    }

    /// The partner's next message on either lane, unless this lane fails first.
    pub(super) fn receive_while_up(
        &mut self,
        lane: Lane,
        limit: Duration,
    ) -> Result<Message, Fault> {
        (self.alive)();
        self.wait(lane, limit, |channel| !channel.unread.is_empty())?;
        match self.unread.pop_front() {
            Some(Message::GaveUp { only_small_packets }) => {
                Err(Fault::PartnerGaveUp { only_small_packets })
            }
            Some(message) => Ok(message),
            None => Err(silence(limit)),
        }
    }

    /// Writes one burst, and times it.
    pub(super) fn write(
        &mut self,
        from: Region,
        to: Target,
        words: usize,
        limit: Duration,
    ) -> Result<Burst, Fault> {
        (self.alive)();
        self.is_writing = true;
        let began = Instant::now();
        self.wire.write(from, to, words)?;
        let last_seen_running = self.wait(Lane::Main, limit, |channel| !channel.is_writing)?;
        let time = began.elapsed();
        let seen_running_for = last_seen_running.map_or(Duration::ZERO, |seen| seen - began);
        Ok(Burst {
            words: words as u64,
            ns: time.as_nanos() as u64,
            is_timed_well: time.saturating_sub(seen_running_for) <= time / TIMING_PRECISION,
        })
    }

    /// Waits until the partner's adapter has acknowledged every message of the lane.
    pub(super) fn flush(&mut self, lane: Lane, limit: Duration) -> Result<(), Fault> {
        self.wait(lane, limit, |channel| channel.in_flight[lane as usize] == 0)?;
        Ok(())
    }

    /// Tells the partner not to wait any longer, and says whether that reached it.
    pub(super) fn give_up(&mut self, only_small_packets: bool, limit: Duration) -> bool {
        let sent = self.send_on(Lane::Side, Message::GaveUp { only_small_packets });
        sent.and_then(|()| self.flush(Lane::Side, limit)).is_ok()
    }

    /// Sleeps until then.
    pub(super) fn pause_until(&self, then: Instant) {
        while let Some(left) = then.checked_duration_since(Instant::now()) {
            sleep(left.min(LONGEST_NAP));
            (self.alive)();
        }
    }

    /// Polls until `is_over`, or until the lane fails. It gives the last moment at which there was
    /// still nothing to be had.
    fn wait(
        &mut self,
        lane: Lane,
        limit: Duration,
        is_over: impl Fn(&Self) -> bool,
    ) -> Result<Option<Instant>, Fault> {
        let began = Instant::now();
        let mut last_idle = None;
        while !is_over(self) {
            if let Some(failure) = &self.failures[lane as usize] {
                return Err(failure.clone());
            }
            let now = Instant::now();
            if let Some(event) = self.wire.poll()? {
                self.take_in(event)?;
                continue;
            }
            last_idle = Some(now);
            let waited = now - began;
            if waited >= limit {
                return Err(silence(limit));
            }
            if waited >= SPIN {
                (self.alive)();
                sleep(LONGEST_NAP.min(waited / NAPS_IN_A_WAIT));
            }
        }
        Ok(last_idle)
    }

    fn take_in(&mut self, event: Event) -> Result<(), Fault> {
        match event {
            Event::Received(_) if self.unread.len() >= MOST_UNREAD => return Err(out_of_turn()),
            Event::Received(frame) => {
                let damaged = || Fault::Broken("a small message arrived damaged".into());
                let message = Message::decode(frame).ok_or_else(damaged)?;
                self.unread.push_back(message);
            }
            Event::Delivered(lane) => {
                let in_flight = &mut self.in_flight[lane as usize];
                *in_flight = in_flight.saturating_sub(1);
            }
            Event::Written => self.is_writing = false,
            Event::Failed(lane, fault) => {
                self.failures[lane as usize].get_or_insert(fault);
            }
        }
        Ok(())
    }
}

fn silence(limit: Duration) -> Fault {
    let seconds = limit.as_secs_f64();
    Fault::Unanswered(format!("the partner did not answer within {seconds:.0} s"))
}

/// The fault of a message that makes no sense where it came.
pub(super) fn out_of_turn() -> Fault {
    Fault::Broken("the partner sent a message out of turn".into())
}
