//! Measures the engine behind `analyze` and `reproduce`: its false alarms, its power and its speed.

mod tables;
#[cfg(test)]
mod tests;
mod trials;

use std::collections::HashMap;

use anyhow::{Result, ensure};
use fleet_diagnosis::{Cause, OutcomeTable, Report};
use fleet_logs::Signatures;
use fleet_outcomes::Outcomes;

use self::tables::{BAD_CARD, NO_HARDWARE, Planted, Shape, table};
use self::trials::{SUSPECT, experiment, on, spec};

const FLEETS: u64 = 1000;
const MOST_FALSE_ALARMS: usize = 5;
const TRIES: u64 = 100;
const SMALL: Shape = Shape {
    nodes: 32,
    rows: 3000,
    gangs: false,
    background: 0.02,
};

fn parsed(text: &str, signatures: &Signatures) -> Result<OutcomeTable> {
    let mut outcomes = Outcomes::new(signatures, &[]);
    outcomes
        .read(text.as_bytes())
        .map(|()| outcomes.into_sheet())
}

fn analysed(text: &str, signatures: &Signatures) -> Result<Report> {
    Ok(fleet_diagnosis::analyze("", parsed(text, signatures)?, &[]))
}

fn blamed(report: &Report) -> Vec<&str> {
    let hardware = report
        .findings
        .iter()
        .filter(|finding| finding.cause == Cause::Hardware);
    hardware
        .flat_map(|finding| finding.devices.iter().chain(&finding.nodes))
        .map(String::as_str)
        .collect()
}

/// The peer: the cards with three failures or more.
fn three_strikes(text: &str) -> Vec<String> {
    let mut failures = HashMap::<_, u32>::new();
    for cells in text
        .lines()
        .filter(|line| line.contains(",fail,"))
        .map(|line| line.split(',').collect::<Vec<_>>())
    {
        *failures
            .entry(format!("{}/gpu{}", cells[2], cells[3]))
            .or_default() += 1;
    }
    failures
        .into_iter()
        .filter(|it| it.1 >= 3)
        .map(|it| it.0)
        .collect()
}

/// It was found, and nothing else was.
fn is_right(planted: Planted, report: &Report) -> bool {
    let told = |it: &fleet_diagnosis::Finding| {
        format!(
            "{} {}{}",
            it.cause,
            it.follows.join("+"),
            [&it.devices[..], &it.nodes]
                .concat()
                .iter()
                .map(|id| format!(" {id}"))
                .collect::<String>()
        )
    };
    let told = report
        .findings
        .iter()
        .map(told)
        .collect::<Vec<_>>()
        .join("; ");
    told == match planted {
        Planted::BuggyJob | Planted::PinnedJob => "code job",
        Planted::SizeBug => "code job+memory_mib",
        Planted::BadDriver => "environment driver",
        Planted::BadRack => "environment rack",
        Planted::BadCard => "hardware device n1/gpu1",
        Planted::HotCard => "hardware device+temp_c n1/gpu1",
        Planted::BadNode => "hardware node n1",
        Planted::CardAndJob => "hardware device n1/gpu1; code job",
        _ => "",
    }
}

fn sound_fleet(seed: u64) -> String {
    let mut random = fastrand::Rng::with_seed(seed);
    let nodes = 8 << random.u32(..6);
    let background = [0.005, 0.02, 0.05][random.usize(..3)];
    let shape = Shape {
        nodes,
        rows: 4 * nodes * (5 << random.u32(..4)),
        gangs: random.bool(),
        background,
    };
    table(seed, NO_HARDWARE[seed as usize % NO_HARDWARE.len()], shape)
}

fn false_alarms(signatures: &Signatures) -> Result<()> {
    let mut ours = 0;
    let mut peers = 0;
    for text in (0..FLEETS).map(sound_fleet) {
        ours += usize::from(!blamed(&analysed(&text, signatures)?).is_empty());
        peers += usize::from(!three_strikes(&text).is_empty());
    }
    println!(
        "Of {FLEETS} fleets with no hardware fault, analyze blames hardware in {ours}, and three strikes in {peers}."
    );
    let flaky = |seed: u64| {
        experiment(
            seed,
            &spec(seed.is_multiple_of(2).then_some(SUSPECT)),
            [4, 2],
            |it| match seed % 3 {
                0 if it.gpus[0].arch == "sm_75" => 0.0,
                _ => [0.1, 0.4, 0.8][seed as usize / 6 % 3],
            },
        )
    };
    let in_trials = (0..FLEETS)
        .filter(|&seed| !blamed(&flaky(seed)).is_empty())
        .count();
    println!(
        "Of {FLEETS} experiments with a flaky job and sound cards, reproduce blames hardware in {in_trials}."
    );
    ensure!(
        ours.max(in_trials) <= MOST_FALSE_ALARMS,
        "that is more than {MOST_FALSE_ALARMS}"
    );
    Ok(())
}

