//! Tells the user what a burn-in will load, how much power it will draw, and for how long.

use anyhow::Result;
use fleet_proto::text::{count, duration};
use fleet_proto::{BurnInSpec, Limit, RunPreview, Test, hostlist, ids};
use serde_json::{Value, json};

use crate::cli::Format;
use crate::output;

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
    if preview.online_nodes.len() > 1 {
        lines.push(pace(spec, preview));
    }
    lines.push(planned_time(preview));
    lines
}

/// Prints the plan as the answer to `--dry-run`.
pub fn print_dry_run(spec: &BurnInSpec, preview: &RunPreview, format: Format) -> Result<()> {
    let tests: Vec<&str> = spec.tests.iter().map(|plan| plan.test().name()).collect();
    let mut lines = describe(spec, preview);
    lines.push(format!(
        "Suite {}, {} a device: {}.",
        spec.suite,
        duration(spec.duration_ms),
        tests.join(", ")
    ));
    lines.push("Nothing was started.".into());
    let limits: Vec<Value> = preview.limits.iter().map(limit_json).collect();
    let json = json!({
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
    output::answer(format, &output::lines(lines), &json)
}

fn devices(spec: &BurnInSpec, preview: &RunPreview) -> String {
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
