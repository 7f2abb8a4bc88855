//! A coordinator with TLS on loopback, and ways to join it.

use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use fleet_rpc::Address;
use fleet_rpc::tls::Tls;
use serde_json::Value;
use tonic::transport::Channel;

use crate::Machine;

pub struct Service {
    pub child: Child,
    log: std::path::PathBuf,
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(
            began.elapsed() < Duration::from_secs(60),
            "it never came to be that {what}"
        );
        std::thread::sleep(Duration::from_millis(50));
    }
}

impl Service {
    pub fn start(machine: &Machine, arguments: &str, token: &str) -> Self {
        let log = machine.write(&format!("logs/{}", fastrand::u64(..)), "");
        let file = std::fs::File::create(&log).unwrap();
        let mut command = machine.command(arguments);
        command
            .arg("--until-stdin-closes")
            .env("FLEETCTL_TOKEN", token)
            .stdin(Stdio::piped());
        Self {
            child: command
                .stdout(file.try_clone().unwrap())
                .stderr(file)
                .spawn()
                .unwrap(),
            log,
        }
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap()
    }

    #[track_caller]
    pub fn says(&self, words: &str) -> &Self {
        let began = Instant::now();
        while !self.log().contains(words) {
            assert!(
                began.elapsed() < Duration::from_secs(60),
                "{words:?} is not in:\n{}",
                self.log()
            );
            std::thread::sleep(Duration::from_millis(50));
        }
        self
    }

    /// With SIGTERM, from which it has to stop cleanly.
    pub fn stop(&mut self) {
        rustix::process::kill_process(
            rustix::process::Pid::from_child(&self.child),
            rustix::process::Signal::TERM,
        )
        .unwrap();
        assert!(self.child.wait().unwrap().success(), "{}", self.log());
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}

pub struct Site {
    pub coordinator: Service,
    pub address: String,
    pub machine: Machine,
}

pub fn address_of(coordinator: &Service) -> String {
    let log = coordinator.says("listening on ").log();
    log.split_once("listening on ")
        .unwrap()
        .1
        .split(' ')
        .next()
        .unwrap()
        .into()
}

impl Site {
    pub fn on(machine: Machine, options: &str) -> Self {
        let coordinator = Service::start(
            &machine,
            format!("coordinator --listen 127.0.0.1:0 {options}").trim(),
            "",
        );
        Self {
            address: address_of(&coordinator),
            coordinator,
            machine,
        }
    }

    pub fn new() -> Self {
        Self::on(Machine::new(), "")
    }

    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(
            &self
                .machine
                .expect(&format!("{arguments} --format json"), 0, ""),
        )
        .unwrap()
    }

    pub fn token(&self, options: &str) -> Value {
        self.json(format!("token {options}").trim())
    }

    fn joining(&self, token: &Value) -> String {
        format!(
            "--coordinator {} --ca-pin {}",
            self.address,
            token["ca_pin"].as_str().unwrap()
        )
    }

    /// Its state is in the folder `state`.
    pub fn agent(&self, name: &str, state: &str, token: &Value) -> Service {
        let arguments = format!(
            "agent --name {name} --state-dir {state} {}",
            self.joining(token)
        );
        Service::start(&self.machine, &arguments, token["token"].as_str().unwrap())
    }

    #[track_caller]
    pub fn log_in_with(&self, token: &Value, file: &str, status: i32, words: &str) {
        self.machine.write(
            "token",
            &format!("\u{feff}{}\r\n", token["token"].as_str().unwrap()),
        );
        self.machine.expect(
            &format!(
                "login {} --token-file token --credentials {file}",
                self.joining(token)
            ),
            status,
            words,
        );
    }

    /// Gives the flags to be that user with.
    pub fn user(&self, name: &str, options: &str) -> String {
        self.log_in_with(
            &self.token(&format!("--name {name} {options}")),
            name,
            0,
            "Logged in",
        );
        self.as_holder_of(name)
    }

    pub fn as_holder_of(&self, file: &str) -> String {
        format!("--coordinator {} --credentials {file}", self.address)
    }

    pub fn tls(&self, file: &str) -> Tls {
        Tls::read(&self.machine.0.path().join(file))
            .unwrap()
            .unwrap()
    }

    pub async fn channel(&self, tls: &Tls) -> Channel {
        Address::Tls(self.address.clone())
            .connect(Some(tls))
            .await
            .unwrap()
    }
}
