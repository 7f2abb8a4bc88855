//! A stand-in for a job that hangs, with stand-ins for py-spy, RAS and PyTorch's server.
//!
//! A rank is a shell that calls itself Python and waits for a line. The test serves the sockets that
//! a rank would, and hands each to the rank too, so that the kernel lists it as the rank's.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use crate::machine::Machine;
use crate::site::eventually;

/// It answers only if it is asked not to stop the process.
const PY_SPY: &str = r#"#!/bin/sh
[ "$1 $2 $3 $4" = "dump --json --nonblocking --pid" ] || exit 2
read -r threads < "${0%/*}/stack-$5" && echo "$threads" && exit
echo "Permission Denied: Try running again with elevated permissions" >&2
exit 1
"#;
const RANKS: u32 = 3;

/// A job of three ranks, whose name no other test's job has.
pub struct StandIn<'a> {
    pub name: String,
    pub ranks: Vec<Child>,
    machine: &'a Machine,
}

impl<'a> StandIn<'a> {
    /// A job that has no process yet.
    pub fn on(machine: &'a Machine) -> Self {
        machine.write("train.py", "read -r line\n");
        machine.write("kmsg", "");
        Self {
            name: format!("job-{:x}:29500", fastrand::u64(..)),
            ranks: Vec::new(),
            machine,
        }
    }

    /// A job whose ranks' stacks end in these functions.
    pub fn in_functions(machine: &'a Machine, functions: [&str; RANKS as usize]) -> Self {
        let mut job = Self::on(machine);
        job.install_py_spy();
        for function in functions {
            let pid = job.start_rank(&[], None);
            let frame = json!({ "name": function, "filename": "train.py", "line": 7 });
            let threads = json!([{ "thread_name": "MainThread", "frames": [frame] }]);
            machine.write(&format!("bin/stack-{pid}"), &format!("{threads}\n"));
        }
        job
    }

    /// Until a rank is given a stack, py-spy has no right to read it.
    pub fn install_py_spy(&self) {
        let py_spy = self.machine.write("bin/py-spy", PY_SPY);
        fs::set_permissions(py_spy, fs::Permissions::from_mode(0o755)).unwrap();
    }

    /// Starts the next rank, waits until it sleeps, and gives its pid.
    pub fn start_rank(&mut self, variables: &[(&str, &str)], socket: Option<OwnedFd>) -> u32 {
        let (address, port) = self.name.split_once(':').unwrap();
        let rank = Command::new("/bin/sh")
            .arg0("python3")
            .args(["-u", "train.py"])
            .current_dir(self.machine.path(""))
            .env_clear()
            .env("RANK", self.ranks.len().to_string())
            .env("WORLD_SIZE", RANKS.to_string())
            .env("MASTER_ADDR", address)
            .env("MASTER_PORT", port)
            .env("TORCHELASTIC_RUN_ID", "none")
            .env("API_KEY", "a-secret-of-the-job")
            .envs(variables.iter().copied())
            .stdin(Stdio::piped())
            .stdout(socket.map_or(Stdio::null(), Stdio::from))
            .spawn()
            .unwrap();
        let pid = rank.id();
        self.ranks.push(rank);
        wait_for_state(pid, 'S');
        pid
    }

    /// The command that looks at this job alone.
    pub fn look(&self, options: &str) -> String {
        let name = &self.name;
        format!("triage --live --job {name} --watch 200ms --kernel-log kmsg {options}")
    }
}

impl Drop for StandIn<'_> {
    fn drop(&mut self) {
        for rank in &mut self.ranks {
            rank.kill().ok();
            rank.wait().ok();
        }
    }
}

/// Waits until the process has this state, as `ps` shows it.
pub fn wait_for_state(pid: u32, state: char) {
    eventually("a rank is in its state", || {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        status.contains(&format!("State:\t{state}"))
    });
}

/// Serves RAS on loopback, with each status in turn. One that is no JSON is an older NCCL's.
pub fn serve_ras(statuses: [String; 2]) -> (String, TcpListener) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let own = listener.try_clone().unwrap();
    std::thread::spawn(move || {
        for (status, client) in statuses.into_iter().zip(own.incoming()) {
            let client = client.unwrap();
            for command in BufReader::new(&client).lines() {
                let answer = match &*command.unwrap() {
                    "CLIENT PROTOCOL 2" => "SERVER PROTOCOL 2\n",
                    "SET FORMAT json" if status.starts_with('{') => "OK\n",
                    "VERBOSE STATUS" => break,
                    _ => "ERROR: Unknown command\n",
                };
                (&client).write_all(answer.as_bytes()).unwrap();
            }
            (&client).write_all(status.as_bytes()).unwrap();
        }
    });
    (address, listener)
}

/// Serves this dump as a build of PyTorch without NCCL does.
pub fn serve_flight_recorder(listener: &UnixListener, dump: &Value) {
    let listener = listener.try_clone().unwrap();
    let dump = dump.to_string();
    std::thread::spawn(move || {
        for client in listener.incoming() {
            let mut client = client.unwrap();
            let (status, body) = match read_request(&client).as_str() {
                "POST /handler/fr_trace_json HTTP/1.1" => ("200 OK", &*dump),
                _ => ("404 Not Found", ""),
            };
            let length = body.len();
            let answer = format!("HTTP/1.1 {status}\r\nContent-Length: {length}\r\n\r\n{body}");
            client.write_all(answer.as_bytes()).unwrap();
        }
    });
}

/// Reads a request that has no body, and gives its first line.
fn read_request(client: impl Read) -> String {
    let lines = BufReader::new(client).lines().map(Result::unwrap);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    head.into_iter().next().unwrap_or_default()
}
