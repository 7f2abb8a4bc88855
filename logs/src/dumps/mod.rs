//! Reads the files that are data and not lines: PyTorch's flight-recorder dumps, and RAS's JSON.

pub(crate) mod flight_recorder;
mod pickle;
pub(crate) mod ras_json;

use std::io::Read;

use fleet_proto::Ranks;
use memchr::memmem;

use crate::fixed_regex;

/// PyTorch keeps 2,000 collectives by default, which take 1 or 2 MiB with their stacks.
const MOST_BYTES: u64 = 64 << 20;
/// How much other text may stand before and after JSON.
const MOST_BYTES_AROUND: usize = 200;

/// Why a dump cannot be read. Each message follows the file's name.
#[derive(Debug, thiserror::Error)]
pub(crate) enum DumpError {
    #[error("it is a dump of over {} MiB; lower TORCH_FR_BUFFER_SIZE", MOST_BYTES >> 20)]
    TooLarge,
    #[error("it is a dump that was cut off; copy it again, or leave it out")]
    CutOff,
    #[error("it is nested more deeply, or repeats itself more, than any dump does; leave it out")]
    TooIntricate,
    #[error("it is a pickle with more than plain data (opcode {0:#04x}), and none of it was run")]
    NotPlainData(u8),
    #[error("it is a damaged dump ({0}); copy it again, or leave it out")]
    Damaged(String),
    #[error("it is a dump whose name gives no rank; name it as in trace_rank_7")]
    NoRank,
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

impl From<serde_json::Error> for DumpError {
    fn from(error: serde_json::Error) -> Self {
        if error.is_eof() {
            return Self::CutOff;
        }
        Self::Damaged(crate::recognise::quotation(&error.to_string()))
    }
}

/// The formats of dumps.
#[derive(Clone, Copy)]
pub(crate) enum DumpFormat {
    FlightRecorderPickle,
    FlightRecorderJson,
    RasJson,
}

impl DumpFormat {
    /// The format of a file that starts like this, if it is a dump.
    pub(crate) fn of(head: &[u8]) -> Option<Self> {
        if Self::is_pickle(head) {
            let has = |key: &&str| memmem::find(head, key.as_bytes()).is_some();
            // A job's folder may hold other pickles, such as its checkpoints.
            let is_dump = ["pg_config", "pg_status", "entries"].iter().any(has);
            return is_dump.then_some(Self::FlightRecorderPickle);
        }
        let head = String::from_utf8_lossy(&head[start_of_json(head)?..]);

        let of_flight_recorder = fixed_regex!(
            r#""(?:pg_config|pg_status|collective_seq_id|comm_lib_version)"\s*:|"entries"\s*:\s*\[\s*\["#
        );
        if fixed_regex!(r#""communicators(?:_count)?"\s*:"#).is_match(&head) {
            Some(Self::RasJson)
        } else if of_flight_recorder.is_match(&head) {
            Some(Self::FlightRecorderJson)
        } else {
            None
        }
    }

    pub(crate) fn is_pickle(head: &[u8]) -> bool {
        matches!(head, [0x80, 2..=5, ..])
    }

    /// Reads the dump in the file of that name.
    pub(crate) fn read(self, name: &str, stream: impl Read) -> Result<Ranks, DumpError> {
        let mut bytes = Vec::new();
        stream.take(MOST_BYTES + 1).read_to_end(&mut bytes)?;
        if bytes.len() as u64 > MOST_BYTES {
            return Err(DumpError::TooLarge);
        }
        let json = only_json(&bytes);
        let dump: flight_recorder::Dump = match self {
            Self::RasJson => return Ok(ras_json::read(json)?.ranks.unwrap_or_default()),
            Self::FlightRecorderJson => serde_json::from_slice(json)?,
            Self::FlightRecorderPickle => {
                serde_json::from_value(pickle::read(&bytes, flight_recorder::UNUSED_KEY)?)?
            }
        };
        Ok(dump.into_facts(rank_in(name).ok_or(DumpError::NoRank)?))
    }
}

/// Where JSON starts. A prompt, a fence of Markdown or the "OK" of RAS may stand before it.
fn start_of_json(bytes: &[u8]) -> Option<usize> {
    let start = bytes
        .iter()
        .take(MOST_BYTES_AROUND)
        .position(|&byte| byte == b'{')?;
    let before = &bytes[..start];
    let starts_line = before.ends_with(b"\n") || !before.iter().any(u8::is_ascii_graphic);
    starts_line.then_some(start)
}

/// The bytes without the little that stands around the JSON.
fn only_json(bytes: &[u8]) -> &[u8] {
    let json = &bytes[start_of_json(bytes).unwrap_or(0)..];
    match memchr::memrchr(b'}', json) {
        Some(end) if json.len() - end < MOST_BYTES_AROUND => &json[..=end],
        _ => json,
    }
}

/// PyTorch puts the rank at the end of a dump's name, after any prefix that the user chose.
fn rank_in(path: &str) -> Option<u32> {
    let name = path.rsplit(['/', '\\']).next()?;
    let last_number = crate::prefix::numbers_in(name).last();
    let rank = Ranks::named_in(name)
        .or(last_number)
        .or_else(|| Ranks::named_in(path));
    rank.filter(|&rank| rank < Ranks::MOST)
}
