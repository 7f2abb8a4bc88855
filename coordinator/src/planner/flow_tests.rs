//! Whole tests of made-up RDMA fleets, from the first pair to the report. Faults of TCP are made
//! for real in `fleetctl/tests/network`.

use fleet_diagnosis::{Report, judge};
use fleet_proto::ending::Kind;
use fleet_proto::network_port::Link;
use fleet_proto::observation::Fact;
use fleet_proto::*;

use crate::network_scope::keep_partners;
use crate::planner::{Presence, Surroundings, next, rerun};
use fleet_diagnosis::Evidence;

const RATE_MBIT_PER_S: u64 = 400_000;
/// What a sound flow carries in `ns`, which makes 376 Gbit/s.
const SOUND_BYTES: u64 = 47_000;

/// Changes what one end of a flow reports. It is given that end's task.
type Fault = dyn Fn(&Task, &mut FlowResult, &mut Ending);

struct World {
    spec: BurnInSpec,
    nodes: Vec<Inventory>,
    offline: Vec<&'static str>,
    /// The tasks of each wave that sent traffic.
    waves: Vec<Vec<Task>>,
}

fn port(name: &str, link: Link) -> NetworkPort {
    NetworkPort {
        name: name.into(),
        link: link.into(),
        up: true,
        mbit_per_s: RATE_MBIT_PER_S,
        model: "adapter".into(),
        ..NetworkPort::default()
    }
}

fn sound_transfer() -> Transfer {
    Transfer {
        bytes: SOUND_BYTES,
        ns: 1000,
        checked: 1000,
        planted: 1,
        planted_caught: 1,
        ..Transfer::default()
    }
}

/// Whether a port whose id starts with `start` is at either end of the task's flow.
fn passes_through(task: &Task, start: &str) -> bool {
    task.device().starts_with(start) || task.flow().unwrap().partner.starts_with(start)
}

fn host(result: &mut FlowResult) -> &mut Transfer {
    result.host_memory.as_mut().unwrap()
}

impl World {
    /// Nodes n1 and so on, four to a leaf, each with two InfiniBand ports.
    fn new(count: usize) -> Self {
        let inventory = |number: usize| Inventory {
            node: format!("n{number}"),
            labels: [("leaf".into(), format!("s{}", number.div_ceil(4)))].into(),
            capabilities: vec![Capability::Steps.into(), Capability::Traffic.into()],
            network_ports: vec![port("ib0", Link::Infiniband), port("ib1", Link::Infiniband)],
            host: Some(Host::default()),
            ..Inventory::default()
        };
        let network = NetworkSpec {
            tcp: true,
            rdma: true,
            ..NetworkSpec::default()
        };
        Self {
            spec: BurnInSpec {
                network: Some(network),
                ..BurnInSpec::default()
            },
            nodes: (1..=count).map(inventory).collect(),
            offline: Vec::new(),
            waves: Vec::new(),
        }
    }

    fn run(&self) -> Run {
        Run {
            id: 1,
            spec: Some(self.spec.clone().into()),
            state: run::State::Finished.into(),
            ..Run::default()
        }
    }

    fn burn_in(&mut self, fault: &Fault) -> Report {
        let mut evidence = Evidence::new(self.nodes.iter().cloned());
        let around = Surroundings {
            presence: &|node| match self.offline.contains(&node) {
                true => Presence::Gone,
                false => Presence::Online,
            },
            limits: &[],
            loaded_elsewhere: &[],
            starts: usize::MAX,
            elapsed_ms: 0,
        };
        let mut numbers = 0..;
        let mut new_id = || numbers.next().unwrap().to_string().into();
        loop {
            let mut unsettled = evidence.nodes.keys().cloned().collect();
            let plan = next(
                &self.spec.clone().into(),
                &evidence,
                &mut unsettled,
                &around,
            );
            let steps = plan.steps.into_iter();
            let tasks: Vec<_> = steps
                .flat_map(|step| step.into_tasks(&mut new_id))
                .collect();
            if tasks.is_empty() {
                return judge(&self.run(), &evidence);
            }
            for task in &tasks {
                evidence.add_task(task.clone());
            }
            for task in &tasks {
                finish(task, &mut evidence, fault);
            }
            if tasks[0].flow().is_some() {
                self.waves.push(tasks);
            }
        }
    }

