//! False alarms and power of `analyze` on tables whose runs are independent, as no real ones are.

use anyhow::{Result, ensure};
use fleet_logs::Signatures;

use super::engine::analyze;
use super::seeded::blamed;
use super::seeded::tables::{BAD_CARD, CARDS_A_NODE, Planted, Shape, sound_fleet, table};
use super::three_strikes::three_strikes;
use super::{BACKGROUND_RATE, FLEETS_A_CAUSE, MOST_FALSE_ALARMS, SOUND_FLEETS};

pub fn false_alarms(signatures: &Signatures) -> Result<()> {
    let mut by_analyze = 0;
    let mut by_three_strikes = 0;
    for text in (0..SOUND_FLEETS).map(sound_fleet) {
        by_analyze += usize::from(!blamed(&analyze(&text, signatures)?).is_empty());
        by_three_strikes += usize::from(!three_strikes(&text)?.is_empty());
    }
    println!(
        "\nOf {SOUND_FLEETS} fleets with independent runs and no hardware fault, analyze blames \
         hardware in {by_analyze}, and three strikes in {by_three_strikes}."
    );
    ensure!(
        by_analyze <= MOST_FALSE_ALARMS,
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
            .filter(|text| three_strikes(text).is_ok_and(|cards| cards == [BAD_CARD]))
            .count()
    });
    println!("  BadCard, by three strikes: {by_three_strikes:?}");
    Ok(())
}
