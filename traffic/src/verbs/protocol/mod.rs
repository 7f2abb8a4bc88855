//! The course of a flow: a greeting, pings, and then bursts one way and the other.
//!
//! The sender fills its buffer, waits until the receiver is ready, and writes the buffer into the
//! receiver's. Only those writes are timed. It fills the next burst while the receiver checks the
//! last. Nothing here knows libibverbs.

mod channel;
mod data;
mod message;
mod speed;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use fleet_proto::flow_result::Problem;
use fleet_proto::{Ending, FlowResult, Transfer};

use self::channel::{Channel, out_of_turn};
use self::data::Data;
use self::message::Message;
pub(super) use self::speed::Cap;
use self::speed::{SMALLEST_BURST_WORDS, Speed, next_burst_words};
use super::wire::{Buffer, Fault, Lane, Target, Wire};
use crate::secret::Secret;

/// The pings end after this many, or after [`PING_TIME`].
const MOST_PINGS: usize = 1000;
const PING_TIME: Duration = Duration::from_millis(200);
/// The pause before each try of the greeting, in which the partner has usually connected.
const GREETING_PAUSE: Duration = Duration::from_millis(100);

/// How long each kind of wait may last.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    /// The two ends are not told to start at quite the same moment.
    pub greeting: Duration,
    /// For the partner's adapter to acknowledge a burst.
    pub burst: Duration,
    /// For it to acknowledge the last message of a flow.
    pub farewell: Duration,
    /// For the partner's next message. It outlasts a burst, so that a sender can say why it stopped.
    pub message: Duration,
}

impl Limits {
    pub(super) const USUAL: Self = Self {
        greeting: Duration::from_secs(10),
        burst: Duration::from_secs(10),
        farewell: Duration::from_secs(4),
        message: Duration::from_secs(13),
    };
}

/// What one end is to do.
pub(super) struct Plan {
    /// It speaks first, and sends first.
    pub is_first: bool,
    pub seed: u64,
    pub own_secret: Secret,
    pub partners_secret: Secret,
    /// How long each direction sends.
    pub duration: Duration,
    pub cap: Cap,
    pub limits: Limits,
}

/// The memory that a pass goes through.
#[derive(Clone, Copy)]
enum Pass {
    Host,
    Gpu,
}

/// Runs one end of a flow. It is repeated through `gpu`, which both ends have or neither has.
pub(super) fn run(
    plan: &Plan,
    wire: &mut dyn Wire,
    host: &mut dyn Buffer,
    gpu: Option<&mut dyn Buffer>,
    alive: &dyn Fn(),
) -> Result<FlowResult, Ending> {
    let mut end = End {
        plan,
        channel: Channel::new(wire, alive),
        first_burst_unanswered: false,
    };
    let mut result = FlowResult::default();
    if let Err(fault) = end.greet() {
        let problem = match fault {
            Fault::NoPath(_) => Problem::Blocked,
            _ => Problem::NoAnswer,
        };
        return with_problem(result, problem, fault);
    }

    let from_host = end.latency_ns().and_then(|latency_ns| {
        result.latency_ns = Some(latency_ns);
        end.pass(
            Pass::Host,
            host,
            result.host_memory.insert(Transfer::default()),
        )
    });
    if let Err(fault) = from_host {
        let problem = end.break_off(&fault);
        return with_problem(result, problem, fault);
    }

    if let Some(gpu) = gpu {
        let transfer = result.gpu_memory.insert(Transfer::default());
        if let Err(fault) = end.pass(Pass::Gpu, gpu, transfer) {
            end.break_off(&fault);
            transfer.bytes = 0;
            transfer.ns = 0;
            result.detail = format!("from GPU memory, {}", clause(fault));
            return Ok(result);
        }
    }
    // The last message may have to be sent again. Its acknowledgement may also be lost, once the
    // partner has gone, and that is no fault.
    let limit = plan.limits.farewell;
    end.channel.flush(Lane::Main, limit).ok();
    Ok(result)
}

fn with_problem(result: FlowResult, problem: Problem, fault: Fault) -> Result<FlowResult, Ending> {
    let detail = match (problem, fault) {
        (_, Fault::Local(ending)) => return Err(*ending),
        (Problem::OnlySmallPackets, _) => {
            "small messages arrived, and packets of the full MTU did not".into()
        }
        (_, fault) => clause(fault),
    };
    Ok(FlowResult {
        problem: problem.into(),
        detail,
        ..result
    })
}

fn clause(fault: Fault) -> String {
    match fault {
        Fault::Unanswered(clause) | Fault::NoPath(clause) | Fault::Broken(clause) => clause,
        Fault::PartnerGaveUp { .. } => "the partner could not go on".into(),
        Fault::Local(ending) => ending.detail,
    }
}

struct End<'a> {
    plan: &'a Plan,
    channel: Channel<'a>,
    /// This end's first full packets got no answer.
    first_burst_unanswered: bool,
}

