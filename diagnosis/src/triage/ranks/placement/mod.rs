//! Joins what all logs say of where each rank ran: its node, and its card.

mod claims;
mod clues;
mod file_names;
mod neighbours;

use std::collections::{BTreeMap, BTreeSet};

use fleet_proto::{Log, RankPlace, Ranks};

use self::claims::Claims;
use crate::triage::suggested_experiment::Width;

/// The card of one process.
#[derive(Clone, PartialEq)]
struct Card {
    gpu: Option<u32>,
    cuda_device: Option<u32>,
    pci_address: String,
}

/// Where the ranks of a job ran.
#[derive(Default)]
pub(super) struct Placement {
    /// The number of ranks. Where no line gives it, it is one more than the highest rank seen.
    pub(super) world_size: u32,
    pub(super) is_size_stated: bool,
    /// A task of srun or mpirun is a rank, and no launcher of several.
    tasks_are_ranks: bool,
    nodes: BTreeSet<String>,
    node_by_address: Claims<String, String>,
    node_by_rank: Claims<u32, String>,
    address_by_rank: Claims<u32, String>,
    node_by_task: Claims<u32, String>,
    rank_by_process: Claims<(String, u32), u32>,
    rank_by_local_rank: Claims<(String, u32), u32>,
    rank_by_card: Claims<(String, String), u32>,
    /// By the index of the log and the pid, for a launcher's lines, which name no host.
    rank_by_pid_in_log: Claims<(usize, u32), u32>,
    card_by_process: Claims<(String, u32), Card>,
    card_by_rank: Claims<u32, Card>,
    /// The node that wrote each log, where it was one node.
    node_by_log: Vec<Option<String>>,
}

fn facts_in(logs: &[Log]) -> impl Iterator<Item = (usize, &Ranks)> {
    let numbered = logs.iter().enumerate();
    numbered.filter_map(|(index, log)| Some((index, log.ranks.as_ref()?)))
}

fn places_in(logs: &[Log]) -> impl Iterator<Item = (usize, &RankPlace)> {
    facts_in(logs).flat_map(|(index, facts)| facts.places.iter().map(move |place| (index, place)))
}

/// The global ranks that have a line or a dump in the log.
fn ranks_in(log: &Log) -> impl Iterator<Item = u32> {
    let facts = log.ranks.iter();
    let places = facts.clone().flat_map(|facts| &facts.places);
    let positions = facts.flat_map(|facts| &facts.positions);
    let of_places = places.filter(|place| place.communicator_size == 0);
    let of_clues = log.clues.iter().filter_map(|clue| clue.rank);
    of_places
        .filter_map(|place| place.rank)
        .chain(positions.map(|position| position.rank))
        .chain(of_clues)
        .chain(Ranks::named_in(&log.name))
        .filter(|&rank| rank < Ranks::MOST)
}

/// Whether a node is known only by its IP address.
pub(in crate::triage) fn is_address(node: &str) -> bool {
    node.parse::<std::net::IpAddr>().is_ok()
}

impl Placement {
    pub(super) fn of(logs: &[Log]) -> Self {
        let mut placement = Self::default();
        placement.learn_size(logs);
        placement.learn_nodes(logs);
        for (_, place) in places_in(logs) {
            placement.learn_process(place);
        }
        for (log, place) in places_in(logs) {
            placement.learn_rank(log, place);
        }
        placement.learn_logs(logs);
        placement.fill_nodes_of_launchers(logs);
        placement.fill_nodes_of_logs(logs);
        placement
    }

    fn learn_size(&mut self, logs: &[Log]) {
        let stated = facts_in(logs).map(|(_, facts)| facts.world_size);
        let of_communicators = places_in(logs).map(|(_, place)| place.communicator_size);
        let stated = stated.chain(of_communicators).max().unwrap_or(0);
        let seen = logs
            .iter()
            .flat_map(ranks_in)
            .max()
            .map_or(0, |rank| rank + 1);
        self.world_size = stated.max(seen).min(Ranks::MOST);
        self.is_size_stated = stated >= seen && stated > 0;

        let clues = logs.iter().flat_map(|log| &log.clues);
        let mut tasks = clues
            .map(|clue| clue.task)
            .chain(places_in(logs).map(|(_, place)| place.task));
        let has_launcher = facts_in(logs).any(|(_, facts)| facts.has_launcher);
        self.tasks_are_ranks = !has_launcher && tasks.any(|task| task.is_some_and(|task| task > 0));
    }

    fn learn_nodes(&mut self, logs: &[Log]) {
        let of_clues = logs
            .iter()
            .flat_map(|log| &log.clues)
            .map(|clue| &clue.node);
        let of_places = places_in(logs).map(|(_, place)| &place.node);
        for node in of_clues.chain(of_places) {
            if !node.is_empty() && !self.nodes.contains(node) {
                self.nodes.insert(node.clone());
            }
        }
        for (address, node) in facts_in(logs).flat_map(|(_, facts)| &facts.node_by_address) {
            self.nodes.insert(node.clone());
            self.node_by_address.add(address.clone(), node.clone());
        }
    }

