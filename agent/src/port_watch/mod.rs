//! The constant watch over a node's network ports: it reports one that flaps, stays down or
//! vanishes. It only reads sysfs, and sends no traffic.

mod tracker;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use fleet_platform::{link_state, monotonic, network_ports, unix_ms};
use fleet_proto::observation::Fact;
use fleet_proto::{Clue, Moment, NetworkPort, Observation, ids, text};
use tokio::sync::mpsc;

use self::tracker::{Pace, Tracker, Trouble};
use crate::Config;
use crate::watch::observed;

/// Listing the ports costs more than reading them, so it is done once in this many readings.
const POLLS_PER_LISTING: u64 = 12;
/// The clock that counts from the boot stands still in a suspend. It is taken to have done so if
/// the wall clock gains this much on it between two readings.
const SUSPEND_MS: u64 = 2000;

/// Starts the watch on a thread of its own, which ends once no one takes the observations.
///
/// Ports that may have come since the inventory was taken go to `listings`.
pub(crate) fn start(
    config: &Config,
    observations: mpsc::Sender<Observation>,
    listings: mpsc::Sender<Vec<NetworkPort>>,
) {
    let mut watch = PortWatch::new(&config.sysfs, config.timings.port_down);
    let follow = move || {
        let began = monotonic();
        for poll in (0..).take_while(|_| !observations.is_closed()) {
            if poll % POLLS_PER_LISTING == 0 {
                let mut ports = network_ports::list(&watch.sysfs);
                watch.take_listing(&ports);
                // An agent may start before the node's network does. A virtual interface that
                // comes much later is some container's.
                if monotonic() > began + watch.pace.pause() {
                    ports.retain(|port| link_state::has_own_cable(&watch.sysfs, port));
                }
                listings.try_send(ports).ok();
            }
            for clue in watch.poll(monotonic(), unix_ms()) {
                tracing::warn!("{}", clue.text);
                let observation = observed("", Fact::Clue(clue));
                observations.blocking_send(observation).ok();
            }
            std::thread::sleep(watch.pace.poll());
        }
    };
    if let Err(error) = std::thread::Builder::new().spawn(follow) {
        tracing::warn!("the network ports are not watched: {error}");
    }
}

struct PortWatch {
    sysfs: PathBuf,
    pace: Pace,
    /// By their names.
    ports: BTreeMap<String, WatchedPort>,
    /// When the node booted, as the wall clock had it at the last reading.
    boot_unix_ms: Option<u64>,
}

struct WatchedPort {
    port: NetworkPort,
    tracker: Tracker,
}

impl PortWatch {
    fn new(sysfs: &Path, port_down: Duration) -> Self {
        Self {
            sysfs: sysfs.into(),
            pace: Pace { port_down },
            ports: BTreeMap::new(),
            boot_unix_ms: None,
        }
    }

    /// Watches each cable once: through its RDMA port if it has one, or else its interface.
    fn take_listing(&mut self, listed: &[NetworkPort]) {
        self.ports.retain(|name, watched| {
            watched.tracker.is_watching() || listed.iter().any(|port| port.name == *name)
        });
        for port in listed {
            if let Some(watched) = self.ports.get_mut(&port.name) {
                // A RoCE port may no longer name its interface once that is down.
                if port.up {
                    watched.port = port.clone();
                }
            } else if self.ports.len() < ids::MAX_PORTS
                && link_state::has_own_cable(&self.sysfs, port)
            {
                let watched = WatchedPort {
                    port: port.clone(),
                    tracker: Tracker::default(),
                };
                self.ports.insert(port.name.clone(), watched);
            }
        }
        let rdma_ports = self.ports.values().filter(|watched| watched.port.is_rdma());
        let shared: Vec<_> = rdma_ports
            .map(|watched| watched.port.interface.clone())
            .collect();
        self.ports
            .retain(|name, watched| watched.port.is_rdma() || !shared.contains(name));
    }

