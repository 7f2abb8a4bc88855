//! How likely each run was to fail if its node and cards are sound.
//!
//! That is learned from the runs on other nodes: from those of the same length, width, user, job
//! and labels, and from how the same user fared elsewhere in the same hour.
//!
//! Most failures of code come in a run's first minute, and a long run has more time to fail. So
//! where lengths are known, the first minute and the rest are fitted apart.

mod context;
mod exposure;
mod groupings;
mod risks;

use fleet_proto::outcome::{Ending, Result as RunResult};

use self::exposure::Hazards;
use self::groupings::Groupings;
use self::risks::Sample;
use super::runs::{MINUTE, Run, Runs, Seconds};
use super::witnesses::Witnesses;

/// A run that fails within this time has failed at its start.
pub(super) const START: Seconds = MINUTE;
/// No run is taken to be surer than this to fail.
const GREATEST_CHANCE: f32 = 0.97;

/// What is counted as going wrong. Crashes have a test of their own.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Event {
    /// A failure that a bad card could cause.
    Failure,
    /// The end of the run's time, which is how a job that hangs ends.
    Timeout,
}

impl Event {
    pub(super) fn befell(self, run: &Run) -> bool {
        match self {
            Self::Failure => run.result == RunResult::Fail && !run.crashed(),
            Self::Timeout => run.ending == Ending::Timeout,
        }
    }

    /// The run's length, if it tells when the event came. A timeout's tells only the limit.
    fn length_of(self, run: &Run) -> Option<Seconds> {
        run.length.filter(|_| self == Self::Failure)
    }

    /// The phase in which the run ended.
    pub(super) fn last_phase(self, run: &Run) -> Phase {
        match self.length_of(run) {
            None => Phase::Whole,
            Some(..=START) => Phase::Start,
            Some(_) => Phase::Later,
        }
    }

    /// Whether the run shows anything. One that was cut short shows that it lasted that long.
    pub(super) fn is_tested_by(self, run: &Run) -> bool {
        let outlasted_start = self.length_of(run).is_some_and(|length| length > START);
        self.befell(run) || run.result == RunResult::Pass || outlasted_start
    }
}

/// What is expected of one run.
#[derive(Clone, Copy, Default)]
pub(super) struct Expected {
    /// The share of its witness that it is. It is 0 for a run that shows nothing.
    pub(super) weight: f32,
    /// The chance that it fails at its start, or if it has no length, at all.
    pub(super) chance: f32,
    /// How many failures an ordinary run would have in the time that it lasted after its start.
    pub(super) exposure: f32,
    /// How many times as often as an ordinary run it fails in that time.
    pub(super) later_risk: f32,
    /// How many failures its length, width, user and job alone would lead one to expect.
    pub(super) by_workload: f32,
}

impl Expected {
    /// How many failures it should have. On average that is how many it has.
    pub(super) fn failures(&self) -> f64 {
        f64::from(self.chance + self.later_risk * self.exposure)
    }
}

/// When in a run the event came, or for how long it did not.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    /// The run has no length.
    Whole,
    Start,
    Later,
}

/// Whose witnesses the runs are grouped into. Retries spread over a node's cards, and so are more of
/// the cards' witnesses than of the node's.
#[derive(Clone, Copy, PartialEq)]
enum Level {
    Node,
    Card,
}

/// What is expected of every run, as a part of a node's witness and as a part of a card's.
pub(super) struct Levels {
    pub(super) of_nodes: Expectations,
    /// `None` if the table has no cards, or if they would be the same as the nodes'.
    of_cards: Option<Expectations>,
}

impl Levels {
    /// `left_out` tells for each run whether to disregard it.
    pub(super) fn fit(runs: &Runs<'_>, event: Event, left_out: &[bool]) -> Self {
        let shows_something =
            |&run: &u32| !left_out[run as usize] && event.is_tested_by(runs.get(run));
        let in_order = runs.in_order.iter().copied();
        let mut by_home: Vec<u32> = in_order.filter(shows_something).collect();
        let contexts = context::of_runs(runs, &by_home, event);
        by_home.sort_by_cached_key(|&run| runs.get(run).home);

        let mut of_nodes = Expectations::weighed(runs, event, &by_home, Level::Node);
        let mut of_cards = Expectations::weighed(runs, event, &by_home, Level::Card);
        let differs = |&run: &u32| of_nodes.of(run).weight != of_cards.of(run).weight;
        let levels_differ = by_home.iter().any(differs);
        for phase in [Phase::Whole, Phase::Start, Phase::Later] {
            let takes_part = |&run: &u32| match event.last_phase(runs.get(run)) {
                Phase::Later => phase != Phase::Whole,
                last => phase == last,
            };
            let listed: Vec<u32> = by_home.iter().copied().filter(takes_part).collect();
            if listed.is_empty() {
                continue;
            }
            let groupings = Groupings::new(runs, &listed, event, &contexts);
            of_nodes.fit_phase(runs, phase, &listed, &groupings);
            if levels_differ {
                of_cards.fit_phase(runs, phase, &listed, &groupings);
            }
        }
        Self {
            of_nodes,
            of_cards: levels_differ.then_some(of_cards),
        }
    }

