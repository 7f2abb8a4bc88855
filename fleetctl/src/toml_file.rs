//! Operators' TOML files. A mistake is named with its line, and a wrong key with the nearest right one.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;

const MAX_FILE_BYTES: u64 = 1 << 20;

pub fn text(path: &Path) -> Result<String> {
    let mut text = String::new();
    std::fs::File::open(path)?
        .take(MAX_FILE_BYTES + 1)
        .read_to_string(&mut text)
        .context("it must be a UTF-8 text file")?;
    ensure!(
        text.len() as u64 <= MAX_FILE_BYTES,
        "it is larger than 1 MiB"
    );
    Ok(text)
}

pub fn line_at(text: &str, offset: usize) -> usize {
    text.bytes()
        .take(offset)
        .filter(|&byte| byte == b'\n')
        .count()
        + 1
}

pub fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    toml::from_str(text).map_err(|error| {
        let line = line_at(text, error.span().map_or(0, |span| span.start));
        // serde quotes the wrong name, and then the right ones.
        let mut quoted = error.message().split('`').skip(1).step_by(2);
        match quoted
            .next()
            .filter(|_| error.message().starts_with("unknown "))
        {
            Some(wrong) => {
                anyhow!(
                    "line {line}: {wrong:?} is unknown; the nearest is {}",
                    nearest(wrong, quoted)
                )
            }
            None => anyhow!("line {line}: {}", error.message()),
        }
    })
}

pub fn nearest<'a>(word: &str, known: impl Iterator<Item = &'a str>) -> &'a str {
    let word = fleet_proto::text::shorten(word, 80).to_lowercase();
    known
        .min_by_key(|other| strsim::levenshtein(&word, &other.to_lowercase()))
        .unwrap_or("")
}
