//! What a burn-in says of each card, host and node, and what it takes to clear its findings.

use std::collections::{HashMap, HashSet};

use fleet_proto::{BurnInSpec, Inventory, Run, Test};

use super::run_findings::RunFindings;
use super::{StateUpdate, record, tested_in};
use crate::device::known;
use crate::fleet_state::criteria::{ClearCriteria, ENOUGH_NODES, ENOUGH_PEERS, TestSet};
use crate::fleet_state::fault::Fault;
use crate::{
    Cause, Device, DeviceKind, Evidence, Finding, Node, Property, Report, TestResult, Tested,
    Trend, Verdict,
};

/// A run that waits for idle nodes may end weeks after a device's test, so its passes are dated
/// from its start. A rolling test waits for nothing.
fn dated(run: &Run, spec: &BurnInSpec) -> Tested {
    let mut tested = tested_in(run, spec);
    if run.when_idle().is_some() && run.rolling().is_none() {
        tested.time = crate::timestamp(run.started_unix_ms);
    }
    tested
}

/// What the updates of one burn-in have in common.
struct BurnIn<'a> {
    spec: &'a BurnInSpec,
    findings: &'a RunFindings<'a>,
    tested: Tested,
    /// The devices and nodes of `--only`. It is empty if the run took all.
    chosen: HashSet<&'a String>,
    /// The cards that a test of a link took.
    linked: HashSet<&'a String>,
    trends: HashMap<&'a String, &'a Trend>,
    loaded_cards_by_model: HashMap<&'a Option<String>, usize>,
    loaded_nodes: usize,
}

/// The tests that one device ran, and those among them that found a wrong value.
struct TestsRun {
    all: TestSet,
    failed: TestSet,
}

impl TestsRun {
    fn on(device: &Device) -> Self {
        let test_of = |result: &TestResult| result.name.parse::<Test>().ok();
        let with_errors = device.tests.iter().filter(|result| result.wrong > 0);
        Self {
            all: device.tests.iter().filter_map(test_of).collect(),
            failed: with_errors.filter_map(test_of).collect(),
        }
    }
}

pub(super) fn updates(
    run: &Run,
    spec: &BurnInSpec,
    evidence: &Evidence,
    report: &Report,
    findings: &RunFindings<'_>,
) -> Vec<StateUpdate> {
    let burn_in = BurnIn::new(run, spec, report, findings);
    let mut devices_by_node = HashMap::new();
    for devices in report
        .devices
        .chunk_by(|left, right| left.node == right.node)
    {
        devices_by_node.insert(&devices[0].node, devices);
    }

    let mut updates = Vec::new();
    for node in &report.nodes {
        let with_ports = devices_by_node.remove(&node.name).unwrap_or_default();
        // A node's ports come after its other devices.
        let others = with_ports.partition_point(|device| device.kind != DeviceKind::Port);
        let devices = &with_ports[..others];
        let of_node = burn_in.criteria_of_node(node, devices);
        let node_evidence = evidence.nodes.get(node.name.as_str());
        for device in devices {
            let mut update = burn_in.update_of_device(device, &of_node);
            if let Some(node_evidence) = node_evidence {
                burn_in.add_results(&mut update, device, &node_evidence.inventory);
            }
            updates.push(update);
        }
        updates.push(burn_in.update_of_node(node, with_ports, of_node));
    }
    updates
}

fn is_loaded_card(device: &Device) -> bool {
    device.kind == DeviceKind::Gpu && device.verdict != Verdict::Untested
}

impl<'a> BurnIn<'a> {
    fn new(
        run: &Run,
        spec: &'a BurnInSpec,
        report: &'a Report,
        findings: &'a RunFindings<'a>,
    ) -> Self {
        let mut loaded_cards_by_model = HashMap::new();
        let mut loaded_nodes = HashSet::new();
        for card in report
            .devices
            .iter()
            .filter(|device| is_loaded_card(device))
        {
            *loaded_cards_by_model.entry(&card.model).or_default() += 1;
            loaded_nodes.insert(&card.node);
        }
        Self {
            spec,
            findings,
            tested: dated(run, spec),
            linked: report.links.iter().flat_map(|link| &link.devices).collect(),
            trends: report
                .trends
                .iter()
                .map(|trend| (&trend.device, trend))
                .collect(),
            chosen: spec.only.iter().collect(),
            loaded_cards_by_model,
            loaded_nodes: loaded_nodes.len(),
        }
    }

    fn peers_of(&self, device: &Device) -> usize {
        self.loaded_cards_by_model
            .get(&device.model)
            .copied()
            .unwrap_or(0)
    }

    fn planned_tests(&self) -> impl Iterator<Item = Test> {
        self.spec.tests.iter().map(|plan| plan.test())
    }

    /// What the run was like on one node.
    fn criteria_of_node(&self, node: &Node, devices: &[Device]) -> ClearCriteria {
        let is_chosen_whole = self.chosen.is_empty() || self.chosen.contains(&node.name);
        let most_peers = devices.iter().map(|device| self.peers_of(device)).max();
        ClearCriteria {
            tests: self.planned_tests().collect(),
            budget_seconds: self.spec.duration_ms as f64 / 1000.0,
            suite: Some(self.spec.suite.clone()),
            peers: most_peers.unwrap_or(0),
            neighbours: devices
                .iter()
                .filter(|device| is_loaded_card(device))
                .count(),
            whole_node: self.spec.gpus && is_chosen_whole,
            nodes: self.loaded_nodes,
            job: None,
            baseline: None,
            traffic: None,
        }
    }

