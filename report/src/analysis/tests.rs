//! Tests of an analysis as each format shows it.

use fleet_diagnosis::Report;
use serde_json::{Value, json};

use crate::fixture::{analyzed, columns, watched};
use crate::{csv, events, html, junit, markdown, text, wording};

fn parsed(report: &Value) -> Report {
    serde_json::from_value(report.clone()).unwrap()
}

/// The terminal's text with single spaces between its words, however it was laid out.
fn words(report: &Value) -> String {
    let out = text(&parsed(report), columns(80));
    out.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn page(report: &Value) -> String {
    html::report(&parsed(report)).unwrap()
}

/// The report in each format that shows an analysis.
fn every_view(report: &Value) -> [String; 6] {
    let report = parsed(report);
    [
        text(&report, columns(80)),
        markdown(&report),
        html::report(&report).unwrap(),
        String::from_utf8(csv(&report).unwrap()).unwrap(),
        String::from_utf8(junit(&report).unwrap()).unwrap(),
        events::report_lines(&report, 0),
    ]
}

#[track_caller]
fn assert_in_order(out: &str, parts: &[&str]) {
    let mut rest = out;
    for part in parts {
        let Some((_, after)) = rest.split_once(part) else {
            panic!("`{part}` is missing or out of order in {out}");
        };
        rest = after;
    }
}

#[test]
fn the_terminal_gives_the_background_and_then_what_to_act_on() {
    let parts = [
        "Columns: NodeList as node, Start Factors: Partition Not used: Comment",
        "Skipped: 2 rows, the first at line 77: the job has not ended",
        "Failed runs lost 400 of 900 GPU-hours.",
        "node crash 2 125",
        "5 to 8 80 18 36 30 min 2 9.0 h",
        "Cause: hardware. 1 node is on the watch list",
        "Impact: 189 GPU-hours lost in 9 failed runs.",
        "Began 2026-03-04 00:00 UTC, last seen 2026-03-05 12:00 UTC.",
        "- n2: One user saw it. Burn-in: fleetctl burn-in --nodes n2 --suite standard",
        "- n3: It has run well since.",
    ];
    assert_in_order(&words(&analyzed()), &parts);
    for width in [50, 80, 120] {
        let out = text(&parsed(&analyzed()), columns(width));
        assert!(out.lines().all(|line| line.len() <= width.into()), "{out}");
    }
}

#[test]
fn markdown_and_the_page_start_with_what_to_act_on() {
    let parts = [
        "189 GPU-hours lost",
        "fleetctl burn-in --nodes n2 --suite standard",
        "It has run well since.",
        "Per 1,000 node-days",
        "30 min",
        "retries included",
        "not blamed",
        "NodeList as node",
        "the first at line 77",
    ];
    assert_in_order(&markdown(&parsed(&analyzed())), &parts);
    assert_in_order(&page(&analyzed()), &parts);
}

#[test]
fn a_raw_rate_stands_beside_what_the_report_concludes() {
    let mut report = analyzed();
    let parts = [
        "n4 9 of 20 30% to 70% not blamed",
        "n1 9 of 20 30% to 70% see finding 1",
        "n2 9 of 20 30% to 70% see watch list",
    ];
    assert_in_order(&words(&report), &parts);
    report["kind"] = json!("reproduce");
    assert!(!words(&report).contains("not blamed"));
}

#[test]
fn no_cause_is_a_clean_bill_only_with_nothing_watched_and_nothing_past() {
    let mut report = parsed(&analyzed());
    report.findings.clear();
    report.cause = fleet_diagnosis::Cause::None;
    assert_eq!(
        wording::outcome(&report),
        "No present fault is proven. 1 node is on the watch list, and needs a burn-in. \
         The runs show 1 past fault of hardware."
    );
    report.analysis.as_mut().unwrap().watch_list.clear();
    assert!(wording::outcome(&report).ends_with("1 past fault of hardware."));
    report.analysis.as_mut().unwrap().past_faults.clear();
    assert!(wording::outcome(&report).starts_with("No card, node, job or other factor"));
}

#[test]
fn watched_nodes_share_a_reason_and_a_command_only_if_theirs_are_alike() {
    let mut report = analyzed();
    report["analysis"]["watch_list"] = json!([watched("n2", "Why."), watched("n5", "Why.")]);
    let shared = "- n[2,5]: Why. Burn-in of both: fleetctl burn-in --nodes 'n[2,5]' --suite";
    assert_in_order(&words(&report), &[shared]);

    report["analysis"]["watch_list"][1]["burn_in"] = json!("fleetctl burn-in --only n5/gpu0");
    assert_in_order(&words(&report), &["--nodes n2 --suite", "--only n5/gpu0"]);
}

#[test]
fn many_cards_are_counted_and_their_node_is_still_named() {
    let mut report = analyzed();
    let cards: Vec<_> = (0..8).map(|index| format!("n2/gpu{index}")).collect();
    report["analysis"]["watch_list"][0]["devices"] = json!(cards);
    assert_in_order(&words(&report), &["- 8 cards of n2: One user saw it."]);
}

#[test]
fn thousands_of_jobs_nodes_and_files_are_counted_and_not_listed() {
    let mut report = analyzed();
    let thousands = |item: &dyn Fn(u32) -> Value| (1000..4000).map(item).collect::<Value>();
    let table = report["analysis"]["tables"][0].clone();
    let fault = report["analysis"]["past_faults"][0].clone();
    report["findings"][0]["jobs"] = thousands(&|number| json!(format!("job{number}")));
    report["analysis"]["tables"] = thousands(&|_| table.clone());
    report["analysis"]["past_faults"] = thousands(&|_| fault.clone());
    report["analysis"]["watch_list"] =
        thousands(&|number| watched(&format!("n{number}"), &format!("Reason {number}.")));

    let parts = [
        "Analysis of 3000 files",
        "Skipped: 5990 more rows",
        "- And 2995 more",
        "Burn-in of the first 100: fleetctl burn-in --nodes 'n[1000-1099]'",
        "- And 2995 more",
    ];
    assert_in_order(&words(&report), &parts);
    let [terminal, ticket, page, ..] = every_view(&report);
    assert!(terminal.lines().count() < 80, "{terminal}");
    assert!(ticket.len() < 10_000, "{ticket}");
    assert!(page.contains("2995 more jobs") && !page.contains("job3999"));
}

#[test]
fn files_are_named_only_where_their_columns_differ() {
    let mut report = analyzed();
    let usual = report["analysis"]["tables"][0].clone();
    let mut other = usual.clone();
    other["name"] = json!("other.csv");
    other["roles"] = json!({"node": "host"});
    report["analysis"]["tables"] = json!([usual, other, usual]);
    let parts = [
        "Read: jobs.csv, jobs.csv Columns: NodeList as node",
        "Read: other.csv Columns: host as node",
        "line 77 of other.csv",
    ];
    assert_in_order(&words(&report), &parts);
}

#[test]
fn the_machine_formats_gain_the_impact_and_fail_only_for_findings() {
    let [.., csv, junit, events] = every_view(&analyzed());
    let parts = [
        ",heating_power_percent,failed_runs,gpu_hours_lost,began,last_seen\n",
        ",9,188.8,2026-03-04T00:00:00Z,2026-03-05T12:00:00Z\n",
    ];
    assert_in_order(&csv, &parts);
    assert_eq!(csv.lines().count(), 2);
    let parts = [
        r#"tests="1""#,
        "Impact: 189 GPU-hours lost",
        "<system-out>Watch list: n2: One user saw it.",
        "Past fault: n3",
    ];
    assert_in_order(&junit, &parts);
    assert_in_order(&events, &[r#""event":"analysis""#, r#""event":"result""#]);
}

#[test]
fn the_timeline_puts_each_mark_at_its_time_and_says_it_in_words() {
    let parts = [
        r#"class="period outage" style="left:25.00%;width:6.25%""#,
        "see finding 1",
        r#"class="period present" style="left:50.00%;width:37.50%""#,
        "n1/gpu0: 9 of 20 runs failed. Fault: 2026-03-04 00:00 to 2026-03-05 12:00 UTC.",
        "From 2026-03-05 00:00: 4 of 5 runs failed",
    ];
    assert_in_order(&page(&analyzed()), &parts);
}

#[test]
fn times_that_count_from_a_tables_beginning_are_days_and_not_dates() {
    let relative = analyzed().to_string().replace("2026-03-", "1970-01-");
    let report: Value = serde_json::from_str(&relative).unwrap();
    let [terminal, ticket, page, ..] = every_view(&report);
    for view in [terminal, ticket, page] {
        assert!(view.contains("last seen day 4 12:00"), "{view}");
        assert!(!view.contains("1970-") && !view.contains(" UTC"), "{view}");
    }
}

#[test]
fn a_report_from_before_there_was_an_analysis_is_still_shown() {
    let mut report = parsed(&analyzed());
    report.analysis = None;
    report.findings[0].impact = None;
    for view in every_view(&json!(report)) {
        assert!(view.contains("memory-stuck-bit"), "{view}");
        assert!(!view.contains("Impact") && !view.contains("Watch list"));
    }
}

#[test]
fn a_timeline_that_cannot_be_placed_in_time_is_said_to_be_damaged() {
    for (field, value) in [
        ("/step_seconds", json!(0)),
        ("/step_seconds", json!(u64::MAX)),
        ("/start", json!("é")),
        ("/start", json!("9999-12-31T23:59:59Z")),
        ("/rows", json!([])),
        ("/rows/0/runs", json!(vec![1; 5000])),
    ] {
        let mut report = analyzed();
        *report["analysis"]["timeline"].pointer_mut(field).unwrap() = value;
        assert!(page(&report).contains("cannot be drawn"), "{field}");
    }
}

#[test]
fn what_is_sound_of_a_damaged_analysis_is_still_shown() {
    for (field, value) in [
        ("/timeline/rows/1/runs", json!([])),
        ("/timeline/rows/1/runs", json!([0, 0, 0, 0, 0, 0])),
        ("/timeline/rows/1/runs", json!(vec![u32::MAX; 4])),
        ("/timeline/rows/1/failed", json!([u32::MAX])),
        ("/timeline/rows/1/shown_as", json!("new")),
        ("/timeline/rows/0/marks/0/began", json!("")),
        (
            "/timeline/rows/0/marks/0/began",
            json!("2030-01-01T00:00:00Z"),
        ),
        (
            "/timeline/rows/0/marks/0/began",
            json!("1970-01-01T00:00:00Z"),
        ),
        ("/past_faults/0/impact/began", json!("soon")),
        ("/reliability/node_days", json!(-1e300)),
        ("/reliability/failures", json!([])),
        ("/tables/0/skipped/0/rows", json!(u64::MAX)),
    ] {
        let mut report = analyzed();
        *report["analysis"].pointer_mut(field).unwrap() = value;
        let [_, _, page, ..] = every_view(&report);
        assert!(page.contains(r#"class="lane fleet""#), "{field}");
        assert!(
            !page.contains("NaN%") && !page.contains("width:-"),
            "{field}"
        );
    }
}
