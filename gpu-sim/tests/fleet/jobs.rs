//! `reproduce`, `record`, `analyze` and `history`, with real jobs.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use gpu_sim::{Cluster, beside_this_program};
use rustix::process::Signal;

use crate::harness::*;

const MIXED: &str = include_str!("../../fleets/mixed.toml");

fn start(mut command: Command, arguments: &str, job: &[&str]) -> Child {
    command
        .args(arguments.split(' '))
        .arg("--")
        .args(job)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command.spawn().unwrap()
}

fn start_script(cluster: &Cluster, options: &str, script: &str) -> Child {
    let mut command = cluster.fleetctl();
    command
        .current_dir(cluster.world.folder())
        .env("SECRET", ["hunter", "2"].concat());
    start(
        command,
        format!("reproduce --format json {options}").trim(),
        &["sh", "-c", script],
    )
}

fn script(cluster: &Cluster, options: &str, script: &str) -> Outcome {
    Outcome::of(start_script(cluster, options, script))
}

fn example(cluster: &Cluster, options: &str, name: &str, setting: (&str, &str)) -> Outcome {
    let program = beside_this_program(&format!("example-{name}")).unwrap();
    let mut command = cluster.fleetctl();
    command.envs([setting]);
    Outcome::of(start(
        command,
        &format!("reproduce --format json {options}"),
        &[program.to_str().unwrap()],
    ))
}

/// The exit status, and the first finding's code, factors and culprits.
fn told(outcome: &Outcome) -> String {
    let finding = &outcome.json["findings"][0];
    let lists = ["follows", "devices", "nodes"].map(|key| {
        finding[key]
            .as_array()
            .unwrap_or_else(|| panic!("{}", outcome.stderr))
    });
    let words = [&finding["code"]]
        .into_iter()
        .chain(lists.into_iter().flatten())
        .map(|word| word.as_str().unwrap());
    format!("{} {}", outcome.status, words.collect::<Vec<_>>().join(" "))
}

fn is_alive(pid_file: &Path) -> bool {
    Path::new("/proc")
        .join(std::fs::read_to_string(pid_file).unwrap().trim())
        .exists()
}

#[test]
fn a_sound_program_finds_the_bad_card_by_its_own_check_or_by_its_output_and_the_card_has_a_history()
{
    let cluster = cluster(&[MIXED]);
    let checked = example(&cluster, "--suspect n02/gpu1", "sound", ("CHECK", "1"));
    assert_eq!(
        told(checked.says("came out as")),
        "10 failures-follow-card device n02/gpu1"
    );
    let silent = example(
        &cluster,
        "--nodes n0[1-2] --compare-output --parallel",
        "sound",
        ("CHECK", "0"),
    );
    assert_eq!(
        told(silent.says("different-output")),
        "10 failures-follow-card device n02/gpu1"
    );

    run(&cluster, "burn-in --nodes n02 --devices gpu --duration 1s");
    let weighed = run(&cluster, "analyze --format json");
    assert_eq!(
        (told(&weighed), &weighed.json["findings"][0]["confidence"]),
        (told(&checked), &"confirmed".into())
    );
    run(&cluster, "history n02/gpu1")
        .says("memory-stuck-bit")
        .says("job-failed")
        .says("1 incident");
    assert_eq!(
        run(&cluster, "history n09/gpu0")
            .says("no agent has seen")
            .status,
        1
    );
}

#[test]
fn what_a_job_showed_is_cleared_only_by_that_job_and_is_what_a_bundle_holds() {
    const JOB: &str = "test $FLEETCTL_DEVICE != n1/gpu0 || test -e mended";
    let cluster = cluster(&[PAIR, &PAIR.replace("n1", "n2")]);
    let folder = cluster.world.folder();
    let suspect = "--suspect n1/gpu0 --max-trials 40";
    let is_open = || {
        let findings = run(&cluster, "report --latest --format json").json["findings"].take();
        findings
            .as_array()
            .unwrap()
            .iter()
            .any(|it| it["code"] == "failures-follow-card")
    };
    assert_eq!(
        told(&script(&cluster, suspect, JOB)),
        "10 failures-follow-card device n1/gpu0"
    );
    burn_in_with(&cluster, "copy").expect(0, &["pass"; 4]);
    script(&cluster, suspect, "true");
    assert!(is_open());

    let archive = folder.join("card.tar.gz");
    assert_eq!(
        run(
            &cluster,
            &format!("bundle n1/gpu0 -o {}", archive.display())
        )
        .status,
        0
    );
    let packed = Command::new("tar")
        .arg("-xzOf")
        .arg(archive)
        .args(["--wildcards", "*/report.json"])
        .output();
    let packed: serde_json::Value = serde_json::from_slice(&packed.unwrap().stdout).unwrap();
    assert_eq!(
        (&packed["run"]["id"], &packed["findings"][0]["code"]),
        (&1.into(), &"failures-follow-card".into())
    );

    std::fs::write(folder.join("mended"), "").unwrap();
    script(&cluster, "--suspect n1/gpu0 --max-trials 6", JOB);
    assert!(is_open(), "so few trials show nothing");
    script(&cluster, suspect, JOB);
    assert!(!is_open());
}

