//! The start and the end of what a job has printed.

use std::collections::VecDeque;

use fleet_agent::{Stream, Transcript};
use fleet_logs::Signatures;
use fleet_proto::{JobEnd, Log, PrintedPiece};

/// The start says where each rank runs, and the end says what went wrong.
const HEAD_BYTES: usize = 64 << 10;
const TAIL_BYTES: usize = 128 << 10;
/// What a piece is charged beyond its text, so that tiny pieces are bounded too.
const PIECE_OVERHEAD_BYTES: usize = 32;

/// Pieces of output, in order, with a gap between the head and the tail once there is too much.
#[derive(Clone, Default)]
pub struct KeptOutput {
    head: Vec<PrintedPiece>,
    head_bytes: usize,
    tail: VecDeque<PrintedPiece>,
    tail_bytes: usize,
}

impl KeptOutput {
    /// Adds the newest piece.
    pub fn add(&mut self, piece: PrintedPiece) {
        if self.head_bytes < HEAD_BYTES {
            self.head_bytes += cost(&piece);
            self.head.push(piece);
            return;
        }
        self.tail_bytes += cost(&piece);
        self.tail.push_back(piece);
        while self.tail_bytes > TAIL_BYTES
            && let Some(oldest) = self.tail.pop_front()
        {
            self.tail_bytes -= cost(&oldest);
        }
    }

    /// The pieces that are kept, the oldest first.
    pub fn pieces(&self) -> impl Iterator<Item = &PrintedPiece> {
        self.head.iter().chain(&self.tail)
    }

    /// Scans what is kept of the output. It gives a log with no name.
    pub fn scan(&self, signatures: &Signatures) -> Vec<Log> {
        let mut transcript = Transcript::new(signatures);
        let mut expected_offset = 0;
        for piece in self.pieces() {
            // The lines on either side of a gap must not be taken for one.
            if piece.offset != expected_offset {
                transcript.feed(Stream::Out, b"\n");
                transcript.feed(Stream::Err, b"\n");
            }
            let stream = if piece.is_stderr {
                Stream::Err
            } else {
                Stream::Out
            };
            transcript.feed(stream, &piece.bytes);
            expected_offset = piece.offset.saturating_add(piece.bytes.len() as u64);
        }
        transcript.finish("", JobEnd::default()).logs
    }
}

fn cost(piece: &PrintedPiece) -> usize {
    piece.bytes.len() + PIECE_OVERHEAD_BYTES
}
