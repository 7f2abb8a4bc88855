//! `record`, with real processes. A job waits for files that its test makes, and never for a time.

mod harmless;
mod on_disk;
mod stalls;
mod steps;

use std::fs::File;
use std::path::PathBuf;
use std::process::{Child, Command};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::machine::Machine;
use crate::site::eventually;

/// `await FILE` waits for a file. A job whose test has failed ends when the machine's folder goes.
const PRELUDE: &str = r#"await() { until [ -e "$1" ]; do [ -d bus ] || exit; sleep 0.1; done; }; "#;
const TITLE: &str = "Recorded by fleetctl";
const ILLEGAL: &str = "RuntimeError: CUDA error: an illegal memory access was encountered";

/// A `record` of a shell script. Its streams go to the files `NAME.out` and `NAME.err`.
fn record(machine: &Machine, name: &str, options: &str, script: &str) -> Command {
    let mut command = machine.command(&format!("record {options} -- sh -c"));
    command.arg(format!("{PRELUDE}{script}"));
    command.env("PATH", "/usr/bin:/bin");
    // Root can read the real one, where another test's crash would become this job's finding.
    command.env("FLEETCTL_KERNEL_LOG", machine.write("kernel.log", ""));
    command.stdout(File::create(machine.path(&format!("{name}.out"))).unwrap());
    command.stderr(File::create(machine.path(&format!("{name}.err"))).unwrap());
    command
}

/// A process that is killed if its test fails.
struct Running(Child);

impl Running {
    fn start(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    #[track_caller]
    fn exit_status(&mut self) -> Option<i32> {
        eventually("record ends", || self.has_ended());
        self.0.wait().unwrap().code()
    }

    fn has_ended(&mut self) -> bool {
        self.0.try_wait().unwrap().is_some()
    }

    fn kill(&mut self) {
        self.0.kill().ok();
        self.0.wait().unwrap();
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.kill();
    }
}

#[track_caller]
fn wait_for_file(machine: &Machine, name: &str) {
    eventually(name, || machine.path(name).exists());
}

/// A file's text on one line, however it was wrapped.
fn said(machine: &Machine, name: &str) -> String {
    let text = machine.read(name);
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn json_in(machine: &Machine, name: &str) -> Value {
    serde_json::from_str(&machine.read(name)).unwrap()
}

/// The process whose id a job has written to a file, and then moved to `name`.
fn process_in(machine: &Machine, name: &str) -> Pid {
    wait_for_file(machine, name);
    Pid::from_raw(machine.read(name).trim().parse().unwrap()).unwrap()
}

fn signal(process: Pid, signal: Signal) {
    kill_process(process, signal).unwrap();
}

/// The recordings that are anywhere under a folder.
fn recordings_in(machine: &Machine, folder: &str) -> Vec<PathBuf> {
    let entries = walkdir::WalkDir::new(machine.path(folder)).into_iter();
    let paths = entries.flatten().map(walkdir::DirEntry::into_path);
    let is_recording = |path: &PathBuf| path.extension().is_some_and(|end| end == "recording");
    paths.filter(is_recording).collect()
}

/// Of the stored runs of all jobs: how many failed, and how many there are.
fn stored_runs(machine: &Machine) -> (u64, u64) {
    let output = machine.command("analyze --format json").output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let rates = report["rates"].as_array().unwrap().iter();
    let of_jobs: Vec<_> = rates.filter(|rate| rate["factor"] == "job").collect();
    let sum = |key: &str| of_jobs.iter().map(|rate| rate[key].as_u64().unwrap()).sum();
    (sum("failed"), sum("runs"))
}
