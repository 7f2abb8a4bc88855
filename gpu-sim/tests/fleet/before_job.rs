//! `burn-in --before-job`, as a Slurm prolog or an init container runs it.

use std::process::Command;

use gpu_sim::World;

use crate::harness::*;

/// The limit is long, so that no verdict depends on the machine's speed.
const CHECK: &str = "burn-in --before-job --tests march --duration 10m";

/// A fleetctl on n1 with the variables that slurmd gives a prolog.
fn in_prolog(world: &World, cards: &str) -> Command {
    let mut command = fleetctl_on(world, "n1");
    command.env("SLURM_SCRIPT_CONTEXT", "prolog_slurmd");
    command.env("SLURM_JOB_ID", "7");
    command.env("SLURM_JOB_GPUS", cards);
    command.env("CUDA_VISIBLE_DEVICES", cards);
    command.env("PATH", world.folder());
    command
}

/// A fleet whose `scontrol` says that the node has these resources.
fn world_with_gres(gres: &str, parts: &[&str]) -> World {
    let world = world(parts);
    write_scontrol(&world, gres);
    world
}

fn write_scontrol(world: &World, gres: &str) {
    write_script(
        &world.folder().join("scontrol"),
        &format!("echo '   Gres={gres}'"),
    );
}

fn check(world: &World, cards: &str) -> Outcome {
    Outcome::of(spawn(in_prolog(world, cards), CHECK))
}

fn contexts_made(world: &World, card: &str) -> u32 {
    world.card(card).unwrap().contexts_made
}

#[test]
fn two_prologs_at_once_each_test_only_their_own_card() {
    let world = world_with_gres(
        "gpu:3",
        &[&nodes("n1", &["TITAN Xp"; 3]), &stuck_bit("n1/gpu0")],
    );
    let of_bad_card = spawn(in_prolog(&world, "0"), CHECK);
    check(&world, "1").exits_with(OK).says("n1/gpu1 passed");
    Outcome::of(of_bad_card)
        .exits_with(HARDWARE)
        .says("n1/gpu0 failed (memory-stuck-bit)");
    assert_eq!(contexts_made(&world, "n1/gpu1"), 1);
    assert_eq!(contexts_made(&world, "n1/gpu2"), 0);
}

#[test]
fn a_container_with_nowhere_to_write_tests_the_cards_that_it_sees() {
    let world = world(&[PAIR, &fault("n1/gpu0", "withheld", "")]);
    let mut command = fleetctl_on(&world, "n1");
    command.env("NVIDIA_VISIBLE_DEVICES", "void");
    let folders = [
        "HOME",
        "TMPDIR",
        "FLEETCTL_STATE_DIR",
        "FLEETCTL_DATA_DIR",
        "FLEETCTL_LOCK_DIR",
    ];
    command.envs(folders.map(|name| (name, "/proc/nowhere")));
    let outcome = Outcome::of(spawn(command, &format!("{CHECK} --format json")));
    outcome.expect(OK, &["pass"]);
    let card = &outcome.devices()[0];
    assert_eq!(card["id"], "n1/gpu1");
    assert!(
        card["tests"][0]["planted_caught"].as_u64() > Some(0),
        "{card:#}"
    );
}

