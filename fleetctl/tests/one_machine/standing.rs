//! Looking after a standing coordinator and its agents.

use std::fs;
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;

use fleet_rpc::tls::{Pin, Tls};
use tokio_stream::StreamExt;
use tonic_reflection::pb::v1 as reflection;

use crate::Machine;
use crate::site::*;

const DATA: &str = ".local/state/fleetctl/coordinator";

#[test]
fn the_first_start_gives_a_join_command_and_the_certificate_is_renewed() {
    let mut site = Site::on(
        Machine::new(),
        "--certificate-lifetime 6s --log-format json",
    );
    let file = site.machine.0.path().join(DATA).join("join-command");
    let command = fs::read_to_string(&file).unwrap();
    let (token, arguments) = command
        .trim()
        .strip_prefix("FLEETCTL_TOKEN=")
        .unwrap()
        .split_once(" fleetctl ")
        .unwrap();
    assert!(
        fs::metadata(file).unwrap().permissions().mode() & 0o77 == 0
            && !site.coordinator.log().contains(token)
    );

    let mut agent = Service::start(
        &site.machine,
        &format!("{arguments} --state-dir state"),
        token,
    );
    let operator = site.user("op", "--role operator");
    agent.says("joined");
    site.machine.expect(
        &format!("burn-in --nodes all --tests vote --duration 8s {operator}"),
        0,
        "box host pass",
    );
    agent.says("renewed this node's certificate");
    agent.stop();

    eventually("the certificate expires", || {
        site.tls("state/credentials.pem").has_expired()
    });
    let expired = Service::start(&site.machine, &format!("{arguments} --state-dir state"), "");
    expired.says("certificate has expired");
    drop(expired);
    Service::start(
        &site.machine,
        &format!("{arguments} --state-dir state"),
        token,
    )
    .says("joined");
    site.coordinator.stop();
    assert!(
        site.coordinator
            .log()
            .lines()
            .all(
                |line| serde_json::from_str::<serde_json::Value>(line).unwrap()["level"]
                    .is_string()
            )
    );
}

#[test]
fn a_cloned_agent_is_noticed_and_a_retired_node_forgotten() {
    let site = Site::new();
    let token = site.token("");
    let viewer = site.user("vi", "--role viewer");
    let mut agent = site.agent("n1", "n1", &token);
    agent.says("joined");
    site.agent("n1", "n1", &token)
        .says("another agent is using it");
    site.machine.write(
        "clone/credentials.pem",
        &site.tls("n1/credentials.pem").identity.unwrap(),
    );
    site.agent("n1", "clone", &token)
        .says("another agent is connected as n1");
    site.machine
        .expect(&format!("nodes {viewer}"), 0, "two agents have this name");

    site.machine.expect("forget n1", 1, "n1 is online");
    agent.stop();
    site.coordinator.says("left");
    site.machine
        .expect("forget n[1-2]", 1, "no node is called n2");
    site.machine.expect("forget n1", 0, "Forgot 1 node");
    site.machine
        .expect(&format!("nodes {viewer}"), 0, "No node has joined");
    site.agent("n1", "successor", &token).says("joined");
}

#[test]
fn a_backup_restores_runs_and_the_ca_so_that_agents_come_back_by_themselves() {
    let mut site = Site::new();
    let agent = site.agent("n1", "n1", &site.token(""));
    let operator = site.user("op", "--role operator");
    agent.says("joined");
    let burn_in =
        format!("burn-in --nodes all --tests vote --duration 1s --format json {operator}");
    let report = site.machine.expect(&burn_in, 0, "");
    site.machine.expect("backup saved.db", 0, "keep it private");
    site.machine
        .expect("backup saved.db", 1, "choose a new name");
    site.coordinator.stop();

    fs::rename(
        site.machine.0.path().join("saved.db"),
        site.machine.write("new/fleet.db", ""),
    )
    .unwrap();
    let restored = Service::start(
        &site.machine,
        &format!("coordinator --listen {} --data-dir new", site.address),
        "",
    );
    restored.says("joined");
    assert_eq!(
        site.machine
            .expect(&format!("report 1 --format json {operator}"), 0, ""),
        report
    );
    site.machine.expect(&burn_in, 0, "Run 2 started");
}