    /// Asserts each finding's code with what it names, and the devices that did not pass.
    #[track_caller]
    fn expect(&mut self, fault: &Fault, findings: &str, not_passed: &str) -> Report {
        let report = self.burn_in(fault);
        let mut found = Vec::new();
        for finding in &report.findings {
            let named = [&finding.devices, &finding.nodes, &finding.switches];
            let named: Vec<_> = named.into_iter().flatten().map(String::as_str).collect();
            let culprits = match named.len() {
                0..=3 => named.join(" "),
                count => format!("({count})"),
            };
            found.push(format!("{} {culprits}", finding.code));
        }
        let devices = report.devices.iter();
        let unwell = devices.filter(|device| device.verdict != fleet_diagnosis::Verdict::Pass);
        let verdicts: Vec<_> = unwell.map(|device| device.verdict.to_string()).collect();
        assert_eq!(
            (&*found.join("; "), &*verdicts.join(" ")),
            (findings, not_passed),
            "{:#?}",
            report.findings
        );
        assert!(report.network.as_ref().unwrap().rounds <= 5);
        report
    }
}

fn finish(task: &Task, evidence: &mut Evidence, fault: &Fault) {
    let mut ending = Ending::new(Kind::Completed, "");
    let mut facts = Vec::new();
    match task.flow() {
        Some(flow) => {
            let mut result = FlowResult {
                host_memory: Some(sound_transfer()),
                gpu_memory: flow.gpu_memory.then(sound_transfer),
                ..FlowResult::default()
            };
            fault(task, &mut result, &mut ending);
            if ending.kind() == Kind::Completed {
                facts.push(Fact::FlowResult(result.into()));
            }
        }
        None => {
            let inventory = &evidence.nodes[task.node.as_str()].inventory;
            facts.push(Fact::Inventory(inventory.clone()));
        }
    }
    facts.push(Fact::Ending(ending));
    for fact in facts {
        let observation = Observation {
            task: task.id.clone(),
            fact: Some(fact),
            ..Observation::default()
        };
        evidence.observe(&task.node, &observation).unwrap();
    }
}

fn no_fault(_: &Task, _: &mut FlowResult, _: &mut Ending) {}

fn slow_through(start: &'static str) -> impl Fn(&Task, &mut FlowResult, &mut Ending) {
    move |task, result, _| {
        if passes_through(task, start) {
            host(result).bytes /= 2;
        }
    }
}

fn times(verdict: &str, count: usize) -> String {
    vec![verdict; count].join(" ")
}

#[test]
fn a_sound_fleet_takes_two_rounds_with_all_rails_at_once() {
    let mut world = World::new(12);
    world.expect(&no_fault, "", "");
    let sizes: Vec<_> = world.waves.iter().map(Vec::len).collect();
    assert_eq!(sizes, [24, 24]);
}

#[test]
fn a_fabric_that_is_slow_everywhere_does_not_pass_unless_a_cap_slowed_it() {
    let mut world = World::new(8);
    world.expect(
        &slow_through("n"),
        "fabric-slow (16)",
        &times("untested", 16),
    );
    world.spec.network.as_mut().unwrap().max_mbit_per_s = RATE_MBIT_PER_S / 2;
    world.expect(&slow_through("n"), "", "");
}

#[test]
fn a_leaf_whose_ports_are_all_slow_is_named_and_no_port_is_blamed() {
    let on_first_leaf = |task: &Task, result: &mut FlowResult, _: &mut Ending| {
        if (1..=4).any(|node| passes_through(task, &format!("n{node}/ib1"))) {
            host(result).bytes /= 2;
        }
    };
    let report = World::new(12).expect(&on_first_leaf, "fabric-faulty (5)", &times("untested", 4));
    assert_eq!(report.findings[0].switches, ["s1"]);
}

#[test]
fn a_check_that_missed_its_planted_error_passes_no_port() {
    let blind = |task: &Task, result: &mut FlowResult, _: &mut Ending| {
        if task.device() == "n2/ib0" {
            host(result).planted_caught = 0;
        }
    };
    World::new(8).expect(&blind, "tool-failed n2/ib0", "untested");
}

#[test]
fn wrong_data_that_came_once_is_reported_and_blames_no_single_port() {
    let once = |task: &Task, result: &mut FlowResult, _: &mut Ending| {
        let is_first = task.flow().unwrap().round == 1;
        host(result).wrong = u64::from(is_first && task.device() == "n2/ib0");
    };
    World::new(8).expect(
        &once,
        "network-path-faulty n1/ib0 n2/ib0",
        "suspect suspect",
    );
}

