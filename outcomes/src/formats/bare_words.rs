//! Puts quotes around the `NaN` and `Infinity` that Python writes, and that JSON does not allow.

use std::io::{self, BufRead, Cursor, Read};

/// Where in the JSON the last byte was.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    Outside,
    /// After a minus that is held back, since it may be that of `-Infinity`.
    AfterMinus,
    InWord,
    InString,
    AfterBackslash,
}

/// A stream of JSON in which those words are strings.
pub(super) struct QuotedWords<R> {
    inner: R,
    place: Place,
    /// What has been converted and not yet read.
    ready: Cursor<Vec<u8>>,
}

impl<R> QuotedWords<R> {
    pub(super) fn new(inner: R) -> Self {
        Self {
            inner,
            place: Place::Outside,
            ready: Cursor::default(),
        }
    }
}

impl<R: BufRead> Read for QuotedWords<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.ready.fill_buf()?.is_empty() {
            let bytes = self.inner.fill_buf()?;
            if bytes.is_empty() {
                return Ok(0);
            }
            let mut converted = Vec::with_capacity(bytes.len());
            for &byte in bytes {
                self.place = convert(self.place, byte, &mut converted);
            }
            let length = bytes.len();
            self.inner.consume(length);
            self.ready = Cursor::new(converted);
        }
        self.ready.read(buffer)
    }
}

/// Adds what one byte becomes, and returns the place after it.
fn convert(place: Place, byte: u8, converted: &mut Vec<u8>) -> Place {
    let next = match (place, byte) {
        (Place::InString, b'\\') => Place::AfterBackslash,
        (Place::InString, b'"') => Place::Outside,
        (Place::InString | Place::AfterBackslash, _) => Place::InString,
        (Place::InWord, b'a'..=b'z' | b'N') | (_, b'N' | b'I') => Place::InWord,
        (_, b'"') => Place::InString,
        (_, b'-') => Place::AfterMinus,
        _ => Place::Outside,
    };
    if (place == Place::InWord) != (next == Place::InWord) {
        converted.push(b'"');
    }
    if place == Place::AfterMinus {
        converted.push(b'-');
    }
    if next != Place::AfterMinus {
        converted.push(byte);
    }
    next
}
