//! A daemon's log, on standard error.

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::cli::{DaemonOptions, Format, LogLevel};

/// The name of each of our crates that logs starts with this.
const OUR_CRATES: &str = "fleet";

/// Sends what this process logs from now on to standard error.
pub fn start(options: &DaemonOptions) {
    let level = match options.log_level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
    };
    let to_stderr = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    let formatted = match options.log_format {
        Format::Text => to_stderr.boxed(),
        Format::Json => to_stderr.json().flatten_event(true).boxed(),
    };
    // Libraries are left out: they may log SQL statements and addresses, and with them secrets.
    let only_ours = Targets::new().with_target(OUR_CRATES, level);
    tracing_subscriber::registry()
        .with(formatted)
        .with(only_ours)
        .init();
}
