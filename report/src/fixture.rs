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

/// The fleet's state under `--require standard --max-age 30d`. Both nodes have since had a copy
/// test, but only n1 had passed that suite. n2 is offline.
pub fn fleet() -> Report {
    let standard = json!({
        "run": 1, "time": "2026-01-01T00:00:00Z", "suite": "standard", "every_test": true,
        "budget_seconds": 900, "test_count": 27,
    });
    let mut devices = Vec::new();
    for (node, run, index) in [("n1", 2, 0), ("n1", 2, 1), ("n2", 3, 0), ("n2", 3, 1)] {
        let mut device = card(node, index);
        device["tested"] = json!({
            "run": run, "time": "2026-02-01T00:00:00Z", "suite": "quick", "every_test": false,
            "budget_seconds": 3, "test_count": 1, "tests": ["copy"],
        });
        device["not_tested"] = json!(["pulse"]);
        device["speeds"] = json!({
            "memory_gb_per_s": {"measured": 4300, "rated": 4800},
            "fp32_gflop_per_s": {"measured": 48120.1},
        });
        device["measured"] = json!({
            "peak_temperature_c": 81, "heating_power_w": 650, "ecc_corrected": 2, "wrong_values": 0,
        });
        if node == "n1" {
            device["passes"] = json!([device["tested"], standard]);
            device["sign_off"] = json!({"pass": standard});
        } else {
            device["passes"] = json!([device["tested"]]);
            device["sign_off"] = json!({"shortfall": "it lacked 26 tests"});
            device["verdict"] = json!("untested");
            device["reason"] = json!("suite-not-passed");
        }
        devices.push(device);
    }
    let mut short = finding("");
    short["code"] = json!("suite-not-passed");
    short["cause"] = json!("undetermined");
    short["devices"] = json!([]);
    let report = json!({
        "schema": 1, "kind": "fleet", "simulated": false, "cause": "undetermined",
        "devices": devices, "findings": [short], "notes": [],
        "nodes": [
            {"name": "n1", "verdict": "pass", "labels": {}, "online": true, "driver": "570.86"},
            {"name": "n2", "verdict": "untested", "labels": {}, "online": false},
        ],
        "sign_off": {"suite": "standard", "max_age_seconds": 2_592_000, "met": false},
        "not_tested": ["the host memory and cores of n[1-2]"],
    });
    serde_json::from_value(report).unwrap()
}

/// A terminal of that width, with no colour.
pub fn columns(width: u16) -> Style {
    Style {
        width,
        colour: false,
    }
}

/// A node on the watch list.
pub fn watched(node: &str, reason: &str) -> Value {
    let burn_in = format!("fleetctl burn-in --nodes {node} --suite standard");
    json!({"node": node, "devices": [], "reason": reason, "burn_in": burn_in})
}

/// Four days of jobs: n1 is faulty, n2 is watched, n3 was repaired, and n4 took many retries.
pub fn analyzed() -> Value {
    let impact = |began: &str, last_seen: &str| {
        json!({
            "failed_runs": 9, "gpu_hours_lost": 188.8, "began": began, "last_seen": last_seen,
        })
    };
    let mut finding = finding("n1/gpu0");
    finding["impact"] = impact("2026-03-04T00:00:00Z", "2026-03-05T12:00:00Z");
    let past_fault = json!({
        "devices": [], "nodes": ["n3"], "summary": "It has run well since.",
        "impact": impact("2026-03-02T00:00:00Z", "2026-03-03T00:00:00Z"),
    });
    let rate = |node: &str| {
        json!({
            "factor": "node", "value": node, "runs": 20, "failed": 9, "low": 0.3, "high": 0.7,
        })
    };
    let table = json!({
        "name": "jobs.csv", "roles": {"node": "NodeList", "start": "Start"},
        "factors": ["Partition"], "unused": ["Comment"],
        "skipped": [{"reason": "the job has not ended", "rows": 2, "first_line": 77}],
    });
    json!({
        "schema": 1, "kind": "analyze", "simulated": false, "cause": "hardware",
        "sources": [{"name": "jobs.csv", "lines": 80}],
        "findings": [finding], "rates": (["n4", "n1", "n2", "n3"].map(rate)),
        "nodes": [], "devices": [], "notes": [], "not_tested": ["the hardware itself"],
        "analysis": {
            "tables": [table], "watch_list": [watched("n2", "One user saw it.")],
            "past_faults": [past_fault], "reliability": reliability(), "timeline": timeline(),
        },
    })
}

fn reliability() -> Value {
    json!({
        "node_days": 16.0, "gpu_hours": 900.0, "gpu_hours_lost": 400.0, "size_unit": "gpus",
        "failures": [{"kind": "node-crash", "count": 2, "per_1000_node_days": 125.0}],
        "by_size": [{
            "from": 5, "to": 8, "runs": 80, "hours": 18.0, "failed": 36, "crashed": 2,
            "mean_hours_to_failure": 0.5, "mean_hours_to_crash": 9.0,
        }],
    })
}

fn timeline() -> Value {
    let row = |name: &str, shown_as: &str, failed: [u32; 4], began: &str, last_seen: &str| {
        json!({
            "name": name, "shown_as": shown_as, "counts": "failures",
            "runs": [5, 5, 5, 5], "failed": failed,
            "marks": [{"began": began, "last_seen": last_seen}],
        })
    };
    json!({
        "start": "2026-03-02T00:00:00Z", "step_seconds": 86400,
        "rows": [
            row("fleet", "fleet", [1, 5, 1, 1], "2026-03-03T00:00:00Z", "2026-03-03T06:00:00Z"),
            row("n1/gpu0", "finding", [0, 0, 5, 4], "2026-03-04T00:00:00Z", "2026-03-05T12:00:00Z"),
        ],
    })
}
