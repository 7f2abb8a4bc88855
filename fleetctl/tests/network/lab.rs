//! A small cluster on this machine: real agents in network namespaces, joined by bridges.
//!
//! Node `nK` has `eth0` at 10.0.0.K and `eth1` at 10.1.0.K. The switches have a namespace of their
//! own. There, `nKr1` is the far end of that node's `eth1`, and `up1r0` and `down1r0` are the two
//! ends of the uplink of leaf 1 on rail 0. Agents reach the coordinator over a Unix socket, so no
//! fault of a rail cuts them off.

use std::fs;
use std::process::{Child, Command, Output, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;

const FLEETCTL: &str = env!("CARGO_BIN_EXE_fleetctl");
const RAILS: [usize; 2] = [0, 1];

/// Flows are compared by their speed, so one lab runs at a time.
static TURN: Mutex<()> = Mutex::new(());

pub struct Lab {
    folder: TempDir,
    namespaces: Vec<String>,
    daemons: Vec<Child>,
    _turn: MutexGuard<'static, ()>,
}

fn succeeds(command: &str) -> bool {
    let output = Command::new("sh").args(["-c", command]).output();
    output.is_ok_and(|output| output.status.success())
}

fn namespace(name: &str) -> String {
    format!("fleetctl-{}-{name}", std::process::id())
}

impl Lab {
    /// `leaves` has the number of nodes on each leaf, and labels name them if there are several.
    /// It gives `None` where namespaces cannot be made, unless tests may not be skipped.
    pub fn new(leaves: &[usize]) -> Option<Self> {
        Self::with_agent_flags(leaves, |_, leaf| match leaves.len() {
            1 => String::new(),
            _ => format!("--label leaf=s{leaf}"),
        })
    }

    /// The same, with flags for each agent by its number and its leaf's.
    pub fn with_agent_flags(
        leaves: &[usize],
        flags: impl Fn(usize, usize) -> String,
    ) -> Option<Self> {
        if !succeeds("unshare --net sh -c 'ip link && tc qdisc && nft list tables'") {
            let may_skip = std::env::var_os("FLEETCTL_TEST_NO_SKIPPING").is_none();
            assert!(may_skip, "this test needs root, iproute2 and nftables");
            eprintln!("skipped: this test needs root, iproute2 and nftables");
            return None;
        }
        let mut lab = Self {
            _turn: TURN.lock().unwrap_or_else(PoisonError::into_inner),
            folder: tempfile::tempdir().unwrap(),
            namespaces: Vec::new(),
            daemons: Vec::new(),
        };
        // A library that cannot be loaded stands in front of any real driver.
        fs::write(lab.folder.path().join("libnvidia-ml.so.1"), "").unwrap();
        lab.add_namespace("switch");
        lab.start("switch", "coordinator --listen unix:socket --data-dir data");

        let mut nodes = 0;
        for (leaf, &count) in (1..).zip(leaves) {
            lab.add_leaf(leaf);
            for node in nodes + 1..=nodes + count {
                lab.add_node(node, leaf);
                let agent = format!("agent --name n{node} --kernel-log /dev/null");
                lab.start(
                    &format!("n{node}"),
                    &format!("{agent} {}", flags(node, leaf)),
                );
            }
            nodes += count;
        }
        lab.wait_for_agents(nodes);
        Some(lab)
    }

    fn add_namespace(&mut self, name: &str) {
        assert!(succeeds(&format!("ip netns add {}", namespace(name))));
        self.namespaces.push(namespace(name));
        self.sh(name, "ip link set lo up");
    }

    fn add_leaf(&self, leaf: usize) {
        for rail in RAILS {
            let place = format!("{leaf}r{rail}");
            if leaf == 1 {
                self.sh("switch", &format!("ip link add spine{rail} up type bridge"));
            }
            self.sh(
                "switch",
                &format!(
                    "ip link add leaf{place} up type bridge
                     ip link add up{place} type veth peer name down{place}
                     ip link set up{place} master leaf{place} up
                     ip link set down{place} master spine{rail} up"
                ),
            );
        }
    }

    fn add_node(&mut self, node: usize, leaf: usize) {
        let name = format!("n{node}");
        self.add_namespace(&name);
        for rail in RAILS {
            self.sh(
                "switch",
                &format!(
                    "ip link add {name}r{rail} type veth peer name eth{rail} netns {}
                     ip link set {name}r{rail} master leaf{leaf}r{rail} up",
                    namespace(&name)
                ),
            );
            self.sh(
                &name,
                &format!(
                    "ip address add 10.{rail}.0.{node}/24 dev eth{rail}
                     ip link set eth{rail} up"
                ),
            );
        }
    }

    /// Runs a script in a node's namespace, or in `switch`, and returns what it printed.
    #[track_caller]
    pub fn sh(&self, place: &str, script: &str) -> String {
        let output = self
            .command_in(place, "sh")
            .args(["-ec", script])
            .output()
            .unwrap();
        assert!(output.status.success(), "{script}\n{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// A program that runs in that namespace and in the lab's folder, with none of the caller's
    /// settings.
    pub fn command_in(&self, place: &str, program: &str) -> Command {
        let folder = self.folder.path();
        let mut command = Command::new("ip");
        command.args(["netns", "exec", &namespace(place), program]);
        command
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap());
        command.env("HOME", folder).env("LD_LIBRARY_PATH", folder);
        command.env("FLEETCTL_LOCK_DIR", folder.join(format!("locks-{place}")));
        command.env("FLEETCTL_COORDINATOR", "unix:socket");
        command.env("FLEETCTL_CONFIG", "/dev/null");
        command.current_dir(folder).stdin(Stdio::null());
        command
    }

    fn start(&mut self, place: &str, arguments: &str) {
        let mut command = self.command_in(place, FLEETCTL);
        command.args(arguments.split_whitespace());
        let daemon = command.stdout(Stdio::null()).stderr(Stdio::null());
        self.daemons.push(daemon.spawn().unwrap());
    }

    fn wait_for_agents(&self, count: usize) {
        let began = Instant::now();
        loop {
            let listed = self.fleetctl("nodes --format json");
            let nodes: Vec<Value> = serde_json::from_slice(&listed.stdout).unwrap_or_default();
            if nodes.len() == count {
                return;
            }
            assert!(began.elapsed() < Duration::from_secs(60), "{listed:?}");
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    /// Writes a file into the folder in which commands run.
    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.folder.path().join(name), text).unwrap();
    }

    /// Runs a client's command. `arguments` are separated by spaces.
    pub fn fleetctl(&self, arguments: &str) -> Output {
        let mut command = self.command_in("switch", FLEETCTL);
        command.args(arguments.split_whitespace()).output().unwrap()
    }

    /// Runs a command that gives a report.
    #[track_caller]
    pub fn report(&self, arguments: &str) -> Report {
        let output = self.fleetctl(&format!("{arguments} --format json"));
        let stderr = String::from_utf8_lossy(&output.stderr);
        Report {
            json: serde_json::from_slice(&output.stdout).expect(&stderr),
            status: output.status.code().unwrap(),
        }
    }

    /// Tests the whole network, with flows as short as they can be.
    #[track_caller]
    pub fn burn_in(&self, flags: &str) -> Report {
        self.report(&format!(
            "burn-in --nodes all --devices network --duration 10s --yes {flags}"
        ))
    }

    /// Slows what leaves the switches by that interface.
    pub fn slow(&self, interface: &str, rate: &str) {
        let shaper = format!("tbf rate {rate} burst 256kb latency 20ms");
        self.sh(
            "switch",
            &format!("tc qdisc replace dev {interface} root {shaper}"),
        );
    }

    /// Adds an nftables rule for what the switches forward.
    pub fn filter(&self, rule: &str) {
        // Where br_netfilter is on, a chain of priority 0 would see nothing.
        let chain = "{ type filter hook forward priority -200; }";
        self.sh(
            "switch",
            &format!(
                "nft add table bridge faults
                 nft add chain bridge faults forward '{chain}'
                 nft add rule bridge faults forward '{rule}'"
            ),
        );
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        for daemon in &mut self.daemons {
            daemon.kill().ok();
            daemon.wait().ok();
        }
        for name in &self.namespaces {
            succeeds(&format!("ip netns delete {name}"));
        }
    }
}

/// A report, and the status that its command exited with.
pub struct Report {
    pub json: Value,
    pub status: i32,
}

fn words(list: &Value) -> impl Iterator<Item = &str> {
    let items = list.as_array().into_iter().flatten();
    items.map(|item| item.as_str().unwrap())
}

impl Report {
    pub fn list(&self, pointer: &str) -> &[Value] {
        self.json.pointer(pointer).unwrap().as_array().unwrap()
    }

    /// Asserts each finding's code with what it names, and each device that did not pass with its
    /// verdict. Both lists are separated by semicolons.
    #[track_caller]
    pub fn expect(&self, status: i32, findings: &str, not_passed: &str) -> &Self {
        let describe = |finding: &Value| {
            let named = ["devices", "nodes", "switches"].map(|key| words(&finding[key]));
            let code = finding["code"].as_str().into_iter();
            code.chain(named.into_iter().flatten())
                .collect::<Vec<_>>()
                .join(" ")
        };
        let found: Vec<_> = self.list("/findings").iter().map(describe).collect();
        let mut verdicts = Vec::new();
        for device in self.list("/devices") {
            let [id, verdict] = ["id", "verdict"].map(|key| device[key].as_str().unwrap());
            if verdict != "pass" {
                verdicts.push(format!("{id} {verdict}"));
            }
        }
        let flows = self.json["network"]["flows"]
            .as_array()
            .into_iter()
            .flatten();
        let flows: Vec<_> = flows.map(Value::to_string).collect();
        assert_eq!(
            (self.status, &*found.join("; "), &*verdicts.join("; ")),
            (status, findings, not_passed),
            "{:#}\n{}",
            self.json["findings"],
            flows.join("\n")
        );
        assert!(self.json["network"]["rounds"].as_u64() <= Some(5));
        self
    }

    /// The next step of the first finding.
    pub fn next_step(&self) -> &str {
        self.json["findings"][0]["next_step"].as_str().unwrap()
    }
}
