//! How long agents and coordinators wait before they give something up.

use std::str::FromStr;
use std::time::Duration;

/// The deadlines that can be changed, as `--timings stall=10s,lease=1m` does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timings {
    /// Each end of an agent's stream says something this often.
    pub heartbeat: Duration,
    /// A stream that has been silent this long is closed.
    pub silence: Duration,
    /// An agent stops its tasks after this long without a word from the coordinator.
    pub lease: Duration,
    /// A worker that finishes no kernel for this long has hung.
    pub stall: Duration,
    /// NVML gets this long to describe a card.
    pub nvml: Duration,
    /// A port that is down or gone for this long is reported. The watch's other times follow it.
    pub port_down: Duration,
}

impl Default for Timings {
    fn default() -> Self {
        Self {
            heartbeat: Duration::from_secs(5),
            silence: Duration::from_secs(20),
            lease: Duration::from_secs(30),
            stall: Duration::from_secs(30),
            nvml: Duration::from_secs(45),
            port_down: Duration::from_secs(240),
        }
    }
}

impl Timings {
    const SHORTEST: Duration = Duration::from_millis(100);
    const LONGEST: Duration = Duration::from_secs(3600);

    /// How long a coordinator waits for a silent node. By then the node's leases have run out.
    pub fn give_up(&self) -> Duration {
        self.lease + 2 * self.heartbeat
    }

    fn field(&mut self, name: &str) -> Result<&mut Duration, TimingsError> {
        match name {
            "heartbeat" => Ok(&mut self.heartbeat),
            "silence" => Ok(&mut self.silence),
            "lease" => Ok(&mut self.lease),
            "stall" => Ok(&mut self.stall),
            "nvml" => Ok(&mut self.nvml),
            "port-down" => Ok(&mut self.port_down),
            _ => Err(TimingsError::UnknownName(name.to_owned())),
        }
    }
}

/// Why a list of timings was refused.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum TimingsError {
    /// No timing has this name.
    #[error("{0:?} is not a timing: choose heartbeat, silence, lease, stall, nvml or port-down")]
    UnknownName(String),
    /// The value of this timing is missing, unreadable or out of range.
    #[error("{0} needs a duration from 100ms to 1h, as in {0}=30s")]
    BadDuration(String),
    /// One late heartbeat would end a stream or a task.
    #[error("silence and lease must each be at least twice the heartbeat")]
    HeartbeatTooSlow,
}

impl FromStr for Timings {
    type Err = TimingsError;

    /// Reads `NAME=DURATION,...`. What the list leaves out keeps its default.
    fn from_str(text: &str) -> Result<Self, TimingsError> {
        let mut timings = Self::default();
        for setting in text.split_terminator(',') {
            let (name, value) = setting.split_once('=').unwrap_or((setting, ""));
            let name = name.trim();
            let field = timings.field(name)?;
            *field = match humantime::parse_duration(value.trim()) {
                Ok(duration) if (Self::SHORTEST..=Self::LONGEST).contains(&duration) => duration,
                _ => return Err(TimingsError::BadDuration(name.to_owned())),
            };
        }
        if timings.silence.min(timings.lease) < 2 * timings.heartbeat {
            return Err(TimingsError::HeartbeatTooSlow);
        }
        Ok(timings)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_left_out_keeps_its_default() {
        let timings: Timings = "stall=2s, lease=1m".parse().unwrap();
        let expected = Timings {
            stall: Duration::from_secs(2),
            lease: Duration::from_secs(60),
            ..Timings::default()
        };
        assert_eq!(timings, expected);
        assert_eq!("".parse(), Ok(Timings::default()));
    }

    #[test]
    fn timings_that_cannot_work_are_refused() {
        let refusal = |text: &str| text.parse::<Timings>().unwrap_err();
        assert_eq!(refusal("stal=2s"), TimingsError::UnknownName("stal".into()));
        for text in ["stall", "stall=", "stall=0s", "stall=2h", "stall=soon"] {
            assert_eq!(refusal(text), TimingsError::BadDuration("stall".into()));
        }
        assert_eq!(refusal("lease=6s"), TimingsError::HeartbeatTooSlow);
    }
}
