//! What `record` leaves on disk.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use super::*;
use crate::machine::{ERROR, OK, UNDETERMINED};

const DEFAULT_FOLDER: &str = ".local/state/fleetctl/recordings";

#[test]
fn what_a_killed_record_had_gathered_gives_a_report() {
    let machine = Machine::new();
    let job = format!("echo '{ILLEGAL}'; await go");
    let mut running = Running::start(&mut record(&machine, "job", "", &job));
    // The command has the line once, and the output again.
    let has_the_output = |path: &PathBuf| {
        let bytes = fs::read(path).unwrap();
        String::from_utf8_lossy(&bytes).matches(ILLEGAL).count() == 2
    };
    eventually("the output is on disk", || {
        recordings_in(&machine, DEFAULT_FOLDER)
            .iter()
            .any(has_the_output)
    });
    let triage = format!("triage {DEFAULT_FOLDER}");
    machine.expect(&triage, OK, "The job is still running");

    running.kill();
    let recording = recordings_in(&machine, DEFAULT_FOLDER).remove(0);
    let mode = |path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert_eq!(mode(recording.as_path()), 0o600);
    assert_eq!(mode(recording.parent().unwrap()), 0o700);
    let torn = [fs::read(&recording).unwrap(), vec![9; 7]].concat();
    fs::write(&recording, torn).unwrap();
    machine.expect(&triage, UNDETERMINED, "gpu-fault");
    machine.expect(&triage, UNDETERMINED, "The recording stops on box");
    machine.expect(&triage, UNDETERMINED, "bytes that cannot be read");
}

#[test]
fn triage_gives_the_report_that_record_gave() {
    let machine = Machine::new();
    let job = format!("echo '{ILLEGAL}'; exit 1");
    let mut command = record(&machine, "job", "--record-dir kept -o first.json", &job);
    assert_eq!(Running::start(&mut command).exit_status(), Some(1));
    machine.expect("triage kept -o again.json", UNDETERMINED, "");
    let findings = json_in(&machine, "first.json")["findings"].take();
    assert_eq!(json_in(&machine, "again.json")["findings"], findings);
    let step = findings[0]["next_step"].as_str().unwrap();
    assert!(
        step.contains("`fleetctl reproduce --suspect box -- sh -c "),
        "{step}"
    );
}

#[test]
fn a_newer_format_and_a_mix_of_jobs_are_refused() {
    let machine = Machine::new();
    machine.write("newer/task-0.recording", "fleetctl recording\n\x02\0\0\0");
    machine.expect("triage newer", ERROR, "its format has version 2");
    for folder in ["a", "b"] {
        let mut command = record(&machine, "job", &format!("--record-dir {folder}"), "true");
        assert_eq!(Running::start(&mut command).exit_status(), Some(0));
    }
    machine.expect("triage a b", ERROR, "give one job at a time");
}

#[test]
fn an_empty_recording_and_one_of_garbage_are_refused() {
    let machine = Machine::new();
    machine.write("empty/task-0.recording", "");
    machine.expect("triage empty", ERROR, "it ends before its first entry");
    machine.write("garbage/task-0.recording", "step 1");
    machine.expect("triage garbage", ERROR, "it is not a recording");
}

#[test]
fn an_outcome_that_finds_the_store_taken_is_stored_by_the_next_command() {
    let machine = Machine::new();
    let lock = machine.write(
        ".local/state/fleetctl/local/box/lock",
        "standing unix:/gone",
    );
    let lock = File::open(lock).unwrap();
    lock.lock().unwrap();
    let mut command = record(&machine, "job", "", "exit 3");
    assert_eq!(Running::start(&mut command).exit_status(), Some(3));
    assert!(said(&machine, "job.err").contains("kept for the next command"));
    lock.unlock().unwrap();
    assert_eq!(stored_runs(&machine), (1, 1));
    assert_eq!(stored_runs(&machine), (1, 1));
}
