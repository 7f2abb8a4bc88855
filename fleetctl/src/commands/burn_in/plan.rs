//! Tells the user what a burn-in will load, how much power it will draw, and for how long.

use anyhow::Result;
use fleet_proto::network_preview::Pair;
use fleet_proto::text::{bit_rate, count, duration, shorten};
use fleet_proto::{
    BurnInSpec, Limit, NetworkPreview, NetworkSpec, RunPreview, Test, hostlist, ids,
};
use serde_json::{Value, json};

use crate::cli::Format;
use crate::output;

/// The list of rails is cut to this many characters.
const LONGEST_LIST: usize = 200;

/// The plan, as lines of text.
pub fn describe(spec: &BurnInSpec, preview: &RunPreview) -> Vec<String> {
    let mut lines = preview.warnings.clone();
    if !preview.unreachable_nodes.is_empty() {
        let nodes = hostlist::fold(&preview.unreachable_nodes);
        lines.push(format!("Offline or absent, and so untested: {nodes}."));
    }
    if preview.online_nodes.is_empty() {
        return lines;
    }
    lines.push(format!(
        "Burn-in of {} ({}): {}.",
        count(preview.online_nodes.len(), "node"),
        hostlist::fold(&preview.online_nodes),
        devices(spec, preview)
    ));
    if preview.gpus > 0 {
        lines.push(power(preview));
        if spec.tests.iter().any(|plan| plan.test() == Test::Pulse) {
            let warning = "It ends with power pulses on all cards of a node at once, which can \
                           trip a weak supply.";
            lines.push(warning.into());
        }
    }
    if let Some((settings, network)) = spec.network.as_ref().zip(preview.network.as_ref()) {
        lines.extend(traffic(settings, network));
    }
    if preview.online_nodes.len() > 1 {
        lines.push(pace(spec, preview));
    }
    lines.push(planned_time(preview));
    lines
}

/// Prints the plan as the answer to `--dry-run`.
pub fn print_dry_run(spec: &BurnInSpec, preview: &RunPreview, format: Format) -> Result<()> {
    let tests = spec.test_names();
    let mut lines = describe(spec, preview);
    lines.push(format!(
        "Suite {}, {} a device: {}.",
        spec.suite,
        duration(spec.duration_ms),
        tests.join(", ")
    ));
    if let Some(network) = &preview.network {
        lines.extend(pairs(network));
    }
    lines.push("Nothing was started.".into());
    let limits: Vec<Value> = preview.limits.iter().map(limit_json).collect();
    let mut json = json!({
        "hostlist": hostlist::fold(&preview.online_nodes),
        "unreachable": hostlist::fold(&preview.unreachable_nodes),
        "gpus": preview.gpus,
        "suite": spec.suite,
        "tests": tests,
        "peak_gpu_kw": kilowatts(preview.peak_gpu_watts),
        "seconds": seconds(preview.duration_ms),
        "stagger_seconds": seconds(spec.stagger_ms),
        "limits": limits,
        "warnings": preview.warnings,
    });
    if let Some(network) = &preview.network {
        json["network"] = network_json(network);
    }
    output::answer(format, &output::lines(lines), &json)
}

/// What the test of the network sends, and what it opens.
fn traffic(settings: &NetworkSpec, network: &NetworkPreview) -> Vec<String> {
    let mut lines = Vec::new();
    if network.ports > 0 {
        let leaves = match network.leaves {
            0 => "no topology".into(),
            1 => "1 leaf switch".into(),
            several => format!("{several} leaf switches"),
        };
        let rate = match settings.max_mbit_per_s {
            0 => "at full speed".into(),
            most => format!("at up to {}", bit_rate(most as f64 / 1000.0)),
        };
        lines.push(format!(
            "Ports send {rate}, in up to five rounds, on {} ({}) with {leaves}.",
            count(network.rails.len(), "rail"),
            shorten(&network.rails.join(", "), LONGEST_LIST)
        ));
    }
    if settings.nccl {
        lines.push("Where NCCL is installed, idle GPUs run an all-reduce at full speed.".into());
    }
    lines
}

