//! A real agent watches ports in a tree of sysfs, which the test changes.

use std::cell::Cell;
use std::fs;
use std::os::unix::fs::symlink;
use std::thread::sleep;
use std::time::Duration;

use serde_json::Value;

use crate::machine::*;
use crate::site::*;

/// With this, a port is read every 20 ms, and has settled after 100 ms.
const TIMINGS: &str = "--timings port-down=960ms";
const SEVERAL_READINGS: Duration = Duration::from_millis(150);

fn adapter(number: u32) -> String {
    format!("bus/pci/devices/0000:{number:02x}:00.0")
}

/// Replaces a file at once, as sysfs does.
fn set(machine: &Machine, file: &str, text: &str) {
    let draft = machine.write("draft", text);
    fs::create_dir_all(machine.path(file).parent().unwrap()).unwrap();
    fs::rename(draft, machine.path(file)).unwrap();
}

/// Adds the port mlx5_N, which is up. A RoCE port has the interface ethN.
fn add_port(machine: &Machine, number: u32, link_layer: &str) {
    machine.write(&format!("{}/vendor", adapter(number)), "0x15b3");
    let device = format!("staging/mlx5_{number}");
    for (file, text) in [
        ("link_layer", link_layer),
        ("state", "4: ACTIVE"),
        ("phys_state", "5: LinkUp"),
        ("counters/link_downed", "0"),
        ("gid_attrs/ndevs/0", &format!("eth{number}")),
    ] {
        machine.write(&format!("{device}/ports/1/{file}"), text);
    }
    for (file, text) in [
        ("flags", "0x1003"),
        ("carrier", "1"),
        ("carrier_down_count", "0"),
    ] {
        machine.write(&format!("class/net/eth{number}/{file}"), text);
    }
    let link = machine.path(&format!("{device}/device"));
    symlink(machine.path(&adapter(number)), link).unwrap();
    fs::create_dir_all(machine.path("class/infiniband")).unwrap();
    let listed = machine.path(&format!("class/infiniband/mlx5_{number}"));
    fs::rename(machine.path(&device), listed).unwrap();
}

fn remove_port(machine: &Machine, number: u32) {
    let listed = machine.path(&format!("class/infiniband/mlx5_{number}"));
    fs::rename(listed, machine.path(&format!("staging/removed-{number}"))).unwrap();
}

/// The code and the devices of each finding that a command gives about a port.
fn port_findings(machine: &Machine, command: &str) -> Vec<String> {
    let mut command = machine.command(&format!("{command} --format json"));
    let report: Value = serde_json::from_slice(&command.output().unwrap().stdout).unwrap();
    let mut lines = Vec::new();
    for finding in report["findings"].as_array().unwrap() {
        let code = finding["code"].as_str().unwrap();
        if code.starts_with("port") {
            lines.push(format!("{code} {}", finding["devices"]));
        }
    }
    lines.sort();
    lines
}

#[test]
#[ignore = "slow"]
fn ports_that_flap_stay_down_or_vanish_are_reported_and_no_others() {
    let site = Site::new();
    let machine = &site.machine;
    let [flapping, cut, dead, switched_off, moved, unused, unmanaged] = [0, 1, 2, 3, 4, 5, 6];
    for number in [flapping, dead, switched_off, moved, unused] {
        add_port(machine, number, "Ethernet");
    }
    add_port(machine, unmanaged, "InfiniBand");
    set(machine, &format!("class/net/eth{unused}/carrier"), "0");
    let agent = site.agent("n1", &format!("n1 {TIMINGS}"), &site.token(""));
    agent.says("joined");
    let admin = site.user("admin", "--role admin");
    let as_admin = |command: &str| format!("{command} {admin}");
    let findings = |command: &str| port_findings(machine, &as_admin(command));
    let expect = |command: &str, status, words| machine.expect(&as_admin(command), status, words);
    // This one comes after the inventory was taken.
    add_port(machine, cut, "InfiniBand");
    eventually("the coordinator knows of the late port", || {
        let output = machine
            .command(&as_admin("history n1/mlx5_1"))
            .output()
            .unwrap();
        output.status.success()
    });

    // Its link is never seen to be down. Once that is reported, the others have settled too.
    let losses = Cell::new(0);
    eventually("the flapping is reported", || {
        losses.set(losses.get() + 1);
        let counter = format!("class/net/eth{flapping}/carrier_down_count");
        set(machine, &counter, &losses.get().to_string());
        sleep(SEVERAL_READINGS);
        !findings("report --fleet").is_empty()
    });

    set(
        machine,
        &format!("class/net/eth{switched_off}/flags"),
        "0x1002",
    );
    set(
        machine,
        &format!("class/net/eth{switched_off}/carrier"),
        "0",
    );
    remove_port(machine, moved);
    // No subnet manager answers, and the link is sound.
    set(
        machine,
        &format!("class/infiniband/mlx5_{unmanaged}/ports/1/state"),
        "2: INIT",
    );
    sleep(SEVERAL_READINGS);
    set(
        machine,
        &format!("class/infiniband/mlx5_{cut}/ports/1/state"),
        "1: DOWN",
    );
    remove_port(machine, dead);
    fs::remove_dir_all(machine.path(&adapter(dead))).unwrap();

    let expected = [
        r#"port-flapping ["n1/mlx5_0"]"#,
        r#"port-stayed-down ["n1/mlx5_1"]"#,
        r#"port-vanished ["n1/mlx5_2"]"#,
    ];
    eventually("the others are reported", || {
        findings("report --fleet").len() >= expected.len()
    });
    assert_eq!(findings("report --fleet"), expected);
    assert_eq!(findings("triage --nodes n1"), expected);
    expect(
        "history n1/mlx5_0",
        OK,
        "port-flapping: mlx5_0 lost its link",
    );
    expect("bundle n1/mlx5_0 --yes", OK, "fleetctl-n1-mlx5-0.tar.gz");

    expect("ack n1/mlx5_0 --reason known --until 1d", OK, "");
    expect("forget n1/mlx5_1,n1/mlx5_2", OK, "Forgot 2 ports");
    expect("forget n1/mlx5_2", ERROR, "has no port n1/mlx5_2");
    assert_eq!(findings("report --fleet"), [""; 0]);
}
