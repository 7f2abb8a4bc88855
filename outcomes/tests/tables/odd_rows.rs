//! A few odd rows are skipped and counted. Too many refuse the file.

use fleet_proto::outcome::Result::Fail;

use crate::{factor, places, read, read_with_reading, results};

/// A table of 20 passes, and then these rows.
fn table(rows: &str) -> String {
    let passes = "sim,n1,0,60,pass,\n".repeat(20);
    format!("job,node,gpu,temp_c,outcome,error\n{passes}{rows}\n")
}

#[test]
fn one_odd_row_is_counted_with_its_line() {
    for (row, reason) in [
        ("sim,n1,0,60,running,", "the job has not ended"),
        ("sim,n1,0,60,NaN,", "it has no outcome"),
        ("Total,8 nodes,,,20,", "it is a line of totals"),
        ("sim,,0,60,fail,", "it names no node"),
        ("sim,big,n1,0,60,fail,", "it has more cells"),
        (
            "sim,n1,0,60,[Unknown Error],",
            "its outcome is not understood",
        ),
        ("sim,n[1-,0,60,fail,", "its node is neither"),
        ("sim,n\u{1b}[2J,0,60,fail,", "its node is neither"),
        ("sim,big,n1,0,60,pass,x", "it has more cells"),
    ] {
        let (runs, reading) = read_with_reading(&table(row));
        let skipped = &reading.skipped[0];
        assert_eq!((runs.len(), skipped.rows, skipped.first_line), (20, 1, 22));
        assert!(skipped.reason.starts_with(reason), "{}", skipped.reason);
    }
}

#[test]
fn an_odd_cell_is_lost_and_its_failure_kept() {
    let rows = "sim,n2,1,[Unknown Error],fail,\nsim,n2,??,NaN,fail,";
    let (runs, reading) = read_with_reading(&table(rows));
    assert_eq!(results(&runs[20..]), [Fail, Fail]);
    assert_eq!(factor(&runs[20], "temp_c"), "");
    assert_eq!(places(&runs[21]), "n2");
    assert!(reading.remarks[0].starts_with("1 cell of gpu"));
    assert!(reading.remarks[1].starts_with("2 cells of temp_c"));
}

#[test]
fn an_error_message_may_hold_the_separator() {
    let runs = read(table("sim,n2,1,60,fail,tried 2 GiB, had 1")).unwrap();
    assert_eq!(runs[20].error, "tried 2 GiB, had 1");
}

#[test]
fn a_file_is_refused_if_its_odd_rows_are_most_or_may_be_its_failures() {
    let error = read(table(&"sim,,0,60,pass,\n".repeat(21))).unwrap_err();
    assert!(
        error.contains("it names no node. That holds for 21 rows, of 41"),
        "{error}"
    );
    let error = read(table(&"sim,n2,0,60,broke,\n".repeat(3))).unwrap_err();
    assert!(
        error.contains("(\"broke\"). That holds for 3 rows, beside 0 failures"),
        "{error}"
    );
    assert!(read(table(&"sim,big,n1,0,60,pass,x\n".repeat(3))).is_ok());
}

#[test]
fn an_odd_line_of_json_is_skipped() {
    let good = "{\"node\":\"n1\",\"state\":\"ok\"}\n".repeat(3);
    let (runs, reading) = read_with_reading(&format!("{{\"node\":\n{good}{{\"node\":\"n1\"}}"));
    assert_eq!((runs.len(), reading.skipped.len()), (3, 2));
}

#[test]
fn pythons_nan_costs_only_its_cell() {
    let object = r#"{"job":"a \"NaN","node":"n1","temp_c":NaN,"x":-Infinity,"state":-9}"#;
    for json in [
        format!("[{object},{object}]"),
        format!("{object},\n{object}"),
    ] {
        let (runs, reading) = read_with_reading(&json);
        assert_eq!(results(&runs), [Fail, Fail]);
        assert_eq!(runs[0].job, "a \"NaN");
        assert!(reading.remarks[0].starts_with("2 cells of temp_c"));
    }
}
