//! Reads the `//@` comments of a `.cu` file, which say how to compile it and what to check in its
//! machine code.
//!
//! ```text
//! //@ target: 80              the oldest compute capability that runs it (default 50)
//! //@ ptx-version: 7.0        the oldest PTX version that has its instructions (default 6.0)
//! //@ assemble-for: 89 120    the cards to check it for (default: all from the target on)
//! //@ loop a b: 4 LDG.128, 8 FFMA    one loop of kernel a, and one of b, has at least these
//! //@ loop c: none            kernel c has no loop to check
//! ```

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result, bail, ensure};

/// Maxwell, the oldest card that fleetctl supports.
const DEFAULT_TARGET: u32 = 50;
/// Driver 470 accepts this version.
const DEFAULT_PTX_VERSION: &str = "6.0";
/// One compute capability of each generation whose machine code differs.
const GENERATIONS: [u32; 7] = [50, 61, 75, 80, 90, 100, 120];

/// What the comments of one `.cu` file ask for.
pub struct Directives {
    /// The oldest compute capability that runs the module, where 86 means 8.6.
    pub target: u32,
    /// The version that its PTX is stamped with.
    pub ptx_version: String,
    /// The compute capabilities that its machine code is checked for.
    pub assemble_for: Vec<u32>,
    /// For each kernel, the instructions that one of its loops must hold.
    pub loops: BTreeMap<String, Vec<Required>>,
}

/// A machine instruction that a loop must hold.
#[derive(Clone)]
pub struct Required {
    /// The least number of them.
    pub count: usize,
    /// The opcode and any modifiers that it must carry, such as `LDG.128`.
    pub opcode: String,
}

impl fmt::Display for Required {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} {}", self.count, self.opcode)
    }
}

impl Directives {
    /// Reads the directives in the text of a `.cu` file.
    pub fn parse(source: &str) -> Result<Self> {
        let mut directives = Self {
            target: DEFAULT_TARGET,
            ptx_version: DEFAULT_PTX_VERSION.into(),
            assemble_for: Vec::new(),
            loops: BTreeMap::new(),
        };
        for (number, line) in (1..).zip(source.lines()) {
            if let Some(directive) = line.trim_start().strip_prefix("//@") {
                directives
                    .apply(directive)
                    .with_context(|| format!("line {number}: {line}"))?;
            }
        }
        if directives.assemble_for.is_empty() {
            let later = GENERATIONS
                .into_iter()
                .filter(|&card| card > directives.target);
            directives.assemble_for = [directives.target].into_iter().chain(later).collect();
        }
        Ok(directives)
    }

    fn apply(&mut self, directive: &str) -> Result<()> {
        let (key, value) = directive.split_once(':').context("it lacks a colon")?;
        let key: Vec<&str> = key.split_whitespace().collect();
        let value = value.trim();
        match key[..] {
            ["target"] => self.target = value.parse()?,
            ["ptx-version"] => self.ptx_version = value.into(),
            ["assemble-for"] => {
                for card in value.split_whitespace() {
                    self.assemble_for.push(card.parse()?);
                }
            }
            ["loop", ref kernels @ ..] if !kernels.is_empty() => {
                let required = parse_required(value)?;
                for &kernel in kernels {
                    let earlier = self.loops.insert(kernel.into(), required.clone());
                    ensure!(earlier.is_none(), "{kernel} has a directive already");
                }
            }
            _ => bail!("the directives are target, ptx-version, assemble-for and loop KERNEL"),
        }
        Ok(())
    }
}

fn parse_required(list: &str) -> Result<Vec<Required>> {
    if list == "none" {
        return Ok(Vec::new());
    }
    let mut required = Vec::new();
    for item in list.split(',') {
        let (count, opcode) = item
            .trim()
            .split_once(' ')
            .context("give a count and an opcode, such as `4 FFMA`, or else `none`")?;
        required.push(Required {
            count: count.parse()?,
            opcode: opcode.trim().into(),
        });
    }
    Ok(required)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_module_is_checked_from_its_target_on_unless_it_says_otherwise() {
        let cards = |source| Directives::parse(source).unwrap().assemble_for;
        assert_eq!(cards("// no directive"), GENERATIONS);
        assert_eq!(cards("//@ target: 80"), [80, 90, 100, 120]);
        assert_eq!(cards("//@ target: 89\n//@ assemble-for: 89 120"), [89, 120]);
    }

    #[test]
    fn a_mistyped_directive_is_refused() {
        let mistakes = [
            "//@ targte: 80",
            "//@ target 80",
            "//@ loop: none",
            "//@ loop a:",
            "//@ loop a: FFMA",
            "//@ loop a a: 1 FFMA",
        ];
        for source in mistakes {
            assert!(Directives::parse(source).is_err(), "{source}");
        }
    }
}
