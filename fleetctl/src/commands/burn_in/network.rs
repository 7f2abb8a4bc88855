//! The flags of a test of the network, and what they make of a suite's settings for it.

use std::path::PathBuf;

use anyhow::Result;
use fleet_proto::{ListenRange, NetworkSpec};

use crate::cli::parse;
use crate::config::suite_network::{self, Transport};
use crate::config::topology;
use crate::exit::WrongUsage;

/// The flags that apply with `--devices network` or `--devices all`.
#[derive(clap::Args)]
#[command(next_help_heading = "Network")]
pub struct NetworkFlags {
    /// How to send between nodes [default: all three]
    #[arg(long, value_enum, value_delimiter = ',', ignore_case = true)]
    transports: Vec<Transport>,
    /// Test only the ports with these names, such as eth1 or 'mlx5_*' [default: every RDMA port,
    /// and every interface that shares a subnet with another node's]
    #[arg(long, value_delimiter = ',', value_parser = parse::port_name, value_name = "NAME")]
    ports: Vec<String>,
    /// Pair the ports of one name, whatever their subnets, as where each rack has its own
    #[arg(long)]
    routed: bool,
    /// The most that one flow may send, such as 500mbit or 10gbit
    #[arg(long, value_parser = parse::mbit_per_s, value_name = "RATE")]
    max_rate: Option<u64>,
    /// TCP connections in each direction of a flow [default: one for each 12.5 Gbit/s]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=64), value_name = "COUNT")]
    streams: Option<u32>,
    /// The TCP ports that agents may listen on during a flow [default: each agent's own range, or
    /// 7420-7483]
    #[arg(long, value_name = "FIRST-LAST")]
    listen_ports: Option<ListenRange>,
    /// Slurm's topology.conf, which says which leaf switch each node is on [default: the nodes'
    /// labels, and in an allocation what Slurm says]
    #[arg(long, value_name = "FILE")]
    topology: Option<PathBuf>,
    /// The label that names a node's leaf switch [default: leaf, switch or
    /// network.topology.nvidia.com/leaf]
    #[arg(long, value_name = "KEY")]
    leaf_label: Option<String>,
}

impl NetworkFlags {
    /// Whether any of them was given.
    pub fn are_given(&self) -> bool {
        !self.transports.is_empty()
            || !self.ports.is_empty()
            || self.routed
            || self.max_rate.is_some()
            || self.streams.is_some()
            || self.listen_ports.is_some()
            || self.topology.is_some()
            || self.leaf_label.is_some()
    }

    /// Changes the settings that a flag was given for.
    pub fn apply(&self, network: &mut NetworkSpec) -> Result<()> {
        if !self.transports.is_empty() {
            suite_network::choose_transports(network, &self.transports);
        }
        if !self.ports.is_empty() {
            network.ports.clone_from(&self.ports);
        }
        network.routed |= self.routed;
        network.max_mbit_per_s = self.max_rate.unwrap_or(network.max_mbit_per_s);
        network.streams = self.streams.unwrap_or(network.streams);
        network.listen = self.listen_ports.or(network.listen);
        if let Some(label) = &self.leaf_label {
            network.leaf_label.clone_from(label);
        }
        if let Some(path) = &self.topology {
            network.leaves = topology::read(path).map_err(|why| WrongUsage(format!("{why:#}")))?;
        }
        Ok(())
    }
}
