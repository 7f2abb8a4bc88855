//! The bytes of a recording's file.
//!
//! It starts with [`MAGIC`] and the version. Each frame then has the length of an entry, a CRC-32
//! of that length and the entry, and the entry as protobuf. Numbers are 32 bits, little-endian.

use fleet_proto::RecordingEntry;
use prost::Message;

const MAGIC: &[u8] = b"fleetctl recording\n";
/// Raised when an older reader would misread a file. A new field or kind of entry does not raise it.
const VERSION: u32 = 1;

/// Why none of a file can be read.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum FormatError {
    /// It does not start as a recording does.
    #[error("it is not a recording")]
    NotARecording,
    /// Another version of fleetctl wrote it.
    #[error("its format has version {0}, and this fleetctl reads version {VERSION}")]
    OtherVersion(u32),
}

/// What a file starts with.
pub fn header() -> Vec<u8> {
    [MAGIC, &VERSION.to_le_bytes()].concat()
}

/// Adds an entry's frame to `bytes`.
pub fn push_frame(bytes: &mut Vec<u8>, entry: &RecordingEntry) {
    let body = entry.encode_to_vec();
    let length = (body.len() as u32).to_le_bytes();
    bytes.extend(length);
    bytes.extend(checksum(length, &body).to_le_bytes());
    bytes.extend(body);
}

/// The length is covered too, so that the zeros which a crash can leave are no frame.
fn checksum(length: [u8; 4], body: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&length);
    hasher.update(body);
    hasher.finalize()
}

/// A file's entries, up to the first frame that is cut short or damaged.
pub struct Entries<'a> {
    unread: &'a [u8],
}

impl<'a> Entries<'a> {
    /// Checks the header. A file that ends within it has no entries.
    pub fn of(file: &'a [u8]) -> Result<Self, FormatError> {
        if header().starts_with(file) {
            return Ok(Self { unread: &[] });
        }
        let after_magic = file.strip_prefix(MAGIC);
        let (version, unread) = after_magic
            .and_then(<[u8]>::split_first_chunk)
            .ok_or(FormatError::NotARecording)?;
        match u32::from_le_bytes(*version) {
            VERSION => Ok(Self { unread }),
            other => Err(FormatError::OtherVersion(other)),
        }
    }

    /// Once the entries have run out, how many bytes were left over.
    pub fn unread_bytes(&self) -> usize {
        self.unread.len()
    }
}

impl Iterator for Entries<'_> {
    type Item = RecordingEntry;

    fn next(&mut self) -> Option<RecordingEntry> {
        let (length, rest) = self.unread.split_first_chunk()?;
        let (stated_checksum, rest) = rest.split_first_chunk()?;
        let (body, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        if checksum(*length, body) != u32::from_le_bytes(*stated_checksum) {
            return None;
        }
        let entry = RecordingEntry::decode(body).ok()?;
        self.unread = rest;
        Some(entry)
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use fleet_proto::PrintedPiece;
    use fleet_proto::recording_entry::News;

    use super::*;

    /// Some entries, the file that holds them, and where each one's frame ends.
    fn sample(dice: &mut Rng) -> (Vec<RecordingEntry>, Vec<u8>, Vec<usize>) {
        let mut entries = Vec::new();
        let mut file = header();
        let mut frame_ends = Vec::new();
        for _ in 0..dice.usize(1..8) {
            let piece = PrintedPiece {
                bytes: (0..dice.usize(..40)).map(|_| dice.u8(..)).collect(),
                ..PrintedPiece::default()
            };
            let entry = RecordingEntry {
                unix_ms: dice.u64(..3),
                news: dice.bool().then_some(News::Printed(piece)),
            };
            push_frame(&mut file, &entry);
            frame_ends.push(file.len());
            entries.push(entry);
        }
        (entries, file, frame_ends)
    }

    fn read(file: &[u8]) -> Vec<RecordingEntry> {
        Entries::of(file).unwrap().collect()
    }

    #[test]
    fn a_file_cut_at_any_byte_gives_the_entries_before_the_cut() {
        for seed in 0..100 {
            let (entries, file, frame_ends) = sample(&mut Rng::with_seed(seed));
            for cut in 0..=file.len() {
                let whole = frame_ends.partition_point(|&end| end <= cut);
                assert_eq!(read(&file[..cut]), entries[..whole], "seed {seed}, {cut}");
            }
        }
    }

    #[test]
    fn a_flipped_bit_ends_the_entries_and_never_changes_one() {
        for seed in 0..100 {
            let mut dice = Rng::with_seed(seed);
            let (entries, file, frame_ends) = sample(&mut dice);
            for at in header().len()..file.len() {
                let mut damaged = file.clone();
                damaged[at] ^= 1 << dice.u8(..8);
                let sound = frame_ends.partition_point(|&end| end <= at);
                assert_eq!(read(&damaged), entries[..sound], "seed {seed}, {at}");
            }
        }
    }

    #[test]
    fn zeros_after_the_last_frame_are_left_over() {
        let (entries, mut file, _) = sample(&mut Rng::with_seed(1));
        file.extend([0; 4096]);
        let mut reader = Entries::of(&file).unwrap();
        assert_eq!(reader.by_ref().collect::<Vec<_>>(), entries);
        assert_eq!(reader.unread_bytes(), 4096);
    }

    #[test]
    fn other_files_and_other_versions_are_refused() {
        let error = |file: &[u8]| Entries::of(file).err();
        assert_eq!(error(b"step 1"), Some(FormatError::NotARecording));
        assert_eq!(
            error(b"fleetctl recording\n\x02\0\0\0"),
            Some(FormatError::OtherVersion(2))
        );
    }

    #[test]
    fn version_1_keeps_its_bytes() {
        let file = b"fleetctl recording\n\x01\0\0\0\x02\0\0\0\x03\x1f\xb7\xaa\x08\x07";
        let heartbeat = RecordingEntry {
            unix_ms: 7,
            news: None,
        };
        assert_eq!(read(file), [heartbeat]);
    }
}
