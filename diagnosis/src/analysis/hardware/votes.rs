//! Adds up the votes of witnesses, and finds the time in which they point to a fault.
//!
//! A vote is the log of the odds that a witness gives for a fault, against a sound node. There is
//! one for each hypothesis of how bad the fault is. On a sound node the odds average 1, whatever
//! ties the witness's own runs together. So the chance that their product reaches x is at most 1/x.

use std::ops::Range;

/// The votes of some witnesses, the earliest first.
pub(in crate::analysis) struct Votes {
    hypotheses: usize,
    /// Those of the first witness, then those of the second, and so on.
    log_odds: Vec<f64>,
    /// The runs that the votes rest on, each with the number of its witness.
    pub(super) runs: Vec<(u32, u32)>,
}

/// The witnesses that speak for a fault most strongly.
pub(super) struct Window {
    pub(super) witnesses: Range<usize>,
    /// The price of having picked its beginning and its end, as a log of odds.
    pub(super) cost: f64,
    /// The log of the odds that the later witnesses give against the fault having gone on.
    pub(super) sound_since: f64,
}

/// What some votes say in all, as a log of odds for each hypothesis.
pub(in crate::analysis) struct Totals(Vec<f64>);

impl Votes {
    pub(super) fn new(hypotheses: usize, log_odds: Vec<f64>, runs: Vec<(u32, u32)>) -> Self {
        Self {
            hypotheses,
            log_odds,
            runs,
        }
    }

    pub(super) fn witnesses(&self) -> usize {
        self.log_odds.len() / self.hypotheses
    }

    /// Each witness's vote on one hypothesis.
    pub(super) fn on(&self, hypothesis: usize) -> impl Iterator<Item = f64> {
        let from_first = self.log_odds.iter().skip(hypothesis);
        from_first.step_by(self.hypotheses).copied()
    }

    pub(super) fn totals(&self) -> Totals {
        self.totals_of(&(0..self.witnesses()))
    }

    pub(super) fn totals_of(&self, witnesses: &Range<usize>) -> Totals {
        let total = |hypothesis| {
            let from_first = self.on(hypothesis).skip(witnesses.start);
            from_first.take(witnesses.len()).sum()
        };
        Totals((0..self.hypotheses).map(total).collect())
    }

    /// All witnesses, as a fault that was always there has them.
    pub(super) fn whole_window(&self) -> Window {
        Window {
            witnesses: 0..self.witnesses(),
            cost: 0.0,
            sound_since: 0.0,
        }
    }

    /// The best window under any hypothesis.
    pub(super) fn best_window(&self) -> Window {
        let mut best = self.whole_window();
        let mut best_score = f64::NEG_INFINITY;
        for hypothesis in 0..self.hypotheses {
            let (window, score) = self.best_window_on(hypothesis);
            if score > best_score {
                best = window;
                best_score = score;
            }
        }
        best
    }

    /// The run of votes with the greatest sum less its cost, found in one pass.
    fn best_window_on(&self, hypothesis: usize) -> (Window, f64) {
        let count = self.witnesses();
        let edge_cost = edge_cost(count);
        let cost_of = |witnesses: &Range<usize>| {
            let edges = u8::from(witnesses.start > 0) + u8::from(witnesses.end < count);
            f64::from(edges) * edge_cost
        };
        let mut best = 0..count;
        let mut best_score = f64::NEG_INFINITY;
        let mut start = 0;
        let mut sum = 0.0;
        for (index, vote) in self.on(hypothesis).enumerate() {
            let start_cost = if start > 0 { edge_cost } else { 0.0 };
            if sum - start_cost < -edge_cost {
                start = index;
                sum = 0.0;
            }
            sum += vote;
            let witnesses = start..index + 1;
            let score = sum - cost_of(&witnesses);
            if score > best_score {
                best = witnesses;
                best_score = score;
            }
        }
        let window = Window {
            cost: cost_of(&best),
            sound_since: -self.on(hypothesis).skip(best.end).sum::<f64>(),
            witnesses: best,
        };
        (window, best_score)
    }

    /// The runs of some witnesses, the earliest first.
    pub(super) fn runs_of(&self, witnesses: &Range<usize>) -> Vec<u32> {
        let runs = self.runs.iter();
        runs.filter(|(_, witness)| witnesses.contains(&(*witness as usize)))
            .map(|&(run, _)| run)
            .collect()
    }
}

/// The price of picking where among so many witnesses a fault began or ended, as a log of odds.
///
/// Neighbouring choices fit nearly as well as the best, which is worth about a factor of e.
pub(super) fn edge_cost(witnesses: usize) -> f64 {
    ((witnesses as f64).ln() - 1.0).max(1.0)
}

impl Totals {
    pub(super) fn new(by_hypothesis: Vec<f64>) -> Self {
        Self(by_hypothesis)
    }

    /// The log of the odds for a fault of any kind, with every hypothesis as likely beforehand.
    pub(super) fn log_odds(&self) -> f64 {
        let best = self.on(self.best_hypothesis());
        let relative: f64 = self.0.iter().map(|total| (total - best).exp()).sum();
        best + (relative / self.0.len() as f64).ln()
    }

    pub(super) fn best_hypothesis(&self) -> usize {
        let by_total = |&left: &usize, &right: &usize| self.0[left].total_cmp(&self.0[right]);
        (0..self.0.len()).max_by(by_total).unwrap_or(0)
    }

    pub(super) fn on(&self, hypothesis: usize) -> f64 {
        self.0[hypothesis]
    }

    /// The totals if these witnesses and others have one and the same fault.
    pub(super) fn with(&self, others: &Self) -> Self {
        let pairs = self.0.iter().zip(&others.0);
        Self(pairs.map(|(own, other)| own + other).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_best_window_is_the_one_that_trying_all_of_them_finds() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let count = random.usize(1..30);
            let log_odds: Vec<_> = (0..count).map(|_| 8.0 * random.f64() - 4.0).collect();
            let edge_cost = edge_cost(count);
            let mut wanted = f64::NEG_INFINITY;
            for start in 0..count {
                for end in start + 1..=count {
                    let edges = f64::from(u8::from(start > 0) + u8::from(end < count));
                    let sum: f64 = log_odds[start..end].iter().sum();
                    wanted = wanted.max(sum - edges * edge_cost);
                }
            }
            let window = Votes::new(1, log_odds.clone(), Vec::new()).best_window();
            let sum: f64 = log_odds[window.witnesses].iter().sum();
            assert!((sum - window.cost - wanted).abs() < 1e-9, "{log_odds:?}");
        }
    }

    #[test]
    fn odds_too_large_for_a_float_are_still_averaged() {
        let totals = Totals(vec![5000.0, 5000.0, -5000.0, -5000.0]);
        assert!((totals.log_odds() - (5000.0 - 2f64.ln())).abs() < 1e-9);
    }
}
