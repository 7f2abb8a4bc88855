//! The flags that say how to reach a coordinator, or nodes that have none.

use std::path::PathBuf;

use clap::Args;
use fleet_rpc::tls::Pin;
use fleet_rpc::{Address, Addresses};

use super::formats::Format;
use super::parse;

/// The variable that holds a token. It is never a flag, since any user can read those.
pub const TOKEN_VARIABLE: &str = "FLEETCTL_TOKEN";

/// A coordinator in another process, and the certificate to show it.
#[derive(Args, Clone)]
#[command(next_help_heading = "Common options")]
pub struct Remote {
    /// The coordinator's address: HOST:PORT or unix:PATH. Separate several with commas
    /// [default: use this machine alone]
    #[arg(long, env = "FLEETCTL_COORDINATOR", value_name = "ADDR")]
    pub coordinator: Option<Addresses>,
    /// The file with your key and certificate [default: where `fleetctl login` saved it]
    #[arg(long, env = "FLEETCTL_CREDENTIALS", value_name = "FILE")]
    pub credentials: Option<PathBuf>,
}

impl From<Address> for Remote {
    fn from(address: Address) -> Self {
        Self {
            coordinator: Some(address.into()),
            credentials: None,
        }
    }
}

/// A coordinator in another process, or else the store of one that runs inside the command.
#[derive(Args)]
pub struct Connection {
    #[command(flatten)]
    pub remote: Remote,
    /// Where runs are stored when no coordinator is configured
    /// [default: ~/.local/state/fleetctl/local/NODE]
    #[arg(long, env = "FLEETCTL_DATA_DIR", value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
}

impl Connection {
    /// Whether a flag, a variable or the config file names a coordinator.
    pub fn has_coordinator(&self) -> bool {
        self.remote.coordinator.is_some()
    }
}

/// The flags of a verb that asks the coordinator something and prints the answer.
#[derive(Args)]
pub struct Query {
    #[command(flatten)]
    pub connection: Connection,
    /// The output's format. With `json`, standard output holds the JSON and nothing else
    #[arg(long, value_enum, default_value = "text", ignore_case = true)]
    pub format: Format,
}

/// The token with which a node or a person gets a certificate.
#[derive(Args)]
pub struct Joining {
    /// The fingerprint of the coordinator's CA, which `fleetctl token` prints
    #[arg(long, env = "FLEETCTL_CA_PIN", value_name = "PIN")]
    pub ca_pin: Option<Pin>,
    /// A file that holds the token [default: read the variable FLEETCTL_TOKEN]
    #[arg(long, env = "FLEETCTL_TOKEN_FILE", value_name = "FILE")]
    pub token_file: Option<PathBuf>,
    /// Wait for the token and the pin in this folder, which the coordinator's --invite fills
    #[arg(long, env = "FLEETCTL_INVITATION", value_name = "DIR")]
    pub invitation: Option<PathBuf>,
}

/// How a run reaches its nodes.
#[derive(Args)]
#[command(next_help_heading = "Reaching the nodes")]
pub struct Reach {
    /// Start temporary agents on these hosts with your own ssh. It needs no coordinator
    #[arg(
        long,
        value_parser = parse::node_names,
        conflicts_with_all = ["srun", "detach"],
        value_name = "HOSTLIST"
    )]
    pub ssh: Option<String>,
    /// Start temporary agents with srun on the nodes of this Slurm allocation. In an allocation
    /// this is the default, unless a coordinator is configured
    #[arg(long, conflicts_with = "detach")]
    pub srun: bool,
    /// The path of fleetctl on those nodes
    /// [default: ssh sends this binary, and srun uses this binary's path]
    #[arg(long, env = "FLEETCTL_REMOTE_BINARY", value_name = "PATH")]
    pub remote_binary: Option<String>,
    /// Under Slurm, also load nodes that someone else has drained, while they stay drained
    #[arg(long)]
    pub on_drained: bool,
}
