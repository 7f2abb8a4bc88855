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
        // The text lists processes and their counts only where they differ.
        ..Collectives::default()
    })
}

/// Reads one answer of a rank's flight recorder, which is JSON.
pub fn read_flight_recorder(rank: u32, answer: &[u8]) -> Result<Collectives, AnswerError> {
    let dump: flight_recorder::Dump = serde_json::from_slice(answer).map_err(DumpError::from)?;
    Ok(Collectives {
        progress: dump.progress().into_iter().collect(),
        ranks: Some(dump.into_facts(rank)),
        ..Collectives::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const RAS: &str = r#"{"communicators": [{"size": 2, "ranks": [
        {"rank": 0, "collective_counts": {"AllReduce": 7, "Broadcast": 1}},
        {"rank": 1, "collective_counts": {"AllReduce": 6, "Broadcast": 1}}]}]}"#;
    const SEND: &str = r#"{"entries": [{"record_id": 40, "process_group": ["0", ""],
        "collective_seq_id": 3, "profiling_name": "nccl:send 0->1", "is_p2p": true}]}"#;

    #[test]
    fn the_progress_of_ras_is_that_of_the_foremost_rank() {
        let answers = [RAS, &RAS.replace('6', "7"), &RAS.replace('7', "9")].concat();
        assert_eq!(read_ras(answers.as_bytes()).unwrap().progress, [8, 8, 10]);
    }

    #[test]
    fn a_send_is_progress_and_a_recorder_that_is_off_shows_none() {
        let progress = |dump: &str| read_flight_recorder(0, dump.as_bytes()).unwrap().progress;
        assert_ne!(progress(SEND), progress(&SEND.replace("40", "41")));
        assert!(progress(r#"{"pg_status": {}, "version": "2.10"}"#).is_empty());
    }

    #[test]
    fn an_answer_that_is_cut_off_anywhere_is_refused() {
        for end in 0..RAS.len() {
            assert!(read_ras(&RAS.as_bytes()[..end]).is_err(), "{end}");
        }
        for end in 0..SEND.len() {
            let outcome = read_flight_recorder(0, &SEND.as_bytes()[..end]);
            assert!(matches!(outcome, Err(AnswerError::CutOff)), "{end}");
        }
        assert!(read_ras(b"ERROR: Unknown command\n").is_err());
    }
}
