//! What a fleet needs later on: reinstalled nodes, a move to PostgreSQL, and restarts.

use std::fs;
use std::process::Stdio;

use serde_json::Value;
use test_postgres::Postgres;

use crate::machine::*;
use crate::site::*;

/// The shortest wait that these timings allow.
const REJOIN: &str = "--timings heartbeat=100ms,lease=1s,silence=1h --rejoin-after 1200ms";

fn audited(site: &Site, action: &str) -> Vec<Value> {
    let mut entries = site.json("audit --limit 0").as_array().unwrap().clone();
    entries.retain(|entry| entry["action"] == action);
    entries
}

fn start_again(site: &Site, options: &str) -> Service {
    let arguments = format!("coordinator --listen {} {options}", site.address);
    Service::start(&site.machine, &arguments, "")
}

#[test]
fn a_reinstalled_node_takes_its_name_once_the_old_agent_has_gone() {
    let site = Site::on(Machine::new(), REJOIN);
    let token = site.token("");
    let mut old = site.agent("n1", "old", &token);
    old.says("joined the");
    let operator = site.user("op", "--role operator");
    site.json(&format!(
        "burn-in --nodes n1 --tests vote --duration 1s {operator}"
    ));
    let last_test =
        || site.json(&format!("report --latest {operator}"))["devices"][0]["tested"].clone();
    let tested = last_test();
    assert_eq!(tested["run"], 1);

    let mut reinstalled = site.agent("n1", "reinstalled", &token);
    reinstalled.says("another agent is connected as n1");
    assert_eq!(audited(&site, "rejoin").len(), 0);
    old.stop();
    reinstalled.says("joined the");
    let rejoins = audited(&site, "rejoin");
    assert_eq!(rejoins.len(), 1);
    assert_eq!(rejoins[0]["actor"], "n1");
    assert!(rejoins[0].to_string().contains("is revoked"));
    assert_eq!(last_test(), tested);

    // The old key stays out, even while the name is free of any agent.
    reinstalled.stop();
    site.agent("n1", "old", &token).says("this key is revoked");
    site.agent("n1", "third", &token).says("joined the");
    assert_eq!(audited(&site, "rejoin").len(), 2);
}

#[test]
fn the_shared_token_undoes_no_revocation() {
    let site = Site::on(Machine::new(), REJOIN);
    let shared = site.token("");
    let leaked = site.token("");
    site.agent("n1", "n1", &shared).says("joined the");
    site.agent("n2", "n2", &leaked).says("joined the");
    site.machine.expect("revoke --nodes n1", OK, "");
    let id = leaked["id"].as_str().unwrap();
    let revoke_token = format!("revoke --token {id} --with-certificates");
    site.machine.expect(&revoke_token, OK, "");

    for node in ["n1", "n2"] {
        let mut refused = site.agent(node, &format!("new-{node}"), &shared);
        refused.says("and was revoked");
        eventually("it gives up", || {
            refused.child.try_wait().unwrap().is_some()
        });
    }
    site.agent("n1", "new-n1", &site.token("--name n1"))
        .says("joined the");
}

#[test]
fn a_name_is_taken_over_only_where_the_site_allows_it() {
    let site = Site::new();
    let token = site.token("");
    site.agent("n1", "old", &token).says("joined the");
    site.coordinator.says("left");
    site.agent("n1", "reinstalled", &token)
        .says("--rejoin-after allows that");
    let too_short = "coordinator --listen 127.0.0.1:0 --rejoin-after 10s";
    site.machine.expect(too_short, ERROR, "at least 40s");
}

#[test]
fn after_a_move_to_postgresql_agents_logins_and_tokens_work_as_before() {
    let Some(server) = Postgres::start_for("the move to PostgreSQL").unwrap() else {
        return;
    };
    let url = server.url("postgres");
    let mut site = Site::new();
    let _agent = site.joined_agent("n1");
    let operator = site.user("op", "--role operator");
    let unused_token = site.token("");
    let burn_in = format!("burn-in --nodes n1 --tests vote --duration 1s {operator}");
    let report = site.json(&burn_in);

    let copy = format!("backup --to-postgres {url}");
    site.machine.expect(&copy, ERROR, "stop the coordinator");
    site.coordinator.stop();
    let both = format!("{copy} saved.db");
    site.machine.expect(&both, USAGE, "not both");
    site.machine.expect(&copy, OK, "runs: 1 row");
    site.machine.expect(&copy, ERROR, "is not empty");

    let moved = start_again(&site, &format!("--data-dir new --database {url}"));
    moved.says("joined");
    assert_eq!(site.json(&format!("report 1 {operator}")), report);
    site.machine.expect(&burn_in, OK, "Run 2 started");
    site.agent("n2", "n2", &unused_token).says("joined the");
    assert!(!site.machine.path("new/fleet.db").exists());
}

