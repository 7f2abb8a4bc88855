//! Turns the runs of a node or a card into votes on whether it makes them fail.
//!
//! A fault dooms some share of the runs on its place, and the rest fare as they would anywhere. A
//! witness's odds are the mean of its runs' odds, so its runs share one vote.

use foldhash::HashMap;

use super::Tally;
use super::votes::{Totals, Votes};
use crate::analysis::expectation::{Expectations, Phase};
use crate::analysis::runs::Runs;
use crate::analysis::witnesses::Witnesses;
use crate::attribution::Mark;

/// The shares of runs that a fault may doom.
const DOOMED_SHARES: [f64; 7] = [0.03, 0.08, 0.18, 0.35, 0.6, 0.85, 0.98];
/// When the doomed runs may die: the shares that do at their start, soon after it, and late.
const TIMINGS: [[f64; 3]; 4] = [
    [1.0, 0.0, 0.0],
    [0.2, 0.8, 0.0],
    [0.0, 0.5, 0.5],
    [0.0, 0.0, 1.0],
];
/// How long a doomed run lasts that dies soon, and one that dies late, in typical runs' exposures.
const LIFETIMES: [f64; 2] = [0.3, 1.5];
/// What is expected of a user rests on their witnesses elsewhere, and on this many more.
const PRIOR_WITNESSES: f64 = 2.0;
/// The runs of a place are given no credit for being more than this many times shorter than most.
const MOST_SHORTNESS: f64 = 2.0;

/// The witnesses of nodes, or those of cards.
pub(super) struct Jury<'a> {
    runs: &'a Runs<'a>,
    expectations: &'a Expectations,
    /// The witnesses of the whole table, by owner and in all.
    by_owner: HashMap<Option<Mark>, f64>,
    in_all: f64,
}

/// What one witness saw.
#[derive(Clone, Default)]
struct Account {
    owner: Option<Mark>,
    /// The odds that its runs were doomed, for each time at which such runs may die.
    odds: [f64; 3],
}

impl<'a> Jury<'a> {
    pub(super) fn new(runs: &'a Runs<'a>, expectations: &'a Expectations) -> Self {
        let mut by_owner = HashMap::<Option<Mark>, f64>::default();
        let mut in_all = 0.0;
        for (number, run) in (0..).zip(runs.iter()) {
            let weight = f64::from(expectations.of(number).weight);
            *by_owner.entry(run.owner()).or_default() += weight;
            in_all += weight;
        }
        Self {
            runs,
            expectations,
            by_owner,
            in_all,
        }
    }

    /// Whether the run is part of any witness.
    pub(super) fn has(&self, run: u32) -> bool {
        self.expectations.of(run).weight > 0.0
    }

    /// The share of runs that a fault dooms under a hypothesis.
    pub(super) fn doomed_share(hypothesis: usize) -> f64 {
        DOOMED_SHARES[hypothesis % DOOMED_SHARES.len()]
    }

    /// The votes of the listed runs, times `scale`. `at_home` are the runs that taught nothing.
    pub(super) fn votes(&self, listed: &[u32], at_home: &[u32], scale: f64) -> Votes {
        let allowance = self.allowance_for_short_runs(at_home);
        let witnesses = Witnesses::among(self.runs, listed);
        let mut accounts = vec![Account::default(); witnesses.sizes.len()];
        for (index, &run) in listed.iter().enumerate() {
            let account = &mut accounts[witnesses.of_runs[index] as usize];
            account.owner = self.runs.get(run).owner();
            let of_run = self.odds_if_doomed(run, allowance);
            for (sum, odds) in account.odds.iter_mut().zip(of_run) {
                *sum += witnesses.share(index) * odds;
            }
        }

        let hypotheses = self.timings().len() * DOOMED_SHARES.len();
        let mut log_odds = Vec::with_capacity(hypotheses * accounts.len());
        for (account, strength) in accounts.iter().zip(self.strengths(&accounts, at_home)) {
            for timing in self.timings() {
                let parts = timing.iter().zip(account.odds);
                let if_doomed: f64 = parts.map(|(share, odds)| share * odds).sum();
                for doomed in DOOMED_SHARES {
                    log_odds.push(scale * strength * (1.0 - doomed + doomed * if_doomed).ln());
                }
            }
        }
        let runs = listed.iter().copied().zip(witnesses.of_runs).collect();
        Votes::new(hypotheses, log_odds, runs)
    }

    pub(super) fn tally(&self, listed: &[u32]) -> Tally {
        self.tally_of(listed, &Witnesses::among(self.runs, listed))
    }

    pub(super) fn tally_of(&self, listed: &[u32], witnesses: &Witnesses) -> Tally {
        let mut tally = Tally {
            witnesses: witnesses.sizes.len(),
            ..Tally::default()
        };
        for (index, &run) in listed.iter().enumerate() {
            let share = witnesses.share(index);
            if self.expectations.event.befell(self.runs.get(run)) {
                tally.seen += share;
            }
            tally.expected += share * self.expectations.of(run).failures();
        }
        tally
    }

