//! Turns a kernel's statements into operations on slots, checking every operand's width.

use std::collections::HashMap;

use crate::arithmetic::{Arithmetic, arithmetic, comparison};
use crate::parse::{ParseError, at};
use crate::program::{Access, Flag, Input, Instruction, Kernel, Operation, Slot};

use crate::tensor::Mma;

const PREDICATE: u32 = 1;
const SHUFFLE_SYNC_SINCE: u32 = 60;

pub struct Decoder<'a> {
    pub kernel: Kernel,
    version: u32,
    target: u32,
    /// For each prefix, how many registers there are and how wide.
    declared: HashMap<&'a str, (usize, u32)>,
    registers: HashMap<&'a str, usize>,
    inputs: HashMap<Input, Slot>,
    parameters: Vec<&'a str>,
    shared: HashMap<&'a str, u64>,
    labels: HashMap<&'a str, usize>,
}

/// Splits at commas outside braces.
fn operands(text: &str) -> Vec<&str> {
    let mut inside = false;
    let separates = move |c: char| {
        inside = c == '{' || (inside && c != '}');
        c == ',' && !inside
    };
    text.split(separates)
        .map(str::trim)
        .filter(|operand| !operand.is_empty())
        .collect()
}

fn immediate(text: &str) -> Option<u64> {
    match text.strip_prefix("0f").or(text.strip_prefix("0x")) {
        Some(hex) => u64::from_str_radix(hex, 16).ok(),
        None => text
            .parse::<i64>()
            .map(|value| value as u64)
            .or(text.parse())
            .ok(),
    }
}

fn special(name: &str) -> Option<Input> {
    let Some((name, axis)) = name.split_once('.') else {
        return (name == "%smid").then_some(Input::SmId);
    };
    let axis = ["x", "y", "z"].iter().position(|&known| known == axis)?;
    match name {
        "%tid" => Some(Input::ThreadId(axis)),
        "%ntid" => Some(Input::BlockSize(axis)),
        "%ctaid" => Some(Input::BlockId(axis)),
        "%nctaid" => Some(Input::GridSize(axis)),
        _ => None,
    }
}

fn width_of(kind: &str) -> Option<u32> {
    match kind {
        "u32" | "s32" | "b32" | "f32" => Some(32),
        "u64" | "s64" | "b64" => Some(64),
        _ => None,
    }
}

impl<'a> Decoder<'a> {
    pub fn new(name: &str, version: u32, target: u32) -> Self {
        Self {
            kernel: Kernel {
                name: name.into(),
                ..Kernel::default()
            },
            version,
            target,
            declared: HashMap::new(),
            registers: HashMap::new(),
            inputs: HashMap::new(),
            parameters: Vec::new(),
            shared: HashMap::new(),
            labels: HashMap::new(),
        }
    }

    pub fn parameter(&mut self, name: &'a str, bytes: usize) {
        self.parameters.push(name);
        self.kernel.parameter_bytes.push(bytes);
    }

    pub fn registers(&mut self, prefix: &'a str, count: usize, bits: u32) {
        self.declared.insert(prefix, (count, bits));
    }

    pub fn shared(&mut self, name: &'a str, alignment: usize, bytes: usize) {
        let start = self.kernel.shared_bytes.next_multiple_of(alignment);
        self.shared.insert(name, start as u64);
        self.kernel.shared_bytes = start + bytes;
    }

    pub fn label(&mut self, name: &'a str, address: usize) -> Result<(), String> {
        self.labels
            .insert(name, address)
            .map_or(Ok(()), |_| Err(format!("{name} is defined twice")))
    }

