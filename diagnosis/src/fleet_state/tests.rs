//! Tests of how findings open, follow their cards and clear, over several runs.

use fleet_proto::{BurnInSpec, CardEvent, Inventory, NodeVerdict, Run, Test, TestPlan};
use fleet_proto::{card_event, run};

use super::{FleetState, update_of_fault, updates_of_run};
use crate::{
    Acknowledgement, Code, Confidence, Evidence, Finding, Report, fixture, judge, timestamp,
};

/// A run in which the first card has a stuck bit, and one in which both are sound.
pub(super) const BAD: &str =
    "n1/gpu0 bit:8; n1/gpu1 ok; n1/gpu0 retest bit:8; n1/gpu1 control:n1/gpu0";
pub(super) const SOUND: &str = "n1/gpu0 ok; n1/gpu1 ok";
pub(super) const DAY_MS: u64 = 86_400_000;

/// A fleet on which run N takes the last quarter of day N.
pub(super) struct Site {
    pub state: FleetState,
    pub nodes: Vec<Inventory>,
    runs: u64,
    /// The UUIDs of the first two cards of every node.
    pub uuids: [&'static str; 2],
    /// The boot that every node is in.
    pub boot_id: &'static str,
    /// The `--only` of the next burn-in.
    only: Vec<String>,
}

impl Site {
    pub fn new() -> Self {
        Self {
            state: FleetState::default(),
            nodes: Vec::new(),
            runs: 0,
            uuids: ["GPU-a", "GPU-b"],
            boot_id: "first",
            only: Vec::new(),
        }
    }

    /// Gives the site the nodes and cards of a fixture's log, and returns that log's evidence.
    pub fn install(&mut self, log: &str) -> Evidence {
        let mut evidence = fixture::evidence(log);
        self.nodes.clear();
        for node in evidence.nodes.values_mut() {
            for gpu in &mut node.inventory.gpus {
                let uuid = self.uuids.get(gpu.index as usize).unwrap_or(&"GPU-third");
                gpu.uuid = (*uuid).into();
                gpu.pci_address = format!("0000:0{}:00.0", gpu.index);
            }
            node.inventory.boot_id = self.boot_id.into();
            self.nodes.push(node.inventory.clone());
        }
        evidence
    }

    /// Ends a burn-in that went as `log` says, and returns the codes of its new findings.
    fn burn_in(&mut self, log: &str, tests: &[Test], duration_ms: u64) -> Vec<String> {
        let plan = |&test: &Test| TestPlan {
            test: test.into(),
            ..TestPlan::default()
        };
        let spec = BurnInSpec {
            gpus: true,
            tests: tests.iter().map(plan).collect(),
            duration_ms,
            only: std::mem::take(&mut self.only),
            ..BurnInSpec::default()
        };
        self.run(log, spec)
    }

    /// The same for any suite.
    pub fn run(&mut self, log: &str, spec: BurnInSpec) -> Vec<String> {
        self.runs += 1;
        let ended_ms = self.runs * DAY_MS;
        let run = Run {
            id: self.runs,
            spec: Some(spec.into()),
            state: run::State::Finished.into(),
            started_unix_ms: ended_ms - DAY_MS / 4,
            ended_unix_ms: Some(ended_ms),
            ..Run::default()
        };
        let mut evidence = self.install(log);
        let mut report = judge(&run, &evidence);
        count_wrong_values(&mut report);
        // The coordinator has dropped these by now.
        for node in evidence.nodes.values_mut() {
            node.attempts.clear();
        }
        let changes = self.state.apply(updates_of_run(&run, &evidence, &report));
        codes(&changes.findings)
    }

    /// A burn-in of one second of the march.
    fn usual(&mut self, log: &str) -> Vec<String> {
        self.burn_in(log, &[Test::March], 1000)
    }

    /// Has the driver log that the first card is lost, and returns how many findings that opened.
    pub fn log_fault(&mut self, unix_ms: u64) -> usize {
        let event = CardEvent {
            device: "n1/gpu0".into(),
            code: Code::CardLost.to_string(),
            kind: card_event::Kind::Fault.into(),
            unix_ms,
            ..CardEvent::default()
        };
        let update = update_of_fault(&self.nodes[0], &event).unwrap();
        self.state.apply(vec![update]).findings.len()
    }

    pub fn report_on_day(&self, day: u64) -> Report {
        self.state.report(&self.nodes, |_| true, day * DAY_MS)
    }

    fn findings(&self) -> Vec<Finding> {
        self.report_on_day(0).findings
    }

    fn first_finding_id(&self) -> String {
        self.findings().remove(0).open.unwrap().id
    }

