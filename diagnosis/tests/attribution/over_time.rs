//! What `analyze` concludes from users and times, on a small fleet that is otherwise faultless.

use fleet_diagnosis::{Analysis, Cause, Confidence, Report};

use crate::analyze::analyze;
use crate::seeded::blamed;
use crate::seeded::bursty::iso_time;
use crate::steady_fleet::{DAY, DAYS, Fleet, HOUR, MINUTE, NODES, Row, USERS, fails};
use crate::{told, watched};

fn analysis(report: &Report) -> &Analysis {
    report.analysis.as_ref().unwrap()
}

/// The day of a time in the report.
fn day(time: &Option<String>) -> u64 {
    let is_that_day = |day: &u64| {
        time.as_ref()
            .unwrap()
            .starts_with(&iso_time(day * DAY)[..10])
    };
    (0..=DAYS).find(is_that_day).unwrap()
}

#[test]
fn one_users_retries_are_no_fault_of_their_node_however_long_they_go_on() {
    for days in [1, 20] {
        let mut fleet = Fleet::new();
        for retry in 0..500 {
            fleet
                .add(0, "n3", 5 * DAY + retry * days * DAY / 500, "FAILED")
                .length = 10;
        }
        assert_eq!(blamed(&fleet.report()), [""; 0], "{days} days");
    }
}

#[test]
fn one_job_is_one_witness_whoever_runs_it() {
    let mut fleet = Fleet::new();
    for run in 0..200 {
        fleet
            .add(run % USERS, "n3", run * 3 * HOUR + HOUR, "FAILED")
            .job = "shared".into();
    }
    assert_eq!(blamed(&fleet.report()), [""; 0]);
}

#[test]
fn one_hour_is_one_witness_however_many_users_it_had() {
    let mut fleet = Fleet::new();
    for run in 0..200 {
        fleet
            .add(run % USERS, "n3", DAYS * DAY + 10 * run, "FAILED")
            .length = 5;
    }
    let report = fleet.report();
    assert_eq!(told(&report), "factors-confounded node");
    assert_eq!(watched(&report), ["n3"]);
    let line = &analysis(&report).watch_list[0];
    assert!(line.reason.contains("worst hour"), "{}", line.reason);
    assert_eq!(line.burn_in, "fleetctl burn-in --nodes n3 --suite standard");
}

#[test]
fn a_new_fault_is_found_with_its_beginning() {
    let report = Fleet::new().change("n3", 26..DAYS, fails).report();
    assert_eq!(told(&report), "failures-follow-node node n3");
    assert_eq!(report.findings[0].confidence, Confidence::Likely);
    let impact = report.findings[0].impact.as_ref().unwrap();
    assert_eq!([day(&impact.began), day(&impact.last_seen)], [26, 29]);
    assert_eq!(impact.failed_runs, 32);
    assert_eq!(impact.gpu_hours_lost, Some(16.0));
}

#[test]
fn a_repaired_node_is_history() {
    for last_day in [12, 27] {
        let report = Fleet::new().change("n3", 4..last_day + 1, fails).report();
        assert_eq!(report.cause, Cause::None, "{}", told(&report));
        assert_eq!(report.exclude, None);
        let [past] = &analysis(&report).past_faults[..] else {
            unreachable!("there is one past fault");
        };
        assert_eq!(past.nodes, ["n3"]);
        assert_eq!(
            [day(&past.impact.began), day(&past.impact.last_seen)],
            [4, last_day]
        );
    }
}

#[test]
fn a_few_passes_at_the_end_do_not_show_a_repair() {
    let mut fleet = Fleet::new();
    for turn in 0..20 {
        let state = if turn < 16 && turn % 5 != 2 {
            "FAILED"
        } else {
            "COMPLETED"
        };
        fleet.add(turn % USERS, "rare", 10 * DAY + turn * DAY, state);
    }
    let report = fleet.report();
    assert_eq!(told(&report), "failures-follow-node node rare");
    assert!(analysis(&report).past_faults.is_empty());
    let summary = &report.findings[0].summary;
    assert!(summary.contains("Of its 4 later runs, 0 did"), "{summary}");
}

#[test]
fn a_node_that_fails_again_after_its_repair_is_blamed_once() {
    let fleet = Fleet::new()
        .change("n3", 0..8, fails)
        .change("n3", 27..DAYS, fails);
    assert_eq!(told(&fleet.report()), "failures-follow-node node n3");
}

