//! Decides why connections to the partner are not being made: a cut link, or a firewall.
//!
//! To TCP both are a time-out. But a firewall lets ARP through, so the kernel's table of neighbours
//! tells them apart. An answer from before the flow shows nothing, since the cable may have been
//! cut since. The kernel trusts such an answer for up to 50 s, unless we may make it ask again.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use fleet_platform::neighbours::{self, ArpSetup, Neighbour, State};
use fleet_proto::flow_result::Problem;

use super::control::LATENESS_LIMIT;
use super::endpoint::Endpoint;

/// A sound flow has connected before the first look at the table.
const LOOK_INTERVAL: Duration = Duration::from_millis(250);
/// TCP renews a neighbour's entry when it next sends, and not when it hears from it. So the closing
/// connections of an earlier flow can date an old answer this far into ours.
const ECHO_LIMIT: Duration = Duration::from_secs(1);
/// Refusals are tried again for this long.
const REFUSAL_LIMIT: Duration = Duration::from_millis(1500);
/// Attempts that meet silence go on for at least this long, because a link may only be lossy.
const TIMEOUT_LIMIT: Duration = Duration::from_secs(4);
/// A neighbour is absent when it has been asked for this long. The kernel asks once a second.
const ASKING_LIMIT: Duration = Duration::from_secs(4);
/// With its usual settings the kernel has asked by now: 45 s of trust, 5 of delay, and the asking.
const TRUST_LIMIT: Duration = Duration::from_secs(58);

/// Watches the attempts to reach the partner, and the kernel's entry for it.
pub(super) struct Reach<'a> {
    interface: &'a str,
    partner: Endpoint,
    began: Instant,
    last_look: Duration,
    has_asked_again: bool,
    signs: Signs,
}

/// What has been seen so far. Times are since the flow began.
#[derive(Default)]
struct Signs {
    /// The partner is in no subnet of the interface. If the kernel asks for it, a route is missing.
    is_routed: bool,
    /// The kernel had an answer from before the flow.
    was_cached: bool,
    /// One of this end's connections is open.
    is_connected: bool,
    /// A packet has come from the partner, or it has answered ARP.
    was_heard: bool,
    last_error: Option<io::Error>,
    /// Since when the kernel has asked for the partner, with no answer.
    asking_since: Option<Duration>,
    /// When the kernel last had a use for its entry.
    last_used: Duration,
}

impl<'a> Reach<'a> {
    pub(super) fn new(interface: &'a str, partner: Endpoint) -> Self {
        let neighbour = neighbours::find(interface, partner.address.ip())
            .ok()
            .flatten();
        Self {
            interface,
            partner,
            began: Instant::now(),
            last_look: Duration::ZERO,
            has_asked_again: false,
            signs: Signs {
                is_routed: !neighbours::is_on_link(interface, partner.address.ip()),
                was_cached: neighbour.is_some_and(|entry| entry.answered_ago.is_some()),
                ..Signs::default()
            },
        }
    }

    pub(super) fn note_error(&mut self, error: io::Error) {
        self.signs.last_error = Some(error);
    }

    pub(super) fn note_heard(&mut self) {
        self.signs.was_heard = true;
    }

    pub(super) fn note_connected(&mut self, is_connected: bool) {
        self.signs.is_connected = is_connected;
        self.signs.was_heard |= is_connected;
    }

    /// The problem and its description, once there is no use in waiting any longer.
    pub(super) fn verdict(&mut self) -> Option<(Problem, String)> {
        let now = self.began.elapsed();
        if now < self.last_look + LOOK_INTERVAL {
            return None;
        }
        self.last_look = now;
        let ip = self.partner.address.ip();
        // A table that cannot be read is like one with no entry: it shows no cut.
        let neighbour = neighbours::find(self.interface, ip).ok().flatten();
        self.signs.note_neighbour(now, neighbour);

        let is_trusted = neighbour.is_some_and(|entry| entry.state == State::Trusted);
        if is_trusted && now > ECHO_LIMIT && !self.signs.was_heard && !self.has_asked_again {
            self.has_asked_again = true;
            // Without the privilege, we wait until the kernel asks by itself.
            neighbours::ask_again(self.interface, ip).ok();
        }
        self.signs.verdict(now, self.partner)
    }
}

