//! What the protocol needs of an adapter and of memory. Its tests bring their own.

use fleet_proto::Ending;

/// The words of one small message.
pub(super) type Frame = [u64; 5];

/// One of the two reliable connections between the ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Lane {
    /// Carries the data, and the messages about it, which therefore cannot overtake it.
    Main,
    /// Carries the greeting, and says why the main one has failed, which can then send no more.
    Side,
}

impl Lane {
    pub(super) const BOTH: [Self; 2] = [Self::Main, Self::Side];
}

/// Registered memory, as an adapter names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Region {
    pub address: u64,
    /// What this end's adapter needs to read it.
    pub local_key: u32,
    /// What the partner needs to write to it.
    pub remote_key: u32,
}

/// The start of the partner's buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Target {
    pub address: u64,
    pub key: u32,
}

/// Something that has finished.
#[derive(Debug)]
pub(super) enum Event {
    Received(Frame),
    /// The partner's adapter has acknowledged a message.
    Delivered(Lane),
    /// It has acknowledged the whole burst.
    Written,
    Failed(Lane, Fault),
}

/// Why a flow cannot go on.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Fault {
    /// What this end sent, or waited for, got no answer. The text is a clause.
    Unanswered(String),
    /// The fabric's set-up leaves no way to the partner.
    NoPath(String),
    /// The partner's adapter refused something, or what arrived made no sense.
    Broken(String),
    /// The partner has stopped, and could still say so.
    PartnerGaveUp {
        /// Its first full packets got no answer.
        only_small_packets: bool,
    },
    /// This node could not do its part, which says nothing of the network.
    Local(Box<Ending>),
}

impl From<Ending> for Fault {
    fn from(ending: Ending) -> Self {
        Self::Local(Box::new(ending))
    }
}

/// The connections to the partner. No call waits for it.
pub(super) trait Wire {
    /// Connects both lanes afresh, whatever state they were in.
    fn connect(&mut self) -> Result<(), Fault>;

    /// Queues a small message.
    fn send(&mut self, lane: Lane, frame: Frame) -> Result<(), Fault>;

    /// Queues one burst: all the writes that copy so many words to the partner.
    fn write(&mut self, from: Region, to: Target, words: usize) -> Result<(), Fault>;

    /// The next thing that has finished, if any has.
    fn poll(&mut self) -> Result<Option<Event>, Fault>;
}

/// The memory that bursts leave from and arrive in. Both ends have the same amount.
pub(super) trait Buffer {
    fn region(&self) -> Region;

    /// How many words it holds.
    fn capacity(&self) -> usize;

    /// Lets `fill` write its first words, ready for a burst.
    fn store(&mut self, words: usize, fill: &dyn Fn(&mut [u64])) -> Result<(), Ending>;

    /// Its first words, after a burst has arrived.
    fn load(&mut self, words: usize) -> Result<&[u64], Ending>;
}
