//! InfiniBand and RoCE ports, and what the rule does differently for each.

use fleet_proto::network_port::Link;
use fleet_proto::{BurnInSpec, Port};

use crate::{Attempt, Code, Confidence, Finding, NodeEvidence};

/// The two sorts of RDMA port. Each is counted and compared apart from the other.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Family {
    Infiniband,
    Roce,
}

/// One node's ports of one family, as its survey found them.
pub(super) struct NodePorts<'a> {
    pub node: &'a NodeEvidence,
    pub ports: Vec<Port>,
    /// The names of the RoCE ports that have no address. Most Ethernet adapters of servers can do
    /// RoCE, whether or not anyone uses them.
    unused: Vec<&'a str>,
}

impl NodePorts<'_> {
    pub(super) fn is_unused(&self, port: &Port) -> bool {
        self.unused.contains(&port.name.as_str())
    }

    pub(super) fn used_count(&self) -> usize {
        self.ports.len() - self.unused.len()
    }

    pub(super) fn has_cards(&self) -> bool {
        !self.node.inventory.gpus.is_empty()
    }
}

impl Family {
    pub(super) fn ports_of(self, node: &NodeEvidence) -> NodePorts<'_> {
        let inventory = &node.inventory;
        let mut unused = Vec::new();
        let ports = match self {
            Self::Infiniband => inventory.ports.clone(),
            Self::Roce => {
                for port in &inventory.network_ports {
                    if port.link() == Link::Roce && port.addresses.is_empty() {
                        unused.push(port.name.as_str());
                    }
                }
                inventory.roce_ports()
            }
        };
        NodePorts {
            node,
            ports,
            unused,
        }
    }

    /// The ports as they were after a task.
    pub(super) fn ports_after(self, attempt: &Attempt) -> &[Port] {
        match self {
            Self::Infiniband => &attempt.ports,
            Self::Roce => &attempt.roce_ports,
        }
    }

    /// In a retest, the node's number of ports that the earlier run found no fault with.
    pub(super) fn accepted_count(self, spec: &BurnInSpec, node: &str) -> Option<usize> {
        let counts = match self {
            Self::Infiniband => &spec.accepted_port_counts,
            Self::Roce => &spec.accepted_roce_counts,
        };
        counts.get(node).map(|&count| count as usize)
    }

    pub(super) fn finding(self, node: &str) -> Finding {
        let (code, port, tools) = match self {
            Self::Infiniband => (
                Code::InfinibandPort,
                "An InfiniBand",
                "ibstat and perfquery",
            ),
            Self::Roce => (Code::RocePort, "A RoCE", "`rdma link` and ethtool"),
        };
        code.finding(
            Confidence::Likely,
            format!("{port} port is missing, down, slow or counting errors."),
            format!(
                "Check the adapter, its cable and the switch port, with lspci, {tools} on {node}."
            ),
        )
    }
}
