//! Holds the devices of the fleet's report to a [`Requirement`], and writes the findings for those
//! that fall short.

use std::collections::{BTreeMap, BTreeSet};

use fleet_proto::text::{count, suggested_word};
use fleet_proto::{Inventory, hostlist};

use super::fault::{Fault, is_silenced};
use super::sign_off::{Past, RequiredSuite, Requirement, applying_to};
use super::time::Time;
use crate::commands::nodes_argument;
use crate::{Code, Confidence, Device, DeviceSignOff, Finding, Verdict};

/// Each finding cites this many reasons, and counts the rest.
const MOST_REASONS: usize = 20;
const DAY_MS: u64 = 86_400_000;

/// The node of each device that falls short, by the reason.
type NodesByReason = BTreeMap<String, Vec<String>>;

/// A sign-off that is being made.
pub(super) struct Inspection<'a> {
    requirement: &'a Requirement,
    suite: Option<RequiredSuite<'a>>,
    now: Time,
    not_passed: NodesByReason,
    too_old: NodesByReason,
    /// The nodes whose network has not been tested as a whole, by the reason.
    networks: NodesByReason,
    /// The nodes that fall short in a way that no device's row shows, by the reason.
    nodes: NodesByReason,
}

/// An age in whole days if it is that, and otherwise as `--max-age` takes it.
pub fn age_text(ms: u64) -> String {
    if ms > 0 && ms.is_multiple_of(DAY_MS) {
        count(ms / DAY_MS, "day")
    } else {
        crate::commands::duration_argument(ms)
    }
}

/// Why a device whose own verdict is no pass is not signed off.
fn reason_of(code: &str) -> String {
    if code == Code::NeverTested.id() {
        "it has never been tested".into()
    } else {
        format!("it has the finding {code}")
    }
}

/// With no driver at all, the cards on the bus have rows of their own.
fn has_unlisted_card(node: &Inventory) -> bool {
    let is_meant_to_see_all = node.restricted_by.is_empty() && node.driver_problem().is_none();
    is_meant_to_see_all && node.pci_cards.len() > node.gpus.len()
}

impl<'a> Inspection<'a> {
    pub(super) fn new(requirement: &'a Requirement, now: Time) -> Self {
        Self {
            requirement,
            suite: requirement.suite.as_ref().map(RequiredSuite::new),
            now,
            not_passed: NodesByReason::new(),
            too_old: NodesByReason::new(),
            networks: NodesByReason::new(),
            nodes: NodesByReason::new(),
        }
    }

    /// Whether every host needs a row, even one that nothing is known of.
    pub(super) fn covers_hosts(&self) -> bool {
        self.suite.as_ref().is_some_and(RequiredSuite::covers_hosts)
    }

    /// Gives a device its `sign_off`. One that had passed and falls short becomes untested.
    ///
    /// `has_finding` says that a finding which is not silenced already speaks of it.
    pub(super) fn inspect(
        &mut self,
        device: &mut Device,
        node: &Inventory,
        past: Past<'_>,
        has_finding: bool,
    ) {
        let terms = match &self.suite {
            Some(suite) => match suite.terms_for(device, node) {
                Some(terms) => Some(terms),
                None => return,
            },
            None if self.requirement.is_given() => None,
            None => return,
        };
        let pass = past.pass_of(terms, applying_to(device, node));
        let shortfall = match (&device.reason, &pass) {
            (Some(code), _) => Some((Code::SuiteNotPassed, reason_of(code))),
            (None, Err(why)) => Some((Code::SuiteNotPassed, why.clone())),
            (None, Ok(pass)) => self.too_old(&pass.time).map(|why| (Code::PassTooOld, why)),
        };
        device.sign_off = Some(Box::new(DeviceSignOff {
            pass: pass.ok().cloned(),
            shortfall: shortfall.as_ref().map(|(_, why)| why.clone()),
        }));

        let Some((code, why)) = shortfall.filter(|_| !has_finding) else {
            return;
        };
        if device.verdict == Verdict::Pass {
            device.verdict = Verdict::Untested;
            device.reason = Some(code.to_string());
        }
        let list = match code {
            Code::PassTooOld => &mut self.too_old,
            _ => &mut self.not_passed,
        };
        list.entry(why).or_default().push(node.node.clone());
    }

    /// Returns whether a node falls short because no test took its network as a whole.
    ///
    /// A port has no row until it is tested, so the rows alone cannot show that.
    pub(super) fn inspect_network(&mut self, node: &str, past: Past<'_>) -> bool {
        let Some(terms) = self.suite.as_ref().and_then(RequiredSuite::of_network) else {
            return false;
        };
        let Err(why) = past.pass_of(Some(terms), |_| false) else {
            return false;
        };
        self.networks.entry(why).or_default().push(node.into());
        true
    }