impl End<'_> {
    /// Each end shows that it knows the other's secret. Only then does it learn where to write.
    fn greet(&mut self) -> Result<(), Fault> {
        let deadline = Instant::now() + self.plan.limits.greeting;
        loop {
            // A partner that has not connected yet drops all that arrives, so an adapter may run out
            // of retries on a sound link.
            match self.try_greeting(deadline) {
                Err(Fault::Unanswered(_)) if Instant::now() < deadline => {}
                outcome => return outcome,
            }
        }
    }

    fn try_greeting(&mut self, deadline: Instant) -> Result<(), Fault> {
        let hello = Message::Hello(self.plan.partners_secret);
        self.channel.connect()?;
        self.channel.pause_until(Instant::now() + GREETING_PAUSE);
        if self.plan.is_first {
            self.channel.send_on(Lane::Side, hello)?;
        }
        let left = deadline.saturating_duration_since(Instant::now());
        match self.channel.receive_while_up(Lane::Side, left) {
            Ok(Message::Hello(secret)) if secret == self.plan.own_secret => {}
            Ok(_) => {
                return Err(Fault::Broken(
                    "what answered did not know the secret".into(),
                ));
            }
            Err(Fault::Unanswered(_)) => {
                let seconds = self.plan.limits.greeting.as_secs();
                let clause = format!("no RDMA message arrived within {seconds} s");
                return Err(Fault::Unanswered(clause));
            }
            Err(fault) => return Err(fault),
        }
        if !self.plan.is_first {
            self.channel.send_on(Lane::Side, hello)?;
        }
        Ok(())
    }

    fn receive(&mut self) -> Result<Message, Fault> {
        self.channel.receive(self.plan.limits.message)
    }

    /// Half of the median round trip. The first end measures it, and tells the other.
    fn latency_ns(&mut self) -> Result<u64, Fault> {
        if !self.plan.is_first {
            return self.answer_pings();
        }
        let began = Instant::now();
        let mut round_trips = Vec::with_capacity(MOST_PINGS);
        loop {
            let sent = Instant::now();
            self.channel.send(Message::Ping)?;
            if self.receive()? != Message::Ping {
                return Err(out_of_turn());
            }
            round_trips.push(sent.elapsed());
            if round_trips.len() == MOST_PINGS || began.elapsed() >= PING_TIME {
                break;
            }
        }
        round_trips.sort();
        let ns = round_trips[round_trips.len() / 2].as_nanos() as u64 / 2;
        self.channel.send(Message::Latency { ns })?;
        Ok(ns)
    }

    fn answer_pings(&mut self) -> Result<u64, Fault> {
        for _ in 0..=MOST_PINGS {
            match self.receive()? {
                Message::Ping => self.channel.send(Message::Ping)?,
                Message::Latency { ns } => return Ok(ns),
                _ => break,
            }
        }
        Err(out_of_turn())
    }

    /// Both directions through one kind of memory. `transfer` keeps what arrived before a fault.
    fn pass(
        &mut self,
        pass: Pass,
        buffer: &mut dyn Buffer,
        transfer: &mut Transfer,
    ) -> Result<(), Fault> {
        for sender in 0..2 {
            let data = Data::new(self.plan.seed, 2 * pass as u64 + sender);
            if self.plan.is_first == (sender == 0) {
                self.send_bursts(&data, buffer)?;
            } else {
                self.receive_bursts(&data, buffer, transfer)?;
            }
        }
        Ok(())
    }

    fn send_bursts(&mut self, data: &Data, buffer: &mut dyn Buffer) -> Result<(), Fault> {
        let limit = self.plan.limits.burst;
        let mut sent = 0;
        let mut words = SMALLEST_BURST_WORDS;
        let began = Instant::now();
        loop {
            buffer.store(words, &|burst| data.fill(sent, burst))?;
            let Message::Ready(target) = self.receive()? else {
                return Err(out_of_turn());
            };
            if sent > 0 && began.elapsed() >= self.plan.duration {
                return self.channel.send(Message::Done);
            }
            let written = self.channel.write(buffer.region(), target, words, limit);
            self.first_burst_unanswered = sent == 0 && matches!(written, Err(Fault::Unanswered(_)));
            let burst = written?;
            self.channel.send(Message::Burst(burst))?;
            sent += burst.words;
            words = next_burst_words(burst, self.plan.cap, buffer.capacity());
            self.channel
                .pause_until(began + self.plan.cap.time_for(sent));
        }
    }

    fn receive_bursts(
        &mut self,
        data: &Data,
        buffer: &mut dyn Buffer,
        transfer: &mut Transfer,
    ) -> Result<(), Fault> {
        let region = buffer.region();
        let ready = Message::Ready(Target {
            address: region.address,
            key: region.remote_key,
        });
        let longest = self
            .plan
            .duration
            .saturating_add(2 * self.plan.limits.message);
        let began = Instant::now();
        let mut speed = Speed::default();
        while began.elapsed() < longest {
            self.channel.send(ready)?;
            let burst = match self.receive()? {
                Message::Burst(burst) if burst.words <= buffer.capacity() as u64 => burst,
                Message::Done => return Ok(()),
                _ => break,
            };
            data.check(buffer.load(burst.words as usize)?, transfer);
            speed.add(burst);
            transfer.bytes = speed.bytes();
            transfer.ns = speed.ns(self.plan.cap);
        }
        Err(out_of_turn())
    }

    /// Tells the partner of a fault, and says which problem that is.
    fn break_off(&mut self, fault: &Fault) -> Problem {
        let only_small_packets = match fault {
            Fault::PartnerGaveUp { only_small_packets } => *only_small_packets,
            // A link that was cut just then would lose this small message too.
            _ => {
                let limit = self.plan.limits.farewell;
                let is_told = self.channel.give_up(self.first_burst_unanswered, limit);
                is_told && self.first_burst_unanswered
            }
        };
        if only_small_packets {
            Problem::OnlySmallPackets
        } else {
            Problem::BrokeOff
        }
    }
}
