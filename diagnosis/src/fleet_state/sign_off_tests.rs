//! Tests of sign-offs and standings, over several runs.

use fleet_proto::{BurnInSpec, Expectations, NetworkSpec, Test, TestPlan, Thresholds};

use super::network_fixture::{Draft, Fleet};
use super::records::MOST_RECORDS;
use super::tests::{BAD, DAY_MS, SOUND, Site, codes};
use super::{FleetState, NodeStanding, Requirement, StateKey};
use crate::{Acknowledgement, Cause, Code, CollectiveOutcome, Report, Verdict, timestamp};

fn suite(name: &str, tests: &[Test], seconds: u64) -> BurnInSpec {
    let plan = |&test: &Test| TestPlan {
        test: test.into(),
        min_rounds: 1,
        first_round: 0,
    };
    BurnInSpec {
        gpus: true,
        suite: name.into(),
        tests: tests.iter().map(plan).collect(),
        duration_ms: 1000 * seconds,
        ..BurnInSpec::default()
    }
}

fn long() -> BurnInSpec {
    suite("long", &[Test::March, Test::Copy, Test::Retention], 900)
}

fn short() -> BurnInSpec {
    suite("short", &[Test::March], 60)
}

fn requirement(suite: Option<BurnInSpec>, max_age_days: Option<u64>) -> Requirement {
    Requirement {
        suite,
        suite_argument: "my suite.toml".into(),
        max_age_ms: max_age_days.map(|days| days * DAY_MS),
    }
}

impl Site {
    fn sign_off(&self, suite: Option<BurnInSpec>, max_age_days: Option<u64>, day: u64) -> Report {
        let required = requirement(suite, max_age_days);
        let report = self
            .state
            .sign_off(&self.nodes, |_| true, &required, day * DAY_MS);
        let is_met = report.sign_off.as_ref().unwrap().met;
        assert_eq!(is_met, report.cause == Cause::None);
        report
    }

    /// Why the first card does not meet the suite. It is empty if it does.
    fn shortfall(&self, suite: BurnInSpec) -> String {
        let first = self.sign_off(Some(suite), None, 0).devices.remove(0);
        first.sign_off.unwrap().shortfall.unwrap_or_default()
    }

    fn standing(&self, suite: &BurnInSpec) -> NodeStanding {
        self.state.standings(&self.nodes, suite, 0).remove(0)
    }
}

#[test]
fn a_lesser_pass_neither_erases_nor_renews_a_greater_one() {
    let mut site = Site::new();
    site.run(SOUND, long());
    for _ in 0..2 * MOST_RECORDS {
        site.run(SOUND, short());
    }
    assert!(
        site.sign_off(Some(long()), Some(30), 31)
            .findings
            .is_empty()
    );
    assert!(site.sign_off(None, Some(30), 32).findings.is_empty());

    let stale = site.sign_off(Some(long()), Some(30), 32);
    assert_eq!(codes(&stale.findings), ["pass-too-old"]);
    assert_eq!(stale.cause.exit_status(), 14);
    assert_eq!(stale.exclude, None);
    assert_eq!(stale.devices[0].verdict, Verdict::Untested);
    let runs: Vec<_> = stale.devices[0]
        .passes
        .iter()
        .map(|pass| pass.run)
        .collect();
    assert_eq!(runs, [17, 1]);
    assert_eq!(
        stale.findings[0].next_step,
        "Run `fleetctl burn-in --nodes n1 --suite 'my suite.toml'`."
    );
}

