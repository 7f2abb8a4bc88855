//! Writes to standard output and standard error. A reader that has gone away is not an error.

use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result};
use fleet_proto::text::printable;
use serde::Serialize;

use crate::cli::Format;

/// Writes one line to standard error, with any control characters made harmless.
pub fn say(line: &str) {
    writeln!(io::stderr(), "{}", printable(line)).ok();
}

/// Writes to standard output, exactly as given.
pub fn print(text: impl AsRef<[u8]>) -> Result<()> {
    let mut stdout = io::stdout().lock();
    let written = stdout.write_all(text.as_ref());
    match written.and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        other => other.context("cannot write the output"),
    }
}

/// Prints an answer that has two forms, in the one that the user chose.
pub fn answer(format: Format, text: &str, json: &impl Serialize) -> Result<()> {
    match format {
        Format::Text => print(text),
        Format::Json => print(fleet_report::json(json)?),
    }
}

/// Joins lines into a text to print, with any control characters made harmless.
pub fn lines(lines: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    lines
        .into_iter()
        .map(|line| printable(line.as_ref()) + "\n")
        .collect()
}

/// Asks a question, and waits for one line of standard input. The reply is trimmed.
pub fn ask(question: &str) -> Result<String> {
    write!(io::stderr(), "{question}")?;
    let mut reply = String::new();
    io::stdin().read_line(&mut reply)?;
    Ok(reply.trim().into())
}

/// Tells the user of the error that ended the command. A daemon writes it to its log.
pub fn error(error: &anyhow::Error) {
    let message = with_causes(error);
    if tracing::dispatcher::has_been_set() {
        tracing::error!("{}", printable(&message));
    } else {
        say(&format!("fleetctl: {message}"));
    }
}

/// An error and its causes on one line.
fn with_causes(error: &anyhow::Error) -> String {
    let mut message = String::new();
    for cause in error.chain() {
        let text = match cause.downcast_ref::<tonic::Status>() {
            Some(status) => status.message().into(),
            None => cause.to_string(),
        };
        // Some errors already include the text of their cause.
        if message.contains(&text) {
            continue;
        }
        if !message.is_empty() {
            message += ": ";
        }
        message += &text;
    }
    message
}
