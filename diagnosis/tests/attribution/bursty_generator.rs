//! Checks that the bursty tables are what they claim to be. The engine has no part in this.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use fleet_proto::hostlist;

use crate::seeded::bursty::{Columns, Culprit, History, Scenario, iso_time};

/// A row of a table with all columns. Its times sort as text, with `Unknown` last.
struct Row {
    run: String,
    user: String,
    nodes: Vec<String>,
    cards: Vec<String>,
    start: String,
    end: String,
    outcome: String,
}

impl Row {
    fn is_on(&self, culprit: &Culprit) -> bool {
        let has_card = |card: usize| self.cards.contains(&card.to_string());
        self.nodes.contains(&culprit.node) && culprit.card.is_none_or(has_card)
    }

    fn failed(&self) -> bool {
        ["FAILED", "NODE_FAIL", "OUT_OF_MEMORY"].contains(&self.outcome.as_str())
    }
}

fn rows(history: &History) -> Vec<Row> {
    let text = history.csv(Columns::All);
    let mut reader = csv::Reader::from_reader(text.as_bytes());
    let row = |record: csv::StringRecord| Row {
        run: record[0].into(),
        user: record[2].into(),
        nodes: hostlist::expand(&record[3]).unwrap(),
        cards: record[4].split(',').map(Into::into).collect(),
        start: record[5].into(),
        end: record[6].into(),
        outcome: record[7].into(),
    };
    reader.records().map(Result::unwrap).map(row).collect()
}

fn iso_period(period: &Range<u64>) -> Range<String> {
    iso_time(period.start)..iso_time(period.end)
}

fn failing_share<'a>(rows: impl Iterator<Item = &'a Row>) -> f64 {
    let rows: Vec<_> = rows.collect();
    let failed = rows.iter().filter(|row| row.failed()).count();
    failed as f64 / rows.len() as f64
}

#[test]
fn a_seed_always_gives_the_same_table() {
    let table = |seed| History::new(Scenario::LemonAmidNoise, seed).csv(Columns::All);
    assert!(table(1) == table(1));
    assert!(table(1) != table(2));
}

#[test]
fn every_scenario_has_its_truth_and_no_card_runs_two_jobs_at_once() {
    for (seed, scenario) in (0..).zip(Scenario::SOUND.into_iter().chain(Scenario::FAULTY)) {
        let history = History::new(scenario, seed);
        let bad = &history.truth.bad;
        assert_eq!(bad.is_empty(), Scenario::SOUND.contains(&scenario));
        for culprit in bad {
            assert!(culprit.runs_ended > 0, "{scenario}: {}", culprit.name());
        }

        let rows = rows(&history);
        assert!((5000..20_000).contains(&rows.len()), "{scenario}");
        let ids: BTreeSet<_> = rows.iter().map(|row| &row.run).collect();
        assert_eq!(ids.len(), rows.len(), "{scenario}");
        let mut free_from = BTreeMap::new();
        for row in &rows {
            for node in &row.nodes {
                for card in &row.cards {
                    let last_end = free_from.insert((node, card), &row.end);
                    assert!(last_end <= Some(&row.start), "{scenario}: {}", row.run);
                }
            }
        }
    }
}

#[test]
fn after_a_failure_the_users_next_job_nearly_always_fails_and_mostly_on_the_same_node() {
    let mut failures = 0.0;
    let mut failed_again = 0.0;
    let mut on_the_same_node = 0.0;
    for seed in 0..6 {
        let mut last_of_user = BTreeMap::new();
        for row in &rows(&History::new(Scenario::Plain, seed)) {
            let last = last_of_user.insert(&row.user, row);
            if let Some(last) = last.filter(|last| last.failed()) {
                failures += 1.0;
                failed_again += f64::from(row.failed());
                on_the_same_node += f64::from(row.nodes == last.nodes);
            }
        }
    }
    let streak_rate = failed_again / failures;
    assert!((0.85..0.99).contains(&streak_rate), "{streak_rate}");
    let stickiness = on_the_same_node / failures;
    assert!(stickiness > 0.5, "{stickiness}");
}

#[test]
fn a_black_hole_fails_every_job_from_when_it_began() {
    let history = History::new(Scenario::BlackHole, 1);
    let culprit = &history.truth.bad[0];
    let during = iso_period(&culprit.during);
    let rows = rows(&history);
    let on_it = || rows.iter().filter(|row| row.is_on(culprit));
    assert!(failing_share(on_it().filter(|row| row.start < during.start)) < 0.5);
    assert!(failing_share(on_it().filter(|row| row.start >= during.start)) > 0.99);
}

#[test]
fn a_repaired_node_failed_most_runs_and_then_ran_well() {
    let history = History::new(Scenario::Repaired, 1);
    let culprit = &history.truth.repaired[0];
    let during = iso_period(&culprit.during);
    let rows = rows(&history);
    let on_it = || rows.iter().filter(|row| row.is_on(culprit));
    assert!(failing_share(on_it().filter(|row| row.start < during.end)) > 0.55);
    assert!(failing_share(on_it().filter(|row| row.start >= during.end)) < 0.4);
}

#[test]
fn an_outage_ends_the_jobs_of_several_users_on_several_nodes() {
    for scenario in [Scenario::BadHour, Scenario::PowerCut] {
        let history = History::new(scenario, 1);
        let outage = iso_period(history.truth.outage.as_ref().unwrap());
        let mut ended = rows(&history);
        ended.retain(|row| row.failed() && outage.contains(&row.end));
        let users: BTreeSet<_> = ended.iter().map(|row| &row.user).collect();
        let nodes: BTreeSet<_> = ended.iter().flat_map(|row| &row.nodes).collect();
        assert!(users.len() >= 3, "{scenario}: {users:?}");
        assert!(nodes.len() >= 5, "{scenario}: {nodes:?}");
    }
}

#[test]
fn columns_can_be_dropped() {
    let history = History::new(Scenario::Plain, 1);
    for (columns, middle) in [
        (Columns::All, "user,node,gpu,start,end"),
        (Columns::NoUser, "node,gpu,start,end"),
        (Columns::NoGpu, "user,node,start,end"),
        (Columns::OnlyStart, "user,node,gpu,start"),
        (Columns::NoUserOrTimes, "node,gpu"),
    ] {
        let header = format!("run,job,{middle},outcome,exit_code\n");
        assert!(history.csv(columns).starts_with(&header), "{columns}");
    }
}

#[test]
fn shuffling_changes_only_the_order_of_the_rows() {
    let mut history = History::new(Scenario::Plain, 1);
    let in_order = history.csv(Columns::All);
    history.shuffle(1);
    let shuffled = history.csv(Columns::All);
    assert!(in_order != shuffled);
    assert!(BTreeSet::from_iter(in_order.lines()) == BTreeSet::from_iter(shuffled.lines()));
}