#[test]
fn a_node_that_is_not_set_up_is_untested_and_its_partners_pass() {
    let no_library = |task: &Task, _: &mut FlowResult, ending: &mut Ending| {
        if task.node == "n3" {
            *ending = Ending::new(Kind::Setup, "no library").with_remedy("Install it.");
        } else if passes_through(task, "n3/") {
            *ending = Ending::new(Kind::PartnerEnded, "");
        }
    };
    let findings = "setup-prevents-test n3/ib0 n3/ib1";
    let report = World::new(8).expect(&no_library, findings, "untested untested");
    assert!(report.findings[0].next_step.starts_with("Install it."));
}

#[test]
fn a_port_that_reports_its_own_trouble_is_suspect_though_its_flows_are_clean() {
    let drops_its_link = |task: &Task, result: &mut FlowResult, _: &mut Ending| {
        result.rise = Some(PortCounters {
            link_downs: Some((task.device() == "n5/ib1").into()),
            ..PortCounters::default()
        });
    };
    World::new(8).expect(&drops_its_link, "port-counts-errors n5/ib1", "suspect");

    let mut world = World::new(8);
    world.nodes[1].network_ports[0].mbit_per_s /= 2;
    world.expect(&slow_through("n2/ib0"), "port-slow n2/ib0", "suspect");
}

#[test]
fn a_port_that_is_bad_only_from_gpu_memory_is_not_called_bad_hardware() {
    let mut world = World::new(8);
    for node in &mut world.nodes {
        node.gpus.push(Gpu {
            pci_address: "0000:01:00.0".into(),
            ..Gpu::default()
        });
        node.network_ports[0].nearest_gpu = "0000:01:00.0".into();
    }
    let slow_from_gpu = |task: &Task, result: &mut FlowResult, _: &mut Ending| {
        if passes_through(task, "n2/ib0") {
            result.gpu_memory.as_mut().unwrap().bytes /= 4;
        }
    };
    world.expect(&slow_from_gpu, "gpu-direct-faulty n2/ib0", "untested");

    let loses_its_card = |task: &Task, _: &mut FlowResult, ending: &mut Ending| {
        if task.devices.contains(&"n2/gpu0".into()) {
            *ending = Ending::new(Kind::CardLost, "");
            ending.device = "n2/gpu0".into();
        }
    };
    world.expect(&loses_its_card, "device-lost n2", "");
}

/// Every node has a RoCE port and the interface on the same cable.
fn roce_world() -> World {
    let mut world = World::new(12);
    for (number, node) in (1..).zip(&mut world.nodes) {
        let on_subnet = |port| NetworkPort {
            addresses: vec![format!("10.0.0.{number}/24")],
            ..port
        };
        node.network_ports = [port("x_rdma", Link::Roce), port("x_ip", Link::Ip)]
            .map(on_subnet)
            .into();
        node.network_ports[0].interface = "x_ip".into();
    }
    world
}

#[test]
fn a_roce_port_and_its_interface_take_turns_and_share_one_finding() {
    let mut world = roce_world();
    world.expect(
        &slow_through("n2/x"),
        "port-slow n2/x_rdma n2/x_ip",
        "suspect suspect",
    );
    for wave in &world.waves {
        let link_of = |task: &Task| task.flow().unwrap().link;
        assert!(wave.iter().all(|task| link_of(task) == link_of(&wave[0])));
    }
}

#[test]
fn slow_tcp_on_a_busy_host_blames_no_port() {
    let starved = |task: &Task, result: &mut FlowResult, _: &mut Ending| {
        if passes_through(task, "n2/x_ip") {
            host(result).bytes /= 5;
            host(result).sending_busy = Some(0.9);
            host(result).receiving_busy = Some(0.3);
        }
    };
    roce_world().expect(&starved, "network-host-bound n2/x_ip", "untested");
}

#[test]
fn a_limit_on_nodes_splits_a_round_into_waves_and_finds_the_same() {
    let mut world = World::new(12);
    world.spec.limits = vec![Limit {
        nodes: 4,
        ..Limit::default()
    }];
    world.expect(&slow_through("n7/ib1"), "port-slow n7/ib1", "suspect");
    for wave in &world.waves {
        let nodes: std::collections::BTreeSet<_> = wave.iter().map(|task| &task.node).collect();
        assert!(nodes.len() <= 4, "{nodes:?}");
    }
}

#[test]
fn the_retest_of_one_port_takes_only_its_rail_and_a_few_neighbours() {
    let mut world = World::new(40);
    let fault = slow_through("n18/ib1");
    let report = world.expect(&fault, "port-slow n18/ib1", "suspect");

    world.spec = rerun::spec(&world.run(), &report, &[], &[]).unwrap();
    keep_partners(&world.spec, &mut world.nodes, |_| true);
    let report = world.expect(&fault, "port-slow n18/ib1", "suspect");
    assert_eq!(report.devices.len(), 6);
    assert!(report.devices.iter().all(|port| port.id.ends_with("/ib1")));
}

