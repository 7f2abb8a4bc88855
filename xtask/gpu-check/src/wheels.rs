//! Finds the cuBLAS that came with a Python package, which is the only one on many machines.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::runner::{BRIEF_STEP, Runner};

/// Where cuBLAS lies below a folder of packages, for CUDA 13 and for earlier versions.
const WHEEL_FOLDERS: [&str; 2] = ["nvidia/cu13/lib", "nvidia/cublas/lib"];

/// The folders on Python's path that may hold cuBLAS. With no Python there are none.
pub fn cublas_folders(runner: &Runner) -> Vec<PathBuf> {
    let mut python = Command::new("python3");
    python.args(["-c", r"import sys; print(*sys.path, sep='\n')"]);
    let package_folders = runner
        .run("python-path.txt", python, BRIEF_STEP)
        .unwrap_or_default()
        .stdout;
    let candidates = package_folders
        .lines()
        .flat_map(|folder| WHEEL_FOLDERS.map(|below| Path::new(folder).join(below)));
    candidates
        .filter(|folder| folder.is_absolute() && folder.is_dir())
        .collect()
}
