//! Tests of how findings about ports, nodes' networks and leaves open and clear.

use fleet_proto::Clue;

use super::network_fixture::{DAY_MS, Fleet};
use super::{DeviceState, FleetState, ForgetPortError, StateKey};
use crate::Verdict::{Fail, Suspect, Untested};
use crate::{Acknowledgement, CardHistories, Cause, Code, Verdict, events_of_run, timestamp};

/// A fleet whose cards have passed.
fn in_service() -> Fleet {
    let mut fleet = Fleet::new();
    fleet.pass("gpu");
    fleet
}

/// Such a fleet, after a run of `parts` that had one finding.
fn with_finding(parts: &str, culprit: &str, code: Code, verdict: Verdict) -> Fleet {
    let mut fleet = in_service();
    let changes = fleet.end(&fleet.draft(parts).blaming(culprit, code, verdict));
    assert_eq!(changes.findings.len(), 1, "it is announced once");
    fleet
}

fn retest_command(fleet: &Fleet) -> String {
    let finding = fleet.report().findings.remove(0);
    finding.open.unwrap().retest.unwrap()
}

#[test]
fn only_tested_ports_have_rows_and_the_others_block_no_sign_off() {
    let mut fleet = in_service();
    let report = fleet.report();
    assert_eq!((report.cause, report.devices.len()), (Cause::None, 4));
    assert!(!report.not_tested.concat().contains("network"));

    fleet.end(&fleet.draft("tcp").only(&["n1/eth1", "n2/eth1"]).capped(1.0));
    let report = fleet.report();
    assert_eq!((report.cause, report.devices.len()), (Cause::None, 6));
    assert_eq!(report.devices[1].tested.as_ref().unwrap().run, 2);
    let gaps = [
        "the network of n[3-4]",
        "2 other ports of n[1-2]",
        "the full speed of 2 ports of n[1-2]",
    ];
    assert_eq!(report.not_tested[..3], gaps);
    assert!(fleet.verdict_of("n3").sound);
}

#[test]
fn a_failed_port_condemns_its_node_until_it_passes_itself() {
    let mut fleet = with_finding("tcp", "n2/eth1", Code::PortUnreachable, Fail);
    assert_eq!(
        retest_command(&fleet),
        "fleetctl burn-in --retest 2 --only n2/eth1"
    );
    fleet.pass("gpu");
    fleet.pass("rdma");
    fleet.end(&fleet.draft("tcp").blaming("n2/eth1", Code::Busy, Untested));
    let verdict = fleet.verdict_of("n2");
    assert!(verdict.condemned);
    assert_eq!(verdict.summary, "eth1 port-unreachable");
    assert_eq!(fleet.report().exclude.unwrap(), "n2");

    fleet.end(&fleet.draft("tcp").capped(1.0));
    assert!(fleet.verdict_of("n2").sound);
}

#[test]
fn a_node_whose_cards_were_never_tested_returns_by_its_ports_but_a_new_card_holds_it_back() {
    let mut fleet = Fleet::new();
    assert!(!fleet.verdict_of("n2").sound);
    fleet.pass("tcp");
    let verdict = fleet.verdict_of("n2");
    assert!(verdict.sound && verdict.verdict == "untested");

    fleet.pass("gpu");
    fleet.evidence.nodes.get_mut("n2").unwrap().inventory.gpus[0].uuid = "GPU-new".into();
    assert!(!fleet.verdict_of("n2").sound);
}