#[test]
fn a_bond_whose_flows_fall_on_one_cable_passes() {
    let mut world = roce_world();
    for port in world
        .nodes
        .iter_mut()
        .flat_map(|node| &mut node.network_ports)
    {
        port.bonded_cables = 2;
    }
    world.expect(&slow_through("n2/x"), "", "");
    world.expect(&slow_through("n"), "", "");
}

#[test]
fn a_bond_does_not_hide_a_slow_partner() {
    // The bond has cables of half the others' rate, or of the same.
    for bonds_rate in [RATE_MBIT_PER_S, 2 * RATE_MBIT_PER_S] {
        let mut world = roce_world();
        for port in &mut world.nodes[0].network_ports {
            port.bonded_cables = 2;
            port.mbit_per_s = bonds_rate;
        }
        for slow in ["n2/x", "n3/x", "n4/x"] {
            let findings = format!("port-slow {slow}_rdma {slow}_ip");
            world.expect(&slow_through(slow), &findings, "suspect suspect");
        }
    }
}

#[test]
fn the_retest_of_a_port_among_slower_bonds_takes_partners_that_can_keep_up() {
    let mut world = World::new(20);
    for node in &mut world.nodes[1..12] {
        node.network_ports[0].bonded_cables = 2;
    }
    world.spec.only = vec!["n1/ib0".into()];
    keep_partners(&world.spec, &mut world.nodes, |_| true);
    assert_eq!(codes(&world.burn_in(&slow_through("n1/"))), ["port-slow"]);
}

fn codes(report: &Report) -> Vec<&str> {
    let findings = report.findings.iter();
    findings.map(|finding| finding.code.as_str()).collect()
}

#[test]
fn a_port_is_not_blamed_for_what_an_offline_node_said_long_ago() {
    let mut world = World::new(8);
    world.nodes[2].network_ports[0].up = false;
    world.offline = vec!["n3"];
    assert_eq!(codes(&world.burn_in(&no_fault)), ["node-unreachable"]);
}

#[test]
fn a_port_that_is_alone_on_its_leaf_is_not_failed_for_what_may_be_the_uplink() {
    let damaged = |task: &Task, result: &mut FlowResult, _: &mut Ending| {
        host(result).wrong = passes_through(task, "n9/ib0").into();
    };
    let report = World::new(9).expect(&damaged, "port-corrupts-data n9/ib0", "suspect");
    assert_eq!(report.findings[0].confounded_with, ["leaf"]);
}

#[test]
fn only_ports_of_nodes_in_a_row_are_taken_to_share_an_unnamed_switch() {
    let with_down = |numbers: [usize; 4]| {
        let mut world = World::new(16);
        for (number, node) in (1..).zip(&mut world.nodes) {
            node.labels.clear();
            if numbers.contains(&number) {
                node.network_ports[0].up = false;
                node.network_ports[0].mbit_per_s = 0;
            }
        }
        world.burn_in(&no_fault)
    };
    assert_eq!(codes(&with_down([3, 6, 9, 12])), ["port-down"; 4]);
    assert_eq!(codes(&with_down([5, 6, 7, 8])), ["fabric-faulty"]);
}

#[test]
fn a_slow_interface_is_found_among_the_few_nodes_that_are_there() {
    let mut world = roce_world();
    world.spec.network.as_mut().unwrap().rdma = false;
    world.offline = vec!["n4", "n5", "n6", "n7", "n8", "n9", "n10", "n11", "n12"];
    let report = world.burn_in(&slow_through("n1/"));
    assert_eq!(codes(&report), ["port-slow", "node-unreachable"]);
}

#[test]
fn wrong_data_is_reported_on_a_fabric_that_is_slow_too() {
    let fault = |task: &Task, result: &mut FlowResult, _: &mut Ending| {
        let is_first = task.flow().unwrap().round == 1;
        host(result).wrong = u64::from(is_first && task.device() == "n2/ib0");
        host(result).bytes /= 2;
    };
    let report = World::new(8).burn_in(&fault);
    assert_eq!(codes(&report), ["network-path-faulty", "fabric-slow"]);
}

#[test]
fn an_interface_with_a_wrong_address_does_not_drop_out_unseen() {
    let mut world = roce_world();
    world.spec.network.as_mut().unwrap().rdma = false;
    world.nodes[0].network_ports[1].addresses = vec!["10.0.0.1/16".into()];
    world.nodes[1].network_ports[1].addresses = vec!["10.0.0.3/24".into()];
    let report = world.expect(&no_fault, "setup-prevents-test n1 n2 n3", "");
    assert_eq!(report.devices.len(), 9);

    let mut world = roce_world();
    world.nodes[3].network_ports.pop();
    let report = world.expect(&no_fault, "", "");
    assert!(report.not_tested.concat().contains("x_ip on n4"));
}

