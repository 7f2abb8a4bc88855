//! Looking after a coordinator and its agents when they run as daemons.

use std::fs;
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use fleet_rpc::tls::{Pin, Tls};
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use serde_json::{Value, json};
use tokio_stream::StreamExt;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tonic_reflection::pb::v1::ServerReflectionRequest;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;

use crate::machine::*;
use crate::site::*;

/// The coordinator's default folder, within the machine's.
const DATA: &str = ".local/state/fleetctl/coordinator";

#[test]
#[ignore = "slow"]
fn the_first_start_gives_a_join_command_and_the_certificate_is_renewed() {
    let options = "--certificate-lifetime 6s --log-format json";
    let mut site = Site::on(Machine::new(), options);
    let file = site.machine.path(DATA).join("join-command");
    let command = fs::read_to_string(&file).unwrap();
    let command = command.trim().strip_prefix("FLEETCTL_TOKEN=").unwrap();
    let (token, arguments) = command.split_once(" fleetctl ").unwrap();
    let mode = fs::metadata(file).unwrap().permissions().mode();
    assert_eq!(mode & 0o077, 0, "only its owner may read it");
    assert!(!site.coordinator.log().contains(token));

    // The run lasts longer than the agent's certificate.
    let arguments = format!("{arguments} --state-dir state");
    let mut agent = Service::start(&site.machine, &arguments, token);
    let operator = site.user("op", "--role operator");
    agent.says("joined");
    let burn_in = format!("burn-in --nodes all --tests vote --duration 8s {operator}");
    site.machine.expect(&burn_in, OK, "box host pass");
    agent.says("renewed this node's certificate");
    agent.stop();

    eventually("the certificate expires", || {
        site.tls("state/credentials.pem").has_expired()
    });
    Service::start(&site.machine, &arguments, "").says("certificate has expired");
    Service::start(&site.machine, &arguments, token).says("joined");

    site.coordinator.stop();
    let log = site.coordinator.log();
    assert!(!log.is_empty());
    for line in log.lines() {
        let entry: Value = serde_json::from_str(line).unwrap();
        assert!(entry["level"].is_string(), "{line}");
    }
}

#[test]
fn a_cloned_agent_is_noticed_and_a_retired_node_forgotten() {
    let site = Site::new();
    let machine = &site.machine;
    let token = site.token("");
    let list_nodes = format!("nodes {}", site.user("vi", "--role viewer"));
    let mut agent = site.agent("n1", "n1", &token);
    agent.says("joined");

    site.agent("n1", "n1", &token)
        .says("another agent is using it");
    let identity = site.tls("n1/credentials.pem").identity.unwrap();
    machine.write("clone/credentials.pem", &identity);
    site.agent("n1", "clone", &token)
        .says("another agent is connected as n1");
    machine.expect(&list_nodes, OK, "two agents have this name");

    machine.expect("forget n1", ERROR, "n1 is online");
    agent.stop();
    site.coordinator.says("left");
    machine.expect("forget n[1-2]", ERROR, "no node is called n2");
    machine.expect("forget n1", OK, "Forgot 1 node");
    machine.expect(&list_nodes, OK, "No node has joined");
    site.agent("n1", "successor", &token).says("joined");
}

#[test]
fn a_backup_restores_runs_and_the_ca_so_that_agents_come_back_by_themselves() {
    let mut site = Site::new();
    let _agent = site.joined_agent("n1");
    let operator = site.user("op", "--role operator");
    let machine = &site.machine;
    let burn_in =
        format!("burn-in --nodes all --tests vote --duration 1s --format json {operator}");
    let report = machine.expect(&burn_in, OK, "");
    machine.expect("backup saved.db", OK, "keep it private");
    machine.expect("backup saved.db", ERROR, "choose a new name");
    site.coordinator.stop();

    fs::create_dir(machine.path("new")).unwrap();
    fs::rename(machine.path("saved.db"), machine.path("new/fleet.db")).unwrap();
    let restore = format!("coordinator --listen {} --data-dir new", site.address);
    let restored = Service::start(machine, &restore, "");
    restored.says("joined");
    let report_again = format!("report 1 --format json {operator}");
    assert_eq!(machine.expect(&report_again, OK, ""), report);
    machine.expect(&burn_in, OK, "Run 2 started");
}

