//! The output of sacct.

use fleet_proto::outcome::Ending;
use fleet_proto::outcome::Result::{Fail, NoEvidence, Pass};

use crate::{factor, places, read, read_with_reading, reader, results};

const DUMP: &str = "JobID|JobName|User|Start|End|State|ExitCode|NodeList|AllocTRES|FailedNode\n\
    6|sim|ann|2026-03-02T10:00:00|2026-03-02T11:00:00|NODE_FAIL|0:9|n[1-2]|gres/gpu=8|n2\n\
    6|sim|ann|2026-03-02T11:02:00|2026-03-02T12:00:00|COMPLETED|0:0|n[3-4]|gres/gpu=8|\n\
    7_0|fit|bob|2026-03-02T10:00:00|2026-03-02T10:30:00|FAILED|1:0|n5|gres/gpu=1|\n\
    7_1|fit|bob|2026-03-02T10:00:00|2026-03-02T10:30:00|FAILED|1:0|n5|gres/gpu=1|\n\
    8|hang|bob|2026-03-02T10:00:00|2026-03-03T10:00:00|TIMEOUT|0:0|n6|gres/gpu=1|\n";

#[test]
fn each_attempt_and_each_task_is_a_run() {
    for dump in [DUMP, &DUMP.replace("Start|End", "A|B")] {
        let runs = read(dump).unwrap();
        assert_eq!(results(&runs), [Fail, Pass, Fail, Fail, NoEvidence]);
        assert_eq!(places(&runs[0]), "n1 n2");
        assert_eq!(runs[0].ending(), Ending::NodeFail);
        assert_eq!(runs[0].failed_node, "n2");
        assert_eq!(runs[4].ending(), Ending::Timeout);
        assert_eq!(factor(&runs[2], "user"), "bob");
        assert_eq!(runs[0].submission, runs[1].submission);
        assert_eq!(runs[2].submission, runs[3].submission);
        assert_ne!(runs[1].submission, runs[2].submission);
    }
}

#[test]
fn the_tasks_of_an_array_share_a_submission_in_any_table() {
    let table = "run,user,node,outcome\n7_0,ann,n,ok\n7_1,ann,n,ok\n7_2,bob,n,ok\n8,ann,n,ok\n";
    let runs = read(table).unwrap();
    assert_eq!(runs[0].submission, runs[1].submission);
    assert_ne!(runs[0].submission, runs[2].submission);
    assert_eq!(runs[3].submission, 0);
}

#[test]
fn a_row_for_each_node_of_a_job_is_one_run() {
    for table in [
        "JobID|NodeList|gpu|State\n6|n1||FAILED\n6|n2||FAILED\n",
        "JobID|NodeList|Start|State\n6|n1|1774449000|FAILED\n6|n2|1774449000|FAILED\n",
    ] {
        assert_eq!(places(&read(table).unwrap()[0]), "n1 n2");
    }
}

#[test]
fn dumps_that_overlap_give_each_run_once() {
    let earlier = DUMP.replace("2026-03-03T10:00:00|TIMEOUT", "Unknown|RUNNING");
    let mut both = reader();
    both.read(earlier.as_bytes()).unwrap();
    let reading = both.read(DUMP.as_bytes()).unwrap();
    assert_eq!(reading.skipped[0].rows, 4);
    assert_eq!(both.identified().collect::<Vec<_>>(), read(DUMP).unwrap());
}

#[test]
fn a_bar_in_a_text_is_put_back_where_that_is_plain() {
    let (runs, reading) = read_with_reading(
        "JobID|JobName|State|NodeList|Constraints\n\
         1|cat a | wc|FAILED|n1|\n2||COMPLETED|n1|a100|h100\n3|a|b|c|FAILED|n1|x|y\n\
         4|a|FAILED|FAILED|n1|x\n",
    );
    let texts = |run| (factor(run, "constraints"), places(run));
    let jobs: Vec<_> = runs.iter().map(|run| run.job.as_str()).collect();
    assert_eq!(jobs, ["cat a | wc", "", "a|b|c"]);
    assert_eq!(texts(&runs[1]), ("a100|h100", "n1".into()));
    assert_eq!(texts(&runs[2]), ("x|y", "n1".into()));
    assert_eq!(reading.skipped[0].first_line, 5);
}