#[test]
fn a_url_with_two_hosts_is_refused_at_once() {
    let coordinator = "coordinator --database postgres://ann@127.0.0.1:1,127.0.0.1:2/fleet";
    Machine::new().expect(coordinator, ERROR, "takes one host");
}

#[test]
fn after_a_crash_a_node_is_offline_since_then_and_not_since_it_joined() {
    let mut site = Site::on(Machine::new(), "--timings heartbeat=100ms");
    let viewer = site.user("vi", "--role viewer");
    let agent = site.joined_agent("n1");
    let last_seen = |flags: &str| {
        let nodes = site.machine.json(&format!("nodes {flags}"));
        nodes[0]["last_seen"].as_str().unwrap().to_owned()
    };
    let at_joining = last_seen(&viewer);

    // A backup is the store as a crash at that moment would leave it.
    let mut attempt = 0;
    eventually("a later time is stored", || {
        attempt += 1;
        let folder = format!("crash-{attempt}");
        fs::create_dir(site.machine.path(&folder)).unwrap();
        let backup = format!("backup {folder}/fleet.db");
        site.machine.expect(&backup, OK, "");
        let socket = format!("unix:{folder}/socket");
        let restart = format!("coordinator --data-dir {folder} --listen {socket}");
        let restarted = Service::start(&site.machine, &restart, "");
        restarted.says("listening on");
        last_seen(&format!("--coordinator {socket}")) > at_joining
    });
    drop(agent);
    site.coordinator.stop();
}

#[test]
fn watch_waits_for_a_coordinator_that_is_restarting() {
    let mut site = Site::new();
    let _agent = site.joined_agent("n1");
    let operator = site.user("op", "--role operator");
    site.json(&format!(
        "burn-in --nodes n1 --tests vote --duration 1s {operator}"
    ));
    site.coordinator.stop();

    let log = fs::File::create(site.machine.path("watch.log")).unwrap();
    let mut command = site.machine.command(&format!("watch 1 {operator}"));
    let mut watch = command.stdout(Stdio::null()).stderr(log).spawn().unwrap();
    eventually("it says that it waits", || {
        site.machine.read("watch.log").contains("Trying again")
    });
    let _restarted = start_again(&site, "");
    assert!(watch.wait().unwrap().success());
}

#[test]
fn the_head_node_says_which_store_and_which_role_a_command_has() {
    let mut site = Site::new();
    let machine = &site.machine;
    let socket = ".local/state/fleetctl/coordinator/socket";
    machine.expect("runs", OK, socket);
    machine.expect(
        "report --latest",
        ERROR,
        "For its fleet, pass --coordinator",
    );

    let at_tls_address = format!("--coordinator {}", site.address);
    machine.expect(&format!("token {at_tls_address}"), ERROR, socket);
    let token = site.token("--role operator --name op");
    let saved = format!(".local/state/fleetctl/credentials/{}.pem", site.address);
    site.log_in_with(&token, &saved, OK, "Logged in");
    let hint = "admins with --coordinator unix:DATA_DIR/socket";
    machine.expect(&format!("token {at_tls_address}"), ERROR, hint);

    site.coordinator.stop();
    site.machine.expect("runs", OK, &at_tls_address);
}

#[test]
fn nodes_gives_the_versions_of_the_agents_and_of_the_coordinator() {
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    let site = Site::new();
    let _agent = site.joined_agent("n1");
    let nodes = format!("nodes {}", site.user("vi", "--role viewer"));
    let words = format!("The coordinator and these agents have version {VERSION}");
    site.machine.expect(&nodes, OK, &words);
    let node = &site.json(&nodes)[0];
    assert_eq!(node["agent_version"], VERSION);
    assert_eq!(node["coordinator_version"], VERSION);
    assert_eq!(node["version_differs"], false);
}
