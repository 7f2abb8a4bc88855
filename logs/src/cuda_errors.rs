//! Recognises the errors of CUDA and its libraries: by name, by message, or by number.

use aho_corasick::{AhoCorasick, MatchKind};
use fleet_proto::tables::{self, CUDA_ERRORS, CudaError};

use crate::fixed_regex;

const NAMES: &str = r"(?-i)\b(CUDA_ERROR_[A-Z_]+|cudaError[A-Z]\w+|CU(BLAS|DNN)_STATUS_[A-Z_]+|nccl[A-Z]\w+Error|ncclInvalid\w+|ncclTimeout)";
/// A message this long is CUDA's wherever it stands. "invalid argument" needs CUDA named beside it.
const DISTINCTIVE_BYTES: usize = 33;

pub struct CudaErrors {
    messages: AhoCorasick,
    errors: Vec<&'static CudaError>,
}

/// cuBLAS and cuDNN print their names, and NCCL's messages are too plain.
fn with_messages() -> impl Iterator<Item = &'static CudaError> {
    CUDA_ERRORS
        .iter()
        .filter(|error| error.api.starts_with("runtime"))
        .chain(CUDA_ERRORS.iter().filter(|error| error.api == "driver"))
        .filter(|error| !error.message.is_empty())
}

impl CudaErrors {
    pub fn new() -> Result<Self, String> {
        let errors: Vec<_> = with_messages().collect();
        let mut builder = AhoCorasick::builder();
        let messages = builder
            .ascii_case_insensitive(true)
            .match_kind(MatchKind::LeftmostLongest)
            .build(errors.iter().map(|error| &error.message));
        Ok(Self {
            messages: messages.map_err(|error| error.to_string())?,
            errors,
        })
    }

    pub fn search_patterns() -> Vec<String> {
        let starts = with_messages()
            .filter_map(|error| error.message.get(..DISTINCTIVE_BYTES))
            .map(regex::escape);
        let mut patterns: Vec<_> = starts
            .chain([NAMES.into(), r"gpuAssert|CudaCheck|\bcode=[1-9]".into()])
            .collect();
        patterns.sort();
        patterns.dedup();
        patterns
    }

    /// The error's name, which is empty when only an ambiguous number is given.
    pub fn find(&self, line: &str) -> Option<&'static str> {
        let names = fixed_regex!(NAMES)
            .find_iter(line)
            .filter_map(|name| tables::cuda_error(name.as_str()));
        // NCCL wraps CUDA's errors in its own, and the inner one says more.
        let (inner, outer): (Vec<_>, Vec<_>) = names.partition(|error| error.api != "nccl");
        let about_cuda = fixed_regex!(r"(?i-u)cuda|gpuAssert|(?-i)\bcu[A-Z]").is_match(line);
        let mut messages = self
            .messages
            .find_iter(line)
            .map(|found| self.errors[found.pattern()]);
        let by_message =
            || messages.find(|error| about_cuda || error.message.len() >= DISTINCTIVE_BYTES);
        let found = inner
            .first()
            .copied()
            .or_else(by_message)
            .or(outer.first().copied());
        found
            .map(|error| &*error.name)
            .or_else(|| by_number(line).filter(|_| about_cuda && !line.contains("exit")))
    }
}

/// CUDA 10.1 renumbered the runtime's errors, so a small number can mean two things.
fn by_number(line: &str) -> Option<&'static str> {
    let pattern = fixed_regex!(
        r"(?i-u)(?:cuda[ _]?(?:runtime |driver )?(?:error|failure)(?: code)?|returned error|\berror=|\bcode=)[ :=(#]*([1-9]\d{0,2})\b"
    );
    let number: u32 = pattern.captures(line)?[1].parse().ok()?;
    let meanings: Vec<_> = CUDA_ERRORS
        .iter()
        .filter(|error| error.code == number && error.api.starts_with("runtime"))
        .collect();
    Some(
        meanings
            .first()
            .filter(|first| meanings.iter().all(|other| other.name == first.name))
            .map_or("", |error| &error.name),
    )
}
