//! Each fault is named rightly, and every partner passes.

use crate::lab::Lab;
use crate::{ENVIRONMENT, HARDWARE, OK, UNDETERMINED};

/// Slow enough to show beside flows that share two busy cores.
const SLOW: &str = "100mbit";
const LOSS: &str = "numgen random mod 100 < 2 drop";
/// Changes one byte of every twentieth large packet. A veth checks no checksum.
const CORRUPTION: &str =
    "meta l4proto tcp meta length > 500 numgen inc mod 20 == 0 @th,800,8 set 0x54";

#[test]
#[ignore = "slow"]
fn a_sound_fleet_passes_ten_times_running() {
    let lab = lab!(Lab::new(&[3, 2]));
    for _ in 0..10 {
        let report = lab.burn_in("");
        report.expect(OK, "", "");
        assert_eq!(report.list("/devices").len(), 10);
        for port in report.list("/devices") {
            let tcp = &port["tests"][0];
            assert_eq!(port["kind"], "port");
            assert!(tcp["checked"].as_u64() > Some(0), "{port}");
            assert!(tcp["planted"].as_u64() > Some(0), "{port}");
            assert_eq!(tcp["planted_caught"], tcp["planted"]);
        }
    }
}

#[test]
#[ignore = "slow"]
fn a_slow_port_is_named() {
    let lab = lab!(Lab::new(&[4]));
    lab.slow("n2r1", SLOW);
    let report = lab.burn_in("");
    report.expect(HARDWARE, "port-slow n2/eth1", "n2/eth1 suspect");
    assert!(report.next_step().contains("change the cable"));
}

#[test]
#[ignore = "slow"]
fn a_slow_port_is_not_called_lossy_when_slow_start_overflows_its_queue() {
    let lab = lab!(Lab::new(&[4]));
    // Reno speeds up until it loses packets, and every kernel has it.
    for node in ["n1", "n2", "n3", "n4"] {
        lab.sh(
            node,
            "echo reno > /proc/sys/net/ipv4/tcp_congestion_control",
        );
    }
    lab.slow("n2r1", SLOW);
    let report = lab.burn_in("");
    report.expect(HARDWARE, "port-slow n2/eth1", "n2/eth1 suspect");
}

#[test]
#[ignore = "slow"]
fn a_port_that_loses_packets_at_full_speed_is_named() {
    let lab = lab!(Lab::new(&[4]));
    lab.filter(&format!("oifname n3r0 {LOSS}"));
    // Under this cap the port keeps up with the others, so only its retransmissions give it away.
    let report =
        lab.report("burn-in --nodes all --devices network --max-rate 300mbit --duration 30s -y");
    report.expect(HARDWARE, "port-loses-packets n3/eth0", "n3/eth0 suspect");
}

#[test]
#[ignore = "slow"]
fn a_port_that_corrupts_data_is_named() {
    let lab = lab!(Lab::new(&[4]));
    lab.filter(&format!("iifname n1r1 {CORRUPTION}"));
    let report = lab.burn_in("");
    report.expect(HARDWARE, "port-corrupts-data n1/eth1", "n1/eth1 fail");
}

#[test]
#[ignore = "slow"]
fn a_port_that_is_cut_after_a_clean_run_is_named() {
    let lab = lab!(Lab::new(&[4]));
    // The first run fills the nodes' ARP caches, which must not make the cut look like a firewall.
    lab.burn_in("").expect(OK, "", "");
    lab.sh("switch", "ip link set n4r0 nomaster");
    let report = lab.burn_in("");
    report.expect(HARDWARE, "port-unreachable n4/eth0", "n4/eth0 fail");
}

#[test]
#[ignore = "slow"]
fn a_port_with_no_link_is_named() {
    let lab = lab!(Lab::new(&[4]));
    lab.sh("switch", "ip link set n1r1 down; sleep 1.5");
    lab.burn_in("")
        .expect(HARDWARE, "port-down n1/eth1", "n1/eth1 fail");
}

#[test]
#[ignore = "slow"]
fn two_faults_on_one_rail_are_both_named() {
    let lab = lab!(Lab::new(&[6]));
    lab.filter(&format!("oifname n2r0 {CORRUPTION}"));
    lab.slow("n5r0", SLOW);
    lab.burn_in("").expect(
        HARDWARE,
        "port-corrupts-data n2/eth0; port-slow n5/eth0",
        "n2/eth0 fail; n5/eth0 suspect",
    );
}

