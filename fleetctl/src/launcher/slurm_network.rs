//! Where agents that srun starts may connect to: the ports and the IP version that srun itself uses.

use std::ops::RangeInclusive;

use anyhow::{Context, Result};
use fleet_coordinator::Listener;
use fleet_rpc::Address;
use fleet_scheduler::slurm;

/// At most this many ports of the range are tried.
const MAX_TRIES: usize = 200;

/// The settings of slurm.conf that say how nodes reach srun.
#[derive(Debug, Default, PartialEq)]
struct Settings {
    /// `SrunPortRange`. A site that has a firewall on its login nodes opens only these.
    ports: Option<RangeInclusive<u16>>,
    has_ipv6: bool,
}

impl Settings {
    /// Reads what `scontrol show config` prints.
    fn parse(config: &str) -> Self {
        let value = |key: &str| {
            let mut pairs = config.lines().filter_map(|line| line.split_once('='));
            let found = pairs.find(|(name, _)| name.trim() == key);
            found.map_or("", |(_, value)| value.trim())
        };
        let mut parameters = value("CommunicationParameters").split(',');
        Self {
            ports: port_range(value("SrunPortRange")),
            has_ipv6: parameters.any(|parameter| parameter.eq_ignore_ascii_case("EnableIPv6")),
        }
    }
}

/// Slurm prints `0-0` if no range is set.
fn port_range(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-')?;
    let first: u16 = first.parse().ok()?;
    let last: u16 = last.parse().ok()?;
    (0 < first && first <= last).then_some(first..=last)
}

/// Listens on a free port that the nodes can reach.
pub async fn listen() -> Result<Listener> {
    let config = slurm::command("scontrol", &["show", "config"]).unwrap_or_default();
    let settings = Settings::parse(&config);
    let host = if settings.has_ipv6 { "[::]" } else { "0.0.0.0" };
    let address = |port: u16| Address::Tls(format!("{host}:{port}"));
    let Some(range) = settings.ports else {
        return Ok(Listener::bind(&address(0)).await?);
    };
    for _ in 1..MAX_TRIES {
        if let Ok(listener) = Listener::bind(&address(fastrand::u16(range.clone()))).await {
            return Ok(listener);
        }
    }
    let last_try = Listener::bind(&address(fastrand::u16(range))).await;
    last_try.context("no port of Slurm's SrunPortRange is free here")
}

#[cfg(test)]
mod tests {
    use super::Settings;

    #[test]
    fn the_range_and_the_ip_version_are_slurms() {
        let unset = "CommunicationParameters = (null)\nSrunPortRange           = 0-0\n";
        assert_eq!(Settings::parse(unset), Settings::default());
        let set =
            "CommunicationParameters = keepalivetime=9,enableipv6\nSrunPortRange = 60001-63000";
        let expected = Settings {
            ports: Some(60001..=63000),
            has_ipv6: true,
        };
        assert_eq!(Settings::parse(set), expected);
        assert_eq!(Settings::parse("SrunPortRange = 9-3").ports, None);
    }
}