    /// One name for a node that logs give by its address, or with and without its domain.
    pub(super) fn node_name<'a>(&'a self, name: &'a str) -> &'a str {
        if let Some(node) = self.node_by_address.get(&name.to_owned()) {
            return node;
        }
        match name.split_once('.') {
            Some((short, _)) if self.nodes.contains(short) => short,
            _ => name,
        }
    }

    fn learn_process(&mut self, place: &RankPlace) {
        let node = self.node_name(&place.node).to_owned();
        if node.is_empty() {
            return;
        }
        if let Some(task) = place.task {
            self.node_by_task.add(task, node.clone());
        }
        // RAS knows no address of the card, and must not dispute NCCL's start-up lines.
        if let (Some(pid), Some(card)) = (place.pid, Card::of(place))
            && !card.pci_address.is_empty()
        {
            self.card_by_process.add((node, pid), card);
        }
    }

    /// The global rank that a place gives by itself.
    fn stated_rank(&self, place: &RankPlace) -> Option<u32> {
        let is_global = place.communicator_size == 0 || place.communicator_size == self.world_size;
        let of_task = place.task.filter(|_| self.tasks_are_ranks);
        place.rank.filter(|_| is_global).or(of_task)
    }

    fn learn_rank(&mut self, log: usize, place: &RankPlace) {
        let Some(rank) = self.stated_rank(place) else {
            return;
        };
        if let Some(pid) = place.pid {
            self.rank_by_pid_in_log.add((log, pid), rank);
        }
        let of_task = place.task.and_then(|task| self.node_by_task.get(&task));
        let node = match self.node_name(&place.node) {
            "" => of_task.cloned(),
            node => Some(node.to_owned()),
        };
        let Some(node) = node else {
            return;
        };
        // An address that no log explains must not dispute the node's name.
        if is_address(&node) {
            self.address_by_rank.add(rank, node.clone());
        } else {
            self.node_by_rank.add(rank, node.clone());
        }
        if let Some(local_rank) = place.local_rank {
            self.rank_by_local_rank
                .add((node.clone(), local_rank), rank);
        }
        let Some(pid) = place.pid else {
            return;
        };
        let process = (node.clone(), pid);
        let of_process = self.card_by_process.get(&process).cloned();
        if let Some(card) = of_process.or(Card::of(place)) {
            self.rank_by_card
                .add((node, card.pci_address.clone()), rank);
            self.card_by_rank.add(rank, card);
        }
        self.rank_by_process.add(process, rank);
    }

    /// Where each node has a log of its own, the ranks in that log ran on that node.
    fn learn_logs(&mut self, logs: &[Log]) {
        let stated: Vec<_> = logs.iter().map(|log| self.only_node_in(log)).collect();
        self.node_by_log = file_names::nodes_of(logs, stated, &self.nodes);
        for (index, log) in logs.iter().enumerate() {
            let Some(node) = self.node_by_log[index].clone() else {
                continue;
            };
            let is_elsewhere = |rank| self.node_of(rank).is_some_and(|known| known != node);
            if ranks_in(log).any(is_elsewhere) {
                self.node_by_log[index] = None;
                continue;
            }
            for rank in ranks_in(log) {
                self.node_by_rank.add(rank, node.clone());
            }
        }
    }

    fn only_node_in(&self, log: &Log) -> Option<String> {
        let places = log.ranks.iter().flat_map(|facts| &facts.places);
        // srun speaks of all nodes, and most often of only one.
        let of_ranks = places.filter(|place| place.rank.is_some() && !place.node.is_empty());
        let mut nodes = of_ranks.map(|place| self.node_name(&place.node));
        let first = nodes.next()?;
        nodes.all(|node| node == first).then(|| first.into())
    }

    pub(super) fn node_of(&self, rank: u32) -> Option<&str> {
        let node = self.node_by_rank.get(&rank);
        node.or(self.address_by_rank.get(&rank)).map(String::as_str)
    }

    /// The job's width, if the logs give its size and the name of every rank's node.
    pub(super) fn width(&self) -> Option<Width> {
        if !self.is_size_stated {
            return None;
        }
        let mut cards_by_node = BTreeMap::<_, usize>::new();
        for rank in 0..self.world_size {
            let node = self.node_by_rank.get(&rank)?;
            let has_card = self.card_by_rank.get(&rank).is_some();
            *cards_by_node.entry(node).or_default() += usize::from(has_card);
        }
        Some(Width {
            nodes: cards_by_node.len(),
            cards_a_node: cards_by_node.into_values().max()?,
        })
    }

    pub(super) fn node_of_log(&self, log: usize) -> Option<&str> {
        self.node_by_log.get(log)?.as_deref()
    }

    /// The global rank of a process that a log gives in any way.
    pub(super) fn rank_of(&self, place: &RankPlace) -> Option<u32> {
        self.stated_rank(place).or_else(|| {
            let process = (self.node_name(&place.node).to_owned(), place.pid?);
            self.rank_by_process.get(&process).copied()
        })
    }
}

impl Card {
    fn of(place: &RankPlace) -> Option<Self> {
        let is_known = place.gpu.is_some() || !place.pci_address.is_empty();
        is_known.then(|| Self {
            gpu: place.gpu,
            cuda_device: place.cuda_device,
            pci_address: place.pci_address.clone(),
        })
    }
}
