//! Every distinct run is stored once, also in a store that was filled before times were kept.

use std::collections::HashSet;

use fastrand::Rng;
use fleet_outcomes::OutcomeReader;
use fleet_proto::UntimedOutcome;

use crate::reader;

const RUNS_A_DAY: usize = 60;

/// One day's runs, which have times and no ids.
fn day(number: usize) -> String {
    let mut random = Rng::with_seed(number as u64);
    let mut table = String::from("start,job,node,gpu,outcome\n");
    for run in 0..RUNS_A_DAY {
        let start = 1_774_449_000 + number * 86_400 + run * 600;
        let [node, gpu] = [8, 4].map(|choices| random.u8(..choices));
        let outcome = if random.u8(..20) == 0 { "fail" } else { "pass" };
        table += &format!("{start},sim,n{node},{gpu},{outcome}\n");
    }
    table
}

fn importer(files: &[String]) -> OutcomeReader<'static> {
    let mut importer = reader();
    importer.prepare_import();
    for file in files {
        importer.read(file.as_bytes()).unwrap();
    }
    importer
}

/// The ids in a store, which it numbers as the coordinator does.
#[derive(Default)]
struct Store {
    untimed: Vec<UntimedOutcome>,
    timed: HashSet<String>,
}

impl Store {
    fn import_without_times(&mut self, files: &[String]) {
        let mut previous_number = self.untimed.last().map_or(0, |row| row.number);
        for (number, id) in (previous_number + 1..).zip(importer(files).untimed().ids()) {
            if self.untimed.iter().all(|row| row.id != id) {
                self.untimed.push(UntimedOutcome {
                    id,
                    number,
                    previous_number,
                    retired: false,
                });
                previous_number = number;
            }
        }
    }

    fn import(&mut self, files: &[String]) {
        let mut importer = importer(files);
        let copies: HashSet<_> = importer
            .untimed()
            .copies_in(&self.untimed)
            .into_iter()
            .collect();
        for row in &mut self.untimed {
            row.retired |= copies.contains(&row.id);
        }
        self.timed.extend(importer.identified().map(|run| run.id));
    }

    fn runs(&self) -> usize {
        self.timed.len() + self.untimed.iter().filter(|row| !row.retired).count()
    }
}

#[test]
fn a_store_that_lost_runs_is_healed_however_the_files_are_grouped() {
    let days: Vec<_> = (0..12).map(day).collect();
    for (files_then, files_now) in [(1, 1), (1, 12), (12, 1), (12, 12), (4, 4)] {
        let mut store = Store::default();
        for files in days.chunks(files_then) {
            store.import_without_times(files);
        }
        for _ in 0..2 {
            for files in days.chunks(files_now).rev() {
                store.import(files);
            }
            assert_eq!(store.runs(), 12 * RUNS_A_DAY, "{files_then} {files_now}");
        }
    }
}

#[test]
fn another_days_file_replaces_nothing() {
    let mut store = Store::default();
    for number in 0..28 {
        store.import_without_times(&[day(number)]);
    }
    let before = store.runs();
    for number in 28..56 {
        store.import(&[day(number)]);
    }
    assert_eq!(store.runs(), before + 28 * RUNS_A_DAY);
}

#[test]
fn a_file_that_has_grown_replaces_its_earlier_runs() {
    let mut store = Store::default();
    store.import_without_times(&[day(0)]);
    store.import(&[day(0) + &day(1)]);
    assert_eq!(store.runs(), 2 * RUNS_A_DAY);
}

#[test]
fn a_dump_with_users_and_times_replaces_one_without() {
    let mut store = Store::default();
    store.import_without_times(&["JobID|JobName|NodeList|State\n\
        7_0|a|n1|FAILED\n7_1|a|n1|FAILED\n8|b|n2|COMPLETED\n"
        .into()]);
    assert_eq!(store.runs(), 2);
    store.import(&["JobID|JobName|User|Start|NodeList|State\n\
        7_0|a|ann|1774449000|n1|FAILED\n7_1|a|ann|1774449000|n1|FAILED\n"
        .into()]);
    assert_eq!(store.runs(), 3);
}

#[test]
fn the_same_file_twice_in_one_import_counts_once() {
    let mut store = Store::default();
    store.import(&[day(0), day(0)]);
    assert_eq!(store.runs(), RUNS_A_DAY);
}

/// The ids are those that the first release gave.
#[test]
fn the_ids_without_times_never_change() {
    let files = [
        "job,host,nodes,gpu,username,day,temp_c,outcome,error\na,n1,1,0-1,ann,3,66.6,fail,oops\n",
        "JobID|JobName|User|NodeList|State|AllocTRES\n\
         7_0|a|ann|n[1-2]|NODE_FAIL|gres/gpu=2\n7_1|a|ann|n[1-2]|NODE_FAIL|gres/gpu=2\n",
    ];
    let ids = importer(&files.map(String::from)).untimed().ids();
    assert_eq!(
        ids,
        [
            "table/79fc5f5b6005ca99fb8e325dea507651/0",
            "table/bcb616a1adc7989168a4c1ff891f0c1f/0"
        ]
    );
}

/// One run on each of these nodes, with ids from 1000 on. Those on the `failing` nodes fail.
fn sweep(date: &str, nodes: std::ops::Range<usize>, failing: &[usize]) -> String {
    let mut table = String::from("run,job,node,outcome,start\n");
    for node in nodes {
        let outcome = if failing.contains(&node) {
            "fail"
        } else {
            "pass"
        };
        let run = 1000 + node;
        table += &format!("{run},canary,n{node},{outcome},{date}T00:05:00\n");
    }
    table
}

#[test]
fn run_ids_that_start_afresh_each_day_replace_nothing() {
    let mut store = Store::default();
    store.import_without_times(&[sweep("2026-03-01", 0..60, &[3])]);
    store.import(&[sweep("2026-03-02", 0..60, &[1])]);
    assert_eq!(store.runs(), 120);
}

#[test]
fn a_file_like_a_part_of_an_earlier_one_replaces_nothing() {
    for (then, now, failing) in [
        (0..8, 0..6, &[2, 7][..]),
        (0..8, 4..8, &[7]),
        (0..40, 0..30, &[35]),
        (0..30, 0..40, &[35]),
    ] {
        let runs = then.len() + now.len();
        let mut store = Store::default();
        store.import_without_times(&[sweep("2026-03-01", then, failing)]);
        store.import(&[sweep("2026-03-02", now, failing)]);
        assert_eq!(store.runs(), runs);
    }
}

#[test]
fn a_short_file_replaces_its_runs_if_the_store_has_no_others() {
    let files = [sweep("2026-03-01", 0..8, &[7])];
    let mut store = Store::default();
    store.import_without_times(&files);
    store.import(&files);
    assert_eq!(store.runs(), 8);
}

#[test]
fn an_import_warns_if_only_content_tells_runs_apart() {
    for (heading, cell, is_warned) in [
        ("date", "2026-03-01", true),
        ("time", "19:00", true),
        ("run", "", true),
        ("run", "7", false),
        ("time", "2026-03-01T19:00:00", false),
    ] {
        let table = format!("node,outcome,{heading}\nn1,pass,{cell}\n");
        let remarks = importer(&[]).read(table.as_bytes()).unwrap().remarks;
        let is_warning = |remark: &String| remark.contains("no run ids");
        assert_eq!(remarks.iter().any(is_warning), is_warned, "{table}");
    }
}
