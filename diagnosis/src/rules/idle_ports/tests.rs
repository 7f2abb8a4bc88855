//! Tests of the rule on ports that the run does not load.

use fleet_proto::{BurnInSpec, NetworkSpec, Run};

use super::sound_nodes_needed;
use crate::Code;
use crate::fixture::check;

/// Nodes `odd0` and on have one port, and the others two.
fn check_fleet(odd: usize, sound: usize, findings: &str) -> crate::Report {
    let with_one = (0..odd).map(|number| format!("odd{number}/gpu0 ports:1"));
    let with_two = (0..sound).map(|number| format!("sound{number}/gpu0 ports:2"));
    let nodes: Vec<_> = with_one.chain(with_two).collect();
    check(
        &nodes.join("; "),
        findings,
        &vec!["pass"; nodes.len()].join(" "),
    )
}

#[test]
fn nodes_that_lost_an_adapter_are_named_beside_as_few_sound_ones_as_a_retest_takes() {
    for odd in 1..=4 {
        let findings: Vec<_> = (0..odd)
            .map(|number| format!("infiniband-port odd{number}"))
            .collect();
        check_fleet(odd, sound_nodes_needed(odd), &findings.join("; "));
    }
}

#[test]
fn many_nodes_with_fewer_ports_are_another_build() {
    let report = check_fleet(3, 12, "");
    assert!(
        report
            .notes
            .concat()
            .contains("InfiniBand ports than odd[0-2]")
    );
}

/// Each node is its name and what follows `ports:`.
fn check_nodes(nodes: &str, findings: &str) -> crate::Report {
    let nodes: Vec<_> = nodes
        .split(", ")
        .map(|node| node.replacen(' ', "/gpu0 ports:", 1))
        .collect();
    check(
        &nodes.join("; "),
        findings,
        &vec!["pass"; nodes.len()].join(" "),
    )
}

#[test]
fn a_node_that_lacks_more_than_an_adapter_is_another_build_however_few_its_like() {
    let report = check_nodes("a 8, b 8, c 8, z 4", "");
    assert!(report.notes.concat().contains("InfiniBand ports than z"));
    check_nodes("a 8, b 8, c 8, y 4, z 4", "");
}

#[test]
fn a_node_between_two_builds_gets_a_note() {
    let report = check_nodes("a 8, b 8, c 8, m 6, x 4, y 4, z 4", "");
    assert!(report.notes.concat().contains("InfiniBand ports than m,"));
}

#[test]
fn each_build_is_held_to_its_own_ports() {
    check_nodes(
        "a 8, b 8, c 7, x 4, y 4, z 3",
        "infiniband-port c; infiniband-port z",
    );
    check_nodes(
        "a 8, b 8, c 8, d 8, x 4, y 4, z 4 port-down",
        "infiniband-port z",
    );
}

fn accepted(report: &crate::Report) -> Vec<&str> {
    let accepted = report
        .nodes
        .iter()
        .filter(|node| node.infiniband_ports_accepted);
    accepted.map(|node| node.name.as_str()).collect()
}

#[test]
fn a_number_of_ports_is_accepted_only_when_it_was_compared_and_not_faulted() {
    assert!(accepted(&check_nodes("a 2, b 1", "")).is_empty());
    assert_eq!(
        accepted(&check_nodes("a 2, b 2, c 1", "infiniband-port c")),
        ["a", "b"]
    );
    let flapped = check_nodes("a 2, b 2, y 1, z 1 link-downs:1", "infiniband-port z");
    assert_eq!(accepted(&flapped), ["a", "b", "y", "z"]);
}

#[test]
fn a_retest_accepts_only_the_number_that_passed_before() {
    let evidence = crate::fixture::evidence("a/gpu0 ports:8; b/gpu0 ports:8; c/gpu0 ports:7");
    let is_named = |earlier: u32| {
        let spec = BurnInSpec {
            gpus: true,
            accepted_port_counts: [("c".into(), earlier)].into(),
            ..BurnInSpec::default()
        };
        let report = crate::judge(
            &Run {
                spec: Some(spec.into()),
                ..Run::default()
            },
            &evidence,
        );
        report
            .findings
            .iter()
            .any(|finding| finding.code == "infiniband-port")
    };
    assert_eq!([4, 7, 8].map(is_named), [true, false, true]);
}

#[test]
fn a_node_with_no_port_or_of_another_sort_may_be_built_so() {
    let notes = |last: &str| {
        check(
            &format!("a/gpu0 ports:2; b/gpu0 ports:2; c/gpu0 {last}"),
            "",
            "pass pass pass",
        )
        .notes
        .concat()
    };
    assert!(
        notes("ports:0").contains("InfiniBand ports than c")
            && !notes("h100 ports:1").contains("InfiniBand")
    );
}

#[test]
fn an_old_agents_errors_may_be_losses_of_the_link() {
    check(
        "a/gpu0 ports:1 old-ports symbols:1",
        "infiniband-port a",
        "pass",
    );
}

