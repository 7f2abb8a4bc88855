//! Measurements, baselines and look-ups, on both databases.

use fleet_diagnosis::{CardHistories, MeasuredCard, WantedBaseline, sightings};
use fleet_proto::card_event::Kind;
use fleet_proto::{Baseline, CardEvent, Gpu, Inventory, Measurement, Run};
use test_postgres::Postgres;

use crate::store::{Database, Store};

/// More than one statement takes.
const CARDS: usize = 150;

fn uuid(card: usize) -> String {
    format!("GPU-{card:04x}-aa")
}

/// Stores a run that measured every card. Each baseline carries the run's number as its software.
async fn measure(store: &Store, id: u64, conditions: u64) {
    let measured = |card| MeasuredCard {
        uuid: uuid(card),
        device: format!("n{card}/gpu0"),
        measurement: Measurement {
            baseline: Some(Baseline {
                conditions,
                software: id as u32,
                ..Baseline::default()
            }),
            ..Measurement::default()
        },
    };
    let run = Run {
        id,
        ended_unix_ms: Some(id),
        ..Run::default()
    };
    let cards: Vec<_> = (0..CARDS).map(measured).collect();
    store.add_results_of_run(&run, &[], &cards).await.unwrap();
}

/// The run that left the baseline of the first card and of the last, for a run under conditions 1.
async fn baselines_for(store: &Store, id: u64, has_ended: bool) -> [Option<u32>; 2] {
    let run = Run {
        id,
        ended_unix_ms: has_ended.then_some(id),
        ..Run::default()
    };
    let wanted = |card| WantedBaseline {
        device: format!("n{card}/gpu0").into(),
        uuid: uuid(card),
        conditions: 1,
    };
    let wanted: Vec<_> = (0..CARDS).map(wanted).collect();
    let found = store.baselines(&run, &wanted).await.unwrap();
    [0, CARDS - 1].map(|card| Some(found.get(&wanted[card].device)?.software))
}

async fn a_run_keeps_its_baselines_whatever_comes_later(store: &Store) {
    for (run, conditions) in [(1, 1), (2, 1), (2, 1), (3, u64::MAX), (4, 1)] {
        measure(store, run, conditions).await;
    }
    let new_baseline = CardEvent {
        kind: Kind::NewBaseline.into(),
        uuid: uuid(0),
        run: 4,
        ..CardEvent::default()
    };
    store.add_card_events(&[new_baseline]).await.unwrap();
    measure(store, 5, 1).await;

    // Run 6 waits for its node, and ends after run 7.
    measure(store, 7, 1).await;
    assert_eq!(baselines_for(store, 6, false).await, [Some(7), Some(7)]);
    measure(store, 6, 1).await;

    for (run, left_by) in [
        (1, [None, None]),
        (4, [Some(2), Some(2)]),
        (5, [None, Some(4)]),
        (7, [Some(5), Some(5)]),
        (6, [Some(7), Some(7)]),
        // An older release ran this one, and stored no figures.
        (8, [None, None]),
    ] {
        assert_eq!(baselines_for(store, run, true).await, left_by, "run {run}");
    }
    assert_eq!(baselines_for(store, 9, false).await, [Some(6), Some(6)]);

    let events = store.events_of_card(&uuid(1), 6).await.unwrap();
    let runs: Vec<_> = events.iter().map(|event| event.run).collect();
    assert_eq!(
        runs,
        [2, 3, 4, 5, 6, 7],
        "the run that ended twice is there once"
    );
    assert_eq!(store.card_events().await.unwrap().len(), 1);
}

fn sighting(node: &str, card: usize) -> CardEvent {
    let gpu = Gpu {
        uuid: uuid(card),
        serial: format!("serial{card}"),
        ..Gpu::default()
    };
    let inventory = Inventory {
        node: node.into(),
        gpus: vec![gpu],
        ..Inventory::default()
    };
    sightings(&inventory, 9).next().unwrap()
}

async fn a_card_is_found_by_any_of_its_names(store: &Store) {
    let removal = CardEvent {
        kind: Kind::Removed.into(),
        gpu: None,
        ..sighting("n1", 0x1a)
    };
    let put_back = sighting("n1", 0x1a);
    let events = [put_back.clone(), removal, put_back, sighting("n10", 0x1b)];
    store.add_card_events(&events).await.unwrap();
    assert_eq!(store.placements_on("n1").await.unwrap(), events[..3]);

    for (name, cards) in [
        ("n1/gpu0", vec![0x1a]),
        ("GPU-001a-aa", vec![0x1a]),
        ("001B-", vec![0x1b]),
        ("gpu-001", vec![0x1a, 0x1b]),
        ("serial27", vec![0x1b]),
        ("%'\0", vec![]),
    ] {
        let sightings = store.sightings_of_cards_named(name).await.unwrap();
        let expected: Vec<_> = cards.into_iter().map(uuid).collect();
        assert_eq!(
            CardHistories::new(&sightings).find(name),
            expected,
            "{name}"
        );
    }
}

async fn analyze_gets_old_passes_only_of_cards_that_have_had_a_fault(store: &Store) {
    let verdict = |(run, card, kind): (u64, usize, Kind)| CardEvent {
        kind: kind.into(),
        uuid: uuid(card),
        run,
        ..CardEvent::default()
    };
    let verdicts = [
        (21, 1, Kind::Passed),
        (22, 1, Kind::Passed),
        (23, 2, Kind::Passed),
        (24, 2, Kind::Fault),
        (25, 2, Kind::Passed),
    ];
    store.add_card_events(&verdicts.map(verdict)).await.unwrap();
    let events = store.card_events().await.unwrap();
    let runs = events.iter().map(|event| event.run).filter(|&run| run > 20);
    assert_eq!(Vec::from_iter(runs), [22, 23, 24, 25]);
}

async fn suite(database: Database) {
    let store = Store::open(&database).await.unwrap();
    a_run_keeps_its_baselines_whatever_comes_later(&store).await;
    a_card_is_found_by_any_of_its_names(&store).await;
    analyze_gets_old_passes_only_of_cards_that_have_had_a_fault(&store).await;
}

#[tokio::test]
async fn on_sqlite() {
    let folder = tempfile::tempdir().unwrap();
    suite(Database::in_folder(folder.path())).await;
}

#[tokio::test]
async fn on_postgresql() {
    if let Some(server) = Postgres::start_for("cards' histories on PostgreSQL").unwrap() {
        suite(Database::Postgres(server.url("postgres"))).await;
    }
}
