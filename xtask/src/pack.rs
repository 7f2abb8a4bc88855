//! Packs `gpu-check` with the binary that it checks.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};

const SIZE_LIMIT_MIB: f64 = 60.0;
const PROGRAMS: [&str; 2] = ["fleetctl", "gpu-check"];

/// Builds both programs, and puts them in `target/gpu-check` and in a tarball beside it.
pub fn gpu_check() -> Result<()> {
    crate::build_release()?;
    let target = crate::target_dir();
    let folder = target.join("gpu-check");
    fs::create_dir_all(&folder)?;
    let mut bytes = 0;
    for name in PROGRAMS {
        bytes += fs::copy(target.join("release").join(name), folder.join(name))?;
    }
    let mib = bytes as f64 / f64::from(1 << 20);
    ensure!(
        mib < SIZE_LIMIT_MIB,
        "the pack has {mib:.1} MiB, and must stay under {SIZE_LIMIT_MIB}"
    );
    let mut tar = Command::new("tar");
    tar.current_dir(&target)
        .args(["-czf", "gpu-check.tar.gz", "gpu-check"]);
    crate::output_of(&mut tar)?;

    println!(
        "Packed {0} ({mib:.1} MiB) and {0}.tar.gz. On the machine with the GPU:",
        folder.display()
    );
    println!("    gpu-check/gpu-check --out RESULTS");
    Ok(())
}