#[test]
fn what_is_no_confirmed_fault_lets_the_job_run_and_says_what_went_untested() {
    let cases = [
        ("busy", "share = 0.5", "0", "n1/gpu0 is untested (busy)"),
        (
            "driver-mismatch",
            "",
            "0",
            "No GPU was tested: the driver's libraries",
        ),
        (
            "mig",
            "",
            "1",
            "No GPU was tested: Slurm's numbers may not be",
        ),
        ("desktop", "", "5", "GPU 5, which the driver does not list"),
        ("desktop", "", "", "the job has no GPU on this node"),
    ];
    for (kind, keys, cards, words) in cases {
        let pair = nodes("n1", &["A100-PCIE-40GB"; 2]);
        let world = world_with_gres("gpu:2", &[&pair, &fault("n1/gpu0", kind, keys)]);
        check(&world, cards).exits_with(OK).says(words);
        assert_eq!(contexts_made(&world, "n1/gpu0"), 0, "{kind}");
        assert_eq!(contexts_made(&world, "n1/gpu1"), 0, "{kind}");
    }
    let world = world(&[PAIR]);
    let mistyped = run_on(&world, "n1", "burn-in --before-job --duration soon");
    mistyped.exits_with(OK).says("No GPU was tested");
    let mut with_no_cards = fleetctl_on(&world, "n1");
    with_no_cards.env("CUDA_VISIBLE_DEVICES", "");
    let outcome = Outcome::of(spawn(with_no_cards, CHECK));
    outcome.exits_with(OK).says("No GPU was tested");
}

#[test]
fn a_card_or_a_driver_that_hangs_is_given_up() {
    for kind in ["hang", "nvml-hang"] {
        let world = world_with_gres("gpu:2", &[PAIR, &fault("n1/gpu0", kind, "")]);
        let arguments = "burn-in --before-job --tests march --duration 3s";
        let outcome = Outcome::of(spawn(in_prolog(&world, "0"), arguments));
        outcome.exits_with(OK).says("tested");
        wait_for_rest(&world, "n1/gpu0");
    }
}

#[test]
fn a_daemon_reports_the_fault_and_a_later_pass_clears_nothing() {
    let cluster = cluster(&[PAIR, &stuck_bit("n1/gpu0")]);
    let world = &cluster.world;
    write_scontrol(world, "gpu:2");
    check(world, "0").exits_with(HARDWARE);
    let state = || run(&cluster, "report --latest --format json");
    eventually("the coordinator knows", || state().status == HARDWARE);

    world.mend("n1").unwrap();
    check(world, "0,1").exits_with(OK).says("n1/gpu0 passed");
    let verdicts = ["suspect failed-before-job", "untested never-tested"];
    state().expect(HARDWARE, &verdicts).says("memory-stuck-bit");
}

#[test]
fn it_waits_for_a_test_that_is_giving_the_card_up() {
    let cluster = cluster(&[PAIR]);
    let world = &cluster.world;
    write_scontrol(world, "gpu:2");
    let long = "burn-in --only n1/gpu0 --tests march --duration 10m --detach";
    run(&cluster, long).exits_with(OK);
    wait_for_load(world, "n1/gpu0", 0);
    let checking = spawn(in_prolog(world, "0"), CHECK);
    // That is longer than a card may look busy.
    std::thread::sleep(std::time::Duration::from_secs(5));
    run(&cluster, "cancel latest");
    Outcome::of(checking).exits_with(OK).says("n1/gpu0 passed");
}

#[test]
fn no_card_is_loaded_where_slurms_numbers_may_be_shifted() {
    let cards = nodes("n1", &["A100-PCIE-40GB"; 3]);
    let mig_in_use = fault("n1/gpu0", "mig", "") + &fault("n1/gpu0", "busy", "share = 0.5");
    let cases = [
        ("gpu:2", "", "1", "does not list the driver's 3 GPUs"),
        (
            "gpu:1g.5gb:2,gpu:a100:2",
            &mig_in_use,
            "2",
            "no count of whole GPUs",
        ),
        ("gpu:3", &mig_in_use, "MIG-0a1b", "has a MIG instance"),
    ];
    for (gres, faults, visible, words) in cases {
        let world = world_with_gres(gres, &[&cards, faults]);
        let mut command = in_prolog(&world, "1");
        command.env("CUDA_VISIBLE_DEVICES", visible);
        Outcome::of(spawn(command, CHECK))
            .exits_with(OK)
            .says(words);
        for card in ["n1/gpu0", "n1/gpu1", "n1/gpu2"] {
            assert_eq!(contexts_made(&world, card), 0, "{gres}");
        }
    }
}
