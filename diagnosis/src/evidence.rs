//! All that is known about one run. The planner and the rules read the same fold.

use std::collections::BTreeMap;

use fleet_proto::ending::Kind;
use fleet_proto::observation::Fact;
use fleet_proto::stress::Purpose;
use fleet_proto::{
    BurnInSpec, Ending, Gpu, Health, Inventory, Observation, PciCard, Task, Test, ids,
};

use crate::{Attempt, LinkResult};

#[derive(Default)]
pub struct Evidence {
    pub nodes: BTreeMap<String, NodeEvidence>,
}

#[derive(Default)]
pub struct NodeEvidence {
    /// The survey's, or else the last one known. A node that never joined has only its name.
    pub inventory: Inventory,
    pub surveyed: bool,
    pub attempts: Vec<Attempt>,
    /// Tests of links with nothing to tell but their speed. Kept whole, they would be most of a run's memory.
    pub plain_links: Vec<LinkResult>,
}

/// A device in a run's scope.
pub struct Target<'a> {
    pub id: String,
    pub node: &'a NodeEvidence,
    /// `None` for the host.
    pub gpu: Option<Gpu>,
    /// Why the survey ruled a test out.
    pub obstacle: Option<Ending>,
}

/// The link between two cards, with its first test and any retest.
pub struct Link<'t, 'a> {
    pub ends: [&'t Target<'a>; 2],
    pub attempts: Vec<&'a Attempt>,
}

fn is_plain_link(attempt: &Attempt, ports: &[fleet_proto::Port]) -> bool {
    let counters: [fn(&Health) -> Option<u64>; 5] = [
        |it| it.ecc_corrected,
        |it| it.ecc_uncorrected,
        |it| it.pcie_replays,
        |it| it.nvlink_errors,
        |it| it.nvlink_crc_errors,
    ];
    attempt.is_of_link()
        && attempt.purpose() == Some(Purpose::First)
        && attempt.is_clean()
        && attempt.clues.is_empty()
        && attempt.far_end.is_none()
        && (attempt.ports.is_empty() || attempt.ports == ports)
        && counters
            .into_iter()
            .all(|counter| attempt.rise(counter).unwrap_or(0) == 0)
}

fn is_unnamed(sample: &fleet_proto::Miscompare) -> bool {
    sample.site() == fleet_proto::miscompare::Site::Compute && sample.part() == Test::Unspecified
}

impl Evidence {
    pub fn new(inventories: impl IntoIterator<Item = Inventory>) -> Self {
        let node = |inventory: Inventory| {
            (
                inventory.node.clone(),
                NodeEvidence {
                    inventory,
                    ..NodeEvidence::default()
                },
            )
        };
        Self {
            nodes: inventories.into_iter().map(node).collect(),
        }
    }

    pub fn add_task(&mut self, task: Task) {
        if let Some(node) = self.nodes.get_mut(&task.node) {
            let plain = node
                .attempts
                .extract_if(.., |attempt| is_plain_link(attempt, &node.inventory.ports));
            node.plain_links
                .extend(plain.map(|attempt| crate::device::link(&attempt)));
            if let Some(second) = task.stress().filter(|stress| stress.second_try) {
                let is_first_try = |it: &&mut Attempt| {
                    it.wants_second_try()
                        && it.task.devices == task.devices
                        && it.purpose() == Some(second.purpose())
                };
                node.attempts
                    .iter_mut()
                    .filter(is_first_try)
                    .for_each(|it| it.is_superseded = true);
            }
            node.attempts.push(Attempt {
                task,
                ..Attempt::default()
            });
            // An attempt is large, and a fleet has many nodes with few each.
            if node.attempts.len() < 16 {
                node.attempts.shrink_to_fit();
            }
        }
    }

    /// Returns the attempt that it belongs to. A node speaks only of its own tasks, and only until they end.
    pub fn observe(&mut self, node: &str, observation: &Observation) -> Option<&Attempt> {
        let evidence = self.nodes.get_mut(node)?;
        let fact = observation.fact.as_ref()?;
        let attempt = evidence
            .attempts
            .iter_mut()
            .find(|attempt| attempt.task.id == observation.task && attempt.ending.is_none())?;
        if let Fact::Inventory(inventory) = fact
            && !inventory.has_too_many_cards()
        {
            evidence.inventory = Inventory {
                node: node.into(),
                ..inventory.clone()
            };
            evidence.surveyed = true;
        }
        attempt.observe(fact, observation.unix_ms);
        Some(attempt)
    }

    pub fn targets<'a>(&'a self, spec: &'a BurnInSpec) -> impl Iterator<Item = Target<'a>> {
        self.nodes.values().flat_map(|node| node.targets(spec))
    }
}

