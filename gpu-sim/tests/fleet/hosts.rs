//! Two coordinators, four agents and a client, each in a network namespace of its own, with TLS
//! and PostgreSQL.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use gpu_sim::World;
use rustix::process::Signal;
use test_postgres::{Postgres, skip};

use crate::harness::*;

const WHAT: &str = "the test across several hosts";
/// The hosts have the addresses 10.0.0.1 and up, in this order.
const HOSTS: [&str; 7] = ["a", "b", CLIENT, "n1", "n2", "n3", "n4"];
const COORDINATORS: [&str; 2] = ["a", "b"];
const COORDINATOR_ADDRESSES: &str = "10.0.0.1,10.0.0.2";
const CLIENT: &str = "desk";
const NODES: [&str; 4] = ["n1", "n2", "n3", "n4"];
/// The namespace of the bridge, so that this machine's own network is not touched.
const HUB: &str = "hub";

fn namespace(host: &str) -> String {
    format!("fleetctl-test-{}-{host}", std::process::id())
}

/// Runs `ip`, and says whether that worked.
fn ip(arguments: &str) -> bool {
    let mut command = Command::new("ip");
    command.args(arguments.split(' ')).stderr(Stdio::null());
    command.status().is_ok_and(|status| status.success())
}

/// A namespace for each host, all joined by a bridge. They are deleted when this is dropped.
struct Network;

impl Network {
    /// Returns `None` where namespaces cannot be made.
    fn create() -> Option<Self> {
        let hub = namespace(HUB);
        if !ip(&format!("netns add {hub}")) {
            return None;
        }
        let network = Self;
        let mut steps = vec![format!("-n {hub} link add name bridge0 up type bridge")];
        for (number, host) in (1..).zip(HOSTS) {
            let own = namespace(host);
            let cable = format!("type veth peer name eth0 netns {own}");
            steps.extend([
                format!("netns add {own}"),
                format!("-n {hub} link add name to-{host} up master bridge0 {cable}"),
                format!("-n {own} address add 10.0.0.{number}/24 dev eth0"),
                format!("-n {own} link set eth0 up"),
            ]);
        }
        steps.iter().all(|step| ip(step)).then_some(network)
    }

    /// The host's packets then go nowhere, and neither end is told.
    fn cut_off(&self, host: &str) {
        let hub = namespace(HUB);
        assert!(ip(&format!("-n {hub} link set to-{host} nomaster")));
    }

    fn reconnect(&self, host: &str) {
        let hub = namespace(HUB);
        assert!(ip(&format!("-n {hub} link set to-{host} master bridge0")));
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        for host in HOSTS.into_iter().chain([HUB]) {
            ip(&format!("netns delete {}", namespace(host)));
        }
    }
}

/// The hosts, and the coordinator or agent that runs on each.
struct Hosts {
    daemons: BTreeMap<&'static str, Child>,
    /// The deadlines of the daemons that start from now on, if not the default ones.
    timings: Option<&'static str>,
    database: Postgres,
    world: World,
    network: Network,
}

impl Hosts {
    /// A fleetctl in the host's namespace, with a home of its own.
    fn fleetctl_on(&self, host: &str) -> Command {
        let mut command = if NODES.contains(&host) {
            self.world.command_on(host, "ip").unwrap()
        } else {
            Command::new("ip")
        };
        command.args(["netns", "exec", &namespace(host)]);
        command.arg(program("fleetctl"));
        command.env("HOME", self.world.folder().join(host));
        command.env_remove("XDG_STATE_HOME");
        command.env("FLEETCTL_COORDINATOR", COORDINATOR_ADDRESSES);
        command
    }

    fn start_client(&self, arguments: &str) -> Child {
        spawn(self.fleetctl_on(CLIENT), arguments)
    }

    fn run_client(&self, arguments: &str) -> Outcome {
        Outcome::of(self.start_client(arguments))
    }

