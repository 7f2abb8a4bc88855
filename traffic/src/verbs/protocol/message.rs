//! The small messages that the two ends exchange.

use crate::pattern::Pattern;
use crate::secret::Secret;
use crate::verbs::wire::{Frame, Target};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Message {
    /// The first from each end. It shows the secret of the end that receives it.
    Hello(Secret),
    /// Sent there and back, to measure the latency.
    Ping,
    /// Ends the pings.
    Latency { ns: u64 },
    /// The receiver has checked what it had, so the next burst may be written.
    Ready(Target),
    /// A burst has been written.
    Burst(Burst),
    /// The sender's time is up.
    Done,
    /// The flow cannot go on.
    GaveUp { only_small_packets: bool },
}

/// What the sender measured of one burst.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Burst {
    pub words: u64,
    /// From queueing its writes to the acknowledgement of the last.
    pub ns: u64,
    /// The sender was watching when it ended. Otherwise `ns` may be far too long.
    pub is_timed_well: bool,
}

impl Message {
    pub(super) fn encode(self) -> Frame {
        let body = match self {
            Self::Hello(Secret(secret)) => [1, secret as u64, (secret >> 64) as u64, 0],
            Self::Ping => [2, 0, 0, 0],
            Self::Latency { ns } => [3, ns, 0, 0],
            Self::Ready(target) => [4, target.address, target.key.into(), 0],
            Self::Burst(burst) => [5, burst.words, burst.ns, burst.is_timed_well.into()],
            Self::Done => [6, 0, 0, 0],
            Self::GaveUp { only_small_packets } => [7, only_small_packets.into(), 0, 0],
        };
        let [kind, first, second, third] = body;
        [kind, first, second, third, checksum(body)]
    }

    /// Gives `None` for a frame that was damaged on its way.
    pub(super) fn decode(frame: Frame) -> Option<Self> {
        let [kind, first, second, third, sum] = frame;
        if sum != checksum([kind, first, second, third]) {
            return None;
        }
        Some(match kind {
            1 => Self::Hello(Secret(u128::from(second) << 64 | u128::from(first))),
            2 => Self::Ping,
            3 => Self::Latency { ns: first },
            4 => Self::Ready(Target {
                address: first,
                key: second.try_into().ok()?,
            }),
            5 => Self::Burst(Burst {
                words: first,
                ns: second,
                is_timed_well: third != 0,
            }),
            6 => Self::Done,
            7 => Self::GaveUp {
                only_small_packets: first != 0,
            },
            _ => return None,
        })
    }
}

/// The link under test may damage data, and must not be able to change an address or a time.
fn checksum(body: [u64; 4]) -> u64 {
    let add = |sum, word| Pattern::new(sum, word).word(0);
    body.into_iter().fold(0, add)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_message_arrives_as_it_was_sent_or_not_at_all(
            first: u64, second: u64, flag: bool, bit in 0..320_usize,
        ) {
            let messages = [
                Message::Hello(Secret(u128::from(first) << 64 | u128::from(second))),
                Message::Ping,
                Message::Latency { ns: first },
                Message::Ready(Target { address: first, key: second as u32 }),
                Message::Burst(Burst { words: first, ns: second, is_timed_well: flag }),
                Message::Done,
                Message::GaveUp { only_small_packets: flag },
            ];
            for message in messages {
                let mut frame = message.encode();
                prop_assert!(Message::decode(frame) == Some(message), "{frame:?}");
                frame[bit / 64] ^= 1 << (bit % 64);
                prop_assert!(Message::decode(frame).is_none(), "{frame:?}");
            }
        }
    }
}
