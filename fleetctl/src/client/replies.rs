//! Collects the coordinator's streamed replies.

use anyhow::{Context, Result};
use fleet_proto::ReportPiece;
use serde::de::DeserializeOwned;
use serde::{Serialize, Serializer};
use tonic::{Response, Streaming};

/// JSON exactly as it was received, so that an older client drops no field of a newer coordinator.
pub struct RawJson(Vec<u8>);

impl Serialize for RawJson {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut deserializer = serde_json::Deserializer::from_slice(&self.0);
        serde_transcode::transcode(&mut deserializer, serializer)
    }
}

/// A JSON document, such as a report, in both of its forms.
pub struct Document<T> {
    /// What this version understands of it.
    pub parsed: T,
    /// All of it, for `--format json`.
    pub json: RawJson,
}

impl<T: DeserializeOwned> Document<T> {
    /// Parses the JSON, and keeps it.
    pub fn parse(json: Vec<u8>) -> serde_json::Result<Self> {
        Ok(Self {
            parsed: serde_json::from_slice(&json)?,
            json: RawJson(json),
        })
    }
}

/// Reads a stream to its end.
pub async fn collect<T>(reply: Response<Streaming<T>>) -> Result<Vec<T>> {
    let mut stream = reply.into_inner();
    let mut items = Vec::new();
    while let Some(item) = stream.message().await? {
        items.push(item);
    }
    Ok(items)
}

/// Reads a JSON document that comes in pieces.
pub async fn document<T: DeserializeOwned>(
    reply: Response<Streaming<ReportPiece>>,
) -> Result<Document<T>> {
    let mut stream = reply.into_inner();
    let mut json = Vec::new();
    while let Some(piece) = stream.message().await? {
        json.extend(piece.json);
    }
    Document::parse(json).context(
        "this fleetctl cannot read the coordinator's report: use the same version as the \
         coordinator",
    )
}