    /// Each device of the report, with its verdict.
    fn rows(&self) -> String {
        let devices = self.report_on_day(0).devices;
        let rows = devices
            .iter()
            .map(|device| format!("{} {}", device.id, device.verdict));
        rows.collect::<Vec<_>>().join(", ")
    }

    fn first_node_verdict(&self) -> NodeVerdict {
        self.state.verdicts(&self.nodes, 0).remove(0)
    }
}

/// A fixture gives the wrong values of an attempt, but does not count them in its tally.
fn count_wrong_values(report: &mut Report) {
    for device in &mut report.devices {
        if let Some(test) = device.tests.first_mut() {
            test.wrong = device.errors.len() as u64;
        }
    }
}

pub(super) fn codes(findings: &[Finding]) -> Vec<String> {
    findings
        .iter()
        .map(|finding| finding.code.clone())
        .collect()
}

#[test]
fn only_a_pass_as_thorough_as_the_failing_test_clears_a_finding() {
    let mut site = Site::new();
    assert_eq!(site.usual(BAD), ["memory-stuck-bit"]);
    let id = site.first_finding_id();
    assert!(site.usual(BAD).is_empty(), "it is not new the second time");
    assert_eq!(site.first_finding_id(), id);

    site.burn_in(SOUND, &[Test::Matmul], 1000);
    site.burn_in(SOUND, &[Test::March], 999);
    site.usual("n1/gpu0 cancelled; n1/gpu1 cancelled");
    site.usual("n1/gpu0 bit:8; n1/gpu1 ok; n1/gpu0 retest");
    assert_eq!(site.rows(), "n1/gpu0 fail, n1/gpu1 pass");

    site.burn_in(SOUND, &[Test::Matmul, Test::March], 2000);
    assert_eq!(site.rows(), "n1/gpu0 pass, n1/gpu1 pass");
    assert!(site.findings().is_empty());
}

#[test]
fn a_retest_needs_only_the_tests_that_failed() {
    let mut site = Site::new();
    site.burn_in(BAD, &[Test::March, Test::Matmul], 1000);
    site.usual(SOUND);
    assert_eq!(site.rows(), "n1/gpu0 pass, n1/gpu1 pass");
}

#[test]
fn a_card_is_untested_until_a_test_ends_and_again_after_unexplained_trouble() {
    let mut site = Site::new();
    site.install(SOUND);
    assert_eq!(codes(&site.findings()), ["never-tested"]);
    assert!(site.usual("n1/gpu0 cancelled; n1/gpu1 ok").is_empty());
    assert_eq!(codes(&site.findings()), ["cancelled"]);
    site.usual("n1/gpu0 ok; n1/gpu1 hung; n1/gpu1 retest");
    assert_eq!(site.rows(), "n1/gpu0 pass, n1/gpu1 untested");
}

#[test]
fn a_finding_follows_its_card_outlasts_its_loss_and_leaves_with_it() {
    let mut site = Site::new();
    site.usual(BAD);
    site.uuids.reverse();
    site.install(SOUND);
    let moved = site.findings().remove(0);
    assert_eq!(moved.devices, ["n1/gpu1"]);
    let retest = moved.open.unwrap().retest.unwrap();
    assert_eq!(retest, "fleetctl burn-in --retest 1 --only n1/gpu1");

    site.uuids.reverse();
    site.install("n1/gpu1 ok");
    assert_eq!(site.rows(), "n1/gpu1 pass, n1/0000:00:00.0 fail");

    site.uuids[0] = "GPU-new";
    site.install(SOUND);
    assert_eq!(site.rows(), "n1/gpu0 untested, n1/gpu1 pass");
}

#[test]
fn an_acknowledgement_silences_one_finding_until_its_date() {
    const THROTTLED: &str = "n1/gpu0 slowed:50; n1/gpu1 ok";
    let mut site = Site::new();
    site.usual(THROTTLED);
    let acknowledgement = Acknowledgement {
        by: "ann".into(),
        reason: "known".into(),
        until: timestamp(9 * DAY_MS),
    };
    let mut silence = |name, code| {
        let changes = site
            .state
            .acknowledge(&site.nodes, name, code, Some(&acknowledgement));
        changes.findings.len()
    };
    assert_eq!(silence("n1/gpu1", None), 0);
    assert_eq!(silence("n1", Some("overheats")), 0);
    assert_eq!(silence("gpu-A", None), 1);

    site.usual(THROTTLED);
    let before_its_end = site.report_on_day(8);
    assert!(before_its_end.findings.is_empty() && before_its_end.exclude.is_none());
    assert_eq!(codes(&before_its_end.acknowledged), ["slowed-by-heat"]);
    let at_its_end = site.report_on_day(9);
    assert!(at_its_end.acknowledged.is_empty() && at_its_end.exclude.is_some());
    assert_eq!(codes(&at_its_end.findings), ["slowed-by-heat"]);

    assert_eq!(site.usual(BAD), ["memory-stuck-bit"]);
    let with_another = site.report_on_day(8);
    assert_eq!(codes(&with_another.findings), ["memory-stuck-bit"]);
    assert_eq!(codes(&with_another.acknowledged), ["slowed-by-heat"]);
    assert!(with_another.exclude.is_some());
}

#[test]
fn a_logged_fault_counts_once_and_only_if_no_test_came_after_it() {
    let mut site = Site::new();
    site.usual(SOUND);
    assert_eq!(site.log_fault(DAY_MS / 2), 0, "the first run came after it");
    assert_eq!(site.log_fault(DAY_MS + 5000), 1);
    assert_eq!(site.log_fault(DAY_MS + 6000), 0);
    assert_eq!(site.log_fault(3 * DAY_MS - 5000), 0);

    let every_test: Vec<_> = Test::all().filter(|&test| test != Test::Peer).collect();
    site.usual(SOUND);
    site.burn_in(SOUND, &every_test, 1000);
    assert_eq!(
        site.rows(),
        "n1/gpu0 suspect, n1/gpu1 pass",
        "it was logged again after that run began"
    );
    site.burn_in(SOUND, &every_test, 1000);
    assert_eq!(site.rows(), "n1/gpu0 pass, n1/gpu1 pass");
}

#[test]
fn only_a_confirmed_failure_of_hardware_condemns_a_node() {
    for (log, expected) in [
        (BAD, "fail"),
        (SOUND, "pass"),
        ("n1/gpu0 bit:8; n1/gpu1 ok; n1/gpu0 retest", "suspect"),
        ("n1/gpu0 everywhere; n1/gpu1 everywhere", "untested"),
    ] {
        let mut site = Site::new();
        site.usual(log);
        let found = site.first_node_verdict();
        assert_eq!(found.verdict, expected, "{log}");
        assert_eq!(found.condemned, log == BAD, "{log}");
        assert_eq!(found.sound, log == SOUND, "{log}");
    }
}

#[test]
fn a_hot_room_is_cleared_only_by_as_long_a_load() {
    let mut site = Site::new();
    site.uuids = ["", ""];
    let all_cards = |state: &str| {
        let cards = ["a/gpu0", "a/gpu1", "b/gpu0", "b/gpu1"];
        cards.map(|card| format!("{card} {state}")).join(";")
    };
    assert_eq!(
        site.burn_in(&all_cards("too-hot"), &[Test::March], 60_000),
        ["room-too-hot"]
    );
    site.burn_in(&all_cards("ok"), &[Test::March], 1000);
    assert!(!site.rows().contains("pass"), "{}", site.rows());
    site.burn_in(&all_cards("ok"), &[Test::March], 60_000);
    assert_eq!(site.rows().matches("pass").count(), 4);
}

#[test]
fn another_fault_clears_no_finding() {
    let mut site = Site::new();
    site.usual(BAD);
    site.usual("n1/gpu0 lost; n1/gpu1 ok");
    let mut open = codes(&site.findings());
    open.sort();
    assert_eq!(open, ["device-lost", "memory-stuck-bit"]);
}

#[test]
fn a_nodes_fault_stays_with_the_node_and_its_cards_leave_untested() {
    let mut site = Site::new();
    let only_together = "n1/gpu0 crashed; n1/gpu1 crashed; n1/gpu0 retest; n1/gpu1 retest; \
                         n1/gpu0 together crashed; n1/gpu1 together crashed";
    assert_eq!(site.usual(only_together), ["cards-fail-together"]);
    site.install(&SOUND.replace("n1", "n2"));
    assert_eq!(site.rows(), "n2/gpu0 untested, n2/gpu1 untested");
    assert_eq!(site.report_on_day(0).exclude, None);
    assert_eq!(site.first_node_verdict().verdict, "untested");
}

#[test]
fn a_doubt_about_a_node_does_not_condemn_it_once_its_failed_card_is_replaced() {
    let mut site = Site::new();
    site.usual(SOUND);
    let mut report = fixture::report(BAD);
    report.findings.push(Finding {
        nodes: vec!["n1".into()],
        ..Code::CardMissing.finding(Confidence::Confirmed, "", "")
    });
    report.devices[0].uuid = Some("GPU-a".into());
    report.devices[0].pci_address = Some("0000:00:00.0".into());
    let run = Run {
        id: 2,
        spec: Some(BurnInSpec::default().into()),
        ..Run::default()
    };
    site.state
        .apply(updates_of_run(&run, &Evidence::default(), &report));
    assert!(site.first_node_verdict().condemned);

    site.uuids[0] = "GPU-new";
    site.install(SOUND);
    assert_eq!(site.first_node_verdict().verdict, "suspect");
    assert!(!site.first_node_verdict().condemned);
}

#[test]
fn a_forgotten_nodes_card_keeps_its_finding_but_is_not_missed() {
    let mut site = Site::new();
    site.usual(BAD);
    site.state.forget(&["n1".to_owned()].into());
    site.install("n1/gpu1 ok");
    assert_eq!(site.rows(), "n1/gpu1 pass");
    site.install("n2/gpu0 ok");
    assert_eq!(site.rows(), "n2/gpu0 fail");
}

#[test]
fn what_a_card_keeps_does_not_grow_with_the_fleet() {
    let largest_state = |nodes: u32| {
        let log: Vec<_> = (0..nodes)
            .map(|node| format!("host-{node}x/gpu0 cancelled"))
            .collect();
        let mut site = Site::new();
        site.usual(&log.join(";"));
        let sizes = site
            .state
            .states
            .values()
            .map(|state| format!("{state:?}").len());
        sizes.max().unwrap()
    };
    assert!(largest_state(800) <= largest_state(200) + 20);
}

/// A card's state as release 273544e stored it, with its description and some text left out. In
/// `tests`, 4 is the bit of the march.
const STORED_STATE: &str = r#"["card/GPU-a", {
    "place": "n1/gpu0",
    "tested": {"run": 1, "time": "1970-01-01T06:00:00Z", "suite": "quick", "every_test": false},
    "tested_from": "1970-01-01T05:00:00Z",
    "faults": [{
        "finding": {
            "code": "card-lost", "cause": "hardware", "component": "pcie",
            "confidence": "confirmed",
            "follows": ["device"], "confounded_with": [], "devices": ["n1/gpu0"], "nodes": [],
            "jobs": [], "summary": "", "evidence": [], "action": "reseat", "next_step": "",
            "replay": null,
            "open": {
                "id": "0123456789ab", "since": "1970-01-01T07:00:00Z", "run": null, "retest": null,
                "acknowledgement": null
            }
        },
        "verdict": "suspect",
        "needs": {
            "tests": 4, "budget_seconds": 1.0, "suite": null, "peers": 0, "neighbours": 0,
            "whole_node": false, "nodes": 0, "job": null
        },
        "logged": "1970-01-01T20:00:00Z"
    }],
    "card": null
}]"#;