#[test]
fn a_fault_that_comes_and_goes_is_not_over_in_one_of_its_pauses() {
    let fleet = Fleet::new()
        .change("n3", 2..5, fails)
        .change("n3", 12..15, fails);
    let report = fleet.change("n3", 23..26, fails).report();
    assert_eq!(told(&report), "failures-follow-node node n3");
    assert!(analysis(&report).past_faults.is_empty());
}

#[test]
fn nodes_that_begin_to_fail_together_have_one_cause_that_is_not_theirs() {
    let mut fleet = Fleet::new();
    for node in ["n0", "n1", "n2"] {
        fleet = fleet.change(node, 27..DAYS, fails);
    }
    let report = fleet.report();
    assert_eq!(told(&report), "failures-follow-setup time");
    assert!(report.findings[0].summary.contains("n[0-2]"));
}

#[test]
fn a_group_that_fails_wherever_it_runs_does_not_condemn_its_own_node() {
    for runs_elsewhere in [false, true] {
        let mut fleet = Fleet::new();
        for day in 0..DAYS {
            let state = if day < 26 { "COMPLETED" } else { "FAILED" };
            for user in USERS..USERS + 6 {
                for turn in 0..3 {
                    fleet.add(user, "lab", day * DAY + (user + 4 * turn) * HOUR / 2, state);
                }
                if runs_elsewhere && (day + user) % 4 == 0 {
                    fleet.add(
                        user,
                        &format!("n{}", user - USERS),
                        day * DAY + 20 * HOUR,
                        state,
                    );
                }
            }
        }
        let report = fleet.report();
        assert_eq!(blamed(&report), [""; 0], "{}", told(&report));
        assert!(watched(&report).contains(&"lab"), "{}", told(&report));
    }
}

#[test]
fn a_node_that_ends_every_long_run_is_not_taken_for_a_queue_of_short_ones() {
    let mut fleet = Fleet::new();
    for (index, row) in fleet.0.iter_mut().enumerate() {
        let is_short = index % 5 == 0;
        row.length = if is_short { 2 * MINUTE } else { 2 * HOUR };
        if row.node == "n3" && !is_short {
            row.length = 10 * MINUTE;
            fails(row);
        }
    }
    assert_eq!(blamed(&fleet.report()), ["n3"]);
}

#[test]
fn one_date_for_all_runs_hides_no_fault() {
    let mut text = String::from("job,node,outcome,date\n");
    for run in 0..400 {
        let outcome = if run % 10 == 3 { "fail" } else { "pass" };
        text += &format!("job{},n{},{outcome},2026-03-02\n", run % 7, run % 10);
    }
    assert_eq!(blamed(&analyze(&text)), ["n3"]);
}

#[test]
fn a_node_that_was_drained_while_it_failed_is_not_taken_for_repaired() {
    let mut fleet = Fleet::new().change("n3", 10..15, fails);
    fleet
        .0
        .retain(|row| row.node != "n3" || row.start < 15 * DAY);
    let report = fleet.report();
    assert_eq!(blamed(&report), ["n3"]);
    assert!(
        report.findings[0]
            .evidence
            .iter()
            .any(|line| line.text.contains("run nothing since"))
    );
}

#[test]
fn runs_that_were_cancelled_do_not_show_a_repair() {
    let cancelled = |row: &mut Row| row.state = "CANCELLED";
    let fleet = Fleet::new()
        .change("n3", 0..28, fails)
        .change("n3", 28..DAYS, cancelled);
    assert_eq!(blamed(&fleet.report()), ["n3"]);
}

#[test]
fn a_node_that_kills_every_job_in_seconds_is_named_for_that() {
    let dies = |row: &mut Row| {
        fails(row);
        row.length = 3;
    };
    let report = Fleet::new().change("n3", 29..DAYS, dies).report();
    assert_eq!(told(&report), "node-kills-jobs node n3");
}

#[test]
fn an_outage_is_reported_once_and_clears_the_node_that_took_the_retries() {
    let mut fleet = Fleet::new();
    for run in 0..300 {
        let node = if run < NODES { run } else { 3 };
        let start = 9 * DAY + HOUR + 20 * run;
        fleet
            .add(run % USERS, &format!("n{node}"), start, "FAILED")
            .length = 5;
    }
    let report = fleet.report();
    assert_eq!(told(&report), "fleet-outage time");
    assert_eq!(report.cause, Cause::Environment);
    assert_eq!(report.findings[0].impact.as_ref().unwrap().failed_runs, 300);
    assert_eq!(
        analysis(&report).timeline.as_ref().unwrap().rows[0]
            .marks
            .len(),
        1
    );
}