#[test]
fn a_test_of_the_network_says_nothing_of_cards() {
    let mut fleet = Fleet::new();
    fleet.pass("tcp rdma nccl");
    assert_eq!(fleet.open(), "never-tested");

    let draft = fleet
        .draft("gpu")
        .blaming("n1", Code::DriverUnusable, Untested);
    fleet.end(&draft.blaming("n2/gpu0", Code::MemoryStuckBit, Fail));
    let cards = |fleet: &Fleet| {
        let mut report = fleet.report();
        report.devices.retain(|device| device.port.is_none());
        format!("{:?} {:?}", report.findings, report.devices)
    };
    let before = cards(&fleet);
    let draft = fleet
        .draft("tcp rdma")
        .blaming("n3", Code::CardMissing, Suspect);
    fleet.end(&draft);
    fleet.pass("tcp rdma nccl");
    assert_eq!(cards(&fleet), before);
}

#[test]
fn a_run_of_everything_keeps_the_two_kinds_of_finding_apart() {
    let mut fleet = Fleet::new();
    let draft = fleet
        .draft("gpu tcp")
        .blaming("n1", Code::CardMissing, Suspect);
    fleet.end(&draft.blaming("n1", Code::NodePortsFaulty, Suspect));
    fleet.pass("gpu");
    assert_eq!(fleet.open(), "node-ports-faulty n1");
    fleet.pass("tcp");
    assert_eq!(fleet.open(), "");
}

#[test]
fn a_slow_port_is_cleared_only_at_the_rate_that_showed_it() {
    let mut fleet = in_service();
    let draft = fleet.draft("tcp").capped(10.0);
    fleet.end(&draft.blaming("n2/eth1", Code::PortSlow, Suspect));
    fleet.end(&fleet.draft("tcp").capped(9.0));
    assert_eq!(fleet.open(), "port-slow n2/eth1");
    fleet.end(&fleet.draft("tcp").capped(10.0));
    assert_eq!(fleet.open(), "");

    let mut fleet = with_finding("tcp", "n2/eth1", Code::PortSlow, Suspect);
    fleet.end(&fleet.draft("tcp").capped(1000.0));
    assert_eq!(fleet.open(), "port-slow n2/eth1");
}

#[test]
fn a_slow_port_is_not_cleared_by_a_run_in_which_all_are_as_slow() {
    let at_speed = |fleet: &Fleet, gbit_per_s| {
        let mut draft = fleet.draft("tcp");
        draft.report.network.as_mut().unwrap().rails[0].usual_gbit_per_s = Some(gbit_per_s);
        for port in &mut draft.report.devices {
            port.port.as_mut().unwrap().gbit_per_s = Some(gbit_per_s);
        }
        draft
    };
    let mut fleet = in_service();
    fleet.end(&at_speed(&fleet, 90.0).blaming("n2/eth1", Code::PortSlow, Suspect));
    fleet.end(&at_speed(&fleet, 20.0));
    assert_eq!(fleet.open(), "port-slow n2/eth1");
    fleet.end(&at_speed(&fleet, 80.0));
    assert_eq!(fleet.open(), "");

    // A slow host may keep it below the others, but it has to be faster than it was.
    let mut draft = at_speed(&fleet, 90.0).blaming("n2/eth1", Code::PortSlow, Suspect);
    draft.report.devices[1].port.as_mut().unwrap().gbit_per_s = Some(40.0);
    fleet.end(&draft);
    fleet.end(&at_speed(&fleet, 42.0));
    assert_eq!(fleet.open(), "port-slow n2/eth1");
    fleet.end(&at_speed(&fleet, 55.0));
    assert_eq!(fleet.open(), "");
}

#[test]
fn a_slow_port_need_not_match_the_faster_links_of_its_rail() {
    let at_speed = |fleet: &Fleet, gbit_per_s| {
        let mut draft = fleet.draft("rdma");
        draft.report.network.as_mut().unwrap().rails[0].usual_gbit_per_s = Some(390.0);
        for device in &mut draft.report.devices {
            let port = device.port.as_mut().unwrap();
            // The first two are bonds, of which a connection uses one cable.
            let (rate, speed) = match device.node.as_str() {
                "n1" => (200.0, 95.0),
                "n2" => (200.0, gbit_per_s),
                _ => (400.0, 390.0),
            };
            port.rate_gbit_per_s = Some(rate);
            port.gbit_per_s = Some(speed);
        }
        draft
    };
    let mut fleet = in_service();
    fleet.end(&at_speed(&fleet, 20.0).blaming("n2/mlx5_0", Code::PortSlow, Suspect));
    assert_eq!(fleet.open(), "port-slow n2/mlx5_0");
    fleet.end(&at_speed(&fleet, 95.0));
    assert_eq!(fleet.open(), "");
}

