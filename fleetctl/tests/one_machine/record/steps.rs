//! Two tasks of one step, started with the variables that `srun` sets. `checks` has the real one.

use std::os::fd::OwnedFd;

use super::stalls::{AMPLE, HANG, machine_with_pipe, wake};
use super::*;
use crate::live::stand_in::serve_ras;
use crate::live::{RAS_ADDRESS, ras_json};
use crate::machine::UNDETERMINED;

/// Starts task 0 on n0 or task 1 on n1. Its job writes its id to `job-N`, and waits for the other's.
fn start_task(machine: &Machine, task: u32, options: &str, script: &str) -> Running {
    Running::start(&mut task_command(machine, task, options, script))
}

fn task_command(machine: &Machine, task: u32, options: &str, script: &str) -> Command {
    let meet = format!("echo $$ > new-{task}; mv new-{task} job-{task}; await job-0; await job-1");
    let options = format!("{options} -o report.json --data-dir .local/state/fleetctl/local/box");
    let mut command = record(
        machine,
        &task.to_string(),
        &options,
        &format!("{meet}; {script}"),
    );
    command.envs([
        ("SLURM_JOB_ID", "7"),
        ("SLURM_STEP_ID", "0"),
        ("SLURM_STEP_NUM_TASKS", "2"),
        ("SLURM_STEP_NODELIST", "n[0-1]"),
        ("SLURM_PROCID", &task.to_string()),
        ("FLEETCTL_NODE", &format!("n{task}")),
    ]);
    command
}

fn said_by_both(machine: &Machine) -> String {
    said(machine, "0.err") + &said(machine, "1.err")
}

#[test]
fn tasks_that_pass_store_one_outcome_and_say_nothing() {
    let machine = Machine::new();
    for mut task in [0, 1].map(|task| start_task(&machine, task, "", "true")) {
        assert_eq!(task.exit_status(), Some(0));
    }
    assert_eq!(said_by_both(&machine), "");
    assert_eq!(json_in(&machine, "report.json")["cause"], "none");
    assert_eq!(stored_runs(&machine), (0, 1));
}

#[test]
fn a_quiet_task_has_not_stalled_while_another_prints() {
    let (machine, _pipe) = machine_with_pipe();
    let prints = format!("until [ -e go ]; do echo step; sleep 0.1; done; {HANG}");
    let options = "--stall 2s --end-on-stall";
    let mut quiet = start_task(&machine, 0, options, HANG);
    let mut printing = start_task(&machine, 1, options, &prints);
    wait_for_file(&machine, "job-0");
    wait_for_file(&machine, "job-1");
    std::thread::sleep(2 * AMPLE);
    assert!(!quiet.has_ended(), "{}", said_by_both(&machine));

    machine.write("go", "");
    assert_eq!(
        (quiet.exit_status(), printing.exit_status()),
        (Some(143), Some(143))
    );
    assert_eq!(
        said_by_both(&machine)
            .matches("so it is being ended")
            .count(),
        1
    );
    assert_eq!(stored_runs(&machine), (1, 1));
}

#[test]
fn a_node_that_dies_is_named_and_nobody_waits_for_it() {
    let (machine, pipe) = machine_with_pipe();
    let options = "--stall 1s --end-on-stall";
    let mut survivor = start_task(&machine, 0, options, &format!("{HANG}; exit 3"));
    // It has no --stall, so it cannot agree to end the job before it dies.
    let mut doomed = start_task(&machine, 1, "", "await never");
    let its_job = process_in(&machine, "job-1");
    doomed.kill();
    signal(its_job, Signal::KILL);

    eventually("the stall is reported", || {
        said(&machine, "0.err").contains("a task that has not answered")
    });
    wake(&pipe);
    assert_eq!(survivor.exit_status(), Some(3));
    let finding = json_in(&machine, "report.json")["findings"][0].take();
    assert_eq!(finding["code"], "recording-cut-off");
    assert_eq!(finding["nodes"][0], "n1");
}

