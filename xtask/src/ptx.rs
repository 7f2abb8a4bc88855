//! Compiles the CUDA sources to the PTX that ships.

use std::fs;

use anyhow::{Result, ensure};

use crate::cuda_tools::CudaTools;
use crate::machine_code;
use crate::nvrtc::Nvrtc;

const MODULES: [(&str, &str); 4] = [
    ("stress-kernels", "matmul"),
    ("stress-kernels", "memory"),
    ("stress-kernels", "vote"),
    ("examples", "examples"),
];
/// NVRTC stamps its own version, which driver 470 refuses. ptxas checks the features against this one.
const COMPILER_STAMP: &str = "\n.version 7.8\n";
const SHIPPED_STAMP: &str = "\n.version 6.0\n";

pub fn regenerate(check_only: bool) -> Result<()> {
    let tools = CudaTools::install()?;
    let nvrtc = Nvrtc::load(&tools.nvrtc_folder)?;
    for (folder, module) in MODULES {
        let kernels = crate::workspace_root().join(folder);
        let sources = kernels.join("cuda");
        let options =
            ["--gpu-architecture=compute_50".to_owned(), format!("--include-path={}", sources.display())];
        let name = format!("{module}.cu");
        let ptx = nvrtc.compile(&name, &fs::read_to_string(sources.join(&name))?, &options)?;
        ensure!(ptx.contains(COMPILER_STAMP), "NVRTC did not stamp {name} with{COMPILER_STAMP}");
        let ptx = format!("{}\n", ptx.replace(COMPILER_STAMP, SHIPPED_STAMP).trim_end());
        let path = kernels.join(format!("ptx/{module}.ptx"));
        if check_only {
            let current = fs::read_to_string(&path).is_ok_and(|committed| committed == ptx);
            ensure!(current, "{} is out of date: run `cargo xtask ptx`", path.display());
        } else {
            fs::write(&path, ptx)?;
        }
        machine_code::inspect(&tools, &path)?;
    }
    Ok(())
}
