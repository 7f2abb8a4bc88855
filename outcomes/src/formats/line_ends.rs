//! Gives every line of a stream the same end, and a bounded length.

use std::io::{self, Read};

pub(super) const MAX_LINE_BYTES: usize = 1 << 20;

/// Refuses a line that would fill the memory, and ends every line in LF, the last one too.
pub(super) struct ShortLines<R> {
    inner: R,
    /// How much has been read of the line whose end has not come.
    line_bytes: usize,
    /// Whether the last byte was a CR, so that an LF now is the rest of a CRLF.
    after_cr: bool,
}

impl<R> ShortLines<R> {
    pub(super) fn new(inner: R) -> Self {
        Self {
            inner,
            line_bytes: 0,
            after_cr: false,
        }
    }

    /// Turns CR and CRLF into LF in place, and returns how many bytes are left.
    fn unify_line_ends(&mut self, bytes: &mut [u8]) -> usize {
        let mut kept = 0;
        for index in 0..bytes.len() {
            let byte = bytes[index];
            let is_rest_of_crlf = self.after_cr && byte == b'\n';
            self.after_cr = byte == b'\r';
            bytes[kept] = if self.after_cr { b'\n' } else { byte };
            kept += usize::from(!is_rest_of_crlf);
        }
        kept
    }
}

impl<R: Read> Read for ShortLines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut kept = 0;
        // Returning 0 would mean the end, so a read that held only the LF of a CRLF is repeated.
        while kept == 0 {
            let bytes = match self.inner.read(buffer)? {
                0 if self.line_bytes == 0 => return Ok(0),
                0 => b"\n".as_slice().read(buffer)?,
                bytes => bytes,
            };
            kept = self.unify_line_ends(&mut buffer[..bytes]);
        }
        let after_last_end = buffer[..kept].iter().rev().position(|&byte| byte == b'\n');
        self.line_bytes = after_last_end.unwrap_or(self.line_bytes + kept);
        if self.line_bytes > MAX_LINE_BYTES {
            return Err(io::Error::other(
                "it has a line of over 1 MiB; a table has one run to a line",
            ));
        }
        Ok(kept)
    }
}