#[tokio::test]
async fn a_sites_own_ca_is_used_and_what_else_it_signed_opens_nothing() {
    let machine = Machine::new();
    let key = rcgen::KeyPair::generate().unwrap();
    let mut params = rcgen::CertificateParams::default();
    machine.write("ca.key", &key.serialize_pem().replace('\n', "\r\n"));
    machine.write("leaf.pem", &params.self_signed(&key).unwrap().pem());
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    params
        .distinguished_name
        .push(rcgen::DnType::CommonName, "the site");
    let ca = rcgen::CertifiedIssuer::self_signed(params, key).unwrap();
    let stranger = rcgen::KeyPair::generate().unwrap();
    machine.write("ca.pem", &ca.pem());
    machine.write("other.key", &stranger.serialize_pem());
    machine.expect(
        "coordinator --listen 127.0.0.1:0 --ca-cert leaf.pem --ca-key ca.key",
        1,
        "is not a CA's",
    );
    machine.expect(
        "coordinator --listen 127.0.0.1:0 --ca-cert ca.pem --ca-key other.key",
        1,
        "not that of the certificate",
    );

    let site = Site::on(machine, "--ca-cert ca.pem --ca-key ca.key");
    assert_eq!(site.token("")["ca_pin"], Pin::of(ca.der()).to_string());
    site.machine.expect(
        &format!("runs {}", site.user("vi", "--role viewer")),
        0,
        "No run yet",
    );
    let signed = rcgen::CertificateParams::default()
        .signed_by(&stranger, &ca)
        .unwrap();
    site.machine.write(
        "stranger",
        &(stranger.serialize_pem() + &signed.pem() + &ca.pem()),
    );
    site.machine.expect(
        &format!("runs {}", site.as_holder_of("stranger")),
        1,
        "does not know this certificate",
    );

    let channel = site
        .channel(&Tls {
            identity: None,
            pin: Pin::of(ca.der()),
        })
        .await;
    let health = tonic_health::pb::HealthCheckRequest {
        service: "fleetctl.v1.Control".into(),
    };
    let health = tonic_health::pb::health_client::HealthClient::new(channel.clone())
        .check(health)
        .await
        .unwrap();
    assert_eq!(health.get_ref().status().as_str_name(), "SERVING");
    let message_request =
        Some(reflection::server_reflection_request::MessageRequest::ListServices(String::new()));
    let question = tokio_stream::once(reflection::ServerReflectionRequest {
        message_request,
        ..Default::default()
    });
    let answers = reflection::server_reflection_client::ServerReflectionClient::new(channel)
        .server_reflection_info(question)
        .await;
    assert!(
        format!("{:?}", answers.unwrap().into_inner().next().await).contains("fleetctl.v1.Access")
    );
}

#[test]
fn flags_beat_variables_and_variables_the_config_file() {
    let machine = Machine::new();
    let file = "\u{feff}[coordinator]\nlisten = 'unix:socket'\nmax_kw = 7.5\nmax-parallel-per = { rack = 2 }\n\
                [agent]\ncoordinator = 'unix:socket'\nlabel = ['rack=r1']\n[client]\ncoordinator = 'unix:socket'\n";
    machine.write("fleet.toml", &file.replace('\n', "\r\n"));
    let _coordinator = Service::start(&machine, "coordinator --config fleet.toml", "");
    let agent = Service::start(&machine, "agent --config=fleet.toml", "");
    agent.says("joined");
    let plan = machine.expect(
        "burn-in --nodes rack=r1 --dry-run --format json --config fleet.toml",
        0,
        "",
    );
    let limits = serde_json::from_str::<serde_json::Value>(&plan).unwrap()["limits"].to_string();
    assert_eq!(
        limits,
        r#"[{"label":"rack","nodes":2,"kw":null},{"label":null,"nodes":null,"kw":7.5}]"#
    );
    let runs = |arguments| {
        machine
            .command(arguments)
            .env("FLEETCTL_CONFIG", "fleet.toml")
            .env("FLEETCTL_COORDINATOR", "unix:nowhere")
            .output()
    };
    assert_eq!(
        [runs("runs"), runs("runs --coordinator unix:socket")].map(|it| it.unwrap().status.code()),
        [Some(1), Some(0)]
    );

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
        machine.expect(
            "coordinator --listen 127.0.0.1:0 --config wrong.toml",
            2,
            words,
        );
    }
}