    /// Runs a command on a coordinator's own host, where it needs no certificate.
    fn run_as_admin(&self, host: &str, arguments: &str) -> Outcome {
        let mut command = self.fleetctl_on(host);
        command.env_remove("FLEETCTL_COORDINATOR");
        Outcome::of(spawn(command, arguments))
    }

    fn log_of(&self, host: &str) -> PathBuf {
        self.world.folder().join(format!("{host}.log"))
    }

    fn start_daemon(&mut self, host: &'static str, arguments: &str, token: &str) {
        let path = self.log_of(host);
        let log = File::options().create(true).append(true).open(path);
        let mut command = self.fleetctl_on(host);
        command.args(arguments.split(' '));
        command.arg("--until-stdin-closes");
        command.env("FLEETCTL_TOKEN", token);
        command.env("FLEETCTL_DATABASE", self.database.url("postgres"));
        if let Some(timings) = self.timings {
            command.env(TIMINGS, timings);
        }
        command.stdin(Stdio::piped());
        command.stdout(Stdio::null());
        command.stderr(log.unwrap());
        self.daemons.insert(host, command.spawn().unwrap());
    }

    fn kill_daemon(&mut self, host: &str) {
        if let Some(mut daemon) = self.daemons.remove(host) {
            kill(&mut daemon);
        }
    }

    /// Waits until exactly one coordinator answers as the active one, and returns its host.
    fn active_coordinator(&self) -> &'static str {
        let mut active = Vec::new();
        eventually("one coordinator is active", || {
            active = COORDINATORS.to_vec();
            active.retain(|host| self.run_as_admin(host, "audit").status == OK);
            active.len() == 1
        });
        active[0]
    }

    fn wait_for_agents(&self) {
        eventually("all agents have joined", || {
            let listed = self.run_client("nodes --format json").stdout;
            listed.matches("\"online\": true").count() == NODES.len()
        });
    }

    /// Starts the coordinators, enrols the agents, and logs the client in.
    fn start(&mut self) {
        for host in COORDINATORS {
            self.start_daemon(host, "coordinator", "");
        }
        let active = self.active_coordinator();
        let for_nodes = self.run_as_admin(active, "token --format json").json;
        let operator = "token --role operator --name op --format json";
        let for_user = self.run_as_admin(active, operator).json;
        let pin = for_nodes["ca_pin"].as_str().unwrap();

        for node in NODES {
            let token = for_nodes["token"].as_str().unwrap();
            self.start_daemon(node, &format!("agent --ca-pin {pin}"), token);
        }
        let mut login = self.fleetctl_on(CLIENT);
        login.env("FLEETCTL_TOKEN", for_user["token"].as_str().unwrap());
        Outcome::of(spawn(login, &format!("login --ca-pin {pin}"))).says("Logged in");
        self.wait_for_agents();
    }

    /// Starts every daemon again, with these deadlines.
    fn restart_with_timings(&mut self, timings: &'static str) {
        self.timings = Some(timings);
        for host in HOSTS {
            self.kill_daemon(host);
        }
        for host in COORDINATORS {
            self.start_daemon(host, "coordinator", "");
        }
        self.active_coordinator();
        for node in NODES {
            self.start_daemon(node, "agent", "");
        }
        self.wait_for_agents();
    }
}

impl Drop for Hosts {
    /// The test runner shows the logs only if the test has failed.
    fn drop(&mut self) {
        for host in HOSTS {
            self.kill_daemon(host);
            let log = std::fs::read_to_string(self.log_of(host)).unwrap_or_default();
            println!("{host}:\n{log}");
        }
    }
}

