//! What a run has learnt of one node: its inventory, its attempts, and the links between its cards.

use fleet_proto::ending::Kind;
use fleet_proto::ids::DeviceId;
use fleet_proto::stress::Purpose;
use fleet_proto::{BurnInSpec, Capability, Driver, Ending, Gpu, Health, Inventory, Task};

use super::Target;
use crate::{Attempt, LinkSummary};

/// An attempt is large, and a fleet has many nodes with few each. Below this, no room is kept
/// spare.
const FEW_ATTEMPTS: usize = 16;

/// One node's part of a run.
#[derive(Default)]
pub struct NodeEvidence {
    /// The survey's, or else the last one known. A node that never joined has only its name.
    pub inventory: Inventory,
    /// Whether the inventory was taken in this run.
    pub surveyed: bool,
    /// Its tasks with their results, oldest first.
    pub attempts: Vec<Attempt>,
    /// Tests of links with nothing to tell but their speed. Kept whole, they would be most of a
    /// run's memory.
    pub plain_links: Vec<LinkSummary>,
}

/// The link between two cards, with its first test and any retest.
pub struct Link<'t, 'a> {
    /// The card that makes the copies, and the other one.
    pub ends: [&'t Target<'a>; 2],
    /// Its tests, oldest first.
    pub attempts: Vec<&'a Attempt>,
}

impl Link<'_, '_> {
    /// Which end a card is, 0 or 1, if it is one.
    pub(crate) fn place_of(&self, card: &Target<'_>) -> Option<u32> {
        let position = self.ends.iter().position(|end| end.id == card.id)?;
        Some(position as u32)
    }
}

/// Whether it is a link's first test, and nothing at all happened in it.
fn is_plain_link(attempt: &Attempt, inventory: &Inventory) -> bool {
    let counters: [fn(&Health) -> Option<u64>; 5] = [
        |health| health.ecc_corrected,
        |health| health.ecc_uncorrected,
        |health| health.pcie_replays,
        |health| health.nvlink_errors,
        |health| health.nvlink_crc_errors,
    ];
    attempt.is_of_link()
        && attempt.purpose() == Some(Purpose::First)
        && attempt.is_clean()
        && attempt.clues.is_empty()
        && attempt.far_end.is_none()
        && (attempt.ports.is_empty() || attempt.ports == inventory.ports)
        && (attempt.roce_ports.is_empty() || attempt.roce_ports == inventory.roce_ports())
        && counters
            .into_iter()
            .all(|counter| attempt.rise(counter).unwrap_or(0) == 0)
}

fn shows_a_fault(attempt: &Attempt) -> bool {
    let has_lost_data = attempt.rise(|health| health.ecc_uncorrected).unwrap_or(0) > 0;
    let kind = attempt.ending.as_ref().map(Ending::kind);
    attempt.trouble().is_some()
        || has_lost_data
        || matches!(kind, Some(Kind::TooHot | Kind::WentDown | Kind::Silent))
        || attempt.clues.iter().any(|clue| clue.xid().is_some())
}

impl NodeEvidence {
    pub(super) fn add_attempt(&mut self, task: Task) {
        if task.is_survey() && self.was_interrupted() {
            self.start_again();
        }
        self.shrink_plain_links();
        let attempt = Attempt {
            task,
            ..Attempt::default()
        };
        if attempt
            .task
            .stress()
            .is_some_and(|stress| stress.second_try)
        {
            self.supersede_first_try(&attempt);
        }
        if self.attempts.len() < FEW_ATTEMPTS {
            self.attempts.reserve_exact(1);
        }
        self.attempts.push(attempt);
    }

    /// Forgets a test that had to give way, and had found nothing.
    fn start_again(&mut self) {
        self.attempts.clear();
        self.plain_links.clear();
        self.surveyed = false;
    }

