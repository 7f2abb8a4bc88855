//! The distributions that the simulation draws from.

use std::f64::consts::TAU;
use std::ops::Range;

use fastrand::Rng;

use super::time::{Period, Seconds};

/// More ways to draw from a generator.
pub trait Draw {
    /// True with this chance.
    fn happens(&mut self, chance: f64) -> bool;
    /// Any number in the range, each as likely.
    fn uniform(&mut self, range: Range<f64>) -> f64;
    /// A number in the range, as likely to be from 1 to 2 as from 10 to 20.
    fn log_uniform(&mut self, range: Range<f64>) -> f64;
    /// A whole number in the range, spread as by [`Draw::log_uniform`].
    fn mostly_small(&mut self, range: Range<usize>) -> usize;
    /// A length of time in the range, spread as by [`Draw::log_uniform`].
    fn mostly_short(&mut self, range: Period) -> Seconds;
    /// A heavy-tailed length of time. `spread` is the standard deviation of its logarithm.
    fn log_normal(&mut self, median: Seconds, spread: f64) -> Seconds;
    /// The wait for something that is as likely at any moment.
    fn wait(&mut self, mean_seconds: f64) -> Seconds;
    /// One of the items, each as likely.
    fn one_of<T: Copy>(&mut self, items: &[T]) -> T;
}

impl Draw for Rng {
    fn happens(&mut self, chance: f64) -> bool {
        self.f64() < chance
    }

    fn uniform(&mut self, range: Range<f64>) -> f64 {
        range.start + self.f64() * (range.end - range.start)
    }

    fn log_uniform(&mut self, range: Range<f64>) -> f64 {
        self.uniform(range.start.ln()..range.end.ln()).exp()
    }

    fn mostly_small(&mut self, range: Range<usize>) -> usize {
        let drawn = self.log_uniform(range.start as f64..range.end as f64);
        (drawn as usize).max(range.start)
    }

    fn mostly_short(&mut self, range: Period) -> Seconds {
        self.mostly_small(range.start as usize..range.end as usize) as Seconds
    }

    fn log_normal(&mut self, median: Seconds, spread: f64) -> Seconds {
        // The Box-Muller transform.
        let radius = (-2.0 * (1.0 - self.f64()).ln()).sqrt();
        let normal = radius * (TAU * self.f64()).cos();
        (median as f64 * (spread * normal).exp()).ceil() as Seconds
    }

    fn wait(&mut self, mean_seconds: f64) -> Seconds {
        (-mean_seconds * (1.0 - self.f64()).ln()).ceil() as Seconds
    }

    fn one_of<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.usize(..items.len())]
    }
}
