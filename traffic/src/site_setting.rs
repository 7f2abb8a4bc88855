//! What the site has told NCCL. A test that does the same takes the paths that jobs take.

use std::path::PathBuf;
use std::{env, fs};

/// The value of one of NCCL's variables: from the environment, or else from its files.
pub(crate) fn of(name: &str) -> Option<String> {
    let mut texts = config_files().filter_map(|path| fs::read_to_string(path).ok());
    let in_files = || texts.find_map(|text| value_in(&text, name).map(str::to_owned));
    env::var(name).ok().or_else(in_files)
}

/// The files from which NCCL reads its settings.
fn config_files() -> impl Iterator<Item = PathBuf> {
    let named = env::var_os("NCCL_CONF_FILE").filter(|path| !path.is_empty());
    let in_home = || Some(env::home_dir()?.join(".nccl.conf"));
    let of_user = named.map(PathBuf::from).or_else(in_home);
    of_user.into_iter().chain(["/etc/nccl.conf".into()])
}

/// The first value that the text of such a file gives the variable.
fn value_in<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let mut settings = text.lines().filter_map(|line| line.split_once('='));
    let (_, value) = settings.find(|(key, _)| *key == name)?;
    Some(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_sets_a_variable_only_by_its_whole_name() {
        let algorithm = |text| value_in(text, "NCCL_ALGO");
        assert_eq!(
            algorithm("NCCL_DEBUG=WARN\r\nNCCL_ALGO=Tree\r\n"),
            Some("Tree")
        );
        assert_eq!(algorithm("#NCCL_ALGO=Tree\nNCCL_ALGO_X=1\nNCCL_ALGO"), None);
    }
}
