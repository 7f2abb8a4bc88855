//! This end's turn to receive: a thread for each stream checks every word, and the speed is taken.
//!
//! The clock starts before the partner may send, and only what has been read when the duration is
//! over counts towards the speed. So no buffer can raise it. What comes later is still checked.

use std::io::{self, Read};
use std::net::TcpStream;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use fleet_platform::tcp;
use fleet_platform::thread_load::ThreadLoad;
use fleet_proto::Transfer;

use super::control::{Control, HEARTBEAT, LATENESS_LIMIT, Stopwatch, out_of_turn, partner_is_late};
use super::message::Message;
use super::ring::Checker;
use super::{Stop, TICK, is_timeout, mean, spawn};
use crate::FlowEnd;
use crate::pattern::{MOST_SAMPLES, WORD_BYTES};

/// How long after the duration a slow link gets, to deliver what the sender had buffered.
const DRAIN_LIMIT: Duration = Duration::from_millis(500);
/// The data has stopped when none has come for this long, although the partner is running.
const STALL_LIMIT: Duration = Duration::from_secs(7);

/// A thread sleeps until this much has arrived. If it woke for every packet of a slow link, its
/// waits for a core would make the host look like the limit.
const BATCH_BYTES: usize = 128 << 10;
/// It takes a smaller batch after this long.
const BATCH_LIMIT: Duration = Duration::from_millis(20);

/// What the streams' threads share.
struct Turn {
    began: Instant,
    duration: Duration,
    /// The bytes that have arrived so far.
    bytes: AtomicU64,
    /// Those of them that arrived within the duration.
    timely_bytes: AtomicU64,
    has_planted_error: AtomicBool,
    is_stopped: AtomicBool,
}

/// Receives and checks the partner's data, and adds to `transfer` what arrived.
pub(super) fn run(
    end: &FlowEnd<'_>,
    control: &mut Control,
    streams: &[TcpStream],
    transfer: &mut Transfer,
) -> Result<(), Stop> {
    let sender = usize::from(end.sends_first());
    let mut checkers = Vec::new();
    for (number, stream) in streams.iter().enumerate() {
        prepare(stream).map_err(|error| Stop::cannot("set up a socket", error))?;
        checkers.push(Checker::new(end.seed, sender, number));
    }
    let turn = &Turn {
        began: Instant::now(),
        duration: end.duration(),
        bytes: AtomicU64::new(0),
        timely_bytes: AtomicU64::new(0),
        has_planted_error: AtomicBool::new(false),
        is_stopped: AtomicBool::new(false),
    };
    control.send(Message::Start);

    let (report_ending, endings) = mpsc::channel();
    let outcome = thread::scope(|scope| {
        let mut threads = Vec::new();
        let started = streams
            .iter()
            .zip(&mut checkers)
            .try_for_each(|(stream, checker)| {
                let report_ending = report_ending.clone();
                threads.push(spawn(scope, move || {
                    let load = ThreadLoad::start();
                    report_ending
                        .send(receive_stream(stream, checker, turn))
                        .ok();
                    load.busy_share()
                })?);
                Ok(())
            });
        drop(report_ending);
        let outcome = started.and_then(|()| watch(end, control, turn, &endings));
        turn.is_stopped.store(true, Relaxed);
        let shares = threads.into_iter().filter_map(|thread| thread.join().ok()?);
        transfer.receiving_busy = mean(&shares.collect::<Vec<_>>());
        outcome
    });
    add_up(turn, checkers, transfer);
    outcome?;
    control.send(Message::Received);
    Ok(())
}

fn prepare(stream: &TcpStream) -> io::Result<()> {
    stream.set_nonblocking(false)?;
    stream.set_read_timeout(Some(BATCH_LIMIT))?;
    tcp::read_at_least(stream, BATCH_BYTES)
}

/// Checks one stream, until it ends or the turn is stopped.
fn receive_stream(mut stream: &TcpStream, checker: &mut Checker, turn: &Turn) -> io::Result<()> {
    let mut is_batching = true;
    while !turn.is_stopped.load(Relaxed) {
        // A batch that straddled the end of the duration would be missing from the speed.
        if is_batching && turn.began.elapsed() + 2 * BATCH_LIMIT > turn.duration {
            is_batching = false;
            tcp::read_at_least(stream, 1)?;
        }
        let length = match stream.read(checker.room()) {
            // The margin is for clocks that run at different rates.
            Ok(0) if turn.began.elapsed() < turn.duration.mul_f32(0.9) => {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            Ok(0) => break,
            Ok(length) => length,
            Err(error) if is_timeout(&error) => continue,
            Err(error) => return Err(error),
        };
        if turn.began.elapsed() <= turn.duration {
            turn.timely_bytes.fetch_add(length as u64, Relaxed);
        }
        let was_planted = checker.tally.planted;
        checker.check(length);
        if checker.tally.planted > was_planted {
            turn.has_planted_error.store(true, Relaxed);
        }
        turn.bytes.fetch_add(length as u64, Relaxed);
    }
    Ok(())
}

/// Waits until every stream has ended, or a slow link has had its time.
fn watch(
    end: &FlowEnd<'_>,
    control: &mut Control,
    turn: &Turn,
    endings: &Receiver<io::Result<()>>,
) -> Result<(), Stop> {
    let mut bytes_before = 0;
    let mut stall = Stopwatch::start();
    let mut heartbeats_before = control.heartbeats;
    loop {
        let ending = match endings.recv_timeout(TICK) {
            Ok(ending) => ending,
            Err(RecvTimeoutError::Timeout) => Ok(()),
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        };
        // If the partner has given up, its reason comes before the failure of a stream.
        if control.poll(end, Duration::ZERO)?.is_some() {
            return Err(out_of_turn());
        }
        ending.map_err(|error| Stop::lost_connection(&error))?;

        let bytes = turn.bytes.load(Relaxed);
        if bytes > bytes_before {
            let is_overdue = turn.began.elapsed() > turn.duration.saturating_add(DRAIN_LIMIT);
            if is_overdue && turn.has_planted_error.load(Relaxed) {
                return Ok(());
            }
            bytes_before = bytes;
            stall = Stopwatch::start();
            heartbeats_before = control.heartbeats;
            control.note_progress();
        }
        let stalled_for = stall.read();
        let partner_ran_for = HEARTBEAT * (control.heartbeats - heartbeats_before);
        if stalled_for >= STALL_LIMIT && partner_ran_for >= STALL_LIMIT / 2 {
            return Err(Stop::broke_off(format!(
                "the data stopped after {bytes} bytes, although small messages still arrived"
            )));
        }
        if stalled_for >= LATENESS_LIMIT {
            return Err(partner_is_late());
        }
    }
}

fn add_up(turn: &Turn, checkers: Vec<Checker>, transfer: &mut Transfer) {
    for Checker { tally, .. } in checkers {
        transfer.checked += tally.checked;
        transfer.wrong += tally.wrong;
        transfer.planted += tally.planted;
        transfer.planted_caught += tally.planted_caught;
        transfer.samples.extend(tally.samples);
    }
    transfer.samples.truncate(MOST_SAMPLES);

    let elapsed = turn.began.elapsed();
    let (bytes, time) = match turn.timely_bytes.load(Relaxed) {
        // The duration was too short for anything to arrive.
        0 => (transfer.checked * WORD_BYTES as u64, elapsed),
        timely_bytes => (timely_bytes, turn.duration.min(elapsed)),
    };
    transfer.bytes = bytes;
    transfer.ns = time.as_nanos() as u64;
}
