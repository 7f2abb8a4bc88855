//! The signatures and their meanings: those built in, and an operator's from `--rules`.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use fleet_diagnosis::{Meaning, Meanings};
use fleet_logs::SignatureSpec;
use serde::Deserialize;

const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct RulesFile {
    #[serde(default)]
    signature: Vec<SignatureSpec>,
    #[serde(default)]
    finding: Vec<Meaning>,
}

fn read(path: &Path) -> Result<RulesFile> {
    let mut text = String::new();
    std::fs::File::open(path)?
        .take(MAX_FILE_BYTES + 1)
        .read_to_string(&mut text)
        .context("it must be a UTF-8 text file")?;
    ensure!(text.len() as u64 <= MAX_FILE_BYTES, "it is larger than 1 MiB");
    let line_of = |error: &toml::de::Error| {
        text.bytes().take(error.span().map_or(0, |span| span.start)).filter(|&byte| byte == b'\n').count() + 1
    };
    let file: RulesFile =
        toml::from_str(&text).map_err(|error| anyhow!("line {}: {}", line_of(&error), error.message()))?;
    ensure!(
        !file.signature.is_empty() || !file.finding.is_empty(),
        "it has no [[signature]] and no [[finding]]"
    );
    Ok(file)
}

pub fn load(paths: &[PathBuf]) -> Result<(Vec<SignatureSpec>, Meanings)> {
    let mut all = RulesFile::default();
    for path in paths {
        let file = read(path).with_context(|| format!("cannot use the rules in {}", path.display()))?;
        all.signature.extend(file.signature);
        all.finding.extend(file.finding);
    }
    let meanings = Meanings::new(all.finding).map_err(|why| anyhow!("--rules: {why}"))?;
    for SignatureSpec { code, .. } in &all.signature {
        let nearest = nearest(code, meanings.all().map(|meaning| &*meaning.code));
        ensure!(
            meanings.knows(code),
            "--rules: no finding has the code {code:?}. Add a [[finding]] for it; the nearest is {nearest}"
        );
    }
    Ok((all.signature, meanings))
}

pub fn nearest<'a>(word: &str, known: impl Iterator<Item = &'a str>) -> &'a str {
    let word = fleet_proto::text::shorten(word, 80).to_lowercase();
    known.min_by_key(|other| strsim::levenshtein(&word, &other.to_lowercase())).unwrap_or("")
}
