//! Finds the finding behind each device's verdict.

use std::collections::{HashMap, HashSet};

use fleet_diagnosis::{Device, Finding, Report};

/// For a finding's words where each of its devices repeats them, and they may list all the others.
pub fn brief(text: &str) -> String {
    fleet_proto::text::shorten(text, 1000)
}

pub struct Blame<'a> {
    /// By a culprit's name and a code. The first with each code is also under no name.
    findings: HashMap<(&'a str, &'a str), &'a Finding>,
    report: &'a Report,
}

impl<'a> Blame<'a> {
    pub fn of(report: &'a Report) -> Self {
        let mut findings = HashMap::new();
        for finding in report.findings.iter().chain(&report.acknowledged) {
            for name in finding
                .devices
                .iter()
                .chain(&finding.nodes)
                .map(String::as_str)
                .chain([""])
            {
                findings.entry((name, &*finding.code)).or_insert(finding);
            }
        }
        Self { findings, report }
    }

    pub fn behind(&self, device: &'a Device) -> Option<&'a Finding> {
        let code = device.reason.as_deref()?;
        [&*device.id, &device.node, ""]
            .into_iter()
            .find_map(|name| self.findings.get(&(name, code)))
            .copied()
    }

    /// Those that are behind no device's verdict, so that a list of devices alone would lose them.
    pub fn others(&self) -> Vec<&'a Finding> {
        let told: HashSet<_> = self
            .report
            .devices
            .iter()
            .filter_map(|it| self.behind(it))
            .map(std::ptr::from_ref)
            .collect();
        let all = self.report.findings.iter().chain(&self.report.acknowledged);
        all.filter(|&finding| !told.contains(&std::ptr::from_ref(finding)))
            .collect()
    }
}
