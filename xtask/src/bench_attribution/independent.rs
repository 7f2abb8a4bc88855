//! False alarms and power of `analyze` on tables whose runs are independent, as no real ones are.

use anyhow::{Result, ensure};
use fleet_logs::Signatures;

use super::engine::analyze;
use super::seeded::blamed;
use super::seeded::tables::{
    BAD_CARD, CARDS_A_NODE, Planted, Shape, sound_fleet, table, with_users_and_times,
};
use super::sweep::sweep;
use super::three_strikes::three_strikes;
use super::{BACKGROUND_RATE, FLEETS_A_CAUSE, MOST_FALSE_ALARMS, SOUND_FLEETS};

pub fn false_alarms(signatures: &Signatures) -> Result<()> {
    let seeds: Vec<_> = (0..SOUND_FLEETS).collect();
    let count = |blames: &(dyn Fn(String) -> Result<bool> + Sync)| -> Result<usize> {
        let answers = sweep(&seeds, |&seed| blames(sound_fleet(seed)))?;
        Ok(answers.into_iter().filter(|&blames| blames).count())
    };
    let analyze_blames = |text: String| Ok(!blamed(&analyze(&text, signatures)?).is_empty());
    let by_analyze = count(&analyze_blames)?;
    let with_more_columns = count(&|text| analyze_blames(with_users_and_times(&text)))?;
    let by_three_strikes = count(&|text| Ok(!three_strikes(&text)?.is_empty()))?;
    println!(
        "\nOf {SOUND_FLEETS} fleets with independent runs and no hardware fault, analyze blames \
         hardware in {by_analyze}, or in {with_more_columns} with users and times, and three \
         strikes in {by_three_strikes}."
    );
    ensure!(
        by_analyze.max(with_more_columns) <= MOST_FALSE_ALARMS,
        "analyze blames more than {MOST_FALSE_ALARMS} sound fleets of independent runs"
    );
    Ok(())
}

pub fn power(signatures: &Signatures) -> Result<()> {
    use Planted::*;
    const NODES: u32 = 32;
    const CARDS: u32 = NODES * CARDS_A_NODE;
    const RUNS_A_CARD: [u32; 5] = [5, 10, 20, 40, 80];

    println!(
        "\nOf {FLEETS_A_CAUSE} fleets of {CARDS} cards with independent runs, in how many the \
         cause and nothing else is found, at {RUNS_A_CARD:?} runs a card:"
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
        let count_found = |columns: fn(&str) -> String| -> Result<Vec<usize>> {
            let is_found =
                |text: &String| Ok(planted.is_found_in(&analyze(&columns(text), signatures)?));
            let at_one_size = |runs_a_card| {
                let texts: Vec<_> = tables(planted, runs_a_card).collect();
                Ok(sweep(&texts, is_found)?
                    .into_iter()
                    .filter(|&found| found)
                    .count())
            };
            RUNS_A_CARD.into_iter().map(at_one_size).collect()
        };
        println!(
            "  {planted:?}: {:?}, and with users and times {:?}",
            count_found(str::to_owned)?,
            count_found(with_users_and_times)?
        );
    }
    let by_three_strikes = RUNS_A_CARD.map(|runs_a_card| {
        tables(BadCard, runs_a_card)
            .filter(|text| three_strikes(text).is_ok_and(|cards| cards == [BAD_CARD]))
            .count()
    });
    println!("  BadCard, by three strikes: {by_three_strikes:?}");
    Ok(())
}
