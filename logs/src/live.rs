//! Reads what a running job answers when it is asked: NCCL's RAS, and PyTorch's flight recorder.

use fleet_proto::Collectives;

use crate::dumps::{DumpError, flight_recorder, ras_json};
use crate::prefix;
use crate::ranks::RankReader;

/// Why an answer cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum AnswerError {
    /// It ends too soon.
    #[error("its answer was cut off")]
    CutOff,
    /// It is in no form that we know.
    #[error("its answer is in an unknown form")]
    UnknownForm,
}

impl From<DumpError> for AnswerError {
    fn from(error: DumpError) -> Self {
        match error {
            DumpError::CutOff => Self::CutOff,
            _ => Self::UnknownForm,
        }
    }
}

/// Reads the answers of RAS, one after the other. They are all JSON, or all text.
pub fn read_ras(answers: &[u8]) -> Result<Collectives, AnswerError> {
    if answers.trim_ascii_start().starts_with(b"{") {
        return Ok(ras_json::read(answers)?);
    }
    let mut reader = RankReader::default();
    for (number, line) in (1..).zip(String::from_utf8_lossy(answers).lines()) {
        reader.read(line, &prefix::split(line), number);
    }
    let ranks = reader.take().filter(|ranks| ranks.ras_answers > 0);
    Ok(Collectives {
        ranks: Some(ranks.ok_or(AnswerError::UnknownForm)?),
        // The text gives counts only where they differ.
        progress: Vec::new(),
    })
}

/// Reads one answer of a rank's flight recorder, which is JSON.
pub fn read_flight_recorder(rank: u32, answer: &[u8]) -> Result<Collectives, AnswerError> {
    let dump: flight_recorder::Dump = serde_json::from_slice(answer).map_err(DumpError::from)?;
    Ok(Collectives {
        progress: dump.progress().into_iter().collect(),
        ranks: Some(dump.into_facts(rank)),
    })
}
