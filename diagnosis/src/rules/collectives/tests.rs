//! The rule on made-up all-reduces. [`crate::collectives::fixture`] explains their words.

use fleet_proto::{BurnInSpec, Run, run};

use crate::collectives::fixture::{evidence, node, spec};
use crate::{Cause, Code, CollectiveOutcome, Evidence, Finding, Report, Verdict, collectives};

fn judge(spec: BurnInSpec, evidence: &Evidence, state: run::State) -> Report {
    let run = Run {
        spec: Some(spec.into()),
        state: state.into(),
        ..Run::default()
    };
    crate::judge(&run, evidence)
}

fn report(log: &str) -> Report {
    judge(spec(), &evidence(log), run::State::Finished)
}

/// Checks each finding's code, its nodes and their verdict, and returns the findings.
#[track_caller]
fn check(log: &str, expected: &str) -> Vec<Finding> {
    let report = report(log);
    let describe = |finding: &Finding| {
        let code = finding.code.trim_start_matches("all-reduce-");
        let mut nodes = report.nodes.iter();
        let named = nodes.find(|node| finding.nodes.contains(&node.name));
        let verdict = named.unwrap().verdict;
        format!("{code} {} {verdict}", finding.nodes.join(","))
    };
    let found: Vec<_> = report.findings.iter().map(describe).collect();
    assert_eq!(found.join("; "), expected, "{log}");
    report.findings
}

#[test]
fn clean_all_reduces_and_a_missing_library_are_no_finding() {
    check("n1 ok; n2 ok; n3 absent; n[1-2] ok", "");
    let nodes = report("n1 ok; n2 absent").nodes;
    assert_eq!(nodes[0].verdict, Verdict::Pass);
    assert_eq!(nodes[1].verdict, Verdict::Untested);
}

#[test]
fn a_node_is_blamed_only_for_sums_that_are_wrong_twice_beside_a_clean_like_node() {
    check("a wrong; a wrong; b ok", "wrong-sums a fail");
    let unexplained = "wrong-unexplained a untested";
    check("a wrong; a ok; b ok", unexplained);
    check("a wrong; b ok", unexplained);
    check("a wrong; a wrong", unexplained);
    check("a wrong; a wrong; new ok", unexplained);
    check("a wrong; a error:1; b ok", unexplained);
    check("a slow; a wrong; b ok", unexplained);
    check(
        "a wrong; a wrong; b busy",
        "not-run b untested; wrong-unexplained a untested",
    );
}

#[test]
fn the_same_failure_on_every_like_node_is_the_environments() {
    let everywhere = "fails-everywhere a,b untested";
    check("a wrong; a wrong; b wrong; b wrong; new ok", everywhere);
    check("a error:1; a error:1; b error:1; b error:1", everywhere);
    check("a error:1; a error:1; b ok", "failed a untested");
    check(
        "a error:1; a error:1; b error:8; b error:8",
        "failed a untested; failed b untested",
    );
    check(
        "n[1-2] error:8; n[1-2] error:6 error:8; n[3-4] error:8; n[3-4] error:8",
        "fails-everywhere n1,n2,n3,n4 untested",
    );
}

#[test]
fn a_system_or_usage_error_is_set_up_unless_the_network_had_carried_data() {
    let findings = check("a error:2; a error:2; b ok", "setup a untested");
    assert!(findings[0].next_step.contains("/dev/shm"));
    check("a setup", "setup a untested");
    check("n[1-2] error:6 error:5", "setup n2 untested");
    check("n[1-2] broke:2 broke:6", "failed n1,n2 untested");
}