#[test]
fn the_buggy_examples_clear_the_cards() {
    let cluster = cluster(&[MIXED]);
    let large = example(&cluster, "--parallel", "large-card", ("SIZE_BITS", "20"));
    assert!(
        told(&large).starts_with("11 failures-follow-job job "),
        "{}",
        told(&large)
    );
    large
        .says("cannot be told apart")
        .says("such as on a GeForce GTX 1070");
    assert_eq!(
        told(&example(
            &cluster,
            "--vary BATCH=1024,3072",
            "out-of-bounds",
            ("A", "")
        )),
        "11 failures-follow-job job BATCH"
    );
    assert_eq!(
        told(&example(
            &cluster,
            "--parallel 2",
            "out-of-memory",
            ("A", "")
        )),
        "12 job-out-of-memory job"
    );
}

#[test]
fn a_trial_gets_its_settings_leaves_nothing_and_its_environment_is_not_stored() {
    let cluster = cluster(&[PAIR]);
    let job = "setsid sleep 600 & echo $! > orphan; test ${#SECRET} = 7 -a -z \"$FLEETCTL_NODE$FLEETCTL_COORDINATOR\" -a $MASTER_PORT -gt 0 \
               && touch $FLEETCTL_TRIAL_DIR/x && echo $FLEETCTL_TRIAL $FLEETCTL_DEVICE $CUDA_VISIBLE_DEVICES $FLEETCTL_TRIAL_DIR";
    let outcome = script(&cluster, "--max-trials 2", job);
    assert_eq!(told(outcome.says("up to 2 times")), "14 not-reproduced");
    let printed: Vec<_> = outcome.json["trials"][1]["output"]
        .as_str()
        .unwrap()
        .split_whitespace()
        .collect();
    assert!(
        printed[..2] == ["2", "n1/gpu1"]
            && printed[2].starts_with("GPU-")
            && !Path::new(printed[3]).exists(),
        "{printed:?}"
    );
    assert!(
        !is_alive(&cluster.world.folder().join("orphan"))
            && outcome.json["run"]["started_by"]
                .as_str()
                .unwrap()
                .contains("(uid ")
    );
    for file in std::fs::read_dir(cluster.world.folder().join("store")).unwrap() {
        assert!(
            !String::from_utf8_lossy(&std::fs::read(file.unwrap().path()).unwrap())
                .contains(&["hunter", "2"].concat())
        );
    }
}

#[test]
fn a_time_limit_is_a_failure_only_when_a_hang_is_hunted_and_a_missing_command_blames_no_card() {
    let cluster = cluster(&[PAIR]);
    let hangs_on_one = "test $FLEETCTL_DEVICE = n1/gpu0 || sleep 600";
    assert_eq!(
        told(script(&cluster, "--timeout 1s --max-trials 4", hangs_on_one).says("count as passes")),
        "14 not-reproduced"
    );
    assert_eq!(
        told(&script(
            &cluster,
            "--timeout 1s --hang --suspect n1/gpu1",
            hangs_on_one
        )),
        "10 failures-follow-card device n1/gpu1"
    );
    assert_eq!(
        told(&script(&cluster, "--duration 2s", "sleep 600")),
        "14 too-few-runs"
    );
    let missing = Outcome::of(start(
        cluster.fleetctl(),
        "reproduce --format json",
        &["no-such-program"],
    ));
    assert_eq!(
        told(missing.says("cannot start no-such-program")),
        "13 job-cannot-run job"
    );
    assert_eq!(
        script(&cluster, "--suspect n1/gpu7", "true")
            .says("none of the cards")
            .status,
        1
    );
}

