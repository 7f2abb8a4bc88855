//! Measures the engine behind `analyze` and `reproduce`: its false alarms, its power and its speed.

// The engine's own tests use the same fleets.
#[path = "../../diagnosis/tests/attribution/seeded/mod.rs"]
mod seeded;

use std::collections::HashMap;

use anyhow::{Result, ensure};
use fleet_diagnosis::{OutcomeTable, Placement, Report, classify_failure};
use fleet_logs::Signatures;
use fleet_outcomes::OutcomeReader;
use rustix::time::{ClockId, clock_gettime};

use self::seeded::blamed;
use self::seeded::tables::{BAD_CARD, CARDS_A_NODE, Planted, Shape, sound_fleet, table};
use self::seeded::trials::{Fleet, SUSPECT, experiment, on, spec};

/// Of this many sound fleets, ...
const SOUND_FLEETS: u64 = 1000;
/// ... hardware may be blamed in at most this many.
const MOST_FALSE_ALARMS: usize = 5;
/// How many fleets are tried for each planted cause and each size of table.
const FLEETS_A_CAUSE: u64 = 100;
const EXPERIMENTS_A_CASE: u64 = 200;
const EIGHT_CARDS: Fleet = Fleet::new(4, 2);
const BACKGROUND_RATE: f64 = 0.02;
/// The median experiment must convict a named suspect within this many trials.
const MOST_TRIALS_FOR_A_SUSPECT: usize = 40;
/// Reading and judging a table may take this many times as long as reading it.
const MOST_TIMES_PARSING: f64 = 10.0;
/// Ten times the rows may take this many times as long.
const MOST_GROWTH: f64 = 15.0;

/// Runs every measurement, and then fails if any missed its bound.
pub fn run() -> Result<()> {
    if cfg!(debug_assertions) {
        return crate::again_in_release();
    }
    let signatures = Signatures::new(Vec::new())?;
    let results = [
        false_alarms(&signatures),
        power(&signatures),
        trials_needed(),
        speed(&signatures),
    ];
    results.into_iter().collect()
}

fn parse(text: &str, signatures: &Signatures) -> Result<OutcomeTable> {
    let mut reader = OutcomeReader::new(signatures, &[], classify_failure);
    reader.read(text.as_bytes())?;
    Ok(reader.into_table())
}

fn analyze(text: &str, signatures: &Signatures) -> Result<Report> {
    Ok(fleet_diagnosis::analyze("", parse(text, signatures)?, &[]))
}

/// The common rule that the engine is compared with: blame each card with three failures or more.
fn three_strikes(text: &str) -> Vec<String> {
    let mut failures = HashMap::<_, u32>::new();
    for line in text.lines().filter(|line| line.contains(",fail,")) {
        if let [_run, _job, node, gpu, ..] = line.split(',').collect::<Vec<_>>()[..] {
            *failures.entry(format!("{node}/gpu{gpu}")).or_default() += 1;
        }
    }
    failures.retain(|_, count| *count >= 3);
    failures.into_keys().collect()
}

fn false_alarms(signatures: &Signatures) -> Result<()> {
    let mut by_analyze = 0;
    let mut by_three_strikes = 0;
    for text in (0..SOUND_FLEETS).map(sound_fleet) {
        by_analyze += usize::from(!blamed(&analyze(&text, signatures)?).is_empty());
        by_three_strikes += usize::from(!three_strikes(&text).is_empty());
    }
    println!(
        "Of {SOUND_FLEETS} fleets with no hardware fault, analyze blames hardware in \
         {by_analyze}, and three strikes in {by_three_strikes}."
    );
    let by_reproduce = (0..SOUND_FLEETS)
        .filter(|&seed| !blamed(&flaky_job_on_sound_cards(seed)).is_empty())
        .count();
    println!(
        "Of {SOUND_FLEETS} experiments with a flaky job and sound cards, reproduce blames \
         hardware in {by_reproduce}."
    );
    ensure!(
        by_analyze.max(by_reproduce) <= MOST_FALSE_ALARMS,
        "that is more than {MOST_FALSE_ALARMS}"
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
        if spares_turing && trial.gpus[0].arch == "sm_75" {
            0.0
        } else {
            rate
        }
    })
}

