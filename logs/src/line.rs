//! Undoes what terminals, loggers and launchers do to a line.

use std::borrow::Cow;

use fleet_proto::Clue;

use crate::fixed_regex;

/// The lines within one line of a file: without colour codes, and with escaped line ends and quotes undone.
pub fn unwrapped(raw: &[u8]) -> String {
    let text = String::from_utf8_lossy(raw);
    let text = fixed_regex!(r"(?:\x1b|\\u001[bB]|\\x1[bB]|\\033|#033|\^\[)\[[0-9;?]*[A-Za-z]|\x00")
        .replace_all(&text, "");
    // In a Windows path, \n starts a name.
    if fixed_regex!(r"\b[A-Za-z]:\\[^\\]").is_match(&text) && !text.contains("\":") {
        return text.into_owned();
    }
    let unescape = |found: &regex::Captures<'_>| match &found[0] {
        r"\\" => Cow::Borrowed(r"\"),
        r#"\""# => "\"".into(),
        r"\t" | "#011" => " ".into(),
        r"\u003c" => "<".into(),
        r"\u003e" => ">".into(),
        _ => "\n".into(),
    };
    fixed_regex!(r#"\\[\\"nrt]|\\u003[ce]|\\x0a|#01[125]"#)
        .replace_all(&text, unescape)
        .into_owned()
}

/// A wrapped line's second half, without the prefix that a launcher puts on both.
pub fn continuation(line: &str) -> &str {
    &line[fixed_regex!(r"^(?:\s*(?:\[[^\]]{0,40}\]:?|\d+: |[|│]))*\s*")
        .find(line)
        .map_or(0, |prefix| prefix.end())..]
}

fn first_group<'a>(regex: &regex::Regex, line: &'a str) -> Option<&'a str> {
    regex
        .captures(line)?
        .iter()
        .skip(1)
        .flatten()
        .next()
        .map(|group| group.as_str())
}

pub fn rank(line: &str) -> Option<u32> {
    let prefix = fixed_regex!(
        r"(?i-u)\[(?:rank ?|default)(\d{1,7})\]|^\s*(\d{1,6}): |^\[\d+,(\d{1,7})\]<std"
    );
    first_group(prefix, line)?.parse().ok()
}

/// Fills in who wrote the line, where its prefix says.
pub fn attribute(line: &str, clue: &mut Clue) {
    let first = |regex| first_group(regex, line);
    clue.rank = rank(line);
    if clue.node.is_empty() {
        let hosts = fixed_regex!(
            r"(?-u)\d\d:\d\d:\d\d[!-~]* ([A-Za-z][\w.-]*) [\w.-]+(?:\[\d+\])?: |([A-Za-z][\w.-]*):\d+:\d+ \[\d+\] |srun: error: ([\w.-]+): task|slurmstepd-([\w.-]+):| ON ([\w.-]+) CANCELLED"
        );
        let is_name = |name: &&str| {
            fleet_proto::ids::check_node_name(name).is_ok()
                && name.contains(|c: char| !c.is_ascii_uppercase())
        };
        clue.node = first(hosts).filter(is_name).unwrap_or("").into();
    }
    if clue.pid.is_none() && !clue.about_node {
        clue.pid = first(fixed_regex!(
            r"(?i-u)\bpid[ :=]+(\d{1,9})\b|[\w.-]:(\d{1,9}):\d+ \[\d+\] |\w\[(\d{1,9})\]: "
        ))
        .and_then(|pid| pid.parse().ok());
    }
    if clue.gpu.is_none() && !clue.about_node {
        clue.gpu = first(fixed_regex!(
            r"(?i-u)\b(?:GPU[ :_]|on device |cuda:)(\d{1,2})(?:\b|_)"
        ))
        .and_then(|gpu| gpu.parse().ok());
    }
}

/// The kernel, NVML and sysfs each spell an address their own way. This gives sysfs's, with function 0.
pub fn pci_address(text: &str) -> Option<String> {
    let mut parts = text
        .split([':', '.'])
        .map(|part| u32::from_str_radix(part, 16).ok());
    Some(format!(
        "{:04x}:{:02x}:{:02x}.0",
        parts.next()??,
        parts.next()??,
        parts.next()??
    ))
}
