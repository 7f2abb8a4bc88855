//! Two coordinators, four agents and a client, each in a network namespace of its own, with TLS and PostgreSQL.

use std::collections::BTreeMap;
use std::io::Read;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use gpu_sim::{World, beside_this_program};
use rustix::process::Signal;
use test_postgres::{Postgres, skip};

use crate::harness::*;

const WHAT: &str = "the test across several hosts";
const HOSTS: [&str; 7] = ["a", "b", "desk", "n1", "n2", "n3", "n4"];
const COORDINATORS: &str = "10.0.0.1,10.0.0.2";

fn namespace(host: &str) -> String {
    format!("fleetctl-test-{}-{host}", std::process::id())
}

fn ip(arguments: &str) -> bool {
    Command::new("ip")
        .args(arguments.split(' '))
        .stderr(Stdio::null())
        .status()
        .is_ok_and(|it| it.success())
}

/// The bridge is in a namespace too, so this machine's own network is not touched.
struct Network;

impl Network {
    fn create() -> Option<Self> {
        let hub = namespace("hub");
        let network = ip(&format!("netns add {hub}")).then(|| Self)?;
        let mut steps = vec![format!("-n {hub} link add name bridge0 up type bridge")];
        for (number, host) in (1..).zip(HOSTS) {
            let own = namespace(host);
            steps.extend([
                format!("netns add {own}"),
                format!(
                    "-n {hub} link add name to-{host} up master bridge0 type veth peer name eth0 netns {own}"
                ),
                format!("-n {own} address add 10.0.0.{number}/24 dev eth0"),
                format!("-n {own} link set eth0 up"),
            ]);
        }
        steps.iter().all(|step| ip(step)).then_some(network)
    }

    /// Its packets then go nowhere, and neither end is told.
    fn plug(&self, host: &str, is_in: bool) {
        assert!(ip(&format!(
            "-n {} link set to-{host} {}",
            namespace("hub"),
            if is_in { "master bridge0" } else { "nomaster" }
        )));
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        HOSTS
            .into_iter()
            .chain(["hub"])
            .for_each(|host| _ = ip(&format!("netns delete {}", namespace(host))));
    }
}

struct Hosts {
    services: BTreeMap<&'static str, Child>,
    database: Postgres,
    world: World,
}

impl Hosts {
    fn on(&self, host: &str) -> Command {
        let mut command = self
            .world
            .command_on(host, "ip")
            .unwrap_or_else(|_| Command::new("ip"));
        command
            .args(["netns", "exec", &namespace(host)])
            .arg(beside_this_program("fleetctl").unwrap());
        command
            .env("HOME", self.world.folder().join(host))
            .env_remove("XDG_STATE_HOME")
            .env("FLEETCTL_COORDINATOR", COORDINATORS);
        command
    }

    fn run(&self, host: &str, arguments: &str) -> Outcome {
        Outcome::of(spawn(self.on(host), arguments))
    }

    fn admin(&self, host: &str, arguments: &str) -> Outcome {
        let mut command = self.on(host);
        command.env_remove("FLEETCTL_COORDINATOR");
        Outcome::of(spawn(command, arguments))
    }

    fn start(&mut self, host: &'static str, arguments: &str, token: &str) {
        let mut command = self.on(host);
        command
            .args(arguments.split(' '))
            .arg("--until-stdin-closes")
            .stdin(Stdio::piped())
            .stdout(Stdio::null());
        let log = std::fs::File::options()
            .create(true)
            .append(true)
            .open(self.world.folder().join(format!("{host}.log")));
        command
            .env("FLEETCTL_TOKEN", token)
            .env("FLEETCTL_DATABASE", self.database.url("postgres"))
            .stderr(log.unwrap());
        self.services.insert(host, command.spawn().unwrap());
    }

    fn kill(&mut self, host: &str) {
        self.services
            .remove(host)
            .into_iter()
            .for_each(|mut it| _ = it.kill().and_then(|()| it.wait()));
    }

