//! Compiles the CUDA sources to the PTX that ships.
//!
//! Every `NAME.cu` in a crate's `cuda` folder becomes `NAME.ptx` in its `ptx` folder.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::cuda_tools::CudaTools;
use crate::directives::Directives;
use crate::machine_code;
use crate::nvrtc::Nvrtc;

const CRATES_WITH_KERNELS: [&str; 2] = ["stress-kernels", "examples"];
/// NVRTC stamps the PTX with its own version, which driver 470 refuses. The stamp is lowered to the
/// one that the source asks for, and ptxas then checks that the code needs no newer.
const COMPILER_STAMP: &str = "\n.version 7.8\n";

/// Compiles every source and inspects its machine code. With `check_only` it writes nothing, and
/// fails if the committed PTX differs.
pub fn regenerate(check_only: bool) -> Result<()> {
    let tools = CudaTools::install()?;
    let nvrtc = Nvrtc::load(&tools.nvrtc_folder)?;
    for name in CRATES_WITH_KERNELS {
        let root = crate::workspace_root().join(name);
        let cuda_folder = root.join("cuda");
        for file_name in sources_in(&cuda_folder)? {
            let source_path = cuda_folder.join(&file_name);
            let source = fs::read_to_string(&source_path)?;
            let directives = Directives::parse(&source)
                .with_context(|| format!("in {}", source_path.display()))?;
            let ptx = compile(&nvrtc, &cuda_folder, &file_name, &source, &directives)?;

            let ptx_path = root.join("ptx").join(&file_name).with_extension("ptx");
            if check_only {
                let is_current =
                    fs::read_to_string(&ptx_path).is_ok_and(|committed| committed == ptx);
                ensure!(
                    is_current,
                    "{} is out of date: run `cargo xtask ptx`",
                    ptx_path.display()
                );
            } else {
                fs::write(&ptx_path, ptx)?;
            }
            machine_code::inspect(&tools, &ptx_path, &directives)
                .with_context(|| format!("in {}", source_path.display()))?;
        }
    }
    Ok(())
}

/// The names of the `.cu` files in a folder, in order.
fn sources_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder)? {
        let name = PathBuf::from(entry?.file_name());
        if name.extension().is_some_and(|extension| extension == "cu") {
            names.push(name);
        }
    }
    names.sort();
    Ok(names)
}

fn compile(
    nvrtc: &Nvrtc,
    folder: &Path,
    file_name: &Path,
    source: &str,
    directives: &Directives,
) -> Result<String> {
    let name = file_name.to_string_lossy();
    let options = [
        format!("--gpu-architecture=compute_{}", directives.target),
        format!("--include-path={}", folder.display()),
    ];
    let ptx = nvrtc.compile(&name, source, &options)?;
    ensure!(
        ptx.contains(COMPILER_STAMP),
        "NVRTC did not stamp {name} with{COMPILER_STAMP}"
    );
    let stamp = format!("\n.version {}\n", directives.ptx_version);
    let ptx = ptx.replace(COMPILER_STAMP, &stamp);
    Ok(format!("{}\n", ptx.trim_end()))
}