fn power(signatures: &Signatures) -> Result<()> {
    use Planted::*;
    const RUNS_A_CARD: [u32; 5] = [5, 10, 20, 40, 80];
    println!(
        "\nOf {TRIES} fleets of 128 cards, in how many the cause and nothing else is found, at {RUNS_A_CARD:?} runs a card:"
    );
    let tables = |planted, runs: u32| {
        (0..TRIES).map(move |seed| {
            table(
                seed,
                planted,
                Shape {
                    rows: 128 * runs,
                    ..SMALL
                },
            )
        })
    };
    for planted in [
        BadCard, HotCard, BadNode, CardAndJob, BuggyJob, PinnedJob, SizeBug, BadDriver, BadRack,
    ] {
        let found = |runs| {
            tables(planted, runs)
                .filter(|text| analysed(text, signatures).is_ok_and(|it| is_right(planted, &it)))
                .count()
        };
        println!("  {planted:?}: {:?}", RUNS_A_CARD.map(found));
    }
    let by_peer = |runs| {
        tables(BadCard, runs)
            .filter(|text| three_strikes(text) == [BAD_CARD])
            .count()
    };
    println!(
        "  BadCard, by three strikes: {:?}",
        RUNS_A_CARD.map(by_peer)
    );
    Ok(())
}

fn trials_needed() -> Result<()> {
    println!();
    for (suspect, elsewhere) in [(Some(SUSPECT), 0.0), (Some(SUSPECT), 0.02), (None, 0.0)] {
        let run = |seed| {
            experiment(seed, &spec(suspect), [4, 2], |it| {
                if on(it, SUSPECT) { 0.6 } else { elsewhere }
            })
        };
        let reports: Vec<_> = (0..2 * TRIES).map(run).collect();
        let mut trials: Vec<_> = reports.iter().map(|report| report.trials.len()).collect();
        trials.sort_unstable();
        let right = reports.iter().filter(|it| blamed(it) == [SUSPECT]).count();
        let median = trials[trials.len() / 2];
        let named = if suspect.is_some() {
            "named"
        } else {
            "not named"
        };
        println!(
            "A card of 8 that fails 60%, {named}, the rest {elsewhere}: found in {right} of {}, in a median of {median} trials.",
            trials.len()
        );
        ensure!(suspect.is_none() || median <= 40, "that is more than 40");
    }
    Ok(())
}

fn cpu_seconds<T>(work: impl FnOnce() -> T) -> (T, f64) {
    let now = || rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
    let began = now();
    let result = work();
    let spent = now() - began;
    (result, spent.tv_sec as f64 + spent.tv_nsec as f64 / 1e9)
}

fn speed(signatures: &Signatures) -> Result<()> {
    let mut wholes = Vec::new();
    println!();
    for rows in [100_000, 1_000_000, 10_000_000] {
        let text = table(
            1,
            Planted::ManyCards,
            Shape {
                nodes: 2500,
                rows,
                gangs: true,
                background: 0.02,
            },
        );
        let ((), splitting) = cpu_seconds(|| {
            csv::Reader::from_reader(text.as_bytes())
                .into_records()
                .for_each(drop)
        });
        let (sheet, parsing) = cpu_seconds(|| parsed(&text, signatures));
        let (report, judging) =
            cpu_seconds(|| sheet.map(|sheet| fleet_diagnosis::analyze("", sheet, &[])));
        let whole = parsing + judging;
        let found = blamed(&report?).len();
        println!(
            "{rows} rows over 10,000 GPUs: {whole:.2} s of CPU, {:.1} times its own parsing and {:.1} times the csv crate's; {found} blamed, of 50 bad.",
            whole / parsing,
            whole / splitting
        );
        ensure!(
            whole <= 10.0 * parsing,
            "that is more than 10 times its parsing"
        );
        ensure!(
            wholes.last().is_none_or(|before| whole <= 15.0 * before),
            "that is more than 15 times a tenth of the rows"
        );
        wholes.push(whole);
    }
    Ok(())
}

pub fn run() -> Result<()> {
    if cfg!(debug_assertions) {
        return crate::again_in_release();
    }
    let signatures = Signatures::new(Vec::new()).map_err(anyhow::Error::msg)?;
    [
        false_alarms(&signatures),
        power(&signatures),
        trials_needed(),
        speed(&signatures),
    ]
    .into_iter()
    .collect()
}
