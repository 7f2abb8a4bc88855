//! The check for a real GPU, on a simulated one.

use crate::harness::*;

/// A stand-in for compute-sanitizer, whose tools pass, fail, refuse the card, and say nothing.
const SANITIZER: &str = "case $2 in
memcheck) shift 6; \"$@\" && echo 'ERROR SUMMARY: 0 errors' ;;
racecheck) echo 'RACECHECK SUMMARY: 1 hazard displayed'; exit 86 ;;
initcheck) echo 'Error: Device not supported'; exit 86 ;;
esac";

#[test]
#[ignore = "slow"]
fn it_finds_cublas_in_a_wheel_says_what_it_could_not_check_and_leaves_two_files() {
    let world = world(&[&nodes("n1", &["A10"]), "nccl = '2.27.5'"]);
    let folder = world.folder();
    write_script(&folder.join("compute-sanitizer"), SANITIZER);
    // This Python says that its packages are in the folder.
    let python = format!("echo {}", folder.display());
    write_script(&folder.join("python3"), &python);
    let wheel = folder.join("nvidia/cublas/lib");
    std::fs::create_dir_all(&wheel).unwrap();
    let cublas = wheel.join("libcublasLt.so.12");
    std::os::unix::fs::symlink(program("libgpu_sim.so"), cublas).unwrap();

    let mut command = world.command_on("n1", program("gpu-check")).unwrap();
    command.current_dir(folder).env("PATH", folder);
    let outcome = Outcome::of(spawn(command, "--seconds 1 --out results"));
    outcome
        .exits_with(ERROR)
        .says("SIMULATED")
        .says("Looking for cuBLAS in")
        .says(" of a copy;")
        .says("W while heating")
        .says("ok   compute-sanitizer's memcheck")
        .says("FAIL compute-sanitizer's racecheck")
        .says("NOT CHECKED: compute-sanitizer's initcheck")
        .says("NOT CHECKED: compute-sanitizer's synccheck")
        .says("NOT CHECKED: the speed of tensor-fp16")
        .says("ok   an all-reduce through NCCL 22705, with 3 ranks on one card")
        .says("the special test alone");
    let failures = outcome.stdout.matches("FAIL ").count();
    assert_eq!(failures, 1, "{}", outcome.stdout);

    let results = folder.join("results");
    assert_eq!(std::fs::read_dir(&results).unwrap().count(), 2);
    let details = unpacked(&results.join("details.tar.gz"), "*");
    assert!(details.contains("\"4294967295\""));
    assert!(details.contains("s, card 0: Ok(Reading"));
}
