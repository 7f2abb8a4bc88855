//! The secret by which the two ends of a flow know each other. Each end makes its own, and the
//! coordinator carries it to the other.

use std::fmt;
use std::str::FromStr;

use fleet_proto::Ending;
use fleet_proto::ending::Kind;

/// 128 random bits, which are good for one flow.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Secret(pub u128);

impl Secret {
    /// A new one, from the system's source of randomness.
    pub(crate) fn new() -> Result<Self, Ending> {
        let mut bytes = [0; 16];
        getrandom::fill(&mut bytes).map_err(|error| {
            Ending::new(Kind::ToolFailed, format!("cannot make a secret: {error}"))
        })?;
        Ok(Self(u128::from_le_bytes(bytes)))
    }
}

impl fmt::Display for Secret {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:032x}", self.0)
    }
}

impl FromStr for Secret {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        u128::from_str_radix(text, 16).map(Self)
    }
}
