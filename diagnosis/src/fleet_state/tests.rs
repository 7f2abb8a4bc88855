use fleet_proto::*;

use super::{FleetState, update_of_fault, updates_of_run};
use crate::{
    Acknowledgement, Confidence, Evidence, Finding, Report, codes, fixture, judge, timestamp,
};

const BAD: &str = "n1/gpu0 bit:8; n1/gpu1 ok; n1/gpu0 retest bit:8; n1/gpu1 control:n1/gpu0";
const SOUND: &str = "n1/gpu0 ok; n1/gpu1 ok";
const DAY_MS: u64 = 86_400_000;

#[derive(Default)]
struct Site {
    ledger: FleetState,
    nodes: Vec<Inventory>,
    runs: u64,
    /// Of the cards of every node, by index.
    uuids: Vec<&'static str>,
}

impl Site {
    fn new() -> Self {
        Self {
            uuids: vec!["GPU-a", "GPU-b"],
            ..Self::default()
        }
    }

    fn evidence(&mut self, log: &str) -> Evidence {
        let mut evidence = fixture::evidence(log);
        for gpu in evidence
            .nodes
            .values_mut()
            .flat_map(|node| &mut node.inventory.gpus)
        {
            gpu.uuid = self.uuids[gpu.index as usize].into();
            gpu.pci_address = format!("0000:0{}:00.0", gpu.index);
        }
        self.nodes = evidence
            .nodes
            .values()
            .map(|node| node.inventory.clone())
            .collect();
        evidence
    }

    /// Gives the codes that are news.
    fn run(&mut self, log: &str, tests: &[Test], duration_ms: u64) -> Vec<String> {
        self.runs += 1;
        let tests = tests
            .iter()
            .map(|&test| TestPlan {
                test: test.into(),
                ..TestPlan::default()
            })
            .collect();
        let spec = BurnInSpec {
            gpus: true,
            tests,
            duration_ms,
            ..BurnInSpec::default()
        };
        let spec = Some(spec.into());
        let state = run::State::Finished.into();
        let ended_unix_ms = Some(self.runs * DAY_MS);
        let run = Run {
            id: self.runs,
            spec,
            state,
            ended_unix_ms,
            started_unix_ms: self.runs * DAY_MS - DAY_MS / 4,
            ..Run::default()
        };
        let evidence = self.evidence(log);
        let changes = self
            .ledger
            .take_in(updates_of_run(&run, &evidence, &judge(&run, &evidence)));
        changes
            .findings
            .into_iter()
            .map(|finding| finding.code)
            .collect()
    }

    fn usual(&mut self, log: &str) -> Vec<String> {
        self.run(log, &[Test::March], 1000)
    }

    fn report(&self, day: u64) -> Report {
        self.ledger.report(&self.nodes, |_| true, day * DAY_MS)
    }

    fn rows(&self) -> String {
        let rows = self
            .report(0)
            .devices
            .into_iter()
            .map(|it| format!("{} {}", it.id, it.verdict));
        rows.collect::<Vec<_>>().join(", ")
    }
}

#[test]
fn only_a_pass_as_thorough_as_the_failing_test_clears_a_finding() {
    let mut site = Site::new();
    assert_eq!(site.usual(BAD), ["memory-stuck-bit"]);
    let id = |site: &Site| site.report(0).findings[0].open.clone().unwrap().id;
    let first = id(&site);
    assert_eq!((site.usual(BAD), id(&site)), (Vec::new(), first));
    site.run(SOUND, &[Test::Matmul], 1000);
    site.run(SOUND, &[Test::March], 999);
    site.usual("n1/gpu0 cancelled; n1/gpu1 cancelled");
    site.usual("n1/gpu0 bit:8; n1/gpu1 ok; n1/gpu0 retest");
    assert_eq!(site.rows(), "n1/gpu0 fail, n1/gpu1 pass");
    site.run(SOUND, &[Test::Matmul, Test::March], 2000);
    assert_eq!(
        (&*site.rows(), site.report(0).findings.len()),
        ("n1/gpu0 pass, n1/gpu1 pass", 0)
    );
}