    fn active(&self) -> &'static str {
        let mut active = Vec::new();
        eventually("one coordinator is active", || {
            active = ["a", "b"]
                .into_iter()
                .filter(|host| self.admin(host, "audit").status == 0)
                .collect();
            active.len() == 1
        });
        active[0]
    }

    fn wait_for_agents(&self) {
        eventually("all agents are in", || {
            self.run("desk", "nodes --format json")
                .stdout
                .matches("\"online\": true")
                .count()
                == 4
        });
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        for host in HOSTS {
            self.kill(host);
            println!(
                "{host}:\n{}",
                std::fs::read_to_string(self.world.folder().join(format!("{host}.log")))
                    .unwrap_or_default()
            );
        }
    }
}

#[test]
fn a_run_survives_a_partition_the_death_of_each_part_a_database_restart_and_a_takeover() {
    let Some(network) = Network::create() else {
        return skip(WHAT, "root and iproute2").unwrap();
    };
    let Some(database) = Postgres::start_for(WHAT).unwrap() else {
        return;
    };
    let fleet = [
        "[[node]]\nnames = 'n[1-4]'\ngpus = ['TITAN Xp']\n",
        &fault("n1", "stuck-bit", "at = 0.5, bit = 1, value = 1"),
    ];
    let mut hosts = Hosts {
        services: BTreeMap::new(),
        database,
        world: world(&fleet),
    };
    ["a", "b"]
        .into_iter()
        .for_each(|host| hosts.start(host, "coordinator", ""));
    let [for_nodes, for_user] = ["token", "token --role operator --name op"].map(|it| {
        hosts
            .admin(hosts.active(), &format!("{it} --format json"))
            .json
    });
    let pin = format!("--ca-pin {}", for_nodes["ca_pin"].as_str().unwrap());
    HOSTS[3..].iter().for_each(|node| {
        hosts.start(
            node,
            &format!("agent {pin}"),
            for_nodes["token"].as_str().unwrap(),
        )
    });
    let mut login = hosts.on("desk");
    login.env("FLEETCTL_TOKEN", for_user["token"].as_str().unwrap());
    Outcome::of(spawn(login, &format!("login {pin}"))).says("Logged in");
    hosts.wait_for_agents();

    let mut client = spawn(
        hosts.on("desk"),
        "burn-in --nodes all --devices gpu --tests march --duration 25s",
    );
    let workers = ["n1", "n2", "n3", "n4"]
        .map(|node| wait_for_load(&hosts.world, &format!("{node}/gpu0"), 100));
    network.plug("n4", false);
    signal(workers[1], Signal::KILL);
    hosts.kill("n3");
    hosts.start("n3", "agent", "");
    client.kill().and_then(|()| client.wait()).unwrap();
    std::thread::sleep(Duration::from_secs(3));
    network.plug("n4", true);
    let mut watcher = spawn(hosts.on("desk"), "watch --format json");
    // It outlasts an outage only once it has connected, which its first progress shows.
    watcher
        .stderr
        .as_mut()
        .unwrap()
        .read_exact(&mut [0])
        .unwrap();
    hosts.database.control("restart").unwrap();
    eventually("a second epoch begins", || {
        hosts
            .admin(hosts.active(), "audit")
            .stdout
            .contains("epoch 2")
    });
    hosts.wait_for_agents();
    let first = hosts.active();
    hosts.kill(first);
    assert_ne!(hosts.active(), first);
    hosts.start(first, "coordinator", "");
    assert!(
        hosts
            .world
            .card("n4/gpu0")
            .unwrap()
            .clients
            .iter()
            .all(|it| it.0 == workers[3]),
        "its test was not started again"
    );

    Outcome::of(watcher).expect(
        10,
        &[
            "fail memory-stuck-bit",
            "pass",
            "untested node-unreachable",
            "pass",
        ],
    );
    hosts
        .run(
            "desk",
            "burn-in --retest 1 --duration 1s --only n3 --format json",
        )
        .expect(0, &["pass"]);

    let client = spawn(
        hosts.on("desk"),
        "burn-in --nodes n2 --devices gpu --tests march --duration 1h --format json",
    );
    eventually("n2 is under load", || {
        hosts
            .world
            .card("n2/gpu0")
            .is_ok_and(|card| card.loaded() && !card.clients.is_empty())
    });
    network.plug("n2", false);
    wait_for_rest(&hosts.world, "n2/gpu0");
    Outcome::of(client).expect(14, &["untested node-went-silent"]);
}
