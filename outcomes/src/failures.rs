//! Asks the caller what kind of failure an error message or an exit status shows.

use fleet_logs::Signatures;
use fleet_proto::outcome::Result as RunResult;
use fleet_proto::outcome_table::FailureSign;
use foldhash::HashMap;

/// Tells what kind of failure a failed run had.
pub type Classify = fn(FailureSign) -> RunResult;

/// A [`Classify`] that is asked about each message once, since the same few recur.
pub(crate) struct Classifier<'a> {
    signatures: &'a Signatures,
    classify: Classify,
    classified: HashMap<String, RunResult>,
}

impl<'a> Classifier<'a> {
    pub(crate) fn new(signatures: &'a Signatures, classify: Classify) -> Self {
        Self {
            signatures,
            classify,
            classified: HashMap::default(),
        }
    }

    /// The kind of failure that the error message shows, or without one, the exit status.
    pub(crate) fn kind_of_failure(&mut self, error: &str, status: Option<i32>) -> RunResult {
        if !error.is_empty() {
            return self.kind_of_message(error);
        }
        match status {
            None | Some(0) => RunResult::Fail,
            Some(status) => (self.classify)(FailureSign::ExitStatus(status)),
        }
    }

    fn kind_of_message(&mut self, error: &str) -> RunResult {
        if let Some(&result) = self.classified.get(error) {
            return result;
        }
        let log = fleet_logs::read("", error.as_bytes(), self.signatures);
        let result = (self.classify)(FailureSign::Message(Box::new(log)));
        self.classified.insert(error.into(), result);
        result
    }
}