    /// Gives back the memory that its finished tests no longer need.
    pub fn compact(&mut self) {
        self.shrink_plain_links();
        for attempt in &mut self.attempts {
            attempt.drop_unchanged_ports(&self.inventory);
        }
        self.attempts.shrink_to_fit();
        self.plain_links.shrink_to_fit();
    }

    fn shrink_plain_links(&mut self) {
        let inventory = &self.inventory;
        for attempt in self
            .attempts
            .extract_if(.., |attempt| is_plain_link(attempt, inventory))
        {
            self.plain_links.extend(attempt.link_summary());
        }
    }

    fn supersede_first_try(&mut self, second: &Attempt) {
        for attempt in &mut self.attempts {
            if attempt.wants_second_try()
                && attempt.subject() == second.subject()
                && attempt.purpose() == second.purpose()
            {
                attempt.is_superseded = true;
            }
        }
    }

    /// The node keeps its name, whatever the survey says.
    pub(super) fn take_survey(&mut self, inventory: &Inventory) {
        if inventory.has_too_many_cards() {
            return;
        }
        let node = self.inventory.node.clone();
        self.inventory = Inventory {
            node,
            ..inventory.clone()
        };
        self.surveyed = true;
    }

    /// The name that its agent gives.
    pub fn name(&self) -> &str {
        &self.inventory.node
    }

    /// Whether it is in the run only because `--expect-nodes` names it.
    pub fn never_joined(&self) -> bool {
        self.inventory.host.is_none()
    }

    /// An installed driver that does not work, where the bus cannot say whether there are cards.
    pub(crate) fn blinding_driver(&self) -> Option<&Driver> {
        let driver = self.inventory.driver_problem()?;
        let is_bus_unreadable = !self.inventory.pci_problem.is_empty();
        (is_bus_unreadable && !driver.absent).then_some(driver)
    }

    /// Whether the driver called one of its cards unreachable, at the survey or in a test.
    pub fn has_lost_a_card(&self) -> bool {
        let at_survey = self
            .inventory
            .gpus
            .iter()
            .filter_map(|gpu| gpu.obstacle.as_ref());
        let in_a_test = self
            .attempts
            .iter()
            .filter_map(|attempt| attempt.ending.as_ref());
        at_survey
            .chain(in_a_test)
            .any(|ending| ending.kind() == Kind::CardLost)
    }

    /// Whether it dropped out during a task. Its load may be what took it away, so it gets no more.
    pub fn went_away(&self) -> bool {
        let mut endings = self
            .attempts
            .iter()
            .filter_map(|attempt| attempt.ending.as_ref());
        endings.any(Ending::is_of_lost_node)
    }

    /// Whether the run has seen a sign of a fault on it, which no job should meet.
    pub fn is_in_doubt(&self) -> bool {
        // An inventory from before the run says nothing of what the run has seen.
        let has_lost_a_card = self.surveyed && self.has_lost_a_card();
        has_lost_a_card || self.attempts.iter().any(shows_a_fault)
    }

    /// Whether other work or a lost connection cut its test short, with nothing found so far.
    pub fn was_interrupted(&self) -> bool {
        let was_stopped = |attempt: &Attempt| {
            let kind = attempt.ending.as_ref().map(Ending::kind);
            matches!(kind, Some(Kind::Busy | Kind::Cancelled | Kind::Unreachable))
        };
        let was_found_busy = self.surveyed && self.inventory.busy_card().is_some();
        (was_found_busy || self.attempts.iter().any(was_stopped)) && !self.is_in_doubt()
    }

    /// Why the node is not to be loaded, if the survey found a job on one of its cards.
    pub(crate) fn busy(&self) -> Option<Ending> {
        let gpu = self.inventory.busy_card()?;
        let why = &gpu.obstacle.as_ref()?.detail;
        Some(Ending::new(
            Kind::Busy,
            format!("gpu{} is busy: {why}", gpu.index),
        ))
    }

    /// Whether its ports may be loaded. A job on any of its cards needs them too.
    pub fn can_send_traffic(&self) -> bool {
        self.surveyed
            && self.inventory.can(Capability::Traffic)
            && self.inventory.busy_card().is_none()
            && !self.went_away()
    }

