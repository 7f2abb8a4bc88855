//! What is tried before the link is loaded: its latency, and whether it takes a full-size packet.

use std::io::Write;
use std::net::TcpStream;
use std::time::{Duration, Instant};

use fleet_platform::tcp;
use fleet_proto::flow_result::Problem;

use super::Stop;
use super::control::{Control, Stopwatch, acknowledged, out_of_turn};
use super::message::Message;
use crate::FlowEnd;

const MOST_PINGS: usize = 101;
/// The pings end after this long, once there are enough that a lost one is not the median.
const PING_TIME: Duration = Duration::from_millis(100);
const ENOUGH_PINGS: usize = 9;
/// No ping is begun after this long.
const PING_LIMIT: Duration = Duration::from_secs(1);
/// TCP sends a packet five times in this long. After 3 s it may turn to smaller ones by itself,
/// which would hide the problem.
const FULL_SIZE_LIMIT: Duration = Duration::from_millis(2800);
const FULL_SIZE_POLL: Duration = Duration::from_millis(2);

/// Half of the median round trip. The two ends take turns to measure it.
pub(super) fn latency_ns(end: &FlowEnd<'_>, control: &mut Control) -> Result<u64, Stop> {
    if !end.sends_first() {
        control.wait_for(end, Message::Pinged)?;
    }
    let began = Instant::now();
    let mut round_trips = Vec::new();
    loop {
        let sent_at = Instant::now();
        control.send(Message::Ping);
        control.wait_for(end, Message::Pong)?;
        round_trips.push(sent_at.elapsed());
        let limit = match round_trips.len() {
            ..ENOUGH_PINGS => PING_LIMIT,
            ENOUGH_PINGS..MOST_PINGS => PING_TIME,
            _ => break,
        };
        if began.elapsed() >= limit {
            break;
        }
    }
    control.send(Message::Pinged);
    if end.sends_first() {
        control.wait_for(end, Message::Pinged)?;
    }
    round_trips.sort_unstable();
    Ok((round_trips[round_trips.len() / 2] / 2).as_nanos() as u64)
}

/// Sends one full-size packet, as the partner does meanwhile, and fails unless both arrive.
pub(super) fn try_full_size(
    end: &FlowEnd<'_>,
    control: &mut Control,
    mut probe: &TcpStream,
) -> Result<(), Stop> {
    let before = tcp::sending(probe).map_err(|error| Stop::cannot("read TCP_INFO", error))?;
    let bytes = before.segment_bytes;
    let written = probe.write(&vec![0; bytes]);
    written.map_err(|error| Stop::lost_connection(&error))?;

    let mut partners_report = None;
    let mut waited = Stopwatch::start();
    let has_arrived = || acknowledged(probe) > before.acknowledged_bytes;
    while !has_arrived() && waited.read() < FULL_SIZE_LIMIT {
        partners_report = control.poll(end, FULL_SIZE_POLL)?.or(partners_report);
    }
    let arrived = has_arrived();
    control.send(Message::FullSize(arrived));
    let partners_report = match partners_report {
        Some(report) => report,
        None => control.next(end)?,
    };
    let direction = match (arrived, partners_report) {
        (true, Message::FullSize(true)) => return Ok(()),
        (true, Message::FullSize(false)) => "from the partner",
        (false, Message::FullSize(true)) => "to the partner",
        (false, Message::FullSize(false)) => "in either direction",
        _ => return Err(out_of_turn()),
    };
    if !arrived {
        // A link that was cut just now has lost the packet too, so small ones must still pass.
        control.send(Message::Ping);
        control.wait_for(end, Message::Pong)?;
        control.send(Message::Pinged);
    }
    if partners_report == Message::FullSize(false) {
        control.wait_for(end, Message::Pinged)?;
    }
    let detail = format!(
        "small packets arrived, but one with {bytes} bytes of data did not get through {direction}"
    );
    Err(Stop::Problem(Problem::OnlySmallPackets, detail))
}