#[test]
fn an_all_reduce_that_went_wrong_again_clears_nothing_by_its_clean_repeat() {
    let mut fleet = with_finding("nccl", "n2", Code::AllReduceWrongSums, Fail);
    let mut draft = fleet.draft("nccl");
    let collectives = &mut draft.report.network.as_mut().unwrap().collectives;
    collectives.push(collectives[0].clone());
    collectives[0].outcome = crate::CollectiveOutcome::WrongData;
    fleet.end(&draft);
    assert_eq!(fleet.open(), "all-reduce-wrong-sums n2");
    fleet.pass("nccl");
    assert_eq!(fleet.open(), "");
}

#[test]
fn a_card_that_is_lost_under_traffic_stays_open_until_the_cards_pass() {
    let mut fleet = with_finding("nccl", "n3", Code::DeviceLost, Fail);
    assert!(retest_command(&fleet).ends_with("--nodes n3 --devices gpu"));
    fleet.pass("tcp nccl");
    assert_eq!(fleet.open(), "device-lost n3");
    fleet.pass("gpu");
    assert_eq!(fleet.open(), "");
}

#[test]
fn a_fault_from_gpu_memory_is_cleared_only_from_gpu_memory() {
    let mut fleet = with_finding("rdma", "n1/mlx5_0", Code::GpuDirectFaulty, Untested);
    fleet.pass("rdma");
    assert_eq!(fleet.open(), "gpu-direct-faulty n1/mlx5_0");
    let mut draft = fleet.draft("rdma");
    draft.report.devices[0]
        .port
        .as_mut()
        .unwrap()
        .gpu_gbit_per_s = Some(90.0);
    fleet.end(&draft);
    assert_eq!(fleet.open(), "");
}

#[test]
fn a_nodes_finding_needs_the_traffic_that_showed_it() {
    let mut fleet = with_finding("rdma", "n2", Code::NodePortsFaulty, Suspect);
    fleet.pass("gpu tcp nccl");
    assert_eq!(fleet.open(), "node-ports-faulty n2");
    fleet.pass("rdma");
    assert_eq!(fleet.open(), "");

    let mut fleet = with_finding("tcp nccl", "n2", Code::NetworkBlocked, Untested);
    fleet.pass("gpu tcp rdma");
    assert_eq!(fleet.open(), "network-blocked n2");
    fleet.pass("nccl");
    assert_eq!(fleet.open(), "");

    let mut fleet = with_finding("rdma", "n2", Code::RocePort, Suspect);
    fleet.pass("rdma");
    assert_eq!(fleet.open(), "");
}

#[test]
fn an_uplink_blocks_sign_off_and_no_node_until_flows_cross_it() {
    let mut fleet = with_finding("rdma across", "a", Code::UplinkFaulty, Untested);
    assert_eq!(
        retest_command(&fleet),
        "fleetctl burn-in --retest 2 --only a"
    );
    let report = fleet.report();
    assert_eq!((report.cause, report.exclude), (Cause::Environment, None));
    assert!(fleet.verdict_of("n1").sound);
    let of_other_leaf = fleet
        .state
        .report(&fleet.nodes(), |node| node.node == "n3", 0);
    assert_eq!(of_other_leaf.cause, Cause::None);

    fleet.pass("gpu");
    fleet.pass("rdma");
    fleet.pass("tcp across");
    fleet.end(&fleet.draft("rdma across").capped(1.0));
    let mut without_topology = fleet.draft("tcp rdma across");
    for port in &mut without_topology.report.devices {
        port.port.as_mut().unwrap().leaf = None;
    }
    fleet.end(&without_topology);
    assert_eq!(fleet.open(), "uplink-faulty a");

    let silence = Acknowledgement {
        by: "ann".into(),
        reason: "known".into(),
        until: timestamp(99 * DAY_MS),
    };
    let nodes = fleet.nodes();
    fleet.state.acknowledge(&nodes, "a", None, Some(&silence));
    assert_eq!(fleet.report().cause, Cause::None);
    assert_eq!(fleet.report().acknowledged.len(), 1);
    fleet.pass("rdma across");
    assert!(fleet.report().acknowledged.is_empty());
}

