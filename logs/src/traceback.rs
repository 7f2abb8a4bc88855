//! Whether a line is the last of a Python traceback.

/// A frame is its place, its source line, and a line of markers below that.
const LINES_A_FRAME: usize = 3;

#[derive(Clone, Copy, PartialEq)]
pub enum Traceback {
    None,
    Raised,
    /// From a destructor. Python prints it and goes on.
    Ignored,
}

impl Traceback {
    pub fn at_end_of(text: &[u8]) -> Self {
        let text = String::from_utf8_lossy(text);
        let mut found = Self::None;
        let mut patience = LINES_A_FRAME;
        for line in text.trim_end().lines().rev() {
            if line.contains("Exception ignored in") {
                return Self::Ignored;
            } else if line.contains("Traceback (most") {
                found = Self::Raised;
                patience = 1;
            } else if line.contains("File \"") {
                found = Self::Raised;
                patience = LINES_A_FRAME;
            } else if patience == 1 || line.contains("Error: ") {
                break;
            } else {
                patience -= 1;
            }
        }
        found
    }
}
