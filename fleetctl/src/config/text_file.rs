//! Reads operators' small text files. A mistake in TOML is reported with its line, and an unknown
//! name with the nearest known one.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;

const MAX_FILE_BYTES: u64 = 1 << 20;

/// Only this much of a word is compared, since the time grows with its length.
const MAX_COMPARED_CHARS: usize = 80;

/// Reads a UTF-8 file of up to 1 MiB.
pub fn read(path: &Path) -> Result<String> {
    let mut text = String::new();
    File::open(path)?
        .take(MAX_FILE_BYTES + 1)
        .read_to_string(&mut text)
        .context("it must be a UTF-8 text file")?;
    ensure!(
        text.len() as u64 <= MAX_FILE_BYTES,
        "it is larger than 1 MiB"
    );
    Ok(text)
}

/// The number of the line, counting from 1, that holds the byte at `offset`.
pub fn line_at(text: &str, offset: usize) -> usize {
    let before = text.bytes().take(offset);
    before.filter(|&byte| byte == b'\n').count() + 1
}

/// Parses the text of a TOML file.
pub fn parse_toml<T: DeserializeOwned>(text: &str) -> Result<T> {
    toml::from_str(text).map_err(|error| {
        let line = line_at(text, error.span().map_or(0, |span| span.start));
        anyhow!("line {line}: {}", reworded(error.message()))
    })
}

/// Shortens serde's "unknown field `a`, expected one of `b`, `c`" to the nearest of those.
fn reworded(message: &str) -> String {
    let mut quoted_names = message.split('`').skip(1).step_by(2);
    if message.starts_with("unknown ")
        && let Some(unknown) = quoted_names.next()
    {
        return unknown_name(unknown, quoted_names);
    }
    message.into()
}

/// The message for a name that is not among the `known` ones.
pub fn unknown_name<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    format!(
        "{name:?} is unknown; the nearest is {}",
        nearest(name, known)
    )
}

/// The known word that is spelled most like `word`.
pub fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> &'a str {
    let word = fleet_proto::text::shorten(word, MAX_COMPARED_CHARS).to_lowercase();
    known
        .into_iter()
        .min_by_key(|other| strsim::levenshtein(&word, &other.to_lowercase()))
        .unwrap_or("")
}
