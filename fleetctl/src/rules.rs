//! The signatures and their meanings: those built in, and an operator's from `--rules`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use fleet_diagnosis::{Meaning, Meanings};
use fleet_logs::SignatureSpec;
use serde::Deserialize;

use crate::toml_file::{self, nearest};

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct RulesFile {
    #[serde(default)]
    signature: Vec<SignatureSpec>,
    #[serde(default)]
    finding: Vec<Meaning>,
}

fn read(path: &Path) -> Result<RulesFile> {
    let file: RulesFile = toml_file::parse(&toml_file::text(path)?)?;
    ensure!(
        !file.signature.is_empty() || !file.finding.is_empty(),
        "it has no [[signature]] and no [[finding]]"
    );
    Ok(file)
}

pub fn load(paths: &[PathBuf]) -> Result<(Vec<SignatureSpec>, Meanings)> {
    let mut all = RulesFile::default();
    for path in paths {
        let file =
            read(path).with_context(|| format!("cannot use the rules in {}", path.display()))?;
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