    /// The links between those of its cards that passed their first test, without the plain ones.
    /// `targets` are the node's own.
    pub fn links<'t, 'a>(&'a self, targets: &'t [Target<'a>]) -> Vec<Link<'t, 'a>> {
        let has_passed = |target: &&Target<'a>| {
            target.gpu.is_some()
                && target
                    .attempt(Purpose::First)
                    .is_some_and(Attempt::is_clean)
        };
        let cards: Vec<_> = targets.iter().filter(has_passed).collect();

        let mut links = Vec::new();
        for (position, &near) in cards.iter().enumerate() {
            for &far in &cards[position + 1..] {
                let is_this_link = |link: &LinkSummary| link.ends.iter().eq([&near.id, &far.id]);
                if self.plain_links.iter().any(is_this_link) {
                    continue;
                }
                let is_its_test = |attempt: &&Attempt| {
                    attempt.is_of_link()
                        && !attempt.is_superseded
                        && attempt.task.devices.iter().eq([&near.id, &far.id])
                };
                let attempts = self.attempts.iter().filter(is_its_test).collect();
                links.push(Link {
                    ends: [near, far],
                    attempts,
                });
            }
        }
        links
    }

    /// Whether any of its tasks has not ended.
    pub fn is_working(&self) -> bool {
        // The newest attempts are the likeliest to be open.
        self.attempts
            .iter()
            .rev()
            .any(|attempt| attempt.ending.is_none())
    }

    /// The attempts that have not ended.
    pub fn open_attempts(&self) -> impl Iterator<Item = &Attempt> {
        self.attempts
            .iter()
            .filter(|attempt| attempt.ending.is_none())
    }

    /// Those of its devices that `spec` takes: the cards, and then the host.
    pub fn targets(&self, spec: &BurnInSpec) -> Vec<Target<'_>> {
        let node_is_busy = self.busy();
        let cards = if spec.gpus { self.cards() } else { Vec::new() };

        let mut targets = Vec::new();
        for gpu in cards {
            let obstacle = match &gpu.obstacle {
                own if spec.share_node => own.clone(),
                Some(own) if own.kind() != Kind::Busy => Some(own.clone()),
                _ => node_is_busy.clone(),
            };
            targets.push(self.target(DeviceId::gpu(self.name(), gpu.index), Some(gpu), obstacle));
        }
        let has_host_tests = spec.tests.iter().any(|plan| plan.test().applies_to_host());
        // The host stands in for a node of which nothing is known.
        if self.never_joined() || (spec.host && has_host_tests) {
            // The job on a busy card needs its host too.
            targets.push(self.target(DeviceId::host(self.name()), None, node_is_busy));
        }
        targets.retain(|target| {
            let uuid = target.gpu.as_ref().map_or("", |gpu| &gpu.uuid);
            spec.takes(&target.id, uuid)
        });
        targets
    }

    fn target(&self, id: DeviceId, gpu: Option<Gpu>, obstacle: Option<Ending>) -> Target<'_> {
        // An obstacle from before the run may be gone by now.
        let obstacle = if self.surveyed { obstacle } else { None };
        Target {
            id,
            node: self,
            gpu,
            obstacle,
        }
    }

    /// With no driver, the cards are those on the bus, numbered as the driver would.
    fn cards(&self) -> Vec<Gpu> {
        let Some(driver) = self.inventory.driver_problem() else {
            return self.inventory.gpus.clone();
        };
        let obstacle = Ending::new(Kind::Setup, &driver.problem).with_remedy(&driver.remedy);
        let numbered = (0..).zip(&self.inventory.pci_cards);
        numbered
            .map(|(index, card)| Gpu {
                index,
                pci_address: card.address.clone(),
                obstacle: Some(obstacle.clone()),
                ..Gpu::default()
            })
            .collect()
    }
}
