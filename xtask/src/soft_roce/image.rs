//! The kernel and the initramfs that both guests boot.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::output_of;

/// The kernel's modules, in the order in which they are loaded. One that is built in is left out.
const MODULES: [&str; 16] = [
    "virtio_ring",
    "virtio",
    "virtio_pci_legacy_dev",
    "virtio_pci_modern_dev",
    "virtio_pci",
    "failover",
    "net_failover",
    "virtio_net",
    "crc32_generic",
    "udp_tunnel",
    "ip6_udp_tunnel",
    "configfs",
    "ib_core",
    "ib_uverbs",
    "rdma_rxe",
    "sch_netem",
];
/// The machine's own programs that a guest needs, besides BusyBox.
const TOOLS: [&str; 2] = ["/usr/bin/rdma", "/usr/sbin/tc"];
const LIBRARIES: &str = "/usr/lib/x86_64-linux-gnu";
const TEXT_FILES: [(&str, &str); 4] = [
    ("init", include_str!("init")),
    ("etc/libibverbs.d/rxe.driver", "driver rxe\n"),
    (
        "etc/passwd",
        "root:x:0:0::/tmp:/bin/sh\nnobody:x:65534:65534::/tmp:/bin/sh\n",
    ),
    ("etc/fleet.toml", include_str!("fleet.toml")),
];

pub(super) struct Image {
    pub kernel: PathBuf,
    pub initramfs: PathBuf,
}

/// Fetches Debian's kernel package once, and gives the folder that it is unpacked in.
pub(super) fn fetch_kernel(folder: &Path) -> Result<PathBuf> {
    let unpacked = folder.join("kernel");
    if unpacked.exists() {
        return Ok(unpacked);
    }
    let depends = output_of(Command::new("apt-cache").args(["depends", "linux-image-amd64"]))?;
    let mut words = depends.split_whitespace().skip(1);
    let package = words.find(|word| word.starts_with("linux-image-"));
    let package = package.context("apt knows no kernel; run `apt-get update`")?;

    let download = tempfile::tempdir_in(folder)?;
    let mut apt = Command::new("apt-get");
    output_of(apt.current_dir(&download).args(["download", package]))?;
    let file = find(download.path(), "*.deb")?;
    let partial = download.path().join("kernel");
    output_of(Command::new("dpkg").arg("-x").args([&file, &partial]))?;
    fs::rename(partial, &unpacked)?;
    Ok(unpacked)
}

/// Builds the image in `folder`. `programs` go on the guests' PATH, without their symbols.
pub(super) fn build(kernel: &Path, programs: &[PathBuf], folder: &Path) -> Result<Image> {
    let root = folder.join("root");
    for empty in ["dev", "proc", "sys", "tmp", "usr/local/bin"] {
        fs::create_dir_all(root.join(empty))?;
    }
    for (name, text) in TEXT_FILES {
        let path = root.join(name);
        fs::create_dir_all(path.parent().unwrap_or(&root))?;
        fs::write(path, text)?;
    }
    fs::set_permissions(root.join("init"), fs::Permissions::from_mode(0o755))?;
    copy(Path::new("/bin/busybox"), &root.join("bin/busybox"))?;
    copy_modules(kernel, &root.join("modules"))?;

    for program in programs.iter().cloned().chain(TOOLS.map(PathBuf::from)) {
        let name = program.file_name().unwrap_or_default();
        let stripped = root.join("usr/local/bin").join(name);
        output_of(Command::new("strip").arg("-o").args([&stripped, &program]))?;
        copy_libraries_of(&program, &root)?;
    }
    let provider = find(&Path::new(LIBRARIES).join("libibverbs"), "librxe-*.so")?;
    copy(&provider, &root.join(provider.strip_prefix("/")?))?;
    // libibverbs is one of these.
    copy_libraries_of(&provider, &root)?;

    let pack = "find . | cpio --quiet --create --format=newc --owner=0:0 > ../initramfs";
    output_of(Command::new("sh").current_dir(&root).args(["-c", pack]))?;
    Ok(Image {
        kernel: find(&kernel.join("boot"), "vmlinuz-*")?,
        initramfs: folder.join("initramfs"),
    })
}

fn copy_modules(kernel: &Path, folder: &Path) -> Result<()> {
    let built_in = fs::read_to_string(find(kernel, "modules.builtin")?)?;
    for (place, module) in MODULES.iter().enumerate() {
        if !built_in.contains(&format!("/{module}.ko")) {
            let file = find(kernel, &format!("{module}.ko*"))?;
            copy(&file, &folder.join(format!("{place:02}-{module}.ko")))?;
        }
    }
    Ok(())
}

fn copy_libraries_of(program: &Path, root: &Path) -> Result<()> {
    let listed = output_of(Command::new("ldd").arg(program))?;
    for word in listed.split_whitespace() {
        if let Some(relative) = word.strip_prefix('/') {
            copy(Path::new(word), &root.join(relative))?;
        }
    }
    Ok(())
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to.parent().unwrap_or(to))?;
    fs::copy(from, to).with_context(|| format!("cannot copy {}", from.display()))?;
    Ok(())
}

/// A file under `folder` whose name fits the pattern.
fn find(folder: &Path, pattern: &str) -> Result<PathBuf> {
    let found = output_of(Command::new("find").arg(folder).args(["-name", pattern]))?;
    let first = found.lines().next().map(PathBuf::from);
    first.with_context(|| format!("there is no {pattern} in {}", folder.display()))
}
