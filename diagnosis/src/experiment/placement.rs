//! Where and how one trial runs, and the tasks that make it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use fleet_proto::outcome::Card;
use fleet_proto::task::Work;
use fleet_proto::{Gpu, Inventory, Job, Outcome, Rendezvous, ReproduceSpec, Task, Trial};
use ipnet::IpNet;

use crate::attribution::factor;

/// One node's part of a trial.
#[derive(Clone)]
pub struct Share<'a> {
    /// The node.
    pub node: &'a Inventory,
    /// The cards that the job is shown there, in the order of their indexes.
    pub gpus: Vec<&'a Gpu>,
}

impl Share<'_> {
    fn devices(&self) -> impl Iterator<Item = String> {
        self.gpus.iter().map(|gpu| self.node.gpu_id(gpu.index))
    }
}

/// Where and how one trial runs.
#[derive(Clone)]
pub struct Placement<'a> {
    /// Its nodes, in the order of their ranks. There is at least one, and all have as many cards.
    pub shares: Vec<Share<'a>>,
    /// The value of each environment variable that the experiment varies.
    pub varied: BTreeMap<String, String>,
    /// Whether the cards are heated before the job starts.
    pub heat_first: bool,
    /// Whether the job runs under compute-sanitizer.
    pub sanitize: bool,
}

/// What trials must share for their times to be compared.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Likeness<'a> {
    shape: Shape,
    models: BTreeSet<&'a str>,
    varied: &'a BTreeMap<String, String>,
    heat_first: bool,
}

/// The size of a trial.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Shape {
    pub(super) nodes: usize,
    /// On each of them.
    pub(super) cards: usize,
}

impl Shape {
    /// The size that the user asked for.
    pub(super) fn full(spec: &ReproduceSpec) -> Self {
        Self {
            nodes: spec.trial_nodes.max(1) as usize,
            cards: spec.gpus.max(1) as usize,
        }
    }
}

impl<'a> Placement<'a> {
    /// The ids of its cards.
    pub fn devices(&self) -> Vec<String> {
        self.shares.iter().flat_map(Share::devices).collect()
    }

    /// The names of its nodes, in the order of their ranks.
    pub fn nodes(&self) -> impl Iterator<Item = &'a str> + Clone {
        self.shares.iter().map(|share| share.node.node.as_str())
    }

    /// Its cards, on all of its nodes.
    pub fn gpus(&self) -> impl Iterator<Item = &'a Gpu> {
        self.shares.iter().flat_map(|share| &share.gpus).copied()
    }

    pub(super) fn first_node(&self) -> &'a Inventory {
        self.shares[0].node
    }

    pub(super) fn shape(&self) -> Shape {
        Shape {
            nodes: self.shares.len(),
            cards: self.shares[0].gpus.len(),
        }
    }

    pub(super) fn likeness(&self) -> Likeness<'_> {
        Likeness {
            shape: self.shape(),
            models: self.gpus().map(|gpu| gpu.model.as_str()).collect(),
            varied: &self.varied,
            heat_first: self.heat_first,
        }
    }

    /// The same trial, under the sanitizer.
    pub(super) fn sanitized(&self) -> Self {
        Self {
            sanitize: true,
            heat_first: false,
            ..self.clone()
        }
    }

    /// A task for each node of the trial with that number, still without ids and limits.
    pub fn tasks(&self, spec: &ReproduceSpec, number: u32) -> Vec<Task> {
        let rendezvous = spec.is_wide().then(|| Rendezvous {
            nodes: self.nodes().map(String::from).collect(),
            master_address: self.master_address(),
        });
        let task = |share: &Share<'_>| {
            let trial = Trial {
                job: spec.job.clone(),
                number,
                gpus: share.gpus.iter().copied().cloned().collect(),
                varied: self.varied.clone(),
                heat_first: self.heat_first,
                sanitize: self.sanitize,
                timeout_ms: spec.timeout_ms,
                rendezvous: rendezvous.clone(),
                slow: spec.slow.clone(),
                ..Trial::default()
            };
            Task {
                node: share.node.node.clone(),
                devices: share.devices().collect(),
                work: Some(Work::Trial(trial)),
                ..Task::default()
            }
        };
        self.shares.iter().map(task).collect()
    }

    /// Where the other nodes can reach the first. Nodes' names need not resolve, so an address is
    /// better, and best is one in a subnet that they all have.
    fn master_address(&self) -> String {
        let first = self.first_node();
        let mut own = addresses_of(first);
        let mut of_others = Vec::new();
        let mut is_one_host = true;
        for share in &self.shares[1..] {
            let addresses = addresses_of(share.node);
            is_one_host &= share.node.boot_id == first.boot_id && addresses == own;
            of_others.push(addresses);
        }
        if is_one_host {
            return Ipv4Addr::LOCALHOST.to_string();
        }

        // An address that another node has too leads nowhere, as that of a link to the BMC.
        own.retain(|address| of_others.iter().all(|theirs| !theirs.contains(address)));
        let is_shared = |address: &&IpNet| {
            let reaches = |theirs: &IpNet| theirs.contains(&address.addr());
            of_others.iter().all(|theirs| theirs.iter().any(reaches))
        };
        match own.iter().find(is_shared).or(own.first()) {
            Some(address) => address.addr().to_string(),
            None => first.node.clone(),
        }
    }

    pub(super) fn shares_a_card_with(&self, other: &Placement<'_>) -> bool {
        let theirs = other.devices();
        self.devices().iter().any(|id| theirs.contains(id))
    }

    /// A run with this placement's factors, and no result.
    pub(super) fn outcome(&self, spec: &ReproduceSpec) -> Outcome {
        let gpu_count = self.gpus().count();
        let mut cards = Vec::new();
        for share in &self.shares {
            let own = share.gpus.iter();
            cards.extend(own.map(|gpu| self.card(share.node, gpu, gpu_count)));
        }
        Outcome {
            job: spec.job.as_ref().map(Job::name).unwrap_or_default(),
            cards,
            ..Outcome::default()
        }
    }

    fn card(&self, node: &Inventory, gpu: &Gpu, gpu_count: usize) -> Card {
        let mut card = node.outcome_card(Some(gpu));
        card.factors
            .insert(factor::GPUS.into(), gpu_count.to_string());
        if self.heat_first {
            card.factors.insert(factor::HEATED.into(), "yes".into());
        }
        for (variable, value) in &self.varied {
            let name = format!("{}{variable}", factor::VARIED_PREFIX);
            // In a table, an empty value would mean that there is none.
            let value = if value.is_empty() { "\"\"" } else { value };
            card.factors.insert(name, value.into());
        }
        card
    }
}

