//! False alarms and detection, on seeded series of weekly tests. `docs/performance.md` has the
//! tables that these tests print.

use std::f32::consts::TAU;

use fastrand::Rng;
use fleet_proto::usual::Figure;

use super::tests::{Node, Values};
use crate::FigureState;

const WEEKS: usize = 104;
const WEEKS_IN_A_YEAR: f32 = 52.0;
const WEEKS_BETWEEN_DRIVERS: usize = 26;
/// The week in which a planted fault begins.
const ONSET: usize = 32;
const SOUND_CARDS: usize = 2000;
const FAULTY_CARDS: usize = 100;
/// One run in a hundred loses a tenth of its speed for no lasting reason.
const GLITCH_RATE: f32 = 0.01;
const GLITCH_PERCENT: f32 = 10.0;
const SPEEDS: [Figure; 3] = [
    Figure::MemoryGbPerS,
    Figure::Fp32GflopPerS,
    Figure::TensorGflopPerS,
];

/// A sort of node, and its room. Each scatter is a standard deviation from run to run.
struct Site {
    name: &'static str,
    cards: usize,
    speed_scatter_percent: f32,
    peak_scatter_c: f32,
    room_scatter_c: f32,
    /// The room is this much warmer in summer than its mean, and as much cooler in winter.
    season_c: f32,
}

const SITES: [Site; 4] = [
    Site {
        name: "8 cards, steady",
        cards: 8,
        speed_scatter_percent: 0.5,
        peak_scatter_c: 1.0,
        room_scatter_c: 1.5,
        season_c: 3.0,
    },
    Site {
        name: "8 cards, noisy",
        cards: 8,
        speed_scatter_percent: 2.0,
        peak_scatter_c: 2.5,
        room_scatter_c: 3.0,
        season_c: 6.0,
    },
    Site {
        name: "2 cards",
        cards: 2,
        speed_scatter_percent: 1.0,
        peak_scatter_c: 1.5,
        room_scatter_c: 2.0,
        season_c: 6.0,
    },
    Site {
        name: "1 card",
        cards: 1,
        speed_scatter_percent: 2.0,
        peak_scatter_c: 1.5,
        room_scatter_c: 2.0,
        season_c: 6.0,
    },
];

/// How much slower, in percent, and how much hotter a card is so many weeks after the onset.
type Fault = fn(f32) -> (f32, f32);

const FAULTS: [(&str, Fault); 6] = [
    ("8% slower at once", |_| (8.0, 0.0)),
    ("20% slower at once", |_| (20.0, 0.0)),
    ("0.25% slower each week", |weeks| (0.25 * weeks, 0.0)),
    ("12 C hotter at once", |_| (0.0, 12.0)),
    ("20 C hotter at once", |_| (0.0, 20.0)),
    ("0.3 C hotter each week", |weeks| (0.0, 0.3 * weeks)),
];

/// A standard normal value, by the method of Box and Muller.
fn normal(dice: &mut Rng) -> f32 {
    (-2.0 * (1.0 - dice.f32()).ln()).sqrt() * (TAU * dice.f32()).cos()
}

impl Site {
    /// One card's figures. Each degree of heat also costs it 0.1% of its speed.
    fn figures(&self, dice: &mut Rng, room_c: f32, percent_lost: f32, hotter_c: f32) -> Values {
        let glitch = if dice.f32() < GLITCH_RATE {
            GLITCH_PERCENT
        } else {
            0.0
        };
        let lost = percent_lost + glitch + 0.1 * (room_c + hotter_c);
        let mut values = Vec::new();
        for figure in SPEEDS {
            let percent = 100.0 - lost + self.speed_scatter_percent * normal(dice);
            values.push((figure, 30.0 * percent));
        }
        // Half the tests begin on a card that is still warm from a job.
        let left_over_c = if dice.bool() { 10.0 * dice.f32() } else { 0.0 };
        let peak_c = 65.0 + room_c + hotter_c + self.peak_scatter_c * normal(dice);
        values.extend([
            (Figure::PeakTemperatureC, peak_c.round()),
            (
                Figure::CoolestTemperatureC,
                (32.0 + room_c + left_over_c).round(),
            ),
            (Figure::HeatingPowerW, 690.0 + 7.0 * normal(dice)),
        ]);
        values
    }

    /// Tests one node for two years, and gives the week in which each card was first suspect.
    /// A fault is planted in the first card.
    fn first_alarms(&self, dice: &mut Rng, fault: Option<Fault>) -> Vec<Option<usize>> {
        let mut node = Node::default();
        let mut alarms = vec![None; self.cards];
        let first_season = dice.f32();
        let mut lost_to_driver = 0.0;
        for week in 0..WEEKS {
            if week % WEEKS_BETWEEN_DRIVERS == 0 {
                node.software += 1;
                lost_to_driver = 3.0 * normal(dice);
            }
            let season = (TAU * (first_season + week as f32 / WEEKS_IN_A_YEAR)).sin();
            let room_c = self.season_c * season + self.room_scatter_c * normal(dice);
            let card = |index| {
                let (slower, hotter_c) = match (fault, week.checked_sub(ONSET)) {
                    (Some(fault), Some(weeks)) if index == 0 => fault(weeks as f32),
                    _ => (0.0, 0.0),
                };
                self.figures(dice, room_c, lost_to_driver + slower, hotter_c)
            };
            let trends = node.test((0..self.cards).map(card).collect());
            for (alarm, trend) in alarms.iter_mut().zip(trends) {
                let mut states = trend.figures.iter().map(|figure| figure.state);
                if states.any(|state| state == FigureState::Drifted) {
                    alarm.get_or_insert(week);
                }
            }
        }
        alarms
    }
}

#[test]
fn few_sound_cards_are_ever_suspect() {
    for site in &SITES {
        let mut dice = Rng::with_seed(1);
        let nodes = 0..SOUND_CARDS / site.cards;
        let alarms = nodes.flat_map(|_| site.first_alarms(&mut dice, None));
        let blamed = alarms.flatten().count();
        println!("{}: {blamed} of {SOUND_CARDS} sound cards", site.name);
        assert!(blamed <= SOUND_CARDS / 100);
    }
}

#[test]
fn most_planted_faults_are_found() {
    for site in &SITES {
        for (name, fault) in FAULTS {
            let mut dice = Rng::with_seed(2);
            let runs_taken = |_| {
                let week = site.first_alarms(&mut dice, Some(fault))[0]?;
                Some(week.checked_sub(ONSET)? + 1)
            };
            let mut delays: Vec<_> = (0..FAULTY_CARDS).filter_map(runs_taken).collect();
            delays.sort_unstable();
            let median = delays.get(delays.len() / 2).unwrap_or(&0);
            let found = delays.len();
            println!(
                "{}, {name}: {found} of {FAULTY_CARDS}, in {median} runs",
                site.name
            );
            if site.name == SITES[0].name {
                assert!(found >= FAULTY_CARDS * 85 / 100);
            }
        }
    }
}
