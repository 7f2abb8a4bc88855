//! What a finding about the network says, and what it tells the operator to do.

use std::collections::BTreeSet;

use fleet_proto::network_port::Link;
use fleet_proto::{ListenRange, text};

use crate::Code;
use crate::network::{Conclusion, NetworkTest, Port, PortIndex, Symptom};
use crate::rules::Case;
use crate::rules::wording::short_hostlist;

/// Traffic cannot tell the three parts of a link apart, but two swaps can.
const SWAPS: &str = "Traffic cannot tell the adapter from its cable or the switch's port. Move \
    the cable to another port of the switch and retest: if the fault goes, it was that port. \
    Otherwise change the cable: if it goes, it was the cable, and if it stays, the adapter.";
const NAME_THE_LEAVES: &str =
    "Give the topology with --topology or a `leaf` label, so that a switch can be named.";

/// What one conclusion is about.
pub(super) struct Subject<'a> {
    test: &'a NetworkTest<'a>,
    conclusion: &'a Conclusion,
    /// Its ports, or else those of the flows that it cites.
    ports: Vec<PortIndex>,
    listen: Option<ListenRange>,
}

impl<'a> Subject<'a> {
    pub fn new(case: &Case<'a>, conclusion: &'a Conclusion) -> Self {
        let test = case.network;
        let mut ports = conclusion.ports.clone();
        let cited = conclusion.flows.iter();
        ports.extend(cited.flat_map(|&flow| test.flows[flow].ports()));
        Self {
            test,
            conclusion,
            ports,
            listen: case
                .spec
                .network
                .as_ref()
                .and_then(|network| network.listen),
        }
    }