#[test]
fn a_few_symbol_errors_are_allowed_and_no_loss_of_the_link() {
    check(
        "a/gpu0 ports:1 symbols:100; b/gpu0 ports:1 symbols:200",
        "infiniband-port b",
        "pass pass",
    );
    check("a/gpu0 ports:1 link-downs:1", "infiniband-port a", "pass");
}

/// The findings, with their evidence, of nodes that are each a name and the words of a fixture.
fn judged(nodes: &str, spec: BurnInSpec) -> Vec<String> {
    let log = nodes
        .split(", ")
        .map(|node| node.replacen(' ', "/gpu0 ", 1));
    let evidence = crate::fixture::evidence(&log.collect::<Vec<_>>().join("; "));
    let run = Run {
        spec: Some(BurnInSpec { gpus: true, ..spec }.into()),
        ..Run::default()
    };
    let mut findings = crate::judge(&run, &evidence).findings;
    findings.retain(|finding| finding.is(Code::RocePort) || finding.is(Code::InfinibandPort));
    let line = |finding: &crate::Finding| {
        let evidence = &finding.evidence[0].text;
        format!("{} {}: {evidence}", finding.code, finding.nodes[0])
    };
    findings.iter().map(line).collect()
}

fn beside_two_sound_nodes(words: &str) -> Vec<String> {
    judged(
        &format!("a roce:2, b roce:2, c {words}"),
        BurnInSpec::default(),
    )
}

#[test]
fn a_roce_port_is_held_to_those_of_like_nodes() {
    for (words, evidence) in [
        ("roce:1", "it has 1 port, and most similar nodes have 2"),
        ("roce:2 roce-down", "mlx5_0 is down, and up on most nodes"),
        (
            "roce:2 roce-down roce-unused",
            "mlx5_0 is down, and up on most nodes",
        ),
        (
            "roce:2 roce-gbit:100",
            "mlx5_0 runs at 100 Gbit/s, and at 400 on most nodes",
        ),
        (
            "roce:2 roce-link-downs:1",
            "mlx5_0 lost its link 1 time during the test",
        ),
        (
            "roce:2 roce-errors:200",
            "mlx5_0 counted 200 errors during the test",
        ),
    ] {
        let expected = format!("roce-port c: {evidence}");
        assert_eq!(beside_two_sound_nodes(words), [expected]);
    }
    for words in ["roce:2 roce-errors:100", "roce:2 roce-gbit:0", "roce:0"] {
        assert_eq!(beside_two_sound_nodes(words), [""; 0], "{words}");
    }
}

#[test]
fn an_unused_roce_port_is_not_judged() {
    for words in ["roce-gbit:100", "roce-link-downs:3", "roce-errors:500"] {
        let found = beside_two_sound_nodes(&format!("roce:2 roce-unused {words}"));
        assert_eq!(found, [""; 0], "{words}");
    }
    // The others have it plugged in, or have it at all, but they do not use it.
    for odd in ["roce:2 roce-down roce-unused", "roce:1"] {
        let nodes = format!("a roce:2 roce-unused, b roce:2 roce-unused, c {odd}");
        assert_eq!(judged(&nodes, BurnInSpec::default()), [""; 0], "{odd}");
    }
}

#[test]
fn roce_ports_are_counted_apart_from_infiniband_ports() {
    let node = "ports:1 roce:2";
    let log = format!("a/gpu0 {node}; b/gpu0 {node}; c/gpu0 ports:1 roce:1");
    let report = check(&log, "roce-port c", "pass pass pass");
    let counts = |node: &crate::Node| (node.infiniband_ports, node.roce_ports);
    assert_eq!(counts(&report.nodes[2]), (Some(1), Some(1)));
    assert_eq!(accepted(&report), ["a", "b", "c"]);
    assert!(report.nodes[0].roce_ports_accepted && !report.nodes[2].roce_ports_accepted);

    let retest = BurnInSpec {
        accepted_roce_counts: [("c".into(), 1)].into(),
        ..BurnInSpec::default()
    };
    assert_eq!(judged("a roce:2, b roce:2, c roce:1", retest), [""; 0]);
}

#[test]
fn a_port_that_is_tested_by_traffic_is_only_counted() {
    let nodes = "a roce:2, b roce:2, c roce:2, d roce:2 roce-down, e roce:1";
    let named = |rdma: bool, ports: &[&str]| {
        let spec = BurnInSpec {
            network: Some(NetworkSpec {
                rdma,
                ports: ports.iter().map(|&name| name.into()).collect(),
                ..NetworkSpec::default()
            }),
            ..BurnInSpec::default()
        };
        judged(nodes, spec).concat()
    };
    for found in [named(true, &[]), named(true, &["mlx5*"])] {
        assert!(
            found.contains("port e:") && !found.contains("port d:"),
            "{found}"
        );
    }
    for found in [named(false, &[]), named(true, &["mlx5_1"])] {
        assert!(
            found.contains("port e:") && found.contains("port d:"),
            "{found}"
        );
    }
}
