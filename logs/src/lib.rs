//! Lines in, observations out. Internal to fleetctl.
//! It says what a line is, and never whose fault that is: the rules in `diagnosis` do.

mod clues;
mod cuda_errors;
mod headway;
mod input;
mod line;
mod scanner;
mod signatures;
mod smi;
mod time;
mod traceback;

pub use input::{read, text_of};
pub use scanner::Scanner;
pub use signatures::{SignatureSpec, Signatures};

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