/// The addresses of a node's interfaces that are up, IPv4 first.
fn addresses_of(node: &Inventory) -> Vec<IpNet> {
    let ports = node.network_ports.iter();
    let mut addresses: Vec<IpNet> = ports
        .filter(|port| port.up && !port.is_rdma())
        .flat_map(|port| &port.addresses)
        .filter_map(|address| address.parse().ok())
        .collect();
    addresses.sort_by_key(|address| address.addr().is_ipv6());
    addresses
}

/// Every combination of the values of the varied variables.
pub(super) fn settings(spec: &ReproduceSpec) -> Vec<BTreeMap<String, String>> {
    let mut settings = vec![BTreeMap::new()];
    for variable in &spec.vary {
        let mut extended = Vec::new();
        for setting in &settings {
            for value in &variable.values {
                let mut setting = setting.clone();
                setting.insert(variable.name.clone(), value.clone());
                extended.push(setting);
            }
        }
        settings = extended;
    }
    settings
}

#[cfg(test)]
mod tests {
    use fleet_proto::NetworkPort;

    use super::*;

    /// Each of `nodes` is a node's addresses, with spaces between.
    fn master_address(nodes: &[&str]) -> String {
        let inventory = |(index, addresses): (usize, &&str)| Inventory {
            node: format!("n{index}"),
            boot_id: index.to_string(),
            network_ports: vec![NetworkPort {
                up: true,
                addresses: addresses.split_whitespace().map(Into::into).collect(),
                ..NetworkPort::default()
            }],
            ..Inventory::default()
        };
        let inventories: Vec<_> = nodes.iter().enumerate().map(inventory).collect();
        let share = |node| Share {
            node,
            gpus: Vec::new(),
        };
        let placement = Placement {
            shares: inventories.iter().map(share).collect(),
            varied: BTreeMap::new(),
            heat_first: false,
            sanitize: false,
        };
        placement.master_address()
    }

    #[test]
    fn the_first_node_is_reached_at_an_address_that_leads_to_it() {
        let in_one_subnet = ["10.9.0.1/24 10.1.0.1/24", "10.8.0.2/24 10.1.0.2/24"];
        assert_eq!(master_address(&in_one_subnet), "10.1.0.1");
        let routed = ["169.254.3.1/24 10.1.0.1/24", "169.254.3.1/24 10.2.0.1/24"];
        assert_eq!(master_address(&routed), "10.1.0.1");
        assert_eq!(master_address(&["fd00::1/64", "fd00::2/64"]), "fd00::1");
        assert_eq!(master_address(&["", ""]), "n0");
        assert_eq!(master_address(&["10.1.0.1/24"]), "127.0.0.1");
    }
}
