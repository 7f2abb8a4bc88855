//! The times that the fleet's state compares.

use std::str::FromStr;
use std::time::UNIX_EPOCH;

use serde::{Deserialize, Serialize};

/// A time in whole seconds, which is all that its stored form, RFC 3339 in UTC, keeps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(into = "String", try_from = "String")]
pub(super) struct Time {
    unix_seconds: u64,
}

impl Time {
    pub(super) fn from_unix_ms(unix_ms: u64) -> Self {
        Self {
            unix_seconds: unix_ms / 1000,
        }
    }

    pub(super) fn unix_ms(self) -> u64 {
        self.unix_seconds * 1000
    }

    /// 0 if it is not later.
    pub(super) fn ms_after(self, earlier: Self) -> u64 {
        self.unix_ms().saturating_sub(earlier.unix_ms())
    }
}

impl FromStr for Time {
    type Err = humantime::TimestampError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let time = humantime::parse_rfc3339(text)?;
        let since_epoch = time.duration_since(UNIX_EPOCH).unwrap_or_default();
        Ok(Self {
            unix_seconds: since_epoch.as_secs(),
        })
    }
}

impl TryFrom<String> for Time {
    type Error = humantime::TimestampError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Time> for String {
    fn from(time: Time) -> Self {
        crate::timestamp(time.unix_ms())
    }
}