#[test]
fn a_doubt_between_texts_that_are_not_read_loses_no_run() {
    let dump = "JobID|JobName|State|NodeList|SubmitLine|WorkDir\n1|a|FAILED|n1|ls | wc|/home\n";
    assert_eq!(results(&read(dump).unwrap()), [Fail]);
}

#[test]
fn a_dump_that_was_saved_again_gives_the_same_runs() {
    let dump = format!("{DUMP}8.batch|batch||||FAILED|1:0|n6||\n");
    let quoted = dump.replace('|', "\"|\"").replace('\n', "\"\n\"");
    for saved in [
        dump.replace("JobID|JobName", "Job ID|Job Name"),
        format!("\"{}", quoted.strip_suffix('"').unwrap()),
    ] {
        assert_eq!(
            results(&read(saved).unwrap()),
            results(&read(DUMP).unwrap())
        );
    }
}

#[test]
fn a_line_break_in_a_name_makes_up_no_run() {
    let (runs, reading) = read_with_reading(&DUMP.replace("hang", "two\nlines"));
    assert_eq!(runs.len(), 4);
    assert!(!reading.skipped.is_empty());
}

#[test]
fn typed_gpus_are_counted_once() {
    for resources in [
        "gres/gpu:a100=4",
        "cpu=8,gres/gpu:a100=4,gres/gpu=4,gres/gpumem=9",
        "gres/gpu:a100=3,gres/gpu:v100=1",
    ] {
        let dump = format!("JobID|NodeList|State|AllocTRES\n1|n1|FAILED|{resources}\n");
        assert_eq!(factor(&read(dump).unwrap()[0], "gpus"), "4");
    }
}

#[test]
fn a_dump_that_cannot_serve_says_what_to_ask_for() {
    let steps = "JobID|JobName|NodeList|State\n1.batch|batch|n1|FAILED\n1.0|python|n1|FAILED\n";
    assert!(read(steps).unwrap_err().contains("only job steps"));
    let by_default = "JobID   JobName  State\n----- --------- ------\n1           sim FAILED\n";
    assert!(
        read(by_default)
            .unwrap_err()
            .contains("Give sacct --parsable2")
    );
}

#[test]
fn columns_of_fixed_widths_are_read_unless_they_cut_a_hostlist() {
    let (runs, reading) = read_with_reading(
        "JobID    JobName      State NodeList \n\
         ------ --------- ---------- -------- \n\
         1         my sim CANCELLED+   n[1-2] \n\
         2            sim OUT_OF_ME+       n3 \n\
         3            sim     FAILED n[10-12+ \n",
    );
    assert_eq!((&*runs[0].job, &*places(&runs[0])), ("my sim", "n1 n2"));
    assert_eq!((runs.len(), reading.skipped[0].first_line), (2, 5));
}

#[test]
fn json_of_old_and_new_slurm_gives_the_same_runs() {
    let job = |state, task, exit_code| {
        format!(
            r#"{{"meta": {{}}, "jobs": [{{"job_id": 9, "name": "fit", "user": "bob", "nodes": "n5",
            "state": {{"current": {state}}}, "array": {{"job_id": 7, "task_id": {task}}},
            "time": {{"start": 1772445600, "end": 1772447400}}, "exit_code": {exit_code},
            "tres": {{"allocated": [{{"type": "gres", "name": "gpu", "count": 1}}]}}}}]}}"#
        )
    };
    let old = job(r#""FAILED""#, "1", r#"{"return_code": 1}"#);
    let new = job(
        r#"["FAILED"]"#,
        r#"{"set": true, "number": 1}"#,
        r#"{"return_code": {"set": true, "number": 1}, "signal": {"id": {"set": false}}}"#,
    );
    let wanted = &read(DUMP).unwrap()[3..4];
    assert_eq!(read(old).unwrap(), wanted);
    assert_eq!(read(new).unwrap(), wanted);
}
