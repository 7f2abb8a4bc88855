//! Says what one line is, by trying the signatures on it in their order.

use fleet_proto::{Clue, ids, text};

use crate::signatures::Signature;
use crate::{Signatures, line};

/// How much of a line, or of a value in it, a clue keeps.
const QUOTED_CHARS: usize = 400;

/// What the signatures make of one line.
pub(crate) struct Recognised {
    /// A clue for each `context` signature that matches, and at most one other.
    pub(crate) clues: Vec<Clue>,
    /// Whether a specific signature or a CUDA error matched, and not only a fallback.
    pub(crate) is_specific: bool,
}

impl Signatures {
    /// The specific signatures are tried first, then the table of CUDA errors, and last the
    /// fallbacks.
    pub(crate) fn recognise(&self, line: &str) -> Recognised {
        let (context, others): (Vec<_>, Vec<_>) = self
            .candidates(line)
            .partition(|signature| signature.spec.code == Clue::CONTEXT);
        let mut clues: Vec<_> = context
            .into_iter()
            .filter_map(|signature| clue_of(signature, line))
            .collect();
        let first_match = |is_fallback: bool| {
            others
                .iter()
                .filter(|signature| signature.is_fallback == is_fallback)
                .find_map(|signature| clue_of(signature, line))
        };
        let specific = first_match(false).or_else(|| self.cuda_error(line));
        let is_specific = specific.is_some();
        if let Some(clue) = specific.or_else(|| first_match(true))
            && clue.code != Clue::HARMLESS
        {
            clues.push(clue);
        }
        Recognised { clues, is_specific }
    }

    fn cuda_error(&self, line: &str) -> Option<Clue> {
        let name = self.cuda_errors.find(line)?;
        Some(Clue {
            code: Clue::CUDA_ERROR.into(),
            values: [(Clue::NAME.into(), name.into())].into(),
            ..Clue::default()
        })
    }
}

/// Text from a log, made short enough to store and safe to print.
pub(crate) fn quotable(raw: &str) -> String {
    text::printable(&text::shorten(raw, QUOTED_CHARS))
}

/// The signature's clue, filled from the named groups of its pattern, if it matches the line.
fn clue_of(signature: &Signature, line: &str) -> Option<Clue> {
    let (pattern, found) = signature.captures(line)?;
    let mut clue = Clue {
        code: signature.spec.code.clone(),
        about_node: signature.spec.about_node,
        ..Clue::default()
    };
    for name in pattern.capture_names().flatten() {
        let Some(group) = found.name(name) else {
            continue;
        };
        let value = quotable(String::from_utf8_lossy(group.as_bytes()).trim());
        match name {
            "pci" => clue.pci_address = line::pci_address(&value).unwrap_or_default(),
            "gpu" => clue.gpu = value.parse().ok(),
            "pid" => clue.pid = value.parse().ok(),
            "program" => clue.program = value,
            "node" => {
                if ids::check_node_name(&value).is_ok() {
                    clue.node = value;
                }
            }
            _ => {
                clue.values.insert(name.into(), value);
            }
        }
    }
    Some(clue)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::smi::Smi;

    /// The signatures whose clues a line gives: every one of context, and the first of the others.
    fn winners<'a>(signatures: &'a Signatures, line: &str) -> Vec<&'a Signature> {
        let (mut winners, others): (Vec<_>, Vec<_>) = signatures
            .candidates(line)
            .filter(|signature| signature.captures(line).is_some())
            .partition(|signature| signature.spec.code == Clue::CONTEXT);
        if let Some(first) = others.first() {
            let loses_to_cuda_error = first.is_fallback && signatures.cuda_error(line).is_some();
            if !loses_to_cuda_error {
                winners.push(first);
            }
        }
        winners
    }

    /// The lines of an example as the signatures see them, with those of nvidia-smi rewritten.
    fn lines_of(example: &str) -> Vec<String> {
        let mut smi = Smi::default();
        let rewritten = |line: &str| smi.rewrite(line).unwrap_or(line.into());
        example.lines().map(rewritten).collect()
    }

    /// It is not enough that the code appears: an earlier signature may have the same code.
    #[test]
    fn every_signature_wins_on_its_own_example() {
        let signatures = Signatures::new(Vec::new()).unwrap();
        let mut losing_examples = Vec::new();
        for signature in &signatures.all {
            let wins = |line: &&String| {
                let winners = winners(&signatures, line);
                winners.iter().any(|&won| std::ptr::eq(won, signature))
            };
            let lines = lines_of(&signature.spec.example);
            let Some(line) = lines.iter().find(wins) else {
                losing_examples.push(&signature.spec.example);
                continue;
            };
            let clues = signatures.recognise(line).clues;
            let own = clue_of(signature, line).unwrap();
            let is_silenced = own.code == Clue::HARMLESS;
            assert!(is_silenced || clues.contains(&own), "{line:?}: {clues:?}");
        }
        assert!(losing_examples.is_empty(), "{losing_examples:#?}");
    }
}
