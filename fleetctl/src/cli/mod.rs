//! The flags and value parsers that several verbs share. A verb's own flags are in its file under
//! `commands`. Every flag and variable is a public contract.
//!
//! clap shows a field's doc comment as its help, so write those for the user.

mod connection;
mod daemon;
pub mod database;
mod examples;
mod formats;
mod limits;
pub mod node;
pub mod parse;
mod scheduling;

pub use self::connection::{Connection, Joining, Query, Reach, Remote, TOKEN_VARIABLE};
pub use self::daemon::{DaemonOptions, LogLevel, TIMINGS_VARIABLE};
#[cfg(test)]
pub use self::examples::EXAMPLES;
pub use self::examples::with_examples;
pub use self::formats::{Format, ReportFormat, ReportOptions};
pub use self::limits::Limits;
pub use self::scheduling::Scheduling;
