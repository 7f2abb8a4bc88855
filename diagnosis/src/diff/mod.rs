//! What changed between two burn-ins. Its JSON is a public contract, as the report's is.

mod devices;
mod network;
mod nodes;
mod speed;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use serde::Serialize;

use crate::fleet_state::RunTraffic;
use crate::{Cause, Device, DeviceKind, Finding, Property, Report, RunSummary, Verdict};

/// How one device or node differs between the two runs.
#[derive(Debug, Serialize)]
pub struct Change {
    /// A device's id in the later run, or the name of a node or a leaf switch.
    pub id: String,
    /// The card's UUID, where that is known.
    pub uuid: Option<String>,
    /// Its verdict in the earlier run, if it was there.
    pub before: Option<Verdict>,
    /// Its verdict in the later run, if it was there.
    pub after: Option<Verdict>,
    /// The code of its finding in the later run, or else in the earlier.
    pub code: Option<String>,
    /// What happened, in words.
    pub text: String,
}

/// The differences between two burn-ins.
#[derive(Debug, Default, Serialize)]
pub struct Diff {
    /// The version of this format, which is the report's.
    pub schema: u32,
    /// Whether either run had simulated cards.
    pub simulated: bool,
    /// The earlier run.
    pub before: Option<RunSummary>,
    /// The later run.
    pub after: Option<RunSummary>,
    /// These fail or are suspect now, and had a better verdict before.
    pub broke: Vec<Change>,
    /// These lost more speed than was allowed, or are leaf switches with a new finding.
    pub slowed: Vec<Change>,
    /// These failed or were suspect, and have now passed the same tests.
    pub mended: Vec<Change>,
    /// These fail or are suspect in both runs, and are no worse.
    pub still_unwell: Vec<Change>,
    /// The later run was meant to test these and did not, or left out the tests that they failed.
    pub not_retested: Vec<Change>,
    /// Cards that were moved, added or taken out, and new drivers and VBIOS versions.
    pub changed: Vec<Change>,
    /// How many devices of the later run are in none of the lists.
    pub unchanged: usize,
    /// How many devices of the earlier run lie outside the later one's scope.
    pub left_out: usize,
}

/// The lists of a [`Diff`] that go by verdicts. A device or a node is in at most one of them.
/// The gravest sorts first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Outcome {
    Broke,
    NotRetested,
    StillUnwell,
    Mended,
}

impl Diff {
    /// The cause that gives `fleetctl diff` its exit status.
    pub fn cause(&self) -> Cause {
        if !self.broke.is_empty() {
            Cause::Hardware
        } else if !self.slowed.is_empty() || !self.not_retested.is_empty() {
            Cause::Undetermined
        } else {
            Cause::None
        }
    }

    fn add(&mut self, outcome: Outcome, change: Change) {
        match outcome {
            Outcome::Broke => self.broke.push(change),
            Outcome::Mended => self.mended.push(change),
            Outcome::StillUnwell => self.still_unwell.push(change),
            Outcome::NotRetested => self.not_retested.push(change),
        }
    }
}

/// Compares two burn-ins. A device has slowed if it lost over `slower_percent` in a test.
pub fn diff(before: &Report, after: &Report, slower_percent: f64) -> Diff {
    let mut diff = Diff {
        schema: crate::SCHEMA,
        simulated: before.simulated || after.simulated,
        before: before.run.clone(),
        after: after.run.clone(),
        ..Diff::default()
    };
    let before = IndexedReport::new(before);
    let after = IndexedReport::new(after);
    devices::compare(&before, &after, slower_percent, &mut diff);
    nodes::compare(&before, &after, &mut diff);
    network::compare_leaves(&before, &after, &mut diff);
    diff
}

/// The first finding that blames each device or node.
type Blame<'a> = HashMap<&'a str, &'a Finding>;

/// A report, with what the comparison looks up in it for each device and node.
struct IndexedReport<'a> {
    report: &'a Report,
    /// Among the findings that do not come from traffic, and among those that do.
    blame: Blame<'a>,
    blame_by_traffic: Blame<'a>,
    first_with_code: HashMap<&'a str, &'a Finding>,
    traffic: RunTraffic<'a>,
    loaded_by_node: HashMap<&'a str, usize>,
    loaded_by_model: HashMap<&'a Option<String>, usize>,
}

impl<'a> IndexedReport<'a> {
    fn new(report: &'a Report) -> Self {
        let mut indexed = Self {
            report,
            blame: HashMap::new(),
            blame_by_traffic: HashMap::new(),
            first_with_code: HashMap::new(),
            traffic: RunTraffic::new(report),
            loaded_by_node: HashMap::new(),
            loaded_by_model: HashMap::new(),
        };
        for finding in &report.findings {
            indexed
                .first_with_code
                .entry(&finding.code)
                .or_insert(finding);
            let blame = if finding.has(Property::NeedsTraffic) {
                &mut indexed.blame_by_traffic
            } else {
                &mut indexed.blame
            };
            for culprit in finding.devices.iter().chain(&finding.nodes) {
                blame.entry(culprit).or_insert(finding);
            }
        }
        for device in &report.devices {
            if device.kind == DeviceKind::Gpu && device.verdict != Verdict::Untested {
                *indexed.loaded_by_node.entry(&device.node).or_default() += 1;
                *indexed.loaded_by_model.entry(&device.model).or_default() += 1;
            }
        }
        indexed
    }

    /// The summary of the first finding against a device, or else against its node.
    fn summary_for(&self, device: &Device) -> &'a str {
        let against = |name: &str| {
            let by_traffic = self.blame_by_traffic.get(name);
            let is_port = device.kind == DeviceKind::Port;
            by_traffic.filter(|_| is_port).or(self.blame.get(name))
        };
        let finding = against(&device.id).or(against(&device.node));
        finding.map_or("", |finding| &finding.summary)
    }

    fn cards_loaded_on(&self, node: &str) -> usize {
        self.loaded_by_node.get(node).copied().unwrap_or(0)
    }

    fn cards_loaded_like(&self, card: &Device) -> usize {
        self.loaded_by_model.get(&card.model).copied().unwrap_or(0)
    }
}

/// A summary is in the present tense, so beside a pass it has to be marked as the earlier run's.
fn mended_text(earlier_summary: &str) -> String {
    if earlier_summary.is_empty() {
        return "This finding is gone.".into();
    }
    format!("This finding is gone. The earlier run said: \"{earlier_summary}\"")
}
