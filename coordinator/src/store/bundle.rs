//! Many observations of one node, kept as one row of `events`.
//!
//! A node of eight cards makes over a thousand observations in a quick run, and a row for each would
//! swamp the store of a large fleet. The row holds one zstd frame. In it, each observation is its
//! length as a protobuf varint, and then the bytes that came in.

use std::io;

use fleet_proto::Observation;
use prost::Message;
use zstd::bulk::{Compressor, Decompressor};

use super::{Event, Result};

/// What the column `kind` says of a bundle.
pub(super) const KIND: &str = "bundle";
/// zstd's fastest ordinary level.
const COMPRESSION_LEVEL: i32 = 1;
/// A bundle takes no more observations once it has this many bytes.
const FULL_BYTES: usize = 64 << 10;
/// The observation that fills a bundle may be as large as any message.
const MAX_BYTES: usize = FULL_BYTES + 2 * fleet_proto::MAX_MESSAGE_BYTES;

/// Observations from one start of a node's agent, in order. Their tasks are all of one run.
pub struct Bundle {
    /// The node that they are from.
    pub node: String,
    /// The agent's start id.
    pub source: String,
    /// The sequence number of the last.
    pub(super) sequence: u64,
    /// The task of the first. The row is found by it, and deleted with it.
    pub(super) task: String,
    records: Vec<u8>,
}

impl Bundle {
    /// A bundle that begins with this event.
    pub fn new(first: Event) -> Self {
        let mut bundle = Self {
            node: first.node,
            source: first.source,
            sequence: first.sequence,
            task: first.observation.task,
            records: Vec::new(),
        };
        bundle.add_record(&first.bytes);
        bundle
    }

    /// Adds a later event of the same source.
    pub fn push(&mut self, event: &Event) {
        self.sequence = event.sequence;
        self.add_record(&event.bytes);
    }

    /// Whether it is to take no more.
    pub fn is_full(&self) -> bool {
        self.records.len() >= FULL_BYTES
    }

    fn add_record(&mut self, observation: &[u8]) {
        prost::encoding::encode_varint(observation.len() as u64, &mut self.records);
        self.records.extend_from_slice(observation);
    }
}

/// Makes the bytes of bundles' rows. Setting zstd up costs more than a bundle does, so one packer
/// serves many.
#[derive(Default)]
pub(super) struct Packer(Option<Compressor<'static>>);

impl Packer {
    pub(super) fn pack(&mut self, bundle: &Bundle) -> Result<Vec<u8>> {
        let compressor = match &mut self.0 {
            Some(compressor) => compressor,
            None => self
                .0
                .insert(Compressor::new(COMPRESSION_LEVEL).map_err(in_store)?),
        };
        compressor.compress(&bundle.records).map_err(in_store)
    }
}

/// Reads what a [`Packer`] made.
#[derive(Default)]
pub(super) struct Unpacker(Decompressor<'static>);

impl Unpacker {
    /// Calls `take` with each observation of a row, in order.
    pub(super) fn unpack(&mut self, row: &[u8], mut take: impl FnMut(Observation)) -> Result<()> {
        let stated_bytes = zstd::zstd_safe::get_frame_content_size(row).ok().flatten();
        let room = stated_bytes.unwrap_or(0).min(MAX_BYTES as u64);
        let records = self.0.decompress(row, room as usize).map_err(in_store)?;
        let mut rest = records.as_slice();
        while !rest.is_empty() {
            take(Observation::decode_length_delimited(&mut rest)?);
        }
        Ok(())
    }
}

fn in_store(error: io::Error) -> crate::Error {
    sqlx::Error::Decode(error.into()).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn event(random: &mut fastrand::Rng) -> Event {
        let observation = Observation {
            task: "t".repeat(random.usize(..300)),
            unix_ms: random.u64(..),
            ..Observation::default()
        };
        Event {
            node: "n1".into(),
            source: "start".into(),
            sequence: 1,
            bytes: observation.encode_to_vec(),
            observation,
        }
    }

    #[test]
    fn a_bundle_gives_back_what_went_in_and_a_row_that_is_cut_is_an_error() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut packer = Packer::default();
        let mut unpacker = Unpacker::default();
        for _ in 0..50 {
            let first = event(&mut random);
            let mut sent = vec![first.observation.clone()];
            let mut bundle = Bundle::new(first);
            for _ in 0..random.usize(..200) {
                let next = event(&mut random);
                bundle.push(&next);
                sent.push(next.observation);
            }
            let row = packer.pack(&bundle).unwrap();

            let mut read = Vec::new();
            unpacker.unpack(&row, |one| read.push(one)).unwrap();
            assert_eq!(read, sent);
            let cut = &row[..random.usize(1..row.len())];
            assert!(unpacker.unpack(cut, drop).is_err());
        }
    }
}
