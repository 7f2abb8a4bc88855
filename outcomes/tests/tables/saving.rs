//! The formats in which one table may be saved.

use fleet_outcomes::OutcomeReader;
use fleet_proto::outcome::Result as RunResult;

use crate::{SIGNATURES, read, reader};

const CLEAN: &str = "run,job,node,gpu,memory_mib,temp_c,outcome,error\n\
                     1,sim,a1,0,11264,67,pass,\n\
                     2,sim,a2,1,8192,71,fail,CUDA out of memory\n\
                     2,sim,a2,2,8192,70,fail,CUDA out of memory\n";

#[test]
fn every_way_of_saving_gives_the_clean_runs_with_the_same_ids() {
    let clean = read(CLEAN).unwrap();
    assert_eq!(
        (
            clean[1].result(),
            &*clean[1].cards[1].device,
            &*clean[1].cards[0].factors["gpus"]
        ),
        (RunResult::OutOfMemory, "a2/gpu2", "2")
    );
    let json = concat!(
        r#"{"run":1,"job":"sim","node":"a1","gpu":0,"memory_mib":11264,"temp_c":67.2,"#,
        r#""outcome":"pass","error":null}"#,
        "\n\n  ",
        r#"{"job":"sim","run":2,"node":"a2","gpu":1,"memory_mib":8192,"temp_c":71,"#,
        r#""outcome":1,"error":"CUDA out of memory"}"#,
        "\n  ",
        r#"{"job":"sim","run":2,"node":"a2","gpu":2,"memory_mib":8192,"temp_c":70,"#,
        r#""outcome":1,"error":"CUDA out of memory"}"#,
    );
    for text in [
        CLEAN
            .replace(',', ";")
            .replace(";67;", ";66,8;")
            .replace("11264", "11.264")
            .replace(";0;", ";0,0;"),
        CLEAN
            .replace(',', "\t")
            .replace('\n', "\r\n")
            .replace("8192", "8,192 MiB"),
        CLEAN.replace('\n', "\r"),
        format!(
            "\u{feff}{}",
            CLEAN
                .replace("job,node", "Job , NODE")
                .replace("temp_c", "Temp (C)")
                .trim_end()
        ),
        format!(
            "Failures, week 9\n\n{}",
            CLEAN
                .replace("pass,\n", "COMPLETED,\n,,,\n\n")
                .replace("fail", "FAILED")
        ),
        CLEAN
            .replace("pass", "0")
            .replace("fail", "137")
            .replace("a1,0", "\"a1\",gpu0"),
        CLEAN
            .replace("error\n", "error,Final loss\n")
            .replace("pass,\n", "pass,,3.25\n"),
        json.into(),
        format!("[{}]", json.replace("}\n", "},\n")),
        format!(
            "{{\n\"total\": 3,\n\"runs\": [{}],\n\"next\": null}}",
            json.replace("}\n", "},\n")
        ),
        json.replace(',', ",\n  "),
        CLEAN
            .replace(',', " | ")
            .replace("error\n", "error\n--- | :-: | ---\n"),
    ] {
        assert_eq!(read(&text).as_ref(), Ok(&clean), "{text}");
    }
}

#[test]
fn rows_that_are_already_split_give_the_same_runs() {
    let mut lines = CLEAN.lines().map(|line| line.split(','));
    let columns: Vec<_> = lines.next().unwrap().collect();
    let rows: Vec<Vec<_>> = lines
        .map(|cells| cells.map(|cell| format!(" {cell}")).collect())
        .collect();
    let mut outcomes = reader();
    outcomes.add_rows(&columns, &rows).unwrap();
    assert_eq!(Ok(outcomes.identified().collect()), read(CLEAN));
}

#[test]
fn only_the_caller_says_what_kind_a_failure_is() {
    let mut outcomes = OutcomeReader::new(&SIGNATURES, &[], |_| RunResult::Setup);
    let table = "job,node,outcome,error\na,n,pass,\na,n,fail,\na,n,137,\na,n,fail,out of memory\n";
    outcomes.read(table.as_bytes()).unwrap();
    let results: Vec<_> = outcomes.identified().map(|run| run.result()).collect();
    use RunResult::{Fail, Pass, Setup};
    assert_eq!(results, [Pass, Fail, Setup, Setup]);
}

#[test]
fn sacct_gives_a_run_for_each_job_with_all_its_nodes() {
    let runs = read(
        "JobID|JobName|NodeList|State|ExitCode|AllocTRES|MaxRSS\n\
         7|say \"hi|g[01-02]|FAILED|1:0|cpu=8,gres/gpu=16|\n7.batch|batch|g01|FAILED|1:0||9K\n\
         8|b|g03|CANCELLED by 501|0:15||\n\
         9|c|None assigned|PENDING|0:0||\n10|d|g03|OUT_OF_MEMORY|0:125||\n",
    )
    .unwrap();
    let told: Vec<_> = runs
        .iter()
        .map(|run| (run.result(), run.cards.len()))
        .collect();
    assert_eq!(
        told,
        [
            (RunResult::Fail, 2),
            (RunResult::NoEvidence, 1),
            (RunResult::OutOfMemory, 1)
        ]
    );
    assert_eq!(
        runs[0].cards[1].factors,
        [("gpus".into(), "16".into())].into()
    );
}

#[test]
fn runs_that_are_alike_and_unnamed_each_count() {
    let runs = read("job,node,outcome\na,n,pass\na,n,pass\n").unwrap();
    assert_ne!(runs[0].id, runs[1].id);
}

#[test]
fn a_mistake_is_named_with_its_line() {
    for (text, words) in [
        (
            format!("Title\n{}", CLEAN.replace("node", "box")),
            "line 2: the header has no column node",
        ),
        (
            CLEAN
                .replace("pass,\n", "pass,\n\n\n")
                .replace("fail", "meh"),
            "line 5: its outcome is not understood (\"meh\")",
        ),
        (
            CLEAN.replace("pass,", "pass,\"oops"),
            "a quote is never closed",
        ),
        (
            CLEAN.replace("gpu", "Job"),
            "line 1: two columns are called job",
        ),
        ("{\"job\":\"a\",\"node\":\"n\"}".into(), "it has no outcome"),
        ("x".repeat(2 << 20), "a line of over 1 MiB"),
        (String::new(), "it is empty"),
    ] {
        let error = read(&text).unwrap_err();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn a_json_array_may_be_longer_than_a_line() {
    let object = format!(
        r#"{{"node":"n1","state":"ok","log":"{}"}}"#,
        "x".repeat(1000)
    );
    let array = format!("[{}]", vec![object; 1500].join(","));
    assert_eq!(read(&array).unwrap().len(), 1500);
    let error = read(&array[..array.len() - 1]).unwrap_err();
    assert!(error.contains("its JSON cannot be read"), "{error}");
    assert_eq!(read("[]"), Ok(Vec::new()));
}
