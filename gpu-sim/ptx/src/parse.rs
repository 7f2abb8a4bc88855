//! Reads a module's directives and declarations. It expects one statement in each line, as
//! compilers write them.

use crate::decode::{Decoder, PREDICATE};
use crate::program::{Kernel, Module};

/// Each target, and the first PTX version that knows it.
const TARGET_SINCE: [(u32, u32); 12] = [
    (50, 40),
    (52, 41),
    (60, 50),
    (61, 50),
    (70, 60),
    (75, 63),
    (80, 70),
    (86, 71),
    (89, 78),
    (90, 78),
    (100, 86),
    (120, 87),
];

/// Why a module was refused.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("PTX line {line}: {reason}")]
pub struct ParseError {
    /// The line at fault, counted from 1.
    pub line: usize,
    /// What is wrong with it.
    pub reason: String,
}

/// A line of a module, without its comment and its indentation.
#[derive(Clone, Copy, Default)]
pub(crate) struct Line<'a> {
    pub number: usize,
    pub text: &'a str,
}

impl Line<'_> {
    /// The error that blames this line.
    pub fn error(self, reason: impl Into<String>) -> ParseError {
        ParseError {
            line: self.number,
            reason: reason.into(),
        }
    }

    /// The number after a directive of the header, which this line must have. "7.0" is read as 70.
    fn header(self, directive: &str) -> Result<u32, ParseError> {
        let Some(rest) = self.text.strip_prefix(directive) else {
            return Err(self.error(format!("expected {directive}")));
        };
        number(&rest.replace('.', "")).map_err(|reason| self.error(reason))
    }
}

/// The lines that have more than a comment.
fn lines_of(text: &str) -> impl Iterator<Item = Line<'_>> {
    (1..).zip(text.lines()).filter_map(|(number, line)| {
        let (code, _comment) = line.split_once("//").unwrap_or((line, ""));
        let text = code.trim();
        (!text.is_empty()).then_some(Line { number, text })
    })
}

fn number<T: std::str::FromStr>(text: &str) -> Result<T, String> {
    text.trim()
        .parse()
        .map_err(|_| format!("{text:?} is not a number"))
}

fn type_bytes(name: &str) -> Result<usize, String> {
    match name {
        ".b8" => Ok(1),
        ".b32" | ".u32" | ".s32" | ".f32" => Ok(4),
        ".b64" | ".u64" | ".s64" | ".f64" => Ok(8),
        _ => Err(format!("unknown type {name}")),
    }
}

impl Module {
    /// Reads and decodes the text of a PTX file.
    pub fn parse(text: &str) -> Result<Self, ParseError> {
        let mut lines = lines_of(text);
        let version = lines.next().unwrap_or_default().header(".version ")?;
        let target_line = lines.next().unwrap_or_default();
        let target = target_line.header(".target sm_")?;
        let size_line = lines.next().unwrap_or_default();
        let address_size = size_line.header(".address_size ")?;
        let knows_target = |&(known, since): &(u32, u32)| known == target && since <= version;
        if !TARGET_SINCE.iter().any(knows_target) {
            return Err(target_line.error(format!("this PTX version does not know sm_{target}")));
        }
        if address_size != 64 {
            return Err(size_line.error("addresses must have 64 bits"));
        }

        let mut kernels = Vec::new();
        while let Some(first) = lines.next() {
            let Some(name) = entry_name(first.text) else {
                return Err(first.error(format!("unknown directive {:?}", first.text)));
            };
            let decoder = Decoder::new(name, version, target);
            kernels.push(read_kernel(decoder, first, &mut lines)?);
        }
        Ok(Self {
            version,
            target,
            kernels,
        })
    }
}

/// The name of the kernel that begins with this line.
fn entry_name(text: &str) -> Option<&str> {
    let rest = text.strip_prefix(".visible .entry ")?;
    rest.strip_suffix('(').or(rest.strip_suffix("()"))
}

/// Reads a kernel from after its first line to its closing brace. Its statements are decoded last,
/// when all the labels are known.
fn read_kernel<'a>(
    mut decoder: Decoder<'a>,
    first: Line<'a>,
    lines: &mut impl Iterator<Item = Line<'a>>,
) -> Result<Kernel, ParseError> {
    let mut statements = Vec::new();
    for line in lines {
        if line.text == "}" {
            return decoder.finish(&statements);
        } else if let Some(label) = line.text.strip_suffix(':') {
            let noted = decoder.label(label, statements.len());
            noted.map_err(|reason| line.error(reason))?;
        } else if line.text.starts_with('.') {
            declare(&mut decoder, line.text).map_err(|reason| line.error(reason))?;
        } else if let Some(text) = line.text.strip_suffix(';') {
            statements.push(Line { text, ..line });
        } else if line.text != ")" && line.text != "{" {
            return Err(line.error("expected ';'"));
        }
    }
    Err(first.error(format!("{} has no end", decoder.kernel.name)))
}

/// Splits a declaration such as `%r<8>` or `slab[512]` into its name and its count, if it has one.
fn name_and_count(text: &str, open: char, close: char) -> Result<(&str, Option<usize>), String> {
    let unclosed = text.strip_suffix(close);
    match unclosed.and_then(|rest| rest.split_once(open)) {
        Some((name, count)) => Ok((name, Some(number::<u32>(count)? as usize))),
        None => Ok((text, None)),
    }
}

/// Takes in one of a kernel's directives.
fn declare<'a>(decoder: &mut Decoder<'a>, text: &'a str) -> Result<(), String> {
    let words: Vec<_> = text
        .split([' ', '\t', ',', ';'])
        .filter(|word| !word.is_empty())
        .collect();
    match words[..] {
        [".param", kind, name] => decoder.parameter(name, type_bytes(kind)?),
        [".maxntid", x, y, z] => {
            let threads = number::<u32>(x)?
                .saturating_mul(number(y)?)
                .saturating_mul(number(z)?);
            decoder.kernel.max_threads = Some(threads);
        }
        [".reg", kind, name] => {
            let (prefix, count) = name_and_count(name, '<', '>')?;
            let bits = if kind == ".pred" {
                PREDICATE
            } else {
                8 * type_bytes(kind)? as u32
            };
            decoder.registers(
                prefix,
                count.ok_or("registers must be declared as %name<count>")?,
                bits,
            );
        }
        [".shared", ".align", alignment, kind, name] => {
            let (name, count) = name_and_count(name, '[', ']')?;
            decoder.shared(
                name,
                number::<u16>(alignment)?.max(1).into(),
                type_bytes(kind)? * count.unwrap_or(1),
            );
        }
        // Hints to the assembler, which change no result.
        [".minnctapersm", _] | [".pragma", "\"nounroll\""] => {}
        _ => return Err(format!("unknown directive {text:?}")),
    }
    Ok(())
}