#[test]
fn a_sites_own_ca_is_used_and_what_else_it_signed_opens_nothing() {
    let machine = Machine::new();
    let key = rcgen::KeyPair::generate().unwrap();
    let mut params = rcgen::CertificateParams::default();
    machine.write("ca.key", &key.serialize_pem().replace('\n', "\r\n"));
    machine.write("leaf.pem", &params.self_signed(&key).unwrap().pem());
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    let name = &mut params.distinguished_name;
    name.push(rcgen::DnType::CommonName, "the site");
    let ca = rcgen::CertifiedIssuer::self_signed(params, key).unwrap();
    machine.write("ca.pem", &ca.pem());
    let other_key = rcgen::KeyPair::generate().unwrap();
    machine.write("other.key", &other_key.serialize_pem());

    let coordinator = "coordinator --listen 127.0.0.1:0";
    let with_a_leaf = format!("{coordinator} --ca-cert leaf.pem --ca-key ca.key");
    machine.expect(&with_a_leaf, ERROR, "is not a CA's");
    let with_another_key = format!("{coordinator} --ca-cert ca.pem --ca-key other.key");
    machine.expect(&with_another_key, ERROR, "not that of the certificate");

    let site = Site::on(machine, "--ca-cert ca.pem --ca-key ca.key");
    let machine = &site.machine;
    assert_eq!(site.token("")["ca_pin"], Pin::of(ca.der()).to_string());
    let viewer = site.user("vi", "--role viewer");
    machine.expect(&format!("runs {viewer}"), OK, "No run yet");

    // The site's CA signed this one, and the coordinator did not issue it.
    let params = rcgen::CertificateParams::default();
    let signed = params.signed_by(&other_key, &ca).unwrap();
    let credentials = other_key.serialize_pem() + &signed.pem() + &ca.pem();
    machine.write("stranger", &credentials);
    let as_stranger = format!("runs {}", site.as_holder_of("stranger"));
    machine.expect(&as_stranger, ERROR, "does not know this certificate");
}

#[tokio::test]
async fn grpc_health_and_reflection_answer_without_a_certificate() {
    let site = Site::new();
    site.user("vi", "--role viewer");
    let anonymous = Tls {
        identity: None,
        ..site.tls("vi")
    };
    let channel = site.channel(&anonymous).await;

    let service = "fleetctl.v1.Control".into();
    let mut health = HealthClient::new(channel.clone());
    let answer = health.check(HealthCheckRequest { service }).await.unwrap();
    assert_eq!(answer.get_ref().status().as_str_name(), "SERVING");

    let list_services = tokio_stream::once(ServerReflectionRequest {
        message_request: Some(MessageRequest::ListServices(String::new())),
        ..ServerReflectionRequest::default()
    });
    let mut reflection = ServerReflectionClient::new(channel);
    let answers = reflection.server_reflection_info(list_services).await;
    let services = answers.unwrap().into_inner().next().await;
    assert!(format!("{services:?}").contains("fleetctl.v1.Access"));
}

#[test]
fn flags_beat_variables_and_variables_the_config_file() {
    const CONFIG: &str = "\u{feff}\
        [coordinator]
        listen = 'unix:socket'
        max_kw = 7.5
        max-parallel-per = { rack = 2 }
        [agent]
        coordinator = 'unix:socket'
        label = ['rack=r1']
        [client]
        coordinator = 'unix:socket'";
    let machine = Machine::new();
    machine.write("fleet.toml", &CONFIG.replace('\n', "\r\n"));
    let _coordinator = Service::start(&machine, "coordinator --config fleet.toml", "");
    let agent = Service::start(&machine, "agent --config=fleet.toml", "");
    agent.says("joined");
    let plan = machine.json("burn-in --nodes rack=r1 --dry-run --config fleet.toml");
    let limits = json!([
        {"label": "rack", "nodes": 2, "kw": null},
        {"label": null, "nodes": null, "kw": 7.5},
    ]);
    assert_eq!(plan["limits"], limits);

    let status_with_a_wrong_variable = |arguments| {
        let mut command = machine.command(arguments);
        command.env("FLEETCTL_CONFIG", "fleet.toml");
        command.env("FLEETCTL_COORDINATOR", "unix:nowhere");
        command.output().unwrap().status.code()
    };
    assert_eq!(status_with_a_wrong_variable("runs"), Some(ERROR));
    let with_the_right_flag = "runs --coordinator unix:socket";
    assert_eq!(status_with_a_wrong_variable(with_the_right_flag), Some(OK));
}

#[test]
fn a_mistake_in_the_config_file_names_its_line_and_the_nearest_right_word() {
    let machine = Machine::new();
    for (text, words) in [
        (
            "[coordinator]\n\nmax_kilowatts = 3",
            "line 3: \"max_kilowatts\" is unknown; the nearest is max-k",
        ),
        (
            "[coordinator]\nkeep-runs = 30",
            "line 2: keep-runs: give a number with its unit",
        ),
        ("[cordinator]", "the nearest is coordinator"),
    ] {
        machine.write("wrong.toml", text);
        let coordinator = "coordinator --listen 127.0.0.1:0 --config wrong.toml";
        machine.expect(coordinator, USAGE, words);
    }
}

