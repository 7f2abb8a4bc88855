//! An operator's `--rules` files, which add log signatures and the findings that they lead to.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use fleet_diagnosis::{Meaning, Meanings};
use fleet_logs::SignatureSpec;
use serde::Deserialize;

use super::text_file;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RulesFile {
    #[serde(default)]
    signature: Vec<SignatureSpec>,
    #[serde(default)]
    finding: Vec<Meaning>,
}

/// What some rules files hold, checked against each other.
pub struct Rules {
    /// The files' own signatures, without the built-in ones.
    pub signatures: Vec<SignatureSpec>,
    /// The files' findings together with the built-in ones.
    pub meanings: Meanings,
}

/// Reads the files, of which there may be none.
pub fn load(paths: &[PathBuf]) -> Result<Rules> {
    let mut signatures = Vec::new();
    let mut findings = Vec::new();
    for path in paths {
        let file =
            read(path).with_context(|| format!("cannot use the rules in {}", path.display()))?;
        signatures.extend(file.signature);
        findings.extend(file.finding);
    }
    let meanings = Meanings::new(findings).map_err(|why| anyhow!("--rules: {why}"))?;
    for SignatureSpec { code, .. } in &signatures {
        if !meanings.knows(code) {
            let nearest = text_file::nearest(code, meanings.all().map(|meaning| &*meaning.code));
            bail!(
                "--rules: no finding has the code {code:?}. \
                 Add a [[finding]] for it; the nearest is {nearest}"
            );
        }
    }
    Ok(Rules {
        signatures,
        meanings,
    })
}

fn read(path: &Path) -> Result<RulesFile> {
    let file: RulesFile = text_file::parse_toml(&text_file::read(path)?)?;
    ensure!(
        !file.signature.is_empty() || !file.finding.is_empty(),
        "it has no [[signature]] and no [[finding]]"
    );
    Ok(file)
}
