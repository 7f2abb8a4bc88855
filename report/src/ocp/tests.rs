//! Tests of the rules of the format that its schema cannot state. `checks/` has the schema's.

use std::collections::HashSet;

use fleet_diagnosis::{Cause, Report, Verb};
use serde_json::{Value, json};

use crate::fixture::{self, burn_in, card, failed_card, finding};

/// Checks the order of the lines and what they refer to. Returns the diagnoses, errors and endings.
fn judgements(report: &Report) -> Vec<String> {
    let text = super::ocp(report, 1_800_000_000_000);
    assert!(!text.contains("null"), "{text}");
    let lines: Vec<Value> = text.lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(lines[0]["schemaVersion"], json!({"major": 2, "minor": 0}));
    let parts = &lines[1]["testRunArtifact"]["testRunStart"]["dutInfo"]["hardwareInfos"];
    let parts = parts.as_array().unwrap();
    let declared: HashSet<_> = parts.iter().map(|part| &part["hardwareInfoId"]).collect();
    assert_eq!(declared.len(), parts.len());

    let word = |value: &Value| value.as_str().unwrap_or("-").to_owned();
    let mut steps = HashSet::new();
    let mut open_step = None;
    let mut said = Vec::new();
    for (number, line) in lines.iter().enumerate() {
        assert_eq!(line["sequenceNumber"], number);
        humantime::parse_rfc3339(line["timestamp"].as_str().unwrap()).unwrap();
        let Some(artifact) = line.get("testStepArtifact") else {
            continue;
        };
        let id = &artifact["testStepId"];
        if artifact.get("testStepStart").is_some() {
            assert!(steps.insert(id) && open_step.replace(id).is_none());
        }
        assert_eq!(open_step, Some(id));
        for kind in ["measurement", "diagnosis"] {
            let part = artifact[kind].get("hardwareInfoId");
            assert!(part.is_none_or(|part| declared.contains(part)), "{line}");
        }
        if let Some(diagnosis) = artifact.get("diagnosis") {
            let fields = ["type", "verdict", "hardwareInfoId"];
            said.push(fields.map(|field| word(&diagnosis[field])).join(" "));
        }
        if let Some(error) = artifact.get("error") {
            said.push(format!("error {}", word(&error["symptom"])));
        }
        if let Some(end) = artifact.get("testStepEnd") {
            said.push(word(&end["status"]));
            open_step = None;
        }
    }
    assert_eq!(open_step, None);
    let end = &lines.last().unwrap()["testRunArtifact"]["testRunEnd"];
    said.push(format!(
        "run {} {}",
        word(&end["status"]),
        word(&end["result"])
    ));
    said
}

#[test]
fn a_bad_card_fails_and_its_neighbour_passes() {
    assert_eq!(
        judgements(&fixture::one_failure()).join("; "),
        "FAIL memory-stuck-bit n1/gpu0; COMPLETE; PASS gpu-pass n1/gpu1; COMPLETE; run COMPLETE FAIL"
    );
}

#[test]
fn a_card_that_was_not_tested_enough_is_an_error_and_no_failure() {
    let said = judgements(&fixture::fleet()).join("; ");
    assert!(said.ends_with(
        "error suite-not-passed; UNKNOWN suite-not-passed n2/gpu1; ERROR; run ERROR NOT_APPLICABLE"
    ));
    assert!(!said.contains("FAIL"));
}

#[test]
fn a_fault_of_a_node_fails_the_node_and_none_of_its_cards() {
    let mut of_node = finding("");
    of_node["devices"] = json!([]);
    of_node["nodes"] = json!(["n1"]);
    let report = burn_in(vec![failed_card("n1", 0)], vec![of_node]);
    assert_eq!(judgements(&report)[0], "FAIL memory-stuck-bit n1");
}

#[test]
fn a_silenced_fault_is_skipped_and_never_passed() {
    let mut silenced = finding("n1/gpu0");
    let acknowledgement = json!({"by": "ann", "reason": "why", "until": "May"});
    silenced["open"] = json!({"id": "f1", "since": "April", "acknowledgement": acknowledgement});
    let mut report = burn_in(vec![failed_card("n1", 0), card("n1", 1)], vec![silenced]);
    report.acknowledged = std::mem::take(&mut report.findings);
    report.cause = Cause::None;
    report.run.as_mut().unwrap().started = "yesterday".into();
    assert_eq!(
        judgements(&report).join("; "),
        "SKIP; PASS gpu-pass n1/gpu1; COMPLETE; run COMPLETE PASS"
    );
}

#[test]
fn logs_and_tables_can_fail_hardware_but_cannot_pass_it() {
    let mut report: Report = serde_json::from_value(fixture::analyzed()).unwrap();
    assert_eq!(
        judgements(&report).join("; "),
        "FAIL memory-stuck-bit n1/gpu0; COMPLETE; run COMPLETE FAIL"
    );
    report.kind = Verb::Triage;
    report.cause = Cause::Code;
    report.findings[0].cause = Cause::Code;
    report.findings[0].devices.clear();
    assert_eq!(
        judgements(&report).join("; "),
        "error memory-stuck-bit; ERROR; run ERROR NOT_APPLICABLE"
    );
    report.cause = Cause::None;
    report.findings.clear();
    assert_eq!(judgements(&report), ["run SKIP NOT_APPLICABLE"]);
}

#[test]
fn ports_and_switches_are_parts_too() {
    use crate::network::fixture::{Fabric, uplink_finding};

    let mut report = Fabric::with_slow_port().report();
    report
        .findings
        .push(serde_json::from_value(uplink_finding("leaf1")).unwrap());
    let said = judgements(&report).join("; ");
    assert!(
        said.contains("PASS port-pass") && said.contains("FAIL port-slow"),
        "{said}"
    );
    assert!(said.contains(" switch:leaf1"), "{said}");
}
