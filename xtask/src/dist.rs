//! Builds a Debian package and a tarball, of a binary that runs on old clusters.

use std::fmt;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{output_of, target_dir, workspace_root};

/// The binary must run with this glibc, which is that of RHEL 7.
const OLDEST_GLIBC: Glibc = Glibc {
    major: 2,
    minor: 17,
};
/// Zig's linker can link against the symbols of any glibc.
const WHEELS: [&str; 2] = ["ziglang==0.15.2", "cargo-zigbuild==0.24.1"];
const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The files that are packed as they are: the path in the repository, and then where it is
/// installed.
const FILES: [(&str, &str); 10] = [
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
    ("deploy/slurm/prolog", "usr/lib/fleetctl/slurm-prolog"),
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
/// Each shell, and where its completions are installed.
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "usr/share/bash-completion/completions/fleetctl"),
    ("zsh", "usr/share/zsh/vendor-completions/_fleetctl"),
    ("fish", "usr/share/fish/vendor_completions.d/fleetctl.fish"),
];

/// A version of the C library.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Glibc {
    major: u32,
    minor: u32,
}

impl Glibc {
    /// Reads a symbol version such as `GLIBC_2.17`.
    fn from_symbol_version(word: &str) -> Option<Self> {
        let mut numbers = word.strip_prefix("GLIBC_")?.split('.');
        let major = numbers.next()?.parse().ok()?;
        let minor = numbers.next()?.parse().ok()?;
        Some(Self { major, minor })
    }
}

impl fmt::Display for Glibc {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}.{}", self.major, self.minor)
    }
}

/// Builds fleetctl for the oldest glibc, and returns the path of the binary.
fn build() -> Result<PathBuf> {
    let tools = target_dir().join("dist-tools");
    let zigbuild = tools.join("bin/cargo-zigbuild");
    if !zigbuild.exists() {
        let mut pip = Command::new("python3");
        pip.args(["-m", "pip", "install", "--quiet", "--target"]);
        pip.arg(&tools).args(WHEELS);
        output_of(&mut pip).context("this chore needs python3 with pip, to fetch a linker")?;
    }

    let target = format!("{}-unknown-linux-gnu", std::env::consts::ARCH);
    let mut build = Command::new(zigbuild);
    build.current_dir(workspace_root());
    build.env("PYTHONPATH", &tools);
    build.env("CARGO_PROFILE_RELEASE_STRIP", "symbols");
    build.args(["zigbuild", "--release", "--locked", "--package", "fleetctl"]);
    build
        .arg("--target")
        .arg(format!("{target}.{OLDEST_GLIBC}"));
    ensure!(build.status()?.success(), "the build failed");

    let binary = target_dir().join(target).join("release/fleetctl");
    ensure!(
        glibc_needed(&binary)? <= OLDEST_GLIBC,
        "the binary needs a newer glibc than {OLDEST_GLIBC}"
    );
    Ok(binary)
}

/// The newest glibc that the binary takes a symbol from.
fn glibc_needed(binary: &Path) -> Result<Glibc> {
    let versions = output_of(Command::new("readelf").arg("--version-info").arg(binary))?;
    versions
        .split_whitespace()
        .filter_map(Glibc::from_symbol_version)
        .max()
        .context("the binary does not use glibc")
}

/// Writes a file and its folders. A script or a program is made executable.
fn put(path: &Path, bytes: &[u8]) -> Result<()> {
    let is_executable = bytes.starts_with(b"#!") || bytes.starts_with(b"\x7fELF");
    let mode = if is_executable { 0o755 } else { 0o644 };
    fs::create_dir_all(path.with_file_name(""))?;
    fs::write(path, bytes)?;
    fs::set_permissions(path, fs::Permissions::from_mode(mode))?;
    Ok(())
}

