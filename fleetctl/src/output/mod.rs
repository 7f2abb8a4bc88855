//! All that the user reads. Results go to standard output, and everything else to standard error.

pub mod log;
pub mod progress;
mod report_file;
pub mod report_writer;
mod streams;

pub use self::streams::{answer, ask, error, lines, print, say};
