//! The ids of runs, tasks, nodes and devices, what evidence can be about, and the rules for names.

use std::borrow::Borrow;
use std::fmt;
use std::ops::Deref;

use serde::{Deserialize, Serialize};

use crate::text::shorten;

/// Defines an id that is text in messages and files. It reads as a `&str`, and no other id can take
/// its place.
macro_rules! text_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(String);

        impl From<String> for $name {
            fn from(text: String) -> Self {
                Self(text)
            }
        }

        impl From<&str> for $name {
            fn from(text: &str) -> Self {
                Self(text.to_owned())
            }
        }

        impl From<$name> for String {
            fn from(id: $name) -> Self {
                id.0
            }
        }

        impl Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl AsRef<str> for $name {
            fn as_ref(&self) -> &str {
                &self.0
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl PartialEq<str> for $name {
            fn eq(&self, text: &str) -> bool {
                self.0 == text
            }
        }

        /// Messages and reports hold ids as plain text.
        impl PartialEq<$name> for String {
            fn eq(&self, id: &$name) -> bool {
                *self == id.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                out.pad(&self.0)
            }
        }
    };
}

text_id! {
    /// The name that a node's agent gives.
    NodeName
}

text_id! {
    /// `NODE/gpuN`, with N as `nvidia-smi` counts, `NODE/host`, or `NODE/PORT`.
    DeviceId
}

text_id! {
    /// Names one task among those of all runs.
    TaskId
}

/// A run's number. The first is 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RunId(pub u64);

impl fmt::Display for RunId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}

impl DeviceId {
    /// The card with that index on that node.
    pub fn gpu(node: &str, index: u32) -> Self {
        Self(gpu(node, index))
    }

    /// The node's own memory and cores.
    pub fn host(node: &str) -> Self {
        Self(host(node))
    }

    /// The network port with that name on that node.
    pub fn port(node: &str, name: &str) -> Self {
        Self(format!("{node}/{name}"))
    }

    /// The name of the node that it is on.
    pub fn node(&self) -> &str {
        node_of(&self.0)
    }
}

/// What a task tests, and so what its evidence is filed under.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Subject {
    /// A node as a whole.
    Node(NodeName),
    /// One card or one host.
    Device(DeviceId),
    /// The link between two devices, which need not be on one node.
    Link([DeviceId; 2]),
}

/// The longest name of a node, and the longest key or value of a label. It is DNS's limit.
pub const MAX_NAME_BYTES: usize = 253;
/// The most labels that one node may have.
pub const MAX_LABELS: usize = 64;
/// The most cards that one node may have. The work of planning grows with the square of it.
pub const MAX_CARDS: usize = 128;
/// The most network ports of one node that are tested.
pub const MAX_PORTS: usize = 256;

/// The id of a card, as messages and reports hold it.
pub fn gpu(node: &str, index: u32) -> String {
    format!("{node}/gpu{index}")
}

/// The id of a node's host, as messages and reports hold it.
pub fn host(node: &str) -> String {
    format!("{node}/host")
}

/// The node in a device's id. A node's name gives itself.
pub fn node_of(device: &str) -> &str {
    device.split_once('/').map_or(device, |(node, _)| node)
}

/// The nodes of these devices or nodes as a hostlist, unless a card is given by its UUID.
pub fn nodes_of(names: &[String]) -> Option<String> {
    if names.iter().any(|name| name.starts_with("GPU-")) {
        return None;
    }
    Some(crate::hostlist::fold(
        names.iter().map(|name| node_of(name)),
    ))
}

/// Why a text cannot be a node's name or a label.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum NameError {
    /// It would not survive a hostlist, a device's id or a shell.
    #[error(
        "{:?} cannot name a node: use up to {MAX_NAME_BYTES} letters, digits, '-', '_' and '.', \
         with no leading '-', and not the word \"all\"",
        shorten(.0, 80)
    )]
    Node(String),
    /// It could not be written in `--nodes`, where commas and spaces separate terms.
    #[error(
        "{:?} is not a label: write KEY=VALUE, each up to {MAX_NAME_BYTES} bytes with no space, \
         comma, '=' or bracket",
        shorten(.0, 80)
    )]
    Label(String),
}

/// Checks that a node may have this name.
pub fn check_node_name(name: &str) -> Result<(), NameError> {
    let is_plain = name
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    let is_reserved = name.starts_with('-') || name == "all";
    if is_plain && !is_reserved && (1..=MAX_NAME_BYTES).contains(&name.len()) {
        return Ok(());
    }
    Err(NameError::Node(name.into()))
}

/// Whether a port may have this name: one that is safe in a command, and no card's or host's.
pub fn is_port_name(name: &str) -> bool {
    const LONGEST: usize = 80;
    let is_plain = name
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || "-_.:@".contains(c));
    let card_index = name.strip_prefix("gpu").map(str::parse::<u32>);
    let is_taken = name == "host" || matches!(card_index, Some(Ok(_)));
    is_plain && !is_taken && (1..=LONGEST).contains(&name.len())
}

/// Whether an id is that of a port.
pub fn is_port(id: &str) -> bool {
    id.split_once('/')
        .is_some_and(|(_, name)| is_port_name(name))
}

/// Checks that a node may have this label.
pub fn check_label(key: &str, value: &str) -> Result<(), NameError> {
    let is_awkward = |c: char| c.is_control() || c.is_whitespace() || ",=[]".contains(c);
    let is_plain =
        |text: &str| (1..=MAX_NAME_BYTES).contains(&text.len()) && !text.contains(is_awkward);
    if is_plain(key) && is_plain(value) {
        return Ok(());
    }
    Err(NameError::Label(format!("{key}={value}")))
}

/// Reads `KEY=VALUE`.
pub fn parse_label(text: &str) -> Result<(String, String), NameError> {
    let (key, value) = text.split_once('=').unwrap_or((text, ""));
    check_label(key, value)?;
    Ok((key.to_owned(), value.to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_would_break_a_hostlist_or_a_command_are_refused() {
        for good in ["n01", "gpu-3.rack_1.example.com", "7"] {
            assert_eq!(check_node_name(good), Ok(()));
        }
        for bad in [
            "",
            "all",
            "-rf",
            "a/b",
            "a,b",
            "n[1]",
            "a b",
            "$(x)",
            "\x1b[2J",
            &"n".repeat(254),
        ] {
            assert!(check_node_name(bad).is_err(), "{bad:?}");
        }
    }

    #[test]
    fn a_label_needs_both_halves() {
        assert_eq!(
            parse_label("example.com/rack=r1"),
            Ok(("example.com/rack".into(), "r1".into()))
        );
        for bad in [
            "rack",
            "rack=",
            "=r1",
            "rack=r 1",
            "a=b=c",
            "rack=r1,r2",
            "rack=\n",
        ] {
            assert!(parse_label(bad).is_err(), "{bad:?}");
        }
    }
}