/// The pairs of the two rounds that a sound fleet has.
fn pairs(network: &NetworkPreview) -> Vec<String> {
    let rounds = [
        ("Round 1, between neighbours", &network.first_round),
        ("If all pass, across the fabric", &network.across),
    ];
    let mut lines = Vec::new();
    for (title, pairs) in rounds.into_iter().filter(|(_, pairs)| !pairs.is_empty()) {
        lines.push(format!("{title}:"));
        lines.extend(
            pairs
                .iter()
                .map(|pair| format!("  {} <-> {}", pair.first, pair.second)),
        );
    }
    if network.pairs_not_listed > 0 {
        lines.push(format!("  and {} more", network.pairs_not_listed));
    }
    if !lines.is_empty() {
        lines.push("A port that is left over, or does not pass, gets the nearest that did.".into());
    }
    lines
}

fn network_json(network: &NetworkPreview) -> Value {
    let pairs_json = |pairs: &[Pair]| -> Value {
        let described = pairs.iter();
        described
            .map(|pair| json!({"rail": pair.rail, "ports": [pair.first, pair.second]}))
            .collect()
    };
    json!({
        "ports": network.ports,
        "rails": network.rails,
        "leaves": network.leaves,
        "first_round": pairs_json(&network.first_round),
        "across": pairs_json(&network.across),
        "pairs_not_listed": network.pairs_not_listed,
    })
}

fn devices(spec: &BurnInSpec, preview: &RunPreview) -> String {
    let Some(network) = &preview.network else {
        return cards_and_hosts(spec, preview);
    };
    let ports = count(network.ports, "network port");
    if spec.gpus || spec.host {
        format!("{}, and {ports}", cards_and_hosts(spec, preview))
    } else {
        ports
    }
}

fn cards_and_hosts(spec: &BurnInSpec, preview: &RunPreview) -> String {
    let takes_host = |node: &String| spec.takes(&ids::host(node), "");
    let tests_hosts = spec.host && preview.online_nodes.iter().any(takes_host);
    let gpus = count(preview.gpus, "GPU");
    let hosts = count(preview.online_nodes.len(), "host");
    match preview.gpus {
        0 if !tests_hosts => "no usable GPU was found".into(),
        0 if spec.gpus => format!("no usable GPU was found, so {hosts} only"),
        0 => hosts,
        _ if tests_hosts => format!("{gpus} and {hosts}"),
        _ => gpus,
    }
}

fn power(preview: &RunPreview) -> String {
    let peak_kw = kilowatts(preview.peak_gpu_watts);
    let mut line = format!("GPUs will draw up to {peak_kw:.2} kW, not counting hosts.");
    if preview.gpus_of_unknown_power > 0 {
        let gpus = count(preview.gpus_of_unknown_power, "GPU");
        line += &format!(" That includes a guess for {gpus} of unknown power.");
    }
    line
}

fn pace(spec: &BurnInSpec, preview: &RunPreview) -> String {
    let limits: Vec<String> = preview.limits.iter().map(Limit::to_string).collect();
    let limits = if limits.is_empty() {
        "no limit on how many run at once".into()
    } else {
        format!("at most {}", limits.join(", and "))
    };
    format!("Nodes start {} ms apart, with {limits}.", spec.stagger_ms)
}

/// The coordinator adds up the devices' time budgets. A run never cuts a test short to keep to one.
fn planned_time(preview: &RunPreview) -> String {
    if preview.waits_for_idle_nodes {
        return format!(
            "Planned time: {}, if every node is idle. A busy node is waited for, and a test gives \
             way to jobs.",
            duration(preview.duration_ms)
        );
    }
    let end_unix_ms = fleet_platform::unix_ms().saturating_add(preview.duration_ms);
    format!(
        "Planned time: {}, until {}. It takes longer if a test needs more time to finish, a card \
         is still heating up, or there are links to test or devices to retest.",
        duration(preview.duration_ms),
        fleet_diagnosis::timestamp(end_unix_ms)
    )
}

/// The parts that a limit does not have are null.
fn limit_json(limit: &Limit) -> Value {
    json!({
        "label": (!limit.label.is_empty()).then_some(&limit.label),
        "nodes": (limit.nodes > 0).then_some(limit.nodes),
        "kw": (limit.watts > 0).then_some(kilowatts(limit.watts)),
    })
}

fn kilowatts(watts: u64) -> f64 {
    watts as f64 / 1000.0
}

fn seconds(milliseconds: u64) -> f64 {
    milliseconds as f64 / 1000.0
}
