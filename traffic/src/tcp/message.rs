//! The small messages between the two ends, in a form that survives a link that damages data.
//!
//! A message is three words and a checksum, and a frame is three copies of that.

use std::io::{self, Read, Write};
use std::net::TcpStream;

use fleet_proto::flow_result::Problem;

use super::is_timeout;
use crate::pattern::{Pattern, WORD_BYTES};
use crate::secret::Secret;

const COPIES: usize = 3;
type Words = [u64; 4];
type Frame = [Words; COPIES];
const FRAME_BYTES: usize = size_of::<Frame>();
const _: () = assert!(FRAME_BYTES == COPIES * 4 * WORD_BYTES);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Message {
    /// The first on every connection: the listener's secret, and which connection this is.
    Hello(Secret, u32),
    /// The listener's answer, with the dialler's secret.
    Welcome(Secret),
    Ping,
    Pong,
    /// The sender has measured the latency.
    Pinged,
    /// Whether the sender's full-size packet arrived.
    FullSize(bool),
    /// The sender of this is ready for data, and its clock is running.
    Start,
    /// It has had all the data that it wants.
    Received,
    /// It is still running.
    Heartbeat,
    GivingUp(Problem),
    Goodbye,
}

impl Message {
    fn to_words(self) -> Words {
        let (kind, number, secret): (u32, u32, u128) = match self {
            Self::Hello(secret, number) => (1, number, secret.0),
            Self::Welcome(secret) => (2, 0, secret.0),
            Self::Ping => (3, 0, 0),
            Self::Pong => (4, 0, 0),
            Self::Pinged => (5, 0, 0),
            Self::FullSize(arrived) => (6, arrived.into(), 0),
            Self::Start => (7, 0, 0),
            Self::Received => (8, 0, 0),
            Self::Heartbeat => (9, 0, 0),
            Self::GivingUp(problem) => (10, problem as u32, 0),
            Self::Goodbye => (11, 0, 0),
        };
        let head = u64::from(kind) << 32 | u64::from(number);
        let high = (secret >> 64) as u64;
        let low = secret as u64;
        [head, high, low, Pattern::new(head, high).word(low)]
    }

    /// The message, if the checksum is right.
    fn from_words(words: Words) -> Option<Self> {
        let [head, high, low, _checksum] = words;
        let number = head as u32;
        let secret = Secret(u128::from(high) << 64 | u128::from(low));
        let message = match head >> 32 {
            1 => Self::Hello(secret, number),
            2 => Self::Welcome(secret),
            3 => Self::Ping,
            4 => Self::Pong,
            5 => Self::Pinged,
            6 => Self::FullSize(number == 1),
            7 => Self::Start,
            8 => Self::Received,
            9 => Self::Heartbeat,
            10 => Self::GivingUp(Problem::try_from(number.cast_signed()).ok()?),
            11 => Self::Goodbye,
            _ => return None,
        };
        (message.to_words() == words).then_some(message)
    }

    pub(super) fn to_frame(self) -> [u8; FRAME_BYTES] {
        bytemuck::cast([self.to_words().map(u64::to_le); COPIES])
    }
}

/// The message in a frame, if it can be recovered, and how many of its words were damaged.
fn recover(frame: [u8; FRAME_BYTES]) -> (Option<Message>, u64) {
    let copies = bytemuck::cast::<_, Frame>(frame).map(|copy| copy.map(u64::from_le));
    let majority = std::array::from_fn(|place| {
        let [first, second, third] = copies.map(|copy| copy[place]);
        first & second | first & third | second & third
    });
    let mut candidates = copies.into_iter().chain([majority]);
    let Some(message) = candidates.find_map(Message::from_words) else {
        return (None, 1);
    };
    let sent = message.to_words();
    let pairs = copies.iter().flat_map(|copy| copy.iter().zip(sent));
    let damaged = pairs.filter(|&(&got, sent)| got != sent).count();
    (Some(message), damaged as u64)
}

/// A connection that carries messages. It never blocks.
pub(super) struct Channel {
    pub stream: TcpStream,
    frame: [u8; FRAME_BYTES],
    /// How much of `frame` has arrived.
    filled: usize,
    pub damaged_words: u64,
}

impl Channel {
    pub(super) fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        Ok(Self {
            stream,
            frame: [0; FRAME_BYTES],
            filled: 0,
            damaged_words: 0,
        })
    }

    /// Messages are too few to fill a socket's buffer, so this has no need to wait.
    pub(super) fn send(&self, message: Message) -> io::Result<()> {
        (&self.stream).write_all(&message.to_frame())
    }

    /// The next message, if all of it has arrived. It reads nothing beyond that message.
    pub(super) fn receive(&mut self) -> io::Result<Option<Message>> {
        match self.stream.read(&mut self.frame[self.filled..]) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(length) => self.filled += length,
            Err(error) if is_timeout(&error) => {}
            Err(error) => return Err(error),
        }
        if self.filled < FRAME_BYTES {
            return Ok(None);
        }
        self.filled = 0;
        let (message, damaged_words) = recover(self.frame);
        self.damaged_words += damaged_words;
        let beyond_repair = || io::Error::other("a message was damaged beyond repair");
        message.map(Some).ok_or_else(beyond_repair)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn messages(secret: u128, number: u32) -> [Message; 12] {
        [
            Message::Hello(Secret(secret), number),
            Message::Welcome(Secret(secret)),
            Message::Ping,
            Message::Pong,
            Message::Pinged,
            Message::FullSize(true),
            Message::FullSize(false),
            Message::Start,
            Message::Received,
            Message::Heartbeat,
            Message::GivingUp(Problem::Blocked),
            Message::Goodbye,
        ]
    }

    proptest! {
        #![proptest_config(crate::tcp::tests::seeded())]

        #[test]
        fn a_message_survives_damage_and_counts_it(
            secret: u128,
            number: u32,
            place in 0..FRAME_BYTES,
            flip in 1..=u8::MAX,
        ) {
            for message in messages(secret, number) {
                let mut frame = message.to_frame();
                prop_assert!(recover(frame) == (Some(message), 0));
                frame[place] ^= flip;
                prop_assert!(recover(frame) == (Some(message), 1));
                // The next word of the next copy, and so on: no copy is left whole.
                for step in [40, 80] {
                    frame[(place + step) % FRAME_BYTES] ^= flip;
                }
                prop_assert!(recover(frame) == (Some(message), 3));
            }
        }

        #[test]
        fn the_same_damage_in_every_copy_is_detected(place in 0..32_usize, flip in 1..=u8::MAX) {
            for message in messages(7, 7) {
                let mut frame = message.to_frame();
                for copy in frame.chunks_mut(FRAME_BYTES / COPIES) {
                    copy[place] ^= flip;
                }
                prop_assert!(recover(frame) == (None, 1));
            }
        }
    }
}
