//! Counts a sender's lost packets, and tells a path's losses from those of TCP's slow start.

use std::net::TcpStream;

use fleet_platform::tcp;

/// A warm-up has overflowed a queue if it lost more packets than chance takes from a lossy path...
const LEAST_LOST_IN_OVERSHOOT: u64 = 100;
/// ...and more than this many times the share that the rest of the flow lost.
const WARM_UP_LOSS_OVER_REST: f64 = 2.0;

/// The packets that the streams have sent so far, and those that they had to send again.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Packets {
    pub sent: u64,
    pub lost: u64,
}

impl Packets {
    pub(super) fn of(streams: &[TcpStream]) -> Self {
        let mut packets = Self::default();
        for sending in streams.iter().flat_map(tcp::sending) {
            packets.sent += sending.segments;
            packets.lost += sending.lost_segments;
        }
        packets
    }

    fn lost_share(self) -> f64 {
        self.lost as f64 / self.sent.max(1) as f64
    }

    /// Leaves out a warm-up whose losses did not go on. A lossy path keeps all its packets, since a
    /// short or stalled flow has few.
    pub(super) fn without_overshoot(self, warm_up: Self) -> Self {
        let rest = Self {
            sent: self.sent.saturating_sub(warm_up.sent),
            lost: self.lost.saturating_sub(warm_up.lost),
        };
        let has_overshot = warm_up.lost >= LEAST_LOST_IN_OVERSHOOT
            && warm_up.lost_share() > WARM_UP_LOSS_OVER_REST * rest.lost_share();
        if has_overshot && rest.sent > 0 {
            return rest;
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn packets(sent: u64, lost: u64) -> Packets {
        Packets { sent, lost }
    }

    #[test]
    fn a_warm_up_that_overshot_is_left_out() {
        let counted = packets(2_000, 210).without_overshoot(packets(900, 200));
        assert_eq!(counted, packets(1_100, 10));
    }

    #[test]
    fn a_flow_that_goes_on_losing_or_stalls_is_counted_whole() {
        let cases = [
            (packets(4_500, 450), packets(2_700, 270)),
            (packets(4_500, 51), packets(2_700, 51)),
            (packets(803, 123), packets(800, 120)),
            (packets(800, 120), packets(800, 120)),
        ];
        for (whole, warm_up) in cases {
            assert_eq!(whole.without_overshoot(warm_up), whole);
        }
    }
}
