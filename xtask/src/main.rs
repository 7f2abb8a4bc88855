//! Project chores, run as `cargo xtask`.

mod bench_attribution;
mod bench_triage;
mod cuda_tools;
mod findings_page;
mod machine_code;
mod nvrtc;
mod pack;
mod ptx;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Parser;

#[derive(Parser)]
#[command(name = "cargo xtask", about = "Project chores")]
enum Chore {
    /// Regenerate the committed PTX from the CUDA sources, and inspect its machine code
    Ptx {
        /// Change nothing, and fail if the committed PTX is out of date
        #[arg(long)]
        check: bool,
    },
    /// Pack the check for a machine that has a GPU and no Rust
    GpuCheck,
    /// Write the manual's page of finding codes
    Findings,
    /// Measure fleetctl beside a peer
    #[command(subcommand)]
    Bench(Bench),
}

#[derive(clap::Subcommand)]
enum Bench {
    /// Triage of 1 GiB of log, beside ripgrep, which must be installed
    Triage,
    /// False alarms, power and speed of the engine behind `analyze` and `reproduce`
    Attribution,
}

fn main() -> Result<()> {
    match Chore::parse() {
        Chore::Ptx { check } => ptx::regenerate(check),
        Chore::Findings => findings_page::write(),
        Chore::GpuCheck => pack::gpu_check(),
        Chore::Bench(Bench::Attribution) => bench_attribution::run(),
        Chore::Bench(Bench::Triage) => bench_triage::run(),
    }
}

fn workspace_root() -> PathBuf {
    let xtask = Path::new(env!("CARGO_MANIFEST_DIR"));
    xtask.parent().unwrap_or(xtask).to_owned()
}

fn target_dir() -> PathBuf {
    workspace_root().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

fn build_release(programs: &[&str]) -> Result<()> {
    let mut build = Command::new(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    build.current_dir(workspace_root()).args(["build", "--release", "--locked"]);
    ensure!(
        build.args(programs.iter().map(|name| format!("--bin={name}"))).status()?.success(),
        "the build failed"
    );
    Ok(())
}

/// Runs a command to its end, and returns stdout followed by stderr.
fn output_of(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot start {:?}", command.get_program()))?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    ensure!(output.status.success(), "{command:?} ended with {}:\n{text}", output.status);
    Ok(text)
}