#[test]
fn a_suite_is_met_by_what_a_run_held_and_not_by_its_name() {
    fn thresholds(spec: &mut BurnInSpec) -> &mut Thresholds {
        spec.thresholds.get_or_insert(Thresholds::USUAL)
    }
    fn expect(spec: &mut BurnInSpec) -> &mut Expectations {
        spec.expect.get_or_insert_default()
    }
    type Change = fn(&mut BurnInSpec);
    let stricter: [(Change, &str); 10] = [
        (
            |spec| spec.tests.extend(suite("", &[Test::Int], 0).tests),
            "lacked int",
        ),
        (|spec| spec.duration_ms += 1000, "budget was 15m"),
        (|spec| spec.tests[0].min_rounds = 6, "6 rounds of march"),
        (|spec| thresholds(spec).hold_ms = 61_000, "retention"),
        (|spec| thresholds(spec).slower_percent = 5, "slower_percent"),
        (|spec| thresholds(spec).hotter_c = 20, "hotter_c"),
        (
            |spec| thresholds(spec).corrected_errors_by_rate = false,
            "corrected_errors",
        ),
        (
            |spec| {
                thresholds(spec).pcie_replays = 5;
                thresholds(spec).pcie_replays_by_rate = false;
            },
            "pcie_replays",
        ),
        (|spec| expect(spec).majority = true, "expect.majority"),
        (
            |spec| expect(spec).stated.extend([("gpus".into(), "2".into())]),
            "expect.gpus",
        ),
    ];
    for (change, reason) in stricter {
        let mut strict = long();
        change(&mut strict);
        let mut site = Site::new();
        site.run(SOUND, long());
        let shortfall = site.shortfall(strict.clone());
        assert!(
            shortfall.contains(reason),
            "{reason} is not in {shortfall:?}"
        );

        let mut site = Site::new();
        site.run(
            SOUND,
            BurnInSpec {
                suite: "other".into(),
                ..strict.clone()
            },
        );
        assert_eq!(site.shortfall(strict), "", "{reason}");
        assert_eq!(site.shortfall(long()), "", "{reason}");
    }
}

#[test]
fn a_higher_floor_meets_a_lower_one() {
    let with_lanes = |lanes: &str| BurnInSpec {
        expect: Some(Expectations {
            majority: false,
            stated: [("pcie_width".into(), lanes.into())].into(),
        }),
        ..short()
    };
    let mut site = Site::new();
    site.run("n1/gpu0 lanes:16", with_lanes("8"));
    assert_eq!(site.shortfall(with_lanes("4")), "");
    assert!(site.shortfall(with_lanes("16")).contains("pcie_width"));
}

#[test]
fn only_the_tests_that_apply_are_required_and_an_old_agent_lacks_the_new_ones() {
    let with = |test| suite("own", &[Test::March, test], 60);
    let mut site = Site::new();
    site.run("n1/gpu0 ok", short());
    assert_eq!(site.shortfall(with(Test::TensorFp8)), "");
    assert_eq!(site.shortfall(with(Test::Peer)), "");

    site.run("n1/gpu0 ok", with(Test::Fp32Ranges));
    assert!(
        site.shortfall(with(Test::Fp32Ranges))
            .contains("lacked fp32-ranges")
    );
    let standing = site.standing(&with(Test::Fp32Ranges));
    assert_eq!(standing.passed_unix_ms, None);
    assert_eq!(standing.given_unix_ms, Some(2 * DAY_MS));
}

#[test]
fn a_card_that_failed_has_had_only_the_tests_that_it_got_to() {
    let mut site = Site::new();
    site.run(BAD, long());
    let card = site.report_on_day(2).devices.remove(0);
    assert_eq!(card.tested.unwrap().tests, ["march"]);
    assert!(card.not_tested.contains(&"copy".into()));
    assert_eq!(site.standing(&long()).given_unix_ms, Some(DAY_MS));
}

#[test]
fn a_card_that_was_tested_alone_has_had_no_test_of_its_links() {
    let with_links = suite("own", &[Test::March, Test::Peer], 60);
    let mut site = Site::new();
    site.run("n1/gpu0 ok", with_links.clone());
    assert_eq!(site.shortfall(with_links.clone()), "");
    site.install(SOUND);
    assert!(site.shortfall(with_links.clone()).contains("lacked peer"));
    site.run(&format!("{SOUND}; n1/gpu0 link:1"), with_links.clone());
    assert_eq!(site.shortfall(with_links), "");
}