#[test]
fn a_fault_between_unnamed_switches_stays_open_too() {
    let mut fleet = with_finding("tcp across", "", Code::NetworkPathUnexplained, Untested);
    fleet.pass("tcp");
    let mut elsewhere = fleet.draft("tcp across");
    elsewhere.report.network.as_mut().unwrap().flows[1].ports[1] = "n4/eth1".into();
    fleet.end(&elsewhere);
    assert_eq!(fleet.open(), "network-path-unexplained");
    fleet.pass("tcp across");
    assert_eq!(fleet.open(), "");
}

#[test]
fn a_port_that_is_gone_is_missed_until_it_is_forgotten() {
    let mut fleet = with_finding("tcp", "n1/eth1", Code::PortUnreachable, Fail);
    fleet.ports_of("n2").clear();
    assert_eq!(
        fleet.open(),
        "port-unreachable n1/eth1; port-missing n2/eth1"
    );
    let verdict = fleet.verdict_of("n2");
    assert!(!verdict.sound && !verdict.condemned);

    let nodes = fleet.nodes();
    let mut forget = |id: &str| fleet.state.forget_ports(&nodes, &[id.into()].into()).err();
    assert_eq!(
        forget("n1/eth1"),
        Some(ForgetPortError::Failed("n1/eth1".into()))
    );
    assert_eq!(
        forget("n1/gpu0"),
        Some(ForgetPortError::Unknown("n1/gpu0".into()))
    );
    assert_eq!(forget("n2/eth1"), None);
    assert!(fleet.verdict_of("n2").sound);
    fleet.state.forget(&["n1".into()].into());
    assert_eq!(fleet.open(), "");
}

#[test]
fn a_finding_follows_a_renamed_port_and_stays_with_the_cable_of_a_replaced_one() {
    let mut fleet = with_finding("tcp", "n1/eth1", Code::PortUnreachable, Fail);
    fleet.ports_of("n1")[0].name = "ens5".into();
    assert_eq!(fleet.open(), "port-unreachable n1/ens5");
    assert!(retest_command(&fleet).ends_with("--only n1/ens5"));
    let changes = fleet.pass("tcp");
    assert_eq!(changes.removed, [StateKey::Device("n1/eth1".into())]);
    assert_eq!(fleet.open(), "");

    fleet.end(
        &fleet
            .draft("tcp")
            .blaming("n2/eth1", Code::PortSlow, Suspect),
    );
    for node in ["n2", "n3"] {
        fleet.ports_of(node)[0].hardware_address = "new".into();
    }
    assert_eq!(fleet.open(), "port-slow n2/eth1; never-tested");
    fleet.pass("tcp");
    assert_eq!(fleet.open(), "");
}

