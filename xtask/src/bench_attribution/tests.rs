//! The benchmark's fleets, as quick tests of the engine.

use fleet_diagnosis::Placement;
use fleet_proto::ReproduceSpec;
use fleet_proto::reproduce_spec::Variable;

use super::*;

fn analyse(text: &str) -> Report {
    static SIGNATURES: std::sync::LazyLock<Signatures> =
        std::sync::LazyLock::new(|| Signatures::new(Vec::new()).unwrap());
    analysed(text, &SIGNATURES).unwrap()
}

fn told(report: &Report) -> String {
    let one = |it: &fleet_diagnosis::Finding| {
        [
            &[it.code.clone(), it.follows.join("+")],
            &it.devices[..],
            &it.nodes,
        ]
        .concat()
        .join(" ")
    };
    report
        .findings
        .iter()
        .map(one)
        .collect::<Vec<_>>()
        .join("; ")
        .trim()
        .into()
}

#[test]
fn what_large_runs_are_merely_likelier_to_have_is_no_cause() {
    let of = |planted| {
        told(&analyse(&table(
            1,
            planted,
            Shape {
                nodes: 200,
                rows: 40_000,
                gangs: true,
                ..SMALL
            },
        )))
    };
    assert_eq!(of(Planted::Nothing), "");
    assert!(of(Planted::BadDriver).starts_with("failures-follow-setup driver"));
}

#[test]
fn each_planted_cause_is_found_and_nothing_else() {
    use Planted::*;
    for planted in [
        Nothing, BadCard, HotCard, BadNode, CardAndJob, BuggyJob, PinnedJob, SizeBug, BadDriver,
        BadRack,
    ] {
        for seed in 0..2 {
            let report = analyse(&table(
                seed,
                planted,
                Shape {
                    nodes: 16,
                    rows: 5000,
                    ..SMALL
                },
            ));
            assert!(
                is_right(planted, &report),
                "{planted:?}, seed {seed}: {}",
                told(&report)
            );
        }
    }
}

#[test]
fn no_card_of_a_sound_fleet_is_blamed() {
    for seed in 0..28 {
        assert_eq!(blamed(&analyse(&sound_fleet(seed))), [""; 0], "seed {seed}");
    }
}

/// Each line is a row, after how often it occurs.
fn rows(header: &str, lines: &[(usize, &str)]) -> Report {
    let numbered = |&(times, row): &(usize, &str)| {
        (0..times)
            .map(|run| format!("{}\n", row.replace('#', &run.to_string())))
            .collect::<String>()
    };
    analyse(&format!(
        "{header}\n{}",
        lines.iter().map(numbered).collect::<String>()
    ))
}

#[test]
fn a_job_that_only_ran_on_one_card_blames_neither_and_names_the_run_that_would() {
    let report = rows(
        "job,node,gpu,outcome",
        &[
            (20, "a,n1,0,fail"),
            (200, "b,n1,1,pass"),
            (200, "b,n2,0,pass"),
        ],
    );
    assert_eq!(told(&report), "factors-confounded job");
    assert!(
        report.findings[0]
            .next_step
            .contains("run with job a and device other than n1/gpu0"),
        "{}",
        report.findings[0].next_step
    );
}

#[test]
fn cards_that_always_ran_together_name_their_node() {
    let together = [
        (20, "x#,a,n1,0,fail"),
        (20, "x#,a,n1,1,fail"),
        (200, "y#,a,n2,0,pass"),
        (200, "y#,a,n2,1,pass"),
    ];
    assert_eq!(
        told(&rows("run,job,node,gpu,outcome", &together)),
        "failures-follow-node node n1"
    );
}

#[test]
fn a_card_keeps_its_record_when_it_moves_and_its_successor_starts_clean() {
    let moved = [
        (15, "a,n1,0,GPU-1,fail"),
        (50, "a,n1,0,GPU-2,pass"),
        (15, "a,n2,0,GPU-1,fail"),
        (50, "a,n2,1,GPU-3,pass"),
    ];
    assert_eq!(
        told(&rows("job,node,gpu,uuid,outcome", &moved)),
        "failures-follow-card device n2/gpu0"
    );
}

#[test]
fn a_card_that_is_always_full_is_short_of_memory_and_not_broken() {
    let lines = [
        (30, "a,n1,0,fail,CUDA out of memory"),
        (99, "a,n1,1,pass,"),
        (99, "a,n2,0,pass,"),
    ];
    assert_eq!(
        told(&rows("job,node,gpu,outcome,error", &lines)),
        "job-out-of-memory device n1/gpu0"
    );
}

