//! `--stall`, for a job of one task.

use std::process::Stdio;
use std::time::Duration;

use fleet_platform::processes::{self, Activity};

use super::*;
use crate::machine::USAGE;

/// Stands still until the test writes to the named pipe `wake`, and starts no process meanwhile.
pub(super) const HANG: &str = "read line < wake";

/// Long enough for a stall of 1 s to be gathered and acted on, unless the machine is very busy. A
/// test that waits for this passes if nothing happens, so a delay cannot fail it.
pub(super) const AMPLE: Duration = Duration::from_secs(5);

/// A machine with the named pipe `wake`, and the end to write to.
pub(super) fn machine_with_pipe() -> (Machine, File) {
    let machine = Machine::new();
    let path = machine.path("wake");
    assert!(
        Command::new("mkfifo")
            .arg(&path)
            .status()
            .unwrap()
            .success()
    );
    let pipe = File::options().read(true).write(true).open(path).unwrap();
    (machine, pipe)
}

pub(super) fn wake(mut pipe: &File) {
    std::io::Write::write_all(&mut pipe, b"\n").unwrap();
}

fn is_gone(process: Pid) -> bool {
    let status = processes::status(process.as_raw_pid() as u32);
    status.is_none_or(|status| status.activity == Activity::Ended)
}

#[test]
fn each_stall_is_reported_and_a_job_that_goes_on_to_succeed_has_not_failed() {
    let (machine, pipe) = machine_with_pipe();
    let job = format!("echo one; {HANG}; echo two; {HANG}; echo three");
    let mut command = record(&machine, "job", "--stall 1s -o report.json", &job);
    let mut running = Running::start(&mut command);
    let reports = || {
        said(&machine, "job.err")
            .matches("It is left running")
            .count()
    };
    eventually("the first stall is reported", || reports() >= 1);
    let report = json_in(&machine, "report.json");
    assert_eq!(
        (&report["kind"], &report["cause"]),
        (&"record".into(), &"undetermined".into())
    );
    let step = report["findings"][0]["next_step"].as_str().unwrap();
    assert!(
        step.contains("fleetctl reproduce --suspect box --hang"),
        "{step}"
    );

    wake(&pipe);
    eventually("the second stall is reported", || reports() >= 2);
    wake(&pipe);
    assert_eq!(running.exit_status(), Some(0));
    assert_eq!(machine.read("job.out"), "one\ntwo\nthree\n");
    assert_eq!(json_in(&machine, "report.json")["cause"], "none");
    assert_eq!(stored_runs(&machine), (0, 1));
}

#[test]
fn when_told_to_it_ends_a_stalled_job_with_all_that_the_job_started() {
    let (machine, _pipe) = machine_with_pipe();
    let job = format!("setsid sh -c 'echo $$ > new; mv new child; {HANG}' & {HANG}");
    let mut command = record(&machine, "job", "--stall 1s --end-on-stall", &job);
    assert_eq!(Running::start(&mut command).exit_status(), Some(143));
    assert!(is_gone(process_in(&machine, "child")));
    assert_eq!(said(&machine, "job.err").matches(TITLE).count(), 1);
    assert_eq!(stored_runs(&machine), (1, 1));
}

#[test]
fn what_a_stalled_job_says_as_it_is_ended_is_not_the_cause() {
    let (machine, _pipe) = machine_with_pipe();
    let job = format!("trap 'echo CUDA error: out of memory; exit 0' TERM; echo ready; {HANG}");
    let options = "--stall 1s --end-on-stall -o report.json";
    let mut command = record(&machine, "job", options, &job);
    assert_eq!(Running::start(&mut command).exit_status(), Some(0));
    assert_eq!(json_in(&machine, "report.json")["cause"], "undetermined");
    assert_eq!(stored_runs(&machine), (1, 1));
}

#[test]
fn an_error_before_a_stall_outlasts_all_that_the_job_prints_as_it_is_ended() {
    let (machine, _pipe) = machine_with_pipe();
    let noise = "seq 100000";
    let job = format!("trap '{noise}; exit 1' TERM; {noise}; echo '{ILLEGAL}'; {HANG}");
    let options = "--stall 2s --end-on-stall -o report.json";
    let mut command = record(&machine, "job", options, &job);
    assert_eq!(Running::start(&mut command).exit_status(), Some(1));
    let findings = json_in(&machine, "report.json")["findings"].take();
    let mut findings = findings.as_array().unwrap().iter();
    assert!(findings.any(|finding| finding["code"] == "gpu-fault"));
}

#[test]
fn a_suspended_job_has_not_stalled() {
    let machine = Machine::new();
    let job = "echo $$ > new; mv new job; kill -STOP $$; echo resumed";
    let mut command = record(&machine, "job", "--stall 1s --end-on-stall", job);
    let mut running = Running::start(&mut command);
    let process = process_in(&machine, "job");
    std::thread::sleep(AMPLE);
    eventually("the job has been resumed", || {
        kill_process(process, Signal::CONT).ok();
        running.has_ended()
    });
    assert_eq!(running.exit_status(), Some(0));
    assert_eq!(machine.read("job.out"), "resumed\n");
}

#[test]
fn a_job_whose_output_is_not_being_read_has_not_stalled() {
    let machine = Machine::new();
    let job = "touch started; exec head -c 1000000 /dev/zero";
    let mut command = record(&machine, "job", "--stall 1s --end-on-stall", job);
    let mut running = Running::start(command.stdout(Stdio::piped()));
    wait_for_file(&machine, "started");
    std::thread::sleep(AMPLE);
    let output = std::io::read_to_string(running.0.stdout.take().unwrap()).unwrap();
    assert_eq!((output.len(), running.exit_status()), (1_000_000, Some(0)));
}

#[test]
fn ending_needs_a_stall_and_a_stall_needs_a_length() {
    let machine = Machine::new();
    machine.expect("record --end-on-stall -- true", USAGE, "--stall");
    machine.expect("record --stall 0s -- true", USAGE, "at least 1s");
}