#[test]
fn a_card_is_untested_until_a_test_ends_and_again_after_unexplained_trouble() {
    let mut site = Site::new();
    site.evidence(SOUND);
    assert_eq!(site.report(0).findings[0].code, "never-tested");
    assert_eq!(site.usual("n1/gpu0 cancelled; n1/gpu1 ok").len(), 0);
    assert_eq!(
        site.report(0)
            .findings
            .iter()
            .map(|it| &it.code)
            .collect::<Vec<_>>(),
        ["cancelled"]
    );
    site.usual("n1/gpu0 ok; n1/gpu1 hung; n1/gpu1 retest");
    assert_eq!(site.rows(), "n1/gpu0 pass, n1/gpu1 untested");
}

#[test]
fn a_finding_follows_its_card_outlasts_its_loss_and_leaves_with_it() {
    let mut site = Site::new();
    site.usual(BAD);
    site.uuids.reverse();
    site.evidence(SOUND);
    let moved = site.report(0).findings.remove(0);
    assert_eq!(
        (&*moved.devices[0], moved.open.unwrap().retest.as_deref()),
        (
            "n1/gpu1",
            Some("fleetctl burn-in --retest 1 --only n1/gpu1")
        )
    );
    site.uuids.reverse();
    site.evidence("n1/gpu1 ok");
    assert_eq!(site.rows(), "n1/gpu1 pass, n1/0000:00:00.0 fail");
    site.uuids[0] = "GPU-new";
    site.evidence(SOUND);
    assert_eq!(site.rows(), "n1/gpu0 untested, n1/gpu1 pass");
}

#[test]
fn an_acknowledgement_silences_one_finding_until_its_date() {
    let mut site = Site::new();
    site.usual("n1/gpu0 slowed:50; n1/gpu1 ok");
    let until = Some(Acknowledgement {
        by: "ann".into(),
        reason: "known".into(),
        until: timestamp(9 * DAY_MS),
    });
    let mut found = |name, code| {
        site.ledger
            .acknowledge(&site.nodes, name, code, until.clone())
            .findings
            .len()
    };
    assert_eq!(
        [
            found("n1/gpu1", ""),
            found("n1", "overheats"),
            found("gpu-A", "")
        ],
        [0, 0, 1]
    );
    site.usual("n1/gpu0 slowed:50; n1/gpu1 ok");
    let counts = |report: Report| {
        (
            report.findings.len(),
            report.acknowledged.len(),
            report.exclude.is_some(),
        )
    };
    assert_eq!(
        [counts(site.report(8)), counts(site.report(9))],
        [(0, 1, false), (1, 0, true)]
    );
    assert_eq!(site.usual(BAD), ["memory-stuck-bit"]);
    assert_eq!(counts(site.report(8)), (1, 1, true));
}

#[test]
fn a_logged_fault_counts_once_and_only_if_no_test_came_after_it() {
    let mut site = Site::new();
    site.usual(SOUND);
    let mut news = |unix_ms| {
        let device = "n1/gpu0".into();
        let code = "card-lost".into();
        let kind = card_event::Kind::Fault.into();
        let word = update_of_fault(
            &site.nodes[0],
            &CardEvent {
                device,
                code,
                kind,
                unix_ms,
                ..CardEvent::default()
            },
        );
        site.ledger.take_in(vec![word.unwrap()]).findings.len()
    };
    assert_eq!(
        [DAY_MS / 2, DAY_MS + 5000, DAY_MS + 6000].map(&mut news),
        [0, 1, 0]
    );
    assert_eq!(news(3 * DAY_MS - 5000), 0);
    let every_test: Vec<_> = Test::all().filter(|&test| test != Test::Peer).collect();
    site.usual(SOUND);
    site.run(SOUND, &every_test, 1000);
    assert_eq!(
        site.rows(),
        "n1/gpu0 suspect, n1/gpu1 pass",
        "it was logged again after that run began"
    );
    site.run(SOUND, &every_test, 1000);
    assert_eq!(site.rows(), "n1/gpu0 pass, n1/gpu1 pass");
}

