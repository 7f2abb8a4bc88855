//! Notes the lines that show a job making progress.
//!
//! They tell an error that the job survived from the one that ended it.

use std::collections::BTreeMap;

use fleet_proto::Headway as ProgressLine;

use crate::{fixed_regex, line};

/// How many lines are kept. The oldest make room.
const MOST_LINES: usize = 256;

/// The lines of progress seen so far, by their numbers.
#[derive(Default)]
pub(crate) struct ProgressLines(BTreeMap<u64, ProgressLine>);

impl ProgressLines {
    /// Notes the lines of progress in `text`, which ends within the line numbered `last_line`.
    pub(crate) fn note(&mut self, text: &[u8], last_line: u64) {
        let loss = fixed_regex!(r"(?i-u)loss\w*[[:punct:] ]{1,4}\d|\d avg\b");
        let step_or_speed = fixed_regex!(concat!(
            r"(?i-u)\b(?:epoch|step|iter\w*|batch)[ :=\[]+\d",
            r"|(?:tokens?|samples|images|it)/s|^\s*\d+\s+\d+\s+float\s"
        ));
        let text = String::from_utf8_lossy(text);
        for (number, text) in numbered_from_end(&text, last_line) {
            let finite_loss = loss.is_match(text);
            // wandb prints the last figures again as the job dies.
            if (finite_loss || step_or_speed.is_match(text)) && !text.contains("wandb:") {
                let progress = ProgressLine {
                    line: number,
                    rank: line::rank(text),
                    finite_loss,
                };
                self.0.insert(number, progress);
            }
        }
        while self.0.len() > MOST_LINES {
            self.0.pop_first();
        }
    }

    /// The lines, in order.
    pub(crate) fn into_lines(self) -> Vec<ProgressLine> {
        self.0.into_values().collect()
    }
}

/// The number of the last line of `text` that says that the work ended well.
///
/// A batch script says "job finished" whatever became of its program, so that does not count.
pub(crate) fn finished_line(text: &[u8], last_line: u64) -> Option<u64> {
    let finished = fixed_regex!(concat!(
        r"(?i-u)(?:training|test|evaluation)s? (?:\w+ )?(?:completed?|finished|passed)",
        r"|(?:completed|finished) successfully|all done|Avg bus bandwidth|Result = PASS",
        r"|exit (?:code|status):? 0\b|Started container|Loading NVIDIA UNIX"
    ));
    let text = String::from_utf8_lossy(text);
    numbered_from_end(&text, last_line)
        .find(|(_, line)| finished.is_match(line))
        .map(|(number, _)| number)
}

/// The lines of `text` with their numbers, the last one first.
fn numbered_from_end(text: &str, last_line: u64) -> impl Iterator<Item = (u64, &str)> {
    (1..=last_line).rev().zip(text.rsplit('\n'))
}