    /// The votes of the listed runs by whether each failed, and not by when it did, times `scale`.
    pub(super) fn totals_by_number(
        &self,
        listed: &[u32],
        witnesses: &Witnesses,
        scale: f64,
    ) -> Totals {
        let chances = self.chances(listed, witnesses);
        let mut passed = 0.0;
        let mut of_failures = Vec::new();
        for (index, &run) in listed.iter().enumerate() {
            if self.expectations.event.befell(self.runs.get(run)) {
                of_failures.push((witnesses.share(index), chances[index]));
            } else {
                passed += witnesses.share(index);
            }
        }
        let log_odds = |doomed: f64| {
            let of_failure =
                |&(share, chance): &(f64, f64)| share * (1.0 - doomed + doomed / chance).ln();
            let failed: f64 = of_failures.iter().map(of_failure).sum();
            scale * (failed + passed * (1.0 - doomed).ln())
        };
        Totals::new(DOOMED_SHARES.map(log_odds).into())
    }

    /// Each run's chance of failing on a sound place, if it had the mean length of these runs.
    ///
    /// Its own length will not do, since a failure cuts that short.
    fn chances(&self, listed: &[u32], witnesses: &Witnesses) -> Vec<f64> {
        let last_phase = |run: u32| self.expectations.event.last_phase(self.runs.get(run));
        let mut exposure = 0.0;
        let mut lasting = f64::MIN_POSITIVE;
        for (index, &run) in listed.iter().enumerate() {
            if last_phase(run) == Phase::Later {
                exposure += witnesses.share(index) * f64::from(self.expectations.of(run).exposure);
                lasting += witnesses.share(index);
            }
        }
        let mean_exposure = exposure / lasting;
        let tally = self.tally_of(listed, witnesses);
        let mean_chance = tally.expected / tally.witnesses.max(1) as f64;

        let chance_of = |&run: &u32| {
            let expected = self.expectations.of(run);
            let at_start = f64::from(expected.chance);
            let chance = match last_phase(run) {
                Phase::Whole => at_start,
                // What its risk would have been later is not known.
                Phase::Start => at_start.max(mean_chance),
                Phase::Later => at_start + f64::from(expected.later_risk) * mean_exposure,
            };
            chance.clamp(f64::EPSILON, 1.0)
        };
        listed.iter().map(chance_of).collect()
    }

    /// How much likelier than expected a place's runs are taken to fail after their start.
    ///
    /// Short runs may be short because they are trials, and those fail as often as whole runs do.
    fn allowance_for_short_runs(&self, at_home: &[u32]) -> f64 {
        let typical = self.expectations.typical_exposure;
        let mut exposure = PRIOR_WITNESSES * typical;
        let mut witnesses = PRIOR_WITNESSES;
        for &run in at_home {
            let expected = self.expectations.of(run);
            if expected.exposure > 0.0 && !self.runs.get(run).failed() {
                exposure += f64::from(expected.weight * expected.exposure);
                witnesses += f64::from(expected.weight);
            }
        }
        (typical * witnesses / exposure / MOST_SHORTNESS).max(1.0)
    }

    /// The odds of how a run ended if it was doomed, against a sound place, for each time of death.
    fn odds_if_doomed(&self, number: u32, allowance: f64) -> [f64; 3] {
        let run = self.runs.get(number);
        let expected = self.expectations.of(number);
        let is_hit = self.expectations.event.befell(run);
        let at_once = if is_hit {
            1.0 / f64::from(expected.chance)
        } else {
            0.0
        };
        let later = |lifetime: f64| {
            let lifetime = lifetime * self.expectations.typical_exposure;
            let lasted = (-f64::from(expected.exposure) / lifetime).exp();
            let risk = allowance * f64::from(expected.later_risk);
            let died = if is_hit {
                1.0 + 1.0 / (lifetime * risk)
            } else {
                1.0
            };
            lasted * died
        };
        match self.expectations.event.last_phase(run) {
            Phase::Whole => [at_once; 3],
            Phase::Start => [at_once, 1.0, 1.0],
            Phase::Later => [0.0, later(LIFETIMES[0]), later(LIFETIMES[1])],
        }
    }

    /// How much of a vote each witness gets.
    ///
    /// An error in what is expected of a user would repeat in all that user's witnesses. So
    /// together they count for no more than the witnesses elsewhere that the expectation rests on.
    fn strengths(&self, accounts: &[Account], at_home: &[u32]) -> Vec<f64> {
        let mut here = HashMap::<Option<Mark>, f64>::default();
        for account in accounts {
            *here.entry(account.owner).or_default() += 1.0;
        }
        let mut by_owner_at_home = HashMap::<Option<Mark>, f64>::default();
        let mut all_at_home = 0.0;
        for &run in at_home {
            let weight = f64::from(self.expectations.of(run).weight);
            *by_owner_at_home
                .entry(self.runs.get(run).owner())
                .or_default() += weight;
            all_at_home += weight;
        }
        let strength = |here: f64, elsewhere: f64| {
            1.0 / (1.0 + (here - 1.0) / (elsewhere.max(0.0) + PRIOR_WITNESSES))
        };
        let overall = strength(accounts.len() as f64, self.in_all - all_at_home);
        let of_account = |account: &Account| {
            let of_owner = |witnesses: &HashMap<Option<Mark>, f64>| {
                witnesses.get(&account.owner).copied().unwrap_or(0.0)
            };
            let elsewhere = of_owner(&self.by_owner) - of_owner(&by_owner_at_home);
            strength(of_owner(&here), elsewhere).min(overall)
        };
        accounts.iter().map(of_account).collect()
    }

    /// Where no run has a length, all timings come to the same.
    fn timings(&self) -> &'static [[f64; 3]] {
        if self.expectations.typical_exposure > 0.0 {
            &TIMINGS
        } else {
            &TIMINGS[..1]
        }
    }
}
