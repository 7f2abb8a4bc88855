//! What `analyze` concludes from a table of past jobs.

use std::sync::LazyLock;

use fleet_diagnosis::{Cause, Confidence, Report, classify_failure};
use fleet_logs::Signatures;
use fleet_outcomes::OutcomeReader;

use crate::seeded::blamed;
use crate::seeded::tables::{Planted, Shape, sound_fleet, table, with_users_and_times};
use crate::{told, watched};

static SIGNATURES: LazyLock<Signatures> = LazyLock::new(|| Signatures::new(Vec::new()).unwrap());
const HEADER: &str = "job,node,gpu,outcome";

pub fn analyze(text: &str) -> Report {
    let mut reader = OutcomeReader::new(&SIGNATURES, &[], classify_failure);
    reader.read(text.as_bytes()).unwrap();
    fleet_diagnosis::analyze("", reader.into_table(), &[])
}

/// Analyzes a table whose rows are each given after how often they occur. A `#` in a row stands
/// for the number of the repeat.
fn analyze_rows(header: &str, rows: &[(usize, &str)]) -> Report {
    let mut text = format!("{header}\n");
    for &(times, row) in rows {
        for repeat in 0..times {
            text += &row.replace('#', &repeat.to_string());
            text.push('\n');
        }
    }
    analyze(&text)
}

#[track_caller]
fn check(header: &str, rows: &[(usize, &str)], wanted: &str) -> Report {
    let report = analyze_rows(header, rows);
    assert_eq!(told(&report), wanted);
    report
}

#[test]
fn what_large_runs_are_merely_likelier_to_have_is_no_cause() {
    let shape = Shape {
        nodes: 200,
        rows: 40_000,
        large_runs: true,
        background: 0.02,
    };
    let findings = |planted| told(&analyze(&table(1, planted, shape)));
    assert_eq!(findings(Planted::Nothing), "");
    assert!(findings(Planted::BadDriver).starts_with("failures-follow-setup driver"));
}

#[test]
fn each_planted_cause_is_found_and_nothing_else() {
    use Planted::*;
    let shape = Shape {
        nodes: 16,
        rows: 5000,
        large_runs: false,
        background: 0.02,
    };
    for planted in [
        Nothing, BadCard, HotCard, BadNode, CardAndJob, BuggyJob, PinnedJob, SizeBug, BadDriver,
        BadRack,
    ] {
        for seed in 0..2 {
            let report = analyze(&table(seed, planted, shape));
            assert!(
                planted.is_found_in(&report),
                "{planted:?}, seed {seed}: {}",
                told(&report)
            );
        }
    }
}

#[test]
fn users_and_times_hide_no_cause_where_runs_are_independent() {
    use Planted::*;
    let shape = Shape {
        nodes: 16,
        rows: 5000,
        large_runs: false,
        background: 0.02,
    };
    for planted in [Nothing, BadCard, HotCard, BadNode, SizeBug, BadDriver] {
        let report = analyze(&with_users_and_times(&table(0, planted, shape)));
        assert!(
            planted.is_found_in(&report),
            "{planted:?}: {}",
            told(&report)
        );
    }
}

/// Twenty runs for each of 128 cards.
const FEW_RUNS: Shape = Shape {
    nodes: 32,
    rows: 2560,
    large_runs: false,
    background: 0.02,
};

#[test]
fn a_card_with_few_runs_is_found_by_its_hot_ones_or_beside_a_buggy_job() {
    for (planted, seed) in [(Planted::HotCard, 30), (Planted::CardAndJob, 27)] {
        let report = analyze(&with_users_and_times(&table(seed, planted, FEW_RUNS)));
        assert!(planted.is_found_in(&report), "{}", told(&report));
    }
}

#[test]
fn the_nodes_that_share_a_bad_nodes_labels_do_not_pass_for_bursts() {
    let shape = Shape {
        nodes: 16,
        rows: 5000,
        large_runs: false,
        background: 0.02,
    };
    for seed in [5, 6, 14] {
        assert_eq!(
            blamed(&analyze(&table(seed, Planted::BadNode, shape))),
            ["n1"]
        );
    }
}

#[test]
fn of_many_bad_cards_only_bad_ones_are_blamed() {
    let shape = Shape {
        nodes: 100,
        rows: 20_000,
        large_runs: false,
        background: 0.02,
    };
    let report = analyze(&table(1, Planted::ManyCards, shape));
    let mut cards = blamed(&report);
    cards.sort_unstable();
    assert_eq!(cards, ["n1/gpu1", "n51/gpu1"]);
}

#[test]
fn no_card_of_a_sound_fleet_is_blamed() {
    check_sound_fleets(0..7);
}

#[test]
#[ignore = "slow"]
fn no_card_of_many_more_sound_fleets_is_blamed() {
    check_sound_fleets(7..28);
}

fn check_sound_fleets(seeds: std::ops::Range<u64>) {
    for seed in seeds {
        assert_eq!(blamed(&analyze(&sound_fleet(seed))), [""; 0], "seed {seed}");
    }
}

