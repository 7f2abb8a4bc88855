//! The part of a suite that says which devices it tests, and how it tests the network.

use anyhow::{Context, Result};
use fleet_proto::{BurnInSpec, NetworkSpec};
use serde::Deserialize;

use crate::cli::parse;

/// A value of `--devices`, or of a suite's `devices`.
#[derive(Clone, Copy, PartialEq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Devices {
    #[value(alias = "gpus")]
    #[serde(alias = "gpus")]
    Gpu,
    Host,
    Network,
    All,
}

/// What is tested when neither the flags nor the suite say. The network is not, since it opens ports.
pub const USUAL_DEVICES: [Devices; 2] = [Devices::Gpu, Devices::Host];

/// A value of `--transports`.
#[derive(Clone, Copy, PartialEq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    Tcp,
    Rdma,
    Nccl,
}

/// A suite's `[network]`. Its keys are the flags of the same names.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct NetworkTable {
    transports: Vec<Transport>,
    ports: Vec<String>,
    routed: bool,
    max_rate: Option<String>,
    streams: u32,
    listen_ports: Option<String>,
    leaf_label: String,
}

impl NetworkTable {
    /// The settings that it gives, which apply whenever the network is tested.
    pub(super) fn settings(&self) -> Result<NetworkSpec> {
        let mut network = NetworkSpec {
            tcp: true,
            rdma: true,
            nccl: true,
            routed: self.routed,
            streams: self.streams,
            leaf_label: self.leaf_label.clone(),
            ..NetworkSpec::default()
        };
        if !self.transports.is_empty() {
            choose_transports(&mut network, &self.transports);
        }
        for name in &self.ports {
            let name = parse::port_name(name).context("network.ports")?;
            network.ports.push(name);
        }
        if let Some(rate) = &self.max_rate {
            network.max_mbit_per_s = parse::mbit_per_s(rate).context("network.max_rate")?;
        }
        if let Some(range) = &self.listen_ports {
            network.listen = Some(range.parse().context("network.listen_ports")?);
        }
        Ok(network)
    }
}

/// Makes a test of the network use these transports, and no others.
pub fn choose_transports(network: &mut NetworkSpec, transports: &[Transport]) {
    network.tcp = transports.contains(&Transport::Tcp);
    network.rdma = transports.contains(&Transport::Rdma);
    network.nccl = transports.contains(&Transport::Nccl);
}

/// Makes a burn-in test these devices, and no others. `network` is how it would test the network.
pub fn choose_devices(spec: &mut BurnInSpec, devices: &[Devices], network: &NetworkSpec) {
    let has = |wanted| devices.contains(&wanted) || devices.contains(&Devices::All);
    spec.gpus = has(Devices::Gpu);
    spec.host = has(Devices::Host);
    spec.network = has(Devices::Network).then(|| network.clone());
}
