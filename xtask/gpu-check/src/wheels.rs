//! Finds the cuBLAS and NCCL that came with Python packages. Many machines have no others.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::runner::{BRIEF_STEP, Runner};

/// Where each library lies below a folder of packages. cuBLAS moved with CUDA 13.
const WHEEL_FOLDERS: [(&str, &str); 3] = [
    ("cuBLAS", "nvidia/cu13/lib"),
    ("cuBLAS", "nvidia/cublas/lib"),
    ("NCCL", "nvidia/nccl/lib"),
];

/// The folders on Python's path that may hold a library, each with its name. With no Python there
/// are none.
pub fn folders(runner: &Runner) -> Vec<(&'static str, PathBuf)> {
    let mut python = Command::new("python3");
    python.args(["-c", r"import sys; print(*sys.path, sep='\n')"]);
    let package_folders = runner
        .run("python-path.txt", python, BRIEF_STEP)
        .unwrap_or_default()
        .stdout;
    let candidates = package_folders.lines().flat_map(|folder| {
        WHEEL_FOLDERS.map(|(name, below)| (name, Path::new(folder).join(below)))
    });
    candidates
        .filter(|(_, folder)| folder.is_absolute() && folder.is_dir())
        .collect()
}