#[test]
fn a_job_that_only_ran_on_one_card_blames_neither_and_names_the_run_that_would() {
    let rows = [
        (20, "a,n1,0,fail"),
        (200, "b,n1,1,pass"),
        (200, "b,n2,0,pass"),
    ];
    let report = check(HEADER, &rows, "factors-confounded device");
    let finding = &report.findings[0];
    assert_eq!(finding.confounded_with, ["job"]);
    assert_eq!(finding.jobs, ["a"]);
    let next_step = &finding.next_step;
    assert!(next_step.contains("that job elsewhere"), "{next_step}");
}

#[test]
fn one_job_that_fails_on_some_nodes_is_no_fault_of_theirs() {
    let rows = [
        (9, "x,n#,0,fail"),
        (30, "x,m#,0,pass"),
        (9, "y,n#,0,pass"),
        (30, "y,m#,0,pass"),
    ];
    let report = analyze_rows(HEADER, &rows.repeat(12));
    assert_eq!(blamed(&report), [""; 0], "{}", told(&report));
    assert_eq!(report.findings[0].jobs, ["x"]);
}

#[test]
fn elsewhere_counts_the_runs_that_another_finding_explains() {
    let rows = [
        (20, "a,n#,0,pass"),
        (20, "a,n#,1,pass"),
        (20, "b,n#,0,fail"),
        (20, "c,n#,0,fail"),
    ];
    let report = analyze_rows(HEADER, &rows.repeat(3));
    let summary = &report.findings[0].summary;
    assert!(
        summary.ends_with("60 of 60 runs failed, and 60 of 180 others."),
        "{summary}"
    );
}

#[test]
fn a_card_whose_neighbours_never_ran_is_not_told_from_its_node() {
    let rows = [
        (20, "a,n1,0,fail"),
        (30, "a,m#,0,pass"),
        (30, "a,m#,1,pass"),
    ];
    let report = check(HEADER, &rows, "failures-follow-node node n1/gpu0 n1");
    let finding = &report.findings[0];
    assert_eq!(finding.confounded_with, ["device"]);
    assert!(finding.summary.contains("to tell the card from its node"));
    // The table has neither users nor times.
    assert_eq!(finding.confidence, Confidence::Possible);
    assert!(
        report
            .not_tested
            .iter()
            .any(|line| line.contains("no times"))
    );
}

#[test]
fn two_bad_cards_of_one_node_are_each_named() {
    let rows = [
        (20, "a,n1,0,fail"),
        (20, "a,n1,1,fail"),
        (20, "a,n1,2,pass"),
        (20, "a,n1,3,pass"),
        (200, "a,n2,0,pass"),
    ];
    let report = analyze_rows(HEADER, &rows);
    let mut cards = blamed(&report);
    cards.sort_unstable();
    assert_eq!(cards, ["n1/gpu0", "n1/gpu1"]);
}

#[test]
fn the_cards_of_a_lone_machine_are_compared_with_each_other() {
    let rows = [
        (20, "a,n1,0,fail"),
        (20, "a,n1,0,pass"),
        (40, "a,n1,1,pass"),
    ];
    check(HEADER, &rows, "failures-follow-card device n1/gpu0");
}

#[test]
fn nodes_that_always_ran_together_are_watched_and_not_blamed() {
    let rows = [
        (30, "a,n[1-2],,fail"),
        (30, "a,m#,,pass"),
        (30, "a,m#,,pass"),
        (90, "a,m[1-2],,pass"),
    ];
    let report = check(HEADER, &rows, "factors-confounded node");
    let mut nodes = watched(&report);
    nodes.sort_unstable();
    assert_eq!(nodes, ["n1", "n2"]);
}

#[test]
fn a_list_of_faults_blames_neither_code_nor_hardware() {
    let rows = [(30, "job,n#,0,fail"), (9, "job,n7,0,fail")];
    let report = check(HEADER, &rows, "no-passes");
    assert_eq!(watched(&report), ["n7"]);
}

#[test]
fn many_buggy_jobs_make_one_finding_that_names_them_all() {
    let mut text = String::from("job,node,outcome\n");
    for (repeat, job) in (0..12).flat_map(|repeat| (0..1000).map(move |job| (repeat, job))) {
        let node = (job + repeat) % 40;
        text += &format!("bug{job},n{node},fail\n");
        text += &format!("ok{job},n{node},pass\n").repeat(9);
    }
    let report = analyze(&text);
    assert_eq!(told(&report), "failures-follow-job job");
    assert_eq!(report.findings[0].jobs.len(), 1000);
}

#[test]
fn a_name_from_a_table_is_quoted_in_a_command() {
    let rows = [(20, "a,n$(x),,fail"), (200, "a,n2,,pass")];
    let next_step = &analyze_rows(HEADER, &rows).findings[0].next_step;
    assert!(next_step.contains("--nodes 'n$(x)' "), "{next_step}");
}

