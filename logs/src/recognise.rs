//! Says what one line is, by trying the signatures on it in their order.

use fleet_proto::clue::Basis;
use fleet_proto::{Clue, ids, text};

use crate::signatures::Signature;
use crate::{Signatures, cuda_errors, line, milestones};

/// How much of a line, or of a value in it, a clue keeps.
const QUOTED_CHARS: usize = 400;

/// What is known of a line before the signatures are tried on it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    /// Nothing.
    Any,
    /// It is part of an exception, so it reports a failure whatever its words.
    Exception,
}

/// What the signatures make of one line.
#[derive(Default)]
pub(crate) struct Recognised {
    /// A clue for each signature of context or of a milestone that matches.
    pub(crate) facts: Vec<Clue>,
    /// The trouble that the line reports, if it reports any.
    pub(crate) trouble: Option<Clue>,
    /// Whether its message is known, either as trouble or as harmless.
    pub(crate) is_known: bool,
}

impl Signatures {
    /// What the operator's own signatures make of a line that no built-in one is tried on.
    pub(crate) fn recognise_by_own_rules(&self, line: &str) -> Option<Clue> {
        let mut own = self
            .all
            .iter()
            .take_while(|signature| signature.basis == Basis::OwnRule);
        let clue = own.find_map(|signature| clue_of(signature, line))?;
        (clue.code != Clue::HARMLESS && milestones::kind_of(&clue.code).is_none()).then_some(clue)
    }

    /// A message that is known decides. Failing that, a line that reports some failure is judged
    /// by its words, then by its CUDA number, and last by the class of its exception.
    pub(crate) fn recognise(&self, line: &str, role: Role) -> Recognised {
        let (facts, mut others): (Vec<_>, Vec<_>) = self
            .candidates(line)
            .partition(|signature| gives_fact(signature));
        if role == Role::Exception {
            // What is harmless in passing is not harmless when a program dies of it.
            others.retain(|signature| {
                signature.spec.code != Clue::HARMLESS || signature.basis == Basis::OwnRule
            });
        }
        let first_match = |basis: Basis| {
            let mut of_basis = others.iter().filter(|signature| signature.basis == basis);
            of_basis.find_map(|signature| clue_of(signature, line))
        };
        let known = first_match(Basis::OwnRule)
            .or_else(|| first_match(Basis::Message))
            .or_else(|| cuda_clue(self.cuda_errors.find(line), Basis::Message));
        let is_known = known.is_some();
        let trouble = known.or_else(|| {
            let by_form = cuda_clue(cuda_errors::by_number(line), Basis::Number)
                .or_else(|| first_match(Basis::Class))
                .or_else(|| first_match(Basis::Failure))
                .or_else(|| first_match(Basis::Mention));
            let reports_failure = by_form.as_ref().is_some_and(|clue| !clue.about_node);
            if reports_failure || role == Role::Exception {
                // What a GPU's runtime does not find is seldom a file.
                let is_of_runtime = by_form
                    .as_ref()
                    .is_some_and(|clue| clue.code == "runtime-trouble");
                let by_words = first_match(Basis::Words);
                let fits = |clue: &Clue| !is_of_runtime || clue.code != "file-or-module-missing";
                return by_words.filter(fits).or(by_form);
            }
            by_form
        });
        let facts = facts.iter().filter_map(|fact| clue_of(fact, line));
        Recognised {
            facts: facts.collect(),
            trouble: trouble.filter(|clue| clue.code != Clue::HARMLESS),
            is_known,
        }
    }
}

/// Whether the signature is one of those that are tried on a line beside all others.
fn gives_fact(signature: &Signature) -> bool {
    let code = &signature.spec.code;
    code == Clue::CONTEXT || milestones::kind_of(code).is_some()
}

fn cuda_clue(name: Option<&str>, basis: Basis) -> Option<Clue> {
    Some(Clue {
        code: Clue::CUDA_ERROR.into(),
        values: [(Clue::NAME.into(), name?.into())].into(),
        basis: basis.into(),
        ..Clue::default()
    })
}

/// A line as a clue quotes it: short, printable, and with single spaces.
pub(crate) fn quotation(line: &str) -> String {
    // A record of /dev/kmsg starts with a level, a number, a time, a flag and any newer fields.
    let record_prefix = crate::fixed_regex!(r"(?-u)^\d+,\d+,\d+,[-c+](?:,[!-:<-~]*)?;");
    let message = record_prefix.replace(line, "");
    let words: Vec<_> = message.split_whitespace().collect();
    quotable(&words.join(" "))
}

/// Text from a log, made short enough to store and safe to print.
fn quotable(raw: &str) -> String {
    text::printable(&text::shorten(raw, QUOTED_CHARS))
}

/// The signature's clue, filled from the named groups of its pattern, if it matches the line.
fn clue_of(signature: &Signature, line: &str) -> Option<Clue> {
    let (pattern, found) = signature.captures(line)?;
    let mut clue = Clue {
        code: signature.spec.code.clone(),
        about_node: signature.spec.about_node,
        basis: signature.basis.into(),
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
pub(crate) mod tests {
    use super::*;
    use crate::smi::Smi;

    /// The lines of an example as the signatures see them, with those of nvidia-smi rewritten.
    pub(crate) fn lines_of(example: &str) -> Vec<String> {
        let mut smi = Smi::default();
        let rewritten = |line: &str| smi.rewrite(line).unwrap_or(line.into());
        let text: Vec<_> = example.lines().map(rewritten).collect();
        text.join("\n").lines().map(String::from).collect()
    }

    /// It is not enough that the code appears: an earlier signature may have the same code.
    fn wins(signatures: &Signatures, signature: &Signature, line: &str) -> bool {
        let Some(own) = clue_of(signature, line) else {
            return false;
        };
        let recognised = signatures.recognise(line, Role::Any);
        if gives_fact(signature) {
            return recognised.facts.contains(&own);
        }
        let mut rivals = signatures.candidates(line);
        let first = rivals.find(|rival| !gives_fact(rival) && rival.captures(line).is_some());
        let is_silenced = own.code == Clue::HARMLESS && recognised.trouble.is_none();
        let is_first_of_its_code = first
            .is_some_and(|first| std::ptr::eq(first, signature) || first.spec.code != own.code);
        is_first_of_its_code && (is_silenced || recognised.trouble == Some(own))
    }

    #[test]
    fn every_signature_wins_on_each_of_its_examples() {
        let signatures = Signatures::new(Vec::new()).unwrap();
        let mut losing_examples = Vec::new();
        for signature in &signatures.all {
            for example in signature.spec.examples() {
                let lines = lines_of(example);
                if !lines.iter().any(|line| wins(&signatures, signature, line)) {
                    losing_examples.push(example);
                }
            }
        }
        assert!(losing_examples.is_empty(), "{losing_examples:#?}");
    }
}