    pub fn finish(mut self, statements: &[(usize, &'a str)]) -> Result<Kernel, ParseError> {
        for &(line, text) in statements {
            let (guard, operation) = at(line, self.statement(text))?;
            self.kernel.code.push(Instruction {
                line,
                guard,
                operation,
            });
        }
        self.kernel.code.push(Instruction {
            line: 0,
            guard: None,
            operation: Operation::Return,
        });
        Ok(self.kernel)
    }

    fn statement(&mut self, text: &'a str) -> Result<(Option<(Flag, bool)>, Operation), String> {
        let first_word = |text: &'a str| text.split_once(char::is_whitespace).unwrap_or((text, ""));
        let (guard, text) = match text.strip_prefix('@').map(first_word) {
            Some((name, rest)) => {
                let flag = self.register(name.trim_start_matches('!'), PREDICATE)?;
                (Some((flag, !name.starts_with('!'))), rest.trim())
            }
            None => (None, text),
        };
        let (opcode, rest) = first_word(text);
        let operation = self.operation(opcode, &operands(rest))?;
        if guard.is_some() && operation.needs_whole_warp() {
            return Err(format!("{opcode} under a predicate is not simulated"));
        }
        Ok((guard, operation))
    }

    fn operation(&mut self, opcode: &str, operands: &[&'a str]) -> Result<Operation, String> {
        let unknown = || {
            format!(
                "unknown instruction, or wrong operands: {opcode} {}",
                operands.join(", ")
            )
        };
        if let ("bfi.b32", [to, field, base, start, length]) = (opcode, operands) {
            let (start, length) = immediate(start)
                .zip(immediate(length))
                .ok_or_else(unknown)?;
            let place = self.input(Input::Constant(start & 255 | (length & 255) << 8));
            let from = [self.value(field, 32)?, self.value(base, 32)?, place];
            return self.compute(arithmetic(opcode).ok_or_else(unknown)?, to, from);
        }
        if let Some(found) = arithmetic(opcode).filter(|found| found.widths.len() == operands.len())
        {
            let mut from = [0; 3];
            for (slot, (operand, &width)) in from
                .iter_mut()
                .zip(operands.iter().zip(found.widths).skip(1))
            {
                *slot = self.value(operand, width)?;
            }
            return self.compute(found, operands[0], from);
        }
        if let (Some((function, width)), [to, left, right]) = (comparison(opcode), operands) {
            let from = [self.value(left, width)?, self.value(right, width)?];
            return Ok(Operation::Compare {
                function,
                to: self.register(to, PREDICATE)?,
                from,
            });
        }
        let parts: Vec<_> = opcode.split('.').collect();
        let width = parts
            .last()
            .and_then(|kind| width_of(kind))
            .ok_or_else(unknown);
        Ok(match (&parts[..], operands) {
            ([name @ ("and" | "or"), "pred"], [to, left, right]) => Operation::Logic {
                function: if *name == "and" {
                    |a, b| a & b
                } else {
                    |a, b| a | b
                },
                to: self.register(to, PREDICATE)?,
                from: [
                    self.register(left, PREDICATE)?,
                    self.register(right, PREDICATE)?,
                ],
            },
            (["selp", _], [to, yes, no, flag]) => {
                let width = width?;
                let from = [self.value(yes, width)?, self.value(no, width)?];
                Operation::Select {
                    to: self.register(to, width)?,
                    from,
                    flag: self.register(flag, PREDICATE)?,
                }
            }
            (["ld", "param", _], [to, name]) => {
                let width = width?;
                let name = name.trim_matches(['[', ']']);
                let index = self.parameters.iter().position(|&known| known == name);
                let index =
                    index.filter(|&index| 8 * self.kernel.parameter_bytes[index] == width as usize);
                let slot = self.input(Input::Parameter(
                    index.ok_or(format!("no {width}-bit parameter {name}"))?,
                ));
                self.compute(
                    arithmetic(&format!("mov.b{width}")).ok_or_else(unknown)?,
                    to,
                    [slot; 3],
                )?
            }
            (["ld", space, modifiers @ .., kind], [to, address]) => {
                let vector = match (*space, modifiers) {
                    ("global", ["cg" | "nc", vector @ ..]) => vector,
                    _ => modifiers,
                };
                let register = if *kind == "u32" {
                    Self::register_or_wider
                } else {
                    Self::register
                };
                Operation::Load(self.access(space, vector, width?, address, to, register)?)
            }
            (["st", space, vector @ .., _], [address, values]) => Operation::Store(self.access(
                space,
                vector,
                width?,
                address,
                values,
                Self::value,
            )?),
            (["atom", space, name, kind], [to, address, value]) => {
                let function = match (*name, *kind) {
                    ("add", "u32" | "u64") => u64::wrapping_add,
                    ("max", "u32") => u64::max,
                    ("xor", "b32") => std::ops::BitXor::bitxor,
                    _ => return Err(unknown()),
                };
                let width = width?;
                let access = self.access(space, &[], width, address, value, Self::value)?;
                Operation::Atomic {
                    function,
                    to: self.register(to, width)?,
                    access,
                }
            }
            (["shfl", "sync", ..], _) if self.version < SHUFFLE_SYNC_SINCE => {
                return Err("shfl.sync needs PTX 6.0".into());
            }
            (["shfl", "sync", "bfly", "b32"], [to, value, distance, "31", "-1"]) => {
                Operation::Butterfly {
                    to: self.register(to, 32)?,
                    value: self.value(value, 32)?,
                    distance: self.value(distance, 32)?,
                }
            }
            (["mma", "sync", "aligned", name @ ..], [_, _, _, _]) => {
                let (mut mma, target, version) = Mma::named(&name.join(".")).ok_or_else(unknown)?;
                if self.target < target || self.version < version {
                    return Err(format!(
                        "{opcode} needs sm_{target} and PTX {}.{}",
                        version / 10,
                        version % 10
                    ));
                }
                for (operand, size) in mma.sizes().into_iter().enumerate() {
                    let names = self::operands(operands[operand].trim_matches(['{', '}']));
                    if names.len() != size {
                        return Err(unknown());
                    }
                    for (index, name) in names.into_iter().enumerate() {
                        mma.registers[operand][index] = self.register(name, mma.register_bits())?;
                    }
                }
                Operation::Mma(Box::new(mma))
            }
            (["bra"] | ["bra", "uni"], [label]) => {
                Operation::Branch(*self.labels.get(label).ok_or(format!("no label {label}"))?)
            }
            (["bar", "sync"], ["0"]) => Operation::Barrier,
            (["ret"], []) => Operation::Return,
            _ => return Err(unknown()),
        })
    }

    fn compute(
        &mut self,
        found: Arithmetic,
        to: &'a str,
        from: [Slot; 3],
    ) -> Result<Operation, String> {
        Ok(Operation::Compute {
            function: found.function,
            unit: found.unit,
            to: self.register(to, found.widths[0])?,
            from,
        })
    }

    fn access(
        &mut self,
        space: &str,
        vector: &[&str],
        width: u32,
        address: &'a str,
        values: &'a str,
        operand: fn(&mut Self, &'a str, u32) -> Result<Slot, String>,
    ) -> Result<Access, String> {
        let elements = match (space, vector, width) {
            ("global" | "shared", [], _) => 1,
            ("global" | "shared", ["v2"], _) => 2,
            ("global" | "shared", ["v4"], 32) => 4,
            _ => return Err(format!("unknown kind of access: {space} {vector:?}")),
        };
        let names = operands(values.trim_matches(['{', '}']));
        if names.len() != elements {
            return Err(format!("expected {elements} values in {values}"));
        }
        let mut values = [0; 4];
        for (slot, name) in values.iter_mut().zip(names) {
            *slot = operand(self, name, width)?;
        }
        let inner = address
            .strip_prefix('[')
            .and_then(|rest| rest.strip_suffix(']'))
            .ok_or("expected [address]")?;
        let (base, offset) = inner.split_once('+').unwrap_or((inner, "0"));
        let base = self.value(base, 64)?;
        let offset = immediate(offset).ok_or("a wrong offset")?;
        Ok(Access {
            shared: space == "shared",
            base,
            offset,
            element_bytes: width as usize / 8,
            elements,
            values,
        })
    }

    fn register(&mut self, name: &'a str, width: u32) -> Result<usize, String> {
        let (prefix, number) =
            name.split_at(name.trim_end_matches(|c: char| c.is_ascii_digit()).len());
        let declared = self
            .declared
            .get(prefix)
            .filter(|(count, _)| number.parse().is_ok_and(|n: usize| n < *count));
        if declared.is_none_or(|&(_, bits)| bits != width) {
            return Err(format!("{name} is not a declared {width}-bit register"));
        }
        let next = if width == PREDICATE {
            &mut self.kernel.flags
        } else {
            &mut self.kernel.slots
        };
        Ok(*self
            .registers
            .entry(name)
            .or_insert_with(|| std::mem::replace(next, *next + 1)))
    }

    /// An unsigned load may zero-extend into a wider register.
    fn register_or_wider(&mut self, name: &'a str, width: u32) -> Result<usize, String> {
        self.register(name, width)
            .or_else(|_| self.register(name, 64))
    }

    fn value(&mut self, text: &'a str, width: u32) -> Result<Slot, String> {
        let constant = self.shared.get(text).copied().or(immediate(text));
        match constant
            .map(|value| Input::Constant(value & !0 >> (64 - width)))
            .or(special(text).filter(|_| width == 32))
        {
            Some(input) => Ok(self.input(input)),
            None => self.register(text, width),
        }
    }

    fn input(&mut self, input: Input) -> Slot {
        *self.inputs.entry(input).or_insert_with(|| {
            self.kernel.inputs.push((self.kernel.slots, input));
            self.kernel.slots += 1;
            self.kernel.slots - 1
        })
    }
}
