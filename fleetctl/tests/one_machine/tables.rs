//! What `analyze` says of how it read its tables, and what `--import` stores of them.

use serde_json::{Value, json};

use crate::Machine;
use crate::machine::{ERROR, OK};

/// Two runs that are the same every day but for their date, and one that has not ended.
fn daily(date: &str) -> String {
    let passes = format!("{date} 10:00,n1,ann,60,finished\n").repeat(2);
    format!("started,host,owner,temp_c,state\n{passes}{date} 11:00,n1,ann,61,running\n")
}

#[test]
fn the_report_says_how_each_file_was_read() {
    let machine = Machine::new();
    machine.write("a.csv", &daily("2026-03-02").replacen("60", "ERR!", 1));
    let output = machine.command("analyze a.csv --format json").output();
    let report: Value = serde_json::from_slice(&output.unwrap().stdout).unwrap();
    let table = &report["analysis"]["tables"][0];
    assert_eq!(
        table["roles"],
        json!({"node": "host", "outcome": "state", "start": "started", "user": "owner"})
    );
    assert_eq!(table["skipped"][0]["first_line"], 4);
    assert!(report["notes"].to_string().contains("1 cell of temp_c"));
}

#[test]
fn daily_files_without_run_ids_are_each_stored_once() {
    let machine = Machine::new();
    machine.write("a.csv", &daily("2026-03-02"));
    machine.write("b.csv", &daily("2026-03-03"));
    machine.expect("analyze --import a.csv", OK, "a.csv: skipped 1 row");
    let said = machine.json("analyze --import a.csv b.csv");
    let counts = ["runs", "added", "skipped"].map(|field| said[field].as_u64().unwrap());
    assert_eq!(counts, [4, 2, 2]);
}

#[test]
fn an_import_does_not_guess_at_dates() {
    let machine = Machine::new();
    machine.write("a.csv", &daily("03/04/2026"));
    machine.expect("analyze --import a.csv", ERROR, "--date-order day-first");
    machine.expect(
        "analyze --import a.csv --date-order day-first",
        OK,
        "Stored 2 runs",
    );
}

#[test]
fn a_later_file_shows_how_the_dates_of_an_earlier_one_are_meant() {
    let machine = Machine::new();
    machine.write("a.csv", &daily("03/04/2026"));
    machine.write("b.csv", &daily("03/25/2026"));
    machine.write("iso.csv", &daily("2026-03-04"));
    machine.write("dots.csv", &daily("26.03.2026"));
    machine.write("day-first.csv", &daily("27/03/2026"));
    for undecided in ["a.csv dots.csv", "b.csv day-first.csv a.csv"] {
        machine.expect(
            &format!("analyze --import {undecided}"),
            ERROR,
            "--date-order",
        );
    }
    let import = "analyze --import dots.csv a.csv b.csv";
    machine.expect(import, OK, "with the month first");
    assert_eq!(machine.json("analyze --import iso.csv")["added"], 0);
}

#[test]
fn ignore_leaves_out_stored_times_too_and_says_when_a_name_fits_nothing() {
    let machine = Machine::new();
    let days = ["2026-03-02", "2026-03-03", "2026-03-04"].map(daily);
    let rows = days.iter().flat_map(|day| day.lines().skip(1));
    let rows: String = rows
        .map(|row| row.replace("ann", &row[8..10]) + "\n")
        .collect();
    machine.write("a.csv", &format!("started,host,owner,temp_c,state\n{rows}"));
    machine.expect("analyze --import a.csv", OK, "Stored 6 runs");

    let lacks_times = |arguments| {
        let not_tested = machine.json(arguments)["not_tested"].to_string();
        not_tested.contains("has no times")
    };
    assert!(!lacks_times("analyze"));
    assert!(lacks_times("analyze --ignore start"));

    let notes = machine.json("analyze a.csv --ignore temp_c,rack")["notes"].to_string();
    assert!(notes.contains("--ignore rack had no effect"), "{notes}");
    assert!(!notes.contains("--ignore temp_c"), "{notes}");
}