    pub(super) fn of_cards(&self) -> &Expectations {
        self.of_cards.as_ref().unwrap_or(&self.of_nodes)
    }
}

/// What is expected of every run, at one level.
pub(super) struct Expectations {
    pub(super) event: Event,
    by_run: Vec<Expected>,
    /// The mean exposure of the runs that outlast their start.
    pub(super) typical_exposure: f64,
}

impl Expectations {
    /// Gives each run its share of its witness, so that a thousand retries teach as much as one run.
    fn weighed(runs: &Runs<'_>, event: Event, by_home: &[u32], level: Level) -> Self {
        let mut by_run = vec![Expected::default(); runs.len()];
        let mut weigh = |of_place: &[u32]| {
            let witnesses = Witnesses::among(runs, of_place);
            for (index, &run) in of_place.iter().enumerate() {
                by_run[run as usize].weight = witnesses.share(index) as f32;
            }
        };
        let first_card = |&run: &u32| runs.cards_of(run).first().copied();
        for of_home in by_home.chunk_by(|&left, &right| runs.get(left).home == runs.get(right).home)
        {
            if level == Level::Node {
                weigh(of_home);
                continue;
            }
            let mut by_card: Vec<_> = of_home.iter().map(|run| (first_card(run), *run)).collect();
            by_card.sort_by_key(|&(card, _)| card);
            for of_card in by_card.chunk_by(|(left, _), (right, _)| left == right) {
                weigh(&of_card.iter().map(|&(_, run)| run).collect::<Vec<_>>());
            }
        }
        Self {
            event,
            by_run,
            typical_exposure: 0.0,
        }
    }

    pub(super) fn of(&self, run: u32) -> &Expected {
        &self.by_run[run as usize]
    }

    /// Fits one phase on the runs that reached it.
    fn fit_phase(&mut self, runs: &Runs<'_>, phase: Phase, listed: &[u32], groupings: &Groupings) {
        let sample_of = |&number: &u32| {
            let run = runs.get(number);
            Sample {
                home: run.home,
                weight: self.of(number).weight,
                failed: self.event.befell(run) && self.event.last_phase(run) == phase,
                baseline: 1.0,
                risk: 1.0,
            }
        };
        let mut samples: Vec<Sample> = listed.iter().map(sample_of).collect();
        if phase == Phase::Later {
            self.set_exposures(runs, listed, &mut samples);
        } else {
            risks::set_one_baseline(&mut samples);
        }

        for groups in &groupings.of_workload {
            risks::adjust(&mut samples, groups);
        }
        for (&run, sample) in listed.iter().zip(&samples) {
            self.by_run[run as usize].by_workload += sample.expected();
        }
        let by_context = groupings.of_context(&samples);
        risks::scale_to_other_homes(&mut samples);
        risks::raise_to_worst_label(&mut samples, &groupings.of_labels);

        risks::adjust(&mut samples, &by_context);

        for (&run, sample) in listed.iter().zip(&samples) {
            let expected = &mut self.by_run[run as usize];
            if phase == Phase::Later {
                expected.exposure = sample.baseline;
                expected.later_risk = sample.risk;
            } else {
                expected.chance = sample.expected().min(GREATEST_CHANCE);
            }
        }
    }

    /// Makes each sample's baseline the failures that an ordinary run of its length and width would have.
    fn set_exposures(&mut self, runs: &Runs<'_>, listed: &[u32], samples: &mut [Sample]) {
        let listed_runs = || listed.iter().map(|&run| runs.get(run));
        let hazards = Hazards::fit(listed_runs().zip(samples.iter()));
        let mut exposure = 0.0;
        let mut weight = 0.0;
        for (run, sample) in listed_runs().zip(samples) {
            sample.baseline = hazards.exposure(run) as f32;
            exposure += f64::from(sample.weight * sample.baseline);
            weight += f64::from(sample.weight);
        }
        self.typical_exposure = exposure / weight;
    }
}