impl NodeEvidence {
    pub fn name(&self) -> &str {
        &self.inventory.node
    }

    pub fn never_joined(&self) -> bool {
        self.inventory.host.is_none()
    }

    /// An installed driver that does not work, where the bus cannot say whether there are cards.
    pub(crate) fn blinding_driver(&self) -> Option<&fleet_proto::Driver> {
        self.inventory
            .driver_problem()
            .filter(|driver| !driver.absent && !self.inventory.pci_problem.is_empty())
    }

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

    /// Its load may be what took it away, so it gets no more.
    pub fn went_away(&self) -> bool {
        self.attempts.iter().any(|attempt| {
            [Kind::WentDown, Kind::Unreachable, Kind::Silent]
                .into_iter()
                .any(|kind| attempt.ended(kind).is_some())
        })
    }

    /// Those between its cards that passed their first test, but for the plain ones. `targets` are its own.
    pub fn links<'t, 'a>(&'a self, targets: &'t [Target<'a>]) -> Vec<Link<'t, 'a>> {
        let cards: Vec<_> = targets
            .iter()
            .filter(|it| {
                it.gpu.is_some() && it.attempt(Purpose::First).is_some_and(Attempt::is_clean)
            })
            .collect();
        let link = |ends: [&'t Target<'a>; 2]| {
            let attempts = self
                .attempts
                .iter()
                .filter(|it| it.is_of_link() && !it.is_superseded)
                .filter(|it| it.task.devices.iter().eq(ends.map(|end| &end.id)))
                .collect();
            Link { ends, attempts }
        };
        let is_open = |ends: &[&Target<'_>; 2]| {
            self.plain_links
                .iter()
                .all(|it| it.devices.iter().ne(ends.map(|end| &end.id)))
        };
        (0..cards.len())
            .flat_map(|first| {
                cards[first + 1..]
                    .iter()
                    .map(|&second| [cards[first], second])
                    .filter(is_open)
                    .map(link)
                    .collect::<Vec<_>>()
            })
            .collect()
    }

    /// The newest attempts are the likeliest to be open.
    pub fn is_working(&self) -> bool {
        self.attempts
            .iter()
            .rev()
            .any(|attempt| attempt.ending.is_none())
    }

    pub fn open_attempts(&self) -> impl Iterator<Item = &Attempt> {
        self.attempts
            .iter()
            .filter(|attempt| attempt.ending.is_none())
    }

    pub fn targets(&self, spec: &BurnInSpec) -> Vec<Target<'_>> {
        let inventory = &self.inventory;
        let busy = inventory.busy_card().map(|gpu| {
            let why = gpu
                .obstacle
                .as_ref()
                .map_or("", |obstacle| &obstacle.detail);
            Ending::new(Kind::Busy, format!("gpu{} is busy: {why}", gpu.index))
        });
        let target = |id, gpu, obstacle: Option<Ending>| Target {
            id,
            node: self,
            gpu,
            obstacle: obstacle.filter(|_| self.surveyed),
        };

        let mut targets = Vec::new();
        for gpu in self.cards().into_iter().filter(|_| spec.gpus) {
            let own = gpu.obstacle.clone();
            let obstacle = if spec.share_node {
                own
            } else {
                own.filter(|own| own.kind() != Kind::Busy).or(busy.clone())
            };
            targets.push(target(inventory.gpu_id(gpu.index), Some(gpu), obstacle));
        }
        // The host stands in for a node of which nothing is known. A busy card's job needs its host too.
        if self.never_joined()
            || (spec.host && spec.tests.iter().any(|plan| plan.test().applies_to_host()))
        {
            targets.push(target(ids::host(self.name()), None, busy));
        }
        targets.retain(|it| spec.takes(&it.id, it.gpu.as_ref().map_or("", |gpu| &gpu.uuid)));
        targets
    }

    /// With no driver, the cards are those on the bus, numbered as the driver would.
    fn cards(&self) -> Vec<Gpu> {
        let Some(driver) = self.inventory.driver_problem() else {
            return self.inventory.gpus.clone();
        };
        let obstacle = Ending::new(Kind::Setup, &driver.problem).with_remedy(&driver.remedy);
        let card = |(index, card): (u32, &fleet_proto::PciCard)| Gpu {
            index,
            pci_address: card.address.clone(),
            obstacle: Some(obstacle.clone()),
            ..Gpu::default()
        };
        (0..).zip(&self.inventory.pci_cards).map(card).collect()
    }
}