fn power(signatures: &Signatures) -> Result<()> {
    use Planted::*;
    const NODES: u32 = 32;
    const CARDS: u32 = NODES * CARDS_A_NODE;
    const RUNS_A_CARD: [u32; 5] = [5, 10, 20, 40, 80];

    println!(
        "\nOf {FLEETS_A_CAUSE} fleets of {CARDS} cards, in how many the cause and nothing else is \
         found, at {RUNS_A_CARD:?} runs a card:"
    );
    let tables = |planted, runs_a_card: u32| {
        let shape = Shape {
            nodes: NODES,
            rows: CARDS * runs_a_card,
            large_runs: false,
            background: BACKGROUND_RATE,
        };
        (0..FLEETS_A_CAUSE).map(move |seed| table(seed, planted, shape))
    };
    for planted in [
        BadCard, HotCard, BadNode, CardAndJob, BuggyJob, PinnedJob, SizeBug, BadDriver, BadRack,
    ] {
        let mut found = [0; RUNS_A_CARD.len()];
        for (found, runs_a_card) in found.iter_mut().zip(RUNS_A_CARD) {
            for text in tables(planted, runs_a_card) {
                *found += usize::from(planted.is_found_in(&analyze(&text, signatures)?));
            }
        }
        println!("  {planted:?}: {found:?}");
    }
    let by_three_strikes = RUNS_A_CARD.map(|runs_a_card| {
        tables(BadCard, runs_a_card)
            .filter(|text| three_strikes(text) == [BAD_CARD])
            .count()
    });
    println!("  BadCard, by three strikes: {by_three_strikes:?}");
    Ok(())
}

fn trials_needed() -> Result<()> {
    println!();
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
            "that is more than {MOST_TRIALS_FOR_A_SUSPECT}"
        );
    }
    Ok(())
}

/// What some work gives, and the seconds of CPU that it takes.
fn timed<T>(work: impl FnOnce() -> T) -> (T, f64) {
    let began = clock_gettime(ClockId::ProcessCPUTime);
    let result = work();
    let spent = clock_gettime(ClockId::ProcessCPUTime) - began;
    (result, spent.tv_sec as f64 + spent.tv_nsec as f64 / 1e9)
}

fn speed(signatures: &Signatures) -> Result<()> {
    println!();
    let mut seconds_for_a_tenth = None;
    for rows in [100_000, 1_000_000, 10_000_000] {
        let shape = Shape {
            nodes: 2500,
            rows,
            large_runs: true,
            background: BACKGROUND_RATE,
        };
        let text = table(1, Planted::ManyCards, shape);
        let (_, splitting) = timed(|| {
            csv::Reader::from_reader(text.as_bytes())
                .into_records()
                .count()
        });
        let (outcomes, parsing) = timed(|| parse(&text, signatures));
        let outcomes = outcomes?;
        let (report, judging) = timed(|| fleet_diagnosis::analyze("", outcomes, &[]));
        let seconds = parsing + judging;
        println!(
            "{rows} rows over 10,000 GPUs: {seconds:.2} s of CPU, {:.1} times its own parsing and \
             {:.1} times the csv crate's; {} blamed, of 50 bad.",
            seconds / parsing,
            seconds / splitting,
            blamed(&report).len()
        );
        ensure!(
            seconds <= MOST_TIMES_PARSING * parsing,
            "that is more than {MOST_TIMES_PARSING} times its parsing"
        );
        ensure!(
            seconds_for_a_tenth.is_none_or(|before| seconds <= MOST_GROWTH * before),
            "that is more than {MOST_GROWTH} times a tenth of the rows"
        );
        seconds_for_a_tenth = Some(seconds);
    }
    Ok(())
}