    /// Returns whether a node falls short for a card that has no row, or for a silenced fault of
    /// its own. `faults` are those that name the node itself.
    pub(super) fn inspect_node(&mut self, node: &Inventory, faults: &[Fault]) -> bool {
        let is_spoken_of = faults.iter().any(|fault| !is_silenced(&fault.finding));
        if !self.requirement.is_given() || is_spoken_of {
            return false;
        }
        let suite = self.requirement.suite.as_ref();
        let covers_cards = suite.is_none_or(|suite| suite.gpus);
        let why = match faults.first() {
            Some(silenced) => reason_of(&silenced.finding.code),
            None if covers_cards && has_unlisted_card(node) => {
                "its PCI bus has a card that the driver does not list".into()
            }
            None => return false,
        };
        self.nodes.entry(why).or_default().push(node.node.clone());
        true
    }

    /// Returns the nodes that fall short for a silenced fault of their leaf switch.
    pub(super) fn inspect_leaves(
        &mut self,
        faults: &[Fault],
        devices: &[Device],
    ) -> BTreeSet<String> {
        let mut all_nodes = BTreeSet::new();
        let suite = self.suite.as_ref();
        if suite.and_then(RequiredSuite::of_network).is_none() {
            return all_nodes;
        }
        for fault in faults.iter().filter(|fault| is_silenced(&fault.finding)) {
            let leaves = &fault.finding.switches;
            let is_behind_it = |device: &&Device| {
                let leaf = device.port.as_ref().and_then(|port| port.leaf.as_ref());
                let is_named = leaf.is_some_and(|leaf| leaves.contains(leaf));
                device.port.is_some() && (leaves.is_empty() || is_named)
            };
            let behind = devices.iter().filter(is_behind_it);
            let nodes: BTreeSet<_> = behind.map(|device| device.node.clone()).collect();
            let why = format!("its switch has the finding {}", fault.finding.code);
            all_nodes.extend(nodes.iter().cloned());
            self.networks.entry(why).or_default().extend(nodes);
        }
        all_nodes
    }

    fn too_old(&self, ended: &str) -> Option<String> {
        let max_age_ms = self.requirement.max_age_ms?;
        let age_ms = self.now.ms_after(ended.parse().unwrap_or_default());
        let (date, _time_of_day) = ended.split_once('T').unwrap_or((ended, ""));
        (age_ms > max_age_ms).then(|| format!("its pass is from {date}"))
    }

    /// The command that tests these nodes as the sign-off requires.
    pub(super) fn next_step(&self, nodes: impl IntoIterator<Item = impl AsRef<str>>) -> String {
        let mut command = format!("fleetctl burn-in --nodes {}", nodes_argument(nodes));
        if self.suite.is_some() {
            let suite = suggested_word(&self.requirement.suite_argument);
            command += &format!(" --suite {suite}");
        }
        format!("Run `{command}`.")
    }

    /// The findings for all that has fallen short.
    pub(super) fn findings(&self) -> Vec<Finding> {
        let required = match &self.requirement.suite {
            Some(spec) => format!("at least the suite {}", spec.suite),
            None => "a burn-in".into(),
        };
        let max_age = age_text(self.requirement.max_age_ms.unwrap_or(0));
        let not_passed = format!("A pass of {required} is missing for");
        let too_old = format!("The last pass of {required} is older than {max_age} for");
        let findings = [
            self.finding(
                Code::SuiteNotPassed,
                &not_passed,
                &self.not_passed,
                "device",
            ),
            self.finding(Code::SuiteNotPassed, &not_passed, &self.networks, "network"),
            self.finding(Code::SuiteNotPassed, &not_passed, &self.nodes, "node"),
            self.finding(Code::PassTooOld, &too_old, &self.too_old, "device"),
        ];
        findings.into_iter().flatten().collect()
    }

    fn finding(
        &self,
        code: Code,
        lead: &str,
        nodes_by_reason: &NodesByReason,
        noun: &str,
    ) -> Option<Finding> {
        let counted =
            |nodes: &[String]| format!("{} of {}", count(nodes.len(), noun), hostlist::fold(nodes));
        let nodes: Vec<String> = nodes_by_reason.values().flatten().cloned().collect();
        if nodes.is_empty() {
            return None;
        }
        let mut reasons = Vec::new();
        for (why, nodes) in nodes_by_reason.iter().take(MOST_REASONS) {
            reasons.push(format!("{}: {why}", counted(nodes)));
        }
        if nodes_by_reason.len() > MOST_REASONS {
            let more = count(nodes_by_reason.len() - MOST_REASONS, "more reason");
            reasons.push(format!("and {more}, which the CSV report lists"));
        }
        let summary = format!("{lead} {}.", counted(&nodes));
        let finding = code.finding(Confidence::Confirmed, summary, self.next_step(&nodes));
        Some(finding.citing(reasons))
    }
}
