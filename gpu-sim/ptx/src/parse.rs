//! Reads a module's directives and declarations. It expects one statement a line, as compilers write them.

use crate::decode::Decoder;
use crate::program::{Kernel, Module};

/// The first PTX version that knows each target.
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

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("PTX line {line}: {reason}")]
pub struct ParseError {
    pub line: usize,
    pub reason: String,
}

type Line<'a> = (usize, &'a str);

pub(crate) fn at<T>(line: usize, outcome: Result<T, String>) -> Result<T, ParseError> {
    outcome.map_err(|reason| ParseError { line, reason })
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
    pub fn parse(text: &str) -> Result<Self, ParseError> {
        let code = text
            .lines()
            .map(|line| line.split("//").next().unwrap_or("").trim());
        let mut lines = (1..).zip(code).filter(|(_, line)| !line.is_empty());
        let mut header = |name: &str| {
            let (line, text) = lines.next().unwrap_or((0, ""));
            at(
                line,
                text.strip_prefix(name)
                    .ok_or(format!("expected {name}"))
                    .and_then(|rest| number::<u32>(&rest.replace('.', ""))),
            )
            .map(|value| (line, value))
        };
        let (_, version) = header(".version ")?;
        let (target_line, target) = header(".target sm_")?;
        let (size_line, address_size) = header(".address_size ")?;
        if !TARGET_SINCE
            .iter()
            .any(|&(known, since)| known == target && since <= version)
        {
            return at(
                target_line,
                Err(format!("this PTX version does not know sm_{target}")),
            );
        }
        if address_size != 64 {
            return at(size_line, Err("addresses must have 64 bits".into()));
        }

        let mut kernels = Vec::new();
        while let Some((line, text)) = lines.next() {
            let name = text
                .strip_prefix(".visible .entry ")
                .and_then(|rest| rest.strip_suffix('(').or(rest.strip_suffix("()")));
            let name = at(line, name.ok_or(format!("unknown directive {text:?}")))?;
            kernels.push(kernel(name, [version, target], line, &mut lines)?);
        }
        Ok(Self {
            version,
            target,
            kernels,
        })
    }
}

fn kernel<'a>(
    name: &str,
    [version, target]: [u32; 2],
    start: usize,
    lines: &mut impl Iterator<Item = Line<'a>>,
) -> Result<Kernel, ParseError> {
    let mut decoder = Decoder::new(name, version, target);
    let mut statements = Vec::new();
    for (line, text) in lines {
        if text == "}" {
            return decoder.finish(&statements);
        } else if let Some(label) = text.strip_suffix(':') {
            at(line, decoder.label(label, statements.len()))?;
        } else if text.starts_with('.') {
            at(line, declare(&mut decoder, text))?;
        } else if text != ")" && text != "{" {
            statements.push((
                line,
                at(line, text.strip_suffix(';').ok_or("expected ';'".into()))?,
            ));
        }
    }
    at(start, Err(format!("{name} has no end")))
}

fn declare<'a>(decoder: &mut Decoder<'a>, text: &'a str) -> Result<(), String> {
    let words: Vec<_> = text
        .split([' ', '\t', ',', ';'])
        .filter(|word| !word.is_empty())
        .collect();
    let counted =
        |name: &'a str, open: char, close: char| -> Result<(&'a str, Option<usize>), String> {
            match name
                .strip_suffix(close)
                .and_then(|rest| rest.split_once(open))
            {
                Some((name, count)) => Ok((name, Some(number::<u32>(count)? as usize))),
                None => Ok((name, None)),
            }
        };
    match words[..] {
        [".param", kind, name] => decoder.parameter(name, type_bytes(kind)?),
        [".maxntid", x, y, z] => {
            let threads = number::<u32>(x)?
                .saturating_mul(number(y)?)
                .saturating_mul(number(z)?);
            decoder.kernel.max_threads = Some(threads);
        }
        [".reg", kind, name] => {
            let (prefix, count) = counted(name, '<', '>')?;
            let bits = if kind == ".pred" {
                1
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
            let (name, count) = counted(name, '[', ']')?;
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
