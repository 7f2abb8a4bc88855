//! Tests of the report as a terminal shows it.

use serde_json::json;

use super::*;
use crate::fixture::{burn_in, card, columns, failed_card, finding, one_failure};

/// 500 nodes of four cards, one of which has failed. Each free text is `model` too.
fn large_report(model: &str) -> Report {
    let mut cards = Vec::new();
    for node in (1..=500).map(|number| format!("n{number:03}")) {
        for index in 0..4 {
            let mut card = if node == "n007" && index == 1 {
                failed_card(&node, index)
            } else {
                card(&node, index)
            };
            card["model"] = json!(model);
            cards.push(card);
        }
    }
    let mut finding = finding("n007/gpu1");
    finding["summary"] = json!(model);
    finding["evidence"] = json!([{"text": model}]);
    finding["replay"] = json!(model);
    let mut report = burn_in(cards, vec![finding]);
    report.notes.push(model.into());
    report
}

fn assert_fits(out: &str, width: usize) {
    assert!(out.lines().all(|line| line.len() <= width), "{out}");
}

#[test]
fn five_hundred_nodes_fit_a_screen_that_ends_with_the_next_step() {
    let out = text(&large_report("NVIDIA H200"), columns(100));
    let lines: Vec<_> = out
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect();
    let table = [
        "NODES DEVICES VERDICT MEMORY TESTED MAX TEMP REASON",
        "n007 gpu1 (H200) fail memory-stuck-bit",
        "n007 gpu[0,2-3] pass",
        "n[001-006,008-500] 4 x H200 pass",
    ];
    assert_eq!(lines[4..8], table);
    assert!(lines.len() < 24, "{out}");
    assert!(lines[1].starts_with("SIMULATED"), "{out}");
    assert!(out.ends_with("Next: Replace the card.\n"), "{out}");
}

#[test]
fn a_narrow_terminal_breaks_no_finding_code() {
    let report = large_report("NVIDIA GeForce GTX 1080 Ti");
    let table = text(&report, columns(80));
    assert_fits(&table, 80);
    assert!(table.contains("  memory-stuck-bit\n"), "{table}");

    let list = text(&report, columns(40));
    assert_fits(&list, 40);
    assert!(list.contains("  reason: memory-stuck-bit\n"), "{list}");
}

#[test]
fn at_80_columns_a_command_fits_and_pastes_as_the_same_command() {
    let command = "fleetctl burn-in --only n1/gpu0 --suite quick --duration 5s \
                   --seed 12345678901234567890";
    let mut report = one_failure();
    report.findings[0].replay = Some(command.into());
    let out = text(&report, columns(80));
    assert_fits(&out, 80);

    assert!(out.contains(" --seed 12345678901234567890\n"), "{out}");

    let (_, from_command) = out.split_once("Replay: ").unwrap();
    let continued = from_command.replace("\\\n", "");
    let pasted = continued.lines().next().unwrap();
    assert!(pasted.split_whitespace().eq(command.split(' ')), "{out}");
}

#[test]
fn links_are_told_as_pairs_of_cards_and_the_way_that_their_copies_went() {
    let link = |direct: bool, gb_per_s: u32| -> LinkResult {
        let link = json!({
            "devices": [], "direct": direct, "checked": 1, "wrong": 0, "gb_per_s": gb_per_s,
        });
        serde_json::from_value(link).unwrap()
    };
    assert_eq!(
        link_summary(&[link(false, 6), link(false, 6)]).unwrap(),
        "Copies between cards ran at 6 GB/s, on 2 pairs of cards. They went through host memory."
    );
    assert_eq!(
        link_summary(&[link(false, 6), link(true, 90)]).unwrap(),
        "Copies between cards ran at 6 to 90 GB/s, on 2 pairs of cards. \
         1 pair copied straight from card to card. 1 pair copied through host memory."
    );
}

#[test]
fn text_from_a_node_cannot_steer_the_terminal() {
    let out = text(&large_report("x\x1b[2J\r\x07"), columns(40));
    assert!(!out.replace('\n', "").contains(char::is_control), "{out:?}");
}
