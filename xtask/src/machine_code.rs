//! Checks what ptxas makes of the PTX: an optimiser that drops a check leaves a test that cannot fail.

use std::collections::HashMap;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use crate::cuda_tools::CudaTools;

const TARGETS: [u32; 7] = [50, 61, 75, 80, 90, 100, 120];
/// nvdisasm 13 reads nothing older.
const OLDEST_DISASSEMBLED: u32 = 75;

/// An opcode, the modifiers it must carry, and how many such instructions there must be.
type Need = (&'static str, &'static [&'static str], usize);

/// What one loop of each kernel must hold. Kernels with no loop are listed with nothing.
fn needs(kernel: &str) -> Result<&'static [Need]> {
    const WIDE: &[&str] = &["128"];
    // The three sorts of input to a tensor vote have one loop.
    Ok(
        match kernel
            .trim_end_matches("_entropy")
            .trim_end_matches("_ranges")
        {
            "memory_write" => &[("STG", WIDE, 4)],
            "memory_check" => &[("LDG", WIDE, 4), ("ISETP", &[], 8), ("ATOMG", &["ADD"], 8)],
            "memory_check_write" => &[
                ("LDG", WIDE, 4),
                ("STG", WIDE, 4),
                ("ISETP", &[], 8),
                ("ATOMG", &["ADD"], 8),
            ],
            "matmul_product" => &[("LDG", WIDE, 2), ("LDS", WIDE, 32), ("FFMA", &[], 512)],
            "matmul_check" => &[
                ("LDG", WIDE, 1),
                ("STG", WIDE, 1),
                ("F2I", &[], 4),
                ("ISETP", &[], 4),
            ],
            "vote_fp32" => &[("FFMA", &[], 1), ("FMUL", &[], 1), ("FADD", &[], 1)],
            "vote_fused" => &[("FFMA", &[], 32)],
            "vote_fp64" => &[("DFMA", &[], 1), ("DMUL", &[], 1), ("DADD", &[], 1)],
            "ranges_fp32" => &[("FFMA", &[], 5), ("FMUL", &[], 5), ("FADD", &[], 5)],
            "ranges_fp64" => &[("DFMA", &[], 5), ("DMUL", &[], 5), ("DADD", &[], 5)],
            "vote_int" => &[("IMAD", &[], 2), ("POPC", &[], 1), ("SHF", &[], 2)],
            "vote_special" => &[("MUFU", &[], 6)],
            "vote_shared" => &[("STS", WIDE, 1), ("LDS", WIDE, 1)],
            "vote_atomics" => &[("ATOMS", &[], 4), ("ATOMG", &[], 1)],
            "tensor_fp16" | "tensor_bf16" | "tensor_tf32" => &[("HMMA", &[], 8)],
            "tensor_int8" => &[("IMMA", &[], 8)],
            "tensor_fp64" => &[("DMMA", &[], 8)],
            "tensor_fp8" => &[("QMMA", &[], 8)],
            "matmul_inputs" | "matmul_inputs_bf16" | "matmul_inputs_fp8" | "nothing" => &[],
            "squares" | "squares_unguarded" | "fill" => &[],
            _ => bail!("say in xtask/src/machine_code.rs what the loop of {kernel} must hold"),
        },
    )
}

pub fn inspect(tools: &CudaTools, ptx: &Path, oldest: u32) -> Result<()> {
    let targets = match oldest {
        // Volta's and Turing's tensor modules are for those cards alone.
        70 | 75 => vec![oldest],
        // Only these have an instruction for fp8.
        89 => vec![89, 120],
        _ => TARGETS.into_iter().filter(|&it| it >= oldest).collect(),
    };
    let cubin = crate::target_dir().join("inspected.cubin");
    for &target in &targets {
        let mut ptxas = Command::new(&tools.ptxas);
        ptxas.args([
            "--warn-on-spills",
            "--warn-on-local-memory-usage",
            "--warning-as-error",
        ]);
        crate::output_of(
            ptxas
                .arg(format!("--gpu-name=sm_{target}"))
                .arg("-o")
                .arg(&cubin)
                .arg(ptx),
        )?;
        if target >= OLDEST_DISASSEMBLED {
            let listing = crate::output_of(
                Command::new(&tools.nvdisasm)
                    .arg("--print-code")
                    .arg(&cubin),
            )?;
            check_listing(&listing)
                .with_context(|| format!("{} for sm_{target}", ptx.display()))?;
        }
    }
    println!(
        "{}: assembles with no spills for {targets:?}, and its loops are intact",
        ptx.display()
    );
    Ok(())
}

fn check_listing(listing: &str) -> Result<()> {
    let kernels: Vec<_> = listing
        .split("\n.text.")
        .skip(1)
        .filter_map(|text| text.split_once(':'))
        .collect();
    ensure!(!kernels.is_empty(), "nvdisasm listed no kernel");
    for (kernel, code) in kernels {
        let needs = needs(kernel)?;
        let intact = |body: &Vec<&str>| needs.iter().all(|need| count(body, need) >= need.2);
        ensure!(
            needs.is_empty() || loops(code).iter().any(intact),
            "no loop of {kernel} holds {needs:?}"
        );
    }
    Ok(())
}

fn count(opcodes: &[&str], (name, modifiers, _): &Need) -> usize {
    let has = |opcode: &str, part: &str| opcode.split('.').any(|found| found == part);
    opcodes
        .iter()
        .filter(|opcode| has(opcode, name) && modifiers.iter().all(|part| has(opcode, part)))
        .count()
}

/// The opcodes between each backward branch and its label.
fn loops(code: &str) -> Vec<Vec<&str>> {
    let mut opcodes = Vec::new();
    let mut labels = HashMap::new();
    let mut loops = Vec::new();
    for line in code.lines() {
        if let Some(label) = line.strip_suffix(':') {
            labels.insert(label, opcodes.len());
        } else if let Some((_, instruction)) = line.split_once("*/") {
            let opcode = instruction
                .split_whitespace()
                .find(|word| !word.starts_with('@'))
                .unwrap_or("");
            opcodes.push(opcode);
            let target = instruction
                .split(['(', ')'])
                .nth(1)
                .and_then(|label| labels.get(label));
            if let (true, Some(&start)) = (opcode.starts_with("BRA"), target) {
                loops.push(opcodes[start..].to_vec());
            }
        }
    }
    loops
}

#[cfg(test)]
mod tests {
    use super::check_listing;

    fn listing(before: &str, inside: &str) -> String {
        let lines = |opcodes: &str| {
            opcodes
                .split(' ')
                .map(|op| format!("/*0*/ {op} R0 ;\n"))
                .collect::<String>()
        };
        format!(
            "\n.text.vote_fp32:\n{}.L_x_0:\n{}/*0*/ @P0 BRA `(.L_x_0) ;\n",
            lines(before),
            lines(inside)
        )
    }

    #[test]
    fn work_hoisted_out_of_its_loop_is_refused() {
        assert!(check_listing(&listing("MOV", "FFMA FMUL FADD")).is_ok());
        assert!(check_listing(&listing("FFMA", "FMUL FADD")).is_err());
        assert!(check_listing("").is_err());
    }
}
