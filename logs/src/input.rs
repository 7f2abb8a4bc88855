//! From whatever a file holds to a stream of UTF-8, within limits.

use std::cell::Cell;
use std::io::{self, BufReader, Cursor, Read};

use encoding_rs::{UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;
use fleet_proto::Log;
use fleet_proto::log::Problem;

use crate::{Scanner, Signatures};

const SNIFFED_BYTES: u64 = 4096;
const BUFFER_BYTES: usize = 256 << 10;
const MAX_LAYERS: usize = 3;
/// Logs shrink some 10 to 100 times. A file may unpack to this much, or to this many times its size.
const ALWAYS_UNPACKED: u64 = 32 << 20;
const MAX_RATIO: u64 = 500;
const MAX_LINE_BYTES: u64 = 32 << 20;
/// 32 MiB: enough for every level of zstd but `--ultra` and `--long`.
const MAX_ZSTD_WINDOW_LOG: u32 = 25;

pub type Stream<'a> = Box<dyn Read + 'a>;

struct Counted<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for Counted<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0
            .read(buffer)
            .inspect(|&bytes| self.1.set(self.1.get() + bytes as u64))
    }
}

/// Reads one log. What was found before a problem is kept, and the problem is stated.
pub fn read(name: &str, raw: impl Read, signatures: &Signatures) -> Log {
    let mut scanner = Scanner::new(signatures);
    let raw_bytes = Cell::new(0);
    let outcome = match text_of(Box::new(Counted(raw, &raw_bytes))) {
        Ok(Some(text)) => pump(text, &raw_bytes, &mut scanner)
            .map_err(|error| (Problem::Unreadable, error.to_string())),
        Ok(None) => Err((
            Problem::NotText,
            "it is not text; if it is an archive, unpack it".into(),
        )),
        Err(error) => Err((Problem::Unreadable, error.to_string())),
    };
    let log = scanner.finish();
    let (problem, detail) = match outcome {
        Ok(true) => (Problem::None, String::new()),
        Ok(false) => (Problem::NotText, "it is empty".into()),
        Err(problem) => problem,
    };
    Log {
        name: name.into(),
        problem: problem.into(),
        detail,
        ..log
    }
}

/// Unpacks and decodes. `None` if it is not text.
pub fn text_of(mut stream: Stream<'_>) -> io::Result<Option<Stream<'_>>> {
    for _ in 0..=MAX_LAYERS {
        let mut head = Vec::new();
        // A damaged stream fails again after its head, which is then already read.
        let broken = stream
            .by_ref()
            .take(SNIFFED_BYTES)
            .read_to_end(&mut head)
            .err();
        let whole: Stream<'_> = match broken {
            Some(error) if head.is_empty() => return Err(error),
            Some(error) => Box::new(Cursor::new(head.clone()).chain(Failing(Some(error)))),
            None => Box::new(Cursor::new(head.clone()).chain(stream)),
        };
        let zeros = |parity: usize| {
            head.iter()
                .skip(parity)
                .step_by(2)
                .filter(|&&byte| byte == 0)
                .count()
        };
        let utf16 = |encoding| {
            DecodeReaderBytesBuilder::new()
                .encoding(Some(encoding))
                .strip_bom(true)
                .clone()
        };
        stream = match head[..] {
            [0x1f, 0x8b, ..] => {
                Box::new(flate2::bufread::MultiGzDecoder::new(BufReader::new(whole)))
            }
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                let mut decoder = zstd::Decoder::new(whole)?;
                decoder.window_log_max(MAX_ZSTD_WINDOW_LOG)?;
                Box::new(decoder)
            }
            _ if head.starts_with(&[0xff, 0xfe])
                || (zeros(1) > head.len() / 3 && zeros(0) == 0) =>
            {
                return Ok(Some(Box::new(utf16(UTF_16LE).build(whole))));
            }
            _ if head.starts_with(&[0xfe, 0xff])
                || (zeros(0) > head.len() / 3 && zeros(1) == 0) =>
            {
                return Ok(Some(Box::new(utf16(UTF_16BE).build(whole))));
            }
            _ => return Ok(is_text(&head).then_some(whole)),
        };
    }
    Err(io::Error::other(format!(
        "it is compressed more than {MAX_LAYERS} times over; unpack it first"
    )))
}

struct Failing(Option<io::Error>);

impl Read for Failing {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        self.0.take().map_or(Ok(0), Err)
    }
}

/// A crash or a log rotation leaves one run of zeros in a log, so that one does not count.
fn is_text(head: &[u8]) -> bool {
    let hole = head
        .split(|&byte| byte != 0)
        .map(<[u8]>::len)
        .max()
        .unwrap_or(0);
    let odd = head
        .iter()
        .filter(|&&byte| byte < 0x20 && !b"\t\n\r\x1b\x08\x0c\x07".contains(&byte))
        .count();
    odd - hole <= (head.len() - hole) / 20
}

/// Returns whether there was anything but blanks.
fn pump(
    mut text: Stream<'_>,
    raw_bytes: &Cell<u64>,
    scanner: &mut Scanner<'_>,
) -> io::Result<bool> {
    let mut buffer = vec![0; BUFFER_BYTES];
    let mut total = 0;
    let mut unbroken = 0;
    let mut any = false;
    loop {
        let piece = match text.read(&mut buffer) {
            Ok(0) => return Ok(any),
            Ok(bytes) => &buffer[..bytes],
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Err(error) => return Err(error),
        };
        scanner.feed(piece);
        any = any || piece.iter().any(u8::is_ascii_graphic);
        total += piece.len() as u64;
        unbroken = memchr::memrchr2(b'\n', b'\r', piece)
            .map_or(unbroken + piece.len() as u64, |at| {
                (piece.len() - at) as u64
            });
        if total > ALWAYS_UNPACKED.max(MAX_RATIO.saturating_mul(raw_bytes.get())) {
            return Err(io::Error::other(format!(
                "it unpacks to over {MAX_RATIO} times its size; if that is right, unpack it first"
            )));
        }
        if unbroken > MAX_LINE_BYTES {
            return Err(io::Error::other(format!(
                "it has a line of over {} MiB; if it is a log, split that with `fold`",
                MAX_LINE_BYTES >> 20
            )));
        }
    }
}
