//! The ids of runs and of cards, where cells hold something else or need a second column.

use crate::{places, read, read_with_reading};

#[test]
fn a_word_in_place_of_a_uuid_is_no_card() {
    for word in ["None", "unknown", "(null)", "pending"] {
        let sound_rows = "n1,0,GPU-5c1f0a,pass\n".repeat(3);
        let table = format!("node,gpu,uuid,outcome\n{sound_rows}n1,0,{word},fail\n");
        let runs = read(table).unwrap();
        assert_eq!(runs[0].cards[0].uuid, "GPU-5c1f0a");
        assert_eq!(runs[3].cards[0].uuid, "", "{word}");
    }
}

#[test]
fn a_column_with_a_uuid_for_each_run_names_no_cards() {
    let table_with = |distinct: u32| {
        let row = |run: u32| format!("n1,{},0000-{},pass\n", run % 2, run % distinct);
        let rows: String = (0..100).map(row).collect();
        read_with_reading(&format!("node,gpu,uuid,outcome\n{rows}"))
    };
    let (runs, reading) = table_with(100);
    assert_eq!(runs[0].cards[0].uuid, "");
    assert!(
        reading
            .remarks
            .concat()
            .contains("not read as the cards' UUIDs")
    );
    let (runs, _) = table_with(2);
    assert_eq!(runs[0].cards[0].uuid, "0000-0");
}

#[test]
fn rows_that_list_all_of_a_nodes_cards_keep_their_uuids() {
    let row = |node: u32| {
        let uuids: Vec<_> = (0..8).map(|card| format!("{node}a{card}")).collect();
        format!("n{node},0-7,{},pass\n", uuids.join(" "))
    };
    let rows: String = (0..8).map(row).collect();
    let runs = read(format!("node,gpu,uuid,outcome\n{rows}")).unwrap();
    assert_eq!(runs[0].cards[7].uuid, "0a7");
}

#[test]
fn rows_whose_id_is_missing_are_not_one_run() {
    for word in ["None", "unknown"] {
        let table = format!("run,node,outcome\n{word},n1,pass\n{word},n2,fail\n");
        assert_eq!(read(table).unwrap().len(), 2, "{word}");
    }
}

#[test]
fn the_tasks_of_an_array_may_have_a_column_of_their_own() {
    let table = "job_id,array_task_id,node,outcome\n7,0,n1,pass\n7,1,n1,pass\n8,,n1,pass\n";
    let runs = read(table).unwrap();
    assert_eq!(runs.len(), 3);
    assert_ne!(runs[0].id, runs[1].id);
    assert_ne!(runs[0].submission, 0);
    assert_eq!(
        [runs[1].submission, runs[2].submission],
        [runs[0].submission, 0]
    );
}

#[test]
fn a_cards_index_may_have_leading_zeros() {
    let runs = read("node,gpu,outcome\nn1,02,pass\nn1,00,pass\n").unwrap();
    assert_eq!([places(&runs[0]), places(&runs[1])], ["n1/gpu2", "n1/gpu0"]);
}