#[test]
#[ignore = "slow"]
fn a_run_survives_a_partition_the_death_of_each_part_a_database_restart_and_a_takeover() {
    let Some(network) = Network::create() else {
        return skip(WHAT, "root and iproute2").unwrap();
    };
    let Some(database) = Postgres::start_for(WHAT).unwrap() else {
        return;
    };
    let mut hosts = Hosts {
        daemons: BTreeMap::new(),
        timings: None,
        database,
        world: world(&[&nodes("n[1-4]", &["TITAN Xp"]), &stuck_bit("n1")]),
        network,
    };
    hosts.start();

    // The duration is for the load to last through all that befalls it.
    let burn_in = "burn-in --nodes all --devices gpu --tests march --duration 25s";
    let client = hosts.start_client(burn_in);
    break_a_link_a_worker_an_agent_and_the_client(&mut hosts, client);
    let watcher = start_watching(&hosts);
    restart_the_database(&hosts);
    kill_the_active_coordinator(&mut hosts);

    let verdicts = [
        "fail memory-stuck-bit",
        "pass",
        "untested node-unreachable",
        "pass",
    ];
    Outcome::of(watcher).expect(HARDWARE, &verdicts);
    let card_that_was_cut_off = hosts.world.card("n4/gpu0").unwrap();
    let starts = card_that_was_cut_off.contexts_made;
    assert_eq!(starts, 1, "its test must not be started again");

    let retest = "burn-in --retest 1 --duration 1s --only n3 --format json";
    hosts.run_client(retest).expect(OK, &["pass"]);
    cut_a_node_off_for_good(&mut hosts);
}

/// Cuts n4 off for a while, and meanwhile kills n2's worker, n3's agent and the client.
fn break_a_link_a_worker_an_agent_and_the_client(hosts: &mut Hosts, mut client: Child) {
    const LOAD_WHILE_CUT_OFF_MS: u64 = 3000;
    for node in NODES {
        wait_for_load(&hosts.world, &format!("{node}/gpu0"), 100);
    }
    hosts.network.cut_off("n4");
    let loaded_before_ms = loaded_ms(&hosts.world, "n4/gpu0");

    signal(workers_on(&hosts.world, "n2/gpu0")[0], Signal::KILL);
    hosts.kill_daemon("n3");
    hosts.start_daemon("n3", "agent", "");
    kill(&mut client);

    let enough_ms = loaded_before_ms + LOAD_WHILE_CUT_OFF_MS;
    wait_for_load(&hosts.world, "n4/gpu0", enough_ms);
    hosts.network.reconnect("n4");
}

/// A watcher outlasts an outage only once it has connected, which its first progress shows.
fn start_watching(hosts: &Hosts) -> Child {
    let mut watcher = hosts.start_client("watch --format json");
    let progress = watcher.stderr.as_mut().unwrap();
    progress.read_exact(&mut [0]).unwrap();
    watcher
}

fn restart_the_database(hosts: &Hosts) {
    hosts.database.control("restart").unwrap();
    eventually("a second epoch begins", || {
        let audit = hosts.run_as_admin(hosts.active_coordinator(), "audit");
        audit.stdout.contains("epoch 2")
    });
    hosts.wait_for_agents();
}

/// The standby must take over. The dead one then comes back as the new standby.
fn kill_the_active_coordinator(hosts: &mut Hosts) {
    let victim = hosts.active_coordinator();
    hosts.kill_daemon(victim);
    assert_ne!(hosts.active_coordinator(), victim);
    hosts.start_daemon(victim, "coordinator", "");
}

/// The node must stop its load by itself, and the run must give it up.
fn cut_a_node_off_for_good(hosts: &mut Hosts) {
    hosts.restart_with_timings(SHORT_LEASE);
    let loaded_before_ms = loaded_ms(&hosts.world, "n2/gpu0");
    let burn_in = "burn-in --nodes n2 --devices gpu --tests march --duration 1h --format json";
    let client = hosts.start_client(burn_in);
    wait_for_load(&hosts.world, "n2/gpu0", loaded_before_ms);
    hosts.network.cut_off("n2");
    wait_for_rest(&hosts.world, "n2/gpu0");
    Outcome::of(client).expect(UNDETERMINED, &["untested node-went-silent"]);
}