    /// Adds what the device was given and what was measured on it, if the run got as far as that.
    fn add_results(&self, update: &mut StateUpdate, device: &Device, node: &Inventory) {
        if !record::was_given(device) {
            return;
        }
        // Links are tested only between cards that passed, so a faulty card lacks nothing there.
        let had_partner = self.linked.contains(&device.id) || device.verdict != Verdict::Pass;
        let record = record::of_loaded(self.spec, device, node, had_partner, &self.tested);
        if update.tested.is_some() {
            update.tested = Some(record.tested.clone());
        }
        update.record = Some(Box::new(record));
        update.boot_id = known(&node.boot_id);
        if device.kind == DeviceKind::Gpu {
            update.driver = known(node.driver_version());
            update.speeds.clone_from(&device.speeds);
            update.measured = device.measurements().map(Box::new);
        }
    }

    fn update_of_device(&self, device: &Device, of_node: &ClearCriteria) -> StateUpdate {
        let tests = TestsRun::on(device);
        // Its node may lack cuBLAS, or have an agent that is too old for a test.
        let was_available = |test: &Test| test.is_basic() || tests.all.contains(*test);
        let trend = self.trends.get(&device.id);
        let mut given = ClearCriteria {
            tests: self.planned_tests().filter(was_available).collect(),
            baseline: trend.map(|trend| trend.baseline.clone()),
            ..of_node.clone()
        };
        let mut faults = Vec::new();
        for finding in self.findings.about(device) {
            if !finding.has(Property::NeedsTraffic) {
                faults.push(fault(finding, device.verdict, &given, &tests.failed));
            }
        }
        // To clear an earlier finding, only the cards of its own model count as its peers.
        given.peers = self.peers_of(device);
        given
            .baseline
            .take_if(|_| trend.is_some_and(|trend| trend.lacks_a_drifted_figure()));

        // A card that its node's fault kept from passing has had no test of its own.
        let has_own_verdict =
            faults.is_empty() || faults.iter().any(|fault| fault.finding.nodes.is_empty());
        let was_tested = device.verdict != Verdict::Untested && has_own_verdict;
        StateUpdate {
            tested: was_tested.then(|| self.tested.clone()),
            ..StateUpdate::of_device(device, Some(device.verdict), given, faults)
        }
    }

    fn update_of_node(&self, node: &Node, devices: &[Device], given: ClearCriteria) -> StateUpdate {
        let mut faults = Vec::new();
        for finding in self.findings.blaming_node(&node.name) {
            if !finding.has(Property::MereAbsence) && !finding.has(Property::NeedsTraffic) {
                let verdict = verdict_for(&finding, node, devices);
                faults.push(fault(finding, verdict, &given, &TestSet::default()));
            }
        }
        // Whatever its devices' verdicts, a fault of the node that did not show again is answered.
        let mut loaded = devices
            .iter()
            .filter(|device| device.kind != DeviceKind::Port);
        let was_tested = loaded.clone().next().is_some()
            && loaded.all(|device| device.verdict != Verdict::Untested);
        StateUpdate::of_node(
            &node.name,
            was_tested.then_some(Verdict::Pass),
            given,
            faults,
        )
    }
}

/// The verdict that a finding gives its node. The node's own may be that of a failed card which
/// has nothing to do with the finding.
pub(super) fn verdict_for(finding: &Finding, node: &Node, devices: &[Device]) -> Verdict {
    let failed = || {
        devices
            .iter()
            .filter(|device| device.verdict == Verdict::Fail)
    };
    let is_their_reason = failed().any(|device| device.reason.as_ref() == Some(&finding.code));
    if is_their_reason || failed().next().is_none() {
        node.verdict
    } else {
        Verdict::Suspect
    }
}

/// Bad hardware is at least suspect, and nothing else fails. Verdicts sort from the gravest.
pub(super) fn kept_verdict(finding: &Finding, verdict: Verdict) -> Verdict {
    if finding.cause == Cause::Hardware {
        verdict.min(Verdict::Suspect)
    } else {
        verdict.max(Verdict::Suspect)
    }
}

/// The fault that stays open for a finding of a test that was like `given`.
fn fault(finding: Finding, verdict: Verdict, given: &ClearCriteria, failed: &TestSet) -> Fault {
    Fault {
        needs: needed_to_clear(&finding, given, failed),
        verdict: kept_verdict(&finding, verdict),
        finding,
        logged: None,
    }
}

/// A retest has to repeat as much of the test as it took to show the finding, and no more.
fn needed_to_clear(finding: &Finding, given: &ClearCriteria, failed: &TestSet) -> ClearCriteria {
    let mut needs = ClearCriteria::default();
    if finding.has(Property::DependsOnSuite) {
        needs.suite = given.suite.clone();
    }
    if finding.has(Property::NeedsBaseline) {
        needs.baseline = given.baseline.clone();
    }
    // A hang needs a control to be confirmed, but none to be cleared.
    if finding.has(Property::ComparesCards) {
        needs.peers = given.peers.min(ENOUGH_PEERS);
    }
    if finding.has(Property::ComparesNodes) {
        needs.nodes = given.nodes.min(ENOUGH_NODES);
    }
    if !finding.nodes.is_empty() {
        needs.neighbours = given.neighbours;
        needs.whole_node = given.whole_node && !finding.has(Property::MereAbsence);
    }
    if finding.has(Property::NeedsLinkPartners) {
        needs.neighbours = given.neighbours;
    }
    if finding.has(Property::NeedsTwoCards) {
        needs.neighbours = 2;
    }
    if finding.cause == Cause::Hardware || finding.has(Property::ShowsOnlyUnderLoad) {
        needs.budget_seconds = given.budget_seconds;
        needs.tests = given.tests.intersection(failed);
        if needs.tests.is_empty() {
            // No one test showed it, so it takes the whole load. The retention test only waits.
            needs.tests = given.tests.clone().without(Test::Retention);
        }
    }
    needs
}
