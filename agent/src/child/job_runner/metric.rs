//! Takes the figures that `--metric` matches out of a job's output, as it comes.

use std::collections::VecDeque;

use fleet_proto::Trial;
use regex::bytes::Regex;

use crate::transcript::Stream;

/// Of more figures than this, the last count.
const MOST_FIGURES: usize = 10_000;
/// The rest of a longer line is not searched.
const MAX_LINE_BYTES: usize = 64 << 10;

/// The search of one trial's output.
pub(super) struct Metric {
    pattern: Regex,
    unfinished_out: Vec<u8>,
    unfinished_err: Vec<u8>,
    figures: VecDeque<f64>,
}

impl Metric {
    /// Gives `None` if the trial has no metric.
    pub(super) fn of(trial: &Trial) -> Result<Option<Self>, regex::Error> {
        let Some(slow) = trial.slow.as_ref().filter(|slow| !slow.metric.is_empty()) else {
            return Ok(None);
        };
        Ok(Some(Self {
            pattern: Regex::new(&slow.metric)?,
            unfinished_out: Vec::new(),
            unfinished_err: Vec::new(),
            figures: VecDeque::new(),
        }))
    }

    /// Takes in what the job has printed. It may end in the middle of a line.
    pub(super) fn feed(&mut self, stream: Stream, bytes: &[u8]) {
        // A progress bar ends its lines with a carriage return.
        let is_line_end = |byte: &u8| b"\n\r".contains(byte);
        for piece in bytes.split_inclusive(is_line_end) {
            let is_complete = piece.last().is_some_and(is_line_end);
            let text = &piece[..piece.len() - usize::from(is_complete)];
            let line = self.unfinished(stream);
            let room = MAX_LINE_BYTES - line.len();
            line.extend_from_slice(&text[..text.len().min(room)]);
            if is_complete {
                self.search_line(stream);
            }
        }
    }

    /// The median of the figures. A job's first steps are slow, and a median is blind to that.
    pub(super) fn finish(mut self) -> Option<f64> {
        self.search_line(Stream::Out);
        self.search_line(Stream::Err);
        let mut figures = Vec::from(self.figures);
        figures.sort_by(f64::total_cmp);
        figures.get(figures.len() / 2).copied()
    }

    fn unfinished(&mut self, stream: Stream) -> &mut Vec<u8> {
        match stream {
            Stream::Out => &mut self.unfinished_out,
            Stream::Err => &mut self.unfinished_err,
        }
    }

    fn search_line(&mut self, stream: Stream) {
        let line = std::mem::take(self.unfinished(stream));
        let matches = self.pattern.captures_iter(&line);
        let figures = matches.filter_map(|found| figure(found.get(1)?.as_bytes()));
        self.figures.extend(figures);
        let excess = self.figures.len().saturating_sub(MOST_FIGURES);
        self.figures.drain(..excess);
    }
}

/// Reads a positive number, whose thousands may be set apart by commas.
fn figure(text: &[u8]) -> Option<f64> {
    let text = std::str::from_utf8(text).ok()?.trim();
    // `[0-9.]+` also takes the full stop that ends a sentence.
    let number: f64 = text.trim_end_matches('.').replace(',', "").parse().ok()?;
    (number.is_finite() && number > 0.0).then_some(number)
}

#[cfg(test)]
mod tests {
    use fleet_proto::Slowness;

    use super::*;

    fn metric(pattern: &str) -> Metric {
        let slow = Slowness {
            metric: pattern.into(),
            ..Slowness::default()
        };
        let trial = Trial {
            slow: Some(slow),
            ..Trial::default()
        };
        Metric::of(&trial).unwrap().unwrap()
    }

    #[test]
    fn the_median_is_the_same_however_the_output_is_cut() {
        let output = b"took 9,000.5\ntook 0\rtook 12.\r\n\xff took nan\ntook 1e1\ntook 11";
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..100 {
            let mut metric = metric(r"took (\S+)$");
            for piece in output.chunks(random.usize(1..20)) {
                metric.feed(Stream::Out, piece);
                metric.feed(Stream::Err, b"7\n");
            }
            assert_eq!(metric.finish(), Some(12.0));
        }
    }

    #[test]
    fn endless_output_is_kept_within_bounds() {
        let mut metric = metric(r"(\d+) ms");
        metric.feed(Stream::Out, "1 ms\n".repeat(2 * MOST_FIGURES).as_bytes());
        metric.feed(Stream::Out, "5 ms\n".repeat(MOST_FIGURES).as_bytes());
        metric.feed(Stream::Err, &vec![b'x'; 3 * MAX_LINE_BYTES]);
        assert_eq!(metric.unfinished_err.len(), MAX_LINE_BYTES);
        assert_eq!(metric.finish(), Some(5.0));
    }

    #[test]
    fn output_with_no_match_has_no_figure() {
        let mut metric = metric(r"(\d+) ms");
        metric.feed(Stream::Out, b"done\n");
        assert_eq!(metric.finish(), None);
    }
}
