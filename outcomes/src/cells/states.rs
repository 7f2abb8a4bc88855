//! Reads how a run ended, in the words of schedulers, experiment trackers and people.

use std::sync::LazyLock;

use fleet_proto::outcome::{Ending, Result as RunResult};
use foldhash::HashMap;

use crate::columns::is_among;

/// What a cell says of how a run ended.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) enum State {
    Passed,
    Failed,
    OutOfMemory,
    /// Its container could not be started.
    NotSetUp,
    /// One of its nodes went down.
    NodeFailed,
    TimedOut,
    /// Someone or something else ended it.
    Stopped,
    NotEnded,
    /// It ran to its end, and has passed unless an exit code says otherwise.
    Finished,
    /// It is over. Some programs mean by this that it passed, and others that it was stopped.
    Terminated,
    /// Only an exit code can tell. `F` is "failed" to Slurm, and "finished" to PBS.
    SeeExitCode,
}

/// The words for each state, in lower case and with `_` between the parts of a phrase.
const WORDS: [(State, &str); 11] = [
    (
        State::Passed,
        "pass passed ok success succeeded successful completed complete cd",
    ),
    (
        State::Failed,
        "fail failed failure error errored crash crashed hang hung fault exit crashloopbackoff \
         backofflimitexceeded completed_with_errors",
    ),
    (
        State::OutOfMemory,
        "out_of_memory out_of_me oom oomkilled oom_killed",
    ),
    (
        State::NotSetUp,
        "errimagepull imagepullbackoff containercannotrun createcontainererror starterror",
    ),
    (
        State::NodeFailed,
        "node_fail node_failure node_failed boot_fail nf bf nodelost node_lost",
    ),
    (
        State::TimedOut,
        "timeout time_out timed_out timedout time_limit to deadlineexceeded",
    ),
    (
        State::Stopped,
        "cancelled canceled deadline preempted requeued resizing revoked skipped killed stopped \
         aborted interrupted evicted ca dl pr rq",
    ),
    (
        State::NotEnded,
        "pending running suspended queued waiting scheduled submitted held configuring completing \
         in_progress containercreating pend run psusp ususp ssusp pd cg r q h",
    ),
    (State::Finished, "finished done"),
    (State::Terminated, "terminated"),
    (State::SeeExitCode, "f c e ended exited"),
];
/// No phrase of [`WORDS`] is longer.
const LONGEST_PHRASE_BYTES: usize = 24;
/// The words that take back a pass, as in "Completed with errors".
const FAULT_WORDS: &str = "error errors failure failures failed exception exceptions";
/// Before one of those, these say that there was none.
const DENIALS: &str = "no not without any zero 0";

static STATE_OF_WORD: LazyLock<HashMap<&'static [u8], State>> = LazyLock::new(|| {
    let mut states = HashMap::default();
    for (state, words) in WORDS {
        states.extend(words.split(' ').map(|word| (word.as_bytes(), state)));
    }
    states
});

impl State {
    /// Reads a word, a phrase that starts with one, or an exit code.
    pub(crate) fn read(text: &str) -> Option<Self> {
        if let Some(state) = Self::of_phrase(text) {
            return Some(state);
        }
        if let Some(status) = super::status(text) {
            return Some(Self::of_status(status));
        }
        // Slurm writes "CANCELLED by 501", and cuts that to "CANCELLED+".
        let (word, rest) = text.split_once([' ', '+', ':', '(', ','])?;
        // Docker writes "Exited (1) 2 hours ago", and shells write "exit 0".
        if word.eq_ignore_ascii_case("exit") || word.eq_ignore_ascii_case("exited") {
            let mut numbers = rest.split(|letter: char| !letter.is_ascii_digit());
            let status = numbers.find_map(|digits| digits.parse().ok());
            return status.map(Self::of_status);
        }
        // An abbreviation counts only alone: "to be checked" is no time-out.
        let is_abbreviation = word.len() <= 2 && !word.eq_ignore_ascii_case("ok");
        match Self::of_phrase(word).filter(|_| !is_abbreviation)? {
            Self::Passed | Self::Finished if admits_fault(rest) => Some(Self::Failed),
            state => Some(state),
        }
    }

    pub(crate) fn of_status(status: i32) -> Self {
        if status == 0 {
            Self::Passed
        } else {
            Self::Failed
        }
    }

    /// Reads a word or a phrase, with nothing after it.
    pub(crate) fn of_phrase(text: &str) -> Option<Self> {
        let mut buffer = [0; LONGEST_PHRASE_BYTES];
        let phrase = buffer.get_mut(..text.len())?;
        for (plain, byte) in phrase.iter_mut().zip(text.bytes()) {
            *plain = match byte {
                b' ' | b'-' => b'_',
                other => other.to_ascii_lowercase(),
            };
        }
        STATE_OF_WORD.get(&*phrase).copied()
    }

    /// The run's result, before its error message or exit code is weighed.
    pub(crate) fn result(self) -> RunResult {
        match self {
            Self::Passed | Self::Finished => RunResult::Pass,
            Self::Failed | Self::NodeFailed => RunResult::Fail,
            Self::OutOfMemory => RunResult::OutOfMemory,
            Self::NotSetUp => RunResult::Setup,
            Self::TimedOut
            | Self::Stopped
            | Self::NotEnded
            | Self::Terminated
            | Self::SeeExitCode => RunResult::NoEvidence,
        }
    }

    pub(crate) fn ending(self) -> Ending {
        match self {
            Self::NodeFailed => Ending::NodeFail,
            Self::TimedOut => Ending::Timeout,
            _ => Ending::Unspecified,
        }
    }
}

/// Whether the rest of a phrase tells of a fault: "with errors", but not "without errors".
fn admits_fault(text: &str) -> bool {
    let text = text.to_ascii_lowercase();
    let words = text.split(|letter: char| !letter.is_alphanumeric());
    let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
    words.iter().enumerate().any(|(position, word)| {
        let word_before = words[..position].last().unwrap_or(&"");
        let counts_none = words[position + 1..] == ["0"];
        is_among(word, FAULT_WORDS) && !is_among(word_before, DENIALS) && !counts_none
    })
}

/// Whether the word for a stopped run is one that people also use for a crash.
pub(crate) fn may_mean_crash(text: &str) -> bool {
    let word = text.split(|letter: char| !letter.is_alphabetic()).next();
    word.is_some_and(|word| is_among(&word.to_ascii_lowercase(), "aborted killed"))
}

/// Reads true or false.
pub(crate) fn truth(text: &str) -> Option<bool> {
    let text = super::whole(text);
    let is_one_of = |words: [&str; 5]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
    if is_one_of(["true", "t", "yes", "y", "1"]) {
        Some(true)
    } else if is_one_of(["false", "f", "no", "n", "0"]) {
        Some(false)
    } else {
        None
    }
}
