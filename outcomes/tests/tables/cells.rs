//! Cards, nodes, users and outcomes as people write them.

use fleet_outcomes::OutcomeReader;
use fleet_proto::outcome::Result::{Fail, NoEvidence, Pass, Setup};

use crate::{SIGNATURES, classify, factor, places, read, read_with_reading, results};

/// The places of a run on these nodes and cards.
fn places_of(nodes: &str, cards: &str) -> String {
    let table = format!("node\tgpu\toutcome\n{nodes}\t{cards}\tpass\n");
    places(&read(table).unwrap()[0])
}

/// A table in which `gpu` has each of these values ten times.
fn with_gpus(values: &[&str]) -> String {
    let row = |value| format!("n1;{value};pass\n");
    let rows: String = values.iter().map(row).collect();
    format!("node;gpu;outcome\n{}", rows.repeat(10))
}

#[test]
fn every_way_to_list_two_cards_names_both() {
    for cards in [
        "0,1",
        "1,0",
        "0-1",
        "0 - 1",
        "0 1",
        "0;1",
        "[0, 1]",
        "(0, 1)",
        "[0 1]",
        "['cuda:0', 'cuda:1']",
        "cuda:0,cuda:1",
        "gpu[0-1]",
        "gpu0-gpu1",
        "GPU 0, GPU 1",
        "/dev/nvidia0 /dev/nvidia1",
        "n1/gpu0,n1/gpu1",
        "gpu:a100:2(IDX:0-1)",
    ] {
        assert_eq!(places_of("n1", cards), "n1/gpu0 n1/gpu1", "{cards}");
    }
}

#[test]
fn each_node_may_have_cards_of_its_own() {
    for cards in ["a1:0,1 a2:3", "gpu:2(IDX:0-1),gpu:1(IDX:3)"] {
        assert_eq!(places_of("a[1-2]", cards), "a1/gpu0 a1/gpu1 a2/gpu3");
    }
    assert_eq!(places_of("a[1-2]", "3"), "a1/gpu3 a2/gpu3");
}

#[test]
fn a_decimal_comma_is_no_list_of_cards() {
    let runs = read(with_gpus(&["1,0", "2,0"])).unwrap();
    assert_eq!(places(&runs[0]), "n1/gpu1");
    let runs = read(with_gpus(&["1,0", "2,3"])).unwrap();
    assert_eq!(places(&runs[0]), "n1/gpu0 n1/gpu1");
}

#[test]
fn a_model_in_gpu_names_no_card() {
    let (runs, reading) = read_with_reading(&with_gpus(&["A100", "RTX 3090", "gpu:h100:4"]));
    assert_eq!(reading.roles["model"], "gpu");
    assert!(runs.iter().all(|run| places(run) == "n1"));
    assert_eq!(factor(&runs[1], "model"), "RTX 3090");
    assert_eq!(factor(&runs[2], "model"), "h100");
    assert_eq!(factor(&runs[2], "gpus"), "4");
}

#[test]
fn a_count_in_gpu_names_no_card_and_a_doubt_is_told() {
    let (runs, reading) = read_with_reading(&with_gpus(&["8", "1", "2", "4"]));
    assert_eq!(places(&runs[0]), "n1");
    assert_eq!(factor(&runs[0], "gpus"), "8");
    assert!(reading.remarks[0].contains("call it gpu_index"));

    let (runs, reading) = read_with_reading(&with_gpus(&["1", "2", "3", "4"]));
    assert_eq!(places(&runs[0]), "n1/gpu1");
    assert!(reading.remarks[0].contains("call it gpus"));
}

#[test]
fn lists_in_gpus_are_cards() {
    let runs = read("node;gpus;outcome\nn1;2,3;pass\nn1;1;pass\n").unwrap();
    assert_eq!(places(&runs[1]), "n1/gpu1");
    assert_eq!(factor(&runs[0], "gpus"), "2");
}

