//! The folders where fleetctl keeps its state unless it is told otherwise.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// A path under the user's `~/.local/state/fleetctl`, or under `XDG_STATE_HOME` if that is set.
pub fn in_user_state(relative_path: &str) -> Result<PathBuf> {
    let state = match absolute_path_in("XDG_STATE_HOME") {
        Some(state) => state,
        None => absolute_path_in("HOME")
            .context("HOME is not set, so there is no place for the store: pass --data-dir")?
            .join(".local/state"),
    };
    Ok(state.join("fleetctl").join(relative_path))
}

/// The data directory of a coordinator daemon: the one that was given, or else the default.
pub fn coordinator_data_dir(given: Option<&Path>) -> Result<PathBuf> {
    match given {
        Some(path) => Ok(path.into()),
        None => in_user_state("coordinator"),
    }
}

/// The socket in a coordinator daemon's data directory, through which its admin needs no login.
pub fn admin_socket(data_dir: &Path) -> PathBuf {
    data_dir.join("socket")
}

fn absolute_path_in(variable: &str) -> Option<PathBuf> {
    let path = PathBuf::from(std::env::var_os(variable)?);
    path.is_absolute().then_some(path)
}