#[test]
fn a_pass_from_before_a_fault_does_not_count_and_an_open_fault_keeps_its_status() {
    let mut site = Site::new();
    site.run(SOUND, long());
    site.run(BAD, short());
    let failed = site.sign_off(Some(long()), None, 3);
    assert_eq!(codes(&failed.findings), ["memory-stuck-bit"]);
    assert_eq!(failed.cause, Cause::Hardware);

    site.run(SOUND, short());
    assert!(site.report_on_day(4).findings.is_empty());
    assert_eq!(site.shortfall(long()), "it has had a fault since it passed");
    let verdicts = site.sign_off(Some(long()), None, 4).devices;
    assert_eq!(verdicts[1].verdict, Verdict::Pass);
    site.run(SOUND, long());
    assert_eq!(site.shortfall(long()), "");
}

#[test]
fn an_xid_and_a_fault_of_the_node_void_earlier_passes_and_a_busy_card_does_not() {
    let basic: Vec<_> = Test::all()
        .filter(|test| test.is_in_every_suite() && !test.needs_two_cards())
        .collect();
    let mut site = Site::new();
    site.run(SOUND, long());
    site.run("n1/gpu0 cancelled; n1/gpu1 cancelled", long());
    assert_eq!(site.shortfall(long()), "");
    assert_eq!(site.standing(&long()).given_unix_ms, Some(DAY_MS));

    site.log_fault(2 * DAY_MS + 5000);
    assert_eq!(
        site.standing(&long()).open_xid_unix_ms,
        Some(2 * DAY_MS + 5000)
    );
    site.run(SOUND, suite("quick", &basic, 60));
    assert_eq!(site.standing(&long()).open_xid_unix_ms, None);
    assert_eq!(site.shortfall(long()), "it has had a fault since it passed");

    site.run(SOUND, long());
    let only_together = "n1/gpu0 crashed; n1/gpu1 crashed; n1/gpu0 retest; n1/gpu1 retest; \
                         n1/gpu0 together crashed; n1/gpu1 together crashed";
    site.run(only_together, short());
    site.run(SOUND, short());
    assert_eq!(site.shortfall(long()), "it has had a fault since it passed");
}

#[test]
fn silencing_a_fault_does_not_sign_its_card_off() {
    let mut site = Site::new();
    site.run(BAD, long());
    let silence = Acknowledgement {
        by: "ann".into(),
        reason: "known".into(),
        until: timestamp(9 * DAY_MS),
    };
    site.state
        .acknowledge(&site.nodes, "n1", None, Some(&silence));
    assert_eq!(site.report_on_day(2).cause, Cause::None);
    let report = site.sign_off(Some(long()), None, 2);
    assert_eq!(codes(&report.findings), ["suite-not-passed"]);
    assert_eq!(report.devices[0].verdict, Verdict::Fail);
}

#[test]
fn a_suite_covers_its_own_kinds_of_device() {
    let with_host = BurnInSpec {
        host: true,
        ..long()
    };
    let mut site = Site::new();
    site.run(SOUND, long());
    let plain = site.report_on_day(2);
    assert_eq!(plain.devices.len(), 2);
    assert!(
        plain
            .not_tested
            .contains(&"the host memory and cores of n1".into())
    );
    let report = site.sign_off(Some(with_host.clone()), None, 2);
    assert_eq!(codes(&report.findings), ["never-tested"]);
    assert_eq!(report.devices[2].id, "n1/host");
    assert_eq!(site.standing(&with_host).passed_unix_ms, None);

    // A host has no test of copies or retention.
    let of_host = BurnInSpec {
        gpus: false,
        host: true,
        ..suite("own", &[Test::March], 900)
    };
    site.run(&format!("{SOUND}; n1/host ok"), of_host);
    assert_eq!(
        site.sign_off(Some(with_host.clone()), None, 2).cause,
        Cause::None
    );
    assert_eq!(site.standing(&with_host).passed_unix_ms, Some(DAY_MS));
}