#[test]
fn cards_that_always_ran_together_name_their_node() {
    let rows = [
        (20, "x#,a,n1,0,fail"),
        (20, "x#,a,n1,1,fail"),
        (200, "y#,a,n2,0,pass"),
        (200, "y#,a,n2,1,pass"),
    ];
    check(
        "run,job,node,gpu,outcome",
        &rows,
        "failures-follow-node node n1",
    );
}

#[test]
fn a_card_keeps_its_record_when_it_moves_and_its_successor_starts_clean() {
    let mut text = String::from("job,node,gpu,uuid,outcome,end\n");
    for day in 1..=15 {
        let late = format!("2026-04-{day:02}T12:00:00");
        text += &format!("a,n2,0,GPU-1,fail,{late}\na,n1,0,GPU-2,pass,{late}\n");
        text += &format!("a,n1,0,GPU-1,fail,2026-03-{day:02}T12:00:00\n");
        text += &format!("a,n1,1,GPU-3,pass,2026-03-{day:02}T12:00:00\n");
        for node in 2..9 {
            text += &format!("a,n{node},1,GPU-1{node},pass,{late}\n");
        }
    }
    assert_eq!(told(&analyze(&text)), "failures-follow-card device n2/gpu0");
}

#[test]
fn without_times_a_card_that_moved_is_named_by_its_uuid() {
    let rows = [
        (15, "a,n1,0,GPU-1,fail"),
        (50, "a,n1,0,GPU-2,pass"),
        (15, "a,n2,0,GPU-1,fail"),
        (50, "a,n2,1,GPU-3,pass"),
    ];
    check(
        "job,node,gpu,uuid,outcome",
        &rows,
        "failures-follow-card device GPU-1",
    );
}

#[test]
fn a_card_that_is_always_full_is_short_of_memory_and_not_broken() {
    let rows = [
        (30, "a,n1,0,fail,CUDA out of memory"),
        (99, "a,n1,1,pass,"),
        (99, "a,n2,0,pass,"),
    ];
    check(
        "job,node,gpu,outcome,error",
        &rows,
        "job-out-of-memory device n1/gpu0",
    );
}

#[test]
fn a_job_that_is_always_out_of_memory_is_blamed_with_nothing_to_compare() {
    let rows = [(50, "a,n#,fail,CUDA out of memory")];
    check("job,node,outcome,error", &rows, "job-out-of-memory job");
}

#[test]
fn a_command_that_was_not_found_or_was_stopped_says_nothing_of_its_card() {
    let among_sound = |row| [(99, "a,n#,0,pass"), (99, "a,n#,1,pass"), (30, row)];
    check(
        HEADER,
        &among_sound("a,n1,0,127"),
        "job-cannot-run device n1/gpu0",
    );
    check(HEADER, &among_sound("a,n1,0,143"), "");
}

#[test]
fn the_same_slot_failing_in_every_node_is_one_fault_of_design() {
    let rows = [(20, "a,n#,0,pass"), (20, "a,n#,1,fail")].repeat(12);
    check(HEADER, &rows, "failures-follow-setup slot");
}

#[test]
fn a_column_that_records_failures_is_not_their_cause() {
    let rows = [
        (1, "a,n1,0,fail,31"),
        (4, "a,n#,1,pass,"),
        (1, "a,n2,0,pass,"),
    ]
    .repeat(20);
    check(
        "job,node,gpu,outcome,xid",
        &rows,
        "failures-follow-card device n1/gpu0",
    );
}

#[test]
fn the_tasks_of_one_slurm_array_on_a_node_count_once() {
    let rows = [
        (200, "#|a|n1|COMPLETED"),
        (200, "1#|a|n2|COMPLETED"),
        (40, "9000_#|a|n1|FAILED"),
    ];
    check("JobID|JobName|NodeList|State", &rows, "");
}

#[test]
fn a_damaged_table_is_refused_or_blames_no_hardware() {
    const CLEAN: &str = "run,job,node,gpu,memory_mib,temp_c,outcome,error\n\
                         1,sim,a1,0,11264,67,pass,\n\
                         2,sim,a2,1,8192,71,fail,CUDA out of memory\n\
                         2,sim,a2,2,8192,70,fail,CUDA out of memory\n";
    const DAMAGE: &[u8] = b",;\"\n\r[]-.0\xff\xc3{ ";

    let mut read_anyway = 0;
    for seed in 0..2000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut bytes = CLEAN.as_bytes().to_vec();
        for _ in 0..random.usize(1..4) {
            bytes[random.usize(..CLEAN.len())] = *random.choice(DAMAGE).unwrap();
        }
        let mut reader = OutcomeReader::new(&SIGNATURES, &[], classify_failure);
        if reader.read(bytes.as_slice()).is_ok() {
            read_anyway += 1;
            let report = fleet_diagnosis::analyze("", reader.into_table(), &[]);
            assert_ne!(report.cause, Cause::Hardware, "seed {seed}");
        }
    }
    assert!(read_anyway > 100);
}
