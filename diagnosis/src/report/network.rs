//! The parts of the report that describe ports, and the traffic between them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::Display;

use super::terms::as_plain_enum;

/// The traffic between nodes in one burn-in.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
pub struct Network {
    /// How many rounds of flows were run. There are at most five.
    pub rounds: u32,
    /// The most that one flow was allowed to send. Null if the rate was not capped.
    pub max_gbit_per_s: Option<f64>,
    /// The sets of ports that were tested against each other.
    pub rails: Vec<Rail>,
    /// Every flow, in the order of their rounds.
    pub flows: Vec<FlowSummary>,
    /// Every all-reduce through NCCL.
    pub collectives: Vec<Collective>,
}

/// Ports that can reach each other, at most one of each node.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Rail {
    /// Its subnet, or the name of its RDMA ports.
    pub name: String,
    /// What its ports are.
    pub link: PortLink,
    /// The speed that most of its flows were held to.
    pub usual_gbit_per_s: Option<f64>,
}

/// One checked flow, both ways between two ports.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct FlowSummary {
    /// Its round, from 1.
    pub round: u32,
    /// Why the two ports were paired.
    pub stage: FlowStage,
    /// The name of their rail.
    pub rail: String,
    /// The ids of the two ports.
    pub ports: [String; 2],
    /// How it went. That is the flow's result, and not yet any port's fault.
    pub outcome: FlowOutcome,
    /// The speed from the first port to the second, and the speed back.
    pub gbit_per_s: [Option<f64>; 2],
    /// Half of a small message's round trip.
    pub latency_us: Option<f64>,
    /// The share of packets that had to be sent again, in the worse direction.
    pub retransmitted_percent: Option<f64>,
    /// How many words arrived wrong.
    pub wrong: u64,
}

/// One checked all-reduce, within a node or across several.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Collective {
    /// A hostlist of its nodes.
    pub nodes: String,
    /// The number of GPUs that took part.
    pub ranks: u32,
    /// Whether it repeated one that went wrong.
    pub retest: bool,
    /// How it went.
    pub outcome: CollectiveOutcome,
    /// NCCL's version, such as 2.27.5.
    pub nccl_version: Option<String>,
    /// The size of each all-reduce.
    pub bytes: u64,
    /// The bus bandwidth as nccl-tests defines it: bytes / time x 2(ranks - 1) / ranks.
    pub bus_gb_per_s: Option<f64>,
    /// How many sums were checked.
    pub checked: u64,
    /// How many of them were wrong.
    pub wrong: u64,
}

/// What is particular to a port, among the report's devices.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct PortDetails {
    /// What sort of port it is.
    pub link: PortLink,
    /// The name of its rail. Null outside a test of the network.
    pub rail: Option<String>,
    /// Its leaf switch, if the topology is known.
    pub leaf: Option<String>,
    /// The IP address that was tested.
    pub address: Option<String>,
    /// Its MAC address or GUID.
    pub hardware_address: Option<String>,
    /// The rate that its link has agreed on.
    pub rate_gbit_per_s: Option<f64>,
    /// The largest packet that it sends, in bytes.
    pub mtu: Option<u32>,
    /// The speed of its best flow, in that flow's slower direction.
    pub gbit_per_s: Option<f64>,
    /// The same from GPU memory.
    pub gpu_gbit_per_s: Option<f64>,
    /// The lowest latency of its flows.
    pub latency_us: Option<f64>,
    /// The lowest share of retransmitted packets among its flows.
    pub retransmitted_percent: Option<f64>,
    /// How many errors it counted during its flows.
    pub errors: Option<u64>,
    /// How often it lost its link during its flows.
    pub link_downs: Option<u64>,
}

/// What sort of port something is. An `ip` port is an interface, and is tested over TCP.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, JsonSchema, Display,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[schemars(transform = as_plain_enum)]
pub enum PortLink {
    /// An InfiniBand port.
    Infiniband,
    /// An RDMA port on Ethernet.
    Roce,
    /// A network interface.
    Ip,
}

/// Why two ports were paired.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema, Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[schemars(transform = as_plain_enum)]
pub enum FlowStage {
    /// They are neighbours, in the first round.
    First,
    /// At least one of them had not passed yet.
    Retest,
    /// Both had passed, and are on different leaves or far apart by name.
    Across,
    /// Their flow across leaves was not clean, so it was repeated.
    AcrossAgain,
}

/// How a flow went, from the worst to the best.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, JsonSchema, Display,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[schemars(transform = as_plain_enum)]
pub enum FlowOutcome {
    /// Data arrived damaged.
    WrongData,
    /// The ports could not reach each other, or lost touch.
    NoAnswer,
    /// The ports can reach each other, but the flow was kept out.
    Blocked,
    /// Small packets arrived, and large ones did not.
    OnlySmallPackets,
    /// Too many packets had to be sent again.
    Lossy,
    /// It was slower than like flows.
    Slow,
    /// It was clean from host memory, and slow, wrong or broken from GPU memory.
    BadFromGpuMemory,
    /// It did not run to its end, so it says nothing of the ports.
    NotRun,
    /// Every word arrived right and on time.
    Clean,
}

/// How an all-reduce went, from the worst to the best.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, JsonSchema, Display,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[schemars(transform = as_plain_enum)]
pub enum CollectiveOutcome {
    /// Some sums were wrong.
    WrongData,
    /// NCCL reported an error, or never finished.
    Failed,
    /// It was slower than like ones.
    Slow,
    /// It did not run to its end.
    NotRun,
    /// Every sum was right.
    Clean,
}

impl From<fleet_proto::network_port::Link> for PortLink {
    fn from(link: fleet_proto::network_port::Link) -> Self {
        use fleet_proto::network_port::Link;
        match link {
            Link::Ip => Self::Ip,
            Link::Roce => Self::Roce,
            Link::Infiniband => Self::Infiniband,
        }
    }
}
