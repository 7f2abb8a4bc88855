//! The exit statuses of a command that failed. One that gives a report exits with its cause's.

use std::process::ExitCode;

use tonic::{Code, Status};

const COULD_NOT_RUN: u8 = 1;

/// The exit status for a mistake in the arguments, which is also clap's.
pub const WRONG_USAGE: u8 = 2;

/// A mistake in the arguments that clap cannot see. It holds the message for the user.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct WrongUsage(pub String);

impl WrongUsage {
    /// Makes the error from a message, or from another error.
    pub fn new(message: impl ToString) -> Self {
        Self(message.to_string())
    }
}

/// The exit status for an error that ended a verb.
pub fn status_of(error: &anyhow::Error) -> ExitCode {
    let coordinator_refused_arguments = error
        .downcast_ref::<Status>()
        .is_some_and(|status| status.code() == Code::InvalidArgument);
    if coordinator_refused_arguments || error.is::<WrongUsage>() {
        WRONG_USAGE.into()
    } else {
        COULD_NOT_RUN.into()
    }
}
