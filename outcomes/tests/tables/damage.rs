//! No file makes the reader panic, and the order of rows changes no run.

use std::collections::BTreeSet;

use fastrand::Rng;

use crate::{read, reader};

const SAMPLES: [&str; 5] = [
    "run,job,node,gpu,uuid,start,end,temp_c,outcome,error\n\
     7_1,sim,a[1-2],\"a1:0-1,a2:3\",,3/25/26 2:30 PM,2026-03-25T16:00:00+01:00,66.5,fail,oops\n\
     7_1,sim,a3,(IDX:0),GPU-aa,Wed Mar 25 14:30:00 2026,2026-03-25 16:00,70,NODE_FAIL,\n",
    "JobID|JobName|Start|Elapsed|State|ExitCode|NodeList|AllocTRES|Constraints\n\
     1|a|b|1774449000|1-02:03:04|FAILED|1:0|n[1-3]|gres/gpu:a=2|x|y\n",
    "JobID  State NodeList\n----- ------ --------\n1     FAILED   n[1-2]\n",
    r#"[{"host":["a","b"],"gpus":[0,1],"day":3.5,"duration":"PT1H","success":false}]"#,
    r#"{"jobs":[{"job_id":1,"state":{"current":["FAILED"]},"nodes":"n","time":{"end":9}}]}"#,
];
const PIECES: [&str; 24] = [
    ",",
    "|",
    ";",
    "\"",
    "\n",
    " ",
    "-",
    ":",
    "[",
    "]",
    "{",
    "}",
    "0",
    "9",
    ".",
    "+",
    "T",
    "é",
    "İ",
    "\0",
    "1e308",
    "99999999999999999999",
    "x",
    "",
];

#[test]
fn damage_never_panics() {
    let mut read_anyway = 0;
    for seed in 0..3000 {
        let mut random = Rng::with_seed(seed);
        let mut bytes = random.choice(SAMPLES).unwrap().as_bytes().to_vec();
        for _ in 0..random.usize(1..5) {
            let start = random.usize(..bytes.len());
            let end = bytes.len().min(start + random.usize(..3));
            bytes.splice(start..end, random.choice(PIECES).unwrap().bytes());
        }
        let mut importer = reader();
        importer.prepare_import();
        if importer.read(bytes.as_slice()).is_ok() {
            read_anyway += 1;
            for run in importer.identified() {
                assert!(run.cards.iter().all(|card| !card.node.is_empty()), "{seed}");
                assert!(
                    run.unix_ms == 0 || run.unix_ms >= run.start_unix_ms,
                    "{seed}"
                );
            }
        }
    }
    assert!(read_anyway > 500, "{read_anyway}");
}

#[test]
fn the_order_of_rows_changes_no_id() {
    for seed in 0..100 {
        let mut random = Rng::with_seed(seed);
        let mut rows = Vec::new();
        for _ in 0..30 {
            let start = 1_774_449_000 + random.u64(..600);
            let end = start + random.u64(..100);
            let [run, node, gpu] = [5, 2, 2].map(|choices| random.u8(..choices));
            let outcome = random
                .choice(["pass", "fail", "NODE_FAIL", "TIMEOUT"])
                .unwrap();
            rows.push(format!("{run},n{node},{gpu},{start},{end},{outcome}\n"));
        }
        let mut ids_when_shuffled = || {
            random.shuffle(&mut rows);
            let runs = read(format!("run,node,gpu,start,end,outcome\n{}", rows.concat()));
            runs.unwrap()
                .into_iter()
                .map(|run| run.id)
                .collect::<BTreeSet<_>>()
        };
        assert_eq!(ids_when_shuffled(), ids_when_shuffled(), "{seed}");
    }
}
