//! `reproduce`, `record`, `analyze` and `history`, with real jobs.

use std::path::Path;
use std::process::{Child, Command};

use gpu_sim::{Cluster, World};
use rustix::process::Signal;
use serde_json::Value;

use crate::harness::*;

/// Three sorts of card, of which n02/gpu1 has a bad cell.
const MIXED: &str = include_str!("../../fleets/mixed.toml");

/// The value of the variable SECRET, which every script gets.
const SECRET: &str = "hunter2";

/// Starts `fleetctl ARGUMENTS -- JOB`.
fn start_with_job(mut fleetctl: Command, arguments: &str, job: &[&str]) -> Child {
    fleetctl.args(arguments.split_whitespace());
    fleetctl.arg("--").args(job);
    spawn_as_is(fleetctl)
}

fn start_reproduce(fleetctl: Command, options: &str, job: &[&str]) -> Child {
    start_with_job(fleetctl, &format!("reproduce --format json {options}"), job)
}

/// Starts an experiment whose job is a shell script, which runs in the fleet's folder.
pub fn start_script(cluster: &Cluster, options: &str, script: &str) -> Child {
    let mut fleetctl = cluster.fleetctl();
    fleetctl.current_dir(cluster.world.folder());
    fleetctl.env("SECRET", SECRET);
    start_reproduce(fleetctl, options, &["sh", "-c", script])
}

pub fn reproduce_script(cluster: &Cluster, options: &str, script: &str) -> Outcome {
    Outcome::of(start_script(cluster, options, script))
}

/// Runs an experiment whose job is one of the programs in `examples`.
fn reproduce_example(
    cluster: &Cluster,
    options: &str,
    name: &str,
    variables: &[(&str, &str)],
) -> Outcome {
    let example = program(&format!("example-{name}"));
    let mut fleetctl = cluster.fleetctl();
    fleetctl.envs(variables.iter().copied());
    let job = [example.to_str().unwrap()];
    Outcome::of(start_reproduce(fleetctl, options, &job))
}

impl Outcome {
    /// The first finding in a line: its code, the factors that the failures follow, and the
    /// devices and nodes that it blames.
    #[track_caller]
    fn conclusion(&self) -> String {
        let finding = &self.findings()[0];
        let mut words = vec![finding["code"].as_str().unwrap()];
        for key in ["follows", "devices", "nodes"] {
            let list = finding[key].as_array().unwrap();
            words.extend(list.iter().map(|word| word.as_str().unwrap()));
        }
        words.join(" ")
    }

    /// Asserts the exit status and the [conclusion](Self::conclusion).
    #[track_caller]
    pub fn concludes(&self, status: i32, conclusion: &str) -> &Self {
        assert_eq!(self.conclusion(), conclusion, "{}", self.stderr);
        self.exits_with(status)
    }
}

pub fn is_alive(pid_file: &Path) -> bool {
    let pid = std::fs::read_to_string(pid_file).unwrap();
    Path::new("/proc").join(pid.trim()).exists()
}

#[test]
#[ignore = "slow"]
fn a_sound_program_finds_the_bad_card_by_its_check_or_its_output_and_the_card_has_a_history() {
    const BAD_CARD: &str = "failures-follow-card device n02/gpu1";
    let cluster = cluster(&[MIXED]);
    reproduce_example(&cluster, "--suspect n02/gpu1", "sound", &[("CHECK", "1")])
        .concludes(HARDWARE, BAD_CARD)
        .says("came out as");
    let comparing = "--nodes n0[1-2] --compare-output --parallel";
    reproduce_example(&cluster, comparing, "sound", &[("CHECK", "0")])
        .concludes(HARDWARE, BAD_CARD)
        .says("different-output");

    burn_in(&cluster, "--nodes n02 --duration 1s --tests march");
    let analysis = run(&cluster, "analyze --format json");
    analysis.concludes(HARDWARE, BAD_CARD);
    assert_eq!(analysis.findings()[0]["confidence"], "confirmed");

    run(&cluster, "history n02/gpu1")
        .says("memory-stuck-bit")
        .says("job-failed")
        .says("This card has been found faulty once.");
    run(&cluster, "history n09/gpu0")
        .exits_with(ERROR)
        .says("no agent has seen");
}

