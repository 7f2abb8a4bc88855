//! What the rules read: one burn-in, with its devices and all that was observed of them.

use std::collections::HashMap;

use fleet_proto::ids::DeviceId;
use fleet_proto::{BurnInSpec, Run, Thresholds};

use crate::network::{Conclusion, NetworkTest};
use crate::{Attempt, Evidence, Finding, NodeEvidence, Property, Target, commands};

/// One burn-in to be judged.
pub(crate) struct Case<'a> {
    pub(super) run: &'a Run,
    pub(super) spec: &'a BurnInSpec,
    pub(super) evidence: &'a Evidence,
    /// The devices in scope, in the order of their nodes.
    pub(super) targets: &'a [Target<'a>],
    /// The flows between its ports, and the faults that they show.
    pub(super) network: &'a NetworkTest<'a>,
    pub(super) network_faults: &'a [Conclusion],
    /// The control of each retested device, by that device's id.
    controls: HashMap<&'a str, Control<'a>>,
}

/// A sound device that ran a suspect's test during its retest, to show that the software works.
#[derive(Clone, Copy)]
pub(super) struct Control<'a> {
    pub(super) device: &'a Target<'a>,
    pub(super) attempt: &'a Attempt,
}

impl<'a> Case<'a> {
    /// `targets` have to be in the order of their nodes.
    pub(crate) fn new(
        run: &'a Run,
        spec: &'a BurnInSpec,
        evidence: &'a Evidence,
        targets: &'a [Target<'a>],
        network: &'a NetworkTest<'a>,
        network_faults: &'a [Conclusion],
    ) -> Self {
        let mut controls = HashMap::new();
        for device in targets {
            for attempt in device.attempts() {
                if let Some(stress) = attempt.task.stress()
                    && !stress.control_for.is_empty()
                {
                    controls.insert(&*stress.control_for, Control { device, attempt });
                }
            }
        }
        Self {
            run,
            spec,
            evidence,
            targets,
            network,
            network_faults,
            controls,
        }
    }

    /// The command that tests a finding's culprits again, on the same data.
    pub(super) fn replay(&self, finding: &Finding) -> String {
        let culprits = [&finding.devices[..], &finding.nodes].concat();
        // Only the stored run knows which cards were sound, and what a user's own suite held.
        let needs_company = finding.needs_peers()
            || finding.has(Property::NeedsLinkPartners)
            || finding.has(Property::NeedsBaseline)
            || finding.has(Property::NeedsTraffic);
        if needs_company || self.spec.own_suite {
            commands::retest(self.run.id, &culprits)
        } else {
            commands::same_burn_in(self.spec, &culprits)
        }
    }

    /// The control of a device's retest, whatever came of it.
    pub(super) fn control(&self, suspect: &Target<'_>) -> Option<Control<'a>> {
        self.controls.get(&*suspect.id).copied()
    }

    /// The control of a device's retest, if it stayed clean on the same software and tests.
    /// With other software, it could not tell a bad card from a bad driver.
    pub(super) fn clean_control(&self, suspect: &Target<'_>) -> Option<&'a Target<'a>> {
        let Control { device, attempt } = self.control(suspect)?;
        let is_alike =
            device.software() == suspect.software() && device.has_run(&suspect.tests_in_doubt());
        (attempt.is_clean() && is_alike).then_some(device)
    }

    /// The suite's thresholds, or the usual ones.
    pub(super) fn thresholds(&self) -> Thresholds {
        self.spec.thresholds_or_usual()
    }

    /// Each node that has a device in scope, with those devices.
    pub(super) fn nodes(&self) -> impl Iterator<Item = (&'a NodeEvidence, &'a [Target<'a>])> {
        self.targets
            .chunk_by(|left, right| left.node.name() == right.node.name())
            .map(|targets| (targets[0].node, targets))
    }
}

/// The ids of these devices.
pub(super) fn ids_of(devices: &[&Target<'_>]) -> Vec<DeviceId> {
    devices.iter().map(|device| device.id.clone()).collect()
}

/// The names of the nodes of these devices, which have to be in the order of their nodes.
pub(super) fn nodes_of(devices: &[&Target<'_>]) -> Vec<String> {
    let mut nodes: Vec<String> = devices
        .iter()
        .map(|device| device.node.name().into())
        .collect();
    nodes.dedup();
    nodes
}
