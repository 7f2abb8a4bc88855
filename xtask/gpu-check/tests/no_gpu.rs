//! The check on a simulated card is in gpu-sim's tests, which have the fleet.

#[test]
fn a_machine_with_no_gpu_does_not_pass() {
    let folder = tempfile::tempdir().unwrap();
    // A library that cannot be loaded stands in front of any real one.
    std::fs::write(folder.path().join("libnvidia-ml.so.1"), "").unwrap();
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_gpu-check"));
    command
        .envs(["LD_LIBRARY_PATH", "FLEETCTL_SYSFS"].map(|name| (name, folder.path())))
        .current_dir(&folder);
    let output = command.output().unwrap();
    let summary =
        std::fs::read_to_string(folder.path().join("gpu-check-results/summary.txt")).unwrap();
    assert!(
        !output.status.success() && summary.contains("FAIL a GPU was found"),
        "{summary}"
    );
}
