//! When runs took place, and which rows are attempts of one job.

use fleet_outcomes::DateOrder;
use fleet_proto::outcome::Ending;

use crate::{read, read_with_reading, reader};

/// 2026-03-25T14:30:00Z.
const START_MS: u64 = 1_774_449_000_000;
const MINUTE_MS: u64 = 60_000;
const LENGTH_MS: u64 = 90 * MINUTE_MS;

/// The start, end and length of a run with these columns.
fn times(headings: &str, cells: &str) -> [u64; 3] {
    let runs = read(format!("node;outcome;{headings}\nn1;pass;{cells}\n")).unwrap();
    assert!(runs[0].cards[0].factors.is_empty(), "{headings}");
    [runs[0].start_unix_ms, runs[0].unix_ms, runs[0].length_ms]
}

#[test]
fn every_way_to_write_a_moment_gives_the_same() {
    for start in [
        "2026-03-25T14:30:00",
        "2026-03-25 14:30",
        "2026-03-25T14:30:00.000Z",
        "2026-03-25T16:30:00+02:00",
        "2026-03-25 06:30:00 -0800",
        "2026-03-25 14:30:00 UTC",
        "2026/03/25 14:30:00",
        "20260325T143000Z",
        "25.03.2026 14:30",
        "25/03/26 14:30:00",
        "3/25/2026 2:30 PM",
        "25-Mar-2026 14:30",
        "March 25, 2026, 2:30:00 pm",
        "Wed Mar 25 14:30:00 2026",
        "Wed, 25 Mar 2026 15:30:00 +0100",
        "1774449000",
        "1774449000.0",
        "1,774,449,000",
        "1774449000000",
        "46106.6041667",
        "46106,6041667",
    ] {
        assert_eq!(times("Start Time", start), [START_MS, 0, 0], "{start}");
    }
}

#[test]
fn any_two_of_start_end_and_length_give_the_third() {
    for (headings, cells) in [
        (
            "started_at;finished_at",
            "2026-03-25T14:30;2026-03-25T16:00",
        ),
        ("start;elapsed", "2026-03-25T14:30;01:30:00"),
        ("start;ElapsedRaw", "2026-03-25T14:30;5400"),
        ("start;Duration (min)", "2026-03-25T14:30;90"),
        ("start_unix_ms;runtime", "1774449000000;1h30m"),
        ("timestamp;runtime_hours", "2026-03-25T16:00;1,5"),
        ("end;duration", "2026-03-25T16:00;0 days 01:30:00"),
        ("date;start;end", "2026-03-25;14:30;16:00"),
    ] {
        let wanted = [START_MS, START_MS + LENGTH_MS, LENGTH_MS];
        assert_eq!(times(headings, cells), wanted, "{headings}");
    }
}

#[test]
fn what_is_known_is_kept_and_no_more() {
    assert_eq!(times("time", "2026-03-25T14:30"), [0, START_MS, 0]);
    assert_eq!(times("elapsed", "1-01:00:00"), [0, 0, 25 * 60 * MINUTE_MS]);
    assert_eq!(
        times("start;end", "2026-03-25T14:30;Unknown"),
        [START_MS, 0, 0]
    );
    assert_eq!(
        times("start;end", "2026-03-25T14:30;2026-03-24"),
        [START_MS, 0, 0]
    );
    assert_eq!(times("day", "0.5"), [0, 12 * 60 * MINUTE_MS, 0]);
}

#[test]
fn the_whole_file_tells_whether_the_day_comes_first() {
    let table = |last| format!("node,outcome,date\nn1,ok,03/04/2026\nn1,ok,{last}\n");
    let end_ms = |date| times("date", date)[1];
    assert_eq!(
        read(table("13/04/2026")).unwrap()[0].unix_ms,
        end_ms("2026-04-03")
    );
    assert_eq!(
        read(table("04/13/2026")).unwrap()[0].unix_ms,
        end_ms("2026-03-04")
    );

    let ambiguous = table("03/05/2026");
    let (runs, reading) = read_with_reading(&ambiguous);
    assert_eq!(runs[0].unix_ms, end_ms("2026-03-04"));
    assert!(reading.remarks[0].contains("--date-order"));

    let mut importer = reader();
    importer.prepare_import();
    assert!(importer.read(ambiguous.as_bytes()).is_err());
    importer.set_date_order(Some(DateOrder::DayFirst));
    importer.read(ambiguous.as_bytes()).unwrap();
    assert_eq!(
        importer.identified().next().unwrap().unix_ms,
        end_ms("2026-04-03")
    );
}

#[test]
fn times_that_cannot_be_read_are_told_and_keep_runs_apart() {
    let (monday, reading) = read_with_reading("node,outcome,start\nn1,ok,Monday noon\n");
    let tuesday = read("node,outcome,start\nn1,ok,Tuesday noon\n").unwrap();
    assert!(reading.remarks[0].starts_with("start was not read as a time"));
    assert_ne!(monday[0].id, tuesday[0].id);
}

#[test]
fn rows_of_one_id_are_split_only_where_the_job_started_again() {
    for (rows, cards_of_runs) in [
        (["0,10:00:00,11:00:00", "1,10:00:07,11:00:02"], &[2][..]),
        (["0,10:00:00,10:00:02", "1,10:00:04,10:00:06"], &[2]),
        (["0,10:00:00,11:00:00", "1,10:20:00,11:00:00"], &[2]),
        (["0,,11:00:00", "1,,11:30:00"], &[2]),
        (["0,10:00:00,11:00:00", "1,11:02:00,12:00:00"], &[1, 1]),
        (["0,10:00:00,10:00:05", "0,10:00:09,10:00:14"], &[1, 1]),
        (["0,10:00:00,", "1,13:00:00,"], &[1, 1]),
    ] {
        for [first, second] in [rows, [rows[1], rows[0]]] {
            let row = |cells| format!("7,n1,fail,2026-03-25,{cells}\n");
            let header = "run,node,outcome,date,gpu,start,end\n";
            let runs = read([header, &row(first), &row(second)].concat()).unwrap();
            let cards: Vec<_> = runs.iter().map(|run| run.cards.len()).collect();
            assert_eq!(cards, cards_of_runs, "{first} {second}");
            assert!(runs.iter().all(|run| run.submission == runs[0].submission));
            assert_eq!(runs[0].submission != 0, runs.len() > 1);
        }
    }
}

#[test]
fn without_times_a_number_or_a_lost_node_shows_another_attempt() {
    for table in [
        "run,node,state,attempt\n7,n1,fail,1\n7,n2,fail,2\n",
        "run,node,state\n7,n1,NODE_FAIL\n7,n2,COMPLETED\n",
    ] {
        assert_eq!(read(table).unwrap().len(), 2, "{table}");
    }
}

#[test]
fn a_trainings_epochs_and_steps_are_no_times() {
    assert_eq!(times("start_epoch;end", "9000;90"), [0, 0, 0]);
    assert_eq!(times("end_time", "7200"), [0, 120 * MINUTE_MS, 0]);
}

#[test]
fn a_run_has_not_timed_out_if_one_of_its_ranks_failed() {
    let runs = read("run,node,state\n7,n1,failed\n7,n2,timeout\n").unwrap();
    assert_eq!(runs[0].ending(), Ending::Unspecified);
}
