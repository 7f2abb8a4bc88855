//! What a job prints: scanned as it comes, and kept within bounds.

use std::collections::VecDeque;

use fleet_logs::{Scanner, Signatures};
use fleet_proto::{JobEnd, Log};
use sha2::{Digest, Sha256};

const HEAD_BYTES: usize = 4 << 10;
const TAIL_BYTES: usize = 12 << 10;
const LONGEST_LINE: usize = 64 << 10;
const MOST_CLUES: usize = 128;

#[derive(Clone, Copy, PartialEq)]
pub enum Stream {
    Out,
    Err,
}

pub struct Transcript<'a> {
    scanner: Scanner<'a>,
    /// Each stream's unfinished line, so that the two are joined only between lines.
    unfinished: [Vec<u8>; 2],
    stdout: Sha256,
    head: Vec<u8>,
    tail: VecDeque<u8>,
    dropped: u64,
}

impl<'a> Transcript<'a> {
    pub fn new(signatures: &'a Signatures) -> Self {
        let (unfinished, stdout, head, tail, dropped) = Default::default();
        Self {
            scanner: Scanner::new(signatures),
            unfinished,
            stdout,
            head,
            tail,
            dropped,
        }
    }

    pub fn feed(&mut self, stream: Stream, bytes: &[u8]) {
        if stream == Stream::Out {
            self.stdout.update(bytes);
        }
        let held = &mut self.unfinished[stream as usize];
        held.extend_from_slice(bytes);
        let last_end = bytes
            .iter()
            .rev()
            .position(|byte| b"\n\r".contains(byte))
            .map(|back| held.len() - back);
        if let Some(whole) = last_end.or((held.len() > LONGEST_LINE).then_some(held.len())) {
            let lines: Vec<_> = held.drain(..whole).collect();
            self.add(&lines);
        }
    }

    fn add(&mut self, lines: &[u8]) {
        self.scanner.feed(lines);
        let (head, rest) = lines.split_at(lines.len().min(HEAD_BYTES - self.head.len()));
        self.head.extend_from_slice(head);
        self.tail.extend(rest);
        self.dropped += self
            .tail
            .drain(..self.tail.len().saturating_sub(TAIL_BYTES))
            .len() as u64;
    }

    pub fn finish(mut self, name: &str, end: JobEnd) -> JobEnd {
        for line in std::mem::take(&mut self.unfinished)
            .into_iter()
            .filter(|line| !line.is_empty())
        {
            self.add(&[&line[..], b"\n"].concat());
        }
        if self.dropped > 0 {
            self.head
                .extend(format!("\n[{} bytes left out]\n", self.dropped).bytes());
        }
        self.head.extend(self.tail);
        JobEnd {
            stdout_sha256: self.stdout.finalize().to_vec(),
            output: String::from_utf8_lossy(&self.head).into(),
            logs: vec![Self::trimmed(Log {
                name: name.into(),
                ..self.scanner.finish()
            })],
            ..end
        }
    }

    /// So that it fits a message. One clue of each code is kept before a second of any.
    pub fn trimmed(mut log: Log) -> Log {
        let mut seen = std::collections::HashMap::<_, usize>::new();
        let mut ranked: Vec<_> = log
            .clues
            .drain(..)
            .map(|clue| {
                (
                    *seen
                        .entry(clue.code.clone())
                        .and_modify(|n| *n += 1)
                        .or_default(),
                    clue,
                )
            })
            .collect();
        ranked.sort_by_key(|it| it.0);
        log.clues
            .extend(ranked.into_iter().take(MOST_CLUES).map(|it| it.1));
        log.clues.sort_by_key(|clue| clue.column);
        log
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn streams_join_between_lines_and_the_middle_is_scanned_but_not_kept() {
        let signatures = Signatures::new(Vec::new()).unwrap();
        let mut transcript = Transcript::new(&signatures);
        transcript.feed(Stream::Out, "start\n".repeat(9000).as_bytes());
        transcript.feed(Stream::Err, b"CUDA error: out of ");
        transcript.feed(Stream::Out, b"noise\n");
        transcript.feed(Stream::Err, b"memory\n");
        transcript.feed(Stream::Out, "end\n".repeat(9000).as_bytes());
        let end = transcript.finish("job", JobEnd::default());
        assert_eq!(end.logs[0].clues[0].code, "gpu-out-of-memory");
        assert!(
            end.output.len() < 17_000
                && end.output.contains("bytes left out")
                && end.output.ends_with("end\n")
        );
    }
}