#[test]
#[ignore = "slow"]
fn a_node_that_is_slow_on_every_rail_is_named_and_no_port() {
    let lab = lab!(Lab::new(&[4]));
    lab.slow("n3r0", SLOW);
    lab.slow("n3r1", SLOW);
    lab.burn_in("").expect(
        HARDWARE,
        "node-ports-faulty n3",
        "n3/eth0 suspect; n3/eth1 suspect",
    );
}

#[test]
#[ignore = "slow"]
fn a_slow_uplink_is_named_and_its_ports_pass() {
    let lab = lab!(Lab::new(&[2, 2, 2]));
    lab.slow("up2r1", SLOW);
    lab.burn_in("").expect(ENVIRONMENT, "uplink-faulty s2", "");
    lab.report("burn-in --retest latest --yes")
        .expect(ENVIRONMENT, "uplink-faulty s2", "");
}

#[test]
#[ignore = "slow"]
fn a_switch_is_named_only_once_there_is_a_topology() {
    let lab = lab!(Lab::with_agent_flags(&[2, 2], |_, _| String::new()));
    lab.slow("up1r0", SLOW);
    lab.burn_in("")
        .expect(UNDETERMINED, "network-path-unexplained", "");

    lab.write(
        "topology.conf",
        "SwitchName=a Nodes=n[1-2]\nSwitchName=b Nodes=n[3-4]\n",
    );
    let report = lab.burn_in("--topology topology.conf");
    report.expect(ENVIRONMENT, "uplink-faulty a b", "");
}

#[test]
#[ignore = "slow"]
fn a_firewall_is_set_up_and_not_hardware() {
    let lab = lab!(Lab::new(&[4]));
    lab.sh(
        "n2",
        "nft add table inet wall
         nft add chain inet wall input '{ type filter hook input priority 0; }'
         nft add rule inet wall input tcp dport 7000-7999 drop",
    );
    let report = lab.burn_in("");
    report.expect(
        ENVIRONMENT,
        "network-blocked n2/eth0 n2/eth1",
        "n2/eth0 untested; n2/eth1 untested",
    );
    assert!(report.next_step().contains("--listen-ports"));
    lab.burn_in("--listen-ports 8000-8003").expect(OK, "", "");
}

#[test]
#[ignore = "slow"]
fn a_wrong_mtu_is_set_up_and_not_hardware() {
    let lab = lab!(Lab::new(&[4]));
    lab.sh("n1", "ip link set eth0 mtu 1400");
    lab.filter("oifname n3r1 meta length > 1000 drop");
    lab.burn_in("").expect(
        ENVIRONMENT,
        "network-mtu n1/eth0; network-mtu n3/eth1",
        "n1/eth0 untested; n3/eth1 untested",
    );
}

#[test]
#[ignore = "slow"]
fn a_missing_route_is_set_up_and_not_hardware() {
    let lab = lab!(Lab::new(&[4]));
    lab.sh(
        "switch",
        "echo 1 > /proc/sys/net/ipv4/ip_forward
         ip address add 10.1.0.254/24 dev leaf1r1
         ip link set n4r1 nomaster
         ip address add 10.2.0.254/24 dev n4r1",
    );
    for node in ["n1", "n2", "n3"] {
        lab.sh(node, "ip route add 10.2.0.0/24 via 10.1.0.254");
    }
    lab.sh(
        "n4",
        "ip address flush dev eth1
         ip address add 10.2.0.4/24 dev eth1",
    );
    let flags = "--ports eth1 --routed --max-rate 200mbit";
    lab.burn_in(flags)
        .expect(ENVIRONMENT, "network-blocked n4/eth1", "n4/eth1 untested");

    lab.sh("n4", "ip route add 10.1.0.0/24 via 10.2.0.254");
    let report = lab.burn_in(flags);
    assert_eq!(report.expect(OK, "", "").list("/devices").len(), 4);
}

#[test]
#[ignore = "slow"]
fn two_lone_nodes_show_a_fault_and_not_whose_it_is() {
    let lab = lab!(Lab::new(&[2]));
    lab.burn_in("").expect(OK, "", "");
    lab.filter(&format!("oifname n2r0 {CORRUPTION}"));
    lab.slow("n2r1", SLOW);
    lab.burn_in("").expect(
        HARDWARE,
        "network-path-faulty n1/eth0 n2/eth0; network-path-unexplained n1/eth1 n2/eth1",
        "n1/eth0 suspect; n1/eth1 untested; n2/eth0 suspect; n2/eth1 untested",
    );
}
