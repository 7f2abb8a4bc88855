//! The check for a real GPU, on a simulated one.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use gpu_sim::beside_this_program;

use crate::harness::*;

const SANITIZER: &str = "case $2 in
memcheck) shift 6; \"$@\" && echo 'ERROR SUMMARY: 0 errors' ;;
racecheck) echo 'RACECHECK SUMMARY: 1 hazard displayed'; exit 86 ;;
initcheck) echo 'Error: Device not supported'; exit 86 ;;
esac";

fn script(path: &Path, body: &str) {
    std::fs::write(path, format!("#!/bin/sh\n{body}\n")).unwrap();
    std::fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
}

#[test]
fn it_finds_cublas_in_a_wheel_says_what_it_could_not_check_and_leaves_two_files() {
    let world = world(&["[[node]]\nnames = 'n1'\ngpus = ['A10']\n"]);
    let folder = world.folder();
    script(&folder.join("compute-sanitizer"), SANITIZER);
    script(
        &folder.join("python3"),
        &format!("echo {}", folder.display()),
    );
    let wheel = folder.join("nvidia/cublas/lib");
    std::fs::create_dir_all(&wheel).unwrap();
    std::os::unix::fs::symlink(
        beside_this_program("libgpu_sim.so").unwrap(),
        wheel.join("libcublasLt.so.12"),
    )
    .unwrap();

    let mut command = world
        .command_on("n1", beside_this_program("gpu-check").unwrap())
        .unwrap();
    command.current_dir(folder).env("PATH", folder);
    let outcome = Outcome::of(spawn(command, "--seconds 1 --out results"));
    outcome
        .expect(1, &[])
        .says("SIMULATED")
        .says("Looking for cuBLAS in")
        .says(" of a copy;")
        .says("W while heating")
        .says("ok   compute-sanitizer's memcheck")
        .says("FAIL compute-sanitizer's racecheck")
        .says("NOT CHECKED: compute-sanitizer's initcheck")
        .says("NOT CHECKED: compute-sanitizer's synccheck")
        .says("NOT CHECKED: the speed of tensor-fp16")
        .says("the special test alone");
    assert_eq!(
        outcome.stdout.matches("FAIL ").count(),
        1,
        "{}",
        outcome.stdout
    );

    assert_eq!(
        std::fs::read_dir(folder.join("results")).unwrap().count(),
        2
    );
    let details = Command::new("tar")
        .arg("-xzOf")
        .arg(folder.join("results/details.tar.gz"))
        .output()
        .unwrap();
    let details = String::from_utf8(details.stdout).unwrap();
    assert!(details.contains("\"4294967295\"") && details.contains("s, card 0: Ok(Reading"));
}
