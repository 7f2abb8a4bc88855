//! The votes of witnesses on whether a place makes runs fail, or hang.
//!
//! A fault dooms some share of the runs on its place, and the rest fare as they would anywhere. A
//! witness's odds are the mean of its runs' odds, so its runs share one vote.

use foldhash::HashMap;

use super::votes::{Totals, Votes};
use super::{Symptom, Tally, Testimony};
use crate::analysis::expectation::{Event, Expectations, Phase};
use crate::analysis::runs::Runs;
use crate::analysis::witnesses::Witnesses;
use crate::attribution::{LEAST_RATIO, Mark};

/// The shares of runs that a fault may doom.
const DOOMED_SHARES: [f64; 7] = [0.03, 0.08, 0.18, 0.35, 0.6, 0.85, 0.98];
/// A fault that dooms this share is worth acting on, however many runs fail anyway.
const SERIOUS_SHARE: f64 = 0.15;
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
/// A node shows how far chance scatters the nodes if its failures have this variance, ...
const LEAST_VARIANCE: f64 = 2.0;
/// ... and there are this many such nodes.
const FEWEST_NODES_FOR_SCATTER: usize = 8;
/// The median of the square of a standard normal variable, ...
const MEDIAN_SQUARE: f64 = 0.455;
/// ... and the relative error of that median among n, times the root of n.
const MEDIAN_SQUARE_ERROR: f64 = 2.3;
/// The scatter counts as far as it is this many of its errors above what chance gives.
const ERRORS_ALLOWED: f64 = 3.0;

/// The testimony on failures, or that on timeouts.
pub(in crate::analysis) struct Failures<'a> {
    runs: &'a Runs<'a>,
    expectations: &'a Expectations,
    /// The witnesses of the whole table, by owner and in all.
    by_owner: HashMap<Option<Mark>, f64>,
    in_all: f64,
    /// See [`Self::scatter`].
    scatter: f64,
}

/// What one witness saw.
#[derive(Clone, Default)]
struct Account {
    owner: Option<Mark>,
    /// The odds that its runs were doomed, for each time at which such runs may die.
    odds: [f64; 3],
}

impl<'a> Failures<'a> {
    pub(in crate::analysis) fn new(runs: &'a Runs<'a>, expectations: &'a Expectations) -> Self {
        let mut failures = Self {
            runs,
            expectations,
            by_owner: HashMap::default(),
            in_all: 0.0,
            scatter: 1.0,
        };
        for &run in &runs.in_order {
            let weight = f64::from(expectations.of(run).weight);
            *failures.by_owner.entry(runs.get(run).owner()).or_default() += weight;
            failures.in_all += weight;
        }
        failures.scatter = failures.measure_scatter();
        failures
    }

    /// How many times more the middling nodes differ from each other than chance would make them.
    ///
    /// It is 1 unless runs are tied in ways that the table does not show. All votes are divided by
    /// it, so that such ties are not taken for faults.
    pub(in crate::analysis) fn scatter(&self) -> f64 {
        self.scatter
    }

    fn measure_scatter(&self) -> f64 {
        let mut squares = Vec::new();
        for node in self.runs.table.nodes() {
            let listed = self.runs.on(node).iter().copied();
            let tested: Vec<u32> = listed.filter(|&run| self.is_tested_by(run)).collect();
            let tally = self.tally(node, &tested);
            let variance = tally.expected * (1.0 - tally.expected / tally.witnesses as f64);
            if variance >= LEAST_VARIANCE {
                squares.push((tally.seen - tally.expected).powi(2) / variance);
            }
        }
        if squares.len() < FEWEST_NODES_FOR_SCATTER {
            return 1.0;
        }
        squares.sort_by(f64::total_cmp);
        let measured = squares[squares.len() / 2] / MEDIAN_SQUARE;
        let by_chance = 1.0 + ERRORS_ALLOWED * MEDIAN_SQUARE_ERROR / (squares.len() as f64).sqrt();
        if measured > by_chance { measured } else { 1.0 }
    }

    /// The runs that teach nothing about a place: its node's, or in a table of one node, its own.
    fn runs_at_home(&self, place: Mark) -> &[u32] {
        let table = self.runs.table;
        let is_card_of_a_fleet = table.devices().contains(&place) && table.nodes().len() > 1;
        let node = is_card_of_a_fleet.then(|| self.runs.node_of_card(place));
        self.runs.on(node.flatten().unwrap_or(place))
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
        match self.expectations.last_phase(run) {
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
            strength(of_owner(&here), elsewhere).min(overall) / self.scatter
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

impl Testimony for Failures<'_> {
    fn symptom(&self) -> Symptom {
        match self.expectations.event {
            Event::Failure => Symptom::Failure,
            Event::Timeout => Symptom::Timeout,
        }
    }

    fn is_tested_by(&self, run: u32) -> bool {
        self.expectations.of(run).weight > 0.0
    }

    fn is_hit(&self, run: u32, place: Mark) -> bool {
        self.expectations.event.befell(self.runs.get(run)) && self.runs.used(run, place)
    }

    fn votes(&self, place: Mark, listed: &[u32]) -> Votes {
        let at_home = self.runs_at_home(place);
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
                    log_odds.push(strength * (1.0 - doomed + doomed * if_doomed).ln());
                }
            }
        }
        let runs = listed.iter().copied().zip(witnesses.of_runs).collect();
        Votes::new(hypotheses, log_odds, runs)
    }

    fn tally(&self, _place: Mark, listed: &[u32]) -> Tally {
        let witnesses = Witnesses::among(self.runs, listed);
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

    fn is_mild(&self, totals: &Totals, tally: &Tally) -> bool {
        let doomed = DOOMED_SHARES[totals.best_hypothesis() % DOOMED_SHARES.len()];
        doomed < SERIOUS_SHARE && tally.seen < LEAST_RATIO * tally.expected
    }
}