#[test]
#[ignore = "slow"]
fn a_fault_that_comes_after_the_steps_first_failure_is_reported_too() {
    let machine = Machine::new();
    let fault = "RuntimeError: CUDA error: uncorrectable ECC error encountered";
    let mut first = start_task(&machine, 0, "", "exit 1");
    let mut later = start_task(
        &machine,
        1,
        "",
        &format!("await go; echo '{fault}'; exit 1"),
    );
    assert_eq!(first.exit_status(), Some(1));
    assert_eq!(json_in(&machine, "report.json")["cause"], "undetermined");

    machine.write("go", "");
    assert_eq!(later.exit_status(), Some(1));
    assert_eq!(json_in(&machine, "report.json")["cause"], "hardware");
    assert_eq!(stored_runs(&machine), (1, 1));
}

#[test]
#[ignore = "slow"]
fn ras_spares_a_quiet_step_whose_processes_have_no_ranks() {
    let (machine, _pipe) = machine_with_pipe();
    let options = "--stall 2s --end-on-stall";
    // With no rank and no card, a passing child such as `sleep` would be taken for the job.
    let works = format!("exec env -u SLURM_PROCID sh -c '{HANG}'");
    let (address, listener) = serve_ras([[9; 3], [20; 3]].map(ras_json));
    let mut first = task_command(&machine, 0, options, &works);
    first.env(RAS_ADDRESS, address);
    first.stdin(OwnedFd::from(listener));
    let _tasks = [
        Running::start(&mut first),
        start_task(&machine, 1, options, &works),
    ];
    eventually("the silence is judged", || {
        said_by_both(&machine).contains("the job has printed nothing")
    });
    let said = said_by_both(&machine);
    assert!(said.contains("its processes are getting on"), "{said}");
}

#[test]
#[ignore = "slow"]
fn a_task_that_succeeds_in_silence_has_got_over_its_stall() {
    let machine = Machine::new();
    // The silent task notes its stall last, so that is the one which counts.
    let mut silent = start_task(&machine, 1, "--stall 4s", "await go");
    let mut failing = start_task(&machine, 0, "--stall 3s", "await fail; echo on; exit 3");
    eventually("the stall is reported", || {
        said_by_both(&machine).contains("the job has printed nothing")
    });
    machine.write("go", "");
    assert_eq!(silent.exit_status(), Some(0));
    machine.write("fail", "");
    assert_eq!(failing.exit_status(), Some(3));
    assert!(!machine.read("report.json").contains("--hang"));
}

#[test]
#[ignore = "slow"]
fn tasks_with_no_shared_folder_say_so_and_triage_joins_their_recordings() {
    let machine = Machine::new();
    let fails = format!("echo '{ILLEGAL}'; exit 3");
    let mut passing = start_task(&machine, 0, "--record-dir of-n0", "true");
    let mut failing = start_task(&machine, 1, "--record-dir of-n1", &fails);
    assert_eq!(
        (passing.exit_status(), failing.exit_status()),
        (Some(0), Some(3))
    );
    for name in ["0.err", "1.err"] {
        assert!(said(&machine, name).contains("a folder that the nodes share"));
    }
    machine.expect("triage of-n1", UNDETERMINED, "has none from n0");
    let joined = machine.expect("triage of-n0 of-n1", UNDETERMINED, "in task 1, on n1");
    assert!(!joined.contains("lacks"), "{joined}");
}

#[test]
#[ignore = "slow"]
fn a_task_that_fails_after_the_others_gave_up_on_it_still_reports() {
    let machine = Machine::new();
    machine.write("job-1", "");
    assert_eq!(start_task(&machine, 0, "", "true").exit_status(), Some(0));
    let fails = format!("echo '{ILLEGAL}'; exit 3");
    assert_eq!(start_task(&machine, 1, "", &fails).exit_status(), Some(3));
    assert!(said(&machine, "1.err").contains("gpu-fault"));
    let (failed, _runs) = stored_runs(&machine);
    assert_eq!(failed, 1);
}
