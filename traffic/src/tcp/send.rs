//! This end's turn to send: a thread for each stream, under one cap on the rate.

use std::io::{self, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::{Duration, Instant};

use fleet_platform::tcp;
use fleet_platform::thread_load::ThreadLoad;
use fleet_proto::Transfer;

use super::control::{
    Control, LATENESS_LIMIT, Stopwatch, acknowledged, out_of_turn, partner_is_late,
};
use super::message::Message;
use super::packets::Packets;
use super::ring::{PLANTED_WITHIN_WORDS, RING_BYTES, Source};
use super::{Stop, TICK, is_timeout, mean, spawn};
use crate::FlowEnd;
use crate::pattern::WORD_BYTES;

const BYTES_PER_MBIT: f64 = 125_000.0;
/// Under a cap, each write is this much time's worth of data.
const PIECE_SECONDS: f64 = 0.002;
const LEAST_PIECE_BYTES: usize = 1024;
const _: () = assert!(LEAST_PIECE_BYTES >= PLANTED_WITHIN_WORDS as usize * WORD_BYTES);
/// TCP's slow start speeds up until a queue overflows, on a sound path too. It is over after this
/// time, or after half of a shorter flow.
const WARM_UP: Duration = Duration::from_secs(1);

/// Tells the streams when to send, and when to stop.
struct Pacer {
    began: Instant,
    duration: Duration,
    /// Over all streams. Absent if there is no cap.
    bytes_per_s: Option<f64>,
    piece_bytes: usize,
    /// How many pieces the streams have claimed.
    pieces: AtomicU64,
    is_stopped: AtomicBool,
}

impl Pacer {
    fn start(duration: Duration, max_mbit_per_s: u64) -> Self {
        let bytes_per_s = (max_mbit_per_s > 0).then_some(max_mbit_per_s as f64 * BYTES_PER_MBIT);
        let piece_bytes = bytes_per_s.map_or(RING_BYTES, |rate| (rate * PIECE_SECONDS) as usize);
        Self {
            began: Instant::now(),
            duration,
            bytes_per_s,
            piece_bytes: piece_bytes.clamp(LEAST_PIECE_BYTES, RING_BYTES),
            pieces: AtomicU64::new(0),
            is_stopped: AtomicBool::new(false),
        }
    }

    /// Waits until the caller may send another piece, and says whether it should.
    fn next_piece(&self) -> bool {
        let number = self.pieces.fetch_add(1, Relaxed) + 1;
        // A piece is paid for before it goes, so the rate is never above the cap.
        let bytes = number as f64 * self.piece_bytes as f64;
        let due = Duration::from_secs_f64(self.bytes_per_s.map_or(0.0, |rate| bytes / rate));
        // The first piece goes however short the flow is, since it has the planted error.
        if number > 1 && due.max(self.began.elapsed()) > self.duration {
            // The receiver takes a stream that ends early for a broken one.
            self.sleep_until(self.duration);
            return false;
        }
        self.sleep_until(due)
    }

    /// Says whether that time came before the turn was stopped.
    fn sleep_until(&self, due: Duration) -> bool {
        while !self.is_stopped.load(Relaxed) {
            match due.checked_sub(self.began.elapsed()) {
                Some(wait) => thread::sleep(wait.min(TICK)),
                None => return true,
            }
        }
        false
    }
}

/// Sends until the partner has had enough, and adds to `transfer` how the sending went.
pub(super) fn run(
    end: &FlowEnd<'_>,
    control: &mut Control,
    streams: Vec<TcpStream>,
    transfer: &mut Transfer,
) -> Result<(), Stop> {
    let mut sources = Vec::new();
    for (number, stream) in streams.iter().enumerate() {
        prepare(end, stream).map_err(|error| Stop::cannot("set up a socket", error))?;
        sources.push(Source::new(end.seed, end.index, number));
    }
    control.wait_for(end, Message::Start)?;

    let pacer = &Pacer::start(end.duration(), end.flow.max_mbit_per_s);
    let mut in_warm_up = None;
    let outcome = thread::scope(|scope| {
        let mut threads = Vec::new();
        let outcome = streams
            .iter()
            .zip(sources)
            .try_for_each(|(stream, source)| {
                threads.push(spawn(scope, move || send_stream(stream, source, pacer))?);
                Ok(())
            })
            .and_then(|()| wait_until_received(end, control, &streams, &mut in_warm_up));
        pacer.is_stopped.store(true, Relaxed);
        let shares = threads.into_iter().filter_map(|thread| thread.join().ok()?);
        transfer.sending_busy = mean(&shares.collect::<Vec<_>>());
        outcome
    });
    let packets = Packets::of(&streams).without_overshoot(in_warm_up.unwrap_or_default());
    transfer.sent_packets = packets.sent;
    transfer.retransmitted_packets = packets.lost;
    outcome
}

fn prepare(end: &FlowEnd<'_>, stream: &TcpStream) -> io::Result<()> {
    stream.set_nonblocking(false)?;
    stream.set_write_timeout(Some(TICK))?;
    // At full speed, the odd end of one write should share a packet with the next.
    stream.set_nodelay(end.flow.max_mbit_per_s > 0)?;
    // On a slow link, what is left in the buffer would go on loading it long after the flow.
    tcp::discard_on_close(stream)
}

/// Sends one stream, and gives the thread's busy share. The receiver reports a stream that fails.
fn send_stream(mut stream: &TcpStream, mut source: Source, pacer: &Pacer) -> Option<f32> {
    let load = ThreadLoad::start();
    'pieces: while pacer.next_piece() {
        let mut left = pacer.piece_bytes;
        while left > 0 && !pacer.is_stopped.load(Relaxed) {
            match stream.write(source.next(left)) {
                Ok(written) => {
                    source.advance(written);
                    left -= written;
                }
                Err(error) if is_timeout(&error) => {}
                Err(_) => break 'pieces,
            }
        }
    }
    stream.shutdown(Shutdown::Write).ok();
    load.busy_share()
}

/// Waits for the partner to have had enough, and notes on the way what the warm-up sent.
fn wait_until_received(
    end: &FlowEnd<'_>,
    control: &mut Control,
    streams: &[TcpStream],
    in_warm_up: &mut Option<Packets>,
) -> Result<(), Stop> {
    let warm_up = WARM_UP.min(end.duration() / 2);
    let mut waited = Stopwatch::start();
    let mut acknowledged_before = 0;
    while waited.read() < end.duration().saturating_add(LATENESS_LIMIT) {
        match control.poll(end, TICK)? {
            Some(Message::Received) => return Ok(()),
            Some(_) => return Err(out_of_turn()),
            None => {}
        }
        if in_warm_up.is_none() && waited.read() >= warm_up {
            *in_warm_up = Some(Packets::of(streams));
        }
        let acknowledged_now: u64 = streams.iter().map(acknowledged).sum();
        if acknowledged_now != acknowledged_before {
            acknowledged_before = acknowledged_now;
            control.note_progress();
        }
    }
    Err(partner_is_late())
}