#[test]
fn a_group_that_goes_wrong_blames_no_hardware_and_is_to_be_halved() {
    let sound = "m[1-4] ok; n1 ok; n2 ok; n3 ok; n4 ok";
    for (words, code) in [
        ("ok wrong ok ok", "wrong-unexplained"),
        ("broke:6", "failed"),
        ("stopped crashed", "failed"),
        ("slow", "slow"),
    ] {
        let findings = check(
            &format!("{sound}; n[1-4] {words}; n[1-4] {words}"),
            &format!("{code} n1,n2,n3,n4 untested"),
        );
        assert_eq!(findings[0].cause, Cause::Undetermined);
        assert!(findings[0].next_step.contains("--nodes 'n[3-4]' "));
    }
}

#[test]
fn speed_is_compared_only_among_like_ones_and_a_clean_retest_clears_it() {
    check("a slow; a slow; b ok; c ok", "slow a untested");
    check("a slow; a ok; b ok; c ok", "");
    check("new slow; b ok; c ok", "");
    check("n[1-2] slow; m[1-3] ok", "");
    // A node that only waited for the others does not make its group slow.
    check("n[1-2] slow ok; m[1-2] ok", "");
}

#[test]
fn a_failure_that_did_not_recur_is_still_reported() {
    let findings = check("a error:8; a ok; b ok", "failed a untested");
    assert!(
        findings[0]
            .summary
            .contains("hung, but its retest was clean")
    );
}

#[test]
fn what_the_guard_saw_is_reported_and_hides_no_wrong_sum() {
    check("a too-hot; b ok", "overheats a suspect");
    check("a crashed; a lost", "device-lost a fail");
    check("n[1-2] broke:6 lost", "device-lost n2 fail");
    check(
        "a wrong; a too-hot",
        "overheats a suspect; wrong-unexplained a suspect",
    );

    let with_gpus = BurnInSpec {
        gpus: true,
        ..spec()
    };
    let findings = judge(with_gpus, &evidence("a too-hot"), run::State::Finished).findings;
    assert_eq!(findings[0].devices, ["a/gpu1"]);
    assert!(findings[0].nodes.is_empty());
}

#[test]
fn an_all_reduce_without_proof_does_not_pass() {
    check("a blind; a blind", "not-run a untested");
    check("a blind; a ok", "");
    check("n[1-2] broke:6 went-down", "not-run n2 untested");
    let cancelled = judge(spec(), &evidence("a ok"), run::State::Cancelled);
    assert!(cancelled.findings[0].is(Code::Cancelled));
}

#[test]
fn the_report_gives_the_bus_bandwidth_of_nccl_tests() {
    let summaries = report("n1 ok; n2 wrong; n3 absent; n[1-2] ok")
        .network
        .unwrap()
        .collectives;
    let [within, wrong, across] = &summaries[..] else {
        panic!("{summaries:?}");
    };
    // Each moved 100 bytes a nanosecond, on two ranks and on four.
    assert_eq!(within.bus_gb_per_s, Some(100.0));
    assert_eq!(across.bus_gb_per_s, Some(150.0));
    assert_eq!(across.nodes, "n[1-2]");
    assert_eq!(across.checked, 4000);
    assert_eq!(across.nccl_version.as_deref(), Some("2.27.5"));
    assert_eq!(wrong.outcome, CollectiveOutcome::WrongData);
}

#[test]
fn every_node_that_was_left_out_is_listed_with_the_reason() {
    let mut evidence = evidence("a1 absent; a2 absent; b wrong; n1 ok; n2 ok; n[1-2] ok");
    evidence.nodes.insert("cpu".into(), node("cpu", 0));
    let mut old = node("old", 1);
    old.inventory.capabilities.clear();
    evidence.nodes.insert("old".into(), old);
    assert_eq!(
        collectives::not_tested(&spec(), &evidence),
        [
            "NCCL between nodes, for b (the all-reduce within the node did not pass)",
            "NCCL on cpu (no GPU)",
            "NCCL on a[1-2] (no library)",
            "NCCL on old (the agent is too old)",
            "the speed of NCCL across n[1-2] (it had no like all-reduce to compare with)",
        ]
    );
    assert!(collectives::not_tested(&BurnInSpec::default(), &evidence).is_empty());
}
