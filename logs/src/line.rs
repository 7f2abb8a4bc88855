//! Undoes what terminals, loggers and launchers do to a line, and reads their prefixes.

use fleet_proto::{Clue, ids};
use regex::{Captures, Regex};

use crate::{fixed_regex, matched_groups};

/// One line of a file, without colour codes, and with escaped line ends and quotes undone.
/// The result may hold several lines.
pub(crate) fn unwrapped(raw: &[u8]) -> String {
    let colour_codes =
        fixed_regex!(r"(?:\x1b|\\u001[bB]|\\x1[bB]|\\033|#033|\^\[)\[[0-9;?]*[A-Za-z]|\x00");
    let text = String::from_utf8_lossy(raw);
    let text = colour_codes.replace_all(&text, "");
    // In a Windows path, \n starts a name, unless the line is JSON.
    if fixed_regex!(r"\b[A-Za-z]:\\[^\\]").is_match(&text) && !text.contains("\":") {
        return text.into_owned();
    }
    let escapes = fixed_regex!(r#"\\[\\"nrt]|\\u003[ce]|\\x0a|#01[125]"#);
    let unescape = |found: &Captures<'_>| match &found[0] {
        r"\\" => r"\",
        r#"\""# => "\"",
        r"\t" | "#011" => " ",
        r"\u003c" => "<",
        r"\u003e" => ">",
        _ => "\n",
    };
    escapes.replace_all(&text, unescape).into_owned()
}

/// A wrapped line's second half, without the prefix that a launcher puts on both halves.
pub(crate) fn continuation(line: &str) -> &str {
    let prefix = fixed_regex!(r"^(?:\s*(?:\[[^\]]{0,40}\]:?|\d+: |[|│]))*\s*");
    let start = prefix.find(line).map_or(0, |prefix| prefix.end());
    &line[start..]
}

/// The rank that wrote the line, from the prefix of torchrun, `srun --label` or mpirun.
pub(crate) fn rank(line: &str) -> Option<u32> {
    let prefix = fixed_regex!(
        r"(?i-u)\[(?:rank ?|default)(\d{1,7})\]|^\s*(\d{1,6}): |^\[\d+,(\d{1,7})\]<std"
    );
    first_group(prefix, line)?.parse().ok()
}

/// Fills in who wrote the line, where the line says so and the signature did not.
pub(crate) fn attribute(line: &str, clue: &mut Clue) {
    clue.rank = rank(line);
    if clue.node.is_empty() {
        clue.node = node(line).unwrap_or("").into();
    }
    if !clue.about_node {
        clue.pid = clue.pid.or_else(|| pid(line));
        clue.gpu = clue.gpu.or_else(|| gpu(line));
    }
}

fn node(line: &str) -> Option<&str> {
    let host = fixed_regex!(concat!(
        // syslog
        r"(?-u)\d\d:\d\d:\d\d[!-~]* ([A-Za-z][\w.-]*) [\w.-]+(?:\[\d+\])?: ",
        // NCCL
        r"|([A-Za-z][\w.-]*):\d+:\d+ \[\d+\] ",
        // Slurm
        r"|srun: error: ([\w.-]+): task|slurmstepd-([\w.-]+):| ON ([\w.-]+) CANCELLED"
    ));
    let name = first_group(host, line)?;
    // A logger's level, such as ERROR, stands where syslog has the host.
    let is_log_level = name.chars().all(|letter| letter.is_ascii_uppercase());
    (ids::check_node_name(name).is_ok() && !is_log_level).then_some(name)
}

fn pid(line: &str) -> Option<u32> {
    let pid = fixed_regex!(
        r"(?i-u)\bpid[ :=]+(\d{1,9})\b|[\w.-]:(\d{1,9}):\d+ \[\d+\] |\w\[(\d{1,9})\]: "
    );
    first_group(pid, line)?.parse().ok()
}

fn gpu(line: &str) -> Option<u32> {
    let index = fixed_regex!(r"(?i-u)\b(?:GPU[ :_]|on device |cuda:)(\d{1,2})(?:\b|_)");
    first_group(index, line)?.parse().ok()
}

fn first_group<'a>(regex: &Regex, line: &'a str) -> Option<&'a str> {
    let found = regex.captures(line)?;
    matched_groups(&found).next()
}

/// A PCI address as sysfs spells it, with function 0. The kernel and NVML have other spellings.
pub(crate) fn pci_address(text: &str) -> Option<String> {
    let mut parts = text.split([':', '.']);
    let mut next_number = || u32::from_str_radix(parts.next()?, 16).ok();
    let domain = next_number()?;
    let bus = next_number()?;
    let device = next_number()?;
    Some(format!("{domain:04x}:{bus:02x}:{device:02x}.0"))
}
