//! What a run has learnt of one device.

use fleet_proto::ending::Kind;
use fleet_proto::ids::DeviceId;
use fleet_proto::miscompare::Site;
use fleet_proto::stress::Purpose;
use fleet_proto::{Ending, Gpu, Health, Host, Miscompare, Miscompares, PciCard, Test};

use super::NodeEvidence;
use crate::Attempt;

/// A device in a run's scope.
pub struct Target<'a> {
    /// Such as `n01/gpu0` or `n01/host`.
    pub id: DeviceId,
    /// The node that it is on.
    pub node: &'a NodeEvidence,
    /// The card, or `None` for the host.
    pub gpu: Option<Gpu>,
    /// Why the survey ruled a test out.
    pub obstacle: Option<Ending>,
}

/// Whether it is a wrong computation for which no vote has named the part of the SM.
fn names_no_part(sample: &Miscompare) -> bool {
    sample.site() == Site::Compute && sample.part() == Test::Unspecified
}

impl<'a> Target<'a> {
    /// The attempts on this device alone, oldest first. Tests of its links are not among them,
    /// and nor is traffic that only borrowed its memory.
    pub fn attempts(&self) -> impl Iterator<Item = &'a Attempt> {
        self.node.attempts.iter().filter(|attempt| {
            let is_of_several = attempt.is_of_link() || attempt.task.traffic().is_some();
            self.id == *attempt.task.device() && !is_of_several && !attempt.is_superseded
        })
    }

    /// Its first attempt with that purpose.
    pub fn attempt(&self, purpose: Purpose) -> Option<&'a Attempt> {
        self.attempts()
            .find(|attempt| attempt.purpose() == Some(purpose))
    }

    /// The first ending of that kind, from one of its attempts or else from the survey.
    pub fn ended(&self, kind: Kind) -> Option<&'a Ending> {
        let in_a_test = self.attempts().find_map(|attempt| attempt.ended(kind));
        let at_survey = self
            .own_obstacle()
            .filter(|obstacle| obstacle.kind() == kind);
        in_a_test.or(at_survey)
    }

    /// What the survey found wrong with this very card, and not with a neighbour.
    fn own_obstacle(&self) -> Option<&'a Ending> {
        if !self.node.surveyed {
            return None;
        }
        let index = self.gpu.as_ref()?.index;
        let surveyed = self
            .node
            .inventory
            .gpus
            .iter()
            .find(|gpu| gpu.index == index)?;
        surveyed.obstacle.as_ref()
    }

    /// The attempt that a retest replays.
    pub fn first_trouble(&self) -> Option<&'a Attempt> {
        self.attempts().find(|attempt| {
            attempt.trouble().is_some() && attempt.purpose() != Some(Purpose::Together)
        })
    }

    /// Whether it can be loaded again, and anything be learnt from that.
    pub fn fit_for_load(&self) -> bool {
        let lost_data =
            |attempt: &Attempt| attempt.rise(|health| health.ecc_uncorrected).unwrap_or(0) > 0;
        let final_endings = [Kind::TooHot, Kind::CardLost, Kind::WrongEverywhere];
        !self.attempts().any(lost_data)
            && final_endings
                .into_iter()
                .all(|kind| self.ended(kind).is_none())
    }

    /// Whether it passed, and nothing has gone wrong on it since.
    pub fn is_sound(&self) -> bool {
        self.attempt(Purpose::First).is_some_and(Attempt::is_clean)
            && self.attempts().all(|attempt| attempt.trouble().is_none())
            && self.fit_for_load()
    }

    fn host(&self) -> Option<&'a Host> {
        self.node.inventory.host.as_ref()
    }

    /// The model of the card, or of the host's processor.
    pub fn model(&self) -> &str {
        match &self.gpu {
            Some(gpu) => &gpu.model,
            None => self.host().map_or("", |host| &host.cpu_model),
        }
    }

    /// The software under the test: the driver for a card, the kernel for a host.
    pub fn software(&self) -> &'a str {
        match self.gpu {
            Some(_) => self.node.inventory.driver_version(),
            None => self.host().map_or("", |host| &host.kernel),
        }
    }

    /// The tests that may be behind its trouble, among those that some nodes cannot run because
    /// they have an old agent or no cuBLAS.
    pub fn tests_in_doubt(&self) -> Vec<Test> {
        let Some(trouble) = self.first_trouble() else {
            return Vec::new();
        };
        let was_wrong = |test: Test| {
            trouble.errors.iter().any(|errors| errors.test() == test)
                || trouble.samples().any(|sample| sample.part() == test)
        };
        // A hang or a crash names no test, and the heater borrows the other tests' kernels.
        let is_from_heater = |errors: &Miscompares| {
            errors.test() == Test::Heat && errors.samples.iter().all(names_no_part)
        };
        let names_no_test = trouble.errors.is_empty() || trouble.errors.iter().any(is_from_heater);

        let optional = Test::all().filter(|&test| !test.is_basic() && trouble.has_test(test));
        optional
            .filter(|&test| names_no_test || was_wrong(test))
            .collect()
    }

    /// Whether it ran those of `tests` that its model can. If not, its staying clean says nothing
    /// of them.
    pub fn has_run(&self, tests: &[Test]) -> bool {
        let Some(gpu) = &self.gpu else {
            return true;
        };
        let was_run = |test| {
            self.attempt(Purpose::First)
                .is_some_and(|first| first.has_test(test))
        };
        tests
            .iter()
            .all(|&test| !test.applies_to(gpu) || was_run(test))
    }

    /// The counters that it gave in its first test, or else at the survey.
    pub fn health(&self) -> Health {
        if let Some(first) = self.attempt(Purpose::First)
            && first.health_before.is_some()
        {
            return first.health;
        }
        let at_rest = self
            .gpu
            .as_ref()
            .and_then(|gpu| gpu.health)
            .unwrap_or_default();
        // An idle card narrows and slows its link.
        Health {
            pcie_width: None,
            pcie_generation: None,
            ..at_rest
        }
    }

    /// The card as the PCI bus shows it.
    pub fn pci_card(&self) -> Option<&'a PciCard> {
        let address = &self.gpu.as_ref()?.pci_address;
        self.node
            .inventory
            .pci_cards
            .iter()
            .find(|card| card.address == *address)
    }

    /// The slot that the card is in, if the firmware names it.
    pub fn slot(&self) -> Option<&'a str> {
        let slot = &self.pci_card()?.slot;
        (!slot.is_empty()).then_some(slot)
    }
}
