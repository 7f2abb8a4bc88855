//! The flags that describe this node and its agent.
//!
//! An agent that runs inside a command has no flags. It reads the same variables, and has the same
//! defaults, so they are named here.

use std::path::PathBuf;

use clap::Args;

/// The variable of `--name`.
pub const NAME_VARIABLE: &str = "FLEETCTL_NODE";
/// The variable of `--kernel-log`.
pub const KERNEL_LOG_VARIABLE: &str = "FLEETCTL_KERNEL_LOG";
/// The default of `--kernel-log`.
pub const DEFAULT_KERNEL_LOG: &str = "/dev/kmsg";

const STATE_DIR_VARIABLE: &str = "FLEETCTL_STATE_DIR";
const SYSFS_VARIABLE: &str = "FLEETCTL_SYSFS";
const DEFAULT_SYSFS: &str = "/sys";
const LOCK_DIR_VARIABLE: &str = "FLEETCTL_LOCK_DIR";
const DEFAULT_LOCK_DIR: &str = "/run/lock/fleetctl";

/// The name of this node's agent, and where it keeps its files.
#[derive(Args)]
pub struct LocalAgent {
    /// This node's name [default: the host name up to its first dot]
    #[arg(long, env = NAME_VARIABLE)]
    pub name: Option<String>,
    /// Where the agent keeps its certificate, and results that it has not sent yet
    /// [default: ~/.local/state/fleetctl/agent/NODE]
    #[arg(long, env = STATE_DIR_VARIABLE, value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
    /// Where the agent writes this node's last verdict, for any user to read
    /// [default: in --state-dir]
    #[arg(long, env = "FLEETCTL_STATUS_FILE", value_name = "FILE")]
    pub status_file: Option<PathBuf>,
}

impl LocalAgent {
    /// The settings of an agent that has no flags, apart from a name.
    pub fn from_environment(name: Option<String>) -> Self {
        Self {
            name,
            state_dir: std::env::var_os(STATE_DIR_VARIABLE).map(PathBuf::from),
            status_file: None,
        }
    }
}

/// The system's files and folders that an agent uses.
#[derive(Args)]
pub struct SystemPaths {
    /// Where the host's /sys is mounted
    #[arg(long, env = SYSFS_VARIABLE, default_value = DEFAULT_SYSFS, value_name = "DIR")]
    pub sysfs: PathBuf,
    /// The host's kernel log: the device, or a file that it is copied to
    #[arg(
        long,
        env = KERNEL_LOG_VARIABLE,
        default_value = DEFAULT_KERNEL_LOG,
        value_name = "FILE"
    )]
    pub kernel_log: PathBuf,
    /// The folder for each GPU's lock. All agents on a node must use the same one
    #[arg(long, env = LOCK_DIR_VARIABLE, default_value = DEFAULT_LOCK_DIR, value_name = "DIR")]
    pub lock_dir: PathBuf,
}

impl SystemPaths {
    /// The settings of an agent that has no flags.
    pub fn from_environment() -> Self {
        Self {
            sysfs: path_in(SYSFS_VARIABLE, DEFAULT_SYSFS),
            kernel_log: path_in(KERNEL_LOG_VARIABLE, DEFAULT_KERNEL_LOG),
            lock_dir: path_in(LOCK_DIR_VARIABLE, DEFAULT_LOCK_DIR),
        }
    }
}

fn path_in(variable: &str, default: &str) -> PathBuf {
    std::env::var_os(variable).unwrap_or(default.into()).into()
}
