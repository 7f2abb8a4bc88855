//! A release's store and saved reports open whole, and say what they said.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::comparison::{assert_prints_the_same, losses};
use crate::harness::{Machine, Release, Store};

/// The fields of a command's output that are worded anew each time. The sentences of an open
/// finding and of a card's history are stored, so those have to come back as they were.
fn prose_of(arguments: &str) -> &'static [&'static str] {
    let words: Vec<_> = arguments.split(' ').collect();
    match words[..] {
        ["report", "--latest"] => &["notes", "not_tested"],
        ["report" | "analyze", ..] => &["summary", "next_step", "evidence", "notes", "not_tested"],
        ["diff", ..] => &["text"],
        _ => &[],
    }
}

/// The state of each card, host and node, by subject.
fn stored_states(store: &Store) -> BTreeMap<String, Value> {
    let rows = store.select("SELECT standing FROM standings");
    rows.iter()
        .map(|row| serde_json::from_slice(row).unwrap())
        .collect()
}

/// Some of a state is never printed, such as what it takes to clear a finding. Acknowledging the
/// finding has the coordinator write the state again, which shows whether it had read all of it.
fn assert_states_survive_a_rewrite(machine: &Machine, store: &Store) {
    let before = stored_states(store);
    for node in ["n1", "n2", "n3"] {
        let outcome = machine.run(&format!("ack {node} --reason rewritten --until 1d"));
        assert_eq!(outcome.status, 0, "{}", outcome.stderr);
    }
    let after = stored_states(store);

    let mut rewritten = 0;
    for (subject, then) in &before {
        let now = &after[subject];
        let lost = losses(then, now, &["acknowledgement"]);
        assert!(lost.is_empty(), "{subject}:\n{}", lost.join("\n"));
        rewritten += usize::from(then != now);
    }
    assert!(rewritten >= 5, "only {rewritten} states were written again");
}

/// The log begins with the release's entries, byte for byte, and all of it is listed.
fn assert_audit_log_is_kept(machine: &Machine, store: &Store, entries: &[Vec<u8>]) {
    let now = store.select(AUDIT_LOG);
    assert!(!entries.is_empty() && now.starts_with(entries));
    let listed = machine.run("audit --limit 0 --format json").json();
    assert_eq!(listed.as_array().unwrap().len(), now.len());
    assert!(listed.to_string().contains("ticket 4711"));
}

const AUDIT_LOG: &str = "SELECT entry FROM audit ORDER BY number";

fn assert_opens_whole(release: &Release, machine: &Machine, store: &Store) {
    let audit_log = store.select(AUDIT_LOG);
    let _coordinator = store.serve(machine);
    for printed in release.printed(store.folder) {
        assert_prints_the_same(machine, &printed, prose_of(&printed.arguments));
    }
    assert_audit_log_is_kept(machine, store, &audit_log);
    assert_states_survive_a_rewrite(machine, store);
}

#[test]
fn opens_whole_on_sqlite() {
    for release in Release::all() {
        let machine = Machine::new();
        let store = Store::on_sqlite(&release, &machine);
        assert_opens_whole(&release, &machine, &store);
    }
}

#[test]
fn opens_whole_on_postgres() {
    for release in Release::all() {
        let Some(store) = Store::on_postgres(&release) else {
            return;
        };
        assert_opens_whole(&release, &Machine::new(), &store);
    }
}

#[test]
fn opens_whole_after_a_move_to_postgres() {
    for release in Release::all() {
        let machine = Machine::new();
        let Some(store) = Store::moved_to_postgres(&release, &machine) else {
            return;
        };
        assert_opens_whole(&release, &machine, &store);
    }
}

/// The table that `pin.sh` imported, with a column of starts added.
fn pinned_table(first_start: u64) -> String {
    let mut table = String::from("run,job,node,gpu,start,outcome,error\n");
    for run in 1..=60 {
        let place = format!("n{},{}", run % 2 + 1, run / 2 % 2);
        let start = first_start + run;
        table += &match run % 3 {
            0 => format!("{run},render,{place},{start},fail,CUDA out of memory\n"),
            _ => format!("{run},train,{place},{start},pass,\n"),
        };
    }
    table
}

#[test]
fn what_the_first_release_imported_counts_once_and_gets_its_times() {
    let machine = Machine::new();
    let store = Store::on_sqlite(&Release::named("273544e"), &machine);
    let _coordinator = store.serve(&machine);
    let import = |table: String| {
        machine.write("jobs.csv", table.as_bytes());
        let said = machine
            .run("analyze --import jobs.csv --format json")
            .json();
        ["added", "replaced"].map(|field| said[field].as_u64().unwrap())
    };
    let other_day = pinned_table(1_774_535_400).replacen("pass", "fail", 1);
    assert_eq!(import(other_day), [60, 0]);
    assert_eq!(import(pinned_table(1_774_449_000)), [0, 60]);
    assert_eq!(import(pinned_table(1_774_449_000)), [0, 0]);
}

#[test]
fn a_saved_report_is_shown_in_every_format() {
    const FORMATS: [&str; 9] = [
        "text",
        "json",
        "jsonl",
        "html",
        "csv",
        "markdown",
        "junit",
        "hostlist",
        "prometheus",
    ];
    let outputs = FORMATS.map(|format| format!("--output {format}=shown.{format}"));

    for release in Release::all() {
        let mut reports = release.printed("sqlite");
        reports.retain(|printed| printed.stdout["findings"].is_array());
        assert!(!reports.is_empty());
        for report in reports {
            let machine = Machine::new();
            machine.write("saved.json", report.stdout.to_string().as_bytes());
            let outcome = machine.run(&format!("report --from saved.json {}", outputs.join(" ")));
            assert_eq!(outcome.status, report.status, "{}", outcome.stderr);

            let shown = |format: &str| {
                std::fs::read_to_string(machine.path(&format!("shown.{format}"))).unwrap()
            };
            let lost = losses(&report.stdout, &shown("json").parse().unwrap(), &[]);
            assert!(
                lost.is_empty(),
                "{}:\n{}",
                report.arguments,
                lost.join("\n")
            );
            for finding in report.stdout["findings"].as_array().unwrap() {
                let code = finding["code"].as_str().unwrap();
                for format in ["text", "jsonl", "html", "markdown", "prometheus"] {
                    assert!(shown(format).contains(code), "{format} lacks {code}");
                }
            }
        }
    }
}
