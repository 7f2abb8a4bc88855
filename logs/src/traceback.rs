//! Tells whether a line is the last of a Python traceback.

use fleet_proto::Clue;

use crate::fixed_regex;

/// What Python prints before an exception that it does not raise.
pub(crate) const IGNORED: &str = "Exception ignored in";
/// A frame is its place, its source line, and a line of markers below that.
const LINES_A_FRAME: usize = 3;

/// The kind of traceback that stands just above a line.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Traceback {
    /// There is none.
    None,
    /// The exception was raised, and may have ended the program.
    Raised,
    /// The exception came from a destructor. Python prints it and goes on.
    Ignored,
}

impl Traceback {
    /// Walks up from the end of `text`, for as long as the lines can be those of a traceback.
    pub(crate) fn at_end_of(text: &[u8]) -> Self {
        let text = String::from_utf8_lossy(text);
        let mut found = Self::None;
        let mut lines_left = LINES_A_FRAME;
        for line in text.trim_end().lines().rev() {
            if line.contains(IGNORED) {
                return Self::Ignored;
            } else if line.contains(Clue::TRACEBACK_HEADER) {
                found = Self::Raised;
                // Only the line above the header can still say that it was ignored.
                lines_left = 1;
            } else if line.contains("File \"") {
                found = Self::Raised;
                lines_left = LINES_A_FRAME;
            } else if lines_left == 1 || line.contains("Error: ") {
                break;
            } else {
                lines_left -= 1;
            }
        }
        found
    }
}

/// Whether a line within a traceback is the exception, and not a line of source that names one.
pub(crate) fn is_exception(line: &str) -> bool {
    let exception = fixed_regex!(r"(?-u)(?:Error|Exception)(?:: |\s*$)");
    let source = fixed_regex!(r"(?-u)\b(?:raise|except) +[\w.]*(?:Error|Exception)\b");
    exception.is_match(line) && !source.is_match(line)
}
