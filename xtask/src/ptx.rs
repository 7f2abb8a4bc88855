//! Compiles the CUDA sources to the PTX that ships.

use std::fs;

use anyhow::{Result, ensure};

use crate::cuda_tools::CudaTools;
use crate::machine_code;
use crate::nvrtc::Nvrtc;

/// Each module's folder, name, oldest card, and the oldest PTX version that has its instructions.
const MODULES: [(&str, &str, u32, &str); 9] = [
    ("stress-kernels", "matmul", 50, "6.0"),
    ("stress-kernels", "memory", 50, "6.0"),
    ("stress-kernels", "vote", 50, "6.0"),
    ("stress-kernels", "ranges", 50, "6.0"),
    ("stress-kernels", "tensor_volta", 70, "6.4"),
    ("stress-kernels", "tensor_turing", 75, "6.5"),
    ("stress-kernels", "tensor_ampere", 80, "7.0"),
    ("stress-kernels", "tensor_fp8", 89, "8.4"),
    ("examples", "examples", 50, "6.0"),
];
/// NVRTC stamps its own version, which driver 470 refuses. ptxas checks the features against the one above.
const COMPILER_STAMP: &str = "\n.version 7.8\n";

pub fn regenerate(check_only: bool) -> Result<()> {
    let tools = CudaTools::install()?;
    let nvrtc = Nvrtc::load(&tools.nvrtc_folder)?;
    for (folder, module, target, version) in MODULES {
        let kernels = crate::workspace_root().join(folder);
        let sources = kernels.join("cuda");
        let options = [
            format!("--gpu-architecture=compute_{target}"),
            format!("--include-path={}", sources.display()),
        ];
        let name = format!("{module}.cu");
        let ptx = nvrtc.compile(&name, &fs::read_to_string(sources.join(&name))?, &options)?;
        ensure!(
            ptx.contains(COMPILER_STAMP),
            "NVRTC did not stamp {name} with{COMPILER_STAMP}"
        );
        let ptx = format!(
            "{}\n",
            ptx.replace(COMPILER_STAMP, &format!("\n.version {version}\n"))
                .trim_end()
        );
        let path = kernels.join(format!("ptx/{module}.ptx"));
        if check_only {
            let current = fs::read_to_string(&path).is_ok_and(|committed| committed == ptx);
            ensure!(
                current,
                "{} is out of date: run `cargo xtask ptx`",
                path.display()
            );
        } else {
            fs::write(&path, ptx)?;
        }
        machine_code::inspect(&tools, &path, target)?;
    }
    Ok(())
}
