//! Asks a rank's own server for PyTorch's flight recorder: its last collectives.
//!
//! A socket is dialled only if the rank itself listens on it, and it is the job's own user's.

use std::error::Error;
use std::time::Duration;

use fleet_platform::listeners::{self, OwnedConnection};
use fleet_proto::gap::Kind;
use fleet_proto::{Collectives, Gap};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Bytes;
use hyper::client::conn::http1;
use hyper::{Request, StatusCode, header};
use hyper_util::rt::TokioIo;
use tokio::time::timeout;

use super::blocking;
use super::launch::WORKER_SOCKET;
use super::process_table::Entry;

const DEADLINE: Duration = Duration::from_secs(10);
/// The usual 2,000 collectives take about 1 MiB.
const MOST_BYTES: usize = 32 << 20;
/// NCCL's collectives and gloo's are recorded apart. A job that has both hangs in NCCL's.
const HANDLERS: [&str; 2] = ["/handler/dump_nccl_trace_json", "/handler/fr_trace_json"];

type AnyError = Box<dyn Error + Send + Sync>;

/// Asks once.
pub(super) async fn ask(entry: &Entry, rank: u32) -> Result<Collectives, Gap> {
    let failure = |reason: &dyn ToString| Gap::new(Kind::FlightRecorderFailed, reason.to_string());
    match timeout(DEADLINE, first_with_records(entry, rank)).await {
        Ok(Ok(Some(collectives))) => Ok(collectives),
        Ok(Ok(None)) => Err(Gap::new(Kind::NoFlightRecorder, "")),
        Ok(Err(error)) => Err(failure(&error)),
        Err(_) => Err(failure(&"it did not answer in time")),
    }
}

async fn first_with_records(entry: &Entry, rank: u32) -> Result<Option<Collectives>, AnyError> {
    for handler in HANDLERS {
        let Some(connection) = connect(entry).await? else {
            return Ok(None);
        };
        if let Some(answer) = post(connection, handler).await? {
            // A long answer would keep one of the agent's few threads from its other work.
            let read = move || fleet_logs::live::read_flight_recorder(rank, &answer);
            let reading = blocking::within(DEADLINE, read).await;
            let collectives = reading.ok_or("its answer is too long")??;
            if !collectives.progress.is_empty() {
                return Ok(Some(collectives));
            }
        }
    }
    Ok(None)
}

/// Gives `None` if the rank has no such server.
async fn connect(entry: &Entry) -> Result<Option<OwnedConnection>, AnyError> {
    let Some(start) = entry.variables.get(WORKER_SOCKET).map(String::from) else {
        return Ok(None);
    };
    let Entry { pid, user_id, .. } = *entry;
    let open = move || {
        // The ranks of a node are started with one value, so each adds something of its own to it.
        let mut paths = listeners::unix_paths_of(pid)?;
        paths.retain(|path| path.starts_with(&start));
        let Some(path) = paths.iter().min_by_key(|path| path.len()) else {
            return Ok(None);
        };
        OwnedConnection::open(pid, path, user_id).map(Some)
    };
    let opened = blocking::within(DEADLINE, open).await;
    Ok(opened.ok_or("its socket could not be opened in time")??)
}

/// Gives `None` if this build of PyTorch lacks the handler.
async fn post(connection: OwnedConnection, handler: &str) -> Result<Option<Bytes>, AnyError> {
    let (mut sender, traffic) = http1::handshake(TokioIo::new(connection.into_stream()?)).await?;
    let request = Request::post(handler)
        .header(header::HOST, "localhost")
        .header(header::CONTENT_LENGTH, 0)
        .header(header::CONNECTION, "close")
        .body(Empty::<Bytes>::new())?;
    let exchange = async move {
        let response = sender.send_request(request).await?;
        match response.status() {
            StatusCode::OK => {
                let body = Limited::new(response.into_body(), MOST_BYTES);
                Ok(Some(body.collect().await?.to_bytes()))
            }
            StatusCode::NOT_FOUND => Ok(None),
            status => Err(format!("it answered {status}").into()),
        }
    };
    // An error of the connection shows in the exchange too.
    let (answer, _) = tokio::join!(exchange, traffic);
    answer
}