#[test]
fn without_tls_runs_work_and_jobs_do_not() {
    let site = Site::on(Machine::new(), "--insecure");
    let machine = &site.machine;
    let address = &site.address;
    let agent = Service::start(
        machine,
        &format!("agent --coordinator {address} --name far --label rack=r9"),
        "",
    );
    agent.says("no NVIDIA driver").says("joined");
    machine.expect(
        &format!("burn-in --coordinator {address} --nodes rack=r9 --tests matmul --duration 1s"),
        0,
        "far host pass",
    );
    machine.expect(
        &format!("agent --coordinator {address} --allow-jobs"),
        1,
        "needs TLS or a Unix socket",
    );
    machine.expect(
        "coordinator --listen 127.0.0.1:0",
        1,
        "another fleetctl is using",
    );
}

#[test]
fn an_invited_agent_joins_by_itself_and_again_when_the_store_is_new() {
    let machine = Machine::new();
    let coordinator = |listen: &str, store: &str| {
        Service::start(
            &machine,
            &format!("coordinator --listen {listen} --data-dir {store} --invite agent=door"),
            "",
        )
    };
    let mut first = coordinator("127.0.0.1:0", "first");
    let address = address_of(&first);
    let _agent = Service::start(
        &machine,
        &format!("agent --coordinator {address} --invitation door --state-dir state"),
        "",
    );
    first.says(" joined ");
    first.stop();
    coordinator(&address, "second").says(" joined ");
}

#[test]
fn quarantine_needs_a_scheduler() {
    let machine = Machine::new();
    machine.expect("quarantine", 2, "fleetctl: say with --scheduler");
    machine.expect(
        "coordinator --quarantine",
        1,
        "--quarantine needs --scheduler",
    );
}

#[test]
fn a_coordinator_that_runs_out_of_files_says_so_once_and_recovers() {
    use rustix::process::{Pid, Resource, Rlimit, prlimit};
    let site = Site::new();
    let few = Rlimit {
        current: Some(64),
        maximum: Some(64),
    };
    prlimit(
        Some(Pid::from_child(&site.coordinator.child)),
        Resource::Nofile,
        few,
    )
    .unwrap();
    let crowd: Vec<_> = (0..80)
        .map(|_| TcpStream::connect(&site.address).unwrap())
        .collect();
    site.coordinator.says("raise LimitNOFILE");
    drop(crowd);
    site.user("op", "--role operator");
    assert_eq!(
        site.coordinator.log().matches("raise LimitNOFILE").count(),
        1
    );
}

#[test]
fn a_peer_that_never_speaks_is_probed_by_the_kernel() {
    let site = Site::new();
    let silent = TcpStream::connect(&site.address).unwrap();
    // In the coordinator's row, the third column is the peer, and the sixth the timer, of which 02 is keepalive.
    let peer = format!("0100007F:{:04X}", silent.local_addr().unwrap().port());
    eventually("its connection has a keepalive timer", || {
        fs::read_to_string("/proc/net/tcp")
            .unwrap()
            .lines()
            .any(|row| {
                let columns: Vec<_> = row.split_whitespace().collect();
                columns[2] == peer && columns[5].starts_with("02:")
            })
    });
}

#[test]
fn a_token_waits_for_a_coordinator_that_is_starting_and_leaves_nothing_in_its_folder() {
    let machine = Machine::new();
    let folder = machine.0.path().join(DATA);
    machine.expect("token", 1, "no active coordinator");
    fs::create_dir_all(&folder).unwrap();
    machine.expect("token", 1, "no active coordinator");
    machine.expect("audit", 1, "no active coordinator");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);

    // The second start finds the first one's note and socket.
    for _ in 0..2 {
        let mut asking = machine
            .command("token")
            .stdout(std::process::Stdio::null())
            .spawn()
            .unwrap();
        let _coordinator = Service::start(&machine, "coordinator --listen 127.0.0.1:0", "");
        assert!(asking.wait().unwrap().success());
    }
}

#[test]
fn a_local_socket_that_does_not_answer_is_named_with_the_cause() {
    let Site {
        coordinator,
        machine,
        ..
    } = Site::new();
    drop(coordinator);
    machine.expect("audit", 1, "socket: Connection refused");
    fs::remove_file(machine.0.path().join(DATA).join("socket")).unwrap();
    machine.expect("audit", 1, "socket: No such file");
}