#[test]
fn each_card_gets_its_own_uuid() {
    let runs = read("node;gpu;uuid;outcome\nn1;0,1;GPU-aa,GPU-bb;ok\nn1;0,1;GPU-aa;ok\n").unwrap();
    assert_eq!(runs[0].cards[1].uuid, "GPU-bb");
    assert!(runs[1].cards.iter().all(|card| card.uuid.is_empty()));
}

#[test]
fn every_way_to_list_two_nodes_names_both() {
    for nodes in [
        "a[1-2]",
        "a1,a2",
        "a1 a2",
        "a1;a2",
        "['a1', 'a2']",
        "[a1, a2]",
        "{a1,a2,a1}",
    ] {
        assert_eq!(places_of(nodes, ""), "a1 a2", "{nodes}");
    }
    assert_eq!(places_of("node 1", ""), "node 1");
    for hosts in ["a1/0*8+a1/1+a2/0*8", "8*a1:8*a2"] {
        let runs = read(format!("exec_host,stat\n{hosts},DONE\n")).unwrap();
        assert_eq!(places(&runs[0]), "a1 a2");
    }
}

#[test]
fn a_count_of_nodes_is_no_name() {
    let (runs, reading) = read_with_reading("nodes,host,outcome\n1,n7,pass\n");
    assert_eq!(places(&runs[0]), "n7");
    assert_eq!(reading.roles["node"], "host");
    assert_eq!(reading.unused, ["nodes"]);
    let error = read("nodes,outcome\n1,pass\n").unwrap_err();
    assert!(error.contains("look like counts"), "{error}");
}

#[test]
fn the_user_goes_by_many_headings_and_can_be_ignored() {
    let table = "Owner,uid,node,outcome\nann,1001,n1,pass\n";
    let runs = read(table).unwrap();
    assert_eq!(runs[0].job, "");
    assert_eq!(
        runs[0].cards[0].factors,
        [("user".into(), "ann".into())].into()
    );

    let ignored = ["user".into()];
    let mut reader = OutcomeReader::new(&SIGNATURES, &ignored, classify);
    reader.read(table.as_bytes()).unwrap();
    assert!(
        reader
            .identified()
            .all(|run| run.cards[0].factors.is_empty())
    );
}

#[test]
fn outcomes_come_in_many_words() {
    for (heading, cells, wanted) in [
        (
            "state",
            "finished crashed killed",
            &[Pass, Fail, NoEvidence][..],
        ),
        (
            "phase",
            "Succeeded ErrImagePull Evicted",
            &[Pass, Setup, NoEvidence],
        ),
        ("stat", "DONE EXIT RUN", &[Pass, Fail]),
        ("status", "Terminated Failed", &[Pass, Fail]),
        ("status", "Terminated Completed", &[NoEvidence, Pass]),
        ("job_state,exit_status", "F,0 F,1", &[Pass, Fail]),
        ("state,exit_code", "finished,1 finished,", &[Fail, Pass]),
        ("success", "True False 1 0", &[Pass, Fail, Pass, Fail]),
        ("failed", "yes no", &[Fail, Pass]),
        (
            "fault",
            "ECC Xid-79 ECC",
            &[crate::RunResult::OutOfMemory; 3],
        ),
        ("xid", "79 - -", &[Fail, Pass, Pass]),
    ] {
        let rows: Vec<_> = cells.split(' ').map(|cell| format!("n1,{cell}")).collect();
        let runs = read(format!("node,{heading}\n{}", rows.join("\n"))).unwrap();
        assert_eq!(results(&runs), wanted, "{cells}");
    }
    let error = read("node,outcome\nn1,true\nn1,false\n").unwrap_err();
    assert!(error.contains("`success` or `failed`"), "{error}");
}

