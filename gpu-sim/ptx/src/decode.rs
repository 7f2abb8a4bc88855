//! Turns a kernel's statements into operations on slots, checking every operand's width.

use std::collections::HashMap;
use std::ops::{BitAnd, BitOr, BitXor};

use crate::arithmetic::{Arithmetic, arithmetic, comparison};
use crate::parse::{Line, ParseError};
use crate::program::{Access, Guard, Input, Instruction, Kernel, Operation, Slot};
use crate::tensor::Mma;

/// The width in bits of a predicate register.
pub const PREDICATE: u32 = 1;
const SHUFFLE_SYNC_SINCE: u32 = 60;

/// The registers that one `.reg` declares.
struct Declared {
    count: usize,
    bits: u32,
}

/// An instruction as it is written, without its guard.
struct Statement<'s, 'a> {
    opcode: &'s str,
    operands: &'s [&'a str],
}

impl Statement<'_, '_> {
    /// The reason for refusing it.
    fn unknown(&self) -> String {
        let operands = self.operands.join(", ");
        let opcode = self.opcode;
        format!("unknown instruction, or wrong operands: {opcode} {operands}")
    }

    /// The width in bits of the type that its opcode ends with.
    fn width(&self) -> Result<u32, String> {
        match self.opcode.rsplit('.').next() {
            Some("u32" | "s32" | "b32" | "f32") => Ok(32),
            Some("u64" | "s64" | "b64") => Ok(64),
            _ => Err(self.unknown()),
        }
    }
}

/// Collects one kernel's declarations, and then decodes its statements.
pub struct Decoder<'a> {
    /// The kernel so far.
    pub kernel: Kernel,
    version: u32,
    target: u32,
    /// The declarations of registers, by the prefix of their names.
    declared: HashMap<&'a str, Declared>,
    /// The slot or the flag of each register that has been used.
    registers: HashMap<&'a str, usize>,
    inputs: HashMap<Input, Slot>,
    parameters: Vec<&'a str>,
    /// The address of each shared variable.
    shared: HashMap<&'a str, u64>,
    /// The index of the instruction at each label.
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

/// The bits of a number, which is decimal, hexadecimal, or an fp32 in hexadecimal.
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

/// The input that a special register, such as `%tid.x`, stands for.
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

/// Splits off the first word. The rest is empty if there is only one.
fn first_word(text: &str) -> (&str, &str) {
    text.split_once(char::is_whitespace).unwrap_or((text, ""))
}

impl<'a> Decoder<'a> {
    /// Begins a kernel, in a module of that PTX version and target.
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

    /// Declares the kernel's next parameter.
    pub fn parameter(&mut self, name: &'a str, bytes: usize) {
        self.parameters.push(name);
        self.kernel.parameter_bytes.push(bytes);
    }

    /// Declares that many registers, whose names are the prefix and a number.
    pub fn registers(&mut self, prefix: &'a str, count: usize, bits: u32) {
        self.declared.insert(prefix, Declared { count, bits });
    }

    /// Declares a shared variable.
    pub fn shared(&mut self, name: &'a str, alignment: usize, bytes: usize) {
        let start = self.kernel.shared_bytes.next_multiple_of(alignment);
        self.shared.insert(name, start as u64);
        self.kernel.shared_bytes = start + bytes;
    }

    /// Declares a label before the instruction with that index.
    pub fn label(&mut self, name: &'a str, address: usize) -> Result<(), String> {
        match self.labels.insert(name, address) {
            Some(_) => Err(format!("{name} is defined twice")),
            None => Ok(()),
        }
    }

