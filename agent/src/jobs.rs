//! Whether an agent runs users' jobs, and as whom.

use std::io;

use fleet_platform::users::{self, User};

/// What an agent does with a user's job.
#[derive(Clone, Default)]
pub enum Jobs {
    /// It runs none.
    #[default]
    Refused,
    /// It runs them under its own account.
    AsItself,
    /// It is root, and runs them under the account of this name.
    As(String),
}

/// Why an agent cannot run jobs as it was told to.
#[derive(Debug, thiserror::Error)]
pub enum JobsError {
    /// The node has no account of this name.
    #[error("there is no user {0} on this node")]
    NoSuchUser(String),
    /// Jobs would run as root, and no one has asked for that.
    #[error(
        "this agent is root, so say with --job-user who runs the jobs. `--job-user root` keeps root"
    )]
    WouldRunAsRoot,
    /// The agent cannot switch to the account of this name.
    #[error("only root can run jobs as {0}")]
    NotRoot(String),
    /// The agent's memory could not be hidden from the jobs.
    #[error("cannot hide the agent's memory from the jobs that it runs: {0}")]
    Exposed(io::Error),
}

impl Jobs {
    /// Prepares a daemon to run other people's commands, as `user` or else as itself.
    pub fn allowed(user: Option<&str>) -> Result<Self, JobsError> {
        let jobs = match user {
            Some(name) => Self::run_as(name)?,
            None if users::is_superuser() => return Err(JobsError::WouldRunAsRoot),
            None => Self::AsItself,
        };
        // The agent holds the node's key, and a job may run under the same account.
        fleet_platform::process::hide_own_memory().map_err(JobsError::Exposed)?;
        Ok(jobs)
    }

    fn run_as(name: &str) -> Result<Self, JobsError> {
        let Ok(Some(user)) = User::find(name) else {
            return Err(JobsError::NoSuchUser(name.into()));
        };
        if user.is_current() {
            Ok(Self::AsItself)
        } else if users::is_superuser() {
            Ok(Self::As(user.name().into()))
        } else {
            Err(JobsError::NotRoot(user.name().into()))
        }
    }

    /// The name of the account that jobs run under. It is empty if none are run.
    pub fn user_name(&self) -> String {
        match self {
            Self::Refused => String::new(),
            Self::AsItself => users::current_name(),
            Self::As(name) => name.clone(),
        }
    }
}
