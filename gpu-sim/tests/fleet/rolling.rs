//! Rolling tests and `--when-idle` with no scheduler. `checks/test_rolling.py` has them under Slurm.

use gpu_sim::Cluster;
use serde_json::Value;

use crate::harness::*;

const XID_48: &str = "NVRM: Xid (PCI:0000:1a:00): 48, pid=7, name=train, a double bit error\n";

/// The given field of each entry of a list, with spaces between them.
fn column(list: &Value, field: &str) -> String {
    let entries = list.as_array().unwrap().iter();
    let values: Vec<_> = entries
        .map(|entry| entry[field].as_str().unwrap_or("-"))
        .collect();
    values.join(" ")
}

fn turn_rolling_on(cluster: &mut Cluster, more: &[(&str, &str)]) {
    let suite = cluster.world.folder().join("march.toml");
    let text = "duration = '1s'\ntests = ['march']\ndevices = ['gpu']\n";
    std::fs::write(&suite, text).unwrap();
    let world = &mut cluster.world;
    world.set_variable("FLEETCTL_ROLLING", suite.to_str().unwrap());
    for (name, value) in more {
        world.set_variable(name, value);
    }
    cluster.restart_coordinator().unwrap();
}

/// Hours that begin some time from now.
fn later_today() -> String {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap();
    let hour = now.as_secs() / 3600;
    format!("{}-{} UTC", (hour + 3) % 24, (hour + 4) % 24)
}

/// A table in which jobs of many users have just been failing on `bad`, and on no other node.
fn outcomes_with_failures_on(bad: &str) -> String {
    let mut table = String::from("run,job,user,node,outcome\n");
    for run in 0..300 {
        let node = format!("n{}", 1 + run % 6);
        let outcome = if node == bad { "fail" } else { "pass" };
        let user = run / 6 % 10;
        table += &format!("{run},job{user},user{user},{node},{outcome}\n");
    }
    table
}

#[test]
#[ignore = "slow"]
fn news_of_a_node_puts_it_first_and_nothing_starts_outside_the_hours() {
    let mut cluster = cluster(&[&nodes("n[1-3]", &["TITAN Xp"])]);
    run(&cluster, "nodes --due")
        .is_refused_with(ERROR)
        .says("--rolling");
    burn_in_with(&cluster, "march").expect(OK, &["pass"; 3]);

    let table = cluster.world.folder().join("jobs.csv");
    std::fs::write(&table, outcomes_with_failures_on("n2")).unwrap();
    run(&cluster, &format!("analyze --import {}", table.display()));
    std::fs::write(cluster.world.kernel_log("n3").unwrap(), XID_48).unwrap();
    turn_rolling_on(&mut cluster, &[("FLEETCTL_ROLLING_HOURS", &later_today())]);
    let queue = |cluster: &Cluster| run(cluster, "nodes --due --format json").json;
    eventually("the Xid is on record", || {
        column(&queue(&cluster), "reason").starts_with("xid watch-list")
    });
    assert_eq!(column(&queue(&cluster), "name"), "n3 n2 n1");
    run(&cluster, "nodes --due").says("outside the policy's hours");
    let runs = |cluster: &Cluster| run(cluster, "runs --format json").json;
    assert_eq!(column(&runs(&cluster), "rolling"), "-");

    turn_rolling_on(&mut cluster, &[("FLEETCTL_ROLLING_HOURS", "")]);
    eventually("both have been tested", || {
        let reasons = column(&queue(&cluster), "reason");
        reasons == "interval interval interval"
    });
    let reasons = column(&runs(&cluster), "rolling");
    assert_eq!(reasons.matches("xid").count(), 1, "{reasons}");
    assert_eq!(reasons.matches("watch-list").count(), 1, "{reasons}");
}

#[test]
#[ignore = "slow"]
fn a_busy_node_is_never_loaded_and_holds_up_no_other_nodes_retest() {
    let pairs = nodes("n[1-2]", &["GeForce GTX 1080 Ti"; 2]);
    let busy = fault("n1/gpu1", "busy", "share = 0.01");
    let mut cluster = cluster(&[&pairs, &busy, &stuck_bit("n2/gpu0")]);
    let options = "--nodes all --duration 1s --tests march --when-idle";
    let waiting = start_burn_in(&cluster, options);
    eventually("the fault is confirmed while the run waits", || {
        let report = run(&cluster, "report --format json").json;
        report["findings"][0]["confidence"] == "confirmed"
            && report["findings"][0]["cause"] == "hardware"
    });
    assert_eq!(loaded_ms(&cluster.world, "n1/gpu0"), 0);
    burn_in(&cluster, "--nodes n2")
        .is_refused_with(ERROR)
        .says("run 1 has n2");

    // The run outlives its coordinator, and the node becomes idle.
    cluster.restart_coordinator().unwrap();
    cluster.world.mend("n1").unwrap();
    cluster.kill_agent("n1").unwrap();
    cluster.start_agent("n1").unwrap();
    let verdicts = ["pass", "pass", "fail memory-stuck-bit", "pass"];
    Outcome::of(waiting).expect(HARDWARE, &verdicts);
}

#[test]
#[ignore = "slow"]
fn a_node_whose_agent_restarts_in_its_test_starts_again() {
    let mut cluster = cluster(&[PAIR]);
    let options = "--nodes all --duration 5s --tests march --when-idle";
    let waiting = start_burn_in(&cluster, options);
    wait_for_load(&cluster.world, "n1/gpu0", 0);
    cluster.kill_agent("n1").unwrap();
    cluster.start_agent("n1").unwrap();
    Outcome::of(waiting).expect(OK, &["pass"; 2]);
}

#[test]
#[ignore = "slow"]
fn a_rolling_test_that_loses_its_agent_is_not_repeated_at_once() {
    let mut cluster = cluster(&[PAIR]);
    turn_rolling_on(&mut cluster, &[("FLEETCTL_ROLLING_DURATION", "1h")]);
    wait_for_load(&cluster.world, "n1/gpu0", 0);
    cluster.kill_agent("n1").unwrap();
    cluster.start_agent("n1").unwrap();
    eventually("the run has ended", || {
        run(&cluster, "runs --format json").json[0]["state"] == "cancelled"
    });
    let queue = run(&cluster, "nodes --due --format json").json;
    assert_eq!(queue[0]["is_due"], false, "{queue}");
}

#[test]
fn what_cannot_wait_for_idle_nodes_is_refused() {
    let cluster = cluster(&[PAIR]);
    run(&cluster, "burn-in --nodes all --when-idle --devices all")
        .is_refused_with(USAGE)
        .says("cannot test the network");
    run(&cluster, "burn-in --nodes all --max-wait 1h").is_refused_with(USAGE);
    for (flags, why) in [
        ("--rolling soak --rolling-hours 1:00-1:30", "does not fit"),
        ("--rolling quick --rolling-hours night", "22:00-06:00"),
        ("--rolling quick --rolling-every 1s", "from 10 seconds"),
        ("--rolling quick --rolling-parallel 0", "from 1 to"),
        ("--rolling cluster", "--rolling-devices"),
        ("--rolling quack", "nearest"),
        ("", "needs --rolling"),
    ] {
        run(&cluster, &format!("coordinator --dry-run {flags}"))
            .is_refused_with(USAGE)
            .says(why);
    }
}
