//! Shares a run's findings out among their culprits.

use std::collections::HashMap;

use fleet_proto::text::{shorten, suggested_word};
use fleet_proto::{ReproduceSpec, Run};

use super::{ended_ms, open};
use crate::fleet_state::traffic::WHOLE_FABRIC;
use crate::{Cause, Device, Finding, Property, Report, commands};

/// The most that is kept of one sentence or command, in characters.
const LONGEST_TEXT: usize = 600;
/// With more culprits than this, the suggested retest repeats all that did not pass.
const MOST_CULPRITS_NAMED: usize = 2;

/// A run's findings, by whom they blame.
pub(super) struct RunFindings<'a> {
    /// Each finding, opened and with no culprits. The maps hold positions in this list.
    templates: Vec<Finding>,
    by_device: HashMap<&'a str, Vec<usize>>,
    by_node: HashMap<&'a str, Vec<usize>>,
    /// The findings of traffic that no device or node keeps, such as that of a bad uplink.
    by_leaf: HashMap<&'a str, Vec<usize>>,
    first_with_code: HashMap<&'a str, usize>,
}

impl<'a> RunFindings<'a> {
    pub(super) fn new(run: &Run, report: &'a Report) -> Self {
        let mut findings = Self {
            templates: Vec::new(),
            by_device: HashMap::new(),
            by_node: HashMap::new(),
            by_leaf: HashMap::new(),
            first_with_code: HashMap::new(),
        };
        for (position, finding) in report.findings.iter().enumerate() {
            for id in &finding.devices {
                findings.by_device.entry(id).or_default().push(position);
            }
            for name in &finding.nodes {
                findings.by_node.entry(name).or_default().push(position);
            }
            findings
                .first_with_code
                .entry(&finding.code)
                .or_insert(position);

            let is_of_fabric =
                finding.has(Property::NeedsTraffic) && finding.places().next().is_none();
            let retest = if is_of_fabric {
                findings.file_under_leaves(finding, position);
                retest_of_leaves(run, report, finding)
            } else {
                retest_command(run, finding)
            };
            findings.templates.push(Finding {
                devices: Vec::new(),
                nodes: Vec::new(),
                open: Some(open(
                    &position.to_string(),
                    ended_ms(run),
                    Some(run.id),
                    retest,
                )),
                ..shortened(finding)
            });
        }
        findings
    }

    fn file_under_leaves(&mut self, finding: &'a Finding, position: usize) {
        if finding.switches.is_empty() {
            self.by_leaf.entry(WHOLE_FABRIC).or_default().push(position);
        }
        for leaf in &finding.switches {
            self.by_leaf.entry(leaf).or_default().push(position);
        }
    }

    /// The leaves that have findings of their own.
    pub(super) fn leaves(&self) -> impl Iterator<Item = &'a str> {
        self.by_leaf.keys().copied()
    }

    /// The findings that blame a leaf or the whole fabric, each naming no other leaf.
    pub(super) fn blaming_leaf(&self, leaf: &str) -> Vec<Finding> {
        let mut findings = self.templates_at(self.by_leaf.get(leaf));
        for finding in &mut findings {
            finding.switches.retain(|named| named == leaf);
        }
        findings
    }

    fn templates_at(&self, positions: Option<&Vec<usize>>) -> Vec<Finding> {
        let positions = positions.into_iter().flatten();
        positions
            .map(|&position| self.templates[position].clone())
            .collect()
    }

    /// The findings that blame a device, each naming it alone.
    pub(super) fn blaming_device(&self, id: &str) -> Vec<Finding> {
        let mut findings = self.templates_at(self.by_device.get(id));
        for finding in &mut findings {
            finding.devices = vec![id.into()];
        }
        findings
    }

    /// The findings that blame a node as a whole, each naming it alone.
    pub(super) fn blaming_node(&self, name: &str) -> Vec<Finding> {
        let mut findings = self.templates_at(self.by_node.get(name));
        for finding in &mut findings {
            finding.nodes = vec![name.into()];
        }
        findings
    }

    /// The findings that blame a device, and the one that gave it its verdict. That one may blame
    /// its node instead, or no one.
    pub(super) fn about(&self, device: &Device) -> Vec<Finding> {
        let mut findings = self.blaming_device(&device.id);
        if let Some(code) = &device.reason
            && findings.iter().all(|finding| finding.code != *code)
        {
            let mut of_its_node = self.blaming_node(&device.node).into_iter();
            let reason = of_its_node
                .find(|finding| finding.code == *code)
                .or_else(|| {
                    let &position = self.first_with_code.get(code.as_str())?;
                    Some(self.templates[position].clone())
                });
            findings.extend(reason);
        }
        findings
    }
}

/// The command whose passing clears a finding of this run.
fn retest_command(run: &Run, finding: &Finding) -> String {
    let culprits = [finding.devices.as_slice(), finding.nodes.as_slice()].concat();
    if let Some(spec) = run.reproduce() {
        // The fleet may have changed since, so the command takes whatever nodes there are.
        commands::reproduce(&ReproduceSpec {
            nodes: String::new(),
            suspects: culprits,
            sanitize: false,
            ..spec.clone()
        })
    } else if (1..=MOST_CULPRITS_NAMED).contains(&culprits.len()) {
        commands::retest(run.id, &culprits)
    } else {
        format!("fleetctl burn-in --retest {}", run.id)
    }
}

/// The same for a finding that names only leaves, or nothing.
fn retest_of_leaves(run: &Run, report: &Report, finding: &Finding) -> String {
    let leaves = &finding.switches;
    // `--only` would take the name for the node's.
    let is_ambiguous = report.nodes.iter().any(|node| leaves.contains(&node.name));
    if is_ambiguous || !(1..=MOST_CULPRITS_NAMED).contains(&leaves.len()) {
        return format!("fleetctl burn-in --retest {}", run.id);
    }
    let names = suggested_word(&leaves.join(","));
    commands::retest(run.id, &[names])
}

/// Each culprit keeps a copy of a finding, so the copy must not grow with their number.
fn shortened(finding: &Finding) -> Finding {
    let mut finding = finding.clone();
    let has_one_culprit = finding.devices.len() + finding.nodes.len() == 1;
    if finding.cause != Cause::Hardware && !has_one_culprit {
        finding.evidence.clear();
    }
    for exhibit in &mut finding.evidence {
        exhibit.text = shorten(&exhibit.text, LONGEST_TEXT);
    }
    finding.summary = shorten(&finding.summary, LONGEST_TEXT);
    finding.next_step = shorten(&finding.next_step, LONGEST_TEXT);
    // Half a command would be worse than none.
    finding
        .replay
        .take_if(|command| command.len() > LONGEST_TEXT);
    finding
}
