//! Finds the finding behind each device's verdict, for the formats that are a list of devices.

use std::collections::{HashMap, HashSet};
use std::ptr;

use fleet_diagnosis::{Acknowledgement, Device, Finding, Report};

/// A summary can list every device of its finding, and each of those devices repeats it. Without
/// this limit, the output would grow with the square of their number.
const MOST_REPEATED_CHARACTERS: usize = 1000;

/// Stands for a culprit's name in the entry of the first finding with each code.
const ANY_CULPRIT: &str = "";

/// Shortens a finding's text where it is repeated for each device.
pub(crate) fn brief(text: &str) -> String {
    fleet_proto::text::shorten(text, MOST_REPEATED_CHARACTERS)
}

/// The report's findings, followed by those that are silenced.
pub(crate) fn all_findings(report: &Report) -> impl Iterator<Item = &Finding> {
    report.findings.iter().chain(&report.acknowledged)
}

/// The acknowledgement that silences a finding, if it has one.
pub(crate) fn acknowledgement(finding: &Finding) -> Option<&Acknowledgement> {
    finding.open.as_ref()?.acknowledgement.as_ref()
}

/// A report's devices, by their ids.
pub(crate) type DevicesById<'a> = HashMap<&'a str, &'a Device>;

/// Indexes a report's devices, so that those of each finding are quick to look up.
pub(crate) fn devices_by_id(report: &Report) -> DevicesById<'_> {
    let devices = report.devices.iter();
    devices.map(|device| (&*device.id, device)).collect()
}

/// A device's id without its node: `gpu0` or `host`.
pub(crate) fn name_on_node(device: &Device) -> &str {
    device.id.rsplit('/').next().unwrap_or_default()
}

/// An index of a report's findings by what they blame.
pub(crate) struct Blame<'a> {
    /// The key is a device's id or a node's name, and a finding's code.
    findings: HashMap<(&'a str, &'a str), &'a Finding>,
    report: &'a Report,
}

impl<'a> Blame<'a> {
    /// Indexes the findings, silenced ones included. Of two that are alike, the first counts.
    pub fn of(report: &'a Report) -> Self {
        let mut findings = HashMap::new();
        for finding in all_findings(report) {
            let culprits = finding.devices.iter().chain(&finding.nodes);
            for culprit in culprits.map(String::as_str).chain([ANY_CULPRIT]) {
                findings.entry((culprit, &*finding.code)).or_insert(finding);
            }
        }
        Self { findings, report }
    }

    /// The finding that gave the device its verdict. One that names the device is preferred, then
    /// one that names its node, and then any with the right code.
    pub fn behind(&self, device: &'a Device) -> Option<&'a Finding> {
        let code = device.reason.as_deref()?;
        [&*device.id, &device.node, ANY_CULPRIT]
            .into_iter()
            .find_map(|culprit| self.findings.get(&(culprit, code)))
            .copied()
    }

    /// The findings that are behind no device's verdict, which a list of devices would leave out.
    pub fn without_a_device(&self) -> Vec<&'a Finding> {
        let devices = self.report.devices.iter();
        let with_a_device: HashSet<*const Finding> = devices
            .filter_map(|device| self.behind(device))
            .map(ptr::from_ref)
            .collect();
        all_findings(self.report)
            .filter(|&finding| !with_a_device.contains(&ptr::from_ref(finding)))
            .collect()
    }
}
