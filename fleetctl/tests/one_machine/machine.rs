//! A private folder in which fleetctl runs as the node "box", which has no GPU.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

/// The exit status when nothing is wrong.
pub const OK: i32 = 0;
/// The exit status when the command itself failed.
pub const ERROR: i32 = 1;
/// The exit status of a mistake in the arguments or the config file.
pub const USAGE: i32 = 2;
/// The exit status when the hardware is to blame.
pub const HARDWARE: i32 = 10;
/// The exit status when the job needs more than it was given.
pub const CAPACITY: i32 = 12;
/// The exit status when the driver or the node's set-up is to blame.
pub const ENVIRONMENT: i32 = 13;
/// The exit status when the evidence names no cause.
pub const UNDETERMINED: i32 = 14;

/// The folder is the home, the working directory and the sysfs of every command.
pub struct Machine(pub TempDir);

impl Machine {
    /// A machine with an empty PCI bus and no usable driver.
    pub fn new() -> Self {
        let machine = Self(tempfile::tempdir().unwrap());
        fs::create_dir_all(machine.path("bus/pci/devices")).unwrap();
        // A library that cannot be loaded stands in front of any real one.
        machine.write("libnvidia-ml.so.1", "");
        machine
    }

    /// The path of a file in the machine's folder.
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Writes a file, with any folders that it needs, and returns its path.
    pub fn write(&self, name: &str, text: &str) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        path
    }

    /// Reads a file of the machine's folder.
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// A fleetctl that has none of the caller's environment. `arguments` are separated by spaces.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_fleetctl"));
        command.args(arguments.split_whitespace());
        command.env_clear().env("FLEETCTL_NODE", "box");
        for variable in ["HOME", "LD_LIBRARY_PATH", "FLEETCTL_SYSFS"] {
            command.env(variable, self.0.path());
        }
        command.env("PATH", self.path("bin"));
        command.current_dir(self.0.path()).stdin(Stdio::null());
        command
    }

    /// Runs fleetctl, asserts its exit status and that it printed the words, and returns its
    /// standard output. The words may be on either stream, and may be wrapped.
    #[track_caller]
    pub fn expect(&self, arguments: &str, status: i32, words: &str) -> String {
        let output = self.command(arguments).output().unwrap();
        let stdout = String::from_utf8(output.stdout).unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        let printed = format!("{stderr}{stdout}");
        assert!(!printed.contains("panicked"), "{printed}");
        assert_eq!(output.status.code(), Some(status), "{arguments}\n{printed}");

        let in_one_line = printed.split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(
            in_one_line.contains(words),
            "{words:?} is not in:\n{printed}"
        );
        stdout
    }

    /// Runs a command that must succeed, and returns what it prints with `--format json`.
    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        let stdout = self.expect(&format!("{arguments} --format json"), OK, "");
        serde_json::from_str(&stdout).unwrap()
    }
}
