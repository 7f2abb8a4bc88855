//! What `analyze` concludes of single cards over time.

use fleet_diagnosis::Report;

use crate::analyze::analyze;
use crate::seeded::blamed;
use crate::seeded::bursty::iso_time;
use crate::steady_fleet::{DAY, DAYS};
use crate::{told, watched};

const RUNS: u64 = 2400;
const NODES: u64 = 8;
const CARDS: u64 = 4;
const USERS: u64 = 16;
/// The share of all runs that fail for no reason.
const BACKGROUND_RATE: f64 = 0.06;

/// One run, which a story may change.
struct Run {
    day: u64,
    is_on_bad_node: bool,
    is_on_bad_card: bool,
    gpus: u32,
    names_its_card: bool,
    celsius: u32,
    failed: bool,
}

/// The report on a month of runs. The bad card is n3/gpu1.
fn report(seed: u64, story: impl Fn(&mut Run, &mut fastrand::Rng)) -> Report {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut text = String::from("job,user,node,gpu,gpus,temp_c,start,end,outcome\n");
    for _ in 0..RUNS {
        let user = random.u64(..USERS);
        let node = random.u64(..NODES);
        let card = random.u64(..CARDS);
        let start = random.u64(..DAYS * DAY);
        let mut run = Run {
            day: start / DAY,
            is_on_bad_node: node == 3,
            gpus: 1,
            is_on_bad_card: (node, card) == (3, 1),
            names_its_card: true,
            celsius: random.u32(55..80),
            failed: random.f64() < BACKGROUND_RATE,
        };
        story(&mut run, &mut random);

        let gpu = run.names_its_card.then(|| card.to_string());
        let gpu = gpu.unwrap_or_default();
        let end = iso_time(start + random.u64(600..7200));
        let start = iso_time(start);
        let outcome = if run.failed { "fail" } else { "pass" };
        let Run { gpus, celsius, .. } = run;
        text +=
            &format!("job{user},u{user},n{node},{gpu},{gpus},{celsius},{start},{end},{outcome}\n");
    }
    analyze(&text)
}

#[test]
fn a_card_whose_fan_was_mended_is_not_blamed_for_its_old_hot_runs() {
    let hot_until = |last_day: u64| {
        move |run: &mut Run, random: &mut fastrand::Rng| {
            if run.is_on_bad_card && run.day <= last_day {
                run.celsius = random.u32(84..92);
                run.failed |= random.f64() < 0.45;
            }
        }
    };
    let mut only_watched = 0;
    for seed in 0..12 {
        let mended = report(seed, hot_until(12));
        assert_eq!(blamed(&mended), [""; 0], "seed {seed}: {}", told(&mended));
        only_watched += usize::from(watched(&mended).contains(&"n3"));
    }
    assert!(only_watched > 0);
    assert_eq!(blamed(&report(0, hot_until(DAYS))), ["n3/gpu1"]);
}

#[test]
fn runs_that_name_no_card_do_not_add_the_node_to_its_bad_card() {
    for seed in 0..4 {
        let report = report(seed, |run, random| {
            run.failed |= run.is_on_bad_card && random.f64() < 0.9;
            run.names_its_card = random.bool();
        });
        assert_eq!(blamed(&report), ["n3/gpu1"], "seed {seed}");
    }
}

#[test]
fn a_cards_past_fault_does_not_hide_its_nodes_present_one() {
    let report = report(0, |run, random| {
        run.failed |= run.is_on_bad_card && run.day < 12 && random.f64() < 0.9;
        if run.day >= 24 {
            run.names_its_card = false;
            run.failed |= run.is_on_bad_node && random.f64() < 0.6;
        }
    });
    assert_eq!(blamed(&report), ["n3"], "{}", told(&report));
}

#[test]
fn the_only_card_that_a_bad_nodes_runs_name_is_not_singled_out() {
    let report = report(0, |run, random| {
        run.failed |= run.is_on_bad_node && random.bool();
        run.names_its_card = run.is_on_bad_card;
    });
    assert_eq!(blamed(&report), ["n3"], "{}", told(&report));
}

#[test]
fn small_runs_do_not_clear_a_node_that_failed_in_large_ones() {
    let report = report(0, |run, random| {
        run.names_its_card = false;
        if run.day < 20 && random.f64() < 0.07 {
            run.gpus = 8;
            run.failed |= run.is_on_bad_node;
        }
    });
    assert_eq!(blamed(&report), ["n3"], "{}", told(&report));
}
