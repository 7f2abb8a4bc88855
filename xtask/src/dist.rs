//! A Debian package and a tarball, of a binary that runs on old clusters.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{output_of, target_dir, workspace_root};

/// That of RHEL 7. Zig's linker can link against any glibc's symbols.
const GLIBC: (u32, u32) = (2, 17);
const WHEELS: [&str; 2] = ["ziglang==0.15.2", "cargo-zigbuild==0.24.1"];
const VERSION: &str = env!("CARGO_PKG_VERSION");
const FILES: [(&str, &str); 9] = [
    ("deploy/systemd/config.toml", "etc/fleetctl/config.toml"),
    (
        "deploy/systemd/fleetctl-agent.service",
        "usr/lib/systemd/system/fleetctl-agent.service",
    ),
    (
        "deploy/systemd/fleetctl-coordinator.service",
        "usr/lib/systemd/system/fleetctl-coordinator.service",
    ),
    (
        "deploy/systemd/tmpfiles.conf",
        "usr/lib/tmpfiles.d/fleetctl.conf",
    ),
    ("deploy/slurm/epilog", "usr/lib/fleetctl/slurm-epilog"),
    (
        "deploy/slurm/health-check",
        "usr/lib/fleetctl/slurm-health-check",
    ),
    (
        "deploy/kubernetes/node-problem-detector.json",
        "usr/share/fleetctl/node-problem-detector.json",
    ),
    (
        "deploy/monitoring/alerts.yml",
        "usr/share/fleetctl/alerts.yml",
    ),
    ("LICENSE", "usr/share/doc/fleetctl/copyright"),
];
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "usr/share/bash-completion/completions/fleetctl"),
    ("zsh", "usr/share/zsh/vendor-completions/_fleetctl"),
    ("fish", "usr/share/fish/vendor_completions.d/fleetctl.fish"),
];

fn build() -> Result<PathBuf> {
    let tools = target_dir().join("dist-tools");
    let target = format!("{}-unknown-linux-gnu", std::env::consts::ARCH);
    if !tools.join("bin/cargo-zigbuild").exists() {
        output_of(
            Command::new("python3")
                .args(["-m", "pip", "install", "--quiet", "--target"])
                .arg(&tools)
                .args(WHEELS),
        )
        .context("this chore needs python3 with pip, to fetch a linker")?;
    }
    let mut build = Command::new(tools.join("bin/cargo-zigbuild"));
    build
        .current_dir(workspace_root())
        .env("PYTHONPATH", &tools)
        .env("CARGO_PROFILE_RELEASE_STRIP", "symbols");
    build
        .args([
            "zigbuild",
            "--release",
            "--locked",
            "--package",
            "fleetctl",
            "--target",
        ])
        .arg(format!("{target}.{}.{}", GLIBC.0, GLIBC.1));
    ensure!(build.status()?.success(), "the build failed");
    let binary = target_dir().join(target).join("release/fleetctl");
    ensure!(
        glibc_needed(&binary)? <= GLIBC,
        "the binary needs a newer glibc than {GLIBC:?}"
    );
    Ok(binary)
}

fn glibc_needed(binary: &Path) -> Result<(u32, u32)> {
    let versions = output_of(Command::new("readelf").arg("--version-info").arg(binary))?;
    let version = |word: &str| {
        let mut numbers = word.strip_prefix("GLIBC_")?.split('.').map(str::parse);
        numbers.next()?.ok().zip(numbers.next()?.ok())
    };
    versions
        .split_whitespace()
        .filter_map(version)
        .max()
        .context("the binary does not use glibc")
}

fn put(path: &Path, bytes: &[u8]) -> Result<()> {
    let mode = if bytes.starts_with(b"#!") || bytes.starts_with(b"\x7fELF") {
        0o755
    } else {
        0o644
    };
    fs::create_dir_all(path.with_file_name(""))?;
    fs::write(path, bytes)?;
    Ok(fs::set_permissions(path, fs::Permissions::from_mode(mode))?)
}

fn lay_out(binary: &Path, tree: &Path) -> Result<()> {
    put(&tree.join("usr/bin/fleetctl"), &fs::read(binary)?)?;
    for (from, to) in FILES {
        put(&tree.join(to), &fs::read(workspace_root().join(from))?)?;
    }
    for (shell, to) in COMPLETIONS {
        put(
            &tree.join(to),
            output_of(Command::new(binary).args(["completions", shell]))?.as_bytes(),
        )?;
    }
    let pages = tree.join("usr/share/man/man1");
    output_of(Command::new(binary).arg("man").arg(&pages))?;
    output_of(Command::new("gzip").arg("-9nr").arg(pages)).map(drop)
}

fn add_control(tree: &Path, architecture: &str, (major, minor): (u32, u32)) -> Result<()> {
    let kib = fs::metadata(tree.join("usr/bin/fleetctl"))?.len() >> 10;
    let control = format!(
        "Package: fleetctl\nVersion: {VERSION}\nArchitecture: {architecture}\nMaintainer: The fleetctl project\nInstalled-Size: {kib}\n\
         Depends: libc6 (>= {major}.{minor}), passwd\nRecommends: ca-certificates\nSection: admin\nPriority: optional\n\
         Description: tests GPU fleets, and tells hardware faults from code\n Client, agent and coordinator in one program. \
         No service is started on install.\n"
    );
    put(&tree.join("DEBIAN/control"), control.as_bytes())?;
    put(
        &tree.join("DEBIAN/conffiles"),
        b"/etc/fleetctl/config.toml\n",
    )?;
    ["postinst", "prerm"].iter().try_for_each(|name| {
        put(
            &tree.join("DEBIAN").join(name),
            &fs::read(workspace_root().join("deploy/debian").join(name))?,
        )
    })
}

pub fn run(binary: Option<PathBuf>, folder: Option<PathBuf>) -> Result<()> {
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    let binary = std::path::absolute(binary.map_or_else(build, Ok)?)?;
    let folder = folder.unwrap_or(target_dir().join("dist"));
    let scratch = tempfile::tempdir()?;
    let name = format!("fleetctl-{VERSION}-{}", std::env::consts::ARCH);
    let glibc = glibc_needed(&binary)?;
    let tree = scratch.path().join(&name);
    let tarball = folder.join(format!("{name}.tar.gz"));
    fs::create_dir_all(&folder)?;
    lay_out(&binary, &tree)?;
    output_of(
        Command::new("tar")
            .args(["--owner=0", "--group=0", "--sort=name", "-czf"])
            .arg(&tarball)
            .arg("-C")
            .arg(scratch.path())
            .arg(&name),
    )?;

    let architecture = output_of(Command::new("dpkg").arg("--print-architecture"))
        .context("the Debian package needs dpkg")?;
    let package = folder.join(format!("fleetctl_{VERSION}_{}.deb", architecture.trim()));
    add_control(&tree, architecture.trim(), glibc)?;
    // Every dpkg reads gzip.
    output_of(
        Command::new("dpkg-deb")
            .args(["--root-owner-group", "-Zgzip", "--build"])
            .arg(&tree)
            .arg(&package),
    )?;
    for path in [tarball, package] {
        println!(
            "{}: {}, for glibc {}.{} or later",
            path.display(),
            fleet_proto::text::bytes(fs::metadata(&path)?.len()),
            glibc.0,
            glibc.1
        );
    }
    Ok(())
}