#[test]
fn a_failure_in_any_column_counts() {
    for (headings, cells, wanted) in [
        ("status,result", "completed,failure", Fail),
        ("status,result", "completed,cancelled", NoEvidence),
        ("status,result", "completed,17", Pass),
        ("status,job_status", "completed,failed", Fail),
        ("status,success", "finished,false", Fail),
        ("status,failed", "finished,false", Pass),
        ("status,exit_code", "completed,1", Fail),
        ("status,exit_code", "cancelled,1", NoEvidence),
    ] {
        let (runs, reading) = read_with_reading(&format!("node,{headings}\nn1,{cells}\n"));
        assert_eq!(results(&runs), [wanted], "{cells}");
        assert!(reading.factors.is_empty(), "{cells}");
    }
    let (_, reading) = read_with_reading("node,status,result\nn1,completed,failure\n");
    assert!(reading.remarks[0].contains("1 row passed by status but not by another"));
    assert!(reading.unused.is_empty());
}

#[test]
fn the_rest_of_a_phrase_may_take_back_a_pass() {
    for (phrase, wanted) in [
        ("Completed with errors", Fail),
        ("COMPLETED_WITH_ERRORS", Fail),
        ("done (2 failures)", Fail),
        ("Completed without errors", Pass),
        ("Completed with warnings", Pass),
        ("passed (errors: 0)", Pass),
    ] {
        let runs = read(format!("node,status\nn1,{phrase}\n")).unwrap();
        assert_eq!(results(&runs), [wanted], "{phrase}");
    }
}

#[test]
fn a_pass_with_an_error_is_told() {
    let (runs, reading) = read_with_reading("node,status,error\nn1,done,\nn2,done,CUDA error\n");
    assert_eq!(results(&runs), [Pass, Pass]);
    assert!(reading.remarks[0].contains("1 row with a value in error counted as passed"));
}

#[test]
fn a_stray_list_leaves_counts_as_counts() {
    let counts = with_gpus(&["4", "1", "2"]).replace("gpu", "gpus");
    let (runs, reading) = read_with_reading(&(counts + "n1;1-2;pass\n"));
    assert_eq!(places(&runs[0]), "n1");
    assert_eq!(factor(&runs[0], "gpus"), "4");
    assert!(reading.remarks[0].contains("1 cell of gpus"));

    let indexes = with_gpus(&["0", "1", "2"]).replace("gpu", "gpus");
    let runs = read(indexes + "n1;1-2;pass\n").unwrap();
    assert_eq!(places(&runs[0]), "n1/gpu0");
}

#[test]
fn a_model_may_be_a_number() {
    let runs = read(with_gpus(&["4090", "3090"])).unwrap();
    assert_eq!(places(&runs[0]), "n1");
    assert_eq!(factor(&runs[0], "model"), "4090");
}

#[test]
fn a_zero_in_gpu_is_a_card() {
    let (runs, reading) = read_with_reading(&with_gpus(&["4", "0"]));
    assert_eq!(places(&runs[0]), "n1/gpu4");
    assert!(reading.remarks[0].contains("call it gpus"));
}

#[test]
fn numbers_may_name_nodes() {
    let (runs, reading) = read_with_reading("nodes,outcome\n101,pass\n107,fail\n");
    assert_eq!(places(&runs[1]), "107");
    assert!(reading.remarks[0].contains("read as the nodes' names"));
    assert!(read("nodes,outcome\n2,pass\n8,fail\n").is_err());
}

#[test]
fn an_aborted_run_has_failed_only_with_the_exit_code_of_a_crash() {
    let (runs, reading) = read_with_reading(
        "node,outcome,exit_code,error\n\
         n1,aborted,134,\n\
         n1,killed,-11,\n\
         n1,killed,137,by the administrator\n\
         n1,cancelled,134,\n",
    );
    assert_eq!(results(&runs), [Fail, Fail, NoEvidence, NoEvidence]);
    let remarks = reading.remarks.concat();
    assert!(remarks.contains("1 row with a value in error counted as cancelled"));
}

#[test]
fn outcomes_that_are_mostly_1_get_a_remark_on_what_that_means() {
    let remarks_on = |heading: &str| {
        let (_, reading) = read_with_reading(&format!("node,{heading}\nn1,1\nn1,1\nn1,0\n"));
        reading.remarks.concat()
    };
    assert!(remarks_on("outcome").contains("each 1 is a failure"));
    assert_eq!(remarks_on("exit_code"), "");
}