#[test]
fn without_tls_runs_work_and_jobs_do_not() {
    let site = Site::on(Machine::new(), "--insecure");
    let machine = &site.machine;
    let to_join = format!("--coordinator {}", site.address);
    let agent = format!("agent {to_join} --name far --label rack=r9");
    let agent = Service::start(machine, &agent, "");
    agent.says("no NVIDIA driver").says("joined");

    let burn_in = format!("burn-in {to_join} --nodes rack=r9 --tests matmul --duration 1s");
    machine.expect(&burn_in, OK, "far host pass");
    let with_jobs = format!("agent {to_join} --allow-jobs");
    machine.expect(&with_jobs, ERROR, "needs TLS or a Unix socket");
}

#[test]
fn a_second_coordinator_on_one_store_is_refused() {
    let site = Site::new();
    let second = "coordinator --listen 127.0.0.1:0";
    let refusal = "another fleetctl is using";
    site.machine.expect(second, ERROR, refusal);
}

#[test]
#[ignore = "slow"]
fn an_invited_agent_joins_by_itself_and_again_when_the_store_is_new() {
    let machine = Machine::new();
    let start_coordinator = |listen: &str, store: &str| {
        let arguments =
            format!("coordinator --listen {listen} --data-dir {store} --invite agent=door");
        Service::start(&machine, &arguments, "")
    };
    let mut first = start_coordinator("127.0.0.1:0", "first");
    let address = first.address();
    let agent = format!("agent --coordinator {address} --invitation door --state-dir state");
    let _agent = Service::start(&machine, &agent, "");
    first.says(" joined ");
    first.stop();
    start_coordinator(&address, "second").says(" joined ");
}

#[test]
fn a_coordinator_that_runs_out_of_files_says_so_once_and_recovers() {
    const MOST_FILES: u64 = 64;
    const WARNING: &str = "raise LimitNOFILE";
    let site = Site::new();
    let coordinator = Pid::from_child(&site.coordinator.child);
    let limit = Rlimit {
        current: Some(MOST_FILES),
        maximum: Some(MOST_FILES),
    };
    prlimit(Some(coordinator), Resource::Nofile, limit).unwrap();

    let mut connections = Vec::new();
    for _ in 0..MOST_FILES + 16 {
        connections.push(TcpStream::connect(&site.address).unwrap());
    }
    site.coordinator.says(WARNING);
    connections.clear();
    site.user("op", "--role operator");
    assert_eq!(site.coordinator.log().matches(WARNING).count(), 1);
}

/// Whether the kernel has a keepalive timer on the connection that comes from this loopback port.
fn has_keepalive_timer(peer_port: u16) -> bool {
    const PEER_COLUMN: usize = 2;
    const TIMER_COLUMN: usize = 5;
    const KEEPALIVE: &str = "02:";
    let peer = format!("0100007F:{peer_port:04X}");
    let table = fs::read_to_string("/proc/net/tcp").unwrap();
    table.lines().any(|row| {
        let columns: Vec<_> = row.split_whitespace().collect();
        columns[PEER_COLUMN] == peer && columns[TIMER_COLUMN].starts_with(KEEPALIVE)
    })
}

#[test]
fn a_peer_that_never_speaks_is_probed_by_the_kernel() {
    let site = Site::new();
    let silent = TcpStream::connect(&site.address).unwrap();
    let port = silent.local_addr().unwrap().port();
    eventually("its connection has a keepalive timer", || {
        has_keepalive_timer(port)
    });
}

#[test]
#[ignore = "slow"]
fn a_token_waits_for_a_coordinator_that_is_starting_and_leaves_nothing_in_its_folder() {
    let machine = Machine::new();
    let folder = machine.path(DATA);
    machine.expect("token", ERROR, "no active coordinator");
    fs::create_dir_all(&folder).unwrap();
    machine.expect("token", ERROR, "no active coordinator");
    machine.expect("audit", ERROR, "no active coordinator");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);

    // The second start finds the files that the first one left when it was killed.
    for _ in 0..2 {
        let mut token = machine.command("token");
        let mut waiting = token.stdout(Stdio::null()).spawn().unwrap();
        let _coordinator = Service::start(&machine, "coordinator --listen 127.0.0.1:0", "");
        assert!(waiting.wait().unwrap().success());
    }
}

#[test]
fn a_local_socket_that_does_not_answer_is_named_with_the_cause() {
    let site = Site::new();
    let machine = site.machine;
    drop(site.coordinator);
    machine.expect("audit", ERROR, "socket: Connection refused");
    fs::remove_file(machine.path(DATA).join("socket")).unwrap();
    machine.expect("audit", ERROR, "socket: No such file");
}