#[test]
fn a_job_ends_with_a_cancel_with_its_agent_and_with_its_coordinator() {
    let mut cluster = cluster(&[PAIR]);
    let pid_file = cluster.world.folder().join("pid");
    let begin = |cluster: &Cluster| {
        std::fs::remove_file(&pid_file).ok();
        let client = start_script(
            cluster,
            "",
            "(setsid sh -c 'echo $$ > new; mv new pid; exec sleep 600' &); sleep 600",
        );
        eventually("the job runs", || pid_file.exists());
        client
    };
    let client = begin(&cluster);
    signal(client.id(), Signal::INT);
    assert!(Outcome::of(client).json["run"]["state"] == "cancelled" && !is_alive(&pid_file));

    let client = begin(&cluster);
    cluster
        .kill(None)
        .and_then(|()| cluster.start_coordinator())
        .unwrap();
    assert_eq!(
        Outcome::of(client).says("The coordinator restarted").status,
        14
    );
    eventually("the job is gone", || !is_alive(&pid_file));

    cluster.wait_for_agents().unwrap();
    let client = begin(&cluster);
    cluster.kill(Some("n1")).unwrap();
    eventually("the job is gone", || !is_alive(&pid_file));
    signal(client.id(), Signal::INT);
    assert_eq!(Outcome::of(client).status, 14);
}

#[test]
fn a_sanitizer_that_traces_the_failure_settles_it_and_a_missing_one_is_only_noted() {
    let cluster = cluster(&[PAIR]);
    let stand_in = cluster.world.folder().join("compute-sanitizer");
    let with_path = || {
        let mut command = cluster.fleetctl();
        command.env("PATH", cluster.world.folder());
        Outcome::of(start(
            command,
            "reproduce --format json --sanitize --max-trials 4",
            &["/bin/sh", "-c", "exit 1"],
        ))
    };
    with_path().says("The sanitizer, in trial 2: cannot start compute-sanitizer");
    std::fs::write(
        &stand_in,
        "#!/bin/sh\necho '========= Invalid __global__ write of size 4 bytes'; exit 1\n",
    )
    .unwrap();
    std::fs::set_permissions(&stand_in, PermissionsExt::from_mode(0o755)).unwrap();
    assert_eq!(told(&with_path()), "11 bad-access-traced job");
}

#[test]
fn heating_first_finds_a_card_with_no_fan() {
    let cluster = cluster(&[PAIR, &fault("n1/gpu1", "fan-stopped", "")]);
    assert_eq!(
        told(&script(&cluster, "--heat --suspect n1/gpu1", "true")),
        "10 overheats device n1/gpu1"
    );
    assert!(!cluster.world.card("n1/gpu1").unwrap().lost);
}

#[test]
fn record_passes_on_output_status_and_signals_and_explains_and_stores_a_failure() {
    let world = world(&["[[node]]\nnames = 'n1'\ngpus = ['TITAN Xp']\n"]);
    let fleetctl = || {
        world
            .command_on("n1", beside_this_program("fleetctl").unwrap())
            .unwrap()
    };
    let record = |job: &[&str]| Outcome::of(start(fleetctl(), "record", job));
    let quiet = record(&["sh", "-c", "printf 'a\\0b'; echo c >&2"]);
    assert_eq!(
        (quiet.status, &*quiet.stdout, &*quiet.stderr),
        (0, "a\0b", "c\n")
    );
    assert_eq!(
        record(&["sh", "-c", "exit 42"])
            .says("ended with status 42")
            .status,
        42
    );
    assert_eq!(record(&["no-such-program"]).status, 127);
    let crash = record(&[
        "env",
        "BATCH=3072",
        beside_this_program("example-out-of-bounds")
            .unwrap()
            .to_str()
            .unwrap(),
    ]);
    assert_eq!(
        (
            crash
                .says("gpu-fault")
                .says("Xid (PCI")
                .says("TEMPERATURE")
                .status,
            &*crash.stdout
        ),
        (1, "")
    );

    let ready = world.folder().join("ready");
    let waiting = format!(
        "trap 'exit 7' TERM; touch {}; while :; do sleep 0.1; done",
        ready.display()
    );
    let job = start(fleetctl(), "record", &["sh", "-c", &waiting]);
    eventually("the job runs", || ready.exists());
    signal(job.id(), Signal::TERM);
    assert_eq!(Outcome::of(job).status, 7);
    Outcome::of(spawn(fleetctl(), "analyze"))
        .says("2 of 3 failed")
        .says("unfinished: 1 run");
}