#[test]
fn a_state_that_the_release_stored_means_the_same() {
    let mut site = Site::new();
    site.state = FleetState::new([serde_json::from_str(STORED_STATE).unwrap()]);
    let written_again = serde_json::to_value(site.state.states.first_key_value()).unwrap();
    // A finding has since gained its ranks, of which a stored one has none.
    let written_again = written_again.to_string().replace(r#""ranks":[],"#, "");
    assert_eq!(
        written_again.parse::<serde_json::Value>().unwrap(),
        STORED_STATE.parse::<serde_json::Value>().unwrap()
    );

    site.usual(SOUND); // It began at 18:00, before the fault was logged.
    site.burn_in(SOUND, &[Test::Matmul], 1000);
    site.burn_in(SOUND, &[Test::March], 999);
    assert_eq!(site.rows(), "n1/gpu0 suspect, n1/gpu1 pass");
    site.usual(SOUND);
    assert_eq!(site.rows(), "n1/gpu0 pass, n1/gpu1 pass");
}

#[test]
fn a_card_that_hung_is_cleared_by_a_pass_on_its_own() {
    let mut site = Site::new();
    let hang = "n1/gpu0 hung; n1/gpu1 ok; n1/gpu0 retest hung; n1/gpu1 control:n1/gpu0";
    assert_eq!(site.usual(hang), ["device-hangs"]);
    site.usual("n1/gpu0 ok");
    assert_eq!(codes(&site.findings()), [""; 0]);
}

#[test]
fn a_link_is_cleared_by_its_two_cards_and_a_common_end_only_by_all() {
    let three = format!("{SOUND}; n1/gpu2 ok");
    let retest_two = |site: &mut Site| {
        site.only = vec!["n1/gpu0".into(), "n1/gpu1".into()];
        site.usual(&three);
    };
    let mut site = Site::new();
    site.usual(&format!("{three}; n1/gpu0 link:1 damaged"));
    assert!(codes(&site.findings()).contains(&"link-damages-copies".into()));
    retest_two(&mut site);
    assert_eq!(codes(&site.findings()), [""; 0]);

    let bad_links = "n1/gpu0 link:1 damaged; n1/gpu0 link:2 damaged";
    site.usual(&format!("{three}; n1/gpu1 link:2; {bad_links}"));
    retest_two(&mut site);
    assert_eq!(codes(&site.findings()), ["card-links-damage-copies"]);
    site.usual(&three);
    assert_eq!(codes(&site.findings()), [""; 0]);
}