impl Signs {
    fn note_neighbour(&mut self, now: Duration, neighbour: Option<Neighbour>) {
        let Some(neighbour) = neighbour else {
            return;
        };
        if let Some(ago) = neighbour.answered_ago {
            // The partner's own requests make an entry too, but the kernel dates that far back.
            let is_new = if self.was_cached {
                ago + ECHO_LIMIT < now
            } else {
                ago < now + LOOK_INTERVAL
            };
            let was_asked = self
                .asking_since
                .is_some_and(|since| ago + since < now + LOOK_INTERVAL);
            let has_replied = was_asked && neighbour.state == State::Trusted;
            if has_replied {
                self.asking_since = None;
            }
            self.was_heard |= is_new || has_replied;
        }
        if neighbour.state == State::Asking {
            self.asking_since.get_or_insert(now);
        }
        if matches!(neighbour.state, State::Trusted | State::Asking) {
            self.last_used = now;
        }
    }

    /// Whether an attempt was turned down, as opposed to unanswered.
    fn refusal(&self) -> Option<&io::Error> {
        self.last_error.as_ref().filter(|error| match error.kind() {
            // The kernel says this both of a firewall's rejection and of its own failed ARP.
            ErrorKind::HostUnreachable => self.asking_since.is_none(),
            ErrorKind::TimedOut => false,
            _ => true,
        })
    }