#[test]
fn a_node_in_a_subnet_of_its_own_is_no_fault_and_is_tested_if_that_is_routed() {
    let mut world = roce_world();
    world.nodes[0].network_ports[1].addresses = vec!["10.9.0.1/24".into()];
    world.nodes[0].network_ports.push(NetworkPort {
        addresses: vec!["192.0.2.1/24".into()],
        ..port("public", Link::Ip)
    });
    let report = world.expect(&no_fault, "", "");
    assert!(
        report
            .not_tested
            .concat()
            .contains("x_ip on n1 (it is in another subnet")
    );
    assert_eq!(report.devices.len(), 23);

    let network = world.spec.network.as_mut().unwrap();
    network.routed = true;
    network.ports = vec!["x*".into()];
    assert_eq!(world.expect(&no_fault, "", "").devices.len(), 24);
}

#[test]
fn an_interface_with_a_subnet_to_itself_is_tested_only_if_it_is_named() {
    let mut world = roce_world();
    world.spec.network.as_mut().unwrap().routed = true;
    for (number, node) in (1..).zip(&mut world.nodes) {
        node.network_ports[1].addresses = vec![format!("10.7.{number}.0/31")];
    }
    assert_eq!(world.expect(&no_fault, "", "").devices.len(), 12);

    world.spec.network.as_mut().unwrap().routed = false;
    world.spec.only = vec!["n2/x_ip".into()];
    keep_partners(&world.spec, &mut world.nodes, |_| true);
    world.expect(&slow_through("n2/x_ip"), "port-slow n2/x_ip", "suspect");
}

#[test]
fn several_ports_in_one_subnet_are_not_taken_for_several_subnets() {
    let mut world = World::new(4);
    for (number, node) in (1..).zip(&mut world.nodes) {
        let in_subnet = |index| NetworkPort {
            addresses: vec![format!("10.0.{index}.{number}/16")],
            ..port(&format!("roce{index}"), Link::Roce)
        };
        node.network_ports = [0, 1].map(in_subnet).into();
    }
    world.nodes[0].network_ports.remove(0);
    assert!(
        !world
            .burn_in(&no_fault)
            .not_tested
            .concat()
            .contains("subnets")
    );
}

#[test]
fn the_subnets_of_the_leaves_make_one_rail_only_if_they_are_said_to_be_routed() {
    let mut world = roce_world();
    for (index, node) in world.nodes.iter_mut().enumerate() {
        for port in &mut node.network_ports {
            port.addresses = vec![format!("10.0.{}.{}/24", index / 4, index + 1)];
        }
    }
    let gap = "traffic between the subnets of x_ip,x_rdma";
    let report = world.expect(&no_fault, "", "");
    assert!(report.not_tested.concat().contains(gap));
    assert_eq!(report.network.unwrap().rails.len(), 2 * 3);

    // A rail keeps its name in a retest that takes only one of its subnets.
    world.spec.network.as_mut().unwrap().routed = true;
    for count in [12, 4] {
        world.nodes.truncate(count);
        let report = world.expect(&no_fault, "", "");
        assert!(!report.not_tested.concat().contains("subnets"));
        let rails = report.network.unwrap().rails;
        let names: Vec<_> = rails.iter().map(|rail| rail.name.as_str()).collect();
        assert_eq!(names, ["x_rdma", "x_ip"]);
    }
}

#[test]
fn the_retest_of_a_whole_leaf_has_as_many_ports_that_passed() {
    let mut world = World::new(40);
    world.spec.only = (1..=12).map(|node| format!("n{node}/ib0")).collect();
    world.spec.only.sort();
    keep_partners(&world.spec, &mut world.nodes, |_| true);
    assert_eq!(world.nodes.len(), 24);
}

#[test]
fn the_retest_of_an_uplink_takes_other_leaves_of_its_own_rail() {
    let mut world = World::new(20);
    for node in &mut world.nodes {
        let leaf = node.labels["leaf"].clone();
        node.labels.insert("leaf.ib0".into(), format!("a{leaf}"));
    }
    let report = world.expect(&no_fault, "", "");
    let retest = rerun::spec(&world.run(), &report, &[], &["s5".into()]).unwrap();
    assert_eq!(retest.only.len(), 16);
    assert!(retest.only.iter().all(|id| id.ends_with("/ib1")));
}
