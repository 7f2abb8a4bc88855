//! Reports on their way to clients.
//!
//! The report of 80,000 cards takes hundreds of MiB. So reports are made one at a time and then
//! compressed, and a slow reader holds only the compressed copy.

use std::collections::VecDeque;
use std::io::{self, BufReader, BufWriter, Cursor, Read};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use fleet_proto::ReportPiece;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::OwnedMutexGuard;
use tonic::Status;

/// How much of a report's JSON goes into one gRPC message.
const PIECE_BYTES: u64 = 256 << 10;
/// The reports of this many of the last runs stay in memory, since their watchers ask at once.
const KEPT: usize = 4;
/// zstd's fastest ordinary level.
const COMPRESSION_LEVEL: i32 = 1;

/// A report, or another answer, as compressed JSON.
pub type Packed = Arc<[u8]>;

/// Compresses a value's JSON, without ever holding all of that JSON.
pub fn pack(report: &impl Serialize) -> io::Result<Packed> {
    let mut out = BufWriter::new(zstd::Encoder::new(Vec::new(), COMPRESSION_LEVEL)?);
    serde_json::to_writer(&mut out, report)?;
    let encoder = out.into_inner().map_err(|error| error.into_error())?;
    Ok(encoder.finish()?.into())
}

/// Reads back what [`pack`] made.
pub fn unpack<T: DeserializeOwned>(packed: &Packed) -> io::Result<T> {
    let decoder = zstd::Decoder::with_buffer(&packed[..])?;
    Ok(serde_json::from_reader(BufReader::new(decoder))?)
}

/// The JSON in messages for a gRPC stream. Each is decompressed only when it is asked for.
pub fn pieces(report: Packed) -> io::Result<impl Iterator<Item = Result<ReportPiece, Status>>> {
    let mut decoder = zstd::Decoder::with_buffer(Cursor::new(report))?;
    Ok(std::iter::from_fn(move || {
        let mut json = Vec::new();
        match decoder.by_ref().take(PIECE_BYTES).read_to_end(&mut json) {
            Ok(0) => None,
            Ok(_) => Some(Ok(ReportPiece { json })),
            Err(error) => Some(Err(error.into())),
        }
    }))
}

/// The queue for making reports, and the reports of the runs that ended last.
#[derive(Default)]
pub struct Reports {
    /// Newest first.
    kept: Mutex<VecDeque<KeptReport>>,
    making: Arc<tokio::sync::Mutex<()>>,
}

struct KeptReport {
    run: u64,
    report: Packed,
}

impl Reports {
    /// Waits until no other report is being made.
    pub async fn turn(&self) -> Turn {
        Turn(self.making.clone().lock_owned().await)
    }

    /// Keeps the report of a run that has just ended, in place of the oldest.
    pub fn keep(&self, run: u64, report: Packed) {
        let mut kept = self.lock_kept();
        kept.push_front(KeptReport { run, report });
        kept.truncate(KEPT);
    }

    /// A run's report, if that is still in memory.
    pub fn kept(&self, run: u64) -> Option<Packed> {
        let kept = self.lock_kept();
        let found = kept.iter().find(|kept| kept.run == run)?;
        Some(found.report.clone())
    }

    fn lock_kept(&self) -> MutexGuard<'_, VecDeque<KeptReport>> {
        self.kept.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The right to gather and make one report. The next caller's turn comes when this is dropped.
pub struct Turn(OwnedMutexGuard<()>);

impl Turn {
    /// Makes a value and packs it, as [`Self::work`] does.
    pub async fn make<T: Serialize>(
        self,
        make: impl FnOnce() -> T + Send + 'static,
    ) -> Result<Packed, Status> {
        self.work(|| pack(&make())).await
    }

    /// Does slow work on a thread that may block, and then ends the turn.
    pub async fn work<T: Send + 'static>(
        self,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> Result<T, Status> {
        let Self(guard) = self;
        let task = tokio::task::spawn_blocking(move || {
            // The thread goes on if the caller hangs up, so the turn has to last as long as it
            // does.
            let _guard = guard;
            work()
        });
        match task.await {
            Ok(Ok(made)) => Ok(made),
            Ok(Err(_)) | Err(_) => Err(Status::internal("the report could not be made")),
        }
    }
}
