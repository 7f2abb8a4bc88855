//! The statistics, one case at a time. `series` measures them on many.

use fleet_proto::usual::Figure;
use fleet_proto::{Baseline, Thresholds};

use super::{Sample, usual, weigh};
use crate::FigureState::{self, Drifted, Steady, Watched};
use crate::Trend;

/// One card's figures in one run.
pub(super) type Values = Vec<(Figure, f32)>;

/// The cards of one node, and what their last run left.
#[derive(Default)]
pub(super) struct Node {
    pub software: u32,
    pub baselines: Vec<Option<Baseline>>,
}

impl Node {
    /// Weighs a run of this node alone, as a rolling test is.
    pub(super) fn test(&mut self, cards: Vec<Values>) -> Vec<Trend> {
        self.baselines.resize(cards.len(), None);
        let mut samples = Vec::new();
        for (values, baseline) in cards.into_iter().zip(&self.baselines) {
            samples.push(Sample {
                device: "",
                node: "n1",
                setup: 0,
                conditions: 0,
                software: self.software,
                values,
                baseline: baseline.as_ref(),
            });
        }
        let trends = weigh(&samples, Thresholds::USUAL.slower_percent);
        self.baselines = trends
            .iter()
            .map(|trend| Some(trend.next.clone()))
            .collect();
        trends
    }

    /// Repeats a run, and gives the last state of the first card's first figure.
    fn repeat(&mut self, times: usize, cards: &[Values]) -> Option<FigureState> {
        let trends = (0..times).map(|_| self.test(cards.to_vec())).last()?;
        Some(trends[0].figures.first()?.state)
    }
}

fn speeds(all: &[f32]) -> Vec<Values> {
    let card = |&speed: &f32| vec![(Figure::MemoryGbPerS, speed)];
    all.iter().map(card).collect()
}

fn heat(peak_c: f32, coolest_c: f32, watts: f32) -> Values {
    vec![
        (Figure::PeakTemperatureC, peak_c),
        (Figure::CoolestTemperatureC, coolest_c),
        (Figure::HeatingPowerW, watts),
    ]
}

fn after_five_runs(cards: &[Values]) -> Node {
    let mut node = Node::default();
    assert_eq!(node.repeat(5, cards), None);
    node
}

#[test]
fn it_takes_three_runs_in_a_row_to_drift_and_half_the_way_back_to_recover() {
    let mut node = after_five_runs(&speeds(&[100.0, 100.0]));
    let runs = [
        (90.0, Watched),
        (90.0, Watched),
        (100.0, Steady),
        (90.0, Watched),
        (90.0, Watched),
        (90.0, Drifted),
        (95.0, Drifted),
        (98.0, Steady),
    ];
    for (speed, state) in runs {
        assert_eq!(node.repeat(1, &speeds(&[speed, 100.0])), Some(state));
    }
}

#[test]
fn neither_a_slow_drift_nor_a_long_wait_makes_a_new_normal() {
    let mut node = Node::default();
    for week in 0..80 {
        node.test(speeds(&[100.0 - 0.1 * week as f32, 100.0]));
    }
    assert_eq!(node.repeat(100, &speeds(&[92.0, 100.0])), Some(Drifted));
}

#[test]
fn a_card_that_scatters_is_given_more_room() {
    let mut node = Node::default();
    for speed in [100.0, 94.0, 103.0, 97.0, 105.0] {
        node.test(speeds(&[speed, 100.0]));
    }
    assert_eq!(node.repeat(3, &speeds(&[90.0, 100.0])), Some(Steady));
}

#[test]
fn peers_that_improve_blame_no_one() {
    let mut node = after_five_runs(&speeds(&[100.0; 4]));
    let others_faster = speeds(&[100.0, 120.0, 120.0, 120.0]);
    assert_eq!(node.repeat(3, &others_faster), Some(Steady));
}

#[test]
fn a_new_driver_moves_the_baseline_by_what_it_did_to_the_peers() {
    let mut node = after_five_runs(&speeds(&[100.0; 4]));
    node.software += 1;
    assert_eq!(node.repeat(1, &speeds(&[120.0; 4])), Some(Steady));
    let one_slower = speeds(&[110.0, 120.0, 120.0, 120.0]);
    assert_eq!(node.repeat(3, &one_slower), Some(Drifted));
}

#[test]
fn a_card_that_misses_the_first_run_under_a_slower_driver_learns_anew() {
    let mut node = after_five_runs(&speeds(&[100.0; 8]));
    let before_the_upgrade = node.baselines[0].clone();
    node.software += 1;
    node.test(speeds(&[90.0; 8]));
    node.baselines[0] = before_the_upgrade;
    assert_eq!(node.repeat(5, &speeds(&[90.0; 8])), None);
    assert_eq!(node.repeat(3, &speeds(&[90.0; 8])), Some(Steady));
}

#[test]
fn a_lone_card_learns_anew_under_a_new_driver_unless_it_had_drifted() {
    let mut node = after_five_runs(&speeds(&[100.0]));
    node.software += 1;
    assert_eq!(node.repeat(5, &speeds(&[80.0])), None);
    assert_eq!(node.repeat(3, &speeds(&[60.0])), Some(Drifted));
    node.software += 1;
    assert_eq!(node.repeat(10, &speeds(&[60.0])), Some(Drifted));
}

#[test]
fn a_lone_card_is_excused_by_a_warm_start_or_by_more_power() {
    let state = |now| after_five_runs(&[heat(65.0, 30.0, 200.0)]).repeat(3, &[now]);
    assert_eq!(state(heat(82.0, 30.0, 200.0)), Some(Drifted));
    assert_eq!(state(heat(82.0, 45.0, 200.0)), Some(Steady));
    assert_eq!(state(heat(82.0, 30.0, 280.0)), Some(Steady));
}

#[test]
fn a_card_that_is_fitted_in_winter_is_not_blamed_for_the_summer() {
    let cards = |peak_c| vec![heat(peak_c, 30.0, 200.0); 4];
    let mut node = after_five_runs(&cards(75.0));
    node.baselines[0] = None;
    node.repeat(12, &cards(63.0));
    assert_eq!(node.repeat(3, &cards(75.0)), Some(Steady));
}

#[test]
fn a_run_that_lacks_the_drifted_figure_cannot_clear_it() {
    let mut node = after_five_runs(&speeds(&[100.0]));
    node.repeat(3, &speeds(&[60.0]));
    let mut clears = |cards| !node.test(cards)[0].lacks_a_drifted_figure();
    assert!(!clears(vec![heat(65.0, 30.0, 200.0)]));
    assert!(clears(speeds(&[100.0])));
}

#[test]
fn learning_one_run_at_a_time_gives_the_mean_and_the_deviation_of_all() {
    let mut dice = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let values: Vec<_> = (0..dice.usize(2..=12))
            .map(|_| 600_000.0 + 9000.0 * dice.f32())
            .collect();
        let mut learnt = usual::unlearnt(Figure::TensorGflopPerS);
        for &value in &values {
            usual::learn(&mut learnt, value);
        }
        let mean = values.iter().sum::<f32>() / values.len() as f32;
        let squares: f32 = values.iter().map(|value| (value - mean).powi(2)).sum();
        let deviation = (squares / (values.len() - 1) as f32).sqrt();
        assert!((learnt.mean - mean).abs() < 1.0 && (learnt.deviation - deviation).abs() < 1.0);
    }
}
