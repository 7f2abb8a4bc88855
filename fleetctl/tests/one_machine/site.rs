//! A coordinator with TLS on loopback, and ways to join it.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use fleet_rpc::Address;
use fleet_rpc::tls::Tls;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tonic::transport::Channel;

use crate::machine::{Machine, OK};

/// How long a test waits for something that is bound to happen.
pub const PATIENCE: Duration = Duration::from_secs(180);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Waits until `holds` is true, and fails the test if that takes too long.
#[track_caller]
pub fn eventually(what: &str, holds: impl FnMut() -> bool) {
    assert!(holds_in_time(holds), "timed out waiting until {what}");
}

fn holds_in_time(mut holds: impl FnMut() -> bool) -> bool {
    let began = Instant::now();
    while !holds() {
        if began.elapsed() > PATIENCE {
            return false;
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    true
}

/// A running coordinator or agent, which is killed when this is dropped.
pub struct Service {
    /// Its process.
    pub child: Child,
    log: PathBuf,
}

impl Service {
    /// Starts fleetctl with these arguments, and with `token` to enrol with if it is not empty.
    pub fn start(machine: &Machine, arguments: &str, token: &str) -> Self {
        let log = machine.write(&format!("logs/{}", fastrand::u64(..)), "");
        let file = File::create(&log).unwrap();
        let mut command = machine.command(arguments);
        command.arg("--until-stdin-closes");
        command.env("FLEETCTL_TOKEN", token);
        command.stdin(Stdio::piped());
        command.stdout(file.try_clone().unwrap());
        command.stderr(file);
        let child = command.spawn().unwrap();
        Self { child, log }
    }

    /// All that it has printed so far.
    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    /// Waits until it has printed these words.
    #[track_caller]
    pub fn says(&self, words: &str) -> &Self {
        let has_said = holds_in_time(|| self.log().contains(words));
        assert!(has_said, "{words:?} is not in:\n{}", self.log());
        self
    }

    /// The address that a coordinator listens on, once it does.
    pub fn address(&self) -> String {
        const BEFORE_ADDRESS: &str = "listening on ";
        let log = self.says(BEFORE_ADDRESS).log();
        let (_, rest) = log.split_once(BEFORE_ADDRESS).unwrap();
        rest.split(' ').next().unwrap().into()
    }

    /// Sends it SIGTERM, and asserts that it stops cleanly.
    pub fn stop(&mut self) {
        kill_process(Pid::from_child(&self.child), Signal::TERM).unwrap();
        assert!(self.child.wait().unwrap().success(), "{}", self.log());
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        // It may have ended already.
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

/// A machine on which a coordinator runs. Commands without `--coordinator` reach it as its admin.
pub struct Site {
    /// The coordinator's process.
    pub coordinator: Service,
    /// Where the coordinator listens.
    pub address: String,
    /// The machine of the coordinator, and also of its agents and users.
    pub machine: Machine,
}

impl Site {
    /// A coordinator with the default settings, on a new machine.
    pub fn new() -> Self {
        Self::on(Machine::new(), "")
    }

    /// A coordinator with these options.
    pub fn on(machine: Machine, options: &str) -> Self {
        let arguments = format!("coordinator --listen 127.0.0.1:0 {options}");
        let coordinator = Service::start(&machine, &arguments, "");
        Self {
            address: coordinator.address(),
            coordinator,
            machine,
        }
    }

    /// Runs a command that must succeed, and returns what it prints with `--format json`.
    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        self.machine.json(arguments)
    }

    /// Makes a token, and returns it as `fleetctl token` prints it. With no options it is for any
    /// agent.
    pub fn token(&self, options: &str) -> Value {
        self.json(&format!("token {options}"))
    }

    /// The flags with which the holder of a token finds and trusts the coordinator.
    fn flags_to_join(&self, token: &Value) -> String {
        let pin = token["ca_pin"].as_str().unwrap();
        format!("--coordinator {} --ca-pin {pin}", self.address)
    }

    /// Starts an agent that keeps its state, its certificate included, in the folder `state`.
    pub fn agent(&self, name: &str, state: &str, token: &Value) -> Service {
        self.agent_with(&format!("--name {name} --state-dir {state}"), token)
    }

    /// Starts an agent with these options.
    pub fn agent_with(&self, options: &str, token: &Value) -> Service {
        let arguments = format!("agent {options} {}", self.flags_to_join(token));
        Service::start(&self.machine, &arguments, token["token"].as_str().unwrap())
    }

    /// Starts an agent with a new token, and waits until it has joined.
    pub fn joined_agent(&self, name: &str) -> Service {
        let agent = self.agent(name, name, &self.token(""));
        agent.says("joined");
        agent
    }

    /// Tries to log in, with the certificate going to `file`, and asserts how that ends.
    #[track_caller]
    pub fn log_in_with(&self, token: &Value, file: &str, status: i32, words: &str) {
        // As Windows would save it.
        let saved = format!("\u{feff}{}\r\n", token["token"].as_str().unwrap());
        self.machine.write("token", &saved);
        let to_join = self.flags_to_join(token);
        let login = format!("login {to_join} --token-file token --credentials {file}");
        self.machine.expect(&login, status, words);
    }

    /// Logs a new user in, and returns the flags to act as that user. The certificate goes to a
    /// file of the user's name.
    pub fn user(&self, name: &str, options: &str) -> String {
        let token = self.token(&format!("--name {name} {options}"));
        self.log_in_with(&token, name, OK, "Logged in");
        self.as_holder_of(name)
    }

    /// The flags to act with the certificate in that file.
    pub fn as_holder_of(&self, file: &str) -> String {
        format!("--coordinator {} --credentials {file}", self.address)
    }

    /// Reads the credentials in that file.
    pub fn tls(&self, file: &str) -> Tls {
        Tls::read(&self.machine.path(file)).unwrap().unwrap()
    }

    /// Connects to the coordinator, for a test to make its own gRPC calls.
    pub async fn channel(&self, tls: &Tls) -> Channel {
        let address = Address::Tls(self.address.clone());
        address.connect(Some(tls)).await.unwrap()
    }
}
