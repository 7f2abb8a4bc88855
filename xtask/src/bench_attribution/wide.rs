//! False alarms of `reproduce` with several nodes a trial or with `--slow`, and how many trials it
//! needs to find a node.

use anyhow::{Result, ensure};
use fleet_diagnosis::{Cause, Placement, Report};
use fleet_proto::{ReproduceSpec, Slowness};

use super::seeded::blamed;
use super::seeded::trials::{Fleet, experiment, on, timed_experiment, wide_spec};
use super::{MOST_FALSE_ALARMS, SOUND_FLEETS};

const EXPERIMENTS_A_CASE: u64 = 200;
const NODES: u32 = 64;
const WIDTH: u32 = 8;
const CARDS: u32 = 2;
const FLEET: Fleet = Fleet::alike(NODES, CARDS).in_racks_of(16);
/// How often a trial fails if it holds the bad part.
const FAILURE_RATE: f64 = 0.7;
/// The median experiment must prove a bad node within this many trials.
const MOST_TRIALS_FOR_A_NODE: usize = 64;

pub fn false_alarms() -> Result<()> {
    let is_false_alarm = |&seed: &u64| !blamed(&on_sound_nodes(seed)).is_empty();
    let false_alarms = (0..SOUND_FLEETS).filter(is_false_alarm).count();
    println!(
        "\nOf {SOUND_FLEETS} experiments with a flaky or unevenly slow job on sound nodes, \
         reproduce blames hardware in {false_alarms}."
    );
    ensure!(
        false_alarms <= MOST_FALSE_ALARMS,
        "reproduce blames sound nodes in more than {MOST_FALSE_ALARMS} experiments"
    );
    Ok(())
}

/// Half of the seeds have a flaky job and half a slow one. They go through every mix of a size, a
/// suspect or none, one trial at a time or several, and a way to be uneven.
fn on_sound_nodes(seed: u64) -> Report {
    let mut digits = seed as usize;
    let mut pick = |choices: usize| {
        let choice = digits % choices;
        digits /= choices;
        choice
    };
    let is_slow = pick(2) == 1;
    let narrowest = if is_slow { 1 } else { 2 };
    let (nodes, width) = [(NODES, WIDTH), (16, 4), (8, 8), (6, narrowest)][pick(4)];
    let fleet = Fleet::alike(nodes, CARDS).in_racks_of(nodes / 2);
    let spec = ReproduceSpec {
        suspects: (pick(2) == 1).then(|| "n3".into()).into_iter().collect(),
        parallel: [1, 4][pick(2)],
        slow: is_slow.then(Slowness::by_wall_time),
        ..wide_spec(width, CARDS)
    };
    let way = pick(4);
    if !is_slow {
        return experiment(seed, &spec, fleet, |_| [0.05, 0.15, 0.4, 0.8][way]);
    }

    let mut random = fastrand::Rng::with_seed(seed);
    let mut pace = 1.0;
    timed_experiment(&spec, fleet, |_, number| {
        let noise = random.f64();
        pace = match way {
            // Any time up to half as long again.
            0 => 1.0 + 0.5 * noise,
            // Now and then twice as long.
            1 => 1.0 + f64::from(noise < 0.15),
            // Slow spells, as when a file system is busy.
            2 if noise < 0.15 => 2.6 - pace,
            2 => pace,
            // A drift, with noise on top.
            _ => 1.0 + 0.01 * f64::from(number) + 0.3 * noise,
        };
        60.0 * pace
    })
}

pub fn trials_needed() -> Result<()> {
    let spec = wide_spec(WIDTH, CARDS);
    let failing = |part: &str, elsewhere: f64| {
        let part = part.to_owned();
        move |trial: &Placement<'_>| {
            if on(trial, &part) {
                FAILURE_RATE
            } else {
                elsewhere
            }
        }
    };
    println!("\nWith trials of {WIDTH} nodes out of {NODES}:");
    let median = measure("a node that fails 70%", "", |seed, node| {
        experiment(seed, &spec, FLEET, failing(node, 0.0))
    });
    measure(
        "the same, and 5% of the other trials fail",
        "",
        |seed, node| experiment(seed, &spec, FLEET, failing(node, 0.05)),
    );
    measure("a card that fails 70%", "/gpu1", |seed, card| {
        experiment(seed, &spec, FLEET, failing(card, 0.0))
    });
    let slow = ReproduceSpec {
        slow: Some(Slowness::by_wall_time()),
        ..spec.clone()
    };
    measure(
        "a node that is 30% slow, where times vary by 10%",
        "",
        |seed, node| {
            let mut random = fastrand::Rng::with_seed(seed);
            timed_experiment(&slow, FLEET, |trial, _| {
                let usual = 60.0 + 6.0 * random.f64();
                if on(trial, node) { 1.3 * usual } else { usual }
            })
        },
    );
    measure_rack(&spec);
    ensure!(
        median <= MOST_TRIALS_FOR_A_NODE,
        "a bad node takes more than {MOST_TRIALS_FOR_A_NODE} trials"
    );
    Ok(())
}

/// Plants a fault on each node in turn, or with `card` on that card of it. It gives the median
/// number of trials, with those that go on to look for a card or for a second culprit.
fn measure(what: &str, card: &str, run: impl Fn(u64, &str) -> Report) -> usize {
    let mut found = 0;
    let mut wrong = 0;
    let mut trials = Vec::new();
    for seed in 0..EXPERIMENTS_A_CASE {
        let node = format!("n{}", 1 + seed % u64::from(NODES));
        let bad = format!("{node}{card}");
        let report = run(seed, &bad);
        let blamed = blamed(&report);
        found += usize::from(blamed == [&bad]);
        wrong += usize::from(blamed.iter().any(|name| *name != bad && *name != node));
        trials.push(report.trials.len());
    }
    print_line(what, found, wrong, trials)
}

fn measure_rack(spec: &ReproduceSpec) {
    let chance = |trial: &Placement<'_>| {
        let mut racks = trial.shares.iter().map(|share| &share.node.labels["rack"]);
        if racks.any(|rack| rack == "r2") {
            FAILURE_RATE
        } else {
            0.0
        }
    };
    let mut found = 0;
    let mut wrong = 0;
    let mut trials = Vec::new();
    for seed in 0..EXPERIMENTS_A_CASE {
        let report = experiment(seed, spec, FLEET, chance);
        let follows_rack = report
            .findings
            .iter()
            .all(|finding| finding.follows == ["rack"]);
        found += usize::from(report.cause == Cause::Environment && follows_rack);
        wrong += usize::from(!blamed(&report).is_empty());
        trials.push(report.trials.len());
    }
    print_line("a rack of 16 that fails 70%", found, wrong, trials);
}

/// Gives the median of `trials`.
fn print_line(what: &str, found: usize, wrong: usize, mut trials: Vec<usize>) -> usize {
    trials.sort_unstable();
    let median = trials[trials.len() / 2];
    println!(
        "  {what}: found in {found} of {EXPERIMENTS_A_CASE}, in a median of {median} trials; sound \
         hardware blamed in {wrong}"
    );
    median
}