#[test]
fn only_a_confirmed_failure_of_hardware_condemns_a_node() {
    for (log, expected) in [
        (BAD, ("fail", true, false)),
        (SOUND, ("pass", false, true)),
        (
            "n1/gpu0 bit:8; n1/gpu1 ok; n1/gpu0 retest",
            ("suspect", false, false),
        ),
        (
            "n1/gpu0 everywhere; n1/gpu1 everywhere",
            ("untested", false, false),
        ),
    ] {
        let mut site = Site::new();
        site.usual(log);
        let found = site.ledger.verdicts(&site.nodes, 0).remove(0);
        assert_eq!(
            (&*found.verdict, found.condemned, found.sound),
            expected,
            "{log}"
        );
    }
}

#[test]
fn a_hot_room_is_cleared_only_by_as_long_a_load() {
    let mut site = Site::new();
    site.uuids = vec!["", ""];
    let fleet = |state: &str| {
        ["a/gpu0", "a/gpu1", "b/gpu0", "b/gpu1"]
            .map(|card| format!("{card} {state}"))
            .join(";")
    };
    assert_eq!(
        site.run(&fleet("too-hot"), &[Test::March], 60_000),
        ["room-too-hot"]
    );
    site.run(&fleet("ok"), &[Test::March], 1000);
    assert!(!site.rows().contains("pass"), "{}", site.rows());
    site.run(&fleet("ok"), &[Test::March], 60_000);
    assert_eq!(site.rows().matches("pass").count(), 4);
}

#[test]
fn another_fault_clears_no_finding() {
    let mut site = Site::new();
    site.usual(BAD);
    site.usual("n1/gpu0 lost; n1/gpu1 ok");
    let mut codes: Vec<_> = site
        .report(0)
        .findings
        .into_iter()
        .map(|it| it.code)
        .collect();
    codes.sort();
    assert_eq!(codes, ["device-lost", "memory-stuck-bit"]);
}

#[test]
fn a_nodes_fault_stays_with_the_node_and_its_cards_leave_untested() {
    let mut site = Site::new();
    let twice = "n1/gpu0 crashed; n1/gpu1 crashed; n1/gpu0 retest; n1/gpu1 retest; n1/gpu0 together crashed; n1/gpu1 together crashed";
    assert_eq!(site.usual(twice), ["cards-fail-together"]);
    site.evidence(&SOUND.replace("n1", "n2"));
    assert_eq!(
        (&*site.rows(), site.report(0).exclude),
        ("n2/gpu0 untested, n2/gpu1 untested", None)
    );
    assert_eq!(site.ledger.verdicts(&site.nodes, 0)[0].verdict, "untested");
}

#[test]
fn a_doubt_about_a_node_does_not_condemn_it_once_its_failed_card_is_replaced() {
    let mut site = Site::new();
    site.usual(SOUND);
    let mut report = fixture::report(BAD);
    let doubt = codes::CARD_MISSING.finding(Confidence::Confirmed, "", "");
    report.findings.push(Finding {
        nodes: vec!["n1".into()],
        ..doubt
    });
    report.devices[0].uuid = Some("GPU-a".into());
    report.devices[0].pci_address = Some("0000:00:00.0".into());
    let run = Run {
        id: 2,
        spec: Some(BurnInSpec::default().into()),
        ..Run::default()
    };
    site.ledger
        .take_in(updates_of_run(&run, &Evidence::default(), &report));
    let verdict = |site: &Site| site.ledger.verdicts(&site.nodes, 0).remove(0);
    assert!(verdict(&site).condemned);
    site.uuids[0] = "GPU-new";
    site.evidence(SOUND);
    assert_eq!(
        (&*verdict(&site).verdict, verdict(&site).condemned),
        ("suspect", false)
    );
}

#[test]
fn what_a_card_keeps_does_not_grow_with_the_fleet() {
    let bytes = |nodes: u32| {
        let log: Vec<_> = (0..nodes)
            .map(|node| format!("host-{node}x/gpu0 cancelled"))
            .collect();
        let mut site = Site::new();
        site.usual(&log.join(";"));
        site.ledger
            .0
            .values()
            .map(|it| format!("{it:?}").len())
            .max()
            .unwrap()
    };
    assert!(bytes(800) <= bytes(200) + 20);
}