#[test]
fn timeouts_are_a_symptom_of_their_own() {
    let times_out = |row: &mut Row| row.state = "TIMEOUT";
    let report = Fleet::new().change("n3", 20..DAYS, times_out).report();
    assert_eq!(told(&report), "timeouts-follow-hardware node n3");

    let of_one_user = |row: &mut Row| {
        if row.user == "u0" {
            times_out(row);
        }
    };
    let report = Fleet::new().change("n3", 0..DAYS, of_one_user).report();
    assert_eq!(blamed(&report), [""; 0]);
}

#[test]
fn findings_are_ranked_by_the_gpu_hours_that_they_lost() {
    let fails_on_eight = |row: &mut Row| {
        fails(row);
        row.gpus = 8;
    };
    let fleet = Fleet::new().change("n3", 15..DAYS, fails);
    let report = fleet.change("n7", 26..DAYS, fails_on_eight).report();
    assert_eq!(blamed(&report), ["n7", "n3"]);
}

#[test]
fn rates_go_by_the_time_that_nodes_were_busy() {
    let mut fleet = Fleet::new();
    // These two overlap each other wholly, and none of the others.
    for user in 0..2 {
        let run = fleet.add(user, "n0", 40 * DAY, "NODE_FAIL");
        run.length = 20 * DAY;
        run.gpus = 4;
    }
    fleet.add(0, "n0", 0, "FAILED");
    let report = fleet.report();
    let reliability = analysis(&report).reliability.as_ref().unwrap();
    assert_eq!(reliability.node_days, 60.0 + 20.0);
    let rates = reliability.failures.iter();
    let rates: Vec<_> = rates
        .map(|rate| (rate.kind.as_str(), rate.per_1000_node_days))
        .collect();
    assert_eq!(
        rates,
        [
            ("node-crash", 12.5),
            ("job-failure", 12.5),
            ("timeout", 0.0)
        ]
    );
    let sizes = reliability.by_size.iter();
    let sizes: Vec<_> = sizes
        .map(|size| (size.to, size.mean_hours_to_failure))
        .collect();
    assert_eq!(sizes, [(1, Some(1440.5)), (4, Some(480.0))]);
}

#[test]
fn no_mixture_of_odd_runs_panics() {
    const STATES: [&str; 6] = [
        "COMPLETED",
        "FAILED",
        "FAILED",
        "NODE_FAIL",
        "TIMEOUT",
        "CANCELLED",
    ];
    const TIMES: [&str; 4] = [
        "",
        "1990-01-01T00:00:00",
        "2105-12-31T23:59:59",
        "2200-01-01T00:00:00",
    ];

    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let odd_share = random.f64().powi(3);
        let span = 1 << random.u32(1..24);
        let mut text = String::from("run,job,user,node,gpu,start,end,state\n");
        for run in 0..random.u32(1..200) {
            let start = random.u64(..span);
            let end = start + random.u64(..span);
            let mut time = |time| {
                let is_odd = random.f64() < odd_share;
                if is_odd {
                    TIMES[random.usize(..TIMES.len())].into()
                } else {
                    iso_time(time)
                }
            };
            let times = [time(start), time(end)].join(",");
            let node = ["n0", "n1", "n2", "n[0-2]", "n[1-9]"][random.usize(..5)];
            let gpu = ["", "0", "1", "0-3"][random.usize(..4)];
            let user = ["", "a", "b", "c", "d"][random.usize(..5)];
            let states = if node == "n1" {
                &STATES[1..5]
            } else {
                &STATES[..1 + seed as usize % 6]
            };
            let state = states[random.usize(..states.len())];
            text += &format!(
                "{}_{run},{user},{user},{node},{gpu},{times},{state}\n",
                random.u32(..90)
            );
        }
        let report = analyze(&text);
        // A figure that is no number would be written as null, and could not be read back.
        let json = serde_json::to_string(&report).unwrap();
        assert!(serde_json::from_str::<Report>(&json).is_ok(), "seed {seed}");
        assert!(!json.contains("NaN"), "seed {seed}: {json}");
    }
}
