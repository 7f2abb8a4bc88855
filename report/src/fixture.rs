//! Small reports for this crate's tests. They are JSON, so that a test can change any field.

use fleet_diagnosis::Report;
use serde_json::{Value, json};

use crate::Style;

/// A card that passed.
pub fn card(node: &str, index: u32) -> Value {
    json!({
        "id": format!("{node}/gpu{index}"), "node": node, "kind": "gpu", "verdict": "pass",
        "model": "NVIDIA H200", "tests": [], "errors": [],
    })
}

/// A card that has failed with [`finding`].
pub fn failed_card(node: &str, index: u32) -> Value {
    let mut card = card(node, index);
    card["verdict"] = json!("fail");
    card["reason"] = json!("memory-stuck-bit");
    card
}

/// A stuck bit on that device.
pub fn finding(device: &str) -> Value {
    json!({
        "code": "memory-stuck-bit", "cause": "hardware", "confidence": "confirmed",
        "follows": [], "confounded_with": [], "devices": [device], "nodes": [], "jobs": [],
        "summary": "Bit 17 reads 1.", "evidence": [{"text": "march: 3 wrong values"}],
        "action": "replace", "next_step": "Replace the card.",
    })
}

/// A finished burn-in of simulated cards.
pub fn burn_in(devices: Vec<Value>, findings: Vec<Value>) -> Report {
    let report = json!({
        "schema": 1, "kind": "burn-in", "simulated": true, "cause": "hardware",
        "run": {
            "id": 3, "kind": "burn-in", "state": "finished",
            "started": "2026-01-01T00:00:00Z", "ended": "2026-01-01T00:01:00Z",
        },
        "scope": {
            "selection": "all", "hostlist": "n[001-500]", "devices": [], "suite": "quick",
            "tests": [], "budget_seconds": 60, "seed": 1,
        },
        "devices": devices, "findings": findings,
        "nodes": [], "notes": [], "not_tested": ["links"],
    });
    serde_json::from_value(report).unwrap()
}

/// A burn-in in which n1/gpu0 failed and n1/gpu1 passed.
pub fn one_failure() -> Report {
    let devices = vec![failed_card("n1", 0), card("n1", 1)];
    burn_in(devices, vec![finding("n1/gpu0")])
}

/// A terminal of that width, with no colour.
pub fn columns(width: u16) -> Style {
    Style {
        width,
        colour: false,
    }
}
