//! Project chores, run as `cargo xtask`.

mod bench_attribution;
mod bench_detection;
mod bench_fleet;
mod bench_host;
mod bench_network;
mod bench_ranks;
mod bench_triage;
mod cuda_tools;
mod directives;
mod dist;
#[cfg(test)]
mod fake_node;
mod findings_page;
mod machine_code;
mod nvrtc;
mod pack;
mod ptx;
#[cfg(test)]
mod schedules;
mod soft_roce;
mod tests_page;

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
    /// Burn in two emulated machines over soft RoCE, with faults. It needs Debian on x86-64, and the
    /// packages qemu-system-x86, busybox-static, cpio, iproute2 and ibverbs-providers
    SoftRoce {
        /// Run only the cases with these names
        cases: Vec<String>,
    },
    /// Build a Debian package and a tarball, for glibc 2.17 and later
    Dist {
        /// Pack this binary, and build none
        #[arg(long)]
        binary: Option<PathBuf>,
        /// The folder to write the packages to [default: target/dist]
        #[arg(long)]
        out: Option<PathBuf>,
    },
    /// Write the manual's page of finding codes
    Findings,
    /// Write the manual's table of tests
    Tests,
    /// Measure fleetctl beside a peer
    #[command(subcommand)]
    Bench(Bench),
    /// The load in `bench fleet`
    #[command(hide = true)]
    Generator {
        first: usize,
        count: usize,
        folder: PathBuf,
    },
    /// The peer in `bench detection`
    #[command(hide = true)]
    Baseline { uuid: Option<String> },
}

#[derive(clap::Subcommand)]
enum Bench {
    /// Triage of 1 GiB of log, beside ripgrep, which must be installed
    Triage,
    /// Triage of the logs and dumps of a hung job of 16,384 ranks, beside one of a tenth the size
    Ranks,
    /// False alarms, power and speed of the engine behind `analyze` and `reproduce`
    Attribution {
        /// Run only this part
        #[command(subcommand)]
        part: Option<bench_attribution::Part>,
    },
    /// Planted faults found and sound cards blamed, on the simulator. It goes on where it was
    /// stopped
    Detection {
        /// Start again, with the current code
        #[arg(long)]
        fresh: bool,
    },
    /// The coordinator under 1,000 and 10,000 nodes
    Fleet(bench_fleet::Arguments),
    /// The host's memory test, beside stressapptest, which must be installed
    Host,
    /// The test of the network: checked TCP beside iperf3, which must be installed, and the planner
    Network {
        /// Run only this part
        #[command(subcommand)]
        part: Option<bench_network::Part>,
    },
}

fn main() -> Result<()> {
    match Chore::parse() {
        Chore::Ptx { check } => ptx::regenerate(check),
        Chore::Dist { binary, out } => dist::run(binary, out),
        Chore::SoftRoce { cases } => soft_roce::run(&cases),
        Chore::Findings => findings_page::write(),
        Chore::Tests => tests_page::write(),
        Chore::GpuCheck => pack::gpu_check(),
        Chore::Bench(Bench::Attribution { part }) => bench_attribution::run(part),
        Chore::Bench(Bench::Detection { fresh }) => bench_detection::run(fresh),
        Chore::Baseline { uuid } => bench_detection::baseline::run(uuid.as_deref()),
        Chore::Bench(Bench::Fleet(arguments)) => bench_fleet::run(&arguments),
        Chore::Generator {
            first,
            count,
            folder,
        } => bench_fleet::generator::run(first, count, &folder),
        Chore::Bench(Bench::Host) => bench_host::run(),
        Chore::Bench(Bench::Network { part }) => bench_network::run(part),
        Chore::Bench(Bench::Ranks) => bench_ranks::run(),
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

/// Builds the whole workspace for release. A part of it alone would get other features, and so be
/// built a second time.
fn build_release() -> Result<()> {
    let mut build = Command::new(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    build
        .current_dir(workspace_root())
        .args(["build", "--release", "--locked", "--workspace"]);
    ensure!(build.status()?.success(), "the build failed");
    Ok(())
}

/// Runs this chore again from a release build, for a benchmark that does some of the work itself.
fn again_in_release() -> Result<()> {
    build_release()?;
    let status = Command::new(target_dir().join("release/xtask"))
        .args(std::env::args_os().skip(1))
        .status()?;
    std::process::exit(status.code().unwrap_or(1))
}

/// Runs a command to its end, and returns stdout followed by stderr.
fn output_of(command: &mut Command) -> Result<String> {
    let output = command
        .output()
        .with_context(|| format!("cannot start {:?}", command.get_program()))?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    ensure!(
        output.status.success(),
        "{command:?} ended with {}:\n{text}",
        output.status
    );
    Ok(text)
}