/// Puts every file below `tree`, where it would be installed below the root.
fn lay_out(binary: &Path, tree: &Path) -> Result<()> {
    put(&tree.join("usr/bin/fleetctl"), &fs::read(binary)?)?;
    for (from, to) in FILES {
        put(&tree.join(to), &fs::read(workspace_root().join(from))?)?;
    }
    for (shell, to) in COMPLETIONS {
        let script = output_of(Command::new(binary).args(["completions", shell]))?;
        put(&tree.join(to), script.as_bytes())?;
    }
    let pages = tree.join("usr/share/man/man1");
    output_of(Command::new(binary).arg("man").arg(&pages))?;
    output_of(Command::new("gzip").arg("-9nr").arg(pages))?;
    Ok(())
}

/// Adds the files that make the tree a Debian package.
fn add_control(tree: &Path, architecture: &str, glibc: Glibc) -> Result<()> {
    let kib = fs::metadata(tree.join("usr/bin/fleetctl"))?.len() / 1024;
    let control = format!(
        "\
Package: fleetctl
Version: {VERSION}
Architecture: {architecture}
Maintainer: The fleetctl project
Installed-Size: {kib}
Depends: libc6 (>= {glibc}), passwd
Recommends: ca-certificates
Suggests: libibverbs1, ibverbs-providers
Section: admin
Priority: optional
Description: tests GPU fleets, and tells hardware faults from code
 Client, agent and coordinator in one program. No service is started on install.
"
    );
    let debian = tree.join("DEBIAN");
    put(&debian.join("control"), control.as_bytes())?;
    put(&debian.join("conffiles"), b"/etc/fleetctl/config.toml\n")?;
    for name in ["postinst", "prerm"] {
        let script = fs::read(workspace_root().join("deploy/debian").join(name))?;
        put(&debian.join(name), &script)?;
    }
    Ok(())
}

/// Packs the folder `name` of `parent` into a tarball in `out`, and returns the tarball's path.
fn make_tarball(parent: &Path, name: &str, out: &Path) -> Result<PathBuf> {
    let tarball = out.join(format!("{name}.tar.gz"));
    let mut tar = Command::new("tar");
    tar.args(["--owner=0", "--group=0", "--sort=name", "-czf"])
        .arg(&tarball);
    tar.arg("-C").arg(parent).arg(name);
    output_of(&mut tar)?;
    Ok(tarball)
}

/// Packs the tree into a Debian package in `out`, and returns the package's path.
fn make_package(tree: &Path, glibc: Glibc, out: &Path) -> Result<PathBuf> {
    let architecture = output_of(Command::new("dpkg").arg("--print-architecture"))
        .context("the Debian package needs dpkg")?;
    let architecture = architecture.trim();
    add_control(tree, architecture, glibc)?;
    let package = out.join(format!("fleetctl_{VERSION}_{architecture}.deb"));
    let mut dpkg_deb = Command::new("dpkg-deb");
    // Every version of dpkg reads gzip.
    dpkg_deb.args(["--root-owner-group", "-Zgzip", "--build"]);
    output_of(dpkg_deb.arg(tree).arg(&package))?;
    Ok(package)
}

/// Packs `binary`, or else a new build, into `out`, or else into `target/dist`.
pub fn run(binary: Option<PathBuf>, out: Option<PathBuf>) -> Result<()> {
    // The packed folders must be readable by all, whatever the user's own mask is.
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    let binary = match binary {
        Some(given) => std::path::absolute(given)?,
        None => build()?,
    };
    let glibc = glibc_needed(&binary)?;
    let out = out.unwrap_or_else(|| target_dir().join("dist"));
    fs::create_dir_all(&out)?;

    let scratch = tempfile::tempdir()?;
    let name = format!("fleetctl-{VERSION}-{}", std::env::consts::ARCH);
    let tree = scratch.path().join(&name);
    lay_out(&binary, &tree)?;
    // The tarball comes first, because the package adds its control files to the tree.
    let tarball = make_tarball(scratch.path(), &name, &out)?;
    let package = make_package(&tree, glibc, &out)?;
    for path in [tarball, package] {
        let size = fleet_proto::text::bytes(fs::metadata(&path)?.len());
        println!("{}: {size}, for glibc {glibc} or later", path.display());
    }
    Ok(())
}