    /// Decodes the statements, and returns the whole kernel.
    pub fn finish(mut self, statements: &[Line<'a>]) -> Result<Kernel, ParseError> {
        for &line in statements {
            let instruction = self.instruction(line);
            let instruction = instruction.map_err(|reason| line.error(reason))?;
            self.kernel.code.push(instruction);
        }
        // A thread may run off the end of its kernel.
        self.kernel.code.push(Instruction {
            line: 0,
            guard: None,
            operation: Operation::Return,
        });
        Ok(self.kernel)
    }

    fn instruction(&mut self, line: Line<'a>) -> Result<Instruction, String> {
        let mut text = line.text;
        let mut guard = None;
        if let Some(guarded) = text.strip_prefix('@') {
            let (predicate, rest) = first_word(guarded);
            guard = Some(Guard {
                flag: self.register(predicate.trim_start_matches('!'), PREDICATE)?,
                is_negated: predicate.starts_with('!'),
            });
            text = rest.trim();
        }
        let (opcode, rest) = first_word(text);
        let operands = &operands(rest);
        let operation = self.operation(&Statement { opcode, operands })?;
        if guard.is_some() && operation.needs_whole_warp() {
            return Err(format!("{opcode} under a predicate is not simulated"));
        }
        Ok(Instruction {
            line: line.number,
            guard,
            operation,
        })
    }

    fn operation(&mut self, statement: &Statement<'_, 'a>) -> Result<Operation, String> {
        let &Statement { opcode, operands } = statement;
        if let Some(found) = arithmetic(opcode) {
            let from = self.sources(statement, &found)?;
            return self.compute(found, operands[0], from);
        }
        if let (Some((function, width)), [to, left, right]) = (comparison(opcode), operands) {
            let from = [self.value(left, width)?, self.value(right, width)?];
            let to = self.register(to, PREDICATE)?;
            return Ok(Operation::Compare { function, to, from });
        }

        let parts: Vec<_> = opcode.split('.').collect();
        match (&parts[..], operands) {
            (["and", "pred"], [to, left, right]) => self.logic(u32::bitand, to, left, right),
            (["or", "pred"], [to, left, right]) => self.logic(u32::bitor, to, left, right),
            (["selp", _], [to, if_set, if_clear, flag]) => {
                let width = statement.width()?;
                Ok(Operation::Select {
                    from: [self.value(if_set, width)?, self.value(if_clear, width)?],
                    to: self.register(to, width)?,
                    flag: self.register(flag, PREDICATE)?,
                })
            }
            (["ld", "param", _], [to, name]) => self.load_parameter(statement, to, name),
            (["ld", space, modifiers @ .., kind], [to, address]) => {
                // Caches are not simulated, so the hints to them change nothing.
                let vector = match (*space, modifiers) {
                    ("global", ["cg" | "nc", vector @ ..]) => vector,
                    _ => modifiers,
                };
                let register = match *kind {
                    "u32" => Self::register_or_wider,
                    _ => Self::register,
                };
                let access = self.access(space, vector, statement.width()?, address, to, register);
                Ok(Operation::Load(access?))
            }
            (["st", space, vector @ .., _], [address, values]) => {
                let width = statement.width()?;
                let access = self.access(space, vector, width, address, values, Self::value)?;
                Ok(Operation::Store(access))
            }
            (["atom", space, name, kind], [to, address, value]) => {
                let function = match (*name, *kind) {
                    ("add", "u32" | "u64") => u64::wrapping_add,
                    ("max", "u32") => u64::max,
                    ("xor", "b32") => u64::bitxor,
                    _ => return Err(statement.unknown()),
                };
                let width = statement.width()?;
                Ok(Operation::Atomic {
                    function,
                    access: self.access(space, &[], width, address, value, Self::value)?,
                    to: self.register(to, width)?,
                })
            }
            (["shfl", "sync", ..], _) if self.version < SHUFFLE_SYNC_SINCE => {
                Err("shfl.sync needs PTX 6.0".into())
            }
            (["shfl", "sync", "bfly", "b32"], [to, value, distance, "31", "-1"]) => {
                Ok(Operation::Butterfly {
                    to: self.register(to, 32)?,
                    value: self.value(value, 32)?,
                    distance: self.value(distance, 32)?,
                })
            }
            (["mma", "sync", "aligned", name @ ..], [_, _, _, _]) => {
                self.matrix_product(statement, &name.join("."))
            }
            (["bra"] | ["bra", "uni"], [label]) => match self.labels.get(label) {
                Some(&address) => Ok(Operation::Branch(address)),
                None => Err(format!("no label {label}")),
            },
            (["bar", "sync"], ["0"]) => Ok(Operation::Barrier),
            (["ret"], []) => Ok(Operation::Return),
            _ => Err(statement.unknown()),
        }
    }

    /// The slots that an arithmetic instruction reads. Those that it does not use are slot 0.
    fn sources(
        &mut self,
        statement: &Statement<'_, 'a>,
        found: &Arithmetic,
    ) -> Result<[Slot; 3], String> {
        // This one has four sources, so its two constants are packed into one.
        if let ("bfi.b32", [_, field, base, start, length]) = (statement.opcode, statement.operands)
        {
            let start = immediate(start).ok_or_else(|| statement.unknown())?;
            let length = immediate(length).ok_or_else(|| statement.unknown())?;
            let place = self.input(Input::Constant((start & 255) | ((length & 255) << 8)));
            return Ok([self.value(field, 32)?, self.value(base, 32)?, place]);
        }
        if statement.operands.len() != found.widths.len() {
            return Err(statement.unknown());
        }
        let mut from = [0; 3];
        for (index, operand) in statement.operands[1..].iter().enumerate() {
            from[index] = self.value(operand, found.widths[index + 1])?;
        }
        Ok(from)
    }

    fn logic(
        &mut self,
        function: fn(u32, u32) -> u32,
        to: &'a str,
        left: &'a str,
        right: &'a str,
    ) -> Result<Operation, String> {
        let to = self.register(to, PREDICATE)?;
        let left = self.register(left, PREDICATE)?;
        let right = self.register(right, PREDICATE)?;
        let from = [left, right];
        Ok(Operation::Logic { function, to, from })
    }

    /// A parameter is in a slot from the start, so loading it is a move.
    fn load_parameter(
        &mut self,
        statement: &Statement<'_, 'a>,
        to: &'a str,
        name: &str,
    ) -> Result<Operation, String> {
        let width = statement.width()?;
        let name = name.trim_matches(['[', ']']);
        let index = match self.parameters.iter().position(|&known| known == name) {
            Some(index) if 8 * self.kernel.parameter_bytes[index] == width as usize => index,
            _ => return Err(format!("no {width}-bit parameter {name}")),
        };
        let slot = self.input(Input::Parameter(index));
        let mov = arithmetic(&format!("mov.b{width}")).ok_or_else(|| statement.unknown())?;
        self.compute(mov, to, [slot; 3])
    }

    fn matrix_product(
        &mut self,
        statement: &Statement<'_, 'a>,
        shape_and_types: &str,
    ) -> Result<Operation, String> {
        let mut mma = Mma::named(shape_and_types).ok_or_else(|| statement.unknown())?;
        if self.target < mma.since_target || self.version < mma.since_version {
            return Err(format!(
                "{} needs sm_{} and PTX {}.{}",
                statement.opcode,
                mma.since_target,
                mma.since_version / 10,
                mma.since_version % 10
            ));
        }
        for (matrix, size) in mma.sizes().into_iter().enumerate() {
            let names = operands(statement.operands[matrix].trim_matches(['{', '}']));
            if names.len() != size {
                return Err(statement.unknown());
            }
            for (index, name) in names.into_iter().enumerate() {
                mma.registers[matrix][index] = self.register(name, mma.register_bits())?;
            }
        }
        Ok(Operation::Mma(Box::new(mma)))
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

    /// Decodes the address and the values of an access. `operand` gives the slot of each value.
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

    /// The slot of a register, or the flag of a predicate, which it is given at its first use.
    fn register(&mut self, name: &'a str, width: u32) -> Result<usize, String> {
        let prefix = name.trim_end_matches(|letter: char| letter.is_ascii_digit());
        let number = name[prefix.len()..].parse::<usize>();
        let is_declared = match (self.declared.get(prefix), number) {
            (Some(declared), Ok(number)) => number < declared.count && declared.bits == width,
            _ => false,
        };
        if !is_declared {
            return Err(format!("{name} is not a declared {width}-bit register"));
        }
        if let Some(&index) = self.registers.get(name) {
            return Ok(index);
        }

        let used = match width {
            PREDICATE => &mut self.kernel.flags,
            _ => &mut self.kernel.slots,
        };
        let index = *used;
        *used += 1;
        self.registers.insert(name, index);
        Ok(index)
    }

    /// An unsigned load may zero-extend into a wider register.
    fn register_or_wider(&mut self, name: &'a str, width: u32) -> Result<usize, String> {
        self.register(name, width)
            .or_else(|_| self.register(name, 64))
    }

    /// The slot of an operand that is only read: a constant, a special register or a register.
    fn value(&mut self, text: &'a str, width: u32) -> Result<Slot, String> {
        let constant = self.shared.get(text).copied().or(immediate(text));
        if let Some(constant) = constant {
            let in_width = constant & (u64::MAX >> (64 - width));
            return Ok(self.input(Input::Constant(in_width)));
        }
        match special(text) {
            Some(input) if width == 32 => Ok(self.input(input)),
            _ => self.register(text, width),
        }
    }

    /// The slot that holds an input, which it is given at its first use.
    fn input(&mut self, input: Input) -> Slot {
        *self.inputs.entry(input).or_insert_with(|| {
            let slot = self.kernel.slots;
            self.kernel.slots += 1;
            self.kernel.inputs.push((slot, input));
            slot
        })
    }
}
