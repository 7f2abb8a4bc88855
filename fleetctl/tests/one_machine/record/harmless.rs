//! A job that would have lived without `record` lives with it.

use std::process::Stdio;

use super::stalls::AMPLE;
use super::*;

/// More than any pipe holds, and then a sign that the job is still there.
const FLOOD: &str =
    "i=0; while [ $i -lt 4000 ]; do printf '%99s\\n' $i; i=$((i + 1)); done; touch lived";

#[test]
fn a_full_disk_for_the_log_does_not_end_the_job() {
    let machine = Machine::new();
    let mut command = record(&machine, "job", "", FLOOD);
    command.stdout(File::options().write(true).open("/dev/full").unwrap());
    assert_eq!(Running::start(&mut command).exit_status(), Some(0));
    assert!(machine.path("lived").exists());
    assert!(said(&machine, "job.err").contains("Is the disk full?"));
}

#[test]
fn a_reader_that_goes_away_still_ends_the_job() {
    let machine = Machine::new();
    let mut command = record(&machine, "job", "", "exec yes");
    let mut running = Running::start(command.stdout(Stdio::piped()));
    drop(running.0.stdout.take());
    assert_eq!(running.exit_status(), Some(141));
}

#[test]
fn a_reader_that_comes_after_the_jobs_end_gets_all_its_output() {
    let machine = Machine::new();
    // This is more than one pipe holds, and less than two do.
    let job = "touch started; exec head -c 100000 /dev/zero";
    let mut command = record(&machine, "job", "", job);
    let mut running = Running::start(command.stdout(Stdio::piped()));
    wait_for_file(&machine, "started");
    std::thread::sleep(AMPLE);
    let output = std::io::read_to_string(running.0.stdout.take().unwrap()).unwrap();
    assert_eq!(output.len(), 100_000);
    assert_eq!(running.exit_status(), Some(0));
}

#[test]
fn the_job_and_its_output_outlive_a_killed_record() {
    let machine = Machine::new();
    let job = format!("touch started; await go; {FLOOD}; echo last >&2");
    let mut running = Running::start(&mut record(&machine, "job", "", &job));
    wait_for_file(&machine, "started");
    running.kill();
    machine.write("go", "");
    eventually("all is passed on", || {
        machine.read("job.out").lines().count() == 4000 && machine.read("job.err") == "last\n"
    });
}

#[test]
fn a_process_that_the_job_leaves_behind_can_still_print() {
    let machine = Machine::new();
    let job = format!("(await go; {FLOOD}) &");
    let mut running = Running::start(&mut record(&machine, "job", "", &job));
    assert_eq!(running.exit_status(), Some(0));
    machine.write("go", "");
    eventually("all is passed on", || {
        machine.read("job.out").lines().count() == 4000
    });
}

#[test]
fn with_no_folder_for_the_recording_a_failure_is_still_explained() {
    let machine = Machine::new();
    machine.write("file", "");
    let job = format!("echo '{ILLEGAL}'; exit 3");
    let mut command = record(&machine, "job", "--record-dir file/folder", &job);
    assert_eq!(Running::start(&mut command).exit_status(), Some(3));
    let said = said(&machine, "job.err");
    assert!(
        said.contains("kept only in memory") && said.contains("gpu-fault"),
        "{said}"
    );
}

#[test]
fn a_recording_that_outgrows_its_disk_does_not_end_the_job() {
    let machine = Machine::new();
    let mut command = Command::new("sh");
    command.args(["-c", r#"ulimit -f 16; exec "$0" record -- sh -c "$1""#]);
    command.args([env!("CARGO_BIN_EXE_fleetctl"), FLOOD]);
    let usual = record(&machine, "job", "", "");
    let variables = usual.get_envs().map(|(name, value)| (name, value.unwrap()));
    command
        .env_clear()
        .envs(variables)
        .current_dir(machine.path(""));
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(0));
    assert_eq!(output.stdout.len(), 400_000);
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(said.contains("cannot write the recording"), "{said}");
}

#[test]
fn the_job_goes_on_printing_while_record_is_stopped() {
    let machine = Machine::new();
    let job = format!("touch started; await go; {FLOOD}");
    let mut running = Running::start(&mut record(&machine, "job", "", &job));
    wait_for_file(&machine, "started");
    kill_process(Pid::from_child(&running.0), Signal::STOP).unwrap();
    machine.write("go", "");
    wait_for_file(&machine, "lived");
    kill_process(Pid::from_child(&running.0), Signal::CONT).unwrap();
    assert_eq!(running.exit_status(), Some(0));
    assert_eq!(machine.read("job.out").len(), 400_000);
}

#[test]
fn a_warning_that_the_job_catches_does_not_end_record() {
    let machine = Machine::new();
    let job = "trap 'touch xcpu' XCPU; trap 'touch alarm' ALRM; touch started; await go";
    let mut running = Running::start(&mut record(&machine, "job", "", job));
    wait_for_file(&machine, "started");
    for (signal, file) in [(Signal::XCPU, "xcpu"), (Signal::ALARM, "alarm")] {
        kill_process(Pid::from_child(&running.0), signal).unwrap();
        wait_for_file(&machine, file);
    }
    machine.write("go", "");
    assert_eq!(running.exit_status(), Some(0));
}

#[test]
fn a_fault_in_the_set_up_of_record_does_not_keep_the_job_from_running() {
    let machine = Machine::new();
    let broken_config = machine.write("config.toml", "[client");
    let cases = [
        ("-o nowhere/report.html", "UNUSED", "", "runs all the same"),
        ("", "FLEETCTL_NODE", "no name", "runs unrecorded"),
        ("", "FLEETCTL_TIMINGS", "soon", "runs unrecorded"),
        (
            "",
            "FLEETCTL_CONFIG",
            broken_config.to_str().unwrap(),
            "is left out",
        ),
    ];
    for (options, variable, value, warning) in cases {
        let mut command = record(&machine, "job", options, "exit 7");
        assert_eq!(
            Running::start(command.env(variable, value)).exit_status(),
            Some(7)
        );
        let said = said(&machine, "job.err");
        assert!(said.contains(warning), "{said}");
    }
}