    fn ports(&self) -> impl Iterator<Item = &'a Port> {
        self.ports.iter().map(|&port| &self.test.layout.ports[port])
    }

    fn has_link(&self, link: Link) -> bool {
        self.ports().any(|port| port.facts.link() == link)
    }

    pub fn has_address(&self) -> bool {
        self.ports().take(1).any(|port| !port.address.is_empty())
    }

    fn nodes(&self) -> String {
        short_hostlist(self.ports().map(|port| port.id.node()))
    }

    /// The ports, as in "n2/eth1" or "6 ports of n[1-3]".
    fn names(&self) -> String {
        let ids: Vec<_> = self.ports().map(|port| &*port.id).collect();
        match ids[..] {
            [only] => only.into(),
            [first, second] => format!("{first} and {second}"),
            _ => format!("{} of {}", text::count(ids.len(), "port"), self.nodes()),
        }
    }

    fn rails(&self) -> String {
        let rails: BTreeSet<_> = self.ports().map(|port| port.rail).collect();
        let names = rails
            .iter()
            .map(|&rail| &*self.test.layout.rails[rail].name);
        text::shorten(&names.collect::<Vec<_>>().join(", "), 200)
    }

    fn leaves(&self) -> String {
        let names = self.conclusion.leaves.iter();
        short_hostlist(names.map(|&leaf| &self.test.layout.leaves[leaf]))
    }

    /// Tells a technician how to find the first port.
    fn whereabouts(&self) -> String {
        let Some(port) = self.ports().next() else {
            return String::new();
        };
        let mut parts = Vec::new();
        if !port.facts.pci_address.is_empty() {
            parts.push(format!("PCI {}", port.facts.pci_address));
        }
        if !port.facts.hardware_address.is_empty() {
            parts.push(port.facts.hardware_address.clone());
        }
        parts.extend(
            port.leaf
                .map(|leaf| format!("leaf {}", self.test.layout.leaves[leaf])),
        );
        if parts.is_empty() {
            return port.id.to_string();
        }
        format!("{} ({})", port.id, parts.join(", "))
    }

    /// What the flows did, to follow "Flows ...".
    fn what_flows_did(&self) -> &'static str {
        match self.conclusion.symptom {
            Symptom::WrongData => "delivered wrong data",
            Symptom::NoAnswer => "got no answer",
            Symptom::Lossy => "lost packets",
            Symptom::Blocked => "were kept out",
            Symptom::OnlySmallPackets => "carried small packets and no large ones",
            Symptom::Down => "could not run, for want of a link",
            Symptom::CountsErrors => "met errors of the link",
            _ => "were slow",
        }
    }

    /// The nodes that the first port was bad with.
    fn partners(&self) -> String {
        let Some(&port) = self.ports.first() else {
            return String::new();
        };
        let partners = self
            .test
            .flows_against(port)
            .map(|(flow, _)| flow.partner_of(port));
        short_hostlist(partners.map(|partner| self.test.layout.ports[partner].id.node()))
    }

    pub fn summary(&self) -> String {
        let names = self.names();
        let did = self.what_flows_did();
        if self.conclusion.ports.is_empty() {
            return self.summary_of_the_way_across();
        }
        match (self.conclusion.code, self.conclusion.symptom) {
            (Code::PortDown, _) => {
                format!("There is no link on {names}, and other nodes have one.")
            }
            (Code::PortCountsErrors, _) => {
                format!("The link of {names} dropped or counted errors while it carried traffic.")
            }
            (Code::PortSlow, Symptom::LowRate) => format!(
                "The link of {names} has agreed on a lower rate than that adapter has on most nodes."
            ),
            (Code::NodePortsFaulty, _) => format!(
                "Flows through {} of {} {did} alike, and other nodes' are sound.",
                text::count(self.ports.len(), "port"),
                self.nodes()
            ),
            (Code::FabricFaulty, _) if self.conclusion.leaves.is_empty() => {
                format!("On {}, flows through {names} {did} alike.", self.rails())
            }
            (Code::FabricFaulty, _) => format!(
                "On {}, flows through most ports of the leaf {} {did} alike.",
                self.rails(),
                self.leaves()
            ),
            (Code::FabricSlow, _) => self.summary_of_a_slow_fabric(),
            (Code::NetworkPathFaulty | Code::NetworkPathUnexplained, _) => {
                format!("Flows of {names} {did}, and no other flow shows which part is at fault.")
            }
            (Code::NetworkHostBound, _) => format!(
                "Flows through {names} were slow, but the hosts' cores set the pace, and not the link."
            ),
            (Code::GpuDirectFaulty, _) => format!(
                "Flows through {names} were clean from host memory, and not from GPU memory."
            ),
            (Code::NetworkMtu, Symptom::OddMtu) => format!(
                "The MTU of {names} differs from that of other ports on {}.",
                self.rails()
            ),
            (Code::NetworkBlocked | Code::NetworkMtu, _) => format!("Flows through {names} {did}."),
            _ => format!(
                "Flows through {names} {did} with {}, which are clean with other partners.",
                self.partners()
            ),
        }
    }

    fn summary_of_the_way_across(&self) -> String {
        let did = self.what_flows_did();
        let between = match self.conclusion.leaves.len() {
            0 => format!("between ports of {}", self.nodes()),
            1 => format!("between the leaf {} and other leaves", self.leaves()),
            _ => format!("between the leaves {}", self.leaves()),
        };
        format!(
            "On {}, flows {between} {did}. The ports themselves are clean with their neighbours.",
            self.rails()
        )
    }

    fn summary_of_a_slow_fabric(&self) -> String {
        let mut summary = format!("RDMA on {} is far slower than its links", self.rails());
        if let Some(&port) = self.ports.first()
            && let Some((flow, _)) = self.test.flows_of(port).next()
        {
            let rate = self.test.layout.ports[port].facts.mbit_per_s as f64 / 1000.0;
            summary += &format!(
                ": {} of {}",
                text::bit_rate(self.test.usual_gbit_per_s(flow)),
                text::bit_rate(rate)
            );
        }
        summary + &format!(". That holds for {} alike.", self.names())
    }

    pub fn next_step(&self) -> String {
        let nodes = self.nodes();
        let port = self.whereabouts();
        match self.conclusion.code {
            Code::PortCorruptsData => format!(
                "Keep jobs off {nodes}, and test its host with --devices host. A link has checksums, \
                 so suspect the adapter of {port} first. {SWAPS}"
            ),
            Code::PortUnreachable => {
                format!("Check the VLAN of the switch's port, and reseat the cable of {port}. {SWAPS}")
            }
            Code::PortSlow => format!(
                "Check the PCIe link of {port} with `lspci -vv`, and reseat its cable. {SWAPS}"
            ),
            Code::NodePortsFaulty => format!(
                "Change no cable. On {nodes}, check the adapters' PCIe links with `lspci -vv`, their \
                 firmware and their settings, and test the host with --devices host."
            ),
            Code::NetworkPathFaulty | Code::NetworkPathUnexplained => self.how_to_narrow_down(),
            Code::NetworkHostBound => {
                format!("Stop other work on {nodes}, or give its agent more cores, and test again.")
            }
            Code::GpuDirectFaulty => format!(
                "On {nodes}, check that ACS and the IOMMU allow peer traffic, and the PCIe links of \
                 the GPU and the adapter. Then test the cards with --devices gpu."
            ),
            Code::UplinkFaulty => format!(
                "Replace nothing in the nodes. Check the state, the rate and the error counters of \
                 the uplinks of {}.",
                self.leaves()
            ),
            Code::FabricFaulty if self.conclusion.leaves.is_empty() => format!(
                "Replace nothing in the nodes. Check the switch and the settings that {nodes} share."
            ),
            Code::FabricFaulty => format!(
                "Replace nothing in the nodes. Check the switch {} and its settings.",
                self.leaves()
            ),
            Code::FabricSlow => "Replace nothing. Check what all nodes share: the width and \
                generation of the adapters' PCIe slots, the MTU, the IOMMU, and flow control on the \
                switches."
                .into(),
            Code::NetworkBlocked => self.how_to_unblock(),
            Code::NetworkMtu => self.how_to_mend_the_mtu(),
            _ => format!("Reseat the cable of {port}. {SWAPS}"),
        }
    }

    fn how_to_narrow_down(&self) -> String {
        let has_topology = self.ports().any(|port| port.leaf.is_some());
        if !self.conclusion.ports.is_empty() {
            "Replace nothing yet. Test again with more nodes and a longer --duration, so that each \
             port meets sound partners. With no third node, swap the two cables, and then each \
             adapter."
                .into()
        } else if has_topology {
            "Replace nothing in the nodes. Check the links between the switches on that way.".into()
        } else {
            format!(
                "Replace nothing in the nodes. Check the links between switches. {NAME_THE_LEAVES}"
            )
        }
    }

    fn how_to_unblock(&self) -> String {
        let mut steps = Vec::new();
        if self.has_link(Link::Ip) {
            let range = match self.listen {
                Some(range) => format!("TCP ports {range}"),
                None => format!("the agents' TCP ports ({} unless set)", ListenRange::USUAL),
            };
            steps.push(format!(
                "Let the other nodes reach {range} through the firewall, or choose open ones with \
                 --listen-ports. If there is no firewall, check the routes, what the evidence says \
                 of ARP, and that each cable is in the switch of its own rail."
            ));
        }
        if self.has_link(Link::Roce) {
            steps.push(
                "For RoCE, let UDP port 4791 through, and check the GIDs, the VLAN and the routes."
                    .into(),
            );
        }
        if self.has_link(Link::Infiniband) {
            steps.push(
                "For InfiniBand, check that ports of one name are on one fabric and in one partition. \
                 Leave out with --ports any that only manage a node's NVLink switches."
                    .into(),
            );
        }
        steps.join(" ")
    }

    fn how_to_mend_the_mtu(&self) -> String {
        let usual = self.ports.first().and_then(|&port| {
            let rail = self.test.layout.rail_of(port);
            self.test.settings_of(rail).mtu
        });
        let is_one_rail = self
            .ports()
            .map(|port| port.rail)
            .collect::<BTreeSet<_>>()
            .len()
            == 1;
        match usual {
            Some(mtu) if self.conclusion.symptom == Symptom::OddMtu && is_one_rail => format!(
                "On {}, set the MTU to {mtu} with `ip link set NAME mtu {mtu}`, and in its network \
                 settings.",
                self.nodes()
            ),
            _ => "Give every port of a rail one MTU, and every switch on the way at least that. \
                  `ping -M do -s SIZE` shows what gets through."
                .into(),
        }
    }
}