    fn verdict(&self, now: Duration, partner: Endpoint) -> Option<(Problem, String)> {
        let address = partner.address;
        let ip = address.ip();
        let protocol = if ip.is_ipv4() {
            "ARP"
        } else {
            "neighbour discovery"
        };
        let blocked = |detail: String| Some((Problem::Blocked, detail));

        if let Some(error) = self.refusal().filter(|_| !self.is_connected) {
            let detail = format!("connections to {address} failed: {error}");
            return blocked(detail).filter(|_| now >= REFUSAL_LIMIT);
        }
        if let Some(asking_since) = self.asking_since {
            // Unlike ARP, neighbour discovery goes through the firewall.
            let may_be_filtered = ip.is_ipv6() && !self.was_heard;
            let cannot_answer = self.is_routed || partner.arp == ArpSetup::Ignores;
            let problem = if may_be_filtered || cannot_answer {
                Problem::Blocked
            } else if self.was_heard {
                Problem::BrokeOff
            } else {
                Problem::NoAnswer
            };
            let mut detail = format!("{ip} did not answer {protocol}");
            if self.is_routed {
                detail += ": it is in another subnet, and the interface has no gateway to it";
            } else if may_be_filtered {
                detail += ", as when a firewall drops ICMPv6 or the link is cut";
            }
            return (now >= asking_since + ASKING_LIMIT).then_some((problem, detail));
        }
        if self.is_connected {
            // The partner may be late. If it is kept out, it usually says so long before.
            let detail = format!("{address} took a connection, but the rest were not made");
            return blocked(detail).filter(|_| now >= LATENESS_LIMIT);
        }
        if self.was_heard {
            let detail = format!("connections to {address} timed out, although its port answers");
            return blocked(detail).filter(|_| now >= TIMEOUT_LIMIT);
        }
        let detail = format!(
            "connections to {address} timed out, and this node sent no {protocol} for it, as with \
             a firewall on this node, a router or a static entry"
        );
        blocked(detail).filter(|_| now >= (self.last_used + TIMEOUT_LIMIT).min(TRUST_LIMIT))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::secret::Secret;

    /// The state of the entry at some second, and the second of its last answer.
    type Entry = Option<(State, Option<f64>)>;

    /// Plays the table's history, and gives the verdict with the whole seconds that it took.
    fn play(mut signs: Signs, arp: ArpSetup, table: impl Fn(f64) -> Entry) -> (Problem, u64) {
        let partner = Endpoint {
            address: "10.0.0.2:7420".parse().unwrap(),
            secret: Secret(0),
            arp,
        };
        for look in 1..1000 {
            let now = LOOK_INTERVAL * look;
            let second = now.as_secs_f64();
            let neighbour = table(second).map(|(state, answered_at)| Neighbour {
                state,
                answered_ago: answered_at.map(|at| Duration::from_secs_f64(second - at)),
            });
            signs.note_neighbour(now, neighbour);
            if let Some((problem, _)) = signs.verdict(now, partner) {
                return (problem, now.as_secs());
            }
        }
        panic!("no verdict");
    }

    fn timing_out(table: impl Fn(f64) -> Entry) -> (Problem, u64) {
        let signs = Signs {
            was_cached: matches!(table(0.0), Some((_, Some(at))) if at < 0.0),
            ..Signs::default()
        };
        play(signs, ArpSetup::Plain, table)
    }

    const WARM: Entry = Some((State::Trusted, Some(-0.5)));
    const UNRESOLVED: Entry = Some((State::Asking, None));

    #[test]
    fn a_cold_cache_tells_a_cut_from_a_firewall_at_once() {
        assert_eq!(timing_out(|_| UNRESOLVED), (Problem::NoAnswer, 4));
        let answered = Some((State::Trusted, Some(0.0)));
        assert_eq!(timing_out(|_| answered), (Problem::Blocked, 4));
    }

    #[test]
    fn an_answer_from_before_the_flow_decides_nothing() {
        let after_30_s = |then: Entry| timing_out(|second| if second < 30.0 { WARM } else { then });
        let unanswered = Some((State::Asking, Some(-0.5)));
        assert_eq!(after_30_s(unanswered), (Problem::NoAnswer, 34));
        let answered = Some((State::Trusted, Some(29.9)));
        assert_eq!(after_30_s(answered), (Problem::Blocked, 30));
    }

    #[test]
    fn an_earlier_flows_last_packets_are_no_answer() {
        let verdict = timing_out(|second| match second {
            ..0.2 => WARM,
            ..30.0 => Some((State::Trusted, Some(0.2))),
            _ => Some((State::Asking, Some(0.2))),
        });
        assert_eq!(verdict, (Problem::NoAnswer, 34));
    }

    #[test]
    fn a_partner_that_was_never_asked_is_not_called_absent() {
        assert_eq!(timing_out(|_| None), (Problem::Blocked, 4));
        assert_eq!(
            timing_out(|_| Some((State::Fixed, None))),
            (Problem::Blocked, 4)
        );
        assert_eq!(
            timing_out(|_| Some((State::Unused, None))),
            (Problem::Blocked, 4)
        );
        assert_eq!(timing_out(|_| WARM), (Problem::Blocked, 58));
    }

    #[test]
    fn an_unreachable_host_is_a_rejection_only_if_arp_did_not_fail() {
        let unreachable = || Signs {
            last_error: Some(ErrorKind::HostUnreachable.into()),
            ..Signs::default()
        };
        let verdict = |entry: Entry| play(unreachable(), ArpSetup::Plain, |_| entry).0;
        assert_eq!(verdict(WARM), Problem::Blocked);
        assert_eq!(verdict(UNRESOLVED), Problem::NoAnswer);
    }

    #[test]
    fn silence_on_ipv6_may_be_a_firewalls() {
        let partner = Endpoint {
            address: "[fd00::2]:7420".parse().unwrap(),
            secret: Secret(0),
            arp: ArpSetup::Plain,
        };
        let signs = Signs {
            asking_since: Some(Duration::ZERO),
            ..Signs::default()
        };
        let (problem, _) = signs.verdict(ASKING_LIMIT, partner).unwrap();
        assert_eq!(problem, Problem::Blocked);
    }

    #[test]
    fn a_partner_in_another_subnet_lacks_a_route_and_is_not_called_absent() {
        let signs = Signs {
            is_routed: true,
            ..Signs::default()
        };
        let (problem, _) = play(signs, ArpSetup::Plain, |_| UNRESOLVED);
        assert_eq!(problem, Problem::Blocked);
    }

    #[test]
    fn a_partner_that_is_set_up_to_ignore_arp_is_not_called_absent() {
        let (problem, _) = play(Signs::default(), ArpSetup::Ignores, |_| UNRESOLVED);
        assert_eq!(problem, Problem::Blocked);
    }
}