#[test]
#[ignore = "slow"]
fn what_a_job_showed_is_cleared_only_by_that_job_and_is_what_a_bundle_holds() {
    const JOB: &str = "test $FLEETCTL_DEVICE != n1/gpu0 || test -e mended";
    const ENOUGH_TRIALS: &str = "--suspect n1/gpu0 --max-trials 40";
    let cluster = cluster(&[PAIR, &PAIR.replace("n1", "n2")]);
    let folder = cluster.world.folder();
    let is_open = || {
        let state = run(&cluster, "report --fleet --format json");
        let mut findings = state.findings().iter();
        findings.any(|finding| finding["code"] == "failures-follow-card")
    };
    reproduce_script(&cluster, ENOUGH_TRIALS, JOB)
        .concludes(HARDWARE, "failures-follow-card device n1/gpu0");
    burn_in_with(&cluster, "copy").expect(OK, &["pass"; 4]);
    reproduce_script(&cluster, ENOUGH_TRIALS, "true");
    assert!(is_open(), "neither a burn-in nor another job clears it");

    let archive = folder.join("card.tar.gz");
    let bundle = format!("bundle n1/gpu0 -o {}", archive.display());
    run(&cluster, &bundle).exits_with(OK);
    let packed: Value = serde_json::from_str(&unpacked(&archive, "*/report.json")).unwrap();
    assert_eq!(packed["run"]["id"], 1);
    assert_eq!(packed["findings"][0]["code"], "failures-follow-card");

    std::fs::write(folder.join("mended"), "").unwrap();
    reproduce_script(&cluster, "--suspect n1/gpu0 --max-trials 6", JOB);
    assert!(is_open(), "so few trials show nothing");
    reproduce_script(&cluster, ENOUGH_TRIALS, JOB);
    assert!(!is_open());
}

#[test]
#[ignore = "slow"]
fn the_buggy_examples_clear_the_cards() {
    let cluster = cluster(&[MIXED]);
    let large = reproduce_example(&cluster, "--parallel", "large-card", &[("SIZE_BITS", "20")]);
    large
        .exits_with(CODE)
        .says("cannot be told apart")
        .says("such as on a GeForce GTX 1070");
    let conclusion = large.conclusion();
    assert!(
        conclusion.starts_with("failures-follow-job job "),
        "{conclusion}"
    );

    reproduce_example(&cluster, "--vary BATCH=1024,3072", "out-of-bounds", &[])
        .concludes(CODE, "failures-follow-job job BATCH");
    reproduce_example(&cluster, "--parallel 2", "out-of-memory", &[])
        .concludes(CAPACITY, "job-out-of-memory job");
}

