//! Why a RoCE flow got no answer: the partner is cut off, or only RDMA is kept out.
//!
//! An adapter sends without the kernel, so its silence says nothing of the rest of the network.
//! Empty UDP datagrams to the partner's discard port do: the partner may turn them down, and they
//! make the kernel ask for it by ARP, which firewalls let through.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use fleet_platform::neighbours::{self, ArpSetup, Neighbour, State};
use fleet_platform::rdma;

use super::address::Endpoint;

const DISCARD_PORT: u16 = 9;
const LOOK_INTERVAL: Duration = Duration::from_millis(250);
/// The kernel asks for a neighbour three times, a second apart.
const ASKING_LIMIT: Duration = Duration::from_secs(4);
/// With its usual settings, the kernel has asked again by now, even if we may not make it.
const TRUST_LIMIT: Duration = Duration::from_secs(55);

/// A clause that says how RDMA is kept out, if that can be shown. The flow began at `began`.
pub(super) fn obstacle(
    interface: &str,
    [own, partner]: [&Endpoint; 2],
    began: Instant,
    alive: &dyn Fn(),
) -> Option<String> {
    let misdirected = |end: &Endpoint| {
        format!(
            "the node of {} has another interface in that subnet or on that route, which needs \
             arp_ignore=1, arp_announce=2 and a routing rule for each source address",
            end.ip()
        )
    };
    let with_arp = |setup| [partner, own].into_iter().find(|end| end.arp == setup);
    if let Some(end) = with_arp(ArpSetup::Ignores) {
        return Some(misdirected(end));
    }
    // ARP does not cross a router, so a missing route cannot be told from a cut link.
    if !neighbours::is_on_link(interface, partner.ip()) {
        let ip = partner.ip();
        return Some(format!(
            "{ip} is in another subnet, and did not answer: a route may be missing, or filtered"
        ));
    }
    if !is_there(interface, own, partner, began, alive) {
        // Unlike ARP, neighbour discovery goes through the firewall.
        let ip = partner.ip();
        let clause = format!("{ip} did not answer, as when ICMPv6 is dropped or the link is cut");
        return ip.is_ipv6().then_some(clause);
    }
    let cause = with_arp(ArpSetup::Flux).map_or_else(
        || "UDP port 4791 or the traffic class may be filtered".into(),
        misdirected,
    );
    let ip = partner.ip();
    Some(format!("{ip} answers, but not to RDMA: {cause}"))
}

fn is_there(
    interface: &str,
    own: &Endpoint,
    partner: &Endpoint,
    began: Instant,
    alive: &dyn Fn(),
) -> bool {
    let discard = SocketAddr::new(partner.ip(), DISCARD_PORT);
    let Ok(socket) = rdma::datagram_socket(interface, own.ip(), discard) else {
        return false;
    };
    // Without the privilege, we wait until the kernel asks by itself.
    let entry = || neighbours::find(interface, partner.ip()).ok().flatten();
    if entry().is_some_and(|entry| entry.state == State::Trusted) {
        neighbours::ask_again(interface, partner.ip()).ok();
    }
    let mut watch = Watch {
        trusted_at: began.elapsed(),
    };
    loop {
        alive();
        // The refusal of one datagram is the error of the next.
        let sent = socket.send(&[]);
        if sent.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused) {
            return true;
        }
        sleep(LOOK_INTERVAL);
        if let Some(verdict) = watch.has_answered(began.elapsed(), entry()) {
            return verdict;
        }
    }
}

/// Follows the kernel's entry for the partner. Times are since the flow began.
struct Watch {
    /// When the kernel last relied on an old answer, and so had no reason to ask.
    trusted_at: Duration,
}

impl Watch {
    /// Whether the partner has answered since the flow began, once that is known. An earlier answer
    /// shows nothing, since the cable may have been cut after it.
    fn has_answered(&mut self, now: Duration, entry: Option<Neighbour>) -> Option<bool> {
        let answered_ago = entry.and_then(|entry| entry.answered_ago);
        if answered_ago.is_some_and(|ago| ago + LOOK_INTERVAL < now) {
            return Some(true);
        }
        if now < TRUST_LIMIT && entry.is_some_and(|entry| entry.state == State::Trusted) {
            self.trusted_at = now;
        }
        (now >= self.trusted_at + ASKING_LIMIT).then_some(false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The verdict and its second. `table` gives the entry's state, and the second of its answer.
    fn verdict(table: impl Fn(i64) -> Option<(State, i64)>) -> (bool, i64) {
        let seconds = |count: i64| Duration::from_secs(count as u64);
        let mut watch = Watch {
            trusted_at: seconds(10),
        };
        let look = |now| {
            let entry = table(now).map(|(state, answered_at)| Neighbour {
                state,
                answered_ago: Some(seconds(now - answered_at)),
            });
            Some((watch.has_answered(seconds(now), entry)?, now))
        };
        (10..100).find_map(look).unwrap()
    }

    #[test]
    fn a_silent_partner_behind_a_router_is_not_called_cut_off() {
        let at = |ip| format!("verbs1 ::ffff:{ip} 0 false 3 17 18 99 false 1f 0");
        let [own, partner] = ["127.0.0.1", "127.0.0.2"].map(|ip| Endpoint::parse(&at(ip)).unwrap());
        let clause = obstacle("no-such-link", [&own, &partner], Instant::now(), &|| {});
        assert!(clause.unwrap().contains("a route may be missing"));
    }

    #[test]
    fn only_an_answer_since_the_flow_began_shows_that_the_partner_is_there() {
        let after_30_s =
            |then| verdict(|now| Some(if now < 30 { (State::Trusted, -1) } else { then }));
        assert_eq!(after_30_s((State::Trusted, 30)), (true, 30));
        assert_eq!(after_30_s((State::Asking, -1)), (false, 33));
        assert_eq!(after_30_s((State::Trusted, -1)), (false, 58));
        assert_eq!(verdict(|_| None), (false, 14));
    }
}
