//! Results go to stdout, and everything else to stderr. A reader that has gone away is no error.

use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result};
use fleet_proto::text::printable;

pub fn say(line: &str) {
    writeln!(io::stderr(), "{}", printable(line)).ok();
}

pub fn print(text: &(impl AsRef<[u8]> + ?Sized)) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout
        .write_all(text.as_ref())
        .and_then(|()| stdout.flush())
    {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        other => other.context("cannot write the output"),
    }
}
