//! What an operator does around a test of the network, and what keeps it safe on a live cluster.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::lab::Lab;
use crate::{ENVIRONMENT, HARDWARE, OK, UNDETERMINED};

fn listening_ports(lab: &Lab, node: &str) -> Vec<u16> {
    let sockets = lab.sh(node, "ss --listening --tcp --numeric --no-header");
    let addresses = sockets
        .lines()
        .filter_map(|line| line.split_whitespace().nth(3));
    addresses
        .map(|address| address.rsplit(':').next().unwrap().parse().unwrap())
        .collect()
}

fn wait_until(what: &str, is_so: impl Fn() -> bool) {
    let began = Instant::now();
    while !is_so() {
        assert!(began.elapsed() < Duration::from_secs(60), "never {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[test]
#[ignore = "slow"]
fn a_dry_run_shows_the_pairs_and_a_cap_holds() {
    let lab = lab!(Lab::new(&[2, 2]));
    let plan = lab.burn_in("--dry-run --ports eth1");
    let pairs = |key: &str| -> Vec<_> {
        let listed = plan.list(&format!("/network/{key}")).iter();
        listed.map(|pair| pair["ports"].clone()).collect()
    };
    let within = [json!(["n1/eth1", "n2/eth1"]), json!(["n3/eth1", "n4/eth1"])];
    let across = [json!(["n1/eth1", "n3/eth1"]), json!(["n2/eth1", "n4/eth1"])];
    assert_eq!(pairs("first_round"), within);
    assert_eq!(pairs("across"), across);
    assert_eq!(lab.report("runs").json, json!([]));

    let sent_bytes = |port: &str| -> u64 {
        let file = format!("cat /sys/class/net/{port}/statistics/tx_bytes");
        lab.sh("n1", &file).trim().parse().unwrap()
    };
    let report = lab.burn_in("--ports eth1 --max-rate 80mbit");
    report.expect(OK, "", "");
    // n1 has three flows, and sends for half a second in each.
    let allowed = 3 * 80_000_000 / 8 / 2;
    assert!(
        (allowed / 4..allowed * 5 / 4).contains(&sent_bytes("eth1")),
        "{}",
        sent_bytes("eth1")
    );
    assert!(sent_bytes("eth0") < 10_000);
}

#[test]
#[ignore = "slow"]
fn a_listener_keeps_to_the_sites_range_and_ends_with_its_step() {
    let lab = lab!(Lab::with_agent_flags(&[2], |_, _| {
        "--listen-ports 9100-9101".into()
    }));
    assert_eq!(listening_ports(&lab, "n1"), [0; 0]);
    let report = lab.burn_in("--listen-ports 8000-8010");
    assert_eq!(report.status, ENVIRONMENT);
    assert_eq!(report.json["findings"][0]["code"], "setup-prevents-test");

    // With no way through, the listeners stay open long enough to be seen.
    lab.filter("meta l4proto tcp drop");
    lab.fleetctl("burn-in --nodes all --devices network --yes --detach");
    wait_until("listening", || listening_ports(&lab, "n1").len() == 2);
    assert!(
        listening_ports(&lab, "n1")
            .iter()
            .all(|port| (9100..=9101).contains(port))
    );

    lab.fleetctl("cancel 2");
    let report = lab.report("watch 2");
    assert_eq!(report.status, UNDETERMINED);
    assert_eq!(report.json["findings"][0]["code"], "cancelled");
    assert!(
        report
            .list("/devices")
            .iter()
            .all(|port| port["verdict"] == "untested")
    );
    assert_eq!(listening_ports(&lab, "n1"), [0; 0]);
}

#[test]
#[ignore = "slow"]
fn a_bad_port_stays_open_until_its_own_retest_passes() {
    let lab = lab!(Lab::new(&[8]));
    lab.slow("n2r1", "50mbit");
    let report = lab.burn_in("");
    report.expect(HARDWARE, "port-slow n2/eth1", "n2/eth1 suspect");
    let state = lab.report("report --latest");
    assert_eq!(state.status, HARDWARE);
    let command = state.json["findings"][0]["open"]["retest"]
        .as_str()
        .unwrap();
    let retest = format!("{} --yes", command.strip_prefix("fleetctl ").unwrap());

    let again = lab.report(&retest);
    again.expect(HARDWARE, "port-slow n2/eth1", "n2/eth1 suspect");
    assert_eq!(again.json["scope"]["hostlist"], "n[1-6]");

    lab.sh("switch", "tc qdisc delete dev n2r1 root");
    lab.report(&retest).expect(OK, "", "");
    let state = lab.report("report --latest");
    let mut findings = state.list("/findings").iter();
    assert!(
        findings.all(|finding| finding["cause"] != "hardware"),
        "{}",
        state.json
    );
}

#[test]
#[ignore = "slow"]
fn every_device_is_tested_in_one_run_and_under_a_limit() {
    let lab = lab!(Lab::new(&[4]));
    let run = "burn-in --nodes all --devices all --tests vote --duration 1s --yes";
    let refusal = lab.fleetctl(&format!("{run} --max-parallel 1"));
    assert!(String::from_utf8_lossy(&refusal.stderr).contains("two nodes at once"));

    let report = lab.report(&format!("{run} --max-parallel 2"));
    report.expect(OK, "", "");
    let ids: Vec<_> = report
        .list("/devices")
        .iter()
        .map(|device| &device["id"])
        .collect();
    assert_eq!(ids[..4], ["n1/host", "n1/eth0", "n1/eth1", "n2/host"]);
    assert!(
        !report
            .list("/not_tested")
            .contains(&json!("traffic between nodes"))
    );
}