#[track_caller]
fn check(
    spec: ReproduceSpec,
    fleet: [u32; 2],
    chance: impl Fn(&Placement<'_>) -> f64,
    wanted: &str,
) {
    for seed in 0..3 {
        let report = experiment(seed, &spec, fleet, &chance);
        assert_eq!(
            told(&report),
            wanted,
            "seed {seed}, after {} trials",
            report.trials.len()
        );
        assert!(report.trials.len() < 200, "seed {seed} used every trial");
    }
}

#[test]
fn an_experiment_finds_what_the_failure_follows() {
    let only = |holds: bool| if holds { 0.8 } else { 0.0 };
    check(
        spec(Some(SUSPECT)),
        [4, 2],
        |it| only(on(it, SUSPECT)),
        "failures-follow-card device n1/gpu1",
    );
    check(
        spec(Some(SUSPECT)),
        [4, 2],
        |it| only(on(it, "n3/gpu0")),
        "failures-follow-card device n3/gpu0",
    );
    check(
        spec(None),
        [4, 2],
        |it| only(on(it, "n2")),
        "failures-follow-node node n2",
    );
    check(
        spec(Some(SUSPECT)),
        [4, 2],
        |_| 0.5,
        "failures-follow-job job",
    );
    check(spec(Some(SUSPECT)), [4, 2], |_| 0.0, "not-reproduced");
    check(
        ReproduceSpec {
            heat: true,
            ..spec(Some(SUSPECT))
        },
        [2, 2],
        |it| only(on(it, SUSPECT) && it.heat_first),
        "fails-when-hot device+temp_c n1/gpu1",
    );
    let vary = vec![Variable {
        name: "BATCH".into(),
        values: vec!["2".into(), "4".into()],
    }];
    check(
        ReproduceSpec { vary, ..spec(None) },
        [2, 2],
        |it| only(it.varied["BATCH"] == "4"),
        "failures-follow-job job+BATCH",
    );
}

#[test]
fn a_failing_group_is_narrowed_down() {
    let four = || ReproduceSpec {
        gpus: 4,
        ..spec(None)
    };
    check(
        four(),
        [2, 4],
        |it| f64::from(on(it, SUSPECT)),
        "failures-follow-card device n1/gpu1",
    );
    check(
        four(),
        [2, 4],
        |it| f64::from(it.gpus.len() == 4),
        "failures-follow-job job+gpus",
    );
    check(
        four(),
        [1, 4],
        |it| f64::from(it.gpus.len() == 4),
        "no-control gpus",
    );
    check(
        four(),
        [3, 8],
        |it| f64::from(it.gpus.len() < 4 || on(it, SUSPECT)),
        "failures-follow-card device n1/gpu1",
    );
}

#[test]
fn a_lone_card_shows_heat_and_nothing_else() {
    check(spec(None), [1, 1], |_| 0.6, "no-control");
    check(
        ReproduceSpec {
            heat: true,
            ..spec(None)
        },
        [1, 1],
        |it| f64::from(it.heat_first),
        "fails-when-hot device+temp_c n1/gpu0",
    );
}

#[test]
fn a_job_that_goes_bad_everywhere_at_some_trial_blames_no_hardware() {
    for onset in [4, 9, 14, 20, 25] {
        let done = std::cell::Cell::new(0);
        let report = experiment(1, &spec(Some(SUSPECT)), [4, 2], |_| {
            f64::from(done.replace(done.get() + 1) >= onset)
        });
        assert_eq!(blamed(&report), [""; 0], "from trial {onset}");
    }
}

#[test]
fn what_only_looks_like_a_cause_is_none() {
    let header = "job,node,gpu,outcome";
    let sound = [(99, "a,n#,0,pass"), (99, "a,n#,1,pass")];
    assert_eq!(
        told(&rows(header, &[sound[0], sound[1], (30, "a,n1,0,127")])),
        "job-cannot-run device n1/gpu0"
    );
    assert_eq!(
        told(&rows(header, &[sound[0], sound[1], (30, "a,n1,0,143")])),
        ""
    );
    assert_eq!(
        told(&rows(
            header,
            &[[(20, "a,n#,0,pass"), (20, "a,n#,1,fail")]; 12].concat()
        )),
        "failures-follow-setup slot"
    );
    assert_eq!(
        told(&rows(
            "job,node,outcome,error",
            &[(50, "a,n#,fail,CUDA out of memory")]
        )),
        "job-out-of-memory job"
    );
    let with_xids = [[
        (1, "a,n1,0,fail,31"),
        (4, "a,n#,1,pass,"),
        (1, "a,n2,0,pass,"),
    ]; 20]
        .concat();
    assert_eq!(
        told(&rows("job,node,gpu,outcome,xid", &with_xids)),
        "failures-follow-card device n1/gpu0"
    );
    let array = [
        (200, "#|a|n1|COMPLETED"),
        (200, "1#|a|n2|COMPLETED"),
        (40, "9000_#|a|n1|FAILED"),
    ];
    assert_eq!(told(&rows("JobID|JobName|NodeList|State", &array)), "");
}
