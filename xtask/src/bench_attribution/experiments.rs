//! False alarms of `reproduce`, and how many trials it needs to convict a card.

use anyhow::{Result, ensure};
use fleet_diagnosis::{Placement, Report};

use super::seeded::blamed;
use super::seeded::trials::{Fleet, SUSPECT, experiment, on, spec};
use super::{MOST_FALSE_ALARMS, SOUND_FLEETS};

const EXPERIMENTS_A_CASE: u64 = 200;
const EIGHT_CARDS: Fleet = Fleet::new(4, 2);
/// The median experiment must convict a named suspect within this many trials.
const MOST_TRIALS_FOR_A_SUSPECT: usize = 40;

pub fn false_alarms() -> Result<()> {
    let by_reproduce = (0..SOUND_FLEETS)
        .filter(|&seed| !blamed(&flaky_job_on_sound_cards(seed)).is_empty())
        .count();
    println!(
        "\nOf {SOUND_FLEETS} experiments with a flaky job and sound cards, reproduce blames \
         hardware in {by_reproduce}."
    );
    ensure!(
        by_reproduce <= MOST_FALSE_ALARMS,
        "reproduce blames sound cards in more than {MOST_FALSE_ALARMS} experiments"
    );
    Ok(())
}

/// The seeds go through every mix of a suspect or none, a job that spares one architecture or
/// not, and three rates of failure.
fn flaky_job_on_sound_cards(seed: u64) -> Report {
    let suspect = seed.is_multiple_of(2).then_some(SUSPECT);
    let spares_turing = seed.is_multiple_of(3);
    let rate = [0.1, 0.4, 0.8][seed as usize / 6 % 3];
    experiment(seed, &spec(suspect), EIGHT_CARDS, |trial| {
        if spares_turing && trial.gpus().any(|gpu| gpu.arch == "sm_75") {
            0.0
        } else {
            rate
        }
    })
}

pub fn trials_needed() -> Result<()> {
    for (suspect, rate_elsewhere) in [(Some(SUSPECT), 0.0), (Some(SUSPECT), 0.02), (None, 0.0)] {
        let chance = |trial: &Placement<'_>| {
            if on(trial, SUSPECT) {
                0.6
            } else {
                rate_elsewhere
            }
        };
        let mut found = 0;
        let mut trials = Vec::new();
        for seed in 0..EXPERIMENTS_A_CASE {
            let report = experiment(seed, &spec(suspect), EIGHT_CARDS, chance);
            found += usize::from(blamed(&report) == [SUSPECT]);
            trials.push(report.trials.len());
        }
        trials.sort_unstable();
        let median = trials[trials.len() / 2];
        let named = if suspect.is_some() {
            "named"
        } else {
            "not named"
        };
        println!(
            "A card of 8 that fails 60%, {named}, the rest {rate_elsewhere}: found in {found} of \
             {EXPERIMENTS_A_CASE}, in a median of {median} trials."
        );
        ensure!(
            suspect.is_none() || median <= MOST_TRIALS_FOR_A_SUSPECT,
            "a named suspect takes more than {MOST_TRIALS_FOR_A_SUSPECT} trials"
        );
    }
    Ok(())
}