    /// Reads every port. `now` counts from the boot.
    fn poll(&mut self, now: Duration, now_unix_ms: u64) -> Vec<Clue> {
        let boot_unix_ms = now_unix_ms.saturating_sub(now.as_millis() as u64);
        let before = self.boot_unix_ms.replace(boot_unix_ms);
        let has_slept = before.is_some_and(|before| boot_unix_ms > before + SUSPEND_MS);

        let mut clues = Vec::new();
        for WatchedPort { port, tracker } in self.ports.values_mut() {
            if has_slept {
                *tracker = Tracker::default();
            }
            let reading = link_state::read(&self.sysfs, port);
            if let Some(trouble) = tracker.observe(reading, now, self.pace) {
                clues.push(clue(port, &trouble, now, boot_unix_ms));
            }
        }
        clues
    }
}

/// The clue's time is when the trouble began, and its last time is that of the last loss.
fn clue(port: &NetworkPort, trouble: &Trouble, now: Duration, boot_unix_ms: u64) -> Clue {
    let name = &port.name;
    let until_now = |since: Duration| text::duration(now.saturating_sub(since).as_millis() as u64);
    let (code, first, last, text) = match *trouble {
        Trouble::Flapping { since, losses } => {
            let text = format!(
                "{name} lost its link {losses} times in {}",
                until_now(since)
            );
            (Clue::PORT_FLAPPING, since, now, text)
        }
        Trouble::StayedDown { since } => {
            let text = format!(
                "{name} lost its link, and was still down after {}",
                until_now(since)
            );
            (Clue::PORT_STAYED_DOWN, since, since, text)
        }
        Trouble::Vanished { since } => {
            let text = format!("{name} vanished, with its adapter at {}", port.pci_address);
            (Clue::PORT_VANISHED, since, since, text)
        }
    };
    let moment = |time: Duration| Some(Moment::utc(boot_unix_ms + time.as_millis() as u64));
    let values = [
        (Clue::PORT.into(), name.clone()),
        (Clue::ADAPTER.into(), port.pci_address.clone()),
    ];
    Clue {
        code: code.into(),
        about_node: true,
        text,
        count: 1,
        at: moment(first),
        last_at: moment(last),
        values: values.into(),
        ..Clue::default()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use fleet_proto::network_port::Link;

    use super::*;

    /// The clues of a node with a RoCE port and its interface, whose cable is pulled after a
    /// minute. The node is suspended for `asleep_ms` at that moment.
    fn clues_of_a_pulled_cable(asleep_ms: u64) -> Vec<Clue> {
        let sysfs = tempfile::tempdir().unwrap();
        let interface = sysfs.path().join("class/net/eth1");
        fs::create_dir_all(interface.join("device")).unwrap();
        fs::create_dir_all(sysfs.path().join("class/infiniband/mlx5_0/device")).unwrap();
        fs::write(interface.join("flags"), "0x1003").unwrap();
        let port = |name: &str, link: Link, interface: &str| NetworkPort {
            name: name.into(),
            link: link.into(),
            interface: interface.into(),
            pci_address: "0000:3b:00.0".into(),
            ..NetworkPort::default()
        };
        let mut watch = PortWatch::new(sysfs.path(), Duration::from_secs(240));
        watch.take_listing(&[
            port("eth1", Link::Ip, ""),
            port("mlx5_0", Link::Roce, "eth1"),
        ]);

        let mut clues = Vec::new();
        for second in (0..600).step_by(5) {
            let (carrier, slept_ms) = if second < 60 {
                ("1", 0)
            } else {
                ("0", asleep_ms)
            };
            fs::write(interface.join("carrier"), carrier).unwrap();
            let wall_ms = 1_000_000 + 1000 * second + slept_ms;
            clues.extend(watch.poll(Duration::from_secs(second), wall_ms));
        }
        clues
    }

    #[test]
    fn one_cable_gives_one_clue_with_the_time_of_the_loss() {
        let clues = clues_of_a_pulled_cable(0);
        assert_eq!(clues.len(), 1);
        assert_eq!(clues[0].watched_port(), Some("mlx5_0"));
        assert_eq!(clues[0].at, Some(Moment::utc(1_060_000)));
    }

    #[test]
    fn a_link_that_is_lost_in_a_suspend_is_not_missed() {
        assert_eq!(clues_of_a_pulled_cable(60_000), []);
    }
}
