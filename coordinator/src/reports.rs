//! Reports on their way to clients. That of 80,000 cards is hundreds of MiB, so they are made one at a time and kept
//! compressed, and a slow reader holds only that.

use std::collections::VecDeque;
use std::io::{self, BufWriter, Cursor, Read};
use std::sync::{Arc, Mutex, PoisonError};

use fleet_proto::ReportPiece;
use serde::Serialize;
use tokio::sync::OwnedMutexGuard;
use tonic::Status;

const PIECE_BYTES: u64 = 256 << 10;
/// Of the runs that ended last, since their watchers ask at once.
const KEPT: usize = 4;

/// JSON, compressed.
pub type Packed = Arc<[u8]>;

pub fn pack(report: &impl Serialize) -> io::Result<Packed> {
    let mut out = BufWriter::new(zstd::Encoder::new(Vec::new(), 1)?);
    serde_json::to_writer(&mut out, report)?;
    Ok(out
        .into_inner()
        .map_err(|error| error.into_error())?
        .finish()?
        .into())
}

pub fn unpack<T: serde::de::DeserializeOwned>(packed: &Packed) -> io::Result<T> {
    Ok(serde_json::from_reader(io::BufReader::new(
        zstd::Decoder::with_buffer(&packed[..])?,
    ))?)
}

pub fn pieces(report: Packed) -> io::Result<impl Iterator<Item = Result<ReportPiece, Status>>> {
    let mut reader = zstd::Decoder::with_buffer(Cursor::new(report))?;
    Ok(std::iter::from_fn(move || {
        let mut json = Vec::new();
        match reader.by_ref().take(PIECE_BYTES).read_to_end(&mut json) {
            Ok(0) => None,
            read => Some(read.map(|_| ReportPiece { json }).map_err(Status::from)),
        }
    }))
}

#[derive(Default)]
pub struct Reports {
    kept: Mutex<VecDeque<(u64, Packed)>>,
    making: Arc<tokio::sync::Mutex<()>>,
}

/// The right to gather and make one report.
pub struct Turn(OwnedMutexGuard<()>);

impl Turn {
    pub async fn make<T: Serialize>(
        self,
        make: impl FnOnce() -> T + Send + 'static,
    ) -> Result<Packed, Status> {
        self.work(|| pack(&make())).await
    }

    pub async fn work<T: Send + 'static>(
        self,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> Result<T, Status> {
        let Self(held) = self;
        let made = tokio::task::spawn_blocking(move || (work(), held).0).await;
        made.ok()
            .and_then(Result::ok)
            .ok_or_else(|| Status::internal("the report could not be made"))
    }
}

impl Reports {
    pub async fn turn(&self) -> Turn {
        Turn(self.making.clone().lock_owned().await)
    }

    pub fn keep(&self, run: u64, report: Packed) {
        let mut kept = self.kept.lock().unwrap_or_else(PoisonError::into_inner);
        kept.push_front((run, report));
        kept.truncate(KEPT);
    }

    pub fn kept(&self, run: u64) -> Option<Packed> {
        self.kept
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .iter()
            .find(|it| it.0 == run)
            .map(|it| it.1.clone())
    }
}