#[test]
fn a_suite_with_the_network_needs_a_whole_and_uncapped_test_of_it() {
    let network = NetworkSpec {
        tcp: true,
        rdma: true,
        ..NetworkSpec::default()
    };
    let cluster = BurnInSpec {
        network: Some(network.clone()),
        ..suite("c", &[Test::March], 1)
    };
    let required = requirement(Some(cluster), None);
    let mut fleet = Fleet::new();
    let reasons_after = |fleet: &mut Fleet, network: NetworkSpec, only: &[&str]| {
        let mut draft = fleet.draft("tcp rdma");
        draft.spec.network = Some(network);
        draft.spec.only = only.iter().map(|&id| id.into()).collect();
        fleet.end(&draft);
        let report = fleet.state.sign_off(&fleet.nodes(), |_| true, &required, 0);
        let evidence = report
            .findings
            .into_iter()
            .flat_map(|finding| finding.evidence);
        evidence
            .map(|line| line.text)
            .collect::<Vec<_>>()
            .join("; ")
    };
    fleet.pass("gpu");
    let capped = NetworkSpec {
        max_mbit_per_s: 100,
        ..network.clone()
    };
    assert!(reasons_after(&mut fleet, capped, &[]).contains("8 devices of n[1-4]: its best pass"));
    assert_eq!(
        reasons_after(&mut fleet, network.clone(), &["n1"]),
        "3 networks of n[2-4]: its best pass falls short: its rate was capped"
    );
    assert_eq!(reasons_after(&mut fleet, network, &[]), "");
}

#[test]
fn a_card_that_the_driver_does_not_list_is_not_signed_off() {
    let mut site = Site::new();
    site.run(SOUND, long());
    site.nodes[0].pci_cards.resize(3, Default::default());
    assert_eq!(site.report_on_day(2).cause, Cause::None);
    let report = site.sign_off(Some(long()), None, 2);
    assert_eq!(codes(&report.findings), ["suite-not-passed"]);
    assert_eq!(report.nodes[0].verdict, Verdict::Untested);
}

/// Whether a fleet is signed off for the network, after a test of it that `change` has spoilt and
/// whose findings are silenced.
fn is_network_signed_off(change: impl Fn(Draft) -> Draft) -> bool {
    let mut fleet = Fleet::new();
    fleet.pass("gpu");
    let draft = change(fleet.draft("tcp rdma nccl across"));
    fleet.end(&draft);
    let silence = Acknowledgement {
        by: "ann".into(),
        reason: "known".into(),
        until: timestamp(9 * DAY_MS),
    };
    let nodes = fleet.nodes();
    fleet.state.acknowledge(&nodes, "n1", None, Some(&silence));
    let required = requirement(Some(draft.spec), None);
    let report = fleet.state.sign_off(&nodes, |_| true, &required, 0);
    assert!(report.findings.iter().all(|it| it.is(Code::SuiteNotPassed)));
    report.findings.is_empty()
}

#[test]
fn neither_an_all_reduce_that_was_cut_short_nor_a_silenced_fault_is_signed_off() {
    assert!(is_network_signed_off(|draft| draft));
    assert!(!is_network_signed_off(|mut draft| {
        let network = draft.report.network.as_mut().unwrap();
        network.collectives[0].outcome = CollectiveOutcome::NotRun;
        draft
    }));
    assert!(!is_network_signed_off(|draft| {
        draft.blaming("n1", Code::AllReduceWrongSums, Verdict::Fail)
    }));
}

#[test]
fn a_pass_that_the_release_stored_has_an_age_but_meets_no_suite() {
    let stored = r#"["card/GPU-a", {
        "place": "n1/gpu0", "tested_from": "1970-01-01T05:00:00Z", "faults": [], "card": null,
        "tested": {"run": 1, "time": "1970-01-01T06:00:00Z", "suite": "long", "every_test": true}
    }]"#;
    let mut site = Site::new();
    site.state = FleetState::new([serde_json::from_str(stored).unwrap()]);
    site.install("n1/gpu0 ok");
    assert_eq!(site.sign_off(None, Some(2), 2).cause, Cause::None);
    assert_eq!(
        codes(&site.sign_off(None, Some(2), 3).findings),
        ["pass-too-old"]
    );
    assert!(site.shortfall(long()).contains("an older fleetctl"));
    assert!(!site.standing(&long()).has_new_card);
}

