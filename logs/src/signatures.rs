//! The patterns that say what a line is. The first that matches wins, so their order matters.

use std::sync::OnceLock;

use regex::bytes::{Captures, Regex, RegexBuilder, RegexSet, RegexSetBuilder};
use serde::Deserialize;

use crate::cuda_errors::CudaErrors;
use crate::smi;

macro_rules! files {
    ($($name:literal),*) => { [$(include_str!(concat!("../signatures/", $name, ".toml"))),*] };
}

const BUILT_IN: [&str; 9] = files!(
    "context",
    "harmless",
    "kernel",
    "nvidia-smi",
    "tools",
    "cuda",
    "nccl",
    "schedulers",
    "frameworks"
);
const FALLBACK: [&str; 1] = files!("fallback");
const COMPILED_BYTES: usize = 16 << 20;
const SEARCH_CACHE_BYTES: usize = 16 << 20;

pub const CONTEXT: &str = "context";
pub const HARMLESS: &str = "harmless";

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SignatureSpec {
    pub code: String,
    pub pattern: String,
    pub unless: Option<String>,
    pub example: String,
    /// The line is the node's own word, and not a job's.
    #[serde(default)]
    pub about_node: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    about_node: bool,
    signature: Vec<SignatureSpec>,
}

pub(crate) struct Signature {
    pub spec: SignatureSpec,
    pub is_fallback: bool,
    /// Most are never needed, and compiling them all would be most of a short run.
    compiled: OnceLock<Option<(Regex, Option<Regex>)>>,
}

pub struct Signatures {
    pub(crate) all: Vec<Signature>,
    set: RegexSet,
    /// Finds the lines that are worth a closer look.
    pub(crate) search: Regex,
    pub(crate) cuda_errors: CudaErrors,
}

fn compile(pattern: &str) -> Result<Regex, regex::Error> {
    let mut builder = RegexBuilder::new(pattern);
    builder
        .unicode(false)
        .case_insensitive(true)
        .multi_line(true)
        .crlf(true);
    builder
        .size_limit(COMPILED_BYTES)
        .dfa_size_limit(SEARCH_CACHE_BYTES)
        .build()
}

impl SignatureSpec {
    fn check(&self) -> Result<(), String> {
        let compiled = |pattern: &str| {
            compile(pattern)
                .map_err(|error| format!("the signature for {} is not a regex: {error}", self.code))
        };
        let pattern = compiled(&self.pattern)?;
        let unless = self.unless.as_deref().map(compiled).transpose()?;
        if pattern.is_match(b"") {
            return Err(format!("the pattern for {} matches every line", self.code));
        }
        if !pattern.is_match(self.example.as_bytes())
            || unless.is_some_and(|unless| unless.is_match(self.example.as_bytes()))
        {
            return Err(format!(
                "the signature for {} does not match its own example",
                self.code
            ));
        }
        Ok(())
    }
}

impl Signature {
    pub fn captures<'a>(&self, line: &'a str) -> Option<(&Regex, Captures<'a>)> {
        let both = || {
            Some((
                compile(&self.spec.pattern).ok()?,
                self.spec.unless.as_deref().map(compile).transpose().ok()?,
            ))
        };
        let (pattern, unless) = self.compiled.get_or_init(both).as_ref()?;
        if unless
            .as_ref()
            .is_some_and(|unless| unless.is_match(line.as_bytes()))
        {
            return None;
        }
        Some((pattern, pattern.captures(line.as_bytes())?))
    }
}

impl Signatures {
    /// An operator's own signatures come before those that are built in.
    pub fn new(own: Vec<SignatureSpec>) -> Result<Self, String> {
        own.iter().try_for_each(SignatureSpec::check)?;
        let signature = |spec, is_fallback| Signature {
            spec,
            is_fallback,
            compiled: OnceLock::new(),
        };
        let mut all: Vec<_> = own.into_iter().map(|spec| signature(spec, false)).collect();
        for (text, is_fallback) in BUILT_IN
            .map(|text| (text, false))
            .into_iter()
            .chain(FALLBACK.map(|text| (text, true)))
        {
            let File {
                about_node,
                signature: specs,
            } = toml::from_str(text).map_err(|error| error.to_string())?;
            all.extend(
                specs
                    .into_iter()
                    .map(|spec| signature(SignatureSpec { about_node, ..spec }, is_fallback)),
            );
        }
        let too_large = |error| format!("the signatures cannot be compiled together: {error}");
        let mut set = RegexSetBuilder::new(all.iter().map(|signature| &signature.spec.pattern));
        set.unicode(false)
            .case_insensitive(true)
            .size_limit(COMPILED_BYTES)
            .dfa_size_limit(SEARCH_CACHE_BYTES);
        let alternatives: Vec<_> = search_patterns(&all)
            .iter()
            .map(|pattern| format!("(?:{pattern})"))
            .collect();
        let set = set.build().map_err(too_large)?;
        let search = compile(&alternatives.join("|")).map_err(too_large)?;
        Ok(Self {
            all,
            set,
            search,
            cuda_errors: CudaErrors::new()?,
        })
    }

    pub fn specs(&self) -> impl Iterator<Item = &SignatureSpec> {
        self.all.iter().map(|signature| &signature.spec)
    }

    /// What the whole of a log is searched for, without regard to case.
    pub fn search_patterns(&self) -> Vec<String> {
        search_patterns(&self.all)
    }

    pub(crate) fn candidates(&self, line: &str) -> impl Iterator<Item = &Signature> {
        self.set
            .matches(line.as_bytes())
            .into_iter()
            .map(|index| &self.all[index])
    }
}

fn search_patterns(all: &[Signature]) -> Vec<String> {
    let specs = all
        .iter()
        .map(|signature| &signature.spec)
        .filter(|spec| spec.code != HARMLESS);
    // One regex cannot use a group's name twice.
    let unnamed = specs.map(|spec| {
        crate::fixed_regex!(r"\(\?P?<\w+>")
            .replace_all(&spec.pattern, "(?:")
            .into_owned()
    });
    unnamed
        .chain([smi::OPENING.into()])
        .chain(CudaErrors::search_patterns())
        .collect()
}
