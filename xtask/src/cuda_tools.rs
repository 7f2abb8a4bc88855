//! The three CUDA tools that the PTX chore needs, from NVIDIA's Python wheels.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

/// NVRTC stays at 11.8 because CUDA 13 cannot target Maxwell; ptxas 12.9 knows both sm_50 and
/// sm_120.
const WHEELS: [&str; 3] = [
    "nvidia-cuda-nvrtc-cu11==11.8.89",
    "nvidia-cuda-nvcc-cu12==12.9.86",
    "nvidia-cuda-nvdisasm==13.5.76",
];

/// Where the tools have been installed.
pub struct CudaTools {
    /// The folder of NVRTC, the library that compiles CUDA C to PTX.
    pub nvrtc_folder: PathBuf,
    /// The assembler, which turns PTX into machine code.
    pub ptxas: PathBuf,
    /// The disassembler, which lists machine code.
    pub nvdisasm: PathBuf,
}

impl CudaTools {
    /// Installs the tools below the target folder with pip, unless these versions are there
    /// already.
    pub fn install() -> Result<Self> {
        let folder = crate::target_dir().join("cuda-tools");
        let receipt = folder.join("installed");
        let wanted = WHEELS.join("\n");
        if fs::read_to_string(&receipt).ok().as_ref() != Some(&wanted) {
            eprintln!("Installing {} into {}", WHEELS.join(", "), folder.display());
            let pip = [
                "-m",
                "pip",
                "install",
                "--quiet",
                "--no-deps",
                "--upgrade",
                "--target",
            ];
            crate::output_of(Command::new("python3").args(pip).arg(&folder).args(WHEELS))
                .context("this chore needs python3 with pip, to fetch the CUDA compiler")?;
            fs::write(receipt, wanted)?;
        }
        Ok(Self {
            nvrtc_folder: folder.join("nvidia/cuda_nvrtc/lib"),
            ptxas: folder.join("nvidia/cuda_nvcc/bin/ptxas"),
            nvdisasm: folder.join("nvidia/cu13/bin/nvdisasm"),
        })
    }
}