#[test]
fn a_standing_tells_of_new_cards_new_drivers_and_failed_tests() {
    let mut site = Site::new();
    site.install(SOUND);
    let unknown = site.standing(&short());
    assert!(unknown.is_covered && unknown.has_new_card && !unknown.has_new_driver);
    assert_eq!([unknown.passed_unix_ms, unknown.given_unix_ms], [None; 2]);

    site.run(SOUND, long());
    site.run(BAD, short());
    let expected = NodeStanding {
        node: "n1".into(),
        is_covered: true,
        given_unix_ms: Some(2 * DAY_MS),
        is_condemned: true,
        ..NodeStanding::default()
    };
    assert_eq!(site.standing(&short()), expected);

    site.nodes[0].driver.as_mut().unwrap().version = "2".into();
    assert!(site.standing(&short()).has_new_driver);
    site.nodes[0].boot_id = "second".into();
    assert!(site.standing(&short()).has_rebooted);
    site.nodes[0].gpus[0].uuid = "GPU-new".into();
    assert!(site.standing(&short()).has_new_card);
}

#[test]
fn a_restart_from_before_a_failure_is_no_repair() {
    let mut site = Site::new();
    site.run(SOUND, short());
    site.boot_id = "second";
    let only_gpu0 = BurnInSpec {
        only: vec!["n1/gpu0".into()],
        ..short()
    };
    site.run(BAD, only_gpu0);
    let standing = site.standing(&short());
    assert!(standing.is_condemned && !standing.has_rebooted);
}

#[test]
fn a_card_is_no_news_to_a_suite_that_tests_only_hosts() {
    let mut site = Site::new();
    site.install(SOUND);
    let hosts = BurnInSpec {
        gpus: false,
        host: true,
        ..short()
    };
    let standing = site.standing(&hosts);
    assert!(standing.is_covered && !standing.has_new_card);
}

#[test]
fn the_latest_of_each_figure_outlasts_a_run_that_did_not_measure_it() {
    let mut site = Site::new();
    site.run("n1/gpu0 speed:900 corrected:3", short());
    site.run("n1/gpu0 corrected:1", short());
    let card = site.report_on_day(3).devices.remove(0);
    assert!(card.speeds.as_ref().unwrap().memory_gb_per_s.is_some());
    let measured = card.measurements().unwrap();
    assert_eq!(
        [measured.ecc_corrected, measured.wrong_values],
        [Some(1), Some(0)]
    );
}

/// Whatever a card is given, it signs off exactly as a memory of every run would have it, unless it
/// has had to forget one. Then it may only be stricter. A restart changes nothing.
#[test]
fn a_card_signs_off_as_if_it_remembered_every_run() {
    const TESTS: [Test; 4] = [Test::March, Test::Copy, Test::Int, Test::Matmul];
    let random_suite = |random: &mut fastrand::Rng| {
        let mut tests = TESTS.to_vec();
        tests.retain(|&test| test == Test::March || random.bool());
        suite("random", &tests, random.u64(1..=4))
    };
    let key = StateKey::Card("GPU-a".into());
    for seed in 0..100 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut site = Site::new();
        let mut since_fault = Vec::new();
        let mut was_full = false;
        for day in 1..=20 {
            let given = random_suite(&mut random);
            if random.u32(..8) == 0 {
                site.run(BAD, given);
                since_fault.clear();
            } else {
                site.run(SOUND, given.clone());
                since_fault.push((day * DAY_MS, given));
            }
            let stored = serde_json::to_string(&Vec::from_iter(&site.state.states)).unwrap();
            site.state = FleetState::new(serde_json::from_str::<Vec<_>>(&stored).unwrap());
            let kept = site.state.states[&key].records.len();
            assert!(kept <= MOST_RECORDS);
            was_full |= kept == MOST_RECORDS;

            let required = random_suite(&mut random);
            let enough = since_fault.iter().rfind(|(_, given)| {
                let has_tests = required.tests.iter().all(|test| given.tests.contains(test));
                has_tests && given.duration_ms >= required.duration_ms
            });
            let expected = enough.map(|(ended_ms, _)| timestamp(*ended_ms));
            let card = site.sign_off(Some(required), None, day).devices.remove(0);
            let found = card.sign_off.unwrap().pass.map(|pass| pass.time);
            assert!(
                found == expected || (was_full && found < expected),
                "seed {seed}, day {day}"
            );
        }
    }
}
