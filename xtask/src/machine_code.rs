//! Checks what ptxas makes of the PTX, because an optimiser that drops a check leaves a test that
//! cannot fail.
//!
//! What each kernel's loop must hold is written in its `.cu` file. `directives.rs` reads that.

use std::collections::HashMap;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use crate::cuda_tools::CudaTools;
use crate::directives::{Directives, Required};

/// nvdisasm 13 reads machine code for no older compute capability.
const OLDEST_DISASSEMBLED: u32 = 75;

/// Assembles a module for each of its cards, and checks the loops where nvdisasm can read them.
pub fn inspect(tools: &CudaTools, ptx: &Path, directives: &Directives) -> Result<()> {
    let cubin = crate::target_dir().join("inspected.cubin");
    let targets = &directives.assemble_for;
    for &target in targets {
        assemble(tools, ptx, target, &cubin)?;
        if target >= OLDEST_DISASSEMBLED {
            let mut nvdisasm = Command::new(&tools.nvdisasm);
            let listing = crate::output_of(nvdisasm.arg("--print-code").arg(&cubin))?;
            check_listing(&listing, directives).with_context(|| format!("for sm_{target}"))?;
        }
    }
    println!(
        "{}: assembles with no spills for {targets:?}, and its loops are intact",
        ptx.display()
    );
    Ok(())
}

/// Fails if a kernel spills registers, which would put its values in the memory under test.
fn assemble(tools: &CudaTools, ptx: &Path, target: u32, cubin: &Path) -> Result<()> {
    let mut ptxas = Command::new(&tools.ptxas);
    ptxas.args([
        "--warn-on-spills",
        "--warn-on-local-memory-usage",
        "--warning-as-error",
    ]);
    ptxas.arg(format!("--gpu-name=sm_{target}"));
    ptxas.arg("-o").arg(cubin).arg(ptx);
    crate::output_of(&mut ptxas)?;
    Ok(())
}

fn check_listing(listing: &str, directives: &Directives) -> Result<()> {
    // Each kernel's code begins with a line `.text.NAME:`.
    let sections = listing.split("\n.text.").skip(1);
    let kernels: HashMap<&str, &str> = sections
        .filter_map(|section| section.split_once(':'))
        .collect();
    ensure!(!kernels.is_empty(), "nvdisasm listed no kernel");
    for (&kernel, code) in &kernels {
        let Some(required) = directives.loops.get(kernel) else {
            bail!(
                "say what the loop of {kernel} must hold, in a comment such as \
                 `//@ loop {kernel}: 4 FFMA, 1 LDG.128` or `//@ loop {kernel}: none`"
            );
        };
        let is_intact = |body: &Vec<&str>| required.iter().all(|wanted| holds(body, wanted));
        if !required.is_empty() && !loops(code).iter().any(is_intact) {
            let list: Vec<String> = required.iter().map(Required::to_string).collect();
            bail!("no loop of {kernel} holds {}", list.join(", "));
        }
    }
    for kernel in directives.loops.keys() {
        ensure!(
            kernels.contains_key(kernel.as_str()),
            "a `//@ loop` comment names {kernel}, which is not a kernel of this file"
        );
    }
    Ok(())
}

/// Whether enough of the opcodes have every part of the required one. `LDG.E.128` is a `LDG.128`.
fn holds(opcodes: &[&str], required: &Required) -> bool {
    let is_match = |opcode: &str| {
        let mut wanted_parts = required.opcode.split('.');
        wanted_parts.all(|wanted| opcode.split('.').any(|part| part == wanted))
    };
    opcodes.iter().filter(|opcode| is_match(opcode)).count() >= required.count
}

/// The opcodes of each loop, which is all that lies between a backward branch and its label.
fn loops(code: &str) -> Vec<Vec<&str>> {
    let mut opcodes = Vec::new();
    let mut labels = HashMap::new();
    let mut loops = Vec::new();
    for line in code.lines() {
        if let Some(label) = line.strip_suffix(':') {
            labels.insert(label, opcodes.len());
            continue;
        }
        // An instruction looks like: /*0040*/ @P0 BRA `(.L_x_0) ;
        let Some((_address, instruction)) = line.split_once("*/") else {
            continue;
        };
        let mut words = instruction.split_whitespace();
        let opcode = words.find(|word| !word.starts_with('@')).unwrap_or("");
        opcodes.push(opcode);
        if opcode.starts_with("BRA")
            && let Some(label) = instruction.split(['(', ')']).nth(1)
            && let Some(&start) = labels.get(label)
        {
            loops.push(opcodes[start..].to_vec());
        }
    }
    loops
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks a kernel `k` that has these opcodes before its loop and inside it.
    fn passes(source: &str, before: &str, inside: &str) -> bool {
        let lines = |opcodes: &str| -> String {
            opcodes
                .split(' ')
                .map(|opcode| format!("/*0*/ {opcode} R0 ;\n"))
                .collect()
        };
        let listing = format!(
            "\n.text.k:\n{}.L_x_0:\n{}/*0*/ @P0 BRA `(.L_x_0) ;\n",
            lines(before),
            lines(inside)
        );
        check_listing(&listing, &Directives::parse(source).unwrap()).is_ok()
    }

    #[test]
    fn work_hoisted_out_of_its_loop_is_refused() {
        let source = "//@ loop k: 1 FFMA, 1 FMUL, 1 FADD";
        assert!(passes(source, "MOV", "FFMA FMUL FADD"));
        assert!(!passes(source, "FFMA", "FMUL FADD"));
        assert!(check_listing("", &Directives::parse("").unwrap()).is_err());
    }

    #[test]
    fn modifiers_and_counts_must_be_met() {
        let source = "//@ loop k: 2 LDG.128";
        assert!(passes(source, "MOV", "LDG.E.128 LDG.E.128.STRONG"));
        assert!(!passes(source, "MOV", "LDG.E.128 LDG.E.64"));
    }

    #[test]
    fn every_kernel_has_a_directive_and_every_directive_a_kernel() {
        assert!(passes("//@ loop k: none", "MOV", "MOV"));
        assert!(!passes("", "MOV", "MOV"));
        assert!(!passes("//@ loop k other: none", "MOV", "MOV"));
    }
}