impl<'a> Target<'a> {
    pub fn attempts(&self) -> impl Iterator<Item = &'a Attempt> {
        self.node.attempts.iter().filter(|attempt| {
            attempt.task.device() == self.id && !attempt.is_of_link() && !attempt.is_superseded
        })
    }

    pub fn attempt(&self, purpose: Purpose) -> Option<&'a Attempt> {
        self.attempts()
            .find(|attempt| attempt.purpose() == Some(purpose))
    }

    pub fn ended(&self, kind: Kind) -> Option<&'a Ending> {
        self.attempts()
            .find_map(|attempt| attempt.ended(kind))
            .or(self.own_obstacle(kind))
    }

    fn own_obstacle(&self, kind: Kind) -> Option<&'a Ending> {
        let index = self.gpu.as_ref().filter(|_| self.node.surveyed)?.index;
        self.node
            .inventory
            .gpus
            .iter()
            .find(|gpu| gpu.index == index)?
            .obstacle
            .as_ref()
            .filter(|obstacle| obstacle.kind() == kind)
    }

    /// The attempt that a retest replays.
    pub fn first_trouble(&self) -> Option<&'a Attempt> {
        self.attempts().find(|attempt| {
            attempt.trouble().is_some() && attempt.purpose() != Some(Purpose::Together)
        })
    }

    /// Whether it can be loaded again, and anything be learnt from that.
    pub fn fit_for_load(&self) -> bool {
        self.attempts()
            .all(|attempt| attempt.rise(|health| health.ecc_uncorrected).unwrap_or(0) == 0)
            && [Kind::TooHot, Kind::CardLost, Kind::WrongEverywhere]
                .into_iter()
                .all(|kind| self.ended(kind).is_none())
    }

    /// It passed, and nothing has gone wrong on it since.
    pub fn is_sound(&self) -> bool {
        self.attempt(Purpose::First).is_some_and(Attempt::is_clean)
            && self.attempts().all(|attempt| attempt.trouble().is_none())
            && self.fit_for_load()
    }

    pub fn model(&self) -> &str {
        match &self.gpu {
            Some(gpu) => &gpu.model,
            None => self
                .node
                .inventory
                .host
                .as_ref()
                .map_or("", |host| &host.cpu_model),
        }
    }

    /// The software under the test: the driver for a card, the kernel for a host.
    pub fn software(&self) -> &'a str {
        match self.gpu {
            Some(_) => self.node.inventory.driver_version(),
            None => self
                .node
                .inventory
                .host
                .as_ref()
                .map_or("", |host| &host.kernel),
        }
    }

    /// The tests that may be behind its trouble, and that some nodes cannot run: with an old agent, or with no cuBLAS.
    pub fn tests_in_doubt(&self) -> Vec<Test> {
        let Some(trouble) = self.first_trouble() else {
            return Vec::new();
        };
        let was_wrong = |test: Test| {
            trouble.errors.iter().any(|errors| errors.test() == test)
                || trouble.samples().any(|it| it.part() == test)
        };
        // A hang or a crash names no test, and the heater borrows the others' kernels.
        let names_no_test = trouble.errors.is_empty()
            || trouble
                .errors
                .iter()
                .any(|errors| errors.test() == Test::Heat && errors.samples.iter().all(is_unnamed));
        let optional = Test::all().filter(|&test| !test.is_basic() && trouble.has_test(test));
        optional
            .filter(|&test| names_no_test || was_wrong(test))
            .collect()
    }

    /// Whether it ran those of the tests that its model can. Otherwise, its staying clean says nothing of them.
    pub fn has_run(&self, tests: &[Test]) -> bool {
        let mut applying = tests
            .iter()
            .filter(|test| self.gpu.as_ref().is_some_and(|gpu| test.applies_to(gpu)));
        applying.all(|&test| {
            self.attempt(Purpose::First)
                .is_some_and(|first| first.has_test(test))
        })
    }

    /// The newest that it has said of itself.
    pub fn health(&self) -> Health {
        let tested = self
            .attempt(Purpose::First)
            .filter(|attempt| attempt.health_before.is_some());
        let at_rest = self
            .gpu
            .as_ref()
            .and_then(|gpu| gpu.health)
            .map(|it| Health {
                pcie_width: None,
                pcie_generation: None,
                ..it
            });
        tested
            .map(|attempt| attempt.health)
            .or(at_rest)
            .unwrap_or_default()
    }

    pub fn pci_card(&self) -> Option<&'a PciCard> {
        let address = &self.gpu.as_ref()?.pci_address;
        self.node
            .inventory
            .pci_cards
            .iter()
            .find(|card| card.address == *address)
    }

    pub fn slot(&self) -> Option<&'a str> {
        self.pci_card()
            .map(|card| &*card.slot)
            .filter(|slot| !slot.is_empty())
    }
}
