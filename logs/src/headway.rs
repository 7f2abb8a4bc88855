//! Notes the lines that show a job to be getting on, which tell an error that it survived from its end.

use std::collections::BTreeMap;

use fleet_proto::Headway;

use crate::{fixed_regex, line};

/// The newest are kept.
const MOST_LINES: usize = 256;

#[derive(Default)]
pub struct Progress(BTreeMap<u64, Headway>);

impl Progress {
    /// `text` ends within the line `last_line`.
    pub fn note(&mut self, text: &[u8], last_line: u64) {
        let loss = fixed_regex!(r"(?i-u)loss\w*[[:punct:] ]{1,4}\d|\d avg\b");
        let other = fixed_regex!(
            r"(?i-u)\b(?:epoch|step|iter\w*|batch)[ :=\[]+\d|(?:tokens?|samples|images|it)/s|^\s*\d+\s+\d+\s+float\s"
        );
        for (line, text) in (1..=last_line)
            .rev()
            .zip(String::from_utf8_lossy(text).rsplit('\n'))
        {
            let finite_loss = loss.is_match(text);
            // wandb prints the last figures again as the job dies.
            if (finite_loss || other.is_match(text)) && !text.contains("wandb:") {
                self.0.insert(
                    line,
                    Headway {
                        line,
                        rank: line::rank(text),
                        finite_loss,
                    },
                );
            }
        }
        while self.0.len() > MOST_LINES {
            self.0.pop_first();
        }
    }

    pub fn into_lines(self) -> Vec<Headway> {
        self.0.into_values().collect()
    }
}

/// A batch script says "job finished" whatever became of its program, so that does not count.
pub fn finished_line(text: &[u8], last_line: u64) -> Option<u64> {
    let finished = fixed_regex!(
        r"(?i-u)(?:training|test|evaluation)s? (?:\w+ )?(?:completed?|finished|passed)|(?:completed|finished) successfully|all done|Avg bus bandwidth|Result = PASS|exit (?:code|status):? 0\b|Started container|Loading NVIDIA UNIX"
    );
    let text = String::from_utf8_lossy(text);
    (1..=last_line)
        .rev()
        .zip(text.rsplit('\n'))
        .find(|(_, line)| finished.is_match(line))
        .map(|(number, _)| number)
}