#[test]
fn what_the_watch_saw_condemns_nobody_and_is_cleared_by_a_later_test_of_the_cable() {
    let mut fleet = in_service();
    let mut flap = |unix_ms| fleet.watch("n1/mlx5_0", Clue::PORT_FLAPPING, unix_ms).len();
    assert_eq!([flap(DAY_MS), flap(2 * DAY_MS - 5000)], [1, 0]);
    let verdict = fleet.verdict_of("n1");
    assert!(verdict.verdict == "suspect" && !verdict.condemned);
    let command = "fleetctl burn-in --nodes all --devices network --only n1/mlx5_0";
    assert_eq!(retest_command(&fleet), command);

    fleet.pass("rdma");
    fleet.pass("gpu");
    assert_eq!(
        fleet.open(),
        "port-flapping n1/mlx5_0",
        "it flapped after that test began"
    );
    fleet.pass("tcp");
    assert_eq!(fleet.open(), "");
}

#[test]
fn ports_that_go_down_together_are_one_finding_that_excludes_no_node() {
    let mut fleet = in_service();
    fleet.watch("n4/eth1", Clue::PORT_FLAPPING, DAY_MS - 3_600_000);
    let mut announced = Vec::new();
    for (second, id) in (0..).zip(["n1/eth1", "n1/mlx5_0", "n2/eth1", "n3/eth1", "n4/mlx5_0"]) {
        let findings = fleet.watch(id, Clue::PORT_STAYED_DOWN, DAY_MS + 1000 * second);
        announced.push(findings.first().map_or(0, |finding| finding.devices.len()));
    }
    assert_eq!(announced, [1, 1, 1, 4, 0]);
    assert_eq!(
        fleet.open(),
        "port-flapping n4/eth1; ports-failed-together n1/eth1 n1/mlx5_0 n2/eth1 n3/eth1 n4/mlx5_0"
    );
    assert_eq!(fleet.report().exclude.unwrap(), "n4");
    fleet.pass("tcp");
    assert_eq!(fleet.open(), "");
}

#[test]
fn the_first_release_can_read_what_is_stored_of_ports_and_leaves() {
    let mut fleet = with_finding("tcp across", "a", Code::UplinkFaulty, Untested);
    fleet.end(
        &fleet
            .draft("tcp")
            .blaming("n1/eth1", Code::PortSlow, Suspect),
    );
    let before = fleet.open();
    let mut restored = Vec::<(StateKey, DeviceState)>::new();
    for entry in &fleet.state.states {
        let json = serde_json::to_value(entry).unwrap();
        let (kind, _name) = json[0].as_str().unwrap().split_once('/').unwrap();
        assert!(["card", "device", "node"].contains(&kind));
        assert!(
            json[1]["card"].is_null(),
            "it knows no device of the kind `port`"
        );
        restored.push(serde_json::from_value(json).unwrap());
    }
    fleet.state = FleetState::new(restored);
    fleet.end(&fleet.draft("tcp across").capped(1.0));
    assert_eq!(fleet.open(), before);
    fleet.pass("tcp across");
    assert_eq!(fleet.open(), "");
}

#[test]
fn a_ports_history_has_its_faults_passes_and_adapters_and_is_no_cards() {
    let mut fleet = Fleet::new();
    let mut events = Vec::new();
    let mut run = |fleet: &mut Fleet, is_faulty: bool| {
        let mut draft = fleet.draft("tcp");
        if is_faulty {
            draft = draft.blaming("n2/eth1", Code::PortSlow, Suspect);
        }
        fleet.end(&draft);
        events.extend(events_of_run(
            fleet.runs.last().unwrap(),
            &fleet.evidence,
            &draft.report,
        ));
    };
    run(&mut fleet, true);
    fleet.ports_of("n2")[0].hardware_address = "new".into();
    run(&mut fleet, false);
    run(&mut fleet, true);

    let history = crate::history_of_port("n2/eth1", None, &events).unwrap();
    let kinds: Vec<_> = history.events.iter().map(|event| &event.kind).collect();
    assert_eq!(kinds, ["seen", "fault", "seen", "passed", "fault"]);
    assert!(history.repeat_offender);
    assert!(CardHistories::new(&events).find("n2/eth1").is_empty());
    assert!(crate::history_of_port("n2/eth9", None, &events).is_none());
}
