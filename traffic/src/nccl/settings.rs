//! The few of NCCL's settings that the test chooses. All others are left as the site has them, so
//! that the test takes the paths that jobs take.

use std::env;
use std::path::PathBuf;

use super::library::set_variable;

/// Prepares the worker's environment for an all-reduce on that many nodes.
pub(super) fn apply(nodes: usize) {
    // An address that was meant for a job would send the ranks to a host outside the run.
    set_variable("NCCL_COMM_ID", None);
    // Each call is taken to have done its work when it returns.
    set_variable("NCCL_COMM_BLOCKING", Some("1"));
    // This service would take the fixed port at which a job's own NCCL is asked for its state.
    prefer("NCCL_RAS_ENABLE", "0");
    if nodes == 2 {
        // On two nodes, the tree's bus bandwidth is more than the network carries.
        prefer("NCCL_ALGO", "Ring");
    }
}

/// Sets a variable unless the site has. The environment would override NCCL's files.
fn prefer(name: &str, value: &str) {
    let mut texts = config_files().filter_map(|path| std::fs::read_to_string(path).ok());
    if env::var_os(name).is_none() && !texts.any(|text| sets(&text, name)) {
        set_variable(name, Some(value));
    }
}

/// The files from which NCCL reads its settings.
fn config_files() -> impl Iterator<Item = PathBuf> {
    let named = env::var_os("NCCL_CONF_FILE").filter(|path| !path.is_empty());
    let in_home = || Some(env::home_dir()?.join(".nccl.conf"));
    let of_user = named.map(PathBuf::from).or_else(in_home);
    of_user.into_iter().chain(["/etc/nccl.conf".into()])
}

/// Whether the text of such a file sets the variable.
fn sets(text: &str, name: &str) -> bool {
    let mut settings = text.lines().filter_map(|line| line.split_once('='));
    settings.any(|(key, _value)| key == name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_sets_a_variable_only_by_its_whole_name() {
        assert!(sets("NCCL_DEBUG=WARN\r\nNCCL_ALGO=Tree\r\n", "NCCL_ALGO"));
        assert!(!sets(
            "#NCCL_ALGO=Tree\nNCCL_ALGO_X=1\nNCCL_ALGO",
            "NCCL_ALGO"
        ));
    }
}
