//! Lines in, observations out. Internal to fleetctl.
//!
//! This crate says what a line is, and never whose fault that is: the rules in `diagnosis` do.
//! [`read`] unpacks a whole log and feeds it to a [`Scanner`], which finds the lines that match
//! the [`Signatures`] and turns each into a clue.

#[cfg(test)]
mod alternatives;
mod clues;
mod cuda_errors;
mod dumps;
mod framework;
mod input;
mod line;
pub mod live;
mod milestones;
mod prefix;
mod progress_lines;
mod ranks;
mod recognise;
mod scanner;
mod signatures;
mod smi;
mod smi_csv;
mod text_kind;
mod time;
mod traceback;

pub use clues::thin_out;
pub use input::{read, text_of};
pub use scanner::Scanner;
pub use signatures::{SignatureError, SignatureSpec, Signatures};

/// Whether a clue says that the kernel could not start its card, or has lost it.
pub fn says_card_is_unusable(clue: &fleet_proto::Clue) -> bool {
    ["card-did-not-start", "card-lost"].contains(&clue.code.as_str())
}

/// A regex that is part of the program, compiled at its first use.
macro_rules! fixed_regex {
    ($pattern:expr) => {{
        #[allow(clippy::expect_used, reason = "a constant, which the tests compile")]
        static REGEX: std::sync::LazyLock<regex::Regex> =
            std::sync::LazyLock::new(|| regex::Regex::new($pattern).expect("a valid regex"));
        &*REGEX
    }};
}
use fixed_regex;

/// The text of each group that took part in a match, without the match as a whole.
fn matched_groups<'a>(found: &regex::Captures<'a>) -> impl Iterator<Item = &'a str> {
    found.iter().skip(1).flatten().map(|group| group.as_str())
}

/// The last `count` bytes, or all of them if there are fewer.
fn last_bytes(bytes: &[u8], count: usize) -> &[u8] {
    &bytes[bytes.len().saturating_sub(count)..]
}