#[test]
fn a_trial_gets_its_settings_leaves_nothing_and_its_environment_is_not_stored() {
    // The command is stored, so it checks the secret by its length.
    const JOB: &str = r#"
        set -e
        setsid sleep 600 &
        echo $! > orphan
        test ${#SECRET} = 7
        test -z "$FLEETCTL_NODE$FLEETCTL_COORDINATOR"
        test $MASTER_PORT -gt 0
        touch $FLEETCTL_TRIAL_DIR/x
        echo $FLEETCTL_TRIAL $FLEETCTL_DEVICE $CUDA_VISIBLE_DEVICES $FLEETCTL_TRIAL_DIR"#;
    let cluster = cluster(&[PAIR]);
    let folder = cluster.world.folder();
    let outcome = reproduce_script(&cluster, "--max-trials 2", JOB);
    outcome
        .concludes(UNDETERMINED, "not-reproduced")
        .says("up to 2 times");
    let started_by = outcome.json["run"]["started_by"].as_str().unwrap();
    assert!(started_by.contains("(uid "), "{started_by}");

    let printed = outcome.json["trials"][1]["output"].as_str().unwrap();
    let printed: Vec<_> = printed.split_whitespace().collect();
    let [trial, device, visible_devices, trial_folder] = printed[..] else {
        panic!("the job printed {printed:?}");
    };
    assert_eq!(trial, "2");
    assert_eq!(device, "n1/gpu1");
    assert!(visible_devices.starts_with("GPU-"), "{visible_devices}");
    assert!(!Path::new(trial_folder).exists());
    assert!(!is_alive(&folder.join("orphan")));

    for file in std::fs::read_dir(folder.join("store")).unwrap() {
        let bytes = std::fs::read(file.unwrap().path()).unwrap();
        assert!(!String::from_utf8_lossy(&bytes).contains(SECRET));
    }
}

#[test]
#[ignore = "slow"]
fn a_time_limit_is_a_failure_only_when_a_hang_is_hunted() {
    const HANGS_ON_GPU1: &str = "test $FLEETCTL_DEVICE = n1/gpu0 || sleep 600";
    let cluster = cluster(&[PAIR]);
    reproduce_script(&cluster, "--timeout 1s --max-trials 4", HANGS_ON_GPU1)
        .concludes(UNDETERMINED, "not-reproduced")
        .says("count as passes");
    let hunting = "--timeout 1s --hang --suspect n1/gpu1";
    reproduce_script(&cluster, hunting, HANGS_ON_GPU1)
        .concludes(HARDWARE, "failures-follow-card device n1/gpu1");
    reproduce_script(&cluster, "--duration 2s", "sleep 600")
        .concludes(UNDETERMINED, "too-few-runs");
}

#[test]
fn a_missing_command_blames_no_card_and_a_missing_suspect_is_refused() {
    let cluster = cluster(&[PAIR]);
    let missing = start_reproduce(cluster.fleetctl(), "", &["no-such-program"]);
    Outcome::of(missing)
        .concludes(ENVIRONMENT, "job-cannot-run job")
        .says("cannot start no-such-program");
    reproduce_script(&cluster, "--suspect n1/gpu7", "true")
        .exits_with(ERROR)
        .says("none of the cards");
}

#[test]
#[ignore = "slow"]
fn a_job_ends_with_a_cancel_with_its_agent_and_with_its_coordinator() {
    // Its grandchild leaves the job's session, and writes its own pid into the file `pid`.
    const JOB: &str = "(setsid sh -c 'echo $$ > new; mv new pid; exec sleep 600' &); sleep 600";
    let mut cluster = cluster_with_timings(SHORT_LEASE, &[PAIR]);
    let pid_file = cluster.world.folder().join("pid");
    let start_job = |cluster: &Cluster| {
        std::fs::remove_file(&pid_file).ok();
        let client = start_script(cluster, "", JOB);
        eventually("the job runs", || pid_file.exists());
        client
    };

    let client = start_job(&cluster);
    signal(client.id(), Signal::INT);
    assert_eq!(Outcome::of(client).json["run"]["state"], "cancelled");
    assert!(!is_alive(&pid_file));

    let client = start_job(&cluster);
    cluster.restart_coordinator().unwrap();
    Outcome::of(client)
        .exits_with(UNDETERMINED)
        .says("The coordinator restarted");
    eventually("the job is gone", || !is_alive(&pid_file));

    let client = start_job(&cluster);
    cluster.kill_agent("n1").unwrap();
    eventually("the job is gone", || !is_alive(&pid_file));
    signal(client.id(), Signal::INT);
    Outcome::of(client).exits_with(UNDETERMINED);
}

#[test]
#[ignore = "slow"]
fn a_sanitizer_that_traces_the_failure_settles_it_and_a_missing_one_is_only_noted() {
    let cluster = cluster(&[PAIR]);
    let only_folder_on_path = cluster.world.folder();
    let sanitize = || {
        let mut fleetctl = cluster.fleetctl();
        fleetctl.env("PATH", only_folder_on_path);
        let job = ["/bin/sh", "-c", "exit 1"];
        Outcome::of(start_reproduce(fleetctl, "--sanitize --max-trials 4", &job))
    };
    sanitize().says("The sanitizer, in trial 2: cannot start compute-sanitizer");

    let finds_a_bad_write = "echo '========= Invalid __global__ write of size 4 bytes'; exit 1";
    let sanitizer = only_folder_on_path.join("compute-sanitizer");
    write_script(&sanitizer, finds_a_bad_write);
    sanitize().concludes(CODE, "bad-access-traced job");
}

#[test]
#[ignore = "slow"]
fn heating_first_finds_a_card_with_no_fan() {
    let cluster = cluster(&[PAIR, &fault("n1/gpu1", "fan-stopped", "")]);
    reproduce_script(&cluster, "--heat --suspect n1/gpu1", "true")
        .concludes(HARDWARE, "overheats device n1/gpu1");
    assert!(!cluster.world.card("n1/gpu1").unwrap().lost);
}

fn start_record(world: &World, job: &[&str]) -> Child {
    let mut fleetctl = fleetctl_on(world, "n1");
    fleetctl.env("FLEETCTL_RECORD_DIR", world.folder().join("recordings"));
    start_with_job(fleetctl, "record", job)
}

#[test]
fn record_passes_on_output_status_and_signals_and_explains_and_stores_a_failure() {
    /// The shell's exit status for a command that it cannot find.
    const NOT_FOUND: i32 = 127;
    let world = world(&[&nodes("n1", &["TITAN Xp"])]);
    let record = |job: &[&str]| Outcome::of(start_record(&world, job));

    let quiet = record(&["sh", "-c", "printf 'a\\0b'; echo c >&2"]);
    quiet.exits_with(OK);
    assert_eq!(quiet.stdout, "a\0b");
    assert_eq!(quiet.stderr, "c\n");
    record(&["sh", "-c", "exit 42"])
        .exits_with(42)
        .says("ended with status 42");
    record(&["no-such-program"]).exits_with(NOT_FOUND);

    let buggy = program("example-out-of-bounds");
    let crash = record(&["env", "BATCH=3072", buggy.to_str().unwrap()]);
    crash
        .exits_with(1)
        .says("gpu-fault")
        .says("Xid (PCI")
        .says("TEMPERATURE");
    assert_eq!(crash.stdout, "");

    let ready = world.folder().join("ready");
    let waits_for_sigterm = format!(
        "trap 'exit 7' TERM; touch {}; while :; do sleep 0.1; done",
        ready.display()
    );
    let recorder = start_record(&world, &["sh", "-c", &waits_for_sigterm]);
    eventually("the job runs", || ready.exists());
    signal(recorder.id(), Signal::TERM);
    Outcome::of(recorder).exits_with(7);

    run_on(&world, "n1", "analyze")
        .says("2 of 3 failed")
        .says("unfinished: 1 run");
}
